"""Every command and its Python call, on a small and a large input, beside a month of a simulated line.

python benchmarks/commands.py [--keep DIR] [NAME...]

Times are CPU seconds. A command is compared with starting Python and importing polars and numpy, in turns.
Each try has a fresh copy of the model and the history. A folder that --keep has filled is used again.
"""

import argparse
import contextlib
import shutil
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import polars as pl
from floor import call_seconds, command_seconds
from pages import TARGETS, TRAINING_DAYS, line_of, run_nights
from tables import markdown
from wide_line import COMMAND

import hcm_monitor
from hcm_monitor.sample.line import LOTS_PER_DAY, PROFILE, simulate

NIGHTS = 30
IMPORTS = [sys.executable, "-c", "import polars, numpy"]
TRIES = 5  # of a command that takes under LONG
LONG = 4  # seconds
MODEL = {"model": "model"}
HISTORY = {"history": "history"}


@dataclass(frozen=True)
class Case:
    verb: str
    size: str
    argument: str | None = None
    options: dict = field(default_factory=dict)

    def command(self):
        words = [self.verb, *filter(None, [self.argument])]
        for name, value in self.options.items():
            option = name.strip("_").replace("_", "-")
            for each in value if isinstance(value, list) else [value]:
                words.append(f"--no-{option}" if each is False else f"--{option}={each}")
        return command_seconds(*COMMAND, *words)

    def call(self):
        verb = getattr(hcm_monitor, self.verb)
        return call_seconds(lambda: verb(*filter(None, [self.argument]), **self.options))


def prepare(root):
    run_nights(root, NIGHTS)
    shutil.copytree(root / "model", root / "other")
    hcm_monitor.calibrate(model=root / "other", percentile=90)
    line_of(NIGHTS, 1).logs.drop(TARGETS).write_parquet(root / "lot.parquet")
    line_of(NIGHTS).logs.write_parquet(root / "night.parquet")
    line_of(NIGHTS, 2000).logs.write_parquet(root / "quarter.parquet")
    simulate(20).logs.write_parquet(root / "few.parquet")
    simulate(TRAINING_DAYS * LOTS_PER_DAY).logs.write_parquet(root / "many.parquet")
    shutil.copy(PROFILE, root / "profile.yaml")


def cases(root):
    held = hcm_monitor.lots(history=root / "history", action="hold")[0].lot
    incident = hcm_monitor.incidents(history=root / "history")[0].id
    out = {"out": "out"}
    profile = {"profile": "profile.yaml"}
    noted = HISTORY | {"note": "a benchmark"}
    for logs, size in (("few.parquet", "500 wafers"), ("quarter.parquet", "50,000 wafers")):
        yield Case("init", size, logs, {"target": "thk_*", **out})
        yield Case("validate", size, logs, profile)
    for logs, size in (("few.parquet", "500 wafers"), ("many.parquet", "6,000 wafers")):
        yield Case("train", size, logs, profile | {"model": "out"})
    yield Case("backtest", "6,000 wafers", "many.parquet", profile | out)
    yield Case("calibrate", "on training", None, MODEL)
    yield Case("calibrate", "50,000 wafers", "quarter.parquet", MODEL)
    yield Case("score", "one lot, no report", "lot.parquet", MODEL | HISTORY | out | {"report": False})
    for logs, size in (("lot", "one lot"), ("night", "500 wafers"), ("quarter", "50,000 wafers")):
        yield Case("score", size, f"{logs}.parquet", MODEL | HISTORY | out)
    yield Case("report", "500 wafers", f"runs/{NIGHTS - 1}", out)
    for verb in ("lots", "incidents", "log"):
        yield Case(verb, "", None, HISTORY)
    yield Case("lot", "", held, HISTORY)
    for verb in ("hold", "release", "scrap"):
        yield Case(verb, "", held, noted)
    yield Case("ack", "", incident, noted | {"as_": "real"})
    yield Case("maintenance", "", None, noted | {"where": "tool=DSP-1"})
    yield Case("trends", "afresh", None, HISTORY | out)
    yield Case("compare", "", None, {"model": ["model", "other"], **HISTORY, **out})
    yield Case("retrain", "", None, MODEL | HISTORY)


def afresh(root, work):
    """Time some work in a copy of the line."""
    with tempfile.TemporaryDirectory() as copy, contextlib.chdir(copy):
        for path in root.iterdir():
            if path.name in ("model", "history"):
                shutil.copytree(path, path.name)
            else:
                Path(path.name).symlink_to(path)
        return work()


def row_of(root, case):
    tries = []
    while not tries or (len(tries) < TRIES and tries[0][0] < LONG):
        tries.append((afresh(root, case.command), command_seconds(*IMPORTS), afresh(root, case.call)))
    command, imports, call = np.min(tries, axis=0)
    print(case.verb, case.size, f"{command:.2f}", file=sys.stderr)
    figures = {"Command": command, "÷ the imports": command / imports, "Python": call}
    return {"Verb": f"`{case.verb}`", "Input": case.size} | figures


def in_memory(root):
    predictor = hcm_monitor.load(root / "model")
    calls = {("load", ""): lambda: hcm_monitor.load(root / "model")}
    for logs, size in (("lot", "one lot"), ("quarter", "50,000 wafers")):
        frame = pl.read_parquet(root / f"{logs}.parquet").drop(TARGETS, strict=False)
        for verb in (predictor.predict, predictor.explain):
            calls[verb.__name__, size] = lambda verb=verb, frame=frame: verb(frame)
    for (verb, size), work in calls.items():
        yield {"Verb": f"`{verb}`", "Input": size, "Python": min(call_seconds(work) for _ in range(TRIES))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these verbs")
    parser.add_argument("--keep", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = (args.keep or Path(scratch)).absolute()
        if not (root / "profile.yaml").exists():
            prepare(root)
        rows = [row_of(root, case) for case in cases(root) if case.verb in (args.names or [case.verb])]
        if not args.names or "predict" in args.names:
            rows += in_memory(root)
        print(markdown(pl.DataFrame(rows)))


if __name__ == "__main__":
    main()
