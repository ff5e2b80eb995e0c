"""Which columns identify a lot and a wafer."""

from collections.abc import Sequence

import polars as pl

from hcm_monitor.drafting import vocabulary
from hcm_monitor.drafting.classifying import Sample
from hcm_monitor.drafting.structure import MANY_ROWS, Ids, find_long_columns
from hcm_monitor.logs.names import Selection
from hcm_monitor.logs.shapes.rows import FILE_NAME, ROW_NUMBER
from hcm_monitor.profile import fold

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
