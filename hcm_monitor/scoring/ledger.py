"""What is on record of the lots of some wafers, beside what those wafers say now."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.model.encoding import Encoder
from hcm_monitor.profile import Profile
from hcm_monitor.scoring.state import Records, RecordTable
from hcm_monitor.stats import Bools
from hcm_monitor.table.columns import OUT_AS_MEASURED, OUTLIERS, columns_of, measured_columns, measured_table
from hcm_monitor.wafers import KEY, NO_INPUTS, Wafers, empty_part
from hcm_monitor.wafers.repeats import wafer_numbers

WAFER_NUMBER = "(which)"  # a number for each wafer, which tells apart two that had the same ids
_MIXER = 0x9E3779B97F4A7C15  # 2⁶⁴ over the golden ratio, whose powers spread bits well
VERDICTS = pl.Schema(
    {
        "lot": pl.String(),
        "wafer": pl.String(),
        "time": pl.Datetime("us"),
        "status": pl.String(),
        "reasons": pl.List(pl.String),
        "severity": pl.Float64(),
        "updated": pl.Boolean(),
        "risk": pl.Float64(),
        OUT_AS_MEASURED: pl.List(pl.String),
        "run": pl.Int64(),
    }
)
PREDICTION_IDS = pl.Schema({name: VERDICTS[name] for name in (*KEY, "time", "run")})


@dataclass(frozen=True, kw_only=True)
class Ledger:
    """Every table has WAFER_NUMBER."""

    wafer_number: pl.Series  # of the run's wafers
    predictions: pl.DataFrame  # all that were ever issued, oldest first
    revisions: pl.DataFrame  # oldest first, each with the `run` of the prediction that it revised
    verdicts: pl.DataFrame  # each wafer's last
    measured_before: pl.DataFrame  # one row per wafer
    without_inputs: pl.DataFrame  # the last predictions that come from a run which kept no inputs
    changes: pl.DataFrame  # the wafers whose measurements differ now, each with all of its values
    unidentified: pl.DataFrame  # likewise, of rows with a faulty id, which the history cannot keep

    @property
    def standing(self) -> pl.DataFrame:
        return standing_of(self.predictions, self.revisions)

    @property
    def measured_now(self) -> pl.DataFrame:
        return pl.concat([self.measured_before, self.changes]).unique(WAFER_NUMBER, keep="last")


@dataclass(frozen=True, kw_only=True)
class Entries:
    """Everything that was ever recorded of some lots. Each table has WAFER_NUMBER, and is oldest first."""

    predictions: pl.DataFrame
    revisions: pl.DataFrame
    verdicts: pl.DataFrame
    measurements: pl.DataFrame


def standing_of(predictions: pl.DataFrame, revisions: pl.DataFrame) -> pl.DataFrame:
    """Each wafer's last prediction, as it was last revised."""
    last = predictions.unique(WAFER_NUMBER, keep="last", maintain_order=True)
    revised = revisions.join(last, [WAFER_NUMBER, "run"], how="semi", maintain_order="left")
    return pl.concat([last, revised]).unique(WAFER_NUMBER, keep="last", maintain_order=True)


def measurement_schema(profile: Profile) -> pl.Schema:
    """`time` is that of the pass which was measured."""
    measured = measured_table(empty_part(profile).load(), profile).schema
    return pl.Schema({**measured, "time": VERDICTS["time"], "run": VERDICTS["run"]})


def new_readings(now: pl.DataFrame, known: Sequence[pl.DataFrame], profile: Profile) -> dict[str, Bools]:
    """By measurement, (wafers, sites): the readings that none of the `known` tables has, row for row.

    The same reading on a later pass is not new: most often it is the old one, whose log row came again.
    """

    def is_new(site: str) -> pl.Expr:
        differs = (pl.col(site).ne_missing(table[site]) for table in known)
        return pl.all_horizontal(pl.col(site).is_not_null(), *differs).alias(site)

    return {
        name: now.select(map(is_new, columns_of(profile, name).measured)).to_numpy(writable=True)
        for name in profile.measurements
    }


def new_results(now: pl.DataFrame, before: pl.DataFrame, profile: Profile) -> dict[str, Bools]:
    """By measurement, the wafers that have any such reading."""
    return {name: np.asarray(sites.any(1)) for name, sites in new_readings(now, [before], profile).items()}


def has_sound_ids(wafers: Wafers) -> pl.Series:
    """Whether lot and wafer identify each row. Every problem but a lack of inputs is with the ids."""
    problem = wafers.ids["problem"]
    return problem.is_null() | problem.eq_missing(NO_INPUTS)


def fingerprint_of(wafers: Wafers, encoder: Encoder) -> pl.Series:
    """Of a wafer's inputs; the same in every release, which polars' own hash is not."""
    values = np.hstack([wafers.numbers(encoder.inputs), encoder.levels(wafers)])
    finite = np.nan_to_num(values.clip(-1e38, 1e38), nan=3e38)  # within float32, and a gap unlike any reading
    bits = finite.astype(np.float32).view(np.uint32).astype(np.uint64)
    weights = np.cumprod(np.full(bits.shape[1], _MIXER, dtype=np.uint64))
    return pl.Series((bits @ weights).view(np.int64))


def look_up(
    records: Records,
    wafers: Wafers,
    lots: pl.Series,
    profile: Profile,
    prediction_schema: pl.Schema,
    run: int,
) -> Ledger:
    """`lots` has those of `wafers`, and may have more."""
    arrived = measured_table(wafers, profile).with_columns(wafers.ids["time"], wafers.ids["logged"])
    tables = [arrived, *_read(records, lots, prediction_schema, measurement_schema(profile))]
    arrived, predictions, revisions, verdicts, recorded = _numbered(tables, profile)

    lacks_inputs = pl.col("run").is_in(records.runs_without_inputs)
    without_inputs = predictions.unique(WAFER_NUMBER, keep="last").filter(lacks_inputs)
    now = arrived.filter(has_sound_ids(wafers))
    if records.runs_without_inputs:
        now = _with_recorded_results(now, without_inputs, recorded.filter(lacks_inputs), profile)
    before = recorded.unique(WAFER_NUMBER, keep="last")
    now, unidentified = (
        rows.filter("logged").with_columns(run=pl.lit(run, pl.Int64)).select(before.columns)
        for rows in (now, arrived.filter(~has_sound_ids(wafers)))
    )
    return Ledger(
        wafer_number=arrived[WAFER_NUMBER],
        predictions=predictions,
        revisions=revisions,
        verdicts=verdicts.unique(WAFER_NUMBER, keep="last"),
        measured_before=before,
        without_inputs=without_inputs,
        changes=now.filter(_differs(now, before, profile)),
        unidentified=unidentified,
    )


def entries_of(records: Records, lots: pl.Series, profile: Profile, prediction_schema: pl.Schema) -> Entries:
    results = pl.Schema({**measurement_schema(profile), OUTLIERS: pl.List(pl.String)})
    tables = _numbered(_read(records, lots, prediction_schema, results), profile)
    predictions, revisions, verdicts, measurements = tables
    return Entries(predictions=predictions, revisions=revisions, verdicts=verdicts, measurements=measurements)


def _read(
    records: Records, lots: pl.Series, predictions: pl.Schema, results: pl.Schema
) -> list[pl.DataFrame]:
    schemas: dict[RecordTable, pl.Schema] = {
        "predictions": predictions,
        "revisions": predictions,
        "verdicts": VERDICTS,
        "measurements": results,
    }
    return [records.of_lots(name, lots, schema) for name, schema in schemas.items()]


def _numbered(tables: list[pl.DataFrame], profile: Profile) -> list[pl.DataFrame]:
    ids = pl.concat(table.select(*KEY, "time") for table in tables)
    numbers = wafer_numbers(ids, KEY, profile.route.ids_reused_after).alias(WAFER_NUMBER)
    numbered = []
    for table in tables:
        numbered.append(table.with_columns(numbers.head(table.height)))
        numbers = numbers.slice(table.height)
    return numbered


def _with_recorded_results(
    arrived: pl.DataFrame, without_inputs: pl.DataFrame, recorded: pl.DataFrame, profile: Profile
) -> pl.DataFrame:
    """Wafers are made from the rows that a history has kept, and so lack what a run with no inputs knew.

    A late result of such a wafer looks unmatched, and its earlier results stand where the rows say nothing.
    """
    late = (
        arrived.filter(~pl.col("logged"))
        .drop("time")
        .join(without_inputs[:, [WAFER_NUMBER, "time"]], WAFER_NUMBER)
    )
    wafers = pl.concat([arrived.filter("logged"), late.with_columns(logged=True)], how="diagonal")
    wafers = wafers.unique(WAFER_NUMBER, keep="first", maintain_order=True)
    earlier = wafers.select(WAFER_NUMBER).join(
        recorded.unique(WAFER_NUMBER, keep="last"), WAFER_NUMBER, "left", maintain_order="left"
    )
    is_same_pass = (earlier["time"] == wafers["time"]).fill_null(True)
    return wafers.with_columns(
        pl.col(column).fill_null(pl.when(is_same_pass).then(earlier[column]))
        for column in measured_columns(profile).values()
    )


def _differs(now: pl.DataFrame, before: pl.DataFrame, profile: Profile) -> pl.Expr:
    """A pass with the same values as the one before it is still news."""
    before = now.select(WAFER_NUMBER).join(before, WAFER_NUMBER, how="left", maintain_order="left")
    columns = list(measured_columns(profile).values())
    has_other_values = pl.any_horizontal(pl.col(column).ne_missing(before[column]) for column in columns)
    is_other_pass = (pl.col("time") != before["time"]).fill_null(False)
    return has_other_values | (is_other_pass & pl.any_horizontal(pl.col(columns).is_not_null()))
