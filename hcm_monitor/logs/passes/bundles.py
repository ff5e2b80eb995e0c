"""Wafers in parts of whole lots, each of which fits in memory."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.logs.column_roles import derived_measurements, gauge_columns, value_types
from hcm_monitor.logs.geometry import figure_of
from hcm_monitor.logs.names import per_wafer_name
from hcm_monitor.logs.quick_frames import repeated, side_by_side
from hcm_monitor.logs.wafers import ID_SCHEMA, Wafers
from hcm_monitor.profile import Profile
from hcm_monitor.storage.scratch import ParkedFrame, fetch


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
