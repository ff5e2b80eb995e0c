"""However often `score` is run, the same wafers and results end in the same incidents and the same holds.

By default one seed runs, on the quicker schedules. HCM_SEEDS=10 runs the first ten on the full ones, which
take a minute a seed.
"""

import os
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

import numpy as np
import polars as pl
import pytest

import hcm_monitor
from hcm_monitor.sample import line
from hcm_monitor.sample.line import Event, in_logs, in_truth

OFFSETTING = 7  # the seed in which a gauge reads thin while a tool runs thick
SEEDS = range(int(os.environ["HCM_SEEDS"])) if "HCM_SEEDS" in os.environ else [OFFSETTING]
IDS = ["lot_id", "wafer_id"]
SITES = {"thickness": ("thk_01", "thk_06", "thk_08"), "bow": ("bow",)}
SPECS = {"thickness": {"lower": 773.0, "upper": 777.0}, "bow": {"lower": -9, "upper": 10}}
RESULTS = [site for sites in SITES.values() for site in sites]
SENSORS = ["dsp_pressure", "dsp_lower_speed", "dsp_slurry_flow", "dsp_slurry_temp", "dsp_polish_time"]
INPUTS = [*SENSORS, "dsp_upper_speed", "dsp_pad_hours", "incoming_thickness", "incoming_bow"]
GAUGES = ["G1", "G2"]
PROFILE = {
    "columns": {
        "lot": "lot_id",
        "wafer": "wafer_id",
        "time": "processed_at",
        "measured_at": "measured_at",
        "context": ["tool", "product"],
        "gauge": "gauge",
    },
    "inputs": INPUTS,
    "measurements": {name: {"columns": list(sites), "spec": SPECS[name]} for name, sites in SITES.items()},
    "training": {"width": 24, "steps": 400},
}
# Each wafer's run, in a table that is in the order of time.
A_DAY = pl.col("processed_at").dt.date().rle_id()
EIGHT_WAFERS = pl.int_range(pl.len()) // 8
SCHEDULES = {
    "a day": A_DAY,
    "a lot": pl.col("lot_id").rle_id(),
    "eight wafers": EIGHT_WAFERS,  # which cuts lots in two
    "all at once": pl.lit(0),
    # Eight wafers at a time for five days, in which two of the default seed's faults begin; the rest at once.
    "often at first": pl.when(A_DAY < 5).then(EIGHT_WAFERS).otherwise(-1).rle_id(),
}
COMPARED = [("a day", "all at once"), ("often at first", "all at once")]
if "HCM_SEEDS" in os.environ:
    COMPARED = [("a day", "a lot", "eight wafers", "all at once")]


@dataclass(frozen=True)
class Size:
    days: int = 21  # two weeks or more
    lots_per_day: int = 4
    wafers: int = 10  # in a lot; up to 25
    tools: int = 2  # two to four
    measured: int = 3  # wafers of each lot
    training_lots: int = 120


@dataclass(frozen=True)
class Drawn:
    wafers: pl.DataFrame  # inputs and readings as the fab sees them, in the order of time
    bad_lots: set[str]  # that truly have a wafer out of spec
    story: list[str]


@dataclass(frozen=True)
class Ending:
    incidents: Counter  # of kind, column and value
    ongoing: set[tuple[str, str]]  # the kind and value of those that have not ended
    actions: dict[str, str]  # by lot


def healthy(size, lots, seed, first_lot=0):
    """The sample line's wafers on its first tools, at this size's pace. Lot 0 starts at `line.START`."""
    rng = np.random.default_rng([seed, 1])
    found = line.simulate(lots * len(line.TOOLS) // size.tools + len(line.TOOLS), seed)
    is_kept = pl.col("tool").is_in(line.TOOLS[: size.tools].tolist()) & (
        pl.col("wafer_id").cast(int) <= size.wafers
    )
    table = found.logs.with_columns(*found.truth.select(RESULTS)).filter(is_kept).head(lots * size.wafers)
    lot, slot = np.divmod(np.arange(table.height), size.wafers)
    days = (first_lot + lot + slot / size.wafers) / size.lots_per_day
    processed = np.datetime64(line.START, "us") + (86400 * days).round().astype("timedelta64[s]")
    delay = (3600 * rng.uniform(20, 28, lots)).astype("timedelta64[s]")
    return table.with_columns(
        lot_id=pl.Series([f"L{number:04}" for number in first_lot + lot]),
        processed_at=processed,
        measured_at=processed[slot == size.wafers - 1][lot] + delay[lot],
        gauge=rng.choice(GAUGES, lots)[lot],
        is_measured=rng.permuted(slot.reshape(lots, -1), axis=1).ravel() < size.measured,
    )


def logs_of(wafers):
    return wafers.select(*IDS, "processed_at", "tool", "product", *INPUTS)


def results_of(wafers):
    return wafers.select(*IDS, "measured_at", "gauge", *RESULTS)


def trained(root, size):
    """A model's folder, and the σ of each measurement and sensor."""
    past, model = healthy(size, size.training_lots, 10_000, -size.training_lots), root / "model"
    hcm_monitor.train(logs_of(past), metrology=results_of(past), profile=PROFILE, model=model)
    fresh = healthy(size, 40, 10_001)
    metrics = hcm_monitor.score(
        logs_of(fresh), metrology=results_of(fresh), model=model, out=root / "fresh", report=False
    ).summary["metrics"]
    sigmas = {name: metrics[name]["error"] for name in SITES}
    return model, sigmas | {name: line.SET_POINTS[name].deviation for name in SENSORS}


def draw(seed, size, sigmas):
    rng = np.random.default_rng([seed, 2])
    wafers, story = healthy(size, size.days * size.lots_per_day, seed), []

    def one_of(choices):
        return str(rng.choice(list(choices)))

    def event(what, subject, where, days=None, called=None):
        """It begins after two quiet days, and leaves four days to show its end, or six to show itself."""
        start = rng.uniform(2, size.days - (days + 4 if days else 6))
        sigma = 0 if what == "sensor goes blank" else rng.choice([-1, 1]) * rng.uniform(4, 8)
        by, lasting = f" by {sigma:+.1f} σ" * bool(sigma), f" for {days:.1f} days" if days else " on"
        story.append(f"{called or what}: {subject}{by} at {'='.join(where)}, from day {start:.1f}{lasting}")
        return Event(
            what=what,
            columns=SITES.get(subject, (subject,)),
            size=sigma * sigmas[subject],
            where=where,
            since=line.START + timedelta(days=start),
            until=line.START + timedelta(days=start + (days or size.days)),
        )

    tools = [("tool", str(name)) for name in rng.permutation(line.TOOLS[: size.tools])]
    misread, failing = map(str, rng.choice(SENSORS, 2, replace=False))
    events = [
        event("wafers move", one_of(SITES), tools[0]),
        event("wafers move", one_of(SITES), tools[1], days=3),
        event("gauge misreads", one_of(SITES), ("gauge", one_of(GAUGES)))
        if rng.random() < 0.5
        else event("sensor misreads", misread, tools[rng.integers(size.tools)]),
    ]
    freezes = rng.random() < 0.5
    where, days = tools[rng.integers(size.tools)], rng.uniform(2, 5)
    events.append(event("sensor goes blank", failing, where, days, "sensor freezes" if freezes else None))
    seen = in_logs(wafers, events)
    if freezes:
        seen = seen.with_columns(pl.col(failing).fill_null(strategy="forward").over("tool"))
    if rng.random() < 0.5:
        start = int(rng.integers(2, size.days - 6))
        later = wafers["lot_id"].unique(maintain_order=True)[start * size.lots_per_day :]
        is_new = pl.col("lot_id").is_in(later.gather_every(5).to_list())
        seen = seen.with_columns(product=pl.when(is_new).then(pl.lit("P3")).otherwise("product"))
        story.append(f"new product: P3, from day {start} on")

    is_out = pl.any_horizontal(
        ~pl.col(sites).is_between(SPECS[name]["lower"], SPECS[name]["upper"]) for name, sites in SITES.items()
    )
    return Drawn(seen, set(in_truth(wafers, events).filter(is_out)["lot_id"]), story)


def deal(wafers, run_of_wafer):
    """Each run's new logs, and the results that came by its last wafer; then a run with the rest."""
    waiting = results_of(wafers.filter("is_measured"))
    for rows in wafers.with_columns(run=run_of_wafer).partition_by("run"):
        has_come = pl.col("measured_at") <= rows["processed_at"].max()
        yield {"logs": logs_of(rows), "metrology": waiting.filter(has_come)}
        waiting = waiting.filter(~has_come)
    yield {"metrology": waiting}


def ending_of(runs, model, root):
    folders, actions = {name: root / name for name in ("logs", "metrology")}, {}
    for folder in folders.values():
        folder.mkdir(parents=True)
    for number, files in enumerate(runs):
        for name, rows in files.items():
            if rows.height:
                rows.write_parquet(folders[name] / f"{number:05}.parquet")
        lots = hcm_monitor.score(
            **folders, model=model, history=root / "history", out=root / f"runs/{number}", report=False
        ).lots()
        if lots.height:
            actions |= dict(lots.select("lot", "action").rows())
    incidents = hcm_monitor.incidents(history=root / "history", all=True)
    ongoing = {(each.kind, each.value) for each in hcm_monitor.incidents(history=root / "history")}
    return Ending(Counter((each.kind, each.column, each.value) for each in incidents), ongoing, actions)


@dataclass(frozen=True)
class Comparison:
    incidents: dict[tuple, dict[str, int]]  # those that differ: how many each schedule has
    lots: dict[str, dict[str, str]]  # those that differ: the action in each schedule
    share_alike: float  # of the lots
    escapes: list[str]  # bad lots that one schedule holds and another passes


def compare(drawn, endings):
    def differing(keys, value_of):
        values = {key: {name: value_of(each, key) for name, each in endings.items()} for key in sorted(keys)}
        return {key: each for key, each in values.items() if len(set(each.values())) > 1}

    every_incident = {key for each in endings.values() for key in each.incidents}
    every_lot = set(drawn.wafers["lot_id"])
    lots = differing(every_lot, lambda ending, lot: ending.actions[lot])
    return Comparison(
        incidents=differing(every_incident, lambda ending, key: ending.incidents[key]),
        lots=lots,
        share_alike=1 - len(lots) / len(every_lot),
        escapes=[lot for lot in lots if lot in drawn.bad_lots and {"hold", "none"} <= {*lots[lot].values()}],
    )


@pytest.fixture(scope="module")
def model_and_sigmas(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("schedules"), Size())


@pytest.fixture(scope="module")
def scored(model_and_sigmas, tmp_path_factory):
    """Gives a seed's line, and how it ends on a schedule. Each is scored once."""
    model, sigmas = model_and_sigmas

    @cache
    def line_and_ending(seed, schedule):
        drawn = draw(seed, Size(), sigmas)
        runs = deal(drawn.wafers, SCHEDULES[schedule])
        return drawn, ending_of(runs, model, tmp_path_factory.mktemp("line"))

    return line_and_ending


@pytest.mark.slow
def test_a_gauge_and_a_tool_whose_faults_offset_each_other_are_both_named(scored):
    _, ending = scored(OFFSETTING, "a day")
    assert ending.ongoing == {("gauge_shift", "G2"), ("process_shift", "DSP-2")}
    assert ending.actions["L0061"] == "hold"


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("schedules", COMPARED, ids=", ".join)
def test_how_often_a_line_is_scored_changes_neither_its_incidents_nor_its_holds(scored, seed, schedules):
    drawn, _ = scored(seed, "all at once")
    found = compare(drawn, {schedule: scored(seed, schedule)[1] for schedule in schedules})
    print(*drawn.story, f"bad lots: {sorted(drawn.bad_lots)}", sep="\n")
    print(*(f"{key}: {each}" for key, each in (found.incidents | found.lots).items()), sep="\n")
    print(f"{found.share_alike:.0%} of lots alike; bad lots held and passed: {found.escapes}")
    assert found.incidents == {}
    assert found.share_alike >= 0.95
    assert found.escapes == []
