"""The control limits, Cpk and Ppk of some lots, from measured wafers and from all.

The records here are public, as `TrendsResult.capability`.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.profile import Profile
from hcm_monitor.reports.lot_sums import ZoneSums
from hcm_monitor.stats.capability import FEWEST_LOTS, Spec, Subgroups, Values, capability, control_limits
from hcm_monitor.table.limits import sites_by_zone

_CSV_COLUMNS = {
    **dict.fromkeys(["measurement", "zone", "where", "from"], pl.String),
    **dict.fromkeys(["lots", "wafers"], pl.Int64),
    **dict.fromkeys(["lower_spec", "upper_spec", "mean", "short_term_sd", "overall_sd"], pl.Float64),
    **dict.fromkeys(["cpk", "ppk", "centre_line", "lower_control", "upper_control"], pl.Float64),
    **dict.fromkeys(["control_wafers", "lots_beyond_control"], pl.Int64),
    **dict.fromkeys(["cpk_lower", "cpk_upper", "ppk_lower", "ppk_upper"], pl.Float64),
    **dict.fromkeys(["cpk_kind", "distribution", "cpk_site", "ppk_site"], pl.String),
    **dict.fromkeys(["cpk_site_mean", "ppk_site_mean"], pl.Float64),
    "sites": pl.Int64,
}


@dataclass(frozen=True, kw_only=True)
class ControlLimits:
    centre: float
    lower: float
    upper: float
    wafers: int  # measured in the median lot, whose limits these are
    beyond: list[str]  # the lots outside their own limits


@dataclass(frozen=True, kw_only=True)
class Capability:
    """An index is None without a spec, without variation, or on few lots. Its range is at 90%."""

    mean: float  # over all sites
    sites: int  # that had enough lots to be compared
    cpk: float | None
    cpk_lower: float | None
    cpk_upper: float | None
    cpk_site: str
    cpk_site_mean: float
    short_term_sd: float  # at that site
    ppk: float | None
    ppk_lower: float | None
    ppk_upper: float | None
    ppk_site: str
    ppk_site_mean: float
    overall_sd: float  # at that site


@dataclass(frozen=True, kw_only=True)
class Sample:
    lots: int
    wafers: int
    capability: Capability | None  # it takes two lots


@dataclass(frozen=True, kw_only=True)
class CapabilityRow:
    measurement: str
    zone: str  # empty if all sites have one spec
    where: str
    zone_sites: int
    lower_spec: float | None
    upper_spec: float | None
    cpk_kind: str
    distribution: str  # "normal", or "gamma" for what has a minimum
    limits: ControlLimits | None  # on a lot's measured mean
    has_steady_limits: bool  # there were enough lots outside any shift to take them from
    measured: Sample
    all: Sample  # with the predictions of the others, and their expected errors

    @property
    def least_index(self) -> float:
        found = [sample.capability for sample in (self.measured, self.all) if sample.capability]
        indices = [index for each in found for index in (each.cpk, each.ppk) if index is not None]
        return min(indices, default=np.inf)


class Track:
    """One zone of some lots: the `dots` of its control chart, and its `row` of capability.

    A dot has `lot`, `time` and `level`; how many `wafers`, `measured` and `out`; its `centre`, `lower`
    and `upper` limits, and whether it `is_beyond` them. The limits avoid the `shifted` lots if they can.
    """

    def __init__(self, rows: pl.DataFrame, where: str, shifted: set[str], profile: Profile) -> None:
        name, zone, lower, upper = rows.select("measurement", "zone", "lower", "upper").row(0)
        spec = Spec(lower=lower, upper=upper, floor=profile.minimum(name))
        in_zone = sites_by_zone(profile.measurements[name])[zone]
        sites = [site for site, is_in in zip(profile.targets(name), in_zone, strict=True) if is_in]
        sums = ZoneSums(rows)
        lots = rows.group_by("lot", "started", maintain_order=True).agg(pl.first("time"), pl.sum("out"))
        measured = sums.subgroups("measured_level")
        every = sums.subgroups("all_level")

        is_measured = measured.count[:, 0] > 0
        is_steady = is_measured & ~lots["lot"].is_in(shifted).to_numpy()
        has_steady_limits = bool(is_steady.sum() >= FEWEST_LOTS)
        limits = np.full((3, lots.height), np.nan)
        if is_measured.sum() >= FEWEST_LOTS:
            is_used = is_steady if has_steady_limits else is_measured
            levels = measured[is_measured]
            added = sums.predicted_variance(of_level=True)[is_measured] / levels.count
            limits[:, is_measured] = control_limits(levels, is_used[is_measured], added[:, 0], spec.floor)
        lots = lots.hstack(pl.DataFrame(limits, ["centre", "lower", "upper"], orient="col").fill_nan(None))
        self.dots = lots.with_columns(
            level=np.where(measured.count > 0, measured.mean, every.mean)[:, 0],
            measured=measured.count[:, 0].astype(int),
            wafers=every.count[:, 0].astype(int),
        ).with_columns(is_beyond=~pl.col("level").is_between("lower", "upper").fill_null(True))

        variance = sums.predicted_variance()
        errors = sums.subgroups("error")
        self.row = CapabilityRow(
            measurement=name,
            zone=zone,
            where=where,
            zone_sites=len(sites),
            lower_spec=lower,
            upper_spec=upper,
            cpk_kind="between/within, worst site" if len(sites) > 1 else "between/within",
            distribution="normal" if spec.floor is None else "gamma",
            limits=self._limits_of_median_lot(),
            has_steady_limits=has_steady_limits,
            measured=_sample(Values(sums.subgroups("measured"), 0 * variance, errors), measured, spec, sites),
            all=_sample(Values(sums.subgroups("all"), variance, errors), every, spec, sites),
        )

    def _limits_of_median_lot(self) -> ControlLimits | None:
        lots = self.dots.drop_nulls("centre").sort("measured", "upper")
        if lots.is_empty():
            return None
        centre, lower, upper, wafers = lots["centre", "lower", "upper", "measured"].row(lots.height // 2)
        beyond = self.dots.filter("is_beyond")["lot"].to_list()
        return ControlLimits(centre=centre, lower=lower, upper=upper, wafers=wafers, beyond=beyond)


def _sample(values: Values, levels: Subgroups, spec: Spec, sites: list[str]) -> Sample:
    cpk = capability(values, spec, "short_term")
    ppk = capability(values, spec, "overall")
    found = None
    if cpk and ppk:
        found = Capability(
            mean=float(np.average(values.sums.mean, weights=values.sums.count)),
            sites=cpk.sites,
            cpk=cpk.value,
            cpk_lower=cpk.lower,
            cpk_upper=cpk.upper,
            cpk_site=sites[cpk.site],
            cpk_site_mean=cpk.mean,
            short_term_sd=cpk.sd,
            ppk=ppk.value,
            ppk_lower=ppk.lower,
            ppk_upper=ppk.upper,
            ppk_site=sites[ppk.site],
            ppk_site_mean=ppk.mean,
            overall_sd=ppk.sd,
        )
    return Sample(lots=int(levels.lots[0]), wafers=int(levels.count.sum()), capability=found)


def capability_table(rows: list[CapabilityRow]) -> pl.DataFrame:
    """Lay the rows out as capability.csv has them: once for measured wafers, and once for all."""
    lines = []
    for row in rows:
        for kind, sample in (("measured", row.measured), ("all", row.all)):
            line = {**vars(row), **vars(sample), "from": kind, "zone": row.zone or None}
            if sample.capability:
                line |= vars(sample.capability)
            if limits := row.limits:
                line.update(centre_line=limits.centre, lower_control=limits.lower, upper_control=limits.upper)
                line.update(control_wafers=limits.wafers, lots_beyond_control=len(limits.beyond))
            lines.append([line.get(name) for name in _CSV_COLUMNS])
    return pl.DataFrame(lines, schema=_CSV_COLUMNS, orient="row")
