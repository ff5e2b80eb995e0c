"""Train a model on a table of wafers, and score each of them without its lot."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
import torch

from hcm_monitor.errors import HcmError
from hcm_monitor.logs import Wafers
from hcm_monitor.method import Floats
from hcm_monitor.model.earlier import TAIL, merge_known
from hcm_monitor.model.encoding import Encoder, fit_encoder, lacks_half
from hcm_monitor.model.facts import WildValue
from hcm_monitor.model.habits import fit_habits
from hcm_monitor.model.model import Model, given_origins, in_units
from hcm_monitor.model.outputs import baseline_series, score_series
from hcm_monitor.model.targets import Target, fit_usual
from hcm_monitor.profile import Profile
from hcm_monitor.table.columns import UNPRECEDENTED, columns_of, identity, lot_codes, measured_series
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.training.loop import pick_device
from hcm_monitor.training.preparation import established, fit_target, plan_earlier, require_enough
from hcm_monitor.training.problem import Problem, Task, assign_folds
from hcm_monitor.training.stages import fit_network

_COLLAPSED = 0.05  # mean u over mean error


@dataclass(frozen=True)
class FittedModel:
    model: Model
    unseen: pl.DataFrame
    device: str
    too_sparse: int
    teachers: dict[str, dict[str, float]]
    wild: list[WildValue]
    importance: dict[str, dict[str, float]]


def fit_model(wafers: Wafers, profile: Profile, device: str, progress: Callable[[str], None]) -> FittedModel:
    inputs, context, seed = list(profile.inputs), list(profile.columns.context), profile.training.seed
    wafers, sparse = _with_readings(wafers, inputs)
    encoder = fit_encoder(wafers, inputs, context)
    if np.isinf(encoder.scale).all():
        raise HcmError(
            "No input varies from wafer to wafer.", "List sensors that do under inputs in the profile."
        )
    levels, lot = encoder.levels(wafers), lot_codes(wafers.ids)
    targets = {name: fit_target(wafers, profile, name, levels, lot) for name in profile.measurements}
    given = given_origins(profile, targets, wafers, levels)
    tasks = {
        name: _task(wafers, profile, name, target, levels, given.get(name))
        for name, target in targets.items()
    }
    fold = assign_folds(lot, np.column_stack([task.measured for task in tasks.values()]), seed)
    for name, task in tasks.items():
        require_enough(name, task.y, fold)
    problem = Problem(
        encoder.features(wafers.numbers(inputs), levels), lot, fold, profile.training, pick_device(device)
    )
    earlier, record = plan_earlier(wafers, profile, encoder, targets, problem)
    if earlier:
        problem = replace(problem, x=np.hstack([problem.x, earlier.features(wafers, context, record)]))

    with torch.random.fork_rng([problem.device] if problem.device.type == "cuda" else []):
        torch.manual_seed(seed)
        fitted = fit_network(problem, tasks, progress)
    model = Model(
        profile=profile,
        encoder=encoder,
        targets=targets,
        earlier=earlier,
        network=fitted.network,
        habits=fit_habits(wafers, inputs, context),
        tail=pl.DataFrame({"key": [""]}).clear(),
    )
    if earlier:
        model = replace(model, tail=merge_known([model.known_from(wafers)]).tail(TAIL))

    progress("Scoring every lot as if it were new")
    unseen = identity(wafers, profile).with_columns(_unseen_novelty(wafers, encoder, problem))
    unseen = unseen.with_columns(measured_series(wafers, profile))
    for name, target in targets.items():
        columns = columns_of(profile, name)
        y = np.where(tasks[name].measured[:, None], target.read(wafers), np.nan)
        unseen = unseen.with_columns(
            *score_series(columns, target, in_units(fitted.unseen[name], target, levels)),
            baseline_series(columns, target, y, _unseen_usual(y, levels, problem)),
        )
        view = MeasurementView(unseen, profile, name)
        _check_u(name, view.u, view.error, tasks[name])
    return FittedModel(
        model=model,
        unseen=unseen,
        device=problem.device.type,
        too_sparse=sparse,
        teachers=fitted.teachers,
        wild=[row for name, target in targets.items() for row in _wild(wafers, name, target)],
        importance=_importance(model, problem, tasks),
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


def _task(
    wafers: Wafers, profile: Profile, name: str, target: Target, levels: Floats, origin: Floats | None
) -> Task:
    y = target.scaled(target.without_wild(target.read(wafers)), levels)
    if origin is not None:
        y[np.isnan(origin).any(1)] = np.nan
        origin = np.nan_to_num(origin)
    return Task(y, bool(target.classes), origin, profile.measurements[name].origin in ("zero", "mean"))


def _unseen_novelty(wafers: Wafers, encoder: Encoder, problem: Problem) -> list[pl.Series]:
    novelty = np.empty(len(wafers))
    unprecedented = np.empty(len(wafers), dtype=bool)
    for held in problem.fold == np.arange(problem.folds)[:, None]:
        rest = fit_encoder(
            wafers.take(problem.some_rows(~held, 40_000)), encoder.inputs, list(encoder.context)
        )
        new = wafers.take(held)
        x = new.numbers(encoder.inputs)
        novelty[held] = rest.novelty.index(rest.novelty.standardise(x, rest.levels(new)))
        unprecedented[held] = rest.unprecedented(new, x)
    return [pl.Series("novelty", novelty), pl.Series(UNPRECEDENTED, unprecedented)]


def _unseen_usual(y: Floats, levels: Floats, problem: Problem) -> Floats:
    usual, levels = np.empty_like(y), levels * established(levels, y, problem.lot)
    for held in problem.fold == np.arange(problem.folds)[:, None]:
        mean, offsets = fit_usual(y[~held], levels[~held])
        usual[held] = mean + levels[held] @ offsets
    return usual


def _check_u(name: str, u: Floats, error: Floats, task: Task) -> None:
    remedy = (
        "Remove origin, and loss, power, lambda_norm and steps under training, "
        "from the profile to use the defaults."
    )
    u, error = u[task.measured], error[task.measured]
    if (
        not np.isfinite(u).all()
        or not np.isfinite(error).all()
        or u.mean() > 1e3 * max(error.mean(), 1e-3 * task.is_class)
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


def _importance(model: Model, problem: Problem, tasks: dict[str, Task]) -> dict[str, dict[str, float]]:
    """Per measurement: how far the prediction moves when an input is shuffled, as shares of the total."""
    rows = np.random.default_rng(0).permutation(len(problem.x))[:128]
    given = {name: task.origin[rows] for name, task in tasks.items() if task.origin is not None}
    x, moves = problem.x[rows], []
    before = model.network(x, given)
    for i in range(len(model.encoder.inputs)):
        shuffled = x.copy()
        shuffled[:, i] = np.roll(x[:, i], 1)
        after = model.network(shuffled, given)
        moves.append([np.sqrt(np.mean((after[m].prediction - before[m].prediction) ** 2)) for m in tasks])
    shares = np.array(moves).T / np.maximum(np.sum(moves, axis=0), 1e-30)[:, None]
    return {
        name: {model.encoder.inputs[i]: float(share[i]) for i in np.argsort(-share)[:10]}
        for name, share in zip(tasks, shares, strict=True)
    }
