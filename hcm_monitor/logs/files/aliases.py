"""Columns that a file has under another name."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import polars as pl

from hcm_monitor.logs.cells.labels import as_text
from hcm_monitor.logs.column_roles import ColumnRoles
from hcm_monitor.logs.files.raw import RawTable
from hcm_monitor.logs.names import name_by_position
from hcm_monitor.profile import fold


def with_own_names(table: RawTable, roles: ColumnRoles) -> RawTable:
    """A file with both names, as an export across a rename has, gives each row's first value."""
    header = [roles.own_name(name) for name in table.header]
    for position, name in enumerate(header):
        if not name.strip() and name_by_position(position) in roles.labels:
            header[position] = name_by_position(position)
    if header == table.header:
        return table
    renamed = [position for position, name in enumerate(table.header) if header[position] != name]
    first_position = {fold(name): position for position, name in enumerate(table.header)}
    fallbacks = defaultdict(list)
    for position in renamed:
        first = first_position.setdefault(fold(header[position]), position)
        if first != position:
            fallbacks[first].append(position)
            header[position] = ""  # a column with no name is never read

    def batches(positions: Sequence[int]) -> Iterator[pl.DataFrame]:
        extra = [other for position in positions for other in fallbacks.get(position, [])]
        for batch in table.batches(sorted({*positions, *extra})):
            for position in fallbacks.keys() & set(positions):
                columns = [batch[str(each)] for each in (position, *fallbacks[position])]
                batch = batch.with_columns(_first_value(columns, header[position]))
            yield batch

    return replace(table, header=header, batches=batches)


def _first_value(columns: list[pl.Series], name: str) -> pl.Series:
    if all(column.dtype.is_numeric() or column.dtype == pl.Null for column in columns):
        columns = [column.fill_nan(None) if column.dtype.is_float() else column for column in columns]
    elif not all(column.dtype.is_temporal() for column in columns):
        columns = [as_text(column, name) for column in columns]
    return pl.select(pl.coalesce(columns)).to_series().alias(columns[0].name)
