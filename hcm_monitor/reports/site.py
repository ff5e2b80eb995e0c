"""Bringing the site up to date with a history, and writing its overview and its log."""

import time
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import polars as pl

from hcm_monitor.disposition.records import ClosedLots, LogEntry, OpenLot, write_sheet
from hcm_monitor.disposition.words import open_lots
from hcm_monitor.history.latest import line_on
from hcm_monitor.history.line_log import whole_log
from hcm_monitor.history.line_state import book_on_record, incidents_in, last_evidence
from hcm_monitor.history.records import NightRecord
from hcm_monitor.history.runs import History
from hcm_monitor.model.saved import Period
from hcm_monitor.reports.capability import CapabilityRow, capability_table
from hcm_monitor.reports.display import packed, render, write_page
from hcm_monitor.reports.incident_view import incident_view
from hcm_monitor.reports.lot_sums import LotSums, context_keys
from hcm_monitor.reports.lot_view import Work
from hcm_monitor.reports.measurement_page import MeasurementPage
from hcm_monitor.reports.search import Catalogue, places
from hcm_monitor.reports.site_charts import Window, sampling_charts
from hcm_monitor.reports.site_folder import Edition, SiteFolder
from hcm_monitor.run_folder.verdict import Headline
from hcm_monitor.storage.atomic import hidden_beside, locked, write_text
from hcm_monitor.storage.documents import check_replaceable
from hcm_monitor.storage.tables import write_long_csv

_MOST_MISSED = 20  # lots
_MOST_NIGHTS = 400  # in the overview
_MOST_LOGGED = 500  # entries on the page of the log
_LONG_AGO = "1970-01-01T00:00+00:00"


@dataclass(frozen=True, kw_only=True)
class TrendsResult:
    index: Path
    nights: int
    new_nights: int  # since the last refresh
    reports: int  # nights whose report the site has
    lots: int
    charted_lots: int
    open_incidents: list[str]  # their ids
    open_lots: dict[str, int]  # by action
    capability: list[CapabilityRow]  # as capability.csv has it


def refresh(history: History, path: Path, weeks: int) -> TrendsResult:
    """Write the site, with charts of the last `weeks`. Only the lots that new nights touch are read."""
    folder = SiteFolder(path, history, line_on(history))
    check_replaceable(path, "trends", overwrite=True)
    with locked(hidden_beside(path, "lock"), path):
        path.mkdir(exist_ok=True)
        kept_nights, kept_sums = folder.resume()
        last_run = kept_nights[-1].run if kept_nights else 0
        nights = kept_nights + [history.night(run) for run in history.runs if run > last_run]
        incidents = incidents_in(history, with_ended=True)
        log = whole_log(history)
        standing = book_on_record(history).now_standing
        work = Work(
            open_lots(standing), incidents, _lots_with_news(history, nights, log), str(history.folder)
        )
        sums = folder.renew(nights, last_run, kept_sums, work, log)
        work.hints = {lot: folder.hints.get(lot, "") for lot in work.by_lot}
        folder.copy_reports()
        site = Site(folder, nights, sums, work, Window(history, folder.line, nights, sums, weeks))
        capability = [row for page in site.pages for row in page.rows]
        write_sheet(path / "open_lots.csv", OpenLot, site.work.lots)
        write_long_csv(path / "capability.csv", [capability_table(capability)])
        site.write_views()
        site.write_pages(log, standing.lapsed)
        folder.save(Edition(settings=folder.settings, nights=nights, stamps=folder.stamps, hints=work.hints))
    return TrendsResult(
        index=path / "index.html",
        nights=len(nights),
        new_nights=len(nights) - len(kept_nights),
        reports=len(site.reports),
        lots=sums.lots["lot"].n_unique(),
        charted_lots=site.window.sums.lots["lot"].n_unique(),
        open_incidents=[incident.id for incident in incidents if incident.is_unaccepted],
        open_lots=site.work.counts,
        capability=capability,
    )


def _latest(nights: list[NightRecord], log: list[LogEntry]) -> list[LogEntry]:
    """Keep the entries of the last run, and people's since the run before it."""
    before = nights[-2].scored_at if len(nights) > 1 else None
    since = datetime.fromisoformat(before or _LONG_AGO)
    return [
        each
        for each in log
        if each.run == nights[-1].run or (not each.run and each.time and each.time > since)
    ]


def _lots_with_news(history: History, nights: list[NightRecord], log: list[LogEntry]) -> set[str]:
    judged = history.of_runs("lot_verdicts", history.runs[-1:], pl.Schema({"lot": pl.String()})).collect()
    return {*judged["lot"], *(entry.subject for entry in _latest(nights, log))}


class Site:
    """All that the pages show. `nights` has the oldest first."""

    def __init__(
        self, folder: SiteFolder, nights: list[NightRecord], sums: LotSums, work: Work, window: Window
    ) -> None:
        self.folder = folder
        self.nights = nights
        self.lots = sums.lots
        self.work = work
        self.window = window
        self.period = Period.of(window.sums.lots.lazy())
        names = enumerate(folder.line.profile.measurements, start=1)
        self.pages = [MeasurementPage(window, name, f"measurement-{i}.html") for i, name in names]
        copies = {night.run: folder.report(night.run) for night in nights}
        self.reports = {
            run: copy.relative_to(folder.path).as_posix() for run, copy in copies.items() if copy.exists()
        }

    def write_views(self) -> None:
        """Write the views of the incidents that have changed, the catalogue, and their script."""
        folder = self.folder
        actions = self.work.actions
        for incident in self.window.incidents:
            run = None if incident.state == "ended" else self.nights[-1].run
            if folder.has_changed(incident.id, [incident, run, [actions.get(lot) for lot in incident.lots]]):
                evidence = last_evidence(folder.history, incident.id)
                view = incident_view(incident, evidence, folder.line, actions, self.work.history)
                folder.write_search(incident.id, packed({"incidents": {incident.id: view}}))

        keys = context_keys(self.window.profile)
        known = self.lots.group_by("lot").agg(places(keys), pl.col("wafers").explode(), pl.max("time"))
        lots = folder.parts.join(known, "lot", how="left").sort(
            "time", "lot", descending=True, nulls_last=True
        )
        charts = {
            f"{place}: chart of {page.name}": f"{page.file}#{anchor}"
            for page in self.pages
            for place, anchor in page.anchors.items()
        }
        catalogue = Catalogue(
            lots=lots,
            actions=actions,
            incidents=self.window.incidents[::-1],
            pages=charts,
            reports=self.reports,
            elsewhere="",
        )
        write_text(folder.search_folder / "views.js", render("views.js"))
        folder.write_search("catalogue", catalogue.packed(folder.line))

    def write_pages(self, log: list[LogEntry], lapsed: int) -> None:
        """Write the overview last, so that it never links to what is not there yet."""
        edition = time.time_ns() // 10**6  # makes a browser ask again for the search's files
        shared = {"site": self, "profile": self.window.profile, "edition": edition}
        path = self.folder.path
        for page in self.pages:
            title = Headline("unflagged", page.name)
            write_page(path / page.file, "measurement.html", title, page=page, **shared)
        title = Headline("unflagged", "Log of the line")
        write_page(path / "log.html", "log.html", title, entries=log[-_MOST_LOGGED:], **shared)
        ongoing = [incident for incident in reversed(self.window.incidents) if incident.state != "ended"]
        held = {lot for lot, action in self.work.actions.items() if action == "hold"}
        write_page(
            path / "index.html",
            "front.html",
            self.nights[-1].headline(self.work.counts, ongoing),
            work=self.work,
            incidents=ongoing,
            closed=ClosedLots.of(_latest(self.nights, log), held).lines,
            lapsed=lapsed,
            months=self._by_month().to_dicts(),
            missed={column: self._latest_lots_with(column) for column in ("escaped", "let_go")},
            charts=sampling_charts(self.window) if self.window.sums.lots.height else [],
            nights=self.nights[-_MOST_NIGHTS:],
            **shared,
        )
        for old in set(path.glob("measurement-*.html")) - {path / page.file for page in self.pages}:
            old.unlink()

    def _by_month(self) -> pl.DataFrame:
        months = self.lots.group_by(month=pl.col("time").dt.strftime("%Y-%m")).agg(
            pl.sum("measured", "out", "escaped", "let_go"),
            lots=pl.n_unique("lot"),
            wafers=pl.col("wafers").list.len().sum(),
        )
        return months.sort("month", descending=True)

    def _latest_lots_with(self, column: str) -> list[str]:
        lots = self.lots.filter(pl.col(column) > 0)["lot"].reverse()
        return lots.unique(maintain_order=True).head(_MOST_MISSED).to_list()
