"""Cells to times. A time with a zone is moved to the profile's zone; one without stays as written.

A column of dates and one of times of day to one column of text, which reads like any other time.

Times that are written as a count of some unit since some day.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import MAXYEAR, MINYEAR, UTC, datetime, timedelta

import polars as pl

from hcm_monitor.errors import SettingError
from hcm_monitor.profile import FileSettings
from hcm_monitor.readers.cells import MICROS_PER_SECOND, NO_READING, WITH_DAYS, Parsed, as_text
from hcm_monitor.readers.clock import EARLIEST_LIKELY, LATEST_LIKELY
from hcm_monitor.readers.dates import DateOrder, infer_date_order, parse_days, take_apart

_MICROS_PER = {
    "days": 86400e6,
    "seconds": 1e6,
    "milliseconds": 1e3,
    "microseconds": 1.0,
    "ticks": 0.1,
    "nanoseconds": 1e-3,
}
_UNIX_START = datetime(1970, 1, 1)
_SINCE_1970 = ("seconds", "milliseconds", "microseconds", "nanoseconds")
_SHORT_FOR = {unit: f"{unit} since 1970-01-01 UTC" for unit in _SINCE_1970}
_SHORT_FOR["excel"] = "days since 1899-12-30"
_OTHER_EPOCHS = {  # to suggest, never to assume
    "LabVIEW": "seconds since 1904-01-01 UTC",
    "NTP": "seconds since 1900-01-01 UTC",
    "SAS": "seconds since 1960-01-01",
    "SPSS": "seconds since 1582-10-14",
    ".NET": "ticks since 0001-01-01",
    "Windows": "ticks since 1601-01-01 UTC",
    "a modified Julian date": "days since 1858-11-17 UTC",
}
_DATES_IN_DIGITS = ("%Y%m%d%H%M", "%y%m%d%H%M%S", "%Y%m%d%H")
_EARLIEST_GUESS = datetime(1973, 1, 1)  # from here on, each unit has a range of its own


@dataclass(frozen=True)
class Epoch:
    unit: str
    start: datetime
    is_utc: bool  # or else it counts the line's own time

    def times(self, numbers: pl.Series) -> pl.Series:
        micros_per_unit = _MICROS_PER[self.unit]
        start = (self.start - _UNIX_START) / timedelta(microseconds=1)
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


def stated_epoch(time_format: str) -> Epoch | None:
    """Of `seconds`, `excel` or `seconds since 1904-01-01 UTC`. None for a pattern such as %d/%m/%Y."""
    if " since " not in time_format and time_format not in _SHORT_FOR:
        return None
    return _epoch(time_format)


def _epoch(time_format: str) -> Epoch:
    found = re.fullmatch(r"(\w+) since (\d{4}-\d\d-\d\d)( UTC)?", _SHORT_FOR.get(time_format, time_format))
    if found and found[1] in _MICROS_PER:
        with suppress(ValueError):
            return Epoch(found[1], datetime.fromisoformat(found[2]), is_utc=bool(found[3]))
    raise SettingError(
        f"files.time_format {time_format!r} is not a unit and a day.",
        f"Write it as in `seconds since 1904-01-01`, with one of {', '.join(_MICROS_PER)}.",
    )


def guess_epoch(typical: float, name: str) -> Epoch:
    """Excel's or 1970, whichever makes a typical number a likely time. Other epochs land decades later."""
    for pattern, time in _as_digits(typical).items():
        if EARLIEST_LIKELY < time < LATEST_LIKELY:
            raise SettingError(
                f"Column {name!r} has numbers like {typical:.0f}, "
                f"which may be the digits of {time:%Y-%m-%d %H:%M}.",
                f"If so, put `files: {{time_format: '{pattern}'}}` in the profile; or else their unit.",
            )
    for time_format in _SHORT_FOR:
        epoch = _epoch(time_format)
        may_be_other = epoch.unit in ("milliseconds", "nanoseconds")  # twelve digits of a date, or ticks
        earliest = EARLIEST_LIKELY if may_be_other else _EARLIEST_GUESS
        if earliest < epoch.time(typical) < LATEST_LIKELY:
            return epoch

    cause = f"Column {name!r} has numbers like {typical:.0f}, which are no plausible times since 1970."
    times = {source: _epoch(time_format).time(typical) for source, time_format in _OTHER_EPOCHS.items()}
    likely = [source for source, time in times.items() if EARLIEST_LIKELY < time < LATEST_LIKELY]
    if not likely:
        remedy = "Put their unit and start in the profile: `files: {time_format: seconds since 2000-01-01}`."
        raise SettingError(cause, remedy)
    source = max(likely, key=lambda source: times[source])
    raise SettingError(
        f"{cause} From {source}, that would be {times[source]:%Y-%m-%d}.",
        f"If so, put `files: {{time_format: {_OTHER_EPOCHS[source]}}}` in the profile.",
    )


def _as_digits(number: float) -> dict[str, datetime]:
    """By the patterns that fit."""
    digits = f"{number:.0f}"
    times = {}
    for pattern in _DATES_IN_DIGITS:
        with suppress(ValueError):
            time = datetime.strptime(digits, pattern)
            if time.strftime(pattern) == digits:
                times[pattern] = time
    return times


TIME = pl.Datetime("us")
# Outside these years a time is a placeholder, a time of day alone, or of another calendar.
FIRST_YEAR = 1970
LAST_YEAR = 2099
TO_END_OF_DAY = timedelta(days=1, microseconds=-1)
_FIRST_MICRO = int(datetime(FIRST_YEAR, 1, 1, tzinfo=UTC).timestamp() * MICROS_PER_SECOND)
_END_MICRO = int(datetime(LAST_YEAR + 1, 1, 1, tzinfo=UTC).timestamp() * MICROS_PER_SECOND)
_ISO = "%Y-%m-%d %H:%M:%S%.f"
_PLAIN_ISO = r"^\d{4}-\d\d-\d\d[T ]([01]\d|2[0-3]):\d\d:[0-5]\d(\.\d{1,6})?$"
_WITH_HUNDREDTHS = r"20\d\d(0[1-9]|1[0-2])[0-3]\d[0-2]\d([0-5]\d){2}\d\d"


class TimeReader:
    """Reads the batches of one file, and remembers which field its dates put first."""

    def __init__(self, settings: FileSettings) -> None:
        self.settings = settings
        self.date_order: DateOrder | None = settings.date_order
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
        """files.time_format is either a pattern such as %d/%m/%Y, or an epoch."""
        stated = self.settings.time_format
        return stated if stated and "%" in stated else None

    def _from_datetimes(self, times: pl.Series) -> pl.Series:
        if getattr(times.dtype, "time_zone", None) is None:
            self.saw_no_zone = True
        else:
            self.saw_zone = True
            times = _on_the_clock_in(times, self.settings.time_zone or "UTC")
        times = times.cast(TIME, strict=False)
        if _are_plausible(times):
            return times
        return times.set(~times.dt.year().is_between(MINYEAR, MAXYEAR), None)

    def _from_text(self, text: pl.Series, name: str) -> pl.Series:
        if pattern := self._stated_pattern():
            times = _by_pattern(text, pattern)
            if times.count():  # otherwise this file is written in another way
                return self._from_datetimes(times)
        if text.str.contains(_PLAIN_ISO).all():  # the usual case, which needs no taking apart
            times = text.str.replace("T", " ", literal=True).str.to_datetime(
                _ISO, time_unit="us", strict=False
            )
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
        epoch = stated_epoch(self.settings.time_format or "")
        if epoch is None and _is_date_in_digits(median):
            digits = numbers.cast(pl.Int64, strict=False).cast(pl.String)
            digits = digits.str.pad_end(len("YYYYmmddHHMMSSfff"), "0")
            return self._from_datetimes(digits.str.to_datetime("%Y%m%d%H%M%S%3f", strict=False))
        if epoch is None:
            epoch = guess_epoch(median, name)
            numbers = numbers.set(numbers <= 0, None)  # a time that was never set
        return self._from_datetimes(epoch.times(numbers))

    def _from_free_text(self, text: pl.Series, name: str) -> pl.Series:
        parts = take_apart(text)
        spellings = parts["day"].drop_nulls().unique().sort().to_list()
        self.date_order = self.date_order or infer_date_order(spellings, name)
        days = parse_days(spellings, self.date_order)
        midnight = parts["day"].replace_strict(days, default=None, return_dtype=pl.Date).cast(TIME)
        as_written = midnight + parts["since_midnight"]

        has_zone = parts["offset"].is_not_null()
        if (~has_zone & as_written.is_not_null()).any():
            self.saw_no_zone = True
        if not has_zone.any():
            return as_written
        in_utc = (as_written - parts["offset"]).dt.replace_time_zone("UTC")
        return self._from_datetimes(in_utc).zip_with(has_zone, as_written)


def only_plausible(parsed: Parsed, cells: pl.Series) -> Parsed:
    """A time at which no wafer was made counts as unreadable."""
    if _are_plausible(parsed.values):
        return parsed
    is_implausible = ~parsed.values.dt.year().is_between(FIRST_YEAR, LAST_YEAR).fill_null(True)
    unreadable = pl.concat([parsed.unreadable, cells.filter(is_implausible).cast(pl.String)])
    return Parsed(parsed.values.set(is_implausible, None), unreadable)


def _are_plausible(times: pl.Series) -> bool:
    """Compared as numbers, since Python cannot hold every time that polars can."""
    micros = times.cast(pl.Int64)
    return bool((micros >= _FIRST_MICRO).all() and (micros < _END_MICRO).all())


def at_end_of_day(times: pl.Series, cells: pl.Series) -> pl.Series:
    """Move `times` to the last instant of their day, if the cells that they came from are dates alone."""
    has_no_clock = cells.dtype == pl.String and not cells.str.contains(":", literal=True).any()
    if not (cells.dtype == pl.Date or has_no_clock) or not (times == times.dt.truncate("1d")).all():
        return times
    return times + TO_END_OF_DAY


def looks_like_times(cells: pl.Series) -> bool:
    if cells.dtype == pl.String:
        like_times = cells.str.contains(r"\d:\d\d|\d[-/]\d+[-/]\d") & ~cells.str.contains(WITH_DAYS)
        return int(like_times.sum()) > cells.count() / 2
    return cells.dtype in (pl.Datetime, pl.Date)


def to_seconds(times: pl.Series) -> pl.Series:
    return times.dt.epoch("us") / MICROS_PER_SECOND


def _on_the_clock_in(times: pl.Series, zone: str) -> pl.Series:
    try:
        return times.dt.convert_time_zone(zone).dt.replace_time_zone(None)
    except pl.exceptions.PolarsError:
        cause = f"Times cannot be converted to files.time_zone {zone!r}."
        raise SettingError(cause, "Name the line's own zone in the profile, as in Asia/Seoul.") from None


def _by_pattern(text: pl.Series, pattern: str) -> pl.Series:
    """To polars a bare %f counts nanoseconds, while people mean the fraction of a second."""
    spelled = pattern
    if re.search("%[HI]", pattern) and "%M" not in pattern:  # polars takes no hour without its minute
        spelled += " %M"
        text += " 00"
    if ",%f" in pattern:
        spelled = spelled.replace(",", ".")
        text = text.str.replace_all(",", ".", literal=True)
    spelled = spelled.replace(".%f", "%.f")
    choices = dict.fromkeys(spelled.replace("%f", width) for width in ("%3f", "%6f", "%9f"))
    try:
        times = [text.str.to_datetime(choice, time_unit="us", strict=False) for choice in choices]
    except pl.exceptions.PolarsError:
        cause = f"files.time_format {pattern!r} is not a complete format."
        raise SettingError(cause, "Write it as in %d/%m/%Y %H:%M:%S.") from None
    return pl.select(pl.coalesce(times)).to_series()


def _is_date_in_digits(number: float) -> bool:
    """Like 20260314, 20260314083000 or, with hundredths as SECS/GEM writes it, 2026031408300000."""
    if 1900_00_00 < number < 2200_00_00 or 1900_00_00_000000 < number < 2200_00_00_000000:
        return True
    return re.fullmatch(_WITH_HUNDREDTHS, f"{number:.0f}") is not None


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
