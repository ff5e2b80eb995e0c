"""Sensors that are blank, frozen or implausible on successive wafers of a lot, a context value or the line.

One wafer cannot show any of these. `with_faults` marks them in the lot means, which makes those lots' wafers
unfamiliar, and `follow` makes alerts of the marks.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.alerts.effects import AlertEffects, moved_inputs
from hcm_monitor.alerts.lifecycle import COMES_BACK_WITHIN, AlertLog, LineEvidence
from hcm_monitor.alerts.lot_means import FAULTS, LAST, RANGES, Ranges, is_at, key_of, lots_of, tool_columns
from hcm_monitor.alerts.records import Alert
from hcm_monitor.model.model import Model
from hcm_monitor.profile import Profile
from hcm_monitor.readers.frames import first_rows
from hcm_monitor.stats import Bools, Ints
from hcm_monitor.table.columns import context_columns, identity
from hcm_monitor.table.reasons import labels_where
from hcm_monitor.wafers import Wafers
from hcm_monitor.wording import some

_WORDS = {
    "blank_sensor": "has no reading",
    "frozen_sensor": "is frozen or almost constant",
    "implausible_sensor": "is far outside its usual range",
}
_ADVICE = {
    "blank_sensor": "Check the sensor, and that its log uses the same wafer ids as the other logs.",
    "frozen_sensor": "Check the sensor, and whether its unit has changed.",
    "implausible_sensor": "Check the tool, and whether the unit has changed.",
}
KINDS = tuple(_WORDS)
_FEWEST_WAFERS = 10
_USUALLY_READ = 0.2  # an input with gaps in a larger share of training is not missed
_BY_CHANCE = 1e-3  # that so many lots in a row have gaps
_FAR = 3  # usual ranges beyond the usual range
_NEARLY_ALL = 0.8  # of a place's lots, for a fault to be said to be there


@dataclass(frozen=True)
class SensorFault:
    kind: str
    input: str
    rows: pl.DataFrame  # the lot and context of the lot means that have it

    def applies_to(self, wafers: Wafers, profile: Profile) -> Bools:
        own = identity(wafers, profile).select(pl.struct(self.rows.columns)).to_series()
        return own.is_in(self.rows.to_struct().implode()).to_numpy()

    @property
    def note(self) -> str:
        return f"{self.input} {_WORDS[self.kind]} on this lot"


def with_faults(rows: pl.DataFrame, model: Model, absent: Sequence[str] = ()) -> pl.DataFrame:
    """Add the faults that lot means show to their FAULTS. They are oldest first, and no file has `absent`."""
    found: dict[str, Bools] = defaultdict(lambda: np.zeros(rows.height, dtype=bool))
    with_ranges = np.flatnonzero(rows[RANGES[0]].is_not_null())
    for kind, column, is_faulty in _faults(rows[with_ranges, :], model, absent):
        found[f"{kind}:{model.encoder.inputs[column]}"][with_ranges] |= is_faulty
    labels = labels_where(found, rows.height).alias(FAULTS)
    if FAULTS not in rows.columns:
        return rows.hstack([labels])
    return rows.with_columns(labels.list.set_union(rows[FAULTS].fill_null([]))) if found else rows


@dataclass(frozen=True)
class _Grouping:
    """The rows in the order of one grouping, and within a group of time. A streak is successive rows."""

    order: Ints
    is_same_group: Bools  # as the row before

    @classmethod
    def by(cls, group: Ints) -> "_Grouping":
        order = group.argsort(kind="stable")
        return cls(order, np.diff(group[order], prepend=-1) == 0)

    def streaks(self, is_candidate: Bools, is_like_previous: Bools | bool = True) -> Ints:
        """Give the starts of the streaks of candidates. Any other row is a streak by itself."""
        is_linked = self.is_same_group & is_candidate & np.roll(is_candidate, 1) & is_like_previous
        return np.flatnonzero(~is_linked)

    def by_row(self, by_streak: Bools, starts: Ints) -> Bools:
        """Go from streaks back to the rows, in their first order."""
        found = np.empty(len(self.order), dtype=bool)
        found[self.order] = np.repeat(by_streak, np.diff(starts, append=len(self.order)))
        return found


def _faults(rows: pl.DataFrame, model: Model, absent: Sequence[str]) -> Iterator[tuple[str, int, Bools]]:
    """Yield each kind of fault and the number of its input, with the rows that have it."""
    if rows.is_empty():
        return
    encoder = model.encoder
    baseline = model.sensor_baseline
    ranges = Ranges.of(rows)  # each (rows, inputs)
    has_varied = np.isfinite(encoder.scale)
    is_relied_on = has_varied & (encoder.gap_share < _USUALLY_READ)
    is_blank = (ranges.readings == 0) & has_varied
    margin = _FAR * (encoder.high - encoder.low)
    is_far = (ranges.lowest > encoder.high + margin) | (ranges.highest < encoder.low - margin)
    is_far &= margin > 0
    limits = list(baseline.frozen_below())
    is_still = ranges.highest - ranges.lowest < np.max([limit for _, limit in limits], axis=0)
    for set_point in baseline.set_points:
        is_still &= ranges.lowest != set_point
    if not (is_blank | is_far | is_still).any():
        return

    for column in np.flatnonzero(is_relied_on & np.isin(encoder.inputs, absent)).tolist():
        yield "blank_sensor", column, is_blank[:, column]
    line = np.zeros(rows.height, dtype=np.intp)
    lot, *contexts = (first_rows(rows[:, [name]]).to_numpy() for name in key_of(model.profile))
    for group in [line, lot, *contexts]:
        grouping = _Grouping.by(group)
        order = grouping.order
        wafers = rows["wafers"].to_numpy()[order]
        is_next_lot = np.diff(lot[order], prepend=-1) != 0
        for kind, candidates in (("blank_sensor", is_blank), ("implausible_sensor", is_far)):
            for column in np.flatnonzero(candidates.any(0)).tolist():
                is_candidate = candidates[order, column]
                starts = grouping.streaks(is_candidate)
                count = np.add.reduceat(wafers, starts)
                lots = np.add.reduceat(is_next_lot, starts, dtype=np.intp) + ~is_next_lot[starts]
                is_faulty = count >= _FEWEST_WAFERS
                if kind == "blank_sensor":
                    is_unlikely = is_relied_on[column] & (encoder.gap_share[column] ** lots < _BY_CHANCE)
                    is_faulty &= is_unlikely & (group is line)
                    is_faulty |= baseline.never_blank_for(count)[:, column]
                else:  # one lot that is far out is an excursion, which its novelty flags
                    is_faulty &= lots > 1
                yield kind, column, grouping.by_row(is_faulty & is_candidate[starts], starts)
        for column in np.flatnonzero(is_still.any(0)).tolist():
            for fewest, limit in limits:
                is_faulty = _frozen(ranges, is_still, column, grouping, fewest=fewest, limit=limit[column])
                yield "frozen_sensor", column, is_faulty


def _frozen(
    ranges: Ranges, is_still: Bools, column: int, grouping: _Grouping, *, fewest: int, limit: float
) -> Bools:
    """Select the rows in streaks of so many readings of one input that all lie within the limit."""
    own = (grouping.order, column)
    lowest, highest = ranges.lowest[own], ranges.highest[own]
    with_previous = np.fmax(highest, np.roll(highest, 1)) - np.fmin(lowest, np.roll(lowest, 1))
    starts = grouping.streaks(is_still[own], with_previous < limit)
    span = np.fmax.reduceat(highest, starts) - np.fmin.reduceat(lowest, starts)
    is_long = np.add.reduceat(ranges.readings[own], starts) >= fewest
    return grouping.by_row(is_still[own][starts] & is_long & (span < limit), starts)


def _marked(rows: pl.DataFrame) -> dict[tuple[str, str], Ints]:
    """Read FAULTS: give the numbers of the rows that have each kind of fault in each input."""
    numbers = defaultdict(list)
    for number, labels in enumerate(rows[FAULTS].to_list()):
        for label in labels or ():
            numbers[label].append(number)
    found = {}
    for label in sorted(numbers):
        kind, name = label.split(":", 1)
        found[kind, name] = np.array(numbers[label])
    return found


def faults_in(rows: pl.DataFrame, profile: Profile) -> list[SensorFault]:
    """List the faults that are marked in some lot means."""
    key = key_of(profile)
    return [SensorFault(kind, name, rows[numbers, key]) for (kind, name), numbers in _marked(rows).items()]


def unaccepted(faults: list[SensorFault], effects: AlertEffects) -> list[SensorFault]:
    """Drop the implausible inputs whose shift is accepted. A further shift is an incident."""
    accepted = _with_accepted_shift(effects)
    return [each for each in faults if each.kind != "implausible_sensor" or each.input not in accepted]


def _with_accepted_shift(effects: AlertEffects) -> set[str]:
    return {name for alert in effects.alerts if alert.state == "fine" for name in moved_inputs(alert)}


def lots_with_dead_sensors(rows: pl.DataFrame) -> pl.Series:
    is_dead = ~pl.element().str.starts_with("implausible_sensor")
    return rows["lot"].filter(rows[FAULTS].list.eval(is_dead).list.any())


def is_frozen(rows: pl.DataFrame, inputs: list[str]) -> Bools:
    """Give (rows, inputs): where a sensor is marked as frozen."""
    frozen = np.zeros((rows.height, len(inputs)), dtype=bool)
    for (kind, name), numbers in _marked(rows).items():
        if kind == "frozen_sensor" and name in inputs:
            frozen[numbers, inputs.index(name)] = True
    return frozen


def follow(log: AlertLog, line: LineEvidence) -> None:
    """Keep one alert for the inputs that have the same fault on the same lots."""

    def is_over(alert: Alert) -> bool:  # a tool that has run nothing has not shown that its sensor is back
        there = line.lot_means.filter(is_at(alert.column, alert.values, line.profile), run=line.run)
        return there.height > 0 or not set(alert.subjects) & set(line.profile.inputs)

    accepted = _with_accepted_shift(line.effects(log))
    marked = _marked(line.lot_means)
    inputs = defaultdict(set)
    for (kind, name), numbers in marked.items():
        has_other_cause = name in accepted or ("frozen_sensor", name) in marked
        is_explained = kind == "implausible_sensor" and has_other_cause
        if name in line.profile.inputs and name not in line.absent and not is_explained:
            for episode in _episodes(numbers, line):
                inputs[kind, tuple(episode.tolist())].add(name)
    alerts = (_alert(kind, names, list(episode), line) for (kind, episode), names in inputs.items())
    log.follow(KINDS, filter(None, alerts), is_over)


def _episodes(numbers: Ints, line: LineEvidence) -> list[Ints]:
    """Split the rows that have one fault. It is another after a long gap, or on another tool."""
    rows = line.lot_means
    is_start = (rows["time"][numbers].diff() > COMES_BACK_WITHIN).fill_null(True).to_numpy(writable=True)
    for column in tool_columns(line.profile).values():
        tool = first_rows(rows[:, [column]]).to_numpy()
        for first in np.unique(tool[numbers], return_index=True)[1].tolist():  # of each tool
            earlier, later = numbers[:first], numbers[first:]
            if first and not np.isin(tool[later], tool[earlier]).any():
                is_start[first] |= tool[later[0]] in tool[earlier[0] : earlier[-1]]
    return np.split(numbers, np.flatnonzero(is_start)[1:])


def _alert(kind: str, names: set[str], numbers: list[int], line: LineEvidence) -> Alert | None:
    """Describe one episode, if it is new or goes on."""
    faulty = line.lot_means[numbers, :]
    later = line.lot_means.slice(numbers[-1] + 1)
    for column in tool_columns(line.profile).values():
        if (tool := faulty[column][-1]) is not None:
            later = later.filter(pl.col(column) == tool)
    if later.height and line.run not in faulty["run"]:
        return None
    column, values, where = _place_of(numbers, line.lot_means, line.profile)
    subjects = [name for name in line.profile.inputs if name in names]
    text = f"{subjects[0]} {_WORDS[kind]} {where}."
    if subjects[1:]:
        text += f" The same is true of {some(subjects[1:])}."
    advice = line.rename_advice(subjects) if kind == "blank_sensor" else ""
    return Alert(
        kind,
        f"{text} {_ADVICE[kind]}{advice}",
        "blind_spot" if kind == "implausible_sensor" else "data_gap",  # that is an input's shift too
        subjects=subjects,
        column=column,
        values=values,
        lots=lots_of(faulty),
        since=faulty["time"][0],
        until=later["time"][0] if later.height else None,
        last_wafer=faulty[LAST][-1],
    )


def _place_of(numbers: list[int], rows: pl.DataFrame, profile: Profile) -> tuple[str, list[str], str]:
    """Give the column and values that describe some rows best, and that in words."""
    faulty = rows[numbers, :]
    meanwhile = rows[numbers[0] : numbers[-1] + 1]
    lots = lots_of(faulty)
    places = []  # the fewest values are best, then a tool, then the fewest rows
    for column, ours in context_columns(profile).items():
        values = faulty[ours].unique().sort().to_list()
        if None not in values and len(values) < rows[ours].n_unique():
            there = meanwhile.filter(is_at(column, values, profile)).height
            if faulty.height >= _NEARLY_ALL * there:
                places.append((len(values), column not in tool_columns(profile), there, column, values))
    is_everywhere = faulty.height >= _NEARLY_ALL * meanwhile.height and len(lots) > 1
    if places:
        *_, column, values = min(places)
        if len(values) == 1 or not is_everywhere:
            where = f"{column} {some(values, 3)}"
            return column, values, f"on {where}" if len(lots) > 1 else f"on lot {lots[0]} of {where}"
    return "", [], "on the whole line" if is_everywhere else f"on lot {some(lots, 3)}"
