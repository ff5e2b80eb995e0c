"""Cells to times. A time with a zone is moved to the profile's zone; one without stays as written."""

import re
from collections.abc import Mapping
from datetime import MAXYEAR, MINYEAR, date, timedelta

import polars as pl

from hcm_monitor.errors import HcmError
from hcm_monitor.logs.cells.labels import as_text
from hcm_monitor.logs.cells.numbers import MICROS_PER_SECOND
from hcm_monitor.logs.cells.parsed import NO_READING, Parsed
from hcm_monitor.profile import FileSettings

TIME = pl.Datetime("us")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_TIME_PARTS = (
    r"^(?<day>.*?)"
    r"(?:(?:[ ,_]+|t)(?:at )?"
    r"(?<korean_half>오전 |오후 )?"
    r"(?<hour>\d{1,2}):(?<minute>\d{2})(?::(?<second>\d{2}(?:[.,]\d+)?))?"
    r" ?(?<half>[ap])?(?:\.?m\.?)?"
    r" ?(?<utc>z|utc|gmt)?"
    r" ?(?:(?<sign>[+-])(?<zone_hours>\d{1,2}):?(?<zone_minutes>\d{2})?)?"
    r")?$"
)
_WITHOUT_COLONS = r"^(\d{8}|\d{4}-\d\d-\d\d)[t _](\d\d)[-.]?(\d\d)[-.]?(\d\d)"  # 20260314_083000
_WEEKDAY_OR_ORDINAL = r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b"
_FIRST_SHORT_YEAR = 70  # 70 is 1970, and 69 is 2069

_MICROS_PER = {"seconds": 1e6, "milliseconds": 1e3, "microseconds": 1.0, "nanoseconds": 1e-3}
_MICROS_PER_MINUTE = 60_000_000
_MILLIS_PER_DAY = 86400e3
_EXCEL_EPOCH = 25569  # days from Excel's day zero to 1970

Days = Mapping[str, date | None]  # by spelling; None if it is no date


class TimeReader:
    """Reads the batches of one file, and remembers whether its dates put the day or the month first."""

    def __init__(self, settings: FileSettings) -> None:
        self.settings = settings
        self.date_order: str | None = settings.date_order
        self.saw_zone = False
        self.saw_no_zone = False

    def read(self, cells: pl.Series, name: str) -> Parsed:
        none_unreadable = pl.Series(dtype=pl.String)
        if cells.dtype in (pl.Datetime, pl.Date):
            return Parsed(self._from_datetimes(cells), none_unreadable)
        if cells.dtype.is_numeric() and not self._stated_pattern():
            return Parsed(self._from_numbers(cells.cast(pl.Float64), name), none_unreadable)
        text = as_text(cells, name)
        text = text.set(text.str.contains(NO_READING), None)
        times = self._from_text(text, name)
        return Parsed(times, text.filter(times.is_null()).drop_nulls())

    def _stated_pattern(self) -> str | None:
        """files.time_format is either a pattern such as %d/%m/%Y, or a unit."""
        stated = self.settings.time_format
        return stated if stated and "%" in stated else None

    def _stated_unit(self) -> str | None:
        stated = self.settings.time_format
        return stated if stated in (*_MICROS_PER, "excel") else None

    def _from_datetimes(self, times: pl.Series) -> pl.Series:
        if getattr(times.dtype, "time_zone", None) is None:
            self.saw_no_zone = True
        else:
            self.saw_zone = True
            times = times.dt.convert_time_zone(self.settings.time_zone or "UTC").dt.replace_time_zone(None)
        times = times.cast(TIME, strict=False)
        return times.set(~times.dt.year().is_between(MINYEAR, MAXYEAR), None)

    def _from_text(self, text: pl.Series, name: str) -> pl.Series:
        if pattern := self._stated_pattern():
            times = _by_pattern(text, pattern)
            if times.count():  # otherwise this file is written in another way
                return self._from_datetimes(times)
        numbers = text.str.replace(",", ".").cast(pl.Float64, strict=False)
        if numbers.count() >= text.count() / 2:
            return self._from_numbers(numbers, name)
        return self._from_free_text(text, name)

    def _from_numbers(self, numbers: pl.Series, name: str) -> pl.Series:
        numbers = numbers.fill_nan(None)
        median = numbers.median()
        if not isinstance(median, float):  # every cell is empty
            return numbers.cast(pl.Int64).cast(TIME)
        unit = self._stated_unit()
        if unit is None and _is_date_in_digits(median):
            digits = numbers.cast(pl.Int64, strict=False).cast(pl.String)
            digits = digits.str.pad_end(len("YYYYmmddHHMMSS"), "0")
            return self._from_datetimes(digits.str.to_datetime("%Y%m%d%H%M%S", strict=False))
        unit = unit or _guess_unit(median, name)
        if unit == "excel":  # a day's fraction is good to a millisecond
            millis = ((numbers - _EXCEL_EPOCH) * _MILLIS_PER_DAY).round()
            micros = (millis * 1000).cast(pl.Int64, strict=False)
            return self._from_datetimes(micros.cast(TIME))
        micros = (numbers * _MICROS_PER[unit]).round().cast(pl.Int64, strict=False)
        return self._from_datetimes(micros.cast(pl.Datetime("us", "UTC")))

    def _from_free_text(self, text: pl.Series, name: str) -> pl.Series:
        text = text.str.normalize("NFKC").str.to_lowercase()
        text = text.str.replace_all(r"\s+", " ")
        text = text.str.replace(_WITHOUT_COLONS, "$1 $2:$3:$4")
        parts = text.str.extract_groups(_TIME_PARTS).struct.unnest()

        spellings = parts["day"].drop_nulls().unique().sort().to_list()
        days = self._read_days(spellings, name)
        midnight = parts["day"].replace_strict(days, default=None, return_dtype=pl.Date).cast(TIME)
        clock = parts.select(since_midnight=_since_midnight(), offset=_utc_offset())
        as_written = midnight + clock["since_midnight"]

        has_zone = clock["offset"].is_not_null()
        if (~has_zone & as_written.is_not_null()).any():
            self.saw_no_zone = True
        if not has_zone.any():
            return as_written
        in_utc = (as_written - clock["offset"]).dt.replace_time_zone("UTC")
        return self._from_datetimes(in_utc).zip_with(has_zone, as_written)

    def _read_days(self, spellings: list[str], name: str) -> Days:
        day_first = {text: _parse_day(text, day_first=True) for text in spellings}
        month_first = {text: _parse_day(text, day_first=False) for text in spellings}
        if self.date_order is None:
            self.date_order = _infer_date_order(day_first, month_first, name)
        return month_first if self.date_order == "month_first" else day_first


def at_end_of_day(times: pl.Series, cells: pl.Series) -> pl.Series:
    """Move `times` to the last instant of their day, if the cells that they came from are dates alone."""
    has_no_clock = cells.dtype == pl.String and not cells.str.contains(":", literal=True).any()
    if not (cells.dtype == pl.Date or has_no_clock) or not (times == times.dt.truncate("1d")).all():
        return times
    return times + timedelta(days=1, microseconds=-1)


def looks_like_times(cells: pl.Series) -> bool:
    if cells.dtype == pl.String:
        like_times = int(cells.str.contains(r"\d:\d\d|\d[-/]\d+[-/]\d").sum())
        return like_times > cells.count() / 2
    return cells.dtype in (pl.Datetime, pl.Date)


def to_seconds(times: pl.Series) -> pl.Series:
    return times.dt.epoch("us") / MICROS_PER_SECOND


def _by_pattern(text: pl.Series, pattern: str) -> pl.Series:
    try:
        return text.str.to_datetime(pattern.replace(".%f", "%.f"), time_unit="us", strict=False)
    except pl.exceptions.PolarsError:
        cause = f"files.time_format {pattern!r} is not a complete format."
        raise HcmError(cause, "Write it as in %d/%m/%Y %H:%M:%S.") from None


def _is_date_in_digits(number: float) -> bool:
    """Like 20260314 or 20260314083000, in the years 1900 to 2199."""
    return 1900_00_00 < number < 2200_00_00 or 1900_00_00_000000 < number < 2200_00_00_000000


def _guess_unit(median: float, name: str) -> str:
    """Each unit puts the years 1973 to 2100 in a range of its own."""
    if 26_000 < median < 73_000:
        return "excel"
    for unit, micros in _MICROS_PER.items():
        if 1e14 < median * micros < 4.2e15:
            return unit
    raise HcmError(
        f"Column {name!r} has numbers like {median:g}, which are not recognisable as times.",
        "If they are, set files.time_format to seconds, milliseconds or excel.",
    )


def _infer_date_order(day_first: Days, month_first: Days, name: str) -> str | None:
    """Given each date read both ways. None if the order makes no difference."""
    differing = [text for text in day_first if day_first[text] != month_first[text]]
    if not differing:
        return None
    day_first_fits = all(day_first[text] for text in differing)
    month_first_fits = all(month_first[text] for text in differing)
    if day_first_fits and not month_first_fits:
        return "day_first"
    if month_first_fits and not day_first_fits:
        return "month_first"
    if day_first_fits and all(re.match(r"\d+\.\d+\.", text) for text in differing):
        return "day_first"  # no country writes month.day.year
    raise HcmError(
        f"Column {name!r} has dates like {differing[0]!r}: is the day or the month first?",
        "State it in the profile: `files: {date_order: day_first}` or `month_first`.",
    )


def _whole_number(part: str) -> pl.Expr:
    return pl.col(part).cast(pl.Int64, strict=False)


def _since_midnight() -> pl.Expr:
    hour = _whole_number("hour").fill_null(0)
    minute = _whole_number("minute").fill_null(0)
    second = pl.col("second").str.replace(",", ".").cast(pl.Float64, strict=False).fill_null(0)

    afternoon = pl.coalesce(pl.col("half") == "p", pl.col("korean_half") == "오후 ")
    on_24_hour_clock = afternoon.is_null() | (hour > 12)
    hour = pl.when(on_24_hour_clock).then(hour).otherwise(hour % 12 + 12 * afternoon)

    minutes = hour * 60 + minute
    micros = minutes * _MICROS_PER_MINUTE + (second * MICROS_PER_SECOND).round().cast(pl.Int64)
    valid = (hour <= 24) & (minute < 60) & (second < 61)  # 24:00 and leap seconds occur
    return pl.when(valid).then(micros).cast(pl.Duration("us"))


def _utc_offset() -> pl.Expr:
    """Null for a time with no zone."""
    minutes = _whole_number("zone_hours") * 60 + _whole_number("zone_minutes").fill_null(0)
    signed = pl.when(pl.col("sign") == "-").then(-minutes).otherwise(minutes)
    zero_if_utc = pl.when(pl.col("utc").is_not_null()).then(0)
    return (pl.coalesce(signed, zero_if_utc) * _MICROS_PER_MINUTE).cast(pl.Duration("us"))


def _parse_day(text: str, *, day_first: bool) -> date | None:
    text = re.sub(_WEEKDAY_OR_ORDINAL, "", text)
    text = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", text)
    parts = re.findall(r"\d+|[a-z]+", text)
    if len(parts) != 3:
        return None
    if len(parts[0]) == 4 and parts[0].isdigit():
        year, month, day = parts
    elif parts[1].isalpha() or (day_first and not parts[0].isalpha()):
        day, month, year = parts
    else:
        month, day, year = parts
    try:
        month_number = _MONTHS.index(month[:3]) + 1 if month.isalpha() else int(month)
        return date(_full_year(year), month_number, int(day))
    except (ValueError, OverflowError):
        return None


def _full_year(digits: str) -> int:
    year = int(digits)
    if len(digits) > 2:
        return year
    return 1900 + year if year >= _FIRST_SHORT_YEAR else 2000 + year
