"""Measuring as little as an escape target allows: the limit on risk, the rounds, and a trial of both."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime

import numpy as np
import polars as pl

from hcm_monitor.alerts.effects import AlertEffects
from hcm_monitor.alerts.escape_rate import EscapeCounts, EscapeFigures, SamplingSummary
from hcm_monitor.calibration.record import CalibratedModel, Calibration, SamplingTrial, cautions
from hcm_monitor.disposition.book import LotBook, RunFacts
from hcm_monitor.model.network import blas_on_one_thread
from hcm_monitor.model.outputs import evidence_table
from hcm_monitor.model.saved import load_learned
from hcm_monitor.profile import Profile
from hcm_monitor.scoring import sampling, standing
from hcm_monitor.scoring.escape_account import (
    EscapeAccount,
    Rates,
    counts_by_month,
    is_over_limit,
    leaves_unmeasured,
)
from hcm_monitor.scoring.sampling import (
    NEXT_TO_FAILURE,
    NO_LIST,
    RANDOM,
    Budget,
    Requests,
    candidates,
    wanted_results,
    with_risks_and_priorities,
)
from hcm_monitor.scoring.state import LineState, is_among
from hcm_monitor.scoring.tracking import FEWEST_LOTS, DriftCorrector, trackers_in_use
from hcm_monitor.scoring.verdicts import NEAR_RISK, judge, judge_lots, out_of_spec, where_uncertain
from hcm_monitor.scoring.window import with_held_out_scores
from hcm_monitor.table.columns import FRESH, HAS_NEW_CONDITION, measured_columns
from hcm_monitor.table.reasons import Reason, code_of, labels_where
from hcm_monitor.wafers import KEY, Wafers

# The spacings of the regular sample. They are prime, so that it moves through the slots of a lot.
_REGULAR_ONE_IN = (31, 29, 23, 19, 17, 13, 11, 7)
_FEWEST_UNFORESEEN = 3  # bad wafers, that make it denser
_LARGE_SHARE = 1 / 3  # measured at calibration. Then the risks say little, and even spacing finds more
_ONE_IN_BY_ROUND = {0: 9, 1: 3}  # of the wafers over the limit. The last round takes all
_LAST_ROUND = len(_ONE_IN_BY_ROUND)
_FIRST_ROUND_FROM = 0.3  # times the limit: the first risks are rough, so it looks a little wider
_LITTLE_SHARED = 0.15  # of a wafer's error: then no other wafer's result is worth waiting for
_OWN_RESULT_ONLY = ["bad_data", "suspect_reading"]  # reasons that no neighbour's result ends
_PRIOR_ESCAPES = 5  # for as many as this, the model's risks are taken to have been right
_LEAST_ALLOWANCE = 0.5  # of the target, however much is to be made up for
_NEEDED = [*KEY, "time", "why", "risk"]
_IS_NEW = pl.col("limit").is_null()

_MOST_WAFERS = 20_000  # the latest
_MOST_CELLS = 500_000
_ROUNDS = 4  # the last is for the neighbours of a wafer that failed in the third


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a run asks to have measured."""

    chosen: pl.DataFrame  # the list
    needed: pl.DataFrame  # the wafers for which lots wait, listed or not
    account: EscapeAccount  # the next
    summary: SamplingSummary | None = None  # None without an escape target

    def with_actions(self, lots: pl.DataFrame) -> pl.DataFrame:
        """Have the lots in a table wait for the wafers needed, where no history keeps their actions."""
        waits = pl.col("lot").is_in(self.needed["lot"].implode()) & (pl.col("action") != "hold")
        return lots.with_columns(action=pl.when(waits).then(pl.lit("measure")).otherwise("action"))


def has_list(budget: Budget, profile: Profile) -> bool:
    return bool(budget.wafers or profile.sampling.escapes)


def lots_lost_to_account(state: LineState) -> list[str]:
    """List the lots that wait for an escape target whose table is lost. They are sampled anew, not let go."""
    if state.escapes.wafers.height:
        return []
    return [record.lot for record in state.standing.records if record.needed]


def list_to_measure(
    calibration: Calibration,
    budget: Budget,
    state: LineState,
    book: LotBook | None,
    scored: pl.DataFrame,
    lots: pl.DataFrame,
    facts: RunFacts,
) -> Plan:
    """Choose among the CANDIDATES `scored`, for an escape target, a capacity or both; and tell the book."""
    profile = calibration.profile
    scored = scored.with_columns(pl.col("is_new") | pl.col("lot").is_in(lots_lost_to_account(state)))
    requests = standing.requests_in(book, budget.has_repeats) if book and has_list(budget, profile) else None
    if target := profile.sampling.escapes:
        trial = calibration.sampling
        policy = EscapePolicy(
            profile=profile, target=target, trial=trial, budget=budget, has_rounds=bool(book)
        )
        plan = policy.plan(state.escapes, scored, requests, lots, facts.run, facts.now)
    else:
        chosen = sampling.fill_capacity(scored, requests, lots, budget) if budget.wafers else NO_LIST
        plan = Plan(chosen=chosen, needed=scored.select(_NEEDED).clear(), account=state.escapes.closed())
    if book and state.records:
        standing.ask_for(plan.needed, book, state.records, facts)
    return plan


@dataclass(frozen=True, kw_only=True)
class EscapePolicy:
    profile: Profile
    target: float
    trial: SamplingTrial | None
    budget: Budget
    has_rounds: bool  # without a history no run follows up, so all that is needed is listed at once

    def plan(
        self,
        account: EscapeAccount,
        scored: pl.DataFrame,
        requests: Requests | None,
        lots: pl.DataFrame,
        run: int,
        now: datetime,
    ) -> Plan:
        """Draw the regular sample, set the limit on risk, and list the wafers that are due in this round."""
        rates = self._rates(account.totals.recent)
        account = account.without_ids_of(scored.filter("is_new"), rates)
        wafers = account.with_news(scored, run, now)
        new = wafers.filter(_IS_NEW)
        one_in = self._regular_one_in(wafers, account.totals.recent)
        share = 1 / one_in
        if self.budget.wafers and new.height:  # half of a capacity is kept for the risks
            share = min(share, self.budget.wafers / 2 / new.height)
        is_drawn, phases = sampling.regular_sample(new, share, account.totals.phases)
        drawn = new.filter(is_drawn).select(*KEY, chance=share, is_awaited=pl.col("lacks_result"))
        wafers = self._next_round(_with_standing(wafers.update(drawn, KEY), requests), now)

        limit = self._risk_limit(wafers, rates)
        wafers = self._with_due(wafers.with_columns(pl.col("limit").fill_null(limit)))
        possible = _listable(wafers)
        chosen = sampling.choose(sampling.in_order(possible, lots), self.budget)

        wafers = _with_list(wafers.drop_nulls("run"), chosen)
        account = replace(account, totals=replace(account.totals, phases=phases))
        account = account.after(wafers, rates, now, self.profile)
        own = EscapeCounts.total(counts_by_month(wafers.filter(run=run), rates).values())
        recent = account.totals.recent
        summary = SamplingSummary(
            **vars(self._figures(recent)),
            target_ppm=1e6 * self.target,
            risk_limit=limit,
            regular_one_in=round(1 / share),
            is_thinned=round(1 / share) > one_in,
            listed=chosen.height,
            did_not_fit=possible.height - chosen.height,
            new_wafers_ppm=self._figures(own).expected_ppm if own.wafers else None,
            is_contradicted=recent.contradicts(self.target),
            months=[self._figures(counts, month) for month, counts in account.totals.months.items()],
            cautions=cautions(self.target, self.trial, recent.sampled),
        )
        needed = wafers.filter("is_needed").select(_NEEDED)
        return Plan(chosen=chosen, needed=needed, account=account, summary=summary)

    def _figures(self, counts: EscapeCounts, month: str = "") -> EscapeFigures:
        return EscapeFigures.of(counts, self.profile.sampling.minutes_per_wafer, month)

    def _rates(self, recent: EscapeCounts) -> Rates:
        """Scale risks by the replay at calibration and the line's results since; but never down."""
        found = _PRIOR_ESCAPES + recent.checked_out
        expected = _PRIOR_ESCAPES + recent.checked_risk
        if self.trial:
            found += self.trial.bad_missed
            expected += self.trial.expected_missed
        return Rates(factor=max(found / expected, 1), excess=recent.unseen_rate(self.target))

    def _regular_one_in(self, wafers: pl.DataFrame, recent: EscapeCounts) -> int:
        """Pick the spacing. It reaches every lot once faults that no input shows exceed the target."""
        needs_much = self.trial is not None and self.trial.share_measured > _LARGE_SHARE
        if needs_much or recent.contradicts(self.target):
            return _REGULAR_ONE_IN[-1]
        if recent.unforeseen < max(self.target * recent.wafers, _FEWEST_UNFORESEEN):
            return _REGULAR_ONE_IN[0]
        lot_size = wafers.select(pl.col("lot").unique_counts().median().fill_null(0)).item()
        return next((each for each in _REGULAR_ONE_IN if each <= lot_size), _REGULAR_ONE_IN[-1])

    def _next_round(self, wafers: pl.DataFrame, now: datetime) -> pl.DataFrame:
        """Move lots on to their next round. One `has_turn` when it arrives, and each time it moves on.

        That takes the results of its listed wafers, and some of its context and run, which are listed
        together. So that one lost result leaves no lot to lapse, a long wait leads to the last round.
        """
        has_news = (pl.col("got_result").any() | ~pl.col("is_awaited").any()).over("context", "run")
        goes_on = ~_IS_NEW & has_news & ~pl.col("is_awaited").any().over("lot")
        has_waited = now - pl.col("arrived") > self.profile.route.requests_lapse_after / 2
        is_last = has_waited if self.has_rounds else pl.lit(True)
        following = pl.when(is_last).then(_LAST_ROUND).otherwise(pl.col("round") + goes_on)
        return wafers.with_columns(round=following.clip(0, _LAST_ROUND), has_turn=_IS_NEW | goes_on)

    def _risk_limit(self, wafers: pl.DataFrame, rates: Rates) -> float:
        """Find the highest limit at which the recent wafers, and the new, would have kept to the target.

        So a good day makes room for a bad one. What earlier limits let go beyond the target is made up for.
        """
        wafers = wafers.drop_nulls("run")
        past = wafers.drop_nulls("limit")
        let_go = past.filter(leaves_unmeasured(), ~is_over_limit())
        spent = let_go.select(rates.of(pl.col("risk")).sum()).item()
        overspent = max(spent - self.target * past.height, 0)
        allowed = self.target * wafers.height
        allowed = max(allowed - overspent, _LEAST_ALLOWANCE * allowed)

        could_leave = wafers.filter(pl.col("chance").is_null(), ~pl.col("is_doubted"))
        risk = pl.coalesce("listed_at", pl.when("lacks_result").then("risk")).drop_nulls().sort()
        rising, escapes = could_leave.select(rising=risk, escapes=rates.of(risk).cum_sum()).to_numpy().T
        fitting = np.searchsorted(escapes, allowed, "right")
        if fitting == len(rising):
            return NEAR_RISK
        return min(float(np.nextafter(rising[fitting], 0)), NEAR_RISK)

    def _with_due(self, wafers: pl.DataFrame) -> pl.DataFrame:
        """Add `is_needed`, and `is_due` for those that are to be measured in this round."""
        # The tracker takes one wafer that is far off for a bad reading, so its neighbours must tell.
        is_surprise = pl.col("has_failed") & (pl.col("first_risk") <= pl.col("limit"))
        is_beside = (is_surprise.shift(-1) | is_surprise.shift(1)).over("context") & pl.col("lacks_result")
        is_at_risk = (is_over_limit() | is_beside) & ~pl.col("is_waived") & ~pl.col("has_failed")
        is_reworked = (pl.col("request") == "hold") & pl.col("was_out")
        is_asked = (pl.col("request") == "measure") | is_reworked
        is_only_beside = is_beside & ~is_over_limit() & pl.col("request").is_null()
        wafers = wafers.with_columns(
            is_needed=(is_at_risk | is_asked).fill_null(False),
            why=pl.when(is_only_beside).then(pl.lit(NEXT_TO_FAILURE)).otherwise("why"),
        )
        is_listed = pl.col("is_awaited") & pl.col("listed_at").is_not_null()
        can_wait = pl.col("lacks_result") & ~code_of(pl.col("why")).is_in(_OWN_RESULT_ONLY)
        can_wait &= (pl.col("shared") > _LITTLE_SHARED) & (pl.col("round") < _LAST_ROUND)
        is_unfamiliar = (pl.col("why") == "novelty") & pl.col("is_doubted")
        can_earn_trust = pl.col("lot").filter(is_unfamiliar).n_unique().over("run") > FEWEST_LOTS
        can_wait &= ~is_unfamiliar | can_earn_trust
        is_fairly_near = (pl.col("round") == 0) & (pl.col("risk") > _FIRST_ROUND_FROM * pl.col("limit"))
        is_spaced = pl.col("is_needed") | (is_fairly_near & ~pl.col("is_waived"))
        wafers = wafers.with_columns(can_wait=(is_spaced & can_wait & ~is_listed).fill_null(False))
        is_due = is_listed | (pl.col("is_needed") & ~pl.col("can_wait")) | pl.col("is_picked")
        return _with_picks(wafers).with_columns(is_due=is_due)


def _with_picks(wafers: pl.DataFrame) -> pl.DataFrame:
    """Add `is_picked` for those of the wafers that `can_wait` whose results are to tell of the rest.

    They are cut into blocks along the line. A block that has no sample gives a risky wafer near its middle.
    """
    group = ["can_wait", "context", "run", "round"]
    blocks = (pl.len() / pl.col("round").replace_strict(_ONE_IN_BY_ROUND, default=1)).ceil()
    position = ((pl.int_range(pl.len()) + 0.5) * blocks / pl.len()).over(group)
    centrality = 1 - (position % 1 - 0.5).abs()
    wafers = wafers.with_columns(block=position.floor(), worth=pl.col("risk") * centrality)
    is_best = (pl.int_range(pl.len()) == pl.col("worth").arg_max()) & ~pl.col("is_awaited").any()
    is_picked = pl.col("can_wait") & pl.col("has_turn") & is_best.over(*group, "block")
    return wafers.with_columns(is_picked=is_picked.fill_null(False))


def _with_standing(wafers: pl.DataFrame, requests: Requests | None) -> pl.DataFrame:
    """Add people's decisions, and the open lots' requests, also for wafers that the account lacks."""
    if requests:
        settled = requests.settled.with_columns(is_waived=True)
        wafers = sampling.with_requests(wafers.update(settled, KEY), requests.wafers)
    is_waived = pl.col("is_scrapped") | (pl.col("is_waived") & ~pl.col("reworked"))
    return wafers.with_columns(
        is_waived=is_waived,
        is_awaited=(pl.col("is_awaited") & ~is_waived).fill_null(False),
        is_held=pl.col("request").eq_missing("hold"),
    )


def _listable(wafers: pl.DataFrame) -> pl.DataFrame:
    """Pick for `choose` the wafers that are due, and those of the regular sample that lack a result."""
    is_regular = pl.col("is_awaited") & pl.col("listed_at").is_null()
    wafers = wafers.with_columns(chance=pl.when(is_regular).then("chance"), priority="risk")
    return wafers.filter(pl.col("is_due") | pl.col("chance").is_not_null())


def _with_list(wafers: pl.DataFrame, chosen: pl.DataFrame) -> pl.DataFrame:
    """Note what was listed. A wafer with no room on the list is let go, but a flag keeps its lot open."""
    wafers = wafers.join(chosen.select(*KEY, "random"), KEY, how="left", maintain_order="left")
    is_listed = pl.col("random").is_not_null()
    has_no_room = pl.col("is_due") & ~is_listed
    return wafers.with_columns(
        is_awaited=is_listed & pl.col("lacks_result"),
        is_needed=is_listed | (pl.col("is_needed") & ~has_no_room),
        is_waived=(pl.col("is_waived") | has_no_room) & ~is_listed,
        listed_at=pl.coalesce("listed_at", pl.when(~pl.col("random")).then("risk")),
        why=pl.when(pl.col("random")).then(pl.lit(RANDOM)).otherwise("why"),
    )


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
    novelty = latest.select(*KEY, "novelty", HAS_NEW_CONDITION, pl.lit(True).alias(FRESH))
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
    is_unfamiliar = predicted[HAS_NEW_CONDITION] | (predicted["novelty"] > calibration.novelty_limit)
    warnings = where_uncertain(predicted, profile) | {Reason.UNFAMILIAR.label(): is_unfamiliar.to_numpy()}
    predicted = predicted.with_columns(reasons=labels_where(warnings, predicted.height))
    predicted = with_risks_and_priorities(predicted, calibration)
    known = table.select(pl.when(is_listed).then(pl.col(results)))
    return judge(predicted.with_columns(known), calibration, model.saved.model.targets, effects)
