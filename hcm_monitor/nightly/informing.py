"""Gather what tonight's predictions can draw on: training's tail, the history, and tonight's measurements."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from hcm_monitor.calibration.record import Calibration
from hcm_monitor.calibration.restating import as_network_table
from hcm_monitor.logs import KEY, Wafers, empty_part
from hcm_monitor.model.model import Model
from hcm_monitor.model.outputs import evidence_table
from hcm_monitor.model.saved import SavedModel
from hcm_monitor.nightly.incidents.effects import Effects
from hcm_monitor.table.columns import FRESH, RESULT_RUN, measured_columns

_MOST_EVIDENCE = 50_000  # wafers of one run, so that its memory stays bounded
_FEWEST_OF_LOT = 3


def evidence_in(wafers: Wafers, model: Model, effects: Effects, wafers_tonight: int) -> pl.DataFrame:
    """Of some whole lots. In a very large run, only some of each lot's measured wafers count."""
    profile = effects.profile
    is_measured = np.any([wafers.column(site).is_not_null() for site in profile.all_targets()], axis=0)
    most = (pl.len() * _MOST_EVIDENCE / max(wafers_tonight, 1)).clip(_FEWEST_OF_LOT)
    turn = pl.when(pl.col("measured") & pl.col("logged")).then(pl.col("wafer").hash()).rank("min")
    is_kept = wafers.ids.with_columns(measured=pl.Series(is_measured)).select((turn <= most).over("lot"))
    kept = wafers.take(is_kept.to_series().fill_null(False).to_numpy())
    return effects.with_effect_of_inputs(evidence_table(model, effects.with_usual_inputs(kept), profile))


def all_evidence(
    saved: SavedModel,
    calibration: Calibration,
    recorded: pl.DataFrame | None,
    tonight: Iterable[pl.DataFrame],
) -> pl.DataFrame:
    """One row per pass. `recorded` holds this model's measured predictions from the history."""
    model = saved.model
    profile = calibration.profile
    none = evidence_table(model, empty_part(profile).load(), profile)
    tables = [none.with_columns(pl.lit(None, pl.Int64).alias(RESULT_RUN))]
    same_pass = [*KEY, "time"]
    learned = saved.learned_results(same_pass).unique().with_columns(pl.lit(False).alias(FRESH))
    if recorded is not None:
        # Of those that it took over, the ones that it has learned are in its tail.
        taken_over = recorded.filter(pl.col("model") != saved.id).join(
            learned, same_pass, "semi", nulls_equal=True
        )
        recorded = recorded.join(taken_over, same_pass, "anti", nulls_equal=True, maintain_order="left")
        tables.append(as_network_table(recorded, calibration).select(*none.columns, RESULT_RUN))
    tables.append(pl.concat([none, *tonight]).sort(KEY))

    table = pl.concat(tables, how="diagonal")
    fresh = table.select(same_pass).join(learned, same_pass, "left", nulls_equal=True, maintain_order="left")
    table = table.with_columns(fresh[FRESH].fill_null(True), pl.col(RESULT_RUN).max().over(same_pass))
    if model.tracking:
        table = pl.concat([model.tracking.tail, table], how="diagonal")
    identity = profile.columns.identity
    table = table.filter(pl.struct(*identity, "time").is_last_distinct())
    # A result with no date moves to a wafer's latest pass, and must not count for both.
    result = table.select(*identity, *measured_columns(profile).values()).hash_rows()
    return table.filter(result.is_first_distinct())
