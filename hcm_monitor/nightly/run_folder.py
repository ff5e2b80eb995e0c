"""The tables of a run folder, written in input order and a bounded number of rows at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from hcm_monitor.history.incident_records import Incident
from hcm_monitor.logs import KEY
from hcm_monitor.logs.quick_frames import with_series, without
from hcm_monitor.nightly.actions import lot_urgency
from hcm_monitor.nightly.incidents.incident_tables import with_incidents
from hcm_monitor.nightly.older_runs import with_actions, with_spec_columns
from hcm_monitor.nightly.parts import PartResult
from hcm_monitor.profile import Profile
from hcm_monitor.storage.batches import read_batches
from hcm_monitor.storage.scratch import fetch
from hcm_monitor.storage.tables import scan_parquet, write_excel_csv, write_frames, write_long_csv
from hcm_monitor.table.columns import OUT_AS_MEASURED, context_columns, each_measurement, has_any_error


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def wafers(self) -> Path:
        return self.path / "wafers.parquet"

    @property
    def wafers_csv(self) -> Path:
        return self.path / "wafers.csv"

    @property
    def lots(self) -> Path:
        return self.path / "lots.parquet"

    @property
    def measured_late(self) -> Path:
        """Exists only if it has rows."""
        return self.path / "measured_late.parquet"

    @property
    def flagged_lots(self) -> Path:
        return self.path / "flagged_lots.csv"

    @property
    def measure_next(self) -> Path:
        return self.path / "measure_next.csv"

    @property
    def incidents(self) -> Path:
        return self.path / "incidents.csv"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    def new_wafers(self) -> pl.LazyFrame:
        return scan_parquet(self.wafers).filter(~pl.col("updated"))

    def late_wafers(self) -> pl.LazyFrame:
        if self.measured_late.exists():
            return scan_parquet(self.measured_late)
        return scan_parquet(self.wafers).clear()


def write_tables(
    folder: RunFolder,
    parts: list[PartResult],
    incidents: Sequence[Incident],
    profile: Profile,
    earlier_run: RunFolder | None,
) -> None:
    """`earlier_run` is of the same night, and its wafers stay in."""
    wafers: Iterable[pl.DataFrame] = _in_input_order(parts)
    lots = pl.concat(part.lots for part in parts)
    late: Iterable[pl.DataFrame] = (fetch(part.measured_late) for part in parts)
    has_wafers = lots.height > 0
    if earlier_run and has_wafers:
        earlier = with_spec_columns(scan_parquet(earlier_run.wafers).collect(), profile)
        merged = _overlay(earlier, pl.concat(wafers), KEY)
        wafers = [merged.sort("updated", maintain_order=True)]
        earlier_lots = with_actions(scan_parquet(earlier_run.lots).collect(), earlier, profile)
        lots = _overlay(earlier_lots, lots, ["lot"])
        late = [_late_of_both(earlier_run.late_wafers().collect(), pl.concat(late), merged, profile)]
    write_frames(folder.wafers, wafers, compression="snappy")  # it is read again at once, and more than once
    write_frames(folder.measured_late, (rows for rows in late if rows.height))
    lots = with_incidents(lots, incidents).sort(lot_urgency(), "lot", descending=[True, False])
    lots.write_parquet(folder.lots)
    lists = pl.col("reasons", OUT_AS_MEASURED, "incidents")
    write_excel_csv(folder.flagged_lots, lots.filter(status="flagged").with_columns(lists.list.join("; ")))


def write_wafers_csv(folder: RunFolder, profile: Profile) -> None:
    """wafers.parquet without the columns that only programs need, and with each lot's action."""
    about = [*KEY, "time", *context_columns(profile).values(), "status"]
    verdict = ["reasons", OUT_AS_MEASURED, "risk", "updated", "note"]
    figures = []
    for columns in each_measurement(profile):
        figures += [columns.risk, columns.u]
        for site in zip(columns.pred, columns.lower, columns.upper, columns.measured, strict=True):
            figures += site
    actions = scan_parquet(folder.lots).select("lot", "action").collect()

    def for_people(wafers: pl.DataFrame) -> pl.DataFrame:
        action = wafers[:, ["lot"]].join(actions, "lot", "left", nulls_equal=True, maintain_order="left")
        lists = [wafers[name].list.join("; ") for name in ("reasons", OUT_AS_MEASURED)]
        return with_series(wafers, [action["action"], *lists])[:, [*about, "action", *verdict, *figures]]

    write_long_csv(folder.wafers_csv, map(for_people, read_batches(folder.wafers, about + verdict + figures)))


def _late_of_both(
    earlier: pl.DataFrame, later: pl.DataFrame, wafers: pl.DataFrame, profile: Profile
) -> pl.DataFrame:
    """Each wafer's error in each measurement stands once: among the new wafers, or else here."""
    errors = [columns.error for columns in each_measurement(profile)]
    both = pl.concat([earlier, later], how="diagonal_relaxed").select(later.columns)
    late = both.with_columns(pl.col(errors).forward_fill().over(KEY)).unique(
        KEY, keep="last", maintain_order=True
    )
    new = wafers.filter(~pl.col("updated")).unique(KEY, keep="last").select(*KEY, *errors)
    counted = late.select(KEY).join(new, KEY, how="left", maintain_order="left")
    late = late.with_columns(pl.when(counted[error].is_null()).then(error) for error in errors)
    return late.filter(has_any_error(profile))


def _overlay(earlier: pl.DataFrame, later: pl.DataFrame, key: list[str]) -> pl.DataFrame:
    """The rows of `earlier` that `later` does not replace, then `later`."""
    kept = earlier.join(later, key, how="anti", maintain_order="left")
    return pl.concat([kept, later], how="diagonal_relaxed").select(later.columns)


def _in_input_order(parts: list[PartResult]) -> Iterator[pl.DataFrame]:
    """Merge the parts, each of which is sorted by `row`, holding about one slice of each in memory."""
    unread = [iter(part.wafers) for part in parts]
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
        merged = pl.concat(ready, rechunk=True)  # from which rows are picked much sooner
        yield without(merged, "row")[merged.select(pl.arg_sort_by("row", *KEY)).to_series(), :]
