"""backtest.json: what a replay caught. The fields' names are its keys."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hcm_monitor.alerts.health import HealthVerdict
from hcm_monitor.calibration.record import Calibration
from hcm_monitor.evaluation.comparison import Comparison
from hcm_monitor.run_folder.summary import Counts
from hcm_monitor.storage.documents import to_json, write_json

PlanName = Literal[
    "today", "target", "guard_band", "fixed_slots", "guard_band_as_safe", "fixed_slots_as_few", "capacity"
]


@dataclass(frozen=True, kw_only=True)
class ReplayedNight(Counts):
    day: str
    asked: int  # wafers that were new on the night's lists
    health: HealthVerdict
    findings: list[str]


@dataclass(frozen=True, kw_only=True)
class Caught:
    """The share of one kind of large error that was measured. It is None if there was none."""

    label: str
    events: int
    ours: float | None
    fixed_slots: float | None  # with as many wafers measured


@dataclass(frozen=True)
class Accuracy:
    error: float | None
    coverage: float | None
    ewma_error: float | None = None  # None for a class


@dataclass(frozen=True, kw_only=True)
class EscapeRow:
    plan: PlanName
    share: float  # measured
    escaped: float  # of the replayed wafers; a mean where a plan has several starts
    ppm: float


@dataclass(frozen=True, kw_only=True)
class Share:
    """With its 90% range."""

    share: float
    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class Escapes:
    target_ppm: float
    bad_wafers: int
    bad_lots: int
    called_back: int  # bad wafers that were caught only after their lot had been let go
    held_unmeasured: float  # the share of the wafers, in lots that ended on hold
    share: Share  # that we measured
    guard_band: Share  # for the target, or for our escapes if those were more
    chance_of_saving: float  # the share of resamples in which we measure less than it
    rows: list[EscapeRow]

    def row(self, plan: PlanName) -> EscapeRow:
        return next(row for row in self.rows if row.plan == plan)


@dataclass(frozen=True)
class TrainedOn:
    wafers: int
    lots: int


@dataclass(frozen=True)
class ReplayedRetraining:
    day: str  # it ran before that night
    promoted: bool
    reasons: list[str]


@dataclass(frozen=True, kw_only=True)
class Retraining:
    """A further replay of the same wafers, with `retrain` on a schedule."""

    every_days: int
    attempts: list[ReplayedRetraining]
    comparison: Comparison | None  # of that replay against the other; None if it promoted nothing


@dataclass(frozen=True, kw_only=True)
class Backtest:
    wafers: int  # that were replayed, since their truth is known
    all_wafers: int  # of the same period
    lots: int
    measured_share: float  # in the replay for the target; without a spec, in that with a capacity
    large_errors: list[Caught]
    escapes: Escapes | None  # None without a spec
    has_stated_target: bool
    cautions: list[str]  # about the target
    measurements: dict[str, Accuracy]
    train_share: float
    measure_share: float | None
    delay_hours: float
    trained_on: TrainedOn
    nights: list[ReplayedNight]
    calibration: Calibration
    retraining: Retraining | None = None


def save_backtest(folder: Path, backtest: Backtest) -> None:
    write_json(folder / "backtest.json", "backtest", to_json(backtest))
