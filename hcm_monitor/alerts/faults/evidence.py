"""What faults are looked for in."""

from collections.abc import Callable
from dataclasses import dataclass

import polars as pl

from hcm_monitor.alerts.effects import AlertEffects
from hcm_monitor.alerts.life import AlertLog
from hcm_monitor.calibration.record import CalibratedModel

GAUGE = "(gauge)"


def gauge_of(column: str | None) -> pl.Expr:
    return (pl.col(column) if column else pl.lit(None, pl.String)).alias(GAUGE)


@dataclass(frozen=True, kw_only=True)
class LineEvidence:
    """The window and one run, before that run's wafers are scored."""

    model: CalibratedModel
    run: int
    absent: list[str]  # the columns that are in none of the run's files
    rename_advice: Callable[[list[str]], str]  # for inputs that have gone
    lot_means: pl.DataFrame
    # The measured wafers that the network has not learned from: its own scores, their results as they were
    # read, RESULT_RUN, and LOT_TIME, in whose order they are.
    results: pl.DataFrame

    def effects(self, log: AlertLog) -> AlertEffects:
        return log.effects(self.model.profile, self.lot_means)
