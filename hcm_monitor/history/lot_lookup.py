"""A lot's route, verdicts, incidents and wafers, put together.

On what a lot's last action rests, as an auditor asks it.
"""

from collections.abc import Iterator
from datetime import datetime
from functools import cache

import polars as pl

from hcm_monitor.alerts.records import Incident
from hcm_monitor.calibration.changes import revisions_of
from hcm_monitor.disposition.records import LogEntry
from hcm_monitor.disposition.words import open_lot
from hcm_monitor.history.latest import LIFE, line_on, standing_wafers, with_lot_verdicts
from hcm_monitor.history.line_log import committed_at, log_of_lot
from hcm_monitor.history.lot_record import Basis, DayOf, LotStory, LotVerdict, Scale, wafer_stories
from hcm_monitor.history.lot_search import Wanted, route_of
from hcm_monitor.history.open_lots import StoredRecords, book_on_record
from hcm_monitor.history.runs import History, report_of
from hcm_monitor.profile.words import whole_spec
from hcm_monitor.scoring.ledger import WAFER_NUMBER, Entries, entries_of
from hcm_monitor.scoring.window import HAS_RESULT
from hcm_monitor.table.columns import OUT_AS_MEASURED
from hcm_monitor.table.reasons import verdict_in_words


def basis_of(
    history: History, wafers: pl.DataFrame, entries: Entries, verdicts: pl.DataFrame
) -> Basis | None:
    """As of the verdict with which its last action began. `wafers` and `verdicts` are those of one lot."""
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
    measurements = line_on(history, run).profile.measurements if calibration else {}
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


def stories_of(history: History, wanted: Wanted, incidents: list[Incident]) -> Iterator[LotStory]:
    """One for each time that the lot's id was used, oldest first."""
    lot = pl.Series([wanted.lot])
    runs = history.runs_with("lot", lot)
    line = line_on(history, runs[-1])
    profile = line.profile
    entries = entries_of(StoredRecords(history), lot, profile, line.prediction_schema)
    wafers, verdicts = with_lot_verdicts(standing_wafers(entries, profile), history, profile)
    waiting = history.waiting().filter(lot=wanted.lot)
    whole_lots = wafers
    if wanted.wafer is not None:
        wafers = wafers.filter(wafer=wanted.wafer)
        waiting = waiting.filter(wafer=wanted.wafer)
    route = route_of(history, profile, wanted)
    starts = dict(wafers.group_by(LIFE, maintain_order=True).agg(pl.col("time").min()).iter_rows())
    starts = starts or {0: None}
    day_of = cache(lambda run: history.night(run).day)

    book = book_on_record(history, [wanted.lot])
    log = log_of_lot(history, wanted.lot)
    first_runs = dict(whole_lots.group_by(LIFE).agg(pl.col("run").min()).iter_rows())

    for life in starts:
        is_own = pl.col(LIFE) == life
        own = wafers.filter(is_own)
        record = book.record_of(wanted.lot, starts[life])
        yield LotStory(
            lot=wanted.lot,
            wafer=wanted.wafer,
            action=book.action_of(wanted.lot) if life == list(starts)[-1] else record.action,
            open=open_lot(record, book.standing) if record.action != "none" else None,
            decisions=[entry for entry in log if _life_of(entry, first_runs, history) in (life, None)],
            scrapped=record.scrapped,
            basis=basis_of(history, whole_lots.filter(is_own), entries, verdicts.filter(is_own)),
            route=[step for step in route if _nearest(starts, step.first_time or step.arrived) == life],
            verdicts=list(_verdicts(verdicts.filter(is_own), history, day_of)),
            incidents=[
                incident
                for incident in incidents
                if wanted.lot in incident.lots and _nearest(starts, incident.since) == life
            ],
            wafers=list(wafer_stories(own, entries, profile, day_of)),
            waiting=waiting["wafer"].sort().to_list() if _nearest(starts, None) == life else [],
            measurements={
                name: Scale(unit=measurement.unit, usual_error=line.noise[name])
                for name, measurement in profile.measurements.items()
            },
            is_partly_recorded=bool(history.runs_without_inputs.intersection(own["run"])),
        )


def _nearest(starts: dict[int, datetime | None], time: datetime | None) -> int:
    """The use of the id to which something belongs; the last, if it has no time."""
    distances = {life: abs(start - time) for life, start in starts.items() if start and time}
    return min(distances, key=distances.__getitem__) if distances else list(starts)[-1]


def _life_of(entry: LogEntry, first_runs: dict[int, int], history: History) -> int | None:
    """The latest use of the id that was on record by then."""
    times = {life: committed_at(history, run) for life, run in first_runs.items()}
    begun = [life for life, time in times.items() if not time or not entry.time or time <= entry.time]
    return max(begun, key=first_runs.__getitem__, default=None)


def _verdicts(rows: pl.DataFrame, history: History, day_of: DayOf) -> Iterator[LotVerdict]:
    for row in rows.iter_rows(named=True):
        report = report_of(history, row["run"])
        status = "flagged" if row["reasons"] else "unflagged"
        yield LotVerdict(
            run=row["run"],
            day=day_of(row["run"]),
            action=row["action"],
            wafers=row["wafers"],
            flagged_wafers=row["flagged_wafers"] + row["unscored_wafers"],
            reasons=row["reasons"],
            text=verdict_in_words(status, row["reasons"], row[OUT_AS_MEASURED] or [], None),
            report=str(report) if report else None,
        )
