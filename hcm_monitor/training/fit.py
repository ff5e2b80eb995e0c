"""Train a model on a table of wafers, and score each of them without its fold."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl
import torch

from hcm_monitor.errors import HcmError
from hcm_monitor.logs import Wafers
from hcm_monitor.logs.geometry import figure_of
from hcm_monitor.method import Floats
from hcm_monitor.model.derived import Sites, is_computed
from hcm_monitor.model.encoding import Encoder, fit_encoder, lacks_half
from hcm_monitor.model.facts import WildValue
from hcm_monitor.model.model import Model, given_origins, in_units
from hcm_monitor.model.outputs import baseline_series, score_series
from hcm_monitor.model.sensor_baseline import fit_habits
from hcm_monitor.model.targets import Target
from hcm_monitor.profile import Profile
from hcm_monitor.table.columns import UNPRECEDENTED, columns_of, identity, lot_codes, measured_series
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.training.deriving import fit_derivation
from hcm_monitor.training.folds import assign_folds, has_times, neighbours_are_alike
from hcm_monitor.training.importance import importance
from hcm_monitor.training.preparation import fit_target, require_enough, with_measured_contexts
from hcm_monitor.training.problem import Problem, Task
from hcm_monitor.training.stages import fit_network
from hcm_monitor.training.tasks import Labels, cross_baseline, make_task, with_views
from hcm_monitor.training.tracker.building import with_tracking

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
