"""Adding a night to the history and putting its run folder in place, so that neither happens alone.

1. The night's tables are written into the history's draft, and its run folder under a hidden name.
2. The draft becomes the history's next run, by one rename. This is the commit.
3. The run folder is moved into place.

A kill before the commit changes nothing. After it, `recover` makes the move on the next run.
"""

import hashlib
import json
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from hcm_monitor.calibration.record import Calibration
from hcm_monitor.errors import HcmError
from hcm_monitor.history.damage import RunRecord
from hcm_monitor.history.fact_files import facts_path, stored_rows, stored_table
from hcm_monitor.history.runs import INDEXES, History, TableName, receipt_path, run_path
from hcm_monitor.history.state import LineState
from hcm_monitor.logs.passes.buckets import RowSchema
from hcm_monitor.storage.atomic import flush_folder, fresh_folder, publish, rename
from hcm_monitor.storage.documents import read_json, to_json, write_json
from hcm_monitor.storage.scratch import ParkedFrame, fetch
from hcm_monitor.storage.tables import scan_parquet, write_frames


@dataclass
class Transaction:
    history: History  # as it was before tonight
    draft: Path
    state: LineState  # to hand on
    run_folder: Path | None = None  # under its hidden name
    is_committed: bool = False

    def with_tonight(self) -> History:
        """For reading, with as much of tonight as has been added."""
        return replace(self.history, runs=self.history.runs | {self.history.next_run: self.draft})

    def add(self, name: TableName, frames: Iterable[pl.DataFrame]) -> None:
        write_frames(self.draft / f"{name}.parquet", frames)

    def add_facts(self, facts: Mapping[RowSchema, Sequence[ParkedFrame]]) -> None:
        tables = list(self.state.tables)
        for schema, parked in facts.items():
            table = stored_table(schema)
            if table not in tables:
                tables.append(table)
            number = tables.index(table)
            # Buckets may have recalled different columns, and a file has one set of them.
            empty = pl.concat((fetch(rows).clear() for rows in parked), how="diagonal")
            frames = (pl.concat([empty, fetch(rows)], how="diagonal") for rows in parked)
            write_frames(facts_path(self.draft, number), (stored_rows(rows, number) for rows in frames))
        self.state = replace(self.state, tables=tables)

    def add_calibration(self, calibration: Calibration) -> None:
        """It is stored only on the night that it changes."""
        content = to_json(calibration)
        digest = hashlib.sha256(json.dumps(content).encode()).hexdigest()
        if digest == self.state.calibration_hash and self.state.calibration_run in self.history.runs:
            return
        write_json(self.draft / "calibration.json", "calibration", content)
        self.state = replace(self.state, calibration_hash=digest, calibration_run=self.history.next_run)

    def start_run_folder(self, out: Path) -> Path:
        """Its hidden name is this run's own, so that no later night can be in its way."""
        owner = zlib.crc32(bytes(self.history.folder))
        self.run_folder = fresh_folder(out.with_name(f".pending-{owner:08x}-{self.history.next_run:06}"))
        return self.run_folder

    def commit(self, out: Path | None = None) -> None:
        """Steps 2 and 3. Without `out`, the run folder is dropped."""
        staged = self.run_folder if out else None
        if not out:
            self._drop_run_folder()
        self._index()
        write_json(self.draft / "state.json", "history state", to_json(self.state))
        record = RunRecord(
            out=str(out) if out else None,
            staged=str(staged) if staged else None,
            sizes={path.name: path.stat().st_size for path in sorted(self.draft.iterdir())},
        )
        write_json(self.draft / "run.json", "history run", to_json(record))
        flush_folder(self.draft)
        if staged:
            flush_folder(staged)
        rename(self.draft, run_path(self.history.folder, self.history.next_run))
        self.is_committed = True
        with suppress(OSError):  # the run itself is safe without it
            receipt_path(self.history.folder, self.history.next_run).touch()
        if staged and out:
            _move_into_place(staged, out)

    def _index(self) -> None:
        facts = list(self.draft.glob("facts_*.parquet"))
        others = [self.draft / f"{name}.parquet" for name in ("predictions", "measurements", "verdicts")]
        self.add("lots", [self._mentioned("lot", [*facts, *filter(Path.exists, others)])])
        self.add("wafers", [self._mentioned("wafer", facts)])

    def _mentioned(self, column: str, paths: list[Path]) -> pl.DataFrame:
        none = INDEXES[column].to_frame().lazy().select(column)
        values = pl.concat([none, *(scan_parquet(path).select(column) for path in paths)])
        values = values.drop_nulls().unique().sort(column)
        return values.with_columns(run=pl.lit(self.history.next_run, pl.Int64)).collect()

    def _drop_run_folder(self) -> None:
        if self.run_folder:
            shutil.rmtree(self.run_folder, ignore_errors=True)

    def roll_back(self) -> None:
        shutil.rmtree(self.draft, ignore_errors=True)
        self._drop_run_folder()


@contextmanager
def begin(history: History) -> Iterator[Transaction]:
    """Whatever is not committed by the end of the block is dropped."""
    transaction = Transaction(history, fresh_folder(history.folder / ".draft"), history.state)
    try:
        yield transaction
    finally:
        if not transaction.is_committed:
            transaction.roll_back()


def _move_into_place(staged: Path, out: Path) -> None:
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
    """The run folder of a night that was committed, and then cut off."""

    folder: Path
    meant_for: Path  # another place than `folder`, if it still cannot be put there


def recover(history: History) -> Recovered | None:
    """Make step 3 of the last run, if it is still owed. A failure must not stop tonight's run too."""
    record = history.last_record
    if not record or not record.staged or not record.out:
        return None
    staged = Path(record.staged)
    out = Path(record.out)
    last_run = history.next_run - 1
    if not (staged / "summary.json").exists():
        return None
    if _history_run_of(staged) != last_run:  # the swap was made, and this is the folder that it replaced
        shutil.rmtree(staged, ignore_errors=True)
        return None
    for place in (out, out.with_name(f"{out.name}.run{last_run}")):
        with suppress(OSError):
            publish(staged, place)
        if _history_run_of(place) == last_run:
            return Recovered(place, out)
    return Recovered(staged, out)


def _history_run_of(run_folder: Path) -> int | None:
    try:
        return read_json(run_folder / "summary.json", "run").get("history_run")
    except (OSError, HcmError):
        return None
