"""The promises, checked on the simulated line, whose true noise is known.

python benchmarks/promises.py [--seeds 3]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from tables import markdown

import hcm_monitor
from hcm_monitor.profile.loading import load_profile
from hcm_monitor.sample.line import EXCURSIONS, PROFILE, SITE_NAMES, simulate
from hcm_monitor.stats.metrics import site_rms, spearman

SITES = {"thickness": SITE_NAMES, "ttv": ["ttv"], "bow": ["bow"], "warp": ["warp"]}
IDS, TARGETS = ["lot_id", "wafer_id"], [*SITE_NAMES, "bow", "warp"]
HAD_WARNING = pl.col("reasons").list.join(" ").str.contains("uncertain|unfamiliar")


def score(logs, model, **options):
    return hcm_monitor.score(
        logs, model=model, out=model.parent / "run", report=False, overwrite=True, **options
    )


def percentile_only():
    """The sample's profile with wide specs and no tolerance, so that every flag falls under the promise."""
    profile = load_profile(PROFILE).model_dump()
    found = profile["measurements"]
    del found["roll_off"]
    found["thickness"] |= {"tolerance": None, "zones": {}, "spec": {"lower": 772, "upper": 778}}
    found["ttv"]["spec"] = {"upper": 2}
    return profile


def against_truth(wafers, truth):
    for name, sites in SITES.items():
        y, noise, u = (
            truth.select(sites).to_numpy(),
            truth[f"noise_{name}"].to_numpy(),
            wafers[f"u_{name}"].to_numpy(),
        )
        pred, upper = (wafers.select(f"{kind}_{c}" for c in sites).to_numpy() for kind in ("pred", "upper"))
        error = site_rms(pred - y)
        yield {
            "measurement": name,
            "RMSE ÷ noise": np.sqrt(np.mean(error**2) / np.mean(noise**2)),
            "Spearman ÷ best": spearman(u, error) / spearman(noise, error),
            "mean u ÷ error": u.mean() / error.mean(),
            "90% cover": np.mean(np.abs(pred - y) <= upper - pred),
        }


def unseen_lots(model, seed):
    healthy = simulate(400, seed, first_lot=1000)
    planted = simulate(40, seed, first_lot=2000, excursions=dict(enumerate(EXCURSIONS * 10)))
    for source, logs in {"training": None, "200 new lots": simulate(200, seed, first_lot=500).logs}.items():
        hcm_monitor.calibrate(logs, model=model)
        faulty = score(planted.logs.drop(TARGETS), model).wafers().with_columns(planted.truth["excursion"])
        first_named = (
            pl.col("unusual_inputs").list.first().struct.field("input").eq_missing(pl.col("excursion"))
        )
        result = score(healthy.logs.drop(TARGETS), model)
        lots = {
            "healthy lots flagged": result.lots().select(HAD_WARNING.mean()).item(),
            "excursions flagged": faulty.group_by("lot").agg(HAD_WARNING.any())["reasons"].mean(),
            "cause named first": faulty.select(first_named.mean()).item(),
        }
        yield from (
            {"calibrated on": source} | row | lots for row in against_truth(result.wafers(), healthy.truth)
        )


def catch_rate(model, seed):
    """Out-of-tolerance thickness errors among the tenth chosen each night, over a random tenth's."""
    unseen = pl.read_parquet(model / "unseen.parquet")
    errors = site_rms(np.column_stack([unseen[f"pred_{c}"] - unseen[f"measured_{c}"] for c in SITE_NAMES]))
    tolerance = float(np.nanquantile(errors, 0.95))
    hcm_monitor.calibrate(model=model, tolerance={"thickness": tolerance})
    over, caught = 0, 0
    for day in range(20):
        line = simulate(20, seed, first_lot=3000 + 20 * day)
        result = score(line.logs.drop(TARGETS), model, capacity=50)
        pred = result.wafers().select(f"pred_{c}" for c in SITE_NAMES).to_numpy()
        large = line.truth.filter(site_rms(pred - line.truth.select(SITE_NAMES).to_numpy()) > tolerance)
        over, caught = over + large.height, caught + large.join(asked(result), IDS).height
    return {"seed": seed, "over tolerance": over / 10_000, "caught ÷ random": caught / over / 0.1}


def asked(result):
    chosen = pl.read_csv(result.out / "measure_next.csv", infer_schema=False)
    return chosen.select(lot_id="lot", wafer_id="wafer")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        models, rows, caught = [Path(folder, str(seed)) for seed in range(args.seeds)], [], []
        for seed, model in enumerate(models):
            hcm_monitor.train(simulate(240, seed).logs, profile=percentile_only(), model=model, seed=seed)
            rows += unseen_lots(model, seed)
            caught.append(catch_rate(model, seed))
        table = pl.DataFrame(rows).group_by("calibrated on", "measurement", maintain_order=True).mean()
        print(markdown(table), markdown(pl.DataFrame(caught)), sep="\n\n")


if __name__ == "__main__":
    main()
