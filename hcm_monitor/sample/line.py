"""A simulated 300 mm double-side polishing line whose true noise level is known.

The coefficients in the formulas are invented, and chosen to give plausible geometry. A seed's wafers depend
on the order of the random draws.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Sensors = dict[str, Floats]  # each (wafers,)

PROFILE = Path(__file__).with_name("profile.yaml")
SLOTS = 25
LOTS_PER_DAY = 20
START = datetime(2026, 3, 1)
TOOLS = np.array(["DSP-1", "DSP-2", "DSP-3", "DSP-4"])
PRODUCTS = np.array(["P1", "P2"])
SHARE_OF_P2 = 0.4
SECONDS_PER_DAY = 86400

# The centre, a cross at 70 mm and at 140 mm, and the diagonals at 140 mm.
_CROSS = np.array([[1, 0], [0, 1], [-1, 0], [0, -1]])
_DIAGONALS = _CROSS + np.roll(_CROSS, 1, axis=0)
SITES = np.vstack([[0, 0], 70 * _CROSS, 140 * _CROSS, 99 * _DIAGONALS])  # (sites, 2), in mm
SITE_NAMES = [f"thk_{number:02}" for number in range(1, len(SITES) + 1)]
_RADIUS = 150  # mm

# Shares of the variance that no sensor explains.
LOT_SHARE_OF_NOISE = 0.1  # common to a lot's wafers
_WAFER_SHARE_OF_NOISE = 0.4  # of thickness: common to a wafer's sites, the lot's share included
_SITE_SHARE_OF_NOISE = 0.6
_TTV_DRAWS = 64  # the best prediction of a range has no formula, so it is simulated

_PAD_LIFE_LOTS = 11
_PAD_HOURS_PER_WAFER = 0.5
_PAD_HOURS_PER_LOT = _PAD_HOURS_PER_WAFER * SLOTS


@dataclass(frozen=True)
class SetPoint:
    value: float
    deviation: float
    lot_share: float  # of the variance


SET_POINTS = {
    "dsp_pressure": SetPoint(12.0, 0.5, 0.5),
    "dsp_upper_speed": SetPoint(18.0, 0.6, 0.5),
    "dsp_lower_speed": SetPoint(32.0, 0.8, 0.5),
    "dsp_slurry_flow": SetPoint(5.0, 0.25, 0.4),
    "dsp_slurry_temp": SetPoint(24.0, 0.7, 0.6),
    "dsp_slurry_ph": SetPoint(10.8, 0.1, 0.7),
    "dsp_polish_time": SetPoint(1800.0, 25.0, 0.4),
    "dsp_vibration": SetPoint(1.0, 0.15, 0.3),
    "dsp_dresser_load": SetPoint(80.0, 3.0, 0.6),
    "dsp_rinse_flow": SetPoint(9.0, 0.3, 0.2),
    "dsp_exhaust": SetPoint(120.0, 4.0, 0.3),
    "dsp_room_humidity": SetPoint(45.0, 1.5, 0.8),
    "incoming_thickness": SetPoint(795.0, 0.6, 0.4),
    "incoming_bow": SetPoint(0.0, 3.0, 0.4),
}
_MOTOR_NOISE = 0.08

# The flaws of a real log. Shares are of the readings.
DECIMALS = 3
_SENSORS_WITH_GAPS = ("dsp_slurry_ph", "dsp_exhaust", "dsp_room_humidity", "dsp_platen_temp")
_GAP_SHARE = 0.015
_SENTINEL = -999
_SENTINEL_SHARE = 0.005
_GAUGE_GAP_SHARE = 0.004

# The faults that can be planted in a lot, by the sensor that shows them.
EXCURSIONS = ("dsp_coolant_setpoint", "dsp_motor_current", "dsp_slurry_flow", "dsp_slurry_temp")


@dataclass(frozen=True)
class Line:
    """Simulated wafers. `logs` is what a fab would see.

    `truth` has the same rows: every wafer's geometry, the best possible prediction `best_C` of each
    column, the true standard deviation `noise_M` of each measurement, and the planted `excursion`.
    """

    logs: pl.DataFrame
    truth: pl.DataFrame


@dataclass(frozen=True)
class Schedule:
    """What is run, and where. Each field is (wafers,)."""

    lot: Ints  # from 0 in this simulation
    lot_number: Ints  # from 0 since START
    slot: Ints
    tool: Ints
    product: Ints
    excursion: NDArray[np.str_]  # empty for none


def write_sample(folder: Path) -> None:
    """Write the sample: twelve days of history, the night after, and the profile."""
    history_lots = 12 * LOTS_PER_DAY
    faulty_lots = (5, 14, 23, 31)
    faults = dict(zip(faulty_lots, EXCURSIONS, strict=True))
    night = simulate(40, first_lot=history_lots, measured=0.2, excursions=faults).logs

    # One tool starts to polish the edge too thin, and no sensor shows it.
    is_thin = (pl.col("tool") == "DSP-1") & (pl.col("processed_at") >= datetime(2026, 3, 14, 4))
    night = night.with_columns(pl.col(SITE_NAMES[5:]) - pl.when(is_thin).then(0.55).otherwise(0))

    for name, logs in {"history": simulate(history_lots).logs, "night": night}.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        logs.write_parquet(folder / name / "simulated.parquet")
    (folder / "profile.yaml").write_bytes(PROFILE.read_bytes())


def simulate(
    lots: int,
    seed: int = 0,
    *,
    first_lot: int = 0,
    measured: float = 0.8,
    excursions: Mapping[int, str] | None = None,
    settings: Sensors | None = None,
) -> Line:
    """Run `lots` lots. `excursions` maps a lot's position to one of EXCURSIONS.

    `settings` moves some of SET_POINTS, by an amount for each wafer.
    """
    rng = np.random.default_rng([seed, first_lot])
    schedule = _schedule(rng, lots, first_lot, excursions or {})
    sensors = draw_sensors(rng, schedule, settings)
    truth = draw_thickness(rng, schedule, sensors) | draw_bow_and_warp(rng, schedule, sensors)
    logged = _as_logged(rng, sensors, truth, measured)

    wafers_before = schedule.lot_number * SLOTS + schedule.slot
    seconds = wafers_before * SECONDS_PER_DAY / (LOTS_PER_DAY * SLOTS)
    ids = {
        "lot_id": [f"L{number + 1:05}" for number in schedule.lot_number],
        "wafer_id": [f"{slot + 1:02}" for slot in schedule.slot],
        "processed_at": np.datetime64(START, "us") + seconds.astype("timedelta64[s]"),
        "tool": TOOLS[schedule.tool],
        "product": PRODUCTS[schedule.product],
    }
    return Line(
        logs=pl.DataFrame(ids | logged, nan_to_null=True),
        truth=pl.DataFrame(ids | truth | {"excursion": schedule.excursion}),
    )


def _schedule(rng: np.random.Generator, lots: int, first_lot: int, excursions: Mapping[int, str]) -> Schedule:
    lot = np.repeat(np.arange(lots), SLOTS)
    lot_number = lot + first_lot
    product_by_lot = (rng.random(lots) < SHARE_OF_P2).astype(int)
    excursion_by_lot = np.array([excursions.get(position, "") for position in range(lots)])
    return Schedule(
        lot=lot,
        lot_number=lot_number,
        slot=np.tile(np.arange(SLOTS), lots),
        tool=lot_number % len(TOOLS),
        product=product_by_lot[lot],
        excursion=excursion_by_lot[lot],
    )


def normal_by_lot(rng: np.random.Generator, lot: Ints, lot_share: float) -> Floats:
    """Draw standard normal values, with `lot_share` of their variance common to a lot."""
    common = rng.normal(size=lot.max() + 1)[lot]
    own = rng.normal(size=len(lot))
    return np.asarray(np.sqrt(lot_share) * common + np.sqrt(1 - lot_share) * own)


def z_scores(sensors: Sensors) -> Sensors:
    """Give each sensor in standard deviations from its set point, by its name without `dsp_`."""
    return {
        name.removeprefix("dsp_"): (sensors[name] - set_point.value) / set_point.deviation
        for name, set_point in SET_POINTS.items()
    }


def pad_wear(sensors: Sensors) -> Floats:
    """Give the wear, from 0 for a new pad to 1 at the end of its life."""
    return sensors["dsp_pad_hours"] / (_PAD_LIFE_LOTS * _PAD_HOURS_PER_LOT)


def draw_sensors(rng: np.random.Generator, schedule: Schedule, settings: Sensors | None = None) -> Sensors:
    wafers = len(schedule.lot)
    sensors = {}
    for name, set_point in SET_POINTS.items():
        variation = normal_by_lot(rng, schedule.lot, set_point.lot_share)
        sensors[name] = set_point.value + set_point.deviation * variation + (settings or {}).get(name, 0)
    sensors["dsp_coolant_setpoint"] = np.full(wafers, 14.62)

    sensors["dsp_slurry_flow"][schedule.excursion == "dsp_slurry_flow"] -= 2.0
    sensors["dsp_slurry_temp"][schedule.excursion == "dsp_slurry_temp"] += 6.0
    sensors["dsp_coolant_setpoint"][schedule.excursion == "dsp_coolant_setpoint"] += 1.5

    lots_on_tool = schedule.lot_number // len(TOOLS)
    lots_on_pad = (lots_on_tool + 3 * schedule.tool) % _PAD_LIFE_LOTS  # the tools change pads in turn
    sensors["dsp_pad_hours"] = _PAD_HOURS_PER_LOT * lots_on_pad + _PAD_HOURS_PER_WAFER * schedule.slot

    z = z_scores(sensors)
    load = 0.8 * z["pressure"] + 0.6 * z["lower_speed"]
    current = 40 + 0.4 * schedule.tool + 1.2 * load + rng.normal(0, _MOTOR_NOISE, wafers)
    # A slipping carrier pulls the current towards its usual value: in range, but wrong for the load.
    slipping = schedule.excursion == "dsp_motor_current"
    current[slipping] -= 8 * _MOTOR_NOISE * np.sign(load[slipping])
    sensors["dsp_motor_current"] = current
    sensors["dsp_platen_temp"] = 29 + 0.5 * load + 0.4 * z["slurry_temp"] + rng.normal(0, 0.25, wafers)
    return sensors


def expected_thickness(schedule: Schedule, z: Sensors, wear: Floats) -> Floats:
    """Compute (wafers, sites), in µm: a level, a dish towards the edge, and a wedge along x."""
    level_of_tool = np.array([0, 0.15, -0.1, 0.05])[schedule.tool]
    wedge_of_tool = np.array([0.05, -0.08, 0, 0.1])[schedule.tool]
    rate = 0.3 * z["pressure"] + 0.15 * z["lower_speed"] + 0.2 * np.tanh(z["slurry_flow"])
    removal = rate * (1.2 - 0.5 * wear) + 0.2 * z["polish_time"] + 0.08 * z["slurry_temp"] - 0.6 * wear**2
    level = 774.8 + 0.35 * z["incoming_thickness"] - removal + level_of_tool
    dish = 0.5 * wear - 0.1 * z["slurry_flow"] + 0.06 * z["pressure"] * z["slurry_temp"]
    dish += 0.1 * schedule.product
    wedge = 0.07 * (z["upper_speed"] - z["lower_speed"]) + wedge_of_tool

    radius_squared = ((SITES / _RADIUS) ** 2).sum(axis=1)  # (sites,)
    x = SITES[:, 0] / _RADIUS
    return np.asarray(level[:, None] - dish[:, None] * (radius_squared - 0.5) + wedge[:, None] * x)


def draw_thickness(rng: np.random.Generator, schedule: Schedule, sensors: Sensors) -> Sensors:
    """Draw the truth about the sites and their range."""
    z = z_scores(sensors)
    wear = pad_wear(sensors)
    best = expected_thickness(schedule, z, wear)  # (wafers, sites)
    noise = 0.09 * np.exp(0.35 * z["vibration"] + 0.7 * wear**2)  # (wafers,)

    of_wafer = normal_by_lot(rng, schedule.lot, LOT_SHARE_OF_NOISE / _WAFER_SHARE_OF_NOISE)[:, None]
    of_site = rng.normal(size=best.shape)
    error = np.sqrt(_WAFER_SHARE_OF_NOISE) * of_wafer + np.sqrt(_SITE_SHARE_OF_NOISE) * of_site
    sites = best + noise[:, None] * error

    site_noise = noise[:, None] * np.sqrt(_SITE_SHARE_OF_NOISE)  # what a wafer's sites share leaves no range
    draws = (best + site_noise * rng.normal(size=best.shape) for _ in range(_TTV_DRAWS))
    ranges = np.array([np.ptp(draw, axis=1) for draw in draws])  # (draws, wafers)

    truth = {
        "noise_thickness": noise,
        "ttv": np.ptp(sites, axis=1),
        "best_ttv": ranges.mean(axis=0),
        "noise_ttv": ranges.std(axis=0, ddof=1),
    }
    for position, name in enumerate(SITE_NAMES):
        truth[name] = sites[:, position]
        truth[f"best_{name}"] = best[:, position]
    return truth


def draw_bow_and_warp(rng: np.random.Generator, schedule: Schedule, sensors: Sensors) -> Sensors:
    z = z_scores(sensors)
    wear = pad_wear(sensors)
    bow = 0.7 * sensors["incoming_bow"] + 1.2 * np.tanh(z["upper_speed"]) + 0.6 * z["slurry_temp"]
    bow += 2 * schedule.product
    warp = 12 + 0.8 * np.hypot(bow, 2) + 1.5 * wear + 0.5 * z["pressure"]
    bow_noise = 0.6 * np.exp(0.3 * z["vibration"] + 0.3 * z["slurry_temp"].clip(-4, 4))
    warp_noise = 0.7 * np.exp(0.3 * z["vibration"] + 0.9 * wear)
    return {
        "bow": bow + bow_noise * normal_by_lot(rng, schedule.lot, LOT_SHARE_OF_NOISE),
        "best_bow": bow,
        "noise_bow": bow_noise,
        "warp": warp + warp_noise * normal_by_lot(rng, schedule.lot, LOT_SHARE_OF_NOISE),
        "best_warp": warp,
        "noise_warp": warp_noise,
    }


def _as_logged(rng: np.random.Generator, sensors: Sensors, truth: Sensors, measured: float) -> Sensors:
    """Round, and add the gaps, sentinels and unmeasured wafers of a real log."""
    wafers = len(truth["bow"])
    logged = {name: values.round(DECIMALS) for name, values in sensors.items()}
    for name in _SENSORS_WITH_GAPS:
        logged[name][rng.random(wafers) < _GAP_SHARE] = np.nan
        logged[name][rng.random(wafers) < _SENTINEL_SHARE] = _SENTINEL
    unmeasured = rng.random(wafers) >= measured
    for name in [*SITE_NAMES, "bow", "warp"]:
        gauge_gap = rng.random(wafers) < _GAUGE_GAP_SHARE
        logged[name] = np.where(unmeasured | gauge_gap, np.nan, truth[name].round(DECIMALS))
    return logged


Happening = Literal[
    "wafers move",  # and no input shows it
    "gauge misreads",
    "sensor misreads",
    "setting moves",  # the simulator must pass that on to the wafers
    "sensor goes blank",
]


@dataclass(frozen=True, kw_only=True)
class Event:
    """Something that goes wrong on the line for a while."""

    what: Happening
    columns: tuple[str, ...]  # sites or sensors
    size: float = 0  # in their unit
    where: tuple[str, str] | None = None  # a column and its value; None for the whole line
    since: datetime
    until: datetime = datetime.max
    grows_for: timedelta = timedelta(0)

    @property
    def touches(self) -> pl.Expr:
        is_in_time = pl.col("processed_at").is_between(self.since, self.until, closed="left")
        return is_in_time & (pl.col(self.where[0]) == self.where[1]) if self.where else is_in_time

    @property
    def shift(self) -> pl.Expr:
        grown = (pl.col("processed_at") - self.since) / self.grows_for if self.grows_for else pl.lit(1.0)
        return self.size * grown.clip(0, 1) * self.touches


def in_truth(truth: pl.DataFrame, events: Sequence[Event]) -> pl.DataFrame:
    """Apply the events that change the wafers themselves."""
    return _shifted(truth, [event for event in events if event.what == "wafers move"])


def in_logs(logs: pl.DataFrame, events: Sequence[Event]) -> pl.DataFrame:
    """Apply the events to a table with sensors, results or both."""
    shown = [event for event in events if event.what in ("wafers move", "gauge misreads", "sensor misreads")]
    logs = _shifted(logs, shown)
    for event in events:
        if event.what == "sensor goes blank":
            logs = logs.with_columns(pl.when(~event.touches).then(name) for name in _among(event, logs))
    return logs


def _shifted(table: pl.DataFrame, events: Sequence[Event]) -> pl.DataFrame:
    for event in events:
        table = table.with_columns(pl.col(name) + event.shift for name in _among(event, table))
    return table


def _among(event: Event, table: pl.DataFrame) -> list[str]:
    return [name for name in event.columns if name in table.columns]
