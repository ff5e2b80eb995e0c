"""The checked table of wafers that every command works on, and the parts in which a large one is kept."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hcm_monitor.profile import Profile
from hcm_monitor.readers.frames import as_numbers, no_rows, places_in, repeated, side_by_side
from hcm_monitor.readers.names import derived_measurements, gauge_columns, per_wafer_name, value_types
from hcm_monitor.storage.tables import ParkedFrame, fetch
from hcm_monitor.wafers.geometry import figure_of

KEY = ["lot", "wafer"]  # what identifies a wafer
ROW_BITS = 36  # `row` is the file's number, then the row's in this many bits
IDS = pl.Schema(dict.fromkeys(KEY, pl.String()))
ID_SCHEMA = pl.Schema(
    {
        "row": pl.Int64(),  # unique, and rises with input order; need not be dense
        **IDS,
        "time": pl.Datetime("us"),
        "problem": pl.String(),  # why the wafer cannot be used, in words; null if it can
        "logged": pl.Boolean(),  # false for a wafer known only from the metrology table
        "revised": pl.Boolean(),  # false for a wafer whose inputs the history already had
    }
)
NO_LOT = "(no lot)"

# Why a row of data is not used, in the words that the account shows.
NO_WAFER_ID = "no wafer id"
NO_LOT_ID = "no lot id"
NO_BATCH_ID = "no lot or run id"
NO_INPUTS = "no input has a reading"
TOO_MANY_CELLS = "more cells than the header"
DUPLICATE = "exact duplicate"
REWORK = "replaced by a later pass (rework)"
REMEASURED = "replaced by a later measurement"
NOT_IN_PROFILE = "site or parameter not in the profile"
UNMATCHED = "metrology with no log row"
NOT_AT_LAST_STEP = "waiting for the last step"
BEFORE_REWORK = "measured before a rework"
BEFORE_PROCESSING = "measured before it was processed"


@dataclass(frozen=True)
class Wafers:
    """One row per wafer. `values` goes by the user's names, so it is kept apart from `ids`.

    Context and class columns are text. Every other column is Float64, finite or null.
    """

    ids: pl.DataFrame
    values: pl.DataFrame

    @classmethod
    def stacked(cls, parts: Sequence["Wafers"]) -> "Wafers":
        """Put tables end to end. A column that only some have is null in the others."""
        values = pl.concat((part.values for part in parts), how="diagonal")
        return cls(pl.concat(part.ids for part in parts), values)

    def __len__(self) -> int:
        return self.ids.height

    def column(self, name: str) -> pl.Series:
        """Give a column without its name, since polars reads one like ^P$ as a pattern."""
        return self.values.get_column(name).alias("")

    def numbers(self, names: Sequence[str]) -> NDArray[np.float64]:
        """Give (wafers, names), with NaN for no reading."""
        return as_numbers(self.values, names) if names else np.empty((len(self), 0))

    def places(self, name: str, known: Sequence[str]) -> NDArray[np.intp]:
        """Give the place of each wafer's label among the known ones, or `len(known)` for a new one."""
        return places_in(self.column(name), known)

    def has_any(self, names: Sequence[str]) -> pl.Series:
        """Say whether each wafer has a value in one of these columns."""
        columns = side_by_side({str(place): self.values.get_column(name) for place, name in enumerate(names)})
        return columns.select(pl.any_horizontal(pl.all().is_not_null())).to_series().alias("")

    def where(self, condition: pl.Expr | pl.Series) -> "Wafers":
        """Keep the wafers that meet a condition on `ids`. Null counts as false."""
        return self.take(self.ids.with_columns(kept=condition)["kept"].fill_null(False).to_numpy())

    def take(self, rows: NDArray[np.bool_] | NDArray[np.intp] | slice) -> "Wafers":
        if isinstance(rows, np.ndarray) and rows.dtype == bool:
            rows = np.flatnonzero(rows)
        return Wafers(self.ids[rows, :], self.values[rows, :])


@dataclass(frozen=True)
class Part:
    """Whole lots, in input order."""

    ids: ParkedFrame
    values: ParkedFrame
    rest: tuple["Part", ...] = ()  # where wafers are joined by their own id, a lot lies in several buckets

    def load(self) -> Wafers:
        return in_input_order([Wafers(fetch(each.ids), fetch(each.values)) for each in (self, *self.rest)])


def empty_part(profile: Profile) -> Part:
    """Make a part with no wafers, and every column."""
    return Part(ID_SCHEMA.to_frame(), no_rows(value_types(profile)))


def in_input_order(tables: list[Wafers]) -> Wafers:
    """Merge sorted tables. Empties the list and goes a column at a time, so that none is in memory twice."""
    if len(tables) == 1:
        return tables[0]
    ids = pl.concat(wafers.ids for wafers in tables)
    order = ids["row"].arg_sort()
    columns = pl.concat(wafers.values for wafers in tables).to_dict()
    tables.clear()
    for name in columns:
        columns[name] = columns[name].alias("").rechunk().gather(order)  # a name like ^P$ would be a regex
    return Wafers(ids[order, :], pl.DataFrame(columns))


def values_of(wafers: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Give every column of the profile under the user's name, with the derived figures worked out."""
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
