"""Where a lot has been, from the rows that the history has of it."""

from dataclasses import dataclass
from datetime import datetime

import polars as pl

from hcm_monitor.history.fact_files import facts_path, value_column
from hcm_monitor.history.lookup.finding import Wanted
from hcm_monitor.history.runs import History
from hcm_monitor.logs import KEY
from hcm_monitor.profile import Profile
from hcm_monitor.storage.tables import scan_parquet

_SCHEMA = pl.Schema(
    {
        **dict.fromkeys([*KEY, "source"], pl.String()),
        **dict.fromkeys(["time", "arrived"], pl.Datetime("us")),
        **dict.fromkeys(["run", "table"], pl.Int64()),
    }
)


@dataclass(frozen=True, kw_only=True)
class Step:
    """The rows of one table that came in one run, with one context."""

    is_metrology: bool
    files: list[str]
    lot: str | None  # as the rows have it: wafers that are known by their own ids may change lots
    context: dict[str, str]
    wafers: int
    first_time: datetime | None
    last_time: datetime | None
    run: int
    arrived: datetime | None  # on the line's clock


def route_of(history: History, profile: Profile, wanted: Wanted) -> list[Step]:
    """In the order in which they were read, and then of time."""
    names = [*profile.columns.context, *filter(None, [profile.columns.gauge])]
    context = {value_column(name): name for name in names}
    schema = pl.Schema({**_SCHEMA, **dict.fromkeys(context, pl.String())})
    rows = _facts(history, "lot", pl.Series([wanted.lot]), schema)
    if wanted.wafer is not None:
        rows = rows.filter(wafer=wanted.wafer)
    if profile.columns.join == "wafer":
        rows = _facts(history, "wafer", rows["wafer"].unique(), schema)

    # A file that was read again, or has grown, repeats its rows.
    rows = rows.sort("run").unique(["source", *KEY, "time", *context], keep="first", maintain_order=True)
    passes = ["time"] if wanted.wafer is not None else []
    steps = rows.group_by("run", "table", "lot", *context, *passes, maintain_order=True).agg(
        pl.col("source").unique(maintain_order=True),
        pl.col("wafer").n_unique(),
        pl.col("arrived").max(),
        first_time=pl.col("time").min(),
        last_time=pl.col("time").max(),
    )
    found = [
        Step(
            is_metrology=history.state.tables[step["table"]].metrology,
            files=step["source"],
            lot=step["lot"],
            context={name: step[column] for column, name in context.items() if step[column] is not None},
            wafers=step["wafer"],
            first_time=step["first_time"],
            last_time=step["last_time"],
            run=step["run"],
            arrived=step["arrived"],
        )
        for step in steps.iter_rows(named=True)
    ]
    return sorted(found, key=_place_in_route)


def _place_in_route(step: Step) -> tuple[int, datetime]:
    """Of the process steps, only the last has its time read."""
    return step.run, step.first_time or (datetime.max if step.is_metrology else datetime.min)


def _facts(history: History, column: str, values: pl.Series, schema: pl.Schema) -> pl.DataFrame:
    found = [schema.to_frame()]
    for run in history.runs_with(column, values):
        paths = (facts_path(history.path(run), table) for table in range(len(history.state.tables)))
        for path in filter(lambda path: path.exists(), paths):
            rows = scan_parquet(path).filter(pl.col(column).is_in(values.implode()))
            present = rows.collect_schema()
            found.append(
                rows.select(pl.col(name).cast(schema[name]) for name in schema if name in present).collect()
            )
    return pl.concat(found, how="diagonal")
