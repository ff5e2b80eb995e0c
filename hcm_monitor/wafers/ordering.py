"""Wafers whose rows are in an uncertain order: the warnings about them, and the rule for a failing result.

A result that is out of spec stands, unless another is known to have been measured later. That is known from
their times or, at equal times or none, from the runs of a history that read them. The names of files and
the order of rows prove nothing: an export may be sorted in any way. A rescan must also cover what failed.
"""

import json
from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from hcm_monitor.profile import Profile
from hcm_monitor.readers.frames import without
from hcm_monitor.readers.names import gauge_columns, per_wafer_columns, per_wafer_name, value_types
from hcm_monitor.readers.times import CLOCK_LAG, TO_END_OF_DAY
from hcm_monitor.stats import Bools
from hcm_monitor.wafers.account import OrderingWarning
from hcm_monitor.wafers.buckets import Rows, Table
from hcm_monitor.wafers.flatness import covers
from hcm_monitor.wafers.long import SpreadColumn, spread_columns
from hcm_monitor.wafers.repeats import instants
from hcm_monitor.wafers.table import KEY, Wafers, values_of

SpecCheck = Callable[[Wafers, Profile, str], Bools]  # which wafers a gauge found out of a measurement's spec

_STANDING = -1  # the version of a wafer that the order of files and rows gave
_SITE = ["index", "site"]
_VERSION = ["index", "version"]


def warn(rows: pl.DataFrame, warning: OrderingWarning) -> pl.DataFrame:
    """Give each of these rows' wafers the warning."""
    return rows.unique("index").select(*KEY, warning=pl.lit(warning.value))


def ordering_warnings(table: Table, rows: pl.DataFrame) -> list[pl.DataFrame]:
    """Find the wafers with a fresh row that the rules can order, though perhaps not as things happened."""
    if not rows["time"].count() or rows["index"].n_unique() == rows.height:
        return []
    time = pl.col("time")
    newest_stored = time.filter(~pl.col("fresh")).max().over("index")
    if table.schema.metrology:
        reading = ["index", "label"] if "label" in rows.columns else ["index"]
        is_partly_timed = (time.is_null().any() & time.is_not_null().any()).over(reading)
        unordered = rows.filter("fresh", is_partly_timed)
        hidden = rows.filter("fresh", time < newest_stored, newest_stored > pl.col("arrived") + CLOCK_LAG)
        return [warn(unordered, OrderingWarning.UNORDERED), warn(hidden, OrderingWarning.HIDDEN)]
    if not table.is_last_step or table.schema.kind == "long":
        return []
    warnings = [warn(rows.filter("fresh", time < newest_stored), OrderingWarning.OUTDATED)]
    if values := per_wafer_columns(rows.columns):
        timed = rows.with_columns(readings=rows.select(values).hash_rows()).drop_nulls("time")
        # Readings that other wafers share are set points, which a true rework repeats too.
        is_of_one_wafer = pl.col("index").n_unique().over("readings") == 1
        resent = timed.filter("fresh", is_of_one_wafer, time.n_unique().over("readings") > 1)
        warnings.append(warn(resent, OrderingWarning.RESENT))
    return warnings


def keep_failing_results(
    wafers: pl.DataFrame, rows: Rows, profile: Profile, is_out: SpecCheck
) -> tuple[pl.DataFrame, list[pl.DataFrame]]:
    """Put back the failing results that nothing is known to overrule, and warn where a new row is involved.

    `rows` are those of each table, without the results that predate their wafer's latest pass.
    """
    has_repeats = {}  # for each table in which one reading can replace another
    for table, each in rows.items():
        if table.schema.kind == "wide":
            has_repeats[table] = each["index"].n_unique() < each.height
        elif table.schema.kind == "long" and profile.long.repeats != "mean":
            has_repeats[table] = each.n_unique(["index", "label"]) < each.height
    if len(rows) == 1 and not any(has_repeats.values()):  # as for one lot's logs
        return wafers, []

    warnings = []
    with_spec = [name for name, each in profile.measurements.items() if each.has_spec]
    for name, measurement in profile.measurements.items():
        judged = [other for other in with_spec if other == name or name in profile.sources(other)]
        if not (measurement.columns and judged):
            continue
        readings = _repeated_readings(rows, has_repeats, profile, name)
        if readings.is_empty():
            continue
        readings = _numbered(readings if measurement.map else _contenders(readings))
        versions = _versions(wafers, readings, gauge_columns(profile).get(name))
        measured = Wafers(versions.select(*KEY, "time"), values_of(versions, profile))
        failures = np.sum([is_out(measured, profile, each) for each in judged], axis=0)
        versions = versions.with_columns(failures=failures)
        if measurement.map:
            versions = versions.join(_replaced_scans(versions, readings, profile, name), _VERSION, how="anti")
        conflicting = versions.filter(pl.col("failures").n_unique().over("index") > 1)
        conflicting = conflicting.sort("failures", "version", descending=[True, False])
        worst = conflicting.unique("index", keep="first").drop("failures", "version")
        wafers = pl.concat([wafers.join(worst, "index", how="anti"), worst])
        with_news = pl.concat(each.filter("is_news").select("index") for each in rows.values())
        warnings.append(warn(worst.join(with_news, "index", how="semi"), OrderingWarning.CONFLICTING))
    return wafers, warnings


def _replaced_scans(
    versions: pl.DataFrame, readings: pl.DataFrame, profile: Profile, name: str
) -> pl.DataFrame:
    """Find the versions that a later scan replaces. One that fails takes a scan that covers it."""
    of_map = profile.measurements[name].map or ""

    def is_covered(index: int, version: int) -> bool:
        own = readings.filter(index=index)
        texts = dict(own.select("version", pl.col("footprints").fill_null("{}")).rows())
        scans = {each: json.loads(text).get(of_map) for each, text in texts.items()}
        return any(
            version not in _contenders(own.filter(pl.col("version").is_in([version, other])))["version"]
            and covers(scans[other], scans[version], name, profile.maps[of_map])
            for other in scans
        )

    earlier = versions.join(_contenders(readings), _VERSION, how="anti")
    earlier = earlier.filter(pl.col("version") != _STANDING).select("failures", *_VERSION)
    is_replaced = [not failures or is_covered(*which) for failures, *which in earlier.rows()]
    return earlier.filter(pl.Series(is_replaced, dtype=pl.Boolean))


def _repeated_readings(
    rows: Rows, has_repeats: dict[Table, bool], profile: Profile, name: str
) -> pl.DataFrame:
    """Give a row for each reading of a measurement, on the wafers where one reading may replace another."""
    types = value_types(profile)
    wanted = {per_wafer_name(site): types[site] for site in profile.readings(name)}
    sites = {table: found for table in has_repeats if (found := _sites_in(table, rows[table], wanted))}
    if len(sites) < 2 and not any(has_repeats[table] for table in sites):
        return pl.DataFrame()
    giving = {table: _rows_giving(table, rows[table], found) for table, found in sites.items()}
    visits = pl.concat(_visits(table, each) for table, each in giving.items())
    is_repeated = pl.col("index").is_in(visits.filter(visits.is_duplicated()).implode())
    return pl.concat(
        _readings(table, each.filter(is_repeated), sites[table], profile) for table, each in giving.items()
    )


def _sites_in(table: Table, rows: pl.DataFrame, wanted: dict[str, pl.DataType]) -> list[SpreadColumn]:
    if table.schema.kind == "long":
        return [each for each in spread_columns(rows) if wanted.get(each.name) == rows[each.source].dtype]
    present = set(rows.columns)
    return [SpreadColumn(name, name, "") for name in wanted if name in present and rows[name].count()]


def _rows_giving(table: Table, rows: pl.DataFrame, sites: Sequence[SpreadColumn]) -> pl.DataFrame:
    """Keep the rows that give some of these sites, or can take their place, as a log's blank row does."""
    if table.schema.kind == "long":
        return rows.filter(pl.col("label").is_in([site.label for site in sites]))
    has_reading = pl.any_horizontal(pl.col(site.name).is_not_null() for site in sites)
    return rows.filter(has_reading if table.schema.metrology else has_reading.any().over("index"))


def _visits(table: Table, rows: pl.DataFrame) -> pl.Series:
    """List each wafer's index as often as the table gives one of its sites."""
    if table.schema.kind == "wide":
        return rows["index"]
    return rows.select("index", repeat=pl.int_range(pl.len()).over("index", "label")).unique()["index"]


def _readings(
    table: Table, rows: pl.DataFrame, sites: Sequence[SpreadColumn], profile: Profile
) -> pl.DataFrame:
    """Give a row for each `site` and `value`, with the `earliest` and `latest` time that it can have."""
    is_apart = pl.col("apart").fill_null(False) if "apart" in rows.columns else pl.repeat(False, pl.len())
    footprints = pl.col("footprints") if "footprints" in rows.columns else pl.lit(None, pl.String)
    rows = rows.with_columns(apart=is_apart, footprints=footprints)
    if not table.schema.metrology:  # rework leaves only the latest pass's results
        latest_pass = pl.col("instant").filter(~pl.col("apart")).max().over("index")
        rows = rows.filter((pl.col("instant") >= latest_pass).fill_null(True))
    if "measured_at" in rows.columns:  # a log's own results; any `fold` is of its passes
        rows = without(rows, "fold").with_columns(time=pl.max_horizontal("measured_at", "time"))

    day = pl.col("time").dt.truncate("1d")
    is_date_alone = pl.col("time") - day == TO_END_OF_DAY  # which is kept as the end of its day
    at_earliest = rows.with_columns(time=pl.when(is_date_alone).then(day).otherwise("time"))
    gauge = per_wafer_name(profile.columns.gauge or "")
    rows = rows.with_columns(
        gauge=pl.col(gauge).fill_null("") if gauge in rows.columns else pl.lit(""),
        earliest=instants(at_earliest, profile.files.time_zone, "earliest"),
        latest=instants(rows, profile.files.time_zone, "latest"),
    )
    about = ["index", "rank", "apart", "footprints", "gauge", "earliest", "latest", "first_run", "last_run"]
    sources = list(dict.fromkeys(site.source for site in sites))
    if table.schema.kind == "wide":
        return rows.unpivot(sources, index=about, variable_name="site").drop_nulls("value")
    readings = rows.unpivot(sources, index=[*about, "label"], variable_name="source").drop_nulls("value")
    names = pl.DataFrame(sites).rename({"name": "site"})
    return readings.join(names, ["source", "label"]).select(*about, "site", "value")


def _contenders(readings: pl.DataFrame) -> pl.DataFrame:
    """Keep the readings that may be the latest. One below its table overrules only others below a table."""
    in_table = _not_overruled(readings.filter(~pl.col("apart")))
    return pl.concat([in_table, _not_overruled(readings).filter("apart")])


def _not_overruled(readings: pl.DataFrame) -> pl.DataFrame:
    """Drop each reading for which another of the same site is known to be later.

    One that comes again in another file may be a copy or a new measurement, so it counts from both runs.
    """
    readings = readings.filter((pl.col("latest") >= pl.col("earliest").max().over(_SITE)).fill_null(True))
    is_newest = pl.col("first_run") == pl.col("first_run").max()
    came_again_since = pl.col("last_run") > pl.col("last_run").filter(is_newest).max()
    return readings.filter((is_newest | came_again_since).over(_SITE))


def _numbered(readings: pl.DataFrame) -> pl.DataFrame:
    """Add `version`: 0 for each site's last reading, 1 for its last but one, and so on."""
    readings = readings.sort("last_run", "rank", descending=True, maintain_order=True)
    return readings.with_columns(version=pl.int_range(pl.len()).over(_SITE))


def _versions(wafers: pl.DataFrame, readings: pl.DataFrame, gauge_column: str | None) -> pl.DataFrame:
    """Give each wafer as it stands, and then with each version of its readings."""
    others = readings.pivot("site", index=_VERSION, values="value")
    if gauge_column:
        gauges = readings.group_by(_VERSION).agg(pl.col("gauge").first().alias(per_wafer_name(gauge_column)))
        others = others.join(gauges, _VERSION)
    standing = others.select("index", version=pl.lit(_STANDING, pl.Int64)).unique()
    versions = wafers.join(pl.concat([standing, others.select(_VERSION)]), "index")
    return versions.update(others, on=_VERSION)
