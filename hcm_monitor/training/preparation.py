"""Gather the wafers, and check and scale each measurement."""

from dataclasses import replace

import numpy as np
import polars as pl

from hcm_monitor.errors import HcmError
from hcm_monitor.logs import Logs, Wafers
from hcm_monitor.method import Floats, Ints
from hcm_monitor.model.encoding import Encoder
from hcm_monitor.model.targets import Target, plausible_range, read_values
from hcm_monitor.profile import Profile
from hcm_monitor.table.columns import lot_codes
from hcm_monitor.training.selection import Selection
from hcm_monitor.training.usual import fit_usual

MOST_WAFERS = 150_000
FEWEST_LOTS, FEWEST_WAFERS = 3, 20
_LEAST_SCALE = 1e-3  # of a target's spread, for one that its context fully explains


def gather(logs: Logs, selection: Selection) -> Wafers:
    """The usable wafers, by lot and wafer so that file order cannot matter.

    Past MOST_WAFERS the step count, not the data, limits the network, so a random share of the lots
    is kept; lots with measurements come first.
    """
    seed = logs.profile.training.seed
    count = logs.account.wafers
    if count > MOST_WAFERS and selection != Selection():
        count = sum(len(selection.of(part.load(), logs.profile)) for part in logs.parts)
    kept = []
    share = MOST_WAFERS / max(count, 1)
    for part in logs.parts:
        wafers = selection.of(part.load(), logs.profile)
        if share < 1:
            lots = wafers.ids.select(
                none=~_in_measured_lot(wafers, logs.profile), draw=pl.col("lot").hash(seed)
            )
            rank = lots.select(pl.struct("none", "draw").rank("min")).to_series().to_numpy()
            wafers = wafers.take(rank <= share * len(wafers))
        kept.append(wafers)
    wafers = Wafers.stacked(kept)
    return wafers.take(
        wafers.ids.select(pl.arg_sort_by("lot", "wafer")).to_series().to_numpy().astype(np.intp)
    )


def with_measured_contexts(wafers: Wafers, profile: Profile) -> tuple[Wafers, list[str]]:
    """Without the context values of which no lot was measured, so that they stay unfamiliar; and those."""
    measured = _in_measured_lot(wafers, profile)
    if not measured.any():
        return wafers, []
    is_known = np.ones(len(wafers), dtype=bool)
    unknown = []
    for name in profile.columns.context:
        values = wafers.column(name).fill_null("(blank)")
        is_known_value = values.is_in(values.filter(measured).unique().to_list())
        is_known &= is_known_value.to_numpy()
        unknown += [f"{name} {value}" for value in values.filter(~is_known_value).unique().sort()]
    return wafers.take(is_known), unknown


def _in_measured_lot(wafers: Wafers, profile: Profile) -> pl.Series:
    table = wafers.ids.select("lot", measured=wafers.has_any(profile.all_targets()))
    return table.select(pl.col("measured").any().over("lot")).to_series()


def require_enough(name: str, y: Floats, lot: Ints) -> None:
    measured = ~np.isnan(y).all(1)
    wafers, lots = int(measured.sum()), len(np.unique(lot[measured]))
    if wafers < FEWEST_WAFERS or lots < FEWEST_LOTS:
        raise HcmError(
            f"{name} has {wafers} measured wafers in {lots} lots; "
            f"training needs {FEWEST_WAFERS} in {FEWEST_LOTS}.",
            "Give more logs, add --metrology if measurements are "
            "in a table of their own, or drop it from the profile.",
        )


def fit_target(wafers: Wafers, profile: Profile, name: str, encoder: Encoder) -> Target:
    lot = lot_codes(wafers.ids)
    levels = encoder.levels(wafers)
    columns = list(profile.targets(name))
    classes = []
    if profile.measurements[name].kind == "class":
        classes = wafers.column(columns[0]).drop_nulls().unique().sort().to_list()
        if len(classes) < 2:
            raise HcmError(
                f"{name} has fewer than two classes.", "Give logs with more, or drop it from the profile."
            )
    y = read_values(wafers, columns, classes)
    if profile.sources(name) and (whole := int(np.sum(~np.isnan(y)))) < FEWEST_WAFERS:
        raise HcmError(
            f"Only {whole} wafers have a value at every site of {name}; training needs {FEWEST_WAFERS}.",
            "Derive it from a zone that leaves out the sites which are seldom measured, or give more logs.",
        )
    require_enough(name, y, lot)
    if len(empty := np.flatnonzero(np.isnan(y).all(0))):
        raise HcmError(
            f"No wafer has a value for {columns[empty[0]]!r}.",
            f"Leave it out of measurements.{name}.columns.",
        )
    low, high = (np.zeros(len(classes)), np.ones(len(classes))) if classes else plausible_range(y, levels)
    target = Target(columns, classes, low, levels[:0], 1.0, low, high)
    y = target.without_wild(y)
    if not np.nanstd(y, axis=0).max() > 1e-12 * np.nanmax(np.abs(y)):
        raise HcmError(
            f"{name} has the same value on every wafer.",
            "There is nothing to learn; drop it from the profile.",
        )
    mean, offsets = fit_usual(y, encoder.contexts(wafers), lot)
    spread = np.sqrt(np.nanmean((y - mean - levels @ offsets) ** 2))
    scale = 1.0 if classes else float(max(spread, _LEAST_SCALE * np.nanstd(y - mean)))
    return replace(target, mean=mean, offsets=offsets, scale=scale)
