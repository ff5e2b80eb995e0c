"""A first draft from the samples alone, before any wafer is read."""

from collections.abc import Sequence

import polars as pl

from hcm_monitor.errors import HcmError
from hcm_monitor.profile import fold
from hcm_monitor.profile_draft import vocabulary
from hcm_monitor.profile_draft.column_types import Sample, find_placeholders, find_sentinels
from hcm_monitor.profile_draft.columns import add_gauge_columns, add_measurements, unreadable_notes
from hcm_monitor.profile_draft.draft import POSITION_INPUT, Draft, SitesSection
from hcm_monitor.profile_draft.ids import MAX_CONTEXT, check_ids, find_ids, is_numbered_like_slots
from hcm_monitor.profile_draft.layout import Ids, Table, find_table
from hcm_monitor.profile_draft.samples import Source
from hcm_monitor.profile_draft.screening import why_useless
from hcm_monitor.profile_draft.steps import Steps, find_steps
from hcm_monitor.readers.names import Selection
from hcm_monitor.wafers.rows import FILE_NAME, ROW_NUMBER

MAX_MILLIMETRES = 1000  # no wafer is so large, so larger coordinates are in µm
_LENGTH_UNITS = ("m", "cm", "mm", "um", "µm", "nm")


def outline(
    logs: Sequence[Sample], metrology: Sequence[Sample], targets: Sequence[str], sources: Sequence[Source]
) -> Draft:
    """`sources` are those of the logs, in which some wafers are looked up if there are several steps."""
    samples = [*logs, *metrology]
    checked = check_ids(find_ids(samples, Selection(targets)), samples, Selection(targets))
    ids = checked.ids
    if metrology and ids.wafer == (ROW_NUMBER,):
        cause = "The logs and the metrology share no column that looks like a wafer id."
        raise HcmError(cause, "Give it the same name in both, such as wafer_id.", metrology[0].file_of())
    steps = find_steps(logs, metrology, ids, targets, sources)
    ids = steps.ids
    log_tables = [find_table(sample, ids) for sample in logs]
    metrology_tables = [find_table(sample, ids) for sample in metrology]
    tables = log_tables + metrology_tables

    draft = Draft(ids, question=checked.question)
    add_measurements(draft, tables, targets)
    _add_steps(draft, steps)
    for table in sorted(log_tables, key=lambda table: table.sample is not steps.last):  # the last step first
        _add_table(draft, table, steps, metrology=False)
    for table in metrology_tables:
        _add_table(draft, table, steps, metrology=True)
    add_gauge_columns(draft, logs, metrology)
    if fold(ids.wafer[0]) not in steps.shared_readings:  # its copy would be an input of every step
        _add_position(draft, logs[0])
    draft.missing = find_sentinels(_all_readings(tables, ids))
    draft.placeholders = find_placeholders(_worth_a_suggestion(draft, tables), draft.missing)
    draft.inputs = list({fold(name): name for name in draft.inputs}.values())
    draft.notes += _id_notes(ids, checked.note)
    return draft


def _worth_a_suggestion(draft: Draft, tables: Sequence[Table]) -> dict[str, pl.Series]:
    """The targets, then incoming geometry. A sensor that rests at 0 is mostly just switched off."""
    targets = draft.targets()
    of_targets = {}
    of_inputs = {}
    for table in tables:
        for name, column in table.readings().items():
            is_geometry = vocabulary.UPSTREAM.fits(name) or vocabulary.FINISHED.fits(name)
            if table.name_in_profile(name) in targets:
                of_targets[name] = column
            elif is_geometry and table.name_in_profile(name) in draft.inputs:
                of_inputs[name] = column
    return of_targets | of_inputs


def _all_readings(tables: Sequence[Table], ids: Ids) -> dict[str, pl.Series]:
    readings: dict[str, pl.Series] = {}
    for table in tables:
        readings |= table.readings()
    return {name: column for name, column in readings.items() if name not in (ids.lot, *ids.wafer)}


def _id_notes(ids: Ids, why_chosen_again: str | None) -> list[str]:
    notes = []
    if why_chosen_again:
        notes.append(why_chosen_again)
    elif ids.wafer == (FILE_NAME,):
        notes.append("No column looks like a wafer id, so each file is one wafer.")
    elif ids.wafer == (ROW_NUMBER,):
        notes.append("No column looks like a wafer id, so each row is one wafer.")
    if ids.lot is None:
        notes.append("No column looks like a lot, so each wafer is its own. Set columns.lot if there is one.")
    elif not vocabulary.LOT.fits(ids.lot):
        stand_in = "each file" if ids.lot == FILE_NAME else ids.lot
        notes.append(f"No column is called a lot; {stand_in} stands in for one.")
    return notes


def _add_steps(draft: Draft, steps: Steps) -> None:
    draft.time = steps.time
    if steps.time_is_shared:
        draft.comments["time"] = "several steps have it; the last step's counts"
    elif steps.earlier:
        draft.comments["time"] = "of the last step, which has the latest times"
    if steps.why_join_on_wafer:
        draft.join = "wafer"
        draft.comments["join"] = f"wafer ids are unique in the fab, and {steps.why_join_on_wafer}"


def _add_table(draft: Draft, table: Table, steps: Steps, *, metrology: bool) -> None:
    sample = table.sample
    draft.layouts.append(f"metrology with {table.describe()}" if metrology else table.describe())
    draft.files |= sample.settings
    draft.all_columns += [*sample.cells, *sample.time_of_day.values()]
    draft.time_of_day = sample.time_of_day | draft.time_of_day

    targets = draft.targets()
    id_columns = draft.ids.columns_in(sample)
    readings = {name: column for name, column in table.readings().items() if name not in id_columns}
    measured = [name for name in readings if table.name_in_profile(name) in targets]

    candidates: list[str] = []
    if metrology:
        columns = (*sample.cells, *sample.time_of_day.values(), *readings, *table.text_parameters())
        in_use = {FILE_NAME, *measured, *table.layout.names()}
        draft.spare_metrology += [name for name in columns if name not in in_use]
    else:
        draft.left_out |= sample.unusable
        draft.notes += unreadable_notes(sample)
        text_parameters = [name for name in table.text_parameters() if name not in targets]
        draft.left_out |= dict.fromkeys(
            text_parameters, "a parameter with text; it can go under columns.context"
        )
        _add_time(draft, sample)
        _add_context(draft, table, targets, steps)
        candidates = [name for name in readings if name not in measured]
        if sample in steps.earlier:
            draft.upstream += candidates
        if steps.last:
            _leave_out_of_step(draft, candidates, steps)
        if table.kind != "wide":  # a wide table's columns are screened later, on all of its wafers
            for name in candidates:
                if reason := why_useless(name, readings[name]):
                    draft.left_out[name] = reason
        context = {fold(name) for name in draft.context}
        candidates = [name for name in candidates if fold(name) not in context and name not in draft.left_out]

    if table.kind == "trace":
        _add_trace(draft, table, candidates, measured)
    elif table.kind == "long":
        _add_long(draft, table, candidates, measured)
    else:
        draft.inputs += candidates


def _leave_out_of_step(draft: Draft, candidates: list[str], steps: Steps) -> None:
    context = {fold(name) for name in draft.context}
    for name in candidates:
        if fold(name) in context or name in draft.left_out:
            continue
        if vocabulary.LOT.fits(name):
            draft.left_out[name] = "another lot id"
        elif fold(name) in steps.shared_readings:
            draft.left_out[name] = "in several steps' tables; to use it, give it a name of its own in each"


def _add_time(draft: Draft, sample: Sample) -> None:
    draft.time = draft.time or vocabulary.PROCESS_TIME.best_in(list(sample.times))
    others = [name for name in sample.times if fold(name) != fold(draft.time or "")]
    their_clocks = [sample.time_of_day[name] for name in others if name in sample.time_of_day]
    draft.left_out |= dict.fromkeys([*others, *their_clocks], "another time")


def _add_context(draft: Draft, table: Table, targets: Selection, steps: Steps) -> None:
    sample = table.sample
    ids = draft.ids
    wafers = len(sample) if table.kind == "wide" else sample.count_distinct(*ids.columns_in(sample))
    taken = {fold(name) for name in (ids.lot or "", ids.wafer[0], *table.layout.names(), *draft.context)}
    numbered = [
        name for name, column in sample.numbers.items() if _is_tool(name, steps) and _is_whole(column)
    ]
    if steps.last and steps.last is not sample:
        taken |= {fold(name) for name in steps.last.names()}  # the reader takes these from that table
        if any(fold(name) in map(fold, draft.context) for name in sample.names()):
            draft.comments["context"] = "one that several steps have is the last step's"
    for name in (*sample.text, *numbered):
        if fold(name) in taken or name in targets:
            continue
        if reason := _why_not_context(name, table, ids, wafers):
            draft.left_out[name] = reason
        else:
            draft.context.append(name)


def _is_tool(name: str, steps: Steps) -> bool:
    """Or another category that may be numbered, such as chambers 1, 2 and 3."""
    return vocabulary.CONTEXT.fits(name) or (steps.last is not None and vocabulary.TOOL_OF_STEP.fits(name))


def _is_whole(column: pl.Series) -> bool:
    return (column % 1 == 0).all()


def _why_not_context(name: str, table: Table, ids: Ids, wafers: int) -> str | None:
    values = table.sample.count_distinct(name)
    if values == 0:
        return "empty"
    if values == 1:
        return "constant"
    if vocabulary.LOT.fits(name):
        return "a lot id that some table lacks" if ids.lot is None else "another lot id"
    if name in table.varying:
        return "a category that changes within a wafer"
    hardly_repeats = values > 2 and values > wafers / 2
    if values > MAX_CONTEXT or hardly_repeats:
        return "an id or free text"
    if vocabulary.VERDICT.fits(name):
        return "a verdict on the finished wafer"
    return None


def _add_trace(draft: Draft, table: Table, candidates: list[str], measured: list[str]) -> None:
    clock = table.layout.clock
    step = table.layout.step
    if step:
        set_points = _constant_within_steps(table.sample, step, candidates)
        draft.left_out |= dict.fromkeys(set_points, f"constant within each {step}")
        candidates = [name for name in candidates if name not in set_points]

    if clock and clock != draft.time:
        draft.traces["clock"] = clock
    if step and step != draft.time:
        draft.traces["step"] = step
    signals = draft.traces.setdefault("signals", [])
    signals += [name for name in (*candidates, *measured) if table.is_signal(name)]
    if not signals:
        cause = "The logs have many rows per wafer, but no number changes within one."
        raise HcmError(cause, "Check their ids.")
    draft.inputs += [f"{name}_*" if table.is_signal(name) else name for name in candidates]
    draft.inputs.append("duration*")


def _constant_within_steps(sample: Sample, step: str, names: list[str]) -> list[str]:
    steps = sample.count_distinct(step)
    if steps <= 1:
        return []
    return [name for name in names if sample.count_distinct(step, name) == steps]


def _add_long(draft: Draft, table: Table, candidates: list[str], measured: list[str]) -> None:
    layout = table.layout
    per_site = [name for name in candidates if table.is_per_site(name)]
    if any(table.is_per_site(name) for name in measured):  # the others are the same gauge's results
        draft.commented_out += [f"{name}_*" for name in per_site if not vocabulary.UPSTREAM.fits(name)]

    if layout.parameter and layout.value:
        _add_sites(draft, table, values=[])
        draft.long["parameters"] = {"name": layout.parameter, "value": layout.value}
    elif values := [name for name in (*measured, *per_site) if name in table.varying]:
        _add_sites(draft, table, values)
    if table.repeated:
        draft.long["repeats"] = "mean"

    inputs = [table.name_in_profile(name) for name in candidates]
    draft.inputs += [name for name in inputs if name not in draft.commented_out]


def _add_sites(draft: Draft, table: Table, values: list[str]) -> None:
    """Replaces the draft's `long.sites` if the table has sites, but keeps the values listed there."""
    layout = table.layout
    sites: SitesSection = {}
    if layout.site:
        sites["name"] = layout.site
    if layout.x and layout.y:
        sites["x"] = layout.x
        sites["y"] = layout.y
        sites["unit"] = _coordinate_unit(layout.x, table.sample.numbers[layout.x])
    if not sites:
        return
    earlier_values = draft.long.get("sites", {}).get("values", [])
    if earlier_values or values:
        sites["values"] = earlier_values + values
    draft.long["sites"] = sites


def _coordinate_unit(name: str, coordinates: pl.Series) -> str:
    farthest = coordinates.abs().fill_null(0).to_numpy().max()
    stated = vocabulary.unit_in(name).lower()
    if stated in _LENGTH_UNITS:
        return stated
    return "µm" if farthest > MAX_MILLIMETRES else "mm"


def _add_position(draft: Draft, sample: Sample) -> None:
    """A wafer's place in its lot often matters, but an id cannot be an input."""
    name = draft.ids.wafer[0]
    named_like_slots = vocabulary.SLOT.fits(name) and not vocabulary.WAFER_ID.fits(name)
    if draft.ids.lot and draft.inputs and is_numbered_like_slots(sample, name) and named_like_slots:
        draft.derived[POSITION_INPUT] = {"column": name}
        draft.inputs.append(POSITION_INPUT)
