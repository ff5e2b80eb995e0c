"""The one rule for what `train`, `calibrate` and `retrain` may learn from, given a line's alerts."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.alerts.effects import AffectedWafers, AlertEffects, Offsets, moved_inputs, sizes_at
from hcm_monitor.alerts.lot_means import lots_of
from hcm_monitor.alerts.records import Alert
from hcm_monitor.profile import Profile
from hcm_monitor.stats import Bools
from hcm_monitor.table.columns import identity, measured_columns, measured_series
from hcm_monitor.wafers import Wafers
from hcm_monitor.wording import counted, some

_SHIFTS = ("process_shift", "input_shift")


@dataclass(frozen=True)
class LeftOut:
    incident: str  # its id; empty if it was found in logs
    why: str
    lots: list[str]

    @property
    def in_words(self) -> str:
        of = f" of {self.incident}" if self.incident else ""
        return f"Left out {counted(len(self.lots), 'lot')}{of} ({some(self.lots)}): {self.why}."


def _is_unanswered_shift(alert: Alert) -> bool:
    return alert.kind in _SHIFTS and alert.answer is None


def _why_unfit(alert: Alert) -> str | None:
    """Learning a tool's open shift would end its incident. The whole line's leaves nothing else to learn."""
    if alert.kind in ("gauge_shift", "stuck_gauge"):
        return None
    if alert.answer and alert.answer.judgement == "real":
        return "it is real"
    if _is_unanswered_shift(alert) and alert.is_over and alert.holds:
        return "it held them, and is over"
    if _is_unanswered_shift(alert) and not alert.is_over and alert.column:
        return f"nobody has answered the shift on {alert.place}"
    return None


@dataclass(frozen=True)
class Screen:
    """Leaves out and corrects wafers before they are learned from."""

    model_id: str  # against whose predictions the accepted shifts stand
    profile: Profile
    alerts: list[Alert]

    @property
    def accepted(self) -> list[Alert]:
        """The shifts and new contexts that the model is helped with in every run."""
        own = (alert for alert in self.alerts if alert.model == self.model_id)
        return [alert for alert in own if alert.was_accepted and alert.kind in (*_SHIFTS, "new_context")]

    @property
    def lasting_shifts(self) -> list[Alert]:
        return [alert for alert in self.accepted if alert.state == "fine" and alert.kind in _SHIFTS]

    @property
    def unanswered_on_line(self) -> list[Alert]:
        unanswered = filter(_is_unanswered_shift, self.alerts)
        return [alert for alert in unanswered if not alert.is_over and not alert.column]

    def sound(self, wafers: Wafers) -> tuple[Wafers, list[LeftOut]]:
        """Leave out the wafers that incidents have spoilt, and a faulty gauge's readings."""
        is_unfit, unfit = self.unfit(identity(wafers, self.profile))
        wafers, misread = self.without_misreadings(wafers.take(~is_unfit))
        return wafers, [*unfit, *misread]

    def unfit(self, table: pl.DataFrame) -> tuple[Bools, list[LeftOut]]:
        """Find the spoilt wafers in any table with the ids, time and context."""
        is_unfit = np.zeros(table.height, dtype=bool)
        left_out = []
        for alert in self.alerts:
            if why := _why_unfit(alert):
                wafers = AffectedWafers(alert, table, self.profile)
                rows = wafers.in_doubt if alert.shown_as == "data_gap" else wafers.in_doubt | wafers.during
                is_unfit |= rows
                left_out.append(LeftOut(alert.id, why, lots_of(table.filter(rows))))
        return is_unfit, [each for each in left_out if each.lots]

    def misread(self, table: pl.DataFrame) -> tuple[pl.DataFrame, list[LeftOut]]:
        """Blank a faulty gauge's readings in such a table that has results too."""
        left_out = []
        for alert in self.alerts:
            effects = AlertEffects(self.profile, [alert])
            if misread := effects.misread(table) | effects.stuck(table):
                why = f"only the readings of {alert.place}, which has shifted"
                if alert.kind == "stuck_gauge":
                    why = f"only the readings of {some(alert.subjects)} that a stuck gauge repeats"
                rows = np.any([*misread.values()], axis=0)
                left_out.append(LeftOut(alert.id, why, lots_of(table.filter(rows))))
                table = effects.trusted(table)
        return table, left_out

    def without_misreadings(self, wafers: Wafers) -> tuple[Wafers, list[LeftOut]]:
        """Blank a faulty gauge's readings. Their wafers stay."""
        table, left_out = self.misread(self._table(wafers))
        return self._with_results(wafers, table), left_out

    def with_gauges_corrected(self, wafers: Wafers) -> Wafers:
        shifted = AlertEffects(self.profile, [alert for alert in self.alerts if alert.kind == "gauge_shift"])
        return self._with_results(wafers, shifted.corrected(self._table(wafers)))

    def to_learn_from(self, wafers: Wafers) -> Wafers:
        """Apply the whole rule to wafers as they were read."""
        return self.as_today(self.sound(self.with_gauges_corrected(wafers))[0])

    def as_today(self, wafers: Wafers) -> Wafers:
        """Take accepted shifts out, and then give one that lasts to every wafer of its place.

        So all of them teach the state that the line is in now, and not a mixture of states.
        """
        return self._shifted(wafers, self.lasting_shifts)

    def as_in_training(self, wafers: Wafers) -> Wafers:
        """Take accepted shifts out."""
        return self._shifted(wafers, [])

    def _shifted(self, wafers: Wafers, lasting: list[Alert]) -> Wafers:
        table = self._table(wafers)
        offsets = Offsets(table, self.profile)
        values = wafers.values.to_dict()
        for alert in (alert for alert in self.accepted if alert.kind in _SHIFTS):
            affected = AffectedWafers(alert, table, self.profile)
            is_shifted_now = affected.at_place & (alert in lasting)
            for segments in (alert.in_results, alert.predicted_segments):
                offsets.add(segments, -1.0 * affected.accepted)
                offsets.add(segments[-1:], is_shifted_now)
            for name in moved_inputs(alert) & set(self.profile.inputs):
                then = sizes_at(table, alert.in_inputs, [name])[:, 0] * affected.accepted
                now = alert.in_inputs[-1].sizes.get(name, 0) * is_shifted_now
                values[name] = values[name] + pl.Series(now - then)
        return self._with_results(Wafers(wafers.ids, pl.DataFrame(values)), offsets.on_readings())

    def _table(self, wafers: Wafers) -> pl.DataFrame:
        return identity(wafers, self.profile).with_columns(measured_series(wafers, self.profile))

    def _with_results(self, wafers: Wafers, table: pl.DataFrame) -> Wafers:
        results = {name: table[column] for name, column in measured_columns(self.profile).items()}
        return Wafers(wafers.ids, pl.DataFrame(wafers.values.to_dict() | results))
