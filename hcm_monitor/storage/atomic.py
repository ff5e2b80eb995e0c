"""Writes that leave either the old state or the new one, and the lock that keeps two writers apart.

A file or folder is written under another name, flushed, and renamed. The files of a folder that is in use,
such as a model's, are switched in three steps, which work on any file system and inside a mount point:

1. The new files are published as the folder INCOMING. This is the commit.
2. They are linked into the folder itself, one at a time. Meanwhile readers use INCOMING.
3. INCOMING is dropped.

After a kill or a full disk, the next writer finishes steps 2 and 3.
"""

import ctypes
import os
import shutil
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from hcm_monitor.errors import BusyError, HcmError

Read = TypeVar("Read")

INCOMING = "incoming"
_AT_FDCWD = -100  # Linux: paths are relative to the working folder
_RENAME_EXCHANGE = 2
_POLL = 0.01  # seconds between tries for a lock
_DISCARDED = ".discarded-"


def write_text(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        draft.write_text(text, encoding="utf-8")
        _flush(draft)
        if path.exists():
            _take_access(draft, path)
        _rename(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def flush_folder(folder: Path) -> None:
    for path in folder.iterdir():
        if path.is_file():
            _flush(path)
    _flush_names(folder)


def _flush_names(folder: Path) -> None:
    """Flush a folder, where the system can. Only then is a new name in it safe from a power cut."""
    with suppress(OSError):
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def _rename(old: Path, new: Path) -> None:
    old.replace(new)
    _flush_names(new.parent)


def _take_access(new: Path, old: Path) -> None:
    """Give `new` the group, mode and ACLs of what it replaces, as far as the system allows."""
    status = old.stat()
    inside = list(new.rglob("*")) if new.is_dir() and status.st_mode & stat.S_ISGID else []
    if hasattr(os, "chown"):
        for path in (new, *inside):
            with suppress(OSError):
                os.chown(path, -1, status.st_gid)
    with suppress(OSError):
        shutil.copystat(old, new)
        os.utime(new)


@contextmanager
def locked(lock: Path, folder: Path, wait: float = 0) -> Iterator[None]:
    """Hold `folder` for this process, within `wait` seconds. The system frees the lock if it is killed."""
    from filelock import FileLock, Timeout  # slow to import, and readers take no lock

    try:
        held = FileLock(lock).acquire(timeout=wait, poll_interval=_POLL)
    except Timeout:
        raise BusyError("Another run is writing here.", "Run again when it has finished.", folder) from None
    with held:
        yield


def hidden_beside(folder: Path, purpose: str) -> Path:
    folder = folder.resolve()
    return folder.with_name(f".{folder.name}.{purpose}")


def discard(folder: Path) -> None:
    """Free the folder's name, and remove what can be removed of it and of those discarded beside it before.

    NFS keeps a deleted file, and so its folder, for as long as a program has the file open.
    """
    with suppress(FileNotFoundError):
        folder.rename(folder.with_name(_DISCARDED + uuid.uuid4().hex))
    for discarded in folder.parent.glob(f"{_DISCARDED}*"):
        shutil.rmtree(discarded, ignore_errors=True)


def fresh_folder(folder: Path) -> Path:
    discard(folder)
    folder.mkdir(parents=True)
    return folder


def publish(draft: Path, folder: Path) -> None:
    """Put `draft` in the place of `folder`, in one step where the system can swap two folders."""
    flush_folder(draft)
    folder = folder.resolve()
    if not folder.exists():
        _rename(draft, folder)
        return
    if folder.is_mount():
        _refill(folder, draft)
        return
    _take_access(draft, folder)
    if _swap(draft, folder):
        _flush_names(folder.parent)
        old = draft
    else:
        old = hidden_beside(folder, "old")
        discard(old)
        folder.rename(old)
        _rename(draft, folder)
    shutil.rmtree(old, ignore_errors=True)  # what stays is discarded when its name is next needed


def _refill(folder: Path, draft: Path) -> None:
    """Replace the content of a mount point, which cannot be renamed. The JSON that marks it goes last."""
    for old in list(folder.iterdir()):
        if old.name.startswith(("lost+found", ".nfs")):  # the system's own
            continue
        if old.is_dir():
            discard(old)
        elif old.is_file() and not (draft / old.name).exists():
            old.unlink()
    for new in sorted(draft.iterdir(), key=lambda path: path.suffix == ".json"):
        copy = shutil.copytree if new.is_dir() else shutil.copyfile
        copy(new, folder / new.name)
    flush_folder(folder)
    shutil.rmtree(draft, ignore_errors=True)


def _swap(first: Path, second: Path) -> bool:
    """Swap two folders by Linux's renameat2, which the standard library lacks. False if that fails."""
    try:
        renameat2 = ctypes.CDLL(None).renameat2
        status = renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)
    except (OSError, AttributeError, TypeError):
        return False
    return bool(status == 0)


def in_force(folder: Path) -> Path:
    """Find where the folder's files are whole."""
    return folder / INCOMING if (folder / INCOMING).is_dir() else folder


def read_whole(folder: Path, marker: str, read: Callable[[Path], Read]) -> Read:
    """Read a folder, and again if a switch came between. `marker` is a file that each switch changes."""

    def state() -> tuple[Path, bytes]:
        return in_force(folder), (folder / marker).read_bytes() if (folder / marker).is_file() else b""

    while True:
        before = state()
        try:
            found = read(before[0])
        except (HcmError, OSError):
            if state() == before:
                raise
        else:
            if state() == before:
                return found


def link_files(names: Iterable[str], source: Path, target: Path) -> None:
    """Link those of the files that exist. That is as good as a copy, since we never write in place."""
    for name in names:
        if (source / name).is_file():
            draft = target / f".{name}.link"
            draft.unlink(missing_ok=True)
            try:
                os.link(source / name, draft)
            except OSError:
                shutil.copyfile(source / name, draft)
            draft.replace(target / name)
            draft.unlink(missing_ok=True)  # renaming does nothing if the two are one file already


def finish_switch(folder: Path, names: list[str]) -> None:
    """Take steps 2 and 3, if they are still to do. `names` are all the files that the folder may have."""
    incoming = in_force(folder)
    if incoming == folder:
        return
    link_files(names, incoming, folder)
    for name in names:
        if not (incoming / name).exists():
            (folder / name).unlink(missing_ok=True)
    flush_folder(folder)
    discard(incoming)
