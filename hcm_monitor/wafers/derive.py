"""From the rows of every table to wafers. These are the only rules, with or without a history."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta

import polars as pl

from hcm_monitor.profile import Profile
from hcm_monitor.readers.frames import with_series, without
from hcm_monitor.readers.names import (
    fault_column,
    gauge_columns,
    measurement_columns,
    per_wafer_columns,
    per_wafer_name,
    value_types,
)
from hcm_monitor.wafers import long
from hcm_monitor.wafers.account import OrderingWarning, WaferCounts
from hcm_monitor.wafers.batches import Batches
from hcm_monitor.wafers.buckets import Rows, Table
from hcm_monitor.wafers.ordering import SpecCheck, keep_failing_results, ordering_warnings, warn
from hcm_monitor.wafers.recall import OF_HISTORY
from hcm_monitor.wafers.repeats import count_rows, from_long, from_wide, instants, wafer_numbers
from hcm_monitor.wafers.rows import RARE_COLUMNS
from hcm_monitor.wafers.table import BEFORE_PROCESSING, BEFORE_REWORK, ID_SCHEMA, KEY, NOT_AT_LAST_STEP

_NO_WAFERS = pl.Schema(
    {"index": pl.Int64(), "rows": pl.Int64()} | {name: ID_SCHEMA[name] for name in ("row", *KEY, "time")}
).to_frame()
_CLOCK_SLACK = timedelta(minutes=1)  # a gauge's copy of a time may have lost its seconds


def derive(
    rows: Rows,
    batches: Batches,
    profile: Profile,
    counts: WaferCounts,
    *,
    may_wait: bool,
    is_out: SpecCheck | None = None,
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Give the logged wafers with their results, and the measured wafers that are not among those.

    Both have `fresh`: whether any of the wafer's rows is new to the history. The rest goes into `counts`.
    `may_wait` says that some step's table is still to come for a wafer that has only upstream rows.
    With `is_out`, a result that fails is replaced only by one that is known to be later.
    """
    zone = profile.files.time_zone
    rows = _indexed(rows, profile)
    for table, each in rows.items():
        counts.warnings += ordering_warnings(table, each)
        counts.missed_scans += _missed_scans(each, profile)
        if table.schema.kind == "long":
            counts.unread |= long.unread_columns(each.filter("fresh"), _wanted(table, profile))

    steps = {table: each for table, each in rows.items() if not table.schema.metrology}
    per_step = {table: _per_wafer(table, each, profile, counts.set_aside) for table, each in steps.items()}
    own_steps = steps.copy()
    if batches.tables and steps:
        wafers = _side_by_side(_last_step_first(per_step), timed_by=[])
        wafers = wafers.join(_by_wafer(steps.values(), "arrived").min(), "index")
        for table, each in batches.rows_for(wafers).items():
            first_pass = each.with_columns(time="first_time")
            steps[table] = first_pass.with_columns(instant=instants(first_pass, zone, "earliest"))
            per_step[table] = without(each, "first_time", *OF_HISTORY).with_columns(
                instant=instants(each, zone, "earliest")
            )
    last_step = [wafers for table, wafers in per_step.items() if table.is_last_step]
    upstream = [wafers for table, wafers in per_step.items() if table.is_upstream]
    logged = _side_by_side(_last_step_first(per_step), timed_by=last_step)
    if may_wait and upstream:
        is_waiting = _is_in(upstream) & ~_is_in(last_step)
        _count_waiting(logged.filter(is_waiting), steps, counts)
        logged = logged.filter(~is_waiting)

    gauged = {table: each for table, each in rows.items() if table.schema.metrology}
    every_pass = [each for table, each in steps.items() if table.is_last_step]
    current = {table: _of_latest_pass(each, every_pass, last_step, counts) for table, each in gauged.items()}
    results = [_per_wafer(table, each, profile, counts.set_aside) for table, each in current.items()]
    unmatched = _NO_WAFERS
    if results:
        measured = _side_by_side(results, timed_by=[])
        unmatched = _with_fresh(measured.filter(~_is_in([logged])), gauged)
        counts.matched = measured.height - unmatched.height
        logged = _with_metrology(logged, measured)
    if is_out:
        logged, warnings = keep_failing_results(logged, own_steps | current, profile, is_out)
        counts.warnings += warnings
    logged = _with_fresh(logged, steps)
    counts.without_batch += [batches.without_row(table, logged.filter("fresh")) for table in batches.tables]
    return logged, unmatched


def _missed_scans(rows: pl.DataFrame, profile: Profile) -> Iterator[pl.DataFrame]:
    """Find, for each map, the wafers whose last scan is new and lacks a figure."""
    for name in profile.maps:
        if (column := per_wafer_name(fault_column(name))) in rows.columns:
            scans = rows.rename({column: "why"}).drop_nulls("why")
            last = scans.sort("instant", "rank").unique("index", keep="last")
            yield last.filter("fresh", pl.col("why") != "").select(*KEY, why=f"of {name} " + pl.col("why"))


def _last_step_first(tables: Rows) -> list[pl.DataFrame]:
    return [tables[table] for table in sorted(tables, key=lambda table: not table.is_last_step)]


def _indexed(rows: Rows, profile: Profile) -> Rows:
    """Add `instant`, and an `index` that a wafer has in every table. Move long rows to their sites."""
    if not rows:
        return rows
    ids = pl.concat(each[:, [*KEY, "time", "arrived"]] for each in rows.values())
    numbers = wafer_numbers(ids, profile.columns.identity, profile.route.ids_reused_after).alias("index")
    indexed = {}
    start = 0
    for table, each in rows.items():
        instant = instants(each, profile.files.time_zone, "earliest").alias("instant")
        each = with_series(each, [numbers.slice(start, each.height), instant])
        if table.schema.kind == "long" and profile.long.has_coordinates:
            each = long.at_known_sites(each, _wanted(table, profile), profile.long.max_offset)
        indexed[table] = each
        start += each.height
    # An earlier wafer may have been recalled only because its ids have come round again.
    if tonight := [each.filter("tonight") for each in indexed.values() if "tonight" in each.columns]:
        return {table: each.filter(_is_in(tonight)) for table, each in indexed.items()}
    return indexed


def _wanted(table: Table, profile: Profile) -> dict[str, pl.DataType]:
    """Give the columns that a long table may fill."""
    types = value_types(profile)
    names = measurement_columns(profile) if table.schema.metrology else types
    return {per_wafer_name(name): types[name] for name in names}


def _per_wafer(table: Table, rows: pl.DataFrame, profile: Profile, set_aside: Counter[str]) -> pl.DataFrame:
    rows = without(rows, *RARE_COLUMNS, *OF_HISTORY)
    if table.schema.kind == "long":
        average = profile.long.repeats == "mean"
        wafers = from_long(rows, average=average, wanted=_wanted(table, profile), set_aside=set_aside)
        return _with_gauges(wafers, profile)
    if table.schema.kind == "trace":  # each summary was made of all that was there by then
        rows = rows.sort("rank", "time").unique("index", keep="last")
    return from_wide(_with_gauges(rows, profile), metrology=table.schema.metrology, set_aside=set_aside)


def _with_gauges(rows: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Note a row's gauge under each measurement that it has, since a later row may have only some."""
    if not profile.columns.gauge:
        return rows
    gauge = per_wafer_name(profile.columns.gauge)
    named = pl.col(gauge) if gauge in rows.columns else pl.lit(None, pl.String)
    gauges = []
    for name, column in gauge_columns(profile).items():
        sites = [per_wafer_name(site) for site in profile.targets(name)]
        if present := [pl.col(site).is_not_null() for site in sites if site in rows.columns]:
            by = pl.when(pl.any_horizontal(present)).then(named.fill_null(""))  # an older name must not stand
            gauges.append(by.alias(per_wafer_name(column)))
    return rows.with_columns(gauges)


def _side_by_side(tables: Sequence[pl.DataFrame], timed_by: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Join tables that have one row per wafer. Of a column that several have, the first value stands.

    A wafer's time is its earliest in the tables `timed_by`, or else in any.
    """
    if len(tables) < 2:
        return tables[0] if tables else _NO_WAFERS
    stacked = pl.concat(tables, how="diagonal")
    wafers = stacked.group_by("index").agg(
        pl.col("row", "time").min(),
        pl.col("rows").sum(),
        pl.col(*KEY, *per_wafer_columns(stacked.columns)).drop_nulls().first(),
    )
    if not timed_by:
        return wafers
    return wafers.update(_by_wafer(timed_by, "time").min(), on="index", include_nulls=True)


def _count_waiting(wafers: pl.DataFrame, steps: Rows, counts: WaferCounts) -> None:
    wafers = wafers.join(_by_wafer(steps.values(), "arrived").max(), "index", maintain_order="left")
    counts.waiting = wafers.select(*KEY, since=pl.coalesce("time", "arrived"))
    counts.set_aside[NOT_AT_LAST_STEP] += count_rows(wafers)


def _of_latest_pass(
    results: pl.DataFrame, every: Sequence[pl.DataFrame], latest: Sequence[pl.DataFrame], counts: WaferCounts
) -> pl.DataFrame:
    """Set aside the results that are not of their wafer's latest pass.

    A result belongs to the latest pass at or before its time; without a time, to the latest pass.
    `every` and `latest` are the last step's tables, before and after rework was set aside.
    """
    if not latest or not results["time"].count():
        return results
    first = _by_wafer(every, "instant").agg(first=pl.col("instant").min())
    passes = first.join(_by_wafer(latest, "instant").agg(last=pl.col("instant").max()), "index")
    is_midnight = pl.col("time") == pl.col("time").dt.truncate("1d")  # perhaps a date alone
    at_the_latest = pl.col("instant") + pl.when(is_midnight).then(timedelta(days=1)).otherwise(_CLOCK_SLACK)
    why_stale = (
        pl.when(at_the_latest <= pl.col("first"))
        .then(pl.lit(BEFORE_PROCESSING))
        .when(at_the_latest <= pl.col("last"))
        .then(pl.lit(BEFORE_REWORK))
    )
    results = results.join(passes, "index", how="left", maintain_order="left").with_columns(why=why_stale)
    stale = results.drop_nulls("why")
    counts.set_aside.update(dict(stale.group_by("why").agg(pl.col("rows").sum()).iter_rows()))
    counts.warnings.append(warn(stale.filter("fresh", why=BEFORE_PROCESSING), OrderingWarning.TOO_EARLY))
    return results.filter(pl.col("why").is_null()).drop("why", "first", "last")


def _with_metrology(logs: pl.DataFrame, metrology: pl.DataFrame) -> pl.DataFrame:
    """Join the results to the logs. A value from the metrology replaces the log's own."""
    measured = logs.select("index").join(metrology, "index", how="left", maintain_order="left")
    columns = logs.to_dict()
    columns["rows"] = logs["rows"] + measured["rows"].fill_null(0)
    for name in per_wafer_columns(measured.columns):
        values = measured.get_column(name)
        columns[name] = values.fill_null(columns[name]) if name in columns else values
    return pl.DataFrame(columns)


def _with_fresh(wafers: pl.DataFrame, rows: Rows) -> pl.DataFrame:
    fresh = pl.concat([_NO_WAFERS["index"], *(each["index"].filter(each["fresh"]) for each in rows.values())])
    return with_series(wafers, [wafers["index"].is_in(fresh.implode()).alias("fresh")])


def _is_in(tables: Sequence[pl.DataFrame]) -> pl.Expr:
    numbers = pl.concat(table["index"] for table in (_NO_WAFERS, *tables))
    return pl.col("index").is_in(numbers.implode())


def _by_wafer(tables: Iterable[pl.DataFrame], column: str) -> pl.dataframe.group_by.GroupBy:
    return pl.concat(table.select("index", column) for table in tables).group_by("index")
