"""Turn files, folders and patterns into a list of files, leaving out those that a Delta table has dropped."""

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from hcm_monitor.errors import HcmError
from hcm_monitor.paths import as_utf8, in_home
from hcm_monitor.readers.formats import SUFFIXES, unpacked_name
from hcm_monitor.readers.names import is_pattern, natural_order

Source = str | os.PathLike[str] | pl.DataFrame
Sources = Source | Sequence[Source]
Stamp = tuple[int, int]  # a file's size, and when it was modified
Partition = dict[str, str | None]  # the columns that have one value for a whole file, which lacks them

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_HIDDEN = (".", "_", "~$")  # Spark's bookkeeping, and Excel's lock files
_NOT_DATA = (".md", ".yaml", ".yml", ".ini", ".crc", ".md5", ".sha256", ".lock")  # though it lies beside data
_EXPORT = "Export its rows as plain Parquet files to another folder."


@dataclass
class Listing:
    """What some sources hold, and what they seem to hold that will not be read."""

    found: list[Path | pl.DataFrame] = field(default_factory=list)
    passed_over: list[Path] = field(default_factory=list)  # files of other kinds
    dead_links: list[Path] = field(default_factory=list)
    empty_patterns: list[str] = field(default_factory=list)
    read_before: Mapping[str, Stamp] = field(default_factory=dict)  # see `make_listing`
    skipped: list[str] = field(default_factory=list)  # of those

    @property
    def files(self) -> list[Path]:
        return [item for item in self.found if isinstance(item, Path)]

    def together_with(self, other: "Listing") -> "Listing":
        """Join two listings. The metrology may lie in the logs' folder, so both may have met one file."""
        read = {*self.files, *other.files}
        passed_over = dict.fromkeys(self.passed_over + other.passed_over)
        return Listing(
            found=self.found + other.found,
            passed_over=[path for path in passed_over if path not in read],
            dead_links=list(dict.fromkeys(self.dead_links + other.dead_links)),
            empty_patterns=self.empty_patterns + other.empty_patterns,
        )


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns


def list_files(sources: Sources) -> list[Path]:
    return make_listing(sources).files


def make_listing(
    sources: Sources | Listing | None, read_before: Mapping[str, Stamp] | None = None
) -> Listing:
    """List each file once: sources in the order given, a folder's files by name.

    A file in a folder is skipped if `read_before` has its absolute path and its stamp.
    """
    if isinstance(sources, Listing):
        return sources
    listing = Listing(read_before=read_before or {})
    if sources is None:
        return listing
    given = sources if isinstance(sources, Sequence) and not isinstance(sources, str) else [sources]
    found: dict[object, Path | pl.DataFrame] = {}  # a file by its real path, and a frame by its position
    for source in given:
        if isinstance(source, pl.DataFrame):
            found[len(found)] = source
        elif isinstance(source, str | os.PathLike):
            for path in _expand(in_home(source), listing):
                found.setdefault(os.path.realpath(path), path)
        else:
            cause = f"Logs cannot be read from a {type(source).__name__}."
            raise HcmError(cause, "Pass paths or polars frames; `polars.from_pandas` converts.")
    listing.found = list(found.values())
    dead = _dead_files(listing.files)  # also of those that a shell's pattern named one by one
    listing.found = [item for item in listing.found if not isinstance(item, Path) or item not in dead]
    return listing


def without_files(
    sources: list[Path | pl.DataFrame], others: Sequence[Path | pl.DataFrame]
) -> list[Path | pl.DataFrame]:
    """Leave out the `others`. The metrology may lie in the logs' folder, and is no log."""
    excluded = {os.path.realpath(other) for other in others if isinstance(other, Path)}
    if not excluded:
        return sources
    return [item for item in sources if not isinstance(item, Path) or os.path.realpath(item) not in excluded]


def file_stem(path: Path) -> str:
    """Give W17 for W17.csv or W17.csv.gz."""
    return as_utf8(unpacked_name(path).stem)


def partition_values(path: Path) -> Partition:
    """Find the columns that folders named `key=value`, or the log of a Delta table, give to a file."""
    columns = {}
    for folder in map(as_utf8, path.absolute().parent.parts):
        if "=" in folder[1:]:
            key, value = folder.split("=", 1)
            columns[unquote(key)] = None if value == _NULL_PARTITION else unquote(value)
    return columns | _logged_partition(path) if path.suffix == ".parquet" else columns


def _expand(path: Path, listing: Listing) -> list[Path]:
    try:
        if path.is_dir():
            return _by_name(_walk(path, set(), listing))
        if path.exists():
            return [path]
        if not is_pattern(str(path)):
            raise HcmError("There is no such file or folder.", "Check the path.", path)
        skipped = len(listing.skipped)
        matched = _by_name(_matching(path, listing))
    except OSError as error:
        cause = f"This cannot be listed ({error.strerror})."
        raise HcmError(cause, "Check its permissions.", error.filename or path) from None
    if not matched and len(listing.skipped) == skipped:
        listing.empty_patterns.append(as_utf8(path))
    return matched


def _matching(pattern: Path, listing: Listing) -> Iterator[Path]:
    first_pattern = next(index for index, part in enumerate(pattern.parts) if is_pattern(part))
    root = Path(*pattern.parts[:first_pattern])
    if not root.is_dir():
        raise HcmError("There is no such folder.", "Check the path.", root)
    rest = str(Path(*pattern.parts[first_pattern:])).replace("[", "[[]")  # to glob, brackets are special
    names_its_suffix = pattern.suffix and not is_pattern(pattern.suffix)
    for name in glob.iglob(rest, root_dir=root, recursive=True):  # noqa: PTH207 (Path.glob skips links)
        path = root / name
        if any(_is_hidden(part) for part in Path(name).parts):
            continue
        if path.is_dir():
            yield from _walk(path, set(), listing)
        elif (names_its_suffix and path.exists()) or _is_table(path, listing):
            yield path


def _walk(folder: Path, seen: set[Path], listing: Listing) -> Iterator[Path]:
    if folder.resolve() in seen:  # a link can lead back up
        return
    seen.add(folder.resolve())
    place = f"{folder.absolute()}{os.sep}"
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if _is_hidden(entry.name):
            continue
        stamp = listing.read_before.get(place + entry.name)
        if stamp and entry.is_file() and stamp == stamp_of(entry.stat()):
            listing.skipped.append(place + entry.name)
        elif entry.is_dir():
            yield from _walk(Path(entry), seen, listing)
        elif _is_table(Path(entry), listing):
            yield Path(entry)


def _is_hidden(name: str) -> bool:
    is_partition = name.startswith("_") and "=" in name
    return name.startswith(_HIDDEN) and not is_partition


def _is_table(path: Path, listing: Listing) -> bool:
    """Say whether to read a file. One that might have been meant as a table is noted in the listing."""
    plain = unpacked_name(path)
    suffix = plain.suffix.lower()
    if not path.exists():
        listing.dead_links.append(path)
        return False
    if plain.stem.lower() in ("readme", "thumbs") or suffix in _NOT_DATA:
        return False
    if suffix not in SUFFIXES:
        listing.passed_over.append(path)
    return suffix in SUFFIXES


def _by_name(paths: Iterator[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: natural_order(str(path)))


# Folders in which a log says which Parquet files count: Delta Lake, Iceberg and Hudi


def _dead_files(paths: Sequence[Path]) -> set[Path]:
    """After a DELETE or an UPDATE, a Delta table keeps its old files beside the live ones."""
    parquet = [path for path in paths if path.suffix == ".parquet"]
    real_folders = {folder: folder.resolve() for folder in {path.parent for path in parquet}}
    above = {place for folder in real_folders.values() for place in (folder, *folder.parents)}
    tables = {place for place in sorted(above) if _is_delta_table(place)}
    live = {file for table in sorted(tables) for file in _live_files(table)}
    governed = {folder for folder, real in real_folders.items() if tables & {real, *real.parents}}
    return {path for path in parquet if path.parent in governed and path.resolve() not in live}


def _is_delta_table(folder: Path) -> bool:
    """A table of another kind is refused."""
    if (folder / "_delta_log").is_dir():
        return True
    if (folder / ".hoodie").is_dir():
        raise HcmError("This is an Apache Hudi table, whose files hold old rows too.", _EXPORT, folder)
    if any(re.match(r"v?\d", path.name) for path in (folder / "metadata").glob("*.metadata.json")):
        raise HcmError("This is an Apache Iceberg table, whose files hold deleted rows too.", _EXPORT, folder)
    return False


def _live_files(folder: Path) -> dict[Path, Partition]:
    try:
        from deltalake import DeltaTable
        from deltalake.exceptions import DeltaError
    except ImportError:
        cause = "This is a Delta table, which needs the extra `delta`."
        raise HcmError(cause, "Install it with `pip install deltalake`.", folder) from None
    try:
        table = DeltaTable(folder)
        if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
            raise HcmError("This Delta table uses column mapping, which is not read.", _EXPORT, folder)
        may_hide_rows = "deletionVectors" in (table.protocol().reader_features or [])
        if may_hide_rows and any(batch.num_rows for batch in table.deletion_vectors()):
            cause = "This Delta table has deletion vectors, so its files hold deleted rows."
            raise HcmError(cause, "Run `REORG TABLE ... APPLY (PURGE)` on it, or export its rows.", folder)
        names = table.metadata().partition_columns
        added = pl.DataFrame(table.get_add_actions(flatten=True))
        added = added.select("path", *(pl.col(f"partition.{name}").cast(pl.String) for name in names))
    except (DeltaError, OSError, ValueError) as error:
        cause = f"This Delta table cannot be read ({str(error).splitlines()[0]})."
        raise HcmError(cause, _EXPORT, folder) from None
    files = {}
    for row in added.sort("path").iter_rows(named=True):
        file = (folder / unquote(row["path"])).resolve()
        files[file] = {name: row[f"partition.{name}"] for name in names}
        if not file.is_relative_to(folder) or not file.exists():
            cause = f"This Delta table lists {file}, which is not in its folder."
            raise HcmError(cause, "Copy the whole table again, or export its rows.", folder)
    return files


_live_files_as_last_read = lru_cache(maxsize=16)(_live_files)


def _logged_partition(path: Path) -> Partition:
    """Look a file's partition up in the log of its Delta table, if any, whose folders need not name it."""
    real = path.resolve()
    table = next((folder for folder in real.parents if (folder / "_delta_log").is_dir()), None)
    if table is None:
        return {}
    if real not in _live_files_as_last_read(table):  # a partition never changes, but the file may be new
        _live_files_as_last_read.cache_clear()
    return _live_files_as_last_read(table).get(real, {})
