"""Scoring one part of a run: which wafers are new, which are scored again, and whose verdict changes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

import numpy as np
import polars as pl

from hcm_monitor.alerts.lot_means import HAD_WARNING
from hcm_monitor.disposition.changes import WaferVerdict
from hcm_monitor.model.explaining import Explainer
from hcm_monitor.profile import Profile
from hcm_monitor.scoring.causes import causes_of_lots
from hcm_monitor.scoring.sampling import CANDIDATES, IS_RESCORED, candidates
from hcm_monitor.scoring.scorer import WaferScorer
from hcm_monitor.scoring.standing import HAS_NEW_LOGS, IS_NEW_PASS, FlagMaker, sound_new_readings
from hcm_monitor.scoring.state import (
    PASS,
    WAFER_NUMBER,
    Ledger,
    Records,
    fingerprint_of,
    has_sound_ids,
    is_among,
    latest_inputs,
    new_results,
    rows_for,
)
from hcm_monitor.scoring.survey import Revisit, Survey
from hcm_monitor.scoring.verdicts import judge_lots, verdicts_differ
from hcm_monitor.scoring.window import MOST_MEASURED, with_results
from hcm_monitor.storage.tables import ParkedFrame, park
from hcm_monitor.table import columns
from hcm_monitor.table.causes import CAUSES
from hcm_monitor.table.columns import NETWORK, OUT_AS_MEASURED, RESULT_RUN, SHARED
from hcm_monitor.table.reasons import Reason, has_label, is_doubted
from hcm_monitor.wafers import KEY, Part, Wafers, empty_part

_MOST_EARLIER_LOTS = 1000  # in one batch
_MOST_EXPLAINED_LOTS = 100  # in a run
_MERGED_ROWS = 12_000  # in a slice of every part, which are in memory together
_FEWEST_IN_SLICE = 512
_EARLIER_ROWS = 1 << 62  # added to the row of an earlier run's wafer, which comes last
_WAS_UNSCORED = has_label(Reason.BAD_DATA.label())


@dataclass(frozen=True)
class Batch:
    part: Part
    earlier_lots: pl.Series  # to score again, of which no part has a wafer


def batches_of(
    parts: Sequence[Part], surveys: list[Survey], revisit: Revisit, profile: Profile
) -> list[Batch]:
    """Deal out a run's parts and the earlier lots to score again."""
    earlier = pl.concat([revisit.near, revisit.judged_again]).unique().sort()
    for survey in surveys:
        earlier = earlier.filter(~earlier.is_in(survey.lots.implode()))
    no_wafers = empty_part(profile)
    first, *others = parts or [no_wafers]  # so that the tables have their columns
    batches = [Batch(first, earlier.head(_MOST_EARLIER_LOTS))]
    batches += [Batch(part, earlier.clear()) for part in others]
    for start in range(_MOST_EARLIER_LOTS, len(earlier), _MOST_EARLIER_LOTS):
        batches.append(Batch(no_wafers, earlier.slice(start, _MOST_EARLIER_LOTS)))
    return batches


@dataclass(frozen=True, kw_only=True)
class PartDecisions:
    wafers: list[ParkedFrame]  # slices of wafers.parquet, with `row`
    lots: pl.DataFrame  # with the actions that their wafers call for in this run
    scored: ParkedFrame  # the ids, time, context, `is_new` and HAD_WARNING of the wafers given a prediction
    measured: ParkedFrame  # rows for the window, of those
    candidates: ParkedFrame  # for the list to measure; none if there is to be no list
    causes: pl.DataFrame  # of the most urgent lots; none if they were not asked for

    # Only with a history.
    verdicts: list[WaferVerdict] = field(default_factory=list)  # that may bear on a standing action
    predictions: ParkedFrame = field(default_factory=pl.DataFrame)  # rows for the records
    revisions: ParkedFrame = field(default_factory=pl.DataFrame)  # likewise
    measured_late: ParkedFrame = field(default_factory=pl.DataFrame)  # earlier wafers with a new error
    overruled: pl.DataFrame = field(default_factory=pl.DataFrame)  # another model's, come with other inputs


def prediction_schema(scorer: WaferScorer) -> pl.Schema:
    """Give the columns in which the records' predictions are read."""
    reported = scorer.predict_with_risks(empty_part(scorer.calibration.profile).load()).drop("row").schema
    stamps = {"model": pl.String(), "issued_at": pl.Datetime("us", "UTC"), "run": pl.Int64()}
    return pl.Schema({**reported, **stamps, "fingerprint": pl.Int64()})


@dataclass(frozen=True, kw_only=True)
class DecisionJob:
    """Scores one batch. It can run on another machine, and run twice."""

    scorer: WaferScorer
    explainer: Explainer | None  # None if no causes are wanted
    model_id: str
    stamp: str  # of the model and its calibration
    run: int
    started: datetime
    records: Records | None
    schema: pl.Schema  # of the records' predictions
    window_columns: list[str]
    revisit: Revisit
    marked_wafers: pl.DataFrame  # that something stands against
    has_list: bool
    batches: int  # of the run
    scratch: Path | None

    @property
    def profile(self) -> Profile:
        return self.scorer.calibration.profile

    def __call__(self, batch: Batch) -> PartDecisions:
        wafers = batch.part.load()
        if self.records:
            lots = pl.concat([wafers.ids["lot"].unique(), batch.earlier_lots])
            return self._with_history(self.records, wafers, lots)
        predicted = self.scorer.predict_with_risks(wafers) if self.has_list else self.scorer.predict(wafers)
        table = self.scorer.judge_as_new(predicted, wafers)
        measured = self._stamped(table.filter(columns.has_any_error(self.profile)))
        measured = measured.with_columns(pl.col("model").alias(NETWORK), pl.col("run").alias(RESULT_RUN))
        causes = self._causes(table, [wafers])
        return self._decisions(predicted, measured, causes, shown=table, whole_lots=table, latest=table)

    def _decisions(
        self,
        predicted: pl.DataFrame,
        measured: pl.DataFrame,  # those of them that have results
        causes: pl.DataFrame,
        *,
        shown: pl.DataFrame,  # the new wafers, then earlier ones whose verdict changed
        whole_lots: pl.DataFrame,  # every wafer so far of those lots
        latest: pl.DataFrame,  # every wafer that could be listed
    ) -> PartDecisions:
        profile = self.profile
        is_new = pl.col("row").is_in(shown["row"].filter(~shown["updated"]).implode())
        context = columns.context_columns(profile).values()
        scored = predicted.select(*PASS, *context, is_doubted().alias(HAD_WARNING), is_new=is_new)
        measured = measured.select(set(self.window_columns).intersection(measured.columns))
        measured = measured.sort("time", maintain_order=True).tail(1 + MOST_MEASURED // self.batches)
        listable = candidates(latest, profile) if self.has_list else CANDIDATES.to_frame()
        public = shown.select("row", *columns.public_columns(profile))
        slice_rows = max(_MERGED_ROWS // self.batches, _FEWEST_IN_SLICE)
        slices = list(public.iter_slices(slice_rows)) if self.scratch and public.height else [public]
        parked = park([scored, measured, listable, *slices], self.scratch)
        lots = judge_lots(whole_lots, profile)
        return PartDecisions(
            scored=parked[0],
            measured=parked[1],
            candidates=parked[2],
            wafers=parked[3:],
            lots=lots,
            causes=causes,
        )

    def _causes(self, whole_lots: pl.DataFrame, at_hand: list[Wafers]) -> pl.DataFrame:
        """Explain this batch's share of the most urgent lots. Inputs that are not at hand are recalled."""
        if self.explainer is None:
            return CAUSES.to_frame()
        scored = whole_lots[:, ["lot", "severity", "updated", "novelty"]].drop_nulls(["lot", "novelty"])
        lots = scored.group_by("lot").agg(pl.col("severity").max(), pl.col("updated").all())
        urgency = [pl.col("severity").floor(), ~pl.col("updated"), "severity", "lot"]
        urgent = lots.top_k(1 + _MOST_EXPLAINED_LOTS // self.batches, by=urgency)["lot"]
        table = whole_lots.filter(pl.col("lot").is_in(urgent.implode()), pl.col("novelty").is_not_null())
        inputs = Wafers.stacked(latest_inputs(table, at_hand, self.records, self.profile))
        places = rows_for(table, inputs.ids.with_row_index().unique(KEY, keep="last"), KEY)["index"]
        inputs = inputs.take(places.drop_nulls().to_numpy())
        causes = causes_of_lots(self.explainer, inputs, table.filter(places.is_not_null()))
        return causes.with_columns(run=pl.lit(self.run, pl.Int64))

    def _with_history(self, records: Records, wafers: Wafers, lots: pl.Series) -> PartDecisions:
        """Score `wafers`, and judge anew the wafers on record of `lots`, which include theirs."""
        ledger = Ledger(records, wafers, lots, self.profile, self.schema, self.run)
        last = ledger.standing
        results = ledger.measured_now
        is_due = self._is_due(wafers, ledger)
        due = wafers.take(is_due.to_numpy())
        predicted = self._predicted(due)

        # What was just scored is either new to the line, or on record and scored again.
        now = predicted.with_columns(ledger.wafer_number.filter(is_due))
        is_again = has_sound_ids(due) & now[WAFER_NUMBER].is_in(last[WAFER_NUMBER].implode())
        again = now.filter(is_again).drop("row")
        own_results = pl.concat([ledger.unidentified, results]).unique(WAFER_NUMBER, keep="last")
        new = self._judged(now.filter(~is_again), own_results).with_columns(updated=False)
        new = new.with_columns(pl.lit(True).alias(HAS_NEW_LOGS), pl.lit(False).alias(IS_NEW_PASS))

        # The lots' other wafers keep their predictions, unless a late result bears on them.
        kept = self._with_foreign_reasons(last.join(again, WAFER_NUMBER, how="anti"), ledger)
        rescored, at_hand = self._rescored(kept, wafers, records)
        revised = self._revised(kept, rescored, ledger)
        standing = pl.concat([kept.join(revised, WAFER_NUMBER, how="anti"), revised, again])
        earlier = self._judged(standing.sort(*KEY, WAFER_NUMBER), results)
        earlier = earlier.with_columns(updated=True, row=_EARLIER_ROWS + pl.int_range(pl.len()))

        # Row for row, those wafers as they were, with the reasons last reported if these are on record.
        before = self._judged(rows_for(earlier, last), ledger.measured_before)
        before = before.with_columns(
            reasons=pl.coalesce(rows_for(before, ledger.verdicts)["reasons"], "reasons")
        )
        has_new_logs = earlier[WAFER_NUMBER].is_in(again[WAFER_NUMBER].implode())
        is_new_pass = (earlier["time"] > before["time"]).fill_null(False)
        earlier = earlier.with_columns(has_new_logs.alias(HAS_NEW_LOGS), is_new_pass.alias(IS_NEW_PASS))

        # An earlier wafer is shown again if its verdict differs, or if it may change its lot's action.
        touched = pl.concat([again[WAFER_NUMBER], revised[WAFER_NUMBER], ledger.changes[WAFER_NUMBER]])
        has_news = earlier[WAFER_NUMBER].is_in(touched.implode())
        has_news |= earlier["lot"].is_in(self.revisit.judged_again.implode())
        matters = verdicts_differ(earlier, before, self.profile) | self._bears_on_action(earlier, before)
        shown = pl.concat([new, earlier.filter(has_news & matters)], how="diagonal")
        whole_lots = pl.concat([new, self._lot_mates(earlier, shown)], how="diagonal")
        latest = self._latest(new, earlier, rescored, results) if self.has_list else shown

        # A late result adds to a lot's causes, even if it changes no verdict.
        with_result = earlier.filter(pl.col(WAFER_NUMBER).is_in(ledger.changes[WAFER_NUMBER].implode()))
        mates = self._lot_mates(earlier, pl.concat([shown, with_result], how="diagonal"))
        causes = self._causes(pl.concat([new, mates], how="diagonal"), at_hand)

        # Many known ids with other inputs are a sign that these are another line's logs.
        was_whole = ~_WAS_UNSCORED & pl.col("note").is_null()
        is_overruled = before.select(was_whole & (pl.col("model") != self.model_id)).to_series()
        is_overruled &= has_new_logs & ~ledger.lacks_inputs(earlier[WAFER_NUMBER])

        late = _with_new_errors(before, earlier, self.profile).filter(model=self.model_id)
        revised = revised.drop(WAFER_NUMBER).with_columns(revised_in=pl.lit(self.run, pl.Int64))
        tables = [predicted.drop("row"), revised, late.select(columns.public_columns(self.profile))]
        predictions, revisions, measured_late = park(tables, self.scratch)
        measured = with_results(now, results, [WAFER_NUMBER])
        return replace(
            self._decisions(predicted, measured, causes, shown=shown, whole_lots=whole_lots, latest=latest),
            verdicts=self._for_book(whole_lots, ledger, records),
            predictions=predictions,
            revisions=revisions,
            measured_late=measured_late,
            overruled=earlier.select("lot", is_later_pass=IS_NEW_PASS).filter(is_overruled),
        )

    def _is_due(self, wafers: Wafers, ledger: Ledger) -> pl.Series:
        """Pick the new wafers; and known ones whose data changed, or that another model could not score."""
        last = rows_for(ledger.wafer_number.to_frame(), ledger.standing)
        now = wafers.ids.with_columns(fingerprint=fingerprint_of(wafers, self.scorer.model.encoder))
        has_no_problem = now["problem"].is_null()
        has_changed = now["fingerprint"] != last["fingerprint"]
        has_changed |= (now["time"] != last["time"]).fill_null(False)
        could_be_scored_now = last.select(_WAS_UNSCORED).to_series() & has_no_problem

        # Fingerprints of two models cannot be compared, so there the stored rows decide.
        is_own = last["model"] == self.model_id
        is_stale = pl.when(is_own).then(has_changed).otherwise(now["revised"] | could_be_scored_now)
        # Where the inputs were not kept, a row with none says nothing against the prediction.
        is_stale &= has_no_problem | ~ledger.lacks_inputs(ledger.wafer_number)
        due_by_ids = is_stale | last["model"].is_null()

        # A row with a faulty id can be told from another only by its content.
        due_by_content = ~is_among(ledger.predictions, [*KEY, "fingerprint"])
        is_due = pl.when(has_sound_ids(wafers)).then(due_by_ids).otherwise(due_by_content)
        return now.select(pl.col("logged") & is_due).to_series()

    def _stamped(self, table: pl.DataFrame) -> pl.DataFrame:
        run = pl.lit(self.run, pl.Int64)
        return table.with_columns(model=pl.lit(self.model_id), issued_at=pl.lit(self.started), run=run)

    def _predicted(self, wafers: Wafers) -> pl.DataFrame:
        table = self._stamped(self.scorer.predict_with_risks(wafers))
        return table.with_columns(fingerprint=fingerprint_of(wafers, self.scorer.model.encoder))

    def _with_results(self, predictions: pl.DataFrame, results: pl.DataFrame) -> pl.DataFrame:
        readings = columns.measured_columns(self.profile).values()
        values = results.select(WAFER_NUMBER, *readings, pl.col("run").alias(RESULT_RUN))
        return predictions.join(values, WAFER_NUMBER, how="left", maintain_order="left")

    def _judged(self, predictions: pl.DataFrame, results: pl.DataFrame) -> pl.DataFrame:
        return self.scorer.judge(self._with_results(predictions, results)).drop(RESULT_RUN)

    def _with_foreign_reasons(self, predictions: pl.DataFrame, ledger: Ledger) -> pl.DataFrame:
        """Keep the flags on measurements that only an earlier model had, which cannot be judged again."""
        measurement = pl.element().str.splitn(":", 2).struct.field("field_1")
        is_foreign = measurement.is_not_null() & ~measurement.is_in(list(self.profile.measurements))
        foreign = ledger.verdicts.select(WAFER_NUMBER, was=pl.col("reasons").list.filter(is_foreign))
        reasons = pl.concat_list("reasons", pl.col("was").fill_null([])).list.unique(maintain_order=True)
        return predictions.join(foreign, WAFER_NUMBER, how="left").with_columns(reasons=reasons).drop("was")

    def _rescored(
        self, predictions: pl.DataFrame, wafers: Wafers, records: Records
    ) -> tuple[pl.DataFrame, list[Wafers]]:
        """Predict anew those of `predictions` that are to be revisited. Also give all inputs now at hand."""
        near = predictions.filter(self.revisit.has_wafer, ~_WAS_UNSCORED)
        if near.is_empty():
            return near, [wafers]
        first, *others = latest_inputs(near, [wafers], records, self.profile)
        now = pl.concat(map(self._predicted, [first, *filter(len, others)]))
        now = now.drop_nulls("novelty").unique(PASS)
        unchanged = near[:, [*PASS, WAFER_NUMBER, "run", "issued_at"]]
        now = unchanged.join(now.drop("run", "issued_at"), PASS, nulls_equal=True, maintain_order="left")
        return now, [wafers, *others]

    def _revised(self, predictions: pl.DataFrame, rescored: pl.DataFrame, ledger: Ledger) -> pl.DataFrame:
        """Keep those of `rescored` that moved far enough from `predictions`, and have another verdict."""
        if rescored.is_empty():
            return predictions.clear()
        before = rows_for(rescored, predictions)
        trusted = self.scorer.effects.trusted(self._with_results(before, ledger.measured_before))
        has_results = before["lot"].is_in(ledger.changes["lot"].implode())
        now = self.scorer.revised(before, rescored, trusted, has_results)[:, predictions.columns]
        old_verdicts = self._judged(rows_for(now, before), ledger.measured_now)
        new_verdicts = self._judged(now, ledger.measured_now)
        return now.filter(verdicts_differ(old_verdicts, new_verdicts, self.profile))

    def _latest(
        self, new: pl.DataFrame, earlier: pl.DataFrame, rescored: pl.DataFrame, results: pl.DataFrame
    ) -> pl.DataFrame:
        """Join all wafers. For an escape target they get the newest risks, even if no verdict changes."""
        wafers = pl.concat([new, earlier], how="diagonal")
        wafers = wafers.with_columns(pl.col(HAS_NEW_LOGS).alias(IS_RESCORED))
        if rescored.is_empty() or not self.profile.sampling.escapes:
            return wafers
        names = [WAFER_NUMBER, *columns.risk_columns(self.profile), "priority", SHARED]
        newest = self._judged(rescored, results).select(*names, pl.lit(True).alias(IS_RESCORED))
        return wafers.update(newest, WAFER_NUMBER)

    def _lot_mates(self, earlier: pl.DataFrame, shown: pl.DataFrame) -> pl.DataFrame:
        """Pick the earlier wafers of the lots shown, but not of an older lot that had the same id."""
        gap = self.profile.route.ids_reused_after
        spans = shown.group_by("lot").agg(first_time=pl.col("time").min(), last_time=pl.col("time").max())
        is_near = pl.col("time").is_between(pl.col("first_time") - gap, pl.col("last_time") + gap)
        return earlier.join(spans, "lot").filter(is_near.fill_null(True)).drop("first_time", "last_time")

    def _is_marked(self, condition: pl.Expr | bool = True) -> pl.Expr:
        """Test for the `marked_wafers` that meet a condition. They have an empty id for a missing one."""
        ids = pl.struct(pl.col(self.profile.columns.identity).fill_null(""))
        return ids.is_in(self.marked_wafers.filter(condition).select(ids).to_series().implode())

    def _bears_on_action(self, earlier: pl.DataFrame, before: pl.DataFrame) -> pl.Expr:
        """Test for a new pass or result that may begin or end a hold, or that a lot waits for."""
        has_result = pl.Series(np.any(list(new_results(earlier, before, self.profile).values()), axis=0))
        needs_result = self._is_marked(pl.col("needs_result")) | (pl.col(OUT_AS_MEASURED).list.len() > 0)
        is_in_question = (pl.col("status") != "unflagged") | self._is_marked()
        return (pl.col(IS_NEW_PASS) & is_in_question) | (needs_result & has_result)

    def _for_book(self, wafers: pl.DataFrame, ledger: Ledger, records: Records) -> list[WaferVerdict]:
        """Give the verdicts that may bear on a standing action. A lot needs an id to have one."""
        may_bear = (pl.col("status") != "unflagged") | self._is_marked() | pl.col(IS_NEW_PASS)
        rows = wafers.drop_nulls("lot").filter(may_bear)
        if rows.is_empty():
            return []
        known = [rows_for(rows, ledger.measured_before)]
        identity = self.profile.columns.identity
        failed = self.marked_wafers.filter("has_failed").join(rows, identity, how="semi")
        if failed.height:  # when its failing row is replaced, an older reading may come back into force
            older = columns.measured_table(records.recall(failed, self.profile), self.profile)
            known.append(rows_for(rows, older.unique(identity, keep="last"), identity))
        is_read = sound_new_readings(rows, known, self.scorer.effects, self.scorer.model.targets)
        is_reread = new_results(rows, known[0], self.profile)
        return FlagMaker(self.scorer.effects, self.run, self.stamp).verdicts(rows, is_read, is_reread)


def _with_new_errors(before: pl.DataFrame, now: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Of two tables of the same wafers, keep the errors of `now` that a new result or first score gave."""
    errors = []
    for each in columns.each_measurement(profile):
        is_new = pl.any_horizontal(now[site].ne_missing(before[site]) for site in each.measured)
        errors.append(pl.when(is_new | before[each.error].is_null()).then(each.error).alias(each.error))
    return now.with_columns(errors).filter(columns.has_any_error(profile))
