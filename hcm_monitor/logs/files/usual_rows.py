"""What a file's wafers look like, so that a doubtful row can be held against them."""

from collections.abc import Mapping, Sequence

import polars as pl

from hcm_monitor.logs.cells.labels import as_text

Cells = Mapping[str, pl.Series]  # by column name

NUMBER = r"^\s*[-+]?[\d.,]+([eE][-+]?\d+)?\s*$"
_MOST_ROWS = 100


class UsualRows:
    """Keeps a file's first rows that have all their ids, since a later batch may hold only a footer."""

    def __init__(self) -> None:
        self._cells: dict[str, pl.Series] = {}

    def learn(self, cells: Cells, has_ids: pl.Series) -> None:
        if self._cells or not has_ids.any():
            return
        if not has_ids.all():
            cells = {name: column.filter(has_ids) for name, column in cells.items()}
        self._cells = {name: column.head(_MOST_ROWS) for name, column in cells.items()}

    def mostly(self, name: str, pattern: str) -> bool:
        if not self._cells:
            return False
        fits = as_text(self._cells[name], name).str.contains(pattern)
        return fits.sum() > len(fits) / 2

    def details(self, ids: Sequence[str]) -> list[str]:
        """Columns such as the time and the tool, which wafers fill with something other than a number."""
        others = [name for name in self._cells if name not in ids]
        return [name for name in others if not self.mostly(name, NUMBER) and self.mostly(name, r"\w")]
