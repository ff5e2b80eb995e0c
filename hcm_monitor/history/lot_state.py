"""Whether a lot may move on, in one word that a machine can act on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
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
    """The fields of an open lot and two more, for any lot. Only the action `none` lets it move on."""

    lot: str
    action: Literal[Action, "scrapped", "unscored", "partial"]
    since: datetime | None = None
    why: str
    ends_when: str = ""
    wafers_to_measure: list[str] = field(default_factory=list)
    incidents: list[str] = field(default_factory=list)
    waiting: list[str]  # the wafers that have not reached the last step
    version: str


def lot_states(history: History, lots: Sequence[str]) -> list[LotState]:
    book = book_on_record(history, lots)
    scored = history.of_lots("predictions", pl.Series(lots, dtype=pl.String), PREDICTION_IDS)
    waiting = history.waiting()
    return [_state(lot, book, scored.filter(lot=lot), set(waiting.filter(lot=lot)["wafer"])) for lot in lots]


def _state(lot: str, book: LotBook, scored: pl.DataFrame, waiting: set[str]) -> LotState:
    record = book.record_of(lot, max(scored["time"].drop_nulls(), default=None))
    wafers = set(scored["wafer"]) - waiting  # those that wait may be of a new lot with an old id
    to_come = sorted(waiting.difference(record.scrapped))
    state = partial(LotState, lot=lot, waiting=to_come, version=book.version_of(lot))
    if book.action_of(lot) != "none":
        most_urgent = min(book.by_lot[lot], key=lambda each: ACTIONS.index(each.action))
        return state(**vars(open_lot(most_urgent, book.standing)))
    if not wafers:
        return state(action="unscored", why="No log of its last step has come under this id.")
    if to_come:
        return state(action="partial", why=f"The last step is still to come for {named(to_come)}.")
    if wafers.issubset(record.scrapped):
        return state(action="scrapped", why="A person scrapped it.")
    why = "Nothing stands against it."
    if any(flag.is_waived for flag in [*record.flags, *record.needed]):
        why = "It was open, until it was released or its request expired."
    return state(action="none", why=f"{why} Scrapped: {named(record.scrapped)}." if record.scrapped else why)
