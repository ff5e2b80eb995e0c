"""The table of predictions that calibration, the run folder and the history all share."""

import re
from collections.abc import Sequence

import numpy as np
import polars as pl

from hcm_monitor.logs.wafers import Wafers
from hcm_monitor.method import Floats, Ints
from hcm_monitor.method.hcm import Scores
from hcm_monitor.method.metrics import site_rms
from hcm_monitor.model.targets import Target
from hcm_monitor.profile import Profile

KEY = ["lot", "wafer"]
_TAKEN = re.compile(
    r"(lot|wafer|time|status|reasons?|novelty|updated|row|note|severity|priority|why|unusual_inputs|raises_u"
    r"|model|run|issued_at|chosen|chance|fingerprint|odd|day|was"
    r"|(flagged_|unscored_|)wafers|(first|last)_time)$"
    r"|(u|sigma|error|pred|lower|upper|measured|threshold|max_error|widen|shift|offered|baseline|context)_"
    r"|[*^]"  # polars would read these as patterns
)


def context_columns(profile: Profile) -> dict[str, str]:
    """Each context column's name in our tables: its own, unless that is taken."""
    return {name: f"context_{name}" if _TAKEN.match(name) else name for name in profile.columns.context}


def matrix(table: pl.DataFrame, kind: str, columns: Sequence[str]) -> Floats:
    """(wafers, sites) from the columns `kind_C`, with NaN for null."""
    return table.select(f"{kind}_{column}" for column in columns).cast(pl.Float64).to_numpy()


def series(kind: str, columns: Sequence[str], values: Floats) -> list[pl.Series]:
    return [
        pl.Series(f"{kind}_{c}", v, nan_to_null=True)
        for c, v in zip(columns, np.asfortranarray(values).T, strict=True)
    ]


def identity(wafers: Wafers, profile: Profile) -> pl.DataFrame:
    context = (wafers.column(name).alias(ours) for name, ours in context_columns(profile).items())
    return wafers.ids.select(*KEY, "time").with_columns(context)


def measured_series(wafers: Wafers, profile: Profile) -> list[pl.Series]:
    return [wafers.column(column).alias(f"measured_{column}") for column in profile.all_targets()]


def score_series(name: str, target: Target, scores: Scores) -> list[pl.Series]:
    if target.classes:
        guess = pl.Series(target.classes).gather(np.nan_to_num(scores.prediction).argmax(1))
        predicted = [guess.alias(f"pred_{target.columns[0]}")]
    else:
        predicted = series("pred", target.columns, scores.prediction)
    return [
        *series("u", [name], scores.u[:, None]),
        *series("sigma", [name], scores.sigma[:, None]),
        *predicted,
    ]


def errors(table: pl.DataFrame, profile: Profile, name: str) -> Floats:
    """RMS over the sites measured, or 1 for a wrong class; NaN if unmeasured or unscored."""
    columns = profile.targets(name)
    if profile.measurements[name].kind == "class":
        return (table[f"pred_{columns[0]}"] != table[f"measured_{columns[0]}"]).cast(pl.Float64).to_numpy()
    return site_rms(matrix(table, "measured", columns) - matrix(table, "pred", columns))


def baseline_series(name: str, target: Target, y: Floats, usual: Floats) -> pl.Series:
    """The error of always predicting the usual value, or the commonest class."""
    error = 1 - y[np.arange(len(y)), usual.argmax(1)] if target.classes else site_rms(y - usual)
    return pl.Series(f"baseline_{name}", error, nan_to_null=True)


def lot_codes(table: pl.DataFrame) -> Ints:
    """Lots numbered from 0, in the order of their names."""
    return (table["lot"].rank("dense") - 1).cast(pl.Int64).to_numpy()
