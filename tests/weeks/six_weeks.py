"""Six eventful weeks of a simulated line, scored night by night and told as text.

python tests/weeks/six_weeks.py            rewrites expected.txt; read its diff before you commit it
python tests/weeks/six_weeks.py --train    first trains the two models again, which changes every night
"""

import shutil
import sys
import tempfile
from collections import Counter
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl

import hcm_monitor
from hcm_monitor.sample import line
from hcm_monitor.sample.line import Event, in_logs

HERE = Path(__file__).parent
EXPECTED = HERE / "expected.txt"
NIGHTS, TRAINING_DAYS, LOTS_PER_DAY, WAFERS, MEASURED, CAPACITY = 42, 12, 10, 8, 3, 6
IDS = ["lot_id", "wafer_id"]
SITES = ("thk_01", "thk_06", "thk_08")
RESULTS = [*SITES, "bow"]
INPUTS = [
    "incoming_thickness",
    "incoming_bow",
    "dsp_pressure",
    "dsp_upper_speed",
    "dsp_lower_speed",
    "dsp_slurry_flow",
    "dsp_slurry_temp",
    "dsp_polish_time",
    "dsp_pad_hours",
    "dsp_vibration",
]


def day(number):
    """Night N scores the wafers from day(N) to day(N + 1), and the results of the day before."""
    return line.START + timedelta(days=TRAINING_DAYS + number - 1)


def event(what, columns, size, where, since, until=99):
    return Event(what=what, columns=columns, size=size, where=where, since=day(since), until=day(until))


FAULT = event("wafers move", SITES, 1.1, ("tool", "DSP-1"), 3.4, 9)
HARMLESS = event("wafers move", ("bow",), 3.5, ("tool", "DSP-2"), 11.3)
GAUGE = event("gauge misreads", SITES, -1.0, ("gauge", "G2"), 16.5, 21)
SETTING = event("setting moves", ("dsp_slurry_temp",), 3.5, ("tool", "DSP-3"), 21.2, 25)
BLANK = event("sensor goes blank", ("dsp_slurry_flow",), 0, ("tool", "DSP-4"), 25, 28)
NEW_PAD = event("wafers move", SITES, -0.6, ("tool", "DSP-4"), 30)
BAD_LOT = event("wafers move", SITES, 3.0, ("lot_id", "L141"), 14)
LATE_FAULT = event("wafers move", ("bow",), -4.5, ("tool", "DSP-3"), 34.3, 39)  # spans the change of model
EVENTS = [FAULT, HARMLESS, GAUGE, SETTING, BLANK, NEW_PAD, BAD_LOT, LATE_FAULT]
NEW_PRODUCT_FROM, REWORK_NIGHT, SECOND_MODEL_NIGHT = 27, 16, 37
MISTYPED_LOT, CORRECTION_NIGHT = "L232", 26


def profile(upper=777.2):
    return {
        "name": "Six weeks",
        "columns": {
            "lot": "lot_id",
            "wafer": "wafer_id",
            "time": "processed_at",
            "measured_at": "measured_at",
            "context": ["tool", "product"],
            "gauge": "gauge",
        },
        "inputs": INPUTS,
        "measurements": {
            "thickness": {"columns": list(SITES), "unit": "µm", "spec": {"lower": 772.6, "upper": upper}},
            "ttv": {"range_of": "thickness", "spec": {"upper": 1.6}},
            "bow": {"columns": ["bow"], "unit": "µm", "spec": {"lower": -13, "upper": 15}},
        },
        "training": {"width": 12, "steps": 600},
    }


NEW_SPEC = profile(upper=776.4)


def wafers():
    """Each wafer with its inputs and readings. Lot L142 is the third of night 14."""
    lots = (TRAINING_DAYS + NIGHTS) * LOTS_PER_DAY
    lot, slot = np.divmod(np.arange(lots * line.SLOTS), line.SLOTS)
    minutes = lot * (24 * 60 // LOTS_PER_DAY) + 5 * slot
    rng = np.random.default_rng(0)
    own = {
        "lot_id": pl.Series(
            [f"L{n:03}".replace("L-", "T") for n in lot - (TRAINING_DAYS - 1) * LOTS_PER_DAY]
        ),
        "processed_at": np.datetime64(line.START, "us") + minutes.astype("timedelta64[m]"),
        "gauge": rng.choice(["G1", "G2"], lots)[lot],
    }
    moved = line.simulate(lots).logs.with_columns(**own).select(SETTING.shift).to_series().to_numpy()
    found = line.simulate(lots, settings={SETTING.columns[0]: moved})
    is_new = pl.Series(lot % 7 == 0) & (pl.col("processed_at") >= day(NEW_PRODUCT_FROM))
    table = (
        found.logs.with_columns(*found.truth.select(RESULTS), **own)
        .with_columns(
            product=pl.when(is_new).then(pl.lit("P3")).otherwise("product"),
            measured_at=pl.col("processed_at") + timedelta(days=1),
            is_measured=(slot < MEASURED) & (lot % 5 != 4),
        )
        .filter(slot < WAFERS)
    )
    return in_logs(table, EVENTS).with_columns(pl.col(RESULTS).round(line.DECIMALS))


def logs_of(table):
    return table.select(*IDS, "processed_at", "tool", "product", *INPUTS)


def results_of(table):
    return table.select(*IDS, "measured_at", "gauge", *RESULTS)


def train_models():
    """The second learns from the weeks before it comes, less the lots of their faults."""
    table = wafers()
    is_faulty = FAULT.touches | GAUGE.touches | BAD_LOT.touches | LATE_FAULT.touches
    recent = pl.col("processed_at").is_between(day(24), day(SECOND_MODEL_NIGHT - 1), closed="left")
    lessons = {
        "first": (table.filter(pl.col("processed_at") < day(1)), profile()),
        "second": (table.filter(recent, ~is_faulty), NEW_SPEC),
    }
    for name, (rows, settings) in lessons.items():
        model = HERE / "models" / name
        measured = results_of(rows.filter(pl.col("wafer_id") <= "04"))
        hcm_monitor.train(logs_of(rows), metrology=measured, profile=settings, model=model, overwrite=True)
        hcm_monitor.calibrate(model=model)
        for unused in ("card.html", "wafers.parquet"):
            (model / unused).unlink()


def deliveries(table):
    """For each night, the files that are new or changed, by name."""
    bad = table.filter(BAD_LOT.touches)
    delay = day(REWORK_NIGHT + 0.99) - bad["processed_at"].max()
    reworked = bad.with_columns(
        pl.col("processed_at", "measured_at") + delay,
        pl.col("dsp_polish_time") + 5,
        pl.col(SITES) - BAD_LOT.size,
        is_measured=True,
    )
    table = pl.concat([table, reworked]).filter(pl.col("processed_at") >= day(1))
    is_mistyped = (pl.col("lot_id") == MISTYPED_LOT) & (pl.col("wafer_id") == "01")
    right, typed = table, table.with_columns(pl.col("bow") + 20 * is_mistyped)

    def of_night(rows, time, night):
        return rows.filter(pl.col(time).is_between(day(night), day(night + 1), closed="left"))

    def results(rows, night):
        return {
            f"metrology/{night:02}": results_of(of_night(rows.filter("is_measured"), "measured_at", night))
        }

    nights = {}
    for night in range(1, NIGHTS + 1):
        nights[night] = {f"logs/{night:02}": logs_of(of_night(table, "processed_at", night))}
        nights[night] |= results(typed, night) if night > 1 else {}
    nights[CORRECTION_NIGHT] |= results(right, int(MISTYPED_LOT[1:3]) + 1)
    return nights


def answer(history, kind, where, as_):
    """By kind and place, so that the story goes on if an incident has another id, or is not found."""
    ids = [
        each.id
        for each in hcm_monitor.incidents(history=history)
        if (each.kind, each.column, each.value) == (kind, *where)
    ]
    for id in ids:
        hcm_monitor.ack(id, history=history, as_=as_, by="engineer")
    return f"{kind} at {'='.join(where)} is answered {as_}: {', '.join(ids) or 'there is none'}"


def act(night, history, model):
    """What people do before this night's run, in words."""
    match night:
        case 7:
            yield answer(history, "process_shift", FAULT.where, "real")
        case 15:
            yield answer(history, "process_shift", HARMLESS.where, "fine")
        case 30:
            hcm_monitor.maintenance(history=history, where="tool=DSP-4", at=NEW_PAD.since, by="engineer")
            yield "a maintenance of tool=DSP-4 is recorded"
        case 33:
            hcm_monitor.calibrate(model=model, profile=NEW_SPEC)
            yield "the upper limit of thickness is lowered"
    if night == SECOND_MODEL_NIGHT:
        shutil.rmtree(model)
        shutil.copytree(HERE / "models/second", model)
        yield "the second model takes over"


def happenings(night):
    for each in EVENTS:
        words = f"{each.what} at {'='.join(each.where)} ({', '.join(each.columns)})"
        if day(night) <= each.since < day(night + 1):
            yield words
        if day(night) <= each.until < day(night + 1):
            yield f"no longer: {words}"
    others = [
        (REWORK_NIGHT, f"{BAD_LOT.where[1]} is reworked"),
        (int(MISTYPED_LOT[1:3]) + 1, f"a bow of {MISTYPED_LOT} is mistyped"),
        (CORRECTION_NIGHT, f"the bow of {MISTYPED_LOT} is corrected"),
        (NEW_PRODUCT_FROM, "product P3 begins"),
    ]
    yield from (words for when, words in others if when == night)


def told(result):
    """The lines of one night."""
    summary, rows = result.summary, result.wafers()
    yield f"outcome {summary['outcome']}, health {(summary['health'] or {}).get('verdict')}"
    yield "counts " + " ".join(f"{name}={count}" for name, count in summary["counts"].items() if count)
    for each in summary["incidents"]:
        place = f"{each['column']}={each['value']}" if each["column"] else "line"
        state = f"{each['state']} {each['change']} lots={len(each['lots'])}{' holds' * each['holds']}"
        yield f"incident {each['id']} {each['kind']} {place} {state}"
    if summary["blind_spots"]:
        yield "blind " + " ".join(sorted(spot["kind"] for spot in summary["blind_spots"]))
    came_back = set(rows.filter("updated")["lot"])
    for lot, action, reasons in result.lots().sort("lot").select("lot", "action", "reasons").rows():
        if action != "none" or lot in came_back:
            yield " ".join(["lot", lot, *["(back)"] * (lot in came_back), action, *sorted(reasons)])
    listed = result.out / "measure_next.csv"
    if listed.exists():
        counts = Counter(pl.read_csv(listed)["lot"])
        yield " ".join(["measure", *(f"{lot}×{count}" for lot, count in sorted(counts.items()))])
    means = rows.filter(~pl.col("updated")).select(
        "pred_thk_01", "pred_ttv", "pred_bow", "u_thickness", "u_ttv", "u_bow"
    )
    yield "mean " + " ".join(f"{each.name}={each.cast(pl.Float64).mean():.3f}" for each in means)


def story(root):
    """Live through the weeks in the empty folder `root`."""
    model, history = shutil.copytree(HERE / "models/first", root / "model"), root / "history"
    for folder in ("logs", "metrology"):
        (root / folder).mkdir()
    lines = []
    for night, files in deliveries(wafers()).items():
        lines.append(f"night {night}")
        lines += [f"  # {words}" for words in [*act(night, history, model), *happenings(night)]]
        for name, rows in files.items():
            rows.write_parquet(root / f"{name}.parquet")
        result = hcm_monitor.score(
            root / "logs",
            metrology=root / "metrology",
            model=model,
            history=history,
            out=root / f"runs/{night:02}",
            capacity=CAPACITY,
            report=False,
        )
        lines += [f"  {words}" for words in told(result)]
    return lines


if __name__ == "__main__":
    if "--train" in sys.argv:
        train_models()
    with tempfile.TemporaryDirectory() as scratch:
        EXPECTED.write_text("\n".join(story(Path(scratch))) + "\n", encoding="utf-8", newline="\n")
