"""The mean wafer of each tool, on one scale of colour."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.reporting.wafer_map import LEVEL, WaferMap, WaferOutline
from hcm_monitor.trending.charted_weeks import Window
from hcm_monitor.trending.grouping import Group, place_in_words
from hcm_monitor.wording import counted

_FEWEST_MEASURED = 5  # wafers


@dataclass(frozen=True)
class MeanMap:
    drawing: WaferMap
    note: str


def mean_maps(window: Window, name: str, groups: list[Group]) -> list[MeanMap]:
    """From measured wafers where there are a few, since a prediction shows only what the model knows."""
    profile = window.line.profile
    sites = window.digest.sites.filter(measurement=name)
    if sites.is_empty():
        return []
    means = []
    notes = []
    for group in groups:
        sums = (
            group.rows_of(sites, profile).group_by("site").agg(pl.col("^.*_(sum|count)$").sum()).sort("site")
        )
        kind = "measured" if sums["measured_count"].to_numpy().max() >= _FEWEST_MEASURED else "predicted"
        counts = sums[f"{kind}_count"]
        means.append((sums[f"{kind}_sum"] / counts).to_numpy())
        notes.append(f"mean of {counted(int(counts.to_numpy().max()), f'{kind} wafer')}")
    if np.isnan(means).all():
        return []
    outline = WaferOutline(profile.measurements[name], window.line.noise[name])
    ends = np.array([np.nanmin(means), np.nanmax(means)])
    return [
        MeanMap(outline.draw(place_in_words(group.within or group.family), values, ends, LEVEL), note)
        for group, values, note in zip(groups, means, notes, strict=True)
        if not np.isnan(values).all()
    ]
