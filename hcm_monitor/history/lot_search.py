"""From what a person typed to the lots, and perhaps the wafer, that they mean.

Where a lot has been, from the rows that the history has of it.
"""

from dataclasses import dataclass
from datetime import datetime
from difflib import get_close_matches

import polars as pl

from hcm_monitor.errors import UsageError
from hcm_monitor.history.facts import facts_path, value_column
from hcm_monitor.history.runs import History
from hcm_monitor.profile import Profile
from hcm_monitor.readers.names import some
from hcm_monitor.scoring.ledger import PREDICTION_IDS
from hcm_monitor.storage.tables import scan_parquet
from hcm_monitor.wafers import KEY
from hcm_monitor.wafers.joining import IDS
from hcm_monitor.wording import counted

_HOW = "Give the id of a lot or a wafer, or LOT/WAFER."
_MOST_LOTS = 4  # in which one wafer's id may stand; with more, it is only a slot's number


@dataclass(frozen=True)
class Wanted:
    lot: str
    wafer: str | None = None


def find(history: History, text: str) -> list[Wanted]:
    """A lot, else LOT/WAFER, else a wafer. The exact spelling is preferred to another case or padding."""
    text = text.strip()
    if not text:
        raise UsageError("The id is empty.", _HOW)
    lots = history.lots["lot"].unique().sort()
    if found := _spelt(lots, text):
        return [Wanted(lot) for lot in found]
    splits = [
        (text[:place].strip(), text[place + 1 :].strip()) for place, sign in enumerate(text) if sign in "/ "
    ]
    for lot, wafer in reversed(splits):  # a lot's own id may have such a sign
        for spelt in _spelt(lots, lot):
            return [_wafer_in(history, spelt, wafer)]

    wafers = _wafers(history, list(history.runs))
    owners = wafers.filter(pl.col("wafer").is_in(_spelt(wafers["wafer"].unique(), text)))
    if owners.height > _MOST_LOTS:
        cause = f"{counted(owners.height, 'lot')} have a wafer {text!r}."
        raise UsageError(cause, f"Name its lot too, as in {'/'.join(owners.row(-1))}.", history.folder)
    if owners.is_empty():
        raise UsageError(f"No lot or wafer {text!r} is on record.", _nearest(lots, text), history.folder)
    return [Wanted(*ids) for ids in owners.iter_rows()]


def find_exactly(history: History, text: str) -> Wanted:
    """For a decision, which must not fall on a lot that was not meant."""
    first, *others = find(history, text)
    if others:
        names = some("/".join(filter(None, [each.lot, each.wafer])) for each in [first, *others])
        raise UsageError(f"{text!r} may mean {names}.", "Name the one that you mean.", history.folder)
    return first


def where_they_are_now(history: History, wanted: list[Wanted]) -> list[Wanted]:
    """The wafers that are named, each in the lot of its latest pass."""
    names = pl.Series([each.wafer for each in wanted if each.wafer], dtype=pl.String)
    rows = history.of_runs("predictions", history.runs_with("wafer", names), PREDICTION_IDS)
    passes = rows.filter(pl.col("wafer").is_in(names.implode())).drop_nulls("lot").sort("time", "run")
    latest = passes.unique("wafer", keep="last", maintain_order=True).select(KEY).collect()
    return [Wanted(*ids) for ids in latest.iter_rows()]


def wafers_of(history: History, lot: str) -> tuple[list[str], datetime | None]:
    """Those on record under that id, and the time of the latest."""
    times = history.of_lots("predictions", pl.Series([lot]), PREDICTION_IDS).select(pl.col("time").max())
    wafers = _wafers(history, history.runs_with("lot", pl.Series([lot]))).filter(lot=lot)["wafer"]
    return wafers.sort().to_list(), times.item()


def _spelt(names: pl.Series, text: str) -> list[str]:
    if text in names:
        return [text]
    is_alike = names.str.to_lowercase().str.strip_chars_start("0") == text.lower().lstrip("0")
    return names.filter(is_alike).to_list()


def _wafers(history: History, runs: list[int]) -> pl.DataFrame:
    """Those that were scored, and those that wait."""
    scored = history.of_runs("predictions", runs, IDS).collect()
    return pl.concat([scored, history.waiting().select(IDS.names())]).drop_nulls().unique(maintain_order=True)


def _wafer_in(history: History, lot: str, text: str) -> Wanted:
    wafers = pl.Series(wafers_of(history, lot)[0], dtype=pl.String)
    if found := _spelt(wafers, text):
        return Wanted(lot, found[0])
    remedy = f"It has {some(wafers, 8)}." if len(wafers) else "Look up the lot alone."
    raise UsageError(f"Lot {lot} has no wafer {text!r} on record.", remedy, history.folder)


def _nearest(lots: pl.Series, text: str) -> str:
    holding = lots.filter(lots.str.to_lowercase().str.contains(text.lower(), literal=True)).to_list()
    near = holding or get_close_matches(text, lots.to_list())
    return f"Similar lots: {some(near)}." if near else _HOW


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
