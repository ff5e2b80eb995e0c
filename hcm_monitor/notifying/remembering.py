"""What each address has been told, and what it is still owed."""

import hashlib
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path

from hcm_monitor.errors import HcmError
from hcm_monitor.logs.names import some
from hcm_monitor.notifying.news import News
from hcm_monitor.storage.documents import read_record, to_json, write_json

_MOST_LOTS = 5000  # remembered
_MOST_NAMED = 200
_MOST_OWED = 200  # lines
_KEY_DIGITS = 6  # enough to tell a few addresses apart, and far too few to guess a password by


@dataclass(frozen=True)
class Told:
    conditions: list[str] = field(default_factory=list)
    held: list[str] = field(default_factory=list)
    owed: list[str] = field(default_factory=list)  # lines that could not be delivered

    def new_in(self, news: News) -> list[str]:
        lines = [text for key, text in news.conditions.items() if _digest(key) not in self.conditions]
        known = set(self.held)
        to_hold = [lot for lot, action in news.actions.items() if action == "hold" and lot not in known]
        let_go = [lot for lot, action in news.actions.items() if action != "hold" and lot in known]
        lists = {"To hold": to_hold, "No longer held": let_go}
        return [*(f"{title}: {some(lots, _MOST_NAMED)}." for title, lots in lists.items() if lots), *lines]

    def after(self, news: News, is_delivered: bool) -> "Told":
        """A condition that has passed is forgotten, so that it is news if it comes back."""
        conditions = [*map(_digest, news.conditions), *([] if news.has_run else self.conditions)]
        held = [lot for lot in self.held if lot not in news.actions]
        held += [lot for lot, action in news.actions.items() if action == "hold"]
        owed = [*self.owed, *(f"{date.today()}: {line}" for line in self.new_in(news))]
        return replace(
            self,
            conditions=list(dict.fromkeys(conditions)),
            held=held[-_MOST_LOTS:],
            owed=[] if is_delivered else owed[-_MOST_OWED:],
        )


@dataclass(frozen=True)
class Memory:
    line: str = ""  # its name, for a run that fails before it has read the profile
    by_address: dict[str, Told] = field(default_factory=dict)


def key_of(url: str) -> str:
    return _digest(url)[:_KEY_DIGITS]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def recall(path: Path) -> Memory:
    """With no memory that can be read, all is news: better twice than never."""
    try:
        return read_record(path, "notices", Memory, "")
    except (OSError, HcmError):
        return Memory()


def remember(path: Path, memory: Memory) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, "notices", to_json(memory))
