"""Files, folders and patterns to a list of files."""

import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from hcm_monitor.errors import HcmError
from hcm_monitor.logs.names import is_pattern, natural

Source = str | os.PathLike[str] | pl.DataFrame
Sources = Source | Sequence[Source]

PARQUET = (".parquet", ".parq", ".pq")
WORKBOOKS = (".xlsx", ".xlsm", ".xls")
TEXT = (".csv", ".tsv", ".tab", ".txt")
_HIDDEN = (".", "_", "~$")  # Spark's bookkeeping, and Excel's lock files


def list_files(sources: Sources) -> list[Path]:
    """The files behind `sources`, each once: sources in the order given, a folder's files by name."""
    return [item for item in list_sources(sources) if isinstance(item, Path)]


def list_sources(sources: Sources | None) -> list[Path | pl.DataFrame]:
    if sources is None:
        return []
    given = sources if isinstance(sources, Sequence) and not isinstance(sources, str) else [sources]
    found: dict[object, Path | pl.DataFrame] = {}
    for source in given:
        if isinstance(source, pl.DataFrame):
            found[len(found)] = source
        elif isinstance(source, str | os.PathLike):
            for path in _expand(Path(source).expanduser()):
                found.setdefault(os.path.realpath(path), path)
        else:
            cause = f"Logs cannot be read from a {type(source).__name__}."
            raise HcmError(cause, "Pass paths or polars frames; `polars.from_pandas` converts.")
    return list(found.values())


def partition_values(path: Path) -> dict[str, str | None]:
    """The columns that folders named `key=value` stand for."""
    pairs = (folder.split("=", 1) for folder in path.absolute().parent.parts if "=" in folder[1:])
    return {unquote(k): None if v == "__HIVE_DEFAULT_PARTITION__" else unquote(v) for k, v in pairs}


def _expand(path: Path) -> list[Path]:
    try:
        if path.exists():
            return _by_name(_walk(path, set())) if path.is_dir() else [path]
        if not is_pattern(str(path)):
            raise HcmError("There is no such file or folder.", "Check the path.", path)
        return _by_name(_matching(path))
    except OSError as error:
        where = error.filename or path
        raise HcmError(
            f"This cannot be listed ({error.strerror}).", "Check its permissions.", where
        ) from None


def _matching(pattern: Path) -> Iterator[Path]:
    fixed = next(index for index, part in enumerate(pattern.parts) if is_pattern(part))
    root = Path(*pattern.parts[:fixed])
    if not root.is_dir():
        raise HcmError("There is no such folder.", "Check the path.", root)
    rest = str(Path(*pattern.parts[fixed:])).replace("[", "[[]")
    for name in glob.iglob(rest, root_dir=root, recursive=True):  # noqa: PTH207 (Path.glob skips links)
        path = root / name
        if any(part.startswith(_HIDDEN) for part in Path(name).parts):
            continue
        if path.is_dir():
            yield from _walk(path, set())
        elif _is_table(path) or (pattern.suffix and not is_pattern(pattern.suffix)):
            yield path


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(_HIDDEN):
            continue
        if entry.is_dir():
            yield from _walk(Path(entry), seen)
        elif _is_table(Path(entry)):
            yield Path(entry)


def _is_table(path: Path) -> bool:
    return path.suffix.lower() in PARQUET + WORKBOOKS + TEXT and path.stem.lower() != "readme"


def _by_name(paths: Iterator[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: natural(str(path)))
