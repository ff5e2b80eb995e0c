"""Real processes replayed a night at a time, with a fifth measured, against what an engineer would build.

python benchmarks/replay.py --data DIR [--seeds 3] [STREAM...]

The product runs as cron would run it: default settings, a history, and nothing but its public functions.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from replay_peers import Stream, replay_peers
from tables import markdown

import hcm_monitor
from hcm_monitor.stats.metrics import aurc
from hcm_monitor.table.reasons import is_doubted

DELAYS = {"same night": 0, "next night": 1}
IDS = ["lot", "wafer"]


def profile_of(stream, **settings):
    context = [name for name in stream.rows.columns if name == "context"]
    return {
        "columns": {"lot": "lot", "wafer": "wafer", "time": "time", "context": context},
        "inputs": ["x_*"],
        "measurements": {"y": {"columns": stream.targets, **settings}},
    }


def train(stream, model, seed):
    hcm_monitor.train(
        stream.rows.filter(stream.night < 0), profile=profile_of(stream), model=model, seed=seed
    )


def runs(stream, model, delay):
    with tempfile.TemporaryDirectory() as root:
        for night in range(stream.night.max() + 1):
            results = stream.rows.filter(
                stream.is_measured & (stream.night == night - delay) & (night >= delay)
            )
            yield hcm_monitor.score(
                stream.rows.filter(stream.night == night).drop(stream.targets),
                metrology=results.select(*IDS, *stream.targets) if results.height else None,
                model=model,
                history=Path(root, "history"),
                out=Path(root, str(night)),
                report=False,
            )


def replay(stream, model, delay):
    """The first prediction reported for each row, in the stream's order."""
    reported = [run.wafers().filter(~pl.col("updated")) for run in runs(stream, model, delay)]
    first = pl.concat(reported).unique(IDS, keep="first")
    return stream.rows.select(IDS).cast(pl.String).join(first, IDS, how="left", maintain_order="left")


def figures(stream, issued, peers):
    def sites(prefix):
        return issued.select(f"{prefix}_{site}" for site in stream.targets).to_numpy()

    is_scored = issued["u_y"].is_not_null().to_numpy()
    rows = stream.is_judged & is_scored
    error = np.abs(sites("pred").mean(1) - stream.y)[rows]
    theirs = {name: (np.abs(prediction - stream.y)[rows], u[rows]) for name, (prediction, u) in peers.items()}
    best = min(theirs, key=lambda name: theirs[name][0].mean())
    truth = stream.rows.select(stream.targets).to_numpy()
    lots = issued.filter(stream.night >= 0).group_by("lot").agg(doubted=is_doubted().any())
    return {
        "error": error.mean() / theirs[best][0].mean(),
        "AURC": aurc(issued["u_y"].to_numpy()[rows], error)
        / min(aurc(u, each) for each, u in theirs.values()),
        "covered": ((sites("lower") <= truth) & (truth <= sites("upper")))[rows].mean(),
        "lots doubted": lots["doubted"].mean(),
        "unscored": 1 - is_scored[stream.night >= 0].mean(),
        "best peer": best,
    }


def summary(results):
    """Means over seeds and then streams, geometric for ratios. Lots doubted are the median stream's."""
    ratios = pl.col("error", "AURC").log().mean().exp()
    shares = pl.col("covered", "lots doubted", "unscored")
    by_stream = results.group_by("results", "stream", maintain_order=True).agg(
        ratios, shares.mean(), pl.col("best peer").mode().sort().first()
    )
    overall = by_stream.group_by("results", maintain_order=True).agg(
        ratios, pl.col("covered").mean(), pl.col("lots doubted").median(), stream=pl.lit("**all**")
    )
    return pl.concat([by_stream, overall], how="diagonal").sort(
        "results", descending=True, maintain_order=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("streams", nargs="*")
    args = parser.parse_args()
    results = []
    for path in sorted(args.data.glob("streams/*.parquet")):
        for seed in range(args.seeds if path.stem in (args.streams or [path.stem]) else 0):
            stream = Stream.read(path, seed)
            with tempfile.TemporaryDirectory() as root:
                train(stream, Path(root, "model"), seed)
                for name, delay in DELAYS.items():
                    issued = replay(stream, Path(root, "model"), delay)
                    found = figures(stream, issued, replay_peers(stream, delay))
                    results.append({"results": name, "stream": path.stem, **found})
    print(markdown(summary(pl.DataFrame(results))))


if __name__ == "__main__":
    main()
