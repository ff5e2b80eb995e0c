"""Fit an HCM head to what the origin leaves on unseen lots, as plain a head as those lots allow."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.linalg import block_diag

from hcm_monitor.method import Bools, Floats, Ints, hcm
from hcm_monitor.method.metrics import ranks, site_rms
from hcm_monitor.model.memory import Memory
from hcm_monitor.model.network import Head, Mlp, disagreement, origin_side_inputs
from hcm_monitor.nn import HCMOutput
from hcm_monitor.training.backbone import projected
from hcm_monitor.training.head_members import criterion, schedule, train_members
from hcm_monitor.training.input_search import chance_z, lot_z, telling_inputs
from hcm_monitor.training.lessons import leading_components
from hcm_monitor.training.problem import Problem, Task, cross_predict

# Until the residuals say otherwise, error grows as these powers of the side inputs.
_MEMORY_POWERS = (0.4, 0.05, 0.1, 0.05, 0.1)
_TORN_POWER = 0.4  # of how torn the origin is between classes
_DISAGREEMENT_POWER = 1.0  # of how far a wrapped prediction is from our own

_FALSE_PICK = 0.05  # the chance that screening picks an input where the noise is constant
_MOST_PICKED = 12
_MOST_SCREENED = 20_000  # wafers
_HURDLE = 1.0  # standard errors over lots, by which a freer head must beat the plainest
_FAINT = 0.05  # how far the powers move log u, until the residuals speak for more
_MOST_DIMENSIONS = 32  # of a residual whose direction is learned in full
_DIRECTIONS = 8  # that are learned of a larger one


@dataclass(frozen=True)
class Recall:
    memory: Memory
    side_inputs: Floats  # of every wafer, from neighbours outside its fold


@dataclass(frozen=True)
class Candidate:
    head: Head
    unseen: hcm.Scores
    losses: Floats  # of each measured wafer, from a head without its fold


def fit_head(
    problem: Problem,
    task: Task,
    origin: Floats,
    outputs: list[int],
    recall: Recall | None = None,
    own: Floats | None = None,
) -> Candidate:
    """`origin`, and our `own` prediction beside a wrapped one, are out of sample."""
    measured = task.measured
    residual = np.tile(task.y - origin, 2 if task.y.shape[1] == 1 else 1)
    scale = max(float(np.linalg.norm(np.nan_to_num(residual[measured]), axis=1).mean()), 1e-9)
    residual /= scale
    side, powers = _side_inputs(task, origin, scale, recall, own)
    blank = Head(
        layers=Mlp(powers, powers, [], []),  # filled in with the slopes, once they are trained
        slopes=powers * side.std(0),
        scale=scale,
        side_centre=side.mean(0),
        side_spread=np.where(side.std(0) > 1e-9, side.std(0), np.inf),
        is_class=task.is_class,
        published=task.published,
        mixed_classes=task.is_class and task.published and problem.settings.mixup > 0,
        trunk_outputs=outputs,
        memory=recall.memory if recall else None,
    )
    features = blank.features(problem.x, side)

    def candidate(heads: list[Head]) -> Candidate:
        raw = cross_predict(problem, list(heads), features)
        out = HCMOutput.from_raw(torch.as_tensor(raw[measured]))
        losses = criterion(problem.settings, task.published).each(out, torch.as_tensor(residual[measured]))
        return Candidate(heads[-1], blank.finish(origin, raw), losses.numpy())

    ladder = _trained(problem, task, blank, features, residual)
    if not task.published:
        spread = float(np.std(features[:, -len(powers) :] @ blank.slopes))
        faint = replace(blank, slopes=blank.slopes * _FAINT / max(spread, _FAINT))
        ladder = [_untrained(problem, task, plain, features, residual) for plain in (faint, blank)] + ladder
    return _choose([candidate(heads) for heads in ladder], problem.lot[measured])


def _choose(candidates: list[Candidate], lot: Ints) -> Candidate:
    """The plainest, unless others surely beat it. One that diverged is passed on, so that it is reported."""
    plainest, *freer = candidates
    for candidate in candidates:
        if np.isnan(candidate.unseen.u).any():
            return candidate
    better = [each for each in freer if lot_z(plainest.losses - each.losses, lot) > _HURDLE]
    return min(better, key=lambda each: float(each.losses.mean()), default=plainest)


def _side_inputs(
    task: Task, origin: Floats, scale: float, recall: Recall | None, own: Floats | None
) -> tuple[Floats, Floats]:
    """(wafers, side inputs), and the power of each."""
    side = [origin_side_inputs(origin, task.is_class)]
    powers = [_TORN_POWER if task.is_class and not task.published else 0.0] * side[0].shape[1]
    if own is not None:
        side.append(disagreement(origin, own, scale))
        powers.append(_DISAGREEMENT_POWER)
    if recall:
        side.append(recall.side_inputs)
        powers += _MEMORY_POWERS
    return np.hstack(side), np.array(powers)


def _untrained(problem: Problem, task: Task, blank: Head, features: Floats, residual: Floats) -> list[Head]:
    """Heads with nothing but their slopes, and the mean error of the lots that each may see."""
    inputs = features.shape[1]
    dims = residual.shape[1]
    lengths = site_rms(residual) * np.sqrt(dims) / np.exp(features[:, -len(blank.slopes) :] @ blank.slopes)
    no_waves = np.empty((0, inputs), dtype=np.float32)
    weights: list[Floats] = [np.zeros((inputs, 1), np.float32), np.zeros((1, 1 + dims), np.float32)]
    heads = []
    for seen in problem.outside_fold(task.measured):
        bias = np.zeros(1 + dims, dtype=np.float32)
        bias[0] = np.log(max(lengths[seen].mean(), 1e-9))
        layers = Mlp(no_waves, no_waves, weights, [np.zeros(1, np.float32), bias])
        heads.append(replace(blank, layers=layers))
    return heads


def _trained(
    problem: Problem, task: Task, blank: Head, features: Floats, residual: Floats
) -> list[list[Head]]:
    """For each freedom, a head without each fold and then one that saw all."""
    picked = _picked(problem, task, features, residual)
    is_used = np.ones(features.shape[1], dtype=bool)
    if task.lessons[-1].view.directions is not None and not task.published:  # too many to try them all
        is_used[:] = picked.any(0)
        is_used[-len(blank.slopes) :] = True
    residual, to_sites = (residual, None) if task.published else _few_dimensions(residual)
    members = train_members(problem, task, features[:, is_used], residual, picked[:, is_used], blank.slopes)

    def head(member: int) -> Head:
        layers, slopes = members.export(member)
        from_all = np.equal.outer(np.arange(len(is_used)), np.flatnonzero(is_used)).astype(np.float32)
        return replace(blank, layers=projected(layers, first=from_all, last=to_sites), slopes=slopes)

    places = np.arange(len(schedule(task).ladder) * len(picked)).reshape(-1, len(picked))
    return [[head(member) for member in row] for row in places]


def _picked(problem: Problem, task: Task, features: Floats, residual: Floats) -> Bools:
    """(folds + 1, features): those that plainly change the error's size in the lots that a head may see."""
    picked = np.zeros((problem.folds + 1, features.shape[1]), dtype=bool)
    if task.published:
        return picked
    least_z = chance_z(features.shape[1], _FALSE_PICK)
    for member, seen in enumerate(problem.outside_fold(task.measured)):
        rows = problem.some_rows(seen, _MOST_SCREENED)
        # Ranks tame heavy tails, and squaring them attends to the large errors, which say most of the noise.
        size = (ranks(site_rms(residual[rows])) / len(rows)) ** 2
        # Apart, so that the neighbours' errors cannot stand in for the sensor that causes them.
        for columns in np.split(np.arange(features.shape[1]), [problem.x.shape[1]]):
            found = telling_inputs(features[rows][:, columns], size, least_z, _MOST_PICKED, problem.lot[rows])
            picked[member, columns[found]] = True
    picked[-1] |= picked[:-1].sum(0) > 1  # the folds vouch for the final head, so it gets what they had
    return picked


def _few_dimensions(residual: Floats) -> tuple[Floats, Floats | None]:
    """Many sites as a few components, and one more that keeps each residual's length.

    Also returns the matrix from a head's raw output for those to its raw output for the sites.
    """
    dims = residual.shape[1]
    if dims <= _MOST_DIMENSIONS:
        return residual, None
    complete = np.nan_to_num(residual)
    basis = leading_components(complete, _DIRECTIONS)
    along = complete @ basis
    rest = np.sqrt((dims * site_rms(residual) ** 2 - np.square(along).sum(1)).clip(0))
    either_way = np.resize([1, -1], len(rest))  # so that there is no direction to learn in it
    to_sites = block_diag([[1]], np.vstack([basis.T, np.zeros(dims)]))
    return np.column_stack([along, either_way * rest]), to_sites
