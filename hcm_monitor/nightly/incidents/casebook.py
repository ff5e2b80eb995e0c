"""Last night's cases become tonight's. The order matters: a cause that inputs show explains results too."""

from dataclasses import dataclass, replace
from datetime import datetime

import polars as pl

from hcm_monitor.calibration.record import Calibration
from hcm_monitor.history.answers import Said
from hcm_monitor.history.incident_records import Case, Incident, IncidentKind, Stretch
from hcm_monitor.history.runs import RECENT_RUNS
from hcm_monitor.model.saved import SavedModel
from hcm_monitor.nightly.incidents.answering import answered
from hcm_monitor.nightly.incidents.of_inputs import effect_on_predictions, input_signal
from hcm_monitor.nightly.incidents.of_results import result_signal
from hcm_monitor.nightly.incidents.signals import Signal, on_course
from hcm_monitor.nightly.incidents.stays import Where, context_keys, is_at
from hcm_monitor.nightly.incidents.telling import Teller

_KEPT_RUNS = 90  # after its end, for which a case still holds its lots when a late result brings them back
_MOST_NEW_VALUES = 5  # of one column that are each an incident; further ones share one


def new_id(run: int, cases: list[Case]) -> str:
    """With the run that opens it, so that no id comes twice even if a run is lost."""
    start = f"I{run}-"
    return f"{start}{1 + sum(case.incident.id.startswith(start) for case in cases)}"


@dataclass(frozen=True, kw_only=True)
class Casebook:
    saved: SavedModel
    calibration: Calibration
    said: Said
    run: int
    stays: pl.DataFrame  # of the recent runs and this one, oldest first
    evidence: pl.DataFrame  # the measured wafers among them

    @property
    def now(self) -> datetime | None:
        """The end of the last stay but one, which one wrong date cannot move."""
        return self.stays["last"].tail(2)[0] if self.stays.height else None

    def updated(self, cases: list[Case]) -> list[Case]:
        cases = [case for case in cases if self.run - (case.ended_run or self.run) <= _KEPT_RUNS]
        cases = self._answered(cases)
        results = result_signal(self.evidence, self.stays, self.saved, self.calibration)
        if self.stays.height:
            cases = self._with_new_contexts(cases)
            cases = self._following_inputs(cases)
        if results and results.ids.height:
            cases = self._following_results(cases, results)
        cases = [self._with_lots(case, results) if self._is_live(case) else case for case in cases]
        teller = Teller(self.saved.model, self.calibration)
        return [teller.told(case) for case in self._answered(cases)]

    def _answered(self, cases: list[Case]) -> list[Case]:
        return [answered(case, self.said, self.now) for case in cases]

    def _is_live(self, case: Case) -> bool:
        """Whether it is a shift or a new context, and may still have cells."""
        return case.gap is None and self.run - (case.ended_run or self.run) <= RECENT_RUNS

    def _opened(self, kind: IncidentKind, cases: list[Case], where: Where, since: datetime) -> Case:
        incident = Incident(
            id=new_id(self.run, cases), kind=kind, column=where.column, value=where.value, since=since
        )
        return Case(incident=incident, last_run=self.run)

    def _new_values(self, column: str) -> pl.DataFrame:
        """The stays with a value that training lacks. A missing one is a gap in the data."""
        key = context_keys(self.calibration.profile).get(column)
        known = self.saved.model.encoder.context.get(column, [])
        return self.stays.filter(~pl.col(key).is_in(["", *known])) if key else self.stays.clear()

    def _with_new_contexts(self, cases: list[Case]) -> list[Case]:
        cases = list(cases)
        for column, key in context_keys(self.calibration.profile).items():
            firsts = (
                self._new_values(column).filter(run=self.run).unique(key, keep="first", maintain_order=True)
            )
            for value, since in firsts.select(key, "time").iter_rows():
                ongoing = [case.incident for case in cases if not case.is_over]
                named = [
                    each.value for each in ongoing if each.kind == "new_context" and each.column == column
                ]
                if value in named or "" in named:
                    continue
                where = Where(column, value if len(named) < _MOST_NEW_VALUES else "")
                case = self._opened("new_context", cases, where, since)
                cases.append(replace(case, in_inputs=[Stretch(since, {})] if where.value else []))
        return cases

    def _following_inputs(self, cases: list[Case]) -> list[Case]:
        known = [case for case in cases if self._is_live(case) and case.in_inputs]
        signal = input_signal(self.stays, self.saved.model, self.calibration)
        courses = signal.follow([(case, case.in_inputs) for case in known], own_kinds=["input_shift"])
        by_id = {case.incident.id: case for case in cases}
        for place, course in enumerate(courses):
            since = course.stretches[0].since
            is_known = place < len(known)
            case = (
                known[place]
                if is_known
                else self._opened("input_shift", [*by_id.values()], course.where, since)
            )
            by_id[case.incident.id] = self._with_effect(
                replace(on_course(case, course), in_inputs=course.stretches)
            )
        return list(by_id.values())

    def _with_effect(self, case: Case) -> Case:
        """Its results get the same stretches, so that they raise no incident of their own."""
        before = {stretch.since: stretch for stretch in case.in_results}
        in_results = [before.get(each.since, Stretch(each.since, {})) for each in case.in_inputs]
        last = case.in_inputs[-1]
        where = Where(case.incident.column, case.incident.value)
        stays = self.stays.filter(is_at(where, self.calibration.profile), pl.col("time") >= last.since)
        if case.incident.until or stays.is_empty():
            return replace(case, in_results=in_results)
        effect = effect_on_predictions(stays, last.sizes, self.saved.model)
        return replace(case, in_results=in_results, in_predictions=effect)

    def _following_results(self, cases: list[Case], signal: Signal) -> list[Case]:
        known = [case for case in cases if self._is_live(case) and case.in_results]
        courses = signal.follow([(case, case.in_results) for case in known], ["process_shift", "gauge_shift"])
        by_id = {case.incident.id: case for case in cases}
        for place, course in enumerate(courses):
            is_gauge = course.where.column == self.calibration.profile.columns.gauge
            kind: IncidentKind = "gauge_shift" if is_gauge else "process_shift"
            since = course.stretches[0].since
            case = (
                known[place]
                if place < len(known)
                else self._opened(kind, [*by_id.values()], course.where, since)
            )
            if not case.in_inputs:
                case = on_course(replace(case, incident=replace(case.incident, kind=kind)), course)
            by_id[case.incident.id] = replace(case, in_results=course.stretches)
        return list(by_id.values())

    def _with_lots(self, case: Case, results: Signal | None) -> Case:
        """And with its end, if the search found one, or if nothing has shown it for long."""
        incident = case.incident
        stays = self._stays_of(case, results)
        if incident.since == incident.until:
            return replace(case, incident=replace(incident, lots=[]), ended_run=case.ended_run or self.run)
        on_record = set(self.stays["lot"])
        lots = [
            *(lot for lot in incident.lots if lot not in on_record),
            *stays["lot"].unique(maintain_order=True),
        ]
        last_run = self.run if set(lots) - set(incident.lots) else case.last_run
        last_wafer = stays.select(pl.col("last").max()).item() or case.last_wafer
        is_learned = incident.kind == "new_context" and stays.is_empty()
        is_over = incident.until is not None or is_learned or self.run - last_run > RECENT_RUNS
        until = incident.until or (self.now if is_over else None)
        return replace(
            case,
            incident=replace(incident, lots=list(dict.fromkeys(lots)), until=until),
            last_run=last_run,
            last_wafer=last_wafer,
            ended_run=case.ended_run or (self.run if is_over else None),
        )

    def _stays_of(self, case: Case, results: Signal | None) -> pl.DataFrame:
        incident = case.incident
        time = pl.col("time")
        stays = self.stays
        has_begun = time >= incident.since
        if incident.kind == "process_shift":
            has_begun = time > (case.last_good or datetime.min)
        elif incident.kind == "new_context":
            stays = self._new_values(incident.column)
        elif incident.kind == "gauge_shift":
            cells = results.ids if results else stays.clear().with_columns(gauge=pl.lit(""))
            stays = cells.with_columns(last=time)
        where = Where(incident.column, incident.value) if incident.value else Where()
        return stays.filter(
            is_at(where, self.calibration.profile), has_begun, time < (incident.until or datetime.max)
        )
