"""The pages of a simulated line: their sizes, the cost of a refresh, and Cpk against the truth.

python benchmarks/pages.py [--nights 365] [--keep DIR] [--data DIR]

A night has 500 wafers. A fifth are measured, and their results come a night late. A folder that --keep
has filled is used again. With --data, real streams are replayed instead.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl
import yaml
from cores import every_trial
from nights import megabytes, real
from tables import markdown

import hcm_monitor
from hcm_monitor.sample.line import (
    LOTS_PER_DAY,
    PROFILE,
    SITE_NAMES,
    START,
    Event,
    in_logs,
    in_truth,
    simulate,
)
from hcm_monitor.stats.capability import Spec

TRAINING_DAYS = 12
TARGETS = [*SITE_NAMES, "bow", "warp"]
TIMED_NIGHTS = 5
CHARTED_NIGHTS = 13 * 7


def day(night):
    return START + timedelta(days=TRAINING_DAYS + night)


def events_of(nights):
    """A shift that a maintenance ends, and one that goes on."""
    thin_edge = {"columns": tuple(SITE_NAMES[5:]), "size": -0.5, "where": ("tool", "DSP-1")}
    return [
        Event(what="wafers move", **thin_edge, since=day(nights - 25), until=day(nights - 18)),
        Event(what="wafers move", columns=("bow",), size=3, where=("tool", "DSP-3"), since=day(nights - 5)),
    ]


def train(root, seed):
    profile = yaml.safe_load(PROFILE.read_text(encoding="utf-8")) | {"training": {"steps": 600}}
    logs = simulate(TRAINING_DAYS * LOTS_PER_DAY, seed).logs
    hcm_monitor.train(logs, profile=profile, model=root / "model", overwrite=True)


def line_of(night, lots=LOTS_PER_DAY):
    return simulate(lots, first_lot=(TRAINING_DAYS + night) * LOTS_PER_DAY, measured=0.2)


def write_night(root, night, events):
    logs = in_logs(line_of(night).logs, events)
    results = logs.select("lot_id", "wafer_id", *TARGETS).filter(pl.col("warp").is_not_null())
    logs.drop(TARGETS).write_parquet(root / "logs" / f"{night}.parquet")
    if (root / "late.parquet").exists():
        (root / "late.parquet").rename(root / "metrology" / f"{night}.parquet")
    results.write_parquet(root / "late.parquet")


def run_nights(root, nights):
    for name in ("logs", "metrology"):
        (root / name).mkdir(parents=True)
    train(root, seed=0)
    events = events_of(nights)
    folders = {name: root / name for name in ("metrology", "model", "history")}
    for night in range(nights):
        write_night(root, night, events)
        if night == nights - 12:
            train(root, seed=1)
        hcm_monitor.score(root / "logs", **folders, out=root / "runs" / str(night))
        if night == nights - 18:
            hcm_monitor.maintenance(
                history=root / "history", where="tool=DSP-1", at=day(night), note="New pad"
            )


def cpu_seconds(*words):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-m", "hcm_monitor", *words], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def costs(root, nights):
    """Some further nights, each as cron would run it."""
    refresh = ["trends", "--history", root / "history", "--out", root / "site"]
    print(f"The first build took {cpu_seconds(*refresh):.1f} s.")
    score = [
        "score",
        root / "logs",
        *(f"--{name}={root / name}" for name in ("metrology", "model", "history")),
    ]
    done = len(list(root.glob("logs/*")))
    seconds = []
    for night in range(done, done + TIMED_NIGHTS):
        write_night(root, night, events_of(nights))
        seconds.append([cpu_seconds(*score, "--out", root / "runs" / str(night)), cpu_seconds(*refresh)])
    of_score, of_refresh = np.median(seconds, axis=0)
    print(f"score {of_score:.2f} s, refresh {of_refresh:.2f} s: {of_refresh / of_score:.2f} times.")


def sizes(root, nights):
    large = hcm_monitor.score(
        line_of(nights, 200).logs, model=root / "model", out=root / "large", overwrite=True
    )
    pages = {
        "A night of 500 wafers": root / "runs" / str(nights - 1) / "report.html",
        "A night of 5,000 wafers": large.report,
        "The site's first page": root / "site/index.html",
        "Its largest page": max(root.glob("site/*.html"), key=lambda path: path.stat().st_size),
        "Its catalogue of lots": root / "site/lots/catalogue.js",
    }
    for name, path in pages.items():
        print(f"{name}: {path.stat().st_size / 1e6:.2f} MB")
    print(
        f"The site: {megabytes(root / 'site'):.0f} MB, of which reports {megabytes(root / 'site/nights'):.0f}"
    )


def true_spread(wafers, site):
    """The mean, and the short-term and overall standard deviations, by the textbook."""
    values = wafers.select("lot", "time", value=site).drop_nulls("value")
    value = pl.col("value")
    lots = values.group_by("lot").agg(pl.col("time").min(), value.mean(), squares=value.var(0) * pl.len())
    step = lots.sort("time", "lot")["value"].diff().abs().mean()
    short_term = np.sqrt((step / 1.128) ** 2 + lots["squares"].sum() / values.height)
    return values["value"].mean(), short_term, values["value"].std()


def over_truth(row, wafers, sites):
    """Each index as a ratio to the true one. With no spec, the limit is put four sigma above the mean."""
    spreads = np.array([true_spread(wafers, site) for site in sites])  # (sites, 3)
    floor = 0 if row.distribution == "gamma" else None
    spec = Spec(lower=row.lower_spec, upper=row.upper_spec, floor=floor)
    ratios = {}
    for name, found in (("all", row.all.capability), ("measured", row.measured.capability)):
        for title, place, site, mean, sd in (
            ("Cpk", 1, found.cpk_site, found.cpk_site_mean, found.short_term_sd),
            ("Ppk", 2, found.ppk_site, found.ppk_site_mean, found.overall_sd),
        ):
            true = spreads
            if found.cpk is None:
                true = spreads[[sites.index(site)]]
                spec = Spec(lower=None, upper=true[0, 0] + 4 * true[0, 2])
            index = spec.index(np.array([mean]), np.array([sd]))[0]
            ratios[f"{title}, {name}"] = index / spec.index(true[:, 0], true[:, place]).min()
    return {"measurement": f"{row.measurement} {row.zone}", "where": row.where, **ratios}


def of_place(wafers, where):
    pairs = [] if where == "whole line" else [part.split(" ", 1) for part in where.split(", ")]
    return wafers.filter(True, *(pl.col(column).cast(pl.String) == value for column, value in pairs))


def capability(root, nights):
    done = len(list(root.glob("logs/*")))
    truth = pl.concat(line_of(night).truth for night in range(max(0, done - CHARTED_NIGHTS), done))
    centre, edge = SITE_NAMES[:5], SITE_NAMES[5:]
    truth = in_truth(truth, events_of(nights)).with_columns(
        lot="lot_id",
        time="processed_at",
        ttv=pl.max_horizontal(SITE_NAMES) - pl.min_horizontal(SITE_NAMES),
        roll_off=pl.mean_horizontal(edge) - pl.mean_horizontal(centre),
    )
    zones = {"edge": edge, "centre": centre}
    rows = hcm_monitor.trends(history=root / "history", out=root / "site").capability
    table = pl.DataFrame(
        over_truth(row, of_place(truth, row.where), zones.get(row.zone, [row.measurement])) for row in rows
    )
    print(f"Over {table.height} rows, the least and greatest ratio to the truth:")
    print(markdown(pl.concat([table.min(), table.max()]).drop("measurement", "where"), ".3f"))


def real_capability(root, path):
    """The truth is what measuring every wafer gave."""
    real(root, path)
    rows = hcm_monitor.trends(history=root / "history", out=root / "site", weeks=5000).capability
    scored = pl.read_parquet(root / "history/runs/*/predictions.parquet", columns=["lot", "wafer"])
    wafers = pl.read_parquet(path).with_columns(pl.col("lot", "wafer").cast(pl.String))
    wafers = wafers.join(scored, ["lot", "wafer"], how="semi")
    sites = [name for name in wafers.columns if name.startswith("y")]
    largest = [row for row in rows if row.measured.wafers >= 30]
    return [
        over_truth(row, of_place(wafers, row.where), sites) | {"measurement": path.stem} for row in largest
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nights", type=int, default=365)
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--data", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = args.keep or Path(scratch)
        if args.data:
            streams = sorted(args.data.glob("streams/*.parquet"))
            found = every_trial(lambda path: real_capability(root / path.stem, path), streams)
            print(markdown(pl.DataFrame([row for rows in found for row in rows]), ".2f"))
            return
        if not (root / "history").exists():
            run_nights(root, args.nights)
        costs(root, args.nights)
        sizes(root, args.nights)
        capability(root, args.nights)


if __name__ == "__main__":
    main()
