"""Replacing the files of a folder that is in use, on any file system and inside a mount point.

1. The new files are published as the folder INCOMING. This is the commit.
2. They are linked into the folder itself, one at a time. Meanwhile readers use INCOMING.
3. INCOMING is dropped.

After a kill or a full disk, the next writer finishes steps 2 and 3.
"""

import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from hcm_monitor.errors import HcmError
from hcm_monitor.storage.atomic import discard, flush_folder

Read = TypeVar("Read")
INCOMING = "incoming"


def in_force(folder: Path) -> Path:
    """Where the folder's files are whole."""
    return folder / INCOMING if (folder / INCOMING).is_dir() else folder


def read_whole(folder: Path, marker: str, read: Callable[[Path], Read]) -> Read:
    """Read again if a switch came between. `marker` is a file that each switch changes."""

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
    """Those that exist. A link needs no space, and is as good as a copy since we never write in place."""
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
    """Steps 2 and 3, if they are owed. `names` are all the files that may belong to the folder."""
    incoming = in_force(folder)
    if incoming == folder:
        return
    link_files(names, incoming, folder)
    for name in names:
        if not (incoming / name).exists():
            (folder / name).unlink(missing_ok=True)
    flush_folder(folder)
    discard(incoming)
