"""Whether the chosen ids would make one wafer of rows that look like several, and what to do then."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import polars as pl

from hcm_monitor.drafting import vocabulary
from hcm_monitor.drafting.classifying import Sample
from hcm_monitor.drafting.identifying import MAX_SLOT, UNIQUE_ENOUGH, could_be_lot_of, shared_names
from hcm_monitor.drafting.structure import MANY_ROWS, Ids, Table, find_table
from hcm_monitor.logs.names import Selection
from hcm_monitor.logs.shapes.rows import FILE_NAME, ROW_NUMBER
from hcm_monitor.profile import fold

# Slots that have no lot beside them are doubted sooner than other ids, whose repeats are mostly rework.
MANY_VISITS_TO_A_SLOT = 1.2
SLOT_PAUSE = timedelta(minutes=10)  # longer than a wafer waits between two chambers
WAFER_PAUSE = timedelta(hours=12)  # as the reader's default for `traces.rework_gap`

# Of the variance between wafers. One wafer's repeats show nearly none of it, and different wafers all.
DIFFERENT_WAFERS_SHARE = 0.5
MAX_COMPARED_COLUMNS = 50  # plenty for a median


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


def check_ids(ids: Ids, samples: Sequence[Sample], targets: Selection) -> CheckedIds:
    merged = _merged_tables(ids, samples)
    if not merged:
        return CheckedIds(ids)
    visits = merged[0]
    wafer = ids.wafer[0]
    sample = visits.table.sample

    if len(samples) == 1 and wafer == FILE_NAME and visits.table.kind == "wide":
        return CheckedIds(Ids(ids.lot, (ROW_NUMBER,)))

    for name in _possible_separators(sample, samples, ids, targets):
        is_lot = ids.lot is None and could_be_lot_of(sample, name, wafer)
        better = Ids(name, ids.wafer) if is_lot else Ids(ids.lot, (*ids.wafer, name))
        if visits.are_told_apart_by(name) and not _merged_tables(better, samples):
            where = "file to file" if name == FILE_NAME else f"one {name} to the next"
            return CheckedIds(better, note=f"The ids in {wafer} repeat from {where}, so a wafer needs both.")

    if len(samples) == 1 and _rows_are_wafers(visits, ids):
        note = f"The ids in {wafer} come round again with other readings, so each row is one wafer."
        return CheckedIds(Ids(ids.lot, (ROW_NUMBER,)), note=note)
    return CheckedIds(ids, question=_question(visits, ids))


def _merged_tables(ids: Ids, samples: Sequence[Sample]) -> list[_Visits]:
    if ROW_NUMBER in ids.wafer:
        return []
    merged = []
    for sample in samples:
        visits = _find_visits(find_table(sample, ids), ids)
        many = MANY_VISITS_TO_A_SLOT if _are_bare_slots(sample, ids) else MANY_ROWS
        if len(visits.rows) < many * max(1, visits.count_distinct()):
            continue
        repeats_are_numbered = any(map(visits.are_told_apart_by, vocabulary.REPEAT.all_in(sample.names())))
        if not repeats_are_numbered and _readings_differ(visits, ids):
            merged.append(visits)
    return merged


def _are_bare_slots(sample: Sample, ids: Ids) -> bool:
    has_lot = ids.lot is not None and vocabulary.LOT.fits(ids.lot)
    if has_lot or FILE_NAME in ids.wafer:
        return False
    return sample.count_distinct(sample.spelled(ids.wafer[0])) <= MAX_SLOT


def _numbered(sample: Sample, names: Sequence[str]) -> pl.Series:
    """A number for each combination of these columns' values."""
    labels = {str(position): sample.labels(name) for position, name in enumerate(names)}
    return pl.DataFrame(labels).hash_rows() if labels else pl.zeros(len(sample), pl.UInt64, eager=True)


def _find_visits(table: Table, ids: Ids) -> _Visits:
    sample = table.sample
    id_columns = ids.columns_in(sample)
    places = [
        name for name in table.layout.names() if name != table.layout.value and name not in sample.times
    ]
    rows = pl.DataFrame({"wafer": _numbered(sample, id_columns), "place": _numbered(sample, places)})
    rows = rows.with_row_index("row").with_columns(file=sample.cells[FILE_NAME])

    if table.kind == "wide":
        comes_up = pl.col("row").is_not_null()
    else:  # an unbroken stretch of rows is one wafer's, but a file's name is unbroken whatever it holds
        by_place = FILE_NAME in ids.wafer and not table.layout.parameter
        comes_up = pl.struct("place" if by_place else "wafer", "file").rle_id().diff().fill_null(1) > 0
    if table.layout.clock in sample.times:  # two chambers may take turns to write their rows
        rows = rows.with_columns(time=sample.times[table.layout.clock])
        pause = SLOT_PAUSE if _are_bare_slots(sample, ids) else WAFER_PAUSE
        comes_up &= pl.col("time").diff().abs().over("wafer") > pause

    rows = rows.with_columns(comes_up=comes_up.fill_null(False))
    rows = rows.with_columns(visit=pl.col("comes_up").cum_sum().over("wafer"))
    for name in id_columns:
        rows = rows.filter(sample.labels(name).gather(rows["row"]).is_not_null())
    firsts = rows.unique(["wafer", "place", "visit"], keep="first", maintain_order=True)
    return _Visits(table, rows=firsts["row"], wafer=firsts["wafer"], place=firsts["place"])


def _readings_differ(visits: _Visits, ids: Ids) -> bool:
    """Whether most columns differ between the visits under one id as they do between wafers."""
    sample = visits.table.sample
    layout = visits.table.layout
    labels = {*ids.columns_in(sample), *layout.names()} - {layout.value}
    names = [name for name in sample.numbers if name not in labels]
    keys = pl.DataFrame({"wafer": visits.wafer, "place": visits.place})
    reading = pl.col("reading")
    share_within = reading.var().over("wafer", "place") / reading.var().over("place")

    shares = []
    for name in names[:MAX_COMPARED_COLUMNS]:
        readings = keys.with_columns(reading=sample.numbers[name].gather(visits.rows))
        share = readings.select(share_within.fill_nan(None).mean()).item()
        if share is not None:
            shares.append(share)
    return bool(shares and np.median(shares) > DIFFERENT_WAFERS_SHARE)


def _possible_separators(
    sample: Sample, samples: Sequence[Sample], ids: Ids, targets: Selection
) -> list[str]:
    """Columns that every table has, and that keep their value for several wafers. The likeliest first."""
    shared = shared_names(samples)
    taken = {*ids.columns_in(sample), *find_table(sample, ids).layout.names()}
    numbered = [name for name, column in sample.numbers.items() if (column % 1 == 0).all()]
    names = [name for name in (*sample.text, *numbered) if fold(name) in shared and name not in targets]
    if len(samples) == 1 and sample.cells[FILE_NAME].count():
        names.append(FILE_NAME)
    names = [name for name in names if name not in taken]

    wafer_changes = sample.count_changes(sample.spelled(ids.wafer[0]))
    slower = [name for name in names if sample.count_changes(name) < wafer_changes]
    return list(dict.fromkeys([*vocabulary.LOT_STAND_IN.all_in(names), *slower]))


def _rows_are_wafers(visits: _Visits, ids: Ids) -> bool:
    """Slots that take turns, with one row each."""
    sample = visits.table.sample
    if visits.table.kind == "long" or not _are_bare_slots(sample, ids):
        return False
    return len(sample) < MANY_ROWS * min(len(visits.rows), sample.count_changes(ids.wafer[0]))


def _question(visits: _Visits, ids: Ids) -> str:
    sample = visits.table.sample
    keys = pl.DataFrame({"wafer": visits.wafer, "place": visits.place})
    counts = keys.select(pl.len().over("wafer", "place")).to_series()
    worst = counts.arg_max() or 0
    row = visits.rows[worst]
    values = {name.strip("()"): sample.labels(name)[row] for name in ids.columns_in(sample)}
    example = ", ".join(f"{name} {value}" for name, value in values.items())
    return (
        f"Are these one wafer or several? The rows of {example} hold {counts[worst]:,} sets of readings, "
        "which differ as those of different wafers do."
    )
