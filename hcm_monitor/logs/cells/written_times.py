"""Times in free text, taken apart into the day's spelling, the time since midnight and the zone."""

import re

import polars as pl

from hcm_monitor.logs.cells.numbers import MICROS_PER_SECOND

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
