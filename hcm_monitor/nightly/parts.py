"""The work on one part of a night's lots. Each step can run on another machine, and run twice."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np
import polars as pl

from hcm_monitor.history.runs import History, latest_values
from hcm_monitor.logs import Part, Wafers
from hcm_monitor.logs.passes.reduce import NO_INPUTS
from hcm_monitor.method import Floats
from hcm_monitor.model.model import Model
from hcm_monitor.nightly.choosing import CANDIDATE, shortlist
from hcm_monitor.nightly.issuing import Scorer
from hcm_monitor.nightly.verdicts import judge, judge_lots, public_columns
from hcm_monitor.profile import Profile
from hcm_monitor.storage.scratch import ParkedFrame, park
from hcm_monitor.table import columns
from hcm_monitor.table.columns import KEY

SLICE = 1024
UPDATED_ROWS = 1 << 62  # added to the row of an earlier night's wafer, which comes last


def measured_table(wafers: Wafers, profile: Profile) -> pl.DataFrame:
    return wafers.ids.select(KEY).with_columns(columns.measured_series(wafers, profile))


def _keyed(wafers: Wafers) -> pl.Series:
    """Rows whose lot and wafer identify them; the others have a faulty id."""
    return wafers.ids["problem"].is_null() | wafers.ids["problem"].eq_missing(NO_INPUTS)


@dataclass(frozen=True)
class Survey:
    """Before any scoring: the earlier metrology in a part, and the measurements new to the history."""

    model: Model
    history: History | None
    scratch: Path | None

    def __call__(self, part: Part) -> tuple[pl.DataFrame, ParkedFrame]:
        wafers = part.load()
        fresh = measured_table(wafers, self.model.profile).filter(_keyed(wafers))
        if self.history is None:
            return self.model.record(wafers), fresh.clear()
        known = fresh.select(KEY).join(
            self.history.measurements(fresh["lot"], fresh.schema), KEY, how="left", maintain_order="left"
        )
        changed = pl.any_horizontal(
            fresh[c].is_not_null() & fresh[c].ne_missing(known[c]) for c in fresh.columns[2:]
        )
        news = fresh.filter(changed).with_columns(run=pl.lit(self.history.next_run, pl.Int64))
        return self.model.record(wafers), park([news], self.scratch)[0]


@dataclass(frozen=True)
class Scored:
    wafers: list[ParkedFrame]  # slices of wafers.parquet, with `row`
    issued: ParkedFrame  # rows for the history, and `row`
    shown: int
    lots: pl.DataFrame
    shortlist: pl.DataFrame
    candidates: int
    scored: int
    departure: Floats


@dataclass(frozen=True)
class Score:
    scorer: Scorer
    model_id: str
    issued_at: datetime
    history: History | None
    capacity: int
    scratch: Path | None

    def __call__(self, part: Part) -> Scored:
        wafers, profile = part.load(), self.scorer.calibration.profile
        if self.history is None:
            issued, departure = self.scorer.issue(wafers)
            issued = issued.with_columns(columns.measured_series(wafers, profile))
            shown = every = self._judge(issued).with_columns(updated=False)
            issued = issued.clear()
        else:
            issued, departure, shown, every = self._against_history(wafers, self.history)
        new = shown.filter(~pl.col("updated"))
        lacking = (
            pl.all_horizontal(pl.col(f"measured_{column}").is_null() for column in measurement.columns)
            for measurement in profile.measurements.values()
            if measurement.columns
        )
        candidates = new.filter(pl.any_horizontal(lacking)).select(CANDIDATE)
        candidates = candidates.unique(KEY, keep="first", maintain_order=True)
        public = shown.select("row", *public_columns(profile))
        slices = list(public.iter_slices(SLICE)) if self.scratch and public.height else [public]
        held = park([issued, *slices], self.scratch)
        return Scored(
            held[1:],
            held[0],
            shown.height,
            judge_lots(every, profile),
            shortlist(candidates, self.capacity),
            candidates.height,
            int((new["status"] != "unscored").sum()),
            departure,
        )

    def _judge(self, table: pl.DataFrame) -> pl.DataFrame:
        classes = {name: target.classes for name, target in self.scorer.model.targets.items()}
        return judge(table, self.scorer.calibration.profile, classes)

    def schema(self, wafers: Wafers) -> pl.Schema:
        """Of this model's predictions in a history."""
        return self._stamped(wafers.take(slice(0, 0)))[0].drop("row").schema

    def _stamped(self, wafers: Wafers) -> tuple[pl.DataFrame, Floats]:
        """Predictions with what the history keeps beside them."""
        issued, departure = self.scorer.issue(wafers)
        stamps = {"model": pl.lit(self.model_id), "issued_at": pl.lit(self.issued_at)}
        run = pl.lit(self.history.next_run if self.history else 0, pl.Int64)
        return issued.with_columns(**stamps, run=run, fingerprint=self._fingerprint(wafers)), departure

    def _fingerprint(self, wafers: Wafers) -> pl.Series:
        """Of a wafer's inputs; the same in every release, which polars' own hash is not."""
        model = self.scorer.model
        values = np.hstack([wafers.numbers(model.encoder.inputs), model.encoder.levels(wafers)]).clip(
            -1e38, 1e38
        )
        bits = np.nan_to_num(values, nan=3e38).astype(np.float32).view(np.uint32).astype(np.uint64)
        odd = np.cumprod(np.full(bits.shape[1], 0x9E3779B97F4A7C15, dtype=np.uint64))
        return pl.Series((bits @ odd).view(np.int64))

    def _due(self, wafers: Wafers, ever: pl.DataFrame, past: pl.DataFrame) -> pl.Series:
        """New wafers; and known ones whose data changed, or that another model could not score."""
        now = wafers.ids.with_columns(now=self._fingerprint(wafers), keyed=_keyed(wafers))
        now = now.join(
            past.select(*KEY, "fingerprint", "model", "reasons"), KEY, how="left", maintain_order="left"
        )
        seen = pl.struct(*KEY, fingerprint="now").is_in(
            ever.select(pl.struct(*KEY, "fingerprint")).to_series().implode()
        )
        same_model, unscored = pl.col("model") == self.model_id, pl.col("reasons").list.contains("bad_data")
        again = pl.col("problem").is_null() & pl.when(same_model).then(
            pl.col("now") != pl.col("fingerprint")
        ).otherwise(unscored)
        due = pl.when("keyed").then(pl.col("model").is_null() | again).otherwise(~seen)
        return now.select(pl.col("logged") & due).to_series()

    def _against_history(
        self, wafers: Wafers, history: History
    ) -> tuple[pl.DataFrame, Floats, pl.DataFrame, pl.DataFrame]:
        """What is issued tonight; the inputs' departure; the rows to show; every wafer of their lots."""
        lots, measured = wafers.ids["lot"].unique(), measured_table(wafers, self.scorer.model.profile)
        ever = history.predictions(lots, self.schema(wafers))
        past = ever.unique(KEY, keep="last", maintain_order=True)
        due = wafers.take(self._due(wafers, ever, past).to_numpy())
        issued, departure = self._stamped(due)

        known = history.measurements(lots, measured.schema)
        before = self._judge(past.join(known, KEY, how="left")).select(*KEY, was="reasons")
        known = latest_values(pl.concat([known, measured.filter(_keyed(wafers))]).lazy()).collect()
        redone = issued.filter(_keyed(due)).join(past, KEY, how="semi")
        earlier = pl.concat(
            [past.join(redone, KEY, how="anti", maintain_order="left"), redone.drop("row")]
        ).sort(KEY)
        earlier = self._judge(earlier.join(known, KEY, how="left", maintain_order="left"))
        earlier = earlier.with_columns(updated=True, row=UPDATED_ROWS + pl.int_range(pl.len()))
        changed = (
            earlier.join(before, KEY, maintain_order="left")
            .filter(pl.col("reasons") != pl.col("was"))
            .drop("was")
        )
        new = issued.join(redone, "row", how="anti", maintain_order="left").join(
            known, KEY, how="left", maintain_order="left"
        )
        new = self._judge(new).with_columns(updated=False)
        shown = pl.concat([new, changed], how="diagonal")
        every = pl.concat([new, earlier.join(shown, "lot", how="semi")], how="diagonal")
        return issued, departure, shown, every
