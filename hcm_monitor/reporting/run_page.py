"""The report of a run, and its charts as files."""

from pathlib import Path

from hcm_monitor.reporting import headline, lots, overview
from hcm_monitor.reporting.accuracy import MOST_MEASUREMENTS, AccuracyCharts, accuracy_charts, at_calibration
from hcm_monitor.reporting.display import period
from hcm_monitor.reporting.excerpt import Excerpt, read_excerpt
from hcm_monitor.reporting.figure_files import Exhibit, write_figures
from hcm_monitor.reporting.incident_cards import incident_cards
from hcm_monitor.reporting.open_lots import listing_of
from hcm_monitor.reporting.run_search import earlier_nights, run_search
from hcm_monitor.reporting.templating import write_page
from hcm_monitor.run_folder.tables import RunFolder


def write(folder: Path, page: Path, figures: Path | None) -> None:
    run = read_excerpt(RunFolder(folder))
    lines = lots.lot_lines(run)
    flagged = lots.flagged_lots(run, lines)
    charted = list(run.profile.measurements)[:MOST_MEASUREMENTS]
    earlier = earlier_nights(run.summary, folder, page)
    write_page(
        page,
        "report.html",
        s=run.summary,
        profile=run.profile,
        headline=headline.of_run(run),
        age=headline.model_age(run.summary),
        not_proven=headline.not_proven(run),
        search=run_search(run, earlier) if lines else None,
        lots=lines,
        flagged=flagged,
        earlier=earlier,
        listing=listing_of(run.open_lots, run.summary.closed_lots.lines, run.summary.history or ""),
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
    if figures:
        _write_figures(run, figures)


def _accuracy(run: Excerpt, name: str) -> AccuracyCharts:
    limits = run.summary.calibration.measurements[name]
    return accuracy_charts(
        run.profile.measurements[name],
        run.measured[name],
        label="this run",
        threshold=limits.threshold,
        past=at_calibration(limits),
    )


def _write_figures(run: Excerpt, folder: Path) -> None:
    when = period(run.summary.period) or f"run of {run.summary.created_at[:10]}"
    tonight = ", ".join(filter(None, [run.profile.name, when])) + "."
    recently = ", ".join(filter(None, [run.profile.name, "recent nights"])) + "."
    exhibits = [Exhibit(chart, "", tonight) for chart in overview.timelines(run)]
    for name in run.profile.measurements:
        exhibits += [Exhibit(chart, name, tonight) for chart in _accuracy(run, name).charts]
        exhibits += [Exhibit(chart, name, recently) for chart in overview.health_by_day(run, name)]
    write_figures(exhibits, folder)
