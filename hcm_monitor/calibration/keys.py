"""What becomes of each key of a profile that is given to a trained model."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from pydantic import BaseModel

from hcm_monitor.profile import Profile, fold
from hcm_monitor.profile.measurement import DERIVATIONS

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
    "long.sites": Rule.FIXED,
    "long.parameters": Rule.FIXED,
    "long.repeats": Rule.FIXED,
    "columns.lot": Rule.FIXED,
    "columns.wafer": Rule.FIXED,
    "columns.time": Rule.FIXED,
    "columns.context": Rule.FIXED,
    "measurements.columns": Rule.FIXED,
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


@dataclass(frozen=True)
class Setting:
    rule: Rule
    value: Any
    is_given: bool  # or else the value is the default


def settings_of(profile: Profile) -> dict[Key, Setting]:
    """Every key of the profile. Raises KeyError for one that has no rule."""
    settings: dict[Key, Setting] = {}
    for key, value in profile:
        if key == "measurements":
            for name, measurement in profile.measurements.items():
                settings |= _of_section(measurement, (key, name))
        elif key in _SPLIT_SECTIONS:
            settings |= _of_section(value, (key,))
        else:
            settings[(key,)] = Setting(RULES[key], value, is_given=key in profile.model_fields_set)
    return settings


def _of_section(section: BaseModel, place: Key) -> dict[Key, Setting]:
    return {
        (*place, key): Setting(RULES[f"{place[0]}.{key}"], value, is_given=key in section.model_fields_set)
        for key, value in section
    }


def first_difference(key: Key, trained: Any, given: Any) -> Key | None:
    """The innermost key under `key` whose meaning differs."""
    return _first_difference(key, _meaning(key, trained), _meaning(key, given))


def _first_difference(key: Key, trained: Any, given: Any) -> Key | None:
    if trained == given:
        return None
    if not (isinstance(trained, dict) and isinstance(given, dict)):
        return key
    inner = next(name for name in trained | given if trained.get(name) != given.get(name))
    return _first_difference((*key, inner), trained.get(inner), given.get(inner))


def _meaning(key: Key, value: Any) -> Any:
    """Plain data, without the spelling and order of column names where those do not count."""
    is_of_cells = key[0] == "derived" and key[2:3] == ("groups",)  # these are no column names
    spelled = str if is_of_cells else fold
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
