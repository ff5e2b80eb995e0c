"""The files of one run, and the upgrade of format 1's.

A record's fields are its file's keys. Format 1 kept no inputs, verdicts or state, and only changed results.
Upgraded copies are published together as upgraded/, and the runs themselves stay as they are. So a kill costs
nothing, and queries on runs/ go on working.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from hcm_monitor.alerts.observations import LastHeard
from hcm_monitor.alerts.records import Alert
from hcm_monitor.disposition.records import Standing
from hcm_monitor.errors import HcmError
from hcm_monitor.history.folder import RunRecord, checked_record, damaged, run_path
from hcm_monitor.model.saved import Period
from hcm_monitor.profile import Profile
from hcm_monitor.readers.names import (
    per_wafer_columns,
    per_wafer_name,
    reader_types,
    varying_columns,
    varying_prefix,
    without_prefix,
)
from hcm_monitor.run_folder.summary import RunSummary, history_run_of, read_summary
from hcm_monitor.run_folder.tables import RunFolder
from hcm_monitor.run_folder.verdict import RunFindings
from hcm_monitor.run_folder.writing import opened
from hcm_monitor.scoring.escape_account import EscapeTotals
from hcm_monitor.storage.atomic import flush_folder, link_files, publish
from hcm_monitor.storage.documents import drafting, read_unmigrated, to_json, write_json
from hcm_monitor.storage.tables import scan_parquet
from hcm_monitor.wafers import KEY
from hcm_monitor.wafers.layout import LayoutKind

VALUE = "value_"  # the prefix in facts_N.parquet of a user's column with one value per wafer
_READING = "reading_"  # and of one that differs by `label`
EVIDENCE = pl.Schema({"incident": pl.String(), "evidence": pl.String()})  # the latter as JSON
FILES = pl.Schema(
    {
        "path": pl.String(),
        "size": pl.Int64(),
        "modified": pl.Int64(),
        "lots": pl.List(pl.String),  # of a trace
        "settings": pl.String(),  # a hash of what in the profile decides how a file is read
        "lost_checksum": pl.Int64(),  # of the rows whose results could not be used
    }
)


@dataclass(frozen=True)
class StoredTable:
    """A table of the logs or the metrology. A run keeps the rows that it read of it in facts_N.parquet."""

    metrology: bool
    layout: LayoutKind
    timed: bool
    columns: list[str]  # under their stored names


def stored_names(columns: Sequence[str]) -> dict[str, str]:
    """Map the reader's names of a user's columns to the stored ones."""
    values = {column: VALUE + without_prefix(column) for column in per_wafer_columns(columns)}
    readings = {column: _READING + without_prefix(column) for column in varying_columns(columns)}
    return values | readings


def reader_names(columns: Sequence[str], profile: Profile) -> dict[str, str]:
    """Map stored names back to the reader's, for the columns that this profile reads."""
    wanted = reader_types(profile)
    names = {}
    for column in columns:
        if column.startswith(_READING):
            names[column] = varying_prefix(column.removeprefix(_READING))
        elif column.startswith(VALUE) and per_wafer_name(column.removeprefix(VALUE)) in wanted:
            names[column] = per_wafer_name(column.removeprefix(VALUE))
    return names


@dataclass(frozen=True, kw_only=True)
class StoredState:
    """state.json: what a run hands on to the next."""

    name: str = ""  # the profile's
    clock: datetime | None = None
    clock_jump: timedelta | None = None
    tables: list[StoredTable] = field(default_factory=list)  # a stored row's `table` is a place in this list
    inputs: list[str] = field(default_factory=list)  # with the context
    calibration_run: int | None = None  # the run that holds the calibration, and so the profile, in force
    calibration_hash: str = ""
    model: str = ""  # the id of the one that scored
    last_heard: LastHeard = field(default_factory=LastHeard)
    standing: Standing | None = None  # without its lots; None for a release that kept none
    escapes: EscapeTotals = field(default_factory=EscapeTotals)
    shown_run: int | None = None  # the last that wrote a run folder; None for this one
    alerts: list[Alert] = field(default_factory=list)  # those that go on, or changed in this run


@dataclass(frozen=True, kw_only=True)
class NightRecord(RunFindings):
    """night.json: a run's outcome, for when its run folder is gone."""

    run: int
    day: str  # on the line's clock; on the computer's, if there is none or no wafer has moved it
    scored_at: str  # in UTC
    first_wafer: str | None  # its time
    model: str
    wafers: int  # new ones
    on_hold: int | None = None  # lots, from any night
    posted_by: str = ""  # the login, if the rows came through the server


def night_record(run: int, summary: RunSummary, clock: datetime | None) -> NightRecord:
    line_time = (clock or summary.period.last) if summary.counts.wafers else None
    return NightRecord(
        run=run,
        day=str(line_time or datetime.fromisoformat(summary.created_at).astimezone())[:10],
        scored_at=summary.created_at,
        first_wafer=summary.period.first,
        model=summary.model.id,
        wafers=summary.counts.wafers,
        on_hold=summary.open_lots["hold"] if summary.open_lots else None,
        **vars(summary.findings),
    )


def upgraded_runs(history: Path, runs: list[int], cleanup: ExitStack | None) -> dict[int, Path]:
    """Upgrade the runs of format 1 if need be, and return where each is to be read from.

    A reader that may not write gives `cleanup`, and gets copies that last until that is closed.
    """
    _, version = read_unmigrated(history / "history.json", "history")
    if version > 1:
        return {}
    folder = history / "upgraded"
    done = {path.name for path in folder.glob("*")}
    paths = (run_path(history, run) for run in runs)
    old = list(takewhile(lambda run: run.name in done or not checked_record(run).sizes, paths))
    if any(run.name not in done for run in old):
        if cleanup:
            folder = Path(cleanup.enter_context(TemporaryDirectory()), "upgraded")
        with drafting(folder.with_name(".upgrading")) as draft:
            _upgrade(old, draft)
            publish(draft, folder)
    return {int(run.name): folder / run.name for run in old}


def _upgrade(runs: list[Path], draft: Path) -> None:
    results = pl.DataFrame()  # the rows of measurements so far
    passes = pl.DataFrame()  # the time of each wafer's last pass
    for old in runs:
        for name in ("files.parquet", "lots.parquet", "predictions.parquet"):
            if not (old / name).is_file():
                raise damaged(old, name, "file is missing")
        new = draft / old.name
        new.mkdir()
        link_files(["files.parquet", "lots.parquet"], old, new)
        predictions = scan_parquet(old / "predictions.parquet").collect()
        _with_raw_scores(predictions).write_parquet(new / "predictions.parquet")
        _lots_without_means(predictions).write_parquet(new / "stays.parquet")

        passes = pl.concat([passes, predictions[:, [*KEY, "time"]]]).unique(KEY, keep="last")
        if (old / "measurements.parquet").exists():
            changes = scan_parquet(old / "measurements.parquet").collect()
            results = pl.concat([results, changes], how="diagonal_relaxed")
            of_changed = results.join(changes, KEY, how="semi", maintain_order="left")
            whole = of_changed.group_by(KEY, maintain_order=True).agg(pl.all().drop_nulls().last())
            whole = whole.join(passes, KEY, how="left", maintain_order="left")
            whole.write_parquet(new / "measurements.parquet")
        _write_records(new, checked_record(old), predictions)
        flush_folder(new)


def _write_records(new: Path, record: RunRecord, predictions: pl.DataFrame) -> None:
    run = int(new.name)
    if summary := _summary(record, run):
        write_json(new / "calibration.json", "calibration", to_json(summary.calibration))
    night = night_record(run, summary, None) if summary else _night(run, predictions)
    write_json(new / "night.json", "history night", to_json(night))
    state = StoredState(calibration_run=run if summary else None)
    write_json(new / "state.json", "history state", to_json(state))
    sizes = {path.name: path.stat().st_size for path in new.iterdir()}
    record = RunRecord(out=record.out, staged=record.staged, sizes=sizes)
    write_json(new / "run.json", "history run", to_json(record))


def profile_from_columns(schema: pl.Schema) -> Profile:
    """Infer a profile with no units or specs from predictions, where a measurement's sites follow its u."""
    sites: dict[str, list[str]] = {}
    for name in schema:
        if name.startswith("u_"):
            own = sites.setdefault(name.removeprefix("u_"), [])
        elif name.startswith("pred_"):
            own.append(name.removeprefix("pred_"))
    measurements = {
        name: {"columns": own, "kind": "class" if schema[f"pred_{own[0]}"] == pl.String else "number"}
        for name, own in sites.items()
    }
    columns = {"wafer": ["(wafer)"], "context": list(_contexts(schema).values())}
    return Profile.model_validate({"columns": columns, "inputs": ["(inputs)"], "measurements": measurements})


def _contexts(schema: pl.Schema) -> dict[str, str]:
    """Map each context column's name in the predictions to its own."""
    names = schema.names()
    contexts = names[names.index("time") + 1 : names.index("novelty")]
    return {name: name.removeprefix("context_") for name in contexts}


def _with_raw_scores(predictions: pl.DataFrame) -> pl.DataFrame:
    """Add the network's own scores, worked back from those that were reported."""
    scores = {}
    for name, measurement in profile_from_columns(predictions.schema).measurements.items():
        scores[f"raw_u_{name}"] = pl.col(f"u_{name}")
        for site in measurement.columns:
            scores[f"raw_pred_{site}"] = pl.col(f"pred_{site}")
            if measurement.kind != "class":
                scores[f"raw_pred_{site}"] -= pl.col(f"shift_{name}")
    return predictions.with_columns(**scores)


def _lots_without_means(predictions: pl.DataFrame) -> pl.DataFrame:
    contexts = [pl.col(ours).alias(f"context_{name}") for ours, name in _contexts(predictions.schema).items()]
    time = pl.coalesce("time", pl.col("issued_at").dt.replace_time_zone(None))
    lots = predictions.drop_nulls("lot").group_by("lot", *contexts, maintain_order=True)
    return lots.agg(pl.col("run").first(), time=time.min(), last=time.max(), wafers=pl.len().cast(pl.Int64))


def _summary(record: RunRecord, run: int) -> RunSummary | None:
    """Read the run's summary, unless its run folder is gone or has become another run's."""
    folder = RunFolder(Path(record.out)) if record.out else None
    if folder is None or history_run_of(folder) != run:
        return None
    try:
        with opened(folder) as current:
            return read_summary(current)
    except (OSError, HcmError):
        return None


def _night(run: int, predictions: pl.DataFrame) -> NightRecord:
    period = Period.of(predictions.lazy())
    scored_at = predictions["issued_at"].dt.to_string("%Y-%m-%dT%H:%M:%S+00:00").first()
    return NightRecord(
        run=run,
        day=str(period.last or scored_at or "")[:10],
        scored_at=str(scored_at or ""),
        first_wafer=period.first,
        model=str(predictions["model"].first() or ""),
        wafers=predictions.height,
    )
