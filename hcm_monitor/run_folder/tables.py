"""The files of a run folder. Its tables are written in input order, a bounded number of rows at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import polars as pl

from hcm_monitor.alerts.records import Alert, Incident
from hcm_monitor.disposition.book import LotBook
from hcm_monitor.profile import Profile
from hcm_monitor.readers.frames import with_series, without
from hcm_monitor.scoring.standing import requests_in, with_standing_actions
from hcm_monitor.scoring.state import rows_for
from hcm_monitor.scoring.step import Decisions
from hcm_monitor.storage.tables import (
    ParkedFrame,
    fetch,
    read_batches,
    read_excel_csv,
    scan_parquet,
    write_long_csv,
)
from hcm_monitor.table import columns
from hcm_monitor.table.columns import OUT_AS_MEASURED, each_measurement, has_any_error
from hcm_monitor.wafers import KEY

_EXCEL_COLUMNS = 16_384
_MOST_SITES = 49  # the usual pattern. Of more, wafers.csv has only the mean and the extremes
_INCIDENT_COLUMNS = pl.Schema(
    dict.fromkeys(["id", "kind", "column", "value", "subject"], str)
    | {"since": datetime, "size": float, "state": str, "lots": list[str], "action": str, "unit": str}
    | {"until": datetime, "change": str, "holds": bool, "text": str, "rivals": list[str]}
    | {"answered_by": str, "answered_at": pl.Datetime("us", "UTC"), "note": str, "title": str}
)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.summary = path / "summary.json"
        self.wafers = path / "wafers.parquet"
        self.wafers_csv = path / "wafers.csv"
        self.lots = path / "lots.parquet"
        self.measured_late = path / "measured_late.parquet"  # exists only if it has rows
        self.causes = path / "causes.parquet"  # an earlier release's folder lacks it
        self.flagged_lots = path / "flagged_lots.csv"
        self.measure_next = path / "measure_next.csv"
        self.open_lots = path / "open_lots.csv"  # exists only with a history
        self.incidents = path / "incidents.csv"
        self.whole_lots = path / "whole_lots"  # likewise; see `history.whole_lots`
        self.report = path / "report.html"


@dataclass(frozen=True, kw_only=True)
class RunTables:
    wafers: Iterable[pl.DataFrame]
    measured_late: Iterable[pl.DataFrame]
    lots: pl.DataFrame
    causes: pl.DataFrame
    chosen: pl.DataFrame | None  # None if no list was asked for
    measured_twice: int = 0  # wafers that have a result both among the new ones and among the late ones

    @classmethod
    def of(cls, decisions: Decisions) -> "RunTables":
        return cls(
            wafers=_in_input_order([part.wafers for part in decisions.parts]),
            measured_late=(fetch(part.measured_late) for part in decisions.parts),
            lots=decisions.lots,
            causes=decisions.causes,
            chosen=decisions.chosen,
        )

    def after(self, earlier: RunFolder, profile: Profile, book: LotBook) -> "RunTables":
        """Add the wafers of an earlier run into the same folder, and what is left of its list to measure."""
        first = scan_parquet(earlier.wafers).collect()
        wafers = _overlay(first, pl.concat(self.wafers), KEY)
        was_new = rows_for(wafers, first.filter(~pl.col("updated")).unique(KEY), KEY)["updated"].is_not_null()
        wafers = wafers.with_columns(pl.col("updated") & ~was_new)  # whatever came later, it is this night's
        wafers = wafers.sort("updated", maintain_order=True)
        late = pl.concat(self.measured_late)
        if earlier.measured_late.exists():
            late = pl.concat([scan_parquet(earlier.measured_late).collect(), late], how="diagonal_relaxed")
        late = _each_error_once(late[:, wafers.columns], wafers, profile)
        measured = wafers.filter(has_any_error(profile))
        lots = _overlay(scan_parquet(earlier.lots).collect(), self.lots, ["lot"])
        causes = self.causes
        if earlier.causes.exists():
            causes = _overlay(scan_parquet(earlier.causes).collect(), causes, ["lot"])
        chosen = self.chosen
        if earlier.measure_next.exists() and not profile.sampling.escapes:  # whose list is always whole
            gauged = [name for name, each in profile.measurements.items() if each.columns]
            has_all = [columns.columns_of(profile, name).is_measured for name in gauged]
            complete = pl.concat([measured, late]).filter(has_all)
            done = pl.concat([complete[:, KEY], requests_in(book).settled[:, KEY]])
            chosen = _still_to_measure(earlier, chosen, done)
        return RunTables(
            wafers=[wafers],
            measured_late=[late],
            lots=with_standing_actions(lots, book),
            causes=causes,
            chosen=chosen,
            measured_twice=late.join(measured.filter(~pl.col("updated")), KEY, how="semi").height,
        )


def _still_to_measure(earlier: RunFolder, later: pl.DataFrame | None, done: pl.DataFrame) -> pl.DataFrame:
    """Join the earlier list, less the wafers that are `done`, and the later one."""
    chance = pl.col("chance").cast(pl.Float64, strict=False)
    first = read_excel_csv(earlier.measure_next).with_columns(chance, random=pl.col("random") == "true")
    first = first.join(done, KEY, "anti", maintain_order="left")
    both = pl.concat(each.drop("rank") for each in (first, later) if each is not None)
    ranked = both.unique(KEY, keep="first", maintain_order=True).with_row_index("rank", offset=1)
    return ranked[:, first.columns]


def write_wafers_csv(folder: RunFolder, profile: Profile) -> None:
    """Write wafers.parquet without the columns that only programs need, and with each lot's action."""
    labels = columns.context_columns(profile) | columns.batch_columns(profile)
    about = [*KEY, "time", *labels.values(), "status"]
    verdict = ["reasons", OUT_AS_MEASURED, "risk", "updated", "note"]
    most_sites = min(_MOST_SITES, _EXCEL_COLUMNS // (5 * len(profile.measurements)))  # a site has 4 columns
    summaries: dict[str, pl.Expr] = {}
    figures = []
    for name, each in zip(profile.measurements, each_measurement(profile), strict=True):
        own = columns.site_summaries(profile, name) if len(each.pred) > most_sites else {}
        summaries |= own
        figures += [
            each.risk,
            each.u,
            *(own or each.public_by_site),
            *columns.worst_site_columns(profile, name),
        ]
    actions = scan_parquet(folder.lots).select("lot", "action").collect()

    def for_people(wafers: pl.DataFrame) -> pl.DataFrame:
        action = wafers[:, ["lot"]].join(actions, "lot", "left", nulls_equal=True, maintain_order="left")
        lists = [wafers[name].list.join("; ") for name in ("reasons", OUT_AS_MEASURED)]
        added = [action["action"], *lists, *wafers.select(**summaries)]
        return with_series(wafers, added)[:, [*about, "action", *verdict, *figures]]

    stored = [name for name in about + verdict + figures if name not in summaries]
    stored += dict.fromkeys(site for summary in summaries.values() for site in summary.meta.root_names())
    write_long_csv(folder.wafers_csv, map(for_people, read_batches(folder.wafers, stored)))


def incident_table(incidents: Sequence[Incident]) -> pl.DataFrame:
    """Make the table of incidents.csv."""
    rows = [dict(vars(incident)) for incident in incidents]
    for row in rows:
        if answer := row.pop("answer"):
            row.update(answered_by=answer.by, answered_at=answer.at, note=answer.note)
    table = pl.DataFrame(rows, schema=_INCIDENT_COLUMNS).with_columns(
        pl.col("lots", "rivals").list.join("; ")
    )
    return table.with_columns(pl.col(pl.String).replace("", None))


def with_incidents(lots: pl.DataFrame, alerts: Sequence[Alert]) -> pl.DataFrame:
    """Add the ids of each lot's incidents to a table of lots."""
    pairs = [(lot, alert.id) for alert in alerts if alert.is_incident for lot in alert.lots]
    ids = pl.DataFrame(pairs, schema={"lot": pl.String, "incidents": pl.String}, orient="row")
    lots = lots.join(ids.group_by("lot").agg("incidents"), "lot", how="left", maintain_order="left")
    return lots.with_columns(pl.col("incidents").fill_null([]))


def _each_error_once(both: pl.DataFrame, wafers: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Merge two runs' late results, so that each error stands once: among the new wafers, or else here."""
    errors = [each.error for each in each_measurement(profile)]
    late = both.with_columns(pl.col(errors).forward_fill().over(KEY))
    late = late.unique(KEY, keep="last", maintain_order=True)
    new = wafers.filter(~pl.col("updated")).unique(KEY, keep="last").select(*KEY, *errors)
    counted = rows_for(late, new, KEY)
    late = late.with_columns(pl.when(counted[error].is_null()).then(error) for error in errors)
    return late.filter(has_any_error(profile))


def _overlay(earlier: pl.DataFrame, later: pl.DataFrame, key: list[str]) -> pl.DataFrame:
    """Keep the rows of `earlier` that `later` does not replace, then `later`."""
    kept = earlier.join(later, key, how="anti", maintain_order="left")
    return pl.concat([kept, later], how="diagonal_relaxed").select(later.columns)


def _in_input_order(parts: list[list[ParkedFrame]]) -> Iterator[pl.DataFrame]:
    """Merge the parts, each of which is sorted by `row`, holding about one slice of each in memory."""
    unread = [iter(slices) for slices in parts]
    loaded = [fetch(next(slices)) for slices in unread]
    slice_rows = max(rows.height for rows in loaded)
    yield loaded[0].clear().drop("row")  # so that a run without wafers has its columns
    while any(rows.height for rows in loaded):
        # No part has an unread row below this one.
        safe_row = min(rows["row"][-1] for rows in loaded if rows.height)
        ready = []
        for i, rows in enumerate(loaded):
            count = rows["row"].search_sorted(safe_row, "right")
            ready.append(rows.head(count))
            loaded[i] = rows.slice(count)
            if loaded[i].height <= slice_rows // 2:
                following = next(unread[i], None)
                if following is not None:
                    loaded[i] = pl.concat([loaded[i], fetch(following)])
        merged = pl.concat(ready, rechunk=True)  # rows are picked much faster from one chunk
        yield without(merged, "row")[merged.select(pl.arg_sort_by("row", *KEY)).to_series(), :]
