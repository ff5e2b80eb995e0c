"""backtest.json: what a replay caught. The fields' names are its keys."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hcm_monitor.alerts.health import HealthVerdict
from hcm_monitor.calibration.record import Calibration
from hcm_monitor.evaluation.comparison import Comparison
from hcm_monitor.run_folder.summary import Counts
from hcm_monitor.storage.documents import read_record, to_json, write_json

# From which the ways of sampling can be compared.
FEWEST_EVENTS = 10  # wafers
FEWEST_LOTS = 5  # that they are in


@dataclass(frozen=True, kw_only=True)
class ReplayedNight(Counts):
    day: str
    asked: int  # the night's budget, in wafers
    health: HealthVerdict
    findings: list[str]


@dataclass(frozen=True, kw_only=True)
class Curve:
    """The share caught of one kind of problem. Each share is None if there was none to catch."""

    label: str
    events: int
    caught: float | None  # in the replay itself
    ours: list[float | None]  # at each of the backtest's `shares`
    fixed_slots: list[float | None]


@dataclass(frozen=True)
class Accuracy:
    error: float | None
    coverage: float | None
    ewma_error: float | None = None  # None for a class


@dataclass(frozen=True, kw_only=True)
class EscapeRow:
    """The wafers that escape when this share is measured."""

    share: float
    ours: int
    random: float  # on average
    fixed_slots: int


@dataclass(frozen=True, kw_only=True)
class Match:
    """The share at which our choice lets no more escape than today's sampling, and its 90% range."""

    today: Literal["random", "fixed_slots"]  # whichever does better at `measure_share`
    share: float
    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class Escapes:
    counted: Literal["out_of_spec", "large_errors"]  # the second, if there are too few of the first
    wafers: int  # of that kind
    out_of_spec_wafers: int | None  # None without a spec
    out_of_spec_lots: int | None
    rows: list[EscapeRow]
    match: Match | None  # None if there are too few even of the second, or nothing is measured today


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
    wafers: int
    lots: int
    measured_share: float  # what the replay reached of `measure_share`
    shares: list[float]  # the budgets along each curve
    curves: list[Curve]
    escapes: Escapes | None = None  # None if they were not counted
    measurements: dict[str, Accuracy]
    train_share: float
    measure_share: float
    delay_hours: float
    trained_on: TrainedOn
    nights: list[ReplayedNight]
    calibration: Calibration
    retraining: Retraining | None = None

    def caught_by_fixed_slots(self, curve: Curve) -> float | None:
        """With the budget of the replay."""
        return curve.fixed_slots[self.shares.index(self.measure_share)]


def save_backtest(folder: Path, backtest: Backtest) -> None:
    write_json(folder / "backtest.json", "backtest", to_json(backtest))


def load_backtest(folder: Path) -> Backtest:
    return read_record(folder / "backtest.json", "backtest", Backtest, "Run the backtest again.")
