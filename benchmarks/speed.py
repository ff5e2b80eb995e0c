"""Training and scoring speed beside the accuracy benchmark's peers, on 100 inputs and 17 sites.

python benchmarks/speed.py [--wafers 50000] [--sites 17]
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
import sets
import torch
from peers import PEERS
from tables import markdown
from wide_line import COMMAND, INPUTS, PROFILE, SITES, best_of, run, wide_line, write_line

import hcm_monitor
from hcm_monitor.alerts.effects import AlertEffects
from hcm_monitor.calibration.record import load_calibration
from hcm_monitor.model.saved import load_model
from hcm_monitor.scoring.scorer import WaferScorer
from hcm_monitor.scoring.tracking import DriftCorrector
from hcm_monitor.wafers import read_logs

RIVALS = ["deep ensemble", "MC dropout", "LightGBM", "CatBoost"]
FEW_WAFERS = 2000


def ours(folder, train, test):
    seconds = best_of(1, lambda: hcm_monitor.train(train, profile=PROFILE, model=folder))
    stored = load_model(folder)
    model = stored.model
    wafers = read_logs(test, model.profile)[0]
    issuer = WaferScorer(
        DriftCorrector(model, load_calibration(stored), {}, pl.DataFrame(), AlertEffects(model.profile))
    )
    x = wafers.numbers(INPUTS)
    error = model.predict(wafers, x).scores["thickness"].prediction - test.select(SITES).to_numpy()
    name = f"{train.height:,} wafers"
    yield f"{name}: prediction and u", seconds, np.sqrt(np.mean(error**2)), lambda: model.predict(wafers, x)
    yield f"{name}: with intervals, novelty and hints", None, None, lambda: issuer.predict(wafers)
    yield f"{name}: with risks and priorities too", None, None, lambda: issuer.predict_with_risks(wafers)


def rivals(train, test, sites):
    x, y, lot, x_test = sets.matrices(sets.Split(train, test, "lot", INPUTS, SITES, ("tool",)))
    for name in RIVALS:
        start = time.perf_counter()
        some = sites if name in ("LightGBM", "CatBoost") else len(SITES)
        predict = PEERS[name](x, y[:, :some], lot, 0)
        seconds = time.perf_counter() - start
        error = predict(x_test)[0] - test.select(SITES[:some]).to_numpy()
        if some < len(SITES):
            name += f", only {some} of the {len(SITES)} sites"
        print(f"{name}: trained in {seconds:.0f} s", file=sys.stderr)
        yield name, seconds, np.sqrt(np.mean(error**2)), lambda predict=predict: predict(x_test)


def commands(folder):
    night = write_line(folder / "night", 5000, 10**6, measured=0.2)
    lines = {
        "import torch": [sys.executable, "-c", "import torch"],
        "floor: read the night's files": [
            sys.executable,
            "-c",
            f"import polars; polars.read_parquet({str(night)!r})",
        ],
        "score 5,000 wafers, with the report": [
            *COMMAND,
            "score",
            night,
            "--model",
            folder / "model",
            "--out",
            folder / "run",
            "--overwrite",
        ],
        "--help": [*COMMAND, "--help"],
    }
    seconds = [best_of(5, lambda line=line: run(*line)) for line in lines.values()]
    return pl.DataFrame(
        {"command": list(lines), "seconds": seconds, "÷ import torch": np.divide(seconds, seconds[0])}
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wafers", type=int, default=50_000)
    parser.add_argument("--sites", type=int, default=17, help="how many the per-site peers fit")
    args = parser.parse_args()
    train, test = wide_line(args.wafers), wide_line(20_000, first=500_000)
    with tempfile.TemporaryDirectory() as folder:
        entries = [
            *ours(Path(folder, "model"), train, test),
            *ours(Path(folder, "small"), train.head(FEW_WAFERS), test),
            *rivals(train, test, args.sites),
        ]
        turns = [[best_of(2, work) for *_, work in entries] for _ in range(5)]
        rows = [entry[:3] for entry in entries]
        table = pl.DataFrame(rows, ["method", "train s", "RMSE"], orient="row")
        speed = test.height / np.min(turns, axis=0)
        ensemble = speed[table["method"].index_of("deep ensemble")]
        table = table.with_columns(
            pl.Series("wafers/s", speed.astype(int)), pl.Series("÷ ensemble", speed / ensemble)
        )
        print(
            f"{torch.get_num_threads()} threads",
            markdown(table),
            markdown(commands(Path(folder))),
            sep="\n\n",
        )


if __name__ == "__main__":
    main()
