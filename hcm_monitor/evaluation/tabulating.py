"""A comparison as lines of a table, alike in the terminal and on its page."""

from collections.abc import Iterator
from dataclasses import dataclass

from hcm_monitor.evaluation.comparison import (
    Comparison,
    GroupFigures,
    Paired,
    as_share_right,
    change_in_words,
)
from hcm_monitor.wording import amount, percent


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
            yield Row(f"{name}: right", *shares, change_in_words(right), found.verdict)
        else:
            error, unit = found.error, comparison.units[name]
            amounts = amount(error.first, unit), amount(error.second, unit)
            yield Row(f"{name}: error", *amounts, change_in_words(error), found.verdict)


def other_rows(comparison: Comparison, group: GroupFigures) -> Iterator[Row]:
    for name, found in group.measurements.items():
        if aurc := found.aurc:
            unit = comparison.units[name]
            yield Row(
                f"{name}: AURC", amount(aurc.first, unit), amount(aurc.second, unit), change_in_words(aurc)
            )
        if found.coverage:
            yield _of_shares(f"{name}: inside the interval", found.coverage)
    yield _of_shares("lots flagged", group.lots_flagged)
    yield _of_shares("lots unfamiliar", group.lots_unfamiliar)
    if group.escapes:
        yield _of_shares(f"escapes, of {group.out_of_spec:,} out of spec", group.escapes)


def _of_shares(figure: str, pair: Paired) -> Row:
    return Row(figure, percent(pair.first), percent(pair.second), change_in_words(pair, is_ratio=False))
