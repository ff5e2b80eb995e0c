"""The figures of a run's summary, added up while its tables are written."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime

import numpy as np
import polars as pl

from hcm_monitor.alerts.health import RiskCheck
from hcm_monitor.calibration.record import Calibration
from hcm_monitor.disposition.records import ACTIONS
from hcm_monitor.logs import KEY
from hcm_monitor.logs.names import some
from hcm_monitor.method import metrics
from hcm_monitor.model.facts import Period
from hcm_monitor.model.targets import Target
from hcm_monitor.profile import Profile
from hcm_monitor.run_folder.summary import Counts, Metrics, Outcome, Outlook
from hcm_monitor.scoring.actions import known_risk
from hcm_monitor.table import limits
from hcm_monitor.table.columns import OUT_AS_MEASURED, columns_of, context_columns, has_any_error
from hcm_monitor.table.kinds import kind_of
from hcm_monitor.table.quality import Misses, count_misses, defined
from hcm_monitor.table.reasons import is_doubted, reason_codes
from hcm_monitor.table.views import MeasurementView

_MOST_UNSCORED = 0.2  # of the wafers; beyond it the run has failed
_MOST_RANKED = 100_000  # wafers, drawn at random: a rank correlation needs them in memory


@dataclass
class _Errors:
    """Of one measurement, on every wafer whose result came with the run."""

    sums: Counter[str] = field(default_factory=Counter)
    sample: pl.DataFrame = field(default_factory=pl.DataFrame)

    def add(self, wafers: pl.DataFrame, profile: Profile, name: str, target: Target) -> None:
        columns = columns_of(profile, name)
        if not wafers[columns.error].count():
            return
        measured = wafers.lazy().filter(columns.has_error)
        misses = count_misses(measured.filter(~is_doubted()), profile, name)
        is_wild = target.is_wild_in(columns.measured)
        rows = measured.select(
            u=columns.u, error=columns.error, wild=is_wild, draw=pl.struct(KEY).hash()
        ).collect()
        square = pl.col("error") ** 2
        sums = rows.select(
            pl.col("u", "error", "wild").sum(),
            wafers=pl.len(),
            square=square.sum(),
            sound_square=square.filter(~pl.col("wild")).sum(),
        )
        self.sums.update(sums.row(0, named=True), trusted=misses.trusted, over=misses.over_tolerance)
        self.sample = pl.concat([self.sample, rows])
        if self.sample.height > _MOST_RANKED:
            self.sample = self.sample.bottom_k(_MOST_RANKED, by="draw")

    def metrics(self, exponent: float) -> Metrics | None:
        sums = self.sums
        if not sums["wafers"]:
            return None
        sound = sums["wafers"] - sums["wild"]
        u, error = self.sample[:, ["u", "error"]].to_numpy().T
        misses = Misses(sums["trusted"], sums["over"])
        return Metrics(
            wafers=sums["wafers"],
            error=defined((sums["square"] / sums["wafers"]) ** exponent),
            wild=sums["wild"],
            error_without_wild=defined((sums["sound_square"] / sound) ** exponent) if sound else None,
            mean_u=defined(sums["u"] / sums["wafers"]),
            mean_error=defined(sums["error"] / sums["wafers"]),
            spearman=defined(metrics.spearman(u, error)),
            pearson=defined(metrics.pearson(u, error)),
            unflagged_over_tolerance=misses.share,
            misses=misses,
        )


class Tally:
    """Its memory does not grow with the wafers that pass through it."""

    def __init__(self, profile: Profile, targets: dict[str, Target]) -> None:
        self.profile = profile
        self.targets = targets
        self.sums = Counter[str]()
        self.times: list[datetime] = []  # the first and last of each batch's new wafers
        self.contexts = pl.DataFrame()  # each combination of values, with `updated`
        self.errors = {name: _Errors() for name in profile.measurements}

    def add(self, batch: pl.DataFrame) -> pl.DataFrame:
        """Count some rows of wafers.parquet, and pass them on."""
        contexts = batch[:, [*context_columns(self.profile).values(), "updated"]]
        self.contexts = pl.concat([self.contexts, contexts]).unique()
        new = batch.filter(~batch["updated"]) if batch["updated"].any() else batch
        if new.height:
            self._add_new(new)
        self.sums["updated"] += batch.height - new.height
        return batch

    def add_late(self, batch: pl.DataFrame) -> pl.DataFrame:
        """Likewise of measured_late.parquet."""
        self.sums["measured_late"] += batch.height
        self._add_errors(batch)
        return batch

    def _add_new(self, new: pl.DataFrame) -> None:
        status = pl.col("status")
        is_unflagged = status == "unflagged"
        sums = new.select(
            wafers=pl.len(),
            unscored=(status == "unscored").sum(),
            flagged=(status == "flagged").sum(),
            measured=has_any_error(self.profile).sum(),
            expected_out=known_risk(self.profile).sum(),
            measured_out=(pl.col(OUT_AS_MEASURED).list.len() > 0).sum(),
            unflagged_wafers=(is_unflagged & pl.col("risk").is_not_null()).sum(),
            expected_unflagged=pl.col("risk").filter(is_unflagged).sum(),
        )
        self.sums.update(sums.row(0, named=True))
        self.times += filter(None, new.select(first=pl.col("time").min(), last=pl.col("time").max()).row(0))
        self._add_errors(new)

    def _add_errors(self, wafers: pl.DataFrame) -> None:
        for name, errors in self.errors.items():
            errors.add(wafers, self.profile, name, self.targets[name])

    def counts(self, lots: pl.DataFrame, waiting: int, measured_twice: int = 0) -> Counts:
        sums = self.sums
        measured_late = sums["measured_late"] - measured_twice
        return Counts(
            wafers=sums["wafers"],
            scored=sums["wafers"] - sums["unscored"],
            unscored=sums["unscored"],
            flagged=sums["flagged"],
            waiting=waiting,
            measured=sums["measured"] + measured_late,
            measured_late=measured_late,
            updated=sums["updated"],
            lots=lots.height,
            flagged_lots=int((lots["status"] == "flagged").sum()),
            doubted_lots=lots.select(is_doubted().sum()).item(),
        )

    @property
    def period(self) -> Period:
        return Period(str(min(self.times)), str(max(self.times))) if self.times else Period(None, None)

    @property
    def metrics(self) -> dict[str, Metrics | None]:
        settings = self.profile.measurements
        return {
            name: errors.metrics(kind_of(settings[name]).error_exponent)
            for name, errors in self.errors.items()
        }

    def outlook(self, check: RiskCheck) -> Outlook | None:
        if not self.profile.has_spec:
            return None
        return Outlook(
            expected_out=float(self.sums["expected_out"]),
            measured_out=self.sums["measured_out"],
            unflagged_wafers=self.sums["unflagged_wafers"],
            expected_unflagged=float(self.sums["expected_unflagged"]),
            check=check,
        )


def outcome_of(counts: Counts) -> Outcome:
    if not counts.lots:
        return "empty"
    if counts.unscored > _MOST_UNSCORED * counts.wafers:
        return "failed"
    return "flagged" if counts.flagged_lots else "unflagged"


def lots_by_reason(lots: pl.DataFrame) -> dict[str, int]:
    codes = lots.select(code=reason_codes().list.unique()).explode("code").drop_nulls()
    return dict(codes.group_by("code").len().sort("code").iter_rows())


def lots_by_action(lots: pl.DataFrame) -> dict[str, int]:
    """The most urgent first."""
    return {action: int((lots["action"] == action).sum()) for action in ACTIONS}


def without_spec(contexts: pl.DataFrame, calibration: Calibration) -> list[str]:
    """The measurements, their values of a context, or their sites, that could have a spec and have none."""
    profile = calibration.profile
    unchecked = []
    for name, measurement in profile.measurements.items():
        if not measurement.has_spec:
            unchecked += [] if kind_of(measurement).is_class else [name]
            continue
        specs = [setting for key, setting in measurement.by_context.items() if key != "tolerance"]
        by = list(dict.fromkeys(spec.by for spec in specs))
        columns = [limits.deciding_column(context, profile) for context in by]
        values = contexts.select(columns or ["updated"]).unique().sort(pl.all())
        view = MeasurementView(values, profile, name)
        for row, has_limit in zip(view.table.iter_rows(), view.has_limit, strict=True):
            places = [f" on {context} {value or '(none)'}" for context, value in zip(by, row, strict=False)]
            if has_limit.all():
                continue
            if has_limit.any():
                places.append(f" at {some(np.array(view.sites)[~has_limit], most=3)}")
            unchecked.append(name + "".join(places))
    for name, by_predicted in calibration.odds.classes.items() if calibration.odds else ():
        if not any(odds.shares for odds in by_predicted.values()):
            unchecked.append(f"{name}, unless measured")  # calibration had none of the rejected classes
    return list(dict.fromkeys(unchecked))
