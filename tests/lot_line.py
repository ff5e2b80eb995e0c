"""A fab with short lots, whose logs, results and decisions a test deals out one at a time."""

import itertools
from datetime import timedelta
from functools import cache

import polars as pl
from lines import IDS, TARGETS, quick_profile, run
from nights import Fab

import hcm_monitor
from hcm_monitor.sample.line import simulate

WAFERS = 5  # in a lot
FAILING_WARP = 45.0  # against the limit of 30
WILD_WARP = 9999.0  # fails too, and as an outlier moves no other wafer's prediction
TIME = pl.col("processed_at")


@cache
def healthy():
    """Lots from L00061 on, with every result. They follow those that the tests' model was trained on."""
    table = simulate(60, seed=1, first_lot=60, measured=1).logs
    return table.filter(pl.col("wafer_id").cast(int) <= WAFERS)


def lots_numbered(*numbers):
    return healthy().filter(pl.col("lot_id").is_in([name(number) for number in numbers]))


def name(number):
    return f"L{61 + number:05}"


def wafer(number, slot):
    return lots_numbered(number).slice(slot - 1, 1)


def later(table, **delay):
    return table.with_columns(TIME + timedelta(**delay))


def settings(warp=30, **sections):
    """With no doubt about a healthy lot."""
    profile = quick_profile()
    profile["measurements"]["warp"]["spec"] = {"upper": warp}
    for measurement in profile["measurements"].values():
        measurement["tolerance"] = 100
    return profile | {key: profile.get(key, {}) | values for key, values in sections.items()}


class Line(Fab):
    def __init__(self, root, model):
        super().__init__(root, model)
        self.history = root / "history"
        self.files = itertools.count()

    def calibrate(self, profile, **options):
        return hcm_monitor.calibrate(model=self.model, profile=profile, **options)

    def log(self, table):
        self.put(f"logs/{next(self.files):04}", table.drop(TARGETS))

    def measure(self, table, columns=TARGETS, **values):
        self.put(f"metrology/{next(self.files):04}", table.with_columns(**values).select(*IDS, *columns))

    def fail(self, number, slot=2):
        """A night that brings this lot, with one wafer measured out of spec."""
        self.log(lots_numbered(number))
        self.measure(wafer(number, slot), warp=FAILING_WARP)
        return self.score()

    def open_lots(self):
        return {lot.lot: lot for lot in hcm_monitor.lots(history=self.history)}

    def actions(self):
        return {lot: each.action for lot, each in self.open_lots().items()}

    def entries(self, *kinds):
        return [entry for entry in hcm_monitor.log(history=self.history) if entry.kind in kinds]

    def command(self, *words):
        return run(*words, "--history", self.history)

    def decide(self, verb, *ids, note="checked", by="ana"):
        return getattr(hcm_monitor, verb)(ids, history=self.history, note=note, by=by)
