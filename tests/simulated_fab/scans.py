"""Simulated full scans, and their figures worked out the slow way, with nothing from the package."""

import numpy as np
import polars as pl

FIGURES = ("mean", "gbir", "gflr", "sbir", "sfqr", "esfqr", "bow", "warp")
MAP = {"value": "thickness_um", "x": "X", "y": "Y"}


def grid(pitch, radius=150, offset=0.0):
    axis = np.arange(-(radius // pitch), radius // pitch + 1) * float(pitch) + offset
    x, y = (each.ravel() for each in np.meshgrid(axis, axis))
    on_wafer = np.hypot(x, y) <= radius
    return x[on_wafer], y[on_wafer]


def surface(x, y, rng, *, level=775.0, dome=0.2, roll_off=0.1, ripple=0.01, dent=None):
    """A dome with a tilt, a thin edge, saw marks in any direction, and perhaps a dent at (x, y, depth)."""
    radius = np.hypot(x, y)
    tilt = rng.normal(0, 1e-4, 2)
    turn, phase = rng.uniform(0, 2 * np.pi, 2)
    z = level - dome * (radius / 150) ** 2 + tilt[0] * x + tilt[1] * y - roll_off * np.exp((radius - 150) / 6)
    z += ripple * np.sin((x * np.cos(turn) + y * np.sin(turn)) / 3 + phase) + rng.normal(0, 0.001, len(x))
    if dent:
        z -= dent[2] * np.exp(-((x - dent[0]) ** 2 + (y - dent[1]) ** 2) / 20)
    return z


def scan(lot, wafer, rng, pitch=4, *, dropouts=0.01, wander=0.0, offset=0.0, **shape):
    """One wafer's table. It has a notch, and lacks the rows of its dropouts."""
    x, y = grid(pitch, offset=offset)
    is_read = (rng.random(len(x)) >= dropouts) & (np.hypot(x, y + 150) > 3)
    x, y = (axis[is_read] + rng.normal(0, wander, is_read.sum()) for axis in (x, y))
    points = pl.DataFrame({"X": x, "Y": y, "thickness_um": surface(x, y, rng, **shape)})
    return points.select(pl.lit(lot).alias("lot"), pl.lit(wafer).alias("wafer"), pl.all())


def about_plane(x, y, z):
    terms = np.column_stack([np.ones(len(x)), x, y])
    return z - terms @ np.linalg.lstsq(terms, z)[0]


def figures(table, radius=148, size=(26, 8), offset=(0, 0), partial=True, usable=0.03):
    x, y, z = table.select("X", "Y", "thickness_um").drop_nulls().to_numpy().T
    x, y, z = (each[np.hypot(x, y) <= radius] for each in (x, y, z))
    sites = {}
    for left in offset[0] + size[0] * np.arange(-40, 40):
        for bottom in offset[1] + size[1] * np.arange(-40, 40):
            centre = (left + size[0] / 2, bottom + size[1] / 2)
            corners = [(left + i * size[0], bottom + j * size[1]) for i in (0, 1) for j in (0, 1)]
            if all(np.hypot(*point) <= radius for point in ([centre] if partial else corners)):
                own = (x >= left) & (x < left + size[0]) & (y >= bottom) & (y < bottom + size[1])
                if own.sum() > 3:
                    sites[centre] = (np.ptp(z[own]), np.ptp(about_plane(x[own], y[own], z[own])))
    degrees = np.degrees(np.arctan2(y, x)).round(9) % 360
    sectors = [(np.hypot(x, y) >= radius - 30) & (degrees // 5 == each) for each in range(72)]
    sbir, sfqr = np.array(list(sites.values())).T
    residual = about_plane(x, y, z)
    return {
        "mean": z.mean(),
        "gbir": np.ptp(z),
        "gflr": np.ptp(residual),
        "sbir": sbir.max(),
        "sfqr": sfqr.max(),
        "esfqr": max(np.ptp(about_plane(x[own], y[own], z[own])) for own in sectors),
        "bow": residual[np.isclose(np.hypot(x, y), np.hypot(x, y).min(), rtol=0)].mean(),
        "warp": np.ptp(residual),
        "usable": 100 * np.mean(sfqr <= usable),
        "worst": list(sites)[sfqr.argmax()],
    }


def measurements(*names):
    """The profile's entries for these figures of the map `thk`, or for all."""
    every = {name: {"map": "thk", "figure": name, "unit": "µm"} for name in FIGURES}
    every["usable"] = {"map": "thk", "figure": "usable_area", "sfqr": 0.03, "unit": "%"}
    every["thickness"] = {"map": "thk", "unit": "µm"}
    return {name: every[name] for name in names or every}
