"""The torch pieces that every stage shares, and the choice of a device.

Several networks of one shape, the members, train at once as batched matrix products. No training step
reads a value back from the device.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import huber_loss, silu
from torch.optim.adam import adam

from hcm_monitor.errors import HcmError
from hcm_monitor.model.network import Mlp
from hcm_monitor.nn import MemberLinear
from hcm_monitor.profile import TrainingSettings
from hcm_monitor.stats import Bools, Floats

_LEAST_BATCH = 128  # a smaller one is no faster
_BATCHES_PER_PASS = 50  # over all wafers, from which the batch grows with them
_WARM_UP = 0.1  # of the steps
_FIRST_RATE = 0.04  # of the highest
_OUT_OF_MEMORY = ("out of memory", "alloc_failed", "can't allocate memory", "not enough memory")
_LONGEST_CAUSE = 160


def to_tensor(values: NDArray[Any], device: torch.device) -> Tensor:
    return torch.as_tensor(np.ascontiguousarray(values, dtype=np.float32)).to(device)


def to_array(values: Tensor) -> Floats:
    return values.detach().cpu().numpy()


def huber(error: Tensor, bend: float) -> Tensor:
    return huber_loss(error, torch.zeros_like(error), reduction="none", delta=bend)


class Sampler:
    """Draws a batch for every member at once, each from the rows that it may see."""

    def __init__(self, allowed: Bools, most: int, device: torch.device) -> None:
        wafers = int(allowed.sum(1).max())
        batch = int(np.clip(wafers // _BATCHES_PER_PASS, min(wafers, _LEAST_BATCH), most))
        self.rows = torch.as_tensor(np.argsort(~allowed, axis=1, kind="stable")).to(device)  # allowed first
        self.counts = torch.as_tensor(allowed.sum(1, keepdims=True)).to(device)
        self.shape = (len(allowed), batch)

    def __call__(self) -> Tensor:
        draws = torch.randint(2**31, self.shape, device=self.rows.device)
        return self.rows.gather(1, draws % self.counts)


def optimise(module: nn.Module, loss: Callable[[], Tensor], steps: int, rate: float, decay: float) -> None:
    """Run AdamW over one cycle: a short warm-up, then a straight line down to zero. Only weights decay.

    Torch's class for it would import the compiler, which takes as long as training a small model.
    """
    named = dict(module.named_parameters())
    means = {name: torch.zeros_like(p) for name, p in named.items()}
    squares = {name: torch.zeros_like(p) for name, p in named.items()}
    counts = {name: p.new_zeros(()) for name, p in named.items()}
    peak = max(_WARM_UP * steps - 1, 1)
    for step_rate in np.interp(range(steps), [0, peak, steps - 1], [_FIRST_RATE * rate, rate, 0]).tolist():
        module.zero_grad()
        torch.autograd.backward(loss())
        slopes = {name: p.grad for name, p in named.items() if p.grad is not None}
        with torch.no_grad():
            for name in slopes:
                if name.endswith("weight"):
                    named[name].mul_(1 - step_rate * decay)
            adam(
                params=[named[name] for name in slopes],
                grads=list(slopes.values()),
                exp_avgs=[means[name] for name in slopes],
                exp_avg_sqs=[squares[name] for name in slopes],
                max_exp_avg_sqs=[],
                state_steps=[counts[name] for name in slopes],
                fused=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.99,
                lr=step_rate,
                weight_decay=0,
                eps=1e-8,
                maximize=False,
            )


class Backbone(nn.Module):
    """(members, rows, inputs) to (members, rows, width): gates, periodic features, SiLU layers."""

    def __init__(
        self,
        members: int,
        inputs: int,
        width: int,
        depth: int,
        waves: int = 0,
        frequencies: tuple[float, float] = (1, 1),
    ) -> None:
        super().__init__()
        self.gate = nn.Parameter(torch.ones(members, 1, inputs))
        slowest, fastest = frequencies  # each input's start spread evenly between these, on a log scale
        place = (torch.arange(waves)[:, None] + torch.rand(members, 1, waves, inputs)) / waves
        self.frequency = nn.Parameter(slowest * (fastest / slowest) ** place)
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

    def export(self, last: nn.Module, member: int) -> Mlp:
        """Copy one member and its `last` layer into numpy, with the gates folded into the first layer."""
        layers = [layer for layer in (*self.layers, last) if isinstance(layer, MemberLinear)]
        weights: list[Floats] = [to_array(layer.weight[member]) for layer in layers]
        waves = self.frequency.shape[2]
        gates = torch.cat([self.gate[member, 0], self.wave_gate[member, 0, 0].repeat(waves)])
        weights[0] = to_array(gates)[:, None] * weights[0]
        biases = [to_array(layer.bias[member, 0]) for layer in layers]
        return Mlp(to_array(self.frequency[member, 0]), to_array(self.phase[member, 0]), weights, biases)


class Regressor(nn.Module):
    """A backbone and a linear layer."""

    def __init__(
        self,
        members: int,
        inputs: int,
        outputs: int,
        size: TrainingSettings,
        waves: int,
        frequencies: tuple[float, float],
    ) -> None:
        super().__init__()
        self.backbone = Backbone(members, inputs, size.width, size.depth, waves, frequencies)
        self.last = MemberLinear(members, size.width, outputs)
        self.last.weight.data.mul_(0.1)

    def forward(self, x: Tensor) -> Tensor:
        return self.last.forward(self.backbone(x))

    def gate_penalty(self) -> Tensor:
        """Give the L1 norm of the gates, which as a penalty shuts the inputs that explain nothing."""
        return self.backbone.gate.abs().sum() + self.backbone.wave_gate.abs().sum()

    def export(self, member: int) -> Mlp:
        return self.backbone.export(self.last, member)


def projected(mlp: Mlp, first: Floats | None = None, last: Floats | None = None) -> Mlp:
    """Fold in a matrix that comes before the first layer, or after the last. `first` rules out waves."""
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


@dataclass(frozen=True)
class ChosenDevice:
    name: str  # cpu or cuda
    notes: list[str]


def choose_device(wanted: str) -> ChosenDevice:
    """Settle `auto`, `cpu` or `cuda`. torch counts cards that it has no code for, so the card is tried."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's own are a screenful
        has_gpu = wanted != "cpu" and torch.cuda.is_available()
        trouble = _trouble_with_gpu() if has_gpu else None
    if wanted == "cuda" and not has_gpu:
        raise HcmError("--device cuda was given, but torch finds no CUDA GPU.", "Use --device cpu or auto.")
    if trouble is None:
        return ChosenDevice("cuda" if has_gpu else "cpu", [])
    if wanted == "cuda":
        remedy = "Use --device cpu; or free the card, or install a build of torch that supports it."
        raise HcmError(f"torch {torch.__version__} cannot run on this GPU ({trouble}).", remedy)
    note = f"The GPU was not used: torch {torch.__version__} cannot run on it ({trouble})."
    return ChosenDevice("cpu", [note])


def _trouble_with_gpu() -> str | None:
    """Use torch's own kernels, cuBLAS and cuSOLVER, as training does, and say what went wrong."""
    try:
        matrix = torch.eye(4, device="cuda").tanh()
        torch.linalg.cholesky(matrix @ matrix).sum().item()
    except Exception as error:  # what a driver raises differs by release
        return str(error).strip().partition("\n")[0][:_LONGEST_CAUSE] or type(error).__name__
    return None


@contextmanager
def explaining_lack_of_memory(device: str) -> Iterator[None]:
    """Turn torch's errors for lack of memory into ours."""
    try:
        yield
    except RuntimeError as error:
        text = str(error).lower()
        if not any(words in text for words in _OUT_OF_MEMORY):
            raise
        if device == "cpu" or "cpuallocator" in text:
            raise MemoryError from error
        remedy = "Stop what else uses it, or run again with --device cpu."
        raise HcmError("The GPU ran out of memory.", remedy) from error
