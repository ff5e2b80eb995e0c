"""Inputs that give a target away, alone or together, going by their numbers.

A few columns from which a figure can be worked out to its last digit. On bare arrays.

A process has noise, so the best of honest inputs leave more than rounding unexplained. A high R² alone
proves nothing: over products of different thickness, the incoming thickness explains nearly everything.

Two columns from which a figure follows by a formula that is no weighted sum. On bare arrays.

Figures that a gauge reports beside a result, such as a mean or a deviation, and that give no formula.

Classes that are a number cut at its limits: a verdict as the target, or a grade among the context.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hcm_monitor.profile import Profile
from hcm_monitor.profile_draft import vocabulary
from hcm_monitor.readers.names import some
from hcm_monitor.wafers import Wafers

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


PROBES = 3  # rows on which every pair is tried; a pair must fit two, as one may have been mistyped
MIN_STEPS_IN_SPREAD = 5  # a figure that is rounded more coarsely fits by chance
MAX_SHARE_ALIKE = 0.5  # of the rows; likewise a figure that mostly has one value

_FORMULAS: tuple[Callable[[Floats, Floats], Floats], ...] = (
    np.maximum,
    np.minimum,
    lambda one, other: np.abs(one - other),
    lambda one, other: np.abs(one) + np.abs(other),  # as warp is of the two largest deviations
    lambda one, other: np.maximum(np.abs(one), np.abs(other)),
    np.hypot,  # as a misalignment is of its two axes
    lambda one, other: 100 * np.abs(one - other) / (np.abs(one + other) + 1e-30),  # non-uniformity in %
)


def find_pair(figure: Rounded, columns: Floats) -> list[int]:
    """The positions of two columns, or of one if it takes no more; or none. `columns` has no gaps."""
    values = figure.values
    _, counts = np.unique(values, return_counts=True)
    if values.std() < MIN_STEPS_IN_SPREAD * figure.step or counts.max() > MAX_SHARE_ALIKE * len(values):
        return []
    coarsest = values.std() / MIN_STEPS_IN_SPREAD
    steps = np.array([as_term(column, figure).step for column in columns.T[:MAX_SEARCHED]])
    firsts, seconds = np.triu_indices(len(steps))
    tolerances = np.minimum(coarsest, (figure.step + steps[firsts] + steps[seconds]) / 2)  # (pairs,)

    probes = np.linspace(0, len(values) - 1, PROBES, dtype=int)
    found = []
    for formula in _FORMULAS:
        probed = formula(columns[probes][:, firsts], columns[probes][:, seconds])  # (probes, pairs)
        fits = np.abs(probed - values[probes, None]) <= tolerances
        for pair in np.flatnonzero(fits.sum(axis=0) >= PROBES - 1):
            errors = np.abs(formula(columns[:, firsts[pair]], columns[:, seconds[pair]]) - values)
            if np.mean(errors <= tolerances[pair]) >= KEPT_SHARE:
                found.append(sorted({int(firsts[pair]), int(seconds[pair])}))
    return min(found, key=len, default=[])


LEAK = 0.9995  # a correlation that rounding alone explains
UPSTREAM_LEAK = 1 - 1e-7  # an incoming measurement may rightly follow the target closely
RANKS_AGREE = 0.99
SAME_ORDER = 0.9999  # of ranks, which a logarithm or a reciprocal keeps
CURVED = 0.7  # the correlation that such a curve still has
STEADY_GAP = 10  # deviations of the gap; an extreme of the sites is not so steadily far from their mean
SAME_UNIT = 0.1  # of the target's deviation; the gap to a column in other units varies more
MIN_PAIRS = 10  # fewer correlate by chance
MAX_PAIRS = 5000  # more add time but no certainty

MAX_SEARCHED_WAFERS = 1000  # an exact formula shows on few
MAX_SITES_IN_VAIN = 3  # a gauge treats its sites alike, so the others are then not searched
MIN_COMPLETE_SHARE = 0.3  # of the wafers; the columns with most gaps are passed over until so many have none
WILD_RANGES = 8  # from the 10th to the 90th percentile, as in training
MIN_SITES = 3
NARROWS = 0.5  # of a target's variance; a product with less may have a nominal of its own
SAME_LEVEL_SPREADS = 3  # the medians of neighbouring sites are within so many standard deviations
_KNOWN_BEFORE = (vocabulary.UPSTREAM, vocabulary.SETTING)


@dataclass(frozen=True)
class _Figure:
    """A target's site, or what a gauge may report beside its sites."""

    label: str
    values: Floats  # (wafers,)
    is_site: bool


def find_leaks(
    wafers: Wafers, inputs: Sequence[str], earlier_steps: Collection[str], profile: Profile
) -> dict[str, str]:
    """Column to reason. `earlier_steps` are the columns that their table's times show to be known in time."""
    leaks: dict[str, str] = {}
    for name, measurement in profile.measurements.items():
        if measurement.kind != "number":
            continue
        sites = wafers.numbers(measurement.columns)  # (wafers, sites)
        measured = np.flatnonzero(np.isfinite(sites).all(axis=1))[:MAX_PAIRS]
        if len(measured) < MIN_PAIRS:
            continue
        sites = sites[measured]
        figures = [
            _Figure(label, values, is_site=True)
            for label, values in zip(measurement.columns, sites.T, strict=True)
        ]
        for label, values in _figures_of_sites(sites).items():
            figures.append(_Figure(f"the {label} of {name}'s sites", values, is_site=False))
        if sites.shape[1] == 1 and sites.min() < 0 < sites.max():
            figures.append(_Figure(f"the size of {name}", np.abs(sites[:, 0]), is_site=False))

        unblamed = [column for column in inputs if column not in leaks]
        measured_wafers = wafers.take(measured)
        readings = dict(zip(unblamed, measured_wafers.numbers(unblamed).T, strict=True))
        leaks |= _copies(readings, figures, earlier_steps)
        step = rounding_step(sites)
        for rows in _groups_to_search(measured_wafers, sites[:, 0], profile.columns.context):
            in_group = {column: values[rows] for column, values in readings.items() if column not in leaks}
            own_figures = [replace(figure, values=figure.values[rows]) for figure in figures]
            leaks |= _formulas(in_group, own_figures, step, earlier_steps)
    return leaks


def _groups_to_search(wafers: Wafers, site: Floats, context: Sequence[str]) -> list[NDArray[np.bool_]]:
    """All wafers, and those of the commonest product, on which a deviation from nominal gives the target."""
    groups = [np.ones(len(wafers), dtype=bool)]
    for name in context:
        if name not in wafers.values.columns or not wafers.column(name).count():
            continue
        values = wafers.column(name)
        is_commonest = values.eq_missing(values.drop_nulls().mode().min()).to_numpy()
        if is_commonest.sum() >= MIN_ROWS and site[is_commonest].var() < NARROWS * site.var():
            groups.append(is_commonest)
    return groups


def _figures_of_sites(sites: Floats) -> Mapping[str, Floats]:
    """(wafers, sites) to (wafers,) each."""
    if sites.shape[1] == 1:
        return {}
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


def _copies(
    readings: Mapping[str, Floats], figures: Sequence[_Figure], earlier_steps: Collection[str]
) -> dict[str, str]:
    """Inputs that are one of the figures, in other units or on another scale perhaps."""
    stacked = np.column_stack([figure.values for figure in figures])  # (wafers, figures)
    leaks = {}
    for name, values in readings.items():
        present = np.isfinite(values)
        if present.sum() < MIN_PAIRS:
            continue
        columns = np.column_stack([values[present], stacked[present]])
        linear = _correlations_with_first(columns)
        if linear.max() < CURVED:
            continue
        closest = int(linear.argmax())
        ranks = pl.DataFrame(columns[:, [0, closest + 1]], orient="row").select(pl.all().rank())
        by_rank = _correlations_with_first(ranks.to_numpy())[0]
        is_known_before = name in earlier_steps or any(term.fits(name) for term in _KNOWN_BEFORE)
        if is_known_before or _is_steadily_apart(columns[:, 0], columns[:, closest + 1]):
            follows = linear[closest] >= UPSTREAM_LEAK
        else:
            in_same_order = by_rank >= SAME_ORDER and ranks.n_unique() >= MIN_ROWS
            follows = linear[closest] >= LEAK or in_same_order
        if follows and by_rank > RANKS_AGREE:  # one shared outlier is enough for a high correlation
            leaks[name] = f"leaks the target: it follows {figures[closest].label}"
    return leaks


def _is_steadily_apart(values: Floats, figure: Floats) -> bool:
    """As a thickness before polishing is from the one after. A second gauge would read about the same."""
    gap = values - figure
    return bool(abs(gap.mean()) > STEADY_GAP * gap.std() and gap.std() < SAME_UNIT * figure.std())


def _correlations_with_first(columns: Floats) -> Floats:
    centred = columns - columns.mean(axis=0)
    lengths = np.maximum(np.linalg.norm(centred, axis=0), 1e-300)  # a constant correlates with nothing
    unit = centred / lengths
    return np.asarray(np.abs(unit[:, 0] @ unit[:, 1:]))


def _formulas(
    readings: Mapping[str, Floats], figures: Sequence[_Figure], step: float, earlier_steps: Collection[str]
) -> dict[str, str]:
    """Inputs from which a figure can be worked out. `step` is the rounding of the target's sites."""
    if not readings:
        return {}
    names = np.array(list(readings))
    tame = _without_wild(np.column_stack(list(readings.values()))[:MAX_SEARCHED_WAFERS])  # (wafers, inputs)
    complete, searched = _without_gaps(tame)

    leaks: dict[str, str] = {}
    sites_in_vain = 0
    for figure in figures:
        if figure.is_site and sites_in_vain >= MAX_SITES_IN_VAIN:
            continue
        values = _without_wild(figure.values[:MAX_SEARCHED_WAFERS, None])[:, 0]
        rows = complete & np.isfinite(values)
        known = len(leaks)
        while rows.sum() >= MIN_PAIRS:  # again after each find, since a gauge may give a figure in two ways
            free = [position for position in searched if names[position] not in leaks]
            terms = _terms_of(Rounded(values[rows], step), tame[rows][:, free], names[free].tolist())
            blamed = _to_blame(terms, earlier_steps)
            if not blamed:
                break
            spared = [name for name in terms if name not in blamed]
            how = "together they give" if len(blamed) > 1 else "it gives"
            if spared:
                how = f"with {some(spared)} {how.removeprefix('together ')}"
            leaks |= dict.fromkeys(blamed, f"leaks the target: {how} {figure.label}")
        sites_in_vain += figure.is_site and len(leaks) == known
    return leaks


def _without_wild(columns: Floats) -> Floats:
    """One mistyped number would decide a least-squares fit, so it becomes a gap."""
    tame = columns.copy()
    for column in tame.T:
        present = column[np.isfinite(column)]
        if len(present):
            low, high = np.percentile(present, [10, 90])
            reach = WILD_RANGES * (high - low) or np.inf
            column[(column < low - reach) | (column > high + reach)] = np.nan
    return tame


def _without_gaps(columns: Floats) -> tuple[NDArray[np.bool_], list[int]]:
    """Which rows to search, and the columns that have no gap in them."""
    present = np.isfinite(columns)
    fewest = max(min(MIN_ROWS, len(columns)), MIN_COMPLETE_SHARE * len(columns))
    complete = np.ones(len(columns), dtype=bool)
    searched = []
    for position in np.argsort(-present.sum(axis=0), kind="stable"):
        if (complete & present[:, position]).sum() >= fewest:
            complete &= present[:, position]
            searched.append(int(position))
    return complete, sorted(searched)


def _terms_of(figure: Rounded, columns: Floats, names: Sequence[str]) -> list[str]:
    """Some columns may be sites with the figure as their range or the like, or else terms of a sum."""
    if not names:
        return []
    terms = [names[position] for position in find_terms(figure, columns) or find_pair(figure, columns)]
    if 0 < len(terms) < MIN_SITES or len(columns) < MIN_ROWS:
        return terms
    for family in _possible_sites(columns, names):
        sites = columns[:, family]
        step = np.sqrt(2) * rounding_step(sites)  # a range has the rounding of two sites
        for label, values in _figures_of_sites(sites).items():
            own_step = step / np.abs(sites).mean() if label.startswith("relative") else step
            if gives_exactly(figure, [Rounded(values, own_step)]):
                return [names[position] for position in family]
    return terms


def _possible_sites(columns: Floats, names: Sequence[str]) -> list[list[int]]:
    """Columns whose names differ only in their digits, and columns whose numbers are at one level."""
    by_name = defaultdict(list)
    for position, name in enumerate(names):
        by_name[re.sub(r"-?\d+", "0", name)].append(position)

    medians = np.median(columns, axis=0)
    spreads = columns.std(axis=0)
    order = np.argsort(medians)
    apart = np.diff(medians[order]) > SAME_LEVEL_SPREADS * np.minimum(spreads[order][:-1], spreads[order][1:])
    by_level = [sorted(level.tolist()) for level in np.split(order, np.flatnonzero(apart) + 1)]
    return [family for family in (*by_name.values(), *by_level) if len(family) >= MIN_SITES]


def _to_blame(terms: Sequence[str], earlier_steps: Collection[str]) -> list[str]:
    """In `thickness = incoming - removal`, the numbers cannot say which is known too late, but names can."""
    if len(terms) == 1 and vocabulary.UPSTREAM.fits(terms[0]):  # a coarse gauge hides the process's noise
        return []
    suspects = [name for name in terms if name not in earlier_steps]
    blamed = [name for name in suspects if not any(term.fits(name) for term in _KNOWN_BEFORE)]
    return blamed or suspects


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


MIN_OUTSIDE_COMMONEST = 5  # wafers; fewer lie side by side by chance
MAX_GAP_AT_A_LIMIT = 0.5  # of the deviation within a class; products and faults lie further apart
MAX_GRADES = 10


def find_grades(
    wafers: Wafers, inputs: Sequence[str], context: Sequence[str], profile: Profile
) -> dict[str, str]:
    """Column to reason."""
    possible_grades = {name: _codes(wafers.column(name)) for name in context if _may_be_a_grade(wafers, name)}
    leaks = {}
    for measurement in profile.measurements.values():
        if len(measurement.columns) > 1:
            continue
        target = measurement.columns[0]
        if measurement.kind == "class":
            classes = _codes(wafers.column(target))
            for name in inputs:
                if _is_cut_from(classes, wafers.column(name).to_numpy()):
                    leaks[name] = f"leaks the target: its limits give {target}"
            continue
        for name, grades in possible_grades.items():
            if _is_cut_from(grades, wafers.column(target).to_numpy()):
                leaks[name] = f"leaks the target: it grades {target}"
    return leaks


def _may_be_a_grade(wafers: Wafers, name: str) -> bool:
    """A product may sort wafers by thickness too, but holds for a whole lot."""
    if vocabulary.CONTEXT.fits(name) or vocabulary.TOOL_OF_STEP.fits(name):
        return False
    rows = pl.DataFrame({"lot": wafers.ids["lot"], "value": wafers.column(name)}).drop_nulls()
    lots = rows["lot"].n_unique()
    return lots == rows.height or rows.n_unique() > lots


def _codes(classes: pl.Series) -> Floats:
    """A number for each class, and NaN for none."""
    return classes.rank("dense").cast(pl.Float64).to_numpy()


def _is_cut_from(codes: Floats, numbers: Floats) -> bool:
    present = np.isfinite(codes) & np.isfinite(numbers)
    codes = codes[present]
    numbers = numbers[present]
    _, counts = np.unique(codes, return_counts=True)
    if not 1 < len(counts) <= MAX_GRADES or len(codes) - counts.max() < MIN_OUTSIDE_COMMONEST:
        return False
    most_limits = len(counts)  # one class may lie beyond both ends
    if np.count_nonzero(np.diff(codes)) <= most_limits:  # one episode, which any counter of hours brackets
        return False

    order = np.argsort(numbers, kind="stable")
    limits = np.flatnonzero(np.diff(codes[order])) + 1
    if len(limits) > most_limits or len(np.unique(numbers)) < MIN_ROWS:
        return False
    ascending = numbers[order]
    gaps = ascending[limits] - ascending[limits - 1]
    deviation = np.concatenate([grade - grade.mean() for grade in np.split(ascending, limits)]).std()
    return bool(gaps.min() < MAX_GAP_AT_A_LIMIT * deviation)
