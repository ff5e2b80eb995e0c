"""A simulated fab over many days: saw, lap, polish and a gauge, each with a table of its own.

The line is full on day 0. Sawing began some days earlier, and day 0's export brings those rows too. Nothing
was polished before day 0, so the metrology takes three days to reach its usual rate. The tables stop with the
last day, when some wafers are still between steps. Nothing else is missing, and no sensor or clock is wrong.

A seed gives the same fab only with the same other arguments: a longer run does not continue a shorter one.
"""

from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hcm_monitor.sample.line import (
    DECIMALS,
    LOTS_PER_DAY,
    PRODUCTS,
    SECONDS_PER_DAY,
    SITE_NAMES,
    START,
    Ints,
    Sensors,
)
from simulated_fab import processes
from simulated_fab.processes import Processed, Shape
from simulated_fab.travel import Dispatcher, LotChanges, Visits, Wait, start_lots, visits_of

PROFILE = Path(__file__).with_name("fab.yaml")
MEASURED_PER_LOT = 3
GAUGES = np.array(["G1", "G2"])
GAUGE_OFFSETS = np.array([-0.02, 0.02])  # µm, on thickness; well under a site's noise of about 0.12
TOO_THICK = 776.5  # µm, at any site: the profile's upper limit
USUAL_CHANGES = LotChanges()

_HOUR = 3600
_TO_NEXT_STEP = Wait(shortest=SECONDS_PER_DAY, longest=3 * SECONDS_PER_DAY)
_TO_GAUGE = Wait(shortest=_HOUR, longest=3 * SECONDS_PER_DAY)
_TO_REWORK = Wait(shortest=4 * _HOUR, longest=SECONDS_PER_DAY)
_LEAD_IN_DAYS = 6  # the longest that a wafer takes from the saw to the polish


@dataclass(frozen=True)
class Export:
    """The rows that one table gained on one day."""

    folder: str
    rows: pl.DataFrame


@dataclass(frozen=True)
class Fab:
    """The four tables are what the fab would see, each in order of time.

    `truth` has the same rows as `polish`: the `polish_pass` (1 or 2), the geometry after it without any
    gauge's offset, the best possible prediction `best_C` of each column, and the true standard deviation
    `noise_M` of each measurement.
    """

    days: int
    saw: pl.DataFrame
    lap: pl.DataFrame
    polish: pl.DataFrame
    metrology: pl.DataFrame
    truth: pl.DataFrame
    profile: Path = PROFILE

    def exports(self, day: int) -> list[Export]:
        """Each table's rows of that day, which counts from 0. A table may have none."""
        if day not in range(self.days):
            raise ValueError(f"The days are 0 to {self.days - 1}, not {day}.")
        return [
            Export("logs/saw", self.saw.filter(_day_of("sawn_at") == day)),
            Export("logs/lap", self.lap.filter(_day_of("lapped_at") == day)),
            Export("logs/polish", self.polish.filter(_day_of("polished_at") == day)),
            Export("metrology", self.metrology.filter(_day_of("measured_at") == day)),
        ]

    def write_day(self, day: int, folder: Path) -> list[Path]:
        """Write one file for each table, such as `logs/saw/simulated_2026-03-01.parquet`."""
        date = START + timedelta(days=day)
        paths = []
        for export in self.exports(day):
            path = folder / export.folder / f"simulated_{date:%Y-%m-%d}.parquet"
            path.parent.mkdir(parents=True, exist_ok=True)
            export.rows.write_parquet(path)
            paths.append(path)
        return paths


@dataclass(frozen=True)
class _Pass:
    """Wafers through the polish once, and some of them to the gauge."""

    polished: Processed
    truth: Sensors
    at_gauge: Visits
    gauge: Ints  # like `readings`, one for each of `at_gauge`
    readings: Sensors


def simulate_fab(
    days: int, seed: int = 0, lots_per_day: int = LOTS_PER_DAY, *, changes: LotChanges = USUAL_CHANGES
) -> Fab:
    """Run the fab for `days` days from START. `LotChanges(0, 0, 0)` keeps every lot as it began."""
    if days < 1 or lots_per_day < 1:
        raise ValueError("A fab needs at least one day, and one lot a day.")
    rng = np.random.default_rng(seed)
    dispatcher = Dispatcher(rng, changes)
    at_saw = start_lots(rng, range(-_LEAD_IN_DAYS, days), lots_per_day)
    at_lap = dispatcher.move(at_saw, _TO_NEXT_STEP)
    at_polish = dispatcher.move(at_lap, _TO_NEXT_STEP)
    left_before_day_0 = [wafer for lot in at_polish if lot.times[0] < 0 for wafer in lot.wafers]
    at_polish = [lot for lot in at_polish if lot.times[0] >= 0]
    at_gauge = dispatcher.move(at_polish, _TO_GAUGE)

    sawn, sawn_shape = processes.saw(rng, visits_of(at_saw))
    lapped, lapped_shape = processes.lap(rng, visits_of(at_lap), sawn_shape)
    polished, truth = processes.polish(rng, visits_of(at_polish), lapped_shape)
    first = _measure(rng, polished, truth, _chosen_to_measure(rng, visits_of(at_gauge)))
    second = _rework(rng, first, lapped_shape)
    passes = [first] if second is None else [first, second]

    in_the_line = ~pl.col("wafer_id").is_in(_wafer_ids(np.array(left_before_day_0, dtype=int)).implode())
    truths = [_truth_table(one, number) for number, one in enumerate(passes, start=1)]
    return Fab(
        days=days,
        saw=_until(days, [_log(sawn, "saw_tool", "sawn_at")], "sawn_at").filter(in_the_line),
        lap=_until(days, [_log(lapped, "lap_tool", "lapped_at")], "lapped_at").filter(in_the_line),
        polish=_until(days, [_polish_log(one.polished) for one in passes], "polished_at"),
        metrology=_until(days, [_metrology_table(one) for one in passes], "measured_at"),
        truth=_until(days, truths, "polished_at"),
    )


def _chosen_to_measure(rng: np.random.Generator, visits: Visits) -> Visits:
    """Random wafers of each lot, as the lots are on reaching the gauge."""
    shuffled = np.lexsort((rng.random(len(visits.turn)), visits.turn))  # within each lot
    return visits.take(shuffled[visits.slot < MEASURED_PER_LOT])


def _measure(rng: np.random.Generator, polished: Processed, truth: Sensors, at_gauge: Visits) -> _Pass:
    by_serial = np.argsort(polished.visits.wafer)
    rows = by_serial[np.searchsorted(polished.visits.wafer, at_gauge.wafer, sorter=by_serial)]
    gauge_by_lot = rng.integers(len(GAUGES), size=at_gauge.turn.max() + 1)
    gauge = gauge_by_lot[at_gauge.turn]
    readings = {name: truth[name][rows] + GAUGE_OFFSETS[gauge] for name in SITE_NAMES}
    readings |= {name: truth[name][rows] for name in ("bow", "warp")}
    return _Pass(polished, truth, at_gauge, gauge, _rounded(readings))


def _rework(rng: np.random.Generator, first: _Pass, lapped: Shape) -> _Pass | None:
    """Polish and measure again the wafers that measured too thick, under the lot that the gauge saw."""
    thickest_site = np.max([first.readings[name] for name in SITE_NAMES], axis=0)
    too_thick = first.at_gauge.take(thickest_site > TOO_THICK)
    if not len(too_thick.wafer):
        return None
    at_polish = _later(rng, too_thick, _TO_REWORK)

    # Each follows the latest lot on to its tool, and so meets a pad as worn as that lot's.
    others = first.polished.visits
    lot_starts = others.time[others.slot == 0]
    at_polish = replace(at_polish, turn=np.searchsorted(lot_starts, at_polish.time) - 1)

    polished, truth = processes.polish(rng, at_polish, lapped, to_target=True)
    return _measure(rng, polished, truth, _later(rng, at_polish, _TO_GAUGE))


def _later(rng: np.random.Generator, visits: Visits, wait: Wait) -> Visits:
    waited = rng.integers(wait.shortest, wait.longest, size=len(visits.time))
    return replace(visits, time=visits.time + waited)


def _wafer_ids(serials: Ints) -> pl.Series:
    return "W" + pl.Series(serials + 1).cast(pl.String).str.zfill(7)


def _ids(visits: Visits, time_column: str) -> pl.DataFrame:
    times = np.datetime64(START, "us") + visits.time.astype("timedelta64[s]")
    return pl.DataFrame({"lot_id": visits.lot_name, "wafer_id": _wafer_ids(visits.wafer), time_column: times})


def _table(
    visits: Visits, time_column: str, labels: dict[str, NDArray[np.str_]], numbers: Sensors
) -> pl.DataFrame:
    return _ids(visits, time_column).hstack(pl.DataFrame(labels)).hstack(pl.DataFrame(numbers))


def _log(step: Processed, tool_column: str, time_column: str) -> pl.DataFrame:
    return _table(step.visits, time_column, {tool_column: step.tool}, _rounded(step.sensors))


def _polish_labels(polished: Processed) -> dict[str, NDArray[np.str_]]:
    return {"polish_tool": polished.tool, "product": PRODUCTS[polished.visits.product]}


def _polish_log(polished: Processed) -> pl.DataFrame:
    return _table(polished.visits, "polished_at", _polish_labels(polished), _rounded(polished.sensors))


def _truth_table(one: _Pass, number: int) -> pl.DataFrame:
    table = _table(one.polished.visits, "polished_at", _polish_labels(one.polished), one.truth)
    return table.with_columns(polish_pass=number)


def _metrology_table(one: _Pass) -> pl.DataFrame:
    return _table(one.at_gauge, "measured_at", {"gauge_id": GAUGES[one.gauge]}, one.readings)


def _rounded(numbers: Sensors) -> Sensors:
    return {name: values.round(DECIMALS) for name, values in numbers.items()}


def _until(days: int, tables: list[pl.DataFrame], time_column: str) -> pl.DataFrame:
    """One table in order of time, without what happens after the last day."""
    return pl.concat(tables).filter(_day_of(time_column) < days).sort(time_column, "wafer_id")


def _day_of(time_column: str) -> pl.Expr:
    """The day whose export has the row."""
    return (pl.col(time_column) - START).dt.total_days().clip(lower_bound=0)
