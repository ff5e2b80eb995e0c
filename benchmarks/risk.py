"""Whether risks come true, and whether derived figures keep their intervals.

python benchmarks/risk.py [--seeds 5] [--data DIR] [simulated] [streams]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import replay
from cores import every_trial
from replay_peers import Stream
from tables import markdown

import hcm_monitor
from hcm_monitor.sample.line import SITE_NAMES, SITES, simulate

TRAINING_LOTS = 200
LATER_LOTS = 400
RISK_RANGES = {"1%": (0.005, 0.02), "5%": (0.03, 0.08), "20%": (0.15, 0.27), "50%": (0.4, 0.6)}
FIGURES = {
    "mean": {"mean_of": "zoned.edge"},
    "std": {"std_of": "zoned"},
    "range": {"range_of": "zoned"},
    "flatness": {"flatness_of": "zoned"},
    "difference": {"difference_of": ["zoned.edge", "zoned.centre"]},
}
IDS = ["lot_id", "wafer_id", "processed_at", "tool"]


def polishing(seed):
    """The sample line. Bow stands for a measurement without zones."""
    line = simulate(TRAINING_LOTS + LATER_LOTS, seed, measured=1)
    inputs = line.logs.select(*IDS, pl.col("^(dsp|incoming)_.*$").replace(-999, None))
    sites = dict(zip(SITE_NAMES, SITES.tolist(), strict=True))
    return inputs.with_columns(line.truth.select(*SITE_NAMES, plain_1="bow")), sites


def deposition(seed):
    """Unlike the sample: 37 sites whose errors are smooth across the wafer, have Student's tails with four
    degrees of freedom, are skewed at the edge, and move with those of a second measurement at five sites."""
    rng = np.random.default_rng(seed)
    lot = np.repeat(np.arange(TRAINING_LOTS + LATER_LOTS), 25)
    wafers = len(lot)
    rings = [
        radius * np.exp(2j * np.pi * np.arange(n) / n) for radius, n in ((0, 1), (50, 6), (95, 12), (140, 18))
    ]
    place = np.concatenate(rings)
    edge = (np.abs(place) / 140) ** 4
    x = 0.6 * rng.normal(size=(lot.max() + 1, 12))[lot] + 0.8 * rng.normal(size=(wafers, 12))
    level = 2 * x[:, 0] + np.sin(2 * x[:, 1]) + 0.5 * (lot % 3)
    best = 300 + level[:, None] + np.outer(x[:, 2], edge) + np.outer(0.7 * x[:, 3], place.real / 140)

    covariance = np.exp(-np.abs(place[:, None] - place) / 90)
    smooth = rng.normal(size=best.shape) @ np.linalg.cholesky(covariance).T
    common = 0.5 * rng.normal(size=lot.max() + 1)[lot] + 0.5 * rng.normal(size=wafers)
    size = (0.3 + 0.25 * np.abs(x[:, 4])) / np.sqrt(rng.chisquare(4, wafers) / 4)
    error = smooth + common[:, None] - np.outer(rng.exponential(size=wafers) - 1, edge)
    second = 10 + x[:, :1] + size[:, None] * (common[:, None] + 0.5 * rng.normal(size=(wafers, 5)))

    names = [f"thk_{number}" for number in range(len(place))]
    table = pl.DataFrame(
        {
            "lot_id": lot,
            "wafer_id": np.arange(wafers) % 25,
            "processed_at": np.datetime64("2026-01-01", "us") + np.arange(wafers) * np.timedelta64(3, "m"),
            "tool": (lot % 3).astype(str),
            **{f"dsp_{i}": values for i, values in enumerate(x.T)},
            **{f"plain_{i}": values for i, values in enumerate(second.T)},
            **dict(zip(names, (best + size[:, None] * error).T, strict=True)),
        }
    )
    return table, {name: [at.real, at.imag] for name, at in zip(names, place, strict=True)}


def profile_of(table, sites):
    zones = {"edge": {"radius": {"lower": 120}}, "centre": {"radius": {"upper": 75}}}
    return {
        "columns": {"lot": "lot_id", "wafer": "wafer_id", "time": "processed_at", "context": ["tool"]},
        "inputs": table.select("^(dsp|incoming)_.*$").columns,
        "measurements": {
            "plain": {"columns": ["plain_*"]},
            "zoned": {"columns": list(sites), "sites": sites, "zones": zones},
            **{name: dict(formula) for name, formula in FIGURES.items()},
        },
    }


def limits_of(values, share):
    lower, upper = np.nanquantile(values, [share, 1 - share])
    return {"lower": float(lower), "upper": float(upper)}


def add_specs(profile, held_out, sites):
    """From the training wafers, so that a few percent fail each."""
    found = profile["measurements"]
    for name in FIGURES:
        found[name]["spec"] = limits_of(held_out[f"measured_{name}"].to_numpy(), 0.015)
    found["plain"]["spec"] = limits_of(held_out.select("^measured_plain_.*$").to_numpy(), 0.015)
    at_edge = [f"measured_{name}" for name, at in sites.items() if np.hypot(*at) >= 120]
    found["zoned"]["spec"] = limits_of(held_out.select("^measured_thk_.*$").drop(at_edge).to_numpy(), 0.015)
    found["zoned"]["zones"]["edge"]["spec"] = limits_of(held_out.select(at_edge).to_numpy(), 0.005)


def simulated_wafers(line, seed):
    """Each later wafer's risks and intervals with nothing measured, beside what a gauge would have found."""
    table, sites = line(seed)
    profile = profile_of(table, sites)
    past, later = table.head(25 * TRAINING_LOTS), table.tail(25 * LATER_LOTS)
    with tempfile.TemporaryDirectory() as root:
        model = Path(root, "model")
        hcm_monitor.train(past, profile=profile, model=model, seed=seed)
        add_specs(profile, pl.read_parquet(model / "unseen.parquet"), sites)
        hcm_monitor.calibrate(model=model, profile=profile)
        blind, seen = (
            hcm_monitor.score(logs, model=model, out=Path(root, name), report=False).wafers()
            for name, logs in {"blind": later.drop("^(thk|plain)_.*$"), "seen": later}.items()
        )
    kinds = {"risk_plain": "sites", "risk_zoned": "zones", "risk": "any"}
    kinds |= {f"risk_{name}": "derived figures" for name in FIGURES}
    about = {"line": pl.lit(line.__name__), "seed": seed}
    risks = [
        blind.select(**about, of=pl.lit(kind), risk=column, is_out=seen[column])
        for column, kind in kinds.items()
    ]
    intervals = [
        blind.select(
            **about,
            figure=pl.lit(name),
            covered=pl.lit(seen[f"measured_{name}"]).is_between(
                pl.col(f"lower_{name}"), pl.col(f"upper_{name}")
            ),
        )
        for name in FIGURES
    ]
    return pl.concat(risks), pl.concat(intervals)


def simulated(args):
    found = every_trial(simulated_wafers, (polishing, deposition), range(args.seeds))
    risks, intervals = (pl.concat(tables) for tables in zip(*found, strict=True))
    cells = []
    for band, ends in RISK_RANGES.items():
        by_seed = (
            risks.filter(pl.col("risk").is_between(*ends))
            .group_by("line", "of", "seed", maintain_order=True)
            .agg(pl.col("risk", "is_out").mean())
        )
        error = (pl.col("is_out") - pl.col("risk")).std() / pl.len().sqrt()
        means = by_seed.group_by("line", "of", maintain_order=True).agg(
            pl.col("risk", "is_out").mean(), error=error
        )
        for line, of, risk, rate, error in means.iter_rows():
            cell = f"{100 * risk:.1f}, {100 * rate:.1f} ± {200 * (error or 0):.1f}"
            cells.append({"line": line, "risk of": of, "band": f"near {band}", "cell": cell})
    print("Given, and found ± two standard errors over seeds, in percent:")
    print(
        markdown(
            pl.DataFrame(cells)
            .pivot("band", values="cell")
            .sort("line", descending=True, maintain_order=True)
        )
    )
    covered = intervals.group_by("line", "figure", maintain_order=True).agg(pl.col("covered").mean())
    print("", "90% intervals cover:", markdown(covered.pivot("figure", values="covered")), sep="\n")


def expected_and_found(stream, model, spec):
    """Of the later wafers that are never measured."""
    hcm_monitor.calibrate(model=model, profile=replay.profile_of(stream, spec=spec))
    values = stream.rows.select(stream.targets).to_numpy()
    is_out = ((values < spec["lower"]) | (values > spec["upper"])).any(1)
    row = {}
    for name, delay in replay.DELAYS.items():
        risk = replay.replay(stream, model, delay)["risk"].to_numpy()
        rows = stream.is_judged & ~np.isnan(risk)
        row |= {"found": is_out[rows].sum(), f"expected, {name}": round(risk[rows].sum())}
    return row


def stream_rows(path):
    stream = Stream.read(path, seed=0)
    rows = []
    with tempfile.TemporaryDirectory() as root:
        model = Path(root, "model")
        replay.train(stream, model, seed=0)
        for name, basis in {"all": stream.rows, "training": stream.rows.filter(stream.night < 0)}.items():
            spec = limits_of(basis.select(stream.targets).to_numpy(), 0.025)
            rows.append(
                {"percentiles of": name, "stream": path.stem} | expected_and_found(stream, model, spec)
            )
    return pl.DataFrame(rows)


def streams(args):
    rows = pl.concat(every_trial(stream_rows, sorted(args.data.glob("streams/*.parquet"))))
    print(markdown(rows.sort("percentiles of", maintain_order=True)))


def main():
    parts = {"simulated": simulated, "streams": streams}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("parts", nargs="*")
    args = parser.parse_args()
    for name in args.parts or parts:
        parts[name](args)


if __name__ == "__main__":
    main()
