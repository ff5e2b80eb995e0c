"""The list of open lots, as the report and the site show it."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from hcm_monitor.disposition.records import OpenLot

_MOST_ROWS = 100


@dataclass(frozen=True)
class Listing:
    rows: Sequence[OpenLot]
    more: int
    news: list[str]  # of the lots that are no longer open
    command: str  # that releases one


def listing_of(lots: Sequence[OpenLot], news: list[str], history: str) -> Listing:
    command = shlex.join(["hcm-monitor", "release", "LOT", "--history", history, "--note", ""])
    return Listing(lots[:_MOST_ROWS], len(lots[_MOST_ROWS:]), news, command)
