"""A history as the records that a step asks for earlier lots."""

from dataclasses import dataclass

import polars as pl

from hcm_monitor.disposition.records import Decision
from hcm_monitor.history.decisions import read_decisions
from hcm_monitor.history.fact_files import recall_wafers
from hcm_monitor.history.runs import History
from hcm_monitor.logs import Wafers
from hcm_monitor.profile import Profile
from hcm_monitor.scoring.state import RecordTable


@dataclass(frozen=True)
class StoredRecords:
    """See `Records`."""

    history: History

    @property
    def runs_without_inputs(self) -> frozenset[int]:
        return self.history.runs_without_inputs

    def of_lots(self, name: RecordTable, lots: pl.Series, schema: pl.Schema) -> pl.DataFrame:
        return self.history.of_lots(name, lots, schema)

    def decisions(self, after: int) -> list[Decision]:
        return read_decisions(self.history.folder, after)

    def recall(self, ids: pl.DataFrame, profile: Profile) -> Wafers:
        return recall_wafers(self.history, profile, ids)
