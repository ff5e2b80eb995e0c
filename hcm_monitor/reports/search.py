"""The data of the search box: a catalogue of lots, and parts that hold their wafers' figures.

templates/search.js reads both as JSON. A part is stored by column, which packs far smaller than by wafer.
A report holds a single part, and the site keeps many in files.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.history.latest import KnownLine
from hcm_monitor.profile import Profile
from hcm_monitor.profile.measurement import specs_in_words
from hcm_monitor.reports.display import MOST_INCIDENTS, decimals_for, moment, packed
from hcm_monitor.reports.excerpt import Excerpt
from hcm_monitor.run_folder.summary import EarlierReport
from hcm_monitor.stats import Floats
from hcm_monitor.stats.metrics import site_mean
from hcm_monitor.table.columns import OUT_AS_MEASURED, context_columns
from hcm_monitor.table.reasons import measurement_of, verdict_in_words
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wafers import KEY
from hcm_monitor.wording import counted, listed, risk_in_words

_MOST_BYTES = 450_000  # of a report, which must stay under 1.5 MB
_OTHER_NIGHTS = "For other nights, see the open lots below, or search the pages of the line over weeks."

Json = dict[str, object]


@dataclass(frozen=True)
class Link:
    text: str
    href: str | None


@dataclass(frozen=True)
class Remarks:
    action: str | None
    note: str = ""


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A lot in the catalogue."""

    lot: str
    part: str
    wafers: list[str]
    links: list[Link]
    standing: Remarks | None = None  # now, which may not be what its part says


def packed_catalogue(entries: list[Entry], profile: Profile, elsewhere: str) -> str:
    """Pack the list of lots. `elsewhere` says where to look for one that it lacks."""
    headings = [
        {"name": name, "unit": measurement.unit, "specs": specs_in_words(measurement)}
        for name, measurement in profile.measurements.items()
    ]
    interval = f"{profile.calibration.coverage:.0%} interval"
    return packed(
        {"entries": entries, "measurements": headings, "interval": interval, "elsewhere": elsewhere}
    )


def packed_part(wafers: pl.DataFrame, line: KnownLine, by: str, remarks: Mapping[object, Remarks]) -> str:
    """Pack some wafers' figures. The column `by` tells their lots apart, and has the keys of `remarks`."""
    wafers = wafers.with_columns(pl.col(KEY).fill_null("")).sort(by, "wafer", maintain_order=True)
    verdicts = wafers.select("status", "reasons", OUT_AS_MEASURED, "note").iter_rows()
    views = [MeasurementView(wafers, line.profile, name) for name in line.profile.measurements]
    part = {
        "lots": list(_lots(wafers, line.profile, by, remarks)),
        "wafer": wafers["wafer"].to_list(),
        "status": wafers["status"].to_list(),
        "verdict": [verdict_in_words(*verdict) for verdict in verdicts],
        "risk": [risk_in_words(risk) for risk in wafers["risk"]],
        "figures": [_figures(view, decimals_for(line.noise[view.name])) for view in views],
    }
    return packed(part)


def _lots(
    wafers: pl.DataFrame, profile: Profile, by: str, remarks: Mapping[object, Remarks]
) -> Iterator[Json]:
    context = context_columns(profile)
    lots = wafers.group_by(key=by, maintain_order=True).agg(
        pl.col("lot").first(),
        pl.col("time").min(),
        pl.col("reasons").explode().drop_nulls().unique(maintain_order=True),
        pl.len(),
        *(pl.col(column).drop_nulls().unique().sort().alias(f"({column})") for column in context.values()),
    )
    first = 0
    for key, lot, time, reasons, count, *values in lots.iter_rows():
        about = [f"{name} {listed(own)}" for name, own in zip(context, values, strict=True) if own]
        yield {
            "lot": lot,
            "remarks": remarks[key],
            "about": " · ".join(filter(None, [*about, moment(time)])),
            "flagged_in": [measurement_of(label) for label in reasons],
            "first": first,  # its wafers' place in the part
            "count": count,
        }
        first += count


def _figures(view: MeasurementView, decimals: int | None) -> Json:
    def values(numbers: Floats) -> list[float | None]:
        series = pl.Series(numbers).set(pl.Series(~np.isfinite(numbers)), None)
        return (series.round_sig_figs(6) if decimals is None else series.round(decimals)).to_list()

    def over_sites(by_site: Floats, column: str) -> Json:
        mean = view.table[column].to_list() if view.kind.is_class else values(site_mean(by_site))
        if len(view.sites) == 1:
            return {"mean": mean, "least": [], "most": []}
        least = values(np.fmin.reduce(by_site, axis=1))
        most = values(np.fmax.reduce(by_site, axis=1))
        return {"mean": mean, "least": least, "most": most}

    return {
        "decimals": decimals,
        "sites": len(view.sites),
        "predicted": over_sites(view.predicted, view.columns.pred[0]),
        "measured": over_sites(view.measured, view.columns.measured[0]),
        "lower": values(np.fmin.reduce(view.lower, axis=1)),  # the lowest end of any site's interval
        "upper": values(np.fmax.reduce(view.upper, axis=1)),
        "risk": [risk_in_words(risk) for risk in view.table[view.columns.risk]],
    }


def run_search(run: Excerpt, earlier: dict[str, EarlierReport]) -> "RunSearch":
    """Make a report's search, with as many of the most urgent lots as the page has room for."""
    lots = run.searchable_lots
    while True:
        search = RunSearch(run, lots, earlier)
        size = len(search.catalogue) + len(search.part)
        if size <= _MOST_BYTES or lots.height <= 1:
            return search
        lots = lots.head(max(1, int(0.95 * lots.height * _MOST_BYTES / size)))


class RunSearch:
    """The `catalogue` and the `part` of some lots of a run, and a `limit` that says what they lack."""

    def __init__(self, run: Excerpt, lots: pl.DataFrame, earlier: dict[str, EarlierReport]) -> None:
        wafers = run.searchable.join(lots, "lot", how="semi", nulls_equal=True, maintain_order="left")
        names = wafers.group_by("lot").agg(pl.col("wafer").fill_null(""))
        lots = lots.join(names, "lot", nulls_equal=True, maintain_order="left")
        anchors = {incident.id: f"#{incident.id}" for incident in run.summary.incidents[:MOST_INCIDENTS]}
        entries = []
        remarks: dict[object, Remarks] = {}
        for lot in lots.iter_rows(named=True):
            name = lot["lot"] or ""
            links = [Link(f"incident {id}", anchors.get(id)) for id in lot.get("incidents", [])]
            entries.append(Entry(lot=name, part="part", wafers=lot["wafer"], links=links))
            note = ""
            if (missing := lot["wafers"] - len(lot["wafer"])) > 0:
                where = f"the report of {earlier[name].day}" if name in earlier else "wafers.csv"
                note = f"Not shown: {counted(missing, 'more wafer')} of this lot; see {where}."
            remarks[name] = Remarks(lot["action"], note)

        counts = run.summary.counts
        self.limit = ""
        if wafers.height < counts.wafers + counts.updated:
            urgent = counted(lots.height, "most urgent lot")
            self.limit = (
                f"This run is too large for one page: the search has the {urgent} "
                f"of {counts.lots:,}, with {counted(wafers.height, 'wafer')}. Every wafer is in wafers.csv."
            )
        elsewhere = self.limit or (_OTHER_NIGHTS if run.summary.history_run else "")
        self.catalogue = packed_catalogue(entries, run.profile, elsewhere)
        self.part = packed_part(wafers, KnownLine.of(run.calibration), "lot", remarks)
