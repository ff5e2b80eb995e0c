"""The shipped network: one trunk that places the origin, and an HCM head for each measurement.

A head sees the wafer's encoded inputs and then a few side inputs, which say how far its origin may be off.
Arrays of (wafers, columns) lie by columns in memory: polars keeps them so, and sums over sites are quicker.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hcm_monitor.method import Floats, Ints, hcm
from hcm_monitor.model.memory import Memory


def soft_clip(z: Floats, out: Floats | None = None) -> Floats:
    """Leaves ordinary values alone and keeps the rest within ±3."""
    size = z * z
    size *= 1 / 9
    size += 1
    return np.asarray(np.divide(z, np.sqrt(size, out=size), out=out))


@dataclass(frozen=True)
class _FirstLayer:
    """Without the features whose weights are all zero."""

    inputs: Ints  # of each feature; the waves come last
    frequency: Floats
    phase: Floats
    weight: Floats

    def __call__(self, x: Floats) -> Floats:
        """(units, wafers), before the bias."""
        if not len(self.phase) and len(self.inputs) == x.shape[1]:
            return np.asarray(self.weight.T @ x.T)
        features = x.T[self.inputs]
        waves = features[len(features) - len(self.phase) :]
        waves *= self.frequency[:, None]
        waves += self.phase[:, None]
        np.sin(waves, out=waves)
        return np.asarray(self.weight.T @ features)


@dataclass(frozen=True)
class Mlp:
    """Inputs and their periodic features, through SiLU layers to a linear output."""

    frequency: Floats  # (waves, inputs)
    phase: Floats
    weights: list[Floats]
    biases: list[Floats]

    def __call__(self, x: Floats) -> Floats:
        hidden = self._first_layer(x)
        hidden += self.biases[0][:, None]
        for weight, bias in zip(self.weights[1:], self.biases[1:], strict=True):
            _silu(hidden)
            hidden = weight.T @ hidden
            hidden += bias[:, None]
        return hidden.T

    def features(self, x: Floats) -> Floats:
        """One for each row of the first weights."""
        waves = np.sin(x[:, None, :] * self.frequency + self.phase)
        return np.concatenate([x, waves.reshape(len(x), self.phase.size)], axis=1)

    @cached_property
    def _first_layer(self) -> _FirstLayer:
        inputs = len(self.weights[0]) - self.phase.size
        rows = np.flatnonzero(self.weights[0].any(1)) if self.phase.size else np.arange(inputs)
        waves = rows[rows >= inputs] - inputs
        return _FirstLayer(
            inputs=rows % inputs,
            frequency=self.frequency.ravel()[waves],
            phase=self.phase.ravel()[waves],
            weight=self.weights[0][rows],
        )


def _silu(hidden: Floats) -> None:
    gate = np.negative(hidden)
    with np.errstate(over="ignore"):
        np.exp(gate, out=gate)
    gate += 1
    hidden /= gate


def origin_side_inputs(origin: Floats, is_class: bool) -> Floats:
    """What a head is told about the origin: its level, or how torn it is between classes."""
    if not is_class:
        return np.asarray(origin.mean(1, keepdims=True))
    ordered = np.sort(origin, axis=1)
    not_first = 1 - ordered[:, -1]
    doubts = np.column_stack([not_first, not_first + ordered[:, -2]])
    return np.asarray(np.log(doubts.clip(0) + 0.02))


def disagreement(origin: Floats, own: Floats, scale: float) -> Floats:
    """The log of how much larger the error is, where our own prediction differs from a wrapped one."""
    dims = max(origin.shape[1], 2)
    mean_square = np.square((own - origin) / scale).mean(1, keepdims=True)
    return np.asarray(0.5 * np.log1p(dims * mean_square))


@dataclass(frozen=True)
class Head:
    """Predicts R̂ and d̂ of what the origin leaves, in units of `scale` times the target's own."""

    layers: Mlp
    slopes: Floats  # (side inputs,) a direct path from them to log R̂
    scale: float
    side_centre: Floats
    side_spread: Floats
    is_class: bool
    published: bool  # R̂ is then a softplus, since an exponential would blow the prediction up
    trunk_outputs: list[int]  # the origin, or else a second opinion on it; empty in the published form
    memory: Memory | None
    mixed_classes: bool  # HCM mix moved its doubt into R̂, so u is how far ŷ falls short of one class

    def features(self, x: Floats, side_inputs: Floats) -> Floats:
        scaled = soft_clip((side_inputs - self.side_centre) / self.side_spread)
        return np.concatenate([x.T, np.ascontiguousarray(scaled.T)], dtype=np.float32).T

    def __call__(self, features: Floats) -> Floats:
        """(wafers, 1 + dimensions): log R̂, then d̂."""
        raw = self.layers(features)
        side_inputs = features[:, -len(self.slopes) :]
        raw[:, 0] += side_inputs @ self.slopes
        if self.published:
            softplus = np.logaddexp(0, raw[:, 0].clip(-30, 30))
            raw[:, 0] = np.log(softplus)
        return raw

    def finish(self, origin: Floats, raw: Floats) -> hcm.Scores:
        """The prediction, and u and σ̂ per site."""
        scores = hcm.scores(raw)
        sites = origin.shape[1]
        correction = scores.prediction
        if sites == 1:  # HCM needs two dimensions, so a scalar was duplicated
            correction = correction.mean(1, keepdims=True)
        dims = 2 if self.is_class else max(sites, 2)  # a wrong class is √2 from the right one
        prediction = origin + self.scale * correction
        u = self.scale / np.sqrt(dims) * scores.u
        if self.mixed_classes:
            u = np.abs(np.linalg.norm(prediction, axis=1) - 1) / np.sqrt(dims)
        return hcm.Scores(prediction=prediction, u=u, sigma=self.scale * scores.sigma)


@dataclass(frozen=True)
class HeadInputs:
    origin: Floats
    features: Floats


@dataclass(frozen=True)
class Network:
    trunk: Mlp | None
    heads: dict[str, Head]

    def head_inputs(self, x: Floats, given: dict[str, Floats]) -> dict[str, HeadInputs]:
        """By measurement. `given` has the origins that are not learned."""
        trunk = x if self.trunk is None else self.trunk(x)
        inputs = {}
        for name, head in self.heads.items():
            own = trunk.T[head.trunk_outputs].T
            origin = given.get(name, own)
            side_inputs = [origin_side_inputs(origin, head.is_class)]
            if name in given and not head.published:
                side_inputs.append(disagreement(origin, own, head.scale))
            if head.memory is not None:
                side_inputs.append(head.memory.side_inputs(x, origin))
            inputs[name] = HeadInputs(origin, head.features(x, np.hstack(side_inputs)))
        return inputs

    def __call__(self, x: Floats, given: dict[str, Floats]) -> dict[str, hcm.Scores]:
        """One deterministic pass."""
        scores = {}
        for name, inputs in self.head_inputs(x, given).items():
            head = self.heads[name]
            scores[name] = head.finish(inputs.origin, head(inputs.features))
        return scores
