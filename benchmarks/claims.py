"""Whether training tells the truth: its claimed error against later lots, and u against known noise laws.

OMP_NUM_THREADS=1 python benchmarks/claims.py lines measured-lines laws streams [--seeds N] [--data DIR]

The lines and laws are simulated, and have nothing in common with the sample line.
"""

import argparse
import tempfile
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from tables import markdown

import hcm_monitor
from hcm_monitor.stats.metrics import spearman

PROFILE = {
    "columns": {"lot": "lot", "wafer": "wafer", "time": "time", "context": ["context"]},
    "inputs": ["x_*"],
    "measurements": {"y": {"columns": ["y"]}},
}
MEASURED = PROFILE | {"earlier_metrology": {"delay": 0, "share": 0.2}}


def table_of(x, y, lot, context):
    number = np.arange(len(y))
    columns = {"lot": lot, "wafer": number, "context": context, "y": y}
    time = pl.lit(datetime(2026, 1, 1)) + pl.col("wafer") * timedelta(minutes=20)
    inputs = {f"x_{i:02}": column for i, column in enumerate(x.T)}
    return pl.DataFrame(columns | inputs).with_columns(time=time)


def train_and_score(past, later, profile, seed, metrology=None):
    """The claimed quality, and the later wafers as scored without their measurements."""
    targets = profile["measurements"]["y"]["columns"]
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model")
        quality = hcm_monitor.train(past, profile=profile, model=model, seed=seed).quality["y"]
        out = Path(folder, "run")
        run = hcm_monitor.score(later.drop(targets), metrology=metrology, model=model, out=out, report=False)
        truth = later.select(pl.col("lot", "wafer").cast(pl.String), *targets)
        return quality, truth.join(run.wafers(), on=["lot", "wafer"], maintain_order="left")


def against_later(quality, wafers, targets, is_tracked=False):
    wafers = wafers.filter(pl.col("status") != "unscored")
    y, pred, upper = (wafers.select(kind + y for y in targets).to_numpy() for kind in ("", "pred_", "upper_"))
    is_doubted = pl.col("reasons").list.join(" ").str.contains("uncertain|unfamiliar")
    error = np.sqrt(np.nanmean((y - pred) ** 2))
    return {
        "claimed ÷ later error": (quality.tracked_error if is_tracked else quality.error) / error,
        "90% cover": np.mean((np.abs(y - pred) <= upper - pred)[~np.isnan(y)]),
        "lots flagged": wafers.group_by("lot").agg(is_doubted.any())["reasons"].mean(),
    }


def fading(rng, lots, memory):
    """Noise of size 1 that forgets over so many lots."""
    keep = np.exp(-1 / memory)
    values = rng.normal(size=lots)
    for lot in range(1, lots):
        values[lot] = keep * values[lot - 1] + np.sqrt(1 - keep**2) * values[lot]
    return values


PAST_LOTS, LATER_LOTS, SLOTS = 120, 60, 8
LINES = {  # recipes, and what each lot adds that no input shows
    "lot noise, 40 recipes": (40, lambda rng, lots: rng.normal(size=lots)),
    "drift over 10 lots": (4, lambda rng, lots: fading(rng, lots, 10)),
    "random walk": (4, lambda rng, lots: 0.07 * rng.normal(size=lots).cumsum()),
    "lot noise, 20 recipes, drift over 25 lots": (
        20,
        lambda rng, lots: 0.6 * rng.normal(size=lots) + 0.6 * fading(rng, lots, 25),
    ),
}


def line(name, seed, measuring):
    """Ten inputs, of which two wander as a consumable's age does, and so give the time away."""
    rng = np.random.default_rng(seed)
    recipes, unexplained = LINES[name]
    lots = PAST_LOTS + LATER_LOTS
    lot = np.repeat(np.arange(lots), SLOTS)
    recipe = rng.permuted(np.tile(np.arange(recipes), (lots // recipes + 1, 1)), axis=1).ravel()[lot]
    x = 0.7 * rng.normal(size=(lots, 10))[lot] + 0.7 * rng.normal(size=(len(lot), 10))
    x[:, 8] = fading(rng, lots, 15)[lot]
    x[:, 9] = fading(rng, lots, 40)[lot]
    y = (
        x[:, 0]
        + np.tanh(x[:, 1])
        + 0.4 * x[:, 2] * x[:, 3]
        + 0.3 * x[:, 8]
        + rng.normal(size=recipes)[recipe]
    )
    y += unexplained(rng, lots)[lot] + 0.6 * rng.normal(size=len(lot))
    table = table_of(x, y, lot, recipe)
    past, later = table.head(PAST_LOTS * SLOTS), table.tail(LATER_LOTS * SLOTS)
    if not measuring:
        return against_later(*train_and_score(past, later, PROFILE, seed), ["y"])
    metrology = later.filter(rng.random(later.height) < 0.2).select("lot", "wafer", "y")
    return against_later(*train_and_score(past, later, MEASURED, seed, metrology), ["y"], is_tracked=True)


LAW_WAFERS, LAW_LATER = 7500, 20_000
AGE = 29  # the input that is a consumable's age, from 0 to 1
LAWS = {  # the size of the noise, from the inputs and the tool
    "one-sided": lambda x, tool: np.exp(0.4 * x[:, 5]),
    "two-sided": lambda x, tool: 1 + 0.5 * x[:, 5] ** 2,
    "two-sided threshold": lambda x, tool: 1 + (np.abs(x[:, 5]) > 1.2),
    "late in life, worse on one tool": lambda x, tool: 1 + (2 + 3 * (tool == 2)) * x[:, AGE] ** 8,
    "interaction": lambda x, tool: np.exp(0.8 * np.tanh(x[:, 5] * x[:, 6])),
    "corner": lambda x, tool: 1 + 1.5 * ((x[:, 5] > 0.3) & (x[:, 6] < 0)),
    "per tool": lambda x, tool: np.array([1, 1.3, 1.7, 2.4])[tool],
    "many small causes": lambda x, tool: np.exp(0.15 * x[:, 5:13].sum(1)),
    "two-sided, heavy tails": lambda x, tool: 1 + 0.8 * np.abs(x[:, 5]),
    "none": lambda x, tool: np.ones(len(x)),
    "none, heavy tails": lambda x, tool: np.ones(len(x)),
    "none, 300 wafers": lambda x, tool: np.ones(len(x)),
}


def law_wafers(name, seed):
    """The table, and each wafer's true noise."""
    rng = np.random.default_rng(seed)
    wafers = LAW_WAFERS + LAW_LATER
    lot = np.arange(wafers) // 25
    tool = rng.integers(4, size=lot[-1] + 1)[lot]
    x = 0.6 * rng.normal(size=(lot[-1] + 1, 30))[lot] + 0.8 * rng.normal(size=(wafers, 30))
    x[:, AGE] = np.arange(wafers) % 700 / 700
    noise = 0.3 * LAWS[name](x, tool)
    draws = rng.standard_t(3, wafers) if "heavy tails" in name else rng.normal(size=wafers)
    y = x[:, 0] + np.sin(x[:, 1]) + 0.3 * x[:, 2] * x[:, 3] + x[:, AGE] + 0.5 * tool + noise * draws
    return table_of(x, y, lot, tool), noise


def law(name, seed):
    table, noise = law_wafers(name, seed)
    past = table.head(300 if "300 wafers" in name else LAW_WAFERS)
    _, wafers = train_and_score(past, table.tail(LAW_LATER), PROFILE, seed)
    return against_law(wafers["u_y"].to_numpy(), (wafers["y"] - wafers["pred_y"]).abs().to_numpy(), noise)


def against_law(u, error, noise):
    """A law in steps gains Spearman from its ties, which a u never has, so they are also broken at random."""
    noise = noise[-len(u) :]
    untied = noise + 1e-9 * np.random.default_rng(0).random(len(u))
    is_constant = np.ptp(noise) == 0
    return {
        "Spearman ÷ true law's": None if is_constant else spearman(u, error) / spearman(noise, error),
        "with its ties broken": None if is_constant else spearman(u, error) / spearman(untied, error),
        "u: sd ÷ mean": u.std() / u.mean(),
    }


def stream(path):
    """Trained on the first 60% of the lots. Timed rows, and no later measurement."""
    rows = pl.read_parquet(path).sort("time")
    targets = [name for name in rows.columns if name.startswith("y")]
    columns = PROFILE["columns"] | {"context": ["context"] if "context" in rows.columns else []}
    profile = PROFILE | {"columns": columns, "measurements": {"y": {"columns": targets}}}
    is_past = pl.col("time").min().over("lot") < rows["time"][int(0.6 * rows.height)]
    return against_later(*train_and_score(rows.filter(is_past), rows.filter(~is_past), profile, 0), targets)


def show(title, names, measure, seeds):
    rows = [{title: name} | measure(name, seed) for name in names for seed in range(seeds)]
    print(markdown(pl.DataFrame(rows).group_by(title, maintain_order=True).mean()), "\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["lines", "measured-lines", "laws", "streams"])
    parser.add_argument("--seeds", type=int, help="by default 10 for lines and 1 for laws")
    parser.add_argument("--data", type=Path)
    args = parser.parse_args()
    if "lines" in args.parts:
        show("line", LINES, partial(line, measuring=False), args.seeds or 10)
    if "measured-lines" in args.parts:
        show("line, a fifth measured", LINES, partial(line, measuring=True), args.seeds or 10)
    if "laws" in args.parts:
        show("noise law", LAWS, law, args.seeds or 1)
    if "streams" in args.parts:
        paths = {path.stem: path for path in sorted(args.data.glob("streams/*.parquet"))}
        show("stream", paths, lambda name, _: stream(paths[name]), 1)


if __name__ == "__main__":
    main()
