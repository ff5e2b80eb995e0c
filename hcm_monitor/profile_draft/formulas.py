"""Searches for a few columns from which a result can be worked out to its last digit. On bare arrays.

A process has noise, so even the best of honest inputs leave more than rounding unexplained. A high R² alone
proves nothing: over products of different thickness, the incoming thickness explains nearly everything.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

MIN_ROWS = 20  # with fewer, some weighted sum fits by chance
ROWS_PER_COLUMN = 4  # of a fit, for the same reason
MAX_SEARCHED = 1000  # neighbouring columns, since the search takes their number squared
MIN_GAIN = 0.1  # of what is unexplained; the mean of 49 sites gains more with each pair
COLLINEAR = 1e-9  # a column with less of its variance left adds nothing
MAX_IN_RATIO = 4  # columns, as in (highest - lowest) / (2 * mean)
MAX_UNEXPLAINED_BY_A_SUM = 0.3  # where a ratio or a product is worth trying

MAX_DECIMALS = 6
FLOAT32_STEP = 2e-7  # of a number's size
ROUNDING_SLACK = 3  # over the root of the rows: the share by which a variance may be too high by chance
KEPT_SHARE = 0.95  # of the rows; the others may have been mistyped or measured again

# Of the result's variance. Coarse rounding can hide a process's noise, but seldom with plain weights.
MAX_UNEXPLAINED_IF_PLAIN = 0.05
MAX_UNEXPLAINED = 1e-4
PLAIN_RATIOS = (1, 2, 5, 10)  # of two weights, apart from powers of ten: halves and changes of unit
PLAIN_WITHIN = 0.04

MIN_SITES = 3
SAME_LEVEL_SPREADS = 3  # the medians of neighbouring sites are within so many standard deviations

PROBES = 3  # rows on which every pair is tried; a pair must fit two, as one may have been mistyped
MIN_STEPS_IN_SPREAD = 5  # a result that is rounded more coarsely fits some pair by chance
MAX_SHARE_ALIKE = 0.5  # of the rows; likewise a result that mostly has one value
PAIR_FORMULAS: tuple[Callable[[Floats, Floats], Floats], ...] = (
    np.maximum,
    np.minimum,
    lambda one, other: np.abs(one - other),
    lambda one, other: np.abs(one) + np.abs(other),  # as warp is of the two largest deviations
    lambda one, other: np.maximum(np.abs(one), np.abs(other)),
    np.hypot,  # as a misalignment is of its two axes
    lambda one, other: 100 * np.abs(one - other) / (np.abs(one + other) + 1e-30),  # non-uniformity in %
)


@dataclass(frozen=True)
class Rounded:
    """Numbers, and the step to which they are rounded."""

    values: Floats  # (rows,)
    step: float


def find_terms(result: Rounded, columns: Floats, names: Sequence[str]) -> list[str]:
    """Name the columns that give the result by some formula, if any do. `columns` has no gaps."""
    terms = _find_sum(result, columns) or _find_pair(result, columns)
    if not 0 < len(terms) < MIN_SITES:  # a few sites may give the result, yet all of them give it away
        terms = _find_sites(result, columns, names) or terms
    return [names[position] for position in terms]


def rounding_step(values: Floats) -> float:
    finest = FLOAT32_STEP * float(np.abs(values).max())
    for decimals in range(MAX_DECIMALS + 1):
        if np.abs(values - values.round(decimals)).max() <= finest:
            return max(10.0**-decimals, finest)
    return finest


def site_statistics(sites: Floats) -> dict[str, Floats]:
    """Compute what a gauge may report beside its sites: (wafers, sites) to (wafers,) each."""
    mean = sites.mean(axis=1)
    deviation = sites.std(axis=1)
    span = np.ptp(sites, axis=1)
    level = np.where(mean == 0, 1, np.abs(mean))
    return {
        "mean": mean,
        "median": np.median(sites, axis=1),
        "range": span,
        "deviation": deviation,
        "minimum": sites.min(axis=1),
        "maximum": sites.max(axis=1),
        "relative range": span / level,
        "relative deviation": deviation / level,
    }


def standardised(columns: Floats) -> Floats:
    """Centre each column and give it length 1, so that dot products are correlations. A constant gives 0."""
    centred = columns - columns.mean(axis=0)
    return np.asarray(centred / np.maximum(np.linalg.norm(centred, axis=0), np.finfo(float).tiny))


def _find_sum(result: Rounded, columns: Floats) -> list[int]:
    """Find columns whose weighted sum, product or ratio is the result."""
    if len(columns) < MIN_ROWS:
        return []
    for start in range(0, columns.shape[1], MAX_SEARCHED):
        if terms := _stepwise_search(result, columns[:, start : start + MAX_SEARCHED]):
            return [start + term for term in terms]
    return []


def _stepwise_search(result: Rounded, columns: Floats) -> list[int]:
    """Add columns two at a time, since neither a maximum nor a minimum need follow their difference."""
    rows, width = columns.shape
    unit = standardised(np.column_stack([columns, result.values]))
    left = unit.T @ unit  # (width + 1, width + 1): the covariances that the chosen columns leave
    by_chance = 2 * math.log(width * width + 1)  # the evidence that the best of so many pairs has anyway

    chosen: dict[int, Rounded] = {}
    while len(chosen) < min(width, rows // ROWS_PER_COLUMN):
        is_first_pair = not chosen
        before = left[-1, -1]
        for position in _best_pair(left):
            if left[position, position] > COLLINEAR:
                left = left - np.outer(left[position], left[position]) / left[position, position]
                chosen[position] = _as_term(columns[:, position], result)
        after = max(left[-1, -1], np.finfo(float).tiny)
        gains_little = after > (1 - MIN_GAIN) * before or rows * math.log(before / after) < by_chance
        if gains_little and not is_first_pair:  # the first pair may need a third column to show anything
            break
        most = MAX_UNEXPLAINED_BY_A_SUM if len(chosen) <= MAX_IN_RATIO else MAX_UNEXPLAINED_IF_PLAIN
        if after < most and (terms := _needed_terms(result, chosen)):
            return terms
    return []


def _best_pair(left: Floats) -> tuple[int, int]:
    """Find the two columns that explain most of what is left: the same one twice, if no other is of use."""
    variances = np.diag(left)[:-1]
    usable = variances > COLLINEAR
    scales = usable / np.sqrt(np.where(usable, variances, 1))
    with_result = left[-1, :-1] * scales
    between = left[:-1, :-1] * scales[:, None] * scales
    unshared = 1 - between**2
    second_gain = (with_result - between * with_result[:, None]) ** 2 / np.maximum(unshared, COLLINEAR)
    gains = with_result[:, None] ** 2 + np.where(unshared > COLLINEAR, second_gain, 0)
    first, second = np.unravel_index(gains.argmax(), gains.shape)
    return int(first), int(second)


def _as_term(values: Floats, result: Rounded) -> Rounded:
    """Find a column's rounding. Whole numbers beside a finer result are exact settings, such as minutes."""
    step = rounding_step(values)
    return Rounded(values, min(step, result.step) if step == 1 else step)


def _needed_terms(result: Rounded, chosen: dict[int, Rounded]) -> list[int]:
    """Pick those of the chosen columns that it takes to give the result, if they do."""
    # A column that came along as half of a pair has no plain weight, so each is tried without.
    needed = dict(chosen)
    for position in chosen:
        others = [term for other, term in needed.items() if other != position]
        if others and _is_sum_or_ratio(result, others):
            del needed[position]
    is_exact = len(needed) < len(chosen) or _is_sum_or_ratio(result, list(needed.values()))
    return sorted(needed) if is_exact else []


def _is_sum_or_ratio(result: Rounded, terms: list[Rounded]) -> bool:
    if _is_exact(result, terms):
        return True
    if not 1 < len(terms) <= MAX_IN_RATIO:
        return False
    for term in terms:
        if not (term.values > 0).all():
            continue
        others = [other for other in terms if other is not term]
        inverse = Rounded(1 / term.values, term.step / float(np.mean(term.values**2)))
        if _is_exact(result, others, scale=term) or _is_exact(result, others, scale=inverse):
            return True
    return False


def _is_exact(result: Rounded, terms: Sequence[Rounded], scale: Rounded | None = None) -> bool:
    """Test whether only rounding parts the result from a weighted sum: times `scale`, or plus a constant."""
    ones = np.ones_like(result.values)
    factor = scale.values if scale else ones
    design = np.column_stack([term.values * factor for term in terms])
    if scale is None:
        design = np.column_stack([design - design.mean(axis=0), ones])
    weights = np.linalg.lstsq(design, result.values)[0]
    errors = np.abs(result.values - design @ weights)
    kept = errors <= np.quantile(errors, KEPT_SHARE)
    weights = np.linalg.lstsq(design[kept], result.values[kept])[0]
    unexplained = np.mean((result.values - design @ weights)[kept] ** 2)

    term_weights = weights[: len(terms)] * np.sqrt(np.mean(factor**2))
    steps = [result.step, *(term_weights * [term.step for term in terms])]
    if scale:
        steps.append(scale.step * np.sqrt(np.mean((result.values / factor) ** 2)))
    from_rounding = np.sum(np.square(steps)) / 12  # the variance of an even spread over one step
    slack = 1 + ROUNDING_SLACK / math.sqrt(len(ones))
    most = MAX_UNEXPLAINED_IF_PLAIN if _are_plain(term_weights) else MAX_UNEXPLAINED
    return bool(unexplained < min(slack * from_rounding, most * result.values.var()))


def _are_plain(weights: Floats) -> bool:
    if not weights.all():
        return False
    leading_digits = 10 ** (np.log10(np.abs(weights / weights[0])) % 1)
    distances = np.abs(leading_digits[:, None] / PLAIN_RATIOS - 1)  # (weights, ratios)
    return bool((distances.min(axis=1) < PLAIN_WITHIN).all())


def _find_pair(result: Rounded, columns: Floats) -> list[int]:
    """Find two columns, or one if it takes no more, that give the result by one of `PAIR_FORMULAS`."""
    values = result.values
    _, counts = np.unique(values, return_counts=True)
    coarsest = values.std() / MIN_STEPS_IN_SPREAD
    if coarsest < result.step or counts.max() > MAX_SHARE_ALIKE * len(values):
        return []
    steps = np.array([_as_term(column, result).step for column in columns.T[:MAX_SEARCHED]])
    firsts, seconds = np.triu_indices(len(steps))
    tolerances = np.minimum(coarsest, (result.step + steps[firsts] + steps[seconds]) / 2)  # (pairs,)

    probes = np.linspace(0, len(values) - 1, PROBES, dtype=int)
    found = []
    for formula in PAIR_FORMULAS:
        probed = formula(columns[probes][:, firsts], columns[probes][:, seconds])  # (probes, pairs)
        fits = np.abs(probed - values[probes, None]) <= tolerances
        for pair in np.flatnonzero(fits.sum(axis=0) >= PROBES - 1):
            errors = np.abs(formula(columns[:, firsts[pair]], columns[:, seconds[pair]]) - values)
            if np.mean(errors <= tolerances[pair]) >= KEPT_SHARE:
                found.append(sorted({int(firsts[pair]), int(seconds[pair])}))
    return min(found, key=len, default=[])


def _find_sites(result: Rounded, columns: Floats, names: Sequence[str]) -> list[int]:
    """Find columns that are sites, with the result as their range or another statistic.

    Sites have names that differ only in their digits, or numbers at one level.
    """
    if len(columns) < MIN_ROWS:
        return []
    by_name = defaultdict(list)
    for position, name in enumerate(names):
        by_name[re.sub(r"-?\d+", "0", name)].append(position)
    medians = np.median(columns, axis=0)
    order = np.argsort(medians)
    spreads = columns.std(axis=0)[order]
    apart = np.diff(medians[order]) > SAME_LEVEL_SPREADS * np.minimum(spreads[:-1], spreads[1:])
    by_level = [sorted(level.tolist()) for level in np.split(order, np.flatnonzero(apart) + 1)]

    for group in (*by_name.values(), *by_level):
        if len(group) < MIN_SITES:
            continue
        sites = columns[:, group]
        step = np.sqrt(2) * rounding_step(sites)  # a range has the rounding of two sites
        for label, values in site_statistics(sites).items():
            own_step = step / np.abs(sites).mean() if label.startswith("relative") else step
            if _is_exact(result, [Rounded(values, own_step)]):
                return group
    return []
