"""A whole training, from logs to a model folder.

Several kinds of model, the teachers, are blended and copied into one network. Its heads and trackers are
then fitted to the blend's errors on held-out lots.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

import numpy as np
import polars as pl
import torch

from hcm_monitor.errors import HcmError, NoWafersError
from hcm_monitor.model.encoding import Encoder, fit_encoder, fit_sensor_baseline
from hcm_monitor.model.model import Model, given_origins, in_units
from hcm_monitor.model.network import Network
from hcm_monitor.model.outputs import held_out_series
from hcm_monitor.model.saved import OutlierValue, Period, SavedModel, TrainingFacts, save_learned, save_model
from hcm_monitor.model.targets import Sites, Target
from hcm_monitor.profile import Profile
from hcm_monitor.stats import Floats
from hcm_monitor.stats.hcm import Scores
from hcm_monitor.table.columns import HAS_NEW_CONDITION, columns_of, identity, lot_codes, measured_series
from hcm_monitor.table.quality import assess
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.training.blend import fit_trunk, teach
from hcm_monitor.training.folds import (
    Problem,
    Task,
    assign_folds,
    column_ranges,
    has_times,
    lots_by_run,
    make_task,
    neighbours_are_alike,
    with_views,
)
from hcm_monitor.training.heads import fit_derivation, fit_head
from hcm_monitor.training.memory import fit_head_with_memory
from hcm_monitor.training.networks import choose_device, explaining_lack_of_memory
from hcm_monitor.training.preparation import (
    MOST_WAFERS,
    Selection,
    fit_baseline,
    fit_target,
    gather,
    require_enough,
    with_measured_contexts,
    with_readings,
)
from hcm_monitor.training.tracker import with_tracking
from hcm_monitor.wafers import Logs, Progress, Wafers
from hcm_monitor.wafers.geometry import figure_of

_MOST_NAMED = 5
_NEARLY = 0.8  # a sample is of whole lots, so it is a little smaller than its limit
_TEACHING_STAGES = 4  # trying, fitting, blending and distilling
_COLLAPSED = 0.05  # mean u over mean error
_DIVERGED = 1e3  # likewise
_MOST_FOR_NOVELTY = 40_000  # wafers; a mean and a covariance have settled by then
_SHUFFLED_WAFERS = 128
_MOST_SHUFFLED = 100  # inputs: those with the heaviest weights in the first layer
_LISTED_INPUTS = 10


@dataclass(frozen=True)
class _FittedNetwork:
    network: Network
    held_out: dict[str, Scores]  # on the network's scale
    teachers: dict[str, dict[str, float]]
    metric: Floats  # (inputs,) how much each counts in a distance between wafers, over all measurements


@dataclass(frozen=True)
class FittedModel:
    model: Model
    held_out: pl.DataFrame  # every wafer, as scored without its fold
    teachers: dict[str, dict[str, float]]  # by measurement, each teacher's weight
    untested: int  # measured wafers whose context no other fold has
    in_streaks: list[str]  # measurements that run in streaks, where there is no time to hold streaks out by
    split_runs: list[str]  # the batch columns whose runs the folds could not keep whole


def train_into(
    folder: Path, logs: Logs, device: str, progress: Progress | None, selection: Selection
) -> SavedModel:
    """Train a model on the selected wafers of `logs`, and save it in an existing folder."""
    profile = logs.profile
    chosen = choose_device(device)
    gathered = gather(logs, selection)
    if not len(gathered) and selection != Selection():
        remedy = "Check --since, --until and the lots left out."
        raise NoWafersError("No wafer is left to learn from.", remedy)
    with explaining_lack_of_memory(chosen.name):
        wafers, too_sparse = with_readings(gathered, list(profile.inputs))
        wafers, never_measured = with_measured_contexts(wafers, profile)
        fitted = fit_model(wafers, profile, chosen.name, _stage_announcer(profile, progress))
    held_out = fitted.held_out
    facts = TrainingFacts(
        device=chosen.name,
        too_sparse=too_sparse,
        teachers=fitted.teachers,
        wild=[
            row for name, target in fitted.model.targets.items() for row in _outliers(wafers, name, target)
        ],
        importance=_importance(fitted.model, wafers),
        trained_at=datetime.now(UTC).isoformat(timespec="seconds"),
        wafers=held_out.height,
        lots=held_out["lot"].n_unique(),
        period=Period.of(held_out.lazy()),
        quality={name: assess(MeasurementView(held_out, profile, name)) for name in profile.measurements},
        logs=logs.account,
        notes=[*chosen.notes, *_notes(logs, fitted, never_measured, too_sparse)],
        learned_since=selection.since,
        excluded_lots=sorted(selection.excluded_lots),
    )
    save_learned(folder, gathered)
    return save_model(folder, fitted.model, held_out, facts)


def _with_heads(profile: Profile) -> list[str]:
    """Name the measurements that get a head: all but the derived figures with no origin of their own."""
    measurements = profile.measurements.items()
    return [name for name, each in measurements if each.derivation is None or each.origin != "learned"]


def _is_published(profile: Profile, name: str) -> bool:
    return profile.measurements[name].origin in ("zero", "mean")


def _stage_announcer(profile: Profile, progress: Progress | None) -> Callable[[str], None]:
    """Number the stages, which `fit_model` only names."""
    stages = len(_with_heads(profile)) + 2  # a head each, then scoring and the trackers
    if not all(_is_published(profile, name) for name in _with_heads(profile)):
        stages += _TEACHING_STAGES
    done = count()

    def announce(stage: str) -> None:
        if progress:
            progress(stage, next(done), stages)

    return announce


def fit_model(wafers: Wafers, profile: Profile, device: str, progress: Callable[[str], None]) -> FittedModel:
    """Fit a model, and score each of its wafers as if that wafer's lot were new."""
    inputs = list(profile.inputs)
    context = list(profile.columns.context)
    encoder = fit_encoder(wafers, inputs, context)
    if np.isinf(encoder.scale).all():
        remedy = "List sensors that do under inputs in the profile."
        raise HcmError("No input varies from wafer to wafer.", remedy)
    x = wafers.numbers(inputs)
    levels = encoder.levels(wafers)
    contexts = encoder.contexts(wafers)
    lot = lot_codes(wafers.ids)

    targets = {name: fit_target(wafers, profile, name, encoder) for name in profile.measurements}
    values = {name: target.without_outliers(target.read(wafers)) for name, target in targets.items()}
    origins = {}
    for name, scaled in given_origins(profile, targets, wafers, levels).items():
        values[name][np.isnan(scaled).any(1)] = np.nan
        origins[name] = targets[name].centre(levels) + targets[name].scale * scaled
    for name, y in values.items():
        require_enough(name, y, lot)
    measured = np.column_stack([~np.isnan(y).all(1) for y in values.values()])
    runs = {name: wafers.column(name) for name in profile.columns.batch}
    groups, split_runs = lots_by_run(wafers.ids["lot"], runs, measured)
    grouped = wafers.ids.with_columns(lot=groups)
    lot = lot_codes(grouped)
    fold = assign_folds(grouped, measured, levels, profile.training.seed)
    for name, y in values.items():
        require_enough(name, y, fold)

    features = np.ascontiguousarray(encoder.features(x, levels))  # training picks rows
    problem = Problem(features, lot, fold, profile.training, torch.device(device))
    tasks = {}
    for name in _with_heads(profile):
        task = make_task(problem, targets[name], values[name], contexts, origins.get(name))
        tasks[name] = replace(task, published=_is_published(profile, name))
    with torch.random.fork_rng([problem.device] if device == "cuda" else []):
        torch.manual_seed(profile.training.seed)
        fitted = _fit_network(problem, with_views(problem, tasks), progress)

    progress("Scoring every lot as if it were new")
    scores = {
        name: in_units(fitted.held_out[name], tasks[name].centre, targets[name].scale) for name in tasks
    }
    tested = {name: np.where(np.isnan(task.y), np.nan, values[name]) for name, task in tasks.items()}
    derivations = {}
    for name in [name for name in targets if name not in tasks]:
        figure = figure_of(profile, name)
        sites = np.where(np.isnan(values[name]), np.nan, figure.pick(tested))
        tested[name] = figure.formula(sites)[:, None]
        require_enough(name, tested[name], lot)
        predicted = Sites.of(figure, scores, features)
        derivations[name], scores[name] = fit_derivation(problem, figure, predicted, sites)

    table = identity(wafers, profile).with_columns(_held_out_novelty(wafers, encoder, problem))
    table = table.with_columns(measured_series(wafers, profile))
    baselines = {}
    for name, target in targets.items():
        baselines[name], baseline = fit_baseline(values[name], x, contexts, lot, fold)
        columns = columns_of(profile, name)
        table = table.with_columns(held_out_series(columns, target, scores[name], tested[name], baseline))
    for name, task in tasks.items():
        _check_u(MeasurementView(table, profile, name), task)

    model = Model(
        profile=profile,
        encoder=encoder,
        targets=targets,
        baselines=baselines,
        network=fitted.network,
        habits=fit_sensor_baseline(wafers, inputs, context),
        derivations=derivations,
    )
    progress("Learning how errors move along the line")
    model, table = with_tracking(model, wafers, table, features, fitted.metric)
    untested = [~np.isnan(values[name]).all(1) & ~task.measured for name, task in tasks.items()]
    untimed = {} if has_times(wafers.ids) else tasks
    in_streaks = [name for name, task in untimed.items() if neighbours_are_alike(wafers.ids, task.y)]
    return FittedModel(
        model, table, fitted.teachers, int(np.sum(untested, axis=1).max()), in_streaks, split_runs
    )


def _fit_network(problem: Problem, tasks: dict[str, Task], progress: Callable[[str], None]) -> _FittedNetwork:
    """Teach, distil the trunk, and fit the heads."""
    taught = {name: task for name, task in tasks.items() if not task.published}
    trunk = None
    blends = {}
    if taught:
        blends = teach(problem, taught, progress)
        progress("Distilling them into one network")
        trunk = fit_trunk(problem, list(blends.values()))
    ranges = column_ranges([task.y.shape[1] for task in taught.values()])
    outputs = {name: list(range(own.start, own.stop)) for name, own in zip(taught, ranges, strict=True)}

    heads = {}
    scores = {}
    for name, task in tasks.items():
        progress(f"Learning how far to trust {name}")
        if task.origin is None:
            head, scores[name] = fit_head_with_memory(problem, blends[name])
        else:
            own = None if task.published else blends[name].held_out
            head, scores[name] = fit_head(problem, task, task.origin, own=own)
        heads[name] = replace(head, trunk_outputs=outputs.get(name, []))
    teachers = {name: blend.named_weights for name, blend in blends.items()}
    metrics = [blend.metrics[-1] for blend in blends.values()] or [np.ones(problem.x.shape[1])]
    return _FittedNetwork(Network(trunk, heads), scores, teachers, np.sqrt(np.square(metrics).mean(0)))


def _held_out_novelty(wafers: Wafers, encoder: Encoder, problem: Problem) -> list[pl.Series]:
    novelty = np.empty(len(wafers))
    is_new = np.empty(len(wafers), dtype=bool)
    for fold in range(problem.folds):
        is_held = problem.fold == fold
        others = wafers.take(problem.some_rows(~is_held, _MOST_FOR_NOVELTY))
        fitted = fit_encoder(others, encoder.inputs, list(encoder.context))
        held = wafers.take(is_held)
        x = held.numbers(encoder.inputs)
        novelty[is_held] = fitted.novelty.index(fitted.novelty.standardise(x, fitted.levels(held)))
        is_new[is_held] = fitted.unprecedented(held, x)
    return [pl.Series("novelty", novelty), pl.Series(HAS_NEW_CONDITION, is_new)]


def _check_u(view: MeasurementView, task: Task) -> None:
    remedy = (
        "Remove origin, and loss, power, lambda_norm and steps under training, "
        "from the profile to use the defaults."
    )
    u = view.u[task.measured].mean()
    error = view.error[task.measured].mean()
    least_error = 1e-3 if task.is_class else 0  # a class may never be wrong
    if not np.isfinite([u, error]).all() or u > _DIVERGED * max(error, least_error):
        raise HcmError(f"Training diverged for {view.name}, so no model was saved.", remedy)
    if u < _COLLAPSED * error:
        cause = f"u collapsed for {view.name}: it averages {u:.2g} where the error averages {error:.2g}."
        raise HcmError(f"{cause} No model was saved.", remedy)


def _outliers(wafers: Wafers, name: str, target: Target) -> list[OutlierValue]:
    y = target.read(wafers)
    rows = np.flatnonzero(target.wild(y))
    worst = y[rows, np.nan_to_num(np.abs(y[rows] - target.mean)).argmax(1)]
    ids = wafers.ids[rows, :]
    return [
        OutlierValue(lot=lot, wafer=wafer, measurement=name, value=float(value))
        for lot, wafer, value in zip(ids["lot"], ids["wafer"], worst, strict=True)
    ]


def _importance(model: Model, wafers: Wafers) -> dict[str, dict[str, float]]:
    """Measure how far each prediction moves when an input is shuffled, as shares of the total."""
    inputs = model.encoder.inputs
    wafers = wafers.take(np.random.default_rng(0).permutation(len(wafers))[:_SHUFFLED_WAFERS])
    [block] = model.on_blocks(lambda block: block, wafers, wafers.numbers(inputs))
    before = model.scores_of(block)

    first_layers = [head.layers.weights[0] for head in model.network.heads.values() if head.published]
    if trunk := model.network.trunk:
        first_layers += np.split(trunk.weights[0], 1 + len(trunk.frequency))  # plain, then each wave
    weights = np.linalg.norm(np.hstack([layer[: len(inputs)] for layer in first_layers]), axis=1)

    moves = {name: np.zeros(len(inputs)) for name in model.targets}
    for i in np.argsort(-weights, kind="stable")[:_MOST_SHUFFLED]:
        shuffled = block.features.copy()
        shuffled[:, i] = np.roll(shuffled[:, i], 1)
        for name, after in model.scores_of(replace(block, features=shuffled)).items():
            moves[name][i] = np.sqrt(np.mean((after.prediction - before[name].prediction) ** 2))
    shares = {}
    for name, move in moves.items():
        total = max(move.sum(), 1e-30)
        shares[name] = {inputs[i]: float(move[i] / total) for i in np.argsort(-move)[:_LISTED_INPUTS]}
    return shares


def _notes(logs: Logs, fitted: FittedModel, never_measured: list[str], too_sparse: int) -> list[str]:
    notes = list(logs.account.notes)
    if fitted.in_streaks:
        notes.append(
            f"Neighbouring rows or lots are alike in {', '.join(fitted.in_streaks)}, and no time tells them "
            "apart. The model was tested between rows that it had seen, so on later wafers it may err far "
            "more than is shown here. Give it each wafer's time (columns.time) and lot (columns.lot)."
        )
    if fitted.split_runs:
        notes.append(
            f"The ids in {', '.join(fitted.split_runs)} tie too many lots together to be held out whole. "
            "Unless they count within each lot, the errors shown may be a little too small."
        )
    if never_measured:
        named = ", ".join(never_measured[:_MOST_NAMED])
        if len(never_measured) > _MOST_NAMED:
            named += " and others"
        notes.append(f"No lot of {named} was measured, so such wafers are left out and stay unfamiliar.")
    if fitted.untested:
        notes.append(
            "Wafers learned from but not in the figures, since their context is too rare to test on: "
            f"{fitted.untested:,}. A new context may err far more, and is flagged as unfamiliar."
        )
    if too_sparse:
        notes.append(f"Wafers left out for lacking over half of their inputs: {too_sparse:,}.")
    used = fitted.held_out.height
    if logs.account.wafers > MOST_WAFERS and used > _NEARLY * MOST_WAFERS:
        notes.append(f"Trained on a sample of whole lots: {used:,} of {logs.account.wafers:,} wafers.")
    return notes
