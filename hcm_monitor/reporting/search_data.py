"""What the search box knows: a catalogue of lots, and parts that hold their wafers' figures.

templates/search.js reads both. A part is stored by column, which packs far smaller than by wafer.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.disposition.records import ACTIONS, LogEntry, OpenLot
from hcm_monitor.disposition.words import entry_in_words
from hcm_monitor.history.lookup.known_line import KnownLine
from hcm_monitor.logs import KEY
from hcm_monitor.method import Floats
from hcm_monitor.method.metrics import site_mean
from hcm_monitor.profile.words import specs_in_words
from hcm_monitor.reporting.display import decimals_for, moment
from hcm_monitor.table.columns import OUT_AS_MEASURED, context_columns
from hcm_monitor.table.reasons import measurement_of, verdict_in_words
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wording import listed, risk_in_words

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
