"""What the tracker makes of faults that no input shows, on the simulated line.

python benchmarks/tracking.py [--seeds 3] [--trials 12]

Three wafers a lot are measured, on one of two gauges that all tools share. σ is the healthy model's error.
"""

import argparse
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from promises import HAD_WARNING, IDS, TARGETS, percentile_only
from tables import markdown

import hcm_monitor
from hcm_monitor.sample.line import SITE_NAMES, simulate

TRAINING_LOTS = 240
LOTS = 40  # in a trial
SAMPLED = pl.col("wafer_id").is_in(["03", "13", "23"])
LOT = pl.col("lot_id").rank("dense") - 1
EDGE = SITE_NAMES[5:]
SPEC = {"lower": 773.3, "upper": 776.7}  # about one healthy wafer in forty is outside it


def with_gauges(table):
    """By lot, and in no step with the tools."""
    return table.with_columns(
        gauge=pl.when(pl.col("lot_id").hash() % 2 == 0).then(pl.lit("A")).otherwise(pl.lit("B"))
    )


def train(model, seed):
    profile = percentile_only()
    profile["columns"]["gauge"] = "gauge"
    profile["measurements"]["thickness"]["spec"] = SPEC
    logs = with_gauges(simulate(TRAINING_LOTS, seed).logs)
    trained = hcm_monitor.train(logs, profile=profile, model=model, seed=seed)
    return trained.quality["thickness"].error


def sites(wafers, prefix=""):
    return wafers.select(f"{prefix}{site}" for site in SITE_NAMES).to_numpy()


def rms(values):
    return np.sqrt(np.mean(values**2))


@dataclass
class Trial:
    model: Path
    sigma: float
    number: int

    def __post_init__(self):
        line = simulate(LOTS, 100 + self.number, first_lot=TRAINING_LOTS)
        self.logs = line.logs.drop(TARGETS)
        self.truth = with_gauges(line.truth)
        self.healthy = self.score(self.truth)

    def where(self, condition):
        return self.truth.select(condition).to_series().to_numpy()

    def shifted(self, condition, sigmas=5, columns=SITE_NAMES):
        return self.truth.with_columns(pl.col(columns) + sigmas * self.sigma * condition)

    def score(self, truth, logs=None, sampled=SAMPLED):
        return hcm_monitor.score(
            self.logs if logs is None else logs,
            metrology=None if truth is None else truth.filter(sampled).select(*IDS, "gauge", *TARGETS),
            model=self.model,
            out=self.model.with_name("run"),
            report=False,
            overwrite=True,
        ).wafers()

    def widening(self, wafers, rows):
        return (wafers["sigma_thickness"] / self.healthy["sigma_thickness"]).filter(rows).mean()

    def moved(self, wafers, rows):
        """In σ: the most that a lot's predictions moved."""
        moves = (sites(wafers, "pred_") - sites(self.healthy, "pred_")).mean(1) / self.sigma
        return wafers.select("lot", move=moves).filter(rows).group_by("lot").mean()["move"].abs().max()

    def hidden_shift(self, condition, columns=SITE_NAMES):
        truth = self.shifted(condition, (-5, 5)[self.number % 2], columns)
        wafers = self.score(truth)
        is_out = ((sites(truth) < SPEC["lower"]) | (sites(truth) > SPEC["upper"])).any(1)
        is_out &= self.where(condition & ~SAMPLED)
        is_flagged = (wafers["status"] == "flagged").to_numpy()
        other_tools = self.where(~pl.col("tool").is_in(pl.col("tool").filter(condition).implode()))
        return {
            "out of spec": is_out.sum(),
            "flagged": is_flagged[is_out].sum(),
            "other tools' intervals": self.widening(wafers, other_tools),
        }

    def hidden_shifts(self):
        tool = pl.col("tool") == pl.col("tool").last()
        shifts = {
            "the last lot": self.hidden_shift(LOT == LOTS - 1),
            "one lot among others": self.hidden_shift(LOTS // 2 + self.number % 4 == LOT),
            "a tool's last three lots": self.hidden_shift(tool & (LOT >= LOTS - 12)),
            "the edge of the last lot": self.hidden_shift(LOT == LOTS - 1, EDGE),
        }
        return [{"shift of five σ in": name, **found} for name, found in shifts.items()]

    def others(self):
        unmeasured = self.where(~SAMPLED)
        frozen = self.score(None)
        errors = [(sites(each, "pred_") - sites(self.truth))[unmeasured] for each in (self.healthy, frozen)]
        half_width = (sites(self.healthy, "upper_") - sites(self.healthy, "pred_"))[unmeasured]
        mispredicted = pl.col("reasons").list.join(" ").str.contains("mispredicted")
        lots = self.healthy.group_by("lot").agg(doubted=HAD_WARNING.any(), mispredicted=mispredicted.any())

        on_b = pl.col("gauge") == "B"
        last_five = on_b & (LOT.filter(on_b).unique().top_k(5).min() <= LOT)
        one_reading = (LOT == LOTS - 1) & (pl.col("wafer_id") == "13")
        new = (LOT == LOTS - 2) & (pl.col("wafer_id") <= "12")
        product = pl.when(new).then(pl.lit("P3")).otherwise("product")
        with_new = self.score(self.shifted(new, 30), self.logs.with_columns(product=product), SAMPLED | new)
        return {
            "no drift: error ÷ that without measurements": rms(errors[0]) / rms(errors[1]),
            "no drift: 90% intervals cover": np.mean(np.abs(errors[0]) <= half_width),
            "no drift: lots uncertain or unfamiliar": lots["doubted"].mean(),
            "no drift: lots with a mispredicted wafer": lots["mispredicted"].mean(),
            "a gauge five σ high on five lots moves the worst lot by, in σ": self.moved(
                self.score(self.shifted(last_five)), unmeasured
            ),
            "one reading ten σ off moves the worst lot by, in σ": self.moved(
                self.score(self.shifted(one_reading, 10)), unmeasured
            ),
            "twelve wafers of a new product, 30 σ off: factor on the others' intervals": self.widening(
                with_new, self.where(LOT != LOTS - 2)
            ),
        }


def report(trials):
    shifts = pl.DataFrame([row for trial in trials for row in trial.hidden_shifts()])
    by_kind = shifts.group_by("shift of five σ in", maintain_order=True).agg(
        pl.col("out of spec").sum().alias("unmeasured wafers out of spec"),
        (pl.col("flagged").sum() / pl.col("out of spec").sum()).alias("of those, flagged"),
        pl.col("other tools' intervals").mean().alias("factor on other tools' intervals"),
        pl.col("other tools' intervals").max().alias("in the worst trial"),
    )
    others = pl.DataFrame([trial.others() for trial in trials]).unpivot(variable_name="check")
    by_check = others.group_by("check", maintain_order=True).agg(
        mean=pl.col("value").mean(), highest=pl.col("value").max()
    )
    print(markdown(by_kind), markdown(by_check), sep="\n\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--trials", type=int, default=12)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        trials = []
        for seed in range(args.seeds):
            model = Path(root, str(seed))
            sigma = train(model, seed)
            trials += [Trial(model, sigma, seed * args.trials + number) for number in range(args.trials)]
        report(trials)


if __name__ == "__main__":
    main()
