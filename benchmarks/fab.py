"""Figures on public fab data, and on a wrapped predictor, through the public API.

python benchmarks/fab.py --data DIR [CHECK...]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import peers
import polars as pl
import sets
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict

import hcm_monitor
from hcm_monitor.profile.loading import load_profile
from hcm_monitor.stats.metrics import spearman
from hcm_monitor.wafers import read_logs

PROFILES = Path(__file__).parents[1] / "profiles"
SEEDS = range(3)


def fit_and_score(train, test, profile, seed=0, metrology=None):
    """Return the scored test wafers, and the result of training."""
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model")
        trained = hcm_monitor.train(train, profile=profile, model=model, seed=seed, metrology=metrology)
        result = hcm_monitor.score(test, model=model, out=Path(folder, "run"), report=False)
        return result.wafers(), trained


def bosch(data, profile="bosch_etch.yaml"):
    """Leaving one lot out, with none of its wafers measured."""
    table = pl.read_parquet(data / "bosch_etch/wafers.parquet")
    settings = read_logs(table, load_profile(PROFILES / profile))[1]
    sites = settings.targets("si_etch")
    scored = []
    for lot in table["lot_number"].unique():
        held = table.filter(lot_number=lot)
        with tempfile.TemporaryDirectory() as folder:
            model = Path(folder, "model")
            hcm_monitor.train(table.filter(pl.col("lot_number") != lot), profile=settings, model=model)
            blind = hcm_monitor.score(held.drop(sites), model=model, out=Path(folder, "blind"), report=False)
            seen = hcm_monitor.score(held, model=model, out=Path(folder, "seen"), report=False)
            scored.append(blind.wafers().with_columns(seen.wafers().select("^measured_.*$")))
    wafers = pl.concat(scored)
    found = {}
    for name in settings.measurements:
        measured, predicted, upper = (
            wafers.select(f"{kind}_{site}" for site in settings.targets(name)).to_numpy()
            for kind in ("measured", "pred", "upper")
        )
        error = np.abs(measured - predicted)
        found[f"{name}: RMSE µm"] = np.sqrt(np.nanmean(error**2))
        found[f"{name}: 90% cover"] = (error <= upper - predicted)[~np.isnan(error)].mean()
    return found


def bosch_nine_sites(data):
    return bosch(data, "bosch_nine_sites.yaml")


def _cmp_mse(wafers, folder):
    labels = pl.read_csv(folder / "CMP-test-removalrate.csv").select(
        wafer=pl.format("{}/{}", "WAFER_ID", "STAGE"), y="AVG_REMOVAL_RATE"
    )
    test = labels.join(wafers, "wafer", validate="1:1")
    assert test["pred_AVG_REMOVAL_RATE"].count() == labels.height
    return ((test["y"] - test["pred_AVG_REMOVAL_RATE"]) ** 2).mean()


def cmp_table(data):
    """Official split, outlying labels included. The tracker has the training labels, and no test label."""
    folder = data / "phm2016_cmp"
    test = pl.read_parquet(folder / "wafers_test.parquet").drop("AVG_REMOVAL_RATE")
    files = folder / "wafers_train.parquet", test
    runs = (fit_and_score(*files, PROFILES / "phm_cmp.yaml", seed) for seed in SEEDS)
    return {f"test MSE, seed {seed}": _cmp_mse(wafers, folder) for seed, (wafers, _) in enumerate(runs)}


def cmp_traces(data):
    """Official split. Likewise, from the traces."""
    folder, profile = data / "phm2016_cmp", PROFILES / "phm_cmp_traces.yaml"
    files = folder / "trace_train.parquet", folder / "trace_test.parquet"
    runs = (fit_and_score(*files, profile, seed, folder / "CMP-training-removalrate.csv") for seed in SEEDS)
    return {f"test MSE, seed {seed}": _cmp_mse(wafers, folder) for seed, (wafers, _) in enumerate(runs)}


def lam(data):
    """Five folds of healthy wafers, each scored beside the faults. There is no geometry, so the run
    order stands in for a measurement; the novelty index does not use it."""
    table = pl.read_parquet(data / "tables/lam9600_etch.parquet")
    profile = {
        "columns": {"wafer": "wafer", "context": ["experiment"]},
        "inputs": table.columns[table.columns.index("n_samples") :],
        "measurements": {"order": {"columns": ["run_order"]}},
        "training": {"steps": 50},
    }
    healthy = table.filter(is_fault=False)
    faults = table.filter(is_fault=True)
    found = []
    for seed in SEEDS:
        fold = np.random.default_rng(seed).permutation(healthy.height) % 5
        for k in range(5):
            test = pl.concat([healthy.filter(fold == k), faults])
            novelty = fit_and_score(healthy.filter(fold != k), test, profile)[0]["novelty"].to_numpy()
            found.append(roc_auc_score(test["is_fault"].to_numpy(), novelty))
    return {"AUROC": np.mean(found)}


def steel(data):
    """A random fifth held out, three times."""
    table = pl.read_parquet(data / "tables/steel_plates.parquet")
    inputs = table.columns[:-1]
    table = table.with_row_index("row")
    rows = []
    profile = {
        "columns": {"wafer": "row"},
        "inputs": inputs,
        "measurements": {"fault": {"columns": ["fault"], "kind": "class"}},
    }
    for seed in SEEDS:
        held = np.random.default_rng(seed).permutation(table.height) < table.height // 5
        train, test = table.filter(~held), table.filter(held)
        wafers = fit_and_score(train, test, profile, seed)[0]
        wrong = wafers["error_fault"].to_numpy() > 0
        forest = ExtraTreesClassifier(300, random_state=seed)
        forest.fit(train.select(inputs).to_numpy(), train["fault"])
        votes = forest.predict_proba(test.select(inputs).to_numpy())
        missed = forest.classes_[votes.argmax(1)] != test["fault"].to_numpy()
        rows.append(
            {
                "accuracy": 1 - wrong.mean(),
                "AUROC": roc_auc_score(wrong, wafers["u_fault"].to_numpy()),
                "extra trees accuracy": 1 - missed.mean(),
                "extra trees AUROC": roc_auc_score(missed, -votes.max(1)),
            }
        )
    return pl.DataFrame(rows).mean().row(0, named=True)


def secom(data):
    """Forward in time, with each day as a lot."""
    table = pl.read_parquet(data / "tables/secom.parquet").sort("time")
    table = table.with_columns(day=pl.col("time").dt.date().cast(pl.String))
    profile = {
        "columns": {"lot": "day", "wafer": "row", "time": "time"},
        "inputs": ["V*"],
        "measurements": {"label": {"columns": ["label"], "kind": "class"}},
    }
    early = table["day"] <= table["day"][int(0.6 * table.height)]
    wafers, trained = fit_and_score(table.filter(early), table.filter(~early), profile)
    wafers = wafers.drop_nulls("u_label")
    failed = (wafers["measured_label"] == "1").to_numpy()
    wrong = wafers["error_label"].to_numpy() > 0
    return {
        "mistakes": wrong.mean(),
        "always pass": failed.mean(),
        "AUROC": roc_auc_score(wrong, wafers["u_label"].to_numpy()),
        "warnings": trained.quality["label"].warnings,
    }


def wrapped(data):
    """Simulated: u around a LightGBM column, against a LightGBM model of that column's error."""
    rows = []
    for seed in SEEDS:
        (split,) = sets.load("sample", data, seed)
        for site in ("thk_01", "bow"):
            train, test = split.train.drop_nulls(site), split.test.drop_nulls(site)
            own = sets.Split(train, test, split.lot, split.inputs, [site], split.context)
            x, y, lot, x_test = sets.matrices(own)
            booster = peers.stopped_booster(x, y[:, 0], lot, seed)
            held_out = cross_val_predict(booster, x, y[:, 0], cv=peers.folds(lot, seed))
            guess = booster.fit(x, y[:, 0]).predict(x_test)
            theirs = peers.lightgbm_error_model(x, np.abs(held_out - y[:, 0]), lot, seed).predict(x_test)
            profile = own.profile(origin={"column": "legacy"})
            train = train.with_columns(legacy=held_out)
            test = test.with_columns(legacy=guess)
            wafers = fit_and_score(train, test, profile, seed)[0]
            u, error = wafers["u_y"].to_numpy(), wafers["error_y"].to_numpy()
            rows.append({"Spearman of u": spearman(u, error), "of LightGBM": spearman(theirs, error)})
    return pl.DataFrame(rows).mean().row(0, named=True)


CHECKS = {f.__name__: f for f in (bosch, bosch_nine_sites, cmp_table, cmp_traces, lam, steel, secom, wrapped)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=", ".join(CHECKS))
    args = parser.parse_args()
    for name in args.checks or CHECKS:
        for figure, value in CHECKS[name](args.data).items():
            shown = f"{value:.4g}" if isinstance(value, float) else value
            print(f"| {name} | {figure} | {shown} |", flush=True)


if __name__ == "__main__":
    main()
