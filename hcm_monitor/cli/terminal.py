"""The terminal: results on stdout, progress and errors on stderr, and users' text always as text.

rich is imported only to draw a table or a bar, since that takes longer than most commands' work.
"""

from __future__ import annotations

import dataclasses
import json
import math
import shlex
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, TextIO, TypeAlias

import typer

from hcm_monitor.errors import HcmError, NoWafersError, UsageError
from hcm_monitor.wording import as_text

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress
    from rich.table import Table

Printout: TypeAlias = Iterable["str | Table"]
_UNWRAPPED = 100_000  # columns: a log has no right edge
_EVERY_STEP = 20  # work of this many steps or fewer gets a line for each; longer work, for each tenth
_LONG_SECONDS = 5  # from here on a log's lines give the times

# Exit codes
FAILED = 1
WRONG_USAGE = 2
FLAGGED = 3
NO_WAFERS = 4
NEEDS_ATTENTION = 5


def console_for(stream: TextIO) -> Console:
    """Make a console that is plain unless the stream is a terminal, whatever the environment asks for."""
    from rich.console import Console

    is_terminal = stream.isatty()
    return Console(file=stream, force_terminal=is_terminal, width=None if is_terminal else _UNWRAPPED)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """Make a table, indented by two. On a narrow terminal a cell wraps, and nothing is cut."""
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=None, padding=(0, 0, 0, 2))
    for heading in headings:
        grid.add_column(heading, overflow="fold")
    for row in rows:
        grid.add_row(*(Text(as_text(cell)) for cell in row))
    return grid


def marked(label: str, texts: Iterable[str]) -> list[str]:
    return [f"{label}: {text}" for text in texts]


def quoted(path: Path) -> str:
    return shlex.quote(str(path))


def show(result: object, printout: Printout, as_json: bool) -> None:
    if as_json:
        _say_json(result)
    else:
        say(printout)


def say(printout: Printout, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    for item in printout:
        lines = [as_text(item)] if isinstance(item, str) else _rendered(item, stream)
        for line in lines:
            print(line.encode(encoding, "replace").decode(encoding), file=stream, flush=True)


def _rendered(grid: Table, stream: TextIO) -> list[str]:
    console = console_for(stream)
    with console.capture() as captured:
        console.print(grid)
    return [line.rstrip() for line in captured.get().splitlines()]


def _say_json(result: object) -> None:
    text = json.dumps(result, default=_plain)
    without_nan = json.loads(text, parse_constant=lambda _: None)
    print(json.dumps(without_nan, indent=1))


def _plain(value: object) -> object:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.repr}
    if hasattr(value, "model_dump"):  # a profile
        return value.model_dump(mode="json")
    return str(value)


class ProgressDisplay:
    """A bar on a terminal, and a few lines in a log. A count that starts again is new work."""

    def __init__(self) -> None:
        self._bar: Progress | None = None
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


def _new_bar() -> Progress:
    from rich import progress as bars
    from rich.table import Column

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


@contextmanager
def running() -> Iterator[ProgressDisplay]:
    """Show a verb's progress, and turn what a user can mend into a message and an exit code."""
    progress = ProgressDisplay()
    try:
        try:
            yield progress
        finally:
            progress.clear()
    except HcmError as error:
        say([f"Error: {error}"], sys.stderr)
        raise typer.Exit(_code_for(error)) from None


def _code_for(error: HcmError) -> int:
    if isinstance(error, UsageError):
        return WRONG_USAGE
    return NO_WAFERS if isinstance(error, NoWafersError) else FAILED


def end_night(outcome: str, *, fail_on_flag: bool, fails_strictly: bool) -> None:
    if outcome == "failed":
        cause = "over a fifth of the wafers could not be scored."
        say([f"Error: {cause} The note column of wafers.parquet says why."], sys.stderr)
        raise typer.Exit(FAILED)
    if outcome == "empty":
        raise typer.Exit(NO_WAFERS)
    if outcome == "flagged" and fail_on_flag:
        raise typer.Exit(FLAGGED)
    if fails_strictly:
        raise typer.Exit(NEEDS_ATTENTION)
