"""A few columns from which a figure can be worked out to its last digit. On bare arrays.

A process has noise, so the best of honest inputs leave more than rounding unexplained. A high R² alone
proves nothing: over products of different thickness, the incoming thickness explains nearly everything.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

MIN_ROWS = 20  # with fewer, some pair of columns fits by chance
ROWS_PER_COLUMN = 4  # of a fit, for the same reason
MAX_SEARCHED = 1000  # neighbouring columns, since the search takes their number squared
MIN_GAIN = 0.1  # of what is unexplained; the mean of 49 sites gains more with each pair
COLLINEAR = 1e-9  # a column with less of its variance left adds nothing

MAX_DECIMALS = 6
FLOAT32_STEP = 2e-7  # of a number's size
ROUNDING_SLACK = 3  # over the root of the rows: the share by which a variance may be too high by chance
KEPT_SHARE = 0.95  # of the rows; the others may have been mistyped or measured again

# Of the figure's variance. Coarse rounding can hide a process's noise, but seldom with plain weights.
MAX_UNEXPLAINED_IF_PLAIN = 0.05
MAX_UNEXPLAINED = 1e-4
PLAIN_RATIOS = (1, 2, 5, 10)  # of two weights, apart from powers of ten: halves and changes of unit
PLAIN_WITHIN = 0.04

MAX_IN_RATIO = 4  # columns, as in (highest - lowest) / (2 * mean)
MAX_UNEXPLAINED_BY_A_SUM = 0.3  # where a ratio or a product is worth trying


@dataclass(frozen=True)
class Rounded:
    """Numbers, and the step to which they are rounded."""

    values: Floats  # (rows,)
    step: float


def rounding_step(values: Floats) -> float:
    finest = FLOAT32_STEP * float(np.abs(values).max())
    for decimals in range(MAX_DECIMALS + 1):
        if np.abs(values - values.round(decimals)).max() <= finest:
            return max(10.0**-decimals, finest)
    return finest


def find_terms(figure: Rounded, columns: Floats) -> list[int]:
    """The positions of columns whose sum, difference, product or ratio is the figure; or none.

    `columns` is (rows, columns), with no gaps.
    """
    if len(columns) < MIN_ROWS:
        return []
    for start in range(0, columns.shape[1], MAX_SEARCHED):
        if terms := _search(figure, columns[:, start : start + MAX_SEARCHED]):
            return [start + term for term in terms]
    return []


def gives_exactly(figure: Rounded, terms: Sequence[Rounded], scale: Rounded | None = None) -> bool:
    """Whether a weighted sum of the terms is the figure: times `scale`, or else plus a constant."""
    ones = np.ones_like(figure.values)
    factor = scale.values if scale else ones
    design = np.column_stack([term.values * factor for term in terms])
    if scale is None:
        design = np.column_stack([design - design.mean(axis=0), ones])
    weights = np.linalg.lstsq(design, figure.values)[0]
    errors = np.abs(figure.values - design @ weights)
    kept = errors <= np.quantile(errors, KEPT_SHARE)
    weights = np.linalg.lstsq(design[kept], figure.values[kept])[0]
    unexplained = np.mean((figure.values - design @ weights)[kept] ** 2)

    term_weights = weights[: len(terms)] * _root_mean_square(factor)
    steps = [figure.step, *(term_weights * [term.step for term in terms])]
    if scale:
        steps.append(scale.step * _root_mean_square(figure.values / factor))
    from_rounding = np.sum(np.square(steps)) / 12  # the variance of an even spread over one step
    slack = 1 + ROUNDING_SLACK / math.sqrt(len(ones))
    most = MAX_UNEXPLAINED_IF_PLAIN if _are_plain(term_weights) else MAX_UNEXPLAINED
    return bool(unexplained < min(slack * from_rounding, most * figure.values.var()))


def _root_mean_square(values: Floats) -> float:
    return float(np.sqrt(np.mean(values**2)))


def _are_plain(weights: Floats) -> bool:
    if not weights.all():
        return False
    leading_digits = 10 ** (np.log10(np.abs(weights / weights[0])) % 1)
    distances = np.abs(leading_digits[:, None] / PLAIN_RATIOS - 1)  # (weights, ratios)
    return bool((distances.min(axis=1) < PLAIN_WITHIN).all())


def _search(figure: Rounded, columns: Floats) -> list[int]:
    """Takes columns two at a time, since neither a maximum nor a minimum need follow their difference."""
    rows, width = columns.shape
    stacked = np.column_stack([columns, figure.values])
    centred = stacked - stacked.mean(axis=0)
    unit = centred / np.maximum(np.linalg.norm(centred, axis=0), np.finfo(float).tiny)
    left = unit.T @ unit  # (width + 1, width + 1): the covariances that the chosen columns leave
    by_chance = 2 * math.log(width * width + 1)  # the evidence that the best of so many pairs has anyway

    chosen: dict[int, Rounded] = {}
    while len(chosen) < min(width, rows // ROWS_PER_COLUMN):
        is_first_pair = not chosen
        before = left[-1, -1]
        for position in _best_pair(left):
            if left[position, position] > COLLINEAR:
                left = left - np.outer(left[position], left[position]) / left[position, position]
                chosen[position] = as_term(columns[:, position], figure)
        after = max(left[-1, -1], np.finfo(float).tiny)
        gains_little = after > (1 - MIN_GAIN) * before or rows * math.log(before / after) < by_chance
        if gains_little and not is_first_pair:  # the first pair may need a third column to show anything
            break
        if after < MAX_UNEXPLAINED_BY_A_SUM and (terms := _exact_among(figure, chosen, after)):
            return terms
    return []


def _best_pair(left: Floats) -> tuple[int, int]:
    """The two columns that explain most of what is left. The same one twice, if no other is of use."""
    variances = np.diag(left)[:-1]
    usable = variances > COLLINEAR
    scales = usable / np.sqrt(np.where(usable, variances, 1))
    with_figure = left[-1, :-1] * scales
    between = left[:-1, :-1] * scales[:, None] * scales
    unshared = 1 - between**2
    second_gain = (with_figure - between * with_figure[:, None]) ** 2 / np.maximum(unshared, COLLINEAR)
    gains = with_figure[:, None] ** 2 + np.where(unshared > COLLINEAR, second_gain, 0)
    first, second = np.unravel_index(gains.argmax(), gains.shape)
    return int(first), int(second)


def as_term(values: Floats, figure: Rounded) -> Rounded:
    """Whole numbers beside a finer figure are settings, such as minutes, and lost nothing to rounding."""
    step = rounding_step(values)
    return Rounded(values, min(step, figure.step) if step == 1 else step)


def _exact_among(figure: Rounded, chosen: dict[int, Rounded], unexplained: float) -> list[int]:
    """Those of the chosen columns that it takes to give the figure, if they do."""
    if len(chosen) > MAX_IN_RATIO and unexplained > MAX_UNEXPLAINED_IF_PLAIN:
        return []
    # A column that came along as half of a pair has no plain weight, so each is tried without.
    needed = dict(chosen)
    for position in chosen:
        others = [term for other, term in needed.items() if other != position]
        if others and _gives_in_any_form(figure, others):
            del needed[position]
    is_exact = len(needed) < len(chosen) or _gives_in_any_form(figure, list(needed.values()))
    return sorted(needed) if is_exact else []


def _gives_in_any_form(figure: Rounded, terms: list[Rounded]) -> bool:
    if gives_exactly(figure, terms):
        return True
    if not 1 < len(terms) <= MAX_IN_RATIO:
        return False
    for term in terms:
        if not (term.values > 0).all():
            continue
        others = [other for other in terms if other is not term]
        inverse = Rounded(1 / term.values, term.step / float(np.mean(term.values**2)))
        if gives_exactly(figure, others, scale=term) or gives_exactly(figure, others, scale=inverse):
            return True
    return False
