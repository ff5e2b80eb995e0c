"""The HTML pages: the nightly report, the model card, the backtest and the comparison.

Each goes from stored files, through an autoescaped template, to one file that opens offline.
The imports wait until a page is wanted, so that `score --no-report` does not pay for them.
"""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hcm_monitor.backtesting.record import Backtest
    from hcm_monitor.calibration.record import Calibration
    from hcm_monitor.evaluation.comparison import Comparison
    from hcm_monitor.model.saved import SavedModel


def write_report(run: Path, page: Path, figures: Path | None = None) -> None:
    """Write the report of a run folder; and its charts as files, into the folder `figures`."""
    from hcm_monitor.reports import run_page

    run_page.write_report(run, page, figures)


def write_card(saved: "SavedModel", calibration: "Calibration | None") -> Path:
    from hcm_monitor.reports import model_pages

    return model_pages.write_card(saved, calibration)


def write_backtest(folder: Path, backtest: "Backtest") -> None:
    from hcm_monitor.reports import model_pages

    model_pages.write_backtest(folder, backtest)


def write_comparison(comparison: "Comparison", page: Path) -> None:
    from hcm_monitor.reports import model_pages

    model_pages.write_comparison(comparison, page)
