"""JSON files that carry their kind and format version, and are read in today's format whatever their age.

Output folders: which may be replaced, and how one is built out of sight.

Every folder is committed in one way: it is filled within `drafting`, and `publish` flushes and renames it.
"""

import json
import math
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from hcm_monitor.errors import HcmError
from hcm_monitor.storage.atomic import fresh_folder, hidden_beside, locked, publish, write_text
from hcm_monitor.storage.migrations import FORMAT_VERSION, JsonObject, migrate

Record = TypeVar("Record")


class NewerFormatError(HcmError):
    """The file is sound, but this release cannot read it."""


def write_json(path: Path, kind: str, content: JsonObject) -> None:
    stamp = {"format": f"hcm-monitor {kind}", "format_version": FORMAT_VERSION}
    text = json.dumps(finite(stamp | content), indent=1, ensure_ascii=False)
    write_text(path, text + "\n")


def read_json(path: Path, kind: str) -> JsonObject:
    """The content without its stamp, migrated to today's format."""
    content, version = read_unmigrated(path, kind)
    try:
        return migrate(content, kind, version)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise _damaged(path, kind) from None


def read_unmigrated(path: Path, kind: str) -> tuple[JsonObject, int]:
    """The content without its stamp, and its format version."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        is_ours = content.pop("format") == f"hcm-monitor {kind}"
        version = int(content.pop("format_version"))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise _damaged(path, kind) from None
    if not is_ours:
        raise _damaged(path, kind)
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"A newer release wrote this (format {version}).", "Upgrade hcm-monitor.", path
        )
    return content, version


def _damaged(path: Path, kind: str) -> HcmError:
    return HcmError(f"This {kind} file is damaged or not ours.", "Restore it or make it again.", path)


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


# Building one costs far more than using it.
_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


def to_json(record: object) -> JsonObject:
    """A dataclass as plain data, with a key for each field."""
    content: JsonObject = finite(_adapter(type(record)).dump_python(record, mode="json"))
    return content


def from_json(record_type: type[Record], content: JsonObject) -> Record:
    """The reverse of `to_json`. Raises ValueError if the content does not fit."""
    record: Record = _adapter(record_type).validate_python(content)
    return record


def to_text(record_type: type[Record], record: Record) -> str:
    """As JSON for a table's cell, without the fields that have their defaults."""
    return _adapter(record_type).dump_json(record, exclude_defaults=True).decode()


def from_text(record_type: type[Record], text: str) -> Record:
    record: Record = _adapter(record_type).validate_json(text)
    return record


def read_record(path: Path, kind: str, record_type: type[Record], remedy: str) -> Record:
    try:
        return from_json(record_type, read_json(path, kind))
    except ValidationError:
        raise HcmError("This file is damaged.", remedy, path) from None


# The file by which each kind of folder is known to be ours.
MARKERS = {
    "model": "model.json",
    "run": "summary.json",
    "backtest": "backtest.json",
    "comparison": "comparison.json",
    "demo": "demo.json",
    "trends": "trends.json",
}


def check_replaceable(folder: Path, kind: str, overwrite: bool) -> None:
    if not folder.exists():
        return
    if folder.is_dir() and not any(folder.iterdir()):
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
    """An empty folder, that is removed at the end of the block unless `publish` has put it in place."""
    try:
        yield fresh_folder(draft)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def staged(folder: Path, kind: str, overwrite: bool) -> Iterator[Path]:
    """Yield a hidden folder that takes the place of `folder` if the block succeeds and leaves it there."""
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
