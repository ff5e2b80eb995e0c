"""`score`: load the line's state, read what is new, take the step, and commit once.

Refusing another line's logs, whose wafers a history would take for its own.
"""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

import polars as pl

from hcm_monitor.alerts.records import BlindSpot
from hcm_monitor.disposition.records import LogEntry
from hcm_monitor.errors import HcmError, UsageError
from hcm_monitor.history.commit import OWED, Recovered, commit, owed_file, pending_folder, recover, write_run
from hcm_monitor.history.facts import Arrivals, open_arrivals
from hcm_monitor.history.folder import run_path
from hcm_monitor.history.line_state import load_state
from hcm_monitor.history.runs import History, earlier_reports, open_history
from hcm_monitor.notifying.messages import of_night, read_owed, write_owed
from hcm_monitor.run_folder.summary import RunSummary, read_summary, summary_in, write_summary
from hcm_monitor.run_folder.tables import RunFolder, RunTables, write_wafers_csv
from hcm_monitor.run_folder.upgrade import opened
from hcm_monitor.run_folder.writing import RunWriter
from hcm_monitor.scoring.sampling import Budget
from hcm_monitor.scoring.standing import ENTRIES, entries_in
from hcm_monitor.scoring.step import Decisions, Step
from hcm_monitor.storage.atomic import discard, fresh_folder, write_text
from hcm_monitor.storage.documents import check_replaceable, drafting, staged
from hcm_monitor.table.views import is_out_as_measured
from hcm_monitor.wafers import Sources, open_logs
from hcm_monitor.wafers.joining import OrderingWarning

_OWN_HISTORY = "Give each line a --history of its own."


def check_same_line(history: History, arrivals: Arrivals, decisions: Decisions) -> None:
    """A new model, a new name or a new folder is ordinary. It takes two signs to tell another line."""
    known_as = history.state.name
    name = arrivals.logs.profile.name
    is_renamed = bool(known_as and name) and known_as != name
    is_elsewhere = not arrivals.is_from_known_folder
    if is_renamed and is_elsewhere and arrivals.logs.parts:
        raise HcmError(
            f"This is the history of the line {known_as!r}, and the model and logs are of {name!r}.",
            f"{_OWN_HISTORY} If they are one line, give the model that name with `calibrate --profile`.",
            history.folder,
        )
    # In files from a known folder, or in frames, another time is a sign of rework and not of another line.
    is_in_strange_files = is_elsewhere and bool(arrivals.logs.account.files)
    overruled = pl.concat(part.overruled for part in decisions.parts)
    outdated = arrivals.logs.counts.with_warning(OrderingWarning.OUTDATED)
    if is_in_strange_files:
        clashing = pl.concat([overruled["lot"], outdated["lot"]])
        wafers = decisions.scored + outdated.height
    else:
        clashing = overruled.filter(is_later_pass=False)["lot"]
        wafers = decisions.scored
    is_most = 2 * len(clashing) > wafers and clashing.n_unique() > 1
    if is_most and (is_renamed or is_elsewhere):
        raise HcmError(
            f"{len(clashing):,} of these wafers are in the history with other inputs, from other files, "
            "so they seem to be of another line.",
            f"{_OWN_HISTORY} If they are corrections, put them in the folder of the first logs.",
            history.folder,
        )


MISPLACED_RUN = "misplaced_run"
_SCRATCH = ".scratch"  # inside the unfinished run folder, which a cluster's workers can see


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
            with open_logs(
                self.logs,
                step.profile,
                metrology=self.metrology,
                scoring=True,
                runner=step.runner,
                scratch=scratch,
                progress=step.progress,
                is_out=is_out_as_measured,
                trained_on=step.model.saved.model.encoder.context,
            ) as logs:
                decisions = step.run(
                    step.empty_state, logs, budget=self.budget, scratch=scratch, started=self.started
                )
                tables = RunTables.of(decisions)
                writer = RunWriter(model=step.model, started=self.started)
                summary, _ = writer.write(RunFolder(draft), tables, decisions, logs.account)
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
        earlier = summary_in(out) if self.destination.is_dated else None
        shown_run = _shown_run(history, earlier)
        state = load_state(history, step)
        with drafting(history.folder / ".draft") as draft:
            with open_arrivals(
                history,
                self.logs,
                step.profile,
                metrology=self.metrology,
                trained_on=step.model.saved.model.encoder.context,
                clock=step.clock_of(state),
                runner=step.runner,
                scratch=scratch,
                progress=step.progress,
            ) as arrivals:
                decisions = step.run(
                    state, arrivals.logs, budget=self.budget, scratch=scratch, started=self.started
                )
                check_same_line(history, arrivals, decisions)

                tables = RunTables.of(decisions)
                if earlier and tables.lots.height and decisions.book:
                    with opened(out) as folder:
                        tables = tables.after(folder, step.profile, decisions.book)
                writer = RunWriter(
                    model=step.model,
                    started=self.started,
                    history=history.folder,
                    shown_run=shown_run,
                    unshown=_log_since(history, shown_run),
                )
                summary, lots = writer.write(pending, tables, decisions, arrivals.logs.account)
                summary = replace(
                    summary,
                    blind_spots=[*summary.blind_spots, *_misplaced(recovered)],
                    earlier_reports=earlier_reports(history, lots, place, step.profile),
                )
                has_folder = not self._would_hide_more(summary)
                if not has_folder and earlier and earlier.history == summary.history:
                    # The folder stays, and an MES may gate lots on it.
                    write_text(out.open_lots, pending.open_lots.read_text(encoding="utf-8"))
                    if decisions.sampling:
                        write_text(out.measure_next, pending.measure_next.read_text(encoding="utf-8"))
                if not (has_folder or arrivals.logs.account.rows_read or arrivals.files.height):
                    discard(pending.path)
                    return Published(None, summary)
                write_run(
                    draft,
                    history,
                    step.model,
                    arrivals,
                    decisions,
                    summary,
                    None if has_folder else shown_run,
                )

            report = out.report.absolute() if has_folder and self.write_report else None
            news = [of_night(summary, lots, report)] if self.notifies else []
            write_owed(draft / OWED, [*read_owed(owed_file(history.folder)), *news])
            if not has_folder:
                discard(pending.path)
                commit(draft, history, None, None)
                return Published(None, summary)
            self._finish(pending, summary)
            check_replaceable(place, "run", self.destination.overwrite)
            commit(draft, history, pending.path, place)
        return Published(out, summary)

    def _would_hide_more(self, summary: RunSummary) -> bool:
        """A run with no wafers never replaces one that has some, or has more results."""
        if summary.outcome != "empty" or not self.destination.folder.summary.exists():
            return False
        existing = summary_in(self.destination.folder)
        return (
            existing is None
            or existing.outcome != "empty"
            or existing.counts.measured > summary.counts.measured
        )

    def _finish(self, draft: RunFolder, summary: RunSummary) -> None:
        shutil.rmtree(draft.path / _SCRATCH, ignore_errors=True)
        write_summary(draft, summary)
        write_wafers_csv(draft, self.step.profile)
        if self.write_report:
            self.write_report(draft.path, draft.report)


def _shown_run(history: History, earlier: RunSummary | None) -> int:
    """The last run whose alerts are in another folder than this run's. `earlier` is what that has so far."""
    if earlier and earlier.history_run:
        return (earlier.first_history_run or earlier.history_run) - 1
    return history.next_run - 1 if history.state.shown_run is None else history.state.shown_run


def _log_since(history: History, run: int) -> list[LogEntry]:
    runs = (each for each in history.runs if each > run)
    return entries_in(history.of_runs("decisions", runs, ENTRIES).collect())


def _misplaced(recovered: Recovered | None) -> list[BlindSpot]:
    if recovered is None or recovered.folder == recovered.meant_for:
        return []
    text = (
        f"The last run's folder could not be put in {recovered.meant_for}. "
        f"Read its report in {recovered.folder}."
    )
    return [BlindSpot(MISPLACED_RUN, text)]
