"""One measurement's predictions and u against what was measured: for the report and the model card."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from hcm_monitor.method import Floats, metrics
from hcm_monitor.profile import ByContext, Measurement, Profile
from hcm_monitor.reporting.chart import Chart, bulk, number_axis, share_axis
from hcm_monitor.table import columns
from hcm_monitor.wording import amount, percent

FEWEST_FOR_CURVE = 30
MOST_CLASSES = 12


@dataclass(frozen=True)
class Errors:
    """Measured wafers of one origin."""

    label: str
    u: Floats
    error: Floats
    flagged: Any = False  # per wafer, or False for all


def most_dots(profile: Profile) -> int:
    """Per measurement, so that the page stays small however many there are."""
    return max(100, min(2000, 6000 // len(profile.measurements)))


def measured_wafers(table: pl.DataFrame, profile: Profile, name: str) -> pl.DataFrame:
    """u, error, flagged, and the predicted and measured class or mean over the measured sites."""
    sites, error = profile.targets(name), columns.errors(table, profile, name)
    values: dict[str, Any] = {kind: table[f"{kind}_{sites[0]}"] for kind in ("pred", "measured")}
    if len(sites) > 1:
        pred, measured = (columns.matrix(table, kind, sites) for kind in ("pred", "measured"))
        values = {"pred": metrics.site_mean(pred + 0 * measured), "measured": metrics.site_mean(measured)}
    found = {"u": table[f"u_{name}"], "error": error, "flagged": table["status"] == "flagged"}
    return pl.DataFrame(found | values).filter(~np.isnan(error))


def errors_of(label: str, table: pl.DataFrame) -> Errors:
    return Errors(label, table["u"].to_numpy(), table["error"].to_numpy(), table["flagged"].to_numpy())


def _titled(text: str, unit: str) -> str:
    return f"{text} ({unit})" if unit else text


def _binned(wafers: Errors) -> tuple[list[float], list[float]]:
    bins = np.array_split(np.argsort(wafers.u), max(1, min(8, len(wafers.u) // 12)))
    return [wafers.u[b].mean() for b in bins if len(b)], [wafers.error[b].mean() for b in bins if len(b)]


def _tolerances(measurement: Measurement) -> dict[float, str]:
    """Each distinct tolerance, and whom it is for."""
    setting = measurement.tolerance
    if not isinstance(setting, ByContext):
        return {} if setting is None else {setting: ""}
    found = {value: f" ({key})" for key, value in reversed(setting.values.items())}
    shared = [value for value in found if list(setting.values.values()).count(value) > 1]
    found |= dict.fromkeys(shared, "") | ({setting.default: ""} if setting.default else {})
    return dict(sorted(found.items()))


def _dots(chart: Chart, x: Floats, y: Floats, wafers: Errors) -> None:
    flagged = np.broadcast_to(wafers.flagged, x.shape)
    chart.dots(x[~flagged], y[~flagged], "plain", wafers.label)
    chart.dots(x[flagged], y[flagged], "flagged", "flagged")


def error_against_u(
    measurement: Measurement, threshold: float | None, past: Errors | None, now: Errors
) -> Chart:
    tolerances, both = _tolerances(measurement), [each for each in (past, now) if each]
    thresholds = tolerances | ({threshold: ""} if threshold else {})
    x = number_axis(_titled("u(x)", measurement.unit), 0, list(thresholds), bulk(*(e.u for e in both)))
    if measurement.kind == "class":
        chart = _mistake_rates(Chart("Mistake rate against u(x)", x, share_axis("wrong class")), past, now)
    else:
        y = number_axis(
            _titled("error", measurement.unit), 0, list(tolerances), bulk(*(e.error for e in both))
        )
        chart = Chart("Error against u(x)", x, y, _trend_in_words(both[0], measurement.unit))
        if past:
            chart.dots(past.u, past.error, "past", past.label)
        _dots(chart, now.u, now.error, now)
        chart.line(*_binned(both[0]), "trend", f"mean error, {both[0].label}")
        for value, whose in tolerances.items():
            chart.rule(value, f"tolerance {amount(value)}{whose}" * (len(tolerances) <= 4))
    for value, whose in sorted(thresholds.items()):
        chart.rule(value, f"threshold {amount(value)}{whose}" * (len(thresholds) <= 4), upright=True)
    return chart


def _trend_in_words(wafers: Errors, unit: str) -> str:
    means = _binned(wafers)[1]
    text = "Each dot is a measured wafer. If u(x) works, errors grow to the right"
    if len(means) < 2:
        return f"{text}."
    return f"{text}: the line goes from {amount(means[0], unit)} to {amount(means[-1], unit)}."


def _mistake_rates(chart: Chart, past: Errors | None, now: Errors) -> Chart:
    chart.help = "Wafers are grouped by u(x). If u(x) works, the share of wrong classes grows to the right."
    for wafers, style in ((past, "past"), (now, "plain")):
        if wafers and len(wafers.u) >= 12:
            u, wrong = map(np.array, _binned(wafers))
            chart.line(u, wrong, style)
            chart.dots(u, wrong, f"{style} large", wafers.label)
    return chart


def error_caught(past: Errors | None, now: Errors) -> Chart | None:
    chart = Chart("Error caught against share measured", share_axis("wafers measured"), share_axis("caught"))
    shares, found = np.linspace(0, 1, 41), []
    chart.line([0, 1], [0, 1], "chance", "at random")
    for wafers, style in ((past, "past"), (now, "plain")):
        if wafers and len(wafers.u) >= FEWEST_FOR_CURVE and wafers.error.any():
            caught = [metrics.error_caught(wafers.u, wafers.error, share) for share in shares]
            chart.line(shares, caught, style, wafers.label)
            found.append(f"{percent(metrics.error_caught(wafers.u, wafers.error, 0.2))} ({wafers.label})")
    chart.help = (
        f"The 20% of wafers with the highest u(x) hold {' and '.join(found)} of all error. Chance: 20%."
    )
    return chart if found else None


def predicted_against_measured(measurement: Measurement, table: pl.DataFrame, label: str) -> Chart | None:
    if measurement.kind == "class" or table.is_empty():
        return None
    pred, measured = table["pred"].to_numpy(), table["measured"].to_numpy()
    values = bulk(pred, measured)
    x, y = (number_axis(_titled(title, measurement.unit), values) for title in ("measured", "predicted"))
    each = "a wafer's mean over its measured sites" if len(measurement.columns) > 1 else "a wafer"
    chart = Chart("Predicted against measured", x, y, f"Each dot is {each}. On the diagonal, the two agree.")
    chart.line([x.low, x.high], [y.low, y.high], "chance")
    _dots(chart, measured, pred, errors_of(label, table))
    return chart


def confusion(measurement: Measurement, table: pl.DataFrame) -> dict[str, Any] | None:
    """Rows are measured classes and columns predicted ones; the rarest share the last of each."""
    if measurement.kind != "class" or table.is_empty():
        return None
    counts = pl.concat([table["measured"], table["pred"]]).rename("name").value_counts()
    names = counts.sort("count", "name", descending=[True, False])["name"].to_list()
    place = {name: min(i, MOST_CLASSES) for i, name in enumerate(names)}
    shown = names[:MOST_CLASSES] + ["(rarer classes)"] * (len(names) > MOST_CLASSES)
    cells = np.zeros((len(shown), len(shown)), dtype=int)
    for measured, pred, wafers in table.group_by("measured", "pred").len().iter_rows():
        cells[place[measured], place[pred]] += wafers
    return {"classes": shown, "rows": cells.tolist(), "exact": min(len(names), MOST_CLASSES)}


def accuracy(
    measurement: Measurement, threshold: float | None, past: Errors | None, table: pl.DataFrame, label: str
) -> dict[str, Any]:
    """`table` is from `measured_wafers`, and is drawn over `past`."""
    now = errors_of(label, table)
    charts = [
        error_against_u(measurement, threshold, past, now),
        error_caught(past, now),
        predicted_against_measured(measurement, table, label),
    ]
    return {
        "charts": [chart for chart in charts if chart],
        "confusion": confusion(measurement, table),
        "drawn": table.height,
    }
