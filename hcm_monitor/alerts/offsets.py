"""Adding a shift to the sites of a wafer table, with the derived figures moved along."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from hcm_monitor.alerts.records import Segment
from hcm_monitor.logs.geometry import figure_of
from hcm_monitor.method import Bools, Floats
from hcm_monitor.profile import Profile
from hcm_monitor.table.columns import MeasurementColumns, columns_of, site_series
from hcm_monitor.table.kinds import gauged_numbers


def shifted_measurements(segments: list[Segment], profile: Profile) -> list[str]:
    sites = {site for segment in segments for site in segment.sizes}
    return [name for name in gauged_numbers(profile) if sites & set(profile.targets(name))]


def with_figures(name: str, profile: Profile) -> list[str]:
    """A measurement, and those that are derived from it."""
    return [other for other in profile.measurements if name in (other, *profile.sources(other))]


def sizes_at(table: pl.DataFrame, segments: list[Segment], names: Sequence[str]) -> Floats:
    """(wafers, names): of the segment that each wafer's time lies in, or else of the last."""
    sizes = np.array([[segment.sizes.get(name, 0.0) for name in names] for segment in segments])
    place = np.zeros(table.height, dtype=np.intp)
    for segment in segments[1:]:
        place += (table["time"] >= segment.since).fill_null(True).to_numpy()
    return np.asarray(sizes[place])


@dataclass
class Offsets:
    table: pl.DataFrame
    profile: Profile
    by_name: dict[str, Floats] = field(default_factory=dict)  # (wafers, sites)

    def add(self, segments: list[Segment], factors: Bools | Floats) -> None:
        for name in shifted_measurements(segments, self.profile):
            self.add_to(name, segments, factors)

    def add_to(self, name: str, segments: list[Segment], factors: Bools | Floats) -> None:
        sizes = sizes_at(self.table, segments, self.profile.targets(name)) * factors[:, None]
        self.by_name[name] = sizes + self.by_name.get(name, 0)

    def on_predictions(self) -> pl.DataFrame:
        """The network's own."""
        return self._on(lambda columns: columns.raw_pred)

    def on_readings(self) -> pl.DataFrame:
        return self._on(lambda columns: columns.measured)

    def _on(self, which: Callable[[MeasurementColumns], list[str]]) -> pl.DataFrame:
        table = self.table
        profile = self.profile
        if not self.by_name:
            return table
        columns = {name: which(columns_of(profile, name)) for name in profile.measurements}
        before = {name: table.select(columns[name]).to_numpy() for name in gauged_numbers(profile)}
        after = {name: values + self.by_name.get(name, 0) for name, values in before.items()}
        moved = {name: after[name] for name in self.by_name}
        for name in profile.measurements:
            if set(profile.sources(name)) & set(self.by_name):
                figure = figure_of(profile, name)
                change = np.nan_to_num(figure.of(after) - figure.of(before))
                moved[name] = table.select(columns[name]).to_numpy() + change
        return table.with_columns(each for name in moved for each in site_series(columns[name], moved[name]))
