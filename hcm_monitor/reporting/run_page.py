"""The report of a run."""

from pathlib import Path

from hcm_monitor.nightly.run_folder import RunFolder
from hcm_monitor.reporting import headline, lots, overview
from hcm_monitor.reporting.accuracy import MOST_MEASUREMENTS, AccuracyCharts, accuracy_charts, at_calibration
from hcm_monitor.reporting.excerpt import Excerpt, read_excerpt
from hcm_monitor.reporting.incident_cards import incident_cards
from hcm_monitor.reporting.templating import write_page


def write(folder: Path, page: Path) -> None:
    run = read_excerpt(RunFolder(folder))
    lines = lots.lot_lines(run)
    flagged = lots.flagged_lots(run, lines)
    charted = list(run.profile.measurements)[:MOST_MEASUREMENTS]
    write_page(
        page,
        "report.html",
        s=run.summary,
        profile=run.profile,
        headline=headline.of_run(run),
        age=headline.model_age(run.summary),
        not_proven=headline.not_proven(run),
        lots=lines,
        flagged=flagged,
        incidents=incident_cards(run, lines, flagged),
        chosen=None if run.chosen is None else run.chosen.height,
        measure_next=lots.measure_next(run),
        updated=run.updated.to_dicts(),
        timelines=overview.timelines(run),
        on_timeline=run.timeline.height,
        groups=overview.by_context(run),
        measurements={name: _accuracy(run, name) for name in charted},
        health_by_day={name: overview.health_by_day(run, name) for name in charted},
    )


def _accuracy(run: Excerpt, name: str) -> AccuracyCharts:
    limits = run.summary.calibration.measurements[name]
    return accuracy_charts(
        run.profile.measurements[name],
        run.measured[name],
        label="this run",
        threshold=limits.threshold,
        past=at_calibration(limits),
    )
