from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import compress

import polars as pl

from hcm_monitor.alerts.effects import AlertEffects
from hcm_monitor.disposition.changes import WaferVerdict
from hcm_monitor.disposition.records import ACTIONS, Action, Flag, HoldCause
from hcm_monitor.model.targets import Target
from hcm_monitor.profile import Profile, exceeds
from hcm_monitor.scoring.ledger import new_readings
from hcm_monitor.scoring.sampling import EARLIER, why_listed
from hcm_monitor.scoring.verdicts import HOLD_RISK, is_surely_out, wafer_action
from hcm_monitor.stats import Bools
from hcm_monitor.table.columns import OUT_AS_MEASURED
from hcm_monitor.table.reasons import Reason, measurement_of, reason_of, verdict_in_words
from hcm_monitor.table.views import MeasurementView, views_of

# What a run has brought of a wafer.
HAS_NEW_LOGS = "(has new logs)"
IS_NEW_PASS = "(is new pass)"


def sound_new_readings(
    wafers: pl.DataFrame, known: Sequence[pl.DataFrame], effects: AlertEffects, targets: Mapping[str, Target]
) -> dict[str, Bools]:
    """Find the `new_readings` but for those that can clear nothing.

    Those are of a faulty gauge; or in spec and yet an outlier, below the minimum, or of an unknown class.
    """
    found = new_readings(effects.trusted(wafers), known, effects.profile)
    for name, target in targets.items():
        view = MeasurementView(wafers, effects.profile, name)
        if target.classes:
            is_odd = ~view.measured_class.is_in(target.classes).fill_null(True).to_numpy()
        else:
            is_odd = target.wild(view.measured) | exceeds(view.minimum, view.measured).any(1)
        found[name] &= (view.is_out_as_measured | ~is_odd)[:, None]
    return found


@dataclass(frozen=True, kw_only=True)
class _Row:
    """One judged wafer."""

    lot: str
    wafer: str
    time: datetime | None
    status: str
    reasons: list[str]
    note: str | None
    out_as_measured: list[str]
    action: Action
    why_listed: str
    is_surely_out: bool
    has_new_logs: bool
    is_new_pass: bool


@dataclass(frozen=True)
class FlagMaker:
    """Turns a table of judged wafers into the verdicts that a `LotBook` takes."""

    effects: AlertEffects
    run: int
    stamp: str

    @property
    def profile(self) -> Profile:
        return self.effects.profile

    def verdicts(
        self, wafers: pl.DataFrame, is_read: Mapping[str, Bools], is_reread: Mapping[str, Bools]
    ) -> list[WaferVerdict]:
        """Give a verdict on each pass. Of two rows for one, the more urgent counts.

        By measurement, `is_read` has the sites with a sound new reading, and `is_reread` the wafers with any.
        """
        rows = wafers.select(
            *("lot", "time", "status", "reasons", "note", OUT_AS_MEASURED),
            pl.col("wafer").fill_null(""),
            action=wafer_action(self.profile),
            why_listed=why_listed().fill_null(EARLIER),
            has_new_logs=HAS_NEW_LOGS,
            is_new_pass=IS_NEW_PASS,
            is_surely_out=is_surely_out(self.profile),
        )
        views = views_of(wafers, self.profile)
        is_out = {view.name: view.is_site_out_as_measured for view in views}
        is_sure = {view.name: view.risk >= HOLD_RISK for view in views}

        verdicts = []
        for place, row in enumerate(_Row(**values) for values in rows.iter_rows(named=True)):
            failures = [
                HoldCause("failed", name, self._sites(name, is_out[name][place]) if name in is_out else ())
                for name in row.out_as_measured
            ]
            others = self._unmeasured_causes(row, [name for name in is_sure if is_sure[name][place]])
            causes = (*failures, *others)
            why = "" if causes else verdict_in_words(row.status, row.reasons, [], row.note)
            flag = Flag(action=row.action, why=why, reason=row.why_listed, causes=causes)
            read = {name: sites[place] for name, sites in is_read.items() if sites[place].any()}
            verdict = WaferVerdict(
                lot=row.lot,
                wafer=row.wafer,
                time=row.time,
                flag=replace(flag, run=self.run, stamp=self.stamp),
                results={name: self._sites(name, sites) for name, sites in read.items()},
                reread=[name for name in is_reread if is_reread[name][place]],
                suspect=_measurements(row.reasons, Reason.SUSPECT_READING),
                has_new_logs=row.has_new_logs,
                is_new_pass=row.is_new_pass,
            )
            verdicts.append(verdict)
        verdicts.sort(key=lambda each: -ACTIONS.index(each.flag.action))
        by_pass = {(each.lot, each.wafer, each.time): each for each in verdicts}
        return sorted(by_pass.values(), key=lambda each: each.lot)

    def _unmeasured_causes(self, row: _Row, surely_out: list[str]) -> Iterator[HoldCause]:
        if row.is_surely_out and not surely_out and not row.out_as_measured:  # several risks add up to it
            surely_out = _measurements(row.reasons, Reason.OUT_OF_SPEC, Reason.NEAR_SPEC)
        yield from (HoldCause("predicted", name) for name in surely_out if name not in row.out_as_measured)
        for name in _measurements(row.reasons, Reason.SHIFTED):
            alerts = [each for each in self.effects.alerts if name in each.holds_for and row.lot in each.lots]
            sites = self.profile.targets(name) if name in self.profile.measurements else ()
            has_shifted = [any(site in alert.sites for alert in alerts) for site in sites]
            yield HoldCause("shifted", name, self._sites(name, has_shifted) if sites else ())

    def _sites(self, name: str, is_meant: Bools | list[bool]) -> tuple[str, ...]:
        """Name the sites meant; none, for a measurement that has only one."""
        sites = self.profile.targets(name)
        return tuple(compress(sites, is_meant)) if len(sites) > 1 else ()


def _measurements(labels: list[str], *reasons: Reason) -> list[str]:
    return list(dict.fromkeys(measurement_of(label) for label in labels if reason_of(label) in reasons))
