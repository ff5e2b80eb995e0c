"""Text whose columns are kept apart by spaces, as programs print them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from hcm_monitor.errors import HcmError
from hcm_monitor.logs.names import MAX_QUOTED

Span = tuple[int, int]

_QUOTED = r'"[^"]*"'
_WORD = rf"{_QUOTED}|\S+"
_DATE_AND_CLOCK = r"\d+[-/.]\w+[-/.]\d+ \d\d?:\d\d\S*(?: [AaPp][Mm]\b)?"
_ROW_COUNT = re.compile(r"\s*\(?\d+ rows?\b")  # as databases end their output
# What one cell may be: words with single spaces between them, a word, or a word unless it is a time.
CELL_PATTERNS = (rf"{_QUOTED}|\S+(?: \S+)*", _WORD, rf"{_DATE_AND_CLOCK}|{_WORD}")


@dataclass(frozen=True)
class AlignedColumns:
    cell_pattern: str
    width: int = 0  # 0 until the header is known
    headings: tuple[Span, ...] = ()  # where each name stands, if cells keep under their names

    def under(self, lines: Sequence[str]) -> Self:
        """Given the header and some lines below it."""
        header, *below = (self._spans(line) for line in lines)
        placed = replace(self, width=len(header), headings=tuple(header))
        full_rows = [spans for spans in below if len(spans) == len(header)]
        in_place = sum(placed._positions(spans) is not None for spans in full_rows)
        return placed if in_place >= len(full_rows) / 2 else replace(placed, headings=())

    def split(self, line: str) -> list[str]:
        """An empty cell leaves no mark, so only the places of the others can tell which it is."""
        cells = _cells(self.cell_pattern, line)
        if not self.width or not cells:
            return cells
        if _ROW_COUNT.match(line):
            return [line.strip()]
        if len(cells) == self.width:  # which a cell of two words and an empty one are too
            return replace(self, cell_pattern=CELL_PATTERNS[0])._with_gaps(line) or cells
        if placed := self._with_gaps(line):
            return placed
        words = _cells(CELL_PATTERNS[-1], line)
        if len(words) == self.width:  # a long value has come close to its neighbour
            return words
        if len(cells) > self.width:
            return cells
        has_digit = [bool(re.search(r"\d", word)) for word in words]
        if len(words) > 1 and (has_digit[0] or sum(has_digit) > len(words) / 2):
            raise HcmError(
                f"The line {line.strip()[:MAX_QUOTED]!r} lacks a cell, and its spaces do not show which.",
                "Write NA in empty cells, or export with commas or tabs.",
            )
        return [line.strip()]  # a note

    def _with_gaps(self, line: str) -> list[str] | None:
        cells = _cells(self.cell_pattern, line)
        positions = self._positions(self._spans(line)) if len(cells) < self.width else None
        if not positions:
            return None
        by_position = dict(zip(positions, cells, strict=True))
        return [by_position.get(position, "") for position in range(self.width)]

    def _spans(self, line: str) -> list[Span]:
        return [
            found.span() for found in re.finditer(self.cell_pattern, _without_comment_mark(line).expandtabs())
        ]

    def _positions(self, spans: Sequence[Span]) -> list[int] | None:
        """None unless each cell is under one name, and has it to itself."""
        positions: list[int] = []
        for start, end in spans:
            above = [at for at, (left, right) in enumerate(self.headings) if start < right and left < end]
            if len(above) != 1 or above == positions[-1:]:
                return None
            positions += above
        return positions


def _without_comment_mark(line: str) -> str:
    """numpy and gnuplot write `# ` before the header."""
    return f" {line[1:]}" if line.startswith("# ") else line


def _cells(pattern: str, line: str) -> list[str]:
    cells = re.findall(pattern, _without_comment_mark(line))
    return [cell.strip('"') for cell in cells] if '"' in line else cells
