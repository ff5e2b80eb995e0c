"""A result that is out of spec stands, unless another is known to have been measured later.

That is known from their times or, at equal times or none, from the runs of a history that read them. The
names of files and the order of rows prove nothing: an export may be sorted in any way.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from hcm_monitor.profile import Profile
from hcm_monitor.readers.frames import without
from hcm_monitor.readers.names import gauge_columns, per_wafer_name, value_types
from hcm_monitor.stats import Bools, Ints
from hcm_monitor.wafers import long
from hcm_monitor.wafers.joining import OrderingWarning, Table, marked
from hcm_monitor.wafers.recall import ARRIVAL
from hcm_monitor.wafers.table import KEY, Wafers, values_of
from hcm_monitor.wafers.typed_cells import earliest_possible, instants

SpecCheck = Callable[[Wafers, Profile, str], Bools]  # which wafers a gauge found out of a measurement's spec

_STANDING = -1  # the version that the order of files and rows gave
_CELL = ["index", "site"]


@dataclass(frozen=True)
class FailingResults:
    """`rows` are those of each table, without the results that predate their wafer's latest pass."""

    rows: Mapping[Table, pl.DataFrame]
    profile: Profile
    is_out: SpecCheck

    def restore(self, wafers: pl.DataFrame) -> tuple[pl.DataFrame, list[pl.DataFrame]]:
        """Put those results in place. Also gives the wafers on which a new row and another disagree so."""
        if len(self.rows) == 1 and not any(self._has_repeats.values()):  # as for one lot's logs
            return wafers, []
        odd = []
        for name, judged in self._measurements_with_specs():
            readings = self._repeated_readings(name)
            if readings is None:
                continue
            versions = self._versions(wafers, _contenders(readings), name)
            versions = versions.with_columns(failures=self._failures(versions, judged))
            conflicting = versions.filter(pl.col("failures").n_unique().over("index") > 1)
            conflicting = conflicting.sort("failures", "version", descending=[True, False])
            worst = conflicting.unique("index", keep="first").drop("failures", "version")
            wafers = pl.concat([wafers.join(worst, "index", how="anti"), worst])
            odd.append(
                marked(worst.join(self._with_news(), "index", how="semi"), OrderingWarning.CONFLICTING)
            )
        return wafers, odd

    def _failures(self, rows: pl.DataFrame, judged: Sequence[str]) -> Ints:
        """How many of these measurements each row is out of spec in."""
        wafers = Wafers(rows.select(*KEY, "time"), values_of(rows, self.profile))
        return np.asarray(np.sum([self.is_out(wafers, self.profile, each) for each in judged], axis=0))

    def _measurements_with_specs(self) -> Iterator[tuple[str, list[str]]]:
        """Each that a gauge gives, with those that have a spec among itself and its derived figures."""
        profile = self.profile
        with_spec = [name for name, each in profile.measurements.items() if each.has_spec]
        for name, measurement in profile.measurements.items():
            judged = [other for other in with_spec if other == name or name in profile.sources(other)]
            if measurement.columns and judged:
                yield name, judged

    @cached_property
    def _has_repeats(self) -> dict[Table, bool]:
        """For each table in which one reading can replace another."""
        is_averaged = self.profile.long.repeats == "mean"
        found = {}
        for table, rows in self.rows.items():
            if table.schema.kind == "wide":
                found[table] = rows["index"].n_unique() < rows.height
            elif table.schema.kind == "long" and not is_averaged:
                found[table] = rows.n_unique(["index", "label"]) < rows.height
        return found

    def _repeated_readings(self, name: str) -> pl.DataFrame | None:
        """One row for each reading of a measurement, on the wafers where one may replace another."""
        types = value_types(self.profile)
        wanted = {per_wafer_name(site): types[site] for site in self.profile.targets(name)}
        sites = {table: _sites_in(table, self.rows[table], wanted) for table in self._has_repeats}
        sites = {table: found for table, found in sites.items() if found}
        if len(sites) < 2 and not any(self._has_repeats[table] for table in sites):
            return None
        rows = {table: _giving(table, self.rows[table], found) for table, found in sites.items()}
        visits = pl.concat(_visits(table, each) for table, each in rows.items())
        repeated = visits.filter(visits.is_duplicated()).implode()
        readings = pl.concat(
            self._readings(table, each.filter(pl.col("index").is_in(repeated)), sites[table])
            for table, each in rows.items()
        )
        return readings if readings.height else None

    def _readings(self, table: Table, rows: pl.DataFrame, sites: Sequence[long.SpreadColumn]) -> pl.DataFrame:
        is_apart = pl.col("apart").fill_null(False) if "apart" in rows.columns else pl.repeat(False, pl.len())
        rows = rows.with_columns(apart=is_apart)
        if not table.schema.metrology:  # rework leaves only the latest pass's results
            latest_pass = pl.col("instant").filter(~pl.col("apart")).max().over("index")
            rows = rows.filter((pl.col("instant") >= latest_pass).fill_null(True))
        if "measured_at" in rows.columns:  # a log's own results; any `fold` is of its passes
            rows = without(rows, "fold").with_columns(time=pl.max_horizontal("measured_at", "time"))
        zone = self.profile.files.time_zone
        gauge = per_wafer_name(self.profile.columns.gauge or "")
        about: dict[str, pl.Expr | pl.Series] = {
            "index": pl.col("index"),
            "rank": pl.col("rank"),
            "apart": pl.col("apart"),
            "gauge": pl.col(gauge).fill_null("") if gauge in rows.columns else pl.lit(""),
            "earliest": earliest_possible(rows, zone),
            "latest": instants(rows, zone, "latest"),
        }
        about |= {run: pl.col(run) if run in rows.columns else pl.lit(0, pl.Int64) for run in ARRIVAL}
        rows = rows.with_columns(**about)
        sources = list(dict.fromkeys(site.source for site in sites))
        if table.schema.kind == "wide":
            return rows.unpivot(sources, index=[*about], variable_name="site").drop_nulls("value")
        readings = rows.unpivot(sources, index=[*about, "label"], variable_name="source").drop_nulls("value")
        names = pl.DataFrame(sites).rename({"name": "site"})
        return readings.join(names, ["source", "label"]).select(*about, "site", "value")

    def _versions(self, wafers: pl.DataFrame, readings: pl.DataFrame, name: str) -> pl.DataFrame:
        """Each wafer as it stands, then with each site's last reading, its last but one, and so on."""
        readings = readings.sort("last_run", "rank", descending=True)
        readings = readings.with_columns(version=pl.int_range(pl.len()).over(_CELL))
        which = ["index", "version"]
        others = readings.pivot("site", index=which, values="value")
        if gauge := gauge_columns(self.profile).get(name):
            gauges = readings.group_by(which).agg(pl.col("gauge").first().alias(per_wafer_name(gauge)))
            others = others.join(gauges, which)
        standing = others.select("index", version=pl.lit(_STANDING, pl.Int64)).unique()
        versions = wafers.join(pl.concat([standing, others.select(which)]), "index")
        return versions.update(others, on=which)

    def _with_news(self) -> pl.DataFrame:
        """The wafers that have a row which this run is the first to find in its file."""
        news = [rows.filter("is_news") if "is_news" in rows.columns else rows for rows in self.rows.values()]
        return pl.concat(rows.select("index") for rows in news)


def _sites_in(table: Table, rows: pl.DataFrame, wanted: Mapping[str, pl.DataType]) -> list[long.SpreadColumn]:
    """Where the table has readings of these sites."""
    if table.schema.kind == "long":
        return [
            each for each in long.spread_columns(rows) if wanted.get(each.name) == rows[each.source].dtype
        ]
    present = set(rows.columns)
    return [long.SpreadColumn(name, name, "") for name in wanted if name in present and rows[name].count()]


def _giving(table: Table, rows: pl.DataFrame, sites: Sequence[long.SpreadColumn]) -> pl.DataFrame:
    """The rows that give some of these sites, or that can take their place, as a log's blank row does."""
    if table.schema.kind == "long":
        return rows.filter(pl.col("label").is_in([site.label for site in sites]))
    has_reading = pl.any_horizontal(pl.col(site.name).is_not_null() for site in sites)
    return rows.filter(has_reading if table.schema.metrology else has_reading.any().over("index"))


def _visits(table: Table, rows: pl.DataFrame) -> pl.Series:
    """Each wafer's index, as often as the table gives one of its sites."""
    if table.schema.kind == "wide":
        return rows["index"]
    return rows.select("index", repeat=pl.int_range(pl.len()).over("index", "label")).unique()["index"]


def _contenders(readings: pl.DataFrame) -> pl.DataFrame:
    """A row that stands apart below its table may be of another, so it overrules only its like."""
    if not readings["apart"].any():
        return _not_overruled(readings)
    below = _not_overruled(readings).filter("apart")
    return pl.concat([_not_overruled(readings.filter(~pl.col("apart"))), below])


def _not_overruled(readings: pl.DataFrame) -> pl.DataFrame:
    """The readings than which none of the same site is known to be later.

    One that comes again in another file may be a copy or a new measurement, so it counts from both runs.
    """
    readings = readings.filter((pl.col("latest") >= pl.col("earliest").max().over(_CELL)).fill_null(True))
    is_newest = pl.col("first_run") == pl.col("first_run").max()
    came_again_since = pl.col("last_run") > pl.col("last_run").filter(is_newest).max()
    return readings.filter((is_newest | came_again_since).over(_CELL))
