"""Which files continue one table, and which tables are of the last step."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from hcm_monitor.logs.column_roles import measurement_columns
from hcm_monitor.logs.names import per_wafer_columns, per_wafer_name, varying_columns, varying_name
from hcm_monitor.logs.passes.buckets import RowSchema
from hcm_monitor.profile import Profile


@dataclass(frozen=True)
class Table:
    """Files that share an input or a measurement."""

    schema: RowSchema  # with every column that any of them has
    members: frozenset[RowSchema]
    is_last_step: bool  # a wafer is scored once such a table has its row, and takes its lot and time from it
    is_upstream: bool  # it has inputs or context, and is of another step


def find_tables(schemas: Iterable[RowSchema], profile: Profile) -> list[Table]:
    """Those of the last step come first, so that theirs is the value of a column that several have."""
    labels = {per_wafer_name(name) for name in profile.labels()}
    readings = {schema: reading_columns(schema, labels) for schema in schemas}

    def continues(schema: RowSchema, other: RowSchema) -> bool:
        if schema.metrology != other.metrology or schema.kind != other.kind:
            return False
        neither_has_readings = not readings[schema] and not readings[other]
        return neither_has_readings or not readings[schema].isdisjoint(readings[other])

    groups: list[list[RowSchema]] = []
    for schema in sorted(readings):
        merged = [schema]
        separate = []
        for group in groups:
            if any(continues(schema, other) for other in group):
                merged += group
            else:
                separate.append(group)
        groups = [*separate, merged]
    tables = [_table(group, profile) for group in groups]
    return sorted(tables, key=lambda table: not table.is_last_step)


def reading_columns(schema: RowSchema, labels: Collection[str]) -> set[str]:
    if schema.kind == "wide":
        return {name for name in per_wafer_columns(schema.columns) if name not in labels}
    return set(varying_columns(schema.columns))


def _table(members: list[RowSchema], profile: Profile) -> Table:
    columns = {name for member in members for name in member.columns}
    schema = RowSchema(
        metrology=members[0].metrology,
        kind=members[0].kind,
        columns=tuple(sorted(columns)),
        timed=any(member.timed for member in members),
    )
    values = set(per_wafer_columns(columns) + varying_columns(columns))
    results = {per_wafer_name(name) for name in (*measurement_columns(profile), profile.columns.gauge or "")}
    has_only_results = bool(values) and values <= results
    is_a_step = not schema.metrology and not has_only_results

    marks = {spell(name) for name in profile.route.last_step for spell in (per_wafer_name, varying_name)}
    is_last_step = is_a_step and schema.timed and (not marks or not marks.isdisjoint(columns))
    return Table(schema, frozenset(members), is_last_step, is_upstream=is_a_step and not is_last_step)
