"""`score`: load the line's state, read what is new, take the step, and commit once."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

import polars as pl

from hcm_monitor.alerts.records import BlindSpot
from hcm_monitor.errors import UsageError
from hcm_monitor.history.commit import OWED, Recovered, commit, owed_file, pending_folder, recover, write_run
from hcm_monitor.history.folder import run_path
from hcm_monitor.history.line_state import load_state
from hcm_monitor.history.records import night_record
from hcm_monitor.history.runs import History, open_history, report_of
from hcm_monitor.nightly.arrivals import check_same_line, open_arrivals, reader_for
from hcm_monitor.notifying import of_night, read_owed, write_owed
from hcm_monitor.run_folder.summary import EarlierReport, RunSummary, read_summary, summary_in, write_summary
from hcm_monitor.run_folder.tables import RunFolder, RunTables, write_wafers_csv
from hcm_monitor.run_folder.upgrade import opened
from hcm_monitor.run_folder.writing import RunWriter
from hcm_monitor.scoring.sampling import Budget
from hcm_monitor.scoring.standing import ENTRIES, entries_in
from hcm_monitor.scoring.state import PREDICTION_IDS, VERDICTS
from hcm_monitor.scoring.step import Step
from hcm_monitor.storage.atomic import discard, fresh_folder, write_text
from hcm_monitor.storage.documents import check_replaceable, drafting, staged
from hcm_monitor.wafers import Sources

MISPLACED_RUN = "misplaced_run"
_SCRATCH = ".scratch"  # inside the unfinished run folder, which a cluster's workers can see
_MOST_LOTS = 300  # the most urgent: a report lists no more


@dataclass(frozen=True)
class Destination:
    folder: RunFolder
    overwrite: bool
    is_dated: bool  # the folder is named by its night, so a run that replaces it keeps its wafers
    history: Path | None


@dataclass(frozen=True)
class Published:
    folder: RunFolder | None  # None if there was nothing new, and an earlier run folder was left as it is
    summary: RunSummary


def prepare_destination(out: str, overwrite: bool, history: Path | None) -> Destination:
    """Fill in {date} and {time}, and refuse a folder that cannot be used before any work is done."""
    now = datetime.now()
    path = Path(out.replace("{date}", f"{now:%Y-%m-%d}").replace("{time}", f"{now:%H%M%S}"))
    existing = summary_in(RunFolder(path))
    overwrite = overwrite or (existing is not None and existing.outcome == "empty")
    # With a history, "nothing new" is no failure, so an existing run is an obstacle only later.
    check_replaceable(path, "run", overwrite or history is not None)
    if history is not None and history.resolve().is_relative_to(path.resolve()):
        raise UsageError("The history cannot lie in the run folder.", "Give --history a folder of its own.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return Destination(RunFolder(path), overwrite, is_dated="{date}" in out, history=history)


@dataclass(frozen=True, kw_only=True)
class ScoreCommand:
    step: Step
    logs: Sources
    metrology: Sources | None
    budget: Budget
    destination: Destination
    write_report: Callable[[Path, Path], None] | None  # given the run folder and the page
    notifies: bool  # so its messages are owed from its commit on
    started: datetime = field(default_factory=lambda: datetime.now(UTC))

    def run(self) -> Published:
        if self.destination.history is None:
            return self._without_history()
        with open_history(self.destination.history) as history:
            recovered = recover(history)
            pending = fresh_folder(pending_folder(history, self.destination.folder.path.resolve()))
            try:
                published = self._with_history(history, RunFolder(pending), recovered)
            except BaseException:
                if not run_path(history.folder, history.next_run).exists():  # or else `recover` needs it
                    shutil.rmtree(pending, ignore_errors=True)
                raise
        if recovered and published.summary.outcome == "empty":  # the killed run's result was never shown
            return Published(RunFolder(recovered.folder), read_summary(RunFolder(recovered.folder)))
        return published

    def _without_history(self) -> Published:
        step = self.step
        out = self.destination.folder
        with staged(out.path, "run", self.destination.overwrite) as draft:
            scratch = fresh_folder(draft / _SCRATCH)
            with reader_for(step, scratch)(self.logs, metrology=self.metrology) as logs:
                state = step.empty_state
                decisions = step.run(state, logs, budget=self.budget, scratch=scratch, started=self.started)
                writer = RunWriter(model=step.model, started=self.started)
                summary, _ = writer.write(RunFolder(draft), RunTables.of(decisions), decisions, logs.account)
            if self._would_hide_more(summary):
                discard(draft)  # so there is nothing to put in place
                return Published(None, summary)
            self._finish(RunFolder(draft), summary)
        return Published(out, summary)

    def _with_history(self, history: History, pending: RunFolder, recovered: Recovered | None) -> Published:
        step = self.step
        out = self.destination.folder
        place = out.path.resolve()
        scratch = fresh_folder(pending.path / _SCRATCH)
        earlier = summary_in(out) if self.destination.is_dated else None  # of the same night
        shown_run = _shown_run(history, earlier)
        since_shown = history.of_runs("decisions", (run for run in history.runs if run > shown_run), ENTRIES)
        writer = RunWriter(
            model=step.model,
            started=self.started,
            history=history.folder,
            shown_run=shown_run,
            unshown=entries_in(since_shown.collect()),
        )
        state = load_state(history, step)
        clock = step.clock_of(state)
        reading = open_arrivals(
            history, step, sources=self.logs, metrology=self.metrology, clock=clock, scratch=scratch
        )
        with drafting(history.folder / ".draft") as draft:
            with reading as arrivals:
                logs = arrivals.logs
                decisions = step.run(state, logs, budget=self.budget, scratch=scratch, started=self.started)
                check_same_line(history, arrivals, decisions)

                tables = RunTables.of(decisions)
                if earlier and tables.lots.height and decisions.book:
                    with opened(out) as folder:
                        tables = tables.after(folder, step.profile, decisions.book)
                summary, lots = writer.write(pending, tables, decisions, logs.account)
                summary = replace(
                    summary,
                    blind_spots=[*summary.blind_spots, *_misplaced(recovered)],
                    earlier_reports=self._earlier_reports(history, lots, place),
                )

                has_folder = not self._would_hide_more(summary)
                if not has_folder and earlier and earlier.history == summary.history:
                    # The earlier folder stays, and an MES may gate lots on it.
                    write_text(out.open_lots, pending.open_lots.read_text(encoding="utf-8"))
                    if decisions.sampling:
                        write_text(out.measure_next, pending.measure_next.read_text(encoding="utf-8"))
                if not (has_folder or logs.account.rows_read or arrivals.files.height):
                    discard(pending.path)  # there is nothing to record either
                    return Published(None, summary)
                write_run(
                    draft,
                    history,
                    step.model,
                    logs=logs,
                    files=arrivals.files,
                    decisions=decisions,
                    night=night_record(decisions.run, summary, decisions.state.clock),
                    shown_run=None if has_folder else shown_run,
                )

            report = out.report.absolute() if has_folder and self.write_report else None
            news = [of_night(summary, lots, report)] if self.notifies else []
            write_owed(draft / OWED, [*read_owed(owed_file(history.folder)), *news])
            if not has_folder:
                discard(pending.path)
                commit(draft, history)
                return Published(None, summary)
            self._finish(pending, summary)
            check_replaceable(place, "run", self.destination.overwrite)
            commit(draft, history, staged=pending.path, out=place)
        return Published(out, summary)

    def _would_hide_more(self, summary: RunSummary) -> bool:
        """Tell whether a run with no wafers would replace a run folder that has some, or has more results."""
        if summary.outcome != "empty" or not self.destination.folder.summary.exists():
            return False
        existing = summary_in(self.destination.folder)
        if existing is None or existing.outcome != "empty":
            return True
        return existing.counts.measured > summary.counts.measured

    def _finish(self, draft: RunFolder, summary: RunSummary) -> None:
        shutil.rmtree(draft.path / _SCRATCH, ignore_errors=True)
        write_summary(draft, summary)
        write_wafers_csv(draft, self.step.profile)
        if self.write_report:
            self.write_report(draft.path, draft.report)

    def _earlier_reports(self, history: History, lots: pl.DataFrame, place: Path) -> list[EarlierReport]:
        """Link each lot that earlier runs had too: to the last run that flagged it, or else to its first."""
        lots = lots[:, ["lot", "first_time"]].head(_MOST_LOTS)
        scored = history.of_lots("predictions", lots["lot"], PREDICTION_IDS).with_columns(flagged=False)
        flagged = history.of_lots("verdicts", lots["lot"], VERDICTS).filter(pl.col("status") != "unflagged")
        rows = pl.concat([scored, flagged.select(*PREDICTION_IDS, flagged=True)]).join(lots, "lot")
        is_same_lot = pl.col("time") > pl.col("first_time") - self.step.profile.route.ids_reused_after
        linked_run = pl.coalesce(pl.col("run").filter("flagged").max(), pl.col("run").min())
        links = rows.filter(is_same_lot.fill_null(True)).group_by("lot").agg(linked_run).sort("run", "lot")
        return [
            EarlierReport(run=run, day=history.night(run).day, report=_link(history, run, place), lots=own)
            for run, own in links.group_by("run", maintain_order=True).agg("lot").iter_rows()
        ]


def _link(history: History, run: int, place: Path) -> str | None:
    """Return the path from a run folder in `place` to that run's report, if there can be one."""
    report = report_of(history, run)
    if report is None or report.parent == place or report.anchor != place.anchor:
        return None
    return Path(os.path.relpath(report, place)).as_posix()


def _shown_run(history: History, earlier: RunSummary | None) -> int:
    """Return the last run whose alerts are in another folder than this run's, which so far has `earlier`."""
    if earlier and earlier.history_run:
        return (earlier.first_history_run or earlier.history_run) - 1
    return history.next_run - 1 if history.state.shown_run is None else history.state.shown_run


def _misplaced(recovered: Recovered | None) -> list[BlindSpot]:
    if recovered is None or recovered.folder == recovered.meant_for:
        return []
    cause = f"The last run's folder could not be put in {recovered.meant_for}."
    return [BlindSpot(MISPLACED_RUN, f"{cause} Read its report in {recovered.folder}.")]
