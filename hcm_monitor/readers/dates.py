"""Times in free text: take them apart, read the days, and tell which field of the dates comes first."""

import re
from collections.abc import Mapping, Sequence
from datetime import date, datetime
from functools import lru_cache
from typing import Literal

import polars as pl

from hcm_monitor.errors import SettingError

DateOrder = Literal["day_first", "month_first", "year_first"]
Days = Mapping[str, date | None]  # by spelling; None if it is no date

# For polars. Two-digit years go first, since %Y would take them too.
_FORMATS: dict[DateOrder, list[str]] = {
    "day_first": ["%d-%m-%y", "%d-%B-%y", "%d-%m-%Y"],
    "month_first": ["%m-%d-%y", "%d-%B-%y", "%m-%d-%Y"],
    "year_first": ["%y-%m-%d", "%y-%B-%d"],
}
_IN_ANY_ORDER = ["%B-%d-%y", "%B-%d-%Y", "%Y-%m-%d", "%Y-%B-%d", "%d-%B-%Y"]
_LANGUAGES = ["en", "de", "fr", "es", "it", "pt", "nl"]  # of month names, for dateparser
_FIRST_RECENT_YEAR = 2020  # fixed, so that a file reads alike on any day

# What neither library reads in a day.
_WEEKDAYS_AND_FILLERS = (
    r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b| de | г\.?$"
    r"|\(\D+\)|(星期|[周週]) ?\S|\S ?(曜日?|요일)| [月火水木金土日월화수목금토일]$"
)
_FIELD_MARKS = "[年月日号號년월일]"
_YEAR_BEFORE_ERA = {"民國": 1911, "民国": 1911, "平成": 1988, "令和": 2018}
_TAIWAN_YEAR = r"\b1[0-4]\d\b"  # often written without its era

# Words beside a clock, without dots and spaces. With any other, a time is unreadable, never a morning.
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


def take_apart(text: pl.Series) -> pl.DataFrame:
    """Split times into `day` (text), `since_midnight` (null if unreadable) and `offset` (null if no zone)."""
    parts = _standard_form(text).str.extract_groups(_PARTS).struct.unnest()
    written = parts["day"].drop_nulls().unique()
    split = [_without_half_of_day(day) for day in written]
    days = pl.Series([day for day, _ in split], dtype=pl.String)
    words_before = pl.Series([word for _, word in split], dtype=pl.String)

    word_before = pl.col("day").replace(written, words_before)
    parts = parts.with_columns(
        pl.col("hour", "minute", "zone_hours", "zone_minutes").cast(pl.Int64, strict=False),
        pl.col("second").str.replace(",", ".").cast(pl.Float64, strict=False),
        word=word_before + pl.col("word").fill_null("").str.replace_all("[. ]", ""),
    )
    day = pl.col("day").replace(written, days)
    return parts.select(day=day, since_midnight=_since_midnight(), offset=_utc_offset())


def _standard_form(text: pl.Series) -> pl.Series:
    """Rewrite in lower case, with the date first and a space before a clock that has colons."""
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


def _without_half_of_day(day: str) -> tuple[str, str]:
    """Split off the word for AM or PM, which many languages put before the clock."""
    if found := re.search(r"[^\d\s日일)]+$", day):
        word = found[0].replace(".", "")
        if word in _IS_AFTERNOON and word != "sa":  # there, it is a Saturday
            return day[: found.start()].strip(), word
    return day, ""


def _since_midnight() -> pl.Expr:
    hour, minute, second = (pl.col(part).fill_null(0) for part in ("hour", "minute", "second"))
    word = pl.col("word")
    afternoon = word.replace_strict(_IS_AFTERNOON, default=None, return_dtype=pl.Boolean)
    is_understood = word.is_in(_NEUTRAL) | afternoon.is_not_null()
    is_understood &= (word != _EVENING) | (hour != 12)
    is_understood &= pl.col("zone_hours").fill_null(0) <= _MOST_ZONE_HOURS
    is_just_before_noon = (word == _AROUND_NOON) & (hour == 11)
    on_24_hour_clock = afternoon.is_null() | (hour > 12) | is_just_before_noon
    hour = pl.when(on_24_hour_clock).then(hour).otherwise(hour % 12 + 12 * afternoon)

    valid = (hour <= 24) & (minute < 60) & (second < 61)  # 24:00 and leap seconds occur
    duration = pl.duration(hours=hour, minutes=minute, microseconds=(second * 1e6).round().cast(pl.Int64))
    return pl.when(valid & is_understood).then(duration)


def _utc_offset() -> pl.Expr:
    minutes = pl.col("zone_hours") * 60 + pl.col("zone_minutes").fill_null(0)
    signed = pl.when(pl.col("sign") == "-").then(-minutes).otherwise(minutes)
    zero_if_utc = pl.when(pl.col("utc").is_not_null()).then(0)
    return pl.duration(minutes=pl.coalesce(signed, zero_if_utc))


def read_days(spellings: Sequence[str]) -> dict[DateOrder, Days]:
    """Read each spelling of a day in each order of fields."""
    fields = [_three_fields(text) for text in spellings]
    days = _by_formats(fields)
    unread = days.select(pl.all_horizontal(pl.all().is_null())).to_series().arg_true()
    for at in unread:
        fields[at] = re.sub(r"[^\W\d]{3,}", lambda word: _english_month(word[0]), fields[at])
    if len(unread):
        days = _by_formats(fields)
    return {order: dict(zip(spellings, days[order], strict=True)) for order in _FORMATS}


def _three_fields(text: str) -> str:
    """Rewrite a day as in 14-mar-26. With a word that may be an era or the half of the day, it is empty."""
    text = re.sub(_WEEKDAYS_AND_FILLERS, " ", text).strip(" ,")
    text = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", text)
    if era := re.match(rf"({'|'.join(_YEAR_BEFORE_ERA)}) ?(\d{{1,3}})", text):
        text = f"{_YEAR_BEFORE_ERA[era[1]] + int(era[2])}{text[era.end() :]}"
    elif short_year := re.match(r"[0-9]{2}(?= ?[年년])", text):
        text = f"{datetime.strptime(short_year[0], '%y').year}{text[short_year.end() :]}"
    fields = re.findall(r"\d+|[^\W\d_]+", re.sub(_FIELD_MARKS, " ", text))
    if len(fields) == 4 and fields[0].isalpha() and 4 in (len(fields[1]), len(fields[3])):
        del fields[0]  # a weekday in another language
    if len(fields) != 3:
        return ""
    return re.sub(_TAIWAN_YEAR, lambda year: str(_YEAR_BEFORE_ERA["民國"] + int(year[0])), "-".join(fields))


def _by_formats(fields: list[str]) -> pl.DataFrame:
    days = {}
    for order, formats in _FORMATS.items():
        day = pl.coalesce(pl.first().str.to_date(each, strict=False) for each in formats + _IN_ANY_ORDER)
        days[str(order)] = pl.when(day.dt.year().is_between(1000, 9999)).then(day)
    return pl.Series(fields, dtype=pl.String).to_frame().select(**days)


@lru_cache(maxsize=4096)
def _english_month(word: str) -> str:
    """Give `mar` for `märz`. dateparser gets the word alone, since it would guess an unclear order."""
    import dateparser  # takes a second, so only for what polars cannot read

    found = dateparser.parse(
        f"15 {word} 2000",
        languages=_LANGUAGES,
        settings={"STRICT_PARSING": True, "PARSERS": ["absolute-time"]},
    )
    return str(pl.Series([found]).dt.to_string("%b").item()) if found else word


def infer_date_order(days: Mapping[DateOrder, Days], name: str) -> DateOrder | None:
    """Tell the order from a column's days, or ask for it. None if day and month may be swapped."""
    day_first, month_first, year_first = days["day_first"], days["month_first"], days["year_first"]
    year_last = [text for text in day_first if day_first[text] or month_first[text]]
    if not year_last:
        return "year_first" if any(year_first.values()) else None
    if all(year_first[text] for text in year_last) and _may_start_with_year(day_first, year_first):
        example = next(text for text in day_first if year_first[text] not in (day_first[text], None))
        raise SettingError(
            f"Column {name!r} has dates like {example!r}: is the year, the day or the month first?",
            "State it in the profile: `files: {date_order: year_first}`, `day_first` or `month_first`.",
        )

    differing = [text for text in day_first if day_first[text] != month_first[text]]
    if not differing:
        return None
    day_first_fits = all(day_first[text] for text in differing)
    month_first_fits = all(month_first[text] for text in differing)
    if day_first_fits != month_first_fits:
        return "day_first" if day_first_fits else "month_first"
    if day_first_fits and all(re.match(r"\d+\. ?\d+\.", text) for text in differing):
        return "day_first"  # no country writes month.day.year
    raise SettingError(
        f"Column {name!r} has dates like {differing[0]!r}: is the day or the month first?",
        "State it in the profile: `files: {date_order: day_first}` or `month_first`.",
    )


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
