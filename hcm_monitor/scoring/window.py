"""The measured wafers of the window, from which drift, trust, shifts and health are worked out.

A row is a pass's prediction as reported, with its `chance` of being listed, its results and RESULT_RUN.
Its raw scores are those of the model NETWORK, and are null if that could not give any.
"""

import zlib
from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl

from hcm_monitor.alerts.health import RiskCheck
from hcm_monitor.alerts.records import Alert
from hcm_monitor.calibration.record import CalibratedModel
from hcm_monitor.model.model import Model
from hcm_monitor.model.outputs import evidence_table
from hcm_monitor.model.saved import SavedModel
from hcm_monitor.profile import Profile
from hcm_monitor.profile.measurement import specs_in_words
from hcm_monitor.scoring.scorer import WaferScorer
from hcm_monitor.scoring.state import PASS, Records, latest_inputs, measurement_schema
from hcm_monitor.scoring.verdicts import as_if_unmeasured, views_with_spec
from hcm_monitor.table.columns import (
    FRESH,
    NETWORK,
    NEW_CONDITIONS,
    REGION,
    RESULT_RUN,
    STATE,
    context_columns,
    each_measurement,
    measured_columns,
)
from hcm_monitor.wafers import KEY, Part, Wafers, empty_part

MOST_MEASURED = 20_000  # wafers, the latest
HAS_RESULT = pl.any_horizontal(pl.col(r"^measured_.*$").exclude(r"^measured_by_.*$").is_not_null())
_NOT_KEPT = ("unusual_inputs", "raises_u", "note", "why", "priority")

# The columns for `check_risks`.
_SPECS = "(specs)"  # a checksum of those by which the other two were worked out
_EXPECTED = "(expected out)"  # null unless it was predicted with no flag
_FOUND = "(found out)"
JUDGED = {_SPECS: pl.Int64(), _EXPECTED: pl.Float64(), _FOUND: pl.Boolean()}


def reported_schema(predictions: pl.Schema) -> pl.Schema:
    """Give the columns of a row that come from its prediction."""
    kept = {name: dtype for name, dtype in predictions.items() if name not in _NOT_KEPT}
    return pl.Schema({**kept, "chance": pl.Float64()})


def window_schema(predictions: pl.Schema, model: CalibratedModel) -> pl.Schema:
    results = {name: dtype for name, dtype in measurement_schema(model.profile).items() if name != "run"}
    own = {RESULT_RUN: pl.Int64(), NETWORK: pl.String(), **JUDGED}
    return pl.Schema({**reported_schema(predictions), **results, **own})


def with_results(predictions: pl.DataFrame, results: pl.DataFrame, key: list[str]) -> pl.DataFrame:
    """Make rows for the window from a history's predictions and measurements. Both are oldest first."""
    results = results.drop(set(KEY) - set(key)).rename({"time": "was", "run": RESULT_RUN})
    is_same_pass = (pl.col("time") == pl.col("was")).fill_null(True)
    rows = predictions.join(results, key).filter(is_same_pass).drop("was").sort("run", RESULT_RUN)
    return rows.unique(PASS, keep="last").with_columns(pl.col("model").alias(NETWORK))


def updated(window: pl.DataFrame, new_rows: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """Add rows. Each replaces that of the same pass, and one with no result withdraws it."""
    for rows in filter(lambda rows: rows.height, new_rows):
        kept = window.join(rows, PASS, how="anti", nulls_equal=True)
        both = pl.concat([kept, rows.filter(HAS_RESULT)], how="diagonal")[:, window.columns]
        window = both.sort(pl.coalesce("time", pl.col("issued_at").dt.replace_time_zone(None)), *KEY)
        window = window.tail(MOST_MEASURED)
    return window


def within(window: pl.DataFrame, lot_means: pl.DataFrame) -> pl.DataFrame:
    """Keep the wafers of the lots in `lot_means`, and not of older lots that had the same ids."""
    if lot_means.is_empty():
        return window
    is_older = (pl.col("time") < lot_means["time"][0]).fill_null(False)
    return window.filter(pl.col("lot").is_in(lot_means["lot"].implode()), ~is_older)


def with_own_scores(
    window: pl.DataFrame, parts: Sequence[Part], records: Records, scorer: WaferScorer, saved: SavedModel
) -> pl.DataFrame:
    """Score another model's wafers again, so that a new one starts with all that is known."""
    is_foreign = window[NETWORK] != saved.id
    if not is_foreign.any():
        return window
    profile = scorer.calibration.profile
    names = [REGION, NEW_CONDITIONS, STATE]
    for columns in each_measurement(profile):
        names += [columns.raw_u, columns.raw_sigma, columns.level, *columns.raw_pred]
    rows = window.filter(is_foreign).drop(names).with_columns(pl.lit(saved.id).alias(NETWORK))
    wanted = rows.filter(~(pl.col("time") < saved.training.speaks_from).fill_null(False))
    found = latest_inputs(wanted, (part.load() for part in parts), records, profile)
    whole = [wafers for wafers in found if have_every_input(wafers, saved.model)]
    scores = pl.concat(scorer.predict(wafers) for wafers in whole or [found[0].take(slice(0))])
    scores = scores.drop_nulls("novelty").unique(PASS)
    scored = with_held_out_scores(wanted.join(scores[:, [*PASS, *names]], PASS, nulls_equal=True), saved)
    return updated(window, [pl.concat([rows, scored], how="diagonal").unique(PASS, keep="last")])


def have_every_input(wafers: Wafers, model: Model) -> bool:
    """Check another model's wafers, which may have been read without an input. Then they can't count."""
    return all(wafers.column(name).count() for name in model.encoder.inputs if name in wafers.values.columns)


def with_held_out_scores(table: pl.DataFrame, saved: SavedModel) -> pl.DataFrame:
    """Give the wafers that a model was trained on their held-out scores, since its own would flatter it.

    One that it learned with another result is of a state that the line has left, and is dropped.
    """
    held_out = saved.learned_results().unique(PASS)
    held_out = table.select(PASS).join(held_out, PASS, how="left", nulls_equal=True, maintain_order="left")
    differs = []
    for columns in each_measurement(saved.model.profile):
        ours = [columns.raw_u, columns.raw_sigma, *columns.raw_pred]
        for raw, name in zip(ours, [columns.u, columns.sigma, *columns.pred], strict=True):
            table = table.with_columns(pl.coalesce(held_out[name].cast(table[raw].dtype), raw).alias(raw))
        differs += [(table[site] != held_out[site]).fill_null(False) for site in columns.measured]
    return table.filter(~pl.any_horizontal(differs))


def network_knowing(window: pl.DataFrame, model: CalibratedModel) -> Model:
    """Give the network the window's measurements, if it takes any as inputs."""
    network = model.saved.model
    if network.earlier is None or window.is_empty():
        return network
    ours = context_columns(model.profile) | measured_columns(model.profile)
    wafers = Wafers(window, pl.DataFrame({name: window[column] for name, column in ours.items()}))
    return network.knowing([network.known_from(wafers)])


def all_evidence(model: CalibratedModel, window: pl.DataFrame, new: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """Join the last wafers of training, the window and a run's `new` measured wafers, each pass once."""
    saved = model.saved
    profile = model.profile
    none = evidence_table(saved.model, empty_part(profile).load(), profile)
    none = none.with_columns(pl.lit(None, pl.Int64).alias(RESULT_RUN))
    learned = saved.learned_results(PASS).unique().with_columns(pl.lit(False).alias(FRESH))
    window = window.select(*none.columns, "model").drop_nulls(each_measurement(profile)[0].raw_u)
    # Another model's wafers that this one was trained on are in its tail already.
    in_tail = window.filter(pl.col("model") != saved.id).join(learned, PASS, "semi", nulls_equal=True)
    window = window.drop("model").join(in_tail, PASS, "anti", nulls_equal=True, maintain_order="left")

    table = pl.concat([window, pl.concat([none, *new]).sort(KEY)])
    fresh = table.select(PASS).join(learned, PASS, "left", nulls_equal=True, maintain_order="left")
    table = table.with_columns(fresh[FRESH].fill_null(True))
    if saved.model.tracking:
        table = pl.concat([saved.model.tracking.tail, table], how="diagonal")
    identity = profile.columns.identity
    table = table.filter(pl.struct(*identity, "time").is_last_distinct())
    return _each_result_once(table, profile) if table.select(identity).is_duplicated().any() else table


def _each_result_once(table: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Drop repeated results. One with no date moves to a wafer's latest pass, and must not count twice."""
    measurements = each_measurement(profile)
    for columns in measurements:
        is_first = table.select(*profile.columns.identity, *columns.measured).hash_rows().is_first_distinct()
        table = table.with_columns(pl.when(is_first).then(pl.col(columns.measured)))
    return table.filter(pl.any_horizontal(columns.is_measured for columns in measurements))


def as_judged(measured: pl.DataFrame, corrected: pl.DataFrame, model: CalibratedModel) -> pl.DataFrame:
    """Fill in the columns JUDGED. A result that came under other specs stays as those judged it.

    `corrected` is the window without its gauges' faults. A wafer that has only some of its results is
    expected to fail by those alone.
    """
    profile = model.profile
    views = views_with_spec(corrected, profile)
    if not views:
        return measured
    in_words = [specs_in_words(each, most=None) for each in profile.measurements.values()]
    specs = zlib.crc32(repr(in_words).encode())
    blind = as_if_unmeasured(corrected, model.calibration)
    risks = [pl.when(view.columns.is_measured).then(blind[view.columns.risk]) for view in views]
    is_clear = (blind["reasons"].list.len() == 0) & pl.any_horizontal(risk.is_not_null() for risk in risks)
    is_clear &= pl.col("novelty").is_not_null()
    anew = {
        _SPECS: pl.lit(specs, pl.Int64),
        _EXPECTED: pl.when(is_clear).then(pl.min_horizontal(pl.sum_horizontal(risks), blind["risk"])),
        _FOUND: pl.lit(pl.Series(np.any([view.is_out_as_measured for view in views], axis=0))),
    }
    is_past = (pl.col(_SPECS) != specs).fill_null(False)
    judged = corrected.select(
        pl.when(is_past).then(name).otherwise(value).cast(JUDGED[name]).alias(name)
        for name, value in anew.items()
    )
    return measured.with_columns(judged)


def check_risks(measured: pl.DataFrame, explained_by: Sequence[Alert] | None = None) -> RiskCheck:
    """Count the failures among wafers predicted with no flag, beside the sum of their risks.

    The lots of any incident in `explained_by` are left out, unless it was answered as fine.
    """
    rows = measured.drop_nulls(_EXPECTED)
    if explained_by is not None:
        incidents = [each for each in explained_by if each.shown_as == "incident" and each.state != "fine"]
        rows = rows.filter(~pl.col("lot").is_in([lot for alert in incidents for lot in alert.lots]))
    return RiskCheck(wafers=rows.height, expected=float(rows[_EXPECTED].sum()), found=int(rows[_FOUND].sum()))
