"""Wafers summed by lot and context, which is all that the charts need of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.history.ledger import WHICH
from hcm_monitor.lookup.standing import ESCAPED, EVER_OUT, LIFE
from hcm_monitor.method import Bools, Floats
from hcm_monitor.profile import Profile
from hcm_monitor.reporting.wafer_map import mapped_sites
from hcm_monitor.table.columns import WILD, context_columns, each_measurement
from hcm_monitor.table.limits import sites_by_zone
from hcm_monitor.table.views import MeasurementView

PART = "(part)"  # of the search, in which a lot's wafers are
_STAY = "(stay)"
_FAULTY = 300  # sigmas from its prediction, which no real shift reaches


@dataclass(frozen=True, kw_only=True)
class Digest:
    """Every row is of one lot in one context. It has `part`, `lot`, `time` and the `context_keys`.

    All but `lots` have the `measurement`. A wild reading is left out of `errors`, and if it is also
    `faulty`, out of the other sums too.
    """

    lots: pl.DataFrame  # `wafers` (their ids), `run`, and how many were `measured`, `out` and `escaped`
    errors: (
        pl.DataFrame
    )  # of predictions as issued: `wafers`, `squares`, `claimed`, `covered`; `wild`, `faulty`
    zones: pl.DataFrame  # `zone`, its spec, `out`, and the fields of Subgroups, as `measured_` and `all_`
    sites: pl.DataFrame  # `site`, with the sum and count of its `measured_` and `predicted_` values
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


def context_keys(profile: Profile) -> dict[str, str]:
    """Each context column's name in a digest, which no user's name can take."""
    return {name: f"context_{place}" for place, name in enumerate(profile.columns.context)}


def digest_of(wafers: pl.DataFrame, predictions: pl.DataFrame, profile: Profile) -> Digest:
    """`wafers` is as they stand, with PART, LIFE and a time; `predictions` has all that were issued."""
    keys = context_keys(profile)
    context = {keys[name]: pl.col(column) for name, column in context_columns(profile).items()}
    ids = wafers.select("lot", LIFE, "time", part=PART, **context)
    stay = ids.select(pl.struct("lot", LIFE, *context).rank("dense")).to_series().alias(_STAY)
    stays = ids.drop(LIFE).group_by(stay).agg(pl.exclude("time").first(), pl.col("time").min())

    def placed(rows: pl.DataFrame) -> pl.DataFrame:
        return stays.sort(_STAY).join(rows, _STAY, maintain_order="left_right").drop(_STAY)

    results = [site for columns in each_measurement(profile) for site in columns.measured]
    last_issued = predictions.unique(WHICH, keep="last")
    issued = wafers.select(WHICH, *results).join(last_issued, WHICH, maintain_order="left")
    tables: dict[str, list[pl.DataFrame]] = {"errors": [], "zones": [], "sites": [], "classes": []}
    for name in profile.measurements:
        is_wild = wafers[WILD].list.contains(pl.lit(name))
        as_read = MeasurementView(wafers, profile, name)
        is_faulty = is_wild & ~pl.Series(
            np.fmax.reduce(np.abs(as_read.residual), axis=1) < _FAULTY * as_read.sigma
        )
        view = _believed(as_read, is_faulty)
        found = {
            "errors": _errors(
                _believed(MeasurementView(issued, profile, name), is_wild), is_wild, is_faulty, stay
            ),
            "zones": _zones(view, as_read.outside_spec(as_read.measured), stay),
            "sites": _sites(view, stay),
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


def _zones(view: MeasurementView, is_out: Bools, stay: pl.Series) -> pl.DataFrame:
    lower, upper = view.spec_at_every_site
    is_predicted = np.isnan(view.measured) & np.isfinite(view.best_known)
    unseen = np.where(is_predicted, view.sigma[:, None] ** 2, 0)
    zones = []
    for zone, sites in sites_by_zone(view.settings).items():
        by_wafer = {
            "lower": lower[:, sites.argmax()],
            "upper": upper[:, sites.argmax()],
            "out": is_out[:, sites].any(axis=1),
            "unseen": unseen[:, sites].sum(axis=1),
            **_moments("measured", view.measured, sites),
            **_moments("all", view.best_known, sites),
        }
        sums = pl.DataFrame(by_wafer, nan_to_null=True).group_by(stay)
        zones.append(
            sums.agg(
                pl.col("lower", "upper").first(),
                pl.col("out", "unseen").sum(),
                *_pooled("measured"),
                *_pooled("all"),
            ).with_columns(zone=pl.lit(zone))
        )
    return pl.concat(zones).filter(pl.col("all_count") > 0)


def _moments(kind: str, by_site: Floats, sites: Bools) -> dict[str, Floats]:
    values = np.ma.masked_invalid(by_site[:, sites])
    count = values.count(axis=1).astype(float)
    return {
        f"{kind}_count": count,
        f"{kind}_mean": values.mean(axis=1).filled(0),
        f"{kind}_squares": count * values.var(axis=1).filled(0),
    }


def _pooled(kind: str) -> list[pl.Expr]:
    count, mean, squares = (pl.col(f"{kind}_{part}") for part in ("count", "mean", "squares"))
    lot_mean = (mean * count).sum() / count.sum()
    return [
        (count > 0).sum().alias(f"{kind}_wafers"),
        count.sum(),
        lot_mean,
        (squares + count * (mean - lot_mean) ** 2).sum(),
    ]


def _sites(view: MeasurementView, stay: pl.Series) -> pl.DataFrame:
    places = mapped_sites(view.settings)
    by_site = {
        _STAY: pl.Series(np.repeat(stay.to_numpy(), len(places)), dtype=stay.dtype),
        "site": np.tile(np.arange(len(places)), len(view)),
        "measured": view.measured[:, places].ravel(),
        "predicted": view.predicted[:, places].ravel(),
    }
    values = pl.col("measured", "predicted")
    sites = pl.DataFrame(by_site, nan_to_null=True).group_by(_STAY, "site", maintain_order=True)
    return sites.agg(values.sum().name.suffix("_sum"), values.count().name.suffix("_count"))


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
