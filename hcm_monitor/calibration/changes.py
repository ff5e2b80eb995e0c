"""Which keys of a profile may change after training, and the record of what each calibration changed."""

import json
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from enum import Enum, auto
from itertools import pairwise
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from hcm_monitor.calibration.record import Calibration, Revision
from hcm_monitor.profile import Profile, fold
from hcm_monitor.profile.measurement import DERIVATIONS, setting_in_words, whole_spec
from hcm_monitor.wording import amount, ppm

Key = tuple[str, ...]  # such as ("measurements", "bow", "spec")


class Rule(Enum):
    TAKEN = auto()  # the network does not depend on it
    FIXED = auto()  # it must be as in training
    FIXED_IF_GIVEN = auto()  # it only steers training, so a profile may leave it out
    NOTED = auto()  # it may differ, and the user is told that this changes nothing


# A rule for a section holds for every key in it. A test asks for the rule of each new key.
RULES = {
    "name": Rule.TAKEN,
    "files": Rule.TAKEN,
    "aliases": Rule.TAKEN,
    "missing": Rule.TAKEN,
    "units": Rule.TAKEN,
    "route": Rule.TAKEN,
    "calibration": Rule.TAKEN,
    "sampling": Rule.TAKEN,
    "long.max_offset": Rule.TAKEN,
    "columns.join": Rule.TAKEN,
    "columns.gauge": Rule.TAKEN,
    "columns.measured_at": Rule.TAKEN,
    "measurements.unit": Rule.TAKEN,
    "measurements.spec": Rule.TAKEN,
    "measurements.tolerance": Rule.TAKEN,
    "measurements.minimum": Rule.TAKEN,
    "measurements.sites": Rule.TAKEN,
    "measurements.zones": Rule.TAKEN,
    "inputs": Rule.FIXED,
    "derived": Rule.FIXED,
    "traces": Rule.FIXED,
    "maps": Rule.FIXED,
    "long.sites": Rule.FIXED,
    "long.parameters": Rule.FIXED,
    "long.repeats": Rule.FIXED,
    "columns.lot": Rule.FIXED,
    "columns.wafer": Rule.FIXED,
    "columns.time": Rule.FIXED,
    "columns.context": Rule.FIXED,
    "columns.batch": Rule.FIXED,
    "measurements.columns": Rule.FIXED,
    "measurements.map": Rule.FIXED,
    "measurements.figure": Rule.FIXED,
    "measurements.sfqr": Rule.FIXED,
    "measurements.kind": Rule.FIXED,
    **{f"measurements.{key}": Rule.FIXED for key in DERIVATIONS},
    "measurements.origin": Rule.FIXED,
    "earlier_metrology.delay": Rule.NOTED,
    "earlier_metrology.share": Rule.NOTED,
    "training.loss": Rule.FIXED_IF_GIVEN,
    "training.power": Rule.FIXED_IF_GIVEN,
    "training.lambda_norm": Rule.FIXED_IF_GIVEN,
    "training.mixup": Rule.FIXED_IF_GIVEN,
    "training.width": Rule.FIXED_IF_GIVEN,
    "training.depth": Rule.FIXED_IF_GIVEN,
    "training.seed": Rule.NOTED,  # --seed overrides it
    "training.steps": Rule.NOTED,
}
_SPLIT_SECTIONS = ("columns", "long", "training", "earlier_metrology")  # their keys have a rule each
_WORDED_APART = ("spec", "zones", "tolerance", "sites", "route", "calibration", "sampling")
_SPEC = "spec of "
_KEPT_REVISIONS = 20  # the last, and as many that changed a spec. A history copies them on its next run


@dataclass(frozen=True)
class Setting:
    rule: Rule
    value: Any
    is_given: bool  # or else the value is the default


def settings_of(profile: Profile) -> dict[Key, Setting]:
    """List every key of the profile. Raises KeyError for one that has no rule."""
    settings = {}

    def add(section: BaseModel, place: Key) -> None:
        for key, value in section:
            if key == "measurements":
                for name, measurement in value.items():
                    add(measurement, (key, name))
            elif not place and key in _SPLIT_SECTIONS:
                add(value, (key,))
            else:
                rule = RULES[f"{place[0]}.{key}" if place else key]
                settings[(*place, key)] = Setting(rule, value, is_given=key in section.model_fields_set)

    add(profile, ())
    return settings


def first_difference(key: Key, trained: Any, given: Any) -> Key | None:
    """Find the innermost key under `key` whose meaning differs."""
    trained = _meaning(key, trained)
    given = _meaning(key, given)
    if trained == given:
        return None
    while isinstance(trained, dict) and isinstance(given, dict):
        inner = next(name for name in trained | given if trained.get(name) != given.get(name))
        key = (*key, inner)
        trained = trained.get(inner)
        given = given.get(inner)
    return key


def _meaning(key: Key, value: Any) -> Any:
    """Reduce a value to plain data, dropping the spelling and order of names where they do not count."""
    is_of_values = key[0] == "derived" and key[2:3] == ("groups",)  # these are no column names
    spelled = str if is_of_values else fold
    if isinstance(value, BaseModel):
        value = dict(value)
    if isinstance(value, dict):
        return {spelled(name): _meaning((*key, name), inner) for name, inner in value.items()}
    if isinstance(value, tuple):
        members = [_meaning(key, member) for member in value]
        return members if _is_ordered(key) else set(members)
    return spelled(value) if isinstance(value, str) else value


def _is_ordered(key: Key) -> bool:
    """A wafer's id is joined in the order of its columns, origins go with the sites, and a sign matters."""
    if key in (("columns", "wafer"), ("columns", "time")):
        return True
    return key[-2:] == ("origin", "column") or key[-1] == "difference_of"


@dataclass(frozen=True)
class Change:
    setting: str
    old: str
    new: str

    @property
    def is_spec(self) -> bool:
        return self.setting.startswith(_SPEC)


def settings_in(profile: Profile) -> dict[str, str]:
    """Describe all that `calibrate` may change without training, but for the sites' coordinates."""
    settings = {}
    for name, measurement in profile.measurements.items():
        settings[_SPEC + name] = whole_spec(measurement)
        tolerance = setting_in_words(measurement.tolerance, measurement.unit, most=None)
        settings[f"tolerance of {name}"] = tolerance
        for zone, area in measurement.zones.items():
            settings[f"zone {zone} of {name}"] = area.model_dump_json(exclude={"spec"}, exclude_defaults=True)
    for section in ("route", "calibration"):
        settings |= {f"{section}.{key}": _plain(value) for key, value in getattr(profile, section)}
    if escapes := profile.sampling.escapes:
        settings["sampling.escapes"] = ppm(1e6 * escapes)
    for key, setting in settings_of(profile).items():
        if setting.rule is Rule.TAKEN and key[-1] not in _WORDED_APART:
            settings[".".join(key)] = _plain(setting.value)
    return settings


def _plain(value: object) -> str:
    if value is None or isinstance(value, str | float | timedelta):
        return "none" if value is None else str(value).removesuffix(", 0:00:00")
    return json.dumps(to_jsonable_python(value), ensure_ascii=False)


def _settings_with_limits(calibration: Calibration) -> dict[str, str]:
    settings = settings_in(calibration.profile)
    for name, limits in calibration.measurements.items():
        unit = calibration.profile.measurements[name].unit
        settings[f"limit on u of {name}"] = amount(limits.threshold, unit)
    settings["limit on novelty"] = amount(calibration.novelty_limit)
    settings["lots left out"] = ", ".join(calibration.excluded_lots) or "none"
    return settings


def revisions_of(calibration: Calibration) -> list[Revision]:
    """List the earlier calibrations and then this one. One that an old release made has no such list."""
    if calibration.revisions:
        return calibration.revisions
    return [Revision(at=calibration.calibrated_at, settings=_settings_with_limits(calibration))]


def signed(calibration: Calibration, before: Calibration | None, by: str = "", note: str = "") -> Calibration:
    """Record who made a calibration and why, after the revisions of the one `before` it."""
    now = datetime.now(UTC).isoformat()
    own = Revision(at=now, by=by, note=note, settings=_settings_with_limits(calibration))
    revisions = [*revisions_of(before), own] if before else [own]
    of_specs = []
    for old, new in pairwise(revisions):
        if any(change.is_spec for change in changes_between(old.settings, new.settings)):
            of_specs.append(new)
    wanted = [revisions[0], *of_specs[-_KEPT_REVISIONS:], *revisions[-_KEPT_REVISIONS:]]
    return replace(calibration, revisions=[each for each in revisions if each in wanted])


def changes_between(old: dict[str, str], new: dict[str, str]) -> list[Change]:
    """List the settings that differ, the specs first."""
    changes = [Change(name, old.get(name, ""), new.get(name, "")) for name in new | old]
    return sorted((each for each in changes if each.old != each.new), key=lambda each: not each.is_spec)
