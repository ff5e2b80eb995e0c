"""Cells to text: ids, context values, steps and classes."""

import math

import polars as pl

from hcm_monitor.errors import HcmError
from hcm_monitor.profile import Derived, Limits, fold

_NO_LABEL = ["", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "\\N", "#REF!", "#VALUE!"]
_PADDING = " \0\t\r\n\u00a0\u202f\u3000\u200b\ufeff"


def as_text(cells: pl.Series, name: str) -> pl.Series:
    """Stripped text, with null for an empty cell."""
    if cells.dtype.is_nested() or cells.dtype == pl.Object:
        raise HcmError(
            f"Column {name!r} holds lists or objects.", "Export one value per cell, or leave it out."
        )
    try:
        text = cells.cast(pl.String).str.strip_chars(_PADDING)
    except pl.exceptions.PolarsError:
        raise HcmError(f"Column {name!r} cannot be read as text.", "Export it as UTF-8 text.") from None
    return text.set(text == "", None)


def to_labels(cells: pl.Series, name: str) -> pl.Series:
    """Text in which 7, 7.0 and "7" agree, while 007 and 12345.10 stay as they are."""
    if cells.dtype.is_integer():
        return cells.cast(pl.String)
    if cells.dtype.is_float():
        whole = cells.cast(pl.Int64, strict=False)
        return whole.cast(pl.String).zip_with(
            (whole == cells).fill_null(False), cells.fill_nan(None).cast(pl.String)
        )
    text = as_text(cells, name)
    if cells.dtype == pl.Decimal:
        return text.str.replace(r"\.0+$", "")
    distinct = text.unique().drop_nulls()
    clean = _spelled_alike(distinct)
    return text if clean.equals(distinct) else text.replace(distinct, clean)


def _spelled_alike(text: pl.Series) -> pl.Series:
    text = text.str.normalize("NFC").str.replace(r'^="(.*)"$', "$1").str.replace(r"^(-?\d+)\.0$", "$1")
    text = text.str.replace(r"^(TRUE|True)$", "true").str.replace(r"^(FALSE|False)$", "false")
    return text.set(text.is_in(_NO_LABEL), None)


def folded(labels: pl.Series) -> pl.Series:
    """Labels that become part of a column's name are compared as names are."""
    distinct = labels.drop_nulls().unique()
    return labels.replace(distinct, pl.Series([fold(label) for label in distinct], dtype=pl.String))


def grouped(rule: Derived, labels: pl.Series, numbers: pl.Series | None) -> pl.Series:
    """The first group that fits. With lists only, a value in no group stays as it is."""
    choices = []
    for name, group in rule.groups.items():
        if isinstance(group, Limits):
            lower = -math.inf if group.lower is None else group.lower
            fits = pl.lit(numbers).is_between(lower, math.inf if group.upper is None else group.upper, "left")
        else:
            fits = pl.lit(labels).is_in(_spelled_alike(pl.Series(group, dtype=pl.String)).to_list())
        choices.append(pl.when(fits).then(pl.lit(name)))
    return pl.select(pl.coalesce(*choices, labels if numbers is None else None)).to_series()
