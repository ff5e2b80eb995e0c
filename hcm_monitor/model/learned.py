"""wafers.parquet: the latest wafers that a model learned from, so that its successor needs no old logs."""

from pathlib import Path

import polars as pl

from hcm_monitor.logs import Wafers, empty_part
from hcm_monitor.logs.quick_frames import repeated
from hcm_monitor.logs.wafers import ID_SCHEMA
from hcm_monitor.model.saved import read_table
from hcm_monitor.profile import Profile

LEARNED = "wafers.parquet"
_MOST_CELLS = 10_000_000  # under 80 MB
_VALUE = "value_"


def save_learned(folder: Path, wafers: Wafers) -> None:
    lot_end = pl.struct(pl.col("time").max().over("lot"), pl.col("row").max().over("lot"))
    kept = wafers.where(lot_end.rank("min", descending=True) <= _MOST_CELLS / wafers.values.width)
    values = [column.alias(_VALUE + column.name) for column in kept.values]
    kept.ids.hstack(values).write_parquet(folder / LEARNED)


def load_learned(folder: Path, profile: Profile) -> Wafers:
    """With the columns of `profile`, which may have gained a gauge since. Format 1 kept none."""
    none = empty_part(profile).load()
    if not (folder / LEARNED).exists():
        return none
    table = read_table(folder / LEARNED)
    stored = table.to_dict()
    values = {
        name: stored.get(_VALUE + name, repeated(None, dtype, table.height))
        for name, dtype in none.values.schema.items()
    }
    return Wafers(table.select(ID_SCHEMA.names()), pl.DataFrame(values))
