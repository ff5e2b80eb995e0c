"""A model held in memory, which adds rows to a history as `score` would, and writes no run folder."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

import polars as pl

from hcm_monitor.calibration.record import load_calibrated
from hcm_monitor.errors import HcmError, UsageError, explains_system_errors
from hcm_monitor.history.commit import OWED, commit, owed_file, recover, write_run
from hcm_monitor.history.line_state import load_state
from hcm_monitor.history.lot_state import LotState, lot_states
from hcm_monitor.history.records import night_record
from hcm_monitor.history.runs import History, open_history
from hcm_monitor.nightly.command import Arrivals, check_same_line, last_shown_run, open_arrivals
from hcm_monitor.notifying import read_owed, write_owed
from hcm_monitor.run_folder.writing import RunWriter
from hcm_monitor.scoring.state import LineState
from hcm_monitor.scoring.step import Step
from hcm_monitor.storage.atomic import in_force
from hcm_monitor.storage.documents import drafting
from hcm_monitor.wafers import Logs
from hcm_monitor.wafers.table import IDS, NO_BATCH_ID, NO_LOT_ID, NO_WAFER_ID
from hcm_monitor.wording import counted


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
        """Add a run, unless the history has every row. Rows that cannot be read raise a UsageError."""
        with open_history(self.history, wait) as history, drafting(history.folder / ".draft") as draft:
            self._follow_model()
            recover(history)
            state = load_state(history, self._step)
            clock = self._step.clock_of(state)
            reading = open_arrivals(
                history, self._step, sources=logs, metrology=metrology, clock=clock, scratch=draft
            )
            try:
                with reading as arrivals:
                    lots = _lots_in(arrivals.logs)
                    is_new = arrivals.logs.counts.fresh_rows > 0
                    if is_new:
                        self._write_run(draft, history, state, arrivals, by)
            except HcmError as error:
                if isinstance(error.where, Path):  # a file of ours is at fault, and not the rows
                    raise
                raise UsageError(error.cause, error.remedy, error.where) from None
            if is_new:
                commit(draft, history)
            return _as_recorded(history.with_next_run() if is_new else history, lots)

    def _write_run(
        self, draft: Path, history: History, state: LineState, arrivals: Arrivals, by: str
    ) -> None:
        model = self._step.model
        started = datetime.now(UTC)
        decisions = self._step.run(state, arrivals.logs, started=started)
        try:
            check_same_line(history, arrivals, decisions)
        except HcmError as error:
            raise UsageError(error.cause, error.remedy) from None
        shown_run = last_shown_run(history)
        writer = RunWriter(
            model=model, started=started, history=history.folder, shown_run=history.next_run - 1
        )
        summary = writer.summarise(decisions, arrivals.logs.account)
        night = night_record(decisions.run, summary, decisions.state.clock)
        write_run(
            draft,
            history,
            model,
            logs=arrivals.logs,
            files=arrivals.files,
            decisions=decisions,
            night=replace(night, posted_by=by),
            evidence=summary.evidence,
            shown_run=shown_run,  # so the next report tells of all that this run found
        )
        write_owed(draft / OWED, read_owed(owed_file(history.folder)))


def _lots_in(logs: Logs) -> list[str]:
    """List the lots that the rows are of. A row with no id is refused, since no answer could name it."""
    for lack in (NO_WAFER_ID, NO_LOT_ID, NO_BATCH_ID):
        if rows := logs.account.set_aside.get(lack):
            raise UsageError(f"There is {lack} in {counted(rows, 'row')}.", "Nothing was recorded.")
    ids = [*(part.load().ids for part in logs.parts), logs.counts.waiting, logs.counts.unmatched]
    return sorted({lot for table in ids for lot in table["lot"].drop_nulls()})


def _as_recorded(history: History, lots: list[str]) -> Recorded:
    states = lot_states(history, lots)
    listed = history.carried("list", IDS)
    if listed is None:
        wafers = [WaferId(each.lot, wafer) for each in states for wafer in each.wafers_to_measure]
    else:
        wafers = [WaferId(*ids) for ids in listed.iter_rows()]
    return Recorded(states, wafers, history.night(history.runs[-1]).warnings if history.runs else [])
