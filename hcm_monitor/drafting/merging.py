"""Whether the chosen ids would make one wafer of rows that look like several, and what to do then."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import polars as pl

from hcm_monitor.drafting import vocabulary
from hcm_monitor.drafting.classifying import Sample
from hcm_monitor.drafting.following import step_time
from hcm_monitor.drafting.identifying import MAX_SLOT, UNIQUE_ENOUGH, could_be_lot_of, roughness, shared_names
from hcm_monitor.drafting.structure import MANY_ROWS, Ids, Table, find_table
from hcm_monitor.logs.names import Selection
from hcm_monitor.logs.shapes.id_reuse import wafer_numbers
from hcm_monitor.logs.shapes.rows import FILE_NAME, ROW_NUMBER
from hcm_monitor.profile import fold
from hcm_monitor.profile.schema import Route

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
