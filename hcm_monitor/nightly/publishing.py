"""A night from its files to its run folder, which appears whole or not at all."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from hcm_monitor.errors import HcmError, UsageError
from hcm_monitor.history.arrivals import open_arrivals
from hcm_monitor.history.runs import open_history
from hcm_monitor.history.transaction import commit, pending_folder, recover
from hcm_monitor.logs import Sources, open_logs
from hcm_monitor.nightly.night import Night
from hcm_monitor.nightly.run_folder import RunFolder
from hcm_monitor.nightly.summary import RunSummary, read_summary
from hcm_monitor.storage.atomic import fresh_folder
from hcm_monitor.storage.folders import check_replaceable, staged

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
    overwrite = overwrite or _is_empty_run(RunFolder(path))
    # With a history, "nothing new" is no failure, so an existing run is an obstacle only later.
    check_replaceable(path, "run", overwrite or history is not None)
    if history is not None and history.resolve().is_relative_to(path.resolve()):
        raise UsageError("The history cannot lie in the run folder.", "Give --history a folder of its own.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return Destination(RunFolder(path), overwrite, is_dated="{date}" in out, history=history)


@dataclass(frozen=True, kw_only=True)
class NightlyRun:
    night: Night
    logs: Sources
    metrology: Sources | None
    destination: Destination
    write_report: Callable[[Path, Path], None] | None  # given the run folder and the page

    def publish(self) -> Published:
        history = self.destination.history
        return self._without_history() if history is None else self._with_history(history)

    def _without_history(self) -> Published:
        night = self.night
        out = self.destination.folder
        with staged(out.path, "run", self.destination.overwrite) as draft:
            scratch = fresh_folder(draft / _SCRATCH)
            with open_logs(
                self.logs,
                night.saved.model.profile,
                metrology=self.metrology,
                scoring=True,
                runner=night.runner,
                scratch=scratch,
                progress=night.progress,
            ) as logs:
                summary = night.run(logs, RunFolder(draft), scratch)
            is_kept = self._finish_or_discard(RunFolder(draft), summary)
        return Published(out if is_kept else None, summary)

    def _with_history(self, folder: Path) -> Published:
        out = self.destination.folder
        place = out.path.resolve()
        with open_history(folder) as history:
            night = replace(self.night, history=history)
            recovered = recover(history)
            carry = out if self.destination.is_dated and out.summary.exists() else None
            with pending_folder(history, place) as draft:
                scratch = fresh_folder(draft / _SCRATCH)
                with open_arrivals(
                    history,
                    self.logs,
                    night.saved.model.profile,
                    metrology=self.metrology,
                    runner=night.runner,
                    scratch=scratch,
                    progress=night.progress,
                ) as arrivals:
                    summary = night.run(arrivals.logs, RunFolder(draft), scratch, carry)
                is_kept = self._finish_or_discard(RunFolder(draft), summary)
                if is_kept:
                    check_replaceable(place, "run", self.destination.overwrite)
                    commit(history, arrivals.files, place, staged=draft)
                elif arrivals.logs.parts or arrivals.files.height:
                    commit(history, arrivals.files, place)
            if recovered and summary.outcome == "empty":  # the killed run's result was never told
                return Published(RunFolder(recovered), read_summary(RunFolder(recovered)))
        return Published(out if is_kept else None, summary)

    def _finish_or_discard(self, draft: RunFolder, summary: RunSummary) -> bool:
        """Complete the run folder; or remove it, if it is empty and would replace one that is not."""
        existing = self.destination.folder
        if summary.outcome == "empty" and existing.summary.exists() and not _is_empty_run(existing):
            shutil.rmtree(draft.path)
            return False
        shutil.rmtree(draft.path / _SCRATCH)
        if self.write_report:
            self.write_report(draft.path, draft.report)
        return True


def _is_empty_run(folder: RunFolder) -> bool:
    try:
        return read_summary(folder).outcome == "empty"
    except (OSError, HcmError):
        return False
