"""Whether the true cause of a planted excursion comes first, and what explaining adds to a night.

python benchmarks/explaining.py [--only causes|cost] [--seed 0] [--models DIR]
"""

import argparse
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl
import wide_line
from tables import markdown

import hcm_monitor
from hcm_monitor.sample import line
from hcm_monitor.scoring.step import Step

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from simulated_fab import fab

SIZE = 4  # standard deviations, up or down by turns
LOTS = 40  # for each excursion
POLISHING = {
    "incoming_thickness": "thickness",
    "dsp_pressure": "thickness",
    "dsp_polish_time": "thickness",
    "dsp_lower_speed": "thickness",
    "incoming_bow": "bow",
}
FAB = {
    "saw_wire_tension": "bow",
    "saw_coolant_temp": "bow",
    "lap_load": "thickness",
    "saw_feed_rate": "thickness",
}


def with_more_sensors(logs, count):
    noise = np.random.default_rng(logs.height).normal(size=(logs.height, count))
    return logs.hstack(pl.DataFrame(noise, [f"t{number:03}" for number in range(count)]))


def trained(name, folder):
    """Train a line's model, unless the folder has it."""
    model = folder / name
    if model.exists():
        return model
    if name == "polishing":
        hcm_monitor.train(line.simulate(240).logs, profile=line.PROFILE, model=model)
    elif name == "fab":
        past = fab.simulate_fab(30)
        hcm_monitor.train(
            [past.saw, past.lap, past.polish], metrology=past.metrology, profile=past.profile, model=model
        )
    elif name == "wide":
        hcm_monitor.train(wide_line.wide_line(3000), profile=wide_line.PROFILE, model=model)
    else:
        profile = wide_line.PROFILE | {"inputs": ["s*", "t0*", "t1*", "t2*", "t3*"]}
        hcm_monitor.train(with_more_sensors(wide_line.wide_line(3000), 400), profile=profile, model=model)
    return model


def moved(logs, name, lot):
    """Move an input in every lot. That is all there is to it where no other input follows it."""
    sign = 2 * (pl.col(lot).rank("dense") % 2).cast(int) - 1
    return logs.with_columns(pl.col(name) + SIZE * pl.col(name).std() * sign)


def excursions(seed):
    """Yield the line, the input, the measurement, and a night's logs with that excursion in every lot."""
    sign = np.repeat(np.resize([1, -1], LOTS), line.SLOTS)
    for number, (name, measurement) in enumerate(POLISHING.items()):
        settings = {name: SIZE * line.SET_POINTS[name].deviation * sign}
        night = line.simulate(LOTS, seed + number, first_lot=240, measured=0.12, settings=settings)
        yield "polishing", name, measurement, night.logs
    for number, (name, measurement) in enumerate(FAB.items()):
        night = fab.simulate_fab(2, 1 + seed + number, changes=fab.LotChanges(0, 0, 0))
        logs = [
            moved(each, name, "lot_id") if name in each else each
            for each in (night.saw, night.lap, night.polish)
        ]
        yield "fab", name, measurement, logs
    sample = wide_line.wide_line(20_000)
    x = sample[wide_line.INPUTS].to_numpy()
    y = sample[wide_line.SITES].mean_horizontal().to_numpy()
    slopes = np.linalg.lstsq(x - x.mean(0), y - y.mean())[0] * x.std(0)
    for number, place in enumerate(np.argsort(-np.abs(slopes))[:4]):  # the strongest
        name = wide_line.INPUTS[place]
        night = wide_line.wide_line(25 * LOTS, 3000 + 1000 * (seed + number), measured=0)
        yield "wide", name, "thickness", moved(night, name, "lot")


def causes(folder, seed):
    rows = []
    for name, cause, measurement, logs in excursions(seed):
        model = trained(name, folder)
        run = hcm_monitor.score(logs, model=model, out=folder / "run", overwrite=True, report=False)
        stored = pl.read_parquet(run.out / "causes.parquet").filter(measurement=measurement)
        first = stored.unique("lot", keep="first")
        is_first = first["cause"] == cause
        in_group = is_first | first["together_with"].list.contains(cause).fill_null(False)

        effects = hcm_monitor.load(model).explain(logs).filter(measurement=measurement)
        by_lot = effects.group_by("lot", "cause").agg(pl.col("effect").mean().abs())
        largest = by_lot.sort("effect").unique("lot", keep="last")["cause"]
        total = pl.col("effect").sum() + pl.col("usual_prediction").first()
        predicted = pl.mean_horizontal(
            f"pred_{site}" for site in run.record.calibration.profile.targets(measurement)
        )
        both = effects.group_by("lot", "wafer").agg(total=total).join(run.wafers(), ["lot", "wafer"])
        gap = both.select((pl.col("total") - predicted).abs().max()).item()
        shares = [f"{share.mean():.0%}" for share in (is_first, in_group, largest == cause)]
        rows.append([name, cause, measurement, first.height, *shares, f"{gap:.0e}"])
    headings = [
        "Line",
        "Input",
        "In",
        "Lots",
        "First",
        "Its group first",
        "First in `explain`",
        "Gap in the sum",
    ]
    print(markdown(pl.DataFrame(rows, headings, orient="row")))


def seconds(nights, model, explains):
    """Score the nights into a history, and give the last one's CPU time."""
    step = patch("hcm_monitor.api.scoring.Step", lambda **given: replace(Step(**given), explains=explains))
    with tempfile.TemporaryDirectory() as folder, step:
        for logs, results in nights:
            start = time.process_time()
            places = {"history": Path(folder, "history"), "out": Path(folder, "run")}
            hcm_monitor.score(logs, metrology=results, model=model, overwrite=True, **places)
        return time.process_time() - start


def cost(folder):
    def polishing(lots, first=240):
        return line.simulate(lots, first_lot=first, measured=0.12).logs

    before = polishing(20)
    results = [*line.SITE_NAMES, "bow", "warp"]
    late = [
        (before.drop(results), None),
        (polishing(20, 260).drop(results), before["lot_id", "wafer_id", *results]),
    ]
    wide = wide_line.wide_line(500, 3000, 0.12)
    cases = [
        ("polishing", "500 wafers", [(before, None)]),
        ("polishing", "500 wafers, and the results of the night before", late),
        ("polishing", "5,000 wafers", [(polishing(200), None)]),
        ("polishing", "50,000 wafers", [(polishing(2000), None)]),
        ("wide", "500 wafers, 100 inputs", [(wide, None)]),
        ("wide", "5,000 wafers, 100 inputs", [(wide_line.wide_line(5000, 3000, 0.12), None)]),
        ("wider", "500 wafers, 500 inputs", [(with_more_sensors(wide, 400), None)]),
    ]
    rows = []
    for name, words, nights in cases:
        model = trained(name, folder)
        without, within = np.min(
            [[seconds(nights, model, each) for each in (False, True)] for _ in range(3)], 0
        )
        rows.append([words, f"{without:.2f}", f"{within:.2f}", f"{within / without - 1:+.0%}"])
    print(markdown(pl.DataFrame(rows, ["Night", "CPU seconds without", "With", "Added"], orient="row")))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["causes", "cost"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--models", type=Path, help="a folder in which the trained models are kept")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.models or Path(scratch)
        if options.only != "cost":
            causes(folder, options.seed)
        if options.only != "causes":
            cost(folder)


if __name__ == "__main__":
    main()
