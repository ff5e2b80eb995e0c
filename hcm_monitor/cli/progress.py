"""Progress on stderr: a bar on a terminal, and a few plain lines in a log."""

import math
import sys
import time
from datetime import timedelta

from rich import progress as bars
from rich.table import Column

from hcm_monitor.cli.terminal import console_for, say
from hcm_monitor.wording import as_text

_EVERY_STEP = 20  # work of this many steps or fewer gets a line for each; longer work, for each tenth
_LONG_SECONDS = 5  # from here on a log's lines give the times


class ProgressDisplay:
    """Takes the verbs' `progress` calls. A count that starts again is new work, with a new clock."""

    def __init__(self) -> None:
        self._bar: bars.Progress | None = None
        self._started = 0.0
        self._first_done = 0
        self._last_done = 0
        self._total = 0

    def __call__(self, stage: str, done: int, total: int) -> None:
        if total != self._total or done <= self._last_done:
            self.clear()
            self._started = time.monotonic()
            self._first_done = done
        self._last_done = done
        self._total = total
        if total <= 1:
            return
        if sys.stderr.isatty():
            self._draw(stage, done, total)
        elif total <= _EVERY_STEP or _tenths(done, total) > _tenths(done - 1, total):
            say([f"[{done}/{total}] {stage}{self._times(done, total)}"], sys.stderr)

    def clear(self) -> None:
        """Take the bar off the screen, before anything else is printed."""
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def _draw(self, stage: str, done: int, total: int) -> None:
        if self._bar is None:
            self._bar = _new_bar()
            self._bar.add_task(as_text(stage), total=total, completed=done)
            self._bar.start()
            self._bar.console.show_cursor()  # a kill would leave it hidden
        self._bar.update(self._bar.task_ids[0], description=as_text(stage), completed=done, refresh=True)

    def _times(self, done: int, total: int) -> str:
        elapsed = time.monotonic() - self._started
        if elapsed < _LONG_SECONDS or done == self._first_done:
            return ""
        remaining = elapsed / (done - self._first_done) * (total - done)
        return f" ({_clock(elapsed)} elapsed, about {_clock(remaining)} left)"


def _new_bar() -> bars.Progress:
    stage = Column(ratio=1, no_wrap=True, overflow="ellipsis")  # it alone gives way on a narrow terminal
    return bars.Progress(
        bars.TextColumn("{task.description}", markup=False, table_column=stage),
        bars.BarColumn(bar_width=12),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
        "elapsed",
        bars.TimeRemainingColumn(),
        "left",
        console=console_for(sys.stderr),
        expand=True,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,
        speed_estimate_period=math.inf,  # a step of training can outlast any window
    )


def _tenths(done: int, total: int) -> int:
    return done * 10 // total


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
