"""facts_N.parquet: the rows of one table, as a run read them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from hcm_monitor.history.runs import History
from hcm_monitor.history.stored_state import FactTable
from hcm_monitor.logs import Wafers
from hcm_monitor.logs.clock import LineClock
from hcm_monitor.logs.column_roles import reader_types
from hcm_monitor.logs.from_facts import wafers_from_facts
from hcm_monitor.logs.names import (
    per_wafer_columns,
    per_wafer_name,
    varying_columns,
    varying_prefix,
    without_prefix,
)
from hcm_monitor.logs.passes.buckets import RowSchema
from hcm_monitor.profile import Profile, fold
from hcm_monitor.storage.tables import scan_parquet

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
