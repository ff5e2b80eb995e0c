"""What a step knows of its line: the state that the last one handed on, and the records of earlier lots."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property
from typing import Literal, Protocol

import numpy as np
import polars as pl

from hcm_monitor.alerts.observations import LastHeard
from hcm_monitor.alerts.records import Alert, Responses
from hcm_monitor.disposition.records import Decision, Standing
from hcm_monitor.model.encoding import Encoder
from hcm_monitor.profile import Profile
from hcm_monitor.scoring.escape_account import EscapeAccount
from hcm_monitor.stats import Bools
from hcm_monitor.table.columns import (
    OUT_AS_MEASURED,
    OUTLIERS,
    columns_of,
    measured_columns,
    measured_table,
    risk_columns,
)
from hcm_monitor.wafers import KEY, NO_INPUTS, Wafers, empty_part
from hcm_monitor.wafers.account import WAITING
from hcm_monitor.wafers.repeats import wafer_numbers

PASS = [*KEY, "time"]  # what identifies one trip of a wafer through the last step
RecordTable = Literal[
    "predictions",
    "revisions",
    "measurements",
    "verdicts",
    "lot_verdicts",
    "decisions",
    "lot_records",
    "causes",
]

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
PREDICTION_IDS = pl.Schema({name: VERDICTS[name] for name in (*PASS, "run")})


class Records(Protocol):
    """All that earlier steps have decided. It is too much to hold, so a step asks for the lots it needs."""

    @property
    def runs_without_inputs(self) -> frozenset[int]:
        """The runs of format 1, whose wafers cannot be recalled."""

    def of_lots(self, name: RecordTable, lots: pl.Series, schema: pl.Schema) -> pl.DataFrame:
        """Read some lots' rows, oldest first, in the columns of `schema` whatever each run's model had."""

    def decisions(self, after: int) -> list[Decision]:
        """Read the decisions that people have made since the one of that number."""

    def recall(self, ids: pl.DataFrame, profile: Profile) -> Wafers:
        """Read the latest pass of those of these wafers that are on record, with inputs and results."""


@dataclass(frozen=True, kw_only=True)
class LineState:
    lot_means: pl.DataFrame  # the window; see `alerts.lot_means`
    measured: pl.DataFrame  # its measured wafers; see `scoring.window`
    records: Records | None = None  # None without a history, when every wafer is new
    run: int = 0  # the number of the next one; 0 without a history
    clock: datetime | None = None
    clock_jump: timedelta | None = None  # its last, which a later run may undo
    stamp: str = ""  # of the model and calibration that scored last
    alerts: list[Alert] = field(default_factory=list)  # every incident so far, and the recent other alerts
    responses: Responses = field(default_factory=Responses)
    standing: Standing = field(default_factory=Standing)
    escapes: EscapeAccount = field(default_factory=EscapeAccount)
    last_heard: LastHeard = field(default_factory=LastHeard)
    waiting: pl.DataFrame = field(default_factory=WAITING.to_frame().clone)  # for their last step


def is_among(wafers: pl.DataFrame, key: list[str] = KEY) -> pl.Expr:
    return pl.struct(key).is_in(wafers.select(pl.struct(key)).to_series().implode())


def latest_inputs(
    ids: pl.DataFrame, parts: Iterable[Wafers], records: Records | None, profile: Profile
) -> list[Wafers]:
    """Take these wafers from a run's own parts, which may have more columns, or else from the records."""
    is_wanted = pl.col("logged") & is_among(ids)
    found = [wafers.where(is_wanted) for wafers in parts]
    rest = ids[:, KEY].join(pl.concat([ids[:0, KEY], *(each.ids[:, KEY] for each in found)]), KEY, how="anti")
    return [*found, records.recall(rest, profile)] if records and (rest.height or not found) else found


@dataclass(frozen=True, kw_only=True)
class Entries:
    """Everything that was ever recorded of some lots. Each table has WAFER_NUMBER, and is oldest first."""

    predictions: pl.DataFrame
    revisions: pl.DataFrame  # each with the `run` of the prediction that it revised
    verdicts: pl.DataFrame
    measurements: pl.DataFrame


def entries_of(records: Records, lots: pl.Series, profile: Profile, prediction_schema: pl.Schema) -> Entries:
    results = pl.Schema({**measurement_schema(profile), OUTLIERS: pl.List(pl.String)})
    verdicts = pl.Schema({**VERDICTS, **dict.fromkeys(risk_columns(profile), pl.Float64())})
    return Entries(**_numbered(_read(records, lots, prediction_schema, results, verdicts), profile))


class Ledger:
    """The records of some `lots`, beside a run's `wafers` of them. Every table has WAFER_NUMBER."""

    def __init__(
        self, records: Records, wafers: Wafers, lots: pl.Series, profile: Profile, schema: pl.Schema, run: int
    ) -> None:
        arrived = measured_table(wafers, profile).with_columns(wafers.ids["time"], wafers.ids["logged"])
        tables = _read(records, lots, schema, measurement_schema(profile), VERDICTS)
        tables = _numbered({"arrived": arrived} | tables, profile)
        arrived = tables.pop("arrived")
        entries = Entries(**tables)

        self.wafer_number = arrived[WAFER_NUMBER]  # of `wafers`
        self.predictions = entries.predictions
        self._revisions = entries.revisions
        self.last_predictions = entries.predictions.unique(WAFER_NUMBER, keep="last")
        self.verdicts = entries.verdicts.unique(WAFER_NUMBER, keep="last")
        self.measured_before = entries.measurements.unique(WAFER_NUMBER, keep="last")

        now = arrived.filter(has_sound_ids(wafers))
        is_of_format_1 = pl.col("run").is_in(records.runs_without_inputs)
        self._without_inputs = self.last_predictions.filter(is_of_format_1)
        if records.runs_without_inputs:
            now = self._with_recorded_results(now, entries.measurements.filter(is_of_format_1), profile)

        def as_recorded(rows: pl.DataFrame) -> pl.DataFrame:
            rows = rows.filter("logged").with_columns(run=pl.lit(run, pl.Int64))
            return rows.select(self.measured_before.columns)

        # The wafers whose results differ from the records', each with all of its values;
        now = as_recorded(now)
        self.changes = now.filter(_differs(rows_for(now, self.measured_before), profile))
        # and the rows with a faulty id, whose results the history cannot keep.
        self.unidentified = as_recorded(arrived.filter(~has_sound_ids(wafers)))

    @cached_property
    def standing(self) -> pl.DataFrame:
        return standing_of(self.predictions, self._revisions)

    @cached_property
    def measured_now(self) -> pl.DataFrame:
        return pl.concat([self.measured_before, self.changes]).unique(WAFER_NUMBER, keep="last")

    def lacks_inputs(self, numbers: pl.Series) -> pl.Series:
        """Say which wafers were last scored by a run of format 1, which kept no inputs."""
        return numbers.is_in(self._without_inputs[WAFER_NUMBER].implode())

    def _with_recorded_results(
        self, arrived: pl.DataFrame, recorded: pl.DataFrame, profile: Profile
    ) -> pl.DataFrame:
        """Fill in what only a run of format 1 knew, since wafers are made from the rows that a history kept.

        A late result of such a wafer looks unmatched, and its earlier results stand where the rows have none.
        """
        late = arrived.filter(~pl.col("logged")).drop("time")
        late = late.join(self._without_inputs[:, [WAFER_NUMBER, "time"]], WAFER_NUMBER)
        wafers = pl.concat([arrived.filter("logged"), late.with_columns(logged=True)], how="diagonal")
        wafers = wafers.unique(WAFER_NUMBER, keep="first", maintain_order=True)
        earlier = rows_for(wafers, recorded.unique(WAFER_NUMBER, keep="last"))
        is_same_pass = (earlier["time"] == wafers["time"]).fill_null(True)
        return wafers.with_columns(
            pl.col(column).fill_null(pl.when(is_same_pass).then(earlier[column]))
            for column in measured_columns(profile).values()
        )


def _read(
    records: Records, lots: pl.Series, predictions: pl.Schema, results: pl.Schema, verdicts: pl.Schema
) -> dict[str, pl.DataFrame]:
    return {
        "predictions": records.of_lots("predictions", lots, predictions),
        "revisions": records.of_lots("revisions", lots, predictions),
        "verdicts": records.of_lots("verdicts", lots, verdicts),
        "measurements": records.of_lots("measurements", lots, results),
    }


def _numbered(tables: dict[str, pl.DataFrame], profile: Profile) -> dict[str, pl.DataFrame]:
    """Give each wafer the same WAFER_NUMBER in all of the tables."""
    ids = pl.concat(table.select(PASS) for table in tables.values())
    numbers = wafer_numbers(ids, KEY, profile.route.ids_reused_after).alias(WAFER_NUMBER)
    numbered = {}
    for name, table in tables.items():
        numbered[name] = table.with_columns(numbers.head(table.height))
        numbers = numbers.slice(table.height)
    return numbered


def _differs(before: pl.DataFrame, profile: Profile) -> pl.Expr:
    """Test, row for row, for other results than `before`. Another pass counts even with the same values."""
    columns = list(measured_columns(profile).values())
    has_other_values = pl.any_horizontal(pl.col(column).ne_missing(before[column]) for column in columns)
    is_other_pass = (pl.col("time") != before["time"]).fill_null(False)
    return has_other_values | (is_other_pass & pl.any_horizontal(pl.col(columns).is_not_null()))


def rows_for(wafers: pl.DataFrame, table: pl.DataFrame, key: str | list[str] = WAFER_NUMBER) -> pl.DataFrame:
    """Look up each wafer's row of `table`, in the order of `wafers` and with nulls where it has none."""
    return wafers.select(key).join(table, key, how="left", maintain_order="left")


def standing_of(predictions: pl.DataFrame, revisions: pl.DataFrame) -> pl.DataFrame:
    """Give each wafer's last prediction, as it was last revised."""
    last = predictions.unique(WAFER_NUMBER, keep="last", maintain_order=True)
    revised = revisions.join(last, [WAFER_NUMBER, "run"], how="semi", maintain_order="left")
    return pl.concat([last, revised]).unique(WAFER_NUMBER, keep="last", maintain_order=True)


def measurement_schema(profile: Profile) -> pl.Schema:
    """Give the columns of the records' measurements. `time` is that of the pass which was measured."""
    measured = measured_table(empty_part(profile).load(), profile).schema
    return pl.Schema({**measured, "time": VERDICTS["time"], "run": VERDICTS["run"]})


def new_readings(now: pl.DataFrame, known: Sequence[pl.DataFrame], profile: Profile) -> dict[str, Bools]:
    """Find, by measurement and as (wafers, sites), the readings that no `known` table has, row for row.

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
    """Find, by measurement, the wafers that have any such reading."""
    return {name: np.asarray(sites.any(1)) for name, sites in new_readings(now, [before], profile).items()}


def has_sound_ids(wafers: Wafers) -> pl.Series:
    """Say whether lot and wafer identify each row. Every problem but a lack of inputs is with the ids."""
    problem = wafers.ids["problem"]
    return problem.is_null() | problem.eq_missing(NO_INPUTS)


def fingerprint_of(wafers: Wafers, encoder: Encoder) -> pl.Series:
    """Hash each wafer's inputs, alike in every release, which polars' own hash does not promise."""
    values = np.hstack([wafers.numbers(encoder.inputs), encoder.levels(wafers)])
    finite = np.nan_to_num(values.clip(-1e38, 1e38), nan=3e38)  # within float32, and a gap unlike any reading
    bits = finite.astype(np.float32).view(np.uint32).astype(np.uint64)
    weights = np.cumprod(np.full(bits.shape[1], _MIXER, dtype=np.uint64))
    return pl.Series((bits @ weights).view(np.int64))
