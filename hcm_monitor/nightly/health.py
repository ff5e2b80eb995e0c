"""Is the model still as good as its calibration says?"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import polars as pl

from hcm_monitor.calibration.record import Calibrated, Calibration
from hcm_monitor.method import Floats, metrics
from hcm_monitor.model.encoding import Encoder
from hcm_monitor.model.targets import Target
from hcm_monitor.nightly.feedback import sound_rows
from hcm_monitor.table import columns

Verdict = Literal["healthy", "recalibrate", "retrain", "too few measurements"]
FEWEST_WAFERS, FEWEST_LOTS = 30, 5
# Every night tests each tool, product and measurement again, so one test must be very strict.
_SURE = 4.6  # standard errors
_LOT_WINDOWS = (5, 10, 20, 40)
_LINE = "the whole line"
_RECENT = 300  # measured wafers


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    text: str


def _evidence(recent: pl.DataFrame, calibration: Calibration, name: str, target: Target) -> pl.DataFrame:
    """Per measured wafer: error and coverage as issued, and the same before any feedback."""
    table, limits = sound_rows(recent, target), calibration.measurements[name]
    error = columns.errors(table, calibration.profile, name)
    found = {"error": error, "ratio": error / np.maximum(table[f"u_{name}"].to_numpy(), limits.u_floor)}
    if target.classes:
        found |= dict.fromkeys(("bias", "covered", "level", "z", "covered_before"), error * np.nan)
    else:
        measured, pred, upper = (
            columns.matrix(table, kind, target.columns) for kind in ("measured", "pred", "upper")
        )
        widen, shift, sigma = (
            table[f"{kind}_{name}"].to_numpy()[:, None] for kind in ("widen", "shift", "sigma")
        )
        miss, gap = measured - pred, measured * 0  # the gap is NaN at a missing site
        found |= {
            "bias": metrics.site_mean(miss),
            "covered": metrics.site_mean(gap + (np.abs(miss) <= upper - pred)),
            "level": metrics.site_mean(miss + shift),
            "z": metrics.site_mean((miss + shift) * widen / sigma) / limits.level_spread,
            "covered_before": metrics.site_mean(gap + (np.abs(miss + shift) <= (upper - pred) / widen)),
        }
    context = columns.context_columns(calibration.profile).values()
    return table.select(
        "lot", "day", "chance", *(pl.col(c).alias(f"by_{i}") for i, c in enumerate(context))
    ).with_columns(pl.Series(key, values, nan_to_null=True) for key, values in found.items())


def _step(evidence: pl.DataFrame, limits: Calibrated) -> tuple[float, float, int]:
    """The surest shift among the latest lots: its standard errors, its size and its number of lots."""
    lots = evidence.group_by("lot", maintain_order=True).agg(
        pl.col("z").mean(), pl.col("level").mean(), pl.len()
    )
    best = (0.0, 0.0, 0)
    for last in (lots.tail(window) for window in _LOT_WINDOWS if lots.height >= FEWEST_LOTS):
        spread = np.sqrt(limits.lot_share + (1 - limits.lot_share) / last["len"].to_numpy())
        z = last["z"].to_numpy()
        sure = abs((z / spread).clip(-3, 3).sum()) / np.sqrt(len(z))  # one bad lot is not a step
        if abs(np.median(z)) > 0.6:
            best = max(best, (float(sure), float(np.median(last["level"].to_numpy())), len(z)))
    return best


def _scopes(evidence: pl.DataFrame, context: tuple[str, ...]) -> dict[str, pl.Expr]:
    scopes: dict[str, pl.Expr] = {}
    for i, column in enumerate(context):
        common = evidence[f"by_{i}"].drop_nulls().value_counts(sort=True).head(200).to_series().sort()
        scopes |= {f"{column} {value}": pl.col(f"by_{i}").eq_missing(value) for value in common}
    return scopes | {_LINE: pl.lit(True)}


def _steps(evidence: pl.DataFrame, calibration: Calibration, name: str) -> list[Finding]:
    """Name the surest shift, set its wafers aside, and look again: one tool is not blamed on a product."""
    profile, limits, findings = calibration.profile, calibration.measurements[name], list[Finding]()
    while evidence.height and len(findings) < 3:
        scopes = _scopes(evidence, profile.columns.context)
        steps = {scope: _step(evidence.filter(rows), limits) for scope, rows in scopes.items()}
        scope = max(steps, key=lambda scope: steps[scope][0])
        if steps[scope][0] < _SURE:
            break
        rest = _step(evidence.filter(~scopes[scope]), limits)
        if (
            steps[_LINE][0] >= _SURE
            and rest[0] > 3
            and rest[1] * steps[scope][1] > 0.5 * steps[scope][1] ** 2
        ):
            scope = _LINE  # the others have moved the same way
        _, size, lots = steps[scope]
        amount = f"{abs(size):.2g} {profile.measurements[name].unit}".rstrip()
        shift = f"{amount} {'above' if size > 0 else 'below'} its prediction"
        findings.append(
            Finding("retrain", f"On {scope}, {name} measures {shift} over the last {lots} measured lots.")
        )
        evidence = evidence.filter(~scopes[scope])
    return findings


def _findings(evidence: pl.DataFrame, calibration: Calibration, name: str, target: Target) -> list[Finding]:
    last, limits = evidence.tail(_RECENT), calibration.measurements[name]
    by_lot = last.group_by("lot").agg(pl.col("error", "covered_before").mean(), pl.col("ratio").median())

    def exceeds(values: Floats, usual: float, margin: float, spread: float) -> bool:
        return bool(values.mean() - usual > max(margin, _SURE * spread / np.sqrt(len(values))))

    if target.classes:
        usual, now = limits.quality.error, by_lot["error"].to_numpy()
        worse = exceeds(now, usual, max(0.05, 0.5 * usual), np.sqrt(usual * (1 - usual)))
        return [
            Finding(
                "retrain",
                f"{name} is wrong for {now.mean():.0%} of wafers, against {usual:.0%} at calibration.",
            )
        ] * worse
    findings = _steps(evidence, calibration, name)
    usual = max(
        float(np.median(np.array(limits.points["error"]) / np.maximum(limits.points["u"], limits.u_floor))),
        1e-9,
    )
    growth = np.log((by_lot["ratio"].to_numpy() / usual).clip(0.2, 5))
    if not findings and exceeds(growth, 0, np.log(2), 0.8):
        findings.append(
            Finding(
                "retrain",
                f"Errors in {name} are {np.exp(growth.mean()):.1f} times what they were at calibration.",
            )
        )
    promised, covered = calibration.profile.calibration.coverage, by_lot["covered_before"].to_numpy()
    if not findings and exceeds(-covered, -promised, 0.08, np.sqrt(promised * (1 - promised))):
        findings.append(
            Finding(
                "recalibrate",
                f"As calibrated, the {promised:.0%} intervals of {name} cover only {covered.mean():.0%}.",
            )
        )
    return findings


def _figures(evidence: pl.DataFrame, context: tuple[str, ...], is_class: bool) -> dict[str, Any]:
    """Weighted by the chance of being chosen, if enough wafers were drawn at random."""
    weighted = int((evidence["chance"] < 1).sum()) >= FEWEST_WAFERS
    evidence = evidence.drop_nulls("chance") if weighted else evidence.with_columns(chance=1.0)

    def mean(value: pl.Expr) -> pl.Expr:
        return (value / pl.col("chance")).sum() / (value.is_not_null() / pl.col("chance")).sum()

    error = mean(pl.col("error")) if is_class else mean(pl.col("error") ** 2).sqrt()
    figures = {
        "wafers": pl.len(),
        "bias": mean(pl.col("bias")),
        "error": error,
        "coverage": mean(pl.col("covered")),
    }
    return {
        "weighted": weighted,
        "overall": evidence.select(**figures).row(0, named=True),
        "by_day": evidence.group_by("day").agg(**figures).sort("day").tail(60).to_dicts(),
        "by_context": {
            name: evidence.group_by(value=f"by_{i}")
            .agg(**figures)
            .sort("wafers", "value", descending=[True, False])
            .head(50)
            .to_dicts()
            for i, name in enumerate(context)
        },
    }


def drifted_inputs(encoder: Encoder, departure: Floats, lots: int) -> list[dict[str, Any]]:
    """Inputs whose mean over this run, in standard deviations, is further out than chance allows."""
    order = np.argsort(-np.abs(departure))[:10]
    far = order[np.abs(departure[order]) > 1 + 3 / np.sqrt(max(lots, 1))]
    return [{"input": encoder.inputs[i], "sigmas": float(departure[i])} for i in far]


def check_health(
    recent: pl.DataFrame,
    doubted: pl.Series,
    drifted: list[dict[str, Any]],
    calibration: Calibration,
    targets: dict[str, Target],
) -> dict[str, Any]:
    """`recent` holds measured predictions, oldest first; `doubted` says of each recent lot whether it
    was uncertain or unfamiliar."""
    evidence = {name: _evidence(recent, calibration, name, target) for name, target in targets.items()}
    enough = [
        name
        for name, e in evidence.items()
        if e.height >= FEWEST_WAFERS and e["lot"].n_unique() >= FEWEST_LOTS
    ]
    findings = [
        found for name in enough for found in _findings(evidence[name], calibration, name, targets[name])
    ]

    expected = min(max(calibration.chance_rate, calibration.flagged_lots / calibration.lots), 0.99)
    rate = float(doubted.sum()) / max(len(doubted), 1)
    noise = np.sqrt(expected * (1 - expected) * (1 / max(len(doubted), 1) + 1 / calibration.lots))
    if len(doubted) >= 10 and rate - expected > max(0.15, _SURE * noise):
        text = (
            f"{rate:.0%} of the last {len(doubted)} lots were uncertain or unfamiliar, "
            f"where {expected:.0%} is expected."
        )
        names = ", ".join(found["input"] for found in drifted[:3])
        findings.append(
            Finding("retrain", f"{text} Drifted: {names}.") if drifted else Finding("recalibrate", text)
        )

    verdicts = {finding.verdict for finding in findings}
    calm = "healthy" if len(enough) == len(targets) else "too few measurements"
    context = calibration.profile.columns.context
    return {
        "verdict": "retrain" if "retrain" in verdicts else "recalibrate" if verdicts else calm,
        "findings": [finding.text for finding in findings],
        "unchecked": [name for name in targets if name not in enough],
        "flag_rate": {"lots": len(doubted), "observed": rate, "expected": expected},
        "drifted_inputs": drifted,
        "measurements": {
            name: _figures(e, context, bool(targets[name].classes))
            for name, e in evidence.items()
            if e.height
        },
    }
