"""How a command ends: its exit code, and a message in place of a traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from hcm_monitor.cli.progress import ProgressDisplay
from hcm_monitor.cli.terminal import say
from hcm_monitor.errors import HcmError, NoWafersError, UsageError

FAILED = 1
WRONG_USAGE = 2
FLAGGED = 3
NO_WAFERS = 4
NEEDS_ATTENTION = 5


@contextmanager
def running() -> Iterator[ProgressDisplay]:
    """Around a verb: show its progress, and turn what a user can mend into a message and an exit code."""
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
