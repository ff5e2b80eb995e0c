"""A run folder as plain data. One pass over the wafers keeps a bounded number of them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from hcm_monitor.calibration.record import per_wafer
from hcm_monitor.errors import HcmError
from hcm_monitor.method import Bools, Ints
from hcm_monitor.nightly.verdicts import has_reason
from hcm_monitor.profile import Profile
from hcm_monitor.reporting.accuracy import measured_wafers, most_dots
from hcm_monitor.storage.folders import read_json
from hcm_monitor.table import columns

MOST_LOTS = 300  # in the table of all lots
MOST_FLAGGED = 100  # lots whose wafers are read
MOST_SLOTS = 50  # wafers of one lot
MOST_ON_TIMELINE = 2000  # of the flagged wafers, and again of the others
_BATCH = 4096


@dataclass(frozen=True)
class Run:
    summary: dict[str, Any]
    profile: Profile
    lots: pl.DataFrame  # the worst MOST_LOTS
    wafers: pl.DataFrame  # the worst MOST_SLOTS of each of the worst flagged lots, in input order
    in_run: Counter[str]  # how many wafers each of those lots has in this run
    updated: pl.DataFrame
    timeline: pl.DataFrame  # a sample: row, time, flagged, doubt, novelty
    measured: dict[str, pl.DataFrame]  # a sample per measurement
    groups: dict[str, pl.DataFrame]  # per context column: totals by value
    missed: dict[str, tuple[int, int]]  # trusted predictions over their tolerance, of how many
    classes: dict[str, Counter[str]]  # how often each class is predicted
    chosen: pl.DataFrame | None


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 16) as file:
            yield file
    except (OSError, pa.ArrowException):
        raise HcmError("This file is missing or damaged.", "Score the wafers again.", path) from None


def _batches(file: pq.ParquetFile, names: list[str] | None = None) -> Iterator[pl.DataFrame]:
    """At least one, so that an empty table still has its columns."""
    if not file.metadata.num_rows:
        yield pl.DataFrame(file.read(names))
    for group in range(file.num_row_groups):
        for batch in file.iter_batches(_BATCH, [group], names, use_threads=False):
            yield pl.DataFrame(batch)
        pa.default_memory_pool().release_unused()  # polars cannot reuse it


def _take(file: pq.ParquetFile, rows: Ints) -> pl.DataFrame:
    """Whole rows, by rising number, read a column at a time."""
    starts = np.cumsum([0, *(file.metadata.row_group(i).num_rows for i in range(file.num_row_groups))])
    group = np.searchsorted(starts, rows, "right") - 1
    wanted = {int(i): rows[group == i] - starts[i] for i in np.unique(group)}

    def column(field: pa.Field) -> pa.Array:
        parts = (file.read_row_group(i, [field.name], False)[0].take(at) for i, at in wanted.items())
        return pa.chunked_array([c for part in parts for c in part.chunks], field.type).combine_chunks()

    table = pa.table([column(field) for field in file.schema_arrow], file.schema_arrow.names)
    pa.default_memory_pool().release_unused()
    return pl.DataFrame(table)


def _scanned(profile: Profile) -> list[str]:
    """The columns that are read of every wafer."""
    names = ["lot", "wafer", "time", "status", "reasons", "novelty", "updated", "severity"]
    for name in profile.measurements:
        names += [f"{kind}_{name}" for kind in ("u", "threshold", "error")]
        names += [f"{kind}_{site}" for kind in ("pred", "measured") for site in profile.targets(name)]
    return [*names, *columns.context_columns(profile).values()]


def _doubt(profile: Profile) -> pl.Expr:
    """u over its threshold, in the measurement nearest to a flag."""
    return pl.max_horizontal(pl.col(f"u_{m}") / pl.col(f"threshold_{m}") for m in profile.measurements)


class _Pass:
    """What is kept of the batches seen so far."""

    def __init__(self, summary: dict[str, Any], profile: Profile, lots: list[str]) -> None:
        self.counts, self.profile, self.lots = summary["counts"], profile, lots
        self.rng = np.random.default_rng(0)
        self.kept: dict[str, pl.DataFrame] = {}
        self.in_run, self.over, self.judged = Counter[str](), Counter[str](), Counter[str]()
        self.classes = {name: Counter[str]() for name, m in profile.measurements.items() if m.kind == "class"}
        self.rows = 0

    def add(self, batch: pl.DataFrame) -> None:
        batch = batch.with_row_index("row", self.rows)
        self.rows += batch.height
        self._lots(batch)
        updated = batch.filter(batch["updated"]).select("lot", "wafer", "reasons")
        self.kept["updated"] = self._with("updated", updated).head(MOST_SLOTS)
        self._timeline(new := batch.filter(~batch["updated"]))
        self._groups(new)
        for name, counts in self.classes.items():
            counts.update(new[f"pred_{self.profile.targets(name)[0]}"].drop_nulls())
        # Not by status: a large error flags a wafer once it is measured, and would never be counted.
        trusted = batch.select(~has_reason("uncertain", "unfamiliar")).to_series().to_numpy()
        for name in self.profile.measurements:
            self._measured(batch, name, trusted)

    def _with(self, key: str, more: pl.DataFrame) -> pl.DataFrame:
        if key in self.kept and more.is_empty():
            return self.kept[key]
        return pl.concat([self.kept.get(key, more.clear()), more], rechunk=True)

    def _lots(self, batch: pl.DataFrame) -> None:
        mine = batch.select("row", "lot", "severity").filter(pl.col("lot").is_in(self.lots))
        self.in_run.update(mine["lot"])
        place = pl.col("severity").rank("ordinal", descending=True).over("lot")
        self.kept["wafers"] = self._with("wafers", mine).filter(place <= MOST_SLOTS)

    def _timeline(self, new: pl.DataFrame) -> None:
        flagged = new["status"] == "flagged"
        of = np.where(flagged, self.counts["flagged"], self.counts["scored"] - self.counts["flagged"])
        drawn = (self.rng.random(new.height) * of < MOST_ON_TIMELINE) & (
            new["status"] != "unscored"
        ).to_numpy()
        points = new.select("row", "time", "novelty", flagged=flagged, doubt=_doubt(self.profile))
        self.kept["timeline"] = self._with("timeline", points.filter(drawn))

    def _groups(self, new: pl.DataFrame) -> None:
        status = pl.col("status")
        for name, ours in columns.context_columns(self.profile).items():
            each = new.select(
                value=pl.col(ours),
                wafers=pl.col("row").is_not_null().cast(pl.Int64),
                flagged=(status == "flagged").cast(pl.Int64),
                unscored=(status == "unscored").cast(pl.Int64),
                doubt=_doubt(self.profile),
            )
            self.kept[f"by {name}"] = self._with(f"by {name}", each).group_by("value").sum()

    def _measured(self, batch: pl.DataFrame, name: str, trusted: Bools) -> None:
        """Keeps the wafers with the lowest random draws, which is a fair sample of any number."""
        found = measured_wafers(batch, self.profile, name)
        found = found.with_columns(draw=self.rng.random(found.height))
        self.kept[f"of {name}"] = self._with(f"of {name}", found).bottom_k(most_dots(self.profile), by="draw")
        tolerance = per_wafer(self.profile.measurements[name].tolerance, batch, self.profile)
        excess = (batch[f"error_{name}"].to_numpy() - tolerance)[trusted]
        self.over[name] += int((excess > 0).sum())
        self.judged[name] += int((~np.isnan(excess)).sum())


def _chosen(path: Path) -> pl.DataFrame | None:
    """measure_next.csv, less the apostrophes that keep Excel from running a name."""
    if not path.is_file():
        return None
    table = pl.read_csv(path.read_bytes(), infer_schema=False).select("lot", "wafer", "reason")
    return table.with_columns(pl.all().fill_null("").str.replace(r"^'([=+\-@\t\r])", "$1"))


def load_run(folder: Path) -> Run:
    summary = read_json(folder / "summary.json", "run")
    profile = Profile.model_validate(summary["calibration"]["profile"])
    with _opened(folder / "lots.parquet") as file:
        lots = next(_batches(file)).head(MOST_LOTS)
    seen = _Pass(summary, profile, lots.filter(status="flagged")["lot"].head(MOST_FLAGGED).to_list())
    with _opened(folder / "wafers.parquet") as file:
        for batch in _batches(file, _scanned(profile)):
            seen.add(batch)
        wafers = _take(file, seen.kept["wafers"]["row"].cast(pl.Int64).to_numpy())
    return Run(
        summary,
        profile,
        lots,
        wafers,
        seen.in_run,
        seen.kept["updated"],
        seen.kept["timeline"],
        {name: seen.kept[f"of {name}"].sort("draw") for name in profile.measurements},
        {name: seen.kept[f"by {name}"] for name in profile.columns.context},
        {name: (seen.over[name], seen.judged[name]) for name in profile.measurements},
        seen.classes,
        _chosen(folder / "measure_next.csv"),
    )
