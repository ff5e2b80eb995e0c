"""Printing: results on stdout, errors on stderr, and users' text always as text."""

import dataclasses
import json
import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

from hcm_monitor.wording import as_text

Printout = Iterable[str | Table]
_UNWRAPPED = 100_000  # columns: a log has no right edge


def console_for(stream: TextIO) -> Console:
    """Plain unless the stream is a terminal, whatever the environment asks for."""
    is_terminal = stream.isatty()
    return Console(file=stream, force_terminal=is_terminal, width=None if is_terminal else _UNWRAPPED)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """Indented by two. On a narrow terminal a cell wraps, and nothing is cut."""
    grid = Table(box=None, padding=(0, 0, 0, 2))
    for heading in headings:
        grid.add_column(heading, overflow="fold")
    for row in rows:
        grid.add_row(*(Text(as_text(cell)) for cell in row))
    return grid


def say(printout: Printout, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    for item in printout:
        lines = _rendered(item, stream) if isinstance(item, Table) else [as_text(item)]
        for line in lines:
            print(line.encode(encoding, "replace").decode(encoding), file=stream, flush=True)


def _rendered(grid: Table, stream: TextIO) -> list[str]:
    console = console_for(stream)
    with console.capture() as captured:
        console.print(grid)
    return [line.rstrip() for line in captured.get().splitlines()]


def say_json(result: object) -> None:
    text = json.dumps(result, default=_plain)
    without_nan = json.loads(text, parse_constant=lambda _: None)
    print(json.dumps(without_nan, indent=1))


def _plain(value: object) -> object:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.repr}
    if hasattr(value, "model_dump"):  # a profile
        return value.model_dump(mode="json")
    return str(value)
