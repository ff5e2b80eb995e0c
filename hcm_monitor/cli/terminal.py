"""Printing: results on stdout, progress and errors on stderr, and users' text always as text."""

import dataclasses
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

import typer
from rich.cells import cell_len

from hcm_monitor.errors import HcmError, NoWafersError, UsageError

FAILED, WRONG_USAGE, FLAGGED, NO_WAFERS = 1, 2, 3, 4
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_CLEAR_LINE = "\r\x1b[K"


def say(lines: Iterable[str], stream: TextIO | None = None) -> None:
    """A control character in a name could move the cursor or forge a line, so it is shown escaped."""
    stream = stream or sys.stdout
    if sys.stderr.isatty():
        print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)
    for line in lines:
        text, encoding = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], line), stream.encoding or "utf-8"
        print(text.encode(encoding, "replace").decode(encoding), file=stream, flush=True)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    cells = [header, *rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield (
            "  "
            + "  ".join(
                cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)
            ).rstrip()
        )


def progress(stage: str, done: int, total: int) -> None:
    """One changing line on a terminal. In a log, a plain line for each stage and each tenth of it."""
    if total <= 1:
        return
    if sys.stderr.isatty():
        print(
            f"{_CLEAR_LINE}[{done}/{total}] {_CONTROL.sub('?', stage)}", end="", file=sys.stderr, flush=True
        )
    elif total <= 20 or done * 10 // total > (done - 1) * 10 // total:
        say([f"[{done}/{total}] {stage}"], sys.stderr)


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return vars(value)
    return value.model_dump(mode="json") if hasattr(value, "model_dump") else str(value)


def show(result: Any, lines: Callable[[Any], Iterable[str]], as_json: bool) -> None:
    if as_json:
        print(
            json.dumps(
                json.loads(json.dumps(result, default=_plain), parse_constant=lambda _: None), indent=1
            )
        )
    else:
        say(lines(result))


@contextmanager
def reported() -> Iterator[None]:
    """Turn what a user can mend into a message and an exit code."""
    try:
        yield
    except HcmError as error:
        say([f"Error: {error}"], sys.stderr)
        raise typer.Exit(
            {UsageError: WRONG_USAGE, NoWafersError: NO_WAFERS}.get(type(error), FAILED)
        ) from None
