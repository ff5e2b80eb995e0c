"""The checked table of wafers that every command works on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hcm_monitor.logs.quick_frames import as_numbers, places_in

KEY = ["lot", "wafer"]  # what identifies a wafer
ID_SCHEMA = pl.Schema(
    {
        "row": pl.Int64(),  # unique, and rises with input order; need not be dense
        "lot": pl.String(),
        "wafer": pl.String(),
        "time": pl.Datetime("us"),
        "problem": pl.String(),  # why the wafer cannot be used, in words; null if it can
        "logged": pl.Boolean(),  # false for a wafer known only from the metrology table
        "revised": pl.Boolean(),  # false for a wafer whose inputs the history already had
    }
)


@dataclass(frozen=True)
class Wafers:
    """One row per wafer. `values` goes by the user's names, so it is kept apart from `ids`.

    Context and class columns are text. Every other column is Float64, finite or null.
    """

    ids: pl.DataFrame
    values: pl.DataFrame

    @classmethod
    def stacked(cls, parts: Sequence["Wafers"]) -> "Wafers":
        """A column that only some have is null in the others."""
        values = pl.concat((part.values for part in parts), how="diagonal")
        return cls(pl.concat(part.ids for part in parts), values)

    def __len__(self) -> int:
        return self.ids.height

    def column(self, name: str) -> pl.Series:
        """Unnamed, since polars reads a name like ^P$ as a pattern."""
        return self.values.get_column(name).alias("")

    def numbers(self, names: Sequence[str]) -> NDArray[np.float64]:
        """(wafers, names), with NaN for no reading."""
        return as_numbers(self.values, names) if names else np.empty((len(self), 0))

    def places(self, name: str, known: Sequence[str]) -> NDArray[np.intp]:
        """See `places_in`. Scoring asks for the same ones several times."""
        key = (name, *known)
        if key not in self._places:
            self._places[key] = places_in(self.column(name), known)
        return self._places[key]

    @cached_property
    def _places(self) -> dict[tuple[str, ...], NDArray[np.intp]]:
        return {}

    def where(self, condition: pl.Expr | pl.Series) -> "Wafers":
        """`condition` is on `ids`, and null counts as false."""
        return self.take(self.ids.with_columns(kept=condition)["kept"].fill_null(False).to_numpy())

    def has_any(self, names: Sequence[str]) -> pl.Series:
        """Whether each wafer has a value in one of these columns."""
        return pl.Series(
            np.any([self.column(name).is_not_null() for name in names], axis=0), dtype=pl.Boolean
        )

    def take(self, rows: NDArray[np.bool_] | NDArray[np.intp] | slice) -> "Wafers":
        if isinstance(rows, np.ndarray) and rows.dtype == bool:
            rows = np.flatnonzero(rows)
        return Wafers(self.ids[rows, :], self.values[rows, :])
