"""A column of dates and one of times of day to one column of text, which reads like any other time."""

import re

import polars as pl

from hcm_monitor.logs.cells.labels import as_text
from hcm_monitor.logs.cells.parsed import NO_READING

# Spreadsheets and databases fill in the half that a cell lacks.
_MIDNIGHT = r"(?i)[ t](0?0:00(:00(\.0+)?)?|12:00(:00)? ?am)(z|\+00:00)?$"
_DAY_ZERO = r"^(1899-12-3[01]|1900-01-01|1904-01-01|1970-01-01)[ T]|^0 days "
_EXCEL_DAY = r"^\d{5}$"
_EXCEL_EPOCH = 25569  # days from Excel's day zero to 1970
_WHOLE_HOUR = r"^([01]?\d|2[0-4])$"
_HOUR = re.compile(r"(?i)(^|[\W_])(hours?|hrs?|hh?|stunde|std|[時时시])$")
_MILLIS_PER_DAY = 86_400_000
_NANOS_PER_MILLI = 1_000_000


def join_date_and_clock(dates: pl.Series, clocks: pl.Series, name: str) -> pl.Series:
    """A row with no time of day keeps its date, and one with no date has no time. `name` is the clock's."""
    date = _date_text(dates, name)
    clock = _clock_text(clocks, name, may_be_hours=bool(_HOUR.search(name)) or date.n_unique() > 2)
    return (date + " " + clock).zip_with(clock.is_not_null(), date)


def _filled_text(cells: pl.Series, name: str) -> pl.Series:
    text = as_text(cells, name).str.replace(r"^(\d+)\.0$", "$1")
    return text.set(text.str.contains(NO_READING), None)


def _date_text(cells: pl.Series, name: str) -> pl.Series:
    if cells.dtype == pl.Datetime:
        cells = cells.dt.date()
    text = _filled_text(cells, name).str.replace(_MIDNIGHT, "")
    excel_days = text.str.extract(_EXCEL_DAY, 0).cast(pl.Int32, strict=False)
    from_excel = (excel_days - _EXCEL_EPOCH).cast(pl.Date).cast(pl.String)
    return from_excel.fill_null(text)


def _clock_text(cells: pl.Series, name: str, may_be_hours: bool = False) -> pl.Series:
    """In one lot's rows, 5 may as well be HHMM for five past midnight."""
    if cells.dtype == pl.Duration:
        cells = cells.dt.total_nanoseconds().cast(pl.Time, strict=False)
    if cells.dtype == pl.Time:
        return cells.dt.to_string("%H:%M:%S%.f")
    text = _filled_text(cells, name).str.replace(_DAY_ZERO, "")
    numbers = text.str.replace(",", ".").cast(pl.Float64, strict=False)
    if not numbers.count():
        return text
    if (numbers < 1).all():  # fractions of a day
        millis = (numbers * _MILLIS_PER_DAY).round().cast(pl.Int64, strict=False)
        return _clock_text((millis * _NANOS_PER_MILLI).cast(pl.Time, strict=False), name)
    if may_be_hours and text.str.contains(_WHOLE_HOUR).all():
        return text + ":00"
    digits = text.str.extract(r"^\d{1,6}$", 0)
    has_seconds = (digits.str.len_chars() > len("HHMM")).any()
    padded = digits.str.zfill(6) if has_seconds else digits.str.zfill(4) + "00"
    return padded.str.replace(r"(..)(..)(..)", "$1:$2:$3").fill_null(text)
