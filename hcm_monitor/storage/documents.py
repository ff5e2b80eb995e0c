"""Our JSON files of every format, and the output folders that are known to be ours by one.

A file carries its kind and format version. It is migrated in memory as it is read, and stays as it is on
the disk. A migration works on plain JSON and calls nothing of ours, so no later change can alter it.
"""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter, ValidationError

from hcm_monitor.errors import HcmError
from hcm_monitor.storage.atomic import fresh_folder, hidden_beside, locked, publish, write_text

FORMAT_VERSION = 3
JsonObject = dict[str, Any]

_LASTING_GAPS_OF_3 = ("blank_sensor", "frozen_sensor", "absent_column", "quiet_context", "quiet_metrology")

# The file by which each kind of folder is known to be ours.
MARKERS = {
    "model": "model.json",
    "run": "summary.json",
    "backtest": "backtest.json",
    "comparison": "comparison.json",
    "demo": "demo.json",
    "trends": "trends.json",
}


def migrate(content: JsonObject, kind: str, version: int) -> JsonObject:
    """Bring a file's content from `version` to today's format, in place."""
    for old_version in range(version, FORMAT_VERSION + 1):
        if step := _STEPS.get((kind, old_version)):
            step(content)
    return content


def _model_from_1(model: JsonObject) -> None:
    for name, part in model.pop("parts").items():
        model[name] = _without_class_names(part)
    model["habits"] = None
    model["tracking"] = None
    model["derivations"] = {}
    model["baselines"] = {
        name: {"inputs": [], "values": [], "mean": target["mean"], "offsets": target["offsets"]}
        for name, target in model["targets"].items()
    }
    for head in model["network"]["heads"].values():
        head["side_centre"] = head.pop("clue_centre")
        head["side_spread"] = head.pop("clue_spread")
        head["mixed_classes"] = False


def _without_class_names(value: Any) -> Any:
    """Remove the tag in which format 1 wrapped each array, object and mapping."""
    match value:
        case {"array": key}:
            return key
        case {"fields": members} | {"items": members}:
            return {key: _without_class_names(member) for key, member in members.items()}
        case list():
            return [_without_class_names(member) for member in value]
    return value


def _run_from_1(summary: JsonObject) -> None:
    """Format 1 counted no late measurements, and kept the share of misses without the counts behind it."""
    summary["counts"] |= {"measured_late": 0, "waiting": 0}
    summary["blind_spots"] = []
    summary["lots_by_action"] = {}
    for metrics in summary["metrics"].values():
        if metrics is not None:
            metrics["misses"] = None


def _history_run_from_1(run: JsonObject) -> None:
    run["sizes"] = {}


def _model_from_2(model: JsonObject) -> None:
    logs = model["training"]["logs"]
    if "site or parameter not in the profile" in logs["set_aside"]:  # whose names were not kept
        logs["unread_columns"] = None


def _history_state_from_2(state: JsonObject) -> None:
    for case in state["cases"]:
        incident = case["incident"]
        is_one_new_value = incident["kind"] == "new_context" and incident["value"]
        case["values"] = [incident["value"]] if is_one_new_value else []


def _calibration_from_2(calibration: JsonObject) -> None:
    """Format 2 said "skip" without asking if the process is capable, and "ranking" of any u."""
    for limits in calibration["measurements"].values():
        quality = limits["quality"]
        use = (quality.get("verdict") or {}).get("use")
        if use == "skip" or (use == "ranking" and not quality["u_ranks_errors"]):
            quality["verdict"] = None


def _run_from_2(summary: JsonObject) -> None:
    _calibration_from_2(summary["calibration"])


def _history_state_from_3(state: JsonObject) -> None:
    """Release 0.3.0 wrote format 3 with `cases`, and counted runs where the logs had no times."""
    if "cases" not in state:
        return
    state["alerts"] = [_alert_from_case(case) for case in state.pop("cases")]
    untold = [text for _, text in state.pop("untold", [])]
    if runs := [alert["found_run"] for alert in state["alerts"] if alert["text"] in untold]:
        state["shown_run"] = min(runs) - 1
    results = {name: last | {"lots": 0} for name, last in state.pop("last_results").items()}
    state["last_heard"] = {"context": state.pop("last_seen"), "results": results}


def _alert_from_case(case: JsonObject) -> JsonObject:
    incident = case["incident"]
    alert: JsonObject = incident | case
    alert |= {
        "shown_as": "incident",
        "subjects": [incident["subject"]] if incident["subject"] else [],
        "values": case["values"] or ([incident["value"]] if incident["column"] else []),
        "rivals": [{"column": column, "value": value} for column, value in case["rivals"]],
        "opened_run": int(incident["id"][1:].partition("-")[0]),
        "found_run": case["last_run"],
        "holds_for": [case["holds_for"]] if case["holds_for"] else [],
    }
    if case["gap"]:
        is_event = case["gap"]["kind"] not in _LASTING_GAPS_OF_3
        alert |= case["gap"] | {"shown_as": "data_gap", "is_event": is_event}
    return alert


# By the kind of file and the version that the step starts from. A kind with no step did not change. A step
# from today's format is for what its earlier releases wrote, and leaves a newer file as it is.
_STEPS: dict[tuple[str, int], Callable[[JsonObject], None]] = {
    ("model", 1): _model_from_1,
    ("run", 1): _run_from_1,
    ("history run", 1): _history_run_from_1,
    ("model", 2): _model_from_2,
    ("history state", 2): _history_state_from_2,
    ("calibration", 2): _calibration_from_2,
    ("run", 2): _run_from_2,
    ("history state", 3): _history_state_from_3,
}


Record = TypeVar("Record")

_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)  # building one costs far more than using it


class NewerFormatError(HcmError):
    """The file is sound, but this release cannot read it."""


def write_json(path: Path, kind: str, content: JsonObject) -> None:
    stamp = {"format": f"hcm-monitor {kind}", "format_version": FORMAT_VERSION}
    text = _adapter(Any).dump_json(stamp | content, indent=1).decode()
    write_text(path, text + "\n")


def read_json(path: Path, kind: str) -> JsonObject:
    """Read the content without its stamp, migrated to today's format."""
    content, version = read_unmigrated(path, kind)
    try:
        return migrate(content, kind, version)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise _damaged(path, kind) from None


def read_unmigrated(path: Path, kind: str) -> tuple[JsonObject, int]:
    """Read the content without its stamp, and its format version."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        is_ours = content.pop("format") == f"hcm-monitor {kind}"
        version = int(content.pop("format_version"))
    except (ValueError, KeyError, TypeError, AttributeError):
        is_ours = False
    if not is_ours:
        raise _damaged(path, kind)
    if version > FORMAT_VERSION:
        cause = f"A newer release wrote this (format {version})."
        raise NewerFormatError(cause, "Upgrade hcm-monitor.", path)
    return content, version


def _damaged(path: Path, kind: str) -> HcmError:
    return HcmError(f"This {kind} file is damaged or not ours.", "Restore it or make it again.", path)


def _plain(content: object) -> JsonObject:
    """Turn NaN and infinity into null, as pydantic does with a value of no stated type."""
    return cast(JsonObject, _adapter(Any).dump_python(content, mode="json"))


def to_json(record: object) -> JsonObject:
    """Convert a dataclass to plain data, with a key for each field."""
    return _plain(_adapter(type(record)).dump_python(record, mode="json"))


def from_json(record_type: type[Record], content: JsonObject) -> Record:
    """Undo `to_json`. Raises ValueError if the content does not fit."""
    return cast(Record, _adapter(record_type).validate_python(content))


def to_text(record_type: type[Record], record: Record) -> str:
    """Write JSON for a table's cell, without the fields that have their defaults."""
    return _adapter(record_type).dump_json(record, exclude_defaults=True).decode()


def from_text(record_type: type[Record], text: str) -> Record:
    return cast(Record, _adapter(record_type).validate_json(text))


def read_record(path: Path, kind: str, record_type: type[Record], remedy: str) -> Record:
    try:
        return from_json(record_type, read_json(path, kind))
    except ValidationError:
        raise HcmError("This file is damaged.", remedy, path) from None


def check_replaceable(folder: Path, kind: str, overwrite: bool) -> None:
    """Refuse an output folder that has other content, or ours without `overwrite`."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    try:
        read_unmigrated(folder / MARKERS[kind], kind)
    except (OSError, HcmError):
        cause = f"This exists and is not a {kind} folder."
        raise HcmError(cause, "Name a new or empty folder.", folder) from None
    if not overwrite:
        raise HcmError(f"This {kind} folder exists.", "Add --overwrite, or name another folder.", folder)


@contextmanager
def drafting(draft: Path) -> Iterator[Path]:
    """Make an empty folder, which is removed at the end of the block unless `publish` has put it in place."""
    try:
        yield fresh_folder(draft)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def staged(folder: Path, kind: str, overwrite: bool) -> Iterator[Path]:
    """Make a hidden folder that takes the place of `folder` if the block succeeds and leaves it there."""
    check_replaceable(folder, kind, overwrite)
    lock = hidden_beside(folder, "lock")
    with locked(lock, folder):
        try:
            with drafting(hidden_beside(folder, "draft")) as draft:
                yield draft
                if draft.exists():
                    check_replaceable(folder, kind, overwrite)
                    publish(draft, folder)
        finally:
            with suppress(OSError):
                lock.unlink()
