"""Output folders: which may be replaced, and how one is built out of sight."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hcm_monitor.errors import HcmError
from hcm_monitor.storage.atomic import fresh_folder, hidden_beside, locked, publish
from hcm_monitor.storage.documents import read_unmigrated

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
def staged(folder: Path, kind: str, overwrite: bool) -> Iterator[Path]:
    """Yield a hidden folder that takes the place of `folder` if the block succeeds and leaves it there."""
    check_replaceable(folder, kind, overwrite)
    lock = hidden_beside(folder, "lock")
    with locked(lock, folder):
        draft = fresh_folder(hidden_beside(folder, "draft"))
        try:
            yield draft
            if draft.exists():
                check_replaceable(folder, kind, overwrite)
                publish(draft, folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            with suppress(OSError):
                lock.unlink()
