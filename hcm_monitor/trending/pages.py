"""The site's pages, through their templates.

What the site's first page says of the line as a whole.

One measurement's page: its control charts, capability and maps, and the model's error.
"""

import time
from collections import defaultdict
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import polars as pl
import polars.selectors as cs

from hcm_monitor.alerts.records import Incident
from hcm_monitor.disposition.records import ClosedLots, LogEntry, OpenLot
from hcm_monitor.disposition.words import by_action, total_in_words
from hcm_monitor.history.state_files import NightRecord
from hcm_monitor.model.saved import Period
from hcm_monitor.reports.chart import Chart
from hcm_monitor.reports.headline import Headline, with_tone_of
from hcm_monitor.reports.lots import MOST_CARDS, card_of, listing_of
from hcm_monitor.reports.search import Link
from hcm_monitor.reports.templating import write_page
from hcm_monitor.table.columns import kind_of
from hcm_monitor.trending.capability import CapabilityRow, Track, track_of
from hcm_monitor.trending.charts import (
    MeanMap,
    charted_classes,
    class_chart,
    control_chart,
    mean_maps,
    model_charts,
    sampling_charts,
    shared_axis,
)
from hcm_monitor.trending.folder import SiteFolder
from hcm_monitor.trending.groups import Group, Window, groups_of, in_panels, place_in_words
from hcm_monitor.trending.lot_sums import Digest
from hcm_monitor.wording import counted

_MOST_ESCAPES = 40


@dataclass(frozen=True, kw_only=True)
class Totals:
    """Of the weeks that are charted."""

    period: Period
    lots: int
    other_lots: int  # outside them
    other_out: int  # wafers of those that were measured out of spec
    wafers: int
    measured: int
    out: int  # measured out of spec
    escaped: int
    escapes: list[tuple[str, int]]  # the latest lots that had any, and how many


def totals_of(charted: Digest, whole: Digest) -> Totals:
    lots = charted.lots
    escapes = (
        lots.filter(pl.col("escaped") > 0).group_by("lot", maintain_order=True).agg(pl.col("escaped").sum())
    )
    return Totals(
        period=Period.of(lots.lazy()),
        lots=lots["lot"].n_unique(),
        other_lots=whole.lots["lot"].n_unique() - lots["lot"].n_unique(),
        other_out=int(whole.lots["out"].sum()) - int(lots["out"].sum()),
        wafers=int(lots["wafers"].list.len().sum()),
        measured=int(lots["measured"].sum()),
        out=int(lots["out"].sum()),
        escaped=int(lots["escaped"].sum()),
        escapes=escapes.reverse().head(_MOST_ESCAPES).rows(),
    )


def headline_of(night: NightRecord, incidents: list[Incident], open_lots: dict[str, int]) -> Headline:
    """The lots that are open now come first."""
    headline = _of_night(night, incidents)
    if total := total_in_words(open_lots):
        headline = replace(headline, title=f"Open now: {total}", text=f"{headline.title}. {headline.text}")
    elif night.outcome == "flagged":
        headline = replace(headline, text=f"No lot is open now. {headline.text}")
    return with_tone_of(headline, open_lots, has_target=night.sampling is not None)


def _of_night(night: NightRecord, incidents: list[Incident]) -> Headline:
    """Of the last one, and the incidents that nobody has accepted."""
    title = f"Night of {night.day}: {night.verdict.removesuffix('.') or 'no verdict is on record'}"
    ongoing = [incident for incident in incidents if incident.is_unaccepted]
    text = "No incident is open. A lot with no flag is not proven good."
    if ongoing:
        text = f"{counted(len(ongoing), 'incident')} {'is' if len(ongoing) == 1 else 'are'} going on."
    elif night.is_in_doubt:
        text = "That night had blind spots or warnings. Read its report before you skip any measurement."
    if night.outcome == "failed":
        return Headline("failed", title, text)
    if night.outcome == "flagged" or any(incident.holds for incident in ongoing):
        return Headline("flagged", title, text)
    if night.outcome != "unflagged":
        return Headline("empty", title, f"That is not an all clear. {text if ongoing else ''}".strip())
    return Headline("doubtful" if ongoing or night.is_in_doubt else "unflagged", title, text)


_MOST_IN_OVERVIEW = 12

Charts = dict[Group, list[Chart]]


@dataclass(frozen=True, kw_only=True)
class Panel:
    """A family as a whole, or the values of one column in it."""

    title: str
    is_whole: bool
    charts: list[Chart]
    maps: list[MeanMap]


@dataclass(frozen=True, kw_only=True)
class MeasurementPage:
    name: str
    file: str
    rows: list[CapabilityRow]
    of_families: list[CapabilityRow]  # the least capable, for the overview
    family_rows: int
    panels: list[Panel]
    not_charted: list[str]
    model_charts: list[Chart]
    error: float | None
    coverage: float | None
    measured: int  # wafers
    wild: int  # readings that are left out of the error
    faulty: int  # and of all else


def measurement_page(window: Window, name: str, file: str) -> MeasurementPage:
    profile = window.line.profile
    kind = kind_of(profile.measurements[name])
    table = (window.digest.classes if kind.is_class else window.digest.zones).filter(measurement=name)
    groups = list(groups_of(table, profile, name))
    panels = in_panels(groups)
    charted = [group for panel in panels for group in panel]
    tracks = [] if kind.is_class else _tracks(window, name, table, groups)
    charts = (
        _of_classes(window, name, table, charted) if kind.is_class else _of_levels(window, tracks, charted)
    )
    sums = window.digest.errors.filter(measurement=name).select(cs.numeric().sum()).row(0, named=True)
    return MeasurementPage(
        name=name,
        file=file,
        rows=[track.row for track in tracks],
        of_families=_least_capable([track.row for track in tracks if not track.group.within]),
        family_rows=sum(not track.group.within for track in tracks),
        panels=[
            Panel(
                title=panel[0].panel_title,
                is_whole=not panel[0].within,
                charts=[chart for group in panel for chart in charts[group]],
                maps=mean_maps(window, name, panel) if _is_finest(panel, charted) else [],
            )
            for panel in panels
        ],
        not_charted=[place_in_words(group.place) for group in _left_out(groups, charted)],
        model_charts=model_charts(window, name),
        error=(sums["squares"] / sums["wafers"]) ** kind.error_exponent if sums["wafers"] else None,
        coverage=sums["covered"] / sums["intervals"] if sums["intervals"] else None,
        measured=sums["wafers"],
        wild=sums["wild"],
        faulty=sums["faulty"],
    )


def _least_capable(rows: list[CapabilityRow]) -> list[CapabilityRow]:
    kept = sorted(rows, key=lambda row: row.least_index)[:_MOST_IN_OVERVIEW]
    return [row for row in rows if row in kept]


def _left_out(groups: list[Group], charted: list[Group]) -> list[Group]:
    """A family stands for all that is in it."""
    families = {group.family for group in charted}
    return [
        group for group in groups if group not in charted and (not group.within or group.family in families)
    ]


def _is_finest(panel: list[Group], charted: list[Group]) -> bool:
    """A family's own map is of use only if its tools have none."""
    is_divided = any(group.within and group.family == panel[0].family for group in charted)
    return bool(panel[0].within) or not is_divided


def _tracks(window: Window, name: str, table: pl.DataFrame, groups: list[Group]) -> list[Track]:
    profile = window.line.profile
    unsteady = window.unsteady_lots(name)
    return [
        track_of(rows, group, unsteady, profile)
        for group in groups
        for rows in group.rows_of(table, profile).partition_by("zone")
    ]


def _of_levels(window: Window, tracks: list[Track], charted: list[Group]) -> Charts:
    alike = defaultdict(list)
    for track in tracks:
        if track.group in charted:
            alike[track.group.family, track.row.zone].append(track)
    charts: Charts = {group: [] for group in charted}
    for own in alike.values():
        name = own[0].row.measurement
        y = shared_axis(own, window.line.profile.measurements[name].unit)
        for track in own:
            title = _title(track.group, f"{name}, {track.row.zone}" if track.row.zone else name)
            chart = control_chart(title, track, window, y)
            window.mark_events(chart, name, track.group.place, set(track.dots["lot"]))
            charts[track.group].append(chart)
    return charts


def _of_classes(window: Window, name: str, table: pl.DataFrame, charted: list[Group]) -> Charts:
    charts: Charts = {group: [] for group in charted}
    has_rejects = window.line.profile.measurements[name].has_spec
    for label in [None] if has_rejects or table.is_empty() else charted_classes(table):
        subject = f"share {'rejected' if label is None else f'of “{label}”'}, by {window.period}"
        for group in charted:
            lots = group.rows_of(table, window.line.profile)
            chart = class_chart(_title(group, subject), lots, label, window)
            window.mark_events(chart, name, group.place, set(lots["lot"]))
            charts[group].append(chart)
    return charts


def _title(group: Group, subject: str) -> str:
    return f"{place_in_words(group.within)}: {subject}" if group.within else subject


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
