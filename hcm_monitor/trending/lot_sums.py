"""Wafers summed by lot and context, which is all that the charts need of them."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Literal

import numpy as np
import polars as pl

from hcm_monitor.history.latest import ESCAPED, EVER_OUT, LIFE
from hcm_monitor.profile import Profile
from hcm_monitor.scoring.ledger import WAFER_NUMBER
from hcm_monitor.stats import Bools, Floats, Ints
from hcm_monitor.stats.capability import Subgroups, sum_by
from hcm_monitor.table.columns import OUTLIERS, context_columns, each_measurement
from hcm_monitor.table.limits import sites_by_zone
from hcm_monitor.table.views import MeasurementView

LAYOUT = 2  # raise it when the tables change, so that a site is built again
PART = "(part)"  # of the search, in which a lot's wafers are
_STAY = "(stay)"
_FAULTY = 300  # sigmas from its prediction, which no real shift reaches


@dataclass(frozen=True, kw_only=True)
class Digest:
    """Every row is of one lot in one context. It has `part`, `lot`, `time` and the `context_keys`.

    `started` is the time of the lot's first wafer, which tells apart two lots that had the same id.
    All but `lots` have the `measurement`. A wild reading is left out of `errors`, and if it is also
    `faulty`, out of the other sums too.
    """

    lots: pl.DataFrame  # `wafers` (their ids), `run`, and how many were `measured`, `out` and `escaped`
    errors: (
        pl.DataFrame
    )  # of predictions as issued: `wafers`, `squares`, `claimed`, `covered`; `wild`, `faulty`
    zones: pl.DataFrame  # `zone`, its spec, and the sums that `LotSums` reads, most as a list by site
    classes: (
        pl.DataFrame
    )  # `label`, whether it is `rejected`, and wafers so `measured` and `predicted`; `risk`

    @property
    def tables(self) -> dict[str, pl.DataFrame]:
        return vars(self)

    @classmethod
    def joined(cls, digests: Sequence["Digest"]) -> "Digest":
        names = digests[0].tables
        return cls(**{name: pl.concat(digest.tables[name] for digest in digests) for name in names})

    def where(self, condition: pl.Expr) -> "Digest":
        return Digest(**{name: table.filter(condition) for name, table in self.tables.items()})

    def in_order(self) -> "Digest":
        return Digest(
            **{name: rows.sort("time", "lot", maintain_order=True) for name, rows in self.tables.items()}
        )


def _from_lists(column: pl.Series) -> Floats:
    return column.explode().to_numpy().astype(float).reshape(len(column), -1)


@dataclass(frozen=True)
class LotSums:
    """Rows of one zone of a digest, joined into one for each lot, whatever chambers and nights it ran in."""

    rows: pl.DataFrame

    @cached_property
    def _lot_of_row(self) -> Ints:
        ids = self.rows.select("lot", "started").with_row_index("row")
        place = pl.col("row").min().over("lot", "started").rank("dense") - 1
        return ids.select(place).to_series().to_numpy().astype(np.intp)

    @cached_property
    def lots(self) -> pl.DataFrame:
        """In the order of time: `lot`, `time`, and how many wafers were measured `out` of spec."""
        lots = self.rows.group_by("lot", "started", maintain_order=True)
        return lots.agg(pl.col("time").first(), pl.col("out").sum())

    def total(self, name: Literal["unseen", "level_unseen"]) -> Floats:
        """Add up a variance that comes from what was not measured: at each site, or in wafers' means."""
        return sum_by(_from_lists(self.rows[name]), self._lot_of_row)

    def subgroups(
        self, kind: Literal["measured", "all", "error", "measured_level", "all_level"]
    ) -> Subgroups:
        """Pool the values at each site; or, for a `_level`, the wafers' means."""
        sums = (_from_lists(self.rows[f"{kind}_{each.name}"]) for each in fields(Subgroups))
        return Subgroups(*sums).pooled(self._lot_of_row)


def context_keys(profile: Profile) -> dict[str, str]:
    """Each context column's name in a digest, which no user's name can take."""
    return {name: f"context_{place}" for place, name in enumerate(profile.columns.context)}


def digest_of(wafers: pl.DataFrame, predictions: pl.DataFrame, profile: Profile) -> Digest:
    """`wafers` is as they stand, with PART, LIFE and a time; `predictions` has all that were issued."""
    keys = context_keys(profile)
    context = {keys[name]: pl.col(column) for name, column in context_columns(profile).items()}
    ids = wafers.select("lot", LIFE, "time", started=pl.col("time").min().over(LIFE), part=PART, **context)
    stay = ids.select(pl.struct("lot", LIFE, *context).rank("dense")).to_series().alias(_STAY)
    stays = ids.drop(LIFE).group_by(stay).agg(pl.exclude("time").first(), pl.col("time").min())

    def placed(rows: pl.DataFrame) -> pl.DataFrame:
        return stays.sort(_STAY).join(rows, _STAY, maintain_order="left_right").drop(_STAY)

    results = [site for columns in each_measurement(profile) for site in columns.measured]
    last_issued = predictions.unique(WAFER_NUMBER, keep="last")
    issued = wafers.select(WAFER_NUMBER, *results).join(last_issued, WAFER_NUMBER, maintain_order="left")
    tables: dict[str, list[pl.DataFrame]] = {"errors": [], "zones": [], "classes": []}
    for name in profile.measurements:
        is_wild = wafers[OUTLIERS].list.contains(pl.lit(name))
        as_read = MeasurementView(wafers, profile, name)
        is_faulty = is_wild & ~pl.Series(
            np.fmax.reduce(np.abs(as_read.residual), axis=1) < _FAULTY * as_read.sigma
        )
        view = _believed(as_read, is_faulty)
        as_issued = _believed(MeasurementView(issued, profile, name), is_wild)
        found = {
            "errors": _errors(as_issued, is_wild, is_faulty, stay),
            "zones": _zones(view, as_issued, as_read.is_site_out_as_measured, stay),
            "classes": _classes(view, stay),
        }
        for kind, rows in found.items():
            tables[kind].append(rows.with_columns(measurement=pl.lit(name)))
    lots = placed(_lots(wafers, profile, stay))
    return Digest(lots=lots, **{kind: placed(pl.concat(rows)) for kind, rows in tables.items()})


def _believed(view: MeasurementView, is_wild: pl.Series) -> MeasurementView:
    table = view.table.with_columns(pl.when(~is_wild).then(pl.col(view.columns.measured)))
    return MeasurementView(table, view.profile, view.name)


def _lots(wafers: pl.DataFrame, profile: Profile, stay: pl.Series) -> pl.DataFrame:
    return wafers.group_by(stay).agg(
        wafers=pl.col("wafer").fill_null(""),
        run=pl.col("run").min(),
        measured=pl.any_horizontal(columns.is_measured for columns in each_measurement(profile)).sum(),
        out=pl.col(EVER_OUT).sum(),
        escaped=pl.col(ESCAPED).sum(),
    )


def _errors(view: MeasurementView, is_wild: pl.Series, is_faulty: pl.Series, stay: pl.Series) -> pl.DataFrame:
    has_error = np.isfinite(view.error)
    sums = {
        "wafers": has_error,
        "squares": view.error**2,
        "claimed": np.where(has_error, view.u**2, np.nan),
        "covered": np.nansum(view.covered, axis=1),
        "intervals": np.isfinite(view.covered).sum(axis=1),
        "wild": is_wild,
        "faulty": is_faulty,
    }
    return pl.DataFrame(sums, nan_to_null=True).group_by(stay).sum()


def _zones(view: MeasurementView, as_issued: MeasurementView, is_out: Bools, stay: pl.Series) -> pl.DataFrame:
    lower, upper = view.spec_at_every_site
    is_predicted = np.isnan(view.measured) & np.isfinite(view.best_known)
    unseen = np.where(is_predicted, view.sigma[:, None] ** 2, 0)
    errors = as_issued.residual / np.where(as_issued.sigma > 0, as_issued.sigma, np.nan)[:, None]
    stays, first, group = np.unique(stay.to_numpy(), return_index=True, return_inverse=True)
    zones = []
    for zone, sites in sites_by_zone(view.settings).items():
        level, level_unseen = _measured_level(view, sites)
        by_wafer = {
            "measured": view.measured[:, sites],
            "all": view.best_known[:, sites],
            "error": errors[:, sites],
            "measured_level": level,
            "all_level": _mean_over_sites(view.best_known[:, sites]),
        }
        columns = [
            pl.Series(_STAY, stays, stay.dtype),
            pl.Series("lower", lower[first, sites.argmax()], nan_to_null=True),
            pl.Series("upper", upper[first, sites.argmax()], nan_to_null=True),
            pl.Series("out", np.bincount(group, is_out[:, sites].any(axis=1), len(stays)), pl.Float64),
            _as_lists("unseen", sum_by(unseen[:, sites], group)),
            _as_lists("level_unseen", sum_by(level_unseen, group)),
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
    shape = np.nan_to_num(predicted - _mean_over_sites(predicted)) * lacks_sites
    unseen = view.sigma[:, None] ** 2 * (1 / np.maximum(count, 1) - 1 / sites.sum())
    return _mean_over_sites(measured - shape), np.nan_to_num(unseen) * lacks_sites


def _mean_over_sites(values: Floats) -> Floats:
    means = np.ma.masked_invalid(values).mean(axis=1, keepdims=True, dtype=float)
    return np.asarray(means.filled(np.nan))


def _as_lists(name: str, by_site: Floats) -> pl.Series:
    """Only a mean needs double precision, and a map of 1,000 sites makes these the bulk of a digest."""
    number = pl.Float64() if name.endswith("mean") else pl.Float32()
    if not len(by_site):
        return pl.Series(name, dtype=pl.List(number))
    return pl.Series(name, by_site).cast(pl.List(number))


def _classes(view: MeasurementView, stay: pl.Series) -> pl.DataFrame:
    counted = []
    for is_measured, labels in ((True, view.measured_class), (False, view.predicted_class)):
        labels = labels if view.kind.is_class else pl.repeat(None, len(view), dtype=pl.String, eager=True)
        rows = pl.DataFrame({_STAY: stay, "label": labels, "rejected": view.is_rejected(labels)})
        risk = (
            pl.lit(0.0)
            if is_measured
            else pl.coalesce(view.table[view.columns.risk], pl.col("rejected") * 1.0)
        )
        counted.append(
            rows.with_columns(measured=is_measured, predicted=not is_measured, risk=risk).drop_nulls()
        )
    labelled = pl.concat(counted).group_by(_STAY, "label", maintain_order=True)
    return labelled.agg(pl.col("rejected").any(), pl.col("measured", "predicted", "risk").sum())
