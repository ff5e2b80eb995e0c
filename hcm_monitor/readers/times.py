"""Read cells as times, and keep the line's own clock.

A time with a zone is moved to the profile's zone; one without stays as written.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import MAXYEAR, MINYEAR, datetime, timedelta
from typing import Self

import polars as pl

from hcm_monitor.errors import SettingError
from hcm_monitor.profile import FileSettings
from hcm_monitor.readers.cells import MICROS_PER_SECOND, NO_READING, WITH_DAYS, Parsed, as_text
from hcm_monitor.readers.dates import DateOrder, infer_date_order, read_days, take_apart

TIME = pl.Datetime("us")
TO_END_OF_DAY = timedelta(days=1, microseconds=-1)
# Outside these years a time is a placeholder, a time of day alone, or of another calendar.
FIRST_YEAR = 1970
LAST_YEAR = 2099
_ISO = "%Y-%m-%d %H:%M:%S%.f"
_PLAIN_ISO = r"^\d{4}-\d\d-\d\d[T ]([01]\d|2[0-3]):\d\d:[0-5]\d(\.\d{1,6})?$"

# A count that lands outside these may start elsewhere. Fixed, so that a file always reads alike.
EARLIEST_LIKELY = datetime(2000, 1, 1)
LATEST_LIKELY = datetime(2045, 1, 1)
_EARLIEST_GUESS = datetime(1973, 1, 1)  # from here on, each unit has a range of its own
_UNIX_START = datetime(1970, 1, 1)
_MICROSECOND = timedelta(microseconds=1)
_MICROS_PER = {
    "days": 86400e6,
    "seconds": 1e6,
    "milliseconds": 1e3,
    "microseconds": 1.0,
    "ticks": 0.1,
    "nanoseconds": 1e-3,
}
_SHORT_FOR = {unit: f"{unit} since 1970-01-01 UTC" for unit in _MICROS_PER if unit.endswith("seconds")}

_OTHER_EPOCHS = {  # to suggest, never to assume
    "LabVIEW": "seconds since 1904-01-01 UTC",
    "NTP": "seconds since 1900-01-01 UTC",
    "SAS": "seconds since 1960-01-01",
    "SPSS": "seconds since 1582-10-14",
    ".NET": "ticks since 0001-01-01",
    "Windows": "ticks since 1601-01-01 UTC",
    "a modified Julian date": "days since 1858-11-17 UTC",
}
_UNCLEAR_DIGITS = ("%Y%m%d%H%M", "%y%m%d%H%M%S", "%Y%m%d%H")  # as long as a count of seconds or milliseconds
_WITH_HUNDREDTHS = r"20\d\d(0[1-9]|1[0-2])[0-3]\d[0-2]\d([0-5]\d){2}\d\d"

_MIDNIGHT = r"(?i)[ t](0?0:00(:00(\.0+)?)?|12:00(:00)? ?am)(z|\+00:00)?$"
_DAY_ZERO = r"^(1899-12-3[01]|1900-01-01|1904-01-01|1970-01-01)[ T]|^0 days "
_EXCEL_EPOCH = 25569  # days from Excel's day zero to 1970
_WHOLE_HOUR = r"^([01]?\d|2[0-4])$"
_NAMES_AN_HOUR = re.compile(r"(?i)(^|[\W_])(hours?|hrs?|hh?|stunde|std|[時时시])$")
_MILLIS_PER_DAY = 86_400_000
_NANOS_PER_MILLI = 1_000_000

NEWEST_ROWS = 200  # the clock is their median, so that one lot with a wrong date cannot move it
PLAUSIBLE = timedelta(days=730)  # a time further from the newest known is taken for a mistake
CLOCK_LAG = timedelta(days=3)  # the line's clock stands still over a weekend
JUMP = timedelta(days=7)  # a longer step may be a stoppage, or a tool's clock that is wrong


class TimeReader:
    """Reads the batches of one file, and remembers which field its dates put first."""

    def __init__(self, settings: FileSettings) -> None:
        self.settings = settings
        self.date_order: DateOrder | None = settings.date_order
        self.saw_zone = False
        self.saw_no_zone = False

    def read(self, cells: pl.Series, name: str) -> Parsed:
        """Read a column of times, numbers or text."""
        stated = self.settings.time_format or ""  # a pattern such as %d/%m/%Y, or an epoch
        if cells.dtype in (pl.Datetime, pl.Date):
            return Parsed(self._from_datetimes(cells))
        if cells.dtype.is_numeric() and "%" not in stated:
            return Parsed(self._from_numbers(cells.cast(pl.Float64), name))
        text = as_text(cells, name)
        text = text.set(text.str.contains(NO_READING), None)
        times = self._from_text(text, name, stated)
        return Parsed(times, text.filter(times.is_null()).drop_nulls())

    def _from_datetimes(self, times: pl.Series) -> pl.Series:
        if getattr(times.dtype, "time_zone", None) is None:
            self.saw_no_zone = True
        else:
            self.saw_zone = True
            zone = self.settings.time_zone or "UTC"
            try:
                times = times.dt.convert_time_zone(zone).dt.replace_time_zone(None)
            except pl.exceptions.PolarsError:
                cause = f"Times cannot be converted to files.time_zone {zone!r}."
                raise SettingError(
                    cause, "Name the line's own zone in the profile, as in Asia/Seoul."
                ) from None
        times = times.cast(TIME, strict=False)
        is_outside = _is_outside(times, MINYEAR, MAXYEAR)  # polars holds more times than Python can
        return times.set(is_outside, None) if is_outside.any() else times

    def _from_text(self, text: pl.Series, name: str, stated: str) -> pl.Series:
        if "%" in stated:
            times = _by_pattern(text, stated)
            if times.count():  # otherwise this file is written in another way
                return self._from_datetimes(times)
        if text.str.contains(_PLAIN_ISO).all():  # the usual case, which needs no taking apart
            times = text.str.replace("T", " ").str.to_datetime(_ISO, time_unit="us", strict=False)
            if times.count():
                return self._from_datetimes(times)
        numbers = text.str.replace(",", ".").cast(pl.Float64, strict=False)
        if numbers.count() >= text.count() / 2:
            return self._from_numbers(numbers, name)
        return self._from_free_text(text, name)

    def _from_numbers(self, numbers: pl.Series, name: str) -> pl.Series:
        numbers = numbers.fill_nan(None)
        median = numbers.quantile(0.5, "lower")
        if not isinstance(median, float):  # every cell is empty
            return numbers.cast(pl.Int64).cast(TIME)
        stated = self.settings.time_format or ""
        if " since " in stated or stated in _SHORT_FOR:
            return self._from_datetimes(_Epoch.parse(stated).times(numbers))
        if _is_date_in_digits(median):
            digits = numbers.cast(pl.Int64, strict=False).cast(pl.String)
            digits = digits.str.pad_end(len("YYYYmmddHHMMSSfff"), "0")
            return self._from_datetimes(digits.str.to_datetime("%Y%m%d%H%M%S%3f", strict=False))
        numbers = numbers.set(numbers <= 0, None)  # a time that was never set
        return self._from_datetimes(_guess_epoch(median, name).times(numbers))

    def _from_free_text(self, text: pl.Series, name: str) -> pl.Series:
        parts = take_apart(text)
        by_order = read_days(parts["day"].drop_nulls().unique().sort().to_list())
        self.date_order = self.date_order or infer_date_order(by_order, name)
        days = by_order[self.date_order or "day_first"]
        midnight = parts["day"].replace_strict(days, default=None, return_dtype=pl.Date).cast(TIME)
        as_written = midnight + parts["since_midnight"]

        has_zone = parts["offset"].is_not_null()
        self.saw_no_zone |= (~has_zone & as_written.is_not_null()).any()
        if not has_zone.any():
            return as_written
        in_utc = (as_written - parts["offset"]).dt.replace_time_zone("UTC")
        return self._from_datetimes(in_utc).zip_with(has_zone, as_written)


def _by_pattern(text: pl.Series, pattern: str) -> pl.Series:
    spelled = pattern
    if re.search("%[HI]", pattern) and "%M" not in pattern:  # polars takes no hour without its minute
        spelled += " %M"
        text += " 00"
    if ",%f" in pattern:
        spelled = spelled.replace(",", ".")
        text = text.str.replace_all(",", ".", literal=True)
    # To polars a bare %f counts nanoseconds, while people mean the fraction of a second.
    spelled = spelled.replace(".%f", "%.f")
    choices = dict.fromkeys(spelled.replace("%f", width) for width in ("%3f", "%6f", "%9f"))
    try:
        times = [text.str.to_datetime(choice, time_unit="us", strict=False) for choice in choices]
    except pl.exceptions.PolarsError:
        cause = f"files.time_format {pattern!r} is not a complete format."
        raise SettingError(cause, "Write it as in %d/%m/%Y %H:%M:%S.") from None
    return pl.select(pl.coalesce(times)).to_series()


def only_plausible(parsed: Parsed, cells: pl.Series) -> Parsed:
    """Count a time at which no wafer was made as unreadable."""
    is_implausible = _is_outside(parsed.values, FIRST_YEAR, LAST_YEAR)
    if not is_implausible.any():
        return parsed
    unreadable = pl.concat([parsed.unreadable, cells.filter(is_implausible).cast(pl.String)])
    return Parsed(parsed.values.set(is_implausible, None), unreadable)


def _is_outside(times: pl.Series, first_year: int, last_year: int) -> pl.Series:
    """Compared as numbers, which costs far less. Null where there is no time."""
    limits = (datetime(first_year, 1, 1), datetime(last_year, 12, 31) + TO_END_OF_DAY)
    first, last = ((limit - _UNIX_START) // _MICROSECOND for limit in limits)
    micros = times.cast(pl.Int64)
    return (micros < first) | (micros > last)


def at_end_of_day(times: pl.Series, cells: pl.Series) -> pl.Series:
    """Move `times` to the last instant of their day, if the cells that they came from are dates alone."""
    has_no_clock = cells.dtype == pl.String and not cells.str.contains(":", literal=True).any()
    if (cells.dtype == pl.Date or has_no_clock) and (times == times.dt.truncate("1d")).all():
        return times + TO_END_OF_DAY
    return times


def looks_like_times(cells: pl.Series) -> bool:
    if cells.dtype == pl.String:
        like_times = cells.str.contains(r"\d:\d\d|\d[-/]\d+[-/]\d") & ~cells.str.contains(WITH_DAYS)
        return int(like_times.sum()) > cells.count() / 2
    return cells.dtype in (pl.Datetime, pl.Date)


def to_seconds(times: pl.Series) -> pl.Series:
    return times.dt.epoch("us") / MICROS_PER_SECOND


# Times that are written as a count of some unit since some day

_SHORT_FOR["excel"] = "days since 1899-12-30"


@dataclass(frozen=True)
class _Epoch:
    unit: str
    start: datetime
    is_utc: bool  # or else it counts the line's own time

    @classmethod
    def parse(cls, time_format: str) -> Self:
        """Read `seconds`, `excel` or `seconds since 1904-01-01 UTC`."""
        found = re.fullmatch(
            r"(\w+) since (\d{4}-\d\d-\d\d)( UTC)?", _SHORT_FOR.get(time_format, time_format)
        )
        if found and found[1] in _MICROS_PER:
            with suppress(ValueError):
                return cls(found[1], datetime.fromisoformat(found[2]), is_utc=bool(found[3]))
        raise SettingError(
            f"files.time_format {time_format!r} is not a unit and a day.",
            f"Write it as in `seconds since 1904-01-01`, with one of {', '.join(_MICROS_PER)}.",
        )

    def times(self, numbers: pl.Series) -> pl.Series:
        micros_per_unit = _MICROS_PER[self.unit]
        start = (self.start - _UNIX_START) / _MICROSECOND
        micros = (numbers + start / micros_per_unit) * micros_per_unit
        if self.unit in ("days", "ticks"):  # as floats, they are good to a millisecond
            micros = (micros / 1000).round() * 1000
        zone = "UTC" if self.is_utc else None
        return micros.round().cast(pl.Int64, strict=False).cast(pl.Datetime("us", zone))

    def time(self, number: float) -> datetime:
        try:
            return self.start + timedelta(microseconds=number * _MICROS_PER[self.unit])
        except OverflowError:
            return datetime.max


def _is_date_in_digits(number: float) -> bool:
    """Like 20260314, 20260314083000 or, with hundredths as SECS/GEM writes it, 2026031408300000."""
    if 1900_00_00 < number < 2200_00_00 or 1900_00_00_000000 < number < 2200_00_00_000000:
        return True
    return re.fullmatch(_WITH_HUNDREDTHS, f"{number:.0f}") is not None


def _guess_epoch(typical: float, name: str) -> _Epoch:
    """Choose Excel's or 1970, whichever makes a typical number a likely time. Others land decades later."""
    digits = f"{typical:.0f}"
    column = f"Column {name!r} has numbers like {digits}"
    for pattern in _UNCLEAR_DIGITS:
        with suppress(ValueError):
            time = datetime.strptime(digits, pattern)
            if time.strftime(pattern) == digits and EARLIEST_LIKELY < time < LATEST_LIKELY:
                raise SettingError(
                    f"{column}, which may be the digits of {time:%Y-%m-%d %H:%M}.",
                    f"If so, put `files: {{time_format: '{pattern}'}}` in the profile; or else their unit.",
                )
    for epoch in map(_Epoch.parse, _SHORT_FOR):
        may_be_other = epoch.unit in ("milliseconds", "nanoseconds")  # twelve digits of a date, or ticks
        earliest = EARLIEST_LIKELY if may_be_other else _EARLIEST_GUESS
        if earliest < epoch.time(typical) < LATEST_LIKELY:
            return epoch

    cause = f"{column}, which are no plausible times since 1970."
    times = {source: _Epoch.parse(time_format).time(typical) for source, time_format in _OTHER_EPOCHS.items()}
    likely = [source for source, time in times.items() if EARLIEST_LIKELY < time < LATEST_LIKELY]
    if not likely:
        remedy = "Put their unit and start in the profile: `files: {time_format: seconds since 2000-01-01}`."
        raise SettingError(cause, remedy)
    source = max(likely, key=lambda source: times[source])
    raise SettingError(
        f"{cause} From {source}, that would be {times[source]:%Y-%m-%d}.",
        f"If so, put `files: {{time_format: {_OTHER_EPOCHS[source]}}}` in the profile.",
    )


# A date and a time of day in two columns. Spreadsheets and databases fill in the half that a cell lacks.


def join_date_and_clock(dates: pl.Series, clocks: pl.Series, name: str) -> pl.Series:
    """Join the columns into text that reads like any other time. `name` is the clock's.

    A row with no time of day keeps its date, and one with no date has no time.
    """
    date = _filled_text(dates.dt.date() if dates.dtype == pl.Datetime else dates, name)
    date = date.str.replace(_MIDNIGHT, "")
    excel_days = date.str.extract(r"^\d{5}$", 0).cast(pl.Int32, strict=False)
    date = (excel_days - _EXCEL_EPOCH).cast(pl.Date).cast(pl.String).fill_null(date)
    # In one lot's rows, 5 may as well be HHMM for five past midnight.
    may_be_hours = bool(_NAMES_AN_HOUR.search(name)) or date.n_unique() > 2
    clock = _clock_text(clocks, name, may_be_hours)
    return (date + " " + clock).zip_with(clock.is_not_null(), date)


def _filled_text(cells: pl.Series, name: str) -> pl.Series:
    text = as_text(cells, name).str.replace(r"^(\d+)\.0$", "$1")
    return text.set(text.str.contains(NO_READING), None)


def _clock_text(cells: pl.Series, name: str, may_be_hours: bool = False) -> pl.Series:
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


# The line's clock


@dataclass(frozen=True)
class LineClock:
    """The line's own time, by which ages are judged. The computer's would make every replay look stale."""

    now: datetime | None  # None until some logs have had a time
    trained_until: datetime | None
    last_jump: timedelta | None = None

    @property
    def newest_known(self) -> datetime | None:
        return max(filter(None, (self.now, self.trained_until)), default=None)

    def after(self, newest_times: Sequence[datetime]) -> Self:
        """Move on by the latest times in tonight's logs, in order. It runs backwards only to undo a jump."""
        known = self.newest_known
        times = [time for time in newest_times if known is None or abs(time - known) <= PLAUSIBLE]
        if not times:
            return self
        middle = times[len(times) // 2]
        if self.now is None:
            return replace(self, now=middle)
        step = middle - self.now
        if step > JUMP:
            return replace(self, now=middle, last_jump=step)
        if self.last_jump and step < -JUMP and abs(step + self.last_jump) <= JUMP:
            return replace(self, now=middle, last_jump=None)
        return replace(self, now=max(middle, self.now))
