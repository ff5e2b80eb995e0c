"""What the readings of a gauge that has shifted may still say about a spec."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.method import Bools
from hcm_monitor.nightly.incidents.effects import Effects
from hcm_monitor.table.columns import columns_of
from hcm_monitor.table.views import MeasurementView

_EVEN_CHANCE = 0.5


@dataclass(frozen=True)
class Suspicion:
    """Each is by measurement, but for `is_gross`."""

    to_measure_again: dict[str, Bools]
    likely_out: dict[str, Bools]  # once the shift is taken out
    is_gross: Bools  # out of spec even if the shift is nothing, or twice what it seems

    def with_risks(self, table: pl.DataFrame, effects: Effects) -> pl.DataFrame:
        """A prediction's risk is too low where the corrected reading is out of spec."""
        for name, rows in self.likely_out.items():
            risks = [columns_of(effects.profile, name).risk, "risk"]
            least = pl.when(pl.Series(rows)).then(_EVEN_CHANCE)
            table = table.with_columns(pl.max_horizontal(risk, least).alias(risk) for risk in risks)
        return table


def suspicion_of(table: pl.DataFrame, effects: Effects) -> Suspicion:
    is_gross = np.zeros(table.height, dtype=bool)
    misread = effects.misread(table, accepted_too=True)
    if not misread:
        return Suspicion({}, {}, is_gross)
    unaccepted = effects.misread(table)
    tables = [table, effects.corrected(table), effects.corrected(table, times=2)]
    doubtful = {}
    likely_out = {}
    for name, rows in misread.items():
        as_read, corrected, twice = (
            MeasurementView(each, effects.profile, name).is_out_as_measured for each in tables
        )
        is_gross |= rows & as_read & corrected & twice
        likely_out[name] = rows & corrected
        doubtful[name] = (rows & corrected & ~as_read) | (unaccepted.get(name, False) & as_read)
    return Suspicion({name: rows & ~is_gross for name, rows in doubtful.items()}, likely_out, is_gross)
