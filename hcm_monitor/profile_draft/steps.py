"""For logs with a table for each step: which step is the last, and how the tables are joined."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations

import polars as pl

from hcm_monitor.errors import HcmError
from hcm_monitor.profile import fold
from hcm_monitor.profile_draft import vocabulary
from hcm_monitor.profile_draft.column_types import Sample
from hcm_monitor.profile_draft.ids import (
    UNIQUE_ENOUGH,
    Sightings,
    follow_wafers,
    is_numbered_like_slots,
    step_time,
)
from hcm_monitor.profile_draft.layout import Ids, find_table
from hcm_monitor.profile_draft.samples import Source
from hcm_monitor.readers.names import Selection
from hcm_monitor.wafers.rows import ROW_NUMBER

MIN_LOTS_TO_TELL = 3  # ids that so many lots do not repeat are taken to be unique in the fab


@dataclass(frozen=True)
class Steps:
    """What the tables of several steps show together. Logs of one table have only `ids`."""

    ids: Ids
    last: Sample | None = None
    earlier: list[Sample] = field(default_factory=list)  # those whose times show them to come before it
    time: str | None = None
    time_is_shared: bool = False  # another step's table has a column of that name
    why_join_on_wafer: str | None = None
    shared_readings: frozenset[str] = frozenset()  # folded names that two steps' tables both have


def find_steps(
    logs: Sequence[Sample],
    metrology: Sequence[Sample],
    ids: Ids,
    targets: Sequence[str],
    sources: Sequence[Source],
) -> Steps:
    if len(logs) + len(metrology) == 1 or ROW_NUMBER in ids.wafer:
        return Steps(ids)
    unique = all(_ids_are_unique(sample, ids) for sample in (*logs, *metrology))
    if len(logs) == 1:
        return _one_step(logs[0], metrology, ids) if unique else Steps(ids)
    if not unique and ids.lot is None:
        raise _ambiguous_ids_error(ids)
    key = ids.wafer if unique or ids.lot is None else (ids.lot, *ids.wafer)
    tables = follow_wafers(logs, key, sources)
    pairs = [(one, other) for one, other in combinations(tables, 2) if one.meets(other)]
    if not pairs:
        return Steps(ids)

    last = _last_step(tables, ids, Selection(targets))
    time = step_time(last.sample)
    other_times = {fold(name) for table in tables if table is not last for name in table.sample.times}
    lot = _lot_of(last.sample, ids)
    why_join = _why_join_on_wafer(logs, metrology, ids, lot) if unique and lot else None
    return Steps(
        ids=Ids(lot, ids.wafer) if why_join else ids,
        last=last.sample,
        earlier=[table.sample for table in tables if table.precedes(last)],
        time=time,
        time_is_shared=fold(time or "") in other_times,
        why_join_on_wafer=why_join,
        shared_readings=frozenset(
            name for one, other in pairs for name in _shared_readings(one.sample, other.sample, ids)
        ),
    )


def _one_step(log: Sample, metrology: Sequence[Sample], ids: Ids) -> Steps:
    """A lot may still split on its way to the gauge."""
    lot = _lot_of(log, ids)
    why_join = _why_join_on_wafer([log], metrology, ids, lot) if lot else None
    return Steps(Ids(lot, ids.wafer), why_join_on_wafer=why_join) if why_join else Steps(ids)


def _last_step(tables: Sequence[Sightings], ids: Ids, targets: Selection) -> Sightings:
    """The table that comes before no other. Of several such, the one that comes after the most."""
    steps = [table for table in tables if not _holds_only_results(table.sample, ids, targets)] or tables
    timed = [table for table in steps if table.sample.times] or steps

    def earliness(table: Sightings) -> tuple[int, int]:
        before = sum(table.precedes(other) for other in timed)
        after = sum(other.precedes(table) for other in timed)
        return before, -after

    return min(timed, key=earliness)


def _holds_only_results(sample: Sample, ids: Ids, targets: Selection) -> bool:
    """A gauge's table that was passed with the logs has the latest times, but is no step."""
    table = find_table(sample, ids)
    readings = [name for name in table.readings() if name not in ids.columns_in(sample)]
    others = [name for name in readings if name not in targets and table.name_in_profile(name) not in targets]
    return len(others) < len(readings) and all(vocabulary.FINISHED.fits(name) for name in others)


def _shared_readings(one: Sample, other: Sample, ids: Ids) -> set[str]:
    """The reader takes tables of one layout for one table if they share an input."""
    first = find_table(one, ids)
    second = find_table(other, ids)
    if first.kind != second.kind:
        return set()
    return {fold(name) for name in first.readings()} & {fold(name) for name in second.readings()}


def _lot_of(sample: Sample, ids: Ids) -> str | None:
    """A table's own lot column, which the others need not have."""
    if ids.lot and vocabulary.LOT.fits(ids.lot):
        return ids.lot
    return vocabulary.LOT.best_in(sample.names()) or ids.lot


def _ids_are_unique(sample: Sample, ids: Ids) -> bool:
    """Whether a wafer id keeps to one lot. A few may not, as when a wafer is reworked after a split."""
    lot = _lot_of(sample, ids)
    if lot is None:
        return True
    wafer = [sample.spelled(name) for name in ids.wafer]
    if is_numbered_like_slots(sample, wafer[0]):
        return False
    in_lots = sample.count_distinct(sample.spelled(lot), *wafer)
    return sample.count_distinct(*wafer) >= UNIQUE_ENOUGH * in_lots


def _why_join_on_wafer(logs: Sequence[Sample], metrology: Sequence[Sample], ids: Ids, lot: str) -> str | None:
    """Given that no table repeats its wafer ids from lot to lot."""
    if any(not _has(sample, lot) for sample in metrology):
        return "the metrology has no lot"
    if any(not _has(sample, lot) for sample in logs):
        return "not every table has the lot"
    lots = pl.concat(_lots_of_wafers(sample, lot, ids) for sample in (*logs, *metrology)).unique()
    if lots.drop("lot").is_duplicated().any():
        return "some wafers change lots"
    if lots["lot"].n_unique() >= MIN_LOTS_TO_TELL:
        return "lots may split or be renamed"
    return None


def _has(sample: Sample, name: str) -> bool:
    return fold(name) in map(fold, sample.names())


def _lots_of_wafers(sample: Sample, lot: str, ids: Ids) -> pl.DataFrame:
    lot_column, *wafer = map(sample.spelled, [lot, *ids.wafer])
    columns = {str(position): sample.labels(name) for position, name in enumerate(wafer)}
    return pl.DataFrame(columns | {"lot": sample.labels(lot_column)}).drop_nulls()


def _ambiguous_ids_error(ids: Ids) -> HcmError:
    return HcmError(
        f"The ids in {ids.wafer[0]!r} repeat from lot to lot, and the tables have no lot column in common.",
        "Export every table with the lot, under one name, or with a wafer id that is unique in the fab.",
    )
