"""The layouts that could explain why a table's ids repeat, each with the keys to write."""

from collections.abc import Iterator

import polars as pl

from hcm_monitor.profile_draft import vocabulary
from hcm_monitor.profile_draft.draft import Draft, Section, as_keys, as_patterns
from hcm_monitor.profile_draft.ids import UNIQUE_ENOUGH
from hcm_monitor.profile_draft.layout import MAX_SITES, Table, row_keys, whole_number_columns
from hcm_monitor.readers.names import Selection
from hcm_monitor.wafers import Logs
from hcm_monitor.wafers.rows import ROW_NUMBER
from hcm_monitor.wafers.table import REWORK


def sets_most_rows_aside(draft: Draft, logs: Logs) -> bool:
    """Tell whether most rows of the logs, or of one of their tables, are taken for rework."""
    repeats_ids = any(table.kind == "wide" and table.varying for table in draft.tables)
    return logs.is_mostly_rework or (repeats_ids and logs.counts.set_aside[REWORK] > logs.account.wafers)


def explanations(draft: Draft, logs: Logs) -> list[str]:
    """List what the repeated ids may mean. `logs` must have been read with the draft."""
    asked = [table for table in draft.tables if table.sample is draft.ids.asked_of]
    of_logs = [table for table in draft.tables if table.sample not in draft.metrology]
    table = max(asked or of_logs, key=lambda table: (table.kind == "wide", _rows_per_wafer(table)))

    several = "export every table with the lot or a unique wafer id, and run init again with --overwrite"
    if len(draft.tables) == 1 and table.kind == "wide":
        several = f"set {as_keys({'wafer': ROW_NUMBER})} under columns; or {several}"
    uncomment = "remove the # before `wafer:` in the profile" if draft.ids.question else ""
    repeats = uncomment or "change nothing"
    if table.kind != "trace":
        repeats += ". Its readings count as repeats" if table.kind == "long" else ". Its last row stands"
    if logs.is_mostly_rework:
        repeats = "export only the last or the mean of each wafer's rows"
    answers = [f"If they are different wafers, {several}.", f"If one was run or measured again, {repeats}."]
    first = f"{uncomment}, and " if uncomment else ""
    for meaning, keys in _other_layouts(draft, table) if table.kind == "wide" else ():
        answers.append(f"If each row is {meaning}, {first}set {as_keys(keys)}.")
    return answers


def _rows_per_wafer(table: Table) -> float:
    return len(table.sample) / row_keys(table.sample, table.id_columns).n_unique()


def _other_layouts(draft: Draft, table: Table) -> Iterator[tuple[str, Section]]:
    sample = table.sample
    targets = draft.targets()
    is_log = sample not in draft.metrology
    numbers = [name for name in table.readings if name in table.varying]
    readings = [name for name in numbers if name in targets or (is_log and name in draft.inputs)]
    least = UNIQUE_ENOUGH * len(sample)
    unique = [name for name in table.varying if sample.count_distinct(*table.id_columns, name) >= least]
    unique = [name for name in unique if name not in targets]

    wafers = row_keys(sample, table.id_columns)
    clocks = [name for name in unique if name in sample.times]
    clocks += [name for name in unique if name in numbers and _rises(sample.numbers[name], wafers)]
    signals = [name for name in readings if name not in clocks[:1]]
    if is_log and clocks and signals:
        clock = draft.traces.get("clock", draft.time) if draft.traces else clocks[0]
        all_signals = as_patterns([*draft.traces.get("signals", []), *signals], draft.all_columns)
        keys: Section = {"traces": draft.traces | {"clock": clock, "signals": all_signals}}
        if clock != clocks[0]:
            keys["derived"] = draft.derived | {clock: {"column": clocks[0]}}
        yield f"an event or a moment, by {clocks[0]}", keys | _renamed(draft, clocks[0], signals, "_mean")

    most = min(MAX_SITES, len(sample) / 2)  # wafers share their sites
    labels = [name for name in (*sample.text, *whole_number_columns(sample)) if name in unique]
    for label in (name for name in labels if sample.count_distinct(name) <= most):
        values = [name for name in readings if name != label]
        if values and "sites" not in draft.long:
            keys = {"long": draft.long | {"sites": {"name": label, "values": values}}}
            yield f"a site, named in {label}", keys | _renamed(draft, label, values, "_*")
        if values and label in sample.text and "parameters" not in draft.long:
            value = vocabulary.VALUE.best_in(values) or values[0]
            parameters = sample.labels(label).drop_nulls().unique(maintain_order=True).to_list()
            keys = {"long": draft.long | {"parameters": {"name": label, "value": value}}}
            inputs = [name for name in draft.inputs if name not in values]
            if value in targets:
                keys["measurements"] = {name: {"columns": [name]} for name in parameters}
            else:
                inputs += parameters
            yield f"a parameter, named in {label}", keys | {"inputs": as_patterns(inputs, draft.all_columns)}


def _rises(numbers: pl.Series, wafers: pl.Series) -> bool:
    rows = pl.DataFrame({"number": numbers, "wafer": wafers})
    return bool(rows.select((pl.col("number").diff().over("wafer") > 0).mean() >= UNIQUE_ENOUGH).item())


def _renamed(draft: Draft, label: str, columns: list[str], target_suffix: str) -> Section:
    """Give the inputs and measurements once `label` tells rows apart, and each of `columns` makes several."""
    kept = [name for name in draft.inputs if name not in (label, *columns)]
    multiplied = [name for name in columns if name in draft.inputs]
    inputs = as_patterns(kept, draft.all_columns)
    inputs += [f"{name}_*" for name in as_patterns(multiplied, draft.all_columns)]
    measurements = {}
    for name, section in draft.measurements.items():
        own = Selection(section.get("columns", ()))
        spread = [column + target_suffix for column in columns if column in own]
        measurements[name] = {"columns": spread} if spread else section
    changed = {"measurements": measurements} if measurements != draft.measurements else {}
    return {"inputs": inputs} | changed
