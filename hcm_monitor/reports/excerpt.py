"""Reading as much of a run folder as its report can show, in one pass and in bounded memory."""

from collections import Counter, defaultdict

import numpy as np
import polars as pl

from hcm_monitor.alerts.lot_means import tool_columns
from hcm_monitor.disposition.records import OpenLot
from hcm_monitor.history.whole_lots import WholeLots, most_wafers
from hcm_monitor.reports.accuracy import WAFER_NAME, measured_wafers, most_dots
from hcm_monitor.reports.wafer_map import WorstSiteMap, worst_sites
from hcm_monitor.run_folder.summary import read_summary
from hcm_monitor.run_folder.tables import RunFolder
from hcm_monitor.scoring.verdicts import is_open
from hcm_monitor.storage.documents import from_json
from hcm_monitor.storage.tables import read_batches, read_excel_csv, read_rows
from hcm_monitor.table.columns import (
    OUT_AS_MEASURED,
    context_columns,
    each_measurement,
    worst_site_columns,
    worst_u_over_threshold,
)
from hcm_monitor.table.reasons import verdict_in_words
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wording import counted

_MOST_LOTS = 300  # in the table of all lots
_MOST_ON_TIMELINE = 2000  # of the flagged wafers, and again of the others


class Excerpt:
    """A run's summary, its most urgent lots whole, and samples and totals of all its wafers."""

    def __init__(self, folder: RunFolder) -> None:
        self.summary = read_summary(folder)
        self.calibration = self.summary.calibration
        self.profile = self.calibration.profile
        self.lots = next(read_batches(folder.lots)).head(_MOST_LOTS)  # the file has the worst first
        self.chosen = read_excel_csv(folder.measure_next) if folder.measure_next.is_file() else None
        self._room = most_wafers(self.profile)
        self.urgent_lots = _most_urgent(folder, self._room)

        # Each batch of wafers adds to these.
        self.timeline = pl.DataFrame()  # a sample: row, lot, time, novelty, name, flagged, relative_u
        self.measured = defaultdict[str, pl.DataFrame](pl.DataFrame)  # a sample, for each measurement
        self.by_context = defaultdict[str, pl.DataFrame](pl.DataFrame)  # totals by each column's values
        self.worst_sites = defaultdict[str, pl.DataFrame](pl.DataFrame)  # of each scan, with lot and tools
        self.predicted_classes = defaultdict[str, Counter[str]](Counter)
        self._worst = pl.DataFrame()  # the rows of the urgent lots' wafers
        self._random = np.random.default_rng(0)
        self._scan(folder)

        wafers = read_rows(folder.wafers, self._worst["row"].sort().cast(pl.Int64).to_numpy())
        self.open_lots = _open_lots(folder) if folder.open_lots.is_file() else self._flagged_lots(wafers)
        self.whole = WholeLots.read(folder, wafers)

    def _flagged_lots(self, wafers: pl.DataFrame) -> list[OpenLot]:
        """Stand in for the open lots, where the folder knows of no other night."""
        worst_first_rows = wafers.filter(is_open(self.profile)).sort(
            "severity", descending=True, maintain_order=True
        )
        to_measure = dict(worst_first_rows.group_by("lot").agg(pl.col("wafer").fill_null("")).iter_rows())
        lots = []
        for lot in self.lots.filter(pl.col("action") != "none").iter_rows(named=True):
            reasons = verdict_in_words("flagged", lot["reasons"], lot[OUT_AS_MEASURED], None)
            flagged = lot["flagged_wafers"] + lot["unscored_wafers"]
            lots.append(
                OpenLot(
                    lot=lot["lot"] or "",
                    action=lot["action"],
                    since=None,
                    why=f"{flagged:,} of {counted(lot['wafers'], 'wafer')} flagged. Among them: {reasons}.",
                    ends_when="",
                    wafers_to_measure=to_measure.get(lot["lot"], []),
                    incidents=[],
                )
            )
        return lots

    def worst_site_map(self, title: str, name: str, sites: pl.DataFrame) -> WorstSiteMap:
        return WorstSiteMap(
            title, sites, self.profile, name, self.calibration.measurements[name].quality.error
        )

    def _scan(self, folder: RunFolder) -> None:
        names = ["lot", "wafer", "time", "status", "reasons", "novelty", "updated", "severity"]
        names += context_columns(self.profile).values()
        for columns in each_measurement(self.profile):
            names += [columns.u, columns.threshold, columns.error, *columns.pred, *columns.measured]
        names += [
            column for name in self.profile.measurements for column in worst_site_columns(self.profile, name)
        ]
        first_row = 0
        for batch in read_batches(folder.wafers, [*names, OUT_AS_MEASURED]):
            batch = batch.with_row_index("row", first_row)
            new = batch.filter(~batch["updated"])
            self._keep_worst(batch)
            self._sample_timeline(new)
            self._add_to_totals(new)
            self._sample_measured(new)
            first_row += batch.height
        if self.summary.counts.measured_late or folder.measured_late.exists():
            for batch in read_batches(folder.measured_late, names):
                self._sample_measured(batch)

    def _keep_worst(self, batch: pl.DataFrame) -> None:
        is_urgent = pl.col("lot").is_in(self.urgent_lots["lot"].implode(), nulls_equal=True)
        rows = _extended(self._worst, batch.filter(is_urgent).select("row", "severity"))
        self._worst = rows.top_k(self._room, by=["severity", "row"], reverse=[False, True])

    def _sample_timeline(self, new: pl.DataFrame) -> None:
        counts = self.summary.counts
        flagged = new["status"] == "flagged"
        of_its_kind = np.where(flagged, counts.flagged, counts.scored - counts.flagged)
        is_drawn = self._random.random(new.height) * of_its_kind < _MOST_ON_TIMELINE
        is_scored = (new["status"] != "unscored").to_numpy()
        relative_u = worst_u_over_threshold(self.profile)
        points = new.select(
            "row", "lot", "time", "novelty", name=WAFER_NAME, flagged=flagged, relative_u=relative_u
        )
        self.timeline = _extended(self.timeline, points.filter(is_drawn & is_scored))

    def _add_to_totals(self, new: pl.DataFrame) -> None:
        for name, column in context_columns(self.profile).items():
            wafers = new.select(
                value=pl.col(column),
                wafers=pl.repeat(1, pl.len(), dtype=pl.Int64),
                flagged=(pl.col("status") != "unflagged").cast(pl.Int64),
            )
            self.by_context[name] = _extended(self.by_context[name], wafers).group_by("value").sum()
        for name in self.profile.measurements:
            view = MeasurementView(new, self.profile, name)
            if view.kind.is_class:
                self.predicted_classes[name].update(view.predicted_class.drop_nulls())

    def _sample_measured(self, batch: pl.DataFrame) -> None:
        """Keep the wafers with the lowest random draws, which is a fair sample of any number."""
        for name in self.profile.measurements:
            view = MeasurementView(batch, self.profile, name)
            found = measured_wafers(view.filter(view.columns.has_error))
            found = found.with_columns(draw=self._random.random(found.height))
            kept = _extended(self.measured[name], found).bottom_k(most_dots(self.profile), by="draw")
            self.measured[name] = kept.sort("draw")
            if self.profile.worst_site(name):
                tools = {f"by {tool}": batch[ours] for tool, ours in tool_columns(self.profile).items()}
                sites = worst_sites(view).with_columns(lot=batch["lot"], **tools)
                self.worst_sites[name] = _extended(self.worst_sites[name], sites.drop_nulls("x"))


def _open_lots(folder: RunFolder) -> list[OpenLot]:
    lists = pl.col("wafers_to_measure", "incidents").str.split("; ").list.filter(pl.element() != "")
    rows = read_excel_csv(folder.open_lots).with_columns(lists, pl.col("since").replace("", None))
    return [from_json(OpenLot, row) for row in rows.iter_rows(named=True)]


def _most_urgent(folder: RunFolder, room: int) -> pl.DataFrame:
    """Read the first lots that have no more than so many wafers in all, and at least one lot."""
    lots = pl.DataFrame()
    for batch in read_batches(folder.lots):
        lots = _extended(lots, batch)
        if lots["wafers"].sum() > room:
            break
    return lots.filter((pl.col("wafers").cum_sum() <= room) | (pl.int_range(pl.len()) == 0))


def _extended(kept: pl.DataFrame, more: pl.DataFrame) -> pl.DataFrame:
    """Append by copying, so that what is kept does not hold on to whole batches."""
    if not kept.width:
        kept = more.clear()
    return kept if more.is_empty() else pl.concat([kept, more], rechunk=True)
