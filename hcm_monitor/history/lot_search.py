"""Finding the lots or wafers that a person's text names, and the route that they took."""

from dataclasses import dataclass
from datetime import datetime
from difflib import get_close_matches

import polars as pl

from hcm_monitor.errors import UnknownIdError, UsageError
from hcm_monitor.history.records import VALUE
from hcm_monitor.history.runs import History
from hcm_monitor.profile import Profile, fold
from hcm_monitor.scoring.state import PREDICTION_IDS
from hcm_monitor.wafers import KEY
from hcm_monitor.wafers.table import IDS
from hcm_monitor.wording import counted, some

_HOW = "Give the id of a lot or a wafer, or LOT/WAFER."
_MOST_LOTS = 4  # in which one wafer's id may stand; with more, it is only a slot's number


@dataclass(frozen=True)
class LotOrWafer:
    """A lot, or one wafer of it."""

    lot: str
    wafer: str | None = None


def find(history: History, text: str) -> list[LotOrWafer]:
    """Find the text as a lot, else as LOT/WAFER, else as a wafer. Its case and leading zeros may differ."""
    text = text.strip()
    if not text:
        raise UsageError("The id is empty.", _HOW)
    lots = history.lots["lot"].unique().sort()
    if found := _spelt(lots, text):
        return [LotOrWafer(lot) for lot in found]
    separators = [place for place, sign in enumerate(text) if sign in "/ "]
    for place in reversed(separators):  # a lot's own id may have such a sign
        if found := _spelt(lots, text[:place].strip()):
            return [_wafer_in(history, found[0], text[place + 1 :].strip())]

    wafers = _wafers(history, history.runs)
    owners = wafers.filter(pl.col("wafer").is_in(_spelt(wafers["wafer"].unique(), text)))
    if owners.height > _MOST_LOTS:
        cause = f"{counted(owners.height, 'lot')} have a wafer {text!r}."
        raise UsageError(cause, f"Name its lot too, as in {'/'.join(owners.row(-1))}.", history.folder)
    if owners.is_empty():
        raise UnknownIdError(f"No lot or wafer {text!r} is on record.", _nearest(lots, text), history.folder)
    return [LotOrWafer(*ids) for ids in owners.iter_rows()]


def find_exactly(history: History, text: str) -> LotOrWafer:
    """Find the one match, for a decision, which must not fall on a lot that was not meant."""
    first, *others = find(history, text)
    if others:
        names = some("/".join(filter(None, [each.lot, each.wafer])) for each in [first, *others])
        raise UsageError(f"{text!r} may mean {names}.", "Name the one that you mean.", history.folder)
    return first


def where_they_are_now(history: History, wanted: list[LotOrWafer]) -> list[LotOrWafer]:
    """Return the wafers that are named, each in the lot of its latest pass."""
    names = pl.Series([each.wafer for each in wanted if each.wafer], dtype=pl.String)
    rows = history.of_runs("predictions", history.runs_with("wafer", names), PREDICTION_IDS)
    passes = rows.filter(pl.col("wafer").is_in(names.implode())).drop_nulls("lot").sort("time", "run")
    latest = passes.unique("wafer", keep="last", maintain_order=True).select(KEY).collect()
    return [LotOrWafer(*ids) for ids in latest.iter_rows()]


def wafers_of(history: History, lot: str) -> tuple[list[str], datetime | None]:
    """Return the wafers on record under that lot id, and the time of the latest."""
    times = history.of_lots("predictions", pl.Series([lot]), PREDICTION_IDS).select(pl.col("time").max())
    wafers = _wafers(history, history.runs_with("lot", pl.Series([lot]))).filter(lot=lot)["wafer"]
    return wafers.sort().to_list(), times.item()


def _spelt(names: pl.Series, text: str) -> list[str]:
    """Return the exact name if there is one, or else those that differ only in case or leading zeros."""
    if text in names:
        return [text]
    is_alike = names.str.to_lowercase().str.strip_chars_start("0") == text.lower().lstrip("0")
    return names.filter(is_alike).to_list()


def _wafers(history: History, runs: list[int]) -> pl.DataFrame:
    """Return the wafers that these runs scored, and those that wait."""
    scored = history.of_runs("predictions", runs, IDS).collect()
    return pl.concat([scored, history.waiting().select(IDS.names())]).drop_nulls().unique(maintain_order=True)


def _wafer_in(history: History, lot: str, text: str) -> LotOrWafer:
    wafers = pl.Series(wafers_of(history, lot)[0], dtype=pl.String)
    if found := _spelt(wafers, text):
        return LotOrWafer(lot, found[0])
    remedy = f"It has {some(wafers, 8)}." if len(wafers) else "Look up the lot alone."
    raise UnknownIdError(f"Lot {lot} has no wafer {text!r} on record.", remedy, history.folder)


def _nearest(lots: pl.Series, text: str) -> str:
    containing = lots.filter(lots.str.to_lowercase().str.contains(text.lower(), literal=True)).to_list()
    near = containing or get_close_matches(text, lots.to_list())
    return f"Similar lots: {some(near)}." if near else _HOW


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


def route_of(history: History, profile: Profile, wanted: LotOrWafer) -> list[Step]:
    """Return the steps in the order in which they were read, and then of time."""
    names = [*profile.columns.context, *profile.columns.batch, *filter(None, [profile.columns.gauge])]
    context = {VALUE + fold(name): name for name in names}
    schema = pl.Schema(dict.fromkeys([*KEY, "source", *context], pl.String()))
    schema.update(time=pl.Datetime("us"), arrived=pl.Datetime("us"), run=pl.Int64(), table=pl.Int64())

    def rows_of(column: str, values: pl.Series) -> pl.DataFrame:
        tables = history.stored_rows(column, values).values()
        return pl.concat([schema.to_frame(), *tables], how="diagonal_relaxed")[:, schema.names()]

    rows = rows_of("lot", pl.Series([wanted.lot])).drop_nulls("wafer")
    if wanted.wafer is not None:
        rows = rows.filter(wafer=wanted.wafer)
    if profile.columns.join == "wafer":
        rows = rows_of("wafer", rows["wafer"].unique())
    runs = [VALUE + fold(name) for name in profile.columns.batch]
    is_of_no_known_run = pl.all_horizontal(
        True, *(pl.col(run).is_null() for run in runs if rows[run].count())
    )
    for link in ("lot", *runs):  # a lot's or run's row stands for one of each of its wafers
        wafers = rows.select(list(dict.fromkeys([*KEY, link]))).unique(maintain_order=True)
        found = rows_of(link, wafers[link].drop_nulls().unique()).filter(pl.col("wafer").is_null())
        if link == "lot":
            found = found.filter(is_of_no_known_run)
        else:
            found = found.filter(pl.col("lot").is_in(wafers["lot"].implode()).fill_null(True))
        rows = pl.concat([rows, wafers.join(found, link, maintain_order="left_right")[:, rows.columns]])

    # A file that was read again, or has grown, repeats its rows.
    rows = rows.sort("run", maintain_order=True)
    rows = rows.unique(["source", *KEY, "time", *context], keep="first", maintain_order=True)
    passes = ["time"] if wanted.wafer is not None else []
    steps = []
    for _, own in rows.group_by("run", "table", "lot", *context, *passes, maintain_order=True):
        first = own.row(0, named=True)
        times = own["time"].drop_nulls()
        step = Step(
            is_metrology=history.state.tables[first["table"]].metrology,
            files=own["source"].unique(maintain_order=True).to_list(),
            lot=first["lot"],
            context={name: first[column] for column, name in context.items() if first[column] is not None},
            wafers=own["wafer"].n_unique(),
            first_time=min(times, default=None),
            last_time=max(times, default=None),
            run=first["run"],
            arrived=max(own["arrived"].drop_nulls(), default=None),
        )
        steps.append(step)
    return sorted(steps, key=_place_in_route)


def _place_in_route(step: Step) -> tuple[int, datetime]:
    """Put steps with no time first, since only the last step's time is read; and such metrology last."""
    return step.run, step.first_time or (datetime.max if step.is_metrology else datetime.min)
