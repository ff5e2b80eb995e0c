"""Inputs that give a target away, alone or together, going by their numbers."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hcm_monitor.drafting import vocabulary
from hcm_monitor.drafting.exact_fits import (
    MIN_ROWS,
    Floats,
    Rounded,
    find_terms,
    gives_exactly,
    rounding_step,
)
from hcm_monitor.drafting.pair_formulas import find_pair
from hcm_monitor.logs import Wafers
from hcm_monitor.logs.names import some
from hcm_monitor.profile import Profile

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
