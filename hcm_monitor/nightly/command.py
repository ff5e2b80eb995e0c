"""`score`: load the line's state, choose the files that are new, take the step, and commit once."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import polars as pl

from hcm_monitor.alerts.records import BlindSpot, as_incident
from hcm_monitor.errors import HcmError, UsageError
from hcm_monitor.history.commit import OWED, Recovered, commit, owed_file, pending_folder, recover, write_run
from hcm_monitor.history.folder import run_path
from hcm_monitor.history.latest import KnownLine
from hcm_monitor.history.line_log import log_of_lots
from hcm_monitor.history.line_state import last_evidence, load_state
from hcm_monitor.history.records import FILES, night_record
from hcm_monitor.history.runs import History, StoredRows, open_history, report_of
from hcm_monitor.history.whole_lots import WholeLots, most_wafers, specs_that_were
from hcm_monitor.notifying import of_night, read_owed, write_owed
from hcm_monitor.paths import as_utf8
from hcm_monitor.profile import Profile
from hcm_monitor.readers.listing import Listing, Stamp, make_listing, stamp_of, without_files
from hcm_monitor.readers.s3 import S3, await_next_second
from hcm_monitor.readers.times import LineClock
from hcm_monitor.run_folder.summary import EarlierReport, RunSummary, read_summary, summary_in, write_summary
from hcm_monitor.run_folder.tables import RunFolder, RunTables, write_wafers_csv
from hcm_monitor.run_folder.writing import RunWriter, opened
from hcm_monitor.scoring.sampling import Budget
from hcm_monitor.scoring.standing import ENTRIES, entries_in
from hcm_monitor.scoring.state import entries_of
from hcm_monitor.scoring.step import Decisions, Step
from hcm_monitor.storage.atomic import discard, fresh_folder, write_text
from hcm_monitor.storage.documents import check_replaceable, drafting, staged
from hcm_monitor.table.views import is_out_as_measured
from hcm_monitor.wafers import Logs, Sources, open_logs
from hcm_monitor.wafers.account import OrderingWarning

_PASSED_OVER = "passed over"  # the settings of a file that is of no kind that we read
_OWN_HISTORY = "Give each line a --history of its own."

MISPLACED_RUN = "misplaced_run"
LOST_RUN = "lost_run"
MOST_WAIT = 600  # seconds, for another run or the server to finish writing
_SCRATCH = ".scratch"  # inside the unfinished run folder, which a cluster's workers can see
_MOST_OPEN_LOTS = 40  # that a report shows whole. Each may be in runs of its own, which are slow to read
_MOST_PAST_INCIDENTS = 12
_WAFERS_IN_A_LOT = 25


def reader_for(step: Step, scratch: Path | None = None) -> Callable[..., AbstractContextManager[Logs]]:
    """Return `open_logs`, set up to read the wafers that this step is to score."""
    return partial(
        open_logs,
        profile=step.profile,
        scoring=True,
        runner=step.runner,
        scratch=scratch,
        progress=step.progress,
        is_out=is_out_as_measured,
        trained_on=step.model.saved.model.encoder.context,
    )


@dataclass(frozen=True)
class Arrivals:
    logs: Logs  # its findings leave out what an earlier run reported of the same files
    files: pl.DataFrame  # their entries for the history
    is_from_known_folder: bool  # some log file lies where the history has read before


@contextmanager
def open_arrivals(
    history: History,
    step: Step,
    *,
    sources: Sources,
    metrology: Sources | None,
    clock: LineClock,
    scratch: Path,
) -> Iterator[Arrivals]:
    """Read the files that are new, have changed, or were last read with other settings.

    An unchanged file is read too if a trace or a scan that goes on began in it: a summary needs it whole.
    """
    recorded = history.files
    settings = _settings_hash(step.profile)
    logs, results = _listings(sources, metrology, recorded.filter(settings=settings))
    # Stamped before reading, so that a file which grows meanwhile counts as changed next time.
    stamps = _stamps([*logs.files, *logs.passed_over, *results.files, *results.passed_over])
    listed = recorded.filter(pl.col("path").is_in(list(stamps)))[:, ["path", "size", "modified", "settings"]]
    unchanged = {path: read_with for path, *stamp, read_with in listed.rows() if stamps[path] == tuple(stamp)}
    wanted = {path for path in stamps if unchanged.get(path) != settings}
    await_next_second([*logs.files, *results.files])
    while True:
        with reader_for(step, scratch)(
            _without_reported(logs, unchanged),
            metrology=_without_reported(results, unchanged),
            keep_unmatched=True,
            skip_incomplete=True,
            only=lambda path: _full(path) in wanted,
            past=StoredRows(history, step.profile, clock, frozenset(unchanged)),
        ) as read:
            related = _sharing_lots(recorded, read) & set(stamps)
            if related <= wanted:
                entries = _entries(read, stamps, settings)
                _forget_reported_losses(read, recorded)
                yield Arrivals(read, entries, _has_known_folder(logs, recorded))
                return
        wanted.update(related)


def _settings_hash(profile: Profile) -> str:
    """Hash what decides the rows that a file gives. A new model with the same columns reads nothing again."""
    reading = {"columns", "inputs", "missing", "aliases", "files", "derived", "traces", "long"}
    measurements = [(each.columns, each.kind, each.origin) for each in profile.measurements.values()]
    text = profile.model_dump_json(include=reading) + repr(measurements)
    for name, each in profile.measurements.items():
        if each.map:
            of_map = profile.maps[each.map].model_dump_json(exclude_defaults=True)
            text += f"{name} {each.figure} {each.sfqr} {of_map}"
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _listings(sources: Sources, metrology: Sources | None, read: pl.DataFrame) -> tuple[Listing, Listing]:
    """List the logs and the results, skipping the files that are as they were `read` and hold no trace."""
    done = read.filter(pl.col("lots").list.len() == 0)
    stamps = dict(zip(done["path"], done[:, ["size", "modified"]].rows(), strict=True))
    results = make_listing(metrology, stamps)
    logs = make_listing(sources, stamps)
    of_logs = set(_stamps(logs.files).values())  # a skipped file of results may be one of them, by a link
    alike = [Path(path) for path in results.skipped if stamps[path] in of_logs]
    return replace(logs, found=without_files(logs.found, [*results.found, *alike])), results


def _full(path: Path | str) -> str:
    return as_utf8(path if str(path).startswith(S3) else Path(path).absolute())


def _stamps(paths: list[Path]) -> dict[str, Stamp]:
    return {_full(path): stamp_of(path) for path in paths}


def _without_reported(listing: Listing, unchanged: dict[str, str | None]) -> Listing:
    """Name a file of another kind on the night that it comes, and not for ever after."""
    new = [path for path in listing.passed_over if _full(path) not in unchanged]
    return replace(listing, passed_over=new)


def _forget_reported_losses(logs: Logs, recorded: pl.DataFrame) -> None:
    """Stop a growing file from showing its old faults again each night."""
    reported = dict(recorded.filter(pl.col("lost_checksum") > 0).select("path", "lost_checksum").iter_rows())
    for file, checksum in logs.findings.lost_checksum.items():
        if checksum == reported.get(_full(file)):
            logs.findings.lost_results[file] = 0


def _sharing_lots(recorded: pl.DataFrame, logs: Logs) -> set[str]:
    lots = pl.Series([lot for of_file in logs.lots_by_file.values() for lot in of_file], dtype=pl.String)
    return set(recorded.explode("lots").filter(pl.col("lots").is_in(lots.implode()))["path"])


def _has_known_folder(logs: Listing, recorded: pl.DataFrame) -> bool:
    folders = {_full(path.parent) for path in logs.files}
    return bool(logs.skipped) or not folders.isdisjoint(map(os.path.dirname, recorded["path"]))


def _entries(logs: Logs, stamps: dict[str, Stamp], settings: str) -> pl.DataFrame:
    lots_by_file = logs.lots_by_file
    read_with = dict.fromkeys(logs.account.files, settings)
    read_with |= {str(path): _PASSED_OVER for path in logs.listing.passed_over}
    entries = [
        {
            "path": _full(file),
            "size": stamps[_full(file)][0],
            "modified": stamps[_full(file)][1],
            "lots": lots_by_file.get(file, []),
            "settings": read_with[file],
            "lost_checksum": logs.findings.lost_checksum[file],
        }
        for file in read_with
    ]
    return pl.DataFrame(entries, schema=FILES)


def check_same_line(history: History, arrivals: Arrivals, decisions: Decisions) -> None:
    """Refuse another line's logs, whose wafers the history would take for its own.

    A new model, a new name or a new folder is ordinary, so it takes two signs.
    """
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
        with open_history(self.destination.history, MOST_WAIT) as history:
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
        shown_run = last_shown_run(history, earlier)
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
                of_last_run = [*_misplaced(recovered), *loss_of_last_run(history)]
                summary = replace(summary, blind_spots=[*summary.blind_spots, *of_last_run])

                has_folder = not self._would_hide_more(summary)
                if not has_folder and earlier and earlier.history == summary.history:
                    # The earlier folder stays, and an MES may gate lots on it.
                    write_text(out.open_lots, pending.open_lots.read_text(encoding="utf-8"))
                    if decisions.sampling:
                        write_text(out.measure_next, pending.measure_next.read_text(encoding="utf-8"))
                has_read = logs.account.rows_read or arrivals.files.height
                if not (has_folder or has_read or history.has_lost_last_run):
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
                    evidence=summary.evidence,
                    shown_run=None if has_folder else shown_run,
                )

            report = out.report.absolute() if has_folder and self.write_report else None
            news = [of_night(summary, lots, report)] if self.notifies else []
            write_owed(draft / OWED, [*read_owed(owed_file(history.folder)), *news])
            if not has_folder:
                discard(pending.path)
                commit(draft, history)
                return Published(None, summary)
            summary = self._add_whole_lots(history.with_draft(draft), pending, summary, lots, decisions)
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

    def _add_whole_lots(
        self,
        history: History,
        folder: RunFolder,
        summary: RunSummary,
        lots: pl.DataFrame,
        decisions: Decisions,
    ) -> RunSummary:
        """Keep in the run folder what earlier runs knew of its most urgent lots, and of the open ones."""
        assert decisions.book, "there is one with a history"
        line = KnownLine.of(summary.calibration)
        room = most_wafers(line.profile)
        names = lots.filter(pl.col("wafers").cum_sum() <= room)["lot"].drop_nulls().to_list()
        if self.write_report:
            still_open = decisions.book.now_standing.open_records
            still_open.sort(key=lambda record: (record.action != "hold", -record.run, record.lot))
            names += [each.lot for each in still_open[: min(_MOST_OPEN_LOTS, room // _WAFERS_IN_A_LOT)]]
        shown = pl.Series(names, dtype=pl.String)
        entries = entries_of(history, shown, line.profile, line.prediction_schema)
        whole = WholeLots.of(history, line, shown, entries, log_of_lots(history, shown))
        is_from_earlier = pl.col("lot").is_in(
            whole.events.filter(pl.col("run") < decisions.run)["lot"].implode()
        )
        replace(whole, wafers=whole.wafers.filter(is_from_earlier)).write(folder.whole_lots)

        place = self.destination.folder.path.resolve()
        told = whole.events.filter(pl.col("run") < decisions.run).group_by("run", maintain_order=True)
        reports = [
            EarlierReport(run=run, day=history.night(run).day, report=_link(history, run, place), lots=own)
            for run, own in told.agg(pl.col("lot").unique().sort()).iter_rows()
        ]
        before = (summary.first_history_run or 0) - 1
        listed = {incident.id for incident in summary.incidents}
        alerts = [each for each in history.alerts if each.is_incident and each.id not in listed]
        past = [each for each in alerts if not set(names).isdisjoint(each.lots)][-_MOST_PAST_INCIDENTS:]
        evidence = {each.id: found for each in past if (found := last_evidence(history, each.id))}
        return replace(
            summary,
            old_specs=specs_that_were(history, before, line.profile) if before in history.runs else "",
            earlier_reports=reports,
            past_incidents=[as_incident(each, decisions.run, decisions.book.open_actions) for each in past],
            evidence=summary.evidence | evidence,
        )


def _link(history: History, run: int, place: Path) -> str | None:
    """Return the path from a run folder in `place` to that run's report, if there can be one."""
    report = report_of(history, run)
    if report is None or report.parent == place or report.anchor != place.anchor:
        return None
    return Path(os.path.relpath(report, place)).as_posix()


def last_shown_run(history: History, earlier: RunSummary | None = None) -> int:
    """Return the last run whose alerts are in another folder than this run's, which so far has `earlier`."""
    if earlier and earlier.history_run:
        return (earlier.first_history_run or earlier.history_run) - 1
    return history.next_run - 1 if history.state.shown_run is None else history.state.shown_run


def _misplaced(recovered: Recovered | None) -> list[BlindSpot]:
    if recovered is None or recovered.folder == recovered.meant_for:
        return []
    cause = f"The last run's folder could not be put in {recovered.meant_for}."
    return [BlindSpot(MISPLACED_RUN, f"{cause} Read its report in {recovered.folder}.")]


def loss_of_last_run(history: History) -> list[BlindSpot]:
    if not history.has_lost_last_run:
        return []
    cause = "The last run was given up. Its holds and incidents came back only if its files were read again."
    return [BlindSpot(LOST_RUN, f"{cause} Check the lots of its report, and `hold` any that are missing.")]
