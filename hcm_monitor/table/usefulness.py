"""What a model is good for, in one measurement: its error against the tolerance and the spec's width."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wording import amount, percent

Use = Literal["skip", "ranking", "none"]
USES: dict[Use, str] = {
    "skip": "good enough to skip measurements",
    "ranking": "good for ranking only",
    "none": "not useful",
}
_SHARE_OF_WIDTH = 0.1  # the rule of ten, as for a gauge
_MOST_MISTAKES = 0.05
_MOST_PASSED = 0.1  # of the wafers in a rejected class


@dataclass(frozen=True)
class Usefulness:
    use: Use
    why: str

    @property
    def words(self) -> str:
        return USES[self.use]


@dataclass(frozen=True)
class _Test:
    is_passed: bool
    text: str


def usefulness_of(
    view: MeasurementView, error: float, beats_baseline: bool, u_ranks_errors: bool
) -> Usefulness:
    """`view` is of measured wafers, out of sample. Where limits differ, the tightest count."""
    if not beats_baseline:
        why = f"It predicts no better than {view.kind.baseline}"
        if u_ranks_errors:
            return Usefulness("ranking", f"{why}, but u tells which wafers stray furthest.")
        return Usefulness("none", f"{why}, and u does not tell which wafers stray.")
    tests = _of_class(view, error) if view.kind.is_class else _of_number(view, error)
    if not tests:
        return Usefulness("ranking", "It has no tolerance or spec to hold its error against. Set one.")
    use: Use = "skip" if all(test.is_passed for test in tests) else "ranking"
    said = ", and ".join(test.text for test in tests)
    return Usefulness(use, f"Its error, {view.kind.error_in_words(error, view.settings.unit)}, {said}.")


def _of_number(view: MeasurementView, error: float) -> list[_Test]:
    tests = []
    tolerance = np.fmin.reduce(view.tolerance)
    if not np.isnan(tolerance):
        tests.append(_Test(error <= tolerance, f"is {error / tolerance:.2g} times the tolerance"))
    return tests + _against_width(view, error) + _against_one_limit(view, error)


def _against_width(view: MeasurementView, error: float) -> list[_Test]:
    width = float(np.fmin.reduce(view.upper_spec - view.lower_spec, axis=None))
    if np.isnan(width):
        return []
    return [
        _share_of(error / width, f"the spec's width of {amount(width, view.settings.unit)}", _SHARE_OF_WIDTH)
    ]


def _against_one_limit(view: MeasurementView, error: float) -> list[_Test]:
    """The usual wafer's distance from it stands for half a width."""
    is_one_sided = np.isnan(view.lower_spec) != np.isnan(view.upper_spec)
    nearest = np.where(is_one_sided, -view.past_spec(view.measured), np.inf).min(1)
    if not np.isfinite(nearest).any():
        return []
    room = float(np.median(nearest[np.isfinite(nearest)]))
    if room <= 0:
        return [_Test(False, "is of wafers that are usually out of spec")]
    what = f"the usual {amount(room, view.settings.unit)} to the spec limit"
    return [_share_of(error / room, what, 2 * _SHARE_OF_WIDTH)]


def _share_of(share: float, what: str, enough: float) -> _Test:
    text = f"is {percent(share)} of {what}"
    return _Test(share <= enough, text if share <= enough else f"{text} ({enough:.0%} would do)")


def _of_class(view: MeasurementView, error: float) -> list[_Test]:
    is_rare = error <= _MOST_MISTAKES
    tests = [_Test(is_rare, f"is {'within' if is_rare else 'over'} the {_MOST_MISTAKES:.0%} that would do")]
    is_bad = view.is_out_as_measured
    if is_bad.any():
        passed = float(np.mean(~view.is_rejected(view.predicted_class)[is_bad]))
        tests.append(
            _Test(passed <= _MOST_PASSED, f"it takes {percent(passed)} of the rejects for good wafers")
        )
    return tests
