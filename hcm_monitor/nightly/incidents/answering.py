"""The state of each case, from what people have said."""

from dataclasses import replace
from datetime import datetime, timedelta

from hcm_monitor.history.answers import Said
from hcm_monitor.history.incident_records import Answer, Case, IncidentState, Maintenance

_SOON_AFTER = timedelta(days=7)  # where there was no good lot before a shift


def answered(case: Case, said: Said, now: datetime | None) -> Case:
    """The last answer counts. With none, a shift that began at a maintenance of its place is accepted."""
    incident = case.incident
    expected = [_as_answer(each, case) for each in said.maintenance if _began_at(case, each)]
    given = [answer for answer in said.answers if answer.incident == incident.id]
    answer = next(reversed([*expected, *given]), None)
    state: IncidentState = "open"
    if case.is_over:
        state = "ended"
    elif answer and not (answer.until and now and now > answer.until):
        state = answer.judgement
    return replace(case, incident=replace(incident, answer=answer, state=state))


def _began_at(case: Case, maintenance: Maintenance) -> bool:
    """Not one that began before it, which may be why the tool was serviced."""
    incident = case.incident
    is_shift = incident.kind in ("process_shift", "input_shift", "gauge_shift")
    if not is_shift or incident.since is None:
        return False
    is_there = (incident.column, incident.value) == (maintenance.column, maintenance.value)
    return is_there and (case.last_good or incident.since - _SOON_AFTER) <= maintenance.time <= incident.since


def _as_answer(maintenance: Maintenance, case: Case) -> Answer:
    return Answer(
        incident=case.incident.id,
        judgement="fine",
        by=maintenance.by,
        at=maintenance.at,
        note=maintenance.note,
        is_maintenance=True,
    )
