"""What one model would have issued for some lots, night by night, with the results that were in by then."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

import polars as pl

from hcm_monitor.alerts.records import Alert
from hcm_monitor.calibration.record import CalibratedModel
from hcm_monitor.evaluation.replay import Replay
from hcm_monitor.history.runs import History
from hcm_monitor.logs import KEY, Wafers
from hcm_monitor.profile import Profile
from hcm_monitor.scoring.ledger import PREDICTION_IDS
from hcm_monitor.scoring.state import PASS, RecordTable
from hcm_monitor.scoring.verdicts import as_if_unmeasured
from hcm_monitor.table.columns import measured_series

TableOf = Callable[[RecordTable], pl.LazyFrame]  # the ids, time and run of every row in one of the records
_MOST_NIGHTS = 200


def tables_in(history: History | None) -> TableOf | None:
    return (lambda name: history.every(name, PREDICTION_IDS)) if history else None


@dataclass(frozen=True)
class Arrival:
    """Nights are numbers that rise. Both are row for row with some wafers."""

    night: pl.Series
    result_night: pl.Series  # null if there is none

    @classmethod
    def of(cls, wafers: Wafers, profile: Profile, table_of: TableOf | None) -> "Arrival":
        """As the records have it, if they have every wafer; or else by day, with the profile's delay."""
        is_measured = wafers.has_any(profile.all_targets())
        if table_of:
            night = _first_runs(table_of("predictions"), wafers, PASS)
            result_night = _first_runs(table_of("measurements"), wafers, KEY, night)
            if not night.has_nulls() and not result_night.filter(is_measured).has_nulls():
                return cls(night, result_night.set(~is_measured, None))
        day = wafers.ids["time"].dt.epoch("d").cast(pl.Int64).forward_fill().backward_fill()
        delay = math.ceil(profile.earlier_metrology.delay / timedelta(days=1))
        return cls(day.fill_null(0), (day + delay).fill_null(0).set(~is_measured, None))

    def in_fewer_nights(self) -> "Arrival":
        """Runs that are very many are taken several at a time. No result comes sooner than it did."""
        nights = self.night.unique().sort()
        ends = nights.reverse().gather_every(1 + len(nights) // _MOST_NIGHTS).reverse()
        if len(ends) == len(nights):
            return self
        night, result_night = (
            ends.search_sorted(each).cast(pl.Int64) for each in (self.night, self.result_night)
        )
        is_later = (result_night == night) & (self.result_night > self.night)
        return Arrival(night, (result_night + is_later).set(self.result_night.is_null(), None))


def _first_runs(
    rows: pl.LazyFrame, wafers: Wafers, key: list[str], since: pl.Series | None = None
) -> pl.Series:
    ids = wafers.ids.select(key).with_row_index().with_columns(since=0 if since is None else since)
    found = ids.lazy().join(rows, key, nulls_equal=True).filter(pl.col("run") >= pl.col("since"))
    first = found.group_by("index").agg(pl.col("run").min()).collect()
    return ids.join(first, "index", how="left", maintain_order="left")["run"]


def reissue(
    model: CalibratedModel, wafers: Wafers, arrival: Arrival, is_judged: pl.Series, accepted: list[Alert]
) -> pl.DataFrame:
    """The judged wafers, in their order, with their results but the reasons that came before those.

    The other wafers are only evidence. `accepted` are the incidents that the model is helped with.
    """
    arrival = arrival.in_fewer_nights()
    line = Replay.of(model, wafers, accepted)
    done = -math.inf
    for night in arrival.night.filter(is_judged).unique().sort():
        is_new, is_due = (
            ((each > done) & (each <= night)).fill_null(False).to_numpy()
            for each in (arrival.night, arrival.result_night)
        )
        line, _ = line.night(is_new, is_due)
        done = night
    judged = wafers.where(is_judged)
    table = judged.ids[:, [*PASS, "row"]].join(
        line.predictions.unique(PASS), PASS, "left", nulls_equal=True, maintain_order="left"
    )
    return (
        as_if_unmeasured(table, model.calibration)
        .with_columns(measured_series(judged, model.profile))
        .sort("row")
    )
