"""The search box of a night's report, with as many of its wafers as the page has room for."""

import os
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import polars as pl

from hcm_monitor.history.lookup.known_line import KnownLine
from hcm_monitor.reporting.excerpt import Excerpt
from hcm_monitor.reporting.incident_cards import MOST_CARDS
from hcm_monitor.reporting.search_data import Catalogue, Entry, Link, LotRemarks, part_of
from hcm_monitor.reporting.templating import packed
from hcm_monitor.run_folder.summary import RunSummary
from hcm_monitor.wording import counted

_MOST_BYTES = 450_000  # of a page that must stay under 1.5 MB


@dataclass(frozen=True)
class EarlierNight:
    run: int
    day: str
    href: str | None  # of its report


@dataclass(frozen=True)
class RunSearch:
    catalogue: str  # packed, as is the part
    part: str
    limit: str  # empty if it has every wafer


def earlier_nights(summary: RunSummary, folder: Path, page: Path) -> dict[str, EarlierNight]:
    """By lot."""
    nights: dict[str, EarlierNight] = {}
    for earlier in summary.earlier_reports:
        href = earlier.report and way_between(page.parent, folder.resolve() / earlier.report)
        nights |= dict.fromkeys(earlier.lots, EarlierNight(earlier.run, earlier.day, href))
    return nights


def way_between(folder: Path, page: Path) -> str | None:
    """A link. There is none from one drive to another."""
    folder = folder.resolve()
    if folder.anchor != page.anchor:
        return None
    return quote(os.fsencode(Path(os.path.relpath(page, folder)).as_posix()))


def run_search(run: Excerpt, earlier: dict[str, EarlierNight]) -> RunSearch:
    lots = run.searchable_lots
    while True:
        search = _search(run, lots, earlier)
        size = len(search.catalogue) + len(search.part)
        if size <= _MOST_BYTES or lots.height <= 1:
            return search
        lots = lots.head(max(1, int(0.95 * lots.height * _MOST_BYTES / size)))


def _search(run: Excerpt, lots: pl.DataFrame, earlier: dict[str, EarlierNight]) -> RunSearch:
    line = KnownLine.of(run.summary.calibration)
    wafers = run.searchable.join(lots, "lot", how="semi", nulls_equal=True, maintain_order="left")
    names = wafers.group_by("lot").agg(pl.col("wafer").fill_null(""))
    lots = lots.join(names, "lot", nulls_equal=True, maintain_order="left")
    carded = {incident.id for incident in run.summary.incidents[:MOST_CARDS]}
    entries = []
    remarks: dict[object, LotRemarks] = {}
    for lot in lots.iter_rows(named=True):
        links = [
            Link(f"incident {id}", f"#{id}" if id in carded else None) for id in lot.get("incidents", [])
        ]
        entries.append(Entry(lot=lot["lot"] or "", part="part", wafers=lot["wafer"], links=links))
        note = _not_here(lot["wafers"] - len(lot["wafer"]), earlier.get(lot["lot"]))
        remarks[lot["lot"] or ""] = LotRemarks(action=lot["action"], note=note)

    counts = run.summary.counts
    limit = ""
    if wafers.height < counts.wafers + counts.updated:
        urgent = counted(lots.height, "most urgent lot")
        limit = (
            f"This run is too large for one page: the search has the {urgent} "
            f"of {counts.lots:,}, with {counted(wafers.height, 'wafer')}. Every wafer is in wafers.csv."
        )
    other_nights = "For other nights, see the open lots below, or search the pages of the line over weeks."
    elsewhere = limit or (other_nights if run.summary.history_run else "")
    catalogue = Catalogue.of(entries, line, elsewhere)
    return RunSearch(packed(catalogue), packed(part_of(wafers, line, "lot", remarks)), limit)


def _not_here(wafers: int, earlier: EarlierNight | None) -> str:
    if wafers <= 0:
        return ""
    where = f"see the report of {earlier.day}" if earlier else "see wafers.csv"
    return f"Not shown: {counted(wafers, 'more wafer')} of this lot; {where}."
