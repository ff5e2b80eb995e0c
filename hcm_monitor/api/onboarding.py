"""The verbs that come before training: `init` and `validate`."""

import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import polars as pl

from hcm_monitor.api.arguments import one_or_several
from hcm_monitor.cluster import connect
from hcm_monitor.errors import HcmError, NoWafersError, SettingError, UsageError, explains_system_errors
from hcm_monitor.paths import as_utf8, expands_home
from hcm_monitor.profile import Profile, fold
from hcm_monitor.profile.loading import ProfileSource, load_profile, parse_profile
from hcm_monitor.profile_draft.columns import name_omissions
from hcm_monitor.profile_draft.draft import Draft
from hcm_monitor.profile_draft.outline import outline
from hcm_monitor.profile_draft.samples import EncodingGuess, name_of, sample_tables, sources_to_sample
from hcm_monitor.profile_draft.screening import screen_inputs
from hcm_monitor.profile_draft.writing import as_patterns, placeholder_note, render, suggested_zones
from hcm_monitor.readers.names import some
from hcm_monitor.readers.stray_rows import BLANK_ROW
from hcm_monitor.stats import conformal as thresholds
from hcm_monitor.storage.atomic import write_text
from hcm_monitor.wafers import NO_INPUTS, Account, Logs, Progress, Sources, Wafers, list_files, open_logs

SCREENED_WAFERS = 20_000  # enough to judge a column, and few enough to hold in memory
USUAL_PERCENTILE = 95.0  # what `validate` checks the lots against if the profile names none


@dataclass(frozen=True)
class InitResult:
    """`profile` is None if no column can be an input, or there is a `question`; `text` says what to do."""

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


@expands_home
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
    targets = list(one_or_several(target))
    path = None if out is None else Path(out)
    if not targets:
        raise UsageError("There is no target.", "Name what to predict, as in --target 'thk_*'.")
    if path and path.exists() and not overwrite:
        raise HcmError("The profile exists already.", "Choose another --out, or pass --overwrite.", path)
    with _without_a_profile(), connect(scheduler) as runner:
        draft = _outline(logs, metrology, targets)
        first_guess = load_profile(draft.as_data())
        with open_logs(
            logs,
            first_guess,
            metrology=metrology,
            scoring=True,  # lets a column be absent or unreadable, which the screening then shows
            runner=runner,
            progress=progress,
        ) as read:
            screen_inputs(draft, _wafers_to_screen(read), read.profile)
    name_omissions(draft, read.account, read.profile)
    if read.is_mostly_rework:
        draft.notes.append(
            f"{read.describe_rework()} `train` refuses so many. "
            "If they are repeats, export only the last or the mean of each wafer's rows."
        )
    text = render(draft, _profile_name(logs, path), suggested_zones(read.profile))
    profile = parse_profile(text) if draft.inputs and not draft.question else None
    if path:
        _write(path, text)
    return _init_result(draft, read, text=text, path=path, profile=profile)


@contextmanager
def _without_a_profile() -> Iterator[None]:
    """The reader's remedy for some files is a key of the profile, which does not exist yet."""
    try:
        yield
    except SettingError as error:
        remedy = (
            "Save the table alone as a UTF-8 CSV, with the other files' columns, decimal points and times "
            "like 2026-03-14 08:30; or run init without this file."
        )
        raise HcmError(error.cause, remedy, error.where) from None


def _outline(logs: Sources, metrology: Sources | None, targets: Sequence[str]) -> Draft:
    encoding = EncodingGuess(targets)
    metrology_samples = sample_tables(sources_to_sample(metrology), encoding)  # first, as it has the targets
    sources = sources_to_sample(logs, skip=metrology)
    samples = sample_tables(sources, encoding)
    if not samples:
        where = some([name_of(source) for source in sources], most=3) or None
        raise NoWafersError("The logs have no rows.", "Check the paths.", where)
    draft = outline(samples, metrology_samples, targets, sources)
    if encoding.chosen and not encoding.is_confirmed:
        draft.notes.append(
            f"The text is not UTF-8, and reads best as {encoding.chosen}. "
            "If names look wrong, save the files as UTF-8 and run init again."
        )
    return draft


def _wafers_to_screen(read: Logs) -> Wafers:
    """Evenly spaced wafers from every part."""
    if not read.parts:
        raise NoWafersError("The logs have no wafers.", " ".join(read.account.notes))
    per_part = max(1, SCREENED_WAFERS // len(read.parts))
    ids = []
    values = []
    for part in read.parts:
        wafers = part.load()
        stride = math.ceil(len(wafers) / per_part)
        ids.append(wafers.ids.gather_every(stride))
        values.append(wafers.values.gather_every(stride))
    return Wafers(pl.concat(ids), pl.concat(values))


def _profile_name(logs: Sources, path: Path | None) -> str:
    if path and path.stem != "profile":
        return as_utf8(path.stem)
    files = list_files(logs)
    if not files:
        return "line"
    if len(files) == 1:
        return as_utf8(files[0].stem)
    common_folder = os.path.commonpath([file.absolute().parent for file in files])
    return as_utf8(Path(common_folder).name) or "line"


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, text)
    except OSError as error:
        cause = f"The profile cannot be written ({error.strerror})."
        raise HcmError(cause, "Choose another --out.", path) from None


def _init_result(
    draft: Draft, read: Logs, *, text: str, path: Path | None, profile: Profile | None
) -> InitResult:
    account = read.account
    dropped = {*draft.left_out, *draft.commented_out}
    # With no inputs every row is set aside, and `text` explains that better than the account does.
    explained_in_text = not draft.inputs and NO_INPUTS in account.set_aside
    notes = [*draft.notes, placeholder_note(draft)] if draft.placeholders else draft.notes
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
        notes=notes if explained_in_text else notes + account.notes,
        question=draft.question,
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
            cause = " ".join(["The logs have no wafers.", *read.account.notes])
            raise NoWafersError(cause, "Check the paths.")
        census = _Census()
        for part in read.parts:
            census.add(part.load(), read.profile)

    measured = {}
    for name in read.profile.measurements:
        measured[name] = Measured(
            sites=len(read.profile.targets(name)),
            wafers=census.measured_wafers[fold(name)],
            lots=census.measured_lots[fold(name)],
        )
    percentile = stated.calibration.percentile or USUAL_PERCENTILE
    needed = max(1, thresholds.needed(percentile / 100))
    per_lot = stated.calibration.per == "lot"
    available = census.lots if per_lot else census.wafers
    return ValidateResult(
        account=read.account,
        wafers=census.wafers,
        lots=census.lots,
        period=(min(census.times), max(census.times)) if census.times else None,
        inputs=list(read.profile.inputs),
        measured=measured,
        problems=dict(census.problems),
        percentile=percentile,
        lots_needed=needed if per_lot else 1,
        enough_lots=available >= needed,
    )


@dataclass
class _Census:
    """Counts of the usable wafers. Parts share no lots, so their counts add up."""

    wafers: int = 0
    lots: int = 0
    measured_wafers: Counter[str] = field(default_factory=Counter)  # by the measurement's folded name
    measured_lots: Counter[str] = field(default_factory=Counter)
    times: list[datetime] = field(default_factory=list)  # each part's first and last
    problems: Counter[str] = field(default_factory=Counter)  # the other wafers, by reason

    def add(self, part: Wafers, profile: Profile) -> None:
        self.problems.update(part.ids["problem"].drop_nulls())
        usable = part.take(part.ids["problem"].is_null().to_numpy())
        self.wafers += len(usable)
        self.lots += usable.ids["lot"].n_unique()
        targets = {fold(name): profile.targets(name) for name in profile.measurements}
        for name, columns in targets.items():
            lots = _measured_lots(usable, columns)
            self.measured_wafers[name] += len(lots)
            self.measured_lots[name] += lots.n_unique()
        times = usable.ids["time"].drop_nulls().sort()
        self.times += [*times.head(1), *times.tail(1)]


def _measured_lots(wafers: Wafers, targets: Sequence[str]) -> pl.Series:
    """The lot of each wafer that has a value at one site or more."""
    has_value = [pl.lit(wafers.column(target).is_not_null()) for target in targets]
    is_measured = pl.select(pl.any_horizontal(has_value)).to_series()
    return wafers.ids["lot"].filter(is_measured)
