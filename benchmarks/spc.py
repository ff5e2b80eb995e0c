"""How often healthy lots cross the control limits, whether a shift is seen, and Cpk against the truth.

python benchmarks/spc.py [--data DIR]

The lots are simulated. With --data, real streams are charted instead.
"""

import argparse
import itertools
import tempfile
import time
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
from scipy.special import ndtr
from tables import markdown

import hcm_monitor
from hcm_monitor.stats.capability import Spec, Subgroups, Values, capability, control_limits, share_limits

SIZES = (1, 3, 25)
MIXES = {
    "1": (1, 0, 0),
    "3": (0, 1, 0),
    "25": (0, 0, 1),
    "even": (1 / 3, 1 / 3, 1 / 3),
    "mostly 1": (0.8, 0.1, 0.1),
    "mostly 25": (0.1, 0.1, 0.8),
}
LOTS_IN_A_CASE = 30_000
random = np.random.default_rng(26)


def lot_numbers(sizes):
    return np.repeat(np.arange(len(sizes)), sizes)


def normal(lot, between, sites=1):
    """Draw (wafers, sites), with a sigma of 1 within a lot."""
    return between * random.normal(size=(lot[-1] + 1, 1))[lot] + random.normal(size=(len(lot), sites))


def is_beyond(values, lot, floor=None):
    lots = Subgroups.of(values).pooled(lot)
    count = len(lots.count)
    _, lower, upper = control_limits(lots, np.ones(count, dtype=bool), np.zeros(count), floor)
    return (lots.mean[:, 0] < lower) | (lots.mean[:, 0] > upper)


def by_size(sizes, crossed):
    return {str(size): 100 * crossed[sizes == size].mean() for size in SIZES if size in sizes}


def crossings(draw, lots, mix, floor=None):
    """Give the percent of healthy lots of each size that cross the limits of their chart."""
    sizes = random.choice(SIZES, (LOTS_IN_A_CASE // lots, lots), p=MIXES[mix])
    crossed = np.array([is_beyond(draw(lot), lot, floor) for lot in map(lot_numbers, sizes)])
    return by_size(sizes, crossed)


def span_over(cases):
    rates = pl.from_dicts(cases, infer_schema_length=None)
    return {size: f"{rates[size].min():.2f} to {rates[size].max():.2f}" for size in map(str, SIZES)}


def healthy_lots():
    rows = []
    for lots in (8, 25, 100):
        cases = [
            crossings(lambda lot, between=between: normal(lot, between), lots, mix)
            for between in (0, 0.2, 0.5, 1.5, 5)
            for mix in MIXES
        ]
        rows.append({"process": f"normal, {lots} lots", **span_over(cases)})
    skewed = {
        "range of 3 sites": lambda lot: np.ptp(normal(lot, 0, 3), axis=1, keepdims=True),
        "range of 13 sites": lambda lot: np.ptp(normal(lot, 0, 13), axis=1, keepdims=True),
        "absolute value": lambda lot: np.abs(normal(lot, 0.5)),
        "lognormal": lambda lot: np.exp(0.4 * normal(lot, 0.7)),
    }
    for name, draw in skewed.items():
        for floor, words in ((0.0, "minimum 0"), (None, "no minimum stated")):
            cases = [crossings(draw, 50, mix, floor) for mix in MIXES]
            rows.append({"process": f"{name}, {words}", **span_over(cases)})
    print("Percent of healthy lots beyond the limits, by wafers measured:")
    print(markdown(pl.DataFrame(rows)))


def shifted_lots():
    """The last of 50 lots of mixed sizes moves by some sigmas of a single wafer."""
    rows = []
    for between, shift in itertools.product((0, 0.5, 1.5), (2, 4)):
        sizes = random.choice(SIZES, (3_000, 50))
        crossed = []
        for lot in map(lot_numbers, sizes):
            values = normal(lot, between)
            values[lot == lot[-1]] += shift * np.hypot(between, 1)
            crossed.append(is_beyond(values, lot)[-1])
        row = {"between ÷ within": str(between), "shift": shift}
        for size, seen in by_size(sizes[:, -1], np.array(crossed)).items():
            sigmas = shift * np.hypot(between, 1) / np.sqrt(between**2 + 1 / int(size))
            row[size] = f"{seen:.0f} ({100 * ndtr(sigmas - 3):.0f})"
        rows.append(row)
    print("Percent of shifted lots beyond the limits (and beyond the true ones, if they were known):")
    print(markdown(pl.DataFrame(rows)))


def healthy_days():
    """A class with 2% rejects, whose rate may differ from lot to lot. Five lots a day, for 90 days."""
    rows = []
    for wafers in (1, 3, 25):
        row = {"wafers a lot": wafers}
        for name, concentration in (("independent", 1e6), ("by lot", 20)):
            rates = random.beta(0.02 * concentration, 0.98 * concentration, (200, 90, 5))
            shares = random.binomial(wafers, rates).mean(axis=2) / wafers
            crossed = [days > share_limits(days, np.full(90, 5.0 * wafers))[1] for days in shares]
            row[name] = 100 * np.mean(crossed)
        rows.append(row)
    print("Percent of healthy days beyond a p chart's limit:")
    print(markdown(pl.DataFrame(rows), ".2f"))


def bad_days():
    """One day of 50 wafers has many rejects, among days with 2%."""
    rows = []
    for days in (5, 7, 13, 30):
        row = {"days": days}
        for rate in (0.2, 0.5):
            is_bad = np.arange(days) == days // 2
            shares = random.binomial(50, np.where(is_bad, rate, 0.02), (1_000, days)) / 50
            seen = [(each > share_limits(each, np.full(days, 50.0))[1])[is_bad] for each in shares]
            row[f"{rate:.0%} rejects"] = 100 * np.mean(seen)
        rows.append(row)
    print("Percent of bad days beyond a p chart's limit:")
    print(markdown(pl.DataFrame(rows), ".0f"))


def whole_product(root, between):
    """Nine sites with a fixed roll-off, and their TTV. A fifth of the lots are measured at three sites."""
    sizes = random.choice(SIZES, 1_900, p=(0.45, 0.35, 0.2))
    lot = lot_numbers(sizes)
    sites = [f"thk_{number}" for number in range(9)]
    thickness = 775 + 0.1 * normal(lot, between, 9) + 0.05 * random.normal(size=(len(lot), 1))
    thickness[:, 5:] -= 0.6
    is_short = random.random(len(sizes)) < 0.2
    thickness[is_short[lot], 3:] = np.nan
    thickness[random.random(thickness.shape) < 0.02] = np.nan
    logs = pl.DataFrame(thickness, sites).fill_nan(None)
    logs = logs.with_columns(
        lot=lot,
        wafer=np.arange(len(lot)),
        time=datetime(2026, 1, 1) + pl.Series(lot) * timedelta(hours=1),
        force=random.normal(size=len(lot)),
    )
    profile = {
        "columns": {"lot": "lot", "wafer": "wafer", "time": "time"},
        "inputs": ["force"],
        "measurements": {"thk": {"columns": sites}, "ttv": {"range_of": "thk"}},
        "training": {"steps": 100},
    }
    hcm_monitor.train(logs.filter(lot < 100), profile=profile, model=root / "model")
    history = root / "history"
    hcm_monitor.score(logs.filter(lot >= 100), model=root / "model", history=history, out=root / "run")
    for row in hcm_monitor.trends(history=history, out=root / "site").capability:
        crossed = np.isin(np.arange(len(sizes)), np.array(row.limits.beyond, dtype=int))
        for name, is_kind in (("nearly all", ~is_short), ("centre", is_short)):
            is_counted = is_kind & (np.arange(len(sizes)) >= 100)
            if row.measurement == "thk" or name != "centre":
                case = {"between ÷ within": str(between), "measurement": row.measurement, "sites": name}
                yield case | {
                    "lots": int(is_counted.sum()),
                    **by_size(sizes[is_counted], crossed[is_counted]),
                }


def index_against_truth(name, lots, between, means, sds):
    """The true index is 1.67, and lots have 1, 3 or 5 wafers."""
    spec = Spec(lower=float(np.min(means - 5 * np.hypot(sds, between))), upper=None)
    row = {"sites": name, "lots": lots, "between ÷ within": str(between)}
    found = {"short_term": [], "overall": []}
    started = time.process_time()
    for _ in range(200 if len(means) > 100 else 1_000):
        lot = lot_numbers(random.choice((1, 3, 5), lots))
        wafers = means + sds * normal(lot, 0, len(means)) + between * random.normal(size=(lots, 1))[lot]
        sums = Subgroups.of(wafers).pooled(lot)
        for term, indices in found.items():
            index = capability(Values(sums, np.zeros(sums.count.shape), sums), spec, term)
            indices.append((index.value, index.lower, index.upper))
    for title, indices in zip(("Cpk", "Ppk"), found.values(), strict=True):
        value, lower, upper = np.array(indices).T
        row[f"median {title}"] = np.median(value)
        row[f"{title}'s range holds"] = f"{np.mean((lower <= 5 / 3) & (upper >= 5 / 3)):.0%}"
    return row | {"ms": round(1e3 * (time.process_time() - started) / len(value))}


def indices():
    one = np.ones(1)
    many = np.ones(1_000)
    is_first = np.arange(1_000) == 0
    cases = [
        *(("1", lots, between, one, one) for lots in (8, 25, 100) for between in (0, 2)),
        ("9, with a roll-off", 25, 0, -6.0 * (np.arange(9) > 4), np.ones(9)),
        ("1,000 alike", 25, 0, many, many),
        ("1,000 alike", 25, 1, many, many),
        ("1,000, one 2 sigma low", 25, 0, -2.0 * is_first, many),
        ("1,000, one with twice the sigma", 25, 0, many, many + is_first),
    ]
    print("Indices whose true value is 1.67:")
    print(markdown(pl.DataFrame(index_against_truth(*case) for case in cases), ".2f"))


def real_stream(path):
    """Measure 1, 3 or all rows of a lot. Shuffling the lots takes out the drift, and keeps their spread."""
    rows = pl.read_parquet(path).sort("time")
    rows = rows.with_columns(level=pl.mean_horizontal("^y.*$")).drop_nulls("level")
    for context in rows.partition_by("context") if "context" in rows.columns else [rows]:
        lots = [lot["level"].to_numpy() for lot in context.partition_by("lot")]
        row = {"stream": path.stem, "lots": len(lots)}
        for name, order in (("in time", np.arange), ("shuffled", random.permutation)):
            sizes = random.choice(SIZES, (50, len(lots)))
            crossed = []
            crossed_one_pair = []
            for own in sizes:
                ordered = [lots[place] for place in order(len(lots))]
                measured = [random.permutation(lot)[:size] for lot, size in zip(ordered, own, strict=True)]
                means = np.array([[each.mean()] for each in measured])
                lot = lot_numbers([len(each) for each in measured])
                crossed.append(is_beyond(np.concatenate(measured)[:, None], lot))
                crossed_one_pair.append(is_beyond(means, np.arange(len(means))))
            for title, found in ((name, crossed), (f"{name}, one pair of limits", crossed_one_pair)):
                row[title] = ", ".join(f"{rate:.1f}" for rate in by_size(sizes, np.array(found)).values())
        yield row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    args = parser.parse_args()
    if args.data:
        rows = [row for path in sorted(args.data.glob("streams/*.parquet")) for row in real_stream(path)]
        print("Percent of lots beyond the limits, with 1, 3 and up to 25 rows measured:")
        print(markdown(pl.DataFrame(rows)))
        return
    healthy_lots()
    shifted_lots()
    healthy_days()
    bad_days()
    with tempfile.TemporaryDirectory() as scratch:
        rows = [row for between in (0, 1) for row in whole_product(Path(scratch) / str(between), between)]
    print("Percent of healthy lots beyond the limits, through `score` and `trends`:")
    print(markdown(pl.DataFrame(rows), ".2f"))
    indices()


if __name__ == "__main__":
    main()
