"""The HTML pages: the nightly report, the model card and the backtest."""

from pathlib import Path

from hcm_monitor.model.folder import Stored
from hcm_monitor.monitor.calibration import Calibration


def write_report(run: Path, page: Path) -> None:
    page.write_text("")


def write_card(stored: Stored, calibration: Calibration | None) -> Path:
    return stored.folder / "card.html"


def write_backtest(folder: Path) -> None:
    pass
