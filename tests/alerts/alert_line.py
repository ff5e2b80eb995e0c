"""The sample's line with four wafers a lot and two gauges, and a fab that can run on any schedule."""

import itertools
from datetime import timedelta
from functools import cache

import polars as pl
from lines import IDS, TARGETS, quick_profile
from nights import Fab

import hcm_monitor
from hcm_monitor.sample.line import LOTS_PER_DAY, SITE_NAMES, START, Event, in_logs, simulate

PAST_DAYS = 5  # of training; day 0 is the next
EDGE = tuple(SITE_NAMES[5:])
NUMBER = pl.col("lot_id").str.tail(5).cast(int)
GAUGE = pl.format("G{}", 1 + (NUMBER // 4 + NUMBER) % 2)  # they take turns on every tool
ON_TOOL = pl.col("tool") == "DSP-1"
IS_SAMPLED = pl.col("wafer_id").is_in(["01", "02"])


def on(day):
    return START + timedelta(PAST_DAYS + day)


def moved(columns, size, since, until=1000):
    """The wafers of DSP-1, between these days."""
    place = ("tool", "DSP-1")
    return Event(
        what="wafers move", columns=columns, size=size, where=place, since=on(since), until=on(until)
    )


def days(numbers, *events, wafers=4):
    """Logs with every result. DSP-1 runs each day's first lot, and every fourth after it."""
    table = pl.concat(_day(number) for number in numbers).filter(pl.col("wafer_id").cast(int) <= wafers)
    return in_logs(table, events)


@cache
def _day(number):
    first_lot = LOTS_PER_DAY * (PAST_DAYS + number)
    return simulate(LOTS_PER_DAY, seed=4, first_lot=first_lot, measured=1).logs.with_columns(gauge=GAUGE)


def lots_of(table):
    return set(table["lot_id"])


def stuck(table, gauge):
    """That gauge gives a warp which is usual on this line, whatever the wafer."""
    return table.with_columns(warp=pl.when(gauge=gauge).then(15.5).otherwise("warp"))


def profile():
    plain = quick_profile(only=["thickness", "bow", "warp"], steps=400)
    plain["columns"]["gauge"] = "gauge"
    plain["calibration"]["percentile"] = 98  # so that few healthy lots are flagged
    return plain


@cache
def trained(root):
    folder = root / "model_of_alerts"
    hcm_monitor.train(days(range(-PAST_DAYS, 0), wafers=12), profile=profile(), model=folder)
    return folder


class WatchedFab(Fab):
    """Keeps the last word on each lot, as someone who reads every run would."""

    def __init__(self, root, model):
        super().__init__(root, model)
        self.history = root / "history"
        self.files = itertools.count()
        self.verdicts = {}

    def log(self, table):
        self.put(f"logs/{next(self.files)}", table.drop("gauge", *TARGETS))

    def measure(self, table, columns=TARGETS):
        if table.height:
            self.put(f"metrology/{next(self.files)}", table.select(*IDS, "gauge", *columns))

    def score(self, out=None, **options):
        result = super().score(out, **options)
        self.verdicts |= {row["lot"]: row for row in result.lots().iter_rows(named=True)}
        return result

    def run(self, table, measured=IS_SAMPLED, **options):
        self.log(table)
        self.measure(table.filter(measured))
        return self.score(**options)

    def answer(self, incident, judgement):
        hcm_monitor.ack(incident.id, history=self.history, as_=judgement)

    def incidents(self, kind):
        """Ended ones too."""
        return [each for each in hcm_monitor.incidents(history=self.history, all=True) if each.kind == kind]

    def lots_to(self, action):
        return {lot for lot, row in self.verdicts.items() if row["action"] == action}

    def lots_with(self, reason):
        return {lot for lot, row in self.verdicts.items() if reason in row["reasons"]}


def spots(result, kind):
    return [spot for spot in result.record.blind_spots if spot.kind == kind]


def open_gaps(result):
    return {each.id for each in result.record.incidents if (each.kind, each.state) == ("data_gap", "open")}
