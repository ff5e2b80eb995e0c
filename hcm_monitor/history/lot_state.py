"""Whether a lot may move on, in one word that a machine can act on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

import polars as pl

from hcm_monitor.disposition.book import LotBook
from hcm_monitor.disposition.records import ACTIONS, Action
from hcm_monitor.disposition.words import named, open_lot
from hcm_monitor.history.line_state import book_on_record
from hcm_monitor.history.runs import History
from hcm_monitor.scoring.state import PREDICTION_IDS


@dataclass(frozen=True, kw_only=True)
class LotState:
    """The fields of an open lot, for any lot. Only the action `none` lets it move on."""

    lot: str
    action: Literal[Action, "scrapped", "unscored"]
    since: datetime | None = None
    why: str
    ends_when: str = ""
    wafers_to_measure: list[str] = field(default_factory=list)
    incidents: list[str] = field(default_factory=list)


def lot_states(history: History, lots: Sequence[str]) -> list[LotState]:
    book = book_on_record(history, lots)
    scored = history.of_lots("predictions", pl.Series(lots, dtype=pl.String), PREDICTION_IDS)
    waiting = history.waiting()
    return [_state(lot, book, scored.filter(lot=lot), set(waiting.filter(lot=lot)["wafer"])) for lot in lots]


def _state(lot: str, book: LotBook, scored: pl.DataFrame, waiting: set[str]) -> LotState:
    if records := [each for each in book.by_lot.get(lot, ()) if each.action != "none"]:
        most_urgent = min(records, key=lambda each: ACTIONS.index(each.action))
        return LotState(**vars(open_lot(most_urgent, book.standing)))
    wafers = set(scored["wafer"]) - waiting  # those that wait may be of a new lot with an old id
    if not wafers:
        return LotState(lot=lot, action="unscored", why="The logs of its last step have not come.")
    scrapped = book.record_of(lot, max(scored["time"].drop_nulls(), default=None)).scrapped
    if wafers.issubset(scrapped):
        return LotState(lot=lot, action="scrapped", why="A person scrapped it.")
    why = "Nothing stands against it."
    if scrapped:
        why += f" Scrapped: {named(scrapped)}."
    if waiting:
        why += f" Not scored, because the last step is still to come: {named(waiting)}."
    return LotState(lot=lot, action="none", why=why)
