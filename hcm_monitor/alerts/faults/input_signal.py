"""The lots' mean inputs as a signal, and what a shift in them does to the network's predictions."""

import numpy as np
import polars as pl

from hcm_monitor.alerts.faults.evidence import LineEvidence, gauge_of
from hcm_monitor.alerts.faults.sensors import is_frozen
from hcm_monitor.alerts.faults.signal import Signal
from hcm_monitor.alerts.lot_means import MEANS, as_wafers
from hcm_monitor.logs import Wafers
from hcm_monitor.logs.column_roles import origin_columns
from hcm_monitor.method import Floats
from hcm_monitor.method.shifts.features import InputFeatures
from hcm_monitor.model.model import Model
from hcm_monitor.table.columns import context_columns

# At worst all of an input's variance lies between lots; and each input has two features.
_VARIANCE = 2
_FURTHEST = 1e12
_LOTS_FOR_EFFECT = 40


def spreads(model: Model) -> Floats:
    """Each input's standard deviation within a context, or what stands for it in a constant."""
    encoder = model.encoder
    of_constants = np.where(np.isinf(encoder.scale) & (encoder.gap_share < 1), encoder.slack / 2, np.inf)
    return np.where(np.isinf(encoder.novelty.scale), of_constants, encoder.novelty.scale)


def input_signal(line: LineEvidence, rows: pl.DataFrame) -> Signal:
    """Of some of the line's lot means. A blank or frozen sensor says nothing of where its input is."""
    model = line.model.saved.model
    encoder = model.encoder
    wafers = as_wafers(rows, model)
    levels = encoder.levels(wafers)
    x = np.where(is_frozen(rows, encoder.inputs), np.nan, rows[MEANS].to_numpy())
    spread = spreads(model)
    z = (encoder.filled(x, levels) - encoder.novelty.centre(levels)) / spread
    features = InputFeatures(encoder.novelty, line.model.calibration.novelty_limit)
    values = features.of(z.clip(-_FURTHEST, _FURTHEST))
    values[np.tile(np.isnan(x), 2)] = np.nan
    unit = np.where(np.isinf(spread), 0, spread)
    return Signal(
        ids=rows.select("lot", "time", *context_columns(model.profile).values(), gauge_of(None)),
        is_new=(rows["run"] == line.run).to_numpy(),
        values=values,
        variances=np.full(values.shape, _VARIANCE),
        features=features,
        names=encoder.inputs,
        to_features=lambda sizes: features.of(sizes / spread),
        to_units=lambda size: features.moves(size) * unit,
        profile=line.model.profile,
    )


def effect_on_predictions(rows: pl.DataFrame, sizes: dict[str, float], model: Model) -> dict[str, float]:
    """By site: the network's prediction for the latest of these lot means, less that without the shift."""
    wafers = as_wafers(rows.tail(_LOTS_FOR_EFFECT), model)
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
