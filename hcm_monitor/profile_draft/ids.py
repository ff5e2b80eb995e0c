"""Which columns identify a lot and a wafer.

They are chosen by name, and then checked: rows with the same ids must not look like different wafers.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

import numpy as np
import polars as pl

from hcm_monitor.profile import fold
from hcm_monitor.profile.schema import Route
from hcm_monitor.profile_draft import vocabulary
from hcm_monitor.profile_draft.column_types import Sample
from hcm_monitor.profile_draft.layout import (
    MANY_ROWS,
    Ids,
    Table,
    find_long_columns,
    find_table,
    row_keys,
    whole_number_columns,
)
from hcm_monitor.readers.names import Selection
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
SMOOTH = 0.1  # a roughness, as `_roughness` defines it
UNRELATED = 1.0  # likewise; a signal has less, and the results of separate wafers about 2
MIN_SMOOTH_SHARE = 0.2  # of the columns that vary; the others may be idle, and show only noise

# Slots that have no lot beside them are suspected sooner than other ids, whose repeats are mostly rework.
MANY_VISITS_TO_A_SLOT = 1.2
MANY_RETURNS_OF_ONE_ID = 5  # more than rework explains, as when a reader writes NOREAD
SLOT_PAUSE = timedelta(minutes=10)  # longer than a wafer waits between two chambers
WAFER_PAUSE = timedelta(hours=12)  # as the reader's default for `traces.rework_gap`
REUSED_AFTER = Route().ids_reused_after  # the reader then tells the wafers apart by itself

# Of the variance between wafers. One wafer's repeats show nearly none of it, and different wafers all.
DIFFERENT_WAFERS_SHARE = 0.5
REPEATED_RESULT_SHARE = 0.15  # a target with less is of one wafer, however noisy the columns beside it
MAX_COMPARED_COLUMNS = 50  # plenty for a median


def find_ids(samples: Sequence[Sample], targets: Selection) -> Ids:
    """Choose the ids. If those with the likely names merge wafers, look for better ones or ask the user."""
    shared = set.intersection(*({fold(name) for name in sample.names()} for sample in samples))
    ids = _ids_by_name(samples, shared, targets)
    visits = _merged_wafers(ids, samples, targets)
    if visits is None:
        return ids
    wafer = ids.wafer[0]
    sample = visits.table.sample
    if len(samples) == 1 and wafer == FILE_NAME and visits.table.kind == "wide":
        return Ids(ids.lot, (ROW_NUMBER,))

    names = [*sample.text, *whole_number_columns(sample)]
    names = [name for name in names if fold(name) in shared and name not in targets]
    if len(samples) == 1 and sample.cells[FILE_NAME].count():
        names.append(FILE_NAME)
    for name in _possible_separators(visits, names):
        is_lot = ids.lot is None and _could_be_lot_of(sample, name, wafer)
        better = Ids(name, ids.wafer) if is_lot else Ids(ids.lot, (*ids.wafer, name))
        if visits.are_told_apart_by(name) and _merged_wafers(better, samples, targets) is None:
            where = "file to file" if name == FILE_NAME else f"one {name} to the next"
            return replace(better, note=f"The ids in {wafer} repeat from {where}, so a wafer needs both.")

    if len(samples) == 1 and visits.table.kind != "long" and visits.by_slot_alone:
        turns = min(visits.rows.height, sample.count_changes(wafer))
        if len(sample) < MANY_ROWS * turns:  # the slots take turns, with one row each
            note = f"The ids in {wafer} come round again with other readings, so each row is one wafer."
            return Ids(ids.lot, (ROW_NUMBER,), note)
    return replace(ids, question=_question(visits), asked_of=sample)


def is_numbered_like_slots(sample: Sample, name: str) -> bool:
    return name in sample.numbers and sample.numbers[name].is_between(0, MAX_SLOT).all()


def step_time(sample: Sample) -> str | None:
    """Find the column that says when a table's step was run."""
    times = list(sample.times)
    of_process = [name for name in times if not vocabulary.EXPORT_TIME.fits(name)]
    return vocabulary.PROCESS_TIME.best_in(of_process or times)


def _ids_by_name(samples: Sequence[Sample], shared: set[str], targets: Selection) -> Ids:
    """Choose among the `shared` columns. The narrowest table shows best what tells wafers apart."""
    sample = min(samples, key=lambda sample: (_looks_like_sites_or_trace(sample), len(sample.cells)))
    names = [name for name in sample.names() if fold(name) in shared and sample.cells[name].count()]

    lot = vocabulary.LOT.best_in(names)
    wafer = _find_wafer(sample, [name for name in names if name != lot], lot)
    if wafer is None:
        return Ids(lot, (FILE_NAME,) if _file_is_wafer(sample, targets) else (ROW_NUMBER,))

    lot = lot or _carrier_of_slots(sample, names, wafer)
    added = _column_completing_id(sample, names, [lot, wafer] if lot else [wafer])
    if lot is None and added and _could_be_lot_of(sample, added, wafer):
        return Ids(added, (wafer,))
    wafer_columns = (wafer,) if added is None else (wafer, added)
    return Ids(lot or _lot_stand_in(sample, names, wafer_columns), wafer_columns)


def _find_wafer(sample: Sample, names: list[str], lot: str | None) -> str | None:
    if proper := vocabulary.WAFER_ID.best_in(names):
        return proper
    stand_ins = vocabulary.WAFER_STAND_IN.all_in(names)
    stand_ins = [name for name in stand_ins if not (vocabulary.CONTEXT + vocabulary.SITE).fits(name)]
    slot = vocabulary.SLOT.best_in(names)
    if slot is None:
        most_for_context = min(MAX_CONTEXT, len(sample) / 2)
        return next((name for name in stand_ins if sample.count_distinct(name) > most_for_context), None)

    # An id of its own leaves the slot free to be an input.
    slots = sample.count_distinct(slot)
    wafers = sample.count_distinct(lot, slot) if lot else slots
    return next((name for name in stand_ins if sample.count_distinct(name) == wafers > slots), slot)


def _carrier_of_slots(sample: Sample, names: list[str], wafer: str) -> str | None:
    """Find the cassette, since slot 1 of one is not slot 1 of the next, however alike the two wafers are."""
    slots = sample.count_distinct(wafer)
    for name in vocabulary.CARRIER.all_in(names):
        if name != wafer and slots <= MAX_SLOT and slots < UNIQUE_ENOUGH * sample.count_distinct(name, wafer):
            return name
    return None


def _column_completing_id(sample: Sample, names: list[str], ids: list[str]) -> str | None:
    """Find a category such as the stage, if each wafer has one row for each of its values."""
    if sample.count_distinct(*ids) > UNIQUE_ENOUGH * len(sample) or find_long_columns(sample):
        return None
    category = vocabulary.CONTEXT + vocabulary.STEP + vocabulary.LOT_STAND_IN
    categories = [name for name in names if name not in ids and (name in sample.text or category.fits(name))]
    enough = UNIQUE_WITH_ADDED_COLUMN * len(sample)
    completing = [name for name in categories if sample.count_distinct(*ids, name) >= enough]
    for name in completing:
        if name in sample.text and sample.count_distinct(name) <= MAX_CONTEXT:
            return name
    return next(iter(completing), None)


def _could_be_lot_of(sample: Sample, name: str, wafer: str) -> bool:
    """Tell whether a column that separates wafers with the same id behaves like their lot."""
    wafer = sample.spelled(wafer)
    if sample.count_distinct(wafer) > MAX_SLOT or (vocabulary.CONTEXT + vocabulary.STEP).fits(name):
        return False
    return sample.count_changes(name) < sample.count_changes(wafer)


def _lot_stand_in(sample: Sample, names: list[str], wafer_columns: Sequence[str]) -> str | None:
    wafers = sample.count_distinct(*wafer_columns)
    for name in vocabulary.LOT_STAND_IN.all_in(names):
        if name not in wafer_columns and MIN_LOTS <= sample.count_distinct(name) <= wafers / 2:
            return name
    return None


def _file_is_wafer(sample: Sample, targets: Selection) -> bool:
    """Tell whether a file with no ids is one wafer's sites or trace.

    Quick rows that each have a result of their own are separate parts, unless they run on as a trace does.
    """
    files = sample.count_distinct(FILE_NAME)
    if not (files and _looks_like_sites_or_trace(sample)):
        return False
    results = [name for name in sample.names() if name in targets]
    result_varies = any(sample.count_distinct(FILE_NAME, name) >= MANY_ROWS * files for name in results)
    if not result_varies or find_long_columns(sample):
        return True
    counter = vocabulary.CLOCK + vocabulary.ID_OR_COUNTER
    is_smooth = []
    for name, column in sample.numbers.items():
        if column.drop_nulls().n_unique() > 1 and not counter.fits(name):
            is_smooth.append(_roughness(column, sample.cells[FILE_NAME]) < SMOOTH)
    return sum(is_smooth) >= MIN_SMOOTH_SHARE * len(is_smooth)


def _looks_like_sites_or_trace(sample: Sample) -> bool:
    if find_long_columns(sample) or vocabulary.CLOCK.best_in(list(sample.numbers)):
        return True
    if len(sample) <= FEW_ROWS:
        return False
    intervals = (times.dt.epoch("s").diff().abs().median() for times in sample.times.values())
    return any(isinstance(seconds, float) and seconds < TRACE_SECONDS for seconds in intervals)


def _roughness(readings: pl.Series, groups: pl.Series) -> float:
    """Compute von Neumann's ratio within groups: the mean square step from row to row, over the variance."""
    rows = pl.DataFrame({"group": groups, "reading": readings}).drop_nulls("reading")
    step = pl.col("reading").diff().over("group").pow(2).mean()
    variance = pl.col("reading").var().over("group").mean()
    return float(rows.select((step / variance).fill_null(float("nan"))).item())


@dataclass(frozen=True)
class _Visits:
    """Each time that a wafer's ids come up in a table, with a row for each site, parameter or step.

    `rows` has `row`, a position in the sample, and the numbers `wafer` and `place`, which stand for the ids
    and for the site, parameter or step.
    """

    table: Table
    rows: pl.DataFrame
    wafer_column: str
    by_slot_alone: bool  # the ids are slot numbers, with no lot

    def beside(self, column: pl.Series) -> pl.DataFrame:
        """Add a column of the sample to the rows, as `value`."""
        return self.rows.with_columns(value=column.gather(self.rows["row"]))

    def are_told_apart_by(self, name: str) -> bool:
        distinct = self.beside(self.table.sample.labels(name)).n_unique(["wafer", "place", "value"])
        return distinct >= UNIQUE_ENOUGH * self.rows.height

    def most_repeated(self) -> tuple[int, int]:
        """Give a row of the ids that come up most often at one place, and how often they do."""
        counts = self.rows.select(pl.len().over("wafer", "place")).to_series()
        position = counts.arg_max() or 0
        return self.rows["row"][position], counts[position]


def _merged_wafers(ids: Ids, samples: Sequence[Sample], targets: Selection) -> _Visits | None:
    """Find the first table in which the same ids often return with the readings of another wafer."""
    if ROW_NUMBER in ids.wafer:
        return None
    for sample in samples:
        visits = _find_visits(sample, ids, targets)
        if not _ids_return_often(visits):
            continue
        repeats_are_numbered = any(map(visits.are_told_apart_by, vocabulary.REPEAT.all_in(sample.names())))
        if not repeats_are_numbered and _readings_differ(visits, targets):
            return visits
    return None


def _find_visits(sample: Sample, ids: Ids, targets: Selection) -> _Visits:
    table = find_table(sample, ids, targets)
    layout = table.layout
    wafer_column = sample.spelled(ids.wafer[0])
    has_lot = FILE_NAME in ids.wafer or vocabulary.LOT.fits(ids.lot or "")
    by_slot_alone = not has_lot and sample.count_distinct(wafer_column) <= MAX_SLOT

    places = [name for name in layout.names() if name != layout.value and name not in sample.times]
    rows = pl.DataFrame({"wafer": row_keys(sample, table.id_columns), "place": row_keys(sample, places)})
    rows = rows.with_row_index("row").with_columns(file=sample.cells[FILE_NAME])

    # Rows that share an id and have times only look like a trace if each has a result of its own.
    results = [column for name, column in sample.numbers.items() if name in targets and table.is_signal(name)]
    if table.kind == "wide" or any(_roughness(column, rows["wafer"]) > UNRELATED for column in results):
        rows = rows.with_columns(visit="row", place=0)
    else:
        # Rows that follow each other are of one visit: those of a site, or else those of a wafer.
        same_visit = ["file", "wafer", "place"] if layout.site or layout.x else ["file", "wafer"]
        starts = pl.struct(same_visit).rle_id().diff().fill_null(1) > 0
        if layout.clock in sample.times:  # two chambers may take turns to write their rows
            rows = rows.with_columns(time=sample.times[layout.clock])
            pause = SLOT_PAUSE if by_slot_alone else WAFER_PAUSE
            starts &= pl.col("time").diff().abs().over("wafer") > pause
        rows = rows.with_columns(starts=starts.fill_null(False))
        rows = rows.with_columns(visit=pl.col("starts").cum_sum().over("wafer"))

    rows = rows.filter(pl.lit(sample.labels(name)).is_not_null() for name in table.id_columns)
    firsts = rows.unique(["wafer", "place", "visit"], keep="first", maintain_order=True)
    if time := step_time(sample):
        timed = firsts.with_columns(time=sample.times[time].gather(firsts["row"]))
        firsts = firsts.with_columns(wafer=wafer_numbers(timed, ["wafer"], REUSED_AFTER))
    return _Visits(table, firsts, wafer_column, by_slot_alone)


def _ids_return_often(visits: _Visits) -> bool:
    """Tell whether most ids come up again, or one id does so far more often than the others."""
    rows = visits.beside(visits.table.sample.labels(visits.wafer_column))
    returns = rows.filter(~pl.struct("wafer", "place").is_first_distinct())
    many = MANY_VISITS_TO_A_SLOT if visits.by_slot_alone else MANY_ROWS
    if rows.height >= many * max(1, rows.height - returns.height):
        return True
    commonest = returns.filter(pl.col("value") == pl.col("value").mode().first())
    is_many = commonest.height >= MANY_RETURNS_OF_ONE_ID * max(1, commonest["place"].n_unique())
    return is_many and commonest.height > returns.height / 2


def _readings_differ(visits: _Visits, targets: Selection) -> bool:
    """Tell whether the targets, or most columns, differ between the visits of one id as between wafers."""
    table = visits.table
    labels = {*table.id_columns, *table.layout.names()} - {table.layout.value}
    names = [name for name in table.sample.numbers if name not in labels]
    results = [name for name in names if name in targets or f"{name}_*" in targets]
    of_results = _share_within_ids(visits, results)
    if of_results is not None and not REPEATED_RESULT_SHARE < of_results < DIFFERENT_WAFERS_SHARE:
        return of_results >= DIFFERENT_WAFERS_SHARE
    return (_share_within_ids(visits, names) or 0) > DIFFERENT_WAFERS_SHARE


def _share_within_ids(visits: _Visits, names: Sequence[str]) -> float | None:
    """Compute how much of the median column's variance lies between the visits of one id."""
    ratio = pl.col("value").var().over("wafer", "place") / pl.col("value").var().over("place")
    shares = []
    for name in names[:MAX_COMPARED_COLUMNS]:
        share = visits.beside(visits.table.sample.numbers[name]).select(ratio.fill_nan(None).mean()).item()
        if share is not None:
            shares.append(share)
    return float(np.median(shares)) if shares else None


def _possible_separators(visits: _Visits, names: Sequence[str]) -> list[str]:
    """Pick the columns whose values several wafers share, the likeliest first."""
    table = visits.table
    sample = table.sample
    names = [name for name in names if name not in (*table.id_columns, *table.layout.names())]
    wafer_changes = sample.count_changes(visits.wafer_column)
    likely = (vocabulary.LOT_STAND_IN + vocabulary.SLOT).all_in(names)
    likely += [name for name in names if sample.count_changes(name) < wafer_changes]
    if table.kind == "long":  # elsewhere, a column that changes quickly may number sites or seconds
        _, most_visits = visits.most_repeated()  # a reading in whole numbers has more values
        likely += [name for name in names if sample.count_distinct(name) <= most_visits]
    return list(dict.fromkeys(likely))


def _question(visits: _Visits) -> str:
    sample = visits.table.sample
    row, count = visits.most_repeated()
    example = ", ".join(f"{name.strip('()')} {sample.labels(name)[row]}" for name in visits.table.id_columns)
    return (
        f"Are these one wafer or several? In {sample.file_of(row)}, the rows of {example} "
        f"hold {count:,} sets of readings, which differ as those of different wafers do."
    )
