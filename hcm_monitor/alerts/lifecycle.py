"""How alerts are opened, continued, answered and ended. It takes evidence or a person to end one."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

import polars as pl

from hcm_monitor.alerts.effects import AlertEffects
from hcm_monitor.alerts.lot_means import lots_of
from hcm_monitor.alerts.records import Alert, Responses, answered
from hcm_monitor.calibration.record import CalibratedModel
from hcm_monitor.profile import Profile

COMES_BACK_WITHIN = timedelta(days=7)  # of its end, a data gap is the same incident again


@dataclass
class AlertLog:
    """A line's alerts while one run works on them."""

    by_id: dict[str, Alert]  # oldest first
    responses: Responses
    run: int
    now: datetime  # on the line's clock, or the computer's if the logs have no times

    @classmethod
    def of(cls, alerts: list[Alert], responses: Responses, run: int, now: datetime) -> "AlertLog":
        """Start a run's log, with the answers that were given since the last."""
        return cls({alert.id: answered(alert, responses, now) for alert in alerts}, responses, run, now)

    @property
    def alerts(self) -> list[Alert]:
        return list(self.by_id.values())

    def of_kind(self, *kinds: str) -> list[Alert]:
        return [alert for alert in self.by_id.values() if alert.kind in kinds]

    def effects(self, profile: Profile, lot_means: pl.DataFrame, lots: Collection[str] = ()) -> AlertEffects:
        """Gather the alerts that go on, reach into the time of these lot means, or have one of these lots."""
        start = lot_means["time"][0] if lot_means.height else datetime.max
        alerts = [
            alert
            for alert in self.by_id.values()
            if alert.ended_run in (None, self.run)
            or (alert.until and alert.until >= start)
            or any(lot in lots for lot in alert.lots)
        ]
        return AlertEffects(profile, alerts, self.responses.maintenance)

    def put(self, alert: Alert) -> Alert:
        """Store an alert with its answer. One without an id is opened."""
        if not alert.id:
            # The id has the run in it, so that none comes twice even if a run is lost.
            start = f"{'I' if alert.is_incident else 'A'}{self.run}-"
            number = 1 + sum(other.startswith(start) for other in self.by_id)
            alert = replace(alert, id=f"{start}{number}", opened_run=self.run)
        self.by_id[alert.id] = answered(alert, self.responses, self.now)
        return self.by_id[alert.id]

    def end(self, alert: Alert, until: datetime | None = None) -> Alert:
        until = alert.until or until or self.now
        return self.put(replace(alert, until=until, ended_run=alert.ended_run or self.run))

    def follow(
        self, kinds: Collection[str], found: Iterable[Alert], is_over: Callable[[Alert], bool]
    ) -> None:
        """Let each finding continue an alert or open one. Of the other alerts, end those that are over.

        A finding with an `until` is of something that is over already.
        """
        unmatched = [alert for alert in self.of_kind(*kinds) if self._could_continue(alert)]
        for finding in found:
            alike = [alert for alert in unmatched if _covers(alert, finding)]
            known = max(alike, key=lambda alert: _likeness(alert, finding), default=None)
            if known:
                unmatched.remove(known)
            alert = self.put(self._continued(known, finding))
            if alert.until:
                self.end(alert)
        for alert in unmatched:
            if not alert.is_over and is_over(alert):
                self.end(alert)

    def _could_continue(self, alert: Alert) -> bool:
        return not alert.is_over or (alert.shown_as == "data_gap" and not self._is_long_over(alert))

    def _is_long_over(self, alert: Alert) -> bool:
        return alert.is_over and self.now - (alert.until or self.now) > COMES_BACK_WITHIN

    def _continued(self, known: Alert | None, finding: Alert) -> Alert:
        alert = replace(finding, since=finding.since or self.now, found_run=self.run)
        if known is None:
            return alert
        if known.answer:  # what was answered stays as it was
            alert = replace(alert, subjects=known.subjects, column=known.column, values=known.values)
        return replace(
            alert,
            id=known.id,
            opened_run=known.opened_run,
            since=min(filter(None, [known.since, alert.since])),
            lots=list(dict.fromkeys([*known.lots, *finding.lots])),
            reading=known.reading | finding.reading,
        )

    def tidy(self, window_start: datetime) -> None:
        """End accepted alerts that have had no lot in the window. Only incidents are kept for good."""
        for alert in self.alerts:
            last = alert.last_wafer or alert.since or self.now
            if alert.state == "fine" and alert.found_run < self.run and last < window_start:
                self.end(alert, just_after(last))
            elif not alert.is_incident and self._is_long_over(alert):
                del self.by_id[alert.id]


def just_after(time: datetime) -> datetime:
    return time + timedelta(seconds=1)


def agree(one: Alert, other: Alert) -> bool:
    """Tell whether they are not about two different readings at a site."""
    return all(one.reading[site] == other.reading[site] for site in one.reading.keys() & other.reading.keys())


def _covers(alert: Alert, finding: Alert) -> bool:
    """Tell whether a finding continues an alert. An answer covers no more than what it was given on."""
    if alert.kind != finding.kind or not agree(alert, finding):
        return False
    if alert.answer is None:
        is_elsewhere = alert.column == finding.column != "" and set(alert.values).isdisjoint(finding.values)
        shares_subject = not alert.subjects or not set(alert.subjects).isdisjoint(finding.subjects)
        return shares_subject and not is_elsewhere
    if not alert.subjects and not alert.values:
        return alert.text == finding.text
    is_there = finding.column == alert.column and set(finding.values) <= set(alert.values)
    return set(finding.subjects) <= set(alert.subjects) and (is_there or not alert.values)


def _likeness(alert: Alert, finding: Alert) -> tuple[bool, ...]:
    return alert.text == finding.text, not alert.is_over, alert.column == finding.column


@dataclass(frozen=True, kw_only=True)
class LineEvidence:
    """What faults are looked for in: the window and one run, before that run's wafers are scored."""

    model: CalibratedModel
    run: int
    absent: list[str]  # the columns that are in none of the run's files
    rename_advice: Callable[[list[str]], str]  # for inputs that have gone
    lot_means: pl.DataFrame
    # The measured wafers that the network has not learned from: its own scores, their results as they were
    # read, RESULT_RUN, and LOT_TIME, in whose order they are.
    results: pl.DataFrame

    @property
    def profile(self) -> Profile:
        return self.model.profile

    def effects(self, log: AlertLog) -> AlertEffects:
        return log.effects(self.profile, self.lot_means)

    def lots_for(self, alert: Alert, rows: pl.DataFrame) -> list[str]:
        """List an alert's lots that have left the window, and then those of these lot means."""
        in_window = set(self.lot_means["lot"])
        return [*(lot for lot in alert.lots if lot not in in_window), *lots_of(rows)]
