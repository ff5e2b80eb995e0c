"""Every reason for which a wafer is flagged.

A table holds a reason as a label: its code, then the measurement if it is about one (`near_spec:bow`).
"""

from collections.abc import Collection, Iterable, Mapping
from enum import Enum
from itertools import compress

import numpy as np
import polars as pl

from hcm_monitor.readers.frames import repeated
from hcm_monitor.stats import Bools, Ints


class Reason(Enum):
    """A severity, where higher is worse, and words in which {} is the measurement.

    The name in lower case is the code. Users' files and scripts hold it, so it never changes.
    """

    OUT_OF_SPEC = 9, "{} predicted out of spec"
    ON_HOLD = 8, "still on hold"  # of a lot, never of a wafer
    SHIFTED = 7, "ran during an incident that moved {}"
    SUSPECT_READING = 6, "{} measured on a faulty gauge"
    MISPREDICTED = 5, "{} measured far from its prediction"
    FOLLOWS_BAD_LOT = 4, "ran on the same tool after a lot with unexpected {}"
    BAD_DATA = 4, "could not be scored"
    UNFAMILIAR = 3, "process data unlike the training data"
    UNCERTAIN = 2, "{} prediction uncertain"
    NEAR_SPEC = 1, "{} near its spec limit"

    def __init__(self, severity: int, words: str) -> None:
        self.code = self.name.lower()
        self.severity = severity
        self.words = words

    def label(self, measurement: str | None = None) -> str:
        return self.code if measurement is None else f"{self.code}:{measurement}"


# The model distrusts its own prediction. The calibrated flag rate is about these alone.
WARNINGS = (Reason.UNFAMILIAR, Reason.UNCERTAIN)
_BY_CODE = {reason.code: reason for reason in Reason}


def reason_of(label: str) -> Reason:
    return _BY_CODE[label.partition(":")[0]]


def measurement_of(label: str) -> str:
    """Give the measurement in a label, which is empty if the reason is about the whole wafer."""
    return label.partition(":")[2]


def is_measured_out(label: str, out_as_measured: Collection[str]) -> bool:
    return reason_of(label) is Reason.OUT_OF_SPEC and measurement_of(label) in out_as_measured


def in_words(label: str, out_as_measured: Collection[str]) -> str:
    """Describe a label. Measured and predicted out of spec share a label, but never their words."""
    if is_measured_out(label, out_as_measured):
        return f"{measurement_of(label)} measured out of spec"
    return reason_of(label).words.format(measurement_of(label))


def worst_first(labels: Iterable[str], out_as_measured: Collection[str]) -> list[str]:
    def badness(label: str) -> tuple[bool, int]:
        return is_measured_out(label, out_as_measured), reason_of(label).severity

    return sorted(labels, key=badness, reverse=True)


def verdict_in_words(
    status: str, labels: list[str], out_as_measured: Collection[str], note: str | None
) -> str:
    """Describe a wafer's verdict, with the note that says why if it could not be scored."""
    words = "; ".join(in_words(label, out_as_measured) for label in worst_first(labels, out_as_measured))
    if note and Reason.BAD_DATA.label() in labels:
        words += f" ({note})"
    if status in ("flagged", "unscored"):
        return words
    found = [f"{name} measured out of spec" for name in out_as_measured]  # where no verdict was kept
    return "; ".join(filter(None, [status, *found, words]))


def labels_where(conditions: Mapping[str, Bools], rows: int) -> pl.Series:
    """List, for each row, the labels whose condition holds."""
    met = {label: holds for label, holds in conditions.items() if holds.any()}
    if not met:
        return repeated((), pl.List(pl.String), rows)
    table = np.column_stack(list(met.values()))
    packed = np.packbits(table, axis=1)
    patterns = packed.view(f"S{packed.shape[1]}")[:, 0]  # few are distinct, and each list is built once
    _, examples, kinds = np.unique(patterns, return_index=True, return_inverse=True)
    lists = [list(compress(met, table[row])) for row in examples]
    return pl.Series(lists, dtype=pl.List(pl.String)).gather(kinds)


def with_labels(reasons: pl.Series, conditions: Mapping[str, Bools]) -> pl.Series:
    if not any(holds.any() for holds in conditions.values()):
        return reasons
    return reasons.list.concat(labels_where(conditions, len(reasons)))


def worst_severities(reasons: pl.Series) -> Ints:
    """Give the severity of each row's worst reason, or 0 if it has none."""
    severities = np.zeros(len(reasons), dtype=np.intp)
    # `list.len` starts the query engine, and Arrow's own way to numpy imports pandas.
    rows = np.flatnonzero(np.diff(np.from_dlpack(reasons.to_arrow().offsets)))
    severities[rows] = [max(reason_of(each).severity for each in own) for own in reasons[rows].to_list()]
    return severities


# Expressions on the `reasons` column of a table of wafers or lots.


def has_label(label: str) -> pl.Expr:
    return pl.col("reasons").list.contains(label)


def has_reason(reason: Reason) -> pl.Expr:
    """Test for a reason in any measurement."""
    return reason_codes().list.contains(reason.label())


def reason_codes() -> pl.Expr:
    """Strip the labels of their measurements."""
    return pl.col("reasons").list.eval(code_of(pl.element()))


def is_doubted() -> pl.Expr:
    """Test for one of WARNINGS."""
    codes = [reason.code for reason in WARNINGS]
    return pl.col("reasons").list.eval(code_of(pl.element()).is_in(codes)).list.any()


def code_of(label: pl.Expr) -> pl.Expr:
    return label.str.split(":").list.first()
