"""What incidents mean for learning: lots to leave out, readings to drop, and shifts that are here to stay."""

from dataclasses import dataclass, replace
from datetime import datetime

import numpy as np
import polars as pl

from hcm_monitor.calibration.record import CalibratedModel
from hcm_monitor.history.incident_records import Case, Stretch
from hcm_monitor.history.runs import History
from hcm_monitor.logs import Wafers
from hcm_monitor.method import Bools
from hcm_monitor.nightly.incidents.answering import answered
from hcm_monitor.nightly.incidents.effects import Effects
from hcm_monitor.nightly.incidents.inquiry import Inquiry
from hcm_monitor.nightly.incidents.offsets import Offsets, sizes_at
from hcm_monitor.nightly.incidents.reach import Reach
from hcm_monitor.nightly.incidents.stays import stays_in, timed
from hcm_monitor.nightly.informing import all_evidence, evidence_in
from hcm_monitor.profile import Profile
from hcm_monitor.table.columns import identity, measured_columns, measured_series

_SHIFTS = ("process_shift", "input_shift")


@dataclass(frozen=True)
class LeftOut:
    incident: str  # its id; empty if it was found in logs
    why: str
    lots: list[str]


def cases_on_record(history: History) -> list[Case]:
    return [answered(case, history.said, history.state.clock) for case in history.every_case()]


def cases_in(wafers: Wafers, model: CalibratedModel) -> list[Case]:
    """Those that one run over these wafers finds, for logs that no history has followed."""
    saved, calibration = model.saved, model.calibration
    wafers = Wafers(wafers.ids.with_columns(revised=True), wafers.values)
    inquiry = Inquiry.begin(saved, calibration, None)
    now = wafers.ids.select(pl.col("time").max()).item() or datetime.now()
    stays = timed(stays_in(wafers, saved.model), 0, None, now)
    evidence = evidence_in(wafers, saved.model, inquiry.effects, wafers_tonight=0)
    cases = inquiry.with_shifts(stays, all_evidence(saved, calibration, None, [evidence]), now).cases
    return [replace(case, incident=replace(case.incident, id="")) for case in cases]


def _is_unanswered_shift(case: Case) -> bool:
    return case.incident.kind in _SHIFTS and case.incident.answer is None


def _why_unfit(case: Case) -> str | None:
    """Learning a tool's open shift would end its incident. The whole line's leaves nothing else to learn."""
    incident = case.incident
    if incident.kind == "gauge_shift":
        return None
    if incident.answer and incident.answer.judgement == "real":
        return "it is real"
    if _is_unanswered_shift(case) and case.is_over and incident.holds:
        return "it held them, and is over"
    if _is_unanswered_shift(case) and not case.is_over and incident.column:
        return f"nobody has answered the shift on {incident.column} {incident.value}"
    return None


@dataclass(frozen=True)
class Screen:
    model_id: str
    profile: Profile
    cases: list[Case]

    @property
    def accepted(self) -> list[Case]:
        """Those that the model is helped with every night."""
        return [
            case for case in self.cases if case.was_accepted and case.model == self.model_id and not case.gap
        ]

    @property
    def lasting_shifts(self) -> list[Case]:
        return [
            case for case in self.accepted if case.incident.state == "fine" and case.incident.kind in _SHIFTS
        ]

    @property
    def unanswered_on_line(self) -> list[Case]:
        return [
            case
            for case in self.cases
            if _is_unanswered_shift(case) and not case.is_over and not case.incident.column
        ]

    def without_unfit(self, wafers: Wafers) -> tuple[Wafers, list[LeftOut]]:
        ids = identity(wafers, self.profile)
        is_unfit = np.zeros(len(wafers), dtype=bool)
        left_out = []
        for case in self.cases:
            if why := _why_unfit(case):
                reach = Reach(case, ids, self.profile)
                rows = reach.in_doubt if case.gap else reach.in_doubt | reach.shifted
                is_unfit |= rows
                left_out.append(LeftOut(case.incident.id, why, _lots(ids, rows)))
        return wafers.take(~is_unfit), [each for each in left_out if each.lots]

    def without_misreadings(self, wafers: Wafers) -> tuple[Wafers, list[LeftOut]]:
        """Their wafers stay."""
        left_out = []
        table = self._table(wafers)
        for case in self.cases:
            effects = Effects(self.profile, [case])
            if misread := effects.misread(table):
                why = f"only the readings of {case.incident.column} {case.incident.value}, which has shifted"
                left_out.append(
                    LeftOut(case.incident.id, why, _lots(table, np.any([*misread.values()], axis=0)))
                )
                table = effects.trusted(table)
        return self._with_results(wafers, table), left_out

    def with_gauges_corrected(self, wafers: Wafers) -> Wafers:
        return self._with_results(wafers, Effects(self.profile, self.cases).corrected(self._table(wafers)))

    def as_today(self, wafers: Wafers) -> Wafers:
        """Accepted shifts are taken out, and one that lasts is then given to every wafer of its place.

        So all of them teach the state that the line is in now, and not a mixture of states.
        """
        return self._shifted(wafers, self.lasting_shifts)

    def as_in_training(self, wafers: Wafers) -> Wafers:
        return self._shifted(wafers, [])

    def _shifted(self, wafers: Wafers, lasting: list[Case]) -> Wafers:
        table = self._table(wafers)
        offsets = Offsets(table, self.profile)
        values = wafers.values.to_dict()
        for case in (case for case in self.accepted if case.incident.kind in _SHIFTS):
            reach = Reach(case, table, self.profile)
            now = reach.at_place * (case in lasting)
            for stretches in (case.in_results, [Stretch(datetime.min, case.in_predictions)]):
                offsets.add(stretches, -1.0 * reach.accepted)
                offsets.add(stretches[-1:], now)
            for name in {name for each in case.in_inputs for name in each.sizes} & set(self.profile.inputs):
                then = sizes_at(table, case.in_inputs, [name])[:, 0] * reach.accepted
                values[name] = values[name] + pl.Series(case.in_inputs[-1].sizes.get(name, 0) * now - then)
        return self._with_results(Wafers(wafers.ids, pl.DataFrame(values)), offsets.on_readings())

    def _table(self, wafers: Wafers) -> pl.DataFrame:
        return identity(wafers, self.profile).with_columns(measured_series(wafers, self.profile))

    def _with_results(self, wafers: Wafers, table: pl.DataFrame) -> Wafers:
        results = {name: table[column] for name, column in measured_columns(self.profile).items()}
        return Wafers(wafers.ids, pl.DataFrame(wafers.values.to_dict() | results))


def _lots(table: pl.DataFrame, rows: Bools) -> list[str]:
    return table["lot"].filter(rows).unique(maintain_order=True).to_list()
