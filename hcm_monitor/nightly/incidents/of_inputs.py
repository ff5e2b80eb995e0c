"""The stays' inputs, as a signal, and what a shift in them does to the network's predictions."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from hcm_monitor.calibration.record import Calibration
from hcm_monitor.logs import Wafers
from hcm_monitor.logs.column_roles import origin_columns
from hcm_monitor.method import Floats
from hcm_monitor.method.shifts.lenses import InputLens
from hcm_monitor.model.model import Model
from hcm_monitor.nightly.blind_spots.sensors import SensorFault
from hcm_monitor.nightly.incidents.signals import Signal
from hcm_monitor.nightly.incidents.stays import MOST_STAYS, as_wafers, context_keys, input_keys

# At worst all of an input's variance lies between lots; and the lens shows each input twice.
_VARIANCE = 2
_FURTHEST = 1e12
_STAYS_FOR_EFFECT = 40


def spreads(model: Model) -> Floats:
    """Each input's standard deviation within a context, or what stands for it in a constant."""
    encoder = model.encoder
    of_constants = np.where(np.isinf(encoder.scale) & (encoder.gap_share < 1), encoder.slack / 2, np.inf)
    return np.where(np.isinf(encoder.novelty.scale), of_constants, encoder.novelty.scale)


def without_dead_sensors(stays: pl.DataFrame, faults: Sequence[SensorFault], model: Model) -> pl.DataFrame:
    """A frozen reading says nothing of where its input is."""
    keys = dict(zip(model.encoder.inputs, input_keys(model), strict=True))
    wafers = as_wafers(stays, model)
    for fault in faults:
        if fault.trouble == "frozen_sensor":
            stays = stays.with_columns(
                stays[keys[fault.input]].set(pl.Series(fault.applies_to(wafers)), None)
            )
    return stays


def input_signal(stays: pl.DataFrame, model: Model, calibration: Calibration) -> Signal:
    encoder = model.encoder
    stays = stays.tail(MOST_STAYS)
    wafers = as_wafers(stays, model)
    levels = encoder.levels(wafers)
    x = wafers.numbers(encoder.inputs)
    spread = spreads(model)
    z = (encoder.filled(x, levels) - encoder.novelty.centre(levels)) / spread
    lens = InputLens(encoder.novelty, calibration.novelty_limit)
    values = lens.features(z.clip(-_FURTHEST, _FURTHEST))
    unit = np.where(np.isinf(spread), 0, spread)
    return Signal(
        ids=stays.select("lot", "time", *context_keys(model.profile).values(), gauge=pl.lit(None, pl.String)),
        values=values,
        variances=np.full(values.shape, _VARIANCE),
        lens=lens,
        names=encoder.inputs,
        to_features=lambda sizes: lens.features(sizes / spread),
        to_units=lambda size: lens.moves(size) * unit,
        profile=calibration.profile,
    )


def effect_on_predictions(stays: pl.DataFrame, sizes: dict[str, float], model: Model) -> dict[str, float]:
    """By site: the network's prediction for the latest of these stays, less that without the shift."""
    wafers = as_wafers(stays.tail(_STAYS_FOR_EFFECT), model)
    x = wafers.numbers(model.encoder.inputs)
    origins = [pl.Series(name, np.zeros(len(wafers))) for name in origin_columns(model.profile)]
    wafers = Wafers(wafers.ids, wafers.values.with_columns(origins))
    shifted = model.predict(wafers, x).scores
    unshifted = model.predict(wafers, x - [sizes.get(name, 0) for name in model.encoder.inputs]).scores
    effect: dict[str, float] = {}
    for name, measurement in model.profile.measurements.items():
        if measurement.columns and not model.targets[name].classes:
            by_site = (shifted[name].prediction - unshifted[name].prediction).mean(0)
            effect |= zip(measurement.columns, np.nan_to_num(by_site).tolist(), strict=True)
    return effect
