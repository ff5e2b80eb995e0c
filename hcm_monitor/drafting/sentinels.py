"""Which values in the samples seem to mean "no reading"."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

_NEGATIVE = (-999999, -99999, -32768, -9999, -999.99, -999.9, -999, -99)
_POSITIVE = (999, 999.9, 9999, 32767, 65535, 99999, 999999)
CUSTOMARY = _NEGATIVE + _POSITIVE
SAME_VALUE = 1e-3  # allows for a column stored as float32
FAR_SPREADS = 3  # a sentinel is more than this many interquartile ranges from every reading
SHARED_BELOW = -99  # the other sentinels could well be readings in some column

# Any other value is only suggested, if it recurs exactly and far from readings that vary.
MIN_RECURRENCES = 3
MIN_RECURRING_SHARE = 0.01
MIN_DISTINCT_READINGS = 4


@dataclass(frozen=True)
class Placeholder:
    values: list[float]
    share: float  # of the column's cells that are filled
    usual: float  # the median of the others


def find_sentinels(numbers: Mapping[str, pl.Series]) -> dict[str, list[float]]:
    """The profile's `missing`. A sentinel goes under "*" if no column could have it as a reading."""
    by_column = {}
    plausible_somewhere: set[float] = set()
    for name, column in numbers.items():
        by_column[name], plausible = _judge_column(column.drop_nulls().to_numpy())
        plausible_somewhere.update(plausible)

    found = {sentinel for sentinels in by_column.values() for sentinel in sentinels}
    shared = sorted(sentinel for sentinel in found - plausible_somewhere if sentinel < SHARED_BELOW)
    missing = {"*": shared}
    for name, sentinels in by_column.items():
        if sentinels:
            missing[name] = [sentinel for sentinel in sentinels if sentinel not in shared]
    return {name: sentinels for name, sentinels in missing.items() if sentinels}


def find_placeholders(
    numbers: Mapping[str, pl.Series], missing: Mapping[str, list[float]]
) -> dict[str, Placeholder]:
    """By column, apart from what is in `missing` already."""
    found = {}
    for name, column in numbers.items():
        filled = column.drop_nulls().to_numpy()
        values = filled
        for sentinel in (*missing.get("*", []), *missing.get(name, [])):
            values = values[np.abs(values - sentinel) >= SAME_VALUE]
        if recurring := _recurring_far_values(values):
            is_placeholder = np.isin(values, recurring)
            usual = float(np.median(values[~is_placeholder]))
            found[name] = Placeholder(recurring, share=is_placeholder.sum() / len(filled), usual=usual)
    return found


def _recurring_far_values(values: NDArray[np.float64]) -> list[float]:
    """The spread is that of the distinct values, so it holds however many cells are placeholders."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) <= MIN_DISTINCT_READINGS:
        return []
    lower_quartile, upper_quartile = np.percentile(distinct, [25, 75])
    far = FAR_SPREADS * (upper_quartile - lower_quartile)
    is_outside = (distinct < lower_quartile - far) | (distinct > upper_quartile + far)
    recurs = counts >= max(MIN_RECURRENCES, MIN_RECURRING_SHARE * len(values))
    readings = distinct[~(is_outside & recurs)]
    # Among the readings of a rare product, a value has neighbours.
    return [
        float(value) for value in distinct[is_outside & recurs] if np.abs(readings - value).min() > far / 2
    ]


def _judge_column(values: NDArray[np.float64]) -> tuple[list[float], list[float]]:
    """The customary values that occur far from the column's readings, and those that could be readings."""
    if not len(values):
        return [], []
    in_range = [value for value in CUSTOMARY if values.min() - 1 < value < values.max() + 1]
    if not in_range:
        return [], []
    occurs = {value: np.abs(values - value) < SAME_VALUE for value in in_range}
    readings = values[~np.any(list(occurs.values()), axis=0)]
    if not len(readings):
        return [], []

    upper_quartile, lower_quartile = np.percentile(readings, [75, 25])
    far = FAR_SPREADS * (upper_quartile - lower_quartile)
    sentinels = []
    plausible = []
    for value in in_range:
        distance = max(readings.min() - value, value - readings.max())  # negative among the readings
        if distance <= far:
            plausible.append(value)
        elif occurs[value].any():
            sentinels.append(value)
    return sentinels, plausible
