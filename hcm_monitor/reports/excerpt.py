"""As much of a run folder as a page can show. One pass over the wafers keeps a bounded number of them."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.disposition.records import OpenLot
from hcm_monitor.profile import Profile
from hcm_monitor.reports.accuracy import measured_wafers, most_dots
from hcm_monitor.reports.display import WAFER_NAME
from hcm_monitor.run_folder.summary import RunSummary, read_summary
from hcm_monitor.run_folder.tables import RunFolder
from hcm_monitor.run_folder.upgrade import opened
from hcm_monitor.storage.documents import from_json
from hcm_monitor.storage.tables import read_batches, read_excel_csv, read_rows
from hcm_monitor.table.columns import (
    OUT_AS_MEASURED,
    context_columns,
    each_measurement,
    worst_u_over_threshold,
)
from hcm_monitor.table.quality import Misses
from hcm_monitor.table.views import MeasurementView

MOST_LOTS = 300  # in the table of all lots
MOST_FLAGGED = 100  # lots whose wafers are read
MOST_SLOTS = 50  # wafers of one lot
MOST_ON_TIMELINE = 2000  # of the flagged wafers, and again of the others
_MOST_SEARCHABLE = 8000  # wafers
_MOST_SEARCHABLE_SITES = 3_000_000  # over all of them, for memory's sake


@dataclass(frozen=True, kw_only=True)
class Excerpt:
    summary: RunSummary
    lots: pl.DataFrame  # the worst MOST_LOTS
    wafers: pl.DataFrame  # the worst MOST_SLOTS of each of the worst flagged lots, in input order
    wafers_in_run: Counter[str]  # of each of those lots
    searchable_lots: pl.DataFrame  # the most urgent
    searchable: pl.DataFrame  # their wafers
    updated: pl.DataFrame  # the first few
    timeline: pl.DataFrame  # a sample: row, name, time, novelty, flagged, doubt
    measured: dict[str, pl.DataFrame]  # a sample per measurement, from `measured_wafers`
    by_context: dict[str, pl.DataFrame]  # per context column: totals by value
    predicted_classes: dict[str, Counter[str]]
    misses: dict[str, Misses]  # of the measurements that have results
    chosen: pl.DataFrame | None  # lot, wafer and reason; None without --capacity
    open_lots: list[OpenLot]

    @property
    def profile(self) -> Profile:
        return self.summary.calibration.profile

    def noise(self, name: str) -> float:
        """A measurement's usual error, which sets how many of its digits are worth showing."""
        return self.summary.calibration.measurements[name].quality.error


def read_excerpt(folder: RunFolder) -> Excerpt:
    with opened(folder) as current:
        return _read(current)


def _read(folder: RunFolder) -> Excerpt:
    summary = read_summary(folder)
    profile = summary.calibration.profile
    most_searchable = min(_MOST_SEARCHABLE, _MOST_SEARCHABLE_SITES // len(profile.all_targets()))
    fits = summary.counts.wafers + summary.counts.updated <= most_searchable
    searchable_lots = _most_urgent(folder, math.inf if fits else most_searchable)
    lots = next(read_batches(folder.lots)).head(MOST_LOTS)
    flagged_lots = lots.filter(status="flagged")["lot"].head(MOST_FLAGGED).to_list()
    sampler = _Sampler(summary, flagged_lots, searchable_lots["lot"])
    for batch in read_batches(folder.wafers, [*_sampled_columns(profile), OUT_AS_MEASURED]):
        sampler.add(batch)
    if summary.counts.measured_late or folder.measured_late.exists():
        for batch in read_batches(folder.measured_late, _sampled_columns(profile)):
            sampler.add_measured(batch)
    chosen = None
    if folder.measure_next.is_file():
        chosen = read_excel_csv(folder.measure_next).select("lot", "wafer", "reason")
    worst_rows = sampler.worst_wafers["row"].cast(pl.Int64).to_numpy()
    searchable_rows = np.array(sampler.searchable_rows[:most_searchable], dtype=int)
    rows = np.union1d(worst_rows, searchable_rows)
    both = read_rows(folder.wafers, rows)
    wafers = both.filter(np.isin(rows, worst_rows))
    searchable = both.filter(np.isin(rows, searchable_rows))
    return Excerpt(
        summary=summary,
        lots=lots,
        wafers=wafers,
        wafers_in_run=sampler.wafers_in_run,
        searchable_lots=searchable_lots,
        searchable=searchable,
        updated=sampler.updated,
        timeline=sampler.timeline,
        measured={name: sample.sort("draw") for name, sample in sampler.measured.items()},
        by_context=sampler.by_context,
        predicted_classes=sampler.predicted_classes,
        misses={name: found.misses for name, found in summary.metrics.items() if found and found.misses},
        chosen=chosen,
        open_lots=_open_lots(folder),
    )


def _open_lots(folder: RunFolder) -> list[OpenLot]:
    if not folder.open_lots.is_file():
        return []
    lists = pl.col("wafers_to_measure", "incidents").str.split("; ").list.filter(pl.element() != "")
    rows = read_excel_csv(folder.open_lots).with_columns(lists, pl.col("since").replace("", None))
    return [from_json(OpenLot, row) for row in rows.iter_rows(named=True)]


def _most_urgent(folder: RunFolder, most_wafers: float) -> pl.DataFrame:
    """One lot at least."""
    lots = pl.DataFrame()
    for batch in read_batches(folder.lots):
        lots = _extended(lots, batch)
        if lots["wafers"].sum() > most_wafers:
            break
    return lots.filter((pl.col("wafers").cum_sum() <= most_wafers) | (pl.int_range(pl.len()) == 0))


def _sampled_columns(profile: Profile) -> list[str]:
    """Those that are read of every wafer."""
    names = ["lot", "wafer", "time", "status", "reasons", "novelty", "updated", "severity"]
    for columns in each_measurement(profile):
        names += [columns.u, columns.threshold, columns.error, *columns.pred, *columns.measured]
    return [*names, *context_columns(profile).values()]


class _Sampler:
    """What is kept of the batches seen so far."""

    def __init__(self, summary: RunSummary, flagged_lots: list[str], searchable_lots: pl.Series) -> None:
        self.counts = summary.counts
        self.profile = summary.calibration.profile
        self.flagged_lots = flagged_lots
        self.searchable_lots = searchable_lots.implode()
        self.searchable_rows: list[int] = []
        self.rng = np.random.default_rng(0)
        self.rows_seen = 0
        self.worst_wafers = pl.DataFrame()
        self.wafers_in_run = Counter[str]()
        self.updated = pl.DataFrame()
        self.timeline = pl.DataFrame()
        self.measured = {name: pl.DataFrame() for name in self.profile.measurements}
        self.by_context = {name: pl.DataFrame() for name in self.profile.columns.context}
        self.predicted_classes: dict[str, Counter[str]] = {}

    def add(self, batch: pl.DataFrame) -> None:
        batch = batch.with_row_index("row", self.rows_seen)
        self.rows_seen += batch.height
        self._add_worst(batch)
        if len(self.searchable_rows) < _MOST_SEARCHABLE:
            is_searchable = batch["lot"].is_in(self.searchable_lots, nulls_equal=True)
            self.searchable_rows.extend(batch["row"].filter(is_searchable))
        updated = batch.filter(batch["updated"]).head(MOST_SLOTS)
        updated = updated.select("lot", "wafer", "reasons", OUT_AS_MEASURED)
        self.updated = _extended(self.updated, updated).head(MOST_SLOTS)
        new = batch.filter(~batch["updated"])
        self._add_to_timeline(new)
        self._add_to_context(new)
        self._add_classes(new)
        self.add_measured(new)

    def add_measured(self, batch: pl.DataFrame) -> None:
        """Keeps the wafers with the lowest random draws, which is a fair sample of any number."""
        for name, kept in self.measured.items():
            view = MeasurementView(batch, self.profile, name)
            found = measured_wafers(view.filter(view.columns.has_error))
            found = found.with_columns(draw=self.rng.random(found.height))
            self.measured[name] = _extended(kept, found).bottom_k(most_dots(self.profile), by="draw")

    def _add_worst(self, batch: pl.DataFrame) -> None:
        wafers = batch.select("row", "lot", "severity").filter(pl.col("lot").is_in(self.flagged_lots))
        self.wafers_in_run.update(wafers["lot"])
        place_in_lot = pl.col("severity").rank("ordinal", descending=True).over("lot")
        self.worst_wafers = _extended(self.worst_wafers, wafers).filter(place_in_lot <= MOST_SLOTS)

    def _add_to_timeline(self, new: pl.DataFrame) -> None:
        flagged = new["status"] == "flagged"
        of_its_kind = np.where(flagged, self.counts.flagged, self.counts.scored - self.counts.flagged)
        is_drawn = self.rng.random(new.height) * of_its_kind < MOST_ON_TIMELINE
        is_scored = (new["status"] != "unscored").to_numpy()
        doubt = worst_u_over_threshold(self.profile)
        points = new.select("row", "time", "novelty", name=WAFER_NAME, flagged=flagged, doubt=doubt)
        self.timeline = _extended(self.timeline, points.filter(is_drawn & is_scored))

    def _add_to_context(self, new: pl.DataFrame) -> None:
        for name, column in context_columns(self.profile).items():
            wafers = new.select(
                value=pl.col(column),
                wafers=pl.repeat(1, pl.len(), dtype=pl.Int64),
                flagged=(pl.col("status") == "flagged").cast(pl.Int64),
                unscored=(pl.col("status") == "unscored").cast(pl.Int64),
                doubt=worst_u_over_threshold(self.profile),
            )
            self.by_context[name] = _extended(self.by_context[name], wafers).group_by("value").sum()

    def _add_classes(self, new: pl.DataFrame) -> None:
        for name in self.profile.measurements:
            view = MeasurementView(new, self.profile, name)
            if view.kind.is_class:
                self.predicted_classes.setdefault(name, Counter()).update(view.predicted_class.drop_nulls())


def _extended(kept: pl.DataFrame, more: pl.DataFrame) -> pl.DataFrame:
    """Copied together, so that what is kept does not hold on to whole batches."""
    if not kept.width:
        kept = more.clear()
    return kept if more.is_empty() else pl.concat([kept, more], rechunk=True)
