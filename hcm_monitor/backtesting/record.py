"""The records of backtest.json, and their answer in words to "how few wafers can we measure?"."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hcm_monitor.alerts.health import HealthVerdict
from hcm_monitor.calibration.record import Calibration
from hcm_monitor.evaluation.comparison import Comparison
from hcm_monitor.run_folder.summary import Counts
from hcm_monitor.storage.documents import to_json, write_json
from hcm_monitor.table.columns import kind_of
from hcm_monitor.table.quality import MUCH_LARGER
from hcm_monitor.wording import counted, listed, percent, ppm

PlanName = Literal[
    "today", "target", "guard_band", "fixed_slots", "guard_band_as_safe", "fixed_slots_as_few", "capacity"
]
PLANS: dict[PlanName, str] = {
    "today": "Today: what you really measured",
    "target": "hcm-monitor, for the target",
    "guard_band": "Guard band, for the target",
    "fixed_slots": "Fixed slots, for the target",
    "guard_band_as_safe": "Guard band, with as few escapes as ours",
    "fixed_slots_as_few": "Fixed slots, measuring as few as we do",
    "capacity": "hcm-monitor, with a fixed capacity and no target",
}
_FEWEST_BAD_WAFERS = 10  # from which the ways of sampling can be compared
_FEWEST_BAD_LOTS = 5
_SURE = 0.95
_NEARLY_ALL = 0.99
_CLEARLY_LESS = 0.9  # of another error
_FEWEST_MORE_MISTAKES = 0.02  # of the wafers, for a class to have done far worse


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


@dataclass(frozen=True)
class Answer:
    title: str
    sentences: list[str]
    limits: list[str]  # what this backtest cannot tell
    shortfalls: list[str]  # where the model did far worse than its card claims
    saves_metrology: bool  # within the target, and beyond luck


def answer_of(backtest: Backtest) -> Answer:
    escapes = backtest.escapes
    limits = _of_sampled_history(backtest)
    shortfalls = list(_shortfalls(backtest))
    if escapes is None:
        text = "The profile has no spec, so no wafer can be called bad. Give one, to see what can be saved."
        sentences = [text, *_against_moving_average(backtest)]
        return Answer("No spec: only the predictions were tested", sentences, limits, shortfalls, False)

    ours = escapes.row("target")
    is_met = ours.ppm <= escapes.target_ppm
    target = ppm(escapes.target_ppm)
    theirs = f"a guard band needs {percent(escapes.guard_band.share)}"
    title = f"To keep escapes under {target}, measure {percent(ours.share)}; {theirs}"
    if not is_met:
        title = f"Measuring {percent(ours.share)} missed the target of {target}; {theirs} to do as well"
    bad = counted(escapes.bad_wafers, "out-of-spec wafer")
    sentences = [
        f"Of {bad}, {ours.escaped:,.0f} escaped: {ppm(ours.ppm)}.",
        f"With 90% confidence, we need {_range(escapes.share)}, "
        f"and the guard band needs {_range(escapes.guard_band)}.",
    ]
    has_evidence = escapes.bad_wafers >= _FEWEST_BAD_WAFERS and escapes.bad_lots >= _FEWEST_BAD_LOTS
    if has_evidence:
        sentences.append(_against_guard_band(escapes))
    else:
        limits.append(
            f"It takes {_FEWEST_BAD_WAFERS} bad wafers in {_FEWEST_BAD_LOTS} lots to compare "
            f"the ways of sampling, and there were {escapes.bad_wafers:,} in {escapes.bad_lots:,}."
        )
    if (slots := escapes.row("fixed_slots").share) < escapes.guard_band.share:
        sentences.append(f"Fixed slots do better than the guard band here, with {percent(slots)}.")
    if not backtest.has_stated_target:
        limits.append(
            "No escape target was given, so this one is only an example. Give yours with --escapes."
        )
    limits += backtest.cautions
    is_saving = has_evidence and is_met and escapes.chance_of_saving >= _SURE
    return Answer(title, [*sentences, *_against_moving_average(backtest)], limits, shortfalls, is_saving)


def _against_moving_average(backtest: Backtest) -> list[str]:
    names: dict[str, list[str]] = {"loses to": [], "is no better than": [], "beats": []}
    for name, found in backtest.measurements.items():
        if found.error is None or found.ewma_error is None:
            continue
        if found.error < _CLEARLY_LESS * found.ewma_error:
            names["beats"].append(name)
        elif found.ewma_error < _CLEARLY_LESS * found.error:
            names["loses to"].append(name)
        else:
            names["is no better than"].append(name)
    return [
        f"The model {verb} a moving average in {listed(each, 8)}." for verb, each in names.items() if each
    ]


def _shortfalls(backtest: Backtest) -> Iterator[str]:
    for name, found in backtest.measurements.items():
        settings = backtest.calibration.profile.measurements[name]
        kind = kind_of(settings)
        quality = backtest.calibration.measurements[name].quality
        claim = quality.tracked_error or quality.error  # a replay has recent results
        if found.error and found.error > MUCH_LARGER * claim + kind.is_class * _FEWEST_MORE_MISTAKES:
            real, claimed = (kind.error_in_words(each, settings.unit) for each in (found.error, claim))
            yield (
                f"The model did far worse in {name} than its card claims: its error was {real}, "
                f"against {claimed}. Look for a fault or a change on the line in these weeks."
            )


def _range(share: Share) -> str:
    return f"{percent(share.low)} to {percent(share.high)}"


def _against_guard_band(escapes: Escapes) -> str:
    if escapes.chance_of_saving >= _SURE:
        return "That is a clear saving over the guard band."
    if escapes.share.share > escapes.guard_band.share:
        return "On these lots the guard band, tuned in hindsight, measures less than we do."
    return "That is no clear saving over the guard band."


def _of_sampled_history(backtest: Backtest) -> list[str]:
    share = backtest.wafers / backtest.all_wafers
    if share >= _NEARLY_ALL:
        return []
    return [
        f"You measured {percent(share)} of the {counted(backtest.all_wafers, 'later wafer')}. "
        "Whether the others were good is not on record, so today's escapes are an estimate, and only "
        "measured wafers could be replayed. They stand for the whole line, so each share is of all wafers.",
        "That is wrong if you chose the wafers to measure by suspicion. Nor can such a history show a fault "
        "that your sample missed, or how much a result tells of the wafers next to it.",
    ]


def schedule_in_words(retraining: Retraining) -> str:
    schedule = f"Retraining every {counted(retraining.every_days, 'day')}"
    if not retraining.attempts:
        return f"{schedule} never came due: the replay is too short."
    promoted = sum(attempt.promoted for attempt in retraining.attempts)
    done = f"{schedule} replaced the model in {promoted} of {counted(len(retraining.attempts), 'attempt')}."
    if retraining.comparison is None:
        return done
    return f"{done} The figures are from the first promotion on. {retraining.comparison.sentence}"
