"""Which inputs move a model's predictions most, for its card."""

from dataclasses import replace

import numpy as np

from hcm_monitor.logs import Wafers
from hcm_monitor.method import Floats
from hcm_monitor.model.model import Model
from hcm_monitor.model.network import Network

_WAFERS = 128
_MOST_TRIED = 100  # inputs: those with the heaviest weights in the first layer
_LISTED = 10


def importance(model: Model, wafers: Wafers) -> dict[str, dict[str, float]]:
    """Per measurement: how far the prediction moves when an input is shuffled, as shares of the total."""
    inputs = model.encoder.inputs
    wafers = wafers.take(np.random.default_rng(0).permutation(len(wafers))[:_WAFERS])
    block = model.on_blocks(lambda block: block, wafers, wafers.numbers(inputs))[0]
    x = block.features
    before = model.scores_of(block)
    weights = _first_layer_weight(model.network, x.shape[1])[: len(inputs)]
    moves = {name: np.zeros(len(inputs)) for name in model.targets}
    for i in np.argsort(-weights, kind="stable")[:_MOST_TRIED]:
        shuffled = x.copy()
        shuffled[:, i] = np.roll(x[:, i], 1)
        for name, after in model.scores_of(replace(block, features=shuffled)).items():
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
