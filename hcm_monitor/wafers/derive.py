"""From the rows of every table to wafers. These are the only rules, with or without a history."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta

import polars as pl

from hcm_monitor.profile import Profile
from hcm_monitor.readers.frames import repeated, with_series, without
from hcm_monitor.readers.names import (
    gauge_columns,
    measurement_columns,
    per_wafer_columns,
    per_wafer_name,
    value_types,
)
from hcm_monitor.wafers import long, repeats
from hcm_monitor.wafers.failing_results import FailingResults, SpecCheck
from hcm_monitor.wafers.joining import ODD_WAFERS, OrderingWarning, Table, is_fresh, marked, warnings_in
from hcm_monitor.wafers.recall import OF_HISTORY
from hcm_monitor.wafers.repeats import wafer_numbers
from hcm_monitor.wafers.rows import ROW_MARKS
from hcm_monitor.wafers.table import BEFORE_PROCESSING, BEFORE_REWORK, ID_SCHEMA, KEY
from hcm_monitor.wafers.typed_cells import instants

Rows = Mapping[Table, pl.DataFrame]  # typed rows, with each trace as its summaries; the last step's first

_TIME = ID_SCHEMA["time"]
_NO_WAFERS = pl.Schema(
    {"index": pl.Int64(), "rows": pl.Int64()} | {name: ID_SCHEMA[name] for name in ("row", *KEY, "time")}
)
_NOBODY = pl.Schema({**_NO_WAFERS, "fresh": pl.Boolean(), "arrived": _TIME, "since": _TIME}).to_frame()
_NO_TIMES = pl.Schema({"index": pl.Int64(), "time": _TIME, "instant": _TIME}).to_frame()
_NONE_ODD = ODD_WAFERS.to_frame()
_CLOCK_SLACK = timedelta(minutes=1)  # a gauge's copy of a time may have lost its seconds


@dataclass(frozen=True)
class Joined:
    """The first three have one row per wafer, with `fresh`: whether any of its rows is new to the history."""

    logged: pl.DataFrame  # with their measurements
    waiting: pl.DataFrame  # for the last step; with `since`
    unmatched: pl.DataFrame  # measured, and not among the logged
    matched: int
    odd: pl.DataFrame  # ids and `warning`, of wafers with a fresh row that has one
    unread: dict[str, str]  # the long tables' sites and parameters that the profile lacks, each with a lot


def derive(
    rows: Rows, profile: Profile, *, may_wait: bool, set_aside: Counter[str], is_out: SpecCheck | None = None
) -> Joined:
    """`may_wait` says that some step's table is still to come for a wafer that has only upstream rows.

    With `is_out`, a result that fails is replaced only by one that is known to be later.
    """
    rows = {table: _at_known_sites(table, each, profile) for table, each in _indexed(rows, profile).items()}
    mentioned = [each.filter("tonight") for each in rows.values() if "tonight" in each.columns]
    if mentioned:  # an earlier wafer may have been recalled only because its ids have come round again
        rows = {table: each.filter(_is_in(mentioned)) for table, each in rows.items()}
    steps = {table: of_table for table, of_table in rows.items() if not table.schema.metrology}
    per_step = {table: _per_wafer(table, of_table, profile, set_aside) for table, of_table in steps.items()}
    last_step = [wafers for table, wafers in per_step.items() if table.is_last_step]
    wafers = _side_by_side(list(per_step.values()), timed_by=last_step)

    upstream = [of_table for table, of_table in per_step.items() if table.is_upstream]
    logged = wafers
    waiting = _NOBODY
    if may_wait and upstream:
        is_waiting = _is_in(upstream) & ~_is_in(last_step)
        waiting = _with_history(wafers.filter(is_waiting), steps)
        waiting = waiting.with_columns(since=pl.coalesce("time", "arrived"))
        logged = wafers.filter(~is_waiting) if waiting.height else wafers

    current = dict(steps)
    odd = [found for table, of_table in rows.items() for found in warnings_in(table, of_table)]
    gauged = {table: of_table for table, of_table in rows.items() if table.schema.metrology}
    for table, of_table in gauged.items():
        of_table = _with_passes(of_table, last_step, [steps[each] for each in steps if each.is_last_step])
        stale = of_table.drop_nulls("stale")
        set_aside.update(dict(stale.group_by("stale").agg(pl.col("rows").sum()).iter_rows()))
        odd.append(marked(stale.filter(is_fresh(stale), stale=BEFORE_PROCESSING), OrderingWarning.TOO_EARLY))
        current[table] = of_table.filter(pl.col("stale").is_null()).drop("stale")
    results = [_per_wafer(table, current[table], profile, set_aside) for table in gauged]
    measured = _side_by_side(results, timed_by=[])
    unmatched = _with_history(measured.filter(~_is_in([logged])), gauged) if gauged else _NOBODY
    logged = _with_metrology(logged, measured)
    if is_out:
        logged, conflicting = FailingResults(current, profile, is_out).restore(logged)
        odd += conflicting
    return Joined(
        logged=_with_history(logged, steps),
        waiting=waiting,
        unmatched=unmatched,
        matched=measured.height - unmatched.height,
        odd=pl.concat([_NONE_ODD, *odd]).unique() if odd else _NONE_ODD,
        unread={name: lot for table, each in rows.items() for name, lot in _unread(table, each, profile)},
    )


def _indexed(rows: Rows, profile: Profile) -> Rows:
    """Add `index`, which is the same in every table for the rows of one wafer, and `instant`."""
    if not rows:
        return rows
    names = [*KEY, "time", "arrived"]
    ids = pl.concat(each[:, [name for name in names if name in each]] for each in rows.values())
    numbers = wafer_numbers(ids, profile.columns.identity, profile.route.ids_reused_after)
    indexed = {}
    start = 0
    for table, of_table in rows.items():
        index = numbers.slice(start, of_table.height).alias("index")
        instant = instants(of_table, profile.files.time_zone, "earliest").alias("instant")
        indexed[table] = with_series(of_table, [index, instant])
        start += of_table.height
    return indexed


def _wanted(table: Table, profile: Profile) -> dict[str, pl.DataType]:
    """The columns that a long table may give."""
    types = value_types(profile)
    names = measurement_columns(profile) if table.schema.metrology else types
    return {per_wafer_name(name): types[name] for name in names}


def _at_known_sites(table: Table, rows: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    if table.schema.kind != "long" or not profile.long.has_coordinates:
        return rows
    return long.at_known_sites(rows, _wanted(table, profile), profile.long.max_offset)


def _unread(table: Table, rows: pl.DataFrame, profile: Profile) -> list[tuple[str, str]]:
    if table.schema.kind != "long":
        return []
    return long.unread_columns(rows.filter(is_fresh(rows)), _wanted(table, profile))


def _per_wafer(table: Table, rows: pl.DataFrame, profile: Profile, set_aside: Counter[str]) -> pl.DataFrame:
    rows = without(rows, *ROW_MARKS, *OF_HISTORY)
    metrology = table.schema.metrology
    if table.schema.kind == "trace":  # each summary was made of all that was there by then
        rows = rows.sort("rank", "time").unique("index", keep="last")
    if table.schema.kind != "long":
        return repeats.from_wide(_with_gauges(rows, profile), metrology=metrology, set_aside=set_aside)
    wanted = _wanted(table, profile)
    average = profile.long.repeats == "mean"
    return _with_gauges(repeats.from_long(rows, average=average, wanted=wanted, set_aside=set_aside), profile)


def _with_gauges(rows: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Note a row's gauge under each measurement that it has, since a later row may have only some."""
    if not profile.columns.gauge:
        return rows
    gauge = per_wafer_name(profile.columns.gauge)
    named = pl.col(gauge) if gauge in rows.columns else pl.lit(None, pl.String)
    gauges = []
    for name, column in gauge_columns(profile).items():
        sites = [per_wafer_name(site) for site in profile.targets(name)]
        present = [pl.col(site).is_not_null() for site in sites if site in rows.columns]
        if present:
            by = pl.when(pl.any_horizontal(present)).then(named.fill_null(""))  # an older name must not stand
            gauges.append(by.alias(per_wafer_name(column)))
    return rows.with_columns(gauges)


def _is_in(tables: Sequence[pl.DataFrame]) -> pl.Expr:
    numbers = pl.concat([_NO_WAFERS.to_frame()["index"], *(table["index"] for table in tables)])
    return pl.col("index").is_in(numbers.implode())


def _side_by_side(tables: Sequence[pl.DataFrame], timed_by: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Each table has one row per wafer. Of a column that several have, the first value stands.

    A wafer's time is its earliest in the tables `timed_by`, or else in any.
    """
    if not tables:
        return _NOBODY
    if len(tables) == 1:
        return tables[0]
    stacked = pl.concat(tables, how="diagonal")
    wafers = stacked.group_by("index").agg(
        pl.col("row", "time").min(),
        pl.col("rows").sum(),
        pl.col(*KEY, *per_wafer_columns(stacked.columns)).drop_nulls().first(),
    )
    if not timed_by:
        return wafers
    own_times = _times(timed_by, pl.col("time").min().alias("own_time"))
    wafers = wafers.join(own_times, "index", how="left")
    return wafers.with_columns(time=pl.when(_is_in(timed_by)).then("own_time").otherwise("time")).drop(
        "own_time"
    )


def _times(tables: Sequence[pl.DataFrame], time: pl.Expr) -> pl.DataFrame:
    stacked = pl.concat([_NO_TIMES, *(table.select(_NO_TIMES.columns) for table in tables)])
    return stacked.group_by("index").agg(time)


def _with_passes(
    results: pl.DataFrame, latest: Sequence[pl.DataFrame], every: Sequence[pl.DataFrame]
) -> pl.DataFrame:
    """Add `stale`: why a result is not of its wafer's latest pass, or else null.

    A result belongs to the latest pass at or before its time; without a time, to the latest pass.
    `latest` and `every` are the last step's tables, after and before rework was set aside.
    """
    if not results["time"].count():
        return results.with_columns(stale=pl.lit(None, pl.String))
    passes = _times(every, pl.col("instant").min().alias("first"))
    passes = passes.join(_times(latest, pl.col("instant").max().alias("last")), "index")
    times = results.select(_NO_TIMES.columns).join(passes, "index", how="left", maintain_order="left")
    time = pl.col("instant")
    is_midnight = pl.col("time") == pl.col("time").dt.truncate("1d")  # perhaps a date alone
    at_the_latest = time + pl.when(is_midnight).then(timedelta(days=1)).otherwise(_CLOCK_SLACK)
    stale = (
        pl.when(at_the_latest <= pl.col("first"))
        .then(pl.lit(BEFORE_PROCESSING))
        .when(at_the_latest <= pl.col("last"))
        .then(pl.lit(BEFORE_REWORK))
    )
    return results.with_columns(stale=times.select(stale).to_series())


def _with_metrology(logs: pl.DataFrame, metrology: pl.DataFrame) -> pl.DataFrame:
    """A value from the metrology replaces the log's own."""
    if metrology.is_empty():
        return logs
    measured = logs.select("index").join(metrology, "index", how="left", maintain_order="left")
    columns = logs.to_dict()
    columns["rows"] = logs["rows"] + measured["rows"].fill_null(0)
    for name in per_wafer_columns(measured.columns):
        values = measured.get_column(name)
        columns[name] = values.fill_null(columns[name]) if name in columns else values
    return pl.DataFrame(columns)


def _with_history(wafers: pl.DataFrame, rows: Rows) -> pl.DataFrame:
    """Add `fresh`, and when the last of the wafer's rows `arrived`."""
    known = [each.select("index", "arrived", "fresh") for each in rows.values() if "fresh" in each.columns]
    if not known:
        fresh = repeated(True, pl.Boolean(), wafers.height, "fresh")
        return with_series(wafers, [fresh, repeated(None, _TIME, wafers.height, "arrived")])
    by_wafer = pl.concat(known).group_by("index").agg(pl.col("fresh").any(), pl.col("arrived").max())
    return wafers.join(by_wafer, "index", how="left", maintain_order="left")
