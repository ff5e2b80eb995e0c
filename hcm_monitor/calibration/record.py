"""What `calibrate` decides, and calibration.json. The fields' names are the file's keys, and are public."""

import hashlib
import json
import shlex
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
from typing_extensions import TypedDict

from hcm_monitor.calibration.risk import ALWAYS_FAR, Odds, fit_odds
from hcm_monitor.errors import HcmError
from hcm_monitor.model.saved import PROMOTIONS, SavedModel, load_model
from hcm_monitor.profile import Profile
from hcm_monitor.stats import Floats
from hcm_monitor.stats.conformal import Intervals
from hcm_monitor.storage.atomic import read_whole
from hcm_monitor.storage.documents import read_record, to_json, write_json
from hcm_monitor.table.quality import Quality
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wording import counted, percent, ppm

_FEWEST_ESCAPES = 3  # that the target allows: with fewer, finding none is no proof at 95%
_NEARLY_ALL = 0.9

Source = Literal["training", "logs"]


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
        texts = [f"The sampling was replayed on {wafers}, each scored as new."]
        if self.bad_wafers:
            texts.append(
                f"It missed {self.bad_missed:,} of {counted(self.bad_wafers, 'bad wafer')} "
                f"({percent(self.bad_missed / self.bad_wafers)}), which is {ppm(self.missed_ppm)}."
            )
        else:
            texts.append("None was out of spec.")
        held = percent(self.good_held / max(self.wafers - self.bad_wafers, 1))
        texts.append(f"Beside the regular sample, it held {held} of the good wafers for a result.")
        if self.is_missed:
            texts.append("The misses are over the target, so runs will take the risks to be higher.")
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
        "Until then the promise rests on the model's risks."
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
        return [text for limits in self.measurements.values() for text in limits.quality.warnings]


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


def load_calibrated(folder: Path) -> CalibratedModel:
    """Read one whole model with its calibration, even while it is being replaced."""

    def read(place: Path) -> CalibratedModel:
        saved = load_model(place)
        return CalibratedModel(saved, load_calibration(saved))

    return read_whole(folder, PROMOTIONS, read)
