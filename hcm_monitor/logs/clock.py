"""The line's own time, by which ages are judged. The computer's would make every replay look stale."""

from collections.abc import Sequence
from datetime import datetime, timedelta

NEWEST_ROWS = 200  # the clock is their median, so that one lot with a wrong date cannot move it
PLAUSIBLE = timedelta(days=730)  # a time further from the clock than this is taken for a mistake


def line_clock(before: datetime | None, newest: Sequence[datetime]) -> datetime | None:
    """`newest` holds the latest times in tonight's logs, in order. The clock never runs backwards."""
    if before is not None:
        newest = [time for time in newest if time - before <= PLAUSIBLE]
    if not newest:
        return before
    middle = newest[len(newest) // 2]
    return middle if before is None else max(before, middle)
