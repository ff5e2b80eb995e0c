"""The HTML pages: the nightly report, the model card and the backtest.

Each goes from stored files to plain data, and through an autoescaped template to one offline file.
The imports wait until a page is wanted, so that `score --no-report` does not pay for them.
"""

from pathlib import Path

from hcm_monitor.calibration.record import Calibration
from hcm_monitor.model.folder import Stored


def write_report(run: Path, page: Path) -> None:
    from hcm_monitor.reporting import run_page as nightly

    nightly.write(run, page)


def write_card(stored: Stored, calibration: Calibration | None) -> Path:
    from hcm_monitor.reporting import card_page as card

    card.write(stored, calibration, page := stored.folder / "card.html")
    return page


def write_backtest(folder: Path) -> None:
    from hcm_monitor.reporting import backtest_page as backtest

    backtest.write(folder)
