"""Adding a run to the history and putting its run folder in place, so that neither happens alone.

1. The run's tables are written into the history's draft, and its run folder under a hidden name.
2. The draft is published as the history's next run. This is the commit.
3. The run folder is published.

A kill before the commit changes nothing. After it, `recover` takes step 3 on the next run, which also
finds the messages that are owed.
"""

import shutil
import zlib
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

import polars as pl

from hcm_monitor.alerts.evidence import Evidence
from hcm_monitor.alerts.lot_means import RANGES
from hcm_monitor.calibration.record import CalibratedModel
from hcm_monitor.errors import HcmError
from hcm_monitor.history.folder import CARRIED, STANDING, RunRecord, last_run_in, run_path
from hcm_monitor.history.incidents import CarriedAlerts
from hcm_monitor.history.line_state import as_stored
from hcm_monitor.history.records import (
    EVIDENCE,
    NightRecord,
    StoredState,
    StoredTable,
    stored_names,
)
from hcm_monitor.history.runs import History
from hcm_monitor.model.saved import PROMOTIONS
from hcm_monitor.readers.names import per_wafer_name
from hcm_monitor.run_folder.summary import history_run_of
from hcm_monitor.run_folder.tables import RunFolder
from hcm_monitor.scoring.sampling import NO_LIST
from hcm_monitor.scoring.step import Decisions
from hcm_monitor.storage.atomic import flush_folder, link_files, publish
from hcm_monitor.storage.documents import to_json, to_text, write_json
from hcm_monitor.storage.tables import fetch, scan_parquet, write_frames
from hcm_monitor.wafers import Logs

OWED = "owed.json"  # the messages that are still to be sent. Each run takes over those of the one before


def pending_folder(history: History, out: Path) -> Path:
    """Return the hidden name of a run folder. It is this run's own, so no later one can be in its way."""
    return out.with_name(f".pending-{zlib.crc32(bytes(history.folder)):08x}-{history.next_run:06}")


def owed_file(history: Path) -> Path:
    return run_path(history, last_run_in(history)) / OWED


def write_run(
    draft: Path,
    history: History,
    model: CalibratedModel,
    *,
    logs: Logs,
    files: pl.DataFrame,
    decisions: Decisions,
    night: NightRecord,
    evidence: dict[str, Evidence],
    shown_run: int | None,
) -> None:
    """Write the history's part of step 1. `files` has an entry for each file that the run met."""
    state = decisions.state
    tables = _write_rows(draft, logs, history.state.tables)
    _write_tables(draft, history, model, decisions, files)
    if rows := [(incident, to_text(Evidence, each)) for incident, each in evidence.items()]:
        write_frames(draft / "evidence.parquet", [pl.DataFrame(rows, EVIDENCE, orient="row")])

    calibration_run = history.state.calibration_run
    if state.stamp != history.state.calibration_hash or calibration_run not in history.runs:
        calibration_run = decisions.run
        write_json(draft / "calibration.json", "calibration", to_json(model.calibration))
        link_files([PROMOTIONS], model.saved.folder, draft)
    known = {alert.id: alert for alert in history.alerts}
    stored = StoredState(
        name=model.profile.name,
        clock=state.clock,
        clock_jump=state.clock_jump,
        tables=tables,
        inputs=[*model.profile.inputs, *model.profile.columns.context],
        calibration_run=calibration_run,
        calibration_hash=state.stamp,
        model=model.saved.id,
        last_heard=state.last_heard,
        standing=replace(state.standing, records=[]),
        escapes=state.escapes.totals,
        shown_run=shown_run,
        alerts=[alert for alert in state.alerts if not alert.is_over or alert != known.get(alert.id)],
    )
    write_json(draft / "state.json", "history state", to_json(stored))
    write_json(draft / "night.json", "history night", to_json(night))


def _write_rows(draft: Path, logs: Logs, known: list[StoredTable]) -> list[StoredTable]:
    """Store the new rows of logs and metrology. Returns the known tables, followed by any new ones."""
    tables = list(known)
    for schema, buckets in logs.facts.items():
        columns = list(stored_names(schema.columns).values())
        table = StoredTable(
            metrology=schema.metrology, layout=schema.kind, timed=schema.timed, columns=columns
        )
        if table not in tables:
            tables.append(table)
        number = tables.index(table)
        # Buckets may have recalled different columns, and a file has one set of them.
        empty = pl.concat((fetch(rows).clear() for rows in buckets), how="diagonal")
        names = stored_names(empty.columns)
        frames = (pl.concat([empty, fetch(rows)], how="diagonal").rename(names) for rows in buckets)
        numbered = (rows.with_columns(table=pl.lit(number, pl.Int64)) for rows in frames)
        write_frames(draft / f"facts_{number}.parquet", numbered)
    return tables


def _write_tables(
    draft: Path, history: History, model: CalibratedModel, decisions: Decisions, files: pl.DataFrame
) -> None:
    """Write the run's decisions, the indexes of all that the draft then holds, and CARRIED."""
    state = decisions.state
    for record, frames in decisions.tables().items():
        write_frames(draft / f"{record}.parquet", frames)
    lots = _index("lot", decisions.run, sorted(draft.glob("*.parquet")))
    facts = sorted(draft.glob("facts_*.parquet"))
    wafers = _index("wafer", decisions.run, facts)
    lot_means = as_stored(decisions.lot_means.drop(RANGES), model.saved.model)
    own = {"lots": lots, "wafers": wafers, "files": files, "stays": lot_means, "waiting": state.waiting}
    if batch_columns := stored_names([per_wafer_name(name) for name in model.profile.columns.batch]):
        own["batches"] = _index("batch", decisions.run, facts, batch_columns.values())
    for name, table in own.items():
        write_frames(draft / f"{name}.parquet", [table])

    carried = {
        "lots": pl.concat([history.lots, lots]),
        "files": pl.concat([history.files, files]),
        "lot_means": as_stored(state.lot_means, model.saved.model),
        "measured": state.measured,
    }
    if model.profile.columns.join == "wafer":  # or else that index is never asked
        carried["wafers"] = pl.concat([history.wafers, wafers])
    if batch_columns:
        carried["batches"] = pl.concat([history.batches, own["batches"]])
    if model.profile.sampling.escapes:
        carried["sampling"] = state.escapes.wafers
        carried["list"] = NO_LIST if decisions.chosen is None else decisions.chosen
    (draft / CARRIED).mkdir()
    for name, table in carried.items():
        table.write_parquet(draft / CARRIED / f"{name}.parquet", compression="lz4", statistics=False)
    alerts = CarriedAlerts(state.alerts, history.lost_runs)
    write_json(draft / CARRIED / "alerts.json", "history alerts", to_json(alerts))
    write_json(draft / CARRIED / STANDING, "open lots", to_json(state.standing))


def _index(column: str, run: int, paths: list[Path], sources: Collection[str] = ()) -> pl.DataFrame:
    """List the values that the files have in `column`, or else in any of `sources`."""
    found = [pl.LazyFrame(schema={column: pl.String})]
    for scan in map(scan_parquet, paths):
        names = set(sources).intersection(scan.collect_schema()) if sources else [column]
        found += [scan.select(pl.col(name).alias(column)) for name in names]
    values = pl.concat(found)
    return values.drop_nulls().unique().sort(column).with_columns(run=pl.lit(run, pl.Int64)).collect()


def commit(draft: Path, history: History, staged: Path | None = None, out: Path | None = None) -> None:
    """Take steps 2 and 3. If the run has a run folder, that is `staged` and belongs in `out`."""
    if staged:
        flush_folder(staged)
    files = [path for path in sorted(draft.iterdir()) if path.is_file() and path.name != OWED]
    record = RunRecord(
        out=str(out) if out else None,
        staged=str(staged) if staged else None,
        sizes={path.name: path.stat().st_size for path in files},
        committed_at=datetime.now(UTC).isoformat(),
    )
    write_json(draft / "run.json", "history run", to_json(record))
    place = run_path(history.folder, history.next_run)
    publish(draft, place)
    with suppress(OSError):  # the receipt shows the loss of even the last run, which is safe without it
        (history.folder / "receipts" / place.name).touch()
    for run in history.runs[-3:-1]:  # the last but one stays, for a reader that has just opened it
        shutil.rmtree(run_path(history.folder, run) / CARRIED, ignore_errors=True)
    if staged and out:
        _put_in_place(staged, out)


def _put_in_place(staged: Path, out: Path) -> None:
    try:
        publish(staged, out)
    except OSError as error:
        raise HcmError(
            f"The night is recorded, but its run folder cannot be put in place ({error.strerror or error}).",
            f"Close what is open there, or free some space. Its files are in {staged} until the next run.",
            out,
        ) from error


@dataclass(frozen=True)
class Recovered:
    """The run folder of a run that was committed, and then cut off."""

    folder: Path
    meant_for: Path  # another place than `folder`, if it still cannot be put there


def recover(history: History) -> Recovered | None:
    """Take step 3 of the last run, if it was cut off before that. A failure must not stop this run too."""
    last_run = history.next_run - 1
    record = history.record(last_run) if last_run in history.runs else None
    if not record or not record.staged or not record.out:
        return None
    staged = Path(record.staged)
    out = Path(record.out)
    if not (staged / "summary.json").exists():
        return None
    if history_run_of(RunFolder(staged)) != last_run:
        shutil.rmtree(staged, ignore_errors=True)  # the swap was made, and this is the folder it replaced
        return None
    for place in (out, out.with_name(f"{out.name}.run{last_run}")):
        with suppress(OSError):
            publish(staged, place)
        if history_run_of(RunFolder(place)) == last_run:
            return Recovered(place, out)
    return Recovered(staged, out)
