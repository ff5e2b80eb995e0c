"""The trained network in numpy: one trunk that places the origin, and an HCM head for each measurement.

A head sees the wafer's encoded inputs and then a few side inputs, which say how far its origin may be off.
Arrays of (wafers, columns) lie by columns in memory: polars keeps them so, and sums over sites are quicker.
"""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from threading import Lock
from typing import TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from hcm_monitor.stats import Floats, hcm

NEIGHBOURS = 32
_LEAST_SQUARED = 1e-5  # rounding can take a squared distance below zero
_SEARCHED_AT_ONCE = 128  # wafers, so that their distances fit in the cache
BLOCK = 512  # wafers
_LARGEST_BLOCK = 4096
_BLOCK_VALUES = 400_000
_MOST_THREADS = 8  # more would only wait for the interpreter's lock

Result = TypeVar("Result")


@dataclass(frozen=True)
class Mlp:
    """Inputs and their periodic features, through SiLU layers to a linear output."""

    frequency: Floats  # (waves, inputs)
    phase: Floats
    weights: list[Floats]
    biases: list[Floats]

    def __call__(self, x: Floats) -> Floats:
        *inner, (last_weight, last_bias) = zip(self.weights, self.biases, strict=True)
        hidden = self._with_waves(x.T)  # (units, wafers)
        for weight, bias in inner:
            half = (weight.T / 2) @ hidden  # SiLU is h/2 times 1 + tanh(h/2), which cannot overflow
            half += bias[:, None] / 2
            hidden = np.tanh(half)
            hidden += 1
            hidden *= half
        hidden = last_weight.T @ hidden
        hidden += last_bias[:, None]
        return hidden.T

    def _with_waves(self, inputs: Floats) -> Floats:
        if not self.phase.size:
            return inputs
        angles = inputs * self.frequency[..., None]  # (waves, inputs, wafers)
        angles += self.phase[..., None]
        return np.concatenate([inputs, *np.sin(angles, out=angles)])


@dataclass(frozen=True)
class Memory:
    """Training wafers, or clusters of them. The nearest tell a head how hard a new wafer is to predict."""

    metric: Floats  # (inputs,) how much each input counts in a distance
    points: Floats  # (points, inputs), already multiplied by the metric
    targets: Floats  # (points, sites)
    errors: Floats  # (points,) out of sample
    scatter: Floats | None = None  # (points,) the variance of each cluster's wafers about its target
    radius: float = 0  # is added in quadrature to each distance, since a cluster's centre is no wafer

    def side_inputs(self, x: Floats, origin: Floats) -> Floats:
        """Give the logs of the nearest distance, the neighbours' errors and their distance from `origin`."""
        if self.scatter is not None:
            return self._of_clusters(x, origin, self.scatter)
        starts = range(0, max(len(x), 1), _SEARCHED_AT_ONCE)
        blocks = [slice(start, start + _SEARCHED_AT_ONCE) for start in starts]
        return np.concatenate([self._of_nearest(x[rows], origin[rows]) for rows in blocks])

    def _of_clusters(self, x: Floats, origin: Floats, scatter: Floats) -> Floats:
        """There are so few that all count, and none need be searched for."""
        squared = _squared_distances(self.points, (x * self.metric).T, self.radius**2)
        root = math.sqrt(origin.shape[1])
        apart = _squared_distances(self.targets / root, origin.T.astype(np.float32) / root, scatter)
        nearest = squared.min(0)
        closeness = np.divide(nearest, squared, out=squared)
        return self._summary(nearest, closeness, self.errors[:, None], np.sqrt(apart, out=apart))

    def _of_nearest(self, x: Floats, origin: Floats) -> Floats:
        squared = _squared_distances(x * self.metric, self.points.T)  # (wafers, points)
        count = min(NEIGHBOURS, len(self.points))
        neighbours = np.argpartition(squared, count - 1)[:, :count]
        apart = self.targets[neighbours] - origin[:, None]  # (wafers, neighbours, sites)
        off_origin = np.sqrt(np.einsum("wns,wns->nw", apart, apart) / origin.shape[1])
        squared = np.take_along_axis(squared, neighbours, 1).T
        nearest = squared.min(0)
        return self._summary(nearest, np.sqrt(nearest / squared), self.errors[neighbours].T, off_origin)

    def _summary(self, nearest: Floats, closeness: Floats, errors: Floats, off_origin: Floats) -> Floats:
        """Take weighted means. `nearest` is a squared distance, and the others are (neighbours, wafers)."""
        features = [np.sqrt(nearest)]
        floor = 0.05 * self.errors.mean() + 1e-9  # keeps the log of a perfect neighbourhood in range
        for weights in (closeness, np.square(np.square(closeness))):  # a wide neighbourhood, then a tight one
            total = weights.sum(0)
            features += [
                np.einsum("nw,nw->w", weights, each) / total + floor for each in (errors, off_origin)
            ]
        return np.asarray(np.log(features), dtype=float).T


def _squared_distances(rows: Floats, columns: Floats, added: Floats | float = 0) -> Floats:
    """Give (rows, columns), with something `added` to each row."""
    of_rows = np.einsum("ij,ij->i", rows, rows) + added
    of_columns = np.einsum("ij,ij->j", columns, columns)
    left = np.column_stack([-2 * rows, of_rows, np.ones_like(of_rows)])  # so that one product does it all
    squared = left @ np.vstack([columns, np.ones_like(of_columns), of_columns])
    return np.asarray(squared.clip(_LEAST_SQUARED, np.inf, out=squared))


@dataclass(frozen=True)
class Head:
    """Predicts R̂ and d̂ of what the origin leaves, in units of `scale` times the target's own."""

    layers: Mlp
    slopes: Floats  # (side inputs,) a direct path from them to log R̂
    scale: float
    side_centre: Floats
    side_spread: Floats
    is_class: bool
    published: bool  # as in the paper. R̂ is then a softplus, since an exponential would blow ŷ up
    trunk_outputs: list[int]  # the origin, or our own prediction beside a fab's; empty if `published`
    memory: Memory | None
    mixed_classes: bool  # mixup moved its uncertainty into R̂, so u is how far ŷ falls short of one class

    def features(self, x: Floats, side_inputs: Floats) -> Floats:
        scaled = soft_clip((side_inputs - self.side_centre) / self.side_spread)
        return np.concatenate([x.T, np.ascontiguousarray(scaled.T)], dtype=np.float32).T

    def __call__(self, features: Floats) -> Floats:
        """Give the raw output, (wafers, 1 + dimensions): log R̂, then d̂."""
        raw = self.layers(features)
        raw[:, 0] += features[:, -len(self.slopes) :] @ self.slopes
        if self.published:
            softplus = np.logaddexp(0, raw[:, 0].clip(-30, 30))
            raw[:, 0] = np.log(softplus)
        return raw

    def finish(self, origin: Floats, raw: Floats) -> hcm.Scores:
        """Turn the raw output into the prediction, and u and σ̂ per site."""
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
    trunk: Mlp | None  # None if every head does its own predicting
    heads: dict[str, Head]

    @property
    def inputs(self) -> int:
        head = next(iter(self.heads.values()))
        return int(head.layers.frequency.shape[1]) - len(head.slopes)

    def __call__(self, x: Floats, given: dict[str, Floats]) -> dict[str, hcm.Scores]:
        """Score each measurement in one deterministic pass. `given` has the origins that are not learned."""
        scores = {}
        for name, inputs in self.head_inputs(x, given).items():
            head = self.heads[name]
            scores[name] = head.finish(inputs.origin, head(inputs.features))
        return scores

    def head_inputs(self, x: Floats, given: dict[str, Floats]) -> dict[str, HeadInputs]:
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


def origin_side_inputs(origin: Floats, is_class: bool) -> Floats:
    """Describe the origin to a head: its level, or how undecided it is between classes."""
    if not is_class:
        return np.asarray(origin.mean(1, keepdims=True))
    ordered = np.sort(origin, axis=1)
    not_first = 1 - ordered[:, -1]
    undecided = np.column_stack([not_first, not_first + ordered[:, -2]])
    return np.asarray(np.log(undecided.clip(0) + 0.02))


def disagreement(origin: Floats, own: Floats, scale: float) -> Floats:
    """Give the log of how much larger the error is, where our own prediction differs from a fab's."""
    dims = max(origin.shape[1], 2)
    mean_square = np.square((own - origin) / scale).mean(1, keepdims=True)
    return np.asarray(0.5 * np.log1p(dims * mean_square))


def soft_clip(z: Floats, out: Floats | None = None) -> Floats:
    """Leave ordinary values nearly alone, and keep the rest within ±3."""
    size = z * z
    size *= 1 / 9
    size += 1
    return np.asarray(np.divide(z, np.sqrt(size, out=size), out=out))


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
    """Work on the rows of `x` in blocks that fit a cache, one on each core. There is at least one block.

    BLAS would spread only the matrix products over the cores, and keep them spinning in between.
    """
    size = min(max(_BLOCK_VALUES // max(x.shape[1], 1), BLOCK), _LARGEST_BLOCK)
    if len(x) > size:  # an even number, of one size, so that the threads finish together
        pairs = math.ceil(len(x) / (2 * size))
        size = math.ceil(len(x) / (2 * pairs))
    blocks = [slice(start, start + size) for start in range(0, max(len(x), 1), size)]
    threads = min(_BLAS.threads, _MOST_THREADS, len(blocks))
    with blas_on_one_thread():
        if threads == 1:
            return list(map(work, blocks))
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(work, blocks))
