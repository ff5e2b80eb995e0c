"""Bringing the site up to date with a history. Only what the new nights touch is read."""

from dataclasses import dataclass, replace
from pathlib import Path

from hcm_monitor.disposition.records import OpenLot, write_sheet
from hcm_monitor.disposition.words import by_action, open_lots
from hcm_monitor.history.latest import KnownLine, line_on
from hcm_monitor.history.line_log import whole_log
from hcm_monitor.history.line_state import incidents_in
from hcm_monitor.history.open_lots import book_on_record
from hcm_monitor.history.runs import History
from hcm_monitor.reports.search import Link, standing_remarks
from hcm_monitor.storage.atomic import hidden_beside, locked
from hcm_monitor.storage.documents import check_replaceable
from hcm_monitor.storage.tables import write_long_csv
from hcm_monitor.trending.capability import CapabilityRow, capability_table
from hcm_monitor.trending.folder import (
    Edition,
    SiteFolder,
    copy_reports,
    renew_parts,
    settings_of,
    write_catalogue,
)
from hcm_monitor.trending.groups import Window, last_weeks, model_changes
from hcm_monitor.trending.lot_sums import Digest
from hcm_monitor.trending.pages import Site, measurement_page, totals_of, write_site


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


def refresh(history: History, folder: Path, weeks: int) -> TrendsResult:
    line = line_on(history)
    check_replaceable(folder, "trends", overwrite=True)
    site = SiteFolder(folder)
    with locked(hidden_beside(folder, "lock"), folder):
        folder.mkdir(exist_ok=True)
        before, kept = site.resume(history, settings_of(line))
        edition = _up_to_date(before, history)
        digest = renew_parts(site, history, line, edition.nights, before.last_run, kept)
        site.save_digest(digest)
        copy_reports(site, history)
        content = _content(site, history, line, edition, digest, weeks)
        write_catalogue(
            site,
            digest,
            line,
            content.incidents,
            content.reports,
            standing_remarks(content.open_lots, content.log),
        )
        write_sheet(site.open_lots, OpenLot, content.open_lots)
        rows = [row for page in content.pages for row in page.rows]
        write_long_csv(site.capability, [capability_table(rows)])
        write_site(site, content)
        site.save_edition(edition)
    return TrendsResult(
        index=site.index,
        nights=len(edition.nights),
        new_nights=len(edition.nights) - len(before.nights),
        reports=sum(link.href is not None for link in content.reports.values()),
        lots=content.totals.lots + content.totals.other_lots,
        charted_lots=content.totals.lots,
        open_incidents=[incident.id for incident in content.incidents if incident.is_unaccepted],
        open_lots=by_action(content.open_lots),
        capability=rows,
    )


def _up_to_date(edition: Edition, history: History) -> Edition:
    nights = [history.night(run) for run in history.runs if run > edition.last_run]
    return replace(edition, nights=[*edition.nights, *nights])


def _content(
    site: SiteFolder, history: History, line: KnownLine, edition: Edition, digest: Digest, weeks: int
) -> Site:
    incidents = incidents_in(history, with_ended=True)
    window = Window(
        line=line,
        digest=last_weeks(digest, weeks),
        incidents=incidents,
        maintenance=history.responses.maintenance,
        model_changes=model_changes(edition.nights),
    )
    names = enumerate(line.profile.measurements, start=1)
    standing = book_on_record(history).now_standing
    return Site(
        open_lots=open_lots(standing),
        lapsed=standing.lapsed,
        log=whole_log(history),
        history=history.folder,
        window=window,
        totals=totals_of(window.digest, digest),
        nights=edition.nights,
        reports={
            night.run: Link(f"report of {night.day}", site.link_to(night.run)) for night in edition.nights
        },
        incidents=incidents,
        pages=[measurement_page(window, name, f"measurement-{number}.html") for number, name in names],
    )
