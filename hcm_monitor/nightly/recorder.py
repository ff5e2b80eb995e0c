"""A model held in memory, which adds rows to a history as `score` would, and writes no run folder."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

import polars as pl

from hcm_monitor.calibration.record import load_calibrated
from hcm_monitor.errors import HcmError, UsageError, explains_system_errors
from hcm_monitor.history.commit import OWED, commit, owed_file, recover, write_run
from hcm_monitor.history.line_state import book_on_record, load_state
from hcm_monitor.history.lot_state import LotState, lot_states
from hcm_monitor.history.records import night_record
from hcm_monitor.history.runs import History, open_history
from hcm_monitor.nightly.command import Arrivals, last_shown_run, loss_of_last_run, open_arrivals
from hcm_monitor.notifying import read_owed, write_owed
from hcm_monitor.run_folder.writing import NO_NEW_WAFERS, RunWriter
from hcm_monitor.scoring.state import LineState
from hcm_monitor.scoring.step import Decisions, Step
from hcm_monitor.storage.atomic import in_force
from hcm_monitor.storage.documents import drafting
from hcm_monitor.storage.tables import fetch
from hcm_monitor.wafers import Logs
from hcm_monitor.wafers.table import IDS, NO_BATCH_ID, NO_LOT_ID, NO_WAFER_ID
from hcm_monitor.wording import counted

_OF_UNUSED_RESULTS = ("unreadable_metrology", "early_metrology", "unused_file")
_REFUSED = "Nothing was recorded."


@dataclass(frozen=True)
class WaferId:
    lot: str
    wafer: str


@dataclass(frozen=True)
class Recorded:
    """How things stand once some rows are on record."""

    lots: list[LotState]  # that the rows are of
    measure_next: list[WaferId]  # an escape target's whole list; without one, what those lots wait for
    warnings: list[str]  # of the line's last run: its blind spots, and findings on the model's health


class Recorder:
    """Takes one call at a time. It loads the model again whenever that folder has changed."""

    def __init__(self, model: Path, history: Path) -> None:
        self.model = model
        self.history = history
        self._stamp: object = None
        self._follow_model()

    def _follow_model(self) -> None:
        """Load it if it has changed. Its files are replaced, and never written in place."""
        files = (path.stat() for path in sorted(in_force(self.model).glob("*.json")))
        stamp = [(each.st_ino, each.st_mtime_ns) for each in files]
        if stamp != self._stamp:
            self._step = Step(model=load_calibrated(self.model), explains=True, has_report=False)
            self._stamp = stamp

    @explains_system_errors
    def record(
        self, logs: Sequence[pl.DataFrame], metrology: Sequence[pl.DataFrame], *, by: str, wait: float
    ) -> Recorded:
        """Add a run, unless the history has every row. Rows that cannot be used raise a UsageError."""
        with open_history(self.history, wait) as history, drafting(history.folder / ".draft") as draft:
            self._follow_model()
            recover(history)
            state = load_state(history, self._step)
            clock = self._step.clock_of(state)
            try:
                with open_arrivals(
                    history, self._step, sources=logs, metrology=metrology, clock=clock, scratch=draft
                ) as arrivals:
                    lots = _lots_in(arrivals.logs)
                    decisions = self._decide(history, state, arrivals.logs, lots)
                    if decisions:
                        self._write_run(draft, history, arrivals, decisions, by)
            except HcmError as error:
                if isinstance(error.where, Path):  # a file of ours is at fault, and not the rows
                    raise
                raise UsageError(error.cause, error.remedy, error.where) from None
            if decisions:
                commit(draft, history)
            return _as_recorded(history.with_next_run() if decisions else history, lots)

    def _decide(self, history: History, state: LineState, logs: Logs, lots: list[str]) -> Decisions | None:
        """Take the step. Rows that came before count only if they fail a lot anew, as after a correction."""
        if logs.counts.fresh_rows or any(logs.findings.lost_results.values()):
            return self._step.run(state, logs)
        sites = self._step.profile.all_targets()
        if not any(column.count() for part in logs.parts for column in part.load().values[:, list(sites)]):
            return None
        decisions = self._step.run(state, logs)
        before = book_on_record(history)
        after = decisions.book or before
        holds_anew = any(after.action_of(lot) == "hold" != before.action_of(lot) for lot in lots)
        return decisions if holds_anew else None

    def _write_run(
        self, draft: Path, history: History, arrivals: Arrivals, decisions: Decisions, by: str
    ) -> None:
        _refuse_unused_results(decisions, arrivals.logs, history)
        model = self._step.model
        writer = RunWriter(
            model=model, started=datetime.now(UTC), history=history.folder, shown_run=decisions.run - 1
        )
        summary = writer.summarise(decisions, arrivals.logs.account)
        # A post of results alone is no sign that the logs have stopped.
        blind_spots = [spot for spot in summary.blind_spots if spot.kind != NO_NEW_WAFERS]
        blind_spots += loss_of_last_run(history)
        night = night_record(decisions.run, replace(summary, blind_spots=blind_spots), decisions.state.clock)
        write_run(
            draft,
            history,
            model,
            logs=arrivals.logs,
            files=arrivals.files,
            decisions=decisions,
            night=replace(night, posted_by=by),
            evidence=summary.evidence,
            shown_run=last_shown_run(history),  # so the next report tells of all that this run found
        )
        write_owed(draft / OWED, read_owed(owed_file(history.folder)))


def _lots_in(logs: Logs) -> list[str]:
    """List the lots that the rows or their wafers are of. No answer could name a row that has no id."""
    for lack in (NO_WAFER_ID, NO_LOT_ID, NO_BATCH_ID):
        if rows := logs.account.set_aside.get(lack):
            raise UsageError(f"There is {lack} in {counted(rows, 'row')}.", _REFUSED)
    tables = [part.load().ids for part in logs.parts]
    tables += [fetch(rows) for buckets in logs.facts.values() for rows in buckets]
    return sorted(logs.lots_of_batches().union(*(table["lot"].drop_nulls() for table in tables)))


def _refuse_unused_results(decisions: Decisions, logs: Logs, history: History) -> None:
    """Nobody reads a report before a posted lot moves on, so a result that cannot count must stop it."""
    for alert in decisions.state.alerts:
        if alert.kind in _OF_UNUSED_RESULTS and alert.found_run == decisions.run:
            raise UsageError(alert.text, _REFUSED)
    unmatched = logs.counts.unmatched
    scored = history.of_lots("predictions", unmatched["lot"].drop_nulls(), IDS)["lot"]
    with_logs = {*scored, *(lot for part in logs.parts for lot in part.load().ids.filter("logged")["lot"])}
    for lot, wafer in unmatched.iter_rows():
        if lot in with_logs:
            cause = f"Lot {lot} is scored, but its wafer {wafer} has a result and no log of the last step."
            raise UsageError(cause, f"Check the id, or post that log first. {_REFUSED}")


def _as_recorded(history: History, lots: list[str]) -> Recorded:
    states = lot_states(history, lots)
    listed = history.carried("list", IDS)
    if listed is None:
        wafers = [WaferId(each.lot, wafer) for each in states for wafer in each.wafers_to_measure]
    else:
        wafers = [WaferId(*ids) for ids in listed.iter_rows()]
    return Recorded(states, wafers, history.night(history.runs[-1]).warnings if history.runs else [])
