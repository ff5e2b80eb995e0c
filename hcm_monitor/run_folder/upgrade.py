"""Upgrading a run folder of format 1, as far as its wafers tell. It had no risks, actions or blind spots."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from hcm_monitor.alerts.records import BlindSpot
from hcm_monitor.run_folder.summary import read_summary, write_summary
from hcm_monitor.run_folder.tables import RunFolder
from hcm_monitor.run_folder.writing import lots_by_action
from hcm_monitor.scoring.verdicts import lot_urgency, of_specs, out_as_measured
from hcm_monitor.storage.documents import read_unmigrated
from hcm_monitor.storage.tables import read_batches, scan_parquet, write_frames
from hcm_monitor.table.columns import risk_columns
from hcm_monitor.table.quality import count_misses
from hcm_monitor.table.reasons import is_doubted
from hcm_monitor.wafers.account import Account, absent_note, some_paths


@contextmanager
def opened(folder: RunFolder) -> Iterator[RunFolder]:
    """Give the folder itself, or an upgraded copy that lasts until the end of the block."""
    if read_unmigrated(folder.summary, "run")[1] > 1:
        yield folder
        return
    with TemporaryDirectory() as scratch:
        _upgrade(folder, RunFolder(Path(scratch)))
        yield RunFolder(Path(scratch))


def _upgrade(old: RunFolder, new: RunFolder) -> None:
    summary = read_summary(old)
    profile = summary.calibration.profile
    unknown = [pl.lit(None, pl.Float64).alias(name) for name in risk_columns(profile)]
    added = (rows.with_columns(out_as_measured(rows, profile), *unknown) for rows in read_batches(old.wafers))
    write_frames(new.wafers, added)
    wafers = scan_parquet(new.wafers)

    actions = wafers.group_by("lot").agg(of_specs(profile)).collect()
    lots = pl.concat(read_batches(old.lots)).join(actions, "lot", how="left", maintain_order="left")
    is_flagged_earlier = (pl.col("status") == "flagged") & (pl.col("action") == "none")
    lots = lots.with_columns(action=pl.when(is_flagged_earlier).then(pl.lit("review")).otherwise("action"))
    lots.sort(lot_urgency(), descending=True, maintain_order=True).write_parquet(new.lots)
    if old.measure_next.exists():
        shutil.copyfile(old.measure_next, new.measure_next)

    trusted = wafers.filter(~pl.col("updated"), ~is_doubted())
    metrics = {
        name: found and replace(found, misses=count_misses(trusted, profile, name))
        for name, found in summary.metrics.items()
    }
    summary = replace(summary, metrics=metrics, blind_spots=list(_blind_spots(summary.logs)))
    write_summary(new, replace(summary, lots_by_action=lots_by_action(lots)))


def _blind_spots(account: Account) -> Iterator[BlindSpot]:
    if account.incomplete:
        yield BlindSpot("incomplete_file", f"Empty or still being written: {some_paths(account.incomplete)}.")
    if account.absent:
        yield BlindSpot("absent_column", absent_note(account.absent), tuple(account.absent))
