"""Tonight's wafers against the history: which are new, which are scored again, and whose verdict changes."""

from dataclasses import dataclass
from datetime import datetime

import numpy as np
import polars as pl

from hcm_monitor.history.runs import History, latest_values
from hcm_monitor.logs import KEY, NO_INPUTS, Wafers, empty_part
from hcm_monitor.model.encoding import Encoder
from hcm_monitor.nightly.issuing import Issued, Predictor
from hcm_monitor.nightly.verdicts import judge
from hcm_monitor.profile import Profile
from hcm_monitor.table.columns import each_measurement, has_any_error, measured_table
from hcm_monitor.table.reasons import Reason, has_label

_EARLIER_ROWS = 1 << 62  # added to the row of an earlier night's wafer, which comes last
_MIXER = 0x9E3779B97F4A7C15  # 2⁶⁴ over the golden ratio, whose powers spread bits well


@dataclass(frozen=True)
class Judged:
    """Some whole lots, as of tonight."""

    issued: Issued  # the rows that the history gains
    shown: pl.DataFrame  # the new wafers, then earlier ones whose verdict changed
    whole_lots: pl.DataFrame  # every wafer so far of the lots in `shown`
    measured_late: pl.DataFrame  # earlier wafers, with an error only for what was measured since


@dataclass(frozen=True)
class Recorder:
    """Issues predictions in the form in which the history keeps them."""

    predictor: Predictor
    history: History
    model_id: str
    issued_at: datetime

    def schema(self) -> pl.Schema:
        no_wafers = empty_part(self.predictor.model.profile).load()
        return self._issue(no_wafers).table.drop("row").schema

    def judge(self, wafers: Wafers) -> Judged:
        profile = self.predictor.calibration.profile
        lots = wafers.ids["lot"].unique()
        ever_issued = self.history.predictions(lots, self.schema())
        standing = ever_issued.unique(KEY, keep="last", maintain_order=True)
        due = wafers.take(self._is_due(wafers, ever_issued, standing).to_numpy())
        issued = self._issue(due)
        reissued = issued.table.filter(has_sound_ids(due)).join(standing, KEY, how="semi")

        arrived = measured_table(wafers, profile).filter(has_sound_ids(wafers))
        known_before = self.history.measurements(lots, arrived.schema)
        known = latest_values(pl.concat([known_before, arrived]).lazy()).collect()

        first_time = issued.table.join(reissued, "row", how="anti", maintain_order="left")
        new = self._with_verdicts(first_time, known).with_columns(updated=False)

        kept = standing.join(reissued, KEY, how="anti", maintain_order="left")
        earlier = self._with_verdicts(pl.concat([kept, reissued.drop("row")]).sort(KEY), known)
        earlier = earlier.with_columns(updated=True, row=_EARLIER_ROWS + pl.int_range(pl.len()))
        before = self._with_verdicts(standing.sort(KEY), known_before)  # row for row with `earlier`
        changed = earlier.filter(earlier["reasons"] != before["reasons"])

        shown = pl.concat([new, changed], how="diagonal")
        return Judged(
            issued=issued,
            shown=shown,
            whole_lots=pl.concat([new, earlier.join(shown, "lot", how="semi")], how="diagonal"),
            measured_late=_measured_since(before, earlier, profile),
        )

    def _with_verdicts(self, predictions: pl.DataFrame, measured: pl.DataFrame) -> pl.DataFrame:
        table = predictions.join(measured, KEY, how="left", maintain_order="left")
        return judge(table, self.predictor.calibration.profile, self.predictor.model.targets)

    def _issue(self, wafers: Wafers) -> Issued:
        issued = self.predictor.issue(wafers)
        table = issued.table.with_columns(
            model=pl.lit(self.model_id),
            issued_at=pl.lit(self.issued_at),
            run=pl.lit(self.history.next_run, pl.Int64),
            fingerprint=_fingerprint(wafers, self.predictor.model.encoder),
        )
        return Issued(table, issued.departure)

    def _is_due(self, wafers: Wafers, ever_issued: pl.DataFrame, standing: pl.DataFrame) -> pl.Series:
        """New wafers; and known ones whose data changed, or that another model could not score."""
        tonight = wafers.ids.with_columns(
            fingerprint=_fingerprint(wafers, self.predictor.model.encoder),
            has_sound_ids=has_sound_ids(wafers),
        )
        last = standing.select(*KEY, "model", "reasons", last_fingerprint="fingerprint")
        tonight = tonight.join(last, KEY, how="left", maintain_order="left")

        is_new = pl.col("model").is_null()
        has_changed = pl.col("fingerprint") != pl.col("last_fingerprint")
        was_unscored = has_label(Reason.BAD_DATA.label())
        # Fingerprints of two models cannot be compared.
        is_stale = pl.when(pl.col("model") == self.model_id).then(has_changed).otherwise(was_unscored)
        due_by_ids = is_new | (is_stale & pl.col("problem").is_null())

        # A row with a faulty id can be told from another only by its content.
        content = pl.struct(*KEY, "fingerprint")
        due_by_content = ~content.is_in(ever_issued.select(content).to_series().implode())
        is_due = pl.when("has_sound_ids").then(due_by_ids).otherwise(due_by_content)
        return tonight.select(pl.col("logged") & is_due).to_series()


def has_sound_ids(wafers: Wafers) -> pl.Series:
    """Whether lot and wafer identify each row. Every problem but a lack of inputs is with the ids."""
    problem = wafers.ids["problem"]
    return problem.is_null() | problem.eq_missing(NO_INPUTS)


def _fingerprint(wafers: Wafers, encoder: Encoder) -> pl.Series:
    """Of a wafer's inputs; the same in every release, which polars' own hash is not."""
    values = np.hstack([wafers.numbers(encoder.inputs), encoder.levels(wafers)])
    finite = np.nan_to_num(values.clip(-1e38, 1e38), nan=3e38)  # within float32, and a gap unlike any reading
    bits = finite.astype(np.float32).view(np.uint32).astype(np.uint64)
    weights = np.cumprod(np.full(bits.shape[1], _MIXER, dtype=np.uint64))
    return pl.Series((bits @ weights).view(np.int64))


def _measured_since(before: pl.DataFrame, now: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Of two tables of the same wafers, the rows of `now` that have a new or changed measurement."""
    errors = []
    for columns in each_measurement(profile):
        is_news = pl.any_horizontal(now[site].ne_missing(before[site]) for site in columns.measured)
        errors.append(pl.when(is_news).then(columns.error).alias(columns.error))
    return now.with_columns(errors).filter(has_any_error(profile))
