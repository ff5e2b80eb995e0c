"""From a table of judged wafers to the verdicts that the lots' standing decisions are made of."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress
from typing import Any

import polars as pl

from hcm_monitor.alerts.effects import AlertEffects
from hcm_monitor.disposition.flags import WaferVerdict
from hcm_monitor.disposition.records import Flag, HoldCause
from hcm_monitor.profile import Profile
from hcm_monitor.scoring.actions import HOLD_RISK, is_surely_out, wafer_action
from hcm_monitor.scoring.ledger import new_results
from hcm_monitor.scoring.sampling import EARLIER, why_listed
from hcm_monitor.table.columns import OUT_AS_MEASURED
from hcm_monitor.table.reasons import Reason, labels_where, measurement_of, reason_of, verdict_in_words
from hcm_monitor.table.views import MeasurementView

# What a run has brought of a wafer.
NEW_RESULTS = "(new results)"  # the measurements that have one
HAS_NEW_LOGS = "(has new logs)"
IS_NEW_PASS = "(is new pass)"


def with_news(table: pl.DataFrame, before: pl.DataFrame | None, profile: Profile) -> pl.DataFrame:
    """Adds NEW_RESULTS and IS_NEW_PASS. `before` is row for row, and None for wafers that are new."""
    is_new_pass = pl.lit(False) if before is None else (pl.col("time") > before["time"]).fill_null(False)
    names = labels_where(new_results(table, before, profile), table.height)
    return table.with_columns(names.alias(NEW_RESULTS), is_new_pass.alias(IS_NEW_PASS))


@dataclass(frozen=True)
class FlagMaker:
    effects: AlertEffects
    run: int
    stamp: str

    @property
    def profile(self) -> Profile:
        return self.effects.profile

    def verdicts(self, wafers: pl.DataFrame) -> list[WaferVerdict]:
        """Of two rows for one pass, the more urgent counts. A lot needs an id to be followed."""
        wafers = wafers.drop_nulls("lot").with_columns(
            pl.col("wafer").fill_null(""), action=wafer_action(self.profile)
        )
        wafers = wafers.sort("lot", "wafer", "action").unique(
            ["lot", "wafer", "time"], keep="first", maintain_order=True
        )
        if wafers.is_empty():
            return []
        trusted = self.effects.trusted(wafers)
        rows = wafers.select(
            *("lot", "wafer", "time", "status", "reasons", "note", "action", OUT_AS_MEASURED),
            *(NEW_RESULTS, HAS_NEW_LOGS, IS_NEW_PASS),
            reason=why_listed(),
            is_surely_out=is_surely_out(self.profile),
        )
        views = {name: MeasurementView(wafers, self.profile, name) for name in self.profile.measurements}
        failed = {name: view.is_site_out_as_measured for name, view in views.items()}
        risks = {name: view.risk for name, view in views.items()}
        results = {name: trusted[:, list(view.columns.measured)] for name, view in views.items()}

        def readings(name: str, place: int) -> dict[str, str]:
            values = zip(self.profile.targets(name), results[name].row(place), strict=True)
            return {site: str(value) for site, value in values if value is not None}

        verdicts = []
        for place, row in enumerate(rows.iter_rows(named=True)):
            causes = [
                self._failure(
                    name, list(compress(views[name].sites, failed[name][place])), readings(name, place)
                )
                for name in row[OUT_AS_MEASURED]
                if name in views
            ]
            causes += self._unmeasured_causes(
                row, [name for name in risks if risks[name][place] >= HOLD_RISK]
            )
            verdicts.append(
                WaferVerdict(
                    lot=row["lot"],
                    wafer=row["wafer"],
                    time=row["time"],
                    flag=self._flag(row, tuple(causes)),
                    results={name: found for name in row[NEW_RESULTS] if (found := readings(name, place))},
                    suspect=_measurements(row["reasons"], Reason.SUSPECT_READING),
                    has_new_logs=row[HAS_NEW_LOGS],
                    is_new_pass=row[IS_NEW_PASS],
                )
            )
        return verdicts

    def _failure(self, name: str, sites: list[str], readings: dict[str, str]) -> HoldCause:
        """A rejected class has no `sites`."""
        reading = next((each for each in readings.items() if each[0] in sites or not sites), None)
        return HoldCause("failed", name, self._named(name, sites), reading)

    def _flag(self, row: dict[str, Any], causes: tuple[HoldCause, ...]) -> Flag:
        why = "" if causes else verdict_in_words(row["status"], row["reasons"], [], row["note"])
        return Flag(
            action=row["action"],
            why=why,
            reason=row["reason"] or EARLIER,
            causes=causes,
            run=self.run,
            stamp=self.stamp,
        )

    def _unmeasured_causes(self, row: dict[str, Any], surely_out: list[str]) -> Iterator[HoldCause]:
        """Several risks may add up to a hold, though none reaches it alone."""
        if row["is_surely_out"] and not surely_out and not row[OUT_AS_MEASURED]:
            surely_out = _measurements(row["reasons"], Reason.OUT_OF_SPEC, Reason.NEAR_SPEC)
        yield from (HoldCause("predicted", name) for name in surely_out if name not in row[OUT_AS_MEASURED])
        for name in _measurements(row["reasons"], Reason.SHIFTED):
            alerts = (
                each for each in self.effects.alerts if name in each.holds_for and row["lot"] in each.lots
            )
            shifted = {site for alert in alerts for site in alert.sites}
            sites = self.profile.targets(name) if name in self.profile.measurements else ()
            yield HoldCause("shifted", name, self._named(name, [site for site in sites if site in shifted]))

    def _named(self, name: str, sites: list[str]) -> tuple[str, ...]:
        return tuple(sites) if sites and len(self.profile.targets(name)) > 1 else ()


def _measurements(labels: list[str], *reasons: Reason) -> list[str]:
    return list(dict.fromkeys(measurement_of(label) for label in labels if reason_of(label) in reasons))
