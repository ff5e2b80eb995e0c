"""Which columns identify a lot and a wafer.

Whether the chosen ids would make one wafer of rows that look like several, and what to do then.

The same wafers in several tables, and when each table saw them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import combinations
from pathlib import Path

import numpy as np
import polars as pl

from hcm_monitor.profile import FileSettings, fold
from hcm_monitor.profile.schema import Route
from hcm_monitor.profile_draft import vocabulary
from hcm_monitor.profile_draft.column_types import Sample
from hcm_monitor.profile_draft.layout import MANY_ROWS, Ids, Table, find_long_columns, find_table
from hcm_monitor.profile_draft.samples import EncodingGuess, Source, header_of, open_source, path_cells
from hcm_monitor.readers.cells import to_labels
from hcm_monitor.readers.formats import naming_file_in_errors
from hcm_monitor.readers.names import Selection
from hcm_monitor.readers.times import TimeReader, join_date_and_clock
from hcm_monitor.wafers.repeats import wafer_numbers
from hcm_monitor.wafers.rows import FILE_NAME, ROW_NUMBER

MAX_CONTEXT = 50  # values; more are more likely ids than tools or products
MAX_SLOT = 50  # two cassettes; a higher wafer number is a serial number
MIN_LOTS = 10  # before a column that is not called a lot is taken for one

# Distinct ids per row. A few repeats are rework, but a column joins the id only if it leaves hardly any.
UNIQUE_ENOUGH = 0.95
UNIQUE_WITH_ADDED_COLUMN = 0.995

# Rows that follow each other faster than wafers can are a trace, if there are enough to tell.
TRACE_SECONDS = 10
FEW_ROWS = 20

# A trace has signals that hardly move from one row to the next, which the readings of separate parts do not.
SMOOTH_STEP = 0.1  # a roughness
MIN_SMOOTH_SHARE = 0.2  # of the columns that vary; the others may be idle, and show only noise


def find_ids(samples: Sequence[Sample], targets: Selection) -> Ids:
    """Ids must be in every table. The narrowest table shows best what it takes to tell wafers apart."""
    shared = shared_names(samples)
    sample = min(samples, key=lambda sample: (_looks_like_sites_or_trace(sample), len(sample.cells)))
    names = [name for name in sample.names() if fold(name) in shared and sample.cells[name].count()]

    lot = vocabulary.LOT.best_in(names)
    wafer = _find_wafer(sample, [name for name in names if name != lot], lot)
    if wafer is None:
        return Ids(lot, (FILE_NAME,) if _file_is_wafer(sample, targets) else (ROW_NUMBER,))

    lot = lot or _carrier_of_slots(sample, names, wafer)
    added = _column_completing_id(sample, names, [lot, wafer] if lot else [wafer])
    if lot is None and added and could_be_lot_of(sample, added, wafer):
        return Ids(added, (wafer,))
    wafer_columns = (wafer,) if added is None else (wafer, added)
    return Ids(lot or _lot_stand_in(sample, names, wafer_columns), wafer_columns)


def shared_names(samples: Sequence[Sample]) -> set[str]:
    """Folded."""
    return set.intersection(*({fold(name) for name in sample.names()} for sample in samples))


def could_be_lot_of(sample: Sample, name: str, wafer: str) -> bool:
    """Given that the column tells apart wafers with the same id."""
    wafer = sample.spelled(wafer)
    if sample.count_distinct(wafer) > MAX_SLOT or vocabulary.CONTEXT.fits(name) or vocabulary.STEP.fits(name):
        return False
    return sample.count_changes(name) < sample.count_changes(wafer)


def is_numbered_like_slots(sample: Sample, name: str) -> bool:
    return name in sample.numbers and sample.numbers[name].is_between(0, MAX_SLOT).all()


def roughness(readings: pl.Series, groups: pl.Series) -> float:
    """The mean square of a step from row to row, over the variance, within groups. 2 for unrelated rows."""
    rows = pl.DataFrame({"group": groups, "reading": readings}).drop_nulls("reading")
    reading = pl.col("reading")
    step = reading.diff().over("group").pow(2).mean()
    variance = reading.var().over("group").mean()
    return float(rows.select((step / variance).fill_null(float("nan"))).item())


def _find_wafer(sample: Sample, names: list[str], lot: str | None) -> str | None:
    if proper := vocabulary.WAFER_ID.best_in(names):
        return proper
    stand_ins = [
        name
        for name in vocabulary.WAFER_STAND_IN.all_in(names)
        if not vocabulary.CONTEXT.fits(name) and not vocabulary.SITE.fits(name)
    ]
    slot = vocabulary.SLOT.best_in(names)
    if slot is None:
        most_for_context = min(MAX_CONTEXT, len(sample) / 2)
        return next((name for name in stand_ins if sample.count_distinct(name) > most_for_context), None)

    # An id of its own leaves the slot free to be an input.
    wafers = sample.count_distinct(lot, slot) if lot else sample.count_distinct(slot)
    for name in stand_ins:
        if sample.count_distinct(name) == wafers and wafers > sample.count_distinct(slot):
            return name
    return slot


def _carrier_of_slots(sample: Sample, names: list[str], wafer: str) -> str | None:
    """Slot 1 of one cassette is not slot 1 of the next, however alike the two wafers are."""
    slots = sample.count_distinct(wafer)
    for name in vocabulary.CARRIER.all_in(names):
        if name != wafer and slots <= MAX_SLOT and slots < UNIQUE_ENOUGH * sample.count_distinct(name, wafer):
            return name
    return None


def _column_completing_id(sample: Sample, names: list[str], ids: list[str]) -> str | None:
    """A category such as the stage, if each wafer has one row for each of its values."""
    if sample.count_distinct(*ids) > UNIQUE_ENOUGH * len(sample) or find_long_columns(sample):
        return None
    categories = [name for name in names if name not in ids and _is_category(sample, name)]
    enough = UNIQUE_WITH_ADDED_COLUMN * len(sample)
    completing = [name for name in categories if sample.count_distinct(*ids, name) >= enough]
    like_context = [
        name for name in completing if name in sample.text and sample.count_distinct(name) <= MAX_CONTEXT
    ]
    return next(iter(like_context or completing), None)


def _is_category(sample: Sample, name: str) -> bool:
    terms = (vocabulary.CONTEXT, vocabulary.STEP, vocabulary.LOT_STAND_IN)
    return name in sample.text or any(term.fits(name) for term in terms)


def _lot_stand_in(sample: Sample, names: list[str], wafer_columns: Sequence[str]) -> str | None:
    wafers = sample.count_distinct(*wafer_columns)
    for name in vocabulary.LOT_STAND_IN.all_in(names):
        if name not in wafer_columns and MIN_LOTS <= sample.count_distinct(name) <= wafers / 2:
            return name
    return None


def _file_is_wafer(sample: Sample, targets: Selection) -> bool:
    """Quick rows that each have a result of their own are parts, unless they run on as a trace does."""
    if not (_looks_like_sites_or_trace(sample) and sample.count_distinct(FILE_NAME)):
        return False
    results = [name for name in sample.names() if name in targets]
    files = sample.count_distinct(FILE_NAME)
    result_varies = any(sample.count_distinct(FILE_NAME, name) >= MANY_ROWS * files for name in results)
    return not result_varies or find_long_columns(sample) is not None or _runs_smoothly(sample)


def _runs_smoothly(sample: Sample) -> bool:
    smooth = []
    for name, column in sample.numbers.items():
        is_counter = vocabulary.CLOCK.fits(name) or vocabulary.ID_OR_COUNTER.fits(name)
        if column.drop_nulls().n_unique() > 1 and not is_counter:
            smooth.append(roughness(column, sample.cells[FILE_NAME]) < SMOOTH_STEP)
    return sum(smooth) >= MIN_SMOOTH_SHARE * len(smooth)


def _looks_like_sites_or_trace(sample: Sample) -> bool:
    """Whatever the ids say."""
    if find_long_columns(sample) or vocabulary.CLOCK.best_in(list(sample.numbers)):
        return True
    if len(sample) <= FEW_ROWS:
        return False
    intervals = (times.dt.epoch("s").diff().abs().median() for times in sample.times.values())
    return any(isinstance(seconds, float) and seconds < TRACE_SECONDS for seconds in intervals)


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


# Slots that have no lot beside them are doubted sooner than other ids, whose repeats are mostly rework.
MANY_VISITS_TO_A_SLOT = 1.2
MANY_RETURNS_OF_ONE_ID = 5  # more than rework explains, as when a reader writes NOREAD
SLOT_PAUSE = timedelta(minutes=10)  # longer than a wafer waits between two chambers
WAFER_PAUSE = timedelta(hours=12)  # as the reader's default for `traces.rework_gap`
REUSED_AFTER = Route().ids_reused_after  # the reader then tells the wafers apart by itself

# Of the variance between wafers. One wafer's repeats show nearly none of it, and different wafers all.
DIFFERENT_WAFERS_SHARE = 0.5
REPEATED_RESULT_SHARE = 0.15  # a target with less is of one wafer, however noisy the columns beside it
MAX_COMPARED_COLUMNS = 50  # plenty for a median
UNRELATED_ROWS = 1.0  # a roughness; a signal has less, and the results of separate wafers about 2


@dataclass(frozen=True)
class CheckedIds:
    ids: Ids
    note: str | None = None  # why they were chosen again
    question: str | None = None  # if they merge wafers, and there is nothing better


@dataclass(frozen=True)
class _Visits:
    """A table's first row of each site or step, for each time that a wafer's ids come up."""

    table: Table
    rows: pl.Series  # positions in the sample
    wafer: pl.Series  # numbers that stand for the ids
    place: pl.Series  # numbers that stand for the site, parameter or step; all alike in a wide table

    def count_distinct(self, *names: str) -> int:
        """How many visits the ids tell apart, with the help of these columns."""
        helpers = _numbered(self.table.sample, names).gather(self.rows)
        return pl.DataFrame({"wafer": self.wafer, "place": self.place, "helpers": helpers}).n_unique()

    def are_told_apart_by(self, name: str) -> bool:
        return self.count_distinct(name) >= UNIQUE_ENOUGH * len(self.rows)

    def counts(self) -> pl.Series:
        """For each visit, how many there are under the same ids and at the same place."""
        keys = pl.DataFrame({"wafer": self.wafer, "place": self.place})
        return keys.select(pl.len().over("wafer", "place")).to_series()

    def share_within(self, name: str) -> float | None:
        """How much of a column's variance is between the visits under one id."""
        readings = self.table.sample.numbers[name].gather(self.rows)
        rows = pl.DataFrame({"wafer": self.wafer, "place": self.place, "reading": readings})
        reading = pl.col("reading")
        shares = reading.var().over("wafer", "place") / reading.var().over("place")
        share: float | None = rows.select(shares.fill_nan(None).mean()).item()
        return share


def check_ids(ids: Ids, samples: Sequence[Sample], targets: Selection) -> CheckedIds:
    merged = _merged_tables(ids, samples, targets)
    if not merged:
        return CheckedIds(ids)
    visits = merged[0]
    wafer = ids.wafer[0]
    sample = visits.table.sample

    if len(samples) == 1 and wafer == FILE_NAME and visits.table.kind == "wide":
        return CheckedIds(Ids(ids.lot, (ROW_NUMBER,)))

    for name in _possible_separators(visits, samples, ids, targets):
        is_lot = ids.lot is None and could_be_lot_of(sample, name, wafer)
        better = Ids(name, ids.wafer) if is_lot else Ids(ids.lot, (*ids.wafer, name))
        if visits.are_told_apart_by(name) and not _merged_tables(better, samples, targets):
            where = "file to file" if name == FILE_NAME else f"one {name} to the next"
            return CheckedIds(better, note=f"The ids in {wafer} repeat from {where}, so a wafer needs both.")

    if len(samples) == 1 and _rows_are_wafers(visits, ids):
        note = f"The ids in {wafer} come round again with other readings, so each row is one wafer."
        return CheckedIds(Ids(ids.lot, (ROW_NUMBER,)), note=note)
    return CheckedIds(ids, question=_question(visits, ids))


def _merged_tables(ids: Ids, samples: Sequence[Sample], targets: Selection) -> list[_Visits]:
    if ROW_NUMBER in ids.wafer:
        return []
    merged = []
    for sample in samples:
        visits = _find_visits(find_table(sample, ids), ids, targets)
        if not _ids_return_often(visits, ids):
            continue
        repeats_are_numbered = any(map(visits.are_told_apart_by, vocabulary.REPEAT.all_in(sample.names())))
        if not repeats_are_numbered and _readings_differ(visits, ids, targets):
            merged.append(visits)
    return merged


def _ids_return_often(visits: _Visits, ids: Ids) -> bool:
    sample = visits.table.sample
    many = MANY_VISITS_TO_A_SLOT if _are_bare_slots(sample, ids) else MANY_ROWS
    if len(visits.rows) >= many * max(1, visits.count_distinct()):
        return True
    labels = sample.labels(sample.spelled(ids.wafer[0])).gather(visits.rows)
    rows = pl.DataFrame({"wafer": visits.wafer, "place": visits.place, "label": labels})
    returns = rows.filter(~pl.struct("wafer", "place").is_first_distinct())
    commonest = returns.filter(pl.col("label") == pl.col("label").mode().first())
    is_many = commonest.height >= MANY_RETURNS_OF_ONE_ID * max(1, commonest["place"].n_unique())
    return is_many and commonest.height > returns.height / 2


def _are_bare_slots(sample: Sample, ids: Ids) -> bool:
    has_lot = ids.lot is not None and vocabulary.LOT.fits(ids.lot)
    if has_lot or FILE_NAME in ids.wafer:
        return False
    return sample.count_distinct(sample.spelled(ids.wafer[0])) <= MAX_SLOT


def _numbered(sample: Sample, names: Sequence[str]) -> pl.Series:
    """A number for each combination of these columns' values."""
    labels = {str(position): sample.labels(name) for position, name in enumerate(names)}
    return pl.DataFrame(labels).hash_rows() if labels else pl.zeros(len(sample), pl.UInt64, eager=True)


def _find_visits(table: Table, ids: Ids, targets: Selection) -> _Visits:
    sample = table.sample
    id_columns = ids.columns_in(sample)
    places = [
        name for name in table.layout.names() if name != table.layout.value and name not in sample.times
    ]
    rows = pl.DataFrame({"wafer": _numbered(sample, id_columns), "place": _numbered(sample, places)})
    rows = rows.with_row_index("row").with_columns(file=sample.cells[FILE_NAME])
    if table.layout.clock in sample.times:
        rows = rows.with_columns(time=sample.times[table.layout.clock])

    if table.kind == "wide" or _has_a_result_in_each_row(table, rows["wafer"], targets):
        rows = rows.with_columns(visit="row", place=0)
    else:
        rows = rows.with_columns(starts=_starts_a_visit(table, ids).fill_null(False))
        rows = rows.with_columns(visit=pl.col("starts").cum_sum().over("wafer"))
    for name in id_columns:
        rows = rows.filter(sample.labels(name).gather(rows["row"]).is_not_null())
    firsts = rows.unique(["wafer", "place", "visit"], keep="first", maintain_order=True)
    if time := step_time(sample):
        timed = firsts.with_columns(time=sample.times[time].gather(firsts["row"]))
        firsts = firsts.with_columns(wafer=wafer_numbers(timed, ["wafer"], REUSED_AFTER))
    return _Visits(table, rows=firsts["row"], wafer=firsts["wafer"], place=firsts["place"])


def _has_a_result_in_each_row(table: Table, wafers: pl.Series, targets: Selection) -> bool:
    """Then it only looks like a trace, since its rows have times and share an id."""
    results = [name for name in table.sample.numbers if name in targets and table.is_signal(name)]
    return any(roughness(table.sample.numbers[name], wafers) > UNRELATED_ROWS for name in results)


def _starts_a_visit(table: Table, ids: Ids) -> pl.Expr:
    """Rows that follow each other are of one visit: those of a site, or else those of a wafer."""
    has_sites = table.layout.site or table.layout.x
    stretch = pl.struct("file", "wafer", "place") if has_sites else pl.struct("file", "wafer")
    comes_up = stretch.rle_id().diff().fill_null(1) > 0
    if table.layout.clock in table.sample.times:  # two chambers may take turns to write their rows
        pause = SLOT_PAUSE if _are_bare_slots(table.sample, ids) else WAFER_PAUSE
        comes_up &= pl.col("time").diff().abs().over("wafer") > pause
    return comes_up


def _readings_differ(visits: _Visits, ids: Ids, targets: Selection) -> bool:
    """Whether the targets, or most columns, differ between the visits under one id as between wafers."""
    sample = visits.table.sample
    layout = visits.table.layout
    labels = {*ids.columns_in(sample), *layout.names()} - {layout.value}
    names = [name for name in sample.numbers if name not in labels]
    results = [name for name in names if name in targets or f"{name}_*" in targets]
    of_results = _median_share(visits, results)
    if of_results is not None and not REPEATED_RESULT_SHARE < of_results < DIFFERENT_WAFERS_SHARE:
        return of_results >= DIFFERENT_WAFERS_SHARE
    return (_median_share(visits, names) or 0) > DIFFERENT_WAFERS_SHARE


def _median_share(visits: _Visits, names: Sequence[str]) -> float | None:
    shares = [share for share in map(visits.share_within, names[:MAX_COMPARED_COLUMNS]) if share is not None]
    return float(np.median(shares)) if shares else None


def _possible_separators(
    visits: _Visits, samples: Sequence[Sample], ids: Ids, targets: Selection
) -> list[str]:
    """Columns that every table has, and whose values several wafers share. The likeliest first."""
    sample = visits.table.sample
    shared = shared_names(samples)
    taken = {*ids.columns_in(sample), *visits.table.layout.names()}
    numbered = [name for name, column in sample.numbers.items() if (column % 1 == 0).all()]
    names = [name for name in (*sample.text, *numbered) if fold(name) in shared and name not in targets]
    if len(samples) == 1 and sample.cells[FILE_NAME].count():
        names.append(FILE_NAME)
    names = [name for name in names if name not in taken]

    wafer_changes = sample.count_changes(sample.spelled(ids.wafer[0]))
    slower = [name for name in names if sample.count_changes(name) < wafer_changes]
    likely = [*vocabulary.LOT_STAND_IN.all_in(names), *vocabulary.SLOT.all_in(names), *slower]
    if visits.table.kind == "long":  # elsewhere, a column that changes quickly may number sites or seconds
        most_visits = visits.counts().to_numpy().max()  # a reading in whole numbers has more values
        likely += [name for name in names if sample.count_distinct(name) <= most_visits]
    return list(dict.fromkeys(likely))


def _rows_are_wafers(visits: _Visits, ids: Ids) -> bool:
    """Slots that take turns, with one row each."""
    sample = visits.table.sample
    if visits.table.kind == "long" or not _are_bare_slots(sample, ids):
        return False
    return len(sample) < MANY_ROWS * min(len(visits.rows), sample.count_changes(ids.wafer[0]))


def _question(visits: _Visits, ids: Ids) -> str:
    sample = visits.table.sample
    counts = visits.counts()
    worst = counts.arg_max() or 0
    row = visits.rows[worst]
    values = {name.strip("()"): sample.labels(name)[row] for name in ids.columns_in(sample)}
    example = ", ".join(f"{name} {value}" for name, value in values.items())
    return (
        f"Are these one wafer or several? In {sample.file_of(row)}, the rows of {example} "
        f"hold {counts[worst]:,} sets of readings, which differ as those of different wafers do."
    )
