"""The report of a run: its verdict, what limits that verdict, and the charts of the line as a whole."""

import os
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from urllib.parse import quote

import numpy as np
import polars as pl

from hcm_monitor.alerts.lot_means import tool_columns
from hcm_monitor.disposition.words import total_in_words
from hcm_monitor.reports.accuracy import ModelCheck
from hcm_monitor.reports.chart import (
    Chart,
    FigureFolder,
    count_axis,
    number_axis,
    seconds,
    time_axis,
)
from hcm_monitor.reports.display import Headline, period, write_page
from hcm_monitor.reports.excerpt import Excerpt
from hcm_monitor.reports.lots import flagged_lots
from hcm_monitor.reports.search import run_search
from hcm_monitor.reports.wafer_map import WorstSiteMap
from hcm_monitor.run_folder.summary import EarlierReport, RunSummary
from hcm_monitor.run_folder.tables import RunFolder
from hcm_monitor.run_folder.writing import opened
from hcm_monitor.scoring.sampling import RANDOM
from hcm_monitor.table.columns import context_columns
from hcm_monitor.wording import but_for, could_not_score, counted, listed, percent, ppm, what_to_do

_MOST_NAMED = 6  # lots to hold, in the headline
_MANY_LOTS = 5  # from which "every lot is flagged" points to a common cause
_MOST_MAPS = 8  # of worst sites, in one group
_HIGHEST_SHOWN = 5  # times the limit: one faulty sensor would flatten the rest


def write_report(folder: Path, page: Path, figures: Path | None) -> None:
    with opened(RunFolder(folder)) as current:
        run = Excerpt(current)
    summary = run.summary
    flagged = flagged_lots(run)
    earlier = _earlier_reports(summary, folder, page)
    actions = {lot.lot: lot.action for lot in run.open_lots} | dict(run.lots["lot", "action"].iter_rows())
    held_by_incidents = {}
    if summary.open_lots is None:  # the folder does not know of other nights' lots
        held_by_incidents = {lot: "hold" for each in summary.incidents if each.holds for lot in each.lots}
    write_page(
        page,
        "report.html",
        _headline(run),
        run=run,
        s=summary,
        profile=run.profile,
        context=context_columns(run.profile),
        history=summary.history or "",
        age=_model_age(summary),
        not_proven=_not_proven(run),
        search=run_search(run, earlier) if run.lots.height else None,
        flagged=flagged,
        details={lot.line["lot"]: number for number, lot in enumerate(flagged, start=1) if lot.detail},
        actions=held_by_incidents | actions,
        earlier=earlier,
        measure_next=[] if run.chosen is None else _by_lot_and_reason(run.chosen, actions).to_dicts(),
        timelines=_timelines(run),
        worst_sites=_worst_sites(run),
        groups={name: _most_flagged_first(totals) for name, totals in run.by_context.items()},
        model_check=ModelCheck(run),
    )
    if figures:
        _write_figures(run, FigureFolder(figures))


def _write_figures(run: Excerpt, figures: FigureFolder) -> None:
    line = f"{run.profile.name}, " if run.profile.name else ""
    when = period(run.summary.period) or f"run of {run.summary.created_at[:10]}"
    figures.add(_timelines(run), f"{line}{when}.")
    ModelCheck(run).add_figures(figures, f"{line}{when}.")


def _earlier_reports(summary: RunSummary, folder: Path, page: Path) -> dict[str, EarlierReport]:
    """Find each lot's earlier report, with its path made into a link from this page."""
    start = page.parent.resolve()
    reports: dict[str, EarlierReport] = {}
    for earlier in summary.earlier_reports:
        path = folder.resolve() / (earlier.report or "")
        link = None
        if earlier.report and path.anchor == start.anchor:  # there is no link from one drive to another
            link = quote(os.fsencode(Path(os.path.relpath(path, start)).as_posix()))
        reports |= dict.fromkeys(earlier.lots, replace(earlier, report=link))
    return reports


# The verdict


def _headline(run: Excerpt) -> Headline:
    summary = run.summary
    counts = summary.counts
    to_do = what_to_do(summary.lots_by_action, counts.lots)
    match summary.outcome:
        case "empty":
            headline = _no_new_wafers(summary)
        case "failed":
            title = could_not_score(counts.unscored, counts.wafers, summary.lots_by_action["hold"])
            text = f"Nothing is predicted for the unscored wafers, so treat them as unchecked. {to_do}."
            headline = Headline("failed", title, text)
        case "unflagged":
            headline = _nothing_flagged(summary)
        case "flagged":
            headline = Headline("flagged", to_do, _of_other_lots(summary))
    if held := run.lots.filter(action="hold")["lot"].head(_MOST_NAMED).to_list():
        more = " and more" if summary.lots_by_action["hold"] > len(held) else ""
        headline.text = f"To hold: {', '.join(held)}{more}. {headline.text}"
    if total := total_in_words(summary.open_lots or {}):
        headline.title += f". Open in all: {total}"
    headline.allow_for(summary.open_lots or {}, has_escape_target=summary.sampling is not None)
    return headline


def _no_new_wafers(summary: RunSummary) -> Headline:
    text = "This run found no new wafers. That is not an all clear: check that the logs are arriving."
    if summary.counts.waiting:
        text += f" Waiting for their last step: {counted(summary.counts.waiting, 'wafer')}."
    if summary.counts.measured:
        return Headline("empty", "No new wafers, and late results changed no verdict", text)
    return Headline("empty", "No data: nothing was checked", text)


def _nothing_flagged(summary: RunSummary) -> Headline:
    lots = counted(summary.counts.lots, "lot")
    title = f"{summary.nothing_flagged} in {lots}"
    has_warnings = summary.health.findings or summary.warnings
    if not summary.counts.wafers and not (summary.sampling and summary.counts.measured):
        text = "Only wafers of earlier nights were judged again. If you expected new ones, check the logs."
        return Headline("empty", "No new wafers, and no flag on the updated lots", text)
    if summary.blind_spots or summary.ongoing_shifts:
        but = but_for(len(summary.ongoing_shifts), len(summary.blind_spots))
        if has_warnings:
            but += ", and the model is in doubt"
        to_read = "what was not seen" if summary.blind_spots else "the incidents"
        text = f"What was seen of {lots} raised no flag. Read {to_read} before you skip any measurement."
        return Headline("doubtful", f"{summary.nothing_flagged}, {but}", text)
    if has_warnings:
        text = "Read the warnings below before you skip any measurement."
        return Headline("doubtful", f"{title}, but the model is in doubt", text)
    if summary.sampling:
        text = f"The escape target is {ppm(summary.sampling.target_ppm)}, so a few bad wafers may leave."
        return Headline("unflagged", f"{summary.nothing_flagged}. {summary.what_may_move}", text)
    text = "That is not proof that every wafer is good. Keep your routine sampling."
    return Headline("unflagged", title, text)


def _of_other_lots(summary: RunSummary) -> str:
    """Say what a run with flags means for the lots that have none."""
    counts = summary.counts
    others = counts.lots - counts.flagged_lots
    if not counts.wafers:
        return "There are no new wafers. These lots are from earlier nights."
    if summary.blind_spots and others > 0:
        return "The other lots are not cleared: read the blind spots below."
    if summary.blind_spots:
        return "Read the blind spots below first: they may be the cause."
    if summary.sampling:
        return (
            f"{summary.what_may_move}. A lot can wait with no flag: for the regular sample, or for its risk."
        )
    if counts.updated:
        return "That includes earlier lots whose verdict changed. No flag is not proof of a good wafer."
    if others > 0:
        return (
            f"The other {counted(others, 'lot')} raised no flag, which is not proof that every wafer is good."
        )
    if counts.lots >= _MANY_LOTS:
        return "Every lot is flagged. Look first for a common cause: a sensor, the export or a new recipe."
    return ""


def _model_age(summary: RunSummary) -> str:
    def days_between(earlier: str | None, later: str | None) -> int:
        if not earlier or not later:
            return 0
        return (datetime.fromisoformat(later) - datetime.fromisoformat(earlier)).days

    age = days_between(summary.model.trained_at, summary.created_at)
    text = f"Trained {counted(age, 'day')} before this run" if age > 0 else "Trained within a day of this run"
    gap = days_between(summary.model.period.last, summary.period.last)
    return f"{text}; its data end {counted(gap, 'day')} before the last wafer." if gap > 0 else f"{text}."


def _not_proven(run: Excerpt) -> list[str]:
    """Say what is known about the wafers that raised no flag."""
    lines = run.summary.risk.lines if run.summary.risk else []
    if run.summary.unchecked:
        lines.append(f"Not checked against a spec: {listed(run.summary.unchecked, 12)}.")
    for name, counts in run.predicted_classes.items():
        if not run.profile.measurements[name].has_spec:
            predicted = listed([f"{label} ({wafers:,})" for label, wafers in counts.most_common()], 8)
            lines.append(f"No class of {name} is set to be rejected. Predicted: {predicted or 'none'}.")
    lacking = [name for name, each in run.profile.measurements.items() if each.tolerance is None]
    lines += [_over_tolerance(run.summary, name) for name in run.profile.measurements if name not in lacking]
    if lacking:
        lines.append(f"No tolerance is set for {listed(lacking, 8)}, so large errors are not counted here.")
    return lines


def _over_tolerance(summary: RunSummary, name: str) -> str:
    metrics = summary.metrics.get(name)
    found = metrics.misses if metrics else None
    usual = summary.calibration.measurements[name].outcome.unflagged_over_tolerance
    if found is None or not found.trusted:
        text = f"{name}: no wafer that the model trusted was measured."
        then = f"At calibration, {percent(usual)} had an error over the tolerance."
    else:
        trusted = counted(found.trusted, "measured wafer")
        wafers = f"{found.over_tolerance:,} of {trusted} ({percent(found.share)})"
        text = f"{name}: {wafers} that the model trusted had an error over the tolerance."
        then = f"At calibration: {percent(usual)}."
    return text if usual is None else f"{text} {then}"


# Tables and charts


def _by_lot_and_reason(chosen: pl.DataFrame, actions: dict[str, str]) -> pl.DataFrame:
    """Group the list to measure, in the order of each group's best rank."""
    groups = chosen.group_by("lot", "reason", maintain_order=True).agg(wafers="wafer")
    action = pl.Series([actions.get(lot) for lot in groups["lot"]], dtype=pl.String)
    return groups.with_columns(action=action, random=pl.col("reason") == RANDOM)


def _most_flagged_first(totals: pl.DataFrame) -> pl.DataFrame:
    """Turn a context column's totals into each value's share of flags, and mean of u over its threshold."""
    scored = pl.col("wafers") - pl.col("unscored")
    share = (pl.col("flagged") + pl.col("unscored")) / pl.col("wafers")
    mean_u = pl.when(scored > 0).then(pl.col("relative_u") / scored)
    values = totals.with_columns(share=share, relative_u=mean_u)
    return values.sort("share", "value", descending=[True, False])


def _worst_sites(run: Excerpt) -> dict[str, list[WorstSiteMap]]:
    """Map each figure's worst sites by tool and by lot, those with the highest figure first."""
    groups = {}
    for name, sites in run.worst_sites.items():
        columns = {tool: f"by {tool}" for tool in tool_columns(run.profile)} | {"lot": "lot"}
        for label, by in columns.items() if sites.height else ():
            parts = sites.sort("value", descending=True).partition_by(by)
            maps = [run.worst_site_map(part[by][0] or "(none)", name, part) for part in parts[:_MOST_MAPS]]
            of_all = f": the worst {len(maps)} of {len(parts):,}" if len(parts) > len(maps) else ""
            groups[f"{name}, by {label}{of_all}"] = maps
    return groups


def _timelines(run: Excerpt) -> list[Chart]:
    table = run.timeline
    if table.is_empty():
        return []
    x = seconds(table["time"])
    if np.isnan(x).any() or np.ptp(x) == 0:
        x = table["row"].to_numpy() + 1.0
        x_axis = count_axis(x, "wafer, in the order of the logs")
    else:
        x_axis = time_axis(x)
    flagged = table["flagged"].to_numpy()
    flagged_names = table["name"].filter(flagged).to_list()
    other_names = table["name"].filter(~flagged).to_list()

    def timeline(title: str, column: str, limit: float, label: str, is_share: bool = False) -> Chart:
        y = table[column].to_numpy()
        y_axis = number_axis(0, limit, np.minimum(y, _HIGHEST_SHOWN * limit), is_share=is_share)
        chart = Chart(title, x_axis, y_axis)
        chart.dots(x[~flagged], y[~flagged], "plain small", "unflagged wafer", other_names)
        chart.dots(x[flagged], y[flagged], "flagged small", "flagged, for any reason", flagged_names)
        chart.level(limit, label)
        return chart

    return [
        timeline("u(x) as a share of its threshold", "relative_u", 1, "uncertain above this", is_share=True),
        timeline("Novelty of the inputs", "novelty", run.calibration.novelty_limit, "unfamiliar above this"),
    ]
