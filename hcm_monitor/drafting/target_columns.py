"""The names and patterns given to --target, to the measurements of a draft."""

import re
from collections.abc import Collection, Mapping, Sequence

from hcm_monitor.drafting import vocabulary
from hcm_monitor.drafting.draft import Draft, MeasurementSection
from hcm_monitor.drafting.structure import Table
from hcm_monitor.errors import HcmError
from hcm_monitor.logs.names import matches, natural_order, suggest
from hcm_monitor.profile import fold

Columns = Mapping[str, Table]  # each column with the table that has it


def add_measurements(draft: Draft, tables: Sequence[Table], targets: Sequence[str]) -> None:
    candidates = _candidates(draft, tables)
    for target in dict.fromkeys(targets):
        found = _matching(target, candidates)
        if not found:
            raise _no_such_target(target, tables)
        name = _measurement_name(found[0] if len(found) == 1 else target, taken=draft.measurements)
        columns = {column: candidates[column] for column in found}
        draft.measurements[name] = _measurement(target, columns, draft.notes)


def _candidates(draft: Draft, tables: Sequence[Table]) -> Columns:
    ids = {fold(name) for name in (draft.ids.lot or "", *draft.ids.wafer)}
    candidates = {}
    for table in tables:
        layout_columns = table.layout.names()
        for name in (*table.readings(), *table.sample.text):
            if fold(name) not in ids and name not in layout_columns:
                candidates[name] = table
    return candidates


def _matching(target: str, candidates: Columns) -> list[str]:
    """`thk_*` may also mean the column `thk` of a table with one row per site."""
    exact = [name for name in candidates if fold(name) == fold(target)]
    per_site = [name for name, table in candidates.items() if table.is_per_site(name)]
    all_sites = [name for name in per_site if fold(f"{name}_*") == fold(target)]
    return exact or all_sites or [name for name in candidates if matches(target, name)]


def _no_such_target(target: str, tables: Sequence[Table]) -> HcmError:
    for table in tables:
        for name, reason in table.sample.unusable.items():
            if matches(target, name):
                error = table.sample.errors.get(name)
                cause = error.cause if error else f"Column {name!r} cannot be a target: {reason}."
                remedy = "Export it as plain numbers under a name of its own, or choose another --target."
                return HcmError(cause, remedy, table.sample.file_of())
    names = [name for table in tables for name in table.sample.names()]
    cause = f"No column matches the target {target!r}; the logs hold {tables[0].describe()}."
    remedy = "Correct --target, or pass the table of measurements with --metrology."
    if not target.isascii():
        remedy += " If the names look wrong, save the files as UTF-8."
    return HcmError(f"{cause} {suggest(target, names)}", remedy, tables[0].sample.file_of())


def _measurement_name(target: str, taken: Collection[str]) -> str:
    without_unit = re.sub(r"[(\[].*?[)\]]", "", target)
    name = re.sub(r"[\W_]+", "_", without_unit).strip("_") or "measurement"
    while name in taken:
        name += "_2"
    return name


def _measurement(target: str, found: Columns, notes: list[str]) -> MeasurementSection:
    numeric = {name: table for name, table in found.items() if name not in table.sample.text}
    if not numeric:
        return {"columns": [next(iter(found))], "kind": "class"}
    first, first_table = next(iter(numeric.items()))

    sites = {}
    if first_table.is_signal(first):
        advice = "Measurements of wafers go in --metrology."
        notes.append(f"{first} varies in time, so its mean is the target. {advice}")
        columns = [f"{name}_mean" for name in numeric]
    elif len(found) == 1 and _is_yes_or_no(first_table, first):
        return {"columns": [first], "kind": "class"}
    elif any(table.is_per_site(name) for name, table in numeric.items()):
        columns = [f"{name}_*" if table.is_per_site(name) else name for name, table in numeric.items()]
    else:
        pattern_is_exact = len(found) > 1 and len(numeric) == len(found)
        columns = [target] if pattern_is_exact else list(numeric)
        sites = _sites_from_names(numeric)

    measurement: MeasurementSection = {"columns": columns}
    if unit := vocabulary.unit_in(first):
        measurement["unit"] = unit
    if sites:
        measurement["sites"] = sites
    return measurement


def _sites_from_names(columns: Collection[str]) -> dict[str, list[float]]:
    """Empty unless there are several columns, and each has coordinates in its name."""
    sites = {}
    for name in sorted(columns, key=natural_order):
        coordinates = vocabulary.coordinates_in(name)
        if coordinates is None:
            return {}
        sites[name] = coordinates
    return sites if len(sites) > 1 else {}


def _is_yes_or_no(table: Table, name: str) -> bool:
    values = table.readings()[name].drop_nulls()
    return values.n_unique() == 2 and values.is_in([-1.0, 0.0, 1.0]).all()
