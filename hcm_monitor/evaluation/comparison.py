"""A second model against a first: the records of comparison.json, and their rows in a table for people."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from hcm_monitor.model.saved import Period
from hcm_monitor.wording import amount, percent

Verdict = Literal["better", "worse", "cannot tell"]
LEAST_DIFFERENCE = 0.03  # in error: two seeds of one model can differ by nearly that


@dataclass(frozen=True, kw_only=True)
class Paired:
    """One figure of both models, and a 90% range for the second's change.

    The change is a ratio for error and AURC, and a difference for the others.
    """

    first: float
    second: float
    change: float
    low: float | None  # None with too few lots
    high: float | None


@dataclass(frozen=True, kw_only=True)
class MeasurementFigures:
    wafers: int
    lots: int
    error: Paired  # for a class the share wrong, and the change is that of 1 ÷ the share right
    aurc: Paired | None  # None for a class, as is the coverage
    coverage: Paired | None
    verdict: Verdict


@dataclass(frozen=True, kw_only=True)
class GroupFigures:
    column: str  # with `value`; both are empty for all lots
    value: str
    wafers: int
    lots: int
    measurements: dict[str, MeasurementFigures]  # those that were measured there
    lots_flagged: Paired  # the share
    lots_unfamiliar: Paired
    out_of_spec: int  # measured wafers
    escapes: Paired | None  # the share of those that had no flag before their result


@dataclass(frozen=True, kw_only=True)
class ComparedModel:
    id: str
    name: str
    period: Period  # of its training


@dataclass(frozen=True, kw_only=True)
class Comparison:
    verdict: Verdict  # of the second
    sentence: str
    line: str  # the profile's name
    first: ComparedModel
    second: ComparedModel
    period: Period
    units: dict[str, str]
    classes: list[str]
    overall: GroupFigures
    by_context: list[GroupFigures]
    notes: list[str]


def as_share_right(error: Paired) -> Paired:
    """Turn a class's error into the share that is right, which is how people read it."""
    return Paired(
        first=1 - error.first,
        second=1 - error.second,
        change=1 / error.change,
        low=error.high and 1 / error.high,
        high=error.low and 1 / error.low,
    )


def change_in_words(pair: Paired, *, is_ratio: bool = True) -> str:
    """Write a change as in "-12% (-18% to -5%)", or in points for a difference of shares."""
    no_change, unit = (1, "%") if is_ratio else (0, "")

    def shown(change: float) -> str:
        points = round(100 * (change - no_change))
        return f"{points:+,}{unit}" if points else f"0{unit}"

    change = shown(pair.change)
    if not is_ratio:
        change += " point" if change in ("+1", "-1") else " points"
    if pair.low is None or pair.high is None:
        return f"{change} (too few lots)"
    return f"{change} ({shown(pair.low)} to {shown(pair.high)})"


@dataclass(frozen=True)
class Row:
    figure: str
    first: str
    second: str
    change: str
    verdict: str = ""  # only an error has one


def error_rows(comparison: Comparison, group: GroupFigures) -> Iterator[Row]:
    for name, found in group.measurements.items():
        if name in comparison.classes:
            right = as_share_right(found.error)
            shares = f"{right.first:.1%}", f"{right.second:.1%}"
            yield Row(f"{name}: predicted right", *shares, change_in_words(right), found.verdict)
        else:
            yield _of_amounts(f"{name}: error", found.error, comparison.units[name], found.verdict)


def other_rows(comparison: Comparison, group: GroupFigures) -> Iterator[Row]:
    for name, found in group.measurements.items():
        if found.aurc:
            yield _of_amounts(f"{name}: error where u is low", found.aurc, comparison.units[name])
        if found.coverage:
            yield _of_shares(f"{name}: inside the interval", found.coverage)
    yield _of_shares("lots flagged", group.lots_flagged)
    yield _of_shares("lots unlike training", group.lots_unfamiliar)
    if group.escapes:
        yield _of_shares(f"not flagged, of {group.out_of_spec:,} out of spec", group.escapes)


def _of_amounts(figure: str, pair: Paired, unit: str, verdict: str = "") -> Row:
    return Row(figure, amount(pair.first, unit), amount(pair.second, unit), change_in_words(pair), verdict)


def _of_shares(figure: str, pair: Paired) -> Row:
    return Row(figure, percent(pair.first), percent(pair.second), change_in_words(pair, is_ratio=False))
