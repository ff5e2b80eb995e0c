"""calibration.json: the thresholds, the intervals, and the tails of the errors that risks rest on.

The fields' names are the file's keys, and are public.
"""

import base64
import hashlib
import json
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from statistics import NormalDist
from typing import Literal, TypeVar, cast

import numpy as np
import polars as pl
from typing_extensions import TypedDict

from hcm_monitor.errors import HcmError
from hcm_monitor.model.saved import PROMOTIONS, SavedModel, load_model
from hcm_monitor.profile import Profile, fold
from hcm_monitor.stats import Floats
from hcm_monitor.stats.conformal import (
    Intervals,
    ResampledErrors,
    conformal_quantile,
    fit_slack,
    lot_maxima,
    resample_errors,
)
from hcm_monitor.storage.atomic import read_whole
from hcm_monitor.storage.documents import read_record, to_json, write_json
from hcm_monitor.table.columns import lot_codes
from hcm_monitor.table.quality import Quality, warnings_about
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wording import counted, percent, ppm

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

_FEWEST_ESCAPES = 3  # that the target allows: with fewer, finding none is no proof at 95%
_NEARLY_ALL = 0.9

Source = Literal["training", "logs"]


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


@dataclass(frozen=True, kw_only=True)
class SamplingTrial:
    """What the sampling for an escape target came to, when it was tried on the calibration wafers."""

    target_ppm: float
    wafers: int  # only those with results can be replayed
    share_with_results: float  # of the calibration wafers
    share_measured: float
    bad_wafers: int
    bad_missed: int
    good_held: int  # for a result, on account of their risk or a warning
    expected_missed: float  # by the risks as the model gives them

    @property
    def missed_ppm(self) -> float:
        return 1e6 * self.bad_missed / self.wafers

    @property
    def is_missed(self) -> bool:
        return self.missed_ppm > self.target_ppm

    @property
    def verdict(self) -> str:
        target = f"To keep escapes under {ppm(self.target_ppm)}"
        if self.share_measured >= _NEARLY_ALL:
            return f"{target}, nearly every wafer must be measured ({percent(self.share_measured)})"
        return f"{target}, measure about {percent(self.share_measured)} of the wafers"

    @property
    def details(self) -> list[str]:
        wafers = counted(self.wafers, "measured wafer")
        texts = [f"This way of sampling was tried on {wafers}, each predicted as if it were new."]
        if self.bad_wafers:
            texts.append(
                f"It missed {self.bad_missed:,} of {counted(self.bad_wafers, 'bad wafer')} "
                f"({percent(self.bad_missed / self.bad_wafers)}), which is {ppm(self.missed_ppm)}."
            )
        else:
            texts.append("None was out of spec.")
        held = percent(self.good_held / max(self.wafers - self.bad_wafers, 1))
        texts.append(f"It made {held} of the good wafers wait for a result, on top of the regular sample.")
        if self.is_missed:
            texts.append("That is over the target, so each night will raise the risks and measure more.")
        if self.share_with_results < _NEARLY_ALL:
            share = percent(self.share_with_results)
            texts.append(f"Only {share} of the wafers had results; the rest are taken to be like them.")
        return texts


def cautions(target: float, trial: SamplingTrial | None, sampled: int = 0) -> list[str]:
    """Warn of an escape target that saves little or cannot be checked. `sampled` counts later results."""
    if trial and trial.share_measured >= _NEARLY_ALL:
        return ["This target saves almost no metrology: the line runs too near its limits for it."]
    wafers = sampled + (trial.wafers if trial else 0)
    if wafers * target >= _FEWEST_ESCAPES:
        return []
    return [
        f"The evidence is too thin to confirm {ppm(1e6 * target)}: that takes about "
        f"{_FEWEST_ESCAPES / target:,.0f} measured wafers, and there are {wafers:,}. "
        "Until then, only the model's own estimate says that the target is met."
    ]


class Points(TypedDict):
    """Some calibration wafers, for charts. Users' programs read it as a dict."""

    u: list[float]
    error: list[float]


class SettingLot(TypedDict):
    """A lot whose score is among the highest, and so sets a limit. Users' programs read it as a dict."""

    lot: str
    score: str  # `novelty`, or a measurement's u column
    value: float  # on its worst wafer
    typical: float  # the same for the median lot


@dataclass(frozen=True)
class Effect:
    """What the thresholds would have done to the measured calibration wafers."""

    flagged_share: float  # with this measurement's u over its threshold
    flagged_error_share: float | None  # chance would catch the flagged share
    unflagged_over_tolerance: float | None  # of the wafers with no warning of any kind


@dataclass(frozen=True, kw_only=True)
class MeasurementLimits:
    """The thresholds and intervals of one measurement."""

    threshold: float | None  # on u, for the wafers that have no tolerance
    sigma_floor: float
    temperature: float
    site_factors: list[float]
    u_floor: float
    error_ratio: float  # error over u, beyond which a wafer is mispredicted
    far_site: float = ALWAYS_FAR  # the same for one site, in half-widths; format 1 fitted none
    level_spread: float  # of a wafer's mean residual, in sigmas
    lot_share: float  # of that variance, the part that a lot's wafers share
    quality: Quality
    outcome: Effect
    points: Points

    @property
    def intervals(self) -> Intervals:
        return Intervals(self.sigma_floor, self.temperature, np.array(self.site_factors))


@dataclass(frozen=True, kw_only=True)
class Revision:
    """One calibration of a model folder, for the line's log."""

    at: str  # in UTC
    by: str = ""
    note: str = ""
    settings: dict[str, str]  # in words

    @property
    def made(self) -> str:
        return f"made {self.at[:19].replace('T', ' ')} UTC" if self.at else ""


@dataclass(frozen=True, kw_only=True)
class Calibration:
    weights_hash: str
    calibrated_at: str
    source: Source
    profile: Profile  # with the command line's options applied
    base_profile: Profile | None = None  # without them: where the next calibration starts. Not in summaries
    lots: int
    wafers: int
    percentile: float
    novelty_limit: float
    measurements: dict[str, MeasurementLimits]
    chance_rate: float  # the share of healthy lots that the percentile flags
    flagged_lots: int  # calibration lots that would be uncertain or unfamiliar, tolerances included
    setting_lots: list[SettingLot]
    excluded_lots: list[str]
    notes: list[str]
    sampling: SamplingTrial | None = None  # None without an escape target
    odds: Odds | None = field(default=None, repr=False)  # large, so not in summaries
    revisions: list[Revision] = field(default_factory=list, repr=False)  # the last few, and then this one

    @property
    def sampling_cautions(self) -> list[str]:
        target = self.profile.sampling.escapes
        return cautions(target, self.sampling) if target else []

    @property
    def warnings(self) -> list[str]:
        """Where the model or u is no better than chance."""
        return warnings_about({name: limits.quality for name, limits in self.measurements.items()})


def thresholds(view: MeasurementView, percentile_limit: Floats | float | None) -> Floats:
    """Give each wafer's threshold on u: its tolerance, or else the percentile's limit."""
    limit = np.inf if percentile_limit is None else percentile_limit
    return np.where(np.isnan(view.tolerance), limit, view.tolerance)


def calibration_path(saved: SavedModel) -> Path:
    return saved.folder / "calibration.json"


def save_calibration(saved: SavedModel, calibration: Calibration) -> None:
    write_json(calibration_path(saved), "calibration", to_json(calibration))


def load_calibration(saved: SavedModel) -> Calibration:
    """Read a model's calibration, and check that it is that model's."""
    path = calibration_path(saved)
    command = f"hcm-monitor calibrate --model {shlex.quote(str(saved.folder))}"
    if not path.is_file():
        raise HcmError("This model is not calibrated.", f"Run `{command}`.", saved.folder)
    # The file may be the only record of the specs in force, so calibrating alone would not bring them back.
    remedy = (
        f"Restore it, or run `{command} --profile FILE` with your current profile. "
        "To go back to the specs of training, delete it and calibrate."
    )
    try:
        calibration = read_record(path, "calibration", Calibration, remedy)
    except HcmError as error:
        if "damaged" not in error.cause:  # a later release's file needs that release
            raise
        raise HcmError(error.cause, remedy, path) from None
    if calibration.weights_hash != saved.weights_hash:
        raise HcmError("This calibration belongs to other weights.", remedy, path)
    if not set(calibration.measurements) == set(calibration.profile.measurements) == set(saved.model.targets):
        raise HcmError("This file is damaged.", remedy, path)
    if calibration.odds is None:  # format 1 kept none
        intervals = {name: limits.intervals for name, limits in calibration.measurements.items()}
        return replace(calibration, odds=fit_odds(saved.unseen(), calibration.profile, intervals))
    return calibration


Found = TypeVar("Found")


@dataclass(frozen=True)
class CalibratedModel:
    saved: SavedModel
    calibration: Calibration

    @property
    def profile(self) -> Profile:
        return self.calibration.profile

    @cached_property
    def stamp(self) -> str:
        """A hash that changes with the weights and with the calibration."""
        return hashlib.sha256(json.dumps(to_json(self.calibration)).encode()).hexdigest()

    def once(self, name: str, work_out: Callable[[], Found]) -> Found:
        """Keep what follows from the model alone, for a process that takes many steps with it."""
        if name not in self._kept:
            self._kept[name] = work_out()
        return cast(Found, self._kept[name])

    @cached_property
    def _kept(self) -> dict[str, object]:
        return {}


def load_calibrated(folder: Path) -> CalibratedModel:
    """Read one whole model with its calibration, even while it is being replaced."""

    def read(place: Path) -> CalibratedModel:
        saved = load_model(place)
        return CalibratedModel(saved, load_calibration(saved))

    return read_whole(folder, PROMOTIONS, read)
