"""The memory layer's search must find the very nearest wafers."""

import numpy as np
import pytest

from hcm_monitor.model.network import NEIGHBOURS, Memory


@pytest.mark.parametrize("points", [20, 300, 2499])
def test_only_the_nearest_points_speak(points):
    rng = np.random.default_rng(points)
    stored = rng.normal(size=(points, 6))
    targets = rng.normal(size=(points, 3))
    wafer = rng.normal(size=(1, 6))
    nearest = np.linalg.norm(stored - wafer, axis=1).argsort()[:NEIGHBOURS]
    whole = Memory(np.ones(6), stored, targets, np.ones(points))
    few = Memory(np.ones(6), stored[nearest], targets[nearest], np.ones(len(nearest)))
    origin = np.zeros((1, 3))
    np.testing.assert_allclose(whole.side_inputs(wafer, origin), few.side_inputs(wafer, origin), atol=1e-9)
