"""The line's whole record in order: decisions, answers, maintenance, models, calibrations and specs."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from typing import get_args

import polars as pl

from hcm_monitor.calibration.changes import changes_between, revisions_of
from hcm_monitor.calibration.record import Revision
from hcm_monitor.disposition.changes import entry_of
from hcm_monitor.disposition.records import LogEntry, Verb
from hcm_monitor.history.folder import read_decisions
from hcm_monitor.history.runs import History
from hcm_monitor.model.saved import PROMOTIONS
from hcm_monitor.scoring.standing import ENTRIES, entries_in
from hcm_monitor.storage.documents import read_json


def whole_log(history: History) -> list[LogEntry]:
    """Return every entry, by the time at which it came on record, so that a new one always goes last."""
    of_lots = _of_lots(history, history.every("decisions", ENTRIES).collect())
    return _in_order([*_of_settings(history), *of_lots, *_of_people(history), *_of_responses(history)])


def log_of_lots(history: History, lots: pl.Series) -> list[LogEntry]:
    of_runs = _of_lots(history, history.of_lots("decisions", lots, ENTRIES))
    wanted = set(lots)
    return _in_order([*of_runs, *(entry for entry in _of_people(history) if entry.subject in wanted)])


def _in_order(entries: list[LogEntry]) -> list[LogEntry]:
    return sorted(entries, key=lambda entry: entry.time.timestamp() if entry.time else 0)


def committed_at(history: History, run: int) -> datetime | None:
    """Return when a run was committed; or when it started, which is all that earlier releases kept."""
    time = history.record(run).committed_at or history.night(run).scored_at
    return datetime.fromisoformat(time) if time else None


def _of_lots(history: History, rows: pl.DataFrame) -> Iterator[LogEntry]:
    """Yield the runs' own entries, without people's decisions, which are read from their files."""
    for entry in entries_in(rows.filter(~pl.col("kind").is_in(get_args(Verb)))):
        yield replace(entry, time=committed_at(history, entry.run or 0))


def _of_people(history: History) -> Iterator[LogEntry]:
    taken_in = history.state.standing.decisions if history.state.standing else 0
    for decision in read_decisions(history.folder, known=taken_in):
        yield from (entry_of(decision, target) for target in decision.targets)


def _of_responses(history: History) -> Iterator[LogEntry]:
    judgements: dict[str, str] = {}
    for answer in history.responses.answers:
        yield LogEntry(
            time=answer.at,
            kind="answer",
            subject=answer.incident,
            old=judgements.get(answer.incident, "open"),
            new=answer.judgement + (f" until {answer.until:%Y-%m-%d %H:%M}" if answer.until else ""),
            by=answer.by,
            note=answer.note,
        )
        judgements[answer.incident] = answer.judgement
    for each in history.responses.maintenance:
        yield LogEntry(
            time=each.at,
            kind="maintenance",
            subject=f"{each.column} {each.value}",
            new=f"serviced at {each.time:%Y-%m-%d %H:%M}",
            by=each.by,
            note=each.note,
        )


def _of_settings(history: History) -> Iterator[LogEntry]:
    """Yield the changes of model and calibration, each as of the first run that used it."""
    last_model = ""
    last = Revision(at="", settings={})
    seen: set[str] = set()
    for run in history.runs:
        calibration = history.calibration(run) if "calibration.json" in history.record(run).sizes else None
        if calibration is None:
            continue
        model = calibration.weights_hash[:12]
        *earlier, current = revisions_of(calibration)
        skipped = [each for each in earlier if last_model and each.at not in seen]  # that no run used
        entries = []
        if model != last_model:
            by, note = _promotion(history, run, model) or (current.by, "")
            entries.append(
                LogEntry(kind="model", subject="model", old=last_model, new=model, by=by, note=note)
            )
            if not current.by or current.at in seen:  # it came with that model, and nobody calibrated since
                current = replace(current, by=by, note="")
        elif current.at in seen and current.at != last.at:
            current = replace(current, by="", note="An earlier copy of calibration.json was put back.")
        seen.update(each.at for each in [*earlier, current])
        for revision in [*skipped, current]:
            entries += _of_revision(last, revision)
            last = revision
        last_model = model
        yield from (replace(entry, time=committed_at(history, run), run=run) for entry in entries)


def _promotion(history: History, run: int, model: str) -> tuple[str, str] | None:
    """Return who put this model in force with `retrain` or `rollback`, and why."""
    path = history.path(run) / PROMOTIONS
    entries = read_json(path, "promotions")["entries"] if path.exists() else []
    for entry in reversed(entries):
        if entry["model"] == model:
            return entry["by"], " ".join([f"Done with `{entry['action']}`.", *entry["reasons"]])
    return None


def _of_revision(last: Revision, revision: Revision) -> Iterator[LogEntry]:
    if revision.at == last.at:
        return
    entry = LogEntry(kind="calibration", subject="calibration", by=revision.by, note=revision.note)
    yield replace(entry, old=last.made, new=revision.made)
    for change in changes_between(last.settings, revision.settings):
        if last.at or change.is_spec:
            kind = "spec" if change.is_spec else entry.kind
            yield replace(entry, kind=kind, subject=change.setting, old=change.old, new=change.new)
