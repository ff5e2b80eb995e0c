"""Which lots are held out together, so that the error on them speaks of lots still to come.

What one fit may learn from: the wafers outside its fold, with inputs and sites compressed if many.

Find the few inputs that tell of a quantity, in either direction, past a threshold, or in pairs.
"""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from statistics import NormalDist
from typing import Self

import numpy as np
import polars as pl
from sklearn.utils.extmath import randomized_svd

from hcm_monitor.stats import Bools, Floats, Ints
from hcm_monitor.stats.metrics import pearson, site_mean
from hcm_monitor.table.columns import lot_codes

_TAILS = (0.05, 0.25)  # the shares of wafers beyond the thresholds that are tried at each end
_SHAPES = 2 + 2 * len(_TAILS)  # with the straight line and the V
_MOST_FOR_PAIRS = 300  # inputs; the pairs of more are too many to tell from chance
_PAIRS = 12  # the likeliest, which are tested in full
_FINALISTS = 24  # shapes that are tested lot by lot in each round


def chance_z(inputs: int, chance: float) -> float:
    """The z that any shape of so many useless inputs passes with this chance."""
    tests = _SHAPES * inputs + (inputs * (inputs - 1) // 2 if inputs <= _MOST_FOR_PAIRS else 0)
    return NormalDist().inv_cdf(1 - chance / (2 * tests))


def telling_inputs(x: Floats, y: Floats, least_z: float, most: int, lot: Ints | None = None) -> list[int]:
    """Greedily, each tested on what the earlier ones leave. With `lot`, a lot's wafers count as one test."""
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
    """How many standard errors the sum is above zero, where only lots are independent."""
    sums = np.bincount(lot, values)
    return float(sums.sum() / np.sqrt(np.square(sums).sum() + 1e-20))


def _shapes(x: Floats, y: Floats) -> tuple[Floats, list[list[int]]]:
    """Centred functions of one input or two, as columns, and the inputs of each."""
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


_MOST_SITES = 128  # more are replaced by their leading components, which carry what can be predicted
_SITE_COMPONENTS = 24
_MOST_INPUTS = 300  # more are screened, unless there are wafers enough to weigh them all
_WAFERS_PER_INPUT = 5
_SCREENED_COMPONENTS = 3  # of each measurement's sites
_SCREENED_EACH = 16  # inputs, at most, for each of those components
_SCREENING_Z = 3.7  # lenient, since a teacher can ignore an input but cannot miss one and get it back
_VIEW_WIDTH = 64  # what the screened inputs leave of this goes to the leading components of all inputs


@dataclass(frozen=True)
class Projection:
    """Onto a few directions, or no change at all."""

    directions: Floats | None = None  # (columns, directions)
    unit: float = 1.0  # of the result, so that its values are near 1

    def __call__(self, values: Floats) -> Floats:
        return values if self.directions is None else values @ self.directions / self.unit

    def back(self, values: Floats) -> Floats:
        return values if self.directions is None else values * self.unit @ self.directions.T


@dataclass(frozen=True)
class Lesson:
    """One measurement without one fold. Its offsets and projections owe nothing to that fold either."""

    fold: int  # that is held out; past the last one for the final lesson, which has every wafer
    is_final: bool
    is_class: bool
    rows: Ints
    y: Floats  # (rows, sites or their components), NaN for a missing site
    sites: Projection
    view: Projection  # of the inputs; the same for all lessons of a fold

    @property
    def filled(self) -> Floats:
        return fill_sites(self.y)

    def at_most(self, wafers: int, seed: int) -> Self:
        chosen = np.sort(np.random.default_rng(seed).permutation(len(self.rows))[:wafers])
        return replace(self, rows=self.rows[chosen], y=self.y[chosen])


def fill_sites(y: Floats) -> Floats:
    """A missing site takes its wafer's mean departure; targets are centred, so that is a fair guess."""
    return np.where(np.isnan(y), site_mean(y)[:, None], y)


def column_ranges(widths: list[int]) -> list[slice]:
    """Where each measurement stands, when they are put side by side."""
    return [slice(start, end) for start, end in pairwise([0, *accumulate(widths)])]


def site_weights(widths: list[int]) -> Floats:
    """Each measurement counts alike in a squared loss, however many sites it has."""
    weights = np.repeat(np.array(widths) ** -0.5, widths)
    return np.asarray(weights / np.sqrt(np.mean(weights**2)))


def leading_components(values: Floats, most: int) -> Floats:
    """(columns, components): orthonormal, then zeros if there are too few rows."""
    found = randomized_svd(values, min(most, *values.shape), random_state=0)[2].T
    missing = min(most, values.shape[1]) - found.shape[1]  # so that every fold has equally many
    return np.pad(found, [(0, 0), (0, missing)]).astype(np.float32)


def make_lesson(rows: Ints, y: Floats, *, fold: int, is_final: bool, is_class: bool) -> Lesson:
    """`y` belongs to `rows`. The view is chosen later, for all measurements together."""
    sites = Projection()
    if y.shape[1] > _MOST_SITES:
        y = fill_sites(y)
        unit = float(np.sqrt(y.shape[1] / _SITE_COMPONENTS))
        sites = Projection(leading_components(y, _SITE_COMPONENTS), unit)
    return Lesson(fold, is_final, is_class, rows, sites(y).astype(np.float32), sites, Projection())


def is_wide(inputs: int, wafers: int) -> bool:
    return inputs > _MOST_INPUTS and wafers < _WAFERS_PER_INPUT * inputs


def narrow_view(x: Floats, lessons: list[Lesson]) -> Projection:
    """For the lessons of one fold: the inputs that tell of them, and the leading components of all."""
    picked: list[int] = []
    for lesson in lessons:
        components = lesson.filled @ leading_components(lesson.filled, _SCREENED_COMPONENTS)
        for component in components.T:
            picked += telling_inputs(x[lesson.rows], component, _SCREENING_Z, _SCREENED_EACH)
    picked = list(dict.fromkeys(picked))[:_VIEW_WIDTH]

    seen = x[np.unique(np.concatenate([lesson.rows for lesson in lessons]))]
    seen = seen - seen.mean(0)
    shared = leading_components(seen, _VIEW_WIDTH)[:, : _VIEW_WIDTH - len(picked)]
    spreads = (seen @ shared).std(0)
    directions = np.zeros((x.shape[1], _VIEW_WIDTH), dtype=np.float32)
    directions[picked, np.arange(len(picked))] = 1
    directions[:, len(picked) : len(picked) + len(spreads)] = shared / spreads.max(initial=1e-9)
    return Projection(directions)


FOLDS = 5  # each fit sees four fifths of the lots, and so errs only a little more than the final one
MOST_NEW = 0.5  # the share whose context no other fold has, past which later lots will mostly be new too
_CROWDED = 0.5  # of a measurement's lots: a block that holds so many leaves too few to learn it from
_ALIKE = 0.5  # a correlation between neighbours, from which a random fold is much easier than a later lot
_SURE = 3  # standard errors of that correlation


def assign_folds(ids: pl.DataFrame, measured: Bools, levels: Floats, seed: int) -> Ints:
    """Each wafer's fold: a block of time if lots have times, or else a random share of the lots.

    `measured` is (wafers, measurements), and `levels` is the context, one-hot.
    """
    lot = lot_codes(ids)
    has_measurement = _any_of_lot(measured, lot)
    if not has_times(ids):
        return _dealt(has_measurement, seed)[lot]
    has_level = _any_of_lot((levels > 0) & measured.any(1, keepdims=True), lot)
    return _blocks(_lot_times(ids), has_measurement, has_level)[lot]


def has_times(ids: pl.DataFrame) -> bool:
    """Whether most wafers have a time, and the times tell the lots apart."""
    is_mostly_timed = ids["time"].count() > ids.height / 2
    return is_mostly_timed and ids["time"].drop_nulls().n_unique() > 1


def _any_of_lot(marks: Bools, lot: Ints) -> Bools:
    found = np.zeros((lot.max() + 1, marks.shape[1]), dtype=bool)
    np.logical_or.at(found, lot, marks)
    return found


def _lot_times(ids: pl.DataFrame) -> Floats:
    """A lot without a time takes that of the lot before it by name."""
    lots = ids.group_by("lot").agg(pl.col("time").dt.epoch("ms").median()).sort("lot")
    return lots["time"].forward_fill().backward_fill().to_numpy()


def _dealt(has_measurement: Bools, seed: int) -> Ints:
    """Deal lots out like cards, those with the same measurements together so that each is spread."""
    lots = len(has_measurement)
    shuffle = np.random.default_rng(seed).permutation(lots)
    order = np.lexsort((shuffle, *~has_measurement.T))
    return np.asarray(np.argsort(order) % min(FOLDS, lots))


def _blocks(time: Floats, has_measurement: Bools, has_level: Bools) -> Ints:
    """Blocks with equally many measured lots. A product or measurement of one short period is cut into
    blocks of its own, since later lots of it will meet a model that knows it."""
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
    if np.any(brief, axis=0).sum() <= MOST_NEW * is_measured.sum():
        for members in brief:
            cut_apart(members)
    for members in has_measurement.T:
        if np.bincount(block[members]).max() >= _CROWDED * members.sum():
            cut_apart(members)
    return np.asarray(np.unique(block, return_inverse=True)[1])


def neighbours_are_alike(ids: pl.DataFrame, y: Floats) -> bool:
    """Whether each lot's `y` is much like the next one's, in the order of their numbers."""
    rows = np.asarray(~np.isnan(y).all(1))
    departures = fill_sites(y[rows])
    departures -= departures.mean(0)
    level = (departures @ leading_components(departures, 1))[:, 0]
    means = ids.filter(rows).select("lot", level=pl.Series(level)).group_by("lot").mean()
    stem = pl.col("lot").str.replace(r"\d+$", "")
    number = pl.col("lot").str.extract(r"(\d+)$").cast(pl.Float64, strict=False)
    level = means.sort(stem, number, "lot")["level"].to_numpy()
    return bool(pearson(level[1:], level[:-1]) > max(_ALIKE, _SURE / np.sqrt(len(level))))
