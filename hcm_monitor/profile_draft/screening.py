"""Which columns must not be inputs: the useless, those that leak a target, and those not known in time."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import compress, permutations, product

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hcm_monitor.errors import NoWafersError
from hcm_monitor.profile import fold
from hcm_monitor.profile_draft import vocabulary
from hcm_monitor.profile_draft.draft import POSITION_INPUT, Draft
from hcm_monitor.profile_draft.formulas import (
    MIN_ROWS,
    Floats,
    Rounded,
    find_terms,
    rounding_step,
    site_statistics,
    standardised,
)
from hcm_monitor.readers.names import measurement_columns
from hcm_monitor.wafers import Logs, Wafers
from hcm_monitor.wording import some

Readings = Mapping[str, Floats]  # by name, each (wafers,) with NaN for a gap

SCREENED_WAFERS = 20_000  # enough to judge a column, and few enough to hold in memory
MAX_CORRELATED_WAFERS = 5000  # more add time but no certainty
MAX_SEARCHED_WAFERS = 1000  # a rule that every wafer keeps shows on few
MIN_WAFERS = 10  # fewer correlate by chance
SHORT_RUN = 20  # so few consecutive numbers need not be a counter
KNOWN_BEFORE = vocabulary.UPSTREAM + vocabulary.SETTING

# A copy of a target
LEAK = 0.9995  # a correlation that rounding alone explains
UPSTREAM_LEAK = 1 - 1e-7  # an incoming measurement may rightly follow the target closely
RANKS_AGREE = 0.99
SAME_ORDER = 0.9999  # of ranks, which a logarithm or a reciprocal keeps
CURVED = 0.7  # the correlation that such a curve still has
STEADY_GAP = 10  # deviations of the gap; an extreme of the sites is not so steadily far from their mean
SAME_UNIT = 0.1  # of the target's deviation; the gap to a column in other units varies more

# The terms of a formula
MAX_SITES_IN_VAIN = 3  # a gauge treats its sites alike, so the others are then not searched
MIN_COMPLETE_SHARE = 0.3  # of the wafers; the columns with most gaps are passed over until so many have none
OUTLIER_RANGES = 8  # from the 10th to the 90th percentile, as in training
NARROWS = 0.5  # of a target's variance; a product with less may have a nominal of its own

# A class that is a number cut at its limits
MIN_OUTSIDE_COMMONEST = 5  # wafers; fewer lie side by side by chance
MAX_GAP_AT_A_LIMIT = 0.5  # of the deviation within a class; products and faults lie further apart
MAX_GRADES = 10

# An input comes from the gauge if it is present on the measured wafers, and hardly ever on the others.
MIN_UNMEASURED = 5
MAX_SHARE_ON_UNMEASURED = 0.05
MIN_SHARE_ON_MEASURED = 0.5
SITE_IN_NAME = r"x-?[\d.]+_y-?[\d.]+|\d+|cent(?:er|re)|edge|left|right|top|bottom"

# A mean, deviation or extreme that a gauge reports beside a result
MAX_RESULTS = 6  # more are sites, whose statistics are found as leaks
FOLLOWS = 0.5  # a correlation; limits and settings that merely enclose a result have less
NEARLY_ALWAYS = 0.98  # of the wafers; the others may have been mistyped
UNEVEN = 0.1  # of its mean; the gap between a wafer's mean and its extreme varies more
LOPSIDED = 2  # on average, a mean is less than this many times as far from one extreme as from the other
MAX_DEVIATION_IN_RANGE = 0.71  # that of two sites; more sites have less
MIN_DEVIATION_IN_RANGE = 0.1  # that of 200 sites of which two stand out


def screen_inputs(draft: Draft, logs: Logs) -> None:
    """Take out of the draft what the wafers show to be unfit. The logs must have been read with the draft."""
    wafers = _evenly_spaced_wafers(logs)
    targets = measurement_columns(logs.profile)
    draft.all_columns = list(dict.fromkeys([*draft.all_columns, *logs.profile.inputs, *targets]))

    # Patterns, such as a signal's summaries, are not screened.
    resolved = set(map(fold, logs.profile.inputs))
    columns = set(wafers.values.columns) - {POSITION_INPUT}
    inputs = [name for name in draft.inputs if fold(name) in resolved and name in columns]
    left_out = useless_columns({name: wafers.column(name) for name in inputs})
    inputs = [name for name in inputs if name not in left_out]
    upstream = {name for name in inputs if name in draft.upstream or vocabulary.UPSTREAM.fits(name)}
    suspects = [name for name in inputs if name not in upstream]
    context = [name for name in draft.context if name in columns and name not in draft.ids.wafer]

    leaks: dict[str, str] = {}
    grades: dict[str, str] = {}
    for name, measurement in logs.profile.measurements.items():
        if measurement.kind == "number":
            unblamed = [column for column in inputs if column not in leaks]
            leaks |= _find_leaks(draft, wafers, unblamed, name, measurement.columns)
        if len(measurement.columns) == 1:
            grades |= _find_grades(wafers, suspects, context, measurement.columns[0])
    left_out |= leaks | grades
    inputs = [name for name in inputs if name not in left_out]
    suspects = [name for name in suspects if name not in left_out]

    too_late = _named_like_results(suspects, targets) | _only_on_measured_wafers(wafers, inputs, targets)
    numeric_targets = [name for name in targets if wafers.column(name).dtype.is_numeric()]
    too_late |= _statistics_of_results(wafers, suspects, numeric_targets, leaks)

    draft.left_out |= left_out
    draft.commented_out += [name for name in inputs if name in too_late]
    dropped = {*left_out, *draft.commented_out}
    draft.context = [name for name in draft.context if name not in left_out]
    draft.inputs = [name for name in draft.inputs if name not in dropped]
    draft.placeholders = {name: found for name, found in draft.placeholders.items() if name not in dropped}
    if draft.inputs == [POSITION_INPUT]:
        draft.inputs = []
    _name_unused_columns(draft, logs)


def useless_columns(columns: Mapping[str, pl.Series]) -> dict[str, str]:
    """Give a reason for each column that can say nothing about a wafer."""
    reasons = {}
    for name, column in columns.items():
        values = column.alias("").drop_nulls()  # polars takes a name like ^P$ for a regex
        long_and_complete = len(values) > SHORT_RUN and len(values) == len(column)
        is_counter = long_and_complete and (values.sort().diff().drop_nulls() == 1).all()
        if values.is_empty():
            reasons[name] = "empty"
        elif values.n_unique() == 1 and len(values) > 1:
            reasons[name] = "constant"
        elif is_counter or vocabulary.ID_OR_COUNTER.fits(name):
            reasons[name] = "an id or a row counter"
    return reasons


def _evenly_spaced_wafers(logs: Logs) -> Wafers:
    if not logs.parts:
        raise NoWafersError("The logs have no wafers.", " ".join(logs.account.notes))
    per_part = max(1, SCREENED_WAFERS // len(logs.parts))
    samples = []
    for part in logs.parts:
        wafers = part.load()
        samples.append(wafers.take(np.arange(0, len(wafers), math.ceil(len(wafers) / per_part))))
    return Wafers.stacked(samples)


def _name_unused_columns(draft: Draft, logs: Logs) -> None:
    """Give a reason for every column that has no role and no reason yet."""
    profile = logs.profile
    in_use = [*profile.labels(), *profile.inputs, *profile.all_targets(), *draft.traces.get("signals", [])]
    in_use += profile.point_columns()
    settled = set(map(fold, [*in_use, *draft.left_out]))
    sampled = set(map(fold, draft.all_columns))
    unread = {fold(name): name for name in logs.account.unread_columns or []}
    unused = {
        "in the metrology, and not named by --target": draft.spare_metrology,
        "only in files that init did not sample": [unread[name] for name in unread if name not in sampled],
        "of no use in this layout": [name for name in draft.all_columns if fold(name) in unread],
    }
    for reason, names in unused.items():
        for name in names:
            if fold(name) not in settled and f"{name}_*" not in draft.commented_out:
                settled.add(fold(name))
                draft.left_out[name] = reason


def _find_leaks(
    draft: Draft, wafers: Wafers, inputs: Sequence[str], measurement: str, site_names: Sequence[str]
) -> dict[str, str]:
    """Give a reason for each input that gives away a measurement's sites, or a statistic of them."""
    is_measured = np.isfinite(wafers.numbers(site_names)).all(axis=1)
    wafers = wafers.take(np.flatnonzero(is_measured)[:MAX_CORRELATED_WAFERS])
    if len(wafers) < MIN_WAFERS:
        return {}
    sites = wafers.numbers(site_names)  # (wafers, sites)
    results = dict(zip(site_names, sites.T, strict=True))
    if len(site_names) > 1:
        for statistic, values in site_statistics(sites).items():
            results[f"the {statistic} of {measurement}'s sites"] = values
    elif sites.min() < 0 < sites.max():
        results[f"the size of {measurement}"] = np.abs(sites[:, 0])

    readings = dict(zip(inputs, wafers.numbers(inputs).T, strict=True))
    leaks = _find_copies(readings, results, draft.upstream)
    step = rounding_step(sites)
    for rows in _groups_to_search(wafers, sites[:, 0], draft.context):
        rows = rows[:MAX_SEARCHED_WAFERS]
        free = {name: _without_outliers(readings[name][rows]) for name in readings if name not in leaks}
        complete, free = _without_gaps(free, len(rows))
        sites_in_vain = 0
        for label, values in results.items():
            if label in site_names and sites_in_vain >= MAX_SITES_IN_VAIN:
                continue
            result = Rounded(np.where(complete, _without_outliers(values[rows]), np.nan), step)
            found = _find_formulas(free, result, label, draft.upstream)
            free = {name: column for name, column in free.items() if name not in found}
            leaks |= found
            if label in site_names and not found:
                sites_in_vain += 1
    return leaks


def _find_copies(readings: Readings, results: Readings, earlier_steps: Collection[str]) -> dict[str, str]:
    """Find inputs that are one of the results, perhaps in other units or on another scale."""
    stacked = np.column_stack(list(results.values()))  # (wafers, results)
    leaks = {}
    for name, column in readings.items():
        present = np.isfinite(column)
        if present.sum() < MIN_WAFERS:
            continue
        values = column[present]
        correlations = np.abs(standardised(values) @ standardised(stacked[present]))
        closest = int(correlations.argmax())
        if correlations[closest] < CURVED:
            continue
        result = stacked[present, closest]
        ranks = pl.DataFrame({"input": values, "result": result}).select(pl.all().rank())
        by_rank = abs(ranks.select(pl.corr("input", "result")).item())

        # A thickness before polishing is steadily above the one after. A second gauge reads about the same.
        gap = values - result
        is_steadily_apart = abs(gap.mean()) > STEADY_GAP * gap.std() and gap.std() < SAME_UNIT * result.std()
        if name in earlier_steps or KNOWN_BEFORE.fits(name) or is_steadily_apart:
            follows = correlations[closest] >= UPSTREAM_LEAK
        else:
            in_same_order = by_rank >= SAME_ORDER and ranks.n_unique() >= MIN_ROWS
            follows = correlations[closest] >= LEAK or in_same_order
        if follows and by_rank > RANKS_AGREE:  # one shared outlier is enough for a high correlation
            leaks[name] = f"leaks the target: it follows {list(results)[closest]}"
    return leaks


def _groups_to_search(wafers: Wafers, site: Floats, context: Sequence[str]) -> Iterator[NDArray[np.intp]]:
    """Yield all rows, then those of the commonest product, where a deviation from nominal gives the site."""
    yield np.arange(len(wafers))
    for name in context:
        if name in wafers.values.columns and (values := wafers.column(name)).count():
            rows = np.flatnonzero(values.eq_missing(values.drop_nulls().mode().min()))
            if len(rows) >= MIN_ROWS and site[rows].var() < NARROWS * site.var():
                yield rows


def _without_outliers(values: Floats) -> Floats:
    """Make gaps of outliers, since one mistyped number would decide a least-squares fit."""
    if np.isnan(values).all():
        return values
    low, high = np.nanpercentile(values, [10, 90])
    reach = OUTLIER_RANGES * (high - low) or np.inf
    return np.where((values < low - reach) | (values > high + reach), np.nan, values)


def _without_gaps(readings: Readings, wafers: int) -> tuple[NDArray[np.bool_], dict[str, Floats]]:
    """Choose the rows to search, and the columns that have no gap in them."""
    fewest = max(min(MIN_ROWS, wafers), MIN_COMPLETE_SHARE * wafers)
    complete = np.ones(wafers, dtype=bool)
    kept = dict(readings)
    for name in sorted(readings, key=lambda name: np.isnan(readings[name]).sum()):
        still_complete = complete & np.isfinite(readings[name])
        if still_complete.sum() >= fewest:
            complete = still_complete
        else:
            del kept[name]
    return complete, kept


def _find_formulas(
    readings: Readings, result: Rounded, label: str, earlier_steps: Collection[str]
) -> dict[str, str]:
    """Find inputs from which the result can be worked out. A gauge may give it in several ways."""
    rows = np.isfinite(result.values)
    leaks: dict[str, str] = {}
    while rows.sum() >= MIN_WAFERS and (names := [name for name in readings if name not in leaks]):
        columns = np.column_stack([readings[name][rows] for name in names])
        terms = find_terms(Rounded(result.values[rows], result.step), columns, names)
        if len(terms) == 1 and vocabulary.UPSTREAM.fits(terms[0]):  # a coarse gauge hides the process's noise
            break
        # In `thickness = incoming - removal`, the numbers cannot say which is known too late, but names can.
        suspects = [name for name in terms if name not in earlier_steps]
        blamed = [name for name in suspects if not KNOWN_BEFORE.fits(name)] or suspects
        if not blamed:
            break
        how = "they give" if len(blamed) > 1 else "it gives"
        if spared := [name for name in terms if name not in blamed]:
            how = f"with {some(spared)} {how}"
        elif len(blamed) > 1:
            how = f"together {how}"
        leaks |= dict.fromkeys(blamed, f"leaks the target: {how} {label}")
    return leaks


def _find_grades(
    wafers: Wafers, inputs: Sequence[str], context: Sequence[str], target: str
) -> dict[str, str]:
    """Find inputs whose limits give a class target, or context that is a grade of a numeric one."""
    values = wafers.column(target)
    if not values.dtype.is_numeric():
        found = [name for name in inputs if _is_cut_from(values, wafers.column(name))]
        return dict.fromkeys(found, f"leaks the target: its limits give {target}")
    leaks = {}
    for name in context:
        # A product may sort wafers by thickness too, but it holds for a whole lot.
        rows = pl.DataFrame({"lot": wafers.ids["lot"], "value": wafers.column(name)}).drop_nulls()
        is_per_lot = rows.n_unique() == rows["lot"].n_unique() < rows.height
        may_be_a_grade = not is_per_lot and not (vocabulary.CONTEXT + vocabulary.TOOL_OF_STEP).fits(name)
        if may_be_a_grade and _is_cut_from(wafers.column(name), values):
            leaks[name] = f"leaks the target: it grades {target}"
    return leaks


def _is_cut_from(classes: pl.Series, column: pl.Series) -> bool:
    """Tell whether the classes are ranges of the column's numbers."""
    rows = pl.DataFrame({"code": classes.rank("dense"), "number": column}).drop_nulls()
    codes, numbers = rows.cast(pl.Float64).to_numpy().T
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


def _named_like_results(inputs: Sequence[str], targets: Sequence[str]) -> set[str]:
    """Find inputs that are named like geometry, a verdict, or another reading at a target's sites."""
    split_targets = [_stem_and_site(name) for name in targets]
    target_stems = {stem for stem, _ in split_targets}
    target_sites = {site for _, site in split_targets if not site.isdigit()}  # sensors are numbered too
    found = set((vocabulary.FINISHED + vocabulary.VERDICT).all_in(inputs))
    for name in inputs:
        stem, site = _stem_and_site(name)
        if site and (stem in target_stems or site in target_sites):
            found.add(name)
    return found


def _stem_and_site(name: str) -> tuple[str, str]:
    """Split `thk_07` into `thk` and `07`. A name with no site gives itself and nothing."""
    found = re.fullmatch(rf"(.{{2,}}?)[_ ]({SITE_IN_NAME})", name.lower())
    return (found[1], found[2]) if found else (name.lower(), "")


def _only_on_measured_wafers(wafers: Wafers, inputs: Sequence[str], targets: Sequence[str]) -> set[str]:
    measured = wafers.has_any(targets).to_numpy()
    if (~measured).sum() < MIN_UNMEASURED or not measured.any():
        return set()
    present = np.isfinite(wafers.numbers(inputs))  # (wafers, inputs)
    rare_on_others = present[~measured].mean(axis=0) < MAX_SHARE_ON_UNMEASURED
    usual_on_measured = present[measured].mean(axis=0) > MIN_SHARE_ON_MEASURED
    return set(compress(inputs, rare_on_others & usual_on_measured))


def _statistics_of_results(
    wafers: Wafers, inputs: Sequence[str], targets: Sequence[str], leaks: Collection[str]
) -> set[str]:
    """Find means, deviations and extremes that a gauge reports beside a numeric target or a leak."""
    # By name: `width_max` beside `width` or `width_mean`, and `StDev` beside `Max`.
    result_names = [*targets, *leaks]
    subjects = set(map(vocabulary.without_statistic, result_names))
    statistics = vocabulary.STATISTIC.all_in(inputs)
    found = {name for name in statistics if vocabulary.without_statistic(name) in subjects}
    if not targets or len(result_names) > MAX_RESULTS:
        return found

    measured = wafers.take(np.flatnonzero(wafers.has_any(targets))[:MAX_SEARCHED_WAFERS])
    readings = dict(zip(inputs, measured.numbers(inputs).T, strict=True))
    results = measured.numbers(result_names).T
    for result in results:
        found |= _extremes_around(result, readings)
    for highest, lowest in permutations(results, 2):
        if _nearly_always_positive(highest - lowest):
            found |= {name for name in inputs if _is_mean_or_deviation(readings[name], lowest, highest)}
    return found


def _extremes_around(result: Floats, readings: Readings) -> set[str]:
    """Find a maximum and a minimum. It takes both, since an incoming thickness is always higher too."""
    gaps = {name: values - result for name, values in readings.items() if _follows(values, result)}
    above = [name for name in gaps if _is_uneven_gap(gaps[name])]
    below = [name for name in gaps if _is_uneven_gap(-gaps[name])]
    sizes = {name: np.nanmean(np.abs(gap)) for name, gap in gaps.items()}
    found = set()
    for high, low in product(above, below):
        if 1 / LOPSIDED < sizes[high] / sizes[low] < LOPSIDED:
            found |= {high, low}
    return found


def _is_uneven_gap(gap: Floats) -> bool:
    return _nearly_always_positive(gap) and bool(np.nanstd(gap) > UNEVEN * np.nanmean(gap) > 0)


def _is_mean_or_deviation(values: Floats, lowest: Floats, highest: Floats) -> bool:
    """Tell whether the values keep to what a mean or a deviation of readings between the two must."""
    span = highest - lowest
    if _nearly_always_positive(np.minimum(values - lowest, highest - values)):
        return _follows(values, lowest + span / 2)
    room = np.minimum(values - MIN_DEVIATION_IN_RANGE * span, MAX_DEVIATION_IN_RANGE * span - values)
    return _nearly_always_positive(room) and _follows(values, span)


def _nearly_always_positive(margin: Floats) -> bool:
    present = margin[np.isfinite(margin)]
    return len(present) >= MIN_ROWS and bool(np.mean(present >= 0) >= NEARLY_ALWAYS)


def _follows(values: Floats, other: Floats) -> bool:
    present = np.isfinite(values) & np.isfinite(other)
    if present.sum() < MIN_ROWS:
        return False
    return bool(standardised(values[present]) @ standardised(other[present]) > FOLLOWS)
