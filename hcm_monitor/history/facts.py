"""facts_N.parquet: the rows of one table, as a run read them.

Which files a night with a history has to read.
"""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from hcm_monitor.cluster import Runner
from hcm_monitor.history.runs import FILES, History
from hcm_monitor.history.state_files import FactTable
from hcm_monitor.paths import as_utf8
from hcm_monitor.profile import Profile, fold
from hcm_monitor.readers.cells import Spellings
from hcm_monitor.readers.clock import LineClock
from hcm_monitor.readers.listing import Listing, Stamp, make_listing, stamp_of, without_files
from hcm_monitor.readers.names import (
    per_wafer_columns,
    per_wafer_name,
    reader_types,
    varying_columns,
    varying_prefix,
    without_prefix,
)
from hcm_monitor.storage.tables import scan_parquet
from hcm_monitor.table.views import is_out_as_measured
from hcm_monitor.wafers import Logs, Progress, Sources, Wafers, open_logs
from hcm_monitor.wafers.buckets import RowSchema
from hcm_monitor.wafers.reduce import wafers_from_facts

_VALUE = "value_"  # a user's column with one value per wafer
_READING = "reading_"  # one that differs by `label`


def facts_path(run: Path, table: int) -> Path:
    return run / f"facts_{table}.parquet"


def value_column(name: str) -> str:
    return _VALUE + fold(name)


def _stored_names(columns: Sequence[str]) -> dict[str, str]:
    names = {column: _VALUE + without_prefix(column) for column in per_wafer_columns(columns)}
    return names | {column: _READING + without_prefix(column) for column in varying_columns(columns)}


def _reader_names(columns: Sequence[str], profile: Profile) -> dict[str, str]:
    """Only of the columns that this profile reads."""
    wanted = reader_types(profile)
    names = {}
    for column in columns:
        if column.startswith(_READING):
            names[column] = varying_prefix(column.removeprefix(_READING))
        elif column.startswith(_VALUE) and per_wafer_name(column.removeprefix(_VALUE)) in wanted:
            names[column] = per_wafer_name(column.removeprefix(_VALUE))
    return names


def stored_table(schema: RowSchema) -> FactTable:
    columns = list(_stored_names(schema.columns).values())
    return FactTable(metrology=schema.metrology, layout=schema.kind, timed=schema.timed, columns=columns)


def stored_rows(facts: pl.DataFrame, table: int) -> pl.DataFrame:
    return facts.rename(_stored_names(facts.columns)).with_columns(table=pl.lit(table, pl.Int64))


@dataclass(frozen=True, kw_only=True)
class FactSource:
    """A history as the reader of logs takes it: see `Past`."""

    history: History
    profile: Profile
    clock: LineClock
    unchanged_files: frozenset[str]

    @property
    def run(self) -> int:
        return self.history.next_run

    @property
    def inputs(self) -> list[str]:
        return self.history.state.inputs

    @property
    def schemas(self) -> list[RowSchema]:
        return [self._schema(table) for table in self.history.state.tables]

    def _schema(self, table: FactTable) -> RowSchema:
        columns = tuple(sorted(_reader_names(table.columns, self.profile).values()))
        return RowSchema(metrology=table.metrology, kind=table.layout, columns=columns, timed=table.timed)

    def facts(self, column: str, values: pl.Series) -> dict[RowSchema, pl.DataFrame]:
        runs = [self.history.path(run) for run in self.history.runs_with(column, values)]
        found: dict[RowSchema, list[pl.DataFrame]] = {}
        for number, schema in enumerate(self.schemas):
            paths = [facts_path(run, number) for run in runs]
            scans = [
                scan_parquet(path).filter(pl.col(column).is_in(values.implode()))
                for path in paths
                if path.exists()
            ]
            if scans:
                rows = pl.concat(pl.collect_all(scans), how="diagonal_relaxed", rechunk=True)
                found.setdefault(schema, []).append(self._for_reader(rows))
        return {schema: pl.concat(frames, how="diagonal") for schema, frames in found.items()}

    def _for_reader(self, stored: pl.DataFrame) -> pl.DataFrame:
        """A column that was a number then and is a class now, or the reverse, is converted if it can be."""
        names = _reader_names(stored.columns, self.profile)
        unread = [name for name in stored.columns if name.startswith(_VALUE) and name not in names]
        rows = stored.drop("table", *unread).rename(names)
        present = set(rows.columns)
        types = {name: dtype for name, dtype in reader_types(self.profile).items() if name in present}
        return rows.cast(pl.Schema(types), strict=False)


def recall_wafers(history: History, profile: Profile, ids: pl.DataFrame) -> Wafers:
    """Those of them that the history has inputs of, with their results."""
    clock = LineClock(now=history.state.clock, trained_until=None)
    source = FactSource(history=history, profile=profile, clock=clock, unchanged_files=frozenset())
    return wafers_from_facts(source, profile, ids)


_PASSED_OVER = "passed over"  # the settings of a file that is of no kind that we read


@dataclass(frozen=True)
class Arrivals:
    logs: Logs  # its findings leave out what was told of the same files on an earlier night
    files: pl.DataFrame  # their entries for the history
    is_from_known_folder: bool  # some log file lies where the history has read before


@contextmanager
def open_arrivals(
    history: History,
    sources: Sources,
    profile: Profile,
    *,
    metrology: Sources | None,
    trained_on: Spellings,
    clock: LineClock,
    runner: Runner,
    scratch: Path,
    progress: Progress | None,
) -> Iterator[Arrivals]:
    """Read the files that are new, have changed, or were last read with other settings.

    An unchanged file is read too if a trace of the same lots began in it, since a summary needs it whole.
    """
    recorded = history.files
    settings = _settings_hash(profile)
    is_done = (pl.col("settings") == settings) & (pl.col("lots").list.len() == 0)
    done = recorded.filter(is_done)
    read_before = dict(zip(done["path"], done[:, ["size", "modified"]].rows(), strict=True))
    results = make_listing(metrology, read_before)
    logs = make_listing(sources, read_before)
    of_logs = set(_stamps(logs.files).values())  # a skipped file of results may be one of them, by a link
    alike = [Path(path) for path in results.skipped if read_before[path] in of_logs]
    logs = replace(logs, found=without_files(logs.found, [*results.found, *alike]))
    # Stamped before reading, so that a file which grows meanwhile counts as changed next time.
    stamps = _stamps([*logs.files, *logs.passed_over, *results.files, *results.passed_over])
    listed = recorded.filter(pl.col("path").is_in(list(stamps))).select(
        "path", "size", "modified", "settings"
    )
    unchanged = {path: read_with for path, *stamp, read_with in listed.rows() if stamps[path] == tuple(stamp)}
    wanted = {path for path in stamps if unchanged.get(path, "") != settings}
    past = FactSource(history=history, profile=profile, clock=clock, unchanged_files=frozenset(unchanged))
    while True:
        with open_logs(
            _without_told(logs, unchanged),
            profile,
            metrology=_without_told(results, unchanged),
            scoring=True,
            keep_unmatched=True,
            skip_incomplete=True,
            only=lambda path: _full(path) in wanted,
            runner=runner,
            scratch=scratch,
            progress=progress,
            past=past,
            is_out=is_out_as_measured,
            trained_on=trained_on,
        ) as read:
            related = _sharing_lots(recorded, read) & set(stamps)
            if related <= wanted:
                entries = _entries(read, stamps, settings)
                _forget_told_losses(read, recorded)
                yield Arrivals(read, entries, _has_known_folder(logs, recorded))
                return
        wanted.update(related)


def _full(path: Path | str) -> str:
    return as_utf8(Path(path).absolute())


def _settings_hash(profile: Profile) -> str:
    """Of what decides the rows that a file gives. A new model with the same columns reads nothing again."""
    reading = {"columns", "inputs", "missing", "aliases", "files", "derived", "traces", "long"}
    measurements = [(each.columns, each.kind, each.origin) for each in profile.measurements.values()]
    text = profile.model_dump_json(include=reading) + repr(measurements)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _stamps(paths: list[Path]) -> dict[str, Stamp]:
    return {_full(path): stamp_of(path.stat()) for path in paths}


def _without_told(listing: Listing, unchanged: dict[str, str | None]) -> Listing:
    """A file of another kind is named on the night that it comes, not for ever after."""
    return replace(
        listing, passed_over=[path for path in listing.passed_over if _full(path) not in unchanged]
    )


def _forget_told_losses(logs: Logs, recorded: pl.DataFrame) -> None:
    """A growing file shows its old faults again each night."""
    told = dict(recorded.filter(pl.col("lost_checksum") > 0).select("path", "lost_checksum").iter_rows())
    for file, checksum in logs.findings.lost_checksum.items():
        if checksum == told.get(_full(file)):
            logs.findings.lost_results[file] = 0


def _sharing_lots(recorded: pl.DataFrame, logs: Logs) -> set[str]:
    lots = pl.Series([lot for of_file in logs.lots_by_file.values() for lot in of_file], dtype=pl.String)
    sharing = recorded.explode("lots").filter(pl.col("lots").is_in(lots.implode()))
    return set(sharing["path"])


def _has_known_folder(logs: Listing, recorded: pl.DataFrame) -> bool:
    folders = {_full(path.parent) for path in logs.files}
    return bool(logs.skipped) or any(str(Path(path).parent) in folders for path in recorded["path"])


def _entries(logs: Logs, stamps: dict[str, Stamp], settings: str) -> pl.DataFrame:
    lots_by_file = logs.lots_by_file
    read_with = dict.fromkeys(logs.account.files, settings)
    read_with |= {str(path): _PASSED_OVER for path in logs.listing.passed_over}
    entries = [
        {
            "path": _full(file),
            "size": stamps[_full(file)][0],
            "modified": stamps[_full(file)][1],
            "lots": lots_by_file.get(file, []),
            "settings": read_with[file],
            "lost_checksum": logs.findings.lost_checksum[file],
        }
        for file in read_with
    ]
    return pl.DataFrame(entries, schema=FILES)
