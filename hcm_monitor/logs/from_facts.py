"""Wafers from a history's facts alone, by the rules of a night."""

from collections import Counter

import polars as pl

from hcm_monitor.logs.passes.bundles import empty_part, values_of
from hcm_monitor.logs.passes.derive import derive
from hcm_monitor.logs.passes.joining import find_tables
from hcm_monitor.logs.passes.recall import Past, Recaller
from hcm_monitor.logs.passes.reduce import problem_of
from hcm_monitor.logs.wafers import ID_SCHEMA, Wafers
from hcm_monitor.profile import Profile


def wafers_from_facts(past: Past, profile: Profile, ids: pl.DataFrame) -> Wafers:
    """The latest pass of each of these wafers, and of others that had their ids."""
    tables = find_tables(past.schemas, profile)
    recaller = Recaller(past=past, identity=profile.columns.identity, sources=[], arrived=past.clock.now)
    recalled = recaller.recall(ids, tables, {})
    rows = {table: each.rows.drop("tonight") for table, each in recalled.items()}
    may_wait = any(table.is_last_step for table in tables)
    logged = derive(rows, profile, may_wait=may_wait, set_aside=Counter()).logged
    if logged.is_empty():
        return empty_part(profile).load()
    logged = logged.with_columns(logged=True, revised=False, problem=problem_of(logged, profile)).sort("row")
    return Wafers(logged.select(ID_SCHEMA.names()), values_of(logged, profile))
