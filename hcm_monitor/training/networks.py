"""Several networks of one shape, trained at once as batched matrix products.

The step loop that every network shares. Nothing in it reads a value back from the device.

Where training runs, and what is said when it cannot.
"""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import silu

from hcm_monitor.errors import HcmError
from hcm_monitor.model.network import Mlp
from hcm_monitor.nn import MemberLinear
from hcm_monitor.profile import TrainingSettings
from hcm_monitor.stats import Bools, Floats

_LEAST_BATCH = 128  # a smaller one is no faster
_BATCHES_PER_PASS = 50  # over all wafers, from which the batch grows with them
_WARM_UP = 0.1  # of the steps


@contextmanager
def full_precision() -> Iterator[None]:
    """Without TF32, whose ten bits of mantissa break a Cholesky factorisation on a GPU."""
    matmul = torch.backends.cuda.matmul
    switch, off = ("fp32_precision", "ieee") if hasattr(matmul, "fp32_precision") else ("allow_tf32", False)
    before = getattr(matmul, switch)
    setattr(matmul, switch, off)
    try:
        yield
    finally:
        setattr(matmul, switch, before)


def to_tensor(values: NDArray[Any], device: torch.device) -> Tensor:
    return torch.as_tensor(np.ascontiguousarray(values, dtype=np.float32)).to(device)


def to_array(values: Tensor) -> Floats:
    return values.detach().cpu().numpy()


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


def optimise(
    groups: Iterable[dict[str, Any]],
    loss: Callable[[], Tensor],
    steps: int,
    rate: float,
) -> None:
    """AdamW over one cycle: a short warm-up, then a straight line down to zero."""
    groups = list(groups)
    fused = groups[0]["params"][0].device.type in ("cpu", "cuda")
    optimiser = torch.optim.AdamW(groups, rate, betas=(0.9, 0.99), weight_decay=0.0, fused=fused)
    for step in range(steps):
        for group in optimiser.param_groups:
            group["lr"] = rate * min(
                (step + 1) / (_WARM_UP * steps), (steps - step) / ((1 - _WARM_UP) * steps)
            )
        optimiser.zero_grad()
        torch.autograd.backward(loss())
        optimiser.step()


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


_OUT_OF_MEMORY = ("out of memory", "alloc_failed", "can't allocate memory", "not enough memory")
_LONGEST_CAUSE = 160


@dataclass(frozen=True)
class ChosenDevice:
    name: str  # cpu or cuda
    notes: list[str]


def choose_device(wanted: str) -> ChosenDevice:
    """torch counts cards that its build has no code for, such as those before Turing, so one is tried."""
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
    return ChosenDevice(
        "cpu", [f"The GPU was not used: torch {torch.__version__} cannot run on it ({trouble})."]
    )


def _trouble_with_gpu() -> str | None:
    """These need torch's own kernels, cuBLAS and cuSOLVER, as training does."""
    try:
        matrix = torch.eye(4, device="cuda").tanh()
        torch.linalg.cholesky(matrix @ matrix).sum().item()
    except Exception as error:  # what a driver raises differs by release
        return str(error).strip().partition("\n")[0][:_LONGEST_CAUSE] or type(error).__name__
    return None


@contextmanager
def explaining_lack_of_memory(device: str) -> Iterator[None]:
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
