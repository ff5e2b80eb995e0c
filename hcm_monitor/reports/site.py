"""Bringing the site up to date with a history, and writing its overview and its log."""

import time
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import polars as pl

from hcm_monitor.disposition.records import ACTIONS, ClosedLots, OpenLot, write_sheet
from hcm_monitor.disposition.words import by_action, entry_in_words, open_lots, total_in_words
from hcm_monitor.history.latest import line_on
from hcm_monitor.history.line_log import whole_log
from hcm_monitor.history.line_state import book_on_record
from hcm_monitor.history.records import NightRecord
from hcm_monitor.history.runs import History
from hcm_monitor.model.saved import Period
from hcm_monitor.reports.capability import CapabilityRow, capability_table
from hcm_monitor.reports.display import Headline, moment, write_page
from hcm_monitor.reports.lot_sums import LotSums
from hcm_monitor.reports.measurement_page import MeasurementPage
from hcm_monitor.reports.search import Entry, Link, Remarks, packed_catalogue
from hcm_monitor.reports.site_charts import Window, sampling_charts
from hcm_monitor.reports.site_folder import Edition, SiteFolder
from hcm_monitor.storage.atomic import hidden_beside, locked
from hcm_monitor.storage.documents import check_replaceable
from hcm_monitor.storage.tables import write_long_csv
from hcm_monitor.wording import counted

_MOST_ESCAPES = 40  # lots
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
        sums = folder.renew(nights, last_run, kept_sums)
        folder.copy_reports()
        site = Site(folder, nights, sums, weeks)
        capability = [row for page in site.pages for row in page.rows]
        folder.write_search("catalogue", site.catalogue())
        write_sheet(path / "open_lots.csv", OpenLot, site.open_lots)
        write_long_csv(path / "capability.csv", [capability_table(capability)])
        site.write_pages()
        folder.save(Edition(settings=folder.settings, nights=nights))
    return TrendsResult(
        index=path / "index.html",
        nights=len(nights),
        new_nights=len(nights) - len(kept_nights),
        reports=sum(link.href is not None for link in site.reports.values()),
        lots=site.totals.lots + site.totals.other_lots,
        charted_lots=site.totals.lots,
        open_incidents=[incident.id for incident in site.window.incidents if incident.is_unaccepted],
        open_lots=by_action(site.open_lots),
        capability=capability,
    )


class Totals:
    """Counts of the lots that are `charted`, and of the others in the `whole` history."""

    def __init__(self, charted: pl.DataFrame, whole: pl.DataFrame) -> None:
        self.period = Period.of(charted.lazy())
        self.lots = charted["lot"].n_unique()
        self.other_lots = whole["lot"].n_unique() - self.lots
        self.wafers = charted["wafers"].list.len().sum()
        self.measured = charted["measured"].sum()
        self.out = int(charted["out"].sum())  # wafers measured out of spec
        self.other_out = int(whole["out"].sum()) - self.out
        self.escaped = charted["escaped"].sum()
        escapes = charted.filter(pl.col("escaped") > 0).group_by("lot", maintain_order=True)
        self.escapes = escapes.agg(pl.sum("escaped")).reverse().head(_MOST_ESCAPES).rows()


class Site:
    """All that the pages show. `nights` has the oldest first."""

    def __init__(self, folder: SiteFolder, nights: list[NightRecord], sums: LotSums, weeks: int) -> None:
        self.folder = folder
        self.nights = nights
        self.lots = sums.lots
        self.window = Window(folder.history, folder.line, nights, sums, weeks)
        self.totals = Totals(self.window.sums.lots, sums.lots)
        self.standing = book_on_record(folder.history).now_standing
        self.open_lots = open_lots(self.standing)
        self.log = whole_log(folder.history)
        names = enumerate(folder.line.profile.measurements, start=1)
        self.pages = [MeasurementPage(self.window, name, f"measurement-{i}.html") for i, name in names]
        self.reports = {}  # by run
        for night in nights:
            copy = folder.report(night.run)
            href = copy.relative_to(folder.path).as_posix() if copy.exists() else None
            self.reports[night.run] = Link(f"report of {night.day}", href)

    def catalogue(self) -> str:
        """Pack the search's list of lots, the newest first. Each says why it is open, or what closed it."""
        incidents = defaultdict(list)
        for incident in self.window.incidents:
            for lot in incident.lots:
                incidents[lot].append(Link(f"incident {incident.id}", f"log.html#{incident.id}"))
        standing = defaultdict(lambda: Remarks("none"))
        last_entries = {entry.subject: entry for entry in self.log if entry.new in ACTIONS}
        for lot, entry in last_entries.items():
            standing[lot] = Remarks("scrapped" if entry.is_whole_scrap else "none", entry_in_words(entry))
        for each in reversed(self.open_lots):
            note = f"Since {moment(each.since)}. {each.why} Ends when: {each.ends_when}"
            standing[each.lot] = Remarks(each.action, note)

        lots = self.lots.reverse().group_by("lot", maintain_order=True)
        rows = lots.agg(pl.first("part"), pl.col("wafers").explode(), pl.col("run").unique().sort())
        entries = []
        for lot, part, wafers, runs in rows.iter_rows():
            links = [self.reports[run] for run in runs[-3:]] + incidents[lot]
            entries.append(Entry(lot=lot, part=part, wafers=wafers, links=links, standing=standing[lot]))
        elsewhere = "A lot that waits for its last step is not here yet."
        return packed_catalogue(entries, self.window.profile, elsewhere)

    def write_pages(self) -> None:
        """Write the overview last, so that it never links to what is not there yet."""
        shared = {
            "site": self,
            "profile": self.window.profile,
            "history": str(self.folder.history.folder),
            "actions": {lot.lot: lot.action for lot in self.open_lots},
            "edition": time.time_ns() // 10**6,  # makes a browser ask again for the search's files
        }
        path = self.folder.path
        for page in self.pages:
            title = Headline("unflagged", page.name)
            write_page(path / page.file, "measurement.html", title, page=page, **shared)
        title = Headline("unflagged", "Log of the line")
        write_page(path / "log.html", "log.html", title, entries=self.log[-_MOST_LOGGED:], **shared)
        ongoing = [incident for incident in reversed(self.window.incidents) if incident.state != "ended"]
        write_page(
            path / "index.html",
            "front.html",
            self._headline(),
            ongoing=sorted(ongoing, key=lambda incident: incident.state == "fine"),
            closed=self._closed_lately(),
            charts=sampling_charts(self.window) if self.totals.lots else [],
            nights=self.nights[-_MOST_NIGHTS:],
            **shared,
        )
        for old in set(path.glob("measurement-*.html")) - {path / page.file for page in self.pages}:
            old.unlink()

    def _headline(self) -> Headline:
        """Lead with the lots that are open now; then the last night, and incidents that nobody accepted."""
        night = self.nights[-1]
        ongoing = [incident for incident in self.window.incidents if incident.is_unaccepted]
        title = f"Night of {night.day}: {night.verdict.removesuffix('.') or 'no verdict is on record'}"
        text = "No incident is open. A lot with no flag is not proven good."
        if ongoing:
            text = f"{counted(len(ongoing), 'incident')} {'is' if len(ongoing) == 1 else 'are'} going on."
        elif night.is_in_doubt:
            text = "That night had blind spots or warnings. Read its report before you skip any measurement."

        if night.outcome == "failed":
            headline = Headline("failed", title, text)
        elif night.outcome == "flagged" or any(incident.holds for incident in ongoing):
            headline = Headline("flagged", title, text)
        elif night.outcome == "unflagged":
            headline = Headline("doubtful" if ongoing or night.is_in_doubt else "unflagged", title, text)
        else:
            warning = "That is not an all clear."
            headline = Headline("empty", title, f"{warning} {text}" if ongoing else warning)

        still_open = by_action(self.open_lots)
        if total := total_in_words(still_open):
            headline = Headline(headline.tone, f"Open now: {total}", f"{title}. {headline.text}")
        elif night.outcome == "flagged":
            headline.text = f"No lot is open now. {headline.text}"
        headline.allow_for(still_open, has_escape_target=night.sampling is not None)
        return headline

    def _closed_lately(self) -> list[str]:
        """Say which lots the last run has closed, and people since the run before it."""
        before = self.nights[-2].scored_at if len(self.nights) > 1 else None
        since = datetime.fromisoformat(before or _LONG_AGO)
        recent = []
        for entry in self.log:
            is_by_a_person_since = entry.run is None and entry.time and entry.time > since
            if is_by_a_person_since or entry.run == self.nights[-1].run:
                recent.append(entry)
        lines = ClosedLots.of(recent, {lot.lot for lot in self.open_lots if lot.action == "hold"}).lines
        if self.standing.lapsed:
            lines.append(f"Let go unmeasured in the whole history: {counted(self.standing.lapsed, 'lot')}.")
        return lines
