"""Whether the wafers that were predicted with no flag fail as seldom as their risks said."""

import zlib

import numpy as np
import polars as pl

from hcm_monitor.alerts.effects import AlertEffects
from hcm_monitor.alerts.health import RiskCheck
from hcm_monitor.calibration.record import CalibratedModel
from hcm_monitor.profile.words import specs_in_words
from hcm_monitor.scoring.verdicts import as_if_unmeasured, views_with_spec

# The window's columns for this check.
_SPECS = "(specs)"  # a checksum of those by which the other two were worked out
_EXPECTED = "(expected out)"  # null unless it was predicted with no flag
_FOUND = "(found out)"
JUDGED = {_SPECS: pl.Int64(), _EXPECTED: pl.Float64(), _FOUND: pl.Boolean()}


def as_judged(measured: pl.DataFrame, corrected: pl.DataFrame, model: CalibratedModel) -> pl.DataFrame:
    """The window with JUDGED. A result that came under other specs stays as those judged it.

    `corrected` is the window without its gauges' faults. A wafer that has only some of its results is
    expected to fail by those alone.
    """
    profile = model.profile
    views = views_with_spec(corrected, profile)
    if not views:
        return measured
    specs = zlib.crc32(
        repr([specs_in_words(each, most=None) for each in profile.measurements.values()]).encode()
    )
    blind = as_if_unmeasured(corrected, model.calibration)
    risks = [pl.when(view.columns.is_measured).then(blind[view.columns.risk]) for view in views]
    is_clear = (blind["reasons"].list.len() == 0) & pl.any_horizontal(risk.is_not_null() for risk in risks)
    is_clear &= pl.col("novelty").is_not_null()
    today = {
        _SPECS: pl.lit(specs, pl.Int64),
        _EXPECTED: pl.when(is_clear).then(pl.min_horizontal(pl.sum_horizontal(risks), blind["risk"])),
        _FOUND: pl.lit(pl.Series(np.any([view.is_out_as_measured for view in views], axis=0))),
    }
    is_past = (pl.col(_SPECS) != specs).fill_null(False)
    judged = corrected.select(
        pl.when(is_past).then(name).otherwise(value).cast(JUDGED[name]).alias(name)
        for name, value in today.items()
    )
    return measured.with_columns(judged)


def check_risks(measured: pl.DataFrame, effects: AlertEffects) -> tuple[RiskCheck, RiskCheck]:
    """Of all the window's wafers `as_judged`, and of those that no incident has."""
    incidents = [alert for alert in effects.alerts if alert.shown_as == "incident" and alert.state != "fine"]
    is_explained = pl.col("lot").is_in([lot for alert in incidents for lot in alert.lots])
    wafers = measured.drop_nulls(_EXPECTED)
    of_all, unexplained = (
        RiskCheck(wafers=rows.height, expected=float(rows[_EXPECTED].sum()), found=int(rows[_FOUND].sum()))
        for rows in (wafers, wafers.filter(~is_explained))
    )
    return of_all, unexplained
