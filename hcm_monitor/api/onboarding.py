"""The verbs that come before training: `init` and `validate`."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import polars as pl

from hcm_monitor.cluster import connect
from hcm_monitor.drafting.draft import Draft, outline, screen
from hcm_monitor.drafting.rendering import render, shortened
from hcm_monitor.drafting.sampling import sample_tables
from hcm_monitor.errors import HcmError, NoWafersError, UsageError, explains_system_errors
from hcm_monitor.logs import Account, Logs, Progress, Sources, Wafers, list_files, open_logs
from hcm_monitor.logs.names import slot
from hcm_monitor.logs.passes.reduce import NO_INPUTS
from hcm_monitor.method import thresholds
from hcm_monitor.profile import Profile
from hcm_monitor.profile.loading import ProfileSource, load_profile, parse_profile
from hcm_monitor.storage.atomic import write_text

SCREENED_WAFERS = 20_000


@dataclass(frozen=True)
class InitResult:
    """`profile` is None if no column can be an input; `text` then explains the options."""

    text: str
    path: Path | None
    profile: Profile | None
    layouts: list[str]
    rows: int
    wafers: int
    columns: dict[str, object]
    inputs: list[str]  # with patterns expanded
    targets: dict[str, list[str]]
    commented_out: list[str]
    left_out: dict[str, str]  # column to reason
    notes: list[str]


@dataclass(frozen=True)
class Measured:
    sites: int
    wafers: int  # with a value at one site or more
    lots: int


@dataclass(frozen=True)
class ValidateResult:
    """`wafers` and `lots` count what is usable; `problems` counts the other wafers by reason."""

    account: Account
    wafers: int
    lots: int
    period: tuple[datetime, datetime] | None
    inputs: list[str]
    measured: dict[str, Measured]
    problems: dict[str, int]
    percentile: float  # the one asked for, or else 95
    lots_needed: int
    enough_lots: bool


@explains_system_errors
def init(
    logs: Sources,
    target: str | Sequence[str],
    *,
    out: str | os.PathLike[str] | None = None,
    metrology: Sources | None = None,
    scheduler: str | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> InitResult:
    """Draft a profile with one measurement for each target name or pattern, and write it to `out`."""
    targets, path = [target] if isinstance(target, str) else list(target), None if out is None else Path(out)
    if not targets:
        raise UsageError("There is no target.", "Name what to predict, as in --target 'thk_*'.")
    if path and path.exists() and not overwrite:
        raise HcmError("The profile exists already.", "Choose another --out, or pass --overwrite.", path)
    samples = sample_tables(logs, skip=metrology)
    if not samples:
        raise NoWafersError("The logs have no rows.", "Check the paths.")
    draft = outline(samples, sample_tables(metrology), targets)
    with (
        connect(scheduler) as runner,
        open_logs(
            logs,
            load_profile(draft.as_data()),
            metrology=metrology,
            scoring=True,
            runner=runner,
            progress=progress,
        ) as read,
    ):
        screen(draft, _some_wafers(read), read.profile)
    text = render(draft, _name(logs, path))
    profile = parse_profile(text) if draft.inputs else None
    if path:
        _write(path, text)
    return _init_result(draft, read, text, path, profile)


def _some_wafers(read: Logs) -> Wafers:
    if not read.parts:
        raise NoWafersError("The logs have no wafers.", " ".join(read.account.notes))
    share = max(1, SCREENED_WAFERS // len(read.parts))
    loaded = (part.load() for part in read.parts)
    taken = [
        (w.ids.gather_every(-(-len(w) // share)), w.values.gather_every(-(-len(w) // share))) for w in loaded
    ]
    return Wafers(pl.concat(ids for ids, _ in taken), pl.concat(values for _, values in taken))


def _name(logs: Sources, path: Path | None) -> str:
    if path and path.stem != "profile":
        return path.stem
    files = list_files(logs)
    return (files[0].stem if len(files) == 1 else files[0].absolute().parent.name) if files else "line"


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, text)
    except OSError as error:
        raise HcmError(
            f"The profile cannot be written ({error.strerror}).", "Choose another --out.", path
        ) from None


def _init_result(
    draft: Draft, read: Logs, text: str, path: Path | None, profile: Profile | None
) -> InitResult:
    account, dropped = read.account, {*draft.left_out, *draft.doubtful}
    return InitResult(
        text=text,
        path=path,
        profile=profile,
        layouts=draft.layouts,
        rows=account.rows_read - account.set_aside.get("blank row", 0),
        wafers=account.wafers,
        columns=draft.columns(),
        inputs=[name for name in read.profile.inputs if name not in dropped] if profile else [],
        targets={name: list(read.profile.targets(name)) for name in read.profile.measurements},
        commented_out=shortened(draft.doubtful, draft.known),
        left_out=draft.left_out,
        notes=draft.notes + ([] if NO_INPUTS in account.set_aside and profile is None else account.notes),
    )


@explains_system_errors
def validate(
    logs: Sources,
    profile: ProfileSource,
    *,
    metrology: Sources | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> ValidateResult:
    """Read the logs as `train` would, and say what is in them."""
    stated = load_profile(profile)
    with (
        connect(scheduler) as runner,
        open_logs(logs, stated, metrology=metrology, runner=runner, progress=progress) as read,
    ):
        if not read.parts:
            raise NoWafersError(
                " ".join(["The logs have no wafers.", *read.account.notes]), "Check the paths."
            )
        counts, problems, times = Counter[tuple[str, str]](), Counter[str](), list[datetime]()
        for part in read.parts:  # parts share no lots, so their counts add up
            wafers = part.load()
            problems.update(wafers.ids["problem"].drop_nulls())
            wafers = wafers.take(wafers.ids["problem"].is_null().to_numpy())
            counts.update(_count(wafers, read.profile))
            ordered = wafers.ids["time"].drop_nulls().sort()
            times += [*ordered.head(1), *ordered.tail(1)]
    percentile = stated.calibration.percentile or 95.0
    needed = max(1, thresholds.needed(percentile / 100))
    return ValidateResult(
        account=read.account,
        wafers=counts["all", "wafers"],
        lots=counts["all", "lots"],
        period=(min(times), max(times)) if times else None,
        inputs=list(read.profile.inputs),
        measured={
            name: Measured(
                len(read.profile.targets(name)), counts[slot(name), "wafers"], counts[slot(name), "lots"]
            )
            for name in read.profile.measurements
        },
        problems=dict(problems),
        percentile=percentile,
        lots_needed=needed if stated.calibration.per == "lot" else 1,
        enough_lots=counts["all", "lots" if stated.calibration.per == "lot" else "wafers"] >= needed,
    )


def _count(wafers: Wafers, profile: Profile) -> dict[tuple[str, str], int]:
    lots = {"all": wafers.ids["lot"]}
    for name in profile.measurements:
        present = (pl.lit(wafers.column(target).is_not_null()) for target in profile.targets(name))
        lots[slot(name)] = wafers.ids["lot"].filter(pl.select(pl.any_horizontal(present)).to_series())
    wafer_counts = {(key, "wafers"): len(column) for key, column in lots.items()}
    return wafer_counts | {(key, "lots"): column.n_unique() for key, column in lots.items()}
