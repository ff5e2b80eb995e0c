"""What a model says of wafers, as columns of the wafer table."""

import numpy as np
import polars as pl

from hcm_monitor.logs import Wafers
from hcm_monitor.method import Floats
from hcm_monitor.method.hcm import Scores
from hcm_monitor.method.intervals import Intervals
from hcm_monitor.method.metrics import site_rms
from hcm_monitor.model.model import Model
from hcm_monitor.model.targets import Target
from hcm_monitor.table.columns import (
    UNPRECEDENTED,
    MeasurementColumns,
    columns_of,
    identity,
    measured_series,
    site_series,
)


def score_series(columns: MeasurementColumns, target: Target, scores: Scores) -> list[pl.Series]:
    """u, sigma and the prediction."""
    if target.classes:
        likeliest = np.nan_to_num(scores.prediction).argmax(1)
        predicted = [pl.Series(columns.pred[0], target.classes).gather(likeliest)]
    else:
        predicted = site_series(columns.pred, scores.prediction)
    return [
        pl.Series(columns.u, scores.u, nan_to_null=True),
        pl.Series(columns.sigma, scores.sigma, nan_to_null=True),
        *predicted,
    ]


def interval_series(
    columns: MeasurementColumns, target: Target, scores: Scores, intervals: Intervals
) -> list[pl.Series]:
    """The ends of the interval at each site. `scores` has the calibrated sigma."""
    if target.classes:
        nothing = pl.repeat(None, len(scores.u), dtype=pl.String, eager=True)
        return [nothing.alias(columns.lower[0]), nothing.alias(columns.upper[0])]
    half_width = scores.sigma[:, None] * intervals.site_factors
    return [
        *site_series(columns.lower, scores.prediction - half_width),
        *site_series(columns.upper, scores.prediction + half_width),
    ]


def baseline_series(columns: MeasurementColumns, target: Target, y: Floats, usual: Floats) -> pl.Series:
    """The error of always predicting the usual value, or the commonest class."""
    if target.classes:
        is_commonest = y[np.arange(len(y)), usual.argmax(1)]
        return pl.Series(columns.baseline, 1 - is_commonest, nan_to_null=True)
    return pl.Series(columns.baseline, site_rms(y - usual), nan_to_null=True)


def unseen_table(model: Model, wafers: Wafers, known: pl.DataFrame) -> pl.DataFrame:
    """New wafers, in the form in which a model stores its training wafers. `known` is earlier metrology."""
    encoder = model.encoder
    x = wafers.numbers(encoder.inputs)
    levels = encoder.levels(wafers)
    table = identity(wafers, model.profile).with_columns(
        pl.Series("novelty", encoder.novelty.index(encoder.novelty.standardise(x, levels))),
        pl.Series(UNPRECEDENTED, encoder.unprecedented(wafers, x)),
        *measured_series(wafers, model.profile),
    )
    for name, scores in model.predict(wafers, x, known).items():
        columns = columns_of(model.profile, name)
        target = model.targets[name]
        y = target.without_wild(target.read(wafers))
        baseline = baseline_series(columns, target, y, model.baselines[name](x, levels))
        table = table.with_columns(*score_series(columns, target, scores), baseline)
    return table.filter(model.refusals(wafers, x).is_null())
