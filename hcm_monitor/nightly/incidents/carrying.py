"""What becomes of a case when the model or the profile is replaced."""

from dataclasses import replace
from datetime import timedelta

from hcm_monitor.history.incident_records import Case
from hcm_monitor.method.shifts.explaining import SETTLED_LOTS
from hcm_monitor.profile import Profile


def carried_over(case: Case, model: str, profile: Profile, run: int) -> Case:
    """A shift that holds lots stays, until results against the new model end it."""
    incident = case.incident
    is_of_gauge = incident.kind == "gauge_shift"
    columns = [profile.columns.gauge] if is_of_gauge else ["", *profile.columns.context]
    if case.gap:
        return case
    if incident.column not in columns:
        return _closed(case, run, f"The profile no longer has {incident.column}.")
    if case.model == model or is_of_gauge:
        return case
    case = replace(case, model=model)
    if case.is_over and incident.kind != "new_context":
        return _settled(case)  # or its results, which are still recent, would open it again
    if case.is_over or (case.was_accepted and incident.kind != "new_context"):
        return _closed(
            case, run, "The model was replaced. If it has not learned this, that is a new incident."
        )
    if incident.kind == "new_context":
        return replace(
            case,
            in_inputs=[replace(each, sizes={}, lots=0) for each in case.in_inputs],
            in_results=[],
            in_predictions={},
        )
    return replace(_settled(case), is_carried_over=True)


def _settled(case: Case) -> Case:
    return replace(
        case,
        in_inputs=[replace(each, lots=SETTLED_LOTS) for each in case.in_inputs],
        in_results=[replace(each, lots=SETTLED_LOTS) for each in case.in_results],
    )


def ended(case: Case, run: int) -> Case:
    """Just after its last wafer."""
    incident = case.incident
    last = case.last_wafer or incident.since
    until = incident.until or (last + timedelta(seconds=1) if last else None)
    return replace(case, incident=replace(incident, until=until), ended_run=case.ended_run or run)


def _closed(case: Case, run: int, why: str) -> Case:
    """With no sizes left, it is neither followed nor added to any prediction."""
    incident = case.incident
    if not case.is_over:
        action = "Keep its lots on hold until they are measured." if incident.holds else "None."
        incident = replace(incident, text=f"{incident.text} {why}", action=action)
    return ended(replace(case, incident=incident, in_inputs=[], in_results=[], in_predictions={}), run)
