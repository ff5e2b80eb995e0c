"""A column of dates and a column of times of day that make one time."""

import polars as pl

from hcm_monitor.drafting import vocabulary
from hcm_monitor.drafting.classifying import LONE_CLOCK, Sample
from hcm_monitor.errors import HcmError
from hcm_monitor.logs.cells.split_times import join_date_and_clock
from hcm_monitor.logs.cells.times import TimeReader
from hcm_monitor.logs.shapes.rows import FILE_NAME
from hcm_monitor.profile import FileSettings

MIN_READABLE_SHARE = 0.98  # minutes of polishing do not all read as HHMM
MIN_HOURS = 3  # different ones, in a column of numbers
_CLOCK = r"^\D{0,4}\d{1,2}:\d\d(:\d\d([.,]\d+)?)?\D{0,6}$"  # with a word for the afternoon, perhaps


def pair_dates_and_clocks(sample: Sample) -> None:
    """The date's column then holds the whole time, and the other is in `time_of_day` only."""
    for date, days in list(sample.times.items()):
        if not (days == days.dt.truncate("1d")).all():
            continue
        for clock in possible_clocks(sample, date):
            if _join(sample, date, clock):
                break

    for name in list(sample.text):
        if sample.labels(name).str.contains(_CLOCK).sum() > sample.labels(name).count() / 2:
            sample.text.remove(name)
            sample.unusable[name] = LONE_CLOCK


def possible_clocks(sample: Sample, date: str) -> list[str]:
    """Those of the same event first. A column beside the date may be named in any language."""
    columns = list(sample.cells)
    position = columns.index(date)
    others = [name for name in columns if name != date and name not in sample.times]
    named = [name for name in others if vocabulary.TIME_OF_DAY.fits(name)]
    same_event = [name for name in named if vocabulary.event_in(name) == vocabulary.event_in(date)]
    of_process = vocabulary.PROCESS_TIME.all_in([name for name in named if vocabulary.BARE_TIME.fits(name)])
    neighbours = [*columns[position + 1 : position + 2], columns[position - 1]]
    beside = [name for name in neighbours if name in others and name != FILE_NAME]
    unnamed = [name for name in beside if name not in sample.numbers and not vocabulary.DURATION.fits(name)]
    return [*same_event, *of_process, *unnamed]


def _goes_round(times: pl.Series, numbers: pl.Series) -> bool:
    """As HHMM does, and as seconds of polishing do not. Whole hours cannot be told from a duration."""
    return times.dt.hour().n_unique() >= MIN_HOURS and not numbers.is_between(1, 99).all()


def _join(sample: Sample, date: str, clock: str) -> bool:
    """Does nothing unless nearly every row gives a time."""
    try:
        written = join_date_and_clock(sample.cells[date], sample.cells[clock], clock)
        times = TimeReader(FileSettings.model_validate(sample.settings)).read(written, date).values
    except (HcmError, pl.exceptions.PolarsError):
        return False
    is_readable = times.count() >= MIN_READABLE_SHARE * sample.times[date].count()
    if not (is_readable and (times.dt.hour() > 0).any()):  # or else it is a length of time
        return False
    if clock in sample.numbers and not _goes_round(times, sample.numbers[clock]):
        return False
    sample.cells[date] = written
    sample.times[date] = times
    sample.time_of_day[date] = clock
    sample.forget(clock)
    return True
