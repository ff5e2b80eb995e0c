"""Take from a network with waves the features that its gates have all but shut, which makes it quicker."""

from bisect import bisect_left
from dataclasses import replace

import numpy as np

from hcm_monitor.method import Floats
from hcm_monitor.model.network import Mlp

_MOST_CHANGE = 0.02  # in any output, as an RMS, of the error that it has anyway
_FEWEST_DROPPED = 128  # fewer would save next to nothing
_MOST_EXAMPLES = 20_000


def pruned(mlp: Mlp, x: Floats, errors: Floats) -> Mlp:
    """A feature that goes has weights of zero, and its mean is in the bias. `errors` is (outputs,)."""
    if not mlp.phase.size:
        return mlp
    x = x[np.random.default_rng(0).permutation(len(x))[:_MOST_EXAMPLES]]
    features = mlp.features(x)
    means = features.mean(0)
    weakest_first = np.argsort(features.std(0) * np.linalg.norm(mlp.weights[0], axis=1))
    before = mlp(x)

    def without(count: int) -> Mlp:
        dropped = weakest_first[:count]
        weight = mlp.weights[0].copy()
        bias = mlp.biases[0] + means[dropped] @ weight[dropped]
        weight[dropped] = 0
        return replace(mlp, weights=[weight, *mlp.weights[1:]], biases=[bias, *mlp.biases[1:]])

    def shows(count: int) -> bool:
        change = np.sqrt(np.square(without(count)(x) - before).mean(0))
        return bool((change > _MOST_CHANGE * errors).any())

    count = bisect_left(range(len(weakest_first)), True, key=shows) - 1
    return without(count) if count >= _FEWEST_DROPPED else mlp
