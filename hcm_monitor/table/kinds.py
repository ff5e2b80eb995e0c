"""How the error of a number differs from that of a class, in arithmetic and in words."""

from dataclasses import dataclass

import numpy as np

from hcm_monitor.method import Floats
from hcm_monitor.profile import Measurement, Profile
from hcm_monitor.wording import amount, percent


@dataclass(frozen=True)
class Kind:
    is_class: bool
    baseline: str  # what the simplest predictor always says
    error_title: str
    error_exponent: float  # takes the mean squared error to the figure that we report

    def overall_error(self, errors: Floats) -> float:
        """The RMS error, or the share of wrong classes."""
        return float(np.mean(errors**2) ** self.error_exponent)

    def error_in_words(self, error: float | None, unit: str) -> str:
        if self.is_class and error is not None:
            return f"{percent(error)} wrong"
        return amount(error, unit)


NUMBER = Kind(is_class=False, baseline="the usual value", error_title="Error", error_exponent=0.5)
CLASS = Kind(is_class=True, baseline="the commonest class", error_title="Mistake rate", error_exponent=1)


def kind_of(measurement: Measurement) -> Kind:
    return CLASS if measurement.kind == "class" else NUMBER


def gauged_numbers(profile: Profile) -> list[str]:
    """The measurements that a gauge gives, and that are not classes."""
    return [
        name for name, each in profile.measurements.items() if each.columns and not kind_of(each).is_class
    ]
