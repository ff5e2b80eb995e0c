"""Paths as users give them, and as text that any file or message can hold."""

import os
import re
from pathlib import Path


def in_home(path: str | os.PathLike[str]) -> Path:
    """Expand ~, which no shell does in quotes or in Python. A name such as ~night.csv stays."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises for such a name)


def scheme_of(path: str | os.PathLike[str]) -> str | None:
    """Give s3 for s3://bucket, also if Path() has left one slash of the two. None for a local path."""
    start = re.match(r"\s*(([A-Za-z][\w+.-]+)[\w:]*:)/(/?)", os.fspath(path))
    return start[2].lower() if start and (start[3] or not Path(start[1]).is_dir()) else None


def as_utf8(path: str | Path) -> str:
    """Give a path as text. A byte that is not UTF-8, as from an older Windows share, becomes \\xb5."""
    return str(path).encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
