"""Tonight's wafers against the history: which are new, which are scored again, and whose verdict changes."""

from dataclasses import dataclass
from datetime import datetime

import numpy as np
import polars as pl

from hcm_monitor.history.ledger import WHICH, Ledger, has_sound_ids, look_up
from hcm_monitor.history.runs import History
from hcm_monitor.logs import KEY, Wafers, empty_part
from hcm_monitor.model.encoding import Encoder
from hcm_monitor.nightly.actions import verdict
from hcm_monitor.nightly.issuing import Issued, Issuer
from hcm_monitor.nightly.nearby import Nearby
from hcm_monitor.nightly.rescoring import Rescored
from hcm_monitor.nightly.second_thoughts import reconsidered
from hcm_monitor.profile import Profile
from hcm_monitor.table.columns import NETWORK, RESULT_RUN, each_measurement, has_any_error, measured_columns
from hcm_monitor.table.reasons import Reason, has_label, is_about_other_than

_EARLIER_ROWS = 1 << 62  # added to the row of an earlier night's wafer, which comes last
_MIXER = 0x9E3779B97F4A7C15  # 2⁶⁴ over the golden ratio, whose powers spread bits well
OVERRULED = pl.Schema({"lot": pl.String(), "is_later_pass": pl.Boolean()})


@dataclass(frozen=True, kw_only=True)
class Judged:
    """Some whole lots, as of tonight."""

    issued: Issued  # the predictions made tonight
    revised: pl.DataFrame  # earlier ones that tonight's measurements changed, verdict and all
    shown: pl.DataFrame  # the new wafers, then earlier ones whose verdict changed
    whole_lots: pl.DataFrame  # every wafer so far of the lots in `shown`
    measured_late: pl.DataFrame  # earlier wafers, with an error only for what is known since
    overruled: pl.DataFrame  # wafers that another model scored in full, and that came with other inputs


def prediction_schema(issuer: Issuer) -> pl.Schema:
    """Of the history's predictions, as they are read."""
    issued = issuer.issue(empty_part(issuer.calibration.profile).load()).table.drop("row").schema
    stamps = {"model": pl.String(), "issued_at": pl.Datetime("us", "UTC"), "run": pl.Int64()}
    return pl.Schema({**issued, **stamps, "fingerprint": pl.Int64()})


@dataclass(frozen=True)
class Reconciler:
    issuer: Issuer
    history: History
    prediction_schema: pl.Schema
    rescored: Rescored
    issued_at: datetime
    to_reconsider: Nearby
    to_judge_again: pl.Series  # lots whose part in an incident has changed

    @property
    def profile(self) -> Profile:
        return self.issuer.calibration.profile

    @property
    def model_id(self) -> str:
        return self.rescored.model_id

    def reconcile(self, wafers: Wafers, lots: pl.Series) -> Judged:
        """`lots` has those of `wafers`, and may have more."""
        ledger = look_up(self.history, wafers, self.profile, self.prediction_schema, lots)
        last = ledger.standing
        is_due = self._is_due(wafers, ledger, last)
        due = wafers.take(is_due.to_numpy())
        issued = self._issue(due)
        tonight = issued.table.with_columns(ledger.which.filter(is_due))
        is_again = has_sound_ids(due) & tonight[WHICH].is_in(last[WHICH].implode())
        again = tonight.filter(is_again).drop("row")

        new = self._with_verdicts(tonight.filter(~is_again), ledger.measured_now).with_columns(updated=False)
        kept = self._with_foreign_reasons(last.join(again, WHICH, how="anti"), ledger)
        revised = self._revised(kept, ledger)
        standing = pl.concat([kept.join(revised, WHICH, how="anti"), revised, again])
        earlier = self._with_verdicts(standing.sort(*KEY, WHICH), ledger.measured_now)
        earlier = earlier.with_columns(updated=True, row=_EARLIER_ROWS + pl.int_range(pl.len()))
        before = self._as_before(earlier, last, ledger)

        with_news = pl.concat([again[WHICH], revised[WHICH], ledger.changes[WHICH]])
        has_news = earlier[WHICH].is_in(with_news.implode()) | earlier["lot"].is_in(
            self.to_judge_again.implode()
        )
        has_other_verdict = self._differ(earlier, before)
        is_later_pass = (earlier["time"] > before["time"]).fill_null(False)
        is_flagged_rework = is_later_pass & (earlier["status"] != "unflagged")
        shown = pl.concat(
            [new, earlier.filter(has_news & (has_other_verdict | is_flagged_rework))], how="diagonal"
        )

        was_whole = before.select(~has_label(Reason.BAD_DATA.label()) & pl.col("note").is_null()).to_series()
        was_foreign = before.select(
            (pl.col("model") != self.model_id) & ~self.history.is_format_1
        ).to_series()
        is_overruled = earlier[WHICH].is_in(again[WHICH].implode()) & was_whole & was_foreign
        return Judged(
            issued=issued,
            revised=revised.drop(WHICH).with_columns(revised_in=pl.lit(self.history.next_run, pl.Int64)),
            shown=shown,
            whole_lots=pl.concat([new, self._lot_mates(earlier, shown)], how="diagonal"),
            measured_late=_known_since(before, earlier, self.profile).filter(model=self.model_id),
            overruled=earlier.select("lot", is_later_pass=is_later_pass).filter(is_overruled),
        )

    def _issue(self, wafers: Wafers) -> Issued:
        issued = self.issuer.issue(wafers)
        table = issued.table.with_columns(
            model=pl.lit(self.model_id),
            issued_at=pl.lit(self.issued_at),
            run=pl.lit(self.history.next_run, pl.Int64),
            fingerprint=_fingerprint(wafers, self.issuer.model.encoder),
        )
        return Issued(table, issued.departure)

    def _revised(self, predictions: pl.DataFrame, ledger: Ledger) -> pl.DataFrame:
        """Those whose verdict changes when they are tracked again, with their new predictions."""
        is_scored = ~has_label(Reason.BAD_DATA.label()) & (pl.col(NETWORK) == self.model_id)
        is_near = self.to_reconsider.has_wafer | pl.col("lot").is_in(self.to_judge_again.implode())
        near = (
            self.rescored.over(predictions.filter(is_near).lazy()).filter(is_scored).drop(NETWORK).collect()
        )
        if near.is_empty():
            return near
        measured = ledger.measured_now
        now = reconsidered(
            near, self.issuer.effects.trusted(measured.rename({"run": RESULT_RUN})), self.issuer.follower
        )
        before = now.select(WHICH).join(near, WHICH, maintain_order="left")
        return now.filter(self._differ(*(self._with_verdicts(each, measured) for each in (before, now))))

    def _differ(self, one: pl.DataFrame, other: pl.DataFrame) -> pl.Series:
        """Row for row, in their verdicts."""
        first, second = (table.select(verdict(self.profile)).to_series() for table in (one, other))
        return first != second

    def _is_due(self, wafers: Wafers, ledger: Ledger, last: pl.DataFrame) -> pl.Series:
        """New wafers; and known ones whose data changed, or that another model could not score."""
        tonight = wafers.ids.with_columns(
            ledger.which,
            fingerprint=_fingerprint(wafers, self.issuer.model.encoder),
            has_sound_ids=has_sound_ids(wafers),
        )
        last = last.select(WHICH, "model", "run", "reasons", last_time="time", last_fingerprint="fingerprint")
        tonight = tonight.join(last, WHICH, how="left", maintain_order="left")

        has_changed = pl.col("fingerprint") != pl.col("last_fingerprint")
        has_changed |= (pl.col("time") != pl.col("last_time")).fill_null(False)
        could_be_scored_now = has_label(Reason.BAD_DATA.label()) & pl.col("problem").is_null()
        # Fingerprints of two models cannot be compared, so there the facts decide.
        is_own = pl.col("model") == self.model_id
        is_stale = pl.when(is_own).then(has_changed).otherwise(pl.col("revised") | could_be_scored_now)
        # Format 1 kept no inputs, so a row with none says nothing against its prediction.
        is_stale &= pl.col("problem").is_null() | ~self.history.is_format_1
        due_by_ids = pl.col("model").is_null() | is_stale

        # A row with a faulty id can be told from another only by its content.
        content = pl.struct(*KEY, "fingerprint")
        due_by_content = ~content.is_in(ledger.predictions.select(content).to_series().implode())
        is_due = pl.when("has_sound_ids").then(due_by_ids).otherwise(due_by_content)
        return tonight.select(pl.col("logged") & is_due).to_series()

    def _with_verdicts(self, predictions: pl.DataFrame, measured: pl.DataFrame) -> pl.DataFrame:
        values = measured.select(
            WHICH, *measured_columns(self.profile).values(), pl.col("run").alias(RESULT_RUN)
        )
        table = predictions.join(values, WHICH, how="left", maintain_order="left")
        return self.issuer.judge(table).drop(RESULT_RUN)

    def _with_foreign_reasons(self, predictions: pl.DataFrame, ledger: Ledger) -> pl.DataFrame:
        """A flag on a measurement that only an earlier model had cannot be judged again, so it stands."""
        is_foreign = is_about_other_than(pl.element(), self.profile.measurements)
        foreign = ledger.verdicts.select(WHICH, was=pl.col("reasons").list.filter(is_foreign))
        table = predictions.join(foreign, WHICH, how="left")
        reasons = pl.concat_list("reasons", pl.col("was").fill_null([])).list.unique(maintain_order=True)
        return table.with_columns(reasons=reasons).drop("was")

    def _as_before(self, earlier: pl.DataFrame, last: pl.DataFrame, ledger: Ledger) -> pl.DataFrame:
        """Row for row with `earlier`, with the reasons that were last reported if they are on record."""
        before = earlier.select(WHICH).join(last, WHICH, how="left", maintain_order="left")
        before = self._with_verdicts(before, ledger.measured_before)
        reported = before.select(WHICH).join(ledger.verdicts, WHICH, how="left", maintain_order="left")
        return before.with_columns(reasons=pl.coalesce(reported["reasons"], "reasons"))

    def _lot_mates(self, earlier: pl.DataFrame, shown: pl.DataFrame) -> pl.DataFrame:
        """The earlier wafers of the lots shown, but not of an older lot that had the same id."""
        gap = self.profile.route.ids_reused_after
        spans = shown.group_by("lot").agg(first_time=pl.col("time").min(), last_time=pl.col("time").max())
        is_near = pl.col("time").is_between(pl.col("first_time") - gap, pl.col("last_time") + gap)
        return earlier.join(spans, "lot").filter(is_near.fill_null(True)).drop("first_time", "last_time")


def _fingerprint(wafers: Wafers, encoder: Encoder) -> pl.Series:
    """Of a wafer's inputs; the same in every release, which polars' own hash is not."""
    values = np.hstack([wafers.numbers(encoder.inputs), encoder.levels(wafers)])
    finite = np.nan_to_num(values.clip(-1e38, 1e38), nan=3e38)  # within float32, and a gap unlike any reading
    bits = finite.astype(np.float32).view(np.uint32).astype(np.uint64)
    weights = np.cumprod(np.full(bits.shape[1], _MIXER, dtype=np.uint64))
    return pl.Series((bits @ weights).view(np.int64))


def _known_since(before: pl.DataFrame, now: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Of two tables of the same wafers, the rows of `now` with a new result, or first scored since."""
    errors = []
    for columns in each_measurement(profile):
        is_new = pl.any_horizontal(now[site].ne_missing(before[site]) for site in columns.measured)
        errors.append(
            pl.when(is_new | before[columns.error].is_null()).then(columns.error).alias(columns.error)
        )
    return now.with_columns(errors).filter(has_any_error(profile))
