"""The same wafers in several tables, and when each table saw them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import polars as pl

from hcm_monitor.drafting import vocabulary
from hcm_monitor.drafting.classifying import Sample
from hcm_monitor.drafting.encoding_guess import EncodingGuess
from hcm_monitor.drafting.sampling import Source, header_of, open_source, path_cells
from hcm_monitor.logs.cells.labels import to_labels
from hcm_monitor.logs.cells.split_times import join_date_and_clock
from hcm_monitor.logs.cells.times import TimeReader
from hcm_monitor.logs.files.formats import naming_file_in_errors
from hcm_monitor.profile import FileSettings, fold

FOLLOWED_WAFERS = 300  # from each table; plenty for a majority, and nothing to hold in memory
MIN_SHARE_IN_COMMON = 0.2  # of the smaller table's wafers; fewer may be rework across a change of columns


@dataclass(frozen=True)
class Sightings:
    """Some wafers of a table: each one's `key`, and its first `time` there, which may be null."""

    sample: Sample
    wafers: pl.DataFrame

    def meets(self, other: "Sightings") -> bool:
        """Whether the tables describe the same wafers, and so are not two stretches of one table."""
        in_common = self.wafers.join(other.wafers, on="key").height
        return in_common > MIN_SHARE_IN_COMMON * min(self.wafers.height, other.wafers.height)

    def precedes(self, other: "Sightings") -> bool:
        """Whether most of the wafers that both tables have came here first."""
        both = self.wafers.join(other.wafers, on="key", suffix="_there")
        came_first = both["time"] < both["time_there"]
        return came_first.sum() > came_first.count() / 2


def step_time(sample: Sample) -> str | None:
    """The column that says when a table's step was run."""
    times = list(sample.times)
    of_process = [name for name in times if not vocabulary.EXPORT_TIME.fits(name)]
    return vocabulary.PROCESS_TIME.best_in(of_process or times)


def follow_wafers(
    samples: Sequence[Sample], key: Sequence[str], sources: Sequence[Source]
) -> list[Sightings]:
    """From the samples if they have wafers in common, which those of long logs seldom do."""
    sampled = [Sightings(sample, _first_times([_sampled_rows(sample, key)])) for sample in samples]
    if all(one.meets(other) for one, other in combinations(sampled, 2)):
        return sampled

    followed = pl.concat(_some_keys(one.wafers) for one in sampled)
    found: list[list[pl.DataFrame]] = [[] for _ in samples]
    for source in sources:
        with naming_file_in_errors(source if isinstance(source, Path) else "frame"):
            position, rows = _look_up(source, samples, key, followed)
        found[position] += rows
    return [Sightings(sample, _first_times(rows)) for sample, rows in zip(samples, found, strict=True)]


def _sampled_rows(sample: Sample, key: Sequence[str]) -> pl.DataFrame:
    keys = _keys({fold(name): column for name, column in sample.cells.items()}, key)
    time = step_time(sample)
    return _rows(keys, sample.times[time] if time else None)


def _look_up(
    source: Source, samples: Sequence[Sample], key: Sequence[str], followed: pl.Series
) -> tuple[int, list[pl.DataFrame]]:
    """Which sample the file is most like, and its rows of the followed wafers. Reads only ids and times."""
    encodings = (sample.settings["encoding"] for sample in samples if "encoding" in sample.settings)
    table, _ = open_source(source, EncodingGuess(chosen=next(encodings, None)))
    header = {fold(name): position for position, name in enumerate(header_of(table))}
    likeness = [_likeness(set(header), sample) for sample in samples]
    closest = likeness.index(max(likeness))
    time_name = step_time(samples[closest]) or ""
    time = fold(time_name)
    clock = fold(samples[closest].time_of_day.get(time_name, ""))
    wanted = {name: header[name] for name in (*map(fold, key), time, clock) if name and name in header}
    if not wanted:
        return closest, []

    settings = FileSettings.model_validate(samples[closest].settings)
    rows = []
    for batch in table.batches(sorted(wanted.values())):
        cells = {fold(name): column for name, column in path_cells(source, batch.height).items()}
        cells |= {name: batch.get_column(str(position)) for name, position in wanted.items()}
        if any(fold(name) not in cells for name in key):
            break
        keys = _keys(cells, key)
        is_followed = keys.is_in(followed.implode())
        times = None
        if time in cells:
            if clock in cells:
                cells[time] = join_date_and_clock(cells[time], cells[clock], clock)
            times = TimeReader(settings).read(cells[time].filter(is_followed), time).values
        rows.append(_rows(keys.filter(is_followed), times))
    return closest, rows


def _likeness(header: set[str], sample: Sample) -> float:
    names = {fold(name) for name in sample.cells}
    return len(header & names) / len(header | names)


def _keys(cells: dict[str, pl.Series], key: Sequence[str]) -> pl.Series:
    """`cells` goes by folded names."""
    labels = {str(position): to_labels(cells[fold(name)], name) for position, name in enumerate(key)}
    return pl.DataFrame(labels).select(key=pl.concat_str(pl.all(), separator="\n")).to_series()


def _rows(keys: pl.Series, times: pl.Series | None) -> pl.DataFrame:
    return keys.to_frame().with_columns(time=pl.lit(times).cast(pl.Datetime("us")))


def _first_times(rows: Sequence[pl.DataFrame]) -> pl.DataFrame:
    nothing = pl.DataFrame(schema={"key": pl.String, "time": pl.Datetime("us")})
    stacked = pl.concat([nothing, *rows]).drop_nulls("key")
    return stacked.group_by("key", maintain_order=True).agg(pl.col("time").min())


def _some_keys(wafers: pl.DataFrame) -> pl.Series:
    stride = max(1, math.ceil(wafers.height / FOLLOWED_WAFERS))
    return wafers["key"].gather_every(stride)
