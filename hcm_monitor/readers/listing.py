"""Turn files, folders, patterns and s3:// URLs into a list of files, without a Delta table's dead ones."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from hcm_monitor.errors import HcmError
from hcm_monitor.paths import as_utf8, in_home, scheme_of
from hcm_monitor.readers.formats import SUFFIXES, format_by_name, unpacked_name
from hcm_monitor.readers.names import is_pattern, natural_order
from hcm_monitor.readers.s3 import AccessError, S3Path, Store, parse_url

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


def stamp_of(file: Path | os.DirEntry[str]) -> Stamp:
    if isinstance(file, S3Path):
        return file.stamp
    status = file.stat()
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
    buckets = _Buckets(listing)
    for source in given:
        if isinstance(source, pl.DataFrame):
            found[len(found)] = source
        elif isinstance(source, str | os.PathLike):
            paths = (
                buckets.expand(os.fspath(source)) if scheme_of(source) else _expand(in_home(source), listing)
            )
            for path in paths:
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
    return columns | _logged_partition(path) if _may_be_of_delta(path) else columns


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
    for name in glob.iglob(rest, root_dir=root, recursive=True):  # noqa: PTH207 (Path.glob skips links)
        path = root / name
        if any(_is_hidden(part) for part in Path(name).parts):
            continue
        if path.is_dir():
            yield from _walk(path, set(), listing)
        elif (_names_its_suffix(pattern) and path.exists()) or _is_table(path, listing):
            yield path


def _names_its_suffix(pattern: Path) -> bool:
    return bool(pattern.suffix) and not is_pattern(pattern.suffix)


def _walk(folder: Path, seen: set[Path], listing: Listing) -> Iterator[Path]:
    if folder.resolve() in seen:  # a link can lead back up
        return
    seen.add(folder.resolve())
    place = f"{folder.absolute()}{os.sep}"
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if _is_hidden(entry.name):
            continue
        stamp = listing.read_before.get(place + entry.name)
        if stamp and entry.is_file() and stamp == stamp_of(entry):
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
    if not isinstance(path, S3Path) and not path.exists():
        listing.dead_links.append(path)
        return False
    if plain.stem.lower() in ("readme", "thumbs") or suffix in _NOT_DATA:
        return False
    if suffix not in SUFFIXES:
        listing.passed_over.append(path)
    return suffix in SUFFIXES


def _by_name(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: natural_order(str(path)))


# Buckets, which have keys in place of folders

_WILDCARDS = {"/**": "(/[^/]+)*", "*": "[^/]*", "?": "[^/]"}
_TABLE_LOGS = {"_delta_log": "a Delta", ".hoodie": "an Apache Hudi", "metadata": "an Apache Iceberg"}
_IN_TABLE_LOG = r"(.*?)/(_delta_log/|\.hoodie/|metadata/v?\d[^/]*\.metadata\.json$)"


@dataclass
class _Buckets:
    """Lists objects by the rules for files."""

    listing: Listing
    store: Store = field(default_factory=Store)
    searched: set[Path] = field(default_factory=set)  # for the log of a table
    tables: dict[str, str] = field(default_factory=dict)  # the kind of each that was found, by its URL

    def expand(self, url: str) -> list[Path]:
        path = parse_url(url)
        root = S3Path(*takewhile(lambda part: not is_pattern(part), path.parts))
        objects = self.store.at(path) if root == path else self.store.under(root) or []
        if objects is None:
            remedy = "Check the URL. For a prefix that may still be empty, end it with /*."
            raise HcmError("There is no such object, and none under this prefix.", remedy, path)
        skipped = len(self.listing.skipped)
        chosen = [each for each in objects if each == path] or list(self._matching(path, root, objects))
        if root != path and not chosen and len(self.listing.skipped) == skipped:
            self.listing.empty_patterns.append(str(path))
        if parquet := [each for each in chosen if format_by_name(each) == "parquet"]:
            self._refuse_tables(parquet, [*objects, *self._logs_above(root)])
        return _by_name(chosen)

    def _matching(self, pattern: S3Path, root: S3Path, objects: list[S3Path]) -> Iterator[S3Path]:
        tokens = re.findall(r"(?s)/\*\*(?![^/])|.", pattern.key)
        rule = re.compile("".join(_WILDCARDS.get(token) or re.escape(token) for token in tokens) + "(?![^/])")
        for path in objects:
            if not rule.match(path.key) or any(map(_is_hidden, path.parts[len(root.parts) :])):
                continue
            is_named = _names_its_suffix(pattern) and rule.fullmatch(path.key)
            if self.listing.read_before.get(str(path)) == path.stamp:
                self.listing.skipped.append(str(path))
            elif is_named or _is_table(path, self.listing):
                yield path

    def _logs_above(self, root: S3Path) -> Iterator[S3Path]:
        """Look for the log of a table of which `root` is a part, as far up as the credentials may list."""
        for folder in set(root.parents[:-2]) - self.searched:  # the last two are above the bucket
            self.searched.add(folder)
            for name in _TABLE_LOGS:
                with suppress(AccessError):
                    yield from self.store.under(folder / name, recursive=False) or []

    def _refuse_tables(self, parquet: list[S3Path], objects: list[S3Path]) -> None:
        logs = filter(None, (re.match(_IN_TABLE_LOG, str(each)) for each in objects))
        self.tables |= {log[1]: _TABLE_LOGS[log[2].partition("/")[0]] for log in logs}
        for folder, kind in self.tables.items():
            if any(str(path).startswith(f"{folder}/") for path in parquet):
                cause = f"This is {kind} table, whose files hold old rows too. It is not read from a bucket."
                raise HcmError(cause, _EXPORT, folder)


# Folders in which a log says which Parquet files count: Delta Lake, Iceberg and Hudi


def _may_be_of_delta(path: Path) -> bool:
    return path.suffix == ".parquet" and not isinstance(path, S3Path)  # one in a bucket has been refused


def _dead_files(paths: Sequence[Path]) -> set[Path]:
    """After a DELETE or an UPDATE, a Delta table keeps its old files beside the live ones."""
    parquet = list(filter(_may_be_of_delta, paths))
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
