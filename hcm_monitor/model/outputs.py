"""What a model says of wafers, as columns of the wafer table."""

import numpy as np
import polars as pl

from hcm_monitor.logs import Wafers
from hcm_monitor.logs.quick_frames import with_series
from hcm_monitor.method import Floats
from hcm_monitor.method.hcm import Scores
from hcm_monitor.method.metrics import site_rms
from hcm_monitor.model.model import Model
from hcm_monitor.model.targets import Target
from hcm_monitor.model.trackers import REGION_DIRECTIONS
from hcm_monitor.profile import Profile
from hcm_monitor.table.columns import (
    REGION,
    UNPRECEDENTED,
    MeasurementColumns,
    columns_of,
    identity,
    measured_series,
    site_series,
)


def score_series(columns: MeasurementColumns, target: Target, scores: Scores) -> list[pl.Series]:
    """u, sigma and the prediction."""
    return [
        pl.Series(columns.u, scores.u, nan_to_null=True),
        pl.Series(columns.sigma, scores.sigma, nan_to_null=True),
        *_predicted_series(columns.pred, target, scores.prediction),
    ]


def _predicted_series(names: list[str], target: Target, prediction: Floats) -> list[pl.Series]:
    if not target.classes:
        return site_series(names, prediction)
    likeliest = np.nan_to_num(prediction).argmax(1)
    return [pl.Series(names[0], target.classes).gather(likeliest)]


def region_series(regions: Floats) -> pl.Series:
    return pl.Series(REGION, regions, dtype=pl.Array(pl.Float32, REGION_DIRECTIONS))


def network_table(model: Model, wafers: Wafers, x: Floats) -> pl.DataFrame:
    """All that the tracker needs to know of each wafer, tonight or later. `x` is the raw inputs."""
    predicted = model.predict(wafers, x)
    levels = model.encoder.levels(wafers)
    series = [region_series(predicted.regions)]
    for name, scores in predicted.scores.items():
        columns = columns_of(model.profile, name)
        target = model.targets[name]
        series += [
            pl.Series(columns.raw_u, scores.u, dtype=pl.Float64, nan_to_null=True),
            pl.Series(columns.raw_sigma, scores.sigma, dtype=pl.Float64, nan_to_null=True),
            pl.Series(columns.level, (scores.prediction - target.centre(levels)).mean(1), nan_to_null=True),
            *_predicted_series(columns.raw_pred, target, scores.prediction),
        ]
    return with_series(identity(wafers, model.profile), series)


def evidence_table(model: Model, wafers: Wafers, profile: Profile) -> pl.DataFrame:
    """Those of the wafers that can be scored, with the network's scores and what was measured.

    `profile` is the one in force, which may name a gauge that training did not.
    """
    wafers = wafers.take(model.refusals(wafers, wafers.numbers(model.encoder.inputs)).is_null().to_numpy())
    table = network_table(model, wafers, wafers.numbers(model.encoder.inputs))
    return table.with_columns(measured_series(wafers, profile))


def baseline_series(columns: MeasurementColumns, target: Target, y: Floats, usual: Floats) -> pl.Series:
    """The error of always predicting the usual value, or the commonest class."""
    if target.classes:
        is_commonest = y[np.arange(len(y)), usual.argmax(1)]
        return pl.Series(columns.baseline, 1 - is_commonest, nan_to_null=True)
    return pl.Series(columns.baseline, site_rms(y - usual), nan_to_null=True)


def unseen_table(model: Model, wafers: Wafers) -> pl.DataFrame:
    """New wafers, in the form in which a model stores its training wafers."""
    encoder = model.encoder
    x = wafers.numbers(encoder.inputs)
    levels = encoder.levels(wafers)
    table = identity(wafers, model.profile).with_columns(
        pl.Series("novelty", encoder.novelty.index(encoder.novelty.standardise(x, levels))),
        pl.Series(UNPRECEDENTED, encoder.unprecedented(wafers, x)),
        *measured_series(wafers, model.profile),
    )
    for name, scores in model.predict(wafers, x).scores.items():
        columns = columns_of(model.profile, name)
        target = model.targets[name]
        y = target.without_wild(target.read(wafers))
        baseline = baseline_series(columns, target, y, model.baselines[name](x, levels))
        table = table.with_columns(*score_series(columns, target, scores), baseline)
    return table.filter(model.refusals(wafers, x).is_null())
