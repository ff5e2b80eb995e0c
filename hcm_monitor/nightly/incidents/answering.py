"""The state of each case, from what people have said."""

from dataclasses import replace
from datetime import datetime, timedelta

from hcm_monitor.history.answers import Said
from hcm_monitor.history.incident_records import Answer, Case, IncidentState, Maintenance

_SOON_AFTER = timedelta(days=2)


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
    """Not one that began before it, which may be why the tool was serviced, nor one that spoils wafers."""
    incident = case.incident
    if incident.kind not in ("process_shift", "input_shift") or incident.since is None or case.has_bad_wafers:
        return False
    is_there = (incident.column, incident.value) == (maintenance.column, maintenance.value)
    earliest = max(case.last_good or datetime.min, incident.since - _SOON_AFTER)
    return is_there and earliest <= maintenance.time <= incident.since


def _as_answer(maintenance: Maintenance, case: Case) -> Answer:
    return Answer(
        incident=case.incident.id,
        judgement="fine",
        by=maintenance.by,
        at=maintenance.at,
        note=maintenance.note,
        is_maintenance=True,
    )
