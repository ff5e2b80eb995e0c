"""One view of an incident, for the report and the site."""

from collections.abc import Mapping
from datetime import datetime

import numpy as np
from markupsafe import Markup

from hcm_monitor.alerts.evidence import MOST_LOTS_SINCE, Evidence, Trend
from hcm_monitor.alerts.records import Incident, with_holds
from hcm_monitor.disposition.records import ACTIONS
from hcm_monitor.history.latest import KnownLine
from hcm_monitor.reports.chart import Chart, bulk, count_axis, number_axis, seconds_of, time_axis
from hcm_monitor.reports.display import render
from hcm_monitor.reports.wafer_map import difference_maps
from hcm_monitor.stats import Floats


def incident_view(
    incident: Incident, evidence: Evidence | None, line: KnownLine, actions: Mapping[str, str], history: str
) -> Markup:
    """Render the inside of an <article>. `actions` has the present action of each open lot."""
    evidence = evidence or Evidence([], {})
    maps = []
    for name, shape in evidence.shapes.items():
        measurement = line.profile.measurements.get(name)
        if measurement and len(measurement.columns) == len(shape):  # or else the model has changed since
            title = f"{name} ({measurement.unit})" if measurement.unit else name
            maps += difference_maps(measurement, line.noise[name], {title: np.array(shape, dtype=float)})
    newest_first = incident.lots[::-1]
    open_lots = {action: [lot for lot in newest_first if actions.get(lot) == action] for action in ACTIONS}
    return render(
        "incident.html",
        i=incident,
        advice=with_holds(incident.action, len(open_lots["hold"])),
        charts=[_chart(trend, incident, line) for trend in evidence.trends],
        maps=maps,
        reasons=evidence.reasons,
        open_lots={action: lots for action, lots in open_lots.items() if lots and action != "none"},
        other_lots=[lot for lot in newest_first if actions.get(lot, "none") == "none"],
        history=history,
    )


def _chart(trend: Trend, incident: Incident, line: KnownLine) -> Chart:
    times = np.sort([seconds_of(time) for time in trend.there.times + trend.elsewhere.times])
    has_times = line.profile.columns.time is not None

    def places(*moments: datetime) -> Floats:
        at = np.array([seconds_of(moment) for moment in moments])
        return at if has_times else np.searchsorted(times, at) + 1.0

    usual = [] if trend.usual is None else [trend.usual]
    y = number_axis(trend.there.values, bulk(trend.elsewhere.values), usual, trend.limits, unit=trend.unit)
    x = time_axis(times) if has_times else count_axis(len(times), "lots, in order")
    chart = Chart(trend.title, x, y)
    if len(incident.lots) > MOST_LOTS_SINCE:
        chart.help = f"At most {MOST_LOTS_SINCE} of its lots are drawn, spread evenly over its time."
    place = f"{incident.column} {incident.value}".strip() or "lots"
    for dots, style, label in ((trend.elsewhere, "past", "others"), (trend.there, "flagged", place)):
        names = [f"lot {lot}" for lot in dots.lots]
        chart.dots(places(*dots.times), np.array(dots.values), style, label, names, dots.lots)
    for value in usual:
        chart.level(value, "usual", "centre")
    for value in trend.limits:
        chart.level(value, "spec", "spec")
    for time in filter(None, [incident.since, incident.until]):
        chart.upright(places(time)[0], "start and end" if incident.until else "start")
    return chart
