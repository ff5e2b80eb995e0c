"""Whether incidents name the right cause once, contain it, and stop flagging when they are accepted.

python benchmarks/incidents.py [--seeds 10] [--data DIR] [eventful] [healthy] [accepted] [streams]

The product runs as cron would run it, with a history. Results come a night late, and nobody answers, except
in `accepted`.
"""

import argparse
import tempfile
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl
import replay
from cores import every_trial
from eventful_lines import IDS, PLANTS, START, Plant, draw_event
from replay_peers import Stream
from tables import markdown

import hcm_monitor
from hcm_monitor.profile.loading import load_profile

NIGHTS = 91
EVENTS = 6  # in a quarter; half of the quarters get a new product too
KINDS = {
    "wafers move": "process_shift",
    "gauge misreads": "gauge_shift",
    "sensor misreads": "input_shift",
    "setting moves": "input_shift",
    "sensor goes blank": "data_gap",
}
DAY = ((pl.col("processed_at") - START).dt.total_days()).alias("day")


@dataclass(frozen=True)
class Trained:
    plant: Plant
    model: Path
    sigmas: dict[str, float]  # by site and sensor

    @classmethod
    def on(cls, plant, model):
        past = plant.run(plant.training_days, 1000, {})
        quality = hcm_monitor.train(past, profile=load_profile(plant.profile), model=model).quality
        sigmas = {site: quality[plant.measurement_of(site)].error for site in plant.sites}
        return cls(plant, model, sigmas | {name: past[name].std() for name in plant.sensors})

    def nights(self, logs, results, count):
        """Each night's day and run, and the history."""
        first = self.plant.training_days
        with tempfile.TemporaryDirectory() as root:
            for day in range(first, first + count):
                late = results.filter(day - 1 == DAY, first <= DAY).select(*IDS, "gauge", *self.plant.sites)
                run = hcm_monitor.score(
                    logs.filter(day == DAY),
                    metrology=late if late.height else None,
                    model=self.model,
                    history=Path(root, "history"),
                    out=Path(root, str(day)),
                    report=False,
                )
                yield day, run, Path(root, "history")


def names(incident, kind, where):
    return incident.kind == kind and (incident.column, incident.value) == (where or ("", ""))


def first_evidence(event, trained, truth):
    """The night that first has a reading which the event has moved by three σ."""
    if event.what in ("wafers move", "gauge misreads"):
        is_large = event.shift.abs() >= 3 * trained.sigmas[event.columns[0]]
        days = truth.filter(is_large, pl.col("gauge").is_not_null()).select(DAY + 1)
    else:
        days = truth.filter(event.touches).select(DAY)
    return days.to_series().min()


def is_out_of_spec(plant):
    conditions = []
    for each in plant.profile["measurements"].values():
        sites = each.get("columns") or plant.profile["measurements"][each["range_of"]]["columns"]
        low, high = pl.min_horizontal(sites), pl.max_horizontal(sites)
        if "range_of" in each:
            low = high = high - low
        spec = each["spec"]
        for value, limits in [*spec.get("values", {}).items(), (None, spec.get("default", spec))]:
            applies = (
                pl.col("product") == value
                if value
                else ~pl.col("product").is_in(list(spec.get("values", [])))
            )
            conditions.append(
                applies & ((low < limits.get("lower", -np.inf)) | (high > limits.get("upper", np.inf)))
            )
    return pl.any_horizontal(conditions)


def draw_quarter(trained, seed, count):
    rng = np.random.default_rng([seed, 5])
    first = trained.plant.training_days
    days = first + rng.integers(3, NIGHTS - 8, count + 1)
    events = [draw_event(rng, trained.plant, trained.sigmas, int(day)) for day in days[1:]]
    return events, START + timedelta(days=int(days[0])) if count and seed % 2 else None


def quarter(trained, seed, count):
    plant = trained.plant
    events, new_product_from = draw_quarter(trained, seed, count)
    logs, results, truth = plant.live(plant.training_days + NIGHTS, seed, events, new_product_from)
    incidents, wafers, verdicts = {}, [], Counter()
    for day, run, _ in trained.nights(logs, results, NIGHTS):
        incidents[day] = run.record.incidents
        wafers.append(run.wafers().select("status", "reasons", lot_id="lot", wafer_id="wafer"))
        verdicts[run.record.health.verdict] += 1

    wanted = [(KINDS[event.what], event.where, first_evidence(event, trained, truth)) for event in events]
    if new_product_from:
        day = truth.filter(product="new").select(DAY.min()).item()
        wanted.append(("new_context", ("product", "new"), day))
    wanted = [each for each in wanted if each[2] is not None]
    named = [
        any(names(each, kind, where) for day in range(first, first + 3) for each in incidents.get(day, []))
        for kind, where, first in wanted
    ]

    is_flagged = pl.col("status") != "unflagged"
    has_other_flag = pl.col("reasons").list.eval(~pl.element().str.starts_with("follows_bad_lot")).list.any()
    last = pl.concat(wafers).with_columns(
        ever=is_flagged.any().over(IDS), other=has_other_flag.any().over(IDS)
    )
    last = last.unique(IDS, keep="last")
    last = last.join(truth, IDS)
    bad = last.filter(is_out_of_spec(plant))
    touched = pl.any_horizontal(
        pl.col("product") == "new", *(event.touches.fill_null(False) for event in events)
    )
    times = [pl.col("processed_at").is_between(event.since, event.until) for event in events]
    lots = last.group_by("lot_id").agg(
        pl.col("ever", "other").any(),
        touched=touched.any(),
        during=pl.any_horizontal(pl.col("ever") & False, *times).any(),
    )
    untouched = lots.filter(~pl.col("touched"))
    return {
        "events": len(wanted),
        "named": sum(named),
        "incidents": len({each.id for night in incidents.values() for each in night}),
        "bad wafers": bad.height,
        "left unflagged": bad.filter(~is_flagged).height,
        "bad, touched": bad.filter(touched).height,
        "of those unflagged": bad.filter(touched, ~is_flagged).height,
        "untouched lots": untouched.height,
        "ever flagged": untouched["ever"].sum(),
        "only after a bad lot": untouched.filter("ever", other=False).height,
        "untouched, during events": untouched["during"].sum(),
        "ever flagged, during": untouched.filter("during")["ever"].sum(),
        "retrain nights": verdicts["retrain"],
        "recalibrate nights": verdicts["recalibrate"],
    }


def accepted(trained, seed):
    """A lasting change on one tool is accepted on the night that it is named. Later its wafers move."""
    plant = trained.plant
    rng = np.random.default_rng([seed, 6])
    first = plant.training_days
    tool = ("tool", str(rng.choice(plant.values["tool"])))
    what = ("sensor misreads", "setting moves", "wafers move")[seed % 3]
    change = draw_event(rng, plant, trained.sigmas, first + 2, what=what, where=tool, lasts=False)
    fault = draw_event(rng, plant, trained.sigmas, first + 22, what="wafers move", where=tool, lasts=False)
    once = answering(trained, seed, change, fault, most_answers=1)
    each = answering(trained, seed, change, fault, most_answers=NIGHTS) if once["further"] else once
    logs, results, _ = plant.live(first + 30, seed, [])
    wafers = [
        run.wafers().with_columns(night=day - first) for day, run, _ in trained.nights(logs, results, 22)
    ]
    healthy = flagged_lots(wafers, tool)
    return {
        "change": what,
        "lots": len(healthy),
        "flagged, healthy": healthy.sum(),
        **{f"{name}, one answer": value for name, value in once.items()},
        **{f"{name}, all answered": value for name, value in each.items()},
    }


def answering(trained, seed, change, fault, most_answers):
    """Until the fault begins, accepts the change and then further incidents on its tool."""
    first, tool = trained.plant.training_days, change.where
    logs, results, truth = trained.plant.live(first + 30, seed, [change, fault])
    seen = first_evidence(fault, trained, truth)
    wafers, answered, further, is_named = [], set(), set(), False
    for day, run, history in trained.nights(logs, results, seen + 3 - first):
        wafers.append(run.wafers().with_columns(night=day - first))
        for each in run.record.incidents:
            is_further = bool(answered) and each.id not in answered and names(each, each.kind, tool)
            is_first = not answered and names(each, KINDS[change.what], tool)
            if day >= seen:
                is_named |= is_further and each.kind == "process_shift"
                is_named |= each.id in answered and each.state == "ended"  # the fault undid the change
            elif day < first + 22:
                further |= {each.id} if is_further else set()
                if (is_first or is_further) and len(answered) < most_answers:
                    hcm_monitor.ack(each.id, history=history, as_="fine")
                    answered.add(each.id)
    flagged = flagged_lots(wafers, tool).sum()
    return {"answers": len(answered), "further": len(further), "flagged": flagged, "fault named": is_named}


def flagged_lots(wafers, tool):
    """For the tool's lots of nights 8 to 21: whether they came flagged, for other reasons than a spec."""
    own = pl.concat(wafers).filter(~pl.col("updated"), pl.col("night").is_between(8, 21), tool=tool[1])
    is_flagged = pl.col("reasons").list.eval(~pl.element().str.contains("_spec")).list.any()
    return own.group_by("lot").agg(is_flagged.any())["reasons"]


def stream(path):
    rows = Stream.read(path, seed=0)
    kinds, nights, lots = {}, Counter(), []
    with tempfile.TemporaryDirectory() as root:
        replay.train(rows, Path(root, "model"), seed=0)
        for run in replay.runs(rows, Path(root, "model"), delay=1):
            summary = run.record
            kinds |= {each.id: each.kind for each in summary.incidents}
            nights["nights"] += 1
            nights["with a new one"] += any(each.change == "new" for each in summary.incidents)
            nights["retrain"] += summary.health.verdict == "retrain"
            lots.append(run.lots().select("lot", "action"))
    held = pl.concat(lots).group_by("lot").agg((pl.col("action") == "hold").any())["action"].mean()
    return {"stream": path.stem, **nights, "lots ever held": held, **Counter(kinds.values())}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--lines", nargs="*", default=list(PLANTS))
    parser.add_argument("--data", type=Path)
    parser.add_argument("checks", nargs="*", default=["eventful", "healthy", "accepted"])
    args = parser.parse_args()
    checks = {
        "eventful": lambda trained, seed: quarter(trained, seed, EVENTS),
        "healthy": lambda trained, seed: quarter(trained, seed, 0),
        "accepted": accepted,
    }
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    for name in args.lines if set(checks) & set(args.checks) else ():
        with tempfile.TemporaryDirectory() as root:
            trained = Trained.on(PLANTS[name], Path(root, "model"))
            for check in filter(checks.get, args.checks):
                rows = pl.DataFrame(every_trial(checks[check], [trained], seeds))
                sums = rows.group_by("change").sum().sort("change") if check == "accepted" else rows.sum()
                print(
                    f"{name}, {check}, summed over {args.seeds} seeds:", markdown(sums), sep="\n", flush=True
                )
    if "streams" in args.checks:
        rows = every_trial(stream, sorted(args.data.glob("streams/*.parquet")))
        print(markdown(pl.DataFrame(rows).fill_null(0)))


if __name__ == "__main__":
    main()
