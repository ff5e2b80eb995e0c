"""The one action of a shift or a new context."""

from hcm_monitor.history.incident_records import Case
from hcm_monitor.wording import counted

_FEWEST_LOTS = 3  # measured, to say that the wafers have not moved


def place_in_words(column: str, value: str) -> str:
    return f"{column} {value}" if column else "the whole line"


def is_accepted_throughout(case: Case) -> bool:
    """It was answered as fine, and that has not lapsed while it lasted."""
    answer = case.incident.answer
    if answer is None or not case.was_accepted or case.incident.state == "open":
        return False
    return not (answer.until and case.incident.until and answer.until < case.incident.until)


def lacks_results(case: Case) -> bool:
    """Too few of an input shift's lots are measured to say what it does to the wafers."""
    measured = case.in_results[-1]
    return measured.lots < _FEWEST_LOTS and not measured.sizes


def action_for(case: Case) -> str:
    incident = case.incident
    place = place_in_words(incident.column, incident.value)
    lots = counted(len(incident.lots), "lot")
    if is_accepted_throughout(case):
        return when_accepted(case)
    if incident.holds and case.is_over:
        return f"Keep its {lots} on hold until they are measured in full, or answer that it was fine."
    if incident.holds:
        since = "run since then"
        if incident.kind == "process_shift":
            since = "run since its last good measurement" if case.last_good else "as none is known to be good"
        return f"Check {place}, and hold its {lots}, {since}."
    match incident.kind, case.is_over:
        case "gauge_shift", False:
            return "Check the gauge, and measure again on another any wafer that is flagged for its reading."
        case "gauge_shift", True:
            return "Measure again any wafer that is flagged for its reading."
        case "process_shift", False:
            return f"Check {place}. The shift is too small to hold lots for."
        case "input_shift", False if lacks_results(case):
            return (
                "Check the sensor and its setting, and measure a few of its lots. If the change is meant, "
                "answer that it is fine once their results are in."
            )
        case "input_shift", False:
            return "Check the sensor and its setting. If the change is meant, answer that it is fine."
        case "new_context", False:
            return "Measure these lots, and retrain once you have some ten of them."
    return "None."


def when_accepted(case: Case) -> str:
    if case.incident.kind == "gauge_shift":
        return "None: it is accepted, so its readings count against the specs as they are read."
    return "None: it is accepted. Specs still apply."
