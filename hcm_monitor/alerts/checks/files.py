"""Files that were given, and gave nothing."""

from collections.abc import Iterator

from hcm_monitor.alerts.observations import Observations
from hcm_monitor.alerts.records import Alert
from hcm_monitor.wafers.account import file_notes

_READ_ONCE = ("unread_file", "unused_file")  # a history does not open them again
KINDS = ("incomplete_file", "dead_link", "empty_pattern", *_READ_ONCE)


def check(seen: Observations) -> Iterator[Alert]:
    for kind, text in file_notes(seen.logs.listing, seen.logs.findings).items():
        yield Alert(kind, text, is_event=kind in _READ_ONCE)
