"""The HTML pages: the nightly report, the model card, the backtest and the comparison.

Each goes from stored files to plain records, and through an autoescaped template to one offline file.
The imports wait until a page is wanted, so that `score --no-report` does not pay for them.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from hcm_monitor.calibration.record import Calibration
from hcm_monitor.model.saved import SavedModel

if TYPE_CHECKING:
    from hcm_monitor.backtesting.record import Backtest
    from hcm_monitor.evaluation.comparison import Comparison


def write_report(run: Path, page: Path, figures: Path | None = None) -> None:
    from hcm_monitor.reports import run_page

    run_page.write(run, page, figures)


def write_card(saved: SavedModel, calibration: Calibration | None) -> Path:
    from hcm_monitor.reports import model_pages

    page = saved.folder / "card.html"
    model_pages.write_card(saved, calibration, page)
    return page


def write_backtest(folder: Path, backtest: "Backtest") -> None:
    from hcm_monitor.reports import model_pages

    model_pages.write_backtest(folder, backtest)


def write_comparison(comparison: "Comparison", page: Path) -> None:
    from hcm_monitor.reports import model_pages

    model_pages.write_comparison(comparison, page)
