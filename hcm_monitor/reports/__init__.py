"""The HTML pages: the nightly report, the model card, the backtest and the comparison.

Each goes from stored files, through an autoescaped template, to one file that opens offline.
The imports wait until a page is wanted, so that `score --no-report` does not pay for them.
"""

from pathlib import Path


def write_report(run: Path, page: Path, figures: Path | None = None) -> None:
    """Write the report of a run folder; and its charts as files, into the folder `figures`."""
    from hcm_monitor.reports import run_page

    run_page.write_report(run, page, figures)
