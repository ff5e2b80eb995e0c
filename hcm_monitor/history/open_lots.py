"""A history's open lots, also where its last run did not hand them on."""

from collections.abc import Sequence
from dataclasses import replace

from hcm_monitor.disposition.book import LotBook
from hcm_monitor.disposition.records import Standing
from hcm_monitor.history.decisions import carried_standing
from hcm_monitor.history.earlier_holds import standing_from_verdicts
from hcm_monitor.history.lookup.known_line import KnownLine
from hcm_monitor.history.runs import History
from hcm_monitor.history.stored_records import StoredRecords
from hcm_monitor.scoring.standing import LOT_RECORDS, book_with, name_incidents, stored_records


def book_on_record(history: History, lots: Sequence[str] = ()) -> LotBook:
    """With every decision so far, and all that was ever said of `lots`."""
    return book_with(standing_in(history), StoredRecords(history), lots)


def standing_in(history: History, today: KnownLine | None = None) -> Standing:
    """As the last run left it. `today` has the specs for any run whose own are not on record."""
    if not history.runs:
        return Standing()
    if carried := carried_standing(history.folder, history.runs[-1]):
        return carried
    if history.state.standing is None:
        book = LotBook.of(standing_from_verdicts(history, today))
    else:
        records = stored_records(history.every("lot_records", LOT_RECORDS).collect())
        book = LotBook.of(replace(history.state.standing, records=records))
    name_incidents(book, history.alerts)
    return book.now_standing
