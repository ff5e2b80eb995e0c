"""Which step is the last, where the tables of several have the time column."""

from collections import Counter
from collections.abc import Sequence

import polars as pl

from hcm_monitor.logs.names import per_wafer_name, without_prefix
from hcm_monitor.logs.passes.buckets import Fragment
from hcm_monitor.logs.passes.joining import Table, reading_columns
from hcm_monitor.logs.passes.table_rows import load_rows
from hcm_monitor.logs.shapes.long import NUMBER, TEXT
from hcm_monitor.profile import Profile

_CLEARLY_LAST = 0.8  # of the wafers that are in several tables
_MOST_COLUMNS = 10  # enough for the table to be known when some are dropped


def with_last_step(profile: Profile, tables: Sequence[Table], bucket: Sequence[Fragment]) -> Profile:
    """Fill in `route.last_step` if, in one bucket, one table's times are clearly the latest."""
    timed = [table for table in tables if table.is_last_step]
    if profile.route.last_step or len(timed) < 2:
        return profile
    identity = profile.columns.identity
    loaded = load_rows(bucket, timed, profile, Counter()).sound
    starts = [
        rows.group_by(identity).agg(pl.col("time").min()).with_columns(table=timed.index(table))
        for table, rows in loaded.items()
    ]
    if len(starts) < 2:
        return profile
    shared = pl.concat(starts).drop_nulls("time").filter(pl.len().over(identity) > 1)
    is_alone_last = pl.col("time").rank("max", descending=True).over(identity) == 1
    last = Counter(shared.filter(is_alone_last)["table"]).most_common(1)
    if not last or last[0][1] < _CLEARLY_LAST * shared.n_unique(identity):
        return profile

    labels = {per_wafer_name(name) for name in (*profile.labels(), *profile.all_targets())}
    columns = reading_columns(timed[last[0][0]].schema, labels) - {NUMBER, TEXT}
    names = tuple(sorted(map(without_prefix, columns))[:_MOST_COLUMNS])
    return profile.model_copy(update={"route": profile.route.model_copy(update={"last_step": names})})
