"""Our JSON files, and the output folders that are known to be ours by one.

A file carries its kind and format version, and is read in today's format whatever its age.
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
from hcm_monitor.storage.migrations import FORMAT_VERSION, JsonObject, migrate

Record = TypeVar("Record")

# The file by which each kind of folder is known to be ours.
MARKERS = {
    "model": "model.json",
    "run": "summary.json",
    "backtest": "backtest.json",
    "comparison": "comparison.json",
    "demo": "demo.json",
    "trends": "trends.json",
}
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)  # building one costs far more than using it


class NewerFormatError(HcmError):
    """The file is sound, but this release cannot read it."""


def write_json(path: Path, kind: str, content: JsonObject) -> None:
    stamp = {"format": f"hcm-monitor {kind}", "format_version": FORMAT_VERSION}
    text = json.dumps(_plain(stamp | content), indent=1, ensure_ascii=False)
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
