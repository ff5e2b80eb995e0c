"""A gauge that gives one reading again and again. That need not shift the mean, and proves nothing."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from hcm_monitor.alerts.effects import AffectedWafers, shifted_measurements
from hcm_monitor.alerts.lifecycle import AlertLog, LineEvidence, agree
from hcm_monitor.alerts.lot_means import GAUGE, LOT_TIME, gauge_of, lots_of
from hcm_monitor.alerts.records import Alert
from hcm_monitor.stats import Ints
from hcm_monitor.table.columns import RESULT_RUN, columns_of, gauge_column, gauged_numbers
from hcm_monitor.wording import counted, some

KINDS = ("stuck_gauge",)
_READING = "(reading)"  # a hash of all its sites
_FEWEST_WAFERS = 6
_FEWEST_LOTS = 2  # one lot's like results may stand for the lot. So many others also end it
_BY_CHANCE = 1e-8  # for each result
_LONGER = 2  # times the longest run of like readings in training
_MOST_SPREAD = 12  # results for each repeat, as when a gauge that is not named takes turns with others
_AROUND = 30  # results, that show whether the gauge has begun to round


def follow(log: AlertLog, line: LineEvidence) -> None:
    """Keep one alert for all the measurements and sites at which a gauge is stuck."""

    def is_over(alert: Alert) -> bool:  # of one that is not found again, as when the model has learned it
        for name in set(alert.subjects) & set(line.profile.measurements):
            is_stuck = AffectedWafers(alert, line.results, line.profile).stuck(name)
            results = _results(name, pl.Series(is_stuck), line)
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
    """Undo the end or the start of a shift that its readings caused before they were known to be stuck."""
    profile = line.profile
    sound = line.effects(log).without_stuck_readings(line.results)
    for shift in log.of_kind("process_shift", "gauge_shift"):
        names = set(shifted_measurements(shift.in_results, profile)) & set(stuck.subjects)
        if not names or not shift.since or not stuck.since or shift.since == shift.until:
            continue
        wafers = AffectedWafers(shift, sound, profile)
        has_evidence = False
        for name in names:
            is_affected = wafers.read(name) if shift.kind == "gauge_shift" else wafers.during
            has_evidence |= bool((is_affected & ~wafers.lack_result(name)).any())
        if shift.since >= stuck.since and shift.answer is None and not has_evidence:
            log.put(replace(shift, until=shift.since))
        elif shift.until and shift.until >= stuck.since:
            log.put(replace(shift, until=None, ended_run=None))


def _alerts(line: LineEvidence) -> Iterator[Alert]:
    alerts: list[Alert] = []
    for name in gauged_numbers(line.profile):
        hashes = line.results[:, columns_of(line.profile, name).measured].hash_rows()
        results = _results(name, hashes, line)
        if results[_READING].unique_counts().to_numpy().max(initial=0) < _FEWEST_WAFERS:
            continue
        for of_gauge in results.partition_by(GAUGE):
            for found in _repeats(of_gauge, name, line):
                same = (each for each in alerts if each.values == found.values and agree(each, found))
                if known := next(same, None):
                    alerts.remove(known)
                alerts.append(_together(known, found) if known else found)
    return map(_described, alerts)


def _results(name: str, readings: pl.Series, line: LineEvidence) -> pl.DataFrame:
    columns = columns_of(line.profile, name)
    gauge = gauge_of(gauge_column(line.profile, name))
    results = line.results.select(
        "lot", LOT_TIME, RESULT_RUN, readings.alias(_READING), gauge, *columns.measured
    )
    return results.filter(columns.is_measured)


def _repeats(results: pl.DataFrame, name: str, line: LineEvidence) -> Iterator[Alert]:
    """Yield the stuck readings of one gauge and one measurement that go on, or came in this run."""
    readings = results[_READING]
    values, counts = np.unique(readings.to_numpy(), return_counts=True)
    repeated = values[counts >= _FEWEST_WAFERS]
    if not len(repeated):
        return
    profile = line.profile
    columns = columns_of(profile, name)
    past = line.model.saved.unseen(["time", *columns.measured]).filter(columns.is_measured)
    in_training = past.sort("time", maintain_order=True)[:, columns.measured].hash_rows()
    usual_chance = _chance_of_repeat(in_training)
    longest = int(in_training.rle().struct["len"].to_numpy().max(initial=1))
    for value in repeated:
        row = results.filter(readings == value)[:, columns.measured].row(0, named=True)
        by_site = (pl.col(site).is_null() | pl.col(site).eq_missing(row[site]) for site in row)
        is_same = results.select(pl.all_horizontal(by_site)).to_series()
        rows = _too_often(readings, np.flatnonzero(is_same), usual_chance, longest)
        if not len(rows):
            continue
        stuck = results[rows, :]
        later = _later(results, rows)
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


def _too_often(readings: pl.Series, rows: Ints, usual_chance: float, longest: int) -> Ints:
    """Of the rows that have one reading, keep those at which it repeats beyond chance.

    A gauge that rounds repeats itself too, as the other readings around these show, or else training:
    there a repeat had `usual_chance`, and the `longest` run of one reading had so many.
    """
    around = np.arange(max(rows[0] - _AROUND, 0), min(rows[-1] + _AROUND, len(readings)))
    chance = max(usual_chance, _chance_of_repeat(readings[np.setdiff1d(around, rows)]))
    fewest = max(_FEWEST_WAFERS, _LONGER * longest, 1 + math.ceil(math.log(_BY_CHANCE, chance)))
    for repeats in (2 * fewest, fewest):  # more of them may lie further apart
        most_ways = math.log(_BY_CHANCE) - (repeats - 1) * math.log(chance)
        most = min(_MOST_SPREAD * repeats, len(readings))
        among = repeats
        while among < most and math.log(math.comb(among, repeats - 1)) <= most_ways:
            among += 1
        starts = np.flatnonzero(rows[repeats - 1 :] - rows[: 1 - repeats] < among)
        if starts.size:
            return rows[starts[0] : starts[-1] + repeats]
    return rows[:0]


def _chance_of_repeat(readings: pl.Series) -> float:
    """Give the chance that a reading is the commonest one; next to none if no two are alike."""
    again = int(readings.unique_counts().to_numpy().max(initial=1)) - 1
    return max(again / (len(readings) + 1), _BY_CHANCE**0.5)


def _later(results: pl.DataFrame, stuck: Ints) -> pl.DataFrame:
    """Give the results after the last stuck one, if they are of too many lots for it to be just not due."""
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
    start = f"On {alert.place}, the" if alert.column else "The"
    text = (
        f"{start} very same {some(alert.subjects)} was read again and again, such as {value:g} for {site}, "
        f"in {counted(len(alert.lots), 'lot')} from {alert.lots[0]} on. "
        "The gauge seems to be stuck, so those readings clear no wafer."
    )
    return replace(alert, text=text)
