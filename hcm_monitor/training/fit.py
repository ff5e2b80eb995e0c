"""Train a model on a table of wafers, and score each of them without its fold.

From encoded arrays to one network: teach, distil, then fit the heads.

Which inputs move a model's predictions most, for its card.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
import torch

from hcm_monitor.errors import HcmError
from hcm_monitor.model.encoding import Encoder, fit_encoder, fit_habits, lacks_half
from hcm_monitor.model.model import Model, given_origins, in_units
from hcm_monitor.model.network import Memory, Network
from hcm_monitor.model.outputs import baseline_series, score_series
from hcm_monitor.model.saved import WildValue
from hcm_monitor.model.targets import Sites, Target, is_computed
from hcm_monitor.profile import Profile
from hcm_monitor.stats import Floats, Ints, hcm
from hcm_monitor.stats.metrics import site_rms
from hcm_monitor.table.columns import UNPRECEDENTED, columns_of, identity, lot_codes, measured_series
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.training.blend import Blend, teach
from hcm_monitor.training.deriving import fit_derivation
from hcm_monitor.training.distil import fit_trunk
from hcm_monitor.training.folds import (
    assign_folds,
    column_ranges,
    fill_sites,
    has_times,
    neighbours_are_alike,
)
from hcm_monitor.training.heads import Candidate, Recall, fit_head
from hcm_monitor.training.preparation import fit_target, require_enough, with_measured_contexts
from hcm_monitor.training.problem import Labels, Problem, Task, cross_baseline, make_task, with_views
from hcm_monitor.training.tracker import with_tracking
from hcm_monitor.wafers import Wafers
from hcm_monitor.wafers.geometry import figure_of

_MOST_MEMORY = 8192  # wafers
_CHEAP_MEMORY = 2500  # a larger memory slows scoring, so it has to pay
_MEMORY_GAIN = 0.003  # in loss per wafer
_TRIAL_WAFERS = 4000  # enough to see such a gain


@dataclass(frozen=True)
class FittedNetwork:
    network: Network
    unseen: dict[str, hcm.Scores]
    teachers: dict[str, dict[str, float]]
    metric: Floats  # (inputs,) how much each counts in a distance between wafers, over all measurements


def fit_network(problem: Problem, tasks: dict[str, Task], progress: Callable[[str], None]) -> FittedNetwork:
    learned = {name: task for name, task in tasks.items() if not task.published}
    trunk = None
    blends: dict[str, Blend] = {}
    if learned:
        blends = teach(problem, learned, progress)
        progress("Distilling them into one network")
        trunk = fit_trunk(problem, list(learned.values()), list(blends.values()))
    ranges = column_ranges([task.y.shape[1] for task in learned.values()])
    outputs = {name: list(range(own.start, own.stop)) for name, own in zip(learned, ranges, strict=True)}

    heads: dict[str, Candidate] = {}
    for name, task in tasks.items():
        progress(f"Learning how far to trust {name}")
        if task.origin is None:
            heads[name] = _learned_head(problem, task, blends[name], outputs[name])
        elif task.published:
            heads[name] = fit_head(problem, task, task.origin, [])
        else:
            heads[name] = fit_head(problem, task, task.origin, outputs[name], own=blends[name].unseen)
    metrics = [blend.metrics[-1] for blend in blends.values()] or [np.ones(problem.x.shape[1])]
    return FittedNetwork(
        Network(trunk, {name: found.head for name, found in heads.items()}),
        {name: found.unseen for name, found in heads.items()},
        {name: blend.named_weights for name, blend in blends.items()},
        np.sqrt(np.square(metrics).mean(0)),
    )


def _learned_head(problem: Problem, task: Task, blend: Blend, outputs: list[int]) -> Candidate:
    origin = blend.unseen
    kept = problem.some_rows(task.measured, _MOST_MEMORY)
    y = fill_sites(task.y[kept]).astype(np.float32)
    errors = site_rms(y - origin[kept]).astype(np.float32)

    def memory(fold: int) -> Memory:
        """Without that fold, as a later wafer will see none of its own time."""
        others = problem.fold[kept] != fold
        metric = blend.metrics[fold]
        return Memory(metric, problem.x[kept[others]] * metric, y[others], errors[others])

    def neighbours(rows: Ints) -> Floats:
        by_fold = [rows[problem.fold[rows] == fold] for fold in range(problem.folds)]
        found = [memory(fold).side_inputs(problem.x[own], origin[own]) for fold, own in enumerate(by_fold)]
        return np.concatenate(found)[np.argsort(np.concatenate(by_fold))]

    if len(kept) > _CHEAP_MEMORY:
        plain = fit_head(problem, task, origin, outputs)
        tried = problem.some_rows(task.measured, _TRIAL_WAFERS)
        error = site_rms(task.y[tried] - plain.unseen.prediction[tried])
        if _gain(neighbours(tried), error / plain.unseen.u[tried].clip(1e-12)) < _MEMORY_GAIN:
            return plain
    recall = Recall(memory(problem.folds), neighbours(np.arange(len(origin))))
    return fit_head(problem, task, origin, outputs, recall)


def _gain(side_inputs: Floats, ratio: Floats) -> float:
    """About how far the loss would fall if u knew these too, beyond chance. `ratio` is error over u."""
    ratio = ratio.clip(max=np.quantile(ratio, 0.99))
    left = ratio / max(ratio.mean(), 1e-12) - 1
    centred = side_inputs - side_inputs.mean(0)
    explained = centred @ np.linalg.lstsq(centred, left)[0]
    by_chance = left.var() * side_inputs.shape[1] / len(left)
    return float(explained.var() - by_chance) / 2


_WAFERS = 128
_MOST_TRIED = 100  # inputs: those with the heaviest weights in the first layer
_LISTED = 10


def importance(model: Model, wafers: Wafers) -> dict[str, dict[str, float]]:
    """Per measurement: how far the prediction moves when an input is shuffled, as shares of the total."""
    inputs = model.encoder.inputs
    wafers = wafers.take(np.random.default_rng(0).permutation(len(wafers))[:_WAFERS])
    block = model.on_blocks(lambda block: block, wafers, wafers.numbers(inputs))[0]
    x = block.features
    before = model.scores_of(block)
    weights = _first_layer_weight(model.network, x.shape[1])[: len(inputs)]
    moves = {name: np.zeros(len(inputs)) for name in model.targets}
    for i in np.argsort(-weights, kind="stable")[:_MOST_TRIED]:
        shuffled = x.copy()
        shuffled[:, i] = np.roll(x[:, i], 1)
        for name, after in model.scores_of(replace(block, features=shuffled)).items():
            moves[name][i] = np.sqrt(np.mean((after.prediction - before[name].prediction) ** 2))
    return {
        name: {inputs[i]: float(move[i] / max(move.sum(), 1e-30)) for i in np.argsort(-move)[:_LISTED]}
        for name, move in moves.items()
    }


def _first_layer_weight(network: Network, features: int) -> Floats:
    """Of each feature, its waves included, in the layers that predict."""
    layers = [head.layers.weights[0][:features] for head in network.heads.values() if head.published]
    if network.trunk is not None:
        layers += np.split(network.trunk.weights[0], 1 + len(network.trunk.frequency))
    return np.asarray(np.linalg.norm(np.hstack(layers), axis=1))


_COLLAPSED = 0.05  # mean u over mean error
_DIVERGED = 1e3  # likewise
_MOST_FOR_NOVELTY = 40_000  # wafers; a mean and a covariance have settled by then


@dataclass(frozen=True)
class FittedModel:
    model: Model
    unseen: pl.DataFrame
    device: str
    too_sparse: int
    never_measured: list[str]  # context values whose wafers were left out
    unjudged: int  # measured wafers whose context no other fold has
    teachers: dict[str, dict[str, float]]
    wild: list[WildValue]
    importance: dict[str, dict[str, float]]
    flattered: list[str]  # measurements that run in streaks, where there is no time to hold streaks out by


def fit_model(wafers: Wafers, profile: Profile, device: str, progress: Callable[[str], None]) -> FittedModel:
    inputs = list(profile.inputs)
    context = list(profile.columns.context)
    wafers, too_sparse = _with_readings(wafers, inputs)
    wafers, never_measured = with_measured_contexts(wafers, profile)
    encoder = fit_encoder(wafers, inputs, context)
    if np.isinf(encoder.scale).all():
        raise HcmError(
            "No input varies from wafer to wafer.", "List sensors that do under inputs in the profile."
        )
    x = wafers.numbers(inputs)
    levels = encoder.levels(wafers)
    targets = {name: fit_target(wafers, profile, name, encoder) for name in profile.measurements}
    given = given_origins(profile, targets, wafers, levels)
    labels = {
        name: _labels(wafers, profile, name, targets[name], encoder, given.get(name)) for name in targets
    }

    lot = lot_codes(wafers.ids)
    for name, each in labels.items():
        require_enough(name, each.values, lot)
    measured = np.column_stack([each.measured for each in labels.values()])
    fold = assign_folds(wafers.ids, measured, levels, profile.training.seed)
    for name, each in labels.items():
        require_enough(name, each.values, fold)
    features = np.ascontiguousarray(encoder.features(x, levels))  # training picks rows
    problem = Problem(features, lot, fold, profile.training, torch.device(device))
    tasks: dict[str, Task] = {}
    centres: dict[str, Floats] = {}
    for name, each in labels.items():
        if not is_computed(profile, name):
            tasks[name], centres[name] = make_task(problem, each)

    with torch.random.fork_rng([problem.device] if problem.device.type == "cuda" else []):
        torch.manual_seed(profile.training.seed)
        fitted = fit_network(problem, with_views(problem, tasks), progress)

    progress("Scoring every lot as if it were new")
    scores = {name: in_units(fitted.unseen[name], centres[name], targets[name].scale) for name in tasks}
    judged = {name: np.where(np.isnan(task.y), np.nan, labels[name].values) for name, task in tasks.items()}
    derivations = {}
    for name in [name for name in targets if name not in tasks]:
        figure = figure_of(profile, name)
        sites = np.where(np.isnan(labels[name].values), np.nan, figure.pick(judged))
        judged[name] = figure.formula(sites)[:, None]
        require_enough(name, judged[name], lot)
        predicted = Sites.of(figure, scores, problem.x)
        derivations[name], scores[name] = fit_derivation(problem, figure, predicted, sites)

    unseen = identity(wafers, profile).with_columns(_unseen_novelty(wafers, encoder, problem))
    unseen = unseen.with_columns(measured_series(wafers, profile))
    baselines = {}
    for name, target in targets.items():
        columns = columns_of(profile, name)
        baselines[name], usual = cross_baseline(problem, labels[name], x)
        unseen = unseen.with_columns(
            *score_series(columns, target, scores[name]),
            baseline_series(columns, target, judged[name], usual),
        )
    for name, task in tasks.items():
        view = MeasurementView(unseen, profile, name)
        _check_u(name, view.u, view.error, task)

    model = Model(
        profile=profile,
        encoder=encoder,
        targets=targets,
        baselines=baselines,
        network=fitted.network,
        habits=fit_habits(wafers, inputs, context),
        derivations=derivations,
    )
    progress("Learning how errors move along the line")
    model, unseen = with_tracking(model, wafers, unseen, problem.x, fitted.metric)
    untimed = {} if has_times(wafers.ids) else tasks
    return FittedModel(
        model=model,
        unseen=unseen,
        device=problem.device.type,
        too_sparse=too_sparse,
        never_measured=never_measured,
        unjudged=max(int((labels[name].measured & ~tasks[name].measured).sum()) for name in tasks),
        teachers=fitted.teachers,
        wild=[row for name, target in targets.items() for row in _wild(wafers, name, target)],
        importance=importance(model, wafers),
        flattered=[name for name, task in untimed.items() if neighbours_are_alike(wafers.ids, task.y)],
    )


def _with_readings(wafers: Wafers, inputs: list[str]) -> tuple[Wafers, int]:
    """Without the wafers that `score` would refuse for lack of readings, and how many those are."""
    present = ~np.isnan(wafers.numbers(inputs))
    if not present.any():
        raise HcmError(
            "No usable wafer has a reading of any input.", "Run `hcm-monitor validate` to see why."
        )
    too_sparse = lacks_half(present, present[present.any(1)].mean(0))
    return wafers.take(~too_sparse), int(too_sparse.sum())


def _labels(
    wafers: Wafers, profile: Profile, name: str, target: Target, encoder: Encoder, given: Floats | None
) -> Labels:
    """`given` is the origin on the network's scale, if it is not learned."""
    values = target.without_wild(target.read(wafers))
    origin = None
    if given is not None:
        values[np.isnan(given).any(1)] = np.nan
        origin = target.centre(encoder.levels(wafers)) + target.scale * given
    published = profile.measurements[name].origin in ("zero", "mean")
    return Labels(target, values, encoder.contexts(wafers), origin, published)


def _unseen_novelty(wafers: Wafers, encoder: Encoder, problem: Problem) -> list[pl.Series]:
    novelty = np.empty(len(wafers))
    unprecedented = np.empty(len(wafers), dtype=bool)
    for held in problem.fold == np.arange(problem.folds)[:, None]:
        rest = fit_encoder(
            wafers.take(problem.some_rows(~held, _MOST_FOR_NOVELTY)), encoder.inputs, list(encoder.context)
        )
        new = wafers.take(held)
        x = new.numbers(encoder.inputs)
        novelty[held] = rest.novelty.index(rest.novelty.standardise(x, rest.levels(new)))
        unprecedented[held] = rest.unprecedented(new, x)
    return [pl.Series("novelty", novelty), pl.Series(UNPRECEDENTED, unprecedented)]


def _check_u(name: str, u: Floats, error: Floats, task: Task) -> None:
    remedy = (
        "Remove origin, and loss, power, lambda_norm and steps under training, "
        "from the profile to use the defaults."
    )
    u, error = u[task.measured], error[task.measured]
    if (
        not np.isfinite(u).all()
        or not np.isfinite(error).all()
        or u.mean() > _DIVERGED * max(error.mean(), 1e-3 * task.is_class)
    ):
        raise HcmError(f"Training diverged for {name}, so no model was saved.", remedy)
    if u.mean() < _COLLAPSED * error.mean():
        cause = (
            f"u collapsed for {name}: it averages {u.mean():.2g} where the error averages {error.mean():.2g}."
        )
        raise HcmError(f"{cause} No model was saved.", remedy)


def _wild(wafers: Wafers, name: str, target: Target) -> list[WildValue]:
    y = target.read(wafers)
    rows = np.flatnonzero(target.wild(y))
    worst = y[rows, np.nan_to_num(np.abs(y[rows] - target.mean)).argmax(1)]
    ids = wafers.ids[rows, :]
    return [
        WildValue(lot=lot, wafer=wafer, measurement=name, value=float(value))
        for lot, wafer, value in zip(ids["lot"], ids["wafer"], worst, strict=True)
    ]
