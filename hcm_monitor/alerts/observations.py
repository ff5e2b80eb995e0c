"""All that the checks may look at."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

import numpy as np
import polars as pl

from hcm_monitor.alerts.effects import AlertEffects
from hcm_monitor.alerts.escape_rate import SamplingSummary
from hcm_monitor.alerts.health import DriftedInput, FlagRate, RiskCheck, is_known_context, residuals_of
from hcm_monitor.alerts.lot_means import DOUBTED, MEANS, SCORED_BY, as_wafers, with_lot_times
from hcm_monitor.alerts.records import Alert
from hcm_monitor.alerts.renames import NewColumns
from hcm_monitor.alerts.silence import LastHeard, UsualPauses
from hcm_monitor.calibration.record import CalibratedModel
from hcm_monitor.logs import Logs
from hcm_monitor.logs.clock import LineClock
from hcm_monitor.profile import Profile
from hcm_monitor.table.views import MeasurementView

_FLAG_RATE_LOTS = 100  # unless one run has more
_DRIFT_LOTS = 20  # likewise
_MOST_DRIFT = 4  # standard deviations that one lot counts for
_MOST_DRIFTED = 10  # inputs


@dataclass(frozen=True, kw_only=True)
class Observations:
    """Of one run, once its wafers are scored."""

    model: CalibratedModel
    run: int
    logs: Logs
    scored: pl.DataFrame  # the ids, time, context and `is_new` of the wafers that this run scored
    unmatched: pl.DataFrame  # the measured wafers that neither the logs nor the history have
    lot_means: pl.DataFrame  # of the window and this run
    as_read: pl.DataFrame  # its measured wafers: predictions as issued, with their results
    measured: pl.DataFrame  # the same, with a faulty gauge's results corrected
    risk_check: RiskCheck  # of those that no incident explains; None without a spec or a history
    sampling: SamplingSummary | None  # None without an escape target
    effects: AlertEffects
    clock_before: LineClock
    now: datetime | None  # the line's clock
    waiting_before: pl.DataFrame
    waiting: pl.DataFrame  # for their last step
    last_heard: LastHeard
    pauses: UsualPauses
    trained_on: pl.DataFrame  # see `training_wafers`

    @property
    def profile(self) -> Profile:
        return self.model.profile

    @property
    def has_new_wafers(self) -> bool:
        return self.scored.height > 0

    def open_alerts(self, kind: str) -> list[Alert]:
        return [alert for alert in self.effects.alerts if alert.kind == kind and not alert.is_over]

    @cached_property
    def new_columns(self) -> NewColumns:
        return NewColumns(self.model.saved.training.logs.unread_columns)

    @cached_property
    def measured_in_order(self) -> pl.DataFrame:
        """`as_read` with LOT_TIME."""
        return with_lot_times(self.as_read, self.lot_means, self.profile)

    @cached_property
    def unexplained(self) -> pl.DataFrame:
        """`measured` without what incidents explain."""
        return self.effects.unexplained_errors(self.measured)

    @cached_property
    def residuals(self) -> dict[str, pl.DataFrame]:
        """Of those, by measurement."""
        return {
            name: residuals_of(MeasurementView(self.unexplained, self.profile, name), self.model)
            for name in self.profile.measurements
        }

    @cached_property
    def flag_rate(self) -> FlagRate:
        """Of the lots that no incident has, and that this calibration judged: a new one starts afresh."""
        explained = [lot for alert in self.effects.alerts if alert.state != "fine" for lot in alert.lots]
        is_own = (pl.col(SCORED_BY) == self.model.stamp) & is_known_context(self.model)
        rows = self.lot_means.lazy().filter(is_own, ~pl.col("lot").is_in(explained))
        lots = rows.group_by("lot", maintain_order=True).agg(pl.col(DOUBTED).any()).collect()
        doubted = lots[DOUBTED].tail(max(self.scored["lot"].n_unique(), _FLAG_RATE_LOTS))
        calibration = self.model.calibration
        expected = max(calibration.chance_rate, calibration.flagged_lots / calibration.lots)
        return FlagRate(len(doubted), float(doubted.sum()) / max(len(doubted), 1), min(expected, 0.99))

    @cached_property
    def drifted_inputs(self) -> list[DriftedInput]:
        """Those whose mean over the latest lots is more than a standard deviation out, and beyond chance."""
        model = self.model.saved.model
        count = max(self.scored["lot"].n_unique(), _DRIFT_LOTS)
        latest = self.lot_means.tail(count).drop_nulls(MEANS)
        if latest.is_empty():
            return []
        lots = self.effects.with_usual_inputs(as_wafers(latest, model))
        z = model.encoder.novelty.standardise(lots.numbers(model.encoder.inputs), model.encoder.levels(lots))
        mean = z.clip(-_MOST_DRIFT, _MOST_DRIFT).mean(0)
        limit = 1 + 3 / np.sqrt(latest["lot"].n_unique())
        furthest = np.argsort(-np.abs(mean))[:_MOST_DRIFTED]
        return [
            DriftedInput(model.encoder.inputs[i], float(mean[i])) for i in furthest if abs(mean[i]) > limit
        ]
