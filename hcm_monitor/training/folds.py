"""Cross-validation: which lots are held out together, and what a fit without each fold may learn from.

Whatever is fitted, down to the contexts' offsets and the screening and compression of inputs, is fitted again
without each fold. So the error on held-out lots speaks of lots still to come.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from statistics import NormalDist
from typing import Self

import numpy as np
import polars as pl
import torch
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from sklearn.utils.extmath import randomized_svd

from hcm_monitor.model.targets import Target
from hcm_monitor.profile import TrainingSettings
from hcm_monitor.stats import Bools, Floats, Ints
from hcm_monitor.stats.metrics import pearson, site_mean
from hcm_monitor.table.columns import lot_codes
from hcm_monitor.training.preparation import context_means, join_levels

FOLDS = 5  # each fit sees four fifths of the lots, and so errs only a little more than the final one
FULL_STEPS = 2500  # the teachers' networks at their longest, which `training.steps` stands for
_FEWEST_STEPS = 10
_MOST_NEW = 0.5  # the share whose context no other fold has, past which later lots will mostly be new too
_CROWDED = 0.5  # of a measurement's lots: a block that holds so many leaves too few to learn it from
_MOST_IN_ONE_GROUP = 0.3  # of a measurement's wafers, in lots that runs tie together
_ALIKE = 0.5  # a correlation between neighbours, from which a random fold is much easier than a later lot
_SURE = 3  # standard errors of that correlation

_MOST_SITES = 128  # more are replaced by their leading components, which carry what can be predicted
_SITE_COMPONENTS = 24
_MOST_INPUTS = 300  # more are screened, unless there are wafers enough to weigh them all
_WAFERS_PER_INPUT = 5
_SCREENED_COMPONENTS = 3  # of each measurement's sites
_SCREENED_EACH = 16  # inputs, at most, for each of those components
_SCREENING_Z = 3.7  # lenient, since a teacher can ignore an input but cannot get a lost one back
_VIEW_WIDTH = 64  # what the screened inputs leave of this goes to the leading components of all inputs

_TAILS = (0.05, 0.25)  # the shares of wafers beyond the thresholds that are tried at each end
_SHAPES = 2 + 2 * len(_TAILS)  # with the straight line and the V
_MOST_FOR_PAIRS = 300  # inputs; the pairs of more are too many to tell from chance
_PAIRS = 12  # the likeliest, which are tested in full
_FINALISTS = 24  # shapes that are tested lot by lot in each round


@dataclass(frozen=True)
class Problem:
    """The encoded wafers, with whole lots in folds."""

    x: Floats  # (wafers, inputs) float32
    lot: Ints  # lots that share a run count as one
    fold: Ints
    settings: TrainingSettings
    device: torch.device

    @property
    def folds(self) -> int:
        return int(self.fold.max()) + 1

    def outside_fold(self, rows: Bools) -> Bools:
        """Mark, as (folds + 1, wafers), those of the rows that each fit may see. The last sees all."""
        return np.asarray((self.fold != np.arange(self.folds + 1)[:, None]) & rows)

    def in_row_order(self, by_fold: list[Floats]) -> Floats:
        """Put each fold's rows back where they came from."""
        return np.concatenate(by_fold)[np.argsort(np.argsort(self.fold, kind="stable"))]

    def some_rows(self, rows: Bools, most: int) -> Ints:
        chosen = np.random.default_rng(self.settings.seed).permutation(np.flatnonzero(rows))
        return np.sort(chosen[:most])

    def steps(self, usual: float) -> int:
        """Scale a stage's usual steps by `training.steps`."""
        chosen = self.settings.steps or FULL_STEPS
        return max(_FEWEST_STEPS, round(usual * chosen / FULL_STEPS))


@dataclass(frozen=True)
class Projection:
    """Onto a few directions, or no change at all."""

    directions: Floats | None = None  # (columns, directions)
    unit: float = 1.0  # of the result, so that its values are near 1

    def __call__(self, values: Floats) -> Floats:
        return values if self.directions is None else values @ self.directions / self.unit

    def back(self, values: Floats) -> Floats:
        return values if self.directions is None else values * self.unit @ self.directions.T


_UNCHANGED = Projection()


@dataclass(frozen=True)
class FoldData:
    """One measurement, as a fit without one fold sees it."""

    fold: int  # that is held out; past the last one for the final fit, which sees every wafer
    rows: Ints
    y: Floats  # (rows, sites or their components), NaN for a missing site
    is_final: bool = False
    is_class: bool = False
    sites: Projection = _UNCHANGED
    view: Projection = _UNCHANGED  # of the inputs; the same for all measurements of a fold

    @property
    def filled(self) -> Floats:
        return fill_sites(self.y)

    def at_most(self, wafers: int, seed: int) -> Self:
        chosen = np.sort(np.random.default_rng(seed).permutation(len(self.rows))[:wafers])
        return replace(self, rows=self.rows[chosen], y=self.y[chosen])


@dataclass(frozen=True)
class Task:
    """One measurement on the network's scale, with each wafer centred as a fit without its fold would."""

    y: Floats  # (wafers, sites); NaN where unmeasured, or where no other fold has the wafer's context
    centre: Floats  # in the measurement's unit
    data: list[FoldData]  # without each fold, then with all of them
    is_class: bool = False
    origin: Floats | None = None  # (wafers, sites); None to learn it
    published: bool = False  # as in the paper: the origin is a constant, so the head does all the predicting

    @property
    def measured(self) -> Bools:
        return np.asarray(~np.isnan(self.y).all(1))


def make_task(
    problem: Problem, target: Target, values: Floats, contexts: list[Floats], origin: Floats | None
) -> Task:
    """Scale a measurement for each fit. `values`, and an `origin` that is not learned, are in its unit."""
    levels = join_levels(contexts, len(values))
    is_class = bool(target.classes)
    is_measured = np.asarray(~np.isnan(values).all(1))
    is_tested = is_measured.copy()
    centre = np.zeros_like(values)
    data = []
    for fold, seen in enumerate(problem.outside_fold(is_measured)):
        held = problem.fold == fold
        mean, offsets = context_means(values[seen], [each[seen] for each in contexts], problem.lot[seen])
        own = replace(target, mean=mean, offsets=offsets)
        centre[held] = own.centre(levels[held])
        # The error on a site or product that a fit never saw says nothing of the model that ships.
        centre[np.ix_(held, np.isnan(values[seen]).all(0))] = np.nan
        is_tested[held] &= ~levels[held][:, ~levels[seen].any(0)].any(1)

        y = own.scaled(values[seen], levels[seen])
        sites = _UNCHANGED
        if y.shape[1] > _MOST_SITES:
            y = fill_sites(y)
            unit = float(np.sqrt(y.shape[1] / _SITE_COMPONENTS))
            sites = Projection(leading_components(y, _SITE_COMPONENTS), unit)
        y = sites(y).astype(np.float32)
        is_final = fold == problem.folds
        data.append(FoldData(fold, np.flatnonzero(seen), y, is_final, is_class, sites))
    if is_tested.sum() < (1 - _MOST_NEW) * is_measured.sum():
        is_tested = is_measured
    if origin is not None:
        origin = np.nan_to_num((origin - centre) / target.scale)
    y = np.where(is_tested[:, None], (values - centre) / target.scale, np.nan)
    return Task(y, centre, data, is_class, origin)


def with_views(problem: Problem, tasks: dict[str, Task]) -> dict[str, Task]:
    """Give each fold a narrow view of the inputs, if those are too many for the wafers."""
    inputs = problem.x.shape[1]
    wafers = max(len(task.data[-1].rows) for task in tasks.values())
    if inputs <= _MOST_INPUTS or wafers >= _WAFERS_PER_INPUT * inputs:
        return tasks
    by_fold = zip(*(task.data for task in tasks.values()), strict=True)
    views = [_narrow_view(problem.x, list(together)) for together in by_fold]
    return {
        name: replace(task, data=[replace(data, view=views[data.fold]) for data in task.data])
        for name, task in tasks.items()
    }


def _narrow_view(x: Floats, together: list[FoldData]) -> Projection:
    """Keep the inputs that tell of one fold's measurements, and the leading components of all inputs."""
    picked: list[int] = []
    for data in together:
        components = data.filled @ leading_components(data.filled, _SCREENED_COMPONENTS)
        for component in components.T:
            picked += telling_inputs(x[data.rows], component, _SCREENING_Z, _SCREENED_EACH)
    picked = list(dict.fromkeys(picked))[:_VIEW_WIDTH]

    seen = x[np.unique(np.concatenate([data.rows for data in together]))]
    seen = seen - seen.mean(0)
    shared = leading_components(seen, _VIEW_WIDTH)[:, : _VIEW_WIDTH - len(picked)]
    spreads = (seen @ shared).std(0)
    directions = np.zeros((x.shape[1], _VIEW_WIDTH), dtype=np.float32)
    directions[picked, np.arange(len(picked))] = 1
    directions[:, len(picked) : len(picked) + len(spreads)] = shared / spreads.max(initial=1e-9)
    return Projection(directions)


def fill_sites(y: Floats) -> Floats:
    """Give a missing site its wafer's mean departure; targets are centred, so that is a fair guess."""
    return np.where(np.isnan(y), site_mean(y)[:, None], y)


def column_ranges(widths: list[int]) -> list[slice]:
    """Say where each measurement stands, when they are put side by side."""
    return [slice(start, end) for start, end in pairwise([0, *accumulate(widths)])]


def site_weights(widths: list[int]) -> Floats:
    """Weigh the sites so that each measurement counts alike in a squared loss."""
    weights = np.repeat(np.array(widths) ** -0.5, widths)
    return np.asarray(weights / np.sqrt(np.mean(weights**2)))


def leading_components(values: Floats, most: int) -> Floats:
    """Find (columns, components): orthonormal, then zeros if there are too few rows."""
    found = randomized_svd(values, min(most, *values.shape), random_state=0)[2].T
    missing = min(most, values.shape[1]) - found.shape[1]  # so that every fold has equally many
    return np.pad(found, [(0, 0), (0, missing)]).astype(np.float32)


def lots_by_run(
    lots: pl.Series, runs: Mapping[str, pl.Series], measured: Bools
) -> tuple[pl.Series, list[str]]:
    """Rename each wafer's lot after the first of the lots that shared runs tie to it.

    Also names the columns that were passed over, since their runs chain too many lots together to test on.
    """
    passed_over = []
    for column, run in runs.items():
        lot = (lots.rank("dense") - 1).to_numpy()
        links = pl.DataFrame({"lot": lot, "run": run}).drop_nulls()
        firsts = links.select("lot", first=pl.min("lot").over("run")).unique().to_numpy().T
        graph = sparse.coo_array((np.ones(firsts.shape[1]), firsts), shape=(lot.max() + 1,) * 2)
        group = connected_components(graph, directed=False)[1][lot]
        if all(np.bincount(group[rows]).max() <= _MOST_IN_ONE_GROUP * rows.sum() for rows in measured.T):
            lots = pl.DataFrame({"lot": lots, "group": group}).select(pl.min("lot").over("group")).to_series()
        elif group.max() < lot.max():
            passed_over.append(column)
    return lots, passed_over


def assign_folds(ids: pl.DataFrame, measured: Bools, levels: Floats, seed: int) -> Ints:
    """Give each wafer its fold: a block of time if lots have times, or else a random share of the lots.

    `measured` is (wafers, measurements), and `levels` is the context, one-hot.
    """
    lot = lot_codes(ids)
    has_measurement = _any_of_lot(measured, lot)
    if not has_times(ids):
        return _dealt(has_measurement, seed)[lot]
    has_level = _any_of_lot((levels > 0) & measured.any(1, keepdims=True), lot)
    lots = ids.group_by("lot").agg(pl.col("time").dt.epoch("ms").median()).sort("lot")
    time = lots["time"].forward_fill().backward_fill()  # a lot with none takes that of the one before by name
    return _blocks(time.to_numpy(), has_measurement, has_level)[lot]


def has_times(ids: pl.DataFrame) -> bool:
    """Tell whether most wafers have a time, and the times tell the lots apart."""
    is_mostly_timed = ids["time"].count() > ids.height / 2
    return is_mostly_timed and ids["time"].drop_nulls().n_unique() > 1


def _any_of_lot(marks: Bools, lot: Ints) -> Bools:
    found = np.zeros((lot.max() + 1, marks.shape[1]), dtype=bool)
    np.logical_or.at(found, lot, marks)
    return found


def _dealt(has_measurement: Bools, seed: int) -> Ints:
    """Deal the lots out in turn, those with the same measurements together so that each is spread."""
    lots = len(has_measurement)
    shuffle = np.random.default_rng(seed).permutation(lots)
    order = np.lexsort((shuffle, *~has_measurement.T))
    return np.asarray(np.argsort(order) % min(FOLDS, lots))


def _blocks(time: Floats, has_measurement: Bools, has_level: Bools) -> Ints:
    """Cut time into blocks with equally many measured lots.

    A product or measurement of one short period gets blocks of its own, since later lots of it will meet a
    model that knows it.
    """
    is_measured = np.asarray(has_measurement.any(1))
    folds = min(FOLDS, int(is_measured.sum()))
    in_order = np.argsort(time, kind="stable")
    block = np.empty(len(time), dtype=np.intp)
    measured_so_far = np.cumsum(is_measured[in_order])
    block[in_order] = (measured_so_far - 1).clip(0) * folds // is_measured.sum()

    def cut_apart(members: Bools) -> None:
        lots = in_order[members[in_order]]
        parts = min(folds, len(lots))
        part = np.arange(len(lots)) * parts // len(lots)
        block[lots] = (block[lots[0]] + part) % folds  # from their own block on, so that the first stay

    brief = [members for members in has_level.T if len(np.unique(block[members])) == 1]
    if np.any(brief, axis=0).sum() <= _MOST_NEW * is_measured.sum():
        for members in brief:
            cut_apart(members)
    for members in has_measurement.T:
        if np.bincount(block[members]).max() >= _CROWDED * members.sum():
            cut_apart(members)
    return np.asarray(np.unique(block, return_inverse=True)[1])


def neighbours_are_alike(ids: pl.DataFrame, y: Floats) -> bool:
    """Tell whether each lot's `y` is much like the next one's, in the order of their numbers."""
    rows = np.asarray(~np.isnan(y).all(1))
    departures = fill_sites(y[rows])
    departures -= departures.mean(0)
    level = (departures @ leading_components(departures, 1))[:, 0]
    means = ids.filter(rows).select("lot", level=pl.Series(level)).group_by("lot").mean()
    stem = pl.col("lot").str.replace(r"\d+$", "")
    number = pl.col("lot").str.extract(r"(\d+)$").cast(pl.Float64, strict=False)
    level = means.sort(stem, number, "lot")["level"].to_numpy()
    return bool(pearson(level[1:], level[:-1]) > max(_ALIKE, _SURE / np.sqrt(len(level))))


def chance_z(inputs: int, chance: float) -> float:
    """Give the z that any shape of so many useless inputs passes with this chance."""
    tests = _SHAPES * inputs + (inputs * (inputs - 1) // 2 if inputs <= _MOST_FOR_PAIRS else 0)
    return NormalDist().inv_cdf(1 - chance / (2 * tests))


def telling_inputs(x: Floats, y: Floats, least_z: float, most: int, lot: Ints | None = None) -> list[int]:
    """Pick inputs greedily, each tested on what the earlier ones leave. With `lot`, a lot counts once."""
    y = (y - y.mean()).astype(np.float32)
    shapes, owners = _shapes(x, y)
    squares = np.square(shapes)
    chosen: list[int] = []
    left = y
    while len(chosen) < most:
        z = np.abs(left @ shapes) / np.sqrt(np.square(left) @ squares + 1e-20)
        finalists = np.argsort(-z, kind="stable")[:_FINALISTS]
        z = z[finalists]
        if lot is not None:
            z = np.minimum(z, [abs(lot_z(left * shapes[:, i], lot)) for i in finalists])
        if z.max() < least_z:
            break
        chosen.append(int(finalists[z.argmax()]))
        left = y - shapes[:, chosen] @ np.linalg.lstsq(shapes[:, chosen], y)[0]
    return list(dict.fromkeys(i for shape in chosen for i in owners[shape]))


def lot_z(values: Floats, lot: Ints) -> float:
    """Count the standard errors by which the sum is above zero, where only lots are independent."""
    sums = np.bincount(lot, values)
    return float(sums.sum() / np.sqrt(np.square(sums).sum() + 1e-20))


def _shapes(x: Floats, y: Floats) -> tuple[Floats, list[list[int]]]:
    """Make centred functions of one input or two, as columns, and list the inputs of each."""
    x = x - x.mean(0)
    inputs = x.shape[1]
    columns = [x, np.abs(x - np.median(x, axis=0))]
    columns += [(low - x).clip(0) for low in np.quantile(x, _TAILS, axis=0)]
    columns += [(x - high).clip(0) for high in np.quantile(x, 1 - np.array(_TAILS), axis=0)]
    owners = [[i] for i in range(inputs)] * _SHAPES
    if inputs <= _MOST_FOR_PAIRS:
        weighted = x * y[:, None]
        z = np.abs(weighted.T @ x) / np.sqrt(np.square(weighted).T @ np.square(x) + 1e-20)
        likeliest = np.argsort(-np.triu(z, 1), axis=None, kind="stable")[:_PAIRS]
        first, second = np.unravel_index(likeliest, z.shape)
        columns.append(x[:, first] * x[:, second])
        owners += np.column_stack([first, second]).tolist()
    shapes = np.concatenate(columns, axis=1, dtype=np.float32)
    return shapes - shapes.mean(0), owners
