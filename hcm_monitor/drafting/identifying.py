"""Which columns identify a lot and a wafer."""

from collections.abc import Sequence

from hcm_monitor.drafting import vocabulary
from hcm_monitor.drafting.classifying import Sample
from hcm_monitor.drafting.structure import Ids, find_long_columns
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


def find_ids(samples: Sequence[Sample]) -> Ids:
    """Ids must be in every table. The narrowest table shows best what it takes to tell wafers apart."""
    folded_names = [{fold(name) for name in sample.names()} for sample in samples]
    shared = set.intersection(*folded_names)
    sample = min(samples, key=lambda sample: (_looks_like_sites_or_trace(sample), len(sample.cells)))
    names = [name for name in sample.names() if fold(name) in shared and sample.cells[name].count()]

    lot = vocabulary.LOT.best_in(names)
    wafer = _find_wafer(sample, [name for name in names if name != lot], lot)
    if wafer is None:
        file_is_wafer = _looks_like_sites_or_trace(sample) and sample.count_distinct(FILE_NAME)
        return Ids(lot, (FILE_NAME,) if file_is_wafer else (ROW_NUMBER,))

    added = _column_completing_id(sample, names, [lot, wafer] if lot else [wafer])
    wafer_columns = (wafer,) if added is None else (wafer, added)
    return Ids(lot or _lot_stand_in(sample, names, wafer_columns), wafer_columns)


def is_numbered_like_slots(sample: Sample, name: str) -> bool:
    return name in sample.numbers and sample.numbers[name].is_between(0, MAX_SLOT).all()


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


def _looks_like_sites_or_trace(sample: Sample) -> bool:
    """Whatever the ids say."""
    if find_long_columns(sample) or vocabulary.CLOCK.best_in(list(sample.numbers)):
        return True
    if len(sample) <= FEW_ROWS:
        return False
    intervals = (times.dt.epoch("s").diff().abs().median() for times in sample.times.values())
    return any(isinstance(seconds, float) and seconds < TRACE_SECONDS for seconds in intervals)
