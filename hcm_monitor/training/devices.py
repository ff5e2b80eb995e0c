"""Where training runs, and what is said when it cannot."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from hcm_monitor.errors import HcmError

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
