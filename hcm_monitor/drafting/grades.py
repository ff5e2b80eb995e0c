"""Classes that are a number cut at its limits: a verdict as the target, or a grade among the context."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from hcm_monitor.drafting import vocabulary
from hcm_monitor.drafting.exact_fits import MIN_ROWS, Floats
from hcm_monitor.logs import Wafers
from hcm_monitor.profile import Profile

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
