"""How few wafers an escape target takes, against a guard band, and whether the target is kept.

python benchmarks/escapes.py streams --data DIR [--seeds 0 1 2]
python benchmarks/escapes.py changing --data DIR
python benchmarks/escapes.py faults [--seeds 0 ... 9] [--lines polishing etching]
python benchmarks/escapes.py healthy [--seeds 0 ... 9]
python benchmarks/escapes.py cost

The first two are of real processes, through the public functions and a history. The others are simulated.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl
from cores import every_trial
from eventful_lines import PLANTS, START
from replay import IDS, profile_of
from replay_peers import Stream
from tables import markdown

import hcm_monitor
from hcm_monitor.backtesting.escapes import Truth, count_escapes, guard_bands, replayed_table
from hcm_monitor.backtesting.replay import Sampling, replay_days
from hcm_monitor.calibration.record import load_calibrated
from hcm_monitor.evaluation.replay import is_among
from hcm_monitor.sample.line import Event, in_logs
from hcm_monitor.scoring.verdicts import out_of_spec
from hcm_monitor.wafers import read_logs

STREAMS = ("cmp", "debutanizer", "flotation", "polymer", "ladle")
ROUNDS = 3
QUARTER = 90  # days
FAULTS = 9  # in a quarter
A_DAY_LATE = Sampling(None, timedelta(days=1))


def limits_of(later):
    """Such that 5% of each context's later wafers are bad."""

    def limits(rows):
        return {"lower": rows["y"].quantile(0.025, "linear"), "upper": rows["y"].quantile(0.975, "linear")}

    if "context" not in later.columns:
        return limits(later)
    return {"by": "context", "values": {value: limits(rows) for (value,), rows in later.group_by("context")}}


def measured_in_rounds(later, root):
    """Each day: score the logs, and then three times measure what is listed and score the results."""
    measured = later.select(IDS).clear()
    options = {"model": root / "model", "history": root / "history", "report": False}
    for (day,), logs in later.group_by(pl.col("time").dt.date(), maintain_order=True):
        run = hcm_monitor.score(logs.drop("y"), out=root / f"{day}", **options)
        for turn in range(ROUNDS):
            listed = pl.read_csv(run.out / "measure_next.csv", infer_schema=False).join(
                measured, IDS, how="anti"
            )
            if listed.height:
                measured = pl.concat([measured, listed.select(IDS)])
                results = later.join(listed, IDS, how="semi").select(*IDS, "y")
                run = hcm_monitor.score([], metrology=results, out=root / f"{day}-{turn}", **options)
    return measured, run.record.sampling


def stream_row(name, stream, seed):
    rows = stream.rows.with_columns(pl.col(IDS).cast(pl.String))
    later = rows.filter(stream.night >= 0)
    profile = profile_of(stream, spec=limits_of(later)) | {"sampling": {"escapes": "1%"}}
    with tempfile.TemporaryDirectory() as root:
        model = Path(root, "model")
        hcm_monitor.train(rows.filter(stream.night < 0), profile=profile, model=model, seed=seed)
        profile = load_calibrated(model).profile
        measured, summary = measured_in_rounds(later, Path(root))
    table = later.rename({"y": "measured_y"})
    is_bad, is_measured = out_of_spec(table, profile), is_among(table, measured)
    escaped = (is_bad & ~is_measured).sum()
    no_holds = Truth(is_bad, lot=np.arange(table.height), period=np.zeros(table.height, dtype=int))
    theirs, _ = no_holds.of_plans(guard_bands(table, profile)).least_measured(escaped, np.ones(1))
    return {
        "stream": name,
        "measured": is_measured.mean(),
        "guard band": theirs / table.height,
        "ratio": is_measured.sum() / theirs,
        "escaped %": 100 * escaped / table.height,
        "expected %": summary.expected_ppm / 1e4,
        "wafers": table.height,
    }


def streams(args):
    found = {name: Stream.read(args.data / f"streams/{name}.parquet", 0) for name in STREAMS}
    return by_stream(found, args.seeds or range(3))


def changing(args):
    """Four dimensions, one at a time, of a line whose settings keep changing after training."""
    whole = Stream.read(args.data / "streams/liveline.parquet", 0)
    found = {}
    for site in whole.targets[:4]:
        has_value = whole.rows[site].is_not_null()
        rows = whole.rows.with_columns(y=site).drop(whole.targets).filter(has_value)
        found[f"liveline {site}"] = replace(whole, rows=rows, targets=["y"], night=whole.night[has_value])
    return by_stream(found, args.seeds or range(1))


def by_stream(found, seeds):
    rows = pl.DataFrame(every_trial(lambda name, seed: stream_row(name, found[name], seed), found, seeds))
    figures = [
        pl.col("measured", "guard band").mean(),
        pl.col("ratio").log().mean().exp(),
        (pl.col("escaped %", "expected %") * pl.col("wafers")).sum() / pl.col("wafers").sum(),
        pl.col("ratio").max().alias("worst seed"),
    ]
    each = rows.group_by("stream", maintain_order=True).agg(figures)
    return pl.concat([each, rows.select(pl.lit("**all**").alias("stream"), *figures)])


def tool_fault(rng, plant, table, day, days):
    """Of 1.5 to 3.5 times the spread of the process, at some sites of one tool. No input shows it."""
    sites = plant.parts[rng.integers(2)]
    since = START + timedelta(days=day)
    return Event(
        what="wafers move",
        columns=sites,
        size=rng.choice([-1, 1]) * rng.uniform(1.5, 3.5) * table[sites[0]].std(),
        where=("tool", str(rng.choice(plant.values["tool"]))),
        since=since,
        until=since + timedelta(days=days),
    )


def trained(plant, seed, model):
    """On the fab's own sparse sample."""
    logs, results, _ = plant.live(plant.training_days, seed, [])
    results = results.select("lot_id", "wafer_id", "gauge", *plant.sites)
    hcm_monitor.train(logs, metrology=results, profile=plant.profile, model=model, seed=seed)


def replayed(plant, logs, model, target):
    hcm_monitor.calibrate(model=model, escapes=target)
    loaded = load_calibrated(model)
    later = logs.drop("^best_.*$").filter(
        pl.col("processed_at") >= START + timedelta(days=plant.training_days)
    )
    wafers = read_logs(later, loaded.profile, scoring=True)[0]
    replay = replay_days(loaded, wafers, A_DAY_LATE, lambda done, total: None)
    return replay, replayed_table(replay.predictions, wafers, loaded.profile), loaded.profile


def quarter_rows(name, seed):
    plant = PLANTS[name]
    rng = np.random.default_rng([seed, 5])
    logs = plant.run(plant.training_days + QUARTER, seed, {})
    starts = plant.training_days + QUARTER * rng.random(FAULTS)
    lengths = np.exp(rng.uniform(np.log(0.25), np.log(10), FAULTS))  # days
    logs = in_logs(logs, [tool_fault(rng, plant, logs, *each) for each in zip(starts, lengths, strict=True)])
    with tempfile.TemporaryDirectory() as root:
        trained(plant, seed, Path(root, "model"))
        for target in (1000, 5000):
            replay, table, profile = replayed(plant, logs, Path(root, "model"), target / 1e6)
            found = count_escapes(table, profile, replay, None, table.group_by("lot").len("wafers"))
            is_safe = is_among(table, replay.asked) | table["lot"].is_in(replay.lots_held).to_numpy()
            months = table.select(
                month=pl.col("time").dt.strftime("%Y-%m"),
                escaped=pl.Series(out_of_spec(table, profile) & ~is_safe),
            )
            truth = dict(months.group_by("month").agg(1e6 * pl.col("escaped").mean()).iter_rows())
            summary = replay.summary
            yield {
                "line": name,
                "target": target,
                "bad ppm": 1e6 * found.bad_wafers / table.height,
                "escaped ppm": found.row("target").ppm,
                "expected ppm": summary.expected_ppm,
                "called back ppm": 1e6 * found.called_back / table.height,
                "measured": found.share.share,
                "held unmeasured": found.held_unmeasured,
                "guard band": found.guard_band.share,
                "as safe": found.row("guard_band_as_safe").share,
                "months in range": np.mean(
                    [each.low_ppm <= truth[each.month] <= each.high_ppm for each in summary.months]
                ),
                "contradicted": float(summary.is_contradicted),
            }


def faults(args):
    quarters = every_trial(lambda *trial: list(quarter_rows(*trial)), args.lines, args.seeds or range(10))
    return (
        pl.DataFrame([row for rows in quarters for row in rows])
        .group_by("line", "target", maintain_order=True)
        .agg(pl.all().mean(), pl.col("escaped ppm").max().alias("worst quarter"))
    )


def healthy_row(seed, root):
    """A month of the polishing line, and then a lasting fault on one tool. Results are a day late."""
    plant = PLANTS["polishing"]
    logs = plant.run(plant.training_days + 36, seed, {}).drop("^best_.*$")
    fault = tool_fault(np.random.default_rng([seed, 6]), plant, logs, plant.training_days + 30.5, 99)
    logs = in_logs(logs, [fault]).filter(
        pl.col("processed_at") >= START + timedelta(days=plant.training_days)
    )
    trained(plant, seed, root / "model")
    hcm_monitor.calibrate(model=root / "model", escapes="1000 ppm")
    options = {"model": root / "model", "history": root / "history", "report": False}
    row = {}
    results = logs.clear()
    for night, wafers in enumerate(
        logs.with_columns(day=pl.col("processed_at").dt.date()).partition_by("day")
    ):
        metrology = results.select("lot_id", "wafer_id", "gauge", *plant.sites) if results.height else None
        run = hcm_monitor.score(
            wafers.drop("day", "gauge", *plant.sites), metrology=metrology, out=root / str(night), **options
        )
        listed = pl.read_csv(run.out / "measure_next.csv", infer_schema=False)
        results = logs.join(listed, left_on=["lot_id", "wafer_id"], right_on=IDS, how="semi")
        if night == 29:
            row["measured before it"] = run.record.sampling.share_measured
        if first := results.filter(fault.touches)["processed_at"].min():
            row.setdefault("hours to a listed wafer", (first - fault.since) / timedelta(hours=1))
        if night >= 30 and any((each.column, each.value) == fault.where for each in run.record.incidents):
            return row | {"nights to the incident": night - 30}
    return row


def healthy(args):
    def trial(seed):
        with tempfile.TemporaryDirectory() as root:
            return {"seed": seed} | healthy_row(seed, Path(root))

    return pl.DataFrame(every_trial(trial, args.seeds or range(10)))


def cost(args):
    """A backtest of 50 nights over one training on the same earlier lots."""
    rows = []
    for name, plant in PLANTS.items():
        logs = plant.run(125, 0, {}).drop("^best_.*$")
        with tempfile.TemporaryDirectory() as root:
            started = time.perf_counter()
            hcm_monitor.train(
                logs.head(int(0.6 * logs.height)), profile=plant.profile, model=Path(root, "model")
            )
            trained_at = time.perf_counter()
            record = hcm_monitor.backtest(logs, profile=plant.profile, out=Path(root, "out")).record
            ratio = (time.perf_counter() - trained_at) / (trained_at - started)
        rows.append({"line": name, "nights": len(record.nights), "trainings": ratio})
    return pl.DataFrame(rows)


def main():
    checks = {each.__name__: each for each in (streams, changing, faults, healthy, cost)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("check", choices=checks)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--lines", nargs="+", default=list(PLANTS))
    args = parser.parse_args()
    print(markdown(checks[args.check](args)))


if __name__ == "__main__":
    main()
