"""Output folders: which may be replaced, and how one is built out of sight.

Every folder is committed in one way: it is filled within `drafting`, and `publish` flushes and renames it.
"""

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
