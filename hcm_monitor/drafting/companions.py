"""Figures that a gauge reports beside a result, such as a mean or a deviation, and that give no formula."""

from collections.abc import Collection, Mapping, Sequence
from itertools import permutations

import numpy as np

from hcm_monitor.drafting import vocabulary
from hcm_monitor.drafting.exact_fits import MIN_ROWS, Floats
from hcm_monitor.logs import Wafers

MAX_WAFERS = 1000  # plenty to see a rule that every wafer keeps
MAX_RESULTS = 6  # more are sites, whose figures are found as leaks
FOLLOWS = 0.5  # a correlation; limits and settings that merely enclose a result have less
NEARLY_ALWAYS = 0.98  # of the wafers; the others may have been mistyped
UNEVEN = 0.1  # of its mean; the gap between a wafer's mean and its extreme varies more
LOPSIDED = 2  # on average, a mean is less than this many times as far from one extreme as from the other
MAX_DEVIATION_IN_RANGE = 0.71  # that of two sites; more sites have less
MIN_DEVIATION_IN_RANGE = 0.1  # that of 200 sites of which two stand out


def find_companions(
    wafers: Wafers, inputs: Sequence[str], *, targets: Sequence[str], leaks: Collection[str]
) -> set[str]:
    """`targets` are the columns of numbers to predict."""
    found = _named_alike(inputs, [*targets, *leaks])
    if not targets:
        return found
    measured = wafers.take(np.flatnonzero(wafers.has_any(targets))[:MAX_WAFERS])
    readings = dict(zip(inputs, measured.numbers(inputs).T, strict=True))
    results = list(measured.numbers([*targets, *leaks]).T)
    if len(results) > MAX_RESULTS:
        return found
    for result in results:
        found |= _extremes_around(result, readings)
    for highest, lowest in permutations(results, 2):
        if _nearly_always(highest - lowest):
            found |= {name for name, values in readings.items() if _is_figure_within(values, lowest, highest)}
    return found


def _named_alike(inputs: Sequence[str], results: Sequence[str]) -> set[str]:
    """`width_max` beside `width` or `width_mean`, and `StDev` beside `Max`."""
    subjects = {vocabulary.without_statistic(name) for name in results}
    figures = [name for name in inputs if vocabulary.STATISTIC.fits(name)]
    return {name for name in figures if vocabulary.without_statistic(name) in subjects}


def _extremes_around(result: Floats, readings: Mapping[str, Floats]) -> set[str]:
    """It takes both, since an incoming thickness is always above the final one too."""
    close = {name: values for name, values in readings.items() if _follows(values, result)}
    above = {name for name, values in close.items() if _is_uneven_gap(values - result)}
    below = {name for name, values in close.items() if _is_uneven_gap(result - values)}
    gaps = {name: float(np.nanmean(np.abs(close[name] - result))) for name in above | below}
    alike = [
        (high, low) for high in above for low in below if 1 / LOPSIDED < gaps[high] / gaps[low] < LOPSIDED
    ]
    return {name for pair in alike for name in pair}


def _is_uneven_gap(gap: Floats) -> bool:
    return _nearly_always(gap) and bool(np.nanstd(gap) > UNEVEN * np.nanmean(gap) > 0)


def _is_figure_within(values: Floats, lowest: Floats, highest: Floats) -> bool:
    """Whether it keeps to what a mean or a deviation of readings between the two must."""
    span = highest - lowest
    if _nearly_always(np.minimum(values - lowest, highest - values)):
        return _follows(values, lowest + span / 2)
    room = np.minimum(values - MIN_DEVIATION_IN_RANGE * span, MAX_DEVIATION_IN_RANGE * span - values)
    return _nearly_always(room) and _follows(values, span)


def _nearly_always(margin: Floats) -> bool:
    """Whether the margin is not negative."""
    present = margin[np.isfinite(margin)]
    return len(present) >= MIN_ROWS and bool(np.mean(present >= 0) >= NEARLY_ALWAYS)


def _follows(values: Floats, other: Floats) -> bool:
    present = np.isfinite(values) & np.isfinite(other)
    if present.sum() < MIN_ROWS or not (values[present].std() and other[present].std()):
        return False
    return bool(np.corrcoef(values[present], other[present])[0, 1] > FOLLOWS)
