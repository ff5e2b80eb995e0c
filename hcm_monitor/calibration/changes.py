"""What a calibration changes, in words, and who made it."""

import json
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from itertools import pairwise

from pydantic_core import to_jsonable_python

from hcm_monitor.calibration.keys import Rule, settings_of
from hcm_monitor.calibration.record import Calibration, Revision
from hcm_monitor.profile import Profile
from hcm_monitor.profile.words import setting_in_words, whole_spec
from hcm_monitor.wording import amount, ppm

_KEPT_REVISIONS = 20  # the last, and as many that changed a spec. A history copies them on its next run
_SPEC = "spec of "
_TOLD_OTHERWISE = ("spec", "zones", "tolerance", "sites", "route", "calibration", "sampling")


@dataclass(frozen=True)
class Change:
    setting: str
    old: str
    new: str

    @property
    def is_spec(self) -> bool:
        return self.setting.startswith(_SPEC)


def settings_in(profile: Profile) -> dict[str, str]:
    """All that `calibrate` may change without training, but for the sites' coordinates."""
    settings = {}
    for name, measurement in profile.measurements.items():
        settings[_SPEC + name] = whole_spec(measurement)
        settings[f"tolerance of {name}"] = setting_in_words(
            measurement.tolerance, measurement.unit, most=None
        )
        for zone, area in measurement.zones.items():
            settings[f"zone {zone} of {name}"] = area.model_dump_json(exclude={"spec"}, exclude_defaults=True)
    for section in ("route", "calibration"):
        settings |= {f"{section}.{key}": _plain(value) for key, value in getattr(profile, section)}
    if escapes := profile.sampling.escapes:
        settings["sampling.escapes"] = ppm(1e6 * escapes)
    for key, setting in settings_of(profile).items():
        if setting.rule is Rule.TAKEN and key[-1] not in _TOLD_OTHERWISE:
            settings[".".join(key)] = _plain(setting.value)
    return settings


def _plain(value: object) -> str:
    if value is None or isinstance(value, str | float | timedelta):
        return "none" if value is None else str(value).removesuffix(", 0:00:00")
    return json.dumps(to_jsonable_python(value), ensure_ascii=False)


def _settings_with_limits(calibration: Calibration) -> dict[str, str]:
    settings = settings_in(calibration.profile)
    for name, limits in calibration.measurements.items():
        settings[f"limit on u of {name}"] = amount(
            limits.threshold, calibration.profile.measurements[name].unit
        )
    settings["limit on novelty"] = amount(calibration.novelty_limit)
    settings["lots left out"] = ", ".join(calibration.excluded_lots) or "none"
    return settings


def revisions_of(calibration: Calibration) -> list[Revision]:
    """Its forerunners and itself. An earlier release kept neither them nor an author."""
    return calibration.revisions or [
        Revision(at=calibration.calibrated_at, settings=_settings_with_limits(calibration))
    ]


def signed(calibration: Calibration, before: Calibration | None, by: str = "", note: str = "") -> Calibration:
    own = Revision(
        at=datetime.now(UTC).isoformat(), by=by, note=note, settings=_settings_with_limits(calibration)
    )
    revisions = [*(revisions_of(before) if before else []), own]
    of_specs = [
        new
        for old, new in pairwise(revisions)
        if any(each.is_spec for each in changes_between(old.settings, new.settings))
    ]
    wanted = [revisions[0], *of_specs[-_KEPT_REVISIONS:], *revisions[-_KEPT_REVISIONS:]]
    return replace(calibration, revisions=[each for each in revisions if each in wanted])


def changes_between(old: dict[str, str], new: dict[str, str]) -> list[Change]:
    """The specs first."""
    changes = [Change(name, old.get(name, ""), new.get(name, "")) for name in {**new, **old}]
    return sorted((each for each in changes if each.old != each.new), key=lambda each: not each.is_spec)
