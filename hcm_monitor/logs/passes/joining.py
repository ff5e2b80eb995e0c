"""Which files continue one table, and how different tables are joined by wafer."""

from collections.abc import Collection, Sequence

import polars as pl

from hcm_monitor.logs.names import per_wafer_columns, per_wafer_name, varying_columns
from hcm_monitor.logs.passes.buckets import Buckets, RowSchema
from hcm_monitor.logs.wafers import ID_SCHEMA, KEY
from hcm_monitor.profile import Profile

_NO_WAFERS = pl.Schema({name: ID_SCHEMA[name] for name in ("row", *KEY, "time")} | {"rows": pl.Int64})


def number_tables(buckets: Buckets, profile: Profile) -> dict[RowSchema, int]:
    """Files that share an input or a measurement continue one table, and get the same number."""
    schemas = {fragment.schema for fragments in buckets.values() for fragment in fragments}
    context = {per_wafer_name(name) for name in profile.columns.context}
    readings = {schema: _reading_columns(schema, context) for schema in schemas}

    def continues(schema: RowSchema, other: RowSchema) -> bool:
        if schema.metrology != other.metrology or schema.kind != other.kind:
            return False
        neither_has_readings = not readings[schema] and not readings[other]
        return neither_has_readings or not readings[schema].isdisjoint(readings[other])

    tables: list[list[RowSchema]] = []
    for schema in sorted(schemas):
        merged = [schema]
        separate = []
        for table in tables:
            if any(continues(schema, other) for other in table):
                merged += table
            else:
                separate.append(table)
        tables = [*separate, merged]
    return {schema: number for number, table in enumerate(tables) for schema in table}


def _reading_columns(schema: RowSchema, context: Collection[str]) -> set[str]:
    if schema.kind == "wide":
        return {name for name in per_wafer_columns(schema.columns) if name not in context}
    return set(varying_columns(schema.columns))


def side_by_side(tables: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Each table has one row per wafer. Of a column that several have, the first value stands."""
    if not tables:
        return pl.DataFrame(schema=_NO_WAFERS)
    if len(tables) == 1:
        return tables[0]
    stacked = pl.concat(tables, how="diagonal")
    return stacked.group_by(KEY).agg(
        pl.col("row", "time").min(),
        pl.col("rows").sum(),
        pl.col(per_wafer_columns(stacked.columns)).drop_nulls().first(),
    )


def with_metrology(logs: pl.DataFrame, metrology: pl.DataFrame) -> pl.DataFrame:
    """The logged wafers. A value from the metrology replaces the log's own."""
    measured = logs.select(KEY).join(metrology, on=KEY, how="left", maintain_order="left")
    columns = logs.to_dict()
    columns["rows"] = logs["rows"] + measured["rows"].fill_null(0)
    for name in per_wafer_columns(measured.columns):
        values = measured.get_column(name)
        columns[name] = values.fill_null(columns[name]) if name in columns else values
    return pl.DataFrame(columns)
