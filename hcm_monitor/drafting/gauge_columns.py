"""Which columns of the metrology say when a wafer was measured, and on what."""

from collections.abc import Sequence

from hcm_monitor.drafting import vocabulary
from hcm_monitor.drafting.classifying import Sample
from hcm_monitor.drafting.draft import Draft
from hcm_monitor.drafting.identifying import MAX_CONTEXT
from hcm_monitor.profile import fold


def add_gauge_columns(draft: Draft, logs: Sequence[Sample], metrology: Sequence[Sample]) -> None:
    """A column that the logs have too may be a copy of theirs, so its name must speak for it."""
    in_logs = {fold(name) for sample in logs for name in sample.cells}
    targets = draft.targets()

    times = [name for sample in metrology for name in sample.times if fold(name) != fold(draft.time or "")]
    own_times = [name for name in times if fold(name) not in in_logs and not _is_another_events(name)]
    draft.measured_at = vocabulary.MEASURED_AT.best_in(times) or next(iter(own_times), None)
    if draft.measured_at:
        draft.comments["measured_at"] = "when the metrology was taken"

    categories = [name for sample in metrology for name in _categories(sample) if name not in targets]
    draft.gauge = vocabulary.GAUGE.best_in([name for name in categories if fold(name) not in in_logs])
    if draft.gauge:
        draft.comments["gauge"] = "which instrument measured"


def _is_another_events(time: str) -> bool:
    return vocabulary.EXPORT_TIME.fits(time) or "process" in fold(time)


def _categories(sample: Sample) -> list[str]:
    numbered = [name for name, column in sample.numbers.items() if (column % 1 == 0).all()]
    return [name for name in (*sample.text, *numbered) if 0 < sample.count_distinct(name) <= MAX_CONTEXT]
