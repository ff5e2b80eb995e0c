"""Which inputs move a model's predictions most, for its card."""

import numpy as np

from hcm_monitor.method import Floats
from hcm_monitor.model.network import Network

_WAFERS = 128
_MOST_TRIED = 100  # inputs: those with the heaviest weights in the first layer
_LISTED = 10


def importance(
    network: Network, inputs: list[str], x: Floats, given: dict[str, Floats]
) -> dict[str, dict[str, float]]:
    """Per measurement: how far the prediction moves when an input is shuffled, as shares of the total."""
    rows = np.random.default_rng(0).permutation(len(x))[:_WAFERS]
    x = x[rows]
    given = {name: origin[rows] for name, origin in given.items()}
    before = network(x, given)
    tried = np.argsort(-_first_layer_weight(network, x.shape[1])[: len(inputs)], kind="stable")[:_MOST_TRIED]
    moves = {name: np.zeros(len(inputs)) for name in before}
    for i in tried:
        shuffled = x.copy()
        shuffled[:, i] = np.roll(x[:, i], 1)
        for name, after in network(shuffled, given).items():
            moves[name][i] = np.sqrt(np.mean((after.prediction - before[name].prediction) ** 2))
    return {
        name: {inputs[i]: float(move[i] / max(move.sum(), 1e-30)) for i in np.argsort(-move)[:_LISTED]}
        for name, move in moves.items()
    }


def _first_layer_weight(network: Network, features: int) -> Floats:
    """Of each feature, its waves included, in the layers that predict."""
    layers = [head.layers.weights[0][:features] for head in network.heads.values() if head.published]
    if network.trunk is not None:
        layers += np.split(network.trunk.weights[0], 1 + len(network.trunk.frequency))
    return np.asarray(np.linalg.norm(np.hstack(layers), axis=1))
