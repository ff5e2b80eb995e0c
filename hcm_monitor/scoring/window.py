"""The measured wafers of the window, from which drift, trust, shifts and health are worked out.

A row is a pass's prediction as it was issued, with its `chance` of being listed, its results and RESULT_RUN.
The network's own scores in it are those of the model NETWORK, and are null if that could not give any.
"""

from collections.abc import Iterable, Sequence

import polars as pl

from hcm_monitor.calibration.record import CalibratedModel
from hcm_monitor.logs import KEY, Part, Wafers
from hcm_monitor.model.model import Model
from hcm_monitor.model.saved import SavedModel
from hcm_monitor.scoring.ledger import measurement_schema
from hcm_monitor.scoring.risk_check import JUDGED
from hcm_monitor.scoring.scorer import WaferScorer
from hcm_monitor.scoring.state import PASS, Records, latest_inputs
from hcm_monitor.table.columns import MARKS, NETWORK, REGION, RESULT_RUN, STATE, each_measurement

MOST_MEASURED = 20_000  # wafers, the latest
HAS_RESULT = pl.any_horizontal(pl.col(r"^measured_.*$").exclude(r"^measured_by_.*$").is_not_null())
_NOT_KEPT = ("unusual_inputs", "raises_u", "note", "why", "priority")


def issued_schema(predictions: pl.Schema) -> pl.Schema:
    """The columns of a row that come from its prediction."""
    kept = {name: dtype for name, dtype in predictions.items() if name not in _NOT_KEPT}
    return pl.Schema({**kept, "chance": pl.Float64()})


def window_schema(predictions: pl.Schema, model: CalibratedModel) -> pl.Schema:
    results = {name: dtype for name, dtype in measurement_schema(model.profile).items() if name != "run"}
    return pl.Schema(
        {**issued_schema(predictions), **results, RESULT_RUN: pl.Int64(), NETWORK: pl.String(), **JUDGED}
    )


def with_results(predictions: pl.DataFrame, results: pl.DataFrame, key: list[str]) -> pl.DataFrame:
    """Rows for the window, from a history's predictions and measurements. Both are oldest first."""
    results = results.drop(set(KEY) - set(key)).rename({"time": "was", "run": RESULT_RUN})
    is_same_pass = (pl.col("time") == pl.col("was")).fill_null(True)
    rows = predictions.join(results, key).filter(is_same_pass).drop("was").sort("run", RESULT_RUN)
    return rows.unique(PASS, keep="last").with_columns(pl.col("model").alias(NETWORK))


def updated(window: pl.DataFrame, new_rows: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """A new row replaces that of the same pass, and one with no result withdraws it."""
    for rows in filter(lambda rows: rows.height, new_rows):
        kept = window.join(rows, PASS, how="anti", nulls_equal=True)
        both = pl.concat([kept, rows.filter(HAS_RESULT)], how="diagonal")[:, window.columns]
        window = both.sort(pl.coalesce("time", pl.col("issued_at").dt.replace_time_zone(None)), *KEY)
        window = window.tail(MOST_MEASURED)
    return window


def within(window: pl.DataFrame, lot_means: pl.DataFrame) -> pl.DataFrame:
    """Those of the lots in the window, and not of older lots that had the same ids."""
    if lot_means.is_empty():
        return window
    is_older = (pl.col("time") < lot_means["time"][0]).fill_null(False)
    return window.filter(pl.col("lot").is_in(lot_means["lot"].implode()), ~is_older)


def with_own_scores(
    window: pl.DataFrame, parts: Sequence[Part], records: Records, scorer: WaferScorer, saved: SavedModel
) -> pl.DataFrame:
    """The wafers of another model are scored again, so that a new one starts with all that is known."""
    is_foreign = window[NETWORK] != saved.id
    if not is_foreign.any():
        return window
    profile = scorer.calibration.profile
    names = [REGION, MARKS, STATE]
    for columns in each_measurement(profile):
        names += [columns.raw_u, columns.raw_sigma, columns.level, *columns.raw_pred]
    rows = window.filter(is_foreign).drop(names).with_columns(pl.lit(saved.id).alias(NETWORK))
    wanted = rows.filter(~(pl.col("time") < saved.training.speaks_from).fill_null(False))
    found = latest_inputs(wanted, (part.load() for part in parts), records, profile)
    whole = [wafers for wafers in found if have_every_input(wafers, saved.model)]
    scores = pl.concat(scorer.predict(wafers) for wafers in whole or [found[0].take(slice(0))])
    scores = scores.drop_nulls("novelty").unique(PASS)
    scored = as_unseen(wanted.join(scores[:, [*PASS, *names]], PASS, nulls_equal=True), saved)
    return updated(window, [pl.concat([rows, scored], how="diagonal").unique(PASS, keep="last")])


def have_every_input(wafers: Wafers, model: Model) -> bool:
    """Of another model's wafers, which may have been read without some. Then their errors are no evidence."""
    return all(wafers.column(name).count() for name in model.encoder.inputs if name in wafers.values.columns)


def as_unseen(table: pl.DataFrame, saved: SavedModel) -> pl.DataFrame:
    """A result that it learned would flatter it, so that wafer gets the scores of the fit without its fold.

    One that it learned with another value is of a state that the line has left, and is dropped.
    """
    unseen = saved.learned_results().unique(PASS)
    unseen = table.select(PASS).join(unseen, PASS, how="left", nulls_equal=True, maintain_order="left")
    differs = []
    for columns in each_measurement(saved.model.profile):
        ours = [columns.raw_u, columns.raw_sigma, *columns.raw_pred]
        for raw, name in zip(ours, [columns.u, columns.sigma, *columns.pred], strict=True):
            table = table.with_columns(pl.coalesce(unseen[name].cast(table[raw].dtype), raw).alias(raw))
        differs += [(table[site] != unseen[site]).fill_null(False) for site in columns.measured]
    return table.filter(~pl.any_horizontal(differs))
