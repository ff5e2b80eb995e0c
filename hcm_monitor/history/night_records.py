"""night.json: what a run came to, so that the history can tell it when the run folder is gone."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class NightRecord:
    run: int
    day: str  # on the line's clock; on the computer's, if there is none or no wafer has moved it
    scored_at: str  # in UTC
    first_wafer: str | None  # its time
    model: str
    wafers: int  # new ones
    # Format 1 recorded none of the rest.
    outcome: str = ""
    verdict: str = ""
    health: str = ""
    blind_spots: int = 0
    is_in_doubt: bool = False  # an incident, a blind spot or a warning stands against an all clear
