"""What the search box knows: a catalogue of lots, and parts that hold their wafers' figures.

templates/search.js reads both. A part is stored by column, which packs far smaller than by wafer.

The search box of a night's report, with as many of its wafers as the page has room for.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import numpy as np
import polars as pl

from hcm_monitor.disposition.records import ACTIONS, LogEntry, OpenLot
from hcm_monitor.disposition.words import entry_in_words
from hcm_monitor.history.latest import KnownLine
from hcm_monitor.profile.words import specs_in_words
from hcm_monitor.reports.display import decimals_for, moment
from hcm_monitor.reports.excerpt import Excerpt
from hcm_monitor.reports.lots import MOST_CARDS
from hcm_monitor.reports.templating import packed
from hcm_monitor.run_folder.summary import RunSummary
from hcm_monitor.stats import Floats
from hcm_monitor.stats.metrics import site_mean
from hcm_monitor.table.columns import OUT_AS_MEASURED, context_columns
from hcm_monitor.table.reasons import measurement_of, verdict_in_words
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wafers import KEY
from hcm_monitor.wording import counted, listed, risk_in_words

Values = list[float | str | None]


@dataclass(frozen=True)
class Link:
    text: str
    href: str | None


@dataclass(frozen=True, kw_only=True)
class LotRemarks:
    action: str | None
    note: str = ""


def standing_remarks(open_lots: Sequence[OpenLot], log: Sequence[LogEntry]) -> dict[str, LotRemarks]:
    """Of each lot that was ever open: why it is, or what closed it."""
    last_entries = {entry.subject: entry for entry in log if entry.new in ACTIONS}
    remarks = {
        lot: LotRemarks(action="scrapped" if entry.is_whole_scrap else "none", note=entry_in_words(entry))
        for lot, entry in last_entries.items()
    }
    for lot in reversed(open_lots):
        note = f"Since {moment(lot.since)}. {lot.why} Ends when: {lot.ends_when}"
        remarks[lot.lot] = LotRemarks(action=lot.action, note=note)
    return remarks


@dataclass(frozen=True, kw_only=True)
class Entry:
    lot: str
    part: str
    wafers: list[str]
    links: list[Link]
    standing: LotRemarks | None = None  # now, which may not be what its part says


@dataclass(frozen=True, kw_only=True)
class Heading:
    """Of one measurement."""

    name: str
    unit: str
    specs: list[str]


@dataclass(frozen=True, kw_only=True)
class Catalogue:
    entries: list[Entry]
    measurements: list[Heading]
    interval: str
    elsewhere: str  # where to look for what it lacks

    @classmethod
    def of(cls, entries: list[Entry], line: KnownLine, elsewhere: str) -> "Catalogue":
        headings = [
            Heading(name=name, unit=measurement.unit, specs=specs_in_words(measurement))
            for name, measurement in line.profile.measurements.items()
        ]
        interval = f"{line.profile.calibration.coverage:.0%} interval"
        return cls(entries=entries, measurements=headings, interval=interval, elsewhere=elsewhere)


@dataclass(frozen=True)
class Spread:
    """Over each wafer's sites. One site has only a mean."""

    mean: Values
    least: Values
    most: Values


@dataclass(frozen=True, kw_only=True)
class Figures:
    """Of one measurement, for each wafer of a part."""

    decimals: int | None
    sites: int
    predicted: Spread
    measured: Spread
    lower: Values  # the lowest end of any site's interval
    upper: Values
    risk: list[str]


@dataclass(frozen=True, kw_only=True)
class PartLot:
    lot: str
    remarks: LotRemarks
    about: str
    flagged_in: list[str]  # measurements
    first: int  # its wafers' place in the part
    count: int


@dataclass(frozen=True, kw_only=True)
class Part:
    lots: list[PartLot]
    wafer: list[str]
    status: list[str]
    verdict: list[str]
    risk: list[str]
    figures: list[Figures]


def part_of(wafers: pl.DataFrame, line: KnownLine, by: str, remarks: Mapping[object, LotRemarks]) -> Part:
    """The column `by` tells the lots apart, and has the keys of `remarks`."""
    wafers = wafers.with_columns(pl.col(KEY).fill_null("")).sort(by, "wafer", maintain_order=True)
    verdicts = wafers.select("status", "reasons", OUT_AS_MEASURED, "note").iter_rows()
    return Part(
        lots=_lots(wafers, line, by, remarks),
        wafer=wafers["wafer"].to_list(),
        status=wafers["status"].to_list(),
        verdict=[verdict_in_words(*verdict) for verdict in verdicts],
        risk=[risk_in_words(risk) for risk in wafers["risk"]],
        figures=[
            _figures(MeasurementView(wafers, line.profile, name), line.noise[name])
            for name in line.profile.measurements
        ],
    )


def _lots(
    wafers: pl.DataFrame, line: KnownLine, by: str, remarks: Mapping[object, LotRemarks]
) -> list[PartLot]:
    context = context_columns(line.profile)
    lots = wafers.group_by(key=by, maintain_order=True).agg(
        pl.col("lot").first(),
        pl.col("time").min(),
        pl.col("reasons").explode().drop_nulls().unique(maintain_order=True),
        pl.len(),
        *(pl.col(column).drop_nulls().unique().sort().alias(f"({column})") for column in context.values()),
    )
    found = []
    first = 0
    for key, lot, time, reasons, count, *values in lots.iter_rows():
        about = [f"{name} {listed(own)}" for name, own in zip(context, values, strict=True) if own]
        found.append(
            PartLot(
                lot=lot,
                remarks=remarks.get(key, LotRemarks(action=None)),
                about=" · ".join(filter(None, [*about, moment(time)])),
                flagged_in=[measurement_of(label) for label in reasons],
                first=first,
                count=count,
            )
        )
        first += count
    return found


def _figures(view: MeasurementView, noise: float) -> Figures:
    decimals = decimals_for(noise)

    def values(numbers: Floats) -> Values:
        series = pl.Series(numbers).set(pl.Series(~np.isfinite(numbers)), None)
        return (series.round_sig_figs(6) if decimals is None else series.round(decimals)).to_list()

    def spread(by_site: Floats) -> Spread:
        ends = (np.fmin.reduce(by_site, axis=1), np.fmax.reduce(by_site, axis=1))
        least, most = map(values, ends) if len(view.sites) > 1 else ([], [])
        return Spread(values(site_mean(by_site)), least, most)

    is_class = view.kind.is_class
    return Figures(
        decimals=decimals,
        sites=len(view.sites),
        predicted=Spread(view.predicted_class.to_list(), [], []) if is_class else spread(view.predicted),
        measured=Spread(view.measured_class.to_list(), [], []) if is_class else spread(view.measured),
        lower=values(np.fmin.reduce(view.lower, axis=1)),
        upper=values(np.fmax.reduce(view.upper, axis=1)),
        risk=[risk_in_words(risk) for risk in view.table[view.columns.risk]],
    )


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
