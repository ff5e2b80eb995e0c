"""The inputs that a lot's wafers name as unusual, or as raising u, in words."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NotRequired, TypedDict

from hcm_monitor.logs.column_roles import unit_of_input
from hcm_monitor.profile import Profile
from hcm_monitor.reporting.display import rounded

_MOST_HINTS = 3
_IN_RANGE = "in range, but at odds with other inputs"


class Reading(TypedDict):
    """An entry of a wafer's `unusual_inputs` or `raises_u`, as polars gives it."""

    input: str
    value: float | None
    low: float | None
    high: float | None
    sigmas: NotRequired[float | None]  # in `unusual_inputs`
    measurement: NotRequired[str]  # these two in `raises_u`
    factor: NotRequired[float]


@dataclass(frozen=True, kw_only=True)
class InputHint:
    input: str
    wafers: int
    value: str
    usual: str
    remark: str

    @property
    def is_in_range(self) -> bool:
        return self.remark == _IN_RANGE


def commonest_hints(by_wafer: list[list[Reading] | None], profile: Profile) -> list[InputHint]:
    """The inputs named most often and earliest over a lot's wafers, each on its median wafer."""
    readings = defaultdict(list)
    votes = defaultdict[str, float](float)
    for named in by_wafer:
        for place, reading in enumerate(named or [], start=1):
            readings[reading["input"]].append(reading)
            votes[reading["input"]] += 1 / place
    commonest = sorted(votes, key=lambda name: -votes[name])
    return [_hint(readings[name], unit_of_input(profile, name)) for name in commonest[:_MOST_HINTS]]


def _hint(readings: list[Reading], unit: str) -> InputHint:
    by_size = sorted(readings, key=lambda reading: reading.get("factor") or reading.get("sigmas") or 0)
    typical = by_size[len(by_size) // 2]
    low = typical["low"]
    high = typical["high"]
    noise = 0 if low is None or high is None else (high - low) / 5  # the range is about five sigmas
    usual_from = rounded(low, noise)
    usual_to = rounded(high, noise)
    usual = usual_from if usual_from == usual_to else f"{usual_from} to {usual_to}"
    return InputHint(
        input=typical["input"],
        wafers=len(readings),
        value="no reading" if typical["value"] is None else rounded(typical["value"], noise, unit),
        usual=usual if low is None else f"{usual} {unit}".rstrip(),
        remark=_remark(typical),
    )


def _remark(reading: Reading) -> str:
    if "factor" in reading:
        return f"u(x) of {reading['measurement']} × {reading['factor']:.1f}"
    value = reading["value"]
    if value is None or reading["low"] is None or reading["high"] is None or reading["sigmas"] is None:
        return "never changed in training"
    if value > reading["high"]:
        return "above its usual range"
    return "below its usual range" if value < reading["low"] else _IN_RANGE
