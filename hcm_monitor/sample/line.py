"""A simulated 300 mm double-side polishing line whose true noise level is known."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

Sensors = dict[str, NDArray[np.float64]]

PROFILE = Path(__file__).with_name("profile.yaml")
SLOTS, LOTS_PER_DAY = 25, 20
START = datetime(2026, 3, 1)
TOOLS, PRODUCTS = np.array(["DSP-1", "DSP-2", "DSP-3", "DSP-4"]), np.array(["P1", "P2"])
_RING = np.array([[1, 0], [0, 1], [-1, 0], [0, -1]])
SITES = np.vstack([[0, 0], 70 * _RING, 140 * _RING, 99 * (_RING + np.roll(_RING, 1, axis=0))])  # mm
SITE_NAMES = [f"thk_{i:02}" for i in range(1, len(SITES) + 1)]
LOT_SHARE_OF_NOISE = 0.1  # variance that a lot's wafers share and that no sensor explains

# sensor: (set point, standard deviation, share of the variance that is between lots)
_SET_POINTS = {
    "dsp_pressure": (12.0, 0.5, 0.5),
    "dsp_upper_speed": (18.0, 0.6, 0.5),
    "dsp_lower_speed": (32.0, 0.8, 0.5),
    "dsp_slurry_flow": (5.0, 0.25, 0.4),
    "dsp_slurry_temp": (24.0, 0.7, 0.6),
    "dsp_slurry_ph": (10.8, 0.1, 0.7),
    "dsp_polish_time": (1800.0, 25.0, 0.4),
    "dsp_vibration": (1.0, 0.15, 0.3),
    "dsp_dresser_load": (80.0, 3.0, 0.6),
    "dsp_rinse_flow": (9.0, 0.3, 0.2),
    "dsp_exhaust": (120.0, 4.0, 0.3),
    "dsp_room_humidity": (45.0, 1.5, 0.8),
    "incoming_thickness": (795.0, 0.6, 0.4),
    "incoming_bow": (0.0, 3.0, 0.4),
}
_GAPPY = ("dsp_slurry_ph", "dsp_exhaust", "dsp_room_humidity", "dsp_platen_temp")
_MOTOR_NOISE = 0.08

# The faults that can be planted in a lot, by the sensor that shows them.
EXCURSIONS = ("dsp_coolant_setpoint", "dsp_motor_current", "dsp_slurry_flow", "dsp_slurry_temp")


@dataclass(frozen=True)
class Line:
    """`logs` is what a fab would see.

    `truth` has the same rows: every wafer's geometry, the best possible prediction `best_C` of each
    column, the true standard deviation `noise_M` of each measurement, and the planted `excursion`.
    """

    logs: pl.DataFrame
    truth: pl.DataFrame


def simulate(
    lots: int,
    seed: int = 0,
    *,
    first_lot: int = 0,
    measured: float = 0.8,
    excursions: Mapping[int, str] | None = None,
) -> Line:
    """Run `lots` lots. `excursions` maps a lot's position to one of EXCURSIONS."""
    rng = np.random.default_rng([seed, first_lot])
    lot = np.repeat(np.arange(lots), SLOTS)
    number, slot = lot + first_lot, np.tile(np.arange(SLOTS), lots)
    tool, product = number % len(TOOLS), (rng.random(lots) < 0.4).astype(int)[lot]
    planted = np.array([(excursions or {}).get(i, "") for i in range(lots)])[lot]
    sensors = _sensors(rng, lot, number, tool, planted)
    truth = _geometry(rng, lot, sensors, tool, product)
    seconds = (number * SLOTS + slot) * 86400 / (LOTS_PER_DAY * SLOTS)
    ids = {
        "lot_id": [f"L{n + 1:05}" for n in number],
        "wafer_id": [f"{s + 1:02}" for s in slot],
        "processed_at": np.datetime64(START, "us") + seconds.astype("timedelta64[s]"),
        "tool": TOOLS[tool],
        "product": PRODUCTS[product],
    }
    logs = pl.DataFrame(ids | _as_logged(rng, sensors, truth, measured), nan_to_null=True)
    return Line(logs, pl.DataFrame(ids | truth | {"excursion": planted}))


def _by_lot(rng: np.random.Generator, lot: NDArray[np.intp], share: float) -> NDArray[np.float64]:
    """Standard normal values, with `share` of their variance common to a lot."""
    common = rng.normal(size=lot[-1] + 1)[lot]
    return np.asarray(np.sqrt(share) * common + np.sqrt(1 - share) * rng.normal(size=len(lot)))


def _z(sensors: Sensors, name: str) -> NDArray[np.float64]:
    centre, spread, _ = _SET_POINTS[name]
    return (sensors[name] - centre) / spread


def _sensors(
    rng: np.random.Generator,
    lot: NDArray[np.intp],
    number: NDArray[np.intp],
    tool: NDArray[np.intp],
    planted: NDArray[np.str_],
) -> Sensors:
    s = {name: at + sd * _by_lot(rng, lot, share) for name, (at, sd, share) in _SET_POINTS.items()}
    s["dsp_slurry_flow"] -= 2.0 * (planted == "dsp_slurry_flow")
    s["dsp_slurry_temp"] += 6.0 * (planted == "dsp_slurry_temp")
    s["dsp_coolant_setpoint"] = 14.62 + 1.5 * (planted == "dsp_coolant_setpoint")
    pad_life = (number // len(TOOLS) + 3 * tool) % 11  # in lots: every pad lasts eleven
    s["dsp_pad_hours"] = 12.5 * pad_life + 0.5 * (np.arange(len(lot)) % SLOTS)
    load = 0.8 * _z(s, "dsp_pressure") + 0.6 * _z(s, "dsp_lower_speed")
    # A slipping carrier pulls the current towards its usual value: in range, but wrong for the load.
    slip = -8 * _MOTOR_NOISE * np.sign(load) * (planted == "dsp_motor_current")
    s["dsp_motor_current"] = 40 + 0.4 * tool + 1.2 * load + rng.normal(0, _MOTOR_NOISE, len(lot)) + slip
    s["dsp_platen_temp"] = 29 + 0.5 * load + 0.4 * _z(s, "dsp_slurry_temp") + rng.normal(0, 0.25, len(lot))
    return s


def _geometry(
    rng: np.random.Generator,
    lot: NDArray[np.intp],
    s: Sensors,
    tool: NDArray[np.intp],
    product: NDArray[np.intp],
) -> Sensors:
    z = {name.removeprefix("dsp_"): _z(s, name) for name in _SET_POINTS}
    wear = s["dsp_pad_hours"] / 137.5
    rate = 0.3 * z["pressure"] + 0.15 * z["lower_speed"] + 0.2 * np.tanh(z["slurry_flow"])
    removal = rate * (1.2 - 0.5 * wear) + 0.2 * z["polish_time"] + 0.08 * z["slurry_temp"] - 0.6 * wear**2
    level = 774.8 + 0.35 * z["incoming_thickness"] - removal + np.array([0, 0.15, -0.1, 0.05])[tool]
    dish = 0.5 * wear - 0.1 * z["slurry_flow"] + 0.06 * z["pressure"] * z["slurry_temp"] + 0.1 * product
    wedge = 0.07 * (z["upper_speed"] - z["lower_speed"]) + np.array([0.05, -0.08, 0, 0.1])[tool]
    radius2, across = ((SITES / 150) ** 2).sum(1), SITES[:, 0] / 150
    best = level[:, None] - dish[:, None] * (radius2 - 0.5) + wedge[:, None] * across
    noise = 0.09 * np.exp(0.35 * z["vibration"] + 0.7 * wear**2)

    common = _by_lot(rng, lot, LOT_SHARE_OF_NOISE / 0.4)[:, None]
    sites = best + noise[:, None] * (np.sqrt(0.4) * common + np.sqrt(0.6) * rng.normal(size=best.shape))
    ranges = np.array(
        [
            np.ptp(best + noise[:, None] * np.sqrt(0.6) * rng.normal(size=best.shape), axis=1)
            for _ in range(64)
        ]
    )
    bow = 0.7 * s["incoming_bow"] + 1.2 * np.tanh(z["upper_speed"]) + 0.6 * z["slurry_temp"] + 2 * product
    warp = 12 + 0.8 * np.hypot(bow, 2) + 1.5 * wear + 0.5 * z["pressure"]
    scalars = {
        "bow": (bow, 0.6 * np.exp(0.3 * z["vibration"] + 0.3 * z["slurry_temp"].clip(-4, 4))),
        "warp": (warp, 0.7 * np.exp(0.3 * z["vibration"] + 0.9 * wear)),
    }

    truth = {"noise_thickness": noise, "ttv": np.ptp(sites, axis=1)}
    truth |= {"best_ttv": ranges.mean(0), "noise_ttv": ranges.std(0, ddof=1)}
    for i, name in enumerate(SITE_NAMES):
        truth |= {name: sites[:, i], f"best_{name}": best[:, i]}
    for name, (mean, sd) in scalars.items():
        value = mean + sd * _by_lot(rng, lot, LOT_SHARE_OF_NOISE)
        truth |= {name: value, f"best_{name}": mean, f"noise_{name}": sd}
    return truth


def _as_logged(rng: np.random.Generator, sensors: Sensors, truth: Sensors, measured: float) -> Sensors:
    """Round, and add the gaps, sentinels and unmeasured wafers of a real log."""
    n = len(truth["bow"])
    logged = {name: value.round(3) for name, value in sensors.items()}
    for name in _GAPPY:
        logged[name][rng.random(n) < 0.015] = np.nan
        logged[name][rng.random(n) < 0.005] = -999
    skipped = rng.random(n) >= measured
    for name in [*SITE_NAMES, "bow", "warp"]:
        logged[name] = np.where(skipped | (rng.random(n) < 0.004), np.nan, truth[name].round(3))
    return logged


def write_sample(folder: Path) -> None:
    """Write the sample: twelve days of history, the night after, and the profile."""
    faults = dict(zip((5, 14, 23, 31), EXCURSIONS, strict=True))
    parts = {
        "history": simulate(240),
        "night": simulate(40, first_lot=240, measured=0.2, excursions=faults),
    }
    for name, line in parts.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        line.logs.write_parquet(folder / name / "simulated.parquet")
    (folder / "profile.yaml").write_bytes(PROFILE.read_bytes())
