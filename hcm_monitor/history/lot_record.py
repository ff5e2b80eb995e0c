"""All that is known of a lot. The fields' names are public, as the keys of `lot --json`.

Each wafer's rows in the history, as records.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import polars as pl

from hcm_monitor.alerts.records import Incident
from hcm_monitor.disposition.records import LogEntry, OpenLot
from hcm_monitor.history.lot_search import Step
from hcm_monitor.profile import Profile
from hcm_monitor.scoring.ledger import WAFER_NUMBER, Entries
from hcm_monitor.table.columns import OUT_AS_MEASURED, columns_of
from hcm_monitor.table.reasons import verdict_in_words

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


@dataclass(frozen=True, kw_only=True)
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
    wafers: list[WaferStory]
    waiting: list[str]  # wafers that have not reached their last step
    measurements: dict[str, Scale]
    is_partly_recorded: bool  # in runs that kept no route and no verdict


DayOf = Callable[[int], str]  # a run


def wafer_stories(
    wafers: pl.DataFrame, entries: Entries, profile: Profile, day_of: DayOf
) -> Iterator[WaferStory]:
    """`wafers` is as they stand."""
    issued = pl.concat([entries.predictions, entries.revisions])
    issued = issued.with_columns(night=pl.coalesce("revised_in", "run")).sort("night", maintain_order=True)
    for wafer in wafers.sort("wafer").iter_rows(named=True):
        is_own = pl.col(WAFER_NUMBER) == wafer[WAFER_NUMBER]
        yield WaferStory(
            wafer=wafer["wafer"],
            status=wafer["status"],
            verdict=verdict_in_words(
                wafer["status"], wafer["reasons"], wafer[OUT_AS_MEASURED], wafer["note"]
            ),
            risk=wafer["risk"],
            predictions=list(_predictions(issued.filter(is_own), profile, day_of)),
            results=list(_results(entries.measurements.filter(is_own), profile, day_of)),
            verdicts=list(_verdicts(entries.verdicts.filter(is_own), day_of)),
        )


def _predictions(rows: pl.DataFrame, profile: Profile, day_of: DayOf) -> Iterator[Prediction]:
    for row in rows.iter_rows(named=True):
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
        yield Prediction(
            run=row["night"],
            day=day_of(row["night"]),
            is_revision=row["revised_in"] is not None,
            model=row["model"],
            time=row["time"],
            values=values,
        )


def _results(rows: pl.DataFrame, profile: Profile, day_of: DayOf) -> Iterator[Result]:
    for row in rows.iter_rows(named=True):
        values = {}
        for name in profile.measurements:
            by_site = [row[column] for column in columns_of(profile, name).measured]
            if mean_of(by_site) is not None:
                sites = dict(zip(profile.targets(name), by_site, strict=True))
                values[name] = Measured(mean_of(by_site), sites)
        yield Result(run=row["run"], day=day_of(row["run"]), values=values)


def _verdicts(rows: pl.DataFrame, day_of: DayOf) -> Iterator[WaferVerdict]:
    for run, status, reasons, out in rows.select("run", "status", "reasons", OUT_AS_MEASURED).iter_rows():
        text = verdict_in_words(status, reasons, out or [], None)
        yield WaferVerdict(run=run, day=day_of(run), status=status, reasons=reasons, text=text)


def _numbers(values: list[Value]) -> list[float]:
    return [value for value in values if isinstance(value, float) and math.isfinite(value)]


def mean_of(values: list[Value]) -> Value:
    """Of classes, the commonest."""
    if numbers := _numbers(values):
        return float(np.mean(numbers))
    classes = [value for value in values if isinstance(value, str)]
    return max(sorted(set(classes)), key=classes.count, default=None)
