"""Two simulated lines for `incidents.py` and `retraining.py`, and the events that befall them."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import yaml

from hcm_monitor.sample import line
from hcm_monitor.sample.line import Event, in_logs, in_truth

IDS = ["lot_id", "wafer_id"]
START = datetime(2026, 3, 1)


@dataclass(frozen=True)
class Plant:
    """`run` gives the true sensors and geometry for so many days, a seed, and shifts in the settings.

    Beside each site S it has `best_S`, the best prediction that the logs allow.
    """

    run: Callable
    profile: dict
    training_days: int
    values: dict[str, list[str]]  # by context column, and of `gauge`
    parts: list[tuple[str, ...]]  # sites that may move together
    sensors: list[str]
    lots_measured: float
    wafers_measured: int

    @property
    def sites(self):
        return [site for each in self.profile["measurements"].values() for site in each.get("columns", [])]

    def measurement_of(self, site):
        return next(
            name for name, each in self.profile["measurements"].items() if site in each.get("columns", [])
        )

    def live(self, days, seed, events, new_product_from=None):
        """The logs, the results, and the truth."""
        table = self.run(days, seed, {})
        moved = [event for event in events if event.what == "setting moves"]
        settings = {}
        for event in moved:
            (name,) = event.columns
            settings[name] = settings.get(name, 0) + table.select(event.shift).to_series().to_numpy()
        table = self.run(days, seed, settings) if moved else table

        rng = np.random.default_rng([seed, 1])
        lot = table["lot_id"].rank("dense").to_numpy() - 1
        if new_product_from:
            is_new = pl.Series(rng.random(lot.max() + 1)[lot] < 0.12)
            is_new = is_new & (pl.col("processed_at").min().over("lot_id") >= new_product_from)
            table = table.with_columns(
                pl.when(is_new).then(pl.lit("new")).otherwise("product").alias("product"),
                *(pl.col(site) + 0.3 * table[site].std() * is_new for site in self.parts[0]),
            )
        rng = np.random.default_rng([seed, 2])
        turn = pl.Series(rng.random(table.height))
        place = table.with_columns(turn=turn).select(pl.col("turn").rank().over("lot_id")).to_series()
        is_lot_measured = pl.Series(rng.random(lot.max() + 1)[lot] < self.lots_measured)
        is_measured = (place <= self.wafers_measured) & is_lot_measured
        seen = in_logs(table, events).drop("^best_.*$")
        truth = in_truth(table, events).with_columns(gauge=pl.when(is_measured).then("gauge"))
        return seen.drop(*self.sites, "gauge"), seen.filter(is_measured), truth


def _polishing(days, seed, settings):
    lots = days * line.LOTS_PER_DAY
    found = line.simulate(lots, seed, measured=1, settings=settings)
    rng = np.random.default_rng([seed, 3])
    table = found.logs.with_columns(pl.col("^dsp_.*$").replace(-999, None))
    return table.with_columns(
        *found.truth.select(*line.SITE_NAMES, "bow", "warp"),
        *found.truth.select(f"best_{site}" for site in POLISHING.sites),
        saw=rng.choice(POLISHING.values["saw"], lots).repeat(line.SLOTS),
        gauge=rng.choice(POLISHING.values["gauge"], lots).repeat(line.SLOTS),
    )


def _polishing_profile():
    """The sample's, with saws and gauges, and with specs that few healthy wafers come near."""
    profile = yaml.safe_load(line.PROFILE.read_text(encoding="utf-8"))
    profile["columns"] |= {"context": ["tool", "product", "saw"], "gauge": "gauge"}
    found = profile["measurements"]
    del found["roll_off"], found["thickness"]["zones"]["edge"]["spec"], found["thickness"]["tolerance"]
    found["thickness"] |= {"columns": line.SITE_NAMES, "spec": {"lower": 772.7, "upper": 777.3}}
    found["ttv"]["spec"] = {"upper": 1.9}
    return profile


POLISHING = Plant(
    run=_polishing,
    profile=_polishing_profile(),
    training_days=12,
    values={
        "tool": list(line.TOOLS),
        "product": list(line.PRODUCTS),
        "saw": ["S1", "S2", "S3"],
        "gauge": ["G1", "G2"],
    },
    parts=[tuple(line.SITE_NAMES), tuple(line.SITE_NAMES[5:]), ("bow",), ("warp",)],
    sensors=list(line.SET_POINTS),
    lots_measured=0.6,
    wafers_measured=3,
)

_ETCH_SITES = [f"depth_{site}" for site in range(9)]
_ETCH_SENSORS = [f"x_{number:02}" for number in range(24)]


def _wandering(rng, lots, columns, memory):
    """Standard normal, with a memory of so many lots."""
    kept = np.exp(-1 / memory)
    values = rng.normal(size=(lots, columns))
    for lot in range(1, lots):
        values[lot] = kept * values[lot - 1] + np.sqrt(1 - kept**2) * values[lot]
    return values


def _etching(days, seed, settings):
    """Unlike the sample: few lots, busy and idle chambers, products and gauges that favour some of them,
    inputs and results that wander, heavy tails, and a bad lot now and then."""
    rng = np.random.default_rng([seed, 4])
    lots = 10 * days
    lot = np.arange(lots).repeat(12)
    chamber = rng.choice(5, lots, p=[0.3, 0.25, 0.2, 0.15, 0.1])
    product = np.where(rng.random(lots) < 0.5, chamber % 3, rng.integers(3, size=lots))
    gauge = np.where(rng.random(lots) < 0.5, chamber % 2, rng.integers(2, size=lots))
    x = 0.45 * _wandering(rng, lots, 24, 40)[lot] + 0.55 * rng.normal(size=(lots, 24))[lot]
    x += 0.7 * rng.normal(size=x.shape)
    x += np.column_stack([settings.get(name, np.zeros(len(lot))) for name in _ETCH_SENSORS])
    x[:, 20:] = 0.9 * x[:, :4] + 0.45 * x[:, 20:]
    bowl = np.linspace(-1, 1, 9) ** 2
    level = (
        1.5 * x[:, 0] + x[:, 1] + np.sin(x[:, 2]) + 0.4 * x[:, 3] * x[:, 4] + (chamber + 3 * product)[lot] / 2
    )
    luck = 0.35 * _wandering(rng, lots, 1, 30)[:, 0] + 0.35 * rng.normal(size=lots)
    luck += (rng.random(lots) < 0.01) * rng.normal(0, 4, lots)
    noise = 0.4 * rng.standard_t(4, (len(lot), 1)) + 0.4 * rng.standard_t(4, (len(lot), 9))
    best = 200 + level[:, None] + np.outer(0.8 * x[:, 5], bowl)
    depth = best + luck[lot, None] + noise
    slot = np.tile(np.arange(12), lots)
    ids = {
        "lot_id": [f"E{number:05}" for number in lot],
        "wafer_id": slot.astype(str),
        "processed_at": np.datetime64(START, "us") + (144 * lot + 5 * slot).astype("timedelta64[m]"),
    }
    ways = {"tool": chamber, "product": product, "gauge": gauge}
    ids |= {name: np.array(ETCHING.values[name])[codes[lot]] for name, codes in ways.items()}
    names = [*_ETCH_SENSORS, *_ETCH_SITES, *(f"best_{site}" for site in _ETCH_SITES)]
    return pl.DataFrame(ids | dict(zip(names, np.hstack([x, depth, best]).T, strict=True)))


ETCHING = Plant(
    run=_etching,
    profile={
        "columns": {
            "lot": "lot_id",
            "wafer": "wafer_id",
            "time": "processed_at",
            "context": ["tool", "product"],
            "gauge": "gauge",
        },
        "inputs": ["x_*"],
        "measurements": {
            "depth": {"columns": _ETCH_SITES, "unit": "nm", "spec": {"lower": 192.5, "upper": 212}}
        },
    },
    training_days=30,
    values={"tool": list("ABCDE"), "product": ["R1", "R2", "R3"], "gauge": ["M1", "M2"]},
    parts=[tuple(_ETCH_SITES), tuple(_ETCH_SITES[:3])],
    sensors=_ETCH_SENSORS,
    lots_measured=0.8,
    wafers_measured=2,
)
PLANTS = {"polishing": POLISHING, "etching": ETCHING}

_HAPPENINGS = {
    "wafers move": 0.42,
    "gauge misreads": 0.2,
    "sensor misreads": 0.16,
    "setting moves": 0.14,
    "sensor goes blank": 0.08,
}


def draw_event(rng, plant, sigmas, day, *, what=None, where=None, lasts=True):
    """Of three to eight σ, which `sigmas` has by site and sensor. Some moves of wafers grow for days."""
    what = what or rng.choice(list(_HAPPENINGS), p=list(_HAPPENINGS.values()))
    is_of_sites = what in ("wafers move", "gauge misreads")
    columns = (
        plant.parts[rng.integers(len(plant.parts))] if is_of_sites else (str(rng.choice(plant.sensors)),)
    )
    others = [name for name in plant.values if name not in ("tool", "gauge")]
    column = "gauge" if what == "gauge misreads" else "tool"
    if what == "wafers move":
        column = rng.choice(["tool", str(rng.choice(others)), ""], p=[0.65, 0.25, 0.1])
    elif what != "gauge misreads" and rng.random() < 0.15:
        column = ""
    since = START + timedelta(days=day + rng.random())
    return Event(
        what=str(what),
        columns=columns,
        size=rng.choice([-1, 1]) * rng.uniform(3, 8) * sigmas[columns[0]],
        where=where or ((str(column), str(rng.choice(plant.values[column]))) if column else None),
        since=since,
        until=since + timedelta(days=rng.uniform(4, 14)) if lasts else datetime.max,
        grows_for=timedelta(days=4 * (lasts and what == "wafers move" and rng.random() < 0.2)),
    )
