"""A gauge that gives one reading again and again. That need not shift the mean, and proves nothing."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from hcm_monitor.alerts.faults.evidence import GAUGE, LineEvidence, gauge_of
from hcm_monitor.alerts.life import AlertLog
from hcm_monitor.alerts.lot_means import LOT_TIME, lots_of
from hcm_monitor.alerts.records import Alert
from hcm_monitor.calibration.record import CalibratedModel
from hcm_monitor.table.columns import RESULT_RUN, columns_of, gauge_column
from hcm_monitor.table.kinds import gauged_numbers
from hcm_monitor.wording import counted

KINDS = ("stuck_gauge",)
_FEWEST_WAFERS = 6
_BY_CHANCE = 1e-8  # for each result
_LONGER = 2  # times the longest run of like readings in training
_MOST_SPREAD = 3  # results for each repeat, as when a gauge that is not named takes turns with others


@dataclass(frozen=True)
class _Limit:
    """So many like readings among so many successive results are no chance."""

    repeats: int
    among: int


def follow(log: AlertLog, line: LineEvidence) -> None:
    """A shift that such readings seemed to end, before they could be told from real ones, goes on."""

    def is_over(alert: Alert) -> bool:
        names = set(alert.subjects) & set(line.model.profile.measurements)
        results = (_results(line.results, name, line.model) for name in names)
        later = (each.filter(pl.col(LOT_TIME) > alert.last_wafer) for each in results)
        return all(set(alert.values) <= set(each[GAUGE]) and each.height for each in later)

    log.follow(KINDS, stuck_readings(line.results, line.model, line.run), is_over)
    for stuck in (alert for alert in log.of_kind(*KINDS) if alert.opened_run == log.run):
        for shift in log.of_kind("process_shift", "gauge_shift"):
            if shift.in_results and shift.until and stuck.since and shift.until >= stuck.since:
                log.put(replace(shift, until=None, ended_run=None))


def stuck_readings(results: pl.DataFrame, model: CalibratedModel, run: int) -> Iterator[Alert]:
    """Those that go on, or that came in this run. `results` is as in `LineEvidence`."""
    for name in gauged_numbers(model.profile):
        measured = _results(results, name, model)
        counts = np.unique(measured["(reading)"].to_numpy(), return_counts=True)[1]
        if counts.max(initial=0) >= _FEWEST_WAFERS:
            limit = _limit(model, name)
            for of_gauge in measured.partition_by(GAUGE):
                yield from _repeats(of_gauge, limit, name, model, run)


def _results(table: pl.DataFrame, name: str, model: CalibratedModel) -> pl.DataFrame:
    columns = columns_of(model.profile, name)
    gauge = gauge_of(gauge_column(model.profile, name))
    measured = table.select("lot", LOT_TIME, RESULT_RUN, gauge, *columns.measured).filter(columns.is_measured)
    return measured.hstack([measured[:, columns.measured].hash_rows().alias("(reading)")])


def _limit(model: CalibratedModel, name: str) -> _Limit:
    """A gauge that rounds repeats itself, and so does a result that stands for several wafers."""
    columns = columns_of(model.profile, name)
    past = model.saved.unseen(["time", *columns.measured]).filter(columns.is_measured)
    readings = past.sort("time", maintain_order=True)[:, columns.measured].hash_rows()
    commonest = (readings.unique_counts().to_numpy().max(initial=0) + 1) / (len(readings) + 2)
    longest = readings.rle().struct["len"].to_numpy().max(initial=1)
    repeats = max(_FEWEST_WAFERS, _LONGER * int(longest), 1 + math.ceil(math.log(_BY_CHANCE, commonest)))
    among = repeats
    most_ways = math.log(_BY_CHANCE) - (repeats - 1) * math.log(commonest)
    while among < _MOST_SPREAD * repeats and math.log(math.comb(among, repeats - 1)) <= most_ways:
        among += 1
    return _Limit(repeats, among)


def _repeats(
    results: pl.DataFrame, limit: _Limit, name: str, model: CalibratedModel, run: int
) -> Iterator[Alert]:
    """Of one gauge and one measurement."""
    readings = results["(reading)"].to_numpy()
    values, counts = np.unique(readings, return_counts=True)
    for value in values[counts >= limit.repeats]:
        places = np.flatnonzero(readings == value)
        spans = places[limit.repeats - 1 :] - places[: 1 - limit.repeats] + 1
        starts = np.flatnonzero(spans <= limit.among)
        if not starts.size:
            continue
        if limit.among < _MOST_SPREAD * limit.repeats:  # the gauge rounds, so it may give this by chance too
            places = places[starts[0] : starts[-1] + limit.repeats]
        stuck = results[places, :]
        later = results.slice(places[-1] + 1)
        has_ended = later.height >= limit.among
        if stuck["lot"].n_unique() < 2 or (has_ended and run not in stuck[RESULT_RUN]):
            continue
        gauge = stuck[GAUGE][0]
        column = model.profile.columns.gauge if gauge else None
        sites = zip(model.profile.targets(name), columns_of(model.profile, name).measured, strict=True)
        text = (
            f"{f'{column} {gauge}' if gauge else 'A gauge'} gave the very same {name} for "
            f"{counted(stuck.height, 'wafer')} of {counted(stuck['lot'].n_unique(), 'lot')}. "
            "It seems to be stuck, so those readings clear no wafer."
        )
        yield Alert(
            "stuck_gauge",
            text[0].upper() + text[1:],
            subjects=[name],
            column=column or "",
            values=[gauge] if gauge else [],
            lots=lots_of(stuck),
            since=stuck[LOT_TIME][0],
            until=later[LOT_TIME][0] if has_ended else None,
            last_wafer=stuck[LOT_TIME][-1],
            reading={site: stuck[ours][0] for site, ours in sites if stuck[ours][0] is not None},
        )
