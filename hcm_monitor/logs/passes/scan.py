"""The first pass: one task's files to typed rows in buckets."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from hcm_monitor.errors import SettingError
from hcm_monitor.logs.column_roles import ColumnRoles
from hcm_monitor.logs.files.aliases import with_own_names
from hcm_monitor.logs.files.formats import naming_file_in_errors, open_table
from hcm_monitor.logs.files.raw import IncompleteFileError, RawTable, frame_table
from hcm_monitor.logs.findings import Findings
from hcm_monitor.logs.passes.buckets import Buckets, BucketSorter, RowSchema
from hcm_monitor.logs.passes.pieces import Piece
from hcm_monitor.logs.shapes.rows import RowReader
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
        findings = Findings()
        sorter = BucketSorter(self.bucket_count, self.profile.columns.identity[0], self.folder)
        log_roles = ColumnRoles(self.profile, metrology=False)
        metrology_roles = ColumnRoles(self.profile, metrology=True)
        for piece in pieces:
            roles = metrology_roles if piece.metrology else log_roles
            with naming_file_in_errors(piece.provenance.name):
                try:
                    self._scan(piece, roles, findings, sorter)
                except SettingError as error:
                    if self.scoring:
                        error.remedy += _FOR_A_TRAINED_MODEL
                    raise
        return findings, sorter.finish()

    def _scan(self, piece: Piece, roles: ColumnRoles, findings: Findings, sorter: BucketSorter) -> None:
        try:
            table = self._open(piece, roles)
        except IncompleteFileError:
            if not self.skip_incomplete:
                raise
            findings.incomplete.append(piece.provenance.name)
            return
        if table.format == "parquet" and not table.header:  # an empty frame, or a file written from one
            return
        table = with_own_names(table, roles)
        if not roles.metrology and roles.is_gauge_table(table.header):
            roles = ColumnRoles(self.profile, metrology=True)
        reader = RowReader(table, piece.provenance, roles=roles, scoring=self.scoring, findings=findings)
        first_row = piece.row_groups.first_row if piece.row_groups else 0
        for rows in reader.batches(first_row):
            schema = RowSchema(
                metrology=roles.metrology,
                kind=reader.layout.kind,
                columns=tuple(sorted(rows.columns)),
                timed=reader.layout.time is not None,
            )
            sorter.add(schema, rows)

    def _open(self, piece: Piece, roles: ColumnRoles) -> RawTable:
        if isinstance(piece.data, pl.DataFrame):
            return frame_table(piece.data)
        return open_table(
            piece.data,
            self.profile.files,
            roles=roles,
            may_be_growing=self.skip_incomplete,
            row_groups=piece.row_groups,
        )
