"""From a step's decisions to the tables of a run folder, and their summary."""

from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

import polars as pl

from hcm_monitor import __version__
from hcm_monitor.alerts.records import BlindSpot
from hcm_monitor.alerts.views import blind_spots_since, incident_table, incidents_since, with_incidents
from hcm_monitor.calibration.record import CalibratedModel
from hcm_monitor.disposition.book import LotBook
from hcm_monitor.disposition.closed import ClosedLots
from hcm_monitor.disposition.records import LogEntry, OpenLot
from hcm_monitor.disposition.sheets import write_sheet
from hcm_monitor.disposition.words import by_action, open_lots
from hcm_monitor.logs import Account
from hcm_monitor.run_folder import counting
from hcm_monitor.run_folder.summary import Counts, ModelUsed, RunSummary
from hcm_monitor.run_folder.tables import RunFolder, RunTables
from hcm_monitor.scoring.actions import lot_urgency
from hcm_monitor.scoring.step import Decisions
from hcm_monitor.storage.tables import write_excel_csv, write_frames
from hcm_monitor.table.columns import OUT_AS_MEASURED, context_columns

NO_NEW_WAFERS = "no_new_wafers"


@dataclass(frozen=True, kw_only=True)
class RunWriter:
    model: CalibratedModel
    started: datetime
    history: Path | None = None
    shown_run: int = -1  # the last whose alerts an earlier folder has
    unshown: list[LogEntry] = field(default_factory=list)  # of the runs since

    def write(
        self, folder: RunFolder, tables: RunTables, decisions: Decisions, account: Account
    ) -> tuple[RunSummary, pl.DataFrame]:
        """Gives the summary, which is not written yet, and the table of lots."""
        saved = self.model.saved
        calibration = self.model.calibration
        profile = self.model.profile
        alerts = decisions.state.alerts
        if self.history is None:  # there is nothing to follow, and a blind spot says it all
            alerts = [
                replace(each, shown_as="blind_spot") if each.shown_as == "data_gap" else each
                for each in alerts
            ]
        incidents = incidents_since(alerts, self.shown_run)

        tally = counting.Tally(profile, saved.model.targets)
        write_frames(
            folder.wafers, map(tally.add, tables.wafers), compression="snappy"
        )  # it is read again at once
        write_frames(
            folder.measured_late, (tally.add_late(rows) for rows in tables.measured_late if rows.height)
        )
        lots = with_incidents(tables.lots, alerts).sort(lot_urgency(), "lot", descending=[True, False])
        lots.write_parquet(folder.lots)
        lists = pl.col("reasons", OUT_AS_MEASURED, "incidents")
        write_excel_csv(
            folder.flagged_lots, lots.filter(status="flagged").with_columns(lists.list.join("; "))
        )
        write_excel_csv(folder.incidents, incident_table(incidents))
        if tables.chosen is not None:
            write_excel_csv(folder.measure_next, tables.chosen)

        counts = tally.counts(lots, decisions.state.waiting.height, tables.measured_twice)
        blind_spots = blind_spots_since(alerts, self.shown_run, decisions.run)
        summary = RunSummary(
            version=__version__,
            created_at=self.started.isoformat(timespec="seconds"),
            outcome=counting.outcome_of(counts),
            counts=counts,
            incidents=incidents,
            blind_spots=blind_spots + _without_new_wafers(counts, decisions),
            lots_by_reason=counting.lots_by_reason(lots),
            lots_by_action=counting.lots_by_action(lots),
            expected_by_chance=calibration.chance_rate * counts.lots,
            period=tally.period,
            model=ModelUsed(
                id=saved.id,
                folder=str(saved.folder),
                trained_at=saved.training.trained_at,
                period=saved.training.period,
            ),
            history_run=decisions.run if self.history else None,
            history=str(self.history) if self.history else None,
            first_history_run=self.shown_run + 1 if self.history else None,
            context_columns=context_columns(profile),
            unchecked=counting.without_spec(tally.contexts, calibration),
            risk=tally.outlook(decisions.risk_check),
            sampling=decisions.sampling,
            metrics=tally.metrics,
            health=decisions.health,
            logs=account,
            calibration=calibration,
        )
        if decisions.book:
            summary = self._with_open_lots(summary, folder, decisions.book)
        return summary, lots

    def _with_open_lots(self, summary: RunSummary, folder: RunFolder, book: LotBook) -> RunSummary:
        lots = open_lots(book.now_standing)
        write_sheet(folder.open_lots, OpenLot, lots)
        held = [lot.lot for lot in lots if lot.action == "hold"]
        closed = ClosedLots.of([*self.unshown, *book.entries], set(held))
        released = {entry.subject for entry in book.entries if entry.old == "hold" != entry.new}
        again = [lot for lot in held if lot in released]
        return replace(
            summary, open_lots=by_action(lots), held_lots=held, held_again=again, closed_lots=closed
        )


def _without_new_wafers(counts: Counts, decisions: Decisions) -> list[BlindSpot]:
    """Such a run would read as all clear. One with no lots at all is empty, as its exit code says."""
    is_a_round = decisions.sampling and counts.measured  # an escape target expects runs of results alone
    if counts.lots and not (counts.flagged_lots or counts.wafers or decisions.scored or is_a_round):
        text = "No new wafer came, and only earlier ones were judged again. Check that the logs are arriving."
        return [BlindSpot(NO_NEW_WAFERS, text)]
    return []
