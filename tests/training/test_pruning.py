"""Features that a network hardly uses are dropped."""

import numpy as np

from hcm_monitor.model.network import Mlp
from hcm_monitor.training.distil import pruned

INPUTS, WAVES, WIDTH = 60, 4, 16


def network(shut):
    """The gates of all but the first five inputs are at `shut`."""
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.normal(size=shape).astype(np.float32)

    gates = np.tile(np.where(np.arange(INPUTS) < 5, 1, shut), 1 + WAVES).astype(np.float32)
    weights = [gates[:, None] * normal(len(gates), WIDTH), normal(WIDTH, 2)]
    mlp = Mlp(normal(WAVES, INPUTS), normal(WAVES, INPUTS), weights, [normal(WIDTH), normal(2)])
    return mlp, normal(2000, INPUTS), normal(2000, INPUTS)


def by_the_formula(mlp, x):
    hidden = mlp.features(x) @ mlp.weights[0] + mlp.biases[0]
    return hidden / (1 + np.exp(-hidden)) @ mlp.weights[1] + mlp.biases[1]


def test_shut_features_go_and_new_wafers_hardly_notice():
    mlp, x, new = network(shut=1e-4)
    small = pruned(mlp, x, errors=np.ones(2))
    assert small.weights[0].any(1).sum() == 5 * (1 + WAVES)
    np.testing.assert_allclose(small(new), by_the_formula(small, new), atol=1e-3)
    assert np.sqrt(np.mean((small(new) - by_the_formula(mlp, new)) ** 2)) < 0.02


def test_features_that_matter_beside_the_error_stay():
    mlp, x, _ = network(shut=1e-4)
    assert pruned(mlp, x, errors=np.array([1, 1e-3])) is mlp
