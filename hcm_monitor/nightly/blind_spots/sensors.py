"""Sensors that are blank, frozen or implausible over a whole lot, context value or night.

One wafer cannot show any of these, so they are found before scoring, and make their wafers unfamiliar.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Literal, Self

import numpy as np
import polars as pl

from hcm_monitor.logs import Wafers
from hcm_monitor.logs.names import some
from hcm_monitor.logs.quick_frames import distinct, places_in, repeated
from hcm_monitor.method import Bools, Floats, Ints
from hcm_monitor.model.encoding import Encoder
from hcm_monitor.model.habits import guess_habits
from hcm_monitor.model.model import Model
from hcm_monitor.nightly.blind_spots.spot import BlindSpot

Trouble = Literal["blank_sensor", "frozen_sensor", "implausible_sensor"]
_FEWEST_WAFERS = 10
_USUALLY_READ = 0.2  # an input with gaps in a larger share of training is not missed for a night
_FAR = 3  # usual ranges beyond the usual range
_WORDS: dict[Trouble, str] = {
    "blank_sensor": "has no reading",
    "frozen_sensor": "is frozen, or varies far less than it ever did,",
    "implausible_sensor": "is far outside its usual range",
}
_ADVICE: dict[Trouble, str] = {
    "blank_sensor": "Check the sensor, and that its table has these wafers under the same ids.",
    "frozen_sensor": "Check the sensor, and whether its unit has changed.",
    "implausible_sensor": "Check the tool, and whether the unit has changed.",
}


@dataclass(frozen=True)
class Scope:
    """A way of grouping wafers. With neither field set, they are all one group."""

    by_lot: bool = False
    context: str | None = None

    def groups(self, wafers: Wafers) -> pl.Series:
        if self.by_lot:
            return wafers.ids["lot"]
        if self.context is None:
            return repeated("", pl.String(), len(wafers))
        values = wafers.column(self.context)
        return values.fill_null("(none)") if values.has_nulls() else values


@dataclass(frozen=True)
class SensorFault:
    trouble: Trouble
    input: str
    scope: Scope
    groups: list[str]

    def applies_to(self, wafers: Wafers) -> Bools:
        return self.scope.groups(wafers).is_in(self.groups).to_numpy()

    @property
    def where(self) -> str:
        if self.scope == Scope():
            return "on any wafer of this run" if self.trouble == "blank_sensor" else "throughout this run"
        return f"on {self.scope.context or 'lot'} {some(self.groups, 3)}"

    @property
    def note(self) -> str:
        return f"{self.input} {_WORDS[self.trouble]} {self.where}"


@dataclass(frozen=True)
class Extents:
    """The readings of some groups of wafers, summed up so that parts can be merged."""

    groups: list[str]
    wafers: Ints  # (groups,)
    lots: Ints
    readings: Ints  # (groups, inputs)
    lowest: Floats
    highest: Floats

    @classmethod
    def merged(cls, parts: Sequence[Self]) -> Self:
        """No part may be empty."""
        if len(parts) == 1 and len(parts[0].groups) == 1:
            return parts[0]
        names = np.array([group for part in parts for group in part.groups], dtype=object)
        order = names.argsort()
        groups, starts = np.unique(names[order], return_index=True)
        return cls(
            groups=groups.tolist(),
            wafers=np.add.reduceat(np.concatenate([part.wafers for part in parts])[order], starts),
            lots=np.add.reduceat(np.concatenate([part.lots for part in parts])[order], starts),
            readings=np.add.reduceat(np.concatenate([part.readings for part in parts])[order], starts),
            lowest=np.fmin.reduceat(np.concatenate([part.lowest for part in parts])[order], starts),
            highest=np.fmax.reduceat(np.concatenate([part.highest for part in parts])[order], starts),
        )


def _extents(wafers: Wafers, x: Floats, scopes: list[Scope]) -> dict[Scope, Extents]:
    """The readings are gone through once, in stretches of wafers that no scope tells apart."""
    groups = [scope.groups(wafers) for scope in scopes]
    codes = np.array([places_in(each, list(filter(None, distinct(each)))) for each in groups])
    starts = np.flatnonzero(np.diff(codes, prepend=-1).any(0))
    stretches = Extents(
        groups=[],
        wafers=np.diff(starts, append=len(x)),
        lots=np.zeros(len(starts), dtype=np.intp),
        readings=np.add.reduceat(~np.isnan(x.T), starts, axis=1, dtype=np.intp).T,
        lowest=np.fmin.reduceat(x.T, starts, axis=1).T,
        highest=np.fmax.reduceat(x.T, starts, axis=1).T,
    )
    lots = wafers.ids["lot"][starts].to_list()
    extents = {}
    for scope, each in zip(scopes, groups, strict=True):
        names = each[starts].to_list()
        last_of_lot = {pair: place for place, pair in enumerate(zip(names, lots, strict=True))}
        new_lots = np.bincount(list(last_of_lot.values()), minlength=len(starts))
        extents[scope] = Extents.merged([replace(stretches, groups=names, lots=new_lots)])
    return extents


@dataclass(frozen=True)
class SensorSurvey:
    """Of one part. Its lots are whole, so their faults are known already."""

    lot_faults: list[SensorFault]
    extents: dict[Scope, Extents]


def survey_sensors(wafers: Wafers, model: Model) -> SensorSurvey:
    is_tonights = wafers.ids["revised"]
    if wafers.ids["problem"].count():
        is_tonights = is_tonights & wafers.ids["problem"].is_null()
    if not is_tonights.any():
        return SensorSurvey([], {})
    if not is_tonights.all():
        wafers = wafers.take(is_tonights.to_numpy())
    x = wafers.numbers(model.encoder.inputs)
    by_lot = Scope(by_lot=True)
    scopes = [by_lot, Scope(), *(Scope(context=name) for name in model.encoder.context)]
    extents = _extents(wafers, x, scopes)
    return SensorSurvey(list(_faults(by_lot, extents.pop(by_lot), model)), extents)


def find_sensor_faults(
    surveys: Sequence[SensorSurvey], absent: Sequence[str], model: Model
) -> list[SensorFault]:
    """Widest first. `absent` has the columns that are in no file."""
    missed = [name for name in compress(model.encoder.inputs, _is_relied_on(model.encoder)) if name in absent]
    faults = [SensorFault("blank_sensor", name, Scope(), [""]) for name in missed]
    surveyed = [survey.extents for survey in surveys if survey.extents]
    for scope in surveyed[0] if surveyed else ():
        faults += _faults(scope, Extents.merged([extents[scope] for extents in surveyed]), model)
    lots: dict[tuple[Trouble, str], list[str]] = {}
    for fault in (fault for survey in surveys for fault in survey.lot_faults):
        lots.setdefault((fault.trouble, fault.input), []).extend(fault.groups)
    for (trouble, name), groups in sorted(lots.items()):
        faults.append(SensorFault(trouble, name, Scope(by_lot=True), sorted(groups)))
    return faults


def _is_relied_on(encoder: Encoder) -> Bools:
    return (encoder.gap_share < _USUALLY_READ) & np.isfinite(encoder.scale)


def _faults(scope: Scope, extents: Extents, model: Model) -> Iterator[SensorFault]:
    encoder = model.encoder
    habits = model.habits or guess_habits(encoder)
    is_enough = (extents.wafers >= _FEWEST_WAFERS)[:, None]

    is_unheard_of = habits.never_blank_for(extents.wafers) & np.isfinite(encoder.scale)
    if scope == Scope():
        is_unheard_of |= _is_relied_on(encoder) & is_enough
    is_frozen = extents.highest - extents.lowest < habits.still_below(extents.readings)
    if model.habits is None:  # a value that training often had may be a set point
        for usual in (encoder.low, encoder.median, encoder.high):
            is_frozen &= extents.lowest != usual
    margin = _FAR * (encoder.high - encoder.low)
    is_far = (extents.lowest > encoder.high + margin) | (extents.highest < encoder.low - margin)
    found: dict[Trouble, Bools] = {
        "blank_sensor": (extents.readings == 0) & is_unheard_of,
        "frozen_sensor": is_frozen,
        # One lot that is far out is an excursion, which its novelty flags.
        "implausible_sensor": is_far & (margin > 0) & is_enough & (extents.lots > 1)[:, None],
    }
    for trouble, applies in found.items():
        for i in np.flatnonzero(applies.any(0)):
            yield SensorFault(
                trouble, encoder.inputs[i], scope, list(compress(extents.groups, applies[:, i]))
            )


def of_sensors(
    faults: Sequence[SensorFault], absent: Sequence[str], rename_advice: Callable[[list[str]], str]
) -> Iterator[BlindSpot]:
    """Each input's widest fault, with the inputs that share one in a single line."""
    widest: dict[str, SensorFault] = {}
    for fault in faults:
        if fault.input not in absent:
            widest.setdefault(fault.input, fault)
    inputs: dict[tuple[Trouble, str], list[str]] = {}
    for name, fault in widest.items():
        inputs.setdefault((fault.trouble, fault.where), []).append(name)
    for (trouble, where), (first, *others) in inputs.items():
        text = f"{first} {_WORDS[trouble]} {where}."
        if others:
            text += f" The same goes for {some(others)}."
        advice = rename_advice([first, *others]) if trouble == "blank_sensor" else ""
        fault = widest[first]
        yield BlindSpot(
            trouble,
            f"{text} {_ADVICE[trouble]}{advice}",
            subjects=(first, *others),
            column=fault.scope.context or "",
            values=tuple(fault.groups) if fault.scope.context else (),
            lots=tuple(fault.groups) if fault.scope.by_lot else (),
        )
