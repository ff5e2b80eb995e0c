"""Sensors that are blank, frozen or implausible on successive wafers of a lot, a context value or the line.

One wafer cannot show any of these. They are marked in the lot means, and make those lots' wafers unfamiliar.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
import polars as pl

from hcm_monitor.alerts.effects import AlertEffects, moved_inputs
from hcm_monitor.alerts.life import COMES_BACK_WITHIN, AlertLog, LineEvidence
from hcm_monitor.alerts.lot_means import FAULTS, LAST, RANGES, Ranges, is_at, lots_of, tool_columns
from hcm_monitor.alerts.records import Alert
from hcm_monitor.model.model import Model
from hcm_monitor.profile import Profile
from hcm_monitor.readers.frames import first_rows
from hcm_monitor.readers.names import some
from hcm_monitor.stats import Bools, Floats, Ints
from hcm_monitor.table.columns import context_columns, identity
from hcm_monitor.table.reasons import labels_where
from hcm_monitor.wafers import Wafers

_WORDS = {
    "blank_sensor": "has no reading",
    "frozen_sensor": "is frozen, or varies far less than it ever did,",
    "implausible_sensor": "is far outside its usual range",
}
_ADVICE = {
    "blank_sensor": "Check the sensor, and that its table has these wafers under the same ids.",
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


def faults_in(rows: pl.DataFrame, profile: Profile) -> list[SensorFault]:
    """Those that are marked in some lot means."""
    key = ["lot", *context_columns(profile).values()]
    return [SensorFault(kind, name, marked[:, key]) for (kind, name), marked in _by_fault(rows).items()]


def unaccepted(faults: list[SensorFault], effects: AlertEffects) -> list[SensorFault]:
    """An input whose shift is accepted is not implausible for that. A further shift is an incident."""
    accepted = _with_accepted_shift(effects)
    return [each for each in faults if each.kind != "implausible_sensor" or each.input not in accepted]


def _with_accepted_shift(effects: AlertEffects) -> set[str]:
    return {name for alert in effects.alerts if alert.state == "fine" for name in moved_inputs(alert)}


def _by_fault(rows: pl.DataFrame) -> dict[tuple[str, str], pl.DataFrame]:
    if not any(rows[FAULTS].to_list()):
        return {}
    marked = (
        rows.drop(RANGES).with_row_index("(row)").explode(FAULTS).drop_nulls(FAULTS).sort(FAULTS, "(row)")
    )
    by_label = marked.partition_by(FAULTS, as_dict=True)
    return {(kind, name): own for (label,), own in by_label.items() for kind, name in [label.split(":", 1)]}


def lots_with_dead_sensors(rows: pl.DataFrame) -> pl.Series:
    is_dead = ~pl.element().str.starts_with("implausible_sensor")
    return rows["lot"].filter(rows[FAULTS].list.eval(is_dead).list.any())


def is_frozen(rows: pl.DataFrame, inputs: list[str]) -> Bools:
    """(rows, inputs)."""
    frozen = np.zeros((rows.height, len(inputs)), dtype=bool)
    for (kind, name), marked in _by_fault(rows).items():
        if kind == "frozen_sensor" and name in inputs:
            frozen[marked["(row)"].to_numpy(), inputs.index(name)] = True
    return frozen


def with_faults(rows: pl.DataFrame, model: Model, absent: Sequence[str] = ()) -> pl.DataFrame:
    """Lot means, oldest first, with FAULTS added to any that they have. `absent` inputs are in no file."""
    found: dict[str, Bools] = defaultdict(lambda: np.zeros(rows.height, dtype=bool))
    with_ranges = np.flatnonzero(rows[RANGES[0]].is_not_null())
    for kind, place, is_faulty in _faults(rows[with_ranges, :], model, absent):
        found[f"{kind}:{model.encoder.inputs[place]}"][with_ranges] |= is_faulty
    labels = labels_where(found, rows.height).alias(FAULTS)
    if FAULTS not in rows.columns:
        return rows.hstack([labels])
    return rows.with_columns(labels.list.set_union(rows[FAULTS].fill_null([]))) if found else rows


@dataclass(frozen=True)
class _Order:
    """Rows by one way of grouping them, and within a group by time."""

    rows: Ints
    is_same_group: Bools  # as the row before
    is_line: bool

    def runs(self, is_candidate: Bools, is_like_previous: Bools | bool = True) -> Ints:
        """The starts of the runs of successive candidates; any other row is a run by itself."""
        is_linked = self.is_same_group & is_candidate & np.roll(is_candidate, 1) & is_like_previous
        return np.flatnonzero(~is_linked)

    def of_runs(self, is_faulty: Bools, starts: Ints) -> Bools:
        """From runs back to rows, in their first order."""
        found = np.empty(len(self.rows), dtype=bool)
        found[self.rows] = np.repeat(is_faulty, np.diff(starts, append=len(self.rows)))
        return found


def _orders(rows: pl.DataFrame, profile: Profile) -> Iterator[_Order]:
    columns = ["lot", *context_columns(profile).values()] if rows.height > 1 else []
    groups = [
        np.zeros(rows.height, dtype=np.intp),
        *(first_rows(rows[:, [name]]).to_numpy() for name in columns),
    ]
    for number, group in enumerate(groups):
        order = group.argsort(kind="stable")
        yield _Order(order, np.diff(group[order], prepend=-1) == 0, is_line=number == 0)


def _faults(rows: pl.DataFrame, model: Model, absent: Sequence[str]) -> Iterator[tuple[str, int, Bools]]:
    """Each kind and input, with the rows that have it."""
    if rows.is_empty():
        return
    encoder = model.encoder
    habits = model.sensor_habits
    ranges = Ranges.of(rows)
    has_varied = np.isfinite(encoder.scale)
    is_relied_on = has_varied & (encoder.gap_share < _USUALLY_READ)
    is_blank = (ranges.readings == 0) & has_varied
    margin = _FAR * (encoder.high - encoder.low)
    is_far = ((ranges.lowest > encoder.high + margin) | (ranges.highest < encoder.low - margin)) & (
        margin > 0
    )
    limits = list(habits.frozen_below())
    is_still = ranges.highest - ranges.lowest < np.max([limit for _, limit in limits], axis=0)
    for set_point in habits.set_points:
        is_still &= ranges.lowest != set_point
    if not (is_blank | is_far | is_still).any():
        return

    for place in np.flatnonzero(is_relied_on & np.isin(encoder.inputs, absent)).tolist():
        yield "blank_sensor", place, is_blank[:, place]
    lot = first_rows(rows[:, ["lot"]]).to_numpy()
    for order in _orders(rows, model.profile):
        wafers = rows["wafers"].to_numpy()[order.rows]
        is_next_lot = np.diff(lot[order.rows], prepend=-1) != 0
        for kind, candidates in (("blank_sensor", is_blank), ("implausible_sensor", is_far)):
            for place in np.flatnonzero(candidates.any(0)).tolist():
                is_candidate = candidates[order.rows, place]
                starts = order.runs(is_candidate)
                count = np.add.reduceat(wafers, starts)
                lots = np.add.reduceat(is_next_lot, starts, dtype=np.intp) + ~is_next_lot[starts]
                is_faulty = count >= _FEWEST_WAFERS
                if kind == "blank_sensor":
                    is_faulty &= (
                        order.is_line & is_relied_on[place] & (encoder.gap_share[place] ** lots < _BY_CHANCE)
                    )
                    is_faulty |= habits.never_blank_for(count)[:, place]
                else:  # one lot that is far out is an excursion, which its novelty flags
                    is_faulty &= lots > 1
                yield kind, place, order.of_runs(is_faulty & is_candidate[starts], starts)
        for place in np.flatnonzero(is_still.any(0)).tolist():
            own = Ranges(
                *(each[order.rows, place] for each in (ranges.readings, ranges.lowest, ranges.highest))
            )
            for fewest, limit in limits:
                yield (
                    "frozen_sensor",
                    place,
                    _frozen(own, is_still[order.rows, place], order, fewest, limit[place]),
                )


def _frozen(ranges: Ranges, is_still: Bools, order: _Order, fewest: int, limit: float) -> Bools:
    """Of one input: the rows in runs of so many readings that all lie within the limit."""
    lowest: Floats = ranges.lowest
    with_previous = np.fmax(ranges.highest, np.roll(ranges.highest, 1)) - np.fmin(lowest, np.roll(lowest, 1))
    starts = order.runs(is_still, with_previous < limit)
    span = np.fmax.reduceat(ranges.highest, starts) - np.fmin.reduceat(lowest, starts)
    is_long = np.add.reduceat(ranges.readings, starts) >= fewest
    return order.of_runs(is_still[starts] & is_long & (span < limit), starts)


def follow(log: AlertLog, line: LineEvidence) -> None:
    def is_over(alert: Alert) -> bool:
        """A tool that has run nothing has not shown that its sensor is back."""
        there = line.lot_means.filter(is_at(alert.column, alert.values, line.model.profile), run=line.run)
        return there.height > 0 or not set(alert.subjects) & set(line.model.profile.inputs)

    log.follow(KINDS, _alerts(line, _with_accepted_shift(line.effects(log))), is_over)


def _alerts(line: LineEvidence, accepted: set[str]) -> Iterator[Alert]:
    """One for the inputs that have the same fault on the same lots, if it is new or goes on."""
    inputs: dict[tuple[str, tuple[int, ...]], list[str]] = defaultdict(list)
    by_fault = _by_fault(line.lot_means)
    for (kind, name), marked in by_fault.items():
        is_explained = kind == "implausible_sensor" and (
            name in accepted or ("frozen_sensor", name) in by_fault
        )
        if name in line.model.profile.inputs and name not in line.absent and not is_explained:
            for numbers in _episodes(marked, line.lot_means, line.model.profile):
                inputs[kind, numbers].append(name)

    for (kind, numbers), names in inputs.items():
        faulty = line.lot_means[list(numbers), :]
        later = line.lot_means.slice(numbers[-1] + 1)
        for column in filter(None, tool_columns(line.model.profile)):
            tool = faulty[context_columns(line.model.profile)[column]][-1]
            later = later if tool is None else later.filter(is_at(column, [tool], line.model.profile))
        if later.height and line.run not in faulty["run"]:
            continue
        column, values, where = _place_of(numbers, line.lot_means, line.model.profile)
        first, *others = compress(line.model.profile.inputs, np.isin(line.model.profile.inputs, names))
        text = f"{first} {_WORDS[kind]} {where}." + (f" The same goes for {some(others)}." if others else "")
        advice = line.rename_advice([first, *others]) if kind == "blank_sensor" else ""
        yield Alert(
            kind,
            f"{text} {_ADVICE[kind]}{advice}",
            "blind_spot" if kind == "implausible_sensor" else "data_gap",  # that is an input's shift too
            subjects=[first, *others],
            column=column,
            values=values,
            lots=lots_of(faulty),
            since=faulty["time"][0],
            until=later["time"][0] if later.height else None,
            last_wafer=faulty[LAST][-1],
        )


def _episodes(marked: pl.DataFrame, rows: pl.DataFrame, profile: Profile) -> Iterator[tuple[int, ...]]:
    """The numbers of the rows with one fault. It is another after a long gap, or on another tool."""
    numbers = marked["(row)"].to_numpy().astype(np.intp)
    is_start = (marked["time"].diff() > COMES_BACK_WITHIN).fill_null(True).to_numpy(writable=True)
    for column in filter(None, tool_columns(profile)):
        tool = first_rows(rows[:, [context_columns(profile)[column]]]).to_numpy()
        for place in np.unique(tool[numbers], return_index=True)[1].tolist():  # the first of each tool
            earlier, later = numbers[:place], numbers[place:]
            if place and not np.isin(tool[later], tool[earlier]).any():
                is_start[place] |= tool[later[0]] in tool[earlier[0] : earlier[-1]]
    return (tuple(episode.tolist()) for episode in np.split(numbers, np.flatnonzero(is_start)[1:]))


def _place_of(numbers: tuple[int, ...], rows: pl.DataFrame, profile: Profile) -> tuple[str, list[str], str]:
    """The column and values that describe some rows best, and that in words."""
    faulty = rows[list(numbers), :]
    meanwhile = rows.slice(numbers[0], numbers[-1] - numbers[0] + 1)
    lots = lots_of(faulty)
    places = []
    for column, ours in context_columns(profile).items():
        values = faulty[ours].unique().sort().to_list()
        if None not in values and len(values) < rows[ours].n_unique():
            there = meanwhile.filter(is_at(column, values, profile))
            if faulty.height >= _NEARLY_ALL * there.height:
                places.append(
                    (len(values), column not in tool_columns(profile), there.height, column, values)
                )
    is_everywhere = faulty.height >= _NEARLY_ALL * meanwhile.height and len(lots) > 1
    if places and (min(places)[0] == 1 or not is_everywhere):
        *_, column, values = min(places)
        where = f"on {column} {some(values, 3)}"
        return column, values, where if len(lots) > 1 else f"on lot {lots[0]} of {column} {some(values, 3)}"
    return "", [], "on the whole line" if is_everywhere else f"on lot {some(lots, 3)}"
