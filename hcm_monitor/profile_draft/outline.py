"""A first draft from the samples alone, before any wafer is read: a role for each column."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import polars as pl

from hcm_monitor.errors import HcmError, NoWafersError, SettingError
from hcm_monitor.profile import fold
from hcm_monitor.profile_draft import vocabulary
from hcm_monitor.profile_draft.column_types import LONE_CLOCK, Sample, find_placeholders, find_sentinels
from hcm_monitor.profile_draft.draft import POSITION_INPUT, Draft, Section
from hcm_monitor.profile_draft.ids import MAX_CONTEXT, find_ids, is_numbered_like_slots
from hcm_monitor.profile_draft.layout import (
    MIN_SCAN_POINTS,
    Ids,
    Table,
    find_table,
    length_unit,
    whole_number_columns,
)
from hcm_monitor.profile_draft.samples import (
    EncodingGuess,
    name_of,
    possible_clocks,
    sample_tables,
    sources_to_sample,
)
from hcm_monitor.profile_draft.scans import add_map
from hcm_monitor.profile_draft.screening import useless_columns
from hcm_monitor.profile_draft.steps import Steps, add_batches, add_steps, find_batch_tables
from hcm_monitor.readers.names import Selection, matches, natural_order, suggest
from hcm_monitor.readers.raw import MAX_HEADER_ROW
from hcm_monitor.wafers import Sources
from hcm_monitor.wafers.rows import FILE_NAME, ROW_NUMBER
from hcm_monitor.wording import some

_SAME_WAFER_ID = (
    "Give it the same name in both, such as wafer_id. For a file of results for each wafer, "
    "write the profile with `aliases: {wafer_id: (file)}`."
)
_LABEL_VALUE_AND_UNIT = 3  # columns; a table with no more may be a preamble


def outline(
    log_sources: Sources,
    metrology_sources: Sources | None,
    targets: Sequence[str],
    stated_encoding: str | None,
) -> Draft:
    """Sample the logs and the metrology, and draft a profile in which every possible input is one."""
    encoding = EncodingGuess(targets, stated_encoding)
    metrology = sample_tables(sources_to_sample(metrology_sources), encoding)  # first, as it has the targets
    sources = sources_to_sample(log_sources, skip=metrology_sources)
    logs = sample_tables(sources, encoding)
    if not logs:
        where = some(map(name_of, sources), most=3) or None
        raise NoWafersError("The logs have no rows.", "Check the paths.", where)

    of_batches = find_batch_tables(logs)
    logs = [sample for sample in logs if all(sample is not table.sample for table in of_batches)]
    draft = Draft(find_ids([*logs, *metrology], Selection(targets)))
    if metrology and draft.ids.wafer == (ROW_NUMBER,):
        cause = "The logs and the metrology share no column that looks like a wafer id."
        raise HcmError(cause, _SAME_WAFER_ID, metrology[0].file_of())
    steps = add_steps(draft, logs, metrology, Selection(targets), sources)
    log_tables = [find_table(sample, draft.ids, Selection(targets)) for sample in logs]
    if of_batches:
        steps = add_batches(draft, of_batches, log_tables, steps)
        log_tables += of_batches
    metrology_tables = [find_table(sample, draft.ids) for sample in metrology]
    draft.tables = log_tables + metrology_tables
    draft.metrology = metrology

    for target in dict.fromkeys(targets):
        _add_measurement(draft, target, draft.tables)
    for table in sorted(log_tables, key=lambda table: table.sample is not steps.last):  # the last step first
        _add_log_table(draft, table, steps)
    for table in metrology_tables:
        _add_metrology_table(draft, table)
    _add_clock_and_step(draft, [table for table in draft.tables if table.kind == "trace"])
    _add_gauge_columns(draft, logs, metrology)
    _add_position(draft, logs[0], steps)
    _add_missing_values(draft, draft.tables)
    draft.inputs = list({fold(name): name for name in draft.inputs}.values())

    draft.notes += _id_notes(draft.ids)
    if encoding.chosen and not encoding.is_confirmed:
        draft.notes.append(
            f"The text is not UTF-8, and {encoding.chosen} is only a guess. If any text looks wrong, "
            "run init again with --encoding: cp1252 (Western), cp932 (Japanese), cp949 (Korean), "
            "gbk or cp950 (Chinese)."
        )
    return draft


def _add_measurement(draft: Draft, target: str, tables: Sequence[Table]) -> None:
    """Make a measurement of the columns that a name or pattern of --target stands for."""
    table_of: dict[str, Table] = {}
    for table in tables:
        taken = [*table.id_columns, *table.layout.names()]
        table_of |= {name: table for name in (*table.readings, *table.sample.text) if name not in taken}

    # `thk_*` may also mean the column `thk` of a table with one row per site.
    exact = [name for name in table_of if fold(name) == fold(target)]
    stems = [name for name in table_of if fold(f"{name}_*") == fold(target)]
    per_site = [name for name in stems if table_of[name].is_per_site(name)]
    found = exact or per_site or [name for name in table_of if matches(target, name)]
    if not found:
        raise _no_such_target(target, tables)

    name = _plain_name(found[0] if len(found) == 1 else target)
    while name in draft.measurements:
        name += "_2"
    scanned = [
        column for column in found if table_of[column].is_scan and table_of[column].is_per_site(column)
    ]
    scanned = [column for column in scanned if column in table_of[column].readings]
    for column in scanned:
        add_map(draft, name if len(scanned) == 1 else _plain_name(column), column, table_of[column])
    if not scanned:
        draft.measurements[name] = _measurement(draft, target, {column: table_of[column] for column in found})


def _plain_name(column: str) -> str:
    without_unit = re.sub(r"[(\[].*?[)\]]", "", column)
    return re.sub(r"[\W_]+", "_", without_unit).strip("_") or "measurement"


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
    if len(tables[0].sample) >= MAX_HEADER_ROW / 2 and len(names) <= _LABEL_VALUE_AND_UNIT:
        remedy += f" A header must be in the first {MAX_HEADER_ROW:,} rows."
    if not target.isascii():
        remedy += " If the names look wrong, save the files as UTF-8."
    return HcmError(f"{cause} {suggest(target, names)}", remedy, tables[0].sample.file_of())


def _measurement(draft: Draft, target: str, found: Mapping[str, Table]) -> Section:
    """Describe the measurement. `found` has each of its columns, with the table that it is in."""
    numeric = {name: table for name, table in found.items() if name not in table.sample.text}
    if not numeric:
        return {"columns": [next(iter(found))], "kind": "class"}
    first, first_table = next(iter(numeric.items()))
    values = first_table.readings[first].drop_nulls()

    sites = {}
    if first_table.is_signal(first):
        advice = "Measurements of wafers go in --metrology."
        draft.notes.append(f"{first} varies in time, so its mean is the target. {advice}")
        columns = [f"{name}_mean" for name in numeric]
    elif len(found) == 1 and values.n_unique() == 2 and values.is_in([-1.0, 0.0, 1.0]).all():  # pass or fail
        return {"columns": [first], "kind": "class"}
    elif any(table.is_per_site(name) for name, table in numeric.items()):
        columns = [f"{name}_*" if table.is_per_site(name) else name for name, table in numeric.items()]
    else:
        pattern_is_exact = len(found) > 1 and len(numeric) == len(found)
        columns = [target] if pattern_is_exact else list(numeric)
        sites = {name: vocabulary.coordinates_in(name) for name in sorted(numeric, key=natural_order)}

    measurement: Section = {"columns": columns}
    if unit := vocabulary.unit_in(first):
        measurement["unit"] = unit
    if len(sites) > 1 and all(sites.values()):
        measurement["sites"] = sites
    return measurement


def _add_metrology_table(draft: Draft, table: Table) -> None:
    sample = table.sample
    draft.layouts.append(f"metrology with {table.describe()}")
    if table.kind == "wide" and len(sample) >= MIN_SCAN_POINTS * sample.count_distinct(*table.id_columns):
        draft.notes.append(
            f"{sample.file_of()} has hundreds of rows for each wafer, of which only the last would count. "
            "If they are the points of a scan, export their x and y from the centre."
        )
    in_use = {FILE_NAME, *_target_readings(draft, table), *table.layout.names()}
    text_parameters = [name for name in table.parameters() if name not in table.numbers]
    columns = (*sample.cells, *sample.time_of_day.values(), *table.readings, *text_parameters)
    draft.spare_metrology += [name for name in columns if name not in in_use]
    _add_layout(draft, table, inputs=[])


def _add_log_table(draft: Draft, table: Table, steps: Steps) -> None:
    sample = table.sample
    targets = draft.targets()
    draft.layouts.append(table.describe())
    draft.left_out |= sample.unusable
    draft.notes += _unreadable_notes(sample)
    for name in table.parameters():
        if name not in table.numbers and name not in targets:
            draft.left_out[name] = "a parameter with text; it can go under columns.context"

    draft.time = draft.time or vocabulary.PROCESS_TIME.best_in(list(sample.times))
    other_times = [name for name in sample.times if fold(name) != fold(draft.time or "")]
    their_clocks = [sample.time_of_day[name] for name in other_times if name in sample.time_of_day]
    draft.left_out |= dict.fromkeys([*other_times, *their_clocks], "another time")
    _add_context(draft, table, steps.last)

    candidates = [name for name in table.readings if table.name_in_profile(name) not in targets]
    candidates = [name for name in candidates if fold(name) not in map(fold, draft.batch)]
    if sample in steps.earlier:
        draft.upstream += candidates
    context = set(map(fold, draft.context))
    for name in candidates:
        if not steps.last or fold(name) in context or name in draft.left_out:
            continue
        if vocabulary.LOT.fits(name):
            draft.left_out[name] = "another lot id"
        elif fold(name) in steps.shared_readings:
            draft.left_out[name] = "in several steps' tables; to use it, give it a name of its own in each"
    if table.kind != "wide":  # a wide table's columns are screened later, on all of its wafers
        draft.left_out |= useless_columns({name: table.readings[name] for name in candidates})
    inputs = [name for name in candidates if fold(name) not in context and name not in draft.left_out]
    _add_layout(draft, table, inputs)


def _unreadable_notes(sample: Sample) -> Iterator[str]:
    """Say how to make each unreadable column usable, in one note for the columns that share a remedy."""
    by_remedy = defaultdict(list)
    for name, error in sample.errors.items():
        by_remedy[error.remedy].append(name)
    for remedy, (name, *others) in by_remedy.items():
        error = sample.errors[name]
        likewise = f" Likewise {some(others, most=3)}." if others else ""
        note = f"{sample.file_of()}: {error.cause}{likewise} {remedy}"
        if not isinstance(error, SettingError):
            yield note
        elif "date_order" in remedy or "time_format" in remedy:
            clocks = possible_clocks(sample, name)
            clocks = [clock for clock in clocks if sample.unusable.get(clock) == LONE_CLOCK]
            time = f"[{name}, {clocks[0]}]" if clocks else name
            yield f"{note} Then add `time: {time}` under columns."
        else:
            yield f"{note} Then add it to inputs."


def _add_context(draft: Draft, table: Table, last_step: Sample | None) -> None:
    """Take the table's text columns and numbered tools for context, or say why not."""
    sample = table.sample
    ids = draft.ids
    taken = {
        fold(name)
        for name in (ids.lot or "", ids.wafer[0], *table.layout.names(), *draft.context, *draft.batch)
    }
    if last_step and last_step is not sample:
        taken.update(map(fold, last_step.names()))  # the reader takes these from that table
        if any(fold(name) in map(fold, draft.context) for name in sample.names()):
            draft.comments["context"] = "one that several steps have is the last step's"

    targets = draft.targets()
    tool = vocabulary.CONTEXT + vocabulary.TOOL_OF_STEP if last_step else vocabulary.CONTEXT
    wafers = len(sample) if table.kind == "wide" else sample.count_distinct(*table.id_columns)
    for name in (*sample.text, *filter(tool.fits, whole_number_columns(sample))):
        if fold(name) in taken or name in targets:
            continue
        values = sample.count_distinct(name)
        hardly_repeats = values > 2 and values > wafers / 2
        if values <= 1:
            draft.left_out[name] = "constant" if values else "empty"
        elif vocabulary.LOT.fits(name):
            draft.left_out[name] = "a lot id that some table lacks" if ids.lot is None else "another lot id"
        elif name in table.varying:
            draft.left_out[name] = "a category that changes within a wafer"
        elif values > MAX_CONTEXT or hardly_repeats:
            draft.left_out[name] = "an id or free text"
        elif vocabulary.VERDICT.fits(name):
            draft.left_out[name] = "a verdict on the finished wafer"
        else:
            draft.context.append(name)


def _target_readings(draft: Draft, table: Table) -> list[str]:
    targets = draft.targets()
    return [name for name in table.readings if table.name_in_profile(name) in targets]


def _add_layout(draft: Draft, table: Table, inputs: list[str]) -> None:
    """Add a table's inputs, and the keys that the reader needs for its files and its layout."""
    sample = table.sample
    draft.files |= sample.settings
    draft.all_columns += [*sample.cells, *sample.time_of_day.values()]
    draft.time_of_day = sample.time_of_day | draft.time_of_day
    if table.kind == "trace":
        _add_trace(draft, table, inputs)
    elif table.is_scan:
        draft.inputs += [name for name in inputs if not table.is_per_site(name)]
    elif table.kind == "long":
        _add_long(draft, table, inputs)
    else:
        draft.inputs += inputs


def _add_trace(draft: Draft, table: Table, inputs: list[str]) -> None:
    step = table.layout.step
    if step and (step_count := table.sample.count_distinct(step)) > 1:
        set_points = [name for name in inputs if table.sample.count_distinct(step, name) == step_count]
        draft.left_out |= dict.fromkeys(set_points, f"constant within each {step}")
        inputs = [name for name in inputs if name not in set_points]

    signals = draft.traces.setdefault("signals", [])
    signals += filter(table.is_signal, [*inputs, *_target_readings(draft, table)])
    if not signals:
        cause = "The logs have many rows per wafer, but no number changes within one."
        raise HcmError(cause, "Check their ids.")
    draft.inputs += [f"{name}_*" if table.is_signal(name) else name for name in inputs]
    draft.inputs.append("duration*")


def _add_clock_and_step(draft: Draft, traces: Sequence[Table]) -> None:
    """Name the traces' clock and step. A profile has one name for each, so other names become aliases."""
    clocks = {fold(name): name for table in traces if (name := table.layout.clock)}
    steps = {fold(name): name for table in traces if (name := table.layout.step)}
    time = clocks.pop(fold(draft.time or ""), None)
    if steps and not all(table.layout.step for table in traces):
        draft.left_out |= dict.fromkeys(steps.values(), "a step column, which every trace would need")
        steps = {}
    keys = {}
    for key, names in (("clock", clocks), ("step", steps)):
        if names:
            keys[key], *others = names.values()
            draft.aliases |= {keys[key]: others} if others else {}
    draft.traces = keys | draft.traces
    draft.left_out = {name: reason for name, reason in draft.left_out.items() if fold(name) not in clocks}
    if split := [name for name in (*clocks.values(), time) if clocks and name in draft.time_of_day]:
        cause = f"The traces name their clocks differently, and {split[0]!r} has only the date."
        raise HcmError(cause, "Give the date and the time of day the same names in every table.")
    if time and clocks:  # as an alias, it would no longer be the time
        draft.derived[keys["clock"]] = {"column": time}


def _add_long(draft: Draft, table: Table, inputs: list[str]) -> None:
    layout = table.layout
    measured = _target_readings(draft, table)
    per_site = list(filter(table.is_per_site, inputs))
    if any(map(table.is_per_site, measured)):  # the others are the same gauge's results
        draft.commented_out += [f"{name}_*" for name in per_site if not vocabulary.UPSTREAM.fits(name)]
    draft.inputs += [name for name in map(table.name_in_profile, inputs) if name not in draft.commented_out]

    if layout.parameter:
        _add_sites(draft, table, values=[])
        draft.long["parameters"] = {"name": layout.parameter, "value": layout.value}
    elif values := [name for name in (*measured, *per_site) if name in table.varying]:
        _add_sites(draft, table, values)
    if table.has_repeats():
        draft.long["repeats"] = "mean"


def _add_sites(draft: Draft, table: Table, values: list[str]) -> None:
    """Replace the draft's `long.sites` if the table has sites, but keep the values listed there."""
    layout = table.layout
    sites: Section = {"name": layout.site} if layout.site else {}
    if layout.x:
        axes = pl.concat(table.sample.numbers[name] for name in (layout.x, layout.y) if name)
        unit = length_unit(layout.x, np.abs(axes.drop_nulls().to_numpy()).max(initial=0))
        sites |= {"x": layout.x, "y": layout.y, "unit": unit}
    if sites:
        values = draft.long.get("sites", {}).get("values", []) + values
        draft.long["sites"] = sites | {"values": values} if values else sites


def _add_gauge_columns(draft: Draft, logs: Sequence[Sample], metrology: Sequence[Sample]) -> None:
    """Find the metrology's own time and instrument.

    A column that the logs have too may be a copy of theirs, so only its name can make it the gauge's time.
    """
    in_logs = {fold(name) for sample in logs for name in sample.cells}
    times = [name for sample in metrology for name in sample.times if fold(name) != fold(draft.time or "")]
    own_times = [name for name in times if fold(name) not in in_logs and "process" not in fold(name)]
    own_times = [name for name in own_times if not vocabulary.EXPORT_TIME.fits(name)]
    draft.measured_at = vocabulary.MEASURED_AT.best_in(times) or next(iter(own_times), None)
    draft.comments["measured_at"] = "when the metrology was taken"

    targets = draft.targets()
    categories = []
    for sample in metrology:
        for name in (*sample.text, *whole_number_columns(sample)):
            is_free = name not in targets and fold(name) not in in_logs
            if is_free and 0 < sample.count_distinct(name) <= MAX_CONTEXT:
                categories.append(name)
    draft.gauge = vocabulary.GAUGE.best_in(categories)
    draft.comments["gauge"] = "which instrument measured"


def _add_position(draft: Draft, sample: Sample, steps: Steps) -> None:
    """Make an input of a copy of the slot. A wafer's place in its lot often matters."""
    name = draft.ids.wafer[0]
    if fold(name) in steps.shared_readings:  # its copy would be an input of every step
        return
    named_like_slots = vocabulary.SLOT.fits(name) and not vocabulary.WAFER_ID.fits(name)
    if draft.ids.lot and draft.inputs and named_like_slots and is_numbered_like_slots(sample, name):
        draft.derived[POSITION_INPUT] = {"column": name}
        draft.inputs.append(POSITION_INPUT)


def _add_missing_values(draft: Draft, tables: Sequence[Table]) -> None:
    """Find values that mean "no reading".

    Unusual ones are suggested only in targets and incoming geometry, since a sensor at 0 is mostly just off.
    """
    targets = draft.targets()
    geometry = vocabulary.UPSTREAM + vocabulary.FINISHED
    readings = {name: column for table in tables for name, column in table.readings.items()}
    of_targets = {}
    of_inputs = {}
    for table in tables:
        for name, column in table.readings.items():
            if table.name_in_profile(name) in targets:
                of_targets[name] = column
            elif geometry.fits(name) and table.name_in_profile(name) in draft.inputs:
                of_inputs[name] = column
    draft.missing = find_sentinels(readings)
    draft.placeholders = find_placeholders(of_targets | of_inputs, draft.missing)


def _id_notes(ids: Ids) -> Iterator[str]:
    if ids.note:
        yield ids.note
    elif ids.wafer == (FILE_NAME,):
        yield "No column looks like a wafer id, so each file is one wafer."
    elif ids.wafer == (ROW_NUMBER,):
        yield "No column looks like a wafer id, so each row is one wafer."
    if ids.lot is None:
        yield "No column looks like a lot, so each wafer is its own. Set columns.lot if there is one."
    elif not vocabulary.LOT.fits(ids.lot):
        stand_in = "each file" if ids.lot == FILE_NAME else ids.lot
        yield f"No column is called a lot; {stand_in} stands in for one."
