"""The one view of a lot, for the report and the site: what is wrong, why, its wafers, route and history.

Its text is made from templates/lot.html. Its wafers' figures go to templates/views.js, which tabulates them.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import polars as pl

from hcm_monitor.alerts.records import Incident
from hcm_monitor.disposition.records import OpenLot
from hcm_monitor.disposition.words import by_action
from hcm_monitor.history.latest import LOT_NUMBER, NOT_RECORDED, KnownLine
from hcm_monitor.history.whole_lots import OLD_SPECS, WholeLots
from hcm_monitor.reports.display import render
from hcm_monitor.reports.findings import Finding, Findings
from hcm_monitor.reports.wafer_map import WaferMap, WorstSiteMap, mapped_sites, wafer_maps, worst_sites
from hcm_monitor.scoring.verdicts import holds_its_lot
from hcm_monitor.stats import Floats
from hcm_monitor.stats.metrics import site_mean
from hcm_monitor.table.causes import Explanation, causes_in_words
from hcm_monitor.table.columns import OUT_AS_MEASURED, batch_columns, context_columns, gauge_column
from hcm_monitor.table.reasons import verdict_in_words
from hcm_monitor.table.views import MeasurementView, views_of
from hcm_monitor.wording import counted, decimals_for, listed, risk_in_words

_MOST_EXPLAINED = 6  # measurements of one lot
_NO_END = 2**62  # in place of a run

Json = dict[str, Any]


class Work:
    """The lots that are open, and the incidents of every lot. templates/open_lots.html lists them."""

    def __init__(
        self, lots: list[OpenLot], incidents: Iterable[Incident], with_news: Collection[str], history: str
    ) -> None:
        self.lots = lots
        self.by_lot = {each.lot: each for each in reversed(lots)}  # the most urgent, if an id is used twice
        self.actions: dict[str, str] = {lot: each.action for lot, each in self.by_lot.items()}
        self.counts = by_action(lots)
        self.with_news = with_news
        self.history = history  # its folder; empty if there is none
        self.hints: dict[str, str] = {}  # on where to look, by lot
        self.incidents = defaultdict[str, list[Incident]](list)
        for incident in incidents:
            for lot in incident.lots:
                self.incidents[lot].append(incident)


class LotViews:
    """A view that is `in_full` has wafer maps. Any other explains only failures, unless `explains_all`."""

    def __init__(self, whole: WholeLots, line: KnownLine, work: Work, explains_all: bool = False) -> None:
        self.line = line
        self.explains_all = explains_all
        self.work = work
        wafers = whole.wafers.with_columns(pl.col("lot", "wafer").fill_null(""))
        self.wafers = wafers.sort("wafer", maintain_order=True).with_row_index("row")
        self.findings = Findings(self.wafers, line)
        self.holds = self.wafers.select(holds_its_lot(line.profile)).to_series().to_list()
        self.events = whole.events.rows_by_key("lot", named=True)
        self.causes = whole.causes.rows_by_key("lot", named=True)
        self.views = views_of(self.wafers, line.profile)
        self.figures = [_figures(view, decimals_for(line.noise[view.name])) for view in self.views]
        verdicts = self.wafers.select("status", "reasons", OUT_AS_MEASURED, "note").iter_rows()
        self.by_wafer = {
            "wafer": self.wafers["wafer"].to_list(),
            "status": self.wafers["status"].to_list(),
            "verdict": [verdict_in_words(*verdict) for verdict in verdicts],
        }
        places = context_columns(line.profile) | batch_columns(line.profile)
        for name in line.profile.measurements:
            if gauge := gauge_column(line.profile, name):
                places.setdefault("measured on", gauge)
        self.route = {
            name: self.wafers[ours].to_list() for name, ours in places.items() if ours in self.wafers
        }
        by_use = self.wafers.group_by("lot", LOT_NUMBER).agg(
            rows=pl.col("row"), start=pl.min("time"), run=pl.min("run")
        )
        self.uses = by_use.sort("start", "run").rows_by_key("lot", named=True)

    def of(self, lot: str, in_full: bool, remark: str = "") -> list[Json]:
        """Make a view for each time that the lot's id was used, the newest first."""
        uses = self.uses.get(lot) or [{"rows": [], "start": None, "run": 0}]
        starts = [0, *(use["run"] for use in uses[1:]), _NO_END]
        views = []
        for place, use in enumerate(uses):
            is_last = place == len(uses) - 1
            runs = range(starts[place], starts[place + 1])
            views.append(self._view(lot, use, runs, is_last, in_full, remark))
        return views[::-1]

    def hint(self, lot: str) -> str:
        """Give the model's main reason for a failure, or else what stands out in the lot's process data."""
        rows = self.uses[lot][-1]["rows"] if lot in self.uses else []
        reasons = [each.main_reason for each in self._explanations(lot, only_failures=True)]
        hints = [*reasons, *self.findings.unusual_readings(rows), self.findings.notes(rows)]
        return next(filter(None, hints), "")

    def _explanations(self, lot: str, only_failures: bool, before_run: int = _NO_END) -> list[Explanation]:
        rows = [row for row in self.causes.get(lot, []) if row["run"] < before_run]
        return causes_in_words(rows, self.line.profile, self.line.noise, only_failures)

    def _view(self, lot: str, use: Json, runs: range, is_last: bool, in_full: bool, remark: str) -> Json:
        rows = use["rows"]
        events = [event for event in self.events.get(lot, []) if event["run"] in runs]
        remarks = [remark, *(event["text"] for event in events if event["kind"] == OLD_SPECS)]
        events = [event for event in events if event["kind"] != OLD_SPECS]
        opened = self.work.by_lot.get(lot) if is_last else None
        scrapped = self._rows_of(_scrapped_wafers(events), rows)
        findings = self.findings.of([row for row in rows if row not in scrapped])
        marks = dict.fromkeys(scrapped, "scrapped; ")
        if opened and opened.action == "hold" and self.work.history:
            holding = self._rows_of(opened.wafers_to_measure, rows)
            if uncleared := [row for row in holding if not self.holds[row]]:
                findings.insert(0, self.findings.uncleared(uncleared, opened.why))
                marks |= dict.fromkeys(uncleared, "still held for an earlier verdict; ")
        names = self.line.profile.measurements
        flagged = list(dict.fromkeys(each.measurement for each in findings if each.measurement in names))
        explanations = self._explanations(lot, not (in_full or self.explains_all), runs.stop)
        html = render(
            "lot.html",
            lot=lot,
            state=opened.action if opened else self._closed_state(rows, events),
            opened=opened,
            is_last=is_last,
            remark=" ".join(remarks),
            wafers=len(rows),
            start=use["start"],
            findings=findings,
            incidents=self.work.incidents.get(lot, []) if is_last else [],
            readings=self.findings.unusual_readings(rows),
            explanations=explanations[:_MOST_EXPLAINED],
            maps=self._maps(findings, [*flagged, *names]) if in_full and findings else None,
            worst_sites=list(self._worst_sites(rows)) if in_full else [],
            route=self._route(rows),
            events=events,
            history=self.work.history,
        )
        figures = [
            _of_rows(each, rows) | {"limits": _limits(view, rows)}
            for each, view in zip(self.figures, self.views, strict=True)
        ]
        by_wafer = _of_rows(self.by_wafer, rows)
        by_wafer["verdict"] = [marks.get(row, "") + self.by_wafer["verdict"][row] for row in rows]
        return {"lot": lot, "html": html, "flagged": flagged, "figures": figures, **by_wafer}

    def _rows_of(self, wafers: Collection[str], among: list[int]) -> list[int]:
        return [row for row in among if self.by_wafer["wafer"][row] in wafers]

    def _closed_state(self, rows: list[int], events: list[Json]) -> str:
        if [event["action"] for event in events if event["action"]][-1:] == ["scrapped"]:
            return "scrapped"
        return "none" if any(self.by_wafer["status"][row] != NOT_RECORDED for row in rows) else "not judged"

    def _route(self, rows: list[int]) -> dict[str, str]:
        route = {}
        for name, values in self.route.items():
            counts = Counter(values[row] for row in rows if values[row] is not None).most_common()
            texts = [
                str(value) if count == len(rows) else f"{value} ({counted(count, 'wafer')})"
                for value, count in counts
            ]
            if texts:
                route[name] = listed(texts)
        return route

    def _maps(self, findings: list[Finding], order: list[str]) -> tuple[str, list[WaferMap]] | None:
        """Map the wafer of the worst finding, in the first measurement that has coordinates."""
        profile = self.line.profile
        row = findings[0].example
        for name in (each for flagged in order for each in profile.sources(flagged) or [flagged]):
            view = MeasurementView(self.wafers[row], profile, name)
            if mapped_sites(view.settings) and (maps := wafer_maps(view, self.line.noise[name])):
                unit = f" ({view.settings.unit})" if view.settings.unit else ""
                return f"{name}{unit} across wafer {self.by_wafer['wafer'][row]}", maps
        return None

    def _worst_sites(self, rows: list[int]) -> Iterator[WorstSiteMap]:
        profile = self.line.profile
        for name in filter(profile.worst_site, profile.measurements):
            sites = worst_sites(MeasurementView(self.wafers[rows], profile, name)).drop_nulls("x")
            if sites.height:
                yield WorstSiteMap(name, sites, profile, name, self.line.noise[name])


def _scrapped_wafers(events: list[Json]) -> set[str]:
    """Name those that were scrapped singly, and that no hold has taken back."""
    wafers: set[str] = set()
    for event in events:
        if event["kind"] == "scrap":
            wafers.update(event["wafers"])
        elif event["kind"] == "hold":
            wafers.difference_update(event["wafers"])
    return wafers


def _of_rows(columns: Mapping[str, list[Any]], rows: list[int]) -> Json:
    """Take a lot's part of each column, and leave out those in which it has nothing."""
    parts = {name: [values[row] for row in rows] for name, values in columns.items()}
    return {name: values for name, values in parts.items() if values.count(None) < len(values)}


def _limits(view: MeasurementView, rows: list[int]) -> list[float]:
    limits = np.unique([ends[rows] for ends in view.spec_at_every_site])
    return [float(limit) for limit in limits if np.isfinite(limit)]


def _figures(view: MeasurementView, decimals: int | None) -> dict[str, list[Any]]:
    """Give a measurement's columns. Of several sites they have the mean, the lowest and the highest."""

    def values(numbers: Floats) -> list[float | None]:
        series = pl.Series(numbers).set(pl.Series(~np.isfinite(numbers)), None)
        return (series.round_sig_figs(6) if decimals is None else series.round(decimals)).to_list()

    figures: dict[str, list[Any]] = {
        "u": values(view.u),
        "lower": values(np.fmin.reduce(view.lower, axis=1)),  # the lowest end of any site's interval
        "upper": values(np.fmax.reduce(view.upper, axis=1)),
        "risk": [risk_in_words(risk) for risk in view.table[view.columns.risk]],
    }
    if view.kind.is_class:
        return figures | {
            "predicted": view.predicted_class.to_list(),
            "measured": view.measured_class.to_list(),
        }
    for kind, by_site in (("predicted", view.predicted), ("measured", view.measured)):
        figures[kind] = values(site_mean(by_site))
        if len(view.sites) > 1:
            figures[f"{kind}Low"] = values(np.fmin.reduce(by_site, axis=1))
            figures[f"{kind}High"] = values(np.fmax.reduce(by_site, axis=1))
    return figures
