"""Hyperspherical Confidence Mapping as torch pieces, for any backbone.

A target y is a length R = ‖y‖ times a direction d = y/R. `HCMHead` predicts both without
normalising the direction, and how far that direction falls short of the unit sphere is the uncertainty.
The last dimension is the target's; all dimensions before it are free (a batch, pixels, time).
"""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

__all__ = ["HCMHead", "HCMLoss", "HCMOutput", "Penalty", "decompose", "duplicate", "mixup"]

Penalty = Literal["power", "huber", "smooth_l1"]


def duplicate(y: Tensor) -> Tensor:
    """Turn a scalar target into the vector (y, y), since a direction needs two dimensions.

    Args:
        y: Scalars of any shape (...). The result has shape (..., 2).

    Example:
        >>> duplicate(torch.tensor([3.0]))
        tensor([[3., 3.]])
    """
    return torch.stack([y, y], -1)


def decompose(y: Tensor) -> tuple[Tensor, Tensor]:
    """Split targets into their length (...) and direction (..., D). A zero target has direction zero.

    Args:
        y: Targets, shape (..., D).

    Example:
        >>> decompose(torch.tensor([3.0, 4.0]))
        (tensor(5.), tensor([0.6000, 0.8000]))
    """
    peak = y.abs().amax(-1, keepdim=True)
    unit = y / torch.where(peak > 0, peak, 1)  # so that the squares neither overflow nor vanish
    length = unit.norm(dim=-1, keepdim=True)
    return (peak * length).squeeze(-1), unit / length.clamp_min(1)


def _root(size: Tensor, power: float) -> Tensor:
    """Raise size ≥ 0 to a power < 1. The slope at zero is infinite, so it is taken as zero."""
    zero = size == 0
    return size.masked_fill(zero, 1).pow(power).masked_fill(zero, 0)


class HCMOutput(NamedTuple):
    """What an HCM head says of its targets. The prediction and its uncertainty are properties.

    Args:
        magnitude: The predicted length R̂, shape (...).
        direction: The unnormalised direction d̂, shape (..., D).

    Example:
        >>> out = HCMOutput(torch.tensor(10.0), torch.tensor([0.3, 0.4]))
        >>> out.prediction, out.u
        (tensor([3., 4.]), tensor(5.))
    """

    magnitude: Tensor
    direction: Tensor

    @classmethod
    def from_raw(cls, raw: Tensor) -> "HCMOutput":
        """Read the output of any last layer.

        Args:
            raw: Shape (..., 1 + D): log R̂, which is clamped to ±30, then d̂.
        """
        return cls(raw[..., 0].clamp(-30, 30).exp(), raw[..., 1:])

    @property
    def prediction(self) -> Tensor:
        """ŷ = R̂·d̂"""
        return self.magnitude[..., None] * self.direction

    @property
    def u(self) -> Tensor:
        """u = R̂·|‖d̂‖ − 1|"""
        norm: Tensor = self.direction.norm(dim=-1)
        return self.magnitude * (norm - 1).abs()

    @property
    def class_u(self) -> Tensor:
        """|‖ŷ‖ − 1|, for one-hot targets only: the score of the HCM authors' two-moons example.

        A blend of classes is shorter than 1, so `mixup` teaches the uncertainty to R̂, where u misses it.
        """
        length: Tensor = self.prediction.norm(dim=-1)
        return (length - 1).abs()

    @property
    def sigma(self) -> Tensor:
        """The noise per dimension: σ̂² = u·R̂·(1 + ‖d̂‖)/(D − 1)."""
        norm, dims = self.direction.norm(dim=-1), self.direction.shape[-1]
        return self.magnitude * _root((norm - 1).abs() * (1 + norm) / (dims - 1), 0.5)


class MemberLinear(nn.Module):
    """A separate linear layer for each member: (members, rows, in) to (members, rows, out)."""

    def __init__(self, members: int, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(members, in_features, out_features) / math.sqrt(in_features))
        self.bias = nn.Parameter(torch.zeros(members, 1, out_features))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


class HCMHead(nn.Module):
    """One linear layer from features (..., in_features) to an `HCMOutput`.

    Args:
        in_features: The width of the backbone's output.
        dims: The target's dimensions D, at least 2. Pass a scalar through `duplicate`.
        scale: The typical length of a target, at which R̂ starts.
        members: Makes that many independent heads, over features (members, rows, in_features).

    Example:
        >>> HCMHead(64, dims=3)(torch.zeros(8, 64)).prediction.shape
        torch.Size([8, 3])
    """

    def __init__(self, in_features: int, dims: int, scale: float = 1.0, members: int | None = None) -> None:
        super().__init__()
        if dims < 2:
            raise ValueError(f"dims must be 2 or more, not {dims}; pass a scalar through duplicate()")
        if not math.exp(-30) < scale < math.exp(30):  # beyond the clamp in from_raw, R̂ gets no gradient
            raise ValueError(f"scale must lie between 1e-13 and 1e13, not {scale}; rescale the targets")
        sizes = in_features, 1 + dims
        self.linear = nn.Linear(*sizes) if members is None else MemberLinear(members, *sizes)
        with torch.no_grad():
            self.linear.weight.mul_(0.1)
            self.linear.bias.zero_()
            self.linear.bias[..., 0] = math.log(scale)

    def forward(self, features: Tensor) -> HCMOutput:
        return HCMOutput.from_raw(self.linear(features))


class HCMLoss(nn.Module):
    """The mean of φ(R·‖d̂ − d‖) + φ(R̂ − R) + lambda_norm·φ(‖d̂‖ − 1), by default with squares as published.

    NaN in a target marks a missing component; a target with none present counts for nothing.

    Args:
        penalty: Picks φ: `power` for |e|^power, `huber` or `smooth_l1`.
        power: The exponent, above 0.
        delta: Where `huber` and `smooth_l1` bend, above 0.
        lambda_norm: Pulls d̂ towards the unit sphere, and so shrinks u.
        weighted: False drops R from the first term, so that a few large targets cannot steer d̂.
        gamma: True fits R̂ by the gamma deviance, which targets the mean and suits heavy tails.

    Example:
        >>> out = HCMOutput(torch.tensor(4.0), torch.tensor([1.0, 0.0]))
        >>> HCMLoss()(out, torch.tensor([1.0, 0.0]))
        tensor(9.)
    """

    def __init__(
        self,
        penalty: Penalty = "power",
        *,
        power: float = 2.0,
        delta: float = 1.0,
        lambda_norm: float = 0.0,
        weighted: bool = True,
        gamma: bool = False,
    ) -> None:
        super().__init__()
        if penalty not in ("power", "huber", "smooth_l1"):
            raise ValueError(f"penalty must be power, huber or smooth_l1, not {penalty!r}")
        if not (power > 0 and delta > 0):
            raise ValueError(f"power and delta must be above 0, not {power} and {delta}")
        if not lambda_norm >= 0:
            raise ValueError(f"lambda_norm must be 0 or more, not {lambda_norm}")
        self.penalty = penalty
        self.power = power
        self.delta = delta
        self.lambda_norm = lambda_norm
        self.weighted = weighted
        self.gamma = gamma

    def _phi(self, error: Tensor) -> Tensor:
        if self.penalty == "power":
            return error.abs() ** self.power if self.power >= 1 else _root(error.abs(), self.power)
        huber = functional.huber_loss(error, torch.zeros_like(error), reduction="none", delta=self.delta)
        return huber if self.penalty == "huber" else huber / self.delta

    def each(self, out: HCMOutput, target: Tensor) -> Tensor:
        """Give the loss of every target, shape (...).

        Args:
            out: The head's output.
            target: Shape (..., D), as `out.direction`.
        """
        if target.shape != out.direction.shape:
            raise ValueError(
                f"the target must have shape {tuple(out.direction.shape)}: {tuple(target.shape)}"
            )
        if not target.is_floating_point():  # as one_hot returns them
            target = target.to(out.direction.dtype)
        present = ~target.isnan()
        share = present.to(target.dtype).mean(-1)
        length, direction = decompose(target.nan_to_num())
        root = share.clamp_min(1e-6).sqrt()  # present components stand in for the missing ones
        length, direction = length / root, direction * root[..., None]
        miss = ((out.direction - direction) * present).norm(dim=-1)
        loss = self._phi(length * miss if self.weighted else miss)
        if self.gamma:
            loss = loss + length / out.magnitude + out.magnitude.log()
        else:
            loss = loss + self._phi(out.magnitude - length)
        if self.lambda_norm:
            loss = loss + self.lambda_norm * self._phi(out.direction.norm(dim=-1) - 1)
        return loss * (share > 0)

    def forward(self, out: HCMOutput, target: Tensor) -> Tensor:
        return self.each(out, target).sum() / (~target.isnan()).any(-1).sum().clamp_min(1)


def mixup(x: Tensor, y: Tensor, alpha: float = 1.0, dim: int = 0) -> tuple[Tensor, Tensor]:
    """Blend each example with a random other one (HCM mix), and return the new `x` and `y`.

    Args:
        x: The inputs, as floats.
        y: The targets. Classes go in as one-hot floats; read their uncertainty from `class_u`.
        alpha: The weights are drawn from Beta(alpha, alpha). 0 mixes nothing.
        dim: The examples' dimension, counted from the front, where `x` and `y` share their dimensions.

    Example:
        >>> x, y = mixup(torch.randn(3, 5), torch.eye(3))
        >>> y.sum(-1).round()
        tensor([1., 1., 1.])
    """
    if alpha <= 0:
        return x, y
    if not (x.is_floating_point() and y.is_floating_point()):
        raise ValueError(f"mixup blends floats, not {x.dtype} and {y.dtype}; pass classes as one-hot floats")
    if not 0 <= dim < min(x.ndim, y.ndim) or x.shape[: dim + 1] != y.shape[: dim + 1]:
        raise ValueError(
            f"x and y must share dimensions 0 to dim={dim}: {tuple(x.shape)} and {tuple(y.shape)}"
        )
    partner = torch.randperm(x.shape[dim], device=x.device)
    shape = torch.full(x.shape[: dim + 1], float(alpha), device=x.device)
    weight: Tensor = torch.distributions.Beta(shape, shape, validate_args=False).sample()

    def blend(values: Tensor) -> Tensor:
        share = weight.reshape(weight.shape + (1,) * (values.ndim - dim - 1)).to(values.dtype)
        return values.lerp(values.index_select(dim, partner), share)

    return blend(x), blend(y)
