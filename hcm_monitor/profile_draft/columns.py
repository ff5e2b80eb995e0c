"""The names and patterns given to --target, to the measurements of a draft.

Which columns of the metrology say when a wafer was measured, and on what.

The columns that have no role in a draft: none is left out unnamed, or unreadable with no remedy.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from hcm_monitor.errors import HcmError, SettingError
from hcm_monitor.profile import Profile, fold
from hcm_monitor.profile_draft import vocabulary
from hcm_monitor.profile_draft.column_types import LONE_CLOCK, Sample
from hcm_monitor.profile_draft.draft import Draft, MeasurementSection
from hcm_monitor.profile_draft.ids import MAX_CONTEXT
from hcm_monitor.profile_draft.layout import Table
from hcm_monitor.profile_draft.samples import possible_clocks
from hcm_monitor.readers.names import matches, natural_order, some, suggest
from hcm_monitor.wafers import Account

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


def add_gauge_columns(draft: Draft, logs: Sequence[Sample], metrology: Sequence[Sample]) -> None:
    """A column that the logs have too may be a copy of theirs, so its name must speak for it."""
    in_logs = {fold(name) for sample in logs for name in sample.cells}
    targets = draft.targets()

    times = [name for sample in metrology for name in sample.times if fold(name) != fold(draft.time or "")]
    own_times = [name for name in times if fold(name) not in in_logs and not _is_another_events(name)]
    draft.measured_at = vocabulary.MEASURED_AT.best_in(times) or next(iter(own_times), None)
    if draft.measured_at:
        draft.comments["measured_at"] = "when the metrology was taken"

    categories = [name for sample in metrology for name in _categories(sample) if name not in targets]
    draft.gauge = vocabulary.GAUGE.best_in([name for name in categories if fold(name) not in in_logs])
    if draft.gauge:
        draft.comments["gauge"] = "which instrument measured"


def _is_another_events(time: str) -> bool:
    return vocabulary.EXPORT_TIME.fits(time) or "process" in fold(time)


def _categories(sample: Sample) -> list[str]:
    numbered = [name for name, column in sample.numbers.items() if (column % 1 == 0).all()]
    return [name for name in (*sample.text, *numbered) if 0 < sample.count_distinct(name) <= MAX_CONTEXT]


IN_METROLOGY = "in the metrology, and not named by --target"
NOT_SAMPLED = "only in files that init did not sample"
_KEYS_OF_TIMES = ("date_order", "time_format")


def name_omissions(draft: Draft, account: Account, profile: Profile) -> None:
    """`profile` is the draft as the logs were read with it, before any input was screened out."""
    in_use = [*profile.labels(), *profile.inputs, *profile.all_targets(), *draft.traces.get("signals", [])]
    settled = {fold(name) for name in (*in_use, *draft.left_out)}

    def leave_out(names: Sequence[str], reason: str) -> None:
        for name in names:
            if fold(name) not in settled and f"{name}_*" not in draft.commented_out:
                settled.add(fold(name))
                draft.left_out[name] = reason

    leave_out(draft.spare_metrology, IN_METROLOGY)
    sampled = {fold(name) for name in draft.all_columns}
    leave_out([name for name in account.unread_columns or [] if fold(name) not in sampled], NOT_SAMPLED)
    unread = {fold(name) for name in account.unread_columns or []}
    leave_out([name for name in draft.all_columns if fold(name) in unread], "of no use in this layout")


def unreadable_notes(sample: Sample) -> list[str]:
    """One note for the columns that share a remedy."""
    by_remedy = defaultdict(list)
    for name, error in sample.errors.items():
        by_remedy[error.remedy].append(name)
    notes = []
    for remedy, (name, *others) in by_remedy.items():
        error = sample.errors[name]
        sentences = [f"{sample.file_of()}: {error.cause}"]
        if others:
            sentences.append(f"Likewise {some(others, most=3)}.")
        sentences.append(remedy)
        if isinstance(error, SettingError):
            sentences.append(_how_to_use(sample, name, remedy))
        notes.append(" ".join(sentences))
    return notes


def _how_to_use(sample: Sample, name: str, remedy: str) -> str:
    if not any(key in remedy for key in _KEYS_OF_TIMES):
        return "Then add it to inputs."
    clocks = [clock for clock in possible_clocks(sample, name) if sample.unusable.get(clock) == LONE_CLOCK]
    time = f"[{name}, {clocks[0]}]" if clocks else name
    return f"Then add `time: {time}` under columns."
