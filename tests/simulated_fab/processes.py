"""What the simulated saw, lap and polish do to a wafer.

The polish is that of the sample line. Its incoming thickness and bow, which no table shows, follow exactly
from the tools and sensors of the saw and the lap. So all the noise is the polish's own, and is known. The
coefficients are invented.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hcm_monitor.sample import line
from hcm_monitor.sample.line import Floats, Schedule, Sensors, SetPoint
from simulated_fab.travel import Visits

SAW_TOOLS = np.array(["SAW-1", "SAW-2", "SAW-3"])
LAP_TOOLS = np.array(["LAP-1", "LAP-2"])
TARGET_THICKNESS = 775.0  # µm; what a second polish aims at

_SAW_SET_POINTS = {
    "saw_wire_tension": SetPoint(25.0, 0.8, 0.6),
    "saw_wire_speed": SetPoint(14.0, 0.4, 0.6),
    "saw_feed_rate": SetPoint(0.4, 0.02, 0.5),
    "saw_coolant_temp": SetPoint(22.0, 0.6, 0.7),
}
_LAP_SET_POINTS = {
    "lap_load": SetPoint(9.0, 0.3, 0.5),
    "lap_plate_speed": SetPoint(40.0, 1.2, 0.5),
    "lap_abrasive_flow": SetPoint(2.0, 0.1, 0.4),
    "lap_plate_temp": SetPoint(26.0, 0.5, 0.6),
}


@dataclass(frozen=True)
class Shape:
    """Wafers before the polish, in standard deviations from the usual. Each field is (wafers,)."""

    thickness: Floats
    bow: Floats


@dataclass(frozen=True)
class Processed:
    """What a step logs. Each array is (visits,)."""

    visits: Visits
    tool: NDArray[np.str_]
    sensors: Sensors


def saw(rng: np.random.Generator, visits: Visits) -> tuple[Processed, Shape]:
    """The shape is by serial number, since every wafer is sawn, and in that order."""
    tool = visits.turn % len(SAW_TOOLS)
    z = _variation(rng, visits, _SAW_SET_POINTS)
    thickness = 0.8 * z["saw_feed_rate"] - 0.6 * z["saw_wire_speed"]
    bow = -0.8 * z["saw_wire_tension"] + 0.5 * z["saw_coolant_temp"] + np.array([0, 0.3, -0.3])[tool]
    processed = Processed(visits, SAW_TOOLS[tool], _readings(z, _SAW_SET_POINTS))
    return processed, Shape(thickness, bow)


def lap(rng: np.random.Generator, visits: Visits, sawn: Shape) -> tuple[Processed, Shape]:
    """Both shapes are by serial number."""
    tool = visits.turn % len(LAP_TOOLS)
    z = _variation(rng, visits, _LAP_SET_POINTS)
    removal = 0.7 * z["lap_load"] + 0.5 * np.tanh(z["lap_abrasive_flow"]) + np.array([0.15, -0.15])[tool]
    thickness = 0.6 * sawn.thickness
    thickness[visits.wafer] -= removal
    bow = 0.9 * sawn.bow
    bow[visits.wafer] += 0.4 * z["lap_plate_temp"]
    processed = Processed(visits, LAP_TOOLS[tool], _readings(z, _LAP_SET_POINTS))
    return processed, Shape(thickness, bow)


def polish(
    rng: np.random.Generator, visits: Visits, lapped: Shape, *, to_target: bool = False
) -> tuple[Processed, Sensors]:
    """The log, and the truth about each visit as `line.Line` describes it.

    A second pass follows the same formulas as a first, so that a wafer's latest rows explain its geometry.
    With `to_target` its time is set to reach TARGET_THICKNESS, and stands for that of both passes.
    """
    schedule = Schedule(
        lot=visits.turn,
        lot_number=visits.turn,
        slot=visits.slot,
        tool=visits.turn % len(line.TOOLS),
        product=visits.product,
        excursion=np.full(len(visits.wafer), ""),
    )
    incoming = {
        "incoming_thickness": lapped.thickness[visits.wafer],
        "incoming_bow": lapped.bow[visits.wafer],
    }
    sensors = line.draw_sensors(rng, schedule) | _readings(incoming, line.SET_POINTS)
    if to_target:
        sensors["dsp_polish_time"] = _time_to_target(schedule, sensors)
    truth = line.draw_thickness(rng, schedule, sensors) | line.draw_bow_and_warp(rng, schedule, sensors)
    logged = {name: values for name, values in sensors.items() if name not in incoming}
    return Processed(visits, line.TOOLS[schedule.tool], logged), truth


def _time_to_target(schedule: Schedule, sensors: Sensors) -> Floats:
    """Removal is linear in time, so one second's worth gives its rate."""
    time = sensors["dsp_polish_time"]
    thickness = _mean_thickness(schedule, sensors)
    rate = thickness - _mean_thickness(schedule, sensors | {"dsp_polish_time": time + 1})
    return time + (thickness - TARGET_THICKNESS) / rate


def _mean_thickness(schedule: Schedule, sensors: Sensors) -> Floats:
    sites = line.expected_thickness(schedule, line.z_scores(sensors), line.pad_wear(sensors))
    return np.asarray(sites.mean(axis=1))


def _variation(rng: np.random.Generator, visits: Visits, set_points: Mapping[str, SetPoint]) -> Sensors:
    """Each sensor's distance from its set point, in standard deviations."""
    return {name: line.normal_by_lot(rng, visits.turn, point.lot_share) for name, point in set_points.items()}


def _readings(z: Sensors, set_points: Mapping[str, SetPoint]) -> Sensors:
    return {name: set_points[name].value + set_points[name].deviation * z[name] for name in z}
