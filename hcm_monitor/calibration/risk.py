"""The tails of the calibration wafers' errors: for the risk of being out of spec, and for far sites."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from statistics import NormalDist

import numpy as np
import polars as pl

from hcm_monitor.profile import Profile, fold
from hcm_monitor.stats import Floats
from hcm_monitor.stats.conformal import Intervals, conformal_quantile, lot_maxima
from hcm_monitor.stats.risk import ResampledErrors, fit_slack, resample_errors
from hcm_monitor.table.columns import lot_codes
from hcm_monitor.table.views import MeasurementView

_MOST_WAFERS = 4096
_FEWEST_WAFERS = 128  # however many sites they have
_MOST_VALUES = 200_000
_STORED = "<f2"
_FURTHEST = 1e4  # sigmas, which that type holds
_WAFERS_IN_STEP = 60  # of u, for a class
_MOST_STEPS = 8

# How far out a single site must be to count, in half-widths of an interval at the usual coverage.
ALWAYS_FAR = 8.0  # 13 standard deviations, which leaves room for heavy tails
_NEVER_FAR = 3.6  # six, which Gaussian errors do not reach at thousands of sites
_ORDINARY_LOTS = 0.99
_MARGIN = 1.4  # over the worst site of those
_USUAL_COVERAGE = 0.9


@dataclass(frozen=True)
class ClassOdds:
    """The chance of each rejected class, among the wafers that were predicted to be in one class."""

    u: list[float]  # rising
    shares: dict[str, list[float]]  # at each u, those that were in each rejected class; its name is folded


@dataclass(frozen=True)
class Slack:
    """In sigmas: how much further away each limit acts than it is."""

    lower: float
    upper: float


@dataclass(frozen=True)
class Odds:
    """What a wafer's risk is worked out from, for the measurements that have a spec."""

    wafers: dict[str, int]  # how many were measured, for each number
    slack: dict[str, Slack]
    errors: str  # (wafers, sites of those numbers) in sigmas, as base64
    classes: dict[str, dict[str, ClassOdds]]  # by measurement, and by predicted class

    def scenarios(self, profile: Profile) -> dict[str, ResampledErrors]:
        """Unpack the errors to resample, by measurement. A row is the same wafer in each."""
        if not self.wafers:
            return {}
        sites = tuple(len(profile.targets(name)) for name in self.wafers)
        return dict(zip(self.wafers, _unpacked(self.errors, sites), strict=True))


@lru_cache(maxsize=8)
def _unpacked(stored: str, sites: tuple[int, ...]) -> list[ResampledErrors]:
    errors = np.frombuffer(base64.b64decode(stored), _STORED).reshape(-1, sum(sites))
    return [ResampledErrors(each) for each in np.hsplit(resample_errors(errors), np.cumsum(sites)[:-1])]


def fit_odds(unseen: pl.DataFrame, profile: Profile, intervals: Mapping[str, Intervals]) -> Odds:
    """Keep the errors of some held-out wafers, and fit how often they did cross each limit."""
    lot = lot_codes(unseen)
    errors = {}
    slack = {}
    classes = {}
    for name, measurement in profile.measurements.items():
        view = MeasurementView(unseen, profile, name)
        if measurement.has_spec and view.kind.is_class:
            classes[name] = _class_odds(view.with_sound_labels())
        elif measurement.has_spec:
            sigma = intervals[name].sigma(view.sigma)[:, None]
            errors[name] = np.where(np.isnan(view.baseline)[:, None], np.nan, view.residual / sigma)
            is_out = view.is_site_out_as_measured
            slack[name] = Slack(
                lower=fit_slack(-errors[name], (view.predicted - view.lower_spec) / sigma, is_out, lot),
                upper=fit_slack(errors[name], (view.upper_spec - view.predicted) / sigma, is_out, lot),
            )
    wafers = {name: int(np.sum(~np.isnan(own).all(1))) for name, own in errors.items()}
    together = _side_by_side(list(errors.values())) if errors else np.empty(0)
    stored = together.clip(-_FURTHEST, _FURTHEST).astype(_STORED)
    return Odds(wafers, slack, base64.b64encode(stored.tobytes()).decode(), classes)


def _side_by_side(errors: list[Floats]) -> Floats:
    """Draw some wafers in a random order, with no gaps: what one lacks is taken from another."""
    rng = np.random.default_rng(0)
    is_measured = [np.asarray(~np.isnan(own).all(1)) for own in errors]
    most = np.clip(_MOST_VALUES // sum(own.shape[1] for own in errors), _FEWEST_WAFERS, _MOST_WAFERS)
    rows = rng.permutation(np.flatnonzero(np.any(is_measured, axis=0)))[:most]
    filled = []
    for own, measured in zip(errors, is_measured, strict=True):
        others = np.resize(rng.permutation(np.flatnonzero(measured)), len(rows))
        chosen = own[np.where(measured[rows], rows, others)]
        for site in np.flatnonzero(np.isnan(chosen).any(0)):
            known = own[~np.isnan(own[:, site]), site]
            gaps = np.isnan(chosen[:, site])
            chosen[gaps, site] = rng.choice(known if len(known) else own[~np.isnan(own)], gaps.sum())
        filled.append(chosen)
    return np.hstack(filled)


def _class_odds(view: MeasurementView) -> dict[str, ClassOdds]:
    rejected = {fold(label) for limits in view.settings.all_limits for label in limits.reject}
    truth = np.array([fold(label) for label in view.measured_class])
    seen = sorted(rejected.intersection(truth))
    odds = {}
    for predicted in view.predicted_class.unique().sort():
        rows = np.flatnonzero(view.predicted_class == predicted)
        step_count = np.clip(len(rows) // _WAFERS_IN_STEP, 1, _MOST_STEPS)
        steps = np.array_split(rows[np.argsort(view.u[rows])], step_count)
        shares = {}
        for label in seen:
            is_label = truth == label
            imagined = is_label.mean()  # one more wafer, like any, keeps a share off 0 and 1
            shares[label] = [float((is_label[step].sum() + imagined) / (len(step) + 1)) for step in steps]
        odds[predicted] = ClassOdds([float(np.median(view.u[step])) for step in steps], shares)
    return odds


def fit_far_site(view: MeasurementView, intervals: Intervals) -> float:
    """Find from how far out a single site is a surprise, since the RMS of many sites would hide it."""
    if len(view.sites) == 1:  # the wafer's error tells all
        return ALWAYS_FAR
    half_width = intervals.sigma(view.sigma)[:, None] * intervals.site_factors
    worst = lot_maxima(_half_widths_off(view, half_width).max(1), lot_codes(view.table))
    return float(np.clip(_MARGIN * conformal_quantile(worst, _ORDINARY_LOTS), _NEVER_FAR, ALWAYS_FAR))


def site_surprise(view: MeasurementView, far_site: float) -> Floats:
    """Rate each of (wafers, sites): above 1 if it is far out, and 0 where that is unknown."""
    return _half_widths_off(view, view.half_width) / far_site


def _half_widths_off(view: MeasurementView, half_width: Floats) -> Floats:
    # Narrow intervals that were asked for must not make ordinary sites look far out.
    coverages = (view.profile.calibration.coverage, _USUAL_COVERAGE)
    asked, usual = (NormalDist().inv_cdf((1 + coverage) / 2) for coverage in coverages)
    distance: Floats = np.abs(view.residual) / np.maximum(half_width / min(1.0, asked / usual), 1e-30)
    return np.nan_to_num(distance)
