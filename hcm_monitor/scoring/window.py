"""The measured wafers of the window, from which drift, trust, shifts and health are worked out.

A row is a pass's prediction as it was issued, with its `chance` of being listed, its results and RESULT_RUN.
The network's own scores in it are those of the model NETWORK, and are null if that could not give any.

Whether the wafers that were predicted with no flag fail as seldom as their risks said.
"""

import zlib
from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl

from hcm_monitor.alerts.effects import AlertEffects
from hcm_monitor.alerts.health import RiskCheck
from hcm_monitor.calibration.record import CalibratedModel
from hcm_monitor.model.model import Model
from hcm_monitor.model.saved import SavedModel
from hcm_monitor.profile.words import specs_in_words
from hcm_monitor.scoring.ledger import measurement_schema
from hcm_monitor.scoring.scorer import WaferScorer
from hcm_monitor.scoring.state import PASS, Records, latest_inputs
from hcm_monitor.scoring.verdicts import as_if_unmeasured, views_with_spec
from hcm_monitor.table.columns import MARKS, NETWORK, REGION, RESULT_RUN, STATE, each_measurement
from hcm_monitor.wafers import KEY, Part, Wafers

# The window's columns for this check.
_SPECS = "(specs)"  # a checksum of those by which the other two were worked out
_EXPECTED = "(expected out)"  # null unless it was predicted with no flag
_FOUND = "(found out)"
JUDGED = {_SPECS: pl.Int64(), _EXPECTED: pl.Float64(), _FOUND: pl.Boolean()}


def as_judged(measured: pl.DataFrame, corrected: pl.DataFrame, model: CalibratedModel) -> pl.DataFrame:
    """The window with JUDGED. A result that came under other specs stays as those judged it.

    `corrected` is the window without its gauges' faults. A wafer that has only some of its results is
    expected to fail by those alone.
    """
    profile = model.profile
    views = views_with_spec(corrected, profile)
    if not views:
        return measured
    specs = zlib.crc32(
        repr([specs_in_words(each, most=None) for each in profile.measurements.values()]).encode()
    )
    blind = as_if_unmeasured(corrected, model.calibration)
    risks = [pl.when(view.columns.is_measured).then(blind[view.columns.risk]) for view in views]
    is_clear = (blind["reasons"].list.len() == 0) & pl.any_horizontal(risk.is_not_null() for risk in risks)
    is_clear &= pl.col("novelty").is_not_null()
    today = {
        _SPECS: pl.lit(specs, pl.Int64),
        _EXPECTED: pl.when(is_clear).then(pl.min_horizontal(pl.sum_horizontal(risks), blind["risk"])),
        _FOUND: pl.lit(pl.Series(np.any([view.is_out_as_measured for view in views], axis=0))),
    }
    is_past = (pl.col(_SPECS) != specs).fill_null(False)
    judged = corrected.select(
        pl.when(is_past).then(name).otherwise(value).cast(JUDGED[name]).alias(name)
        for name, value in today.items()
    )
    return measured.with_columns(judged)


def check_risks(measured: pl.DataFrame, effects: AlertEffects) -> tuple[RiskCheck, RiskCheck]:
    """Of all the window's wafers `as_judged`, and of those that no incident has."""
    incidents = [alert for alert in effects.alerts if alert.shown_as == "incident" and alert.state != "fine"]
    is_explained = pl.col("lot").is_in([lot for alert in incidents for lot in alert.lots])
    wafers = measured.drop_nulls(_EXPECTED)
    of_all, unexplained = (
        RiskCheck(wafers=rows.height, expected=float(rows[_EXPECTED].sum()), found=int(rows[_FOUND].sum()))
        for rows in (wafers, wafers.filter(~is_explained))
    )
    return of_all, unexplained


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
