"""The verbs that come before training: `init` and `validate`."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import polars as pl

from hcm_monitor.api import one_or_several, takes_local_paths
from hcm_monitor.cluster import connect
from hcm_monitor.errors import HcmError, NoWafersError, SettingError, UsageError, explains_system_errors
from hcm_monitor.paths import as_utf8
from hcm_monitor.profile import FileSettings, Profile
from hcm_monitor.profile.loading import ProfileSource, load_profile, parse_profile
from hcm_monitor.profile_draft.draft import as_patterns, coordinate_notes, placeholder_note, render
from hcm_monitor.profile_draft.outline import outline
from hcm_monitor.profile_draft.repeated_ids import explanations, sets_most_rows_aside
from hcm_monitor.profile_draft.screening import screen_inputs
from hcm_monitor.readers.stray_rows import BLANK_ROW
from hcm_monitor.stats import conformal
from hcm_monitor.storage.atomic import write_text
from hcm_monitor.wafers import NO_INPUTS, Account, Progress, Sources, list_files, open_logs

DEFAULT_PERCENTILE = 95.0  # what `validate` checks the lots against if the profile names none


@dataclass(frozen=True)
class InitResult:
    """A drafted profile, and what was chosen in it.

    `profile` is None if no column can be an input, or there is a `question`. `text` then says what to do.
    """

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
    question: str | None = None  # whether rows with the same ids are one wafer
    answers: list[str] = field(default_factory=list)  # what to write in each case


@dataclass(frozen=True)
class Measured:
    sites: int
    wafers: int  # with a value at one site or more
    lots: int


@dataclass(frozen=True)
class ValidateResult:
    """What the logs hold. `wafers` and `lots` count what is usable, and `problems` the others by reason."""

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


@takes_local_paths
@explains_system_errors
def init(
    logs: Sources,
    target: str | Sequence[str],
    *,
    out: str | os.PathLike[str] | None = None,
    metrology: Sources | None = None,
    encoding: str | None = None,
    scheduler: str | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> InitResult:
    """Draft a commented profile from the logs.

    It goes by column names and a sample of the values, so check that each input is known before a wafer is
    measured.

    Args:
        logs: Files, folders, patterns, `s3://` URLs or polars frames.
        target: The names or patterns of the columns to predict. Each makes one measurement.
        out: Where to write the profile. Without it, nothing is written.
        metrology: Measurements that are kept in tables of their own.
        encoding: That of text files which are not Unicode, such as `cp949`.
        scheduler: The address of a Dask cluster to work on.
        overwrite: Replace a file that is already at `out`.
        progress: Called with a stage's name, the steps done and their total.

    Example:
        >>> drafted = hcm_monitor.init("history", target=["thk_*", "bow"])
        >>> drafted.columns
        {'lot': 'lot_id', 'wafer': 'wafer_id', 'time': 'processed_at', 'context': ['tool', 'product']}
        >>> drafted.commented_out
        ['warp']
    """
    targets = list(one_or_several(target))
    path = None if out is None else Path(out)
    if not targets:
        raise UsageError("There is no target.", "Name what to predict, as in --target 'thk_*'.")
    if path and path.exists() and not overwrite:
        raise HcmError("The profile exists already.", "Choose another --out, or pass --overwrite.", path)
    try:
        FileSettings(encoding=encoding)
    except ValueError:
        raise UsageError(f"There is no encoding {encoding!r}.", "Name one such as cp1252 or cp949.") from None
    try:
        with connect(scheduler) as runner:
            draft = outline(logs, metrology, targets, encoding)
            first_guess = load_profile(draft.for_screening())
            # Reading as for scoring lets a column be absent or unreadable, which the screening then shows.
            with open_logs(
                logs, first_guess, metrology=metrology, scoring=True, runner=runner, progress=progress
            ) as read:
                screen_inputs(draft, read)
    except SettingError as error:  # its remedy is a key of the profile, which does not exist yet
        remedy = (
            "Save the table alone as a UTF-8 CSV, with the other files' columns, decimal points and times "
            "like 2026-03-14 08:30; or run init without this file."
        )
        raise HcmError(error.cause, remedy, error.where) from None
    if draft.ids.question:
        draft.answers = explanations(draft, read)
    elif sets_most_rows_aside(draft, read):
        refusal = " `train` refuses so many." if read.is_mostly_rework else ""
        draft.notes += [read.describe_rework() + refusal, *explanations(draft, read)]
    draft.notes += coordinate_notes(read.profile)

    text = render(draft, _profile_name(logs, path), read.profile)
    profile = parse_profile(text) if draft.inputs and not draft.ids.question else None
    if path:
        _write(path, text)

    account = read.account
    notes = [*draft.notes, placeholder_note(draft)] if draft.placeholders else draft.notes
    if draft.inputs or NO_INPUTS not in account.set_aside:  # or else `text` says why no row was used
        notes = notes + account.notes
    dropped = {*draft.left_out, *draft.commented_out}
    return InitResult(
        text=text,
        path=path,
        profile=profile,
        layouts=draft.layouts,
        rows=account.rows_read - account.set_aside.get(BLANK_ROW, 0),
        wafers=account.wafers,
        columns=draft.columns_section(),
        inputs=[name for name in read.profile.inputs if name not in dropped] if draft.inputs else [],
        targets={name: list(read.profile.targets(name)) for name in read.profile.measurements},
        commented_out=as_patterns(draft.commented_out, draft.all_columns),
        left_out=draft.left_out,
        notes=notes,
        question=draft.ids.question,
        answers=draft.answers,
    )


def _profile_name(logs: Sources, path: Path | None) -> str:
    if path and path.stem != "profile":
        return as_utf8(path.stem)
    files = list_files(logs)
    if not files:
        return "line"
    if len(files) == 1:
        return as_utf8(files[0].stem)
    folders = [Path(*file.absolute().parent.parts[1:]) for file in files]  # on any drive, or in a bucket
    return as_utf8(Path(os.path.commonpath(folders)).name) or "line"


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, text)
    except OSError as error:
        cause = f"The profile cannot be written ({error.strerror})."
        raise HcmError(cause, "Choose another --out.", path) from None


@takes_local_paths
@explains_system_errors
def validate(
    logs: Sources,
    profile: ProfileSource,
    *,
    metrology: Sources | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> ValidateResult:
    """Read the logs as `train` would, and say what is in them and whether that is enough to calibrate.

    Args:
        logs: Files, folders, patterns, `s3://` URLs or polars frames.
        profile: The profile, as a YAML file or a dict.
        metrology: Measurements that are kept in tables of their own.
        scheduler: The address of a Dask cluster to work on.
        progress: Called with a stage's name, the steps done and their total.

    Example:
        >>> found = hcm_monitor.validate("history", "profile.yaml")
        >>> found.measured["thickness"].sites
        13
        >>> found.enough_lots
        True
    """
    stated = load_profile(profile)
    wafers = 0
    lots = 0
    measured_wafers: Counter[str] = Counter()
    measured_lots: Counter[str] = Counter()
    problems: Counter[str] = Counter()
    times: list[datetime] = []
    with (
        connect(scheduler) as runner,
        open_logs(logs, stated, metrology=metrology, runner=runner, progress=progress) as read,
    ):
        if not read.parts:
            cause = " ".join(["The logs have no wafers.", *read.account.notes])
            raise NoWafersError(cause, "Check the paths.")
        targets = {name: read.profile.targets(name) for name in read.profile.measurements}
        for part in read.parts:  # parts share no lots, so their counts add up
            loaded = part.load()
            problems.update(loaded.ids["problem"].drop_nulls())
            usable = loaded.where(pl.col("problem").is_null())
            wafers += len(usable)
            lots += usable.ids["lot"].n_unique()
            for name, sites in targets.items():
                lot_of_each = usable.ids["lot"].filter(usable.has_any(sites))
                measured_wafers[name] += len(lot_of_each)
                measured_lots[name] += lot_of_each.n_unique()
            in_order = usable.ids["time"].drop_nulls().sort()
            times += [*in_order.head(1), *in_order.tail(1)]

    measured = {}
    for name, sites in targets.items():
        measured[name] = Measured(sites=len(sites), wafers=measured_wafers[name], lots=measured_lots[name])
    percentile = stated.calibration.percentile or DEFAULT_PERCENTILE
    needed = max(1, conformal.needed(percentile / 100))
    per_lot = stated.calibration.per == "lot"
    available = lots if per_lot else wafers
    return ValidateResult(
        account=read.account,
        wafers=wafers,
        lots=lots,
        period=(min(times), max(times)) if times else None,
        inputs=list(read.profile.inputs),
        measured=measured,
        problems=dict(problems),
        percentile=percentile,
        lots_needed=needed if per_lot else 1,
        enough_lots=available >= needed,
    )
