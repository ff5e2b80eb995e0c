"""Which lots are held out together, so that the error on them speaks of lots still to come."""

import numpy as np
import polars as pl

from hcm_monitor.method import Bools, Floats, Ints
from hcm_monitor.method.metrics import pearson
from hcm_monitor.table.columns import lot_codes
from hcm_monitor.training.lessons import fill_sites, leading_components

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
