"""summary.json: all that a report needs beside the run's tables."""

from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from hcm_monitor import __version__
from hcm_monitor.calibration.record import Calibration, as_plain, per_wafer
from hcm_monitor.history.runs import History, scan
from hcm_monitor.logs import Account
from hcm_monitor.method import metrics
from hcm_monitor.model.folder import Stored
from hcm_monitor.nightly.verdicts import has_reason
from hcm_monitor.profile import ByContext, Profile, fold
from hcm_monitor.storage.folders import read_json, write_json
from hcm_monitor.table.columns import context_columns

MOST_UNSCORED = 0.2


def _counts(wafers: pl.LazyFrame, lots: pl.DataFrame, profile: Profile) -> dict[str, int]:
    status, new = pl.col("status"), ~pl.col("updated")
    measured = pl.any_horizontal(pl.col(f"error_{name}").is_not_null() for name in profile.measurements)
    counts = wafers.select(
        wafers=new.sum(),
        scored=(new & (status != "unscored")).sum(),
        unscored=(new & (status == "unscored")).sum(),
        flagged=(new & (status == "flagged")).sum(),
        measured=(new & measured).sum(),
        updated=pl.col("updated").sum(),
    )
    by_lot = lots.select(
        lots=pl.len(),
        flagged_lots=(status == "flagged").sum(),
        doubted_lots=has_reason("uncertain", "unfamiliar").sum(),
    )
    return counts.collect(engine="streaming").row(0, named=True) | by_lot.row(0, named=True)


def _outcome(counts: dict[str, int]) -> str:
    if not counts["lots"]:
        return "empty"
    if counts["unscored"] > MOST_UNSCORED * counts["wafers"]:
        return "failed"
    return "flagged" if counts["flagged_lots"] else "unflagged"


def _unchecked(wafers: pl.LazyFrame, profile: Profile) -> list[str]:
    """What no spec was applied to."""
    found = []
    for name, measurement in profile.measurements.items():
        if isinstance(spec := measurement.spec, ByContext):
            column = next(
                ours for theirs, ours in context_columns(profile).items() if fold(theirs) == fold(spec.by)
            )
            values = wafers.select(pl.col(column).unique().sort()).collect(engine="streaming")
            none = np.isnan(per_wafer(spec, values, profile, "lower")) & np.isnan(
                per_wafer(spec, values, profile, "upper")
            )
            found += [f"{name} on {spec.by} {value or '(none)'}" for value in values.to_series().filter(none)]
        elif measurement.kind == "number" and (spec is None or (spec.lower, spec.upper) == (None, None)):
            found.append(name)
    return found


def _metrics(wafers: pl.LazyFrame, profile: Profile, name: str) -> dict[str, Any] | None:
    """Of this run's new measured wafers. Unflagged means before the measurement, which flags large errors."""
    doubted = has_reason("uncertain", "unfamiliar").alias("status")
    needed = wafers.filter(~pl.col("updated"))
    needed = needed.select(*context_columns(profile).values(), doubted, f"u_{name}", f"error_{name}")
    table = needed.drop_nulls(f"error_{name}").head(100_000).collect(engine="streaming")
    if table.is_empty():
        return None
    u, error = table[f"u_{name}"].to_numpy(), table[f"error_{name}"].to_numpy()
    tolerance = per_wafer(profile.measurements[name].tolerance, table, profile)
    passed = ~table["status"].to_numpy() & ~np.isnan(tolerance)
    return {
        "wafers": table.height,
        "error": float(np.mean(error**2) ** (1 if profile.measurements[name].kind == "class" else 0.5)),
        "mean_u": float(u.mean()),
        "mean_error": float(error.mean()),
        "spearman": metrics.spearman(u, error),
        "pearson": metrics.pearson(u, error),
        "unflagged_over_tolerance": float(np.mean(error[passed] > tolerance[passed]))
        if passed.any()
        else None,
    }


def summarise(
    folder: Path,
    stored: Stored,
    calibration: Calibration,
    account: Account,
    health: dict[str, Any],
    history: History | None,
    now: datetime,
) -> dict[str, Any]:
    wafers, lots, profile = (
        scan(folder / "wafers.parquet"),
        scan(folder / "lots.parquet").collect(),
        calibration.profile,
    )
    counts = _counts(wafers, lots, profile)
    period = wafers.filter(~pl.col("updated")).select(first=pl.col("time").min(), last=pl.col("time").max())
    kinds = pl.col("reasons").list.eval(pl.element().str.split(":").list.first()).list.unique()
    summary = {
        "version": __version__,
        "created_at": now.isoformat(timespec="seconds"),
        "outcome": _outcome(counts),
        "counts": counts,
        "lots_by_reason": dict(
            lots.select(kinds)
            .explode("reasons")
            .drop_nulls()
            .group_by("reasons")
            .len()
            .sort("reasons")
            .iter_rows()
        ),
        "expected_by_chance": calibration.chance_rate * counts["lots"],
        "period": period.collect(engine="streaming").row(0, named=True),
        "model": {
            "id": stored.id,
            "folder": str(stored.folder),
            "trained_at": stored.training["trained_at"],
            "period": stored.training["period"],
        },
        "history_run": history.next_run if history else None,
        "context_columns": context_columns(profile),
        "unchecked": _unchecked(wafers, profile),
        "metrics": {name: _metrics(wafers, profile, name) for name in profile.measurements},
        "health": health,
        "logs": asdict(account),
        "calibration": {key: value for key, value in as_plain(calibration).items() if key != "base_profile"},
    }
    write_json(folder / "summary.json", "run", summary)
    return read_json(folder / "summary.json", "run")
