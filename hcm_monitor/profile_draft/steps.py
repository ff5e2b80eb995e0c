"""For logs with a table for each process step: which have a row per run, which is the last, and the join."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, product
from pathlib import Path

import polars as pl

from hcm_monitor.errors import HcmError
from hcm_monitor.profile import FileSettings, fold
from hcm_monitor.profile_draft import vocabulary
from hcm_monitor.profile_draft.column_types import Sample
from hcm_monitor.profile_draft.draft import Draft
from hcm_monitor.profile_draft.ids import UNIQUE_ENOUGH, is_numbered_like_slots, step_time
from hcm_monitor.profile_draft.layout import Ids, Table, find_table, whole_number_columns
from hcm_monitor.profile_draft.samples import EncodingGuess, Source, header_of, open_source, path_cells
from hcm_monitor.readers.cells import to_labels
from hcm_monitor.readers.formats import naming_file_in_errors
from hcm_monitor.readers.names import Selection
from hcm_monitor.readers.s3 import each_on_disk
from hcm_monitor.readers.times import TimeReader, join_date_and_clock
from hcm_monitor.wafers.rows import MOST_ROWS_OF_A_BATCH, ROW_NUMBER

MIN_LOTS_TO_TELL = 3  # ids that so many lots do not repeat are taken to be unique in the fab
FOLLOWED_WAFERS = 300  # from each table; plenty for a majority, and nothing to hold in memory
MIN_SHARE_IN_COMMON = 0.2  # of the smaller table's wafers; fewer may be rework across a change of columns


@dataclass(frozen=True)
class Steps:
    """What the tables of several steps show together. Empty for logs of one step."""

    last: Sample | None = None
    earlier: list[Sample] = field(default_factory=list)  # those whose times show them to come before it
    shared_readings: set[str] = field(default_factory=set)  # folded names that two steps' tables both have


class _Step:
    """A table, and when some of its wafers first appear there."""

    def __init__(self, table: Table, rows: Sequence[pl.DataFrame]) -> None:
        nothing = pl.DataFrame(schema={"key": pl.String, "time": pl.Datetime("us")})
        stacked = pl.concat([nothing, *rows]).drop_nulls("key")
        self.table = table
        self.wafers = stacked.group_by("key", maintain_order=True).agg(pl.col("time").min())

    def meets(self, other: "_Step") -> bool:
        """Tell whether the tables describe the same wafers, and so are not two periods of one table."""
        in_common = self.wafers.join(other.wafers, on="key").height
        return in_common > MIN_SHARE_IN_COMMON * min(self.wafers.height, other.wafers.height)

    def precedes(self, other: "_Step") -> bool:
        """Tell whether most of the wafers that both tables have came here first."""
        both = self.wafers.join(other.wafers, on="key", suffix="_there")
        came_first = both["time"] < both["time_there"]
        return came_first.sum() > came_first.count() / 2


def add_steps(
    draft: Draft,
    logs: Sequence[Sample],
    metrology: Sequence[Sample],
    targets: Selection,
    sources: Sequence[Source],
) -> Steps:
    """Put the steps in order, and draft the time and the join. `sources` are the files of the logs."""
    ids = draft.ids
    if len(logs) + len(metrology) == 1 or ROW_NUMBER in ids.wafer:
        return Steps()
    unique = all(_ids_are_unique(sample, ids) for sample in (*logs, *metrology))
    if len(logs) == 1:
        if unique:  # a lot may still split on its way to the gauge
            _add_join(draft, _lot_of(logs[0], ids), logs, metrology)
        return Steps()
    if unique:
        key = ids.wafer
    elif ids.lot:
        key = (ids.lot, *ids.wafer)
    else:
        raise HcmError(
            f"The ids in {ids.wafer[0]!r} repeat from lot to lot, "
            "and the tables have no lot column in common.",
            "Export every table with the lot, under one name, or with a wafer id that is unique in the fab.",
        )

    steps = _follow_wafers([find_table(sample, ids, targets) for sample in logs], key, sources)
    pairs = [(one.table, other.table) for one, other in combinations(steps, 2) if one.meets(other)]
    if not pairs:
        return Steps()
    last = _last_step(steps, targets)
    earlier = [step.table.sample for step in steps if step.precedes(last)]
    if unique:
        _add_join(draft, _lot_of(last.table.sample, ids), logs, metrology)

    draft.time = step_time(last.table.sample)
    other_times = {fold(name) for step in steps if step is not last for name in step.table.sample.times}
    if fold(draft.time or "") in other_times:
        draft.comments["time"] = "several steps have it; the last step's counts"
    elif earlier:
        draft.comments["time"] = "of the last step, which has the latest times"

    shared_readings = set()
    for one, other in pairs:
        if one.kind == other.kind:  # the reader takes such tables for one if they share an input
            shared_readings |= set(map(fold, one.numbers)) & set(map(fold, other.numbers))
    return Steps(last.table.sample, earlier, shared_readings)


def find_batch_tables(logs: Sequence[Sample]) -> list[Table]:
    """Find the tables that lack the others' wafer id, and have a row for each lot or run."""
    without_wafers = [sample for sample in logs if not vocabulary.WAFER.best_in(sample.names())]
    tables = []
    for sample in without_wafers if len(without_wafers) < len(logs) else ():
        elsewhere = {fold(name) for other in logs if other is not sample for name in other.names()}
        labels = [name for name in (*sample.text, *whole_number_columns(sample)) if fold(name) in elsewhere]
        lot = vocabulary.LOT.all_in(labels)[:1]
        keys = lot + [name for name in vocabulary.RUN.all_in(labels) if name not in lot]
        # Under any other name, a run's id is the column that tells the rows apart.
        unnamed = [[name] for name in sorted(labels, key=sample.count_distinct, reverse=True)]
        for each in filter(None, [keys, *unnamed]):
            if len(sample) <= MOST_ROWS_OF_A_BATCH * sample.count_distinct(*each):
                tables.append(Table(sample, id_columns=each, kind="batch"))
                break
    return tables


def add_batches(draft: Draft, of_batches: Sequence[Table], of_wafers: Sequence[Table], steps: Steps) -> Steps:
    """Draft the ids of runs, and let a table of lots or runs be the last step if its times are the latest."""
    ids = {fold(name): name for table in of_batches for name in table.id_columns}
    draft.batch = [name for folded, name in ids.items() if folded != fold(draft.ids.lot or "")]
    draft.comments["batch"] = "the ids by which a table with one row per run joins"

    timed = [table for table in of_wafers if table.sample.times and steps.last in (None, table.sample)]
    last, *later = (_through_wafers(table, of_wafers) for table in (*timed[:1], *of_batches))
    for step in later:
        if step.table.sample.times and (last.precedes(step) or not last.table.sample.times):
            last = step
    draft.time = step_time(last.table.sample)

    shared = set(steps.shared_readings)
    for table, other in product(of_batches, [*of_batches, *of_wafers]):
        if table is not other:
            shared |= set(map(fold, table.readings)) & set(map(fold, other.readings))
    earlier = [table.sample for table in of_batches if table is not last.table]
    return Steps(last.table.sample, [*steps.earlier, *earlier], shared)


def _through_wafers(table: Table, of_wafers: Sequence[Table]) -> _Step:
    """Give the time of each row of a table to the sampled wafers that have its ids."""
    times = table.sample.times.get(step_time(table.sample) or "")
    rows = _timed(_keys(table.sample.cells, table.id_columns), times).unique("key")
    found = []
    for wafers in of_wafers:
        if set(map(fold, table.id_columns)) <= set(map(fold, wafers.sample.cells)):
            linked = _keys(wafers.sample.cells, table.id_columns).to_frame()
            linked = linked.join(rows, "key", how="left", maintain_order="left")
            found.append(
                _timed(_keys(wafers.sample.cells, sorted(wafers.id_columns, key=fold)), linked["time"])
            )
    return _Step(table, found)


def _last_step(steps: Sequence[_Step], targets: Selection) -> _Step:
    """Find the table that comes before no other. Of several such, the one that comes after the most."""
    steps = [step for step in steps if not _holds_only_results(step.table, targets)] or steps
    timed = [step for step in steps if step.table.sample.times] or steps

    def earliness(step: _Step) -> tuple[int, int]:
        before = sum(step.precedes(other) for other in timed)
        after = sum(other.precedes(step) for other in timed)
        return before, -after

    return min(timed, key=earliness)


def _holds_only_results(table: Table, targets: Selection) -> bool:
    """Recognise a gauge's table that was passed with the logs. It has the latest times, but is no step."""
    others = [name for name in table.readings if name not in targets]
    others = [name for name in others if table.name_in_profile(name) not in targets]
    return len(others) < len(table.readings) and all(map(vocabulary.FINISHED.fits, others))


def _lot_of(sample: Sample, ids: Ids) -> str | None:
    """Find a table's own lot column, which the others need not have."""
    if ids.lot and vocabulary.LOT.fits(ids.lot):
        return ids.lot
    return vocabulary.LOT.best_in(sample.names()) or ids.lot


def _ids_are_unique(sample: Sample, ids: Ids) -> bool:
    """Tell whether a wafer id keeps to one lot. A few may not, as when a wafer is reworked after a split."""
    lot = _lot_of(sample, ids)
    if lot is None:
        return True
    wafer = [sample.spelled(name) for name in ids.wafer]
    if is_numbered_like_slots(sample, wafer[0]):
        return False
    return sample.count_distinct(*wafer) >= UNIQUE_ENOUGH * sample.count_distinct(sample.spelled(lot), *wafer)


def _add_join(draft: Draft, lot: str | None, logs: Sequence[Sample], metrology: Sequence[Sample]) -> None:
    """Join on the wafer id alone if there is a reason to. No table may repeat its ids from lot to lot."""
    if lot is None:
        return
    if not all(fold(lot) in map(fold, sample.names()) for sample in metrology):
        reason = "the metrology has no lot"
    elif not all(fold(lot) in map(fold, sample.names()) for sample in logs):
        reason = "not every table has the lot"
    else:
        wafers = pl.concat(_lots_of_wafers(sample, lot, draft.ids) for sample in (*logs, *metrology)).unique()
        if wafers["key"].is_duplicated().any():
            reason = "some wafers change lots"
        elif wafers["lot"].n_unique() >= MIN_LOTS_TO_TELL:
            reason = "lots may split or be renamed"
        else:
            return
    draft.ids = replace(draft.ids, lot=lot)
    draft.join = "wafer"
    draft.comments["join"] = f"wafer ids are unique in the fab, and {reason}"


def _lots_of_wafers(sample: Sample, lot: str, ids: Ids) -> pl.DataFrame:
    lots = sample.labels(sample.spelled(lot))
    return pl.DataFrame({"key": _keys(sample.cells, ids.wafer), "lot": lots}).drop_nulls()


def _follow_wafers(tables: Sequence[Table], key: Sequence[str], sources: Sequence[Source]) -> list[_Step]:
    """Find when the same wafers were in each table.

    The samples of long logs seldom have wafers in common. Some are then looked up in all the files.
    """
    samples = [table.sample for table in tables]
    steps = []
    for table, sample in zip(tables, samples, strict=True):
        times = sample.times.get(step_time(sample) or "")
        steps.append(_Step(table, [_timed(_keys(sample.cells, key), times)]))
    if all(one.meets(other) for one, other in combinations(steps, 2)):
        return steps

    followed: set[str] = set()
    for step in steps:
        stride = max(1, math.ceil(step.wafers.height / FOLLOWED_WAFERS))
        followed.update(step.wafers["key"].gather_every(stride))
    found: dict[Sample, list[pl.DataFrame]] = {sample: [] for sample in samples}
    for source in each_on_disk(sources):
        with naming_file_in_errors(source if isinstance(source, Path) else "frame"):
            sample, rows = _look_up(source, samples, key, followed)
        found[sample] += rows
    return [_Step(table, found[table.sample]) for table in tables]


def _look_up(
    source: Source, samples: Sequence[Sample], key: Sequence[str], followed: set[str]
) -> tuple[Sample, list[pl.DataFrame]]:
    """Find the sample that a file is most like, and read the ids and times of the followed wafers."""
    encodings = (sample.settings["encoding"] for sample in samples if "encoding" in sample.settings)
    table, _ = open_source(source, EncodingGuess(stated=next(encodings, None)))
    header = {fold(name): position for position, name in enumerate(header_of(table))}
    sample = max(samples, key=lambda sample: _share_in_common(set(header), set(map(fold, sample.cells))))
    time_name = step_time(sample) or ""
    time = fold(time_name)
    clock = fold(sample.time_of_day.get(time_name, ""))
    wanted = {name: header[name] for name in (*map(fold, key), time, clock) if name in header}
    if not wanted:
        return sample, []

    settings = FileSettings.model_validate(sample.settings)
    rows = []
    for batch in table.batches(sorted(wanted.values())):
        cells = {fold(name): column for name, column in path_cells(source, batch.height).items()}
        cells |= {name: batch.get_column(str(position)) for name, position in wanted.items()}
        if any(fold(name) not in cells for name in key):
            break
        keys = _keys(cells, key)
        is_followed = keys.is_in(followed)
        times = None
        if time in cells:
            if clock in cells:
                cells[time] = join_date_and_clock(cells[time], cells[clock], clock)
            times = TimeReader(settings).read(cells[time].filter(is_followed), time).values
        rows.append(_timed(keys.filter(is_followed), times))
    return sample, rows


def _share_in_common(names: set[str], others: set[str]) -> float:
    return len(names & others) / len(names | others)


def _keys(cells: Mapping[str, pl.Series], key: Sequence[str]) -> pl.Series:
    """Join each row's ids into one string, which is null if one of them is."""
    folded = {fold(name): column for name, column in cells.items()}
    labels = {str(position): to_labels(folded[fold(name)], name) for position, name in enumerate(key)}
    return pl.DataFrame(labels).select(key=pl.concat_str(pl.all(), separator="\n")).to_series()


def _timed(keys: pl.Series, times: pl.Series | None) -> pl.DataFrame:
    return keys.to_frame().with_columns(time=pl.lit(times).cast(pl.Datetime("us")))
