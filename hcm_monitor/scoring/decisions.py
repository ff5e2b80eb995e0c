"""From one part of a run's lots to the decisions on them. It can run on another machine, and run twice."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np
import polars as pl

from hcm_monitor.alerts.lot_means import DOUBTED
from hcm_monitor.disposition.changes import WaferVerdict
from hcm_monitor.profile import Profile
from hcm_monitor.scoring.ledger import (
    WAFER_NUMBER,
    Ledger,
    fingerprint_of,
    has_sound_ids,
    look_up,
    new_results,
)
from hcm_monitor.scoring.sampling import CANDIDATES, IS_RESCORED, candidates, judge_lots, verdict
from hcm_monitor.scoring.scorer import Revisit, WaferScorer, revised
from hcm_monitor.scoring.state import PASS, Records, latest_inputs
from hcm_monitor.scoring.wafer_flags import HAS_NEW_LOGS, IS_NEW_PASS, FlagMaker, sound_new_readings
from hcm_monitor.scoring.window import MOST_MEASURED, with_results
from hcm_monitor.storage.scratch import ParkedFrame, park
from hcm_monitor.table.columns import (
    NETWORK,
    OUT_AS_MEASURED,
    RESULT_RUN,
    SHARED,
    context_columns,
    each_measurement,
    has_any_error,
    measured_columns,
    measured_table,
    public_columns,
)
from hcm_monitor.table.reasons import Reason, has_label, is_about_other_than, is_doubted
from hcm_monitor.wafers import KEY, Part, Wafers, empty_part

_MERGED_ROWS = 12_000  # in a slice of every part, which are in memory together
_FEWEST_IN_SLICE = 512
_EARLIER_ROWS = 1 << 62  # added to the row of an earlier run's wafer, which comes last


@dataclass(frozen=True)
class Batch:
    part: Part
    earlier_lots: pl.Series  # to score again, of which no part has a wafer


@dataclass(frozen=True, kw_only=True)
class PartDecisions:
    wafers: list[ParkedFrame]  # slices of wafers.parquet, with `row`
    lots: pl.DataFrame  # with the actions that their wafers call for today
    verdicts: list[WaferVerdict]  # that may bear on a standing decision
    measured_late: ParkedFrame
    predictions: ParkedFrame  # rows for the records
    revisions: ParkedFrame  # likewise
    measured: ParkedFrame  # rows for the window, of the wafers that were given a prediction
    scored: ParkedFrame  # the ids, time, context, `is_new` and DOUBTED of those
    overruled: pl.DataFrame
    candidates: ParkedFrame  # for the list to measure; none if there is to be no list


@dataclass(frozen=True, kw_only=True)
class Judged:
    """Some whole lots, as of this run."""

    issued: pl.DataFrame  # the predictions that it made
    measured: pl.DataFrame  # those of them that have results, with these
    shown: pl.DataFrame  # the new wafers, then earlier ones whose verdict changed
    whole_lots: pl.DataFrame  # every wafer so far of the lots in `shown`
    latest: pl.DataFrame  # every wafer of every lot, with the newest risks even if they change no verdict
    revised: pl.DataFrame  # earlier predictions that it changed, verdict and all
    measured_late: pl.DataFrame  # earlier wafers, with an error only for what is known since
    verdicts: list[WaferVerdict]  # that may bear on a standing decision
    overruled: pl.DataFrame  # wafers that another model scored in full, and that came with other inputs


def prediction_schema(scorer: WaferScorer) -> pl.Schema:
    """Of the records' predictions, as they are read."""
    issued = scorer.issue(empty_part(scorer.calibration.profile).load()).drop("row").schema
    stamps = {"model": pl.String(), "issued_at": pl.Datetime("us", "UTC"), "run": pl.Int64()}
    return pl.Schema({**issued, **stamps, "fingerprint": pl.Int64()})


@dataclass(frozen=True)
class DecisionJob:
    decider: "Decider"
    records: Records | None
    window_columns: list[str]
    has_list: bool
    parts: int  # of the run
    scratch: Path | None

    def __call__(self, batch: Batch) -> PartDecisions:
        profile = self.decider.profile
        wafers = batch.part.load()
        if self.records:
            lots = pl.concat([wafers.ids["lot"].unique(), batch.earlier_lots])
            judged = self.decider.against(self.records, wafers, lots)
        else:
            judged = self.decider.alone(wafers, with_priorities=self.has_list)
        lot_verdicts = judge_lots(judged.whole_lots, profile)
        measurable = candidates(judged.latest, profile) if self.has_list else CANDIDATES.to_frame()

        issued = judged.issued
        to_record = (issued if self.records else issued.clear()).drop("row")
        is_new = pl.col("row").is_in(judged.shown["row"].filter(~judged.shown["updated"]).implode())
        ids = issued.select(
            *PASS, *context_columns(profile).values(), is_doubted().alias(DOUBTED), is_new=is_new
        )
        measured = judged.measured.select(set(self.window_columns).intersection(judged.measured.columns))
        measured = measured.sort("time", maintain_order=True).tail(1 + MOST_MEASURED // self.parts)
        public = judged.shown.select("row", *public_columns(profile))
        slice_rows = max(_MERGED_ROWS // self.parts, _FEWEST_IN_SLICE)
        slices = list(public.iter_slices(slice_rows)) if self.scratch and public.height else [public]
        late = judged.measured_late.select(public_columns(profile))
        tables = [to_record, judged.revised, measured, ids, late, measurable, *slices]
        predictions, revisions, parked_measured, scored, parked_late, parked_candidates, *parked_slices = (
            park(tables, self.scratch)
        )
        return PartDecisions(
            wafers=parked_slices,
            lots=lot_verdicts,
            verdicts=judged.verdicts,
            measured_late=parked_late,
            predictions=predictions,
            revisions=revisions,
            measured=parked_measured,
            scored=scored,
            overruled=judged.overruled,
            candidates=parked_candidates,
        )


@dataclass(frozen=True, kw_only=True)
class Decider:
    """Says which wafers are new, which are scored again, and whose verdict changes."""

    scorer: WaferScorer
    model_id: str
    run: int
    issued_at: datetime
    schema: pl.Schema  # of the records' predictions
    revisit: Revisit
    stamp: str
    marked_wafers: pl.DataFrame  # that something stands against

    @property
    def profile(self) -> Profile:
        return self.scorer.calibration.profile

    def alone(self, wafers: Wafers, with_priorities: bool) -> Judged:
        """Without records every wafer is new."""
        issued = self.scorer.issue(wafers) if with_priorities else self.scorer.predict(wafers)
        table = self.scorer.judge_as_new(issued, wafers)
        measured = self._stamped(table.filter(has_any_error(self.profile)))
        return Judged(
            issued=issued,
            measured=measured.with_columns(pl.col("model").alias(NETWORK), pl.col("run").alias(RESULT_RUN)),
            shown=table,
            whole_lots=table,
            latest=table,
            revised=pl.DataFrame(),
            measured_late=table.clear(),
            verdicts=[],
            overruled=pl.DataFrame(),
        )

    def against(self, records: Records, wafers: Wafers, lots: pl.Series) -> Judged:
        """`lots` has those of `wafers`, and may have more."""
        ledger = look_up(records, wafers, lots, self.profile, self.schema, self.run)
        results = ledger.measured_now
        last = ledger.standing
        is_due = self._is_due(wafers, ledger, last)
        due = wafers.take(is_due.to_numpy())
        issued = self._with_stamps(self.scorer.issue(due), due)

        # What was just scored is either new to the line, or on record and scored again.
        now = issued.with_columns(ledger.wafer_number.filter(is_due))
        is_again = has_sound_ids(due) & now[WAFER_NUMBER].is_in(last[WAFER_NUMBER].implode())
        again = now.filter(is_again).drop("row")
        own_results = pl.concat([ledger.unidentified, results]).unique(WAFER_NUMBER, keep="last")
        new = self._with_verdicts(now.filter(~is_again), own_results)
        new = new.with_columns(
            pl.lit(True).alias(HAS_NEW_LOGS), pl.lit(False).alias(IS_NEW_PASS), updated=False
        )

        # The lots' other wafers keep their predictions, unless a late result bears on them.
        kept = self._with_foreign_reasons(last.join(again, WAFER_NUMBER, how="anti"), ledger)
        rescored = self._rescored(kept, wafers, records)
        changed = self._revised(kept, rescored, ledger)
        standing = pl.concat([kept.join(changed, WAFER_NUMBER, how="anti"), changed, again])
        earlier = self._with_verdicts(standing.sort(*KEY, WAFER_NUMBER), results)
        earlier = earlier.with_columns(updated=True, row=_EARLIER_ROWS + pl.int_range(pl.len()))
        before = self._as_before(earlier, last, ledger)
        has_new_logs = earlier[WAFER_NUMBER].is_in(again[WAFER_NUMBER].implode())
        is_new_pass = (earlier["time"] > before["time"]).fill_null(False)
        earlier = earlier.with_columns(has_new_logs.alias(HAS_NEW_LOGS), is_new_pass.alias(IS_NEW_PASS))

        # An earlier wafer is shown again if its verdict differs from the last that was reported, or if it
        # brings something that may begin or end a hold, or a result that its lot waits for.
        touched = pl.concat([again[WAFER_NUMBER], changed[WAFER_NUMBER], ledger.changes[WAFER_NUMBER]])
        has_news = earlier[WAFER_NUMBER].is_in(touched.implode())
        has_news |= earlier["lot"].is_in(self.revisit.judged_again.implode())
        updated = earlier.filter(
            has_news & (self._differ(earlier, before) | self._bears_on_action(earlier, before))
        )
        shown = pl.concat([new, updated], how="diagonal")

        # Many known ids with other inputs are a sign that these are another line's logs.
        was_whole = ~has_label(Reason.BAD_DATA.label()) & pl.col("note").is_null()
        was_foreign = (pl.col("model") != self.model_id) & ~pl.col("run").is_in(records.runs_without_inputs)
        is_overruled = has_new_logs & before.select(was_whole & was_foreign).to_series()
        whole_lots = pl.concat([new, self._lot_mates(earlier, shown)], how="diagonal")
        return Judged(
            issued=issued,
            measured=with_results(now, results, [WAFER_NUMBER]),
            shown=shown,
            whole_lots=whole_lots,
            latest=self._latest(new, earlier, rescored, results),
            verdicts=self._for_standing(whole_lots, ledger, records),
            revised=changed.drop(WAFER_NUMBER).with_columns(revised_in=pl.lit(self.run, pl.Int64)),
            measured_late=_known_since(before, earlier, self.profile).filter(model=self.model_id),
            overruled=earlier.select("lot", is_later_pass=IS_NEW_PASS).filter(is_overruled),
        )

    def _for_standing(self, wafers: pl.DataFrame, ledger: Ledger, records: Records) -> list[WaferVerdict]:
        """A lot needs an id to be followed."""
        is_marked = self._is_among(self.marked_wafers)
        rows = wafers.drop_nulls("lot").filter(
            (pl.col("status") != "unflagged") | is_marked | pl.col(IS_NEW_PASS)
        )
        if rows.is_empty():
            return []
        known = [self._with_results(rows.select(WAFER_NUMBER), ledger.measured_before)]
        identity = self.profile.columns.identity
        failed = self.marked_wafers.filter("has_failed").join(rows, identity, how="semi")
        if failed.height:  # when its failing row is replaced, an older reading may come back into force
            older = measured_table(records.recall(failed, self.profile), self.profile).unique(
                identity, keep="last"
            )
            known.append(rows.select(identity).join(older, identity, how="left", maintain_order="left"))
        is_read = sound_new_readings(rows, known, self.scorer.effects, self.scorer.model.targets)
        return FlagMaker(self.scorer.effects, self.run, self.stamp).verdicts(
            rows, is_read, new_results(rows, known[0], self.profile)
        )

    def _is_among(self, wafers: pl.DataFrame) -> pl.Expr:
        ids = pl.struct(pl.col(self.profile.columns.identity).fill_null(""))
        return ids.is_in(wafers.select(ids).to_series().implode())

    def _bears_on_action(self, earlier: pl.DataFrame, before: pl.DataFrame) -> pl.Expr:
        has_result = pl.Series(np.any(list(new_results(earlier, before, self.profile).values()), axis=0))
        needs_result = self._is_among(self.marked_wafers.filter("needs_result")) | (
            pl.col(OUT_AS_MEASURED).list.len() > 0
        )
        is_in_question = (pl.col("status") != "unflagged") | self._is_among(self.marked_wafers)
        return (pl.col(IS_NEW_PASS) & is_in_question) | (needs_result & has_result)

    def _stamped(self, table: pl.DataFrame) -> pl.DataFrame:
        run = pl.lit(self.run, pl.Int64)
        return table.with_columns(model=pl.lit(self.model_id), issued_at=pl.lit(self.issued_at), run=run)

    def _with_stamps(self, table: pl.DataFrame, wafers: Wafers) -> pl.DataFrame:
        return self._stamped(table).with_columns(
            fingerprint=fingerprint_of(wafers, self.scorer.model.encoder)
        )

    def _rescored(self, predictions: pl.DataFrame, wafers: Wafers, records: Records) -> pl.DataFrame:
        """New predictions for those that a late result bears on."""
        near = predictions.filter(self.revisit.has_wafer, ~has_label(Reason.BAD_DATA.label()))
        if near.is_empty():
            return near
        found = latest_inputs(near, [wafers], records, self.profile)
        now = pl.concat(
            self._with_stamps(self.scorer.issue(each), each)
            for each in found
            if len(each) or each is found[0]
        )
        now = now.drop_nulls("novelty").unique(PASS)
        unchanged = near[:, [*PASS, WAFER_NUMBER, "run", "issued_at"]]
        return unchanged.join(now.drop("run", "issued_at"), PASS, nulls_equal=True, maintain_order="left")

    def _latest(
        self, new: pl.DataFrame, earlier: pl.DataFrame, rescored: pl.DataFrame, results: pl.DataFrame
    ) -> pl.DataFrame:
        """An escape target goes by small changes of risk, which are no reason for another verdict."""
        wafers = pl.concat([new, earlier], how="diagonal").with_columns(
            pl.col(HAS_NEW_LOGS).alias(IS_RESCORED)
        )
        if rescored.is_empty() or not self.profile.sampling.escapes:
            return wafers
        risks = ["risk", *(columns.risk for columns in each_measurement(self.profile))]
        newest = self._with_verdicts(rescored, results)
        return wafers.update(
            newest.select(WAFER_NUMBER, *risks, "priority", SHARED, pl.lit(True).alias(IS_RESCORED)),
            WAFER_NUMBER,
        )

    def _revised(self, predictions: pl.DataFrame, now: pl.DataFrame, ledger: Ledger) -> pl.DataFrame:
        """Those whose verdict changes with their new predictions, `now`."""
        if now.is_empty():
            return predictions.clear()
        near = now.select(WAFER_NUMBER).join(predictions, WAFER_NUMBER, maintain_order="left")
        trusted = self.scorer.effects.trusted(self._with_results(near, ledger.measured_before))
        results = ledger.measured_now
        now = revised(near, now, trusted, near["lot"].is_in(ledger.changes["lot"].implode()), self.scorer)[
            :, predictions.columns
        ]
        before = now.select(WAFER_NUMBER).join(near, WAFER_NUMBER, maintain_order="left")
        return now.filter(self._differ(*(self._with_verdicts(each, results) for each in (before, now))))

    def _differ(self, one: pl.DataFrame, other: pl.DataFrame) -> pl.Series:
        """Row for row, in their verdicts."""
        first, second = (table.select(verdict(self.profile)).to_series() for table in (one, other))
        return first != second

    def _is_due(self, wafers: Wafers, ledger: Ledger, last: pl.DataFrame) -> pl.Series:
        """New wafers; and known ones whose data changed, or that another model could not score."""
        now = wafers.ids.with_columns(
            ledger.wafer_number,
            fingerprint=fingerprint_of(wafers, self.scorer.model.encoder),
            has_sound_ids=has_sound_ids(wafers),
        )
        last = last.select(WAFER_NUMBER, "model", "reasons", last_time="time", last_fingerprint="fingerprint")
        now = now.join(last, WAFER_NUMBER, how="left", maintain_order="left")

        has_changed = pl.col("fingerprint") != pl.col("last_fingerprint")
        has_changed |= (pl.col("time") != pl.col("last_time")).fill_null(False)
        could_be_scored_now = has_label(Reason.BAD_DATA.label()) & pl.col("problem").is_null()
        # Fingerprints of two models cannot be compared, so there the facts decide.
        is_own = pl.col("model") == self.model_id
        is_stale = pl.when(is_own).then(has_changed).otherwise(pl.col("revised") | could_be_scored_now)
        # Where the inputs were not kept, a row with none says nothing against the prediction.
        is_stale &= pl.col("problem").is_null() | ~pl.col(WAFER_NUMBER).is_in(
            ledger.without_inputs[WAFER_NUMBER].implode()
        )
        due_by_ids = pl.col("model").is_null() | is_stale

        # A row with a faulty id can be told from another only by its content.
        content = pl.struct(*KEY, "fingerprint")
        due_by_content = ~content.is_in(ledger.predictions.select(content).to_series().implode())
        is_due = pl.when("has_sound_ids").then(due_by_ids).otherwise(due_by_content)
        return now.select(pl.col("logged") & is_due).to_series()

    def _with_results(self, predictions: pl.DataFrame, results: pl.DataFrame) -> pl.DataFrame:
        values = results.select(
            WAFER_NUMBER, *measured_columns(self.profile).values(), pl.col("run").alias(RESULT_RUN)
        )
        return predictions.join(values, WAFER_NUMBER, how="left", maintain_order="left")

    def _with_verdicts(self, predictions: pl.DataFrame, results: pl.DataFrame) -> pl.DataFrame:
        return self.scorer.judge(self._with_results(predictions, results)).drop(RESULT_RUN)

    def _with_foreign_reasons(self, predictions: pl.DataFrame, ledger: Ledger) -> pl.DataFrame:
        """A flag on a measurement that only an earlier model had cannot be judged again, so it stands."""
        is_foreign = is_about_other_than(pl.element(), self.profile.measurements)
        foreign = ledger.verdicts.select(WAFER_NUMBER, was=pl.col("reasons").list.filter(is_foreign))
        table = predictions.join(foreign, WAFER_NUMBER, how="left")
        reasons = pl.concat_list("reasons", pl.col("was").fill_null([])).list.unique(maintain_order=True)
        return table.with_columns(reasons=reasons).drop("was")

    def _as_before(self, earlier: pl.DataFrame, last: pl.DataFrame, ledger: Ledger) -> pl.DataFrame:
        """Row for row with `earlier`, with the reasons that were last reported if they are on record."""
        before = earlier.select(WAFER_NUMBER).join(last, WAFER_NUMBER, how="left", maintain_order="left")
        before = self._with_verdicts(before, ledger.measured_before)
        reported = before.select(WAFER_NUMBER).join(
            ledger.verdicts, WAFER_NUMBER, how="left", maintain_order="left"
        )
        return before.with_columns(reasons=pl.coalesce(reported["reasons"], "reasons"))

    def _lot_mates(self, earlier: pl.DataFrame, shown: pl.DataFrame) -> pl.DataFrame:
        """The earlier wafers of the lots shown, but not of an older lot that had the same id."""
        gap = self.profile.route.ids_reused_after
        spans = shown.group_by("lot").agg(first_time=pl.col("time").min(), last_time=pl.col("time").max())
        is_near = pl.col("time").is_between(pl.col("first_time") - gap, pl.col("last_time") + gap)
        return earlier.join(spans, "lot").filter(is_near.fill_null(True)).drop("first_time", "last_time")


def _known_since(before: pl.DataFrame, now: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Of two tables of the same wafers, the rows of `now` with a new result, or first scored since."""
    errors = []
    for columns in each_measurement(profile):
        is_new = pl.any_horizontal(now[site].ne_missing(before[site]) for site in columns.measured)
        errors.append(
            pl.when(is_new | before[columns.error].is_null()).then(columns.error).alias(columns.error)
        )
    return now.with_columns(errors).filter(has_any_error(profile))
