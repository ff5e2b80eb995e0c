"""The site's pages, through their templates."""

import time
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from hcm_monitor.alerts.records import Incident
from hcm_monitor.disposition.closed import ClosedLots
from hcm_monitor.disposition.records import LogEntry, OpenLot
from hcm_monitor.disposition.words import by_action
from hcm_monitor.history.stored_state import NightRecord
from hcm_monitor.reporting.headline import Headline
from hcm_monitor.reporting.incident_cards import MOST_CARDS, card_of
from hcm_monitor.reporting.open_lots import listing_of
from hcm_monitor.reporting.search_data import Link
from hcm_monitor.reporting.templating import write_page
from hcm_monitor.trending.charted_weeks import Window
from hcm_monitor.trending.front_page import Totals, headline_of
from hcm_monitor.trending.measurement_page import MeasurementPage
from hcm_monitor.trending.period_charts import sampling_charts
from hcm_monitor.trending.site_folder import SiteFolder
from hcm_monitor.wording import counted

_MOST_NIGHTS = 400  # on the first page
_MOST_LOGGED = 500  # entries on the page of the log
_LONG_AGO = "1970-01-01T00:00+00:00"


@dataclass(frozen=True, kw_only=True)
class Site:
    history: Path
    window: Window
    totals: Totals
    nights: list[NightRecord]  # oldest first, as are the incidents
    reports: dict[int, Link]  # by run
    incidents: list[Incident]
    pages: list[MeasurementPage]
    open_lots: list[OpenLot]
    lapsed: int  # requests to measure, ever
    log: list[LogEntry]


def write_site(folder: SiteFolder, site: Site) -> None:
    """The first page comes last, so that it never links to what is not there yet."""
    profile = site.window.line.profile
    newest_first = site.incidents[::-1]
    actions = {lot.lot: lot.action for lot in site.open_lots}
    cards = [card_of(incident, str(site.history), actions) for incident in newest_first]
    ongoing = [card for card in cards if card.incident.state != "ended"]
    ongoing.sort(key=lambda card: card.incident.state == "fine")

    def write(file: str, template: str, headline: Headline, **data: object) -> None:
        # A browser that holds the search's files of yesterday is made to ask again.
        edition = time.time_ns() // 10**6
        write_page(
            folder.path / file,
            template,
            site=site,
            profile=profile,
            headline=headline,
            edition=edition,
            **data,
        )

    for page in site.pages:
        write(page.file, "measurement.html", Headline("unflagged", page.name, ""), page=page)
    write(
        "log.html",
        "log.html",
        Headline("unflagged", "Log of the line", ""),
        cards=cards,
        entries=site.log[-_MOST_LOGGED:],
    )
    write(
        folder.index.name,
        "front.html",
        headline_of(site.nights[-1], site.incidents, by_action(site.open_lots)),
        listing=listing_of(site.open_lots, _closed_lines(site), str(site.history)),
        cards=ongoing[:MOST_CARDS],
        more_cards=len(ongoing[MOST_CARDS:]),
        charts=sampling_charts(site.window) if site.totals.lots else [],
        nights=site.nights[-_MOST_NIGHTS:],
    )
    for old in folder.path.glob("measurement-*.html"):
        if old.name not in (page.file for page in site.pages):
            old.unlink()


def _closed_lines(site: Site) -> list[str]:
    """Those of the last run, and of people since the run before it."""
    before = datetime.fromisoformat(site.nights[-2].scored_at or _LONG_AGO) if site.nights[1:] else None
    last_run = site.nights[-1].run
    recent = (
        each
        for each in site.log
        if each.run == last_run or (each.run is None and each.time and (before is None or each.time > before))
    )
    lines = ClosedLots.of(recent, {lot.lot for lot in site.open_lots if lot.action == "hold"}).lines
    if site.lapsed:
        lines.append(f"Let go unmeasured in the whole history: {counted(site.lapsed, 'lot')}.")
    return lines
