"""Draft a map for a table of full scans: its unit, centre and diameter, and the figures that it can give."""

import math

import numpy as np

from hcm_monitor.errors import HcmError
from hcm_monitor.profile import fold
from hcm_monitor.profile.schema import MILLIMETRES
from hcm_monitor.profile_draft import vocabulary
from hcm_monitor.profile_draft.draft import Draft, Section
from hcm_monitor.profile_draft.layout import Table, doubt_about_coordinates, length_unit
from hcm_monitor.profile_draft.samples import whole_columns
from hcm_monitor.stats import Floats
from hcm_monitor.wafers.geometry import is_off_centre

DIAMETERS = (50.8, 76.2, 100, 125, 150, 200, 300, 450)  # mm
USUAL_EDGE_EXCLUSION = 2
MAX_AREA_OF_A_POINT = 30  # mm², so that a site of 26 by 8 mm has several
MOST_EDGE_EXCLUSION = 6
_STRAYS = 0.01  # of the points, at each end of an axis, and
_MARGIN = 0.1  # of the rest's span, beyond which one is a faulty position
_OVERSHOOT = 1.02  # a stage may go a little past the edge


def add_map(draft: Draft, name: str, value: str, table: Table) -> None:
    """Add a map of the column `value`, with its shape as the measurement `name`, and its main figures."""
    x = table.layout.x or ""
    y = table.layout.y or ""
    points, most_points = whole_columns(table.sample, [x, y, value], table.id_columns)
    draft.maps[name] = {"value": value, "x": x, "y": y} | _geometry(draft, name, points[:, :2], table)

    unit = {"unit": stated} if (stated := vocabulary.unit_in(value)) else {}
    draft.measurements[name] = {"map": name, **unit}
    area = math.pi * (draft.maps[name]["diameter"] / 2) ** 2
    figures = ["gbir", "sfqr", "esfqr"] if area <= MAX_AREA_OF_A_POINT * most_points else ["gbir"]
    if vocabulary.MEDIAN_SURFACE.fits(value):
        figures = ["bow", "warp"]
    taken = {fold(column) for each in draft.tables for column in each.sample.cells} | set(draft.measurements)
    for figure in figures:
        draft.measurements[f"{name}_{figure}" if figure in taken else figure] = {
            "map": name,
            "figure": figure,
            **unit,
        }


def _geometry(draft: Draft, name: str, points: Floats, table: Table) -> Section:
    """Find the keys that place the points on a wafer, and say what is in doubt."""
    if not len(points):
        raise HcmError(f"The scans of {name} have no readings.", "Check the export.", table.sample.file_of())
    low, high = np.quantile(points, [_STRAYS, 1 - _STRAYS], axis=0)
    margin = _MARGIN * (high - low)
    points = points[((points >= low - margin) & (points <= high + margin)).all(1)]
    centre = np.zeros(2)
    if is_off_centre(points):
        centre = (points.min(axis=0) + points.max(axis=0)) / 2
        draft.notes.append(
            f"In {name}, the origin is not the wafer's centre. The middle of the points is taken for it; "
            f"check maps.{name}.centre."
        )
    reach = np.abs(points - centre).max()
    unit = length_unit(table.layout.x or "", reach)
    if doubt := doubt_about_coordinates((points - centre) * MILLIMETRES[unit]):
        draft.notes.append(f"In {name}, {doubt}. Correct maps.{name}.unit, or export x and y in mm.")

    reach *= MILLIMETRES[unit]
    diameter = next((each for each in DIAMETERS if reach <= _OVERSHOOT * each / 2), max(DIAMETERS))
    unreached = min(math.floor(diameter / 2 - reach), diameter // 4)
    if unreached > MOST_EDGE_EXCLUSION:
        draft.notes.append(f"In {name}, the points end {unreached:g} mm from the edge. Check maps.{name}.")
    keys: Section = {"unit": unit, "centre": centre.round(6).tolist()} if centre.any() else {"unit": unit}
    return keys | {"diameter": diameter, "edge_exclusion": max(USUAL_EDGE_EXCLUSION, unreached)}
