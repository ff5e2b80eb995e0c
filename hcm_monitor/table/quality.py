"""How good the predictions and u are on measured wafers."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.method import Floats, metrics
from hcm_monitor.profile import Profile
from hcm_monitor.table import columns


@dataclass(frozen=True)
class Quality:
    """For a class, `error` and `baseline_error` are mistake rates; otherwise they are RMSE."""

    wafers: int
    lots: int
    error: float
    baseline_error: float  # of always predicting the usual value for the context
    mean_error: float
    mean_u: float
    spearman: float | None
    pearson: float | None
    caught_by_top_tenth: float | None  # the share of all error in the tenth with the highest u
    beats_baseline: bool
    u_ranks_errors: bool
    warnings: list[str]


def defined(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None


def assess(table: pl.DataFrame, profile: Profile, name: str) -> Quality:
    """`table` is out of sample. A wafer with no baseline error is unmeasured, or its label is wild."""
    table = table.filter(pl.col(f"baseline_{name}").is_not_null())
    error, u, lot = (
        columns.errors(table, profile, name),
        table[f"u_{name}"].to_numpy(),
        columns.lot_codes(table),
    )
    baseline, is_class = table[f"baseline_{name}"].to_numpy(), profile.measurements[name].kind == "class"
    ours, theirs = (float(np.mean(e**2) ** (1 if is_class else 0.5)) for e in (error, baseline))
    spearman = metrics.spearman(u, error)
    beats = ours < 0.97 * theirs and _surely_positive(metrics.group_mean(baseline**2 - error**2, lot))
    ranks = bool(spearman > max(0.1, 2 / np.sqrt(len(u))))
    warnings = []
    if not beats:
        usual = "the commonest class" if is_class else "the usual value"
        warnings.append(
            f"The model predicts {name} no better than {usual} does. Don't skip measurements on its word."
        )
    if not ranks and error.any():
        warnings.append(
            f"u ranks the errors of {name} little or no better than chance, so a low u is no assurance."
        )
    return Quality(
        len(u),
        int(lot.max()) + 1,
        ours,
        theirs,
        float(error.mean()),
        float(u.mean()),
        defined(spearman),
        defined(metrics.pearson(u, error)),
        defined(metrics.error_caught(u, error, 0.1)),
        beats,
        ranks,
        warnings,
    )


def _surely_positive(by_lot: Floats) -> bool:
    return bool(by_lot.mean() > 1.3 * by_lot.std() / np.sqrt(max(len(by_lot) - 1, 1)))
