"""Whether `retrain` promotes what it should and nothing else, and what a schedule gains on real processes.

python benchmarks/retraining.py [--seeds 10] [--data DIR] [changed] [scrambled] [gauge] [seeds] [streams]

On the simulated lines the product runs as cron would run it, with results a night late. Nobody answers an
incident.
"""

import argparse
import itertools
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
from cores import every_trial
from eventful_lines import IDS, PLANTS, draw_event
from incidents import DAY, Trained
from replay import profile_of
from replay_peers import Stream
from tables import markdown

import hcm_monitor
from hcm_monitor.profile.loading import load_profile

WEEKS = 3
SEEDS_TRAINED = 5


def weekly(trained, logs, results, root, weeks):
    """What `retrain` does at the end of each week, to a copy of the model."""
    own = replace(trained, model=shutil.copytree(trained.model, root / "model"))
    first = trained.plant.training_days
    for day, _, history in own.nights(logs, results, 7 * weeks):
        if (day - first) % 7 == 6:
            yield hcm_monitor.retrain(model=own.model, history=history)


def error_over_noise(model, plant, truth, sites, root):
    """On later lots, with no measurement to help."""
    logs = truth.drop(*plant.sites, "gauge", "^best_.*$")
    run = hcm_monitor.score(logs, model=model, out=root / "later", report=False, overwrite=True)
    both = run.wafers().rename({"lot": "lot_id", "wafer": "wafer_id"}).join(truth, IDS)
    squares = [
        both.select(pl.mean_horizontal((pl.col(f"{prefix}_{site}") - pl.col(site)) ** 2 for site in sites))
        for prefix in ("pred", "best")
    ]
    return (squares[0].mean().item() / squares[1].mean().item()) ** 0.5


def changed(trained, seed, root):
    """From the second day, a sensor's standard deviation moves the main measurement by two to four σ more."""
    plant = trained.plant
    rng = np.random.default_rng([seed, 7])
    first, sites = plant.training_days, plant.parts[0]
    sensor = str(rng.choice(plant.sensors))
    size = rng.choice([-1, 1]) * rng.uniform(2, 4) * trained.sigmas[sites[0]]
    logs, results, truth = plant.live(first + 7 * WEEKS + 15, seed, [])
    z = ((pl.col(sensor) - truth[sensor].mean()) / trained.sigmas[sensor]).fill_null(0)
    effect = size * z * (first + 1 <= DAY)
    is_later = first + 7 * WEEKS <= DAY
    unchanged = error_over_noise(trained.model, plant, truth.filter(is_later), sites, root)
    results = results.with_columns(pl.col(sites) + effect)
    truth = truth.with_columns(pl.col(*sites, *(f"best_{site}" for site in sites)) + effect)
    later = truth.filter(is_later)
    errors = {
        week: error_over_noise(attempt.model, plant, later, sites, root)
        for week, attempt in enumerate(weekly(trained, logs, results, root, WEEKS), 1)
        if attempt.promoted
    }
    return {
        "promoted in weeks": ", ".join(map(str, errors)),
        "error ÷ noise, with no change": unchanged,
        "kept": error_over_noise(trained.model, plant, later, sites, root),
        "first promotion": next(iter(errors.values()), None),
        "last": next(reversed(errors.values()), None),
    }


def scrambled(trained, seed, root):
    """From the second day, results are filed under the wrong wafers: all of them, or on odd seeds half."""
    plant = trained.plant
    logs, results, _ = plant.live(plant.training_days + 7, seed, [])
    rng = np.random.default_rng([seed, 8])
    is_late = results.select(plant.training_days + 1 <= DAY).to_series().to_numpy()
    wrong = np.flatnonzero(is_late & (rng.random(results.height) < (0.5 if seed % 2 else 1)))
    order = np.arange(results.height)
    order[wrong] = rng.permutation(wrong)
    results = results.with_columns(results.select(plant.sites)[order])
    (attempt,) = weekly(trained, logs, results, root, 1)
    return {"promoted": attempt.promoted}


def gauge(trained, seed, root):
    """One gauge misreads by three to eight σ, from a day in the first week."""
    plant = trained.plant
    rng = np.random.default_rng([seed, 9])
    day = plant.training_days + int(rng.integers(1, 6))
    fault = draw_event(rng, plant, trained.sigmas, day, what="gauge misreads", lasts=False)
    logs, results, _ = plant.live(plant.training_days + 7, seed, [fault])
    (attempt,) = weekly(trained, logs, results, root, 1)
    learned = pl.read_parquet(attempt.model / "wafers.parquet").rename({"lot": "lot_id", "wafer": "wafer_id"})
    learned = learned.filter(pl.col(f"value_{fault.columns[0]}").is_not_null())
    return {
        "promoted": attempt.promoted,
        "misreadings learned": learned.join(results.filter(fault.touches), IDS, how="semi").height,
    }


def two_seeds(plant, root, count):
    """Every pair of some seeds' models, each on a week of other lots."""
    past = plant.run(plant.training_days, 1000, {})
    pairs = list(itertools.combinations(range(SEEDS_TRAINED), 2))

    def train(seed):
        hcm_monitor.train(past, profile=load_profile(plant.profile), model=root / str(seed), seed=seed)

    def compare(seed):
        logs, results, _ = plant.live(plant.training_days + 7, seed, [])
        is_later = plant.training_days <= DAY
        found = hcm_monitor.compare(
            logs.filter(is_later),
            metrology=results.filter(is_later).select(*IDS, "gauge", *plant.sites),
            model=[root / str(each) for each in pairs[seed % len(pairs)]],
            out=root / f"comparison{seed}",
        )
        return {"comparisons": 1, "cannot tell": found.verdict == "cannot tell"}

    every_trial(train, range(SEEDS_TRAINED))
    return every_trial(compare, range(2 * count))


def stream(path, root):
    """With `backtest`'s defaults, and about five attempts."""
    rows = Stream.read(path, seed=0)
    every = max(round(rows.night.max() / 6), 1)
    found = hcm_monitor.backtest(
        rows.rows, profile=profile_of(rows), out=root / path.stem, retrain_every=f"{every}d"
    ).record.retraining
    row = {"stream": path.stem, "every, days": every, "attempts": len(found.attempts)}
    row["promoted"] = sum(each.promoted for each in found.attempts)
    if found.comparison:
        overall = found.comparison.overall
        error = overall.measurements["y"].error
        row |= {"error ÷ one model's": error.change, "low": error.low, "high": error.high}
        row |= {"AURC ÷": overall.measurements["y"].aurc.change}
        row |= {"lots flagged, one": overall.lots_flagged.first, "retrained": overall.lots_flagged.second}
    return row


def in_scratch(check, *arguments):
    with tempfile.TemporaryDirectory() as root:
        return check(*arguments, Path(root))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--lines", nargs="*", default=list(PLANTS))
    parser.add_argument("--data", type=Path)
    parser.add_argument("checks", nargs="*", default=["changed", "scrambled", "gauge", "seeds"])
    args = parser.parse_args()
    checks = {"changed": changed, "scrambled": scrambled, "gauge": gauge}
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    for name in args.lines:
        with tempfile.TemporaryDirectory() as root:
            chosen = list(filter(checks.get, args.checks))
            trained = Trained.on(PLANTS[name], Path(root, "model")) if chosen else None
            for check in chosen:
                rows = pl.DataFrame(every_trial(in_scratch, [checks[check]], [trained], seeds))
                print(f"{name}, {check}, by seed:", markdown(rows), sep="\n", flush=True)
            if "seeds" in args.checks:
                rows = pl.DataFrame(two_seeds(PLANTS[name], Path(root), args.seeds))
                print(f"{name}, two seeds:", markdown(rows.sum()), sep="\n", flush=True)
    if "streams" in args.checks:
        rows = every_trial(in_scratch, [stream], sorted(args.data.glob("streams/*.parquet")))
        print(markdown(pl.DataFrame(rows)))


if __name__ == "__main__":
    main()
