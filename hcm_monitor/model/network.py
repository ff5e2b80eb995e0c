"""The shipped network: one trunk that places the origin, and an HCM head for each measurement.

A head sees the wafer's encoded inputs and then a few side inputs, which say how far its origin may be off.
Arrays of (wafers, columns) lie by columns in memory: polars keeps them so, and sums over sites are quicker.

A layer that looks at the nearest of a bounded set of training wafers.

Work on many wafers in blocks that fit a processor's cache, with a block on each core at a time.

BLAS would spread only the matrix products over the cores, and keep them spinning in between.
"""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from threading import Lock
from typing import TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from hcm_monitor.stats import Floats, Ints, hcm

NEIGHBOURS = 32
_FEATURES = 5
_GROUP = 8  # points
_LEAST_SQUARED = 1e-5  # rounding can take a squared distance below zero
_ROWS_AT_ONCE = 128


def distances(a: Floats, b: Floats) -> Floats:
    squared = a @ (-2 * b.T)
    squared += np.einsum("ij,ij->i", a, a)[:, None]
    squared += np.einsum("ij,ij->i", b, b)
    np.maximum(squared, _LEAST_SQUARED, out=squared)
    return np.asarray(np.sqrt(squared, out=squared))


def _least(values: Floats, count: int) -> Ints:
    """The columns of each row's least values. They lie in the groups with the least minima, which are few."""
    groups = values.shape[1] // _GROUP
    if groups <= 2 * count:
        return np.argpartition(values, count - 1)[:, :count]
    minima = values.reshape(len(values), _GROUP, groups).min(1)
    best = np.argpartition(minima, count - 1)[:, :count]
    candidates = (groups * np.arange(_GROUP)[:, None] + best[:, None]).reshape(len(values), -1)
    found = np.take(values, candidates + values.shape[1] * np.arange(len(values))[:, None])
    return np.take_along_axis(candidates, np.argpartition(found, count - 1)[:, :count], 1)


@dataclass(frozen=True)
class Memory:
    metric: Floats  # (inputs,) how much each input counts in a distance
    points: Floats  # (m, inputs), already multiplied by the metric
    targets: Floats  # (m, sites)
    errors: Floats  # (m,) out of sample

    def side_inputs(self, x: Floats, origin: Floats) -> Floats:
        """What the neighbours tell a head."""
        features = np.empty((len(x), _FEATURES))
        for start in range(0, len(x), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            features[rows] = self._of_neighbours(*self._nearest(x[rows] * self.metric), origin[rows])
        return features

    def _nearest(self, scaled: Floats) -> tuple[Ints, Floats]:
        """Which points, and how far they are."""
        ranking = scaled @ self._towards  # the squared distance, less the wafer's own squared length
        ranking += self._lengths
        neighbours = _least(ranking, min(NEIGHBOURS, len(self.points)))
        squared = np.take_along_axis(ranking, neighbours, 1) + np.einsum("ij,ij->i", scaled, scaled)[:, None]
        return neighbours, np.sqrt(squared.clip(_LEAST_SQUARED))

    @cached_property
    def _towards(self) -> Floats:
        return np.pad(-2 * self.points.T, [(0, 0), (0, -len(self.points) % _GROUP)])

    @cached_property
    def _lengths(self) -> Floats:
        lengths = np.einsum("ij,ij->i", self.points, self.points)
        return np.pad(lengths, (0, -len(lengths) % _GROUP), constant_values=np.inf)

    def _of_neighbours(self, neighbours: Ints, near: Floats, origin: Floats) -> Floats:
        """Logs of the nearest distance, then of the neighbours' errors and disagreement with the origin."""
        nearest = near.min(1, keepdims=True)
        errors = self.errors[neighbours]
        apart = self.targets[neighbours] - origin[:, None]
        disagreement = np.sqrt(np.einsum("wns,wns->wn", apart, apart) / origin.shape[1])

        features = [nearest[:, 0]]
        floor = 0.05 * self.errors.mean()  # keeps the log of a perfect neighbourhood in range
        for closeness in (nearest / near, (nearest / near) ** 4):  # a wide neighbourhood, then a tight one
            weights = closeness / closeness.sum(1, keepdims=True)
            features.append((weights * errors).sum(1) + floor + 1e-9)
            features.append((weights * disagreement).sum(1) + floor + 1e-9)
        return np.asarray(np.log(np.column_stack(features)))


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


Result = TypeVar("Result")

BLOCK = 512  # wafers
_LARGEST_BLOCK = 4096
_BLOCK_CELLS = 400_000
_MOST_THREADS = 8  # more would only wait for the interpreter's lock


class _Blas:
    """Its number of threads is the whole process's: the first caller sets it, and the last restores it."""

    def __init__(self) -> None:
        self._libraries = ThreadpoolController().select(user_api="blas")
        self.threads = min((library["num_threads"] for library in self._libraries.info()), default=1)
        self._lock = Lock()
        self._callers = 0
        self._undo = ExitStack()

    @contextmanager
    def on_one_thread(self) -> Iterator[None]:
        with self._lock:
            if not self._callers:
                self._undo.enter_context(self._libraries.limit(limits=1))
            self._callers += 1
        try:
            yield
        finally:
            with self._lock:
                self._callers -= 1
                if not self._callers:
                    self._undo.close()


_BLAS = _Blas()
blas_on_one_thread = _BLAS.on_one_thread


def each_block(work: Callable[[slice], Result], x: Floats) -> list[Result]:
    """Of the rows of `x`: in order, and at least one."""
    size = min(max(_BLOCK_CELLS // max(x.shape[1], 1), BLOCK), _LARGEST_BLOCK)
    if len(x) > size:  # an even number, of one size, so that the threads finish together
        size = math.ceil(len(x) / (2 * math.ceil(len(x) / (2 * size))))
    blocks = [slice(start, start + size) for start in range(0, max(len(x), 1), size)]
    threads = min(_BLAS.threads, _MOST_THREADS, len(blocks))
    with blas_on_one_thread():
        if threads == 1:
            return list(map(work, blocks))
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(work, blocks))
