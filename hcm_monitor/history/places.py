"""Where a history keeps what."""

import os
from pathlib import Path

from hcm_monitor.errors import HcmError

CARRIED = "carried"  # in the last run's folder: what sums up all runs, so that none need be opened


def check_is_history(folder: Path) -> None:
    if not (folder / "history.json").is_file():
        raise HcmError("There is no history here.", "Name the folder that `score --history` writes.", folder)


def run_path(folder: Path, run: int) -> Path:
    return folder / "runs" / f"{run:06}"


def receipt_path(folder: Path, run: int) -> Path:
    """An empty file for each commit, by which the loss of even the last run shows."""
    return folder / "receipts" / f"{run:06}"


def last_run_in(folder: Path) -> int:
    """0 if there is none."""
    places = [place for place in (folder / "runs", folder / "receipts") if place.is_dir()]
    names = (name for place in places for name in os.listdir(place))  # noqa: PTH208 (thousands of them)
    return max(map(int, filter(str.isdecimal, names)), default=0)
