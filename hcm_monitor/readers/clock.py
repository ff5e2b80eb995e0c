"""The line's own time, by which ages are judged. The computer's would make every replay look stale."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Self

NEWEST_ROWS = 200  # the clock is their median, so that one lot with a wrong date cannot move it
PLAUSIBLE = timedelta(days=730)  # a time further from the newest known is taken for a mistake
# A count of seconds that lands outside these may start elsewhere. Fixed, so that a file always reads alike.
EARLIEST_LIKELY = datetime(2000, 1, 1)
LATEST_LIKELY = datetime(2045, 1, 1)
CLOCK_LAG = timedelta(days=3)  # the line's clock stands still over a weekend
JUMP = timedelta(days=7)  # a longer step may be a stoppage, or a tool's clock that is wrong


@dataclass(frozen=True)
class LineClock:
    now: datetime | None  # None until some logs have had a time
    trained_until: datetime | None
    last_jump: timedelta | None = None

    @property
    def newest_known(self) -> datetime | None:
        return max(filter(None, (self.now, self.trained_until)), default=None)

    def after(self, newest_times: Sequence[datetime]) -> Self:
        """Given the latest times in tonight's logs, in order. It runs backwards only to undo a jump."""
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
