"""The wafers that logs and a history hold."""

import polars as pl

from hcm_monitor.errors import HcmError
from hcm_monitor.history.fact_files import recall_wafers
from hcm_monitor.history.runs import History
from hcm_monitor.logs import KEY, Wafers, empty_part
from hcm_monitor.logs.shapes.id_reuse import wafer_numbers
from hcm_monitor.model.saved import SavedModel
from hcm_monitor.profile import Profile
from hcm_monitor.scoring.ledger import PREDICTION_IDS
from hcm_monitor.scoring.state import PASS

_MOST_WAFERS = 150_000  # the latest of a history: as many as training takes


def on_hand(profile: Profile, history: History | None, logged: Wafers | None) -> Wafers:
    """The usable ones, oldest first. The logs' word stands, where they have the wafer and its results."""
    wafers = empty_part(profile).load()
    if history:
        scored = history.every("predictions", PREDICTION_IDS)
        wafers = recall_wafers(history, profile, scored.select(KEY).tail(_MOST_WAFERS).collect())
        runs = scored.group_by(PASS).agg(pl.col("run").min()).collect()
        runs = wafers.ids.join(runs, PASS, how="left", nulls_equal=True, maintain_order="left")
        wafers = _in_order(wafers, runs.select(pl.arg_sort_by("run", "row")).to_series())
    if logged:
        wafers = merged(logged, wafers, profile)
    return oldest_first(wafers.where(pl.col("problem").is_null()))


def merged(preferred: Wafers, others: Wafers, profile: Profile) -> Wafers:
    """Of a wafer that both have, the preferred version, unless the other has more results."""
    both = Wafers.stacked([preferred, others])
    which = wafer_numbers(both.ids, profile.columns.identity, profile.route.ids_reused_after)
    results = sum(both.column(site).is_not_null().cast(pl.Int64) for site in profile.all_targets())
    ranked = pl.DataFrame({"which": which, "results": results})
    is_best = pl.int_range(pl.len()).over("which") == pl.col("results").arg_max().over("which")
    return both.where(ranked.select(is_best).to_series())


def oldest_first(wafers: Wafers) -> Wafers:
    """Without times, they stay in their order. `row` counts them."""
    ids = wafers.ids.with_columns(row=pl.int_range(pl.len()))
    order = ids.select(pl.arg_sort_by("time", "row")).to_series()
    wafers = _in_order(wafers, order)
    return Wafers(wafers.ids.with_columns(row=pl.int_range(pl.len())), wafers.values)


def _in_order(wafers: Wafers, order: pl.Series) -> Wafers:
    return wafers.take(order.cast(pl.Int64).to_numpy())


def is_seen_by(saved: SavedModel, wafers: Wafers) -> pl.Series:
    """Whether it was trained on each wafer's lot, and not on an older one that had the same id."""
    trained = saved.unseen(["lot", "time"]).unique()
    both = pl.concat([trained, wafers.ids.select("lot", "time")])
    lot = wafer_numbers(both, ["lot"], saved.model.profile.route.ids_reused_after)
    return lot.slice(trained.height).is_in(lot.head(trained.height).implode())


def ask_for_logs(history: History | None) -> HcmError | None:
    """If the history has runs without inputs."""
    if history is None or not history.runs_without_inputs:
        return None
    cause = "The nights of format 1 in this history hold no inputs."
    return HcmError(cause, "Name their logs too, with --metrology if the results are apart.", history.folder)
