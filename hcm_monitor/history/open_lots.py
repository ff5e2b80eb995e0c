from hcm_monitor.history.line_state import book_on_record as book_on_record
from hcm_monitor.history.line_state import standing_in as standing_in
from hcm_monitor.history.runs import History


def StoredRecords(history: History) -> History:
    """A history is its own `Records`. Delete this once nothing calls it."""
    return history
