"""The report of a run."""

from pathlib import Path
from typing import Any

import numpy as np

from hcm_monitor.reporting import headline as verdict
from hcm_monitor.reporting import lots
from hcm_monitor.reporting import overview as line
from hcm_monitor.reporting.accuracy import Errors, accuracy
from hcm_monitor.reporting.excerpt import Run, load_run
from hcm_monitor.reporting.page import write_page

MOST_MEASUREMENTS = 12  # with charts


def _measurement(run: Run, name: str) -> dict[str, Any]:
    settings, calibrated = run.profile.measurements[name], run.summary["calibration"]["measurements"][name]
    past = Errors("calibration", *(np.array(calibrated["points"][key]) for key in ("u", "error")))
    days = run.summary["health"]["measurements"].get(name, {}).get("by_day", [])
    usual, promised = calibrated["quality"]["error"], run.profile.calibration.coverage
    by_day = {"by_day": line.health_by_day(days, settings, usual, promised)}
    return accuracy(settings, calibrated["threshold"], past, run.measured[name], "this run") | by_day


def write(folder: Path, page: Path) -> None:
    run = load_run(folder)
    lines = lots.lot_lines(run)
    write_page(
        page,
        "report.html",
        s=run.summary,
        profile=run.profile,
        verdict=verdict.verdict(run.summary),
        warnings=verdict.quality_warnings(run.summary["calibration"]),
        age=verdict.model_age(run.summary),
        not_proven=verdict.not_proven(run),
        lots=lines,
        flagged=lots.flagged_lots(run, lines),
        chosen=None if run.chosen is None else run.chosen.height,
        measure_next=[] if run.chosen is None else lots.measure_next(run.chosen),
        updated=run.updated.to_dicts(),
        timelines=line.timelines(run),
        on_timeline=run.timeline.height,
        groups=line.by_context(run),
        measurements={name: _measurement(run, name) for name in list(run.measured)[:MOST_MEASUREMENTS]},
    )
