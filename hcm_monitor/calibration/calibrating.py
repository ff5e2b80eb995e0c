"""From out-of-sample scores to thresholds, intervals and limits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import numpy as np
import polars as pl
from pydantic import ValidationError

from hcm_monitor.calibration.record import Calibrated, Calibration, Outcome, per_wafer, thresholds
from hcm_monitor.errors import HcmError, UsageError
from hcm_monitor.logs import Wafers
from hcm_monitor.method import Bools, Floats, Ints, metrics
from hcm_monitor.method.intervals import Intervals, fit_intervals
from hcm_monitor.method.thresholds import conformal_quantile, joint_limits, lot_maxima, needed
from hcm_monitor.model.folder import Stored
from hcm_monitor.model.model import Model
from hcm_monitor.profile import ByContext, Profile
from hcm_monitor.table import columns
from hcm_monitor.table.quality import assess, defined

_POINTS = 600


def with_limits(trained: Profile, new: Profile) -> Profile:
    """The trained profile with the specs, tolerances, units and promise of `new`."""
    if set(new.measurements) != set(trained.measurements):
        raise HcmError(
            f"The profile measures {', '.join(new.measurements)}, "
            f"but the model {', '.join(trained.measurements)}.",
            "Only specs, tolerances and calibration can change without training again.",
        )
    plain = trained.model_dump() | {"calibration": new.calibration.model_dump()}
    for name, measurement in new.measurements.items():
        plain["measurements"][name] |= measurement.model_dump(include={"spec", "tolerance", "unit"})
    return _validated(plain)


def with_options(
    profile: Profile, percentile: float | None, per: str | None, tolerance: float | Mapping[str, float] | None
) -> Profile:
    plain, names = profile.model_dump(), list(profile.measurements)
    plain["calibration"] |= {k: v for k, v in {"percentile": percentile, "per": per}.items() if v is not None}
    if isinstance(tolerance, int | float):
        if len(names) > 1:
            raise UsageError(
                f"This model measures {', '.join(names)}.",
                f"Say which: --tolerance {names[0]}={tolerance:g}.",
            )
        tolerance = {names[0]: tolerance}
    for name, value in (tolerance or {}).items():
        if name not in names:
            raise UsageError(f"The model has no measurement {name!r}.", f"It has {', '.join(names)}.")
        plain["measurements"][name]["tolerance"] = value
    return _validated(plain)


def _validated(plain: dict[str, Any]) -> Profile:
    try:
        return Profile.model_validate(plain)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(str(part) for part in first["loc"] if not str(part).startswith("<"))
        raise UsageError(f"{first['msg']}.", where=place or None) from None


def score_unseen(model: Model, wafers: Wafers, record: pl.DataFrame) -> pl.DataFrame:
    """New wafers, in the form in which a model stores its training wafers."""
    encoder, x = model.encoder, wafers.numbers(model.encoder.inputs)
    levels = encoder.levels(wafers)
    table = columns.identity(wafers, model.profile).with_columns(
        pl.Series("novelty", encoder.novelty.index(encoder.novelty.standardise(x, levels))),
        pl.Series("odd", encoder.unprecedented(wafers, x)),
        *columns.measured_series(wafers, model.profile),
    )
    for name, scores in model.predict(wafers, x, record).items():
        target = model.targets[name]
        baseline = columns.baseline_series(
            name, target, target.tame(target.read(wafers)), target.usual(levels)
        )
        table = table.with_columns(*columns.score_series(name, target, scores), baseline)
    return table.filter(model.refusals(wafers, x).is_null())


def _percentile(profile: Profile, count: int) -> tuple[float, list[str]]:
    asked, unit = profile.calibration.percentile, f"{profile.calibration.per}s"
    most = math.floor(100 * count / (count + 1))
    if asked is None:
        note = (
            f"Only {count} calibration {unit}, so the percentile is {most}; 95 needs {needed(0.95)} {unit}."
        )
        return min(most, 95), [note] * (most < 95)
    if count < needed(asked / 100):
        others = ["give logs with more", f"ask for --percentile {most} or less", "set a --tolerance"]
        others += ["use --per wafer"] * (unit == "lots")
        cause = f"Percentile {asked:g} needs {needed(asked / 100)} calibration {unit}, and there are {count}."
        raise HcmError(cause, f"You can {', '.join(others[:-1])}, or {others[-1]}.")
    return asked, []


def _limits(
    table: pl.DataFrame, profile: Profile, level: float
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """The limit of each score under the percentile, and the lots that set them."""
    loose = [
        f"u_{name}"
        for name, m in profile.measurements.items()
        if m.tolerance is None or (isinstance(m.tolerance, ByContext) and m.tolerance.default is None)
    ]
    names, per_lot = ["novelty", *loose], profile.calibration.per == "lot"
    # What training never saw is flagged outright, and uses up part of the allowance.
    plain = table.filter(~(pl.col("odd").any().over("lot") if per_lot else pl.col("odd")))
    size = (lambda t: t["lot"].n_unique()) if per_lot else len
    if 2 * size(plain) < size(table):
        plain = table
    level = min(1.0, level * size(table) / size(plain))
    scores = plain.select(names).to_numpy()
    worst = lot_maxima(scores, columns.lot_codes(plain))
    limits, joint = joint_limits(worst, level)
    if not per_lot:
        limits = np.array([conformal_quantile(column, level) for column in scores.T])
    lots, top = (
        plain["lot"].unique().sort(),
        np.argsort(-joint)[: int(np.clip((1 - level) * len(joint) + 1, 3, 10))],
    )
    setting = [
        {
            "lot": lots[int(i)],
            "score": names[j],
            "value": float(worst[i, j]),
            "typical": float(np.median(worst[:, j])),
        }
        for i, j in zip(top, (worst[top] / limits).argmax(1), strict=True)
    ]
    return dict(zip(names, limits.tolist(), strict=True)), setting


def _lot_share(level: Floats, lot: Ints) -> float:
    """The correlation between two wafers of one lot."""
    sums, counts, total = np.bincount(lot, level), np.bincount(lot), np.sum(level**2)
    pairs = np.sum(counts * (counts - 1))
    return (
        float(np.clip((np.sum(sums**2) - total) / pairs / (total / len(level)), 0.05, 1))
        if pairs and total
        else 0.5
    )


def _measurement(table: pl.DataFrame, profile: Profile, name: str, threshold: float | None) -> Calibrated:
    table, coverage = table.filter(pl.col(f"baseline_{name}").is_not_null()), profile.calibration.coverage
    if table.height < needed(coverage):
        raise HcmError(
            f"{coverage:.0%} intervals need {needed(coverage)} measured wafers, "
            f"and {name} has {table.height}.",
            "Give logs with more measurements (--metrology, if they are apart), or no logs at all.",
        )
    error, u, lot = (
        columns.errors(table, profile, name),
        table[f"u_{name}"].to_numpy(),
        columns.lot_codes(table),
    )
    intervals, level = Intervals(0, 1, np.empty(0)), error
    if profile.measurements[name].kind == "number":
        sites, raw = profile.targets(name), table[f"sigma_{name}"].to_numpy()
        residual = columns.matrix(table, "measured", sites) - columns.matrix(table, "pred", sites)
        intervals = fit_intervals(residual, raw, coverage)
        level = metrics.site_mean(residual) / intervals.sigma(raw)
    u_floor, shown = (
        max(0.25 * float(np.median(u)), 1e-12),
        np.random.default_rng(0).permutation(len(u))[:_POINTS],
    )
    return Calibrated(
        threshold,
        intervals.floor,
        intervals.temperature,
        intervals.site_factors.tolist(),
        u_floor,
        conformal_quantile(lot_maxima(error / np.maximum(u, u_floor), lot), 0.99),
        max(float(np.sqrt(np.mean(level**2))), 1e-6),
        _lot_share(level, lot),
        assess(table, profile, name),
        None,
        {key: [float(f"{v:.4g}") for v in values[shown]] for key, values in {"u": u, "error": error}.items()},
    )


def outcome(table: pl.DataFrame, profile: Profile, name: str, flagged: Bools, measured: Bools) -> Outcome:
    error, flagged = columns.errors(table, profile, name)[measured], flagged[measured]
    tolerance = per_wafer(profile.measurements[name].tolerance, table, profile)[measured]
    passed = ~flagged & ~np.isnan(tolerance)
    over = float(np.mean(error[passed] > tolerance[passed])) if passed.any() else None
    return Outcome(
        float(flagged.mean()), defined(error[flagged].sum() / error.sum()) if error.any() else None, over
    )


def _spec_notes(table: pl.DataFrame, profile: Profile) -> list[str]:
    notes = []
    for name, measurement in profile.measurements.items():
        share = np.mean(table[f"u_{name}"].to_numpy() > per_wafer(measurement.tolerance, table, profile))
        if share > 0.2:
            notes.append(
                f"The tolerance of {name} flags {share:.0%} of wafers: the model is seldom that accurate."
            )
    return notes


def calibrate_table(
    stored: Stored, table: pl.DataFrame, base: Profile, profile: Profile, exclude: Sequence[str], source: str
) -> Calibration:
    if unknown := sorted(set(exclude) - set(table["lot"].unique())):
        raise UsageError(
            f"There is no calibration lot {unknown[0]!r}.", "Check the spelling after --exclude-lot."
        )
    table = table.filter(~pl.col("lot").is_in(list(exclude)))
    if table.is_empty():
        raise HcmError("No wafer is left to calibrate on.", "Give other logs, or exclude fewer lots.")
    lots, per_lot = table["lot"].n_unique(), profile.calibration.per == "lot"
    percentile, notes = _percentile(profile, lots if per_lot else table.height)
    limits, setting = _limits(table, profile, percentile / 100)
    found = {
        name: _measurement(table, profile, name, limits.get(f"u_{name}")) for name in profile.measurements
    }

    unfamiliar = (table["odd"] | (table["novelty"] > limits["novelty"])).to_numpy()
    uncertain = {
        n: table[f"u_{n}"].to_numpy() > thresholds(table, profile, n, c.threshold) for n, c in found.items()
    }
    flagged = np.any([unfamiliar, *uncertain.values()], axis=0)
    flagged_lots = table["lot"].filter(flagged).n_unique()
    for name in found:
        measured = table[f"baseline_{name}"].is_not_null().to_numpy()
        found[name] = replace(found[name], outcome=outcome(table, profile, name, flagged, measured))
    if lots < 2 * needed(0.95) and per_lot:
        notes.append(
            "With so few lots the worst one sets the thresholds. If it was an excursion, use --exclude-lot."
        )
    if lots < 10 and per_lot:
        notes.append("Below ten lots the percentile is rough: twice as many healthy lots may be flagged.")
    return Calibration(
        weights_hash=stored.weights_hash,
        calibrated_at=datetime.now(UTC).isoformat(timespec="seconds"),
        source=source,
        profile=profile,
        base_profile=base,
        lots=lots,
        wafers=table.height,
        percentile=percentile,
        novelty_limit=limits["novelty"],
        measurements=found,
        chance_rate=1 - percentile / 100 if per_lot else flagged_lots / lots,
        flagged_lots=flagged_lots,
        setting_lots=setting,
        excluded_lots=list(exclude),
        notes=notes + _spec_notes(table, profile),
    )
