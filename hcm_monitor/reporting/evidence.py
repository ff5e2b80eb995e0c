"""Why a lot was flagged, in words and in the measurement's units."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from hcm_monitor.profile import Limits, Profile
from hcm_monitor.reporting.display import rounded, setting_in_words, some
from hcm_monitor.reporting.slots import values_of
from hcm_monitor.wording import amount

MOST_HINTS = 3


@dataclass(frozen=True)
class Hint:
    input: str
    wafers: int
    value: str
    usual: str
    remark: str


def _worst(wafers: pl.DataFrame, score: pl.Series) -> dict[str, Any]:
    return wafers.row(score.arg_max() or 0, named=True)


def _spec(wafers: pl.DataFrame, profile: Profile, name: str, noise: float, near: bool) -> str:
    v, unit, sites = values_of(wafers, profile, name), profile.measurements[name].unit, profile.targets(name)
    unmeasured = np.isnan(v.measured)
    value = np.where(unmeasured, v.pred, v.measured)
    beyond = np.where(unmeasured, v.beyond(v.lower, v.upper), -np.inf) if near else v.beyond(value, value)
    if not near and (beyond[~unmeasured] > 0).any():  # a measurement outranks any prediction
        beyond[unmeasured] = -np.inf
    at = np.unravel_index(beyond.argmax(), beyond.shape)
    noise = min(noise, 10 * beyond[at]) if beyond[at] > 0 else noise  # never round it back into the spec
    low, high = (None if np.isnan(side[at[0], 0]) else side[at[0], 0] for side in (v.spec_low, v.spec_high))
    verb = "is predicted at" if unmeasured[at] else "measured"
    text = f"Wafer {wafers['wafer'][int(at[0])]} {verb} {rounded(value[at], noise, unit)}"
    text += f" at {sites[at[1]]}" * (len(sites) > 1)
    if unmeasured[at]:
        text += f" (interval {rounded(v.lower[at], noise)} to {rounded(v.upper[at], noise)})"
    return f"{text}. The spec is {setting_in_words(Limits(lower=low, upper=high), unit)}."


def _mispredicted(wafers: pl.DataFrame, profile: Profile, name: str, noise: float) -> str:
    measurement, sites = profile.measurements[name], profile.targets(name)
    row, unit = _worst(wafers, wafers[f"error_{name}"]), measurement.unit
    measured, pred = row[f"measured_{sites[0]}"], row[f"pred_{sites[0]}"]
    if measurement.kind == "class":
        return f"Wafer {row['wafer']} was {measured}, and {pred} was predicted."
    if len(sites) > 1:
        what = f"is off by {amount(row[f'error_{name}'], unit)}, RMS over its sites"
    else:
        what = f"measured {rounded(measured, noise, unit)} against a predicted {rounded(pred, noise, unit)}"
    return (
        f"Wafer {row['wafer']} {what}. An error over {amount(row[f'max_error_{name}'], unit)} is a surprise."
    )


def _uncertain(wafers: pl.DataFrame, profile: Profile, name: str) -> str:
    row = _worst(wafers, wafers[f"u_{name}"] / wafers[f"threshold_{name}"])
    u, threshold = (amount(row[f"{k}_{name}"], profile.measurements[name].unit) for k in ("u", "threshold"))
    text = f"Wafer {row['wafer']} has u(x) of {u}. The threshold is {threshold}."
    if profile.measurements[name].kind == "class":
        text += f" Its predicted class is {row[f'pred_{profile.targets(name)[0]}']}."
    return text


def notes_of(wafers: pl.DataFrame) -> str:
    return some([note for note, _ in Counter(wafers["note"].drop_nulls()).most_common()], 2)


def _unfamiliar(wafers: pl.DataFrame, limit: float) -> str:
    row, notes = _worst(wafers, wafers["novelty"]), notes_of(wafers)
    far = f"Wafer {row['wafer']} has a novelty of {amount(row['novelty'])}. The limit is {amount(limit)}."
    return f"{notes}. " * bool(notes) + far * bool(row["novelty"] > limit)


def finding(reason: str, wafers: pl.DataFrame, profile: Profile, calibration: dict[str, Any]) -> str:
    """The worst of `wafers`, which all have this reason."""
    kind, _, name = reason.partition(":")
    if kind == "bad_data":
        return f"{some(wafers['wafer'].to_list())}: {notes_of(wafers)}."
    if kind == "unfamiliar":
        return _unfamiliar(wafers, calibration["novelty_limit"])
    if kind == "uncertain":
        return _uncertain(wafers, profile, name)
    noise = calibration["measurements"][name]["quality"]["error"]
    if kind == "mispredicted":
        return _mispredicted(wafers, profile, name, noise)
    return _spec(wafers, profile, name, noise, near=kind == "near_spec")


def _hint(readings: list[dict[str, Any]]) -> Hint:
    ranked = sorted(readings, key=lambda reading: reading.get("factor") or reading.get("sigmas") or 0)
    typical = ranked[len(ranked) // 2]
    value, low, high = typical["value"], typical["low"], typical["high"]
    noise = (high - low) / 5 if None not in (low, high) else 0
    if "factor" in typical:
        remark = f"u(x) of {typical['measurement']} × {typical['factor']:.1f}"
    elif None in (value, low, high) or typical["sigmas"] is None:
        remark = "never changed in training"
    elif low <= value <= high:
        remark = "in range, but at odds with other inputs"
    else:
        remark = "above its usual range" if value > high else "below its usual range"
    usual = " to ".join(dict.fromkeys(rounded(end, noise) for end in (low, high)))
    reading = "no reading" if value is None else rounded(value, noise)
    return Hint(typical["input"], len(readings), reading, usual, remark)


def hints(per_wafer: list[list[dict[str, Any]] | None]) -> list[Hint]:
    """The inputs named most often and earliest over a lot's wafers, each on its median wafer."""
    readings, votes = defaultdict(list), defaultdict[str, float](float)
    for named in per_wafer:
        for place, reading in enumerate(named or [], 1):
            readings[reading["input"]].append(reading)
            votes[reading["input"]] += 1 / place
    return [_hint(readings[name]) for name in sorted(votes, key=lambda name: -votes[name])[:MOST_HINTS]]
