"""Replay past lots night by night, measuring only what the model asks for, and count what it catches."""

import math
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from hcm_monitor.calibration.record import Calibration, per_wafer, spec_limits
from hcm_monitor.errors import HcmError
from hcm_monitor.history.runs import FILES, open_history, scan
from hcm_monitor.logs import Account, Logs, Part, Progress, Wafers
from hcm_monitor.method import Bools, Floats
from hcm_monitor.model.folder import Stored
from hcm_monitor.nightly.choosing import choose, shortlist
from hcm_monitor.nightly.feedback import sound_rows
from hcm_monitor.nightly.night import Night
from hcm_monitor.nightly.parts import measured_table
from hcm_monitor.profile import Profile
from hcm_monitor.storage.folders import fresh_folder
from hcm_monitor.table import columns
from hcm_monitor.table.columns import KEY

SHARES = (0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.7, 1.0)


def split(wafers: Wafers, profile: Profile, train_share: float) -> tuple[Wafers, Wafers]:
    """The earlier lots, and those wafers of the later lots whose truth is known."""
    wafers = wafers.take((wafers.ids["problem"].is_null() & wafers.ids["time"].is_not_null()).to_numpy())
    if not len(wafers):
        raise HcmError(
            "A backtest needs to know when each wafer was processed.", "Set columns.time in the profile."
        )
    order = (
        wafers.ids.select(pl.struct(pl.col("time").min().over("lot"), "lot").rank("max"))
        .to_series()
        .to_numpy()
    )
    early = order <= train_share * len(wafers)
    measured = np.any([wafers.column(c).is_not_null().to_numpy() for c in profile.all_targets()], axis=0)
    if not early.any() or not (measured & ~early).any():
        raise HcmError(
            "That leaves no lots to train on, or no measured wafers to replay.", "Change --train-share."
        )
    return wafers.take(early), wafers.take(measured & ~early)


def _capacities(sizes: list[int], share: float) -> list[int]:
    """Each night's budget, with the fractions carried over."""
    return list(np.diff(np.floor(share * np.cumsum([0, *sizes]) + 0.5).astype(int)).tolist())


def replay(
    stored: Stored,
    calibration: Calibration,
    wafers: Wafers,
    account: Account,
    folder: Path,
    share: float,
    delay: timedelta,
    progress: Progress | None,
) -> list[dict[str, Any]]:
    """Fill folder/history as `score --history` would have, and return a line for each night."""
    day, targets = wafers.ids["time"].dt.date(), calibration.profile.all_targets()
    days, wait = day.unique().sort().to_list(), timedelta(days=max(1, math.ceil(delay / timedelta(days=1))))
    capacities = _capacities([int((day == each).sum()) for each in days], share)
    hidden = pl.DataFrame(
        {
            name: wafers.column(name).clear(len(wafers)) if name in targets else wafers.column(name)
            for name in wafers.values.columns
        }
    )
    asked, nights = np.zeros(len(wafers), dtype=bool), []
    for tonight, capacity in zip(days, capacities, strict=True):
        due = asked & (day <= tonight - wait).to_numpy()
        asked &= ~due
        new, late = Wafers(wafers.ids, hidden).take((day == tonight).to_numpy()), wafers.take(due)
        part = Part(
            pl.concat([new.ids, late.ids.with_columns(logged=False)]), pl.concat([new.values, late.values])
        )
        logs, run = (
            Logs(calibration.profile, [part], replace(account, missing={}), {}),
            fresh_folder(folder / ".night"),
        )
        with open_history(folder / "history") as history:
            summary = Night(stored, calibration, history, capacity).run(logs, run, run)
            chosen = (
                scan(history.draft / "predictions.parquet")
                .drop_nulls("chosen")
                .select(pl.struct(KEY))
                .collect()
            )
            history.commit(FILES.to_frame(), None, None)
        asked |= wafers.ids.select(pl.struct(KEY).is_in(chosen.to_series().implode())).to_series().to_numpy()
        health = summary["health"]
        nights.append(
            {
                "day": tonight,
                **summary["counts"],
                "asked": capacity,
                "health": health["verdict"],
                "findings": health["findings"],
            }
        )
        if progress:
            progress("Replaying nights", len(nights), len(days))
    fresh_folder(folder / ".night").rmdir()
    return nights


def _ours(table: pl.DataFrame, share: float) -> Bools:
    nights = table.partition_by("run", maintain_order=True)
    budgets = _capacities([night.height for night in nights], share)
    chosen = pl.concat(
        choose(shortlist(n, most), n.height, most) for n, most in zip(nights, budgets, strict=True)
    )
    return (
        table.select(pl.struct(KEY).is_in(chosen.select(pl.struct(KEY)).to_series().implode()))
        .to_series()
        .to_numpy()
    )


def _fixed_slots(table: pl.DataFrame, share: float) -> Bools:
    """The same evenly spread slots of every lot: the first, the middle, the quarters and so on."""
    slot = table.select(pl.int_range(pl.len()).over("lot")).to_series().to_numpy()
    turn = (slot * (math.sqrt(5) - 1) / 2) % 1
    order = np.lexsort((np.random.default_rng(0).random(len(slot)), turn))
    return np.asarray(np.argsort(order) < round(share * len(slot)))


def _curve(label: str, events: Bools, plans: dict[str, list[Bools]], asked: Bools) -> dict[str, Any]:
    def caught(measured: Bools) -> float | None:
        return float(measured[events].mean()) if events.any() else None

    lines = {plan: [caught(measured) for measured in each] for plan, each in plans.items()}
    return {"label": label, "events": int(events.sum()), "caught": caught(asked), **lines}


def _large(table: pl.DataFrame, profile: Profile, name: str, error: Floats) -> tuple[str, Bools]:
    if profile.measurements[name].kind == "class":
        return f"{name}: wrong class", error > 0
    tolerance = per_wafer(profile.measurements[name].tolerance, table, profile)
    if np.isnan(tolerance).all():
        return f"{name}: the largest 5% of errors", error > np.quantile(
            np.nan_to_num(error), 1 - 0.05 * np.mean(~np.isnan(error))
        )
    return f"{name}: errors over the tolerance", error > tolerance


def evaluate(stored: Stored, profile: Profile, wafers: Wafers, folder: Path, share: float) -> dict[str, Any]:
    """Every replayed wafer against its true measurement, whether the replay measured it or not."""
    issued = scan(sorted((folder / "history" / "runs").glob("*/predictions.parquet"))).collect()
    table = issued.join(measured_table(wafers, profile), KEY, maintain_order="left")
    shares, asked = sorted({*SHARES, share}), table["chosen"].is_not_null().to_numpy()
    plans = {
        "ours": [_ours(table, s) for s in shares],
        "fixed_slots": [_fixed_slots(table, s) for s in shares],
    }
    curves, figures, out = [], {}, np.zeros(table.height, dtype=bool)
    for name, target in stored.model.targets.items():
        error, sound = columns.errors(table, profile, name), sound_rows(table, target)
        curves.append(_curve(*_large(table, profile, name, error), plans, asked))
        if sound.is_empty():
            continue
        figures[name] = {
            "error": float(
                np.mean(columns.errors(sound, profile, name) ** 2) ** (1 if target.classes else 0.5)
            ),
            "coverage": np.nan,
        }
        if not target.classes:
            measured, lower, upper = (
                columns.matrix(sound, kind, target.columns) for kind in ("measured", "lower", "upper")
            )
            figures[name]["coverage"] = float(
                ((lower <= measured) & (measured <= upper))[~np.isnan(measured)].mean()
            )
            low, high = spec_limits(table, profile, name)
            values = columns.matrix(table, "measured", target.columns)
            out |= ((values < low) | (values > high)).any(1)
    if any(measurement.spec for measurement in profile.measurements.values()):
        curves.append(_curve("out-of-spec wafers", out, plans, asked))
    return {
        "wafers": table.height,
        "lots": table["lot"].n_unique(),
        "measured_share": float(asked.mean()),
        "shares": shares,
        "curves": curves,
        "measurements": figures,
    }
