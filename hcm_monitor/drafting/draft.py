"""The choices that make up a drafted profile."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from hcm_monitor.drafting import screening
from hcm_monitor.drafting import vocabulary as v
from hcm_monitor.drafting.sampling import Sample
from hcm_monitor.drafting.structure import MAX_CONTEXT, Ids, Table, find_ids, find_table, site_settings
from hcm_monitor.errors import HcmError
from hcm_monitor.logs import Wafers
from hcm_monitor.logs.cells.numbers import NumberReader, without_sentinels
from hcm_monitor.logs.names import Selection, matches, natural
from hcm_monitor.logs.shapes.layout import suggest
from hcm_monitor.logs.shapes.rows import FILE_NAME, ROW_NUMBER
from hcm_monitor.profile import Profile, fold

POSITION = "position_in_lot"
NO_INPUT = "(no input)"


@dataclass
class Draft:
    """The profile's sections as plain data. Until `screen`, `inputs` holds every candidate."""

    ids: Ids
    layouts: list[str] = field(default_factory=list)
    time: str | None = None
    context: list[str] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    measurements: dict[str, dict[str, Any]] = field(default_factory=dict)
    sections: dict[str, dict[str, Any]] = field(default_factory=dict)  # files, derived, traces, long, missing
    left_out: dict[str, str] = field(default_factory=dict)  # column to reason
    doubtful: list[str] = field(default_factory=list)  # inputs to comment out
    notes: list[str] = field(default_factory=list)
    known: list[str] = field(default_factory=list)  # every column, to check patterns against

    def columns(self) -> dict[str, Any]:
        wafer = self.ids.wafer[0] if len(self.ids.wafer) == 1 else list(self.ids.wafer)
        keys = {"lot": self.ids.lot, "wafer": wafer, "time": self.time, "context": self.context}
        return {key: value for key, value in keys.items() if value}

    def as_data(self) -> dict[str, Any]:
        inputs = self.inputs or [NO_INPUT]
        return {
            "columns": self.columns(),
            "inputs": inputs,
            "measurements": self.measurements,
        } | self.sections

    def section(self, name: str) -> dict[str, Any]:
        return self.sections.setdefault(name, {})


def outline(logs: Sequence[Sample], metrology: Sequence[Sample], targets: Sequence[str]) -> Draft:
    """What the samples show, before any wafer is read."""
    draft = Draft(find_ids([*logs, *metrology]))
    if metrology and draft.ids.wafer == (ROW_NUMBER,):
        cause = "The logs and the metrology share no column that looks like a wafer id."
        raise HcmError(cause, "Give it the same name in both, such as wafer_id.")
    tables = [find_table(sample, draft.ids) for sample in (*logs, *metrology)]
    _find_measurements(draft, tables, targets)
    for at, table in enumerate(tables):
        _add_table(draft, table, metrology=at >= len(logs))
    _add_position(draft, logs[0])
    skipped = {*draft.ids.wafer, draft.ids.lot}
    numbers = {name: column for t in tables for name, column in _readings(t).items() if name not in skipped}
    draft.sections["missing"] = dict(screening.find_sentinels(numbers))
    draft.inputs = list({fold(name): name for name in draft.inputs}.values())
    if draft.ids.wafer in ((FILE_NAME,), (ROW_NUMBER,)):
        draft.notes.append(
            f"No column looks like a wafer id, so each {draft.ids.wafer[0][1:-1]} is one wafer."
        )
    if draft.ids.lot is None:
        draft.notes.append(
            "No column looks like a lot, so each wafer is its own. Set columns.lot if there is one."
        )
    elif not v.fits(v.LOT, draft.ids.lot):
        draft.notes.append(f"No column is called a lot; {draft.ids.lot} stands in for one.")
    return draft


def _readings(table: Table) -> dict[str, Any]:
    """The table's numbers by column, or by parameter if it has a row for each."""
    sample = table.sample
    if "parameter" not in table.keys:
        return {name: column for name, column in sample.numbers.items() if name not in table.keys.values()}
    labels, cells = sample.labels(table.keys["parameter"]), sample.cells[table.keys["value"]]
    reader, readings = NumberReader(sample.settings.get("decimal", "."), sample.kind), {}
    for name in labels.drop_nulls().unique(maintain_order=True):
        numbers, failed = reader.read({name: cells.filter(labels == name)})[name]
        if numbers.count() >= len(failed):
            readings[name] = without_sentinels(numbers, ())
    return readings


def _per_site(table: Table, name: str) -> bool:
    if "parameter" not in table.keys:
        return table.kind == "long" and name in table.varying
    sites = [table.keys[role] for role in ("site", "x") if role in table.keys]
    rows = table.sample.labels(table.keys["parameter"]) == name
    return bool(sites) and table.sample.labels(sites[0]).filter(rows).count() > 0


def _find_measurements(draft: Draft, tables: Sequence[Table], targets: Sequence[str]) -> None:
    ids = {fold(name) for name in (draft.ids.lot or "", *draft.ids.wafer)}
    offered = {
        name: table
        for table in tables
        for name in (*_readings(table), *table.sample.text)
        if fold(name) not in ids and name not in table.keys.values()
    }
    for target in dict.fromkeys(targets):
        exact = [name for name in offered if fold(name) == fold(target)]
        sited = [
            name for name in offered if _per_site(offered[name], name) and fold(target) == fold(f"{name}_*")
        ]
        found = exact or sited or [name for name in offered if matches(target, name)]
        if not found:
            raise _no_target(target, tables)
        name = _measurement_name(found[0] if len(found) == 1 else target, draft.measurements)
        draft.measurements[name] = _measurement(draft, target, {column: offered[column] for column in found})


def _no_target(target: str, tables: Sequence[Table]) -> HcmError:
    for table in tables:
        for name in (name for name in table.sample.unusable if matches(target, name)):
            return HcmError(f"Column {name!r} cannot be a target: {table.sample.unusable[name]}")
    names = [name for table in tables for name in table.sample.names()]
    cause = f"No column matches the target {target!r}; the logs hold {describe(tables[0])}."
    return HcmError(
        f"{cause} {suggest(target, names)}",
        "Correct --target, or pass the table of measurements with --metrology.",
    )


def _measurement_name(target: str, taken: Iterable[str]) -> str:
    name = re.sub(r"[\W_]+", "_", re.sub(r"[(\[].*?[)\]]", "", target)).strip("_") or "measurement"
    while name in taken:
        name += "_2"
    return name


def _measurement(draft: Draft, target: str, found: dict[str, Table]) -> dict[str, Any]:
    numeric = {name: table for name, table in found.items() if name not in table.sample.text}
    name, table = next(iter((numeric or found).items()))
    unit = {"unit": v.unit_in(name)} if v.unit_in(name) else {}
    if table.kind == "trace" and name in table.varying and numeric:
        draft.notes.append(
            f"{name} varies in time, so its mean is the target. Measurements of wafers go in --metrology."
        )
        return {"columns": [f"{column}_mean" for column in numeric]} | unit
    if not numeric or (len(found) == 1 and _is_yes_or_no(table, name)):
        return {"columns": [name], "kind": "class"}
    if any(_per_site(table, name) for name, table in numeric.items()):
        return {
            "columns": [f"{name}_*" if _per_site(t, name) else name for name, t in numeric.items()]
        } | unit
    columns = [target if len(found) > 1 else name] if len(numeric) == len(found) else list(numeric)
    places = {name: list(place) for name in sorted(numeric, key=natural) if (place := v.place_in(name))}
    return {"columns": columns} | unit | ({"sites": places} if len(places) == len(numeric) > 1 else {})


def _is_yes_or_no(table: Table, name: str) -> bool:
    values = _readings(table)[name].drop_nulls()
    return bool(values.n_unique() == 2 and values.is_in([-1.0, 0.0, 1.0]).all())


def describe(table: Table) -> str:
    if table.kind == "trace":
        return "sensor traces" + (f" by {table.keys['step']}" if "step" in table.keys else "")
    roles = [
        role for role, keys in (("parameter", {"parameter"}), ("site", {"site", "x"})) if keys & {*table.keys}
    ]
    return f"one row per {' and '.join(roles) or 'wafer'}"


def _add_table(draft: Draft, table: Table, metrology: bool) -> None:
    sample = table.sample
    draft.layouts.append(("metrology with " if metrology else "") + describe(table))
    draft.section("files").update(sample.settings)
    draft.known += sample.cells
    targets = Selection(
        [name for measurement in draft.measurements.values() for name in measurement["columns"]]
    )
    readings = {
        name: column for name, column in _readings(table).items() if name not in draft.ids.key(sample)
    }
    measured = [name for name in readings if any(form in targets for form in _forms(table, name))]
    free = [name for name in readings if name not in measured]
    if metrology:
        free = []
    else:
        draft.left_out |= sample.unusable
        draft.time = draft.time or v.first(v.TIME, list(sample.times))
        draft.left_out |= {name: "another time" for name in sample.times if name != draft.time}
        _add_context(draft, table, targets)
        if table.kind != "wide":  # a wide table's columns are screened on all of its wafers
            draft.left_out |= {name: why for name in free if (why := screening.useless(name, readings[name]))}
        free = [name for name in free if name not in draft.context and name not in draft.left_out]
    if table.kind == "trace":
        free = _add_trace(draft, table, free, measured)
    if table.kind == "long":
        free = _add_long(draft, table, free, measured)
    draft.inputs += free


def _forms(table: Table, name: str) -> list[str]:
    """How the profile would refer to a column."""
    if table.kind == "trace" and name in table.varying:
        return [f"{name}_mean"]
    return [f"{name}_*"] if _per_site(table, name) else [name]


def _add_context(draft: Draft, table: Table, targets: Selection) -> None:
    sample = table.sample
    wafers = len(sample) if table.kind == "wide" else sample.distinct(*draft.ids.key(sample))
    taken = {
        fold(name) for name in (draft.ids.lot or "", draft.ids.wafer[0], *table.keys.values(), *draft.context)
    }
    whole = [
        name for name, column in sample.numbers.items() if v.fits(v.CONTEXT, name) and (column % 1 == 0).all()
    ]
    for name in (name for name in (*sample.text, *whole) if fold(name) not in taken and name not in targets):
        count = sample.distinct(name)
        if count <= 1:
            draft.left_out[name] = "constant" if count else "empty"
        elif v.fits(v.LOT, name):
            draft.left_out[name] = (
                "a lot id that some table lacks" if draft.ids.lot is None else "another lot id"
            )
        elif name in table.varying:
            draft.left_out[name] = "a category that changes within a wafer"
        elif count > min(MAX_CONTEXT, max(wafers / 2, 2)):
            draft.left_out[name] = "an id or free text"
        elif v.fits(v.VERDICT, name):
            draft.left_out[name] = "a verdict on the finished wafer"
        else:
            draft.context.append(name)


def _add_trace(draft: Draft, table: Table, free: list[str], measured: list[str]) -> list[str]:
    if step := table.keys.get("step"):
        steps = table.sample.distinct(step)
        fixed = [name for name in free if steps > 1 and table.sample.distinct(step, name) == steps]
        draft.left_out |= dict.fromkeys(fixed, f"constant within each {step}")
        free = [name for name in free if name not in fixed]
    signals = [name for name in free if name in table.varying]
    traces = draft.section("traces")
    traces |= {role: name for role, name in table.keys.items() if name != draft.time}
    traces["signals"] = [
        *traces.get("signals", []),
        *signals,
        *(name for name in measured if name in table.varying),
    ]
    if not traces["signals"]:
        raise HcmError(
            "The logs have many rows per wafer, but no number changes within one.", "Check their ids."
        )
    return [f"{name}_*" if name in signals else name for name in free] + ["duration*"]


def _add_long(draft: Draft, table: Table, free: list[str], measured: list[str]) -> list[str]:
    sited = [name for name in free if _per_site(table, name)]
    if any(_per_site(table, name) for name in measured):  # the gauge's other results
        draft.doubtful += [f"{name}_*" for name in sited if not v.fits(v.UPSTREAM, name)]
    long, by_parameter = draft.section("long"), "parameter" in table.keys
    values = [] if by_parameter else [name for name in (*measured, *sited) if name in table.varying]
    if (sites := site_settings(table, [*long.get("sites", {}).get("values", []), *values])) and (
        values or by_parameter
    ):
        long["sites"] = sites
    if by_parameter:
        long["parameters"] = {"name": table.keys["parameter"], "value": table.keys["value"]}
    if table.repeated:
        long["repeats"] = "mean"
    return [form for name in free for form in _forms(table, name) if form not in draft.doubtful]


def _add_position(draft: Draft, sample: Sample) -> None:
    """A wafer's place in its lot often matters, but an id cannot be an input."""
    name = draft.ids.wafer[0]
    slots = name in sample.numbers and sample.numbers[name].is_between(0, 50).all()
    if draft.ids.lot and draft.inputs and slots and v.fits(v.POSITION, name) and not v.fits(v.WAFER_ID, name):
        draft.section("derived")[POSITION] = {"column": name}
        draft.inputs.append(POSITION)


def screen(draft: Draft, wafers: Wafers, profile: Profile) -> None:
    """Take out of `inputs` what the wafers show to be useless or not known in time."""
    targets = {name: m.columns for name, m in profile.measurements.items() if m.kind == "number"}
    every = [name for measurement in profile.measurements.values() for name in measurement.columns]
    draft.known = list(dict.fromkeys([*draft.known, *profile.inputs, *every]))
    present = {fold(name) for name in profile.inputs}
    plain = [name for name in draft.inputs if fold(name) in present and name != POSITION]
    plain = [name for name in plain if name in wafers.values.columns]
    reasons = {
        name: why for name in plain if (why := screening.useless(name, wafers.values.get_column(name)))
    }
    reasons |= screening.find_leaks(wafers, [name for name in plain if name not in reasons], targets)
    draft.doubtful += screening.find_finished(wafers, [name for name in plain if name not in reasons], every)
    draft.left_out |= reasons
    draft.inputs = [name for name in draft.inputs if name not in reasons and name not in draft.doubtful]
    if draft.inputs == [POSITION]:
        draft.inputs = []
