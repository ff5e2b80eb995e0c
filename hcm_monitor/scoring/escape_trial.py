from dataclasses import replace
from datetime import UTC, datetime

import polars as pl

from hcm_monitor.alerts.effects import AlertEffects
from hcm_monitor.calibration.record import CalibratedModel, Calibration, SamplingTrial
from hcm_monitor.model.network import blas_on_one_thread
from hcm_monitor.model.outputs import evidence_table
from hcm_monitor.model.saved import load_learned
from hcm_monitor.scoring.drift import DriftCorrector, trackers_in_use
from hcm_monitor.scoring.escape_account import EscapeAccount
from hcm_monitor.scoring.escape_policy import EscapePolicy
from hcm_monitor.scoring.sampling import Budget, candidates, wanted_results, with_risks_and_priorities
from hcm_monitor.scoring.state import is_among
from hcm_monitor.scoring.verdicts import judge, judge_lots, out_of_spec, where_uncertain
from hcm_monitor.scoring.window import with_held_out_scores
from hcm_monitor.table.columns import FRESH, UNPRECEDENTED, measured_columns
from hcm_monitor.table.reasons import Reason, labels_where
from hcm_monitor.wafers import KEY, Wafers

_MOST_WAFERS = 20_000  # the latest
_MOST_CELLS = 500_000
_ROUNDS = 4  # the last is for the neighbours of a wafer that failed in the third


@blas_on_one_thread()
def with_trial(model: CalibratedModel, held_out: pl.DataFrame, wafers: Wafers | None = None) -> Calibration:
    """Add to a model's calibration a replay of its escape target, if it has one, on the held-out wafers.

    `held_out` is the table that it was made from, and `wafers` are those wafers if they are not training's.
    """
    calibration = model.calibration
    profile = model.profile
    target = profile.sampling.escapes
    if target is None:
        return calibration
    held_out = held_out.filter(~pl.col("lot").is_in(calibration.excluded_lots))
    measured = held_out.filter(wanted_results(profile))
    table = _raw_scores(model, measured, wafers)
    if table.is_empty():
        return calibration

    policy = EscapePolicy(profile=profile, target=target, trial=None, budget=Budget(), has_rounds=True)
    account = EscapeAccount()
    now = table["time"].max() or datetime.now(UTC).replace(tzinfo=None)
    assert isinstance(now, datetime)
    listed = table.select(*KEY, random=False).clear()
    for run in range(_ROUNDS):
        judged = _judged(model, table, listed).with_columns(updated=run > 0)
        plan = policy.plan(account, candidates(judged, profile), None, judge_lots(judged, profile), run, now)
        account = plan.account
        listed = pl.concat([listed, plan.chosen.select(listed.columns)])

    outcome = table.select(KEY).with_columns(is_bad=out_of_spec(table, profile))
    outcome = outcome.join(listed.unique(KEY), KEY, how="left")
    is_missed = pl.col("is_bad") & pl.col("random").is_null()
    trial = SamplingTrial(
        target_ppm=1e6 * target,
        wafers=table.height,
        share_with_results=measured.height / held_out.height,
        share_measured=outcome["random"].count() / table.height,
        bad_wafers=int(outcome["is_bad"].sum()),
        bad_missed=outcome.filter(is_missed).height,
        good_held=outcome.filter(~pl.col("is_bad"), ~pl.col("random")).height,
        expected_missed=sum(counts.expected for counts in account.totals.months.values()),
    )
    return replace(calibration, sampling=trial)


def _raw_scores(model: CalibratedModel, held_out: pl.DataFrame, wafers: Wafers | None) -> pl.DataFrame:
    """Make a table of evidence, with the scores and novelty that each wafer had when it was held out."""
    saved = model.saved
    profile = model.profile
    most = min(_MOST_WAFERS, _MOST_CELLS // len(profile.all_targets()))
    latest = held_out.sort("time", *KEY).unique(KEY, keep="last", maintain_order=True).tail(most)
    known = load_learned(saved.folder, profile) if wafers is None else wafers
    known = known.where(is_among(latest))
    table = evidence_table(saved.model.knowing([saved.model.known_from(known)]), known, profile)
    table = with_held_out_scores(table, saved)
    table = table.sort("time", *KEY).unique(KEY, keep="last", maintain_order=True)
    novelty = latest.select(*KEY, "novelty", UNPRECEDENTED, pl.lit(True).alias(FRESH))
    return table.join(novelty, KEY, maintain_order="left")


def _judged(model: CalibratedModel, table: pl.DataFrame, listed: pl.DataFrame) -> pl.DataFrame:
    """Judge every wafer as a run would that knew the results of those listed."""
    calibration = model.calibration
    profile = model.profile
    is_listed = is_among(listed)
    effects = AlertEffects(profile)
    trackers = trackers_in_use(model, has_history=True)
    drift = DriftCorrector(model.saved.model, calibration, trackers, table.filter(is_listed), effects)
    results = list(measured_columns(profile).values())
    predicted = drift.correct(table.drop(results))
    is_unfamiliar = predicted[UNPRECEDENTED] | (predicted["novelty"] > calibration.novelty_limit)
    warnings = where_uncertain(predicted, profile) | {Reason.UNFAMILIAR.label(): is_unfamiliar.to_numpy()}
    predicted = predicted.with_columns(reasons=labels_where(warnings, predicted.height))
    predicted = with_risks_and_priorities(predicted, calibration)
    known = table.select(pl.when(is_listed).then(pl.col(results)))
    return judge(predicted.with_columns(known), calibration, model.saved.model.targets, effects)
