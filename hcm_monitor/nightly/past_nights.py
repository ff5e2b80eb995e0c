"""The nights of a history: what each came to, and where its report is."""

import os
from collections import defaultdict
from datetime import datetime
from pathlib import Path

import polars as pl

from hcm_monitor.history.ledger import PREDICTION_IDS
from hcm_monitor.history.night_records import NightRecord
from hcm_monitor.history.runs import VERDICTS, History
from hcm_monitor.model.facts import Period
from hcm_monitor.nightly.run_folder import RunFolder
from hcm_monitor.nightly.summary import EarlierReport, RunSummary, summary_in
from hcm_monitor.profile import Profile
from hcm_monitor.storage.tables import scan_parquet

_MOST_LOTS = 300  # the most urgent: a report lists no more


def night_record(run: int, summary: RunSummary, clock: datetime | None) -> NightRecord:
    doubts = [summary.blind_spots, summary.ongoing_shifts, summary.health.findings, summary.warnings]
    doubts += [summary.logs.incomplete, summary.logs.absent]
    on_line = (clock or summary.period.last) if summary.counts.wafers else None
    return NightRecord(
        run=run,
        day=str(on_line or datetime.fromisoformat(summary.created_at).astimezone())[:10],
        scored_at=summary.created_at,
        first_wafer=summary.period.first,
        model=summary.model.id,
        wafers=summary.counts.wafers,
        outcome=summary.outcome,
        verdict=summary.verdict,
        health=summary.health.verdict,
        blind_spots=len(summary.blind_spots),
        is_in_doubt=any(doubts),
    )


def night_of(history: History, run: int) -> NightRecord:
    """Format 1 kept no record, so there it is from the run folder, or else from the predictions."""
    if night := history.night(run):
        return night
    if summary := summary_of(history, run):
        return night_record(run, summary, None)
    schema = pl.Schema({**PREDICTION_IDS, "model": pl.String(), "issued_at": pl.Datetime("us", "UTC")})
    issued = history.of_runs("predictions", [run], schema).collect()
    period = Period.of(issued.lazy())
    scored_at = issued["issued_at"].dt.to_string("%Y-%m-%dT%H:%M:%S+00:00").first()
    return NightRecord(
        run=run,
        day=str(period.last or scored_at or "")[:10],
        scored_at=str(scored_at or ""),
        first_wafer=period.first,
        model=str(issued["model"].first() or ""),
        wafers=issued.height,
    )


def summary_of(history: History, run: int) -> RunSummary | None:
    """None if its run folder is gone, or is now another run's."""
    folder = history.run_folders.get(run)
    summary = summary_in(RunFolder(Path(folder))) if folder else None
    return summary if summary and summary.history_run == run else None


def report_of(history: History, run: int) -> Path | None:
    if summary_of(history, run) is None:
        return None
    report = RunFolder(Path(history.run_folders[run])).report
    return report if report.is_file() else None


def earlier_reports(
    history: History, tonight: RunFolder, place: Path, profile: Profile
) -> list[EarlierReport]:
    """For the lots of tonight that earlier nights had too. `place` is where tonight's folder will be."""
    lots = scan_parquet(tonight.lots).select("lot", "first_time").head(_MOST_LOTS).collect()
    scored = history.of_lots("predictions", lots["lot"], PREDICTION_IDS).with_columns(flagged=False)
    verdicts = history.of_lots("verdicts", lots["lot"], VERDICTS).filter(pl.col("status") != "unflagged")
    told = pl.concat([scored, verdicts.select(*PREDICTION_IDS, flagged=True)]).join(lots, "lot")
    is_same_lot = pl.col("time") > pl.col("first_time") - profile.route.ids_reused_after
    run = pl.coalesce(pl.col("run").filter("flagged").max(), pl.col("run").min())
    runs = told.filter(is_same_lot.fill_null(True)).group_by("lot").agg(run)

    lots_by_run = defaultdict(list)
    for lot, number in runs.sort("run", "lot").iter_rows():
        lots_by_run[number].append(lot)
    return [
        EarlierReport(
            run=number, day=night_of(history, number).day, report=_way_to(history, number, place), lots=own
        )
        for number, own in lots_by_run.items()
    ]


def _way_to(history: History, run: int, place: Path) -> str | None:
    report = report_of(history, run)
    if report is None or report.parent == place or report.anchor != place.anchor:
        return None
    return Path(os.path.relpath(report, place)).as_posix()
