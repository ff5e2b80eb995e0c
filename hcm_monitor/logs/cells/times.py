"""Cells to times. A time with a zone is moved to the profile's zone; one without stays as written."""

import re
from datetime import date

import polars as pl

from hcm_monitor.errors import HcmError
from hcm_monitor.logs.cells.labels import as_text
from hcm_monitor.logs.cells.numbers import NO_READING
from hcm_monitor.profile import FileSettings

TIME = pl.Datetime("us")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_PARTS = (
    r"^(?<day>.*?)(?:(?:[ ,_]+|t)(?:at )?(?<before>오전 |오후 )?"
    r"(?<h>\d{1,2}):(?<m>\d{2})(?::(?<s>\d{2}(?:[.,]\d+)?))?"
    r" ?(?<half>[ap])?(?:\.?m\.?)? ?(?<utc>z|utc|gmt)? ?(?:(?<sign>[+-])(?<zh>\d{1,2}):?(?<zm>\d{2})?)?)?$"
)
_UNITS = {"seconds": 1e6, "milliseconds": 1e3, "microseconds": 1.0, "nanoseconds": 1e-3, "excel": 86400e6}
_EXCEL_EPOCH = 25569  # days from Excel's day zero to 1970


class TimeReader:
    """Reads the batches of one file, and remembers whether its dates put the day or the month first."""

    def __init__(self, settings: FileSettings) -> None:
        self.settings = settings
        self.order: str | None = settings.date_order
        self.zoned: set[bool] = set()

    def read(self, cells: pl.Series, name: str) -> tuple[pl.Series, pl.Series]:
        """The times, and the cells that hold something else."""
        if cells.dtype in (pl.Datetime, pl.Date):
            return self._typed(cells), pl.Series(dtype=pl.String)
        if cells.dtype.is_numeric() and "%" not in (self.settings.time_format or ""):
            return self._counted(cells.cast(pl.Float64), name), pl.Series(dtype=pl.String)
        text = as_text(cells, name)
        text = text.set(text.str.contains(NO_READING), None)
        times = self._written(text, name)
        return times, text.filter(times.is_null()).drop_nulls()

    def _typed(self, times: pl.Series) -> pl.Series:
        zoned = getattr(times.dtype, "time_zone", None) is not None
        self.zoned.add(zoned)
        if zoned:
            times = times.dt.convert_time_zone(self.settings.time_zone or "UTC").dt.replace_time_zone(None)
        times = times.cast(TIME, strict=False)
        return times.set(~times.dt.year().is_between(1, 9999), None)

    def _written(self, text: pl.Series, name: str) -> pl.Series:
        stated = self.settings.time_format or ""
        if "%" in stated:
            try:
                times = text.str.to_datetime(stated.replace(".%f", "%.f"), time_unit="us", strict=False)
            except pl.exceptions.PolarsError:
                cause = f"files.time_format {stated!r} is not a complete format."
                raise HcmError(cause, "Write it as in %d/%m/%Y %H:%M:%S.") from None
            if times.count():  # otherwise this file is written in another way
                return self._typed(times)
        numbers = text.str.replace(",", ".").cast(pl.Float64, strict=False)
        if 2 * numbers.count() >= text.count():
            return self._counted(numbers, name)
        return self._spelled(text, name)

    def _counted(self, numbers: pl.Series, name: str) -> pl.Series:
        numbers = numbers.fill_nan(None)
        middle = numbers.median()
        if not isinstance(middle, float):
            return numbers.cast(pl.Int64).cast(TIME)
        unit = self.settings.time_format if self.settings.time_format in _UNITS else None
        if unit is None and (1.9e7 < middle < 2.2e7 or 1.9e13 < middle < 2.2e13):
            digits = numbers.cast(pl.Int64, strict=False).cast(pl.String).str.pad_end(14, "0")
            return self._typed(digits.str.to_datetime("%Y%m%d%H%M%S", strict=False))
        unit = unit or _unit_of(middle, name)
        if unit == "excel":  # a day's fraction is good to a millisecond
            milliseconds = ((numbers - _EXCEL_EPOCH) * 86400e3).round()
            return self._typed((milliseconds * 1000).cast(pl.Int64, strict=False).cast(TIME))
        micros = (numbers * _UNITS[unit]).round().cast(pl.Int64, strict=False)
        return self._typed(micros.cast(pl.Datetime("us", "UTC")))

    def _spelled(self, text: pl.Series, name: str) -> pl.Series:
        text = text.str.normalize("NFKC").str.to_lowercase().str.replace_all(r"\s+", " ")
        text = text.str.replace(r"^(\d{8}|\d{4}-\d\d-\d\d)[t _](\d\d)[-.]?(\d\d)[-.]?(\d\d)", "$1 $2:$3:$4")
        parts = text.str.extract_groups(_PARTS).struct.unnest()
        days = self._days(parts["day"].drop_nulls().unique().sort().to_list(), name)
        day = parts["day"].replace_strict(days, default=None, return_dtype=pl.Date).cast(TIME)
        clock = parts.select(_since_midnight(), _offset())
        written = day + clock["since"]
        zoned = clock["offset"].is_not_null()
        if (~zoned & written.is_not_null()).any():
            self.zoned.add(False)
        if not zoned.any():
            return written
        return self._typed((written - clock["offset"]).dt.replace_time_zone("UTC")).zip_with(zoned, written)

    def _days(self, spellings: list[str], name: str) -> dict[str, date | None]:
        readings = {text: (_day(text, day_first=True), _day(text, day_first=False)) for text in spellings}
        if self.order is None:
            fits = {(bool(one), bool(other)) for one, other in readings.values() if bool(one) != bool(other)}
            unsure = [text for text, (one, other) in readings.items() if one != other]
            if len(fits) == 1:
                self.order = "day_first" if fits.pop()[0] else "month_first"
            elif unsure and not fits and all(re.match(r"\d+\.\d+\.", text) for text in unsure):
                self.order = "day_first"  # no country writes month.day.year
            elif unsure:
                raise HcmError(
                    f"Column {name!r} has dates like {unsure[0]!r}: is the day or the month first?",
                    "State it in the profile: `files: {date_order: day_first}` or `month_first`.",
                )
        return {text: pair[self.order == "month_first"] for text, pair in readings.items()}


def looks_like_times(cells: pl.Series) -> bool:
    if cells.dtype == pl.String:
        return 2 * int(cells.str.contains(r"\d:\d\d|\d[-/]\d+[-/]\d").sum()) > cells.count()
    return cells.dtype in (pl.Datetime, pl.Date)


def _unit_of(middle: float, name: str) -> str:
    """Each unit puts the years 1973 to 2100 in a range of its own."""
    if 26_000 < middle < 73_000:
        return "excel"
    for unit, micros in _UNITS.items():
        if unit != "excel" and 1e14 < middle * micros < 4.2e15:
            return unit
    raise HcmError(
        f"Column {name!r} has numbers like {middle:g}, which are not recognisable as times.",
        "If they are, set files.time_format to seconds, milliseconds or excel.",
    )


def _since_midnight() -> pl.Expr:
    hour, minute = (pl.col(part).cast(pl.Int64, strict=False).fill_null(0) for part in "hm")
    second = pl.col("s").str.replace(",", ".").cast(pl.Float64, strict=False).fill_null(0)
    afternoon = pl.coalesce(pl.col("half") == "p", pl.col("before") == "오후 ")
    hour = pl.when(afternoon.is_null() | (hour > 12)).then(hour).otherwise(hour % 12 + 12 * afternoon)
    micros = (hour * 60 + minute) * 60_000_000 + (second * 1e6).round().cast(pl.Int64)
    return pl.when(hour <= 24, minute < 60, second < 61).then(micros).cast(pl.Duration("us")).alias("since")


def _offset() -> pl.Expr:
    minutes = pl.col("zh").cast(pl.Int64, strict=False) * 60 + pl.col("zm").cast(
        pl.Int64, strict=False
    ).fill_null(0)
    signed = pl.when(pl.col("sign") == "-").then(-minutes).otherwise(minutes)
    known = pl.coalesce(signed, pl.when(pl.col("utc").is_not_null()).then(0))
    return (known * 60_000_000).cast(pl.Duration("us")).alias("offset")


def _day(text: str, *, day_first: bool) -> date | None:
    text = re.sub(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b", "", text)
    parts = re.findall(r"\d+|[a-z]+", re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", text))
    if len(parts) != 3:
        return None
    if len(parts[0]) == 4 and parts[0].isdigit():
        year, month, day = parts
    elif parts[1].isalpha() or (day_first and not parts[0].isalpha()):
        day, month, year = parts
    else:
        month, day, year = parts
    try:
        number = _MONTHS.index(month[:3]) + 1 if month.isalpha() else int(month)
        century = 0 if len(year) > 2 else 2000 if int(year) < 70 else 1900
        return date(century + int(year), number, int(day))
    except (ValueError, OverflowError):
        return None
