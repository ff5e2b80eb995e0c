"""What the readings of a faulty gauge may still say about a spec."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.alerts.effects import AlertEffects
from hcm_monitor.method import Bools
from hcm_monitor.table.columns import columns_of
from hcm_monitor.table.views import MeasurementView

_EVEN_CHANCE = 0.5


@dataclass(frozen=True)
class Suspicion:
    """Each is by measurement, but for `is_gross`."""

    to_measure_again: dict[str, Bools]
    likely_out: dict[str, Bools]  # once the shift is taken out
    is_gross: Bools  # out of spec on a stuck gauge; or even if a shift is nothing, or twice what it seems

    def with_risks(self, table: pl.DataFrame, effects: AlertEffects) -> pl.DataFrame:
        """A prediction's risk is too low where the corrected reading is out of spec."""
        for name, rows in self.likely_out.items():
            risks = [columns_of(effects.profile, name).risk, "risk"]
            least = pl.when(pl.Series(rows)).then(_EVEN_CHANCE)
            table = table.with_columns(pl.max_horizontal(risk, least).alias(risk) for risk in risks)
        return table


def suspicion_of(table: pl.DataFrame, effects: AlertEffects) -> Suspicion:
    is_gross = np.zeros(table.height, dtype=bool)
    stuck = effects.stuck(table)
    for name, rows in stuck.items():  # a gauge repeats itself at the end of its range too
        is_gross |= rows & MeasurementView(table, effects.profile, name).is_out_as_measured
    stuck = {name: rows & ~is_gross for name, rows in stuck.items()}
    misread = effects.misread(table, accepted_too=True)
    if not misread:
        return Suspicion(stuck, {}, is_gross)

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
    again = stuck | {name: (rows & ~is_gross) | stuck.get(name, False) for name, rows in doubtful.items()}
    return Suspicion(again, likely_out, is_gross)
