"""Several networks of one shape, trained at once as batched matrix products."""

import math
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from hcm_monitor.method import Floats
from hcm_monitor.model.network import Mlp
from hcm_monitor.nn import MemberLinear
from hcm_monitor.profile import TrainingSettings
from hcm_monitor.training.loop import to_array


class Backbone(nn.Module):
    """(members, rows, inputs) to (members, rows, width): gates, periodic features, SiLU layers."""

    def __init__(
        self,
        members: int,
        inputs: int,
        width: int,
        depth: int,
        waves: int = 0,
        pitch: tuple[float, float] = (1, 1),
    ) -> None:
        super().__init__()
        self.gate = nn.Parameter(torch.ones(members, 1, inputs))
        # Each input's frequencies start spread evenly, on a log scale, over the range `pitch`.
        place = (torch.arange(waves)[:, None] + torch.rand(members, 1, waves, inputs)) / waves
        self.frequency = nn.Parameter(pitch[0] * (pitch[1] / pitch[0]) ** place)
        self.phase = nn.Parameter(2 * math.pi * torch.rand(members, 1, waves, inputs))
        self.wave_gate = nn.Parameter(torch.full((members, 1, 1, inputs), 0.5))
        sizes = [inputs * (1 + waves), *[width] * depth]
        self.layers = nn.ModuleList(MemberLinear(members, a, b) for a, b in pairwise(sizes))

    def forward(self, x: Tensor) -> Tensor:
        h = x * self.gate
        if self.frequency.shape[2]:
            waves = torch.addcmul(self.phase, x[:, :, None], self.frequency).sin() * self.wave_gate
            h = torch.cat([h, waves.flatten(2)], -1)
        for layer in self.layers:
            h = silu(layer(h))
        return h

    def gate_penalty(self) -> Tensor:
        """L1 on each member's gates; it shuts the inputs that explain nothing."""
        return self.gate.abs().sum((1, 2)) + self.wave_gate.abs().sum((1, 2, 3))


class Regressor(nn.Module):
    def __init__(
        self,
        members: int,
        inputs: int,
        outputs: int,
        size: TrainingSettings,
        waves: int,
        pitch: tuple[float, float],
    ) -> None:
        super().__init__()
        self.backbone = Backbone(members, inputs, size.width, size.depth, waves, pitch)
        self.last = MemberLinear(members, size.width, outputs)
        self.last.weight.data.mul_(0.1)

    def forward(self, x: Tensor) -> Tensor:
        return self.last.forward(self.backbone(x))

    def export(self, member: int) -> Mlp:
        return export(self.backbone, self.last, member)


def projected(mlp: Mlp, first: Floats | None = None, last: Floats | None = None) -> Mlp:
    """With a matrix before the first layer or after the last folded into it. `first` rules out waves."""
    weights = list(mlp.weights)
    biases = list(mlp.biases)
    if first is not None:
        weights[0] = (first @ weights[0]).astype(np.float32)
        no_waves = np.empty((0, len(first)), dtype=np.float32)
        mlp = replace(mlp, frequency=no_waves, phase=no_waves)
    if last is not None:
        weights[-1] = (weights[-1] @ last).astype(np.float32)
        biases[-1] = (biases[-1] @ last).astype(np.float32)
    return replace(mlp, weights=weights, biases=biases)


def parameter_groups(module: nn.Module, decay: float) -> list[dict[str, Any]]:
    named = dict(module.named_parameters())
    weights = [p for name, p in named.items() if name.endswith("weight")]
    others = [p for name, p in named.items() if not name.endswith("weight")]
    return [{"params": weights, "weight_decay": decay}, {"params": others}]


def export(backbone: Backbone, last: nn.Module, member: int) -> Mlp:
    """One member in numpy, with the gates folded into its first layer."""
    layers = [layer for layer in (*backbone.layers, last) if isinstance(layer, MemberLinear)]
    weights: list[Floats] = [to_array(layer.weight[member]) for layer in layers]
    waves = backbone.frequency.shape[2]
    gates = torch.cat([backbone.gate[member, 0], backbone.wave_gate[member, 0, 0].repeat(waves)])
    weights[0] = to_array(gates)[:, None] * weights[0]
    biases = [to_array(layer.bias[member, 0]) for layer in layers]
    return Mlp(to_array(backbone.frequency[member, 0]), to_array(backbone.phase[member, 0]), weights, biases)
