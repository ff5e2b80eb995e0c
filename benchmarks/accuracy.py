"""Accuracy and uncertainty of hcm-monitor beside its peers, on the same splits.

OMP_NUM_THREADS=1 python benchmarks/accuracy.py --data DIR [--sets NAME...] [--seeds 3] [--reuse-peers]

The two tables of ratios go in docs/benchmarks.md, and those of each set in accuracy_results.md.
"""

import argparse
import hashlib
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
import sets
from tables import markdown
from uncertainty_metrics import calibration_error

import hcm_monitor
from hcm_monitor.stats import metrics

HERE = Path(__file__).parent
OURS = "hcm-monitor"


def run_product(split, seed):
    with tempfile.TemporaryDirectory() as folder:
        model, run = Path(folder, "model"), Path(folder, "run")
        start = time.process_time()
        hcm_monitor.train(split.train, profile=split.profile(), model=model, seed=seed)
        seconds = time.process_time() - start
        hcm_monitor.score(split.test.drop(split.targets), model=model, out=run, report=False)
        wafers = pl.read_parquet(run / "wafers.parquet")
    pred, upper = (
        wafers.select(f"{kind}_{c}" for c in split.targets).to_numpy() for kind in ("pred", "upper")
    )
    u, sigma = wafers["u_y"].to_numpy(), wafers["sigma_y"].to_numpy()
    return {"pred": pred, "u": u, "sigma": sigma, "half": upper - pred, "seconds": [seconds]}


def run_peer(method, split, seed):
    """Predictions come from a fit on all training rows. A second fit, without a fifth of the lots,
    gives the temperature for sigma and the conformal quantile, and is not timed."""
    from peers import PEERS, holdout  # late, so that --reuse-peers needs neither LightGBM nor CatBoost

    fit = PEERS[method]
    x, y, lot, x_test = sets.matrices(split)
    start = time.process_time()
    predict = fit(x, y, lot, seed)
    seconds = time.process_time() - start
    pred, u = predict(x_test)
    inner, held = holdout(lot, seed + 100, share=0.2)
    held_pred, held_u = fit(x[inner], y[inner], lot[inner], seed)(x[held])
    floor = max(0.2 * np.median(held_u), 1e-12)
    ratio = np.abs(held_pred - y[held]) / np.maximum(held_u, floor)[:, None]
    spread = np.maximum(u, floor)
    half = np.quantile(ratio, min(1, 0.9 * (1 + 1 / len(held)))) * spread[:, None] * np.ones_like(pred)
    return {
        "pred": pred,
        "u": u,
        "sigma": np.sqrt(np.mean(ratio**2)) * spread,
        "half": half,
        "seconds": [seconds],
    }


def _fingerprint(method):
    """Cached results last until the code behind them changes."""
    code = sorted(Path(hcm_monitor.__file__).parent.rglob("*.py")) if method == OURS else [HERE / "peers.py"]
    return hashlib.sha256(b"".join(path.read_bytes() for path in [*code, HERE / "sets.py"])).hexdigest()[:8]


def results(method, name, splits, seed):
    path = HERE / ".cache" / f"{name}-{seed}-{method}-{_fingerprint(method)}.npz"
    if not path.exists():
        runs = [run_product(s, seed) if method == OURS else run_peer(method, s, seed) for s in splits]
        path.parent.mkdir(exist_ok=True)
        np.savez(path, **{key: np.concatenate([run[key] for run in runs]) for key in runs[0]})
    return np.load(path)


def figures(result, y):
    miss, u, sigma = np.abs(result["pred"] - y), result["u"], result["sigma"]
    error = metrics.site_rms(miss)
    return {
        "RMSE": np.sqrt(np.mean(miss**2)),
        "AURC": metrics.aurc(u, error),
        "Spearman": metrics.spearman(u, error),
        "Pearson": metrics.pearson(u, error),
        "top 10%": metrics.error_caught(u, error, 0.1),
        "90% cover": np.mean(miss <= result["half"]),
        "90% width": 2 * result["half"].mean(),
        **{f"{k}σ": np.mean(miss <= k * sigma[:, None]) for k in (1, 2, 3)},
        "calib. error": calibration_error(sigma, error),
        "train s": result["seconds"].mean(),
    }


def against_peers(table, figure):
    """Our figure over each peer's, per set and as a geometric mean: below 1 is a win."""
    wide = table.pivot("set", index="method", values=figure)
    ours, peers = wide.filter(method=OURS).drop("method"), wide.filter(pl.col("method") != OURS)
    peers = pl.concat([peers, peers.min().with_columns(method=pl.lit("best peer of each set"))])
    ratios = peers.with_columns((ours[name][0] / pl.col(name)).alias(name) for name in ours.columns)
    return ratios.with_columns(pl.mean_horizontal(pl.col(ours.columns).log()).exp().alias("geometric mean"))


def stored_peers(name):
    """The peers' rows of one set in accuracy_results.md."""
    section = (HERE / "accuracy_results.md").read_text(encoding="utf-8").split(f"## {name}\n\n")[1]
    header, _, *rows = (line.strip("| ").split(" | ") for line in section.split("\n\n")[0].splitlines())
    table = pl.DataFrame(rows, header, orient="row").filter(pl.col("method") != OURS)
    return table.with_columns(pl.exclude("method").cast(pl.Float64), set=pl.lit(name)).to_dicts()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--sets", nargs="+", default=sets.NAMES, choices=sets.NAMES)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--reuse-peers", action="store_true", help="take their figures from accuracy_results.md"
    )
    args = parser.parse_args()
    methods = [OURS]
    if not args.reuse_peers:
        from peers import PEERS

        methods += PEERS
    rows = []
    for name in args.sets:
        for seed in range(args.seeds):
            splits = sets.load(name, args.data, seed)
            y = np.concatenate([split.test.select(split.targets).to_numpy() for split in splits])
            for method in methods:
                rows.append({"set": name, "method": method} | figures(results(method, name, splits, seed), y))
        if args.reuse_peers:
            rows += stored_peers(name)
    table = pl.DataFrame(rows).fill_nan(None).group_by("set", "method", maintain_order=True).mean()
    for figure in ("AURC", "RMSE"):
        print(f"### {figure}: hcm-monitor ÷ peer\n\n{markdown(against_peers(table, figure), '.2f')}\n")
    for name in args.sets:
        print(f"## {name}\n\n{markdown(table.filter(set=name).drop('set'))}\n")


if __name__ == "__main__":
    main()
