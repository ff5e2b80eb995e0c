"""Whether a candidate may replace the model, and why."""

from dataclasses import dataclass

from hcm_monitor.calibration.record import Calibration
from hcm_monitor.evaluation.comparison import (
    Comparison,
    MeasurementFigures,
    as_share_right,
    change_in_words,
)

MOST_WORSE = 0.05
_GROWN = 1.2  # times the error at calibration
# Results on the wrong wafers add to the squared error, and a model that learns them removes up to half of
# that, by predicting less. One that learns a real change removes nearly all.
_MOST_LEFT = 1 / 3


@dataclass(frozen=True)
class Decision:
    promotes: bool
    reasons: list[str]


def decide(
    comparison: Comparison,
    calibration: Calibration,
    gains: list[str],
    news: list[str],
    known_objections: list[str],
) -> Decision:
    """`gains` are the measurements in which it is better, and `news` is what else it knows, in words."""
    found = comparison.overall.measurements
    objections = list(known_objections)
    for name, limits in calibration.measurements.items():
        if name not in found:
            objections.append(f"No held-out wafer has a sound result in {name}.")
        elif objection := _objection(name, found[name], limits.quality.error, name in comparison.classes):
            objections.append(objection)
    merits = [
        f"In {name}, the candidate's {_change(found[name], name in comparison.classes)}." for name in gains
    ]
    merits += news
    if not merits:
        return Decision(
            False, ["The candidate is clearly better in nothing, and knows nothing new.", *objections]
        )
    if objections:
        return Decision(False, [*objections, *merits])
    return Decision(
        True, [*merits, f"It is shown to be no more than {MOST_WORSE:.0%} worse in any measurement."]
    )


def _objection(name: str, found: MeasurementFigures, calibrated: float, is_class: bool) -> str | None:
    error = found.error
    power = 1 if is_class else 2
    usual = max(calibrated, 1 / found.wafers) if is_class else calibrated
    is_mostly_left = error.second**power - usual**power > _MOST_LEFT * (error.first**power - usual**power)
    if error.second > _GROWN * usual and is_mostly_left and not _is_chance(found, usual, is_class):
        times = error.second / max(usual, 1e-12)
        return (
            f"In {name} even the candidate errs {times:.1f} times as much as the model "
            "did at calibration. Check the gauges, and that each result is on its own wafer. "
            "If the line has changed, more lots will show it."
        )
    if error.high is None or error.high > 1 + MOST_WORSE:
        return (
            f"In {name} the candidate is not shown to be within {MOST_WORSE:.0%}: "
            f"its {_change(found, is_class)}."
        )
    if is_class and error.low is not None and error.low > 1:  # 5% of the wafers may be all of the scrap
        return f"In {name} the candidate makes clearly more mistakes: its {_change(found, is_class)}."
    return None


def _change(found: MeasurementFigures, is_class: bool) -> str:
    if is_class:
        return f"share right changes by {change_in_words(as_share_right(found.error))}"
    return f"error changes by {change_in_words(found.error)}"


def _is_chance(found: MeasurementFigures, usual: float, is_class: bool) -> bool:
    """A few more mistakes than expected are."""
    return is_class and (found.error.second - usual) ** 2 < 4 * usual / found.wafers
