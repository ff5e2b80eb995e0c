"""From what a person typed to the lots, and perhaps the wafer, that they mean."""

from dataclasses import dataclass
from datetime import datetime
from difflib import get_close_matches

import polars as pl

from hcm_monitor.errors import UsageError
from hcm_monitor.history.runs import History
from hcm_monitor.logs import KEY
from hcm_monitor.logs.names import some
from hcm_monitor.logs.passes.wafer_counts import IDS
from hcm_monitor.scoring.ledger import PREDICTION_IDS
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
