"""Where the reports of a history's runs are."""

import os
from collections import defaultdict
from pathlib import Path

import polars as pl

from hcm_monitor.history.runs import History
from hcm_monitor.profile import Profile
from hcm_monitor.run_folder.summary import EarlierReport, history_run_of
from hcm_monitor.run_folder.tables import RunFolder
from hcm_monitor.scoring.ledger import PREDICTION_IDS, VERDICTS

_MOST_LOTS = 300  # the most urgent: a report lists no more


def report_of(history: History, run: int) -> Path | None:
    """None if its run folder is gone, or is now another run's."""
    out = history.record(run).out
    folder = RunFolder(Path(out)) if out else None
    return folder.report if folder and history_run_of(folder) == run and folder.report.is_file() else None


def earlier_reports(
    history: History, lots: pl.DataFrame, place: Path, profile: Profile
) -> list[EarlierReport]:
    """For those of a run's lots that earlier runs had too. `place` is where its folder will be."""
    lots = lots[:, ["lot", "first_time"]].head(_MOST_LOTS)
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
            run=number, day=history.night(number).day, report=_way_to(history, number, place), lots=own
        )
        for number, own in lots_by_run.items()
    ]


def _way_to(history: History, run: int, place: Path) -> str | None:
    report = report_of(history, run)
    if report is None or report.parent == place or report.anchor != place.anchor:
        return None
    return Path(os.path.relpath(report, place)).as_posix()
