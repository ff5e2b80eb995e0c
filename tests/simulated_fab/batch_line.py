"""A simulated line that logs by run: a saw cuts two lots at once, and a polisher takes five wafers.

Each run has luck that its log does not show. The gauge scans with 1% dropouts, on a stage that wanders.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np
import polars as pl

from simulated_fab import scans

START = datetime(2026, 3, 2)
LOTS_A_DAY = 4
WAFERS = 15
DENT = (65, -44)  # where a chipped carrier of the polisher P2 leaves its mark: the middle of a site


@dataclass(frozen=True)
class Line:
    wafers: pl.DataFrame
    saw: pl.DataFrame
    polisher: pl.DataFrame
    points: pl.DataFrame

    @property
    def logs(self):
        return [self.wafers, self.saw, self.polisher]


def profile(*figures, **training):
    return {
        "columns": {
            "lot": "lot",
            "wafer": "wafer",
            "time": "time",
            "measured_at": "measured_at",
            "context": ["tool"],
            "batch": ["saw_run", "dsp_run"],
        },
        "inputs": ["incoming", "wire_*", "dsp_*"],
        "maps": {"thk": scans.MAP},
        "measurements": scans.measurements(*figures),
        "training": training,
    }


def simulate(lots, seed=0, measured=0.4, pitch=4, dented=()):
    wafers, saw, polisher, points = [], {}, [], []
    for number in lots:
        lot = f"L{number:04}"
        at = START + timedelta(days=number / LOTS_A_DAY)
        rng = np.random.default_rng([seed, 0, number // 2])
        cut = {"saw_run": f"S{number // 2:04}", "time": START + timedelta(days=number // 2 / 2 - 2)}
        cut |= {"wire_tension": rng.normal(25, 1), "wire_km": rng.uniform(0, 100)}
        saw[cut["saw_run"]] = cut
        ripple = 0.006 * np.exp(
            0.008 * cut["wire_km"] + 0.1 * (25 - cut["wire_tension"]) + rng.normal(0, 0.1)
        )

        rng = np.random.default_rng([seed, 1, number])
        for first in range(0, WAFERS, 5):
            run = {"dsp_run": f"D{number:04}-{first // 5}", "time": at + timedelta(minutes=8 * first)}
            run |= {"tool": f"P{1 + number % 2}", "dsp_pressure": rng.normal(14, 0.5)}
            run |= {"dsp_pad_hours": rng.uniform(0, 120)}
            polisher.append(run)
            level = 775 - 0.4 * (run["dsp_pressure"] - 14) + rng.normal(0, 0.08)
            dome = 0.2 + 0.06 * (run["dsp_pressure"] - 14) + rng.normal(0, 0.015)
            roll_off = 0.05 + 0.001 * run["dsp_pad_hours"]
            for slot in range(first + 1, first + 6):
                ids = {"lot": lot, "wafer": f"{slot:02}"}
                incoming = rng.normal(790, 1)
                wafers.append(
                    ids | {"saw_run": cut["saw_run"], "dsp_run": run["dsp_run"], "incoming": incoming}
                )
                own = np.random.default_rng([seed, 2, number, slot])
                if own.random() >= measured:
                    continue
                shape = {
                    "level": level + 0.1 * (incoming - 790) + own.normal(0, 0.04),
                    "dome": dome + own.normal(0, 0.015),
                    "roll_off": roll_off * own.lognormal(0, 0.1),
                    "ripple": ripple * own.lognormal(0, 0.1),
                    "dent": (*DENT, 0.15) if number in dented else None,
                }
                scan = scans.scan(*ids.values(), own, pitch, wander=0.05, **shape)
                points.append(scan.with_columns(measured_at=at + timedelta(hours=3, minutes=slot)))
    tables = [pl.DataFrame(rows) for rows in (wafers, list(saw.values()), polisher)]
    return Line(*tables, pl.concat(points) if points else pl.DataFrame())
