"""Versioned JSON, and writes that leave either the old state or the new one."""

import ctypes
import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from hcm_monitor.errors import HcmError

FORMAT_VERSION = 1
MARKERS = {"model": "model.json", "run": "summary.json", "backtest": "backtest.json", "demo": "demo.json"}


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, kind: str, content: dict[str, Any]) -> None:
    stamped = {"format": f"hcm-monitor {kind}", "format_version": FORMAT_VERSION} | content
    write_text(path, json.dumps(finite(stamped), indent=1, ensure_ascii=False, default=str) + "\n")


def read_json(path: Path, kind: str) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        found, version = content.pop("format"), int(content.pop("format_version"))
    except (ValueError, KeyError, TypeError, AttributeError):
        found, version = None, 0
    if found != f"hcm-monitor {kind}":
        raise HcmError(f"This {kind} file is damaged or not ours.", "Restore it or make it again.", path)
    if version > FORMAT_VERSION:
        raise HcmError(f"A newer release wrote this (format {version}).", "Upgrade hcm-monitor.", path)
    return dict(content)


def write_text(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        draft.write_text(text, encoding="utf-8")
        _flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def check_replaceable(folder: Path, kind: str, overwrite: bool) -> None:
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    try:
        read_json(folder / MARKERS[kind], kind)
    except (OSError, HcmError):
        raise HcmError(
            f"This exists and is not a {kind} folder.", "Name a new or empty folder.", folder
        ) from None
    if not overwrite:
        raise HcmError(f"This {kind} folder exists.", "Add --overwrite, or name another folder.", folder)


@contextmanager
def locked(lock: Path, folder: Path) -> Iterator[None]:
    """Hold `folder` for this process. The system frees the lock if the process is killed."""
    lock.parent.mkdir(parents=True, exist_ok=True)
    guard = FileLock(lock)
    try:
        guard.acquire(blocking=False)
    except Timeout:
        raise HcmError("Another run is writing here.", "Run again when it has finished.", folder) from None
    try:
        yield
    finally:
        guard.release()


def beside(folder: Path, purpose: str) -> Path:
    folder = folder.resolve()
    return folder.with_name(f".{folder.name}.{purpose}")


def fresh_folder(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def flush_folder(folder: Path) -> None:
    for path in folder.iterdir():
        if path.is_file():
            _flush(path)


@contextmanager
def staged(folder: Path, kind: str, overwrite: bool) -> Iterator[Path]:
    """Yield a hidden folder that takes the place of `folder` if the block succeeds."""
    check_replaceable(folder, kind, overwrite)
    with locked(beside(folder, "lock"), folder):
        draft = fresh_folder(beside(folder, "draft"))
        try:
            yield draft
            check_replaceable(folder, kind, overwrite)
            publish(draft, folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            with suppress(OSError):
                beside(folder, "lock").unlink()


def publish(draft: Path, folder: Path) -> None:
    """Put `draft` in the place of `folder`, in one step where the system can swap two folders."""
    flush_folder(draft)
    folder = folder.resolve()
    if not folder.exists():
        draft.rename(folder)
    elif _swap(draft, folder):
        shutil.rmtree(draft)
    else:
        old = beside(folder, "old")
        shutil.rmtree(old, ignore_errors=True)
        folder.rename(old)
        draft.rename(folder)
        shutil.rmtree(old)


def _swap(a: Path, b: Path) -> bool:
    """Linux's renameat2 with RENAME_EXCHANGE, which the standard library does not wrap."""
    here, exchange = -100, 2
    try:
        return bool(ctypes.CDLL(None).renameat2(here, bytes(a), here, bytes(b), exchange) == 0)
    except (OSError, AttributeError, TypeError):
        return False
