"""The best that can be said of a wafer without a model, which a model has to beat."""

from dataclasses import dataclass

import numpy as np

from hcm_monitor.method import Floats


@dataclass(frozen=True)
class Baseline:
    """The usual value for a wafer's context and settings. A setting is an input with only a few values."""

    inputs: list[int]  # the places of the settings among the inputs
    values: list[Floats]  # that each had in training
    mean: Floats  # (sites,)
    offsets: Floats  # (context levels and then the settings' values, sites)

    def __call__(self, x: Floats, levels: Floats) -> Floats:
        marks = [setting_marks(x[:, i], values) for i, values in zip(self.inputs, self.values, strict=True)]
        return self.mean + np.hstack([levels, *marks]) @ self.offsets


def setting_marks(readings: Floats, values: Floats) -> Floats:
    """One-hot; a new value is all zeros."""
    return np.asarray(readings[:, None] == values, dtype=np.float32)
