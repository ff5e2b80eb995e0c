"""All that is on record of a lot. The records' fields are public, as the keys of `lot --json`."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any

import numpy as np
import polars as pl

from hcm_monitor.alerts.records import Incident
from hcm_monitor.calibration.changes import revisions_of
from hcm_monitor.disposition.records import LogEntry, OpenLot
from hcm_monitor.disposition.words import open_lot
from hcm_monitor.history.latest import LOT_NUMBER, line_on, standing_wafers, with_lot_verdicts
from hcm_monitor.history.line_log import committed_at, log_of_lots
from hcm_monitor.history.line_state import book_on_record
from hcm_monitor.history.lot_search import LotOrWafer, Step, route_of
from hcm_monitor.history.runs import History, report_of
from hcm_monitor.profile import Profile
from hcm_monitor.profile.measurement import whole_spec
from hcm_monitor.scoring.state import WAFER_NUMBER, Entries, entries_of
from hcm_monitor.scoring.window import HAS_RESULT
from hcm_monitor.table.causes import CAUSES, Explanation, causes_in_words
from hcm_monitor.table.columns import OUT_AS_MEASURED, columns_of
from hcm_monitor.table.reasons import verdict_in_words

Row = dict[str, Any]  # of a table
DayOf = Callable[[int], str]  # a run
Value = float | str | None  # a number, a class, or neither


@dataclass(frozen=True, kw_only=True)
class Predicted:
    """One measurement of one wafer."""

    value: Value  # the mean of its sites
    lower: float | None  # the lowest end of any site's interval
    upper: float | None
    u: float | None
    risk: float | None  # of being out of spec
    sites: dict[str, Value]


@dataclass(frozen=True, kw_only=True)
class Prediction:
    run: int
    day: str
    is_revision: bool  # of the one before, on other wafers' results; or else the wafer was scored
    model: str
    time: datetime | None  # of the pass
    values: dict[str, Predicted]


@dataclass(frozen=True)
class Measured:
    value: Value
    sites: dict[str, Value]


@dataclass(frozen=True, kw_only=True)
class Result:
    """Every measurement that a wafer had after some run."""

    run: int
    day: str
    values: dict[str, Measured]


@dataclass(frozen=True, kw_only=True)
class WaferVerdict:
    run: int
    day: str
    status: str
    reasons: list[str]
    text: str


@dataclass(frozen=True, kw_only=True)
class WaferStory:
    """The first fields say how it stands. The lists are oldest first."""

    wafer: str
    status: str
    verdict: str
    risk: float | None
    predictions: list[Prediction]
    results: list[Result]
    verdicts: list[WaferVerdict]


@dataclass(frozen=True, kw_only=True)
class LotVerdict:
    run: int
    day: str
    action: str | None
    wafers: int
    flagged_wafers: int  # with those that could not be scored
    reasons: list[str]
    text: str
    report: str | None  # its path, if it is still there


@dataclass(frozen=True)
class Scale:
    """How to read a measurement's values."""

    unit: str
    usual_error: float


@dataclass(frozen=True, kw_only=True)
class Basis:
    """What was in force, and what was known, when a run gave the lot its last action."""

    run: int
    day: str
    models: list[str]  # that predicted its wafers
    calibrated_at: str | None
    calibrated_by: str
    specs: dict[str, str]  # by measurement
    wafers: int
    unmeasured_wafers: int
    highest_risk: float | None  # among those
    expected_out: float | None


@dataclass(frozen=True, kw_only=True)
class LotStory:
    lot: str
    wafer: str | None  # if only that one was asked for
    action: str  # now. The last lot with an id is stopped too if an earlier one is still open
    open: OpenLot | None
    decisions: list[LogEntry]
    scrapped: list[str]
    basis: Basis | None
    route: list[Step]
    verdicts: list[LotVerdict]
    incidents: list[Incident]
    causes: list[Explanation]  # the model's reasons, as last worked out
    wafers: list[WaferStory]
    waiting: list[str]  # wafers that have not reached their last step
    measurements: dict[str, Scale]
    is_partly_recorded: bool  # in runs that kept no route and no verdict


def stories_of(history: History, wanted: LotOrWafer, incidents: list[Incident]) -> Iterator[LotStory]:
    """Yield a story for each time that the lot's id was used, oldest first."""
    lot = pl.Series([wanted.lot])
    line = line_on(history, history.runs_with("lot", lot)[-1])
    profile = line.profile
    entries = entries_of(history, lot, profile, line.prediction_schema)
    whole_lots, verdicts = with_lot_verdicts(standing_wafers(entries, profile), history, profile)
    is_wanted = True if wanted.wafer is None else pl.col("wafer") == wanted.wafer
    wafers = whole_lots.filter(is_wanted)
    waiting = history.waiting().filter(is_wanted, lot=wanted.lot)
    route = route_of(history, profile, wanted)
    book = book_on_record(history, [wanted.lot])
    log = log_of_lots(history, lot)
    incidents = [incident for incident in incidents if wanted.lot in incident.lots]
    causes = history.of_lots("causes", lot, CAUSES)
    scales = {name: Scale(each.unit, line.noise[name]) for name, each in profile.measurements.items()}
    day_of = cache(lambda run: history.night(run).day)

    # Each use of the id has a number.
    first_runs = dict(whole_lots.group_by(LOT_NUMBER).agg(pl.col("run").min()).iter_rows())
    starts = dict(wafers.group_by(LOT_NUMBER, maintain_order=True).agg(pl.col("time").min()).iter_rows())
    starts = starts or {0: None}
    for use, start in starts.items():
        is_last = use == list(starts)[-1]
        is_own = pl.col(LOT_NUMBER) == use
        own = wafers.filter(is_own).sort("wafer")
        own_verdicts = verdicts.filter(is_own)
        record = book.record_of(wanted.lot, start)
        own_causes = causes.filter(
            pl.Series([_nearest_use(starts, time) == use for time in causes["time"]], dtype=pl.Boolean)
        )
        yield LotStory(
            lot=wanted.lot,
            wafer=wanted.wafer,
            action=book.action_of(wanted.lot) if is_last else record.action,
            open=open_lot(record, book.standing) if record.action != "none" else None,
            decisions=[entry for entry in log if _use_by_then(entry, first_runs, history) in (use, None)],
            scrapped=record.scrapped,
            basis=_basis(history, whole_lots.filter(is_own), entries, own_verdicts),
            route=[step for step in route if _nearest_use(starts, step.first_time or step.arrived) == use],
            verdicts=[_lot_verdict(row, history, day_of) for row in own_verdicts.to_dicts()],
            incidents=[incident for incident in incidents if _nearest_use(starts, incident.since) == use],
            causes=causes_in_words(own_causes.to_dicts(), profile, line.noise),
            wafers=[_wafer_story(wafer, entries, profile, day_of) for wafer in own.to_dicts()],
            waiting=waiting["wafer"].sort().to_list() if is_last else [],
            measurements=scales,
            is_partly_recorded=bool(history.runs_without_inputs.intersection(own["run"])),
        )


def _nearest_use(starts: dict[int, datetime | None], time: datetime | None) -> int:
    """Return the use of the lot's id that is nearest to a time on the line; the last, with no time."""
    distances = {use: abs(start - time) for use, start in starts.items() if start and time}
    return min(distances, key=distances.__getitem__) if distances else list(starts)[-1]


def _use_by_then(entry: LogEntry, first_runs: dict[int, int], history: History) -> int | None:
    """Return the latest use of the lot's id that was on record when the entry was made."""
    times = {use: committed_at(history, run) for use, run in first_runs.items()}
    begun = [use for use, time in times.items() if not time or not entry.time or time <= entry.time]
    return max(begun, key=first_runs.__getitem__, default=None)


def _basis(history: History, wafers: pl.DataFrame, entries: Entries, verdicts: pl.DataFrame) -> Basis | None:
    """Describe one lot as of the verdict with which its last action began."""
    if wafers.is_empty():
        return None
    action = pl.col("action")
    began = verdicts.filter(action.rle_id() == action.rle_id().max())["run"]
    run: int = max([*began.head(1), *wafers["run"]])  # a lot that spans runs is judged at its last wafer

    def as_then(rows: pl.DataFrame, column: str = "run") -> pl.DataFrame:
        own = rows.filter(pl.col(column) <= run).join(wafers, WAFER_NUMBER, how="semi", maintain_order="left")
        return own.unique(WAFER_NUMBER, keep="last", maintain_order=True)

    predictions = as_then(entries.predictions)
    models = pl.concat([predictions["model"], as_then(entries.revisions, "revised_in")["model"]])
    unmeasured = predictions.join(as_then(entries.measurements).filter(HAS_RESULT), WAFER_NUMBER, how="anti")
    risks = unmeasured.select(WAFER_NUMBER).join(as_then(entries.verdicts), WAFER_NUMBER)["risk"].drop_nulls()
    calibration = history.calibration(run)
    revision = revisions_of(calibration)[-1] if calibration else None
    measurements = calibration.profile.measurements if calibration else {}
    return Basis(
        run=run,
        day=history.night(run).day,
        models=models.unique(maintain_order=True).to_list(),
        calibrated_at=revision.at if revision else None,
        calibrated_by=revision.by if revision else "",
        specs={name: whole_spec(each) for name, each in measurements.items()},
        wafers=predictions.height,
        unmeasured_wafers=unmeasured.height,
        highest_risk=max(risks, default=None),
        expected_out=float(risks.sum()) if len(risks) else None,
    )


def _lot_verdict(row: Row, history: History, day_of: DayOf) -> LotVerdict:
    report = report_of(history, row["run"])
    status = "flagged" if row["reasons"] else "unflagged"
    return LotVerdict(
        run=row["run"],
        day=day_of(row["run"]),
        action=row["action"],
        wafers=row["wafers"],
        flagged_wafers=row["flagged_wafers"] + row["unscored_wafers"],
        reasons=row["reasons"],
        text=verdict_in_words(status, row["reasons"], row[OUT_AS_MEASURED] or [], None),
        report=str(report) if report else None,
    )


def _wafer_story(wafer: Row, entries: Entries, profile: Profile, day_of: DayOf) -> WaferStory:
    is_own = pl.col(WAFER_NUMBER) == wafer[WAFER_NUMBER]
    predictions = pl.concat([entries.predictions, entries.revisions]).filter(is_own)
    predictions = predictions.with_columns(run=pl.coalesce("revised_in", "run")).sort(
        "run", maintain_order=True
    )
    results = entries.measurements.filter(is_own)
    return WaferStory(
        wafer=wafer["wafer"],
        status=wafer["status"],
        verdict=verdict_in_words(wafer["status"], wafer["reasons"], wafer[OUT_AS_MEASURED], wafer["note"]),
        risk=wafer["risk"],
        predictions=[_prediction(row, profile, day_of) for row in predictions.to_dicts()],
        results=[_result(row, profile, day_of) for row in results.to_dicts()],
        verdicts=[_wafer_verdict(row, day_of) for row in entries.verdicts.filter(is_own).to_dicts()],
    )


def _prediction(row: Row, profile: Profile, day_of: DayOf) -> Prediction:
    values = {}
    for name in profile.measurements:
        columns = columns_of(profile, name)
        by_site = [row[column] for column in columns.pred]
        values[name] = Predicted(
            value=mean_of(by_site),
            lower=min(_numbers([row.get(column) for column in columns.lower]), default=None),
            upper=max(_numbers([row.get(column) for column in columns.upper]), default=None),
            u=row[columns.u],
            risk=row[columns.risk],
            sites=dict(zip(profile.targets(name), by_site, strict=True)),
        )
    return Prediction(
        run=row["run"],
        day=day_of(row["run"]),
        is_revision=row["revised_in"] is not None,
        model=row["model"],
        time=row["time"],
        values=values,
    )


def _result(row: Row, profile: Profile, day_of: DayOf) -> Result:
    values = {}
    for name in profile.measurements:
        by_site = [row[column] for column in columns_of(profile, name).measured]
        if (mean := mean_of(by_site)) is not None:
            values[name] = Measured(mean, dict(zip(profile.targets(name), by_site, strict=True)))
    return Result(run=row["run"], day=day_of(row["run"]), values=values)


def _wafer_verdict(row: Row, day_of: DayOf) -> WaferVerdict:
    run, status, reasons = row["run"], row["status"], row["reasons"]
    text = verdict_in_words(status, reasons, row[OUT_AS_MEASURED] or [], None)
    return WaferVerdict(run=run, day=day_of(run), status=status, reasons=reasons, text=text)


def mean_of(values: list[Value]) -> Value:
    """Return the mean of the numbers, or else the commonest class."""
    if numbers := _numbers(values):
        return float(np.mean(numbers))
    classes = [value for value in values if isinstance(value, str)]
    return max(sorted(set(classes)), key=classes.count, default=None)


def _numbers(values: list[Value]) -> list[float]:
    return [value for value in values if isinstance(value, float) and math.isfinite(value)]
