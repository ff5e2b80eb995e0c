"""What `calibrate` decides, and how it is stored beside the model."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from pydantic import TypeAdapter, ValidationError

from hcm_monitor.errors import HcmError
from hcm_monitor.method import Floats
from hcm_monitor.method.intervals import Intervals
from hcm_monitor.model.folder import Stored
from hcm_monitor.profile import ByContext, Profile, fold
from hcm_monitor.storage.folders import read_json, write_json
from hcm_monitor.table.columns import context_columns
from hcm_monitor.table.quality import Quality


@dataclass(frozen=True)
class Outcome:
    """What the thresholds would have done to the measured calibration wafers."""

    flagged_share: float  # uncertain or unfamiliar
    flagged_error_share: float | None  # chance would catch the flagged share
    unflagged_over_tolerance: float | None


@dataclass(frozen=True)
class Calibrated:
    """One measurement."""

    threshold: float | None  # on u, for the wafers that have no tolerance
    sigma_floor: float
    temperature: float
    site_factors: list[float]
    u_floor: float
    error_ratio: float  # error over u, beyond which a wafer is mispredicted
    level_spread: float  # of a wafer's mean residual, in sigmas
    lot_share: float  # of that variance, the part that a lot's wafers share
    quality: Quality
    outcome: Outcome | None
    points: dict[str, list[float]]  # u and error of some calibration wafers, for charts

    @property
    def intervals(self) -> Intervals:
        return Intervals(self.sigma_floor, self.temperature, np.array(self.site_factors))


@dataclass(frozen=True)
class Calibration:
    weights_hash: str
    calibrated_at: str
    source: str  # "training" or "logs"
    profile: Profile  # with the command line's options applied
    base_profile: Profile  # without them: where the next calibration starts
    lots: int
    wafers: int
    percentile: float
    novelty_limit: float
    measurements: dict[str, Calibrated]
    chance_rate: float  # the share of healthy lots that the percentile flags
    flagged_lots: int  # calibration lots that would be uncertain or unfamiliar, tolerances included
    setting_lots: list[dict[str, Any]]  # those with the highest scores
    excluded_lots: list[str]
    notes: list[str]


_ADAPTER = TypeAdapter(Calibration)


def as_plain(calibration: Calibration) -> dict[str, Any]:
    return dict(_ADAPTER.dump_python(calibration, mode="json"))


def save_calibration(stored: Stored, calibration: Calibration) -> None:
    write_json(stored.folder / "calibration.json", "calibration", as_plain(calibration))


def load_calibration(stored: Stored) -> Calibration:
    path, remedy = stored.folder / "calibration.json", f"Run `hcm-monitor calibrate --model {stored.folder}`."
    if not path.is_file():
        raise HcmError("This model is not calibrated.", remedy, stored.folder)
    try:
        calibration = _ADAPTER.validate_python(read_json(path, "calibration"))
    except ValidationError:
        raise HcmError("This file is damaged.", remedy, path) from None
    if calibration.weights_hash != stored.weights_hash:
        raise HcmError("This calibration belongs to other weights.", remedy, path)
    return calibration


def per_wafer(setting: Any, table: pl.DataFrame, profile: Profile, side: str | None = None) -> Floats:
    """A tolerance, or one `side` of a spec, for each wafer; NaN where there is none."""

    def number(value: Any) -> float:
        value = value if side is None or value is None else getattr(value, side)
        return np.nan if value is None else float(value)

    if not isinstance(setting, ByContext):
        return np.full(table.height, number(setting))
    column = next(ours for name, ours in context_columns(profile).items() if fold(name) == fold(setting.by))
    values = {key: number(value) for key, value in setting.values.items()}
    found = table.get_column(column).replace_strict(
        values, default=number(setting.default), return_dtype=pl.Float64
    )
    return found.to_numpy()


def spec_limits(table: pl.DataFrame, profile: Profile, name: str) -> tuple[Floats, Floats]:
    """Each wafer's lower and upper limit, as (wafers, 1) to compare with its sites."""
    spec = profile.measurements[name].spec
    return per_wafer(spec, table, profile, "lower")[:, None], per_wafer(spec, table, profile, "upper")[
        :, None
    ]


def thresholds(table: pl.DataFrame, profile: Profile, name: str, percentile_limit: float | None) -> Floats:
    """Each wafer's threshold on u: its tolerance, or else the percentile's limit."""
    tolerance = per_wafer(profile.measurements[name].tolerance, table, profile)
    return np.where(np.isnan(tolerance), percentile_limit or np.inf, tolerance)
