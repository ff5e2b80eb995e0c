"""Files, folders and patterns to a list of files."""

import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from hcm_monitor.errors import HcmError
from hcm_monitor.logs.files.formats import SUFFIXES
from hcm_monitor.logs.names import is_pattern, natural_order

Source = str | os.PathLike[str] | pl.DataFrame
Sources = Source | Sequence[Source]

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_HIDDEN = (".", "_", "~$")  # Spark's bookkeeping, and Excel's lock files


def list_files(sources: Sources) -> list[Path]:
    """The files behind `sources`, each once: sources in the order given, a folder's files by name."""
    return [item for item in list_sources(sources) if isinstance(item, Path)]


def list_sources(sources: Sources | None) -> list[Path | pl.DataFrame]:
    if sources is None:
        return []
    given = sources if isinstance(sources, Sequence) and not isinstance(sources, str) else [sources]
    found: dict[object, Path | pl.DataFrame] = {}  # a file by its real path, and a frame by its position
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


def without_files(
    sources: list[Path | pl.DataFrame], others: Sequence[Path | pl.DataFrame]
) -> list[Path | pl.DataFrame]:
    """The metrology may lie in the logs' folder, and must not be read as a log too."""
    excluded = {other.resolve() for other in others if isinstance(other, Path)}
    if not excluded:
        return sources
    return [source for source in sources if not isinstance(source, Path) or source.resolve() not in excluded]


def partition_values(path: Path) -> dict[str, str | None]:
    """The columns that folders named `key=value` stand for."""
    columns = {}
    for folder in path.absolute().parent.parts:
        if "=" in folder[1:]:
            key, value = folder.split("=", 1)
            columns[unquote(key)] = None if value == _NULL_PARTITION else unquote(value)
    return columns


def _expand(path: Path) -> list[Path]:
    try:
        if path.is_dir():
            return _by_name(_walk(path, seen=set()))
        if path.exists():
            return [path]
        if not is_pattern(str(path)):
            raise HcmError("There is no such file or folder.", "Check the path.", path)
        return _by_name(_matching(path))
    except OSError as error:
        cause = f"This cannot be listed ({error.strerror})."
        raise HcmError(cause, "Check its permissions.", error.filename or path) from None


def _matching(pattern: Path) -> Iterator[Path]:
    first_wild = next(index for index, part in enumerate(pattern.parts) if is_pattern(part))
    root = Path(*pattern.parts[:first_wild])
    if not root.is_dir():
        raise HcmError("There is no such folder.", "Check the path.", root)
    rest = str(Path(*pattern.parts[first_wild:])).replace("[", "[[]")  # to glob, brackets are special
    names_its_suffix = pattern.suffix and not is_pattern(pattern.suffix)
    for name in glob.iglob(rest, root_dir=root, recursive=True):  # noqa: PTH207 (Path.glob skips links)
        path = root / name
        if any(part.startswith(_HIDDEN) for part in Path(name).parts):
            continue
        if path.is_dir():
            yield from _walk(path, seen=set())
        elif _is_table(path) or names_its_suffix:
            yield path


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if folder.resolve() in seen:  # a link can lead back up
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
    return path.suffix.lower() in SUFFIXES and path.stem.lower() != "readme"


def _by_name(paths: Iterator[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: natural_order(str(path)))
