"""The shipped network: one trunk that places the origin, and an HCM head for each measurement."""

from dataclasses import dataclass

import numpy as np

from hcm_monitor.method import Floats, hcm
from hcm_monitor.model.memory import Memory


def soft_clip(z: Floats) -> Floats:
    """Leaves ordinary values alone and keeps the rest within ±3."""
    return z / np.sqrt(1 + z * z * (1 / 9))


@dataclass(frozen=True)
class Mlp:
    """Inputs and their periodic features, through SiLU layers to a linear output."""

    frequency: Floats  # (waves, inputs)
    phase: Floats
    weights: list[Floats]
    biases: list[Floats]

    def __call__(self, x: Floats) -> Floats:
        h = x
        if len(self.frequency):
            waves = x[:, None, :] * self.frequency
            waves += self.phase
            h = np.concatenate([x, np.sin(waves, out=waves).reshape(len(x), self.phase.size)], axis=1)
        for weight, bias in zip(self.weights[:-1], self.biases, strict=False):
            h = h @ weight
            h += bias
            h *= 0.5  # SiLU as h/2 · (1 + tanh(h/2)), which cannot overflow
            gate = np.tanh(h)
            gate += 1
            h *= gate
        return np.asarray(h @ self.weights[-1] + self.biases[-1])


def origin_clues(origin: Floats, is_class: bool) -> Floats:
    """What a head is told about the origin: its level, or how torn it is between classes."""
    if not is_class:
        return np.asarray(origin.mean(1, keepdims=True))
    second, first = np.sort(origin, axis=1)[:, -2:].T
    return np.asarray(np.log(np.column_stack([1 - first, 1 - first + second]).clip(0) + 0.02))


def dissent(origin: Floats, own: Floats, scale: float) -> Floats:
    """The log of how much larger the error is, where our own prediction differs from a wrapped one."""
    dims = max(origin.shape[1], 2)
    return np.asarray(0.5 * np.log1p(dims * np.square((own - origin) / scale).mean(1, keepdims=True)))


@dataclass(frozen=True)
class Head:
    """Predicts R̂ and d̂ of what the origin leaves, in units of `scale` times the target's own."""

    layers: Mlp
    slopes: Floats  # (clues,) a direct path from the clues to log R̂
    scale: float
    clue_centre: Floats
    clue_spread: Floats
    is_class: bool
    published: bool  # R̂ is then a softplus, since an exponential would blow the prediction up
    trunk_outputs: list[int]  # the origin, or else a second opinion on it; empty in the published form
    memory: Memory | None

    def features(self, x: Floats, clues: Floats) -> Floats:
        scaled = soft_clip((clues - self.clue_centre) / self.clue_spread)
        return np.concatenate([x, scaled], axis=1, dtype=np.float32)

    def __call__(self, features: Floats) -> Floats:
        raw = self.layers(features)
        raw[:, 0] += features[:, -len(self.slopes) :] @ self.slopes
        if self.published:
            raw[:, 0] = np.log(np.logaddexp(0, raw[:, 0].clip(-30, 30)))
        return raw

    def finish(self, origin: Floats, raw: Floats) -> hcm.Scores:
        """u and σ̂ per site. A scalar was duplicated; a wrong class is √2 from the right one."""
        scores, sites = hcm.scores(raw), origin.shape[1]
        prediction = origin + self.scale * (
            scores.prediction if sites > 1 else scores.prediction.mean(1)[:, None]
        )
        dims = 2 if self.is_class else max(sites, 2)
        return hcm.Scores(prediction, self.scale / np.sqrt(dims) * scores.u, self.scale * scores.sigma)


@dataclass(frozen=True)
class Network:
    trunk: Mlp | None
    heads: dict[str, Head]

    def head_inputs(self, x: Floats, given: dict[str, Floats]) -> dict[str, tuple[Floats, Floats]]:
        """Per measurement, the origin and the head's features. `given` has the origins not learned."""
        trunk = x if self.trunk is None else self.trunk(x)
        inputs = {}
        for name, head in self.heads.items():
            own = trunk[:, head.trunk_outputs]
            origin = given.get(name, own)
            clues = origin_clues(origin, head.is_class)
            if name in given and not head.published:
                clues = np.hstack([clues, dissent(origin, own, head.scale)])
            if head.memory is not None:
                clues = np.hstack([clues, head.memory.clues(x, origin)])
            inputs[name] = origin, head.features(x, clues)
        return inputs

    def __call__(self, x: Floats, given: dict[str, Floats]) -> dict[str, hcm.Scores]:
        """One deterministic pass."""
        return {
            name: self.heads[name].finish(origin, self.heads[name](features))
            for name, (origin, features) in self.head_inputs(x, given).items()
        }
