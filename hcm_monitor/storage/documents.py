"""JSON files that carry their kind and format version, and are read in today's format whatever their age."""

import json
import math
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from hcm_monitor.errors import HcmError
from hcm_monitor.storage.atomic import write_text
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
