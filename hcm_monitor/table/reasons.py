"""Every reason for which a wafer is flagged.

A table holds a reason as a label: its code, then the measurement if it is about one (`near_spec:bow`).
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from itertools import compress

import numpy as np
import polars as pl

from hcm_monitor.readers.frames import repeated
from hcm_monitor.stats import Bools, Ints


@dataclass(frozen=True, kw_only=True)
class Meaning:
    code: str  # users' files and scripts hold it, so it never changes
    severity: int  # higher is worse
    words: str  # {} is the measurement
    is_doubt: bool = False  # the model distrusts its own prediction; the percentile's promise is about these


class Reason(Enum):
    OUT_OF_SPEC = Meaning(code="out_of_spec", severity=9, words="{} predicted out of spec")
    ON_HOLD = Meaning(code="on_hold", severity=8, words="still on hold")  # of a lot, never of a wafer
    SHIFTED = Meaning(code="shifted", severity=7, words="run during a shift in {}")
    SUSPECT_READING = Meaning(code="suspect_reading", severity=6, words="{} read on a faulty gauge")
    MISPREDICTED = Meaning(code="mispredicted", severity=5, words="{} far from its prediction")
    FOLLOWS_BAD_LOT = Meaning(
        code="follows_bad_lot", severity=4, words="run after a lot that was far off in {}"
    )
    BAD_DATA = Meaning(code="bad_data", severity=4, words="could not be scored")
    UNFAMILIAR = Meaning(code="unfamiliar", severity=3, words="unfamiliar inputs", is_doubt=True)
    UNCERTAIN = Meaning(code="uncertain", severity=2, words="{} prediction uncertain", is_doubt=True)
    NEAR_SPEC = Meaning(code="near_spec", severity=1, words="{} near its spec limit")

    def label(self, measurement: str | None = None) -> str:
        return self.value.code if measurement is None else f"{self.value.code}:{measurement}"


_BY_CODE = {reason.value.code: reason for reason in Reason}


def reason_of(label: str) -> Reason:
    return _BY_CODE[label.partition(":")[0]]


def measurement_of(label: str) -> str:
    """Empty if the reason is about the whole wafer."""
    return label.partition(":")[2]


def is_measured_out(label: str, out_as_measured: Collection[str]) -> bool:
    return reason_of(label) is Reason.OUT_OF_SPEC and measurement_of(label) in out_as_measured


def in_words(label: str, out_as_measured: Collection[str]) -> str:
    """A measurement and a prediction share the label of being out of spec, but never its words."""
    if is_measured_out(label, out_as_measured):
        return f"{measurement_of(label)} measured out of spec"
    return reason_of(label).value.words.format(measurement_of(label))


def worst_first(labels: Iterable[str], out_as_measured: Collection[str]) -> list[str]:
    def badness(label: str) -> tuple[bool, int]:
        return is_measured_out(label, out_as_measured), reason_of(label).value.severity

    return sorted(labels, key=badness, reverse=True)


def verdict_in_words(
    status: str, labels: list[str], out_as_measured: Collection[str], note: str | None
) -> str:
    """Of a wafer, with the note that says why if it could not be scored."""
    words = "; ".join(in_words(label, out_as_measured) for label in worst_first(labels, out_as_measured))
    if note and Reason.BAD_DATA.label() in labels:
        words += f" ({note})"
    if status in ("flagged", "unscored"):
        return words
    found = [f"{name} measured out of spec" for name in out_as_measured]  # where no verdict was kept
    return "; ".join(filter(None, [status, *found, words]))


def labels_where(conditions: Mapping[str, Bools], rows: int) -> pl.Series:
    """For each row, the list of the labels whose condition holds."""
    met = {label: holds for label, holds in conditions.items() if holds.any()}
    if not met:
        return repeated((), pl.List(pl.String), rows)
    table = np.column_stack(list(met.values()))
    packed = np.packbits(table, axis=1)
    _, examples, kinds = np.unique(
        packed.view(f"S{packed.shape[1]}")[:, 0], return_index=True, return_inverse=True
    )
    lists = [list(compress(met, table[row])) for row in examples]
    return pl.Series(lists, dtype=pl.List(pl.String)).gather(kinds)


def with_labels(reasons: pl.Series, conditions: Mapping[str, Bools]) -> pl.Series:
    if not any(holds.any() for holds in conditions.values()):
        return reasons
    return reasons.list.concat(labels_where(conditions, len(reasons)))


def worst_severities(reasons: pl.Series) -> Ints:
    """0 where there is no reason."""
    severities = np.zeros(len(reasons), dtype=np.intp)
    rows = np.flatnonzero(np.diff(reasons.to_arrow().offsets))  # `list.len` starts the query engine
    severities[rows] = [max(map(_severity_of, labels)) for labels in reasons[rows].to_list()]
    return severities


@lru_cache
def _severity_of(label: str) -> int:
    return reason_of(label).value.severity


# Expressions on the `reasons` column of a table of wafers or lots.


def has_label(label: str) -> pl.Expr:
    return pl.col("reasons").list.contains(label)


def has_reason(reason: Reason) -> pl.Expr:
    """For any measurement."""
    return reason_codes().list.contains(reason.label())


def is_about_other_than(label: pl.Expr, measurements: Iterable[str]) -> pl.Expr:
    """Whether a label names a measurement, and not one of these."""
    measurement = label.str.splitn(":", 2).struct.field("field_1")
    return measurement.is_not_null() & ~measurement.is_in(list(measurements))


def reason_codes() -> pl.Expr:
    """The labels without their measurements."""
    return pl.col("reasons").list.eval(code_of(pl.element()))


def is_doubted() -> pl.Expr:
    doubts = [code for code, reason in _BY_CODE.items() if reason.value.is_doubt]
    return pl.col("reasons").list.eval(code_of(pl.element()).is_in(doubts)).list.any()


def code_of(label: pl.Expr) -> pl.Expr:
    return label.str.split(":").list.first()
