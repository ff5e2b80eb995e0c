"""A late measurement revises the recent unmeasured wafers near it."""

import numpy as np
import polars as pl

from hcm_monitor.calibration.restating import as_network_table
from hcm_monitor.history.ledger import WHICH
from hcm_monitor.method.metrics import site_rms
from hcm_monitor.nightly.choosing import priorities
from hcm_monitor.nightly.follower import Follower
from hcm_monitor.nightly.verdicts import where_uncertain, with_issued_risks
from hcm_monitor.table.columns import columns_of, measured_columns
from hcm_monitor.table.reasons import labels_where
from hcm_monitor.table.views import MeasurementView

# Less than this is no news, and would only make a borderline verdict flap.
_LEAST_MOVE = 0.5  # sigmas
_LEAST_FACTOR = 1.25  # on u


def reconsidered(predictions: pl.DataFrame, measured: pl.DataFrame, follower: Follower) -> pl.DataFrame:
    """Those of some scored wafers that would now be predicted otherwise, with the new predictions.

    A measurement that has its result keeps the prediction that it is judged against. Both tables have WHICH.
    """
    profile = follower.calibration.profile
    results = predictions.select(WHICH).join(measured, WHICH, how="left", maintain_order="left")
    results = results.select(measured_columns(profile).values())
    now = follower.follow(as_network_table(predictions, follower.calibration))
    has_moved = np.zeros(now.height, dtype=bool)
    is_open = {}
    for name in profile.measurements:
        old = MeasurementView(predictions, profile, name)
        new = MeasurementView(now, profile, name)
        is_open[name] = ~results.select(old.columns.is_measured).to_series()
        has_shifted = site_rms(new.predicted - old.predicted) > _LEAST_MOVE * old.sigma
        has_other_u = np.maximum(new.u, old.u) > _LEAST_FACTOR * np.minimum(new.u, old.u)
        has_moved |= is_open[name].to_numpy() & (has_shifted | has_other_u)
    table = now.select(predictions.columns).with_columns(
        now[column].zip_with(rows, predictions[column])
        for name, rows in is_open.items()
        for column in columns_of(profile, name).issued
    )
    uncertain = where_uncertain(table, profile)
    others = pl.col("reasons").list.filter(~pl.element().is_in(list(uncertain)))
    table = table.with_columns(reasons=pl.concat_list(labels_where(uncertain, table.height), others))
    table = table.filter(has_moved)
    table = with_issued_risks(table, follower.calibration)
    return table.with_columns(priorities(table, follower.calibration))
