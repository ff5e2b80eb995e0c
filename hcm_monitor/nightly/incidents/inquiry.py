"""A night's incidents: the shifts before anything is scored, and the gaps afterwards."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Self

import polars as pl

from hcm_monitor.calibration.record import Calibration
from hcm_monitor.history.answers import Said
from hcm_monitor.history.incident_records import Case, Incident
from hcm_monitor.history.runs import History
from hcm_monitor.model.saved import SavedModel
from hcm_monitor.nightly.blind_spots.spot import BlindSpot
from hcm_monitor.nightly.incidents.answering import answered
from hcm_monitor.nightly.incidents.carrying import carried_over
from hcm_monitor.nightly.incidents.casebook import Casebook
from hcm_monitor.nightly.incidents.effects import Effects
from hcm_monitor.nightly.incidents.gaps import GapBook
from hcm_monitor.nightly.incidents.stays import context_keys, stay_schema
from hcm_monitor.table.columns import FRESH

_CHANGES = ("new", "continuing", "ended")


@dataclass(frozen=True, kw_only=True)
class Inquiry:
    saved: SavedModel
    calibration: Calibration
    history: History | None  # before tonight
    cases: list[Case]

    @classmethod
    def begin(cls, saved: SavedModel, calibration: Calibration, history: History | None) -> Self:
        """With last night's cases, and what people have said since."""
        if history is None:
            return cls(saved=saved, calibration=calibration, history=None, cases=[])
        cases = [answered(case, history.said, history.state.clock) for case in history.state.cases]
        cases = [carried_over(case, saved.id, calibration.profile, history.next_run) for case in cases]
        return cls(saved=saved, calibration=calibration, history=history, cases=cases)

    @property
    def run(self) -> int:
        return self.history.next_run if self.history else 0

    @property
    def effects(self) -> Effects:
        return Effects(self.calibration.profile, self.cases, self._said.maintenance)

    @property
    def _said(self) -> Said:
        return self.history.said if self.history else Said()

    @property
    def _last_nights(self) -> dict[str, Case]:
        return {case.incident.id: case for case in self.history.state.cases} if self.history else {}

    def with_shifts(self, stays: pl.DataFrame, evidence: pl.DataFrame, now: datetime | None) -> Self:
        """`stays` are tonight's, and `evidence` is all that the tracker has."""
        if self.history:
            stays = pl.concat([self.history.recent("stays", stay_schema(self.saved.model)).collect(), stays])
        key = ["time", "lot", *context_keys(self.calibration.profile).values()]
        book = Casebook(
            saved=self.saved,
            calibration=self.calibration,
            said=self._said,
            run=self.run,
            now=now,
            stays=stays.unique(key, keep="last").sort(key),
            evidence=evidence.filter(FRESH),
        )
        return replace(self, cases=book.updated(self.cases))

    def with_gaps(
        self, spots: list[BlindSpot], stays: pl.DataFrame, now: datetime | None
    ) -> tuple[Self, list[BlindSpot]]:
        """Without a history there is nothing to follow, and a blind spot says it all."""
        if self.history is None:
            return self, spots
        book = GapBook(profile=self.calibration.profile, run=self.run, stays=stays, now=now)
        cases, spots = book.updated(self.cases, spots)
        cases = [answered(case, self._said, now) if case.gap else case for case in cases]
        return replace(self, cases=cases), spots

    def lots_to_judge_again(self) -> pl.Series:
        """Those that an incident has taken hold of or let go, or whose readings it now doubts or trusts."""
        before = self._last_nights
        lots: set[str] = set()
        for case in self.cases:
            lots |= {lot for lot, _ in _grip(case) ^ _grip(before.get(case.incident.id))}
        return pl.Series("lot", sorted(lots), pl.String)

    def lots_explained(self) -> list[str]:
        """Those whose doubts have a known cause, and say nothing of the model."""
        return [lot for case in self.cases if case.incident.state != "fine" for lot in case.incident.lots]

    def incidents(self, told_earlier: list[Incident]) -> list[Incident]:
        """New, continuing, and just ended. `told_earlier` are of an earlier run into the same folder."""
        before = self._last_nights
        changes = {incident.id: incident.change for incident in told_earlier}
        incidents = []
        for case in self.cases:
            incident = case.incident
            was = before.get(incident.id)
            if case.ended_run == self.run or (case.is_over and changes.get(incident.id) == "ended"):
                incidents.append(replace(incident, change="ended"))
            elif not case.is_over:
                is_new = was is None or changes.get(incident.id) == "new"
                incidents.append(replace(incident, change="new" if is_new else "continuing"))
        return sorted(
            incidents, key=lambda each: (_CHANGES.index(each.change), each.state == "fine", not each.holds)
        )


def _grip(case: Case | None) -> set[tuple[str, str]]:
    """Its lots, each with what the case does to it."""
    if case is None:
        return set()
    incident = case.incident
    if incident.kind == "gauge_shift":
        return {(lot, f"{incident.value} {case.was_accepted}") for lot in incident.lots}
    return {(lot, case.holds_for) for lot in incident.lots if incident.holds}
