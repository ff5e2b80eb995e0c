"""The step loop that every network shares. Nothing in it reads a value back from the device."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hcm_monitor.method import Bools, Floats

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
