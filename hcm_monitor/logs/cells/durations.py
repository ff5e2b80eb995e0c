"""Lengths of time in text, to seconds."""

import polars as pl

WITH_DAYS = r"^\d+ days?,? "  # 1 days 01:30:00, as pandas writes them and as a workbook's are given
EXCEL_DAY_ZERO = r"^1899-12-3[01] "  # a workbook's h:mm:ss comes with this date
_DURATION = r"^(?:(?<days>\d+) days?,? )?(?<hours>\d+):(?<minutes>[0-5]\d):(?<seconds>[0-5]\d(?:[.,]\d+)?)$"
_SECONDS_PER = {"days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}


def duration_seconds(text: pl.Series, *, needs_days: bool) -> pl.Series:
    """Null for other text. 08:30:00 may be a time of day, which `needs_days` rules out."""
    parts = text.str.replace(EXCEL_DAY_ZERO, "").str.extract_groups(_DURATION).struct.unnest()
    numbers = parts.select(pl.all().str.replace(",", ".").cast(pl.Float64, strict=False))
    seconds = pl.sum_horizontal(pl.col(part) * size for part, size in _SECONDS_PER.items())
    is_duration = pl.col("days" if needs_days else "hours").is_not_null()
    return numbers.select(pl.when(is_duration).then(seconds)).to_series()


def as_duration_text(durations: pl.Series) -> pl.Series:
    clock = durations.dt.total_milliseconds().cast(pl.Datetime("ms")).dt.to_string("%H:%M:%S%.f")
    return durations.dt.total_days().cast(pl.String) + " days " + clock
