"""Some lots with all that is on record of them, whichever nights that came from, for the pages to show."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Self

import polars as pl
import polars.selectors as cs

from hcm_monitor.disposition.records import LogEntry
from hcm_monitor.disposition.words import entry_in_words, named
from hcm_monitor.history.latest import LOT_NUMBER, KnownLine, standing_wafers, with_let_go, with_lot_verdicts
from hcm_monitor.history.line_log import committed_at
from hcm_monitor.history.runs import History
from hcm_monitor.profile import Profile
from hcm_monitor.profile.measurement import specs_in_words
from hcm_monitor.run_folder.tables import RunFolder
from hcm_monitor.scoring.state import WAFER_NUMBER, Entries
from hcm_monitor.storage.tables import read_batches
from hcm_monitor.table.causes import CAUSES
from hcm_monitor.table.columns import OUT_AS_MEASURED, columns_of
from hcm_monitor.table.reasons import verdict_in_words
from hcm_monitor.wording import counted, listed, rounded

_MOST_WAFERS = 8000  # in one report
_MOST_SITES = 3_000_000  # over all of those, for memory's sake
_MOST_REPLACED = 10  # results of one lot

OLD_SPECS = "old specs"
EVENTS = pl.Schema(
    {
        "lot": pl.String(),
        "run": pl.Int64(),  # for a person's decision, the last run before it
        "day": pl.String(),
        "kind": pl.String(),  # "scored", "measured", "changed", OLD_SPECS, or that of an entry in the log
        "text": pl.String(),
        "action": pl.String(),  # that the lot then took, or "scrapped"
        "wafers": pl.List(pl.String),  # that an entry in the log names
    }
)
_Event = tuple[str, int, str, str]  # its lot, run, kind and text


def most_wafers(profile: Profile) -> int:
    return min(_MOST_WAFERS, _MOST_SITES // len(profile.all_targets()))


@dataclass(frozen=True)
class WholeLots:
    wafers: pl.DataFrame  # as they stand, with LOT_NUMBER and LET_GO
    events: pl.DataFrame  # oldest first
    causes: pl.DataFrame

    @classmethod
    def of(
        cls, history: History, line: KnownLine, lots: pl.Series, entries: Entries, log: Iterable[LogEntry]
    ) -> Self:
        """Gather the lots from their `entries`, and from their part of the line's `log`."""
        wafers, verdicts = with_lot_verdicts(standing_wafers(entries, line.profile), history, line.profile)
        wafers = with_let_go(wafers, entries, verdicts)
        of_wafers = [*_passes(entries), *_results(entries, line), *_changed_verdicts(entries)]
        of_wafers += _old_specs(history, line, wafers)
        return cls(wafers, _in_order(history, of_wafers, log), history.of_lots("causes", lots, CAUSES))

    def write(self, folder: Path) -> None:
        folder.mkdir()
        halved = self.wafers.cast({cs.starts_with("pred_", "lower_", "upper_") & cs.float(): pl.Float32})
        for name, table in vars(replace(self, wafers=halved)).items():
            table.write_parquet(folder / f"{name}.parquet")

    @classmethod
    def read(cls, run: RunFolder, wafers: pl.DataFrame) -> Self:
        """Read what `write` left in a run folder, and add the `wafers` of the lots that began then."""
        wafers = wafers.with_columns(pl.lit(0).alias(LOT_NUMBER), run=pl.lit(0))
        if not run.whole_lots.is_dir():
            causes = pl.concat(read_batches(run.causes)) if run.causes.is_file() else CAUSES.to_frame()
            return cls(wafers, EVENTS.to_frame(), causes)
        kept = cls(
            *(pl.concat(read_batches(run.whole_lots / f"{table.name}.parquet")) for table in fields(cls))
        )
        new = wafers.join(kept.wafers, "lot", how="anti", maintain_order="left")
        return replace(kept, wafers=pl.concat([kept.wafers, new], how="diagonal_relaxed"))


def specs_that_were(history: History, run: int, profile: Profile) -> str:
    """List the specs that were different on that run. Empty if none was."""
    then = history.calibration(run)
    now = {name: specs_in_words(each) for name, each in profile.measurements.items()}
    changed = []
    for name, measurement in then.profile.measurements.items() if then else ():
        if (specs := specs_in_words(measurement)) != now.get(name, []):
            changed.append(f"{name} {'; '.join(specs) or 'had none'}")
    return listed(changed)


def _old_specs(history: History, line: KnownLine, wafers: pl.DataFrame) -> Iterator[_Event]:
    for run, lots in wafers.group_by("lot").agg(pl.max("run")).drop_nulls().group_by("run").agg("lot").rows():
        if specs := specs_that_were(history, run, line.profile):
            text = "The specs have changed since this lot was scored. Some risks may go by the old ones:"
            yield from ((lot, run, OLD_SPECS, f"{text} {specs}.") for lot in lots)


def _in_order(history: History, of_wafers: list[_Event], log: Iterable[LogEntry]) -> pl.DataFrame:
    """Put each run's decisions after what it learned, and a person's after the run that they followed."""
    day_of = cache(lambda run: history.night(run).day)
    rows: list[tuple[object, ...]] = [
        (lot, run, day_of(run), kind, text, None, None) for lot, run, kind, text in of_wafers
    ]
    for entry in log:
        run = entry.run or _run_before(history, entry.time)
        day = day_of(run) if entry.run else f"{entry.time:%Y-%m-%d %H:%M} UTC"
        action = "scrapped" if entry.is_whole_scrap else entry.new
        rows.append((entry.subject, run, day, entry.kind, entry_in_words(entry), action, entry.wafers))
    return pl.DataFrame(rows, EVENTS, orient="row").sort("run", maintain_order=True)


def _run_before(history: History, time: datetime | None) -> int:
    def is_later(run: int) -> bool:
        committed = committed_at(history, run)
        return bool(committed and time and committed > time)

    return history.runs[max(bisect_left(history.runs, True, key=is_later) - 1, 0)]


def _passes(entries: Entries) -> Iterator[_Event]:
    before = pl.col("time").shift().over(WAFER_NUMBER)
    passes = entries.predictions.select(
        "lot",
        "run",
        "wafer",
        is_first=pl.col(WAFER_NUMBER).is_first_distinct(),
        is_rework=(pl.col("time") > before).fill_null(False),
    )
    groups = passes.group_by("lot", "run", "is_first", "is_rework", maintain_order=True).agg("wafer")
    for lot, run, is_first, is_rework, wafers in groups.iter_rows():
        if is_first:
            yield lot, run, "scored", f"The process logs came for {counted(len(wafers), 'wafer')}."
        elif is_rework:
            yield lot, run, "scored", f"Rework: the logs of another pass came for {named(wafers)}."
        else:
            yield lot, run, "scored", f"Corrected logs came for {named(wafers)}."


def _results(entries: Entries, line: KnownLine) -> Iterator[_Event]:
    """Say when results came, and give in full those that a later result or a rework has replaced."""
    results = entries.measurements
    sites = {name: columns_of(line.profile, name).measured for name in line.profile.measurements}
    has_result = pl.any_horizontal(pl.col(own).is_not_null() for own in sites.values())
    for lot, run, wafers in (
        results.filter(has_result).group_by("lot", "run", maintain_order=True).agg("wafer").rows()
    ):
        yield lot, run, "measured", f"Results came for {named(wafers)}."

    results = results.filter(pl.col(WAFER_NUMBER).is_duplicated()).sort(WAFER_NUMBER, maintain_order=True)
    is_same_wafer = pl.col(WAFER_NUMBER) == pl.col(WAFER_NUMBER).shift(-1)
    replaced = defaultdict(list)
    for name, own in sites.items() if results.height else ():
        readings = pl.col(own)
        is_replaced = pl.any_horizontal(readings.is_not_null() & readings.ne_missing(readings.shift(-1)))
        low = pl.min_horizontal(own).alias("low")
        high = pl.max_horizontal(own).alias("high")
        rows = results.filter(is_same_wafer & is_replaced).select("lot", "run", "wafer", low, high)
        for lot, run, wafer, *ends in rows.filter(pl.int_range(pl.len()).over("lot") < _MOST_REPLACED).rows():
            values = dict.fromkeys(
                end if isinstance(end, str) else rounded(end, line.noise[name]) for end in ends
            )
            unit = line.profile.measurements[name].unit
            replaced[lot, run, wafer].append(f"{name} {' to '.join(values)} {unit}".rstrip())
    for (lot, run, wafer), readings_in_words in replaced.items():
        text = f"Wafer {wafer} measured {', '.join(readings_in_words)}."
        yield lot, run, "measured", f"{text} A later result or a rework replaced that."


def _changed_verdicts(entries: Entries) -> Iterator[_Event]:
    verdicts = entries.verdicts.sort(WAFER_NUMBER, maintain_order=True)
    labels = pl.col("reasons", OUT_AS_MEASURED).fill_null([]).list.sort()
    verdicts = verdicts.with_columns(now=pl.struct("status", labels)).with_columns(was=pl.col("now").shift())
    is_same_wafer = pl.col(WAFER_NUMBER) == pl.col(WAFER_NUMBER).shift()
    changes = verdicts.filter(is_same_wafer & (pl.col("now") != pl.col("was")))
    groups = defaultdict(list)
    for lot, run, wafer, *both in changes.select("lot", "run", "wafer", "was", "now").iter_rows():
        was, now = (
            verdict_in_words(each["status"], each["reasons"], each[OUT_AS_MEASURED], None) for each in both
        )
        groups[lot, run, was, now].append(wafer)
    for (lot, run, was, now), wafers in groups.items():
        yield lot, run, "changed", f"The verdict on {named(wafers)} changed from “{was}” to “{now}”."
