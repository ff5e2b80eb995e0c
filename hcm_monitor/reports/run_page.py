"""The report of a run: the work to do, the views of its lots and incidents, and the charts of the line."""

import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from urllib.parse import quote

import numpy as np
import polars as pl

from hcm_monitor.alerts.lot_means import tool_columns
from hcm_monitor.alerts.records import Incident
from hcm_monitor.history.latest import KnownLine
from hcm_monitor.reports.accuracy import ModelCheck
from hcm_monitor.reports.chart import (
    Chart,
    FigureFolder,
    count_axis,
    number_axis,
    seconds,
    time_axis,
)
from hcm_monitor.reports.display import packed, period, write_page
from hcm_monitor.reports.excerpt import Excerpt
from hcm_monitor.reports.incident_view import incident_view
from hcm_monitor.reports.lot_view import LotViews, Work
from hcm_monitor.reports.search import Catalogue, places
from hcm_monitor.reports.wafer_map import WorstSiteMap
from hcm_monitor.run_folder.summary import EarlierReport, RunSummary
from hcm_monitor.run_folder.tables import RunFolder
from hcm_monitor.run_folder.writing import opened
from hcm_monitor.table.columns import context_columns
from hcm_monitor.wording import counted, listed, percent

_MOST_BYTES = 750_000  # of the views, in a report that must stay under 1.5 MB
_MOST_IN_FULL = 8  # lots
_MOST_INCIDENT_CHARTS = 12
_MOST_MAPS = 8  # of worst sites, in one group
_HIGHEST_SHOWN = 5  # times the limit: one faulty sensor would flatten the rest


def write_report(folder: Path, page: Path, figures: Path | None) -> None:
    with opened(RunFolder(folder)) as current:
        run = Excerpt(current)
    summary = run.summary
    incidents = [*summary.incidents, *summary.past_incidents]
    history = (summary.history or "") if summary.open_lots is not None else ""
    is_of_this_report = pl.col("run") >= (summary.first_history_run or 0)  # posted runs have none
    with_news = {*run.lots["lot"].fill_null(""), *run.whole.events.filter(is_of_this_report)["lot"]}
    work = Work(run.open_lots, incidents, with_news, history)
    work.counts = summary.open_lots or summary.lots_by_action
    views = LotViews(run.whole, KnownLine.of(run.calibration), work)
    work.hints = {lot: views.hint(lot) for lot in work.by_lot}
    by_lot_and_reason = (
        []
        if run.chosen is None
        else run.chosen.group_by("lot", "reason", maintain_order=True).agg("wafer").to_dicts()
    )
    write_page(
        page,
        "report.html",
        summary.headline,
        run=run,
        s=summary,
        profile=run.profile,
        context=context_columns(run.profile),
        search=_search(run, views, incidents),
        work=work,
        measure_next=by_lot_and_reason,
        changes=run.whole.events.filter(is_of_this_report, kind="changed").to_dicts(),
        not_proven=_not_proven(run),
        earlier=list(_earlier_reports(summary, folder, page)),
        timelines=_timelines(run),
        worst_sites=_worst_sites(run),
        groups={name: _most_flagged_first(totals) for name, totals in run.by_context.items()},
        model_check=ModelCheck(run),
    )
    if figures:
        _write_figures(run, FigureFolder(figures))


def _search(run: Excerpt, views: LotViews, incidents: list[Incident]) -> dict[str, str]:
    """Pack the views of the incidents, and of as many lots as the page has room for, the open ones first."""
    summary = run.summary
    work = views.work
    sizes = dict(run.urgent_lots.select(pl.col("lot").fill_null(""), "wafers").iter_rows())
    names = list(
        dict.fromkeys(
            [*(lot for lot in sizes if lot in work.by_lot), *(each.lot for each in work.lots[:300]), *sizes]
        )
    )
    lots = {
        lot: views.of(lot, place < _MOST_IN_FULL, _lacking(views, lot, sizes.get(lot, 0)))
        for place, lot in enumerate(names)
    }
    of_incidents = {}
    for place, each in enumerate(incidents):
        evidence = summary.evidence.get(each.id) if place < _MOST_INCIDENT_CHARTS else None
        of_incidents[each.id] = incident_view(each, evidence, views.line, work.actions, summary.history or "")
    while len(part := packed({"lots": lots, "incidents": of_incidents})) > _MOST_BYTES and len(lots) > 1:
        lots = dict(islice(lots.items(), max(1, int(0.95 * len(lots) * _MOST_BYTES / len(part)))))

    elsewhere = "For other nights, search the pages of the line over weeks." if summary.history else ""
    if len(lots) < max(len(names), summary.counts.lots):
        urgent = counted(len(lots), "most urgent lot")
        elsewhere = f"This run is too large for one page, which has {urgent}. Every wafer is in wafers.csv."
    known = views.wafers.group_by("lot").agg(places(context_columns(run.profile)), wafers="wafer")
    table = pl.DataFrame({"lot": list(lots)}, {"lot": pl.String}).join(
        known, "lot", how="left", maintain_order="left"
    )
    catalogue = Catalogue(
        lots=table.with_columns(part=pl.lit("part")),
        actions=work.actions,
        incidents=incidents,
        pages={},
        reports={},
        elsewhere=elsewhere,
    )
    return {"data-catalogue": catalogue.packed(views.line), "data-part": part}


def _lacking(views: LotViews, lot: str, wafers: int) -> str:
    """Say so if a view has not all of a lot's wafers: it is huge, or the run folder did not keep them."""
    shown = sum(len(use["rows"]) for use in views.uses.get(lot, []))
    if shown >= max(wafers, 1):
        return ""
    return f"This report lacks {'its other' if shown else 'its'} wafers. See wafers.csv, or earlier reports."


def _write_figures(run: Excerpt, figures: FigureFolder) -> None:
    line = f"{run.profile.name}, " if run.profile.name else ""
    when = period(run.summary.period) or f"run of {run.summary.created_at[:10]}"
    figures.add(_timelines(run), f"{line}{when}.")
    ModelCheck(run).add_figures(figures, f"{line}{when}.")


def _earlier_reports(summary: RunSummary, folder: Path, page: Path) -> Iterator[EarlierReport]:
    """Yield the earlier reports that are still there, each with its path made into a link from this page."""
    start = page.parent.resolve()
    for earlier in summary.earlier_reports:
        path = folder.resolve() / (earlier.report or "")
        if earlier.report and path.anchor == start.anchor:  # there is no link from one drive to another
            yield replace(earlier, report=quote(os.fsencode(Path(os.path.relpath(path, start)).as_posix())))


def _not_proven(run: Excerpt) -> list[str]:
    """Say what is known about the wafers that raised no flag."""
    lines = run.summary.risk.lines if run.summary.risk else []
    if run.summary.unchecked:
        lines.append(f"Not checked against a spec: {listed(run.summary.unchecked, 12)}.")
    for name, counts in run.predicted_classes.items():
        if not run.profile.measurements[name].has_spec:
            predicted = listed([f"{label} ({wafers:,})" for label, wafers in counts.most_common()], 8)
            lines.append(f"No class of {name} is set to be rejected. Predicted: {predicted or 'none'}.")
    for name, found in run.summary.metrics.items():
        if found and found.misses and found.misses.trusted and run.profile.measurements[name].tolerance:
            trusted = counted(found.misses.trusted, "measured wafer")
            wafers = f"{found.misses.over_tolerance:,} of {trusted} ({percent(found.misses.share)})"
            lines.append(f"{name}: {wafers} that the model trusted were off by more than the allowed error.")
    return lines


def _most_flagged_first(totals: pl.DataFrame) -> pl.DataFrame:
    shares = totals.with_columns(share=pl.col("flagged") / pl.col("wafers"))
    return shares.sort("share", "value", descending=[True, False])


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

    def timeline(title: str, column: str, limit: float, label: str, is_share: bool = False) -> Chart:
        y = table[column].to_numpy()
        y_axis = number_axis(0, limit, np.minimum(y, _HIGHEST_SHOWN * limit), is_share=is_share)
        chart = Chart(title, x_axis, y_axis)
        flagged = table["flagged"].to_numpy()
        for rows, style, kind in (
            (~flagged, "plain small", "unflagged"),
            (flagged, "flagged small", "flagged"),
        ):
            own = table.filter(rows)
            chart.dots(
                x[rows], y[rows], style, kind, own["name"].to_list(), own["lot"].fill_null("").to_list()
            )
        chart.level(limit, label)
        return chart

    novelty_limit = run.calibration.novelty_limit
    return [
        timeline("u as a share of its limit", "relative_u", 1, "uncertain above this", is_share=True),
        timeline("How unlike training the process data are", "novelty", novelty_limit, "flagged above this"),
    ]
