"""The HTML pages: the nightly report, the model card, the backtest, the comparison and the site of `trends`.

Each goes from stored files, through an autoescaped template, to a file that opens offline.
"""

from pathlib import Path


def write_report(run: Path, page: Path, figures: Path | None = None) -> None:
    """Write the report of a run folder; and its charts as files, into the folder `figures`."""
    from hcm_monitor.reports import run_page  # late, so that `score --no-report` does not import jinja2

    run_page.write_report(run, page, figures)
