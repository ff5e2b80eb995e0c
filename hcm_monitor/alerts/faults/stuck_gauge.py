"""A gauge that gives one reading again and again. That need not shift the mean, and proves nothing."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from hcm_monitor.alerts.effects import AffectedWafers, shifted_measurements
from hcm_monitor.alerts.life import GAUGE, AlertLog, LineEvidence, agree, gauge_of
from hcm_monitor.alerts.lot_means import LOT_TIME, lots_of
from hcm_monitor.alerts.records import Alert
from hcm_monitor.calibration.record import CalibratedModel
from hcm_monitor.readers.names import some
from hcm_monitor.stats import Ints
from hcm_monitor.table.columns import RESULT_RUN, columns_of, gauge_column, gauged_numbers
from hcm_monitor.wording import counted

KINDS = ("stuck_gauge",)
_READING = "(reading)"  # a hash of all its sites
_FEWEST_WAFERS = 6
_FEWEST_LOTS = 2  # one lot's like results may stand for the lot. So many others also end it
_BY_CHANCE = 1e-8  # for each result
_LONGER = 2  # times the longest run of like readings in training
_MOST_SPREAD = 12  # results for each repeat, as when a gauge that is not named takes turns with others
_AROUND = 30  # results, that show whether the gauge has begun to round


def follow(log: AlertLog, line: LineEvidence) -> None:
    def is_over(alert: Alert) -> bool:
        """For one that is no longer found, as when the model has learned its reading."""
        for name in set(alert.subjects) & set(line.model.profile.measurements):
            is_stuck = AffectedWafers(alert, line.results, line.model.profile).stuck(name)
            results = _results(line.results.with_columns(pl.Series(_READING, is_stuck)), name, line.model)
            results = results.filter(pl.col(LOT_TIME) >= alert.since)
            results = results.filter(pl.col(GAUGE).is_in(alert.values)) if alert.values else results
            if _later(results, np.flatnonzero(results[_READING])).is_empty():
                return False
        return True

    log.follow(KINDS, _alerts(line), is_over)
    for stuck in log.of_kind(*KINDS):
        if stuck.opened_run == log.run:
            _reconsider_shifts(log, line, stuck)


def _reconsider_shifts(log: AlertLog, line: LineEvidence, stuck: Alert) -> None:
    """Before they could be told from real ones, its readings may have ended a shift, or opened one."""
    profile = line.model.profile
    sound = line.effects(log).without_stuck_readings(line.results)
    for shift in log.of_kind("process_shift", "gauge_shift"):
        names = set(shifted_measurements(shift.in_results, profile)) & set(stuck.subjects)
        if not names or not shift.since or not stuck.since or shift.since == shift.until:
            continue
        wafers = AffectedWafers(shift, sound, profile)
        shown = [
            (wafers.read(name) if shift.kind == "gauge_shift" else wafers.during) & ~wafers.lack_result(name)
            for name in names
        ]
        if shift.since >= stuck.since and shift.answer is None and not np.any(shown):
            log.put(replace(shift, until=shift.since))
        elif shift.until and shift.until >= stuck.since:
            log.put(replace(shift, until=None, ended_run=None))


def _alerts(line: LineEvidence) -> Iterator[Alert]:
    """Those that go on or came in this run, with one for all the measurements and sites of a gauge."""
    alerts: list[Alert] = []
    for name in gauged_numbers(line.model.profile):
        hashes = line.results[:, columns_of(line.model.profile, name).measured].hash_rows()
        results = _results(line.results.with_columns(hashes.alias(_READING)), name, line.model)
        if results[_READING].unique_counts().to_numpy().max(initial=0) < _FEWEST_WAFERS:
            continue
        for of_gauge in results.partition_by(GAUGE):
            for found in _repeats(of_gauge, name, line):
                same = (each for each in alerts if each.values == found.values and agree(each, found))
                if known := next(same, None):
                    alerts.remove(known)
                alerts.append(_together(known, found) if known else found)
    return map(_described, alerts)


def _results(table: pl.DataFrame, name: str, model: CalibratedModel) -> pl.DataFrame:
    columns = columns_of(model.profile, name)
    gauge = gauge_of(gauge_column(model.profile, name))
    return table.select("lot", LOT_TIME, RESULT_RUN, _READING, gauge, *columns.measured).filter(
        columns.is_measured
    )


def _repeats(results: pl.DataFrame, name: str, line: LineEvidence) -> Iterator[Alert]:
    """Of one gauge and one measurement."""
    profile = line.model.profile
    columns = columns_of(profile, name)
    past = line.model.saved.unseen(["time", *columns.measured]).filter(columns.is_measured)
    in_training = past.sort("time", maintain_order=True)[:, columns.measured].hash_rows()
    readings = results[_READING]
    values, counts = np.unique(readings.to_numpy(), return_counts=True)
    for value in values[counts >= _FEWEST_WAFERS]:
        row = results.filter(readings == value)[:, columns.measured].row(0, named=True)
        is_same = pl.all_horizontal(
            pl.col(site).is_null() | pl.col(site).eq_missing(row[site]) for site in row
        )
        places = _too_often(readings, np.flatnonzero(results.select(is_same).to_series()), in_training)
        stuck = results[places, :]
        later = _later(results, places)
        if stuck["lot"].n_unique() < _FEWEST_LOTS or (later.height and line.run not in stuck[RESULT_RUN]):
            continue
        gauge = stuck[GAUGE][0]
        reading = dict(zip(profile.targets(name), row.values(), strict=True))
        yield Alert(
            "stuck_gauge",
            subjects=[name],
            column=(gauge and profile.columns.gauge) or "",
            values=[gauge] if gauge else [],
            lots=lots_of(stuck),
            since=stuck[LOT_TIME][0],
            until=later[LOT_TIME][0] if later.height else None,
            last_wafer=stuck[LOT_TIME][-1],
            reading={site: each for site, each in reading.items() if each is not None},
        )


def _too_often(readings: pl.Series, places: Ints, in_training: pl.Series) -> Ints:
    """Of the places of one value, those at which it repeats beyond chance.

    A gauge that rounds repeats itself too, as training shows or else the other readings around these.
    """
    around = np.arange(max(places[0] - _AROUND, 0), min(places[-1] + _AROUND, len(readings)))
    chance = max(_chance_of_repeat(in_training), _chance_of_repeat(readings[np.setdiff1d(around, places)]))
    longest = int(in_training.rle().struct["len"].to_numpy().max(initial=1))
    fewest = max(_FEWEST_WAFERS, _LONGER * longest, 1 + math.ceil(math.log(_BY_CHANCE, chance)))
    for repeats in (2 * fewest, fewest):  # more of them may lie further apart
        most_ways = math.log(_BY_CHANCE) - (repeats - 1) * math.log(chance)
        most = min(_MOST_SPREAD * repeats, len(readings))
        among = repeats
        while among < most and math.log(math.comb(among, repeats - 1)) <= most_ways:
            among += 1
        starts = np.flatnonzero(places[repeats - 1 :] - places[: 1 - repeats] < among)
        if starts.size:
            return places[starts[0] : starts[-1] + repeats]
    return places[:0]


def _chance_of_repeat(readings: pl.Series) -> float:
    """That a reading is the commonest one; next to none if no two are alike."""
    again = int(readings.unique_counts().to_numpy().max(initial=1)) - 1
    return max(again / (len(readings) + 1), _BY_CHANCE**0.5)


def _later(results: pl.DataFrame, stuck: Ints) -> pl.DataFrame:
    """The results after the last stuck one, if their lots are too many for it to come again in its turn."""
    lot = results["lot"].rle_id().to_numpy().astype(np.intp)
    later = results.slice(stuck[-1] + 1) if stuck.size else results
    longest_turn = np.diff(lot[stuck]).max(initial=1)
    return later if later["lot"].n_unique() >= _FEWEST_LOTS * longest_turn else later.clear()


def _together(one: Alert, other: Alert) -> Alert:
    return replace(
        one,
        subjects=list(dict.fromkeys([*one.subjects, *other.subjects])),
        lots=list(dict.fromkeys([*one.lots, *other.lots])),
        reading=one.reading | other.reading,
        since=min(filter(None, [one.since, other.since])),
        until=max(one.until, other.until) if one.until and other.until else None,
        last_wafer=max(filter(None, [one.last_wafer, other.last_wafer])),
    )


def _described(alert: Alert) -> Alert:
    site, value = next(iter(alert.reading.items()))
    text = (
        f"{f'On {alert.place}, the' if alert.column else 'The'} very same {some(alert.subjects)} was read "
        f"again and again, such as {value:g} for {site}, in {counted(len(alert.lots), 'lot')} from "
        f"{alert.lots[0]} on. The gauge seems to be stuck, so those readings clear no wafer."
    )
    return replace(alert, text=text)
