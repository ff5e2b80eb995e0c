"""Cpk and Ppk of each group of lots, from measured wafers and from all."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields

import numpy as np
import polars as pl

from hcm_monitor.method.capability import (
    FEWEST_FOR_LIMITS,
    Capability,
    ControlLimits,
    Subgroups,
    capability,
    control_limits,
)
from hcm_monitor.trending.grouping import Group, place_in_words


@dataclass(frozen=True, kw_only=True)
class Sample:
    lots: int
    wafers: int
    capability: Capability | None  # it takes two lots


@dataclass(frozen=True, kw_only=True)
class CapabilityRow:
    measurement: str
    zone: str  # empty if all sites have one spec
    where: str
    lower_spec: float | None
    upper_spec: float | None
    limits: ControlLimits | None  # on a lot's measured mean
    has_steady_limits: bool  # there were enough lots outside any shift to take them from
    measured: Sample
    all: Sample  # with the predictions of the others, and their expected errors

    @property
    def least_index(self) -> float:
        found = [sample.capability for sample in (self.measured, self.all) if sample.capability]
        return min(
            (index for each in found for index in (each.cpk, each.ppk) if index is not None), default=np.inf
        )


def capability_row(lots: pl.DataFrame, group: Group, unsteady: set[str]) -> CapabilityRow:
    """`lots` are the digest's rows for one group and zone."""
    first = lots.row(0, named=True)
    measured = lots.filter(pl.col("measured_count") > 0)
    steady = measured.filter(~pl.col("lot").is_in(unsteady))
    has_steady_limits = steady.height >= FEWEST_FOR_LIMITS
    return CapabilityRow(
        measurement=first["measurement"],
        zone=first["zone"],
        where=place_in_words(group.place),
        lower_spec=first["lower"],
        upper_spec=first["upper"],
        limits=control_limits((steady if has_steady_limits else measured)["measured_mean"].to_numpy()),
        has_steady_limits=has_steady_limits,
        measured=_sample(lots, "measured"),
        all=_sample(lots, "all"),
    )


def _sample(lots: pl.DataFrame, kind: str) -> Sample:
    spec = lots.select("lower", "upper").row(0)
    lots = lots.filter(pl.col(f"{kind}_count") > 0)
    subgroups = Subgroups(
        count=lots[f"{kind}_count"].to_numpy(),
        mean=lots[f"{kind}_mean"].to_numpy(),
        squares=lots[f"{kind}_squares"].to_numpy(),
        unseen=lots["unseen"].to_numpy() if kind == "all" else np.zeros(lots.height),
    )
    wafers = int(lots[f"{kind}_wafers"].sum())
    return Sample(lots=lots["lot"].n_unique(), wafers=wafers, capability=capability(subgroups, *spec))


def capability_table(rows: Sequence[CapabilityRow]) -> pl.DataFrame:
    """As capability.csv has it: a row for measured wafers, and one for all."""
    schema = pl.Schema(dict.fromkeys(["measurement", "zone", "where", "from"], pl.String()))
    schema.update(lots=pl.Int64(), wafers=pl.Int64())
    numbers = ["lower_spec", "upper_spec", *(each.name for each in fields(Capability))]
    schema.update(dict.fromkeys([*numbers, "centre_line", "lower_control", "upper_control"], pl.Float64()))
    lines = []
    for row in rows:
        for kind, sample in (("measured", row.measured), ("all", row.all)):
            line = {**vars(row), "from": kind, **vars(sample)}
            if sample.capability:
                line |= asdict(sample.capability)
            if limits := row.limits:
                line |= {
                    "centre_line": limits.centre,
                    "lower_control": limits.lower,
                    "upper_control": limits.upper,
                }
            lines.append([line.get(name) for name in schema])
    return pl.DataFrame(lines, schema=schema, orient="row").with_columns(pl.col("zone").replace("", None))
