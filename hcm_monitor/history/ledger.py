"""What the history holds on the lots of some wafers, beside what those wafers say tonight."""

from dataclasses import dataclass

import polars as pl

from hcm_monitor.history.runs import VERDICTS, History
from hcm_monitor.logs import KEY, NO_INPUTS, Wafers, empty_part
from hcm_monitor.logs.shapes.lives import wafer_numbers
from hcm_monitor.profile import Profile
from hcm_monitor.table.columns import WILD, measured_columns, measured_table

WHICH = "(which)"  # a number for each wafer, which tells apart two that had the same ids
PREDICTION_IDS = pl.Schema({name: VERDICTS[name] for name in (*KEY, "time", "run")})


@dataclass(frozen=True, kw_only=True)
class Ledger:
    """Every table has WHICH."""

    which: pl.Series  # of tonight's wafers
    predictions: pl.DataFrame  # all that were ever issued, oldest first
    revisions: pl.DataFrame  # oldest first, each with the `run` of the prediction that it revised
    verdicts: pl.DataFrame  # each wafer's last
    measured_before: pl.DataFrame  # one row per wafer
    changes: pl.DataFrame  # the wafers whose measurements differ tonight, each with all of its values

    @property
    def standing(self) -> pl.DataFrame:
        return standing_of(self.predictions, self.revisions)

    @property
    def measured_now(self) -> pl.DataFrame:
        return pl.concat([self.measured_before, self.changes]).unique(WHICH, keep="last")


@dataclass(frozen=True, kw_only=True)
class Entries:
    """Everything that was ever recorded of some lots. Each table has WHICH, and is oldest first."""

    predictions: pl.DataFrame
    revisions: pl.DataFrame
    verdicts: pl.DataFrame
    measurements: pl.DataFrame


def standing_of(predictions: pl.DataFrame, revisions: pl.DataFrame) -> pl.DataFrame:
    """Each wafer's last prediction, as it was last revised."""
    last = predictions.unique(WHICH, keep="last", maintain_order=True)
    revised = revisions.join(last, [WHICH, "run"], how="semi", maintain_order="left")
    return pl.concat([last, revised]).unique(WHICH, keep="last", maintain_order=True)


def measurement_schema(profile: Profile) -> pl.Schema:
    """`time` is that of the pass which was measured."""
    measured = measured_table(empty_part(profile).load(), profile).schema
    return pl.Schema({**measured, "time": VERDICTS["time"], "run": VERDICTS["run"]})


def has_sound_ids(wafers: Wafers) -> pl.Series:
    """Whether lot and wafer identify each row. Every problem but a lack of inputs is with the ids."""
    problem = wafers.ids["problem"]
    return problem.is_null() | problem.eq_missing(NO_INPUTS)


def last_measurements(rows: pl.LazyFrame, history: History) -> pl.LazyFrame:
    """Whole rows, oldest first. Format 1 wrote only what had changed, so its rows are merged into one."""
    merged = rows.filter(history.is_format_1).group_by(KEY).agg(pl.all().drop_nulls().last())
    return pl.concat([merged, rows.filter(~history.is_format_1)])


def look_up(
    history: History, wafers: Wafers, profile: Profile, prediction_schema: pl.Schema, lots: pl.Series
) -> Ledger:
    """`lots` has those of `wafers`, and may have more."""
    arrived = measured_table(wafers, profile).with_columns(wafers.ids["time"], wafers.ids["logged"])
    tables = [arrived, *_read(history, lots, prediction_schema, measurement_schema(profile))]
    arrived, predictions, revisions, verdicts, recorded = _numbered(tables, profile)
    before = recorded.unique(WHICH, keep="last")
    sound = arrived.filter(has_sound_ids(wafers))
    tonight = _with_format_1(sound, predictions, recorded, history, profile)
    tonight = tonight.with_columns(run=pl.lit(history.next_run, pl.Int64)).select(before.columns)
    return Ledger(
        which=arrived[WHICH],
        predictions=predictions,
        revisions=revisions,
        verdicts=verdicts.unique(WHICH, keep="last"),
        measured_before=before,
        changes=tonight.filter(_differs(tonight, before, profile)),
    )


def entries_of(history: History, lots: pl.Series, profile: Profile, prediction_schema: pl.Schema) -> Entries:
    results = pl.Schema({**measurement_schema(profile), WILD: pl.List(pl.String)})
    tables = _numbered(_read(history, lots, prediction_schema, results), profile)
    predictions, revisions, verdicts, measurements = tables
    return Entries(predictions=predictions, revisions=revisions, verdicts=verdicts, measurements=measurements)


def _read(
    history: History, lots: pl.Series, prediction_schema: pl.Schema, result_schema: pl.Schema
) -> list[pl.DataFrame]:
    """Predictions, revisions, verdicts and measurements."""
    predictions = history.of_lots("predictions", lots, prediction_schema)
    return [
        predictions,
        history.of_lots("revisions", lots, prediction_schema),
        history.of_lots("verdicts", lots, VERDICTS),
        _recorded_measurements(history, lots, result_schema, predictions),
    ]


def _recorded_measurements(
    history: History, lots: pl.Series, schema: pl.Schema, predictions: pl.DataFrame
) -> pl.DataFrame:
    rows = history.of_lots("measurements", lots, schema)
    if not history.format_1_runs:
        return rows
    rows = last_measurements(rows.lazy(), history).collect()
    passes = predictions.filter(history.is_format_1).unique(KEY, keep="last").select(*KEY, "time")
    pass_time = rows.select(KEY).join(passes, KEY, how="left", maintain_order="left")["time"]
    return rows.with_columns(time=pl.when(history.is_format_1).then(pass_time).otherwise("time"))


def _numbered(tables: list[pl.DataFrame], profile: Profile) -> list[pl.DataFrame]:
    ids = pl.concat(table.select(*KEY, "time") for table in tables)
    numbers = wafer_numbers(ids, KEY, profile.route.ids_reused_after).alias(WHICH)
    numbered = []
    for table in tables:
        numbered.append(table.with_columns(numbers.head(table.height)))
        numbers = numbers.slice(table.height)
    return numbered


def _with_format_1(
    arrived: pl.DataFrame,
    predictions: pl.DataFrame,
    recorded: pl.DataFrame,
    history: History,
    profile: Profile,
) -> pl.DataFrame:
    """The measurements of tonight's wafers. They are made from facts, and so are whole, with two exceptions.

    A wafer that format 1 scored has no facts if its files are gone, so its late result looks unmatched.
    And what format 1 recorded of a pass stands where the facts say nothing.
    """
    logged = arrived.filter("logged")
    if not history.format_1_runs:
        return logged
    old_wafers = predictions.unique(WHICH, keep="last").filter(history.is_format_1).select(WHICH, "time")
    late = arrived.filter(~pl.col("logged")).drop("time").join(old_wafers, WHICH)
    wafers = pl.concat([logged, late], how="diagonal").unique(WHICH, keep="first", maintain_order=True)

    old_values = recorded.filter(history.is_format_1).unique(WHICH, keep="last")
    old_values = wafers.select(WHICH).join(old_values, WHICH, how="left", maintain_order="left")
    is_same_pass = (old_values["time"] == wafers["time"]).fill_null(True)
    return wafers.with_columns(
        pl.col(column).fill_null(pl.when(is_same_pass).then(old_values[column]))
        for column in measured_columns(profile).values()
    )


def _differs(tonight: pl.DataFrame, before: pl.DataFrame, profile: Profile) -> pl.Expr:
    """A pass with the same values as the one before it is still news."""
    before = tonight.select(WHICH).join(before, WHICH, how="left", maintain_order="left")
    columns = list(measured_columns(profile).values())
    has_other_values = pl.any_horizontal(pl.col(column).ne_missing(before[column]) for column in columns)
    is_other_pass = (pl.col("time") != before["time"]).fill_null(False)
    return has_other_values | (is_other_pass & pl.any_horizontal(pl.col(columns).is_not_null()))
