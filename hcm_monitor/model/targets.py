"""A measurement's values to and from the network's scale."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.logs import Wafers
from hcm_monitor.method import Bools, Floats
from hcm_monitor.table.views import MeasurementView

_WILD_SPANS = 8  # of the 10th to 90th percentile: about twenty standard deviations
_FEWEST_IN_CONTEXT = 5  # measured wafers, from which a rare product's level counts as plausible


@dataclass(frozen=True)
class Target:
    columns: list[str]
    classes: list[str]  # empty for a number
    mean: Floats  # (sites,)
    offsets: Floats  # (context levels, sites)
    scale: float  # one for all sites
    low: Floats  # a value outside these is wild
    high: Floats

    def read(self, wafers: Wafers) -> Floats:
        return read_values(wafers, self.columns, self.classes)

    def scaled(self, values: Floats, levels: Floats) -> Floats:
        return (values - self.centre(levels)) / self.scale

    def centre(self, levels: Floats) -> Floats:
        """Classes stay one-hot."""
        if self.classes:
            return np.zeros((len(levels), 1))
        centre = self.offsets.T @ levels.T.astype(float)
        centre += self.mean[:, None]
        return np.asarray(centre.T)

    def wild(self, values: Floats) -> Bools:
        return np.asarray(((values < self.low) | (values > self.high)).any(1))

    def is_wild_in(self, columns: list[str]) -> pl.Expr:
        """`wild`, of a table that has a column for each site."""
        if self.classes:
            return pl.repeat(False, pl.len())
        ends = zip(columns, self.low, self.high, strict=True)
        outside = (~pl.col(column).is_between(low, high) for column, low, high in ends)
        return pl.any_horizontal(outside).fill_null(False)

    def without_wild(self, values: Floats) -> Floats:
        return np.where(self.wild(values)[:, None], np.nan, values)

    def sound_rows(self, view: MeasurementView) -> MeasurementView:
        """The wafers that were scored, and measured with a plausible result."""
        return view.filter(~np.isnan(view.error) & ~self.wild(view.measured))


def read_values(wafers: Wafers, columns: list[str], classes: list[str]) -> Floats:
    """(wafers, sites), NaN where unmeasured. Classes are one-hot, and a new class is all zeros."""
    if not classes:
        return wafers.numbers(columns)
    labels = wafers.column(columns[0])
    one_hot = [(labels == label).cast(pl.Float64).to_numpy() for label in classes]
    return np.array(one_hot).T


def plausible_range(y: Floats, levels: Floats) -> tuple[Floats, Floats]:
    """Far enough from the bulk that only a faulty record lies outside. A rare product is not wild."""
    low, high = np.nanquantile(y, [0.1, 0.9], axis=0)
    reach = np.where(high > low, _WILD_SPANS * (high - low), np.inf)
    measured = ~np.isnan(y).all(1)
    for members in (levels.T > 0) & measured:
        if members.sum() >= _FEWEST_IN_CONTEXT:
            middle = pl.DataFrame(y[members], nan_to_null=True, orient="row").median().to_numpy()[0]
            low = np.fmin(low, middle)
            high = np.fmax(high, middle)
    outside = (y < low - reach) | (y > high + reach)
    are_many = outside.any(1).sum() > max(5, 0.05 * measured.sum())
    if are_many and len(np.unique(y[outside])) > 2:
        reach = np.full_like(reach, np.inf)  # so many different values are a population, not faults
    return low - reach, high + reach
