"""The first pass: one task's files to typed rows in buckets."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

import polars as pl
import pyarrow as pa

from hcm_monitor.errors import HcmError, SettingError
from hcm_monitor.logs.column_roles import ColumnRoles
from hcm_monitor.logs.files.aliases import with_own_names
from hcm_monitor.logs.files.formats import naming_file_in_errors, open_table
from hcm_monitor.logs.files.raw import IncompleteFileError, RawTable, frame_table
from hcm_monitor.logs.files.stacks import stacked
from hcm_monitor.logs.findings import Findings
from hcm_monitor.logs.passes.buckets import Buckets, BucketSorter, RowSchema
from hcm_monitor.logs.passes.pieces import Piece
from hcm_monitor.logs.passes.stacking import Stack, into_stacks, is_uneventful
from hcm_monitor.logs.shapes.rows import Provenance, RowReader
from hcm_monitor.profile import Profile

_FOR_A_TRAINED_MODEL = (
    " Then give it to the model with `hcm-monitor calibrate --model DIR --profile FILE`, "
    "which does not train again."
)


@dataclass(frozen=True)
class FileScanner:
    """Is called once for each task, perhaps on a worker."""

    profile: Profile
    scoring: bool
    skip_incomplete: bool
    bucket_count: int
    folder: Path | None  # for scratch files; without one, rows stay in memory

    def __call__(self, pieces: Sequence[Piece]) -> tuple[Findings, Buckets]:
        scan = _Scan(self)
        for each in into_stacks(pieces, may_be_growing=self.skip_incomplete):
            if isinstance(each, Stack):
                scan.add_stack(each)
            else:
                scan.add_piece(each)
        return scan.findings, scan.sorter.finish()


class _Scan:
    def __init__(self, scanner: FileScanner) -> None:
        profile = scanner.profile
        self.findings = Findings()
        self.sorter = BucketSorter(scanner.bucket_count, profile.columns.identity[0], scanner.folder)
        self._scanner = scanner
        self._log_roles = ColumnRoles(profile, metrology=False)
        self._metrology_roles = ColumnRoles(profile, metrology=True)

    def add_stack(self, stack: Stack) -> None:
        """Whatever is to be said or decided of a file, is so with that file alone."""
        if len(stack.pieces) == 1:
            self.add_piece(stack.pieces[0])
            return
        read = None
        with suppress(HcmError, OSError, pa.ArrowException):
            read = self._read_if_uneventful(stack)
        if read is None:
            for smaller in stack.split():
                self.add_stack(smaller)
            return
        findings, batches = read
        self.findings.merge(findings)
        for schema, rows in batches:
            self.sorter.add(schema, rows)

    def add_piece(self, piece: Piece) -> None:
        with naming_file_in_errors(piece.provenance.name):
            try:
                self._add_piece(piece)
            except SettingError as error:
                if self._scanner.scoring:
                    error.remedy += _FOR_A_TRAINED_MODEL
                raise

    def _read_if_uneventful(
        self, stack: Stack
    ) -> tuple[Findings, list[tuple[RowSchema, pl.DataFrame]]] | None:
        *starts, height = accumulate((file.height for file in stack.files), initial=0)
        sources = [
            replace(piece.provenance, first_row=start)
            for piece, start in zip(stack.pieces, starts, strict=True)
        ]
        roles = self._roles_of(stack.pieces[0])
        findings = Findings()
        with stacked(stack.files, self._scanner.profile.files, roles) as table:
            reader = self._reader(table, sources, roles, findings)
            batches = list(_with_schemas(reader, first_row=0))
        if reader.has_inferred or findings.rows_read != height or not is_uneventful(findings, batches):
            return None
        return findings, batches

    def _add_piece(self, piece: Piece) -> None:
        roles = self._roles_of(piece)
        try:
            table = self._open(piece, roles)
        except IncompleteFileError:
            if not self._scanner.skip_incomplete:
                raise
            self.findings.incomplete.append(piece.provenance.name)
            return
        if table.format == "parquet" and not table.header:  # an empty frame, or a file written from one
            return
        reader = self._reader(table, [piece.provenance], roles, self.findings)
        for schema, rows in _with_schemas(reader, piece.row_groups.first_row if piece.row_groups else 0):
            self.sorter.add(schema, rows)

    def _roles_of(self, piece: Piece) -> ColumnRoles:
        return self._metrology_roles if piece.metrology else self._log_roles

    def _reader(
        self, table: RawTable, sources: list[Provenance], roles: ColumnRoles, findings: Findings
    ) -> RowReader:
        table = with_own_names(table, roles)
        if not roles.metrology and roles.is_gauge_table(table.header):
            roles = self._metrology_roles
        return RowReader(table, sources, roles=roles, scoring=self._scanner.scoring, findings=findings)

    def _open(self, piece: Piece, roles: ColumnRoles) -> RawTable:
        if isinstance(piece.data, pl.DataFrame):
            return frame_table(piece.data)
        return open_table(
            piece.data,
            roles.profile.files,
            roles=roles,
            may_be_growing=self._scanner.skip_incomplete,
            row_groups=piece.row_groups,
        )


def _with_schemas(reader: RowReader, first_row: int) -> Iterator[tuple[RowSchema, pl.DataFrame]]:
    for rows in reader.batches(first_row):
        schema = RowSchema(
            metrology=reader.roles.metrology,
            kind=reader.layout.kind,
            columns=tuple(sorted(rows.columns)),
            timed=reader.layout.time is not None,
        )
        yield schema, rows
