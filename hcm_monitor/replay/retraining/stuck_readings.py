"""A gauge that gives one value again and again need not shift the mean, so no incident names it."""

import polars as pl

from hcm_monitor.logs import Wafers
from hcm_monitor.model.saved import SavedModel
from hcm_monitor.nightly.incidents.of_results import gauged_numbers
from hcm_monitor.replay.retraining.screening_lots import LeftOut
from hcm_monitor.table.columns import columns_of

_FEWEST_WAFERS = 8
_FEWEST_LOTS = 4
_TIMES_USUAL = 3  # the share of training's commonest reading, which is large if a gauge rounds


def without_stuck_readings(
    wafers: Wafers, is_new: pl.Series, saved: SavedModel
) -> tuple[Wafers, list[LeftOut]]:
    """Their wafers stay."""
    profile = saved.model.profile
    values = wafers.values.to_dict()
    left_out = []
    for name in gauged_numbers(profile):
        columns = columns_of(profile, name)
        past = saved.unseen(columns.measured).filter(columns.is_measured)
        usual = past.group_by(columns.measured).len()["len"].to_numpy().max(initial=1) / max(past.height, 1)
        sites = profile.targets(name)
        is_stuck = _is_repeated(wafers, is_new & wafers.has_any(sites), sites, usual)
        if is_stuck.any():
            values |= {site: values[site].set(is_stuck, None) for site in sites}
            lots = wafers.ids["lot"].filter(is_stuck).unique(maintain_order=True).to_list()
            why = f"only the readings of {name} that repeat one value, as if a gauge were stuck"
            left_out.append(LeftOut("", why, lots))
    return Wafers(wafers.ids, pl.DataFrame(values)), left_out


def _is_repeated(wafers: Wafers, among: pl.Series, sites: tuple[str, ...], usual: float) -> pl.Series:
    reading = wafers.values.select(sites).to_struct()
    table = pl.DataFrame({"lot": wafers.ids["lot"], "among": among, "reading": reading})
    same = ["among", "reading"]
    enough = max(_FEWEST_WAFERS, _TIMES_USUAL * usual * int(among.sum()))
    is_common = (pl.len().over(same) >= enough) & (pl.col("lot").n_unique().over(same) >= _FEWEST_LOTS)
    return table.select(pl.col("among") & is_common).to_series()
