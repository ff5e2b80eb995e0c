"""Wafers summed by lot and context, which is all that the site's charts need of them."""

from dataclasses import dataclass, fields
from typing import Literal

import numpy as np
import polars as pl

from hcm_monitor.history.latest import ESCAPED, EVER_OUT, LET_GO, LOT_NUMBER
from hcm_monitor.profile import Profile
from hcm_monitor.reports.wafer_map import WORST_SITES, worst_sites
from hcm_monitor.scoring.state import WAFER_NUMBER
from hcm_monitor.stats import Bools, Floats
from hcm_monitor.stats.capability import Subgroups, sum_by
from hcm_monitor.table.columns import OUTLIERS, context_columns, each_measurement
from hcm_monitor.table.limits import sites_by_zone
from hcm_monitor.table.views import MeasurementView

LAYOUT = 4  # raise it when the tables change, so that a site is built again
PART = "(part)"  # of the search, in which a lot's wafers are
_KEY = "(key)"  # a number for each lot in each context
_FAULTY = 300  # sigmas from its prediction, which no real shift reaches


@dataclass(frozen=True)
class LotSums:
    """Five tables, in which every row is of one lot in one context.

    Each has `part`, `lot`, `time`, the `context_keys`, and `started`: the time of the lot's first wafer,
    which tells apart two lots that had the same id. All but `lots` have the `measurement`.
    An outlier is left out of `errors`, and if it is a faulty record, out of the other sums too.
    """

    # `wafers` (their ids), `run`, and how many were `measured`, `out`, `escaped` and `let_go`
    lots: pl.DataFrame
    errors: pl.DataFrame  # of predictions as reported; see `_errors`
    zones: pl.DataFrame  # `zone`, its spec, and the sums that `ZoneSums` reads, most as a list by site
    classes: pl.DataFrame  # `label`, whether `rejected`, wafers so `measured` and `predicted`, and `risk`
    worst_sites: pl.DataFrame  # a row for each scan: see `wafer_map.worst_sites`

    @classmethod
    def joined(cls, parts: list["LotSums"]) -> "LotSums":
        """Put several together, in the order of time."""
        tables = [pl.concat(getattr(part, table.name) for part in parts) for table in fields(cls)]
        return cls(*(table.sort("time", "lot", maintain_order=True) for table in tables))

    def where(self, condition: pl.Expr) -> "LotSums":
        return LotSums(*(table.filter(condition) for table in vars(self).values()))


class ZoneSums:
    """Rows of `LotSums.zones` for one zone, pooled for each lot, whatever chambers and nights it ran in."""

    def __init__(self, rows: pl.DataFrame) -> None:
        self.rows = rows
        ids = rows.select("lot", "started").with_row_index("row")
        place = pl.col("row").min().over("lot", "started").rank("dense") - 1
        self._lot_of_row = ids.select(place).to_series().to_numpy().astype(np.intp)

    def predicted_variance(self, of_level: bool = False) -> Floats:
        """Add up the variance of predictions that stand in for results: by site, or in wafers' means."""
        return sum_by(self._by_site("level_unseen" if of_level else "unseen"), self._lot_of_row)

    def subgroups(
        self, kind: Literal["measured", "all", "error", "measured_level", "all_level"]
    ) -> Subgroups:
        """Pool the values at each site; or, for a `_level`, the wafers' means."""
        sums = (self._by_site(f"{kind}_{each.name}") for each in fields(Subgroups))
        return Subgroups(*sums).pooled(self._lot_of_row)

    def _by_site(self, column: str) -> Floats:
        return self.rows[column].explode().to_numpy().astype(float).reshape(self.rows.height, -1)


def context_keys(profile: Profile) -> dict[str, str]:
    """Give each context column a name in the sums that no user's name can take."""
    return {name: f"context_{place}" for place, name in enumerate(profile.columns.context)}


def sum_lots(wafers: pl.DataFrame, predictions: pl.DataFrame, profile: Profile) -> LotSums:
    """Sum `wafers` as they stand, with PART, LOT_NUMBER and a time. `predictions` has all ever made."""
    keys = context_keys(profile)
    context = {keys[name]: pl.col(column) for name, column in context_columns(profile).items()}
    ids = wafers.select(
        "lot", LOT_NUMBER, "time", started=pl.col("time").min().over(LOT_NUMBER), part=PART, **context
    )
    key = ids.select(pl.struct("lot", LOT_NUMBER, *context).rank("dense")).to_series().alias(_KEY)
    ids = ids.drop(LOT_NUMBER).group_by(key).agg(pl.exclude("time").first(), pl.col("time").min()).sort(_KEY)
    lots = wafers.group_by(key).agg(
        wafers=pl.col("wafer").fill_null(""),
        run=pl.col("run").min(),
        measured=pl.any_horizontal(columns.is_measured for columns in each_measurement(profile)).sum(),
        out=pl.col(EVER_OUT).sum(),
        escaped=pl.col(ESCAPED).sum(),
        let_go=pl.col(LET_GO).sum(),
    )

    results = [site for columns in each_measurement(profile) for site in columns.measured]
    last_predictions = predictions.unique(WAFER_NUMBER, keep="last")
    reported = wafers[[WAFER_NUMBER, *results]].join(last_predictions, WAFER_NUMBER, maintain_order="left")
    errors, zones, classes = [], [], []
    worst = [WORST_SITES.to_frame().with_columns(key.clear(), measurement=pl.lit(""))]
    for name in profile.measurements:
        as_read = MeasurementView(wafers, profile, name)
        is_outlier = wafers[OUTLIERS].list.contains(pl.lit(name))
        is_plausible = np.fmax.reduce(np.abs(as_read.residual), axis=1) < _FAULTY * as_read.sigma
        is_faulty = is_outlier & ~pl.Series(is_plausible)
        view = _without_readings(as_read, is_faulty)
        as_reported = _without_readings(MeasurementView(reported, profile, name), is_outlier)
        named = pl.lit(name).alias("measurement")
        errors.append(_errors(as_reported, is_outlier, is_faulty, key).with_columns(named))
        zones.append(_zones(view, as_reported, as_read.is_site_out_as_measured, key).with_columns(named))
        classes.append(_classes(view, key).with_columns(named))
        if profile.worst_site(name):
            worst.append(worst_sites(as_read).with_columns(key, named).drop_nulls())
    tables = [lots, *map(pl.concat, (errors, zones, classes, worst))]
    return LotSums(*(ids.join(table, _KEY, maintain_order="left_right").drop(_KEY) for table in tables))


def _without_readings(view: MeasurementView, rows: pl.Series) -> MeasurementView:
    table = view.table.with_columns(pl.when(~rows).then(pl.col(view.columns.measured)))
    return MeasurementView(table, view.profile, view.name)


def _errors(
    view: MeasurementView, is_outlier: pl.Series, is_faulty: pl.Series, key: pl.Series
) -> pl.DataFrame:
    has_error = np.isfinite(view.error)
    sums = {
        "wafers": has_error,
        "squares": view.error**2,
        "claimed": np.where(has_error, view.u**2, np.nan),
        "covered": np.nansum(view.covered, axis=1),
        "intervals": np.isfinite(view.covered).sum(axis=1),
        "wild": is_outlier,
        "faulty": is_faulty,
    }
    return pl.DataFrame(sums, nan_to_null=True).group_by(key).sum()


def _zones(view: MeasurementView, reported: MeasurementView, is_out: Bools, key: pl.Series) -> pl.DataFrame:
    lower, upper = view.spec_at_every_site
    is_predicted = np.isnan(view.measured) & np.isfinite(view.best_known)
    predicted_variance = np.where(is_predicted, view.sigma[:, None] ** 2, 0)
    errors = reported.residual / np.where(reported.sigma > 0, reported.sigma, np.nan)[:, None]
    keys, first, group = np.unique(key.to_numpy(), return_index=True, return_inverse=True)
    zones = []
    for zone, sites in sites_by_zone(view.settings).items():
        level, level_variance = _measured_level(view, sites)
        by_wafer = {
            "measured": view.measured[:, sites],
            "all": view.best_known[:, sites],
            "error": errors[:, sites],
            "measured_level": level,
            "all_level": _mean_over_sites(view.best_known[:, sites]),
        }
        columns = [
            pl.Series(_KEY, keys, key.dtype),
            pl.Series("lower", lower[first, sites.argmax()], nan_to_null=True),
            pl.Series("upper", upper[first, sites.argmax()], nan_to_null=True),
            pl.Series("out", np.bincount(group, is_out[:, sites].any(axis=1), len(keys)), pl.Float64),
            _as_lists("unseen", sum_by(predicted_variance[:, sites], group)),
            _as_lists("level_unseen", sum_by(level_variance, group)),
        ]
        for kind, values in by_wafer.items():
            sums = Subgroups.of(values).pooled(group)
            columns += [_as_lists(f"{kind}_{name}", by_site) for name, by_site in vars(sums).items()]
        zones.append(pl.DataFrame(columns).with_columns(zone=pl.lit(zone)))
    return pl.concat(zones).filter(pl.col("all_level_count").list.first() > 0)


def _measured_level(view: MeasurementView, sites: Bools) -> tuple[Floats, Floats]:
    """Give each wafer's mean over a zone, and the variance that it has from missing sites: (wafers, 1).

    A wafer that lacks some sites takes its predicted shape, or a thin edge would move its mean.
    """
    measured = view.measured[:, sites]
    predicted = view.predicted[:, sites]
    count = np.isfinite(measured).sum(axis=1, keepdims=True)
    lacks_sites = (count > 0) & (count < sites.sum())
    shape = np.where(lacks_sites, predicted - _mean_over_sites(predicted), 0)
    added_share = np.where(lacks_sites, 1 / np.maximum(count, 1) - 1 / sites.sum(), 0)
    variance = added_share * view.sigma[:, None] ** 2
    return _mean_over_sites(measured - np.nan_to_num(shape)), np.nan_to_num(variance)


def _mean_over_sites(values: Floats) -> Floats:
    means = np.ma.masked_invalid(values).mean(axis=1, keepdims=True, dtype=float)
    return np.asarray(means.filled(np.nan))


def _as_lists(name: str, by_site: Floats) -> pl.Series:
    # Only a mean needs double precision, and a map of 1,000 sites makes these the bulk of the sums.
    lists = pl.List(pl.Float64 if name.endswith("mean") else pl.Float32)
    return pl.Series(name, by_site).cast(lists) if len(by_site) else pl.Series(name, dtype=lists)


def _classes(view: MeasurementView, key: pl.Series) -> pl.DataFrame:
    def labelled(labels: pl.Series) -> pl.DataFrame:
        if not view.kind.is_class:
            labels = pl.repeat(None, len(view), dtype=pl.String, eager=True)
        return pl.DataFrame({_KEY: key, "label": labels, "rejected": view.is_rejected(labels)})

    risk = pl.coalesce(view.table[view.columns.risk], pl.col("rejected").cast(pl.Float64))
    measured = labelled(view.measured_class).with_columns(measured=True, predicted=False, risk=0.0)
    predicted = labelled(view.predicted_class).with_columns(measured=False, predicted=True, risk=risk)
    by_label = pl.concat([measured, predicted]).drop_nulls().group_by(_KEY, "label", maintain_order=True)
    return by_label.agg(pl.col("rejected").any(), pl.col("measured", "predicted", "risk").sum())
