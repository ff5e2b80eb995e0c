"""The checked table of wafers that every command works on.

Why a row of data is not used, in the words that the account shows.

Wafers in parts of whole lots, each of which fits in memory.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hcm_monitor.profile import Profile
from hcm_monitor.readers.frames import as_numbers, places_in, repeated, side_by_side
from hcm_monitor.readers.names import derived_measurements, gauge_columns, per_wafer_name, value_types
from hcm_monitor.storage.scratch import ParkedFrame, fetch
from hcm_monitor.wafers.geometry import figure_of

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


NO_WAFER_ID = "no wafer id"
NO_LOT_ID = "no lot id"
TOO_MANY_CELLS = "more cells than the header"
DUPLICATE = "exact duplicate"
REWORK = "replaced by a later pass (rework)"
REMEASURED = "replaced by a later measurement"
NOT_IN_PROFILE = "site or parameter not in the profile"
UNMATCHED = "metrology with no log row"
WAITING = "waiting for the last step"
BEFORE_REWORK = "measured before a rework"
BEFORE_PROCESSING = "measured before it was processed"


@dataclass(frozen=True)
class Part:
    """Whole lots, in input order."""

    ids: ParkedFrame
    values: ParkedFrame
    rest: tuple["Part", ...] = ()  # where wafers are joined by their own id, a lot lies in several buckets

    def load(self) -> Wafers:
        if not self.rest:
            return Wafers(fetch(self.ids), fetch(self.values))
        ids = pl.concat(fetch(piece.ids) for piece in (self, *self.rest))
        values = pl.concat(fetch(piece.values) for piece in (self, *self.rest))
        return Wafers(ids, values).take(ids["row"].arg_sort().cast(pl.Int64).to_numpy())


def empty_part(profile: Profile) -> Part:
    """No wafers, and every column."""
    return Part(ID_SCHEMA.to_frame(), pl.Schema(value_types(profile)).to_frame())


def in_whole_lots(wafers: pl.DataFrame, about: int) -> Iterator[pl.DataFrame]:
    if wafers.is_empty():
        return
    if wafers.height <= about:
        yield wafers
        return
    lots = wafers.group_by("lot").agg(wafers=pl.len(), row=pl.col("row").min()).sort("row")
    lots = lots.with_columns(part=pl.col("wafers").cum_sum() // about)
    for part in lots.partition_by("part", maintain_order=True):
        yield wafers.filter(pl.col("lot").is_in(part["lot"].implode()))


def values_of(wafers: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Every column of the profile, under the user's name."""
    present = wafers.to_dict()
    columns = {}
    for name, dtype in value_types(profile).items():
        column = present.get(per_wafer_name(name))
        columns[name] = repeated(None, dtype, wafers.height) if column is None else column
    for name in gauge_columns(profile).values():
        columns[name] = columns[name].replace("", None)
    for name in derived_measurements(profile):
        figure = figure_of(profile, name)
        sites = np.column_stack([columns[site].to_numpy() for site in figure.sites])  # NaN for no reading
        columns[name] = pl.Series(figure.formula(sites), nan_to_null=True)
    return side_by_side(columns)
