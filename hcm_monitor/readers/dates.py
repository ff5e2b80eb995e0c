"""One spelling of a day to a date, and which of its fields comes first in a column.

Times in free text, taken apart into the day's spelling, the time since midnight and the zone.
"""

import re
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Literal

import polars as pl

from hcm_monitor.errors import SettingError
from hcm_monitor.readers.cells import MICROS_PER_SECOND

DateOrder = Literal["day_first", "month_first", "year_first"]
Days = Mapping[str, date | None]  # by spelling; None if it is no date

# How each month starts in English, German, French, Spanish, Italian, Portuguese and Dutch.
_MONTHS = (
    "jan|jän|ene|gen",
    "feb|fév|fev",
    "mar(?!r)|mär|mrz|maa|mrt",
    "apr|avr|abr",
    "may|mai|mag|mei",
    "jun|juin|giu",
    "jul|juil|lug",
    "aug|aoû|ago",
    "sep|set",
    "oct|okt|ott|out",
    "nov",
    "dec|dez|déc|dic",
)
_DECORATION = (
    r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b| de | г\.?$"
    r"|\(\D+\)|(星期|[周週]) ?\S|\S ?(曜日?|요일)| [月火水木金土日월화수목금토일]$"  # weekdays
)
_FIELD_MARKS = "[年月日号號년월일]"
_STARTS_WITH_YEAR = r"\d{3,4}\b|\d+ ?[年년]"
_FIRST_SHORT_YEAR = 70  # 70 is 1970, and 69 is 2069
_FIRST_RECENT_YEAR = 2020  # fixed, so that a file reads alike on any day
_TAIWAN_YEARS = range(100, 150)  # its calendar starts in 1912
_YEAR_BEFORE_ERA = {"民國": 1911, "民国": 1911, "平成": 1988, "令和": 2018}


def parse_days(spellings: Sequence[str], order: DateOrder | None) -> Days:
    return {text: _parse_day(text, order or "day_first") for text in spellings}


def infer_date_order(spellings: Sequence[str], name: str) -> DateOrder | None:
    """None if day and month may be swapped without a difference."""
    day_first = parse_days(spellings, "day_first")
    month_first = parse_days(spellings, "month_first")
    year_first = parse_days(spellings, "year_first")
    if not any([*day_first.values(), *month_first.values()]):
        return "year_first" if any(year_first.values()) else None
    rules_out_year = any(
        (day_first[text] or month_first[text]) and not year_first[text] for text in spellings
    )
    if not rules_out_year and _may_start_with_year(day_first, year_first):
        example = next(text for text in spellings if year_first[text] not in (day_first[text], None))
        raise SettingError(
            f"Column {name!r} has dates like {example!r}: is the year, the day or the month first?",
            "State it in the profile: `files: {date_order: year_first}`, `day_first` or `month_first`.",
        )
    return _day_or_month_first(day_first, month_first, name)


def _may_start_with_year(day_first: Days, year_first: Days) -> bool:
    """Nearly every dd/mm/yy is a valid yy/mm/dd too, but the wrong order scatters days over years."""
    as_day = [day for day in day_first.values() if day]
    as_year = [day for text, day in year_first.items() if day and day_first[text]]
    if as_day == as_year:
        return False
    day_span = max(as_day) - min(as_day)
    year_span = max(as_year) - min(as_year)
    if day_span != year_span:
        return year_span < day_span
    if any(re.search(r"\d-[a-z]{3}-\d", text) for text in day_first):  # 14-Mar-26, as Oracle and Excel write
        return False
    return max(as_day).year < _FIRST_RECENT_YEAR


def _day_or_month_first(day_first: Days, month_first: Days, name: str) -> DateOrder | None:
    differing = [text for text in day_first if day_first[text] != month_first[text]]
    if not differing:
        return None
    day_first_fits = all(day_first[text] for text in differing)
    month_first_fits = all(month_first[text] for text in differing)
    if day_first_fits and not month_first_fits:
        return "day_first"
    if month_first_fits and not day_first_fits:
        return "month_first"
    if day_first_fits and all(re.match(r"\d+\. ?\d+\.", text) for text in differing):
        return "day_first"  # no country writes month.day.year
    raise SettingError(
        f"Column {name!r} has dates like {differing[0]!r}: is the day or the month first?",
        "State it in the profile: `files: {date_order: day_first}` or `month_first`.",
    )


def _parse_day(text: str, order: DateOrder) -> date | None:
    """Any word that is not known makes it no date, since it may be an era or the half of the day."""
    text = re.sub(_DECORATION, " ", text).strip(" ,")
    text = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", text)
    if era := re.match(rf"({'|'.join(_YEAR_BEFORE_ERA)}) ?(\d{{1,3}})", text):
        text = f"{_YEAR_BEFORE_ERA[era[1]] + int(era[2])}{text[era.end() :]}"
    parts = re.findall(r"\d+|[^\W\d_]+", re.sub(_FIELD_MARKS, " ", text))
    if len(parts) == 4 and parts[0].isalpha() and 4 in (len(parts[1]), len(parts[3])):
        parts = parts[1:]  # a weekday in another language
    if len(parts) != 3:
        return None
    if parts[0].isalpha():
        month, day, year = parts
    elif (
        re.match(_STARTS_WITH_YEAR, text)
        or len(parts[0]) == 4
        or (order == "year_first" and len(parts[2]) <= 2)
    ):
        year, month, day = parts
    elif parts[1].isalpha() or order == "day_first":
        day, month, year = parts
    elif order == "month_first":
        month, day, year = parts
    else:
        return None
    try:
        return date(_full_year(year), _month_number(month), int(day))
    except (ValueError, OverflowError):
        return None


def _month_number(text: str) -> int:
    if text.isdigit():
        return int(text)
    return next((number for number, start in enumerate(_MONTHS, 1) if re.match(start, text)), 0)


def _full_year(digits: str) -> int:
    year = int(digits)
    if year in _TAIWAN_YEARS:
        return _YEAR_BEFORE_ERA["民國"] + year
    if len(digits) > 2:
        return year
    return 1900 + year if year >= _FIRST_SHORT_YEAR else 2000 + year


# Without dots and spaces. A time with any other word beside its clock is unreadable, never a morning.
_MORNING = "a am 上午 早上 清晨 凌晨 午前 오전 sa pg vorm dop fm de ap πμ дп öö ص قظ पूर्वाह्न ก่อนเที่ยง"
_AFTERNOON = "p pm 下午 中午 傍晚 晚上 午後 오후 ch ptg nachm odp em du ip μμ пп ös م بظ अपराह्न หลังเที่ยง"
_IS_AFTERNOON = dict.fromkeys(_MORNING.split(), False) | dict.fromkeys(_AFTERNOON.split(), True)
_AROUND_NOON = "中午"  # from 11 to 1
_EVENING = "晚上"  # its 12 is a midnight, of either day
_NEUTRAL = ["", "uhr", "uur", "h", "hrs"]
_ARABIC_DIGITS = {chr(zero + digit): str(digit) for zero in (0x660, 0x6F0) for digit in range(10)}
_MOST_ZONE_HOURS = 14

_PARTS = (
    r"^(?<day>.*?)"
    r"(?:(?:[ ,_]+|t)(?:at )?"
    r"(?<hour>\d{1,2}):(?<minute>\d{2})(?::(?<second>\d{2}(?:[.,]\d+)?))?"
    r" ?(?<word>[^\d+-]*?)"
    r" ?(?<utc>z|utc|gmt)?"
    r" ?(?:(?<sign>[+-])(?<zone_hours>\d{1,2}):?(?<zone_minutes>\d{2})?)?"
    r")?$"
)
_WITHOUT_COLONS = r"^(\d{8}|\d{4}-\d\d-\d\d)[t _](\d\d)[-.]?(\d\d)[-.]?(\d\d)"  # 20260314_083000
_WITH_DOTS = r"^([^:]+[-./ ]\d{2,4})[- ](?:klo )?(\d\d?)\.(\d\d)\.(\d\d)"  # 14-Mar-26 08.30.00, from Oracle
_AFTER_COLON = r"^(\d\d?/?[a-z]{3}/?\d{2,4}):"  # 14MAR2026:08:30:00, from SAS
_CLOCK_BEFORE_DATE = (  # 08:30 14/03/2026, or Sat Mar 14 08:30:00 2026
    r"^(|.*? )(\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?(?:[ap]\.?m\.?|sa|ch|utc|gmt))?),? "
    r"(\d{4}|\d+\D+\d.*|[a-z]{3,}\.? \d.*)$"
)
_WITH_UNITS = r"(\d{1,2}) ?[時时点點시] ?(\d{1,2}) ?[分분](?: ?(\d{1,2}) ?[秒초])?"  # 8時30分
_MICROS_PER_MINUTE = 60_000_000


def take_apart(text: pl.Series) -> pl.DataFrame:
    """`day` is text; `since_midnight` is null if it cannot be read, and `offset` if there is no zone."""
    parts = _standard_form(text).str.extract_groups(_PARTS).struct.unnest()
    written = parts["day"].drop_nulls().unique()
    split = [_without_half(day) for day in written]
    days = pl.Series([day for day, _ in split], dtype=pl.String)
    words_before = pl.Series([word for _, word in split], dtype=pl.String)

    before = pl.col("day").replace(written, words_before)
    word = before + pl.col("word").fill_null("").str.replace_all("[. ]", "")
    return parts.with_columns(word=word).select(
        day=pl.col("day").replace(written, days), since_midnight=_since_midnight(), offset=_utc_offset()
    )


def _standard_form(text: pl.Series) -> pl.Series:
    """In lower case, with the date first and a space before a clock that has colons."""
    text = text.str.normalize("NFKC").str.to_lowercase()
    if text.str.contains(r"[^\x00-\x7f]").any():
        text = text.str.replace_all(r"\p{Cf}", "")  # Windows puts marks of direction around each field
        text = text.str.replace_many(_ARABIC_DIGITS)
        text = text.str.replace(_WITH_UNITS, "${1}:0${2}:00${3}").str.replace_all(r":0+(\d\d)", ":$1")
        text = text.str.replace(r"([^\x00-\x7f])(\d{1,2}:\d\d)", "$1 $2")
    text = text.str.replace_all(r"\s+", " ")
    if text.str.contains(r":\d\d[^+-]* \d").any():
        text = text.str.replace(_CLOCK_BEFORE_DATE, "$1$3 $2")
    if text.str.contains(r"[ t]\d\d?:").all():
        return text
    text = text.str.replace(_AFTER_COLON, "$1 ")
    text = text.str.replace(_WITH_DOTS, "$1 $2:$3:$4")
    return text.str.replace(_WITHOUT_COLONS, "$1 $2:$3:$4")


def _without_half(day: str) -> tuple[str, str]:
    """The day, and the word for the half of it that many languages put before the clock."""
    if found := re.search(r"[^\d\s日일)]+$", day):
        word = found[0].replace(".", "")
        if word in _IS_AFTERNOON and word != "sa":  # there, it is a Saturday
            return day[: found.start()].strip(), word
    return day, ""


def _whole_number(part: str) -> pl.Expr:
    return pl.col(part).cast(pl.Int64, strict=False)


def _since_midnight() -> pl.Expr:
    hour = _whole_number("hour").fill_null(0)
    minute = _whole_number("minute").fill_null(0)
    second = pl.col("second").str.replace(",", ".").cast(pl.Float64, strict=False).fill_null(0)

    afternoon = pl.col("word").replace_strict(_IS_AFTERNOON, default=None, return_dtype=pl.Boolean)
    is_understood = pl.col("word").is_in(_NEUTRAL) | afternoon.is_not_null()
    is_understood &= (pl.col("word") != _EVENING) | (hour != 12)
    is_understood &= _whole_number("zone_hours").fill_null(0) <= _MOST_ZONE_HOURS
    is_just_before_noon = (pl.col("word") == _AROUND_NOON) & (hour == 11)
    on_24_hour_clock = afternoon.is_null() | (hour > 12) | is_just_before_noon
    hour = pl.when(on_24_hour_clock).then(hour).otherwise(hour % 12 + 12 * afternoon)

    minutes = hour * 60 + minute
    micros = minutes * _MICROS_PER_MINUTE + (second * MICROS_PER_SECOND).round().cast(pl.Int64)
    valid = (hour <= 24) & (minute < 60) & (second < 61)  # 24:00 and leap seconds occur
    return pl.when(valid & is_understood).then(micros).cast(pl.Duration("us"))


def _utc_offset() -> pl.Expr:
    minutes = _whole_number("zone_hours") * 60 + _whole_number("zone_minutes").fill_null(0)
    signed = pl.when(pl.col("sign") == "-").then(-minutes).otherwise(minutes)
    zero_if_utc = pl.when(pl.col("utc").is_not_null()).then(0)
    return (pl.coalesce(signed, zero_if_utc) * _MICROS_PER_MINUTE).cast(pl.Duration("us"))
