"""What each recipient has been told, and what it is still owed."""

import hashlib
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path

from hcm_monitor.errors import HcmError
from hcm_monitor.notifying.news import News
from hcm_monitor.storage.documents import read_record, to_json, write_json

_MOST_LOTS = 5000
_MOST_OWED = 20  # lines
_KEY_DIGITS = 6  # enough to tell a few addresses apart, and far too few to guess a password by


@dataclass(frozen=True)
class Told:
    """What has been sent to one recipient, or is waiting to be."""

    conditions: list[str] = field(default_factory=list)
    held: list[str] = field(default_factory=list)
    owed: list[str] = field(default_factory=list)  # the latest lines that could not be delivered
    dropped: int = 0  # how many older ones there were
    owed_lots: list[str] = field(default_factory=list)  # held or let go, and that could not be delivered

    def new_lines(self, news: News) -> list[str]:
        """The texts of the conditions that are new."""
        return [text for key, text in news.conditions.items() if _digest(key) not in self.conditions]

    def changed_lots(self, news: News) -> list[str]:
        """The lots that are newly held, or newly let go."""
        held = set(self.held).difference(news.held_again)
        changed = [lot for lot, action in news.actions.items() if (action == "hold") != (lot in held)]
        return changed + [lot for lot in self.held if news.has_every_hold and lot not in news.actions]

    def is_due(self, news: News) -> bool:
        """Whether there is a reason for a message."""
        return bool(self.new_lines(news) or self.changed_lots(news) or self.owed or self.owed_lots)

    def after(self, news: News, is_delivered: bool) -> "Told":
        """The memory after tonight. A condition that has passed is forgotten, and is news if it returns."""
        conditions = [*map(_digest, news.conditions), *([] if news.has_run else self.conditions)]
        conditions = list(dict.fromkeys(conditions))
        held = [lot for lot, action in news.actions.items() if action == "hold"]
        if not news.has_every_hold:
            held = [*(lot for lot in self.held if lot not in news.actions), *held][-_MOST_LOTS:]
        if is_delivered:
            return Told(conditions, held)
        owed = [*self.owed, *(f"{date.today()}: {line}" for line in self.new_lines(news))]
        owed_lots = list(dict.fromkeys([*self.owed_lots, *self.changed_lots(news)]))
        return Told(
            conditions=conditions,
            held=held,
            owed=owed[-_MOST_OWED:],
            dropped=self.dropped + len(owed[:-_MOST_OWED]),
            owed_lots=owed_lots[-_MOST_LOTS:],
        )


@dataclass(frozen=True)
class Memory:
    line: str = ""  # its name, for a run that fails before it has read the profile
    by_address: dict[str, Told] = field(default_factory=dict)

    def of(self, *names: str) -> Told:
        """What is kept under the first of these names that is known."""
        known = (self.by_address[key] for key in map(key_of, names) if key in self.by_address)
        return next(known, Told())


def key_of(name: str) -> str:
    return _digest(name)[:_KEY_DIGITS]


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


@dataclass(frozen=True)
class Owed:
    """The news of runs that were committed, and whose messages may not have gone out. Oldest first."""

    news: list[News] = field(default_factory=list)


def read_owed(path: Path) -> list[News]:
    """Damage to the file stops no run, and is itself news."""
    try:
        return read_record(path, "owed messages", Owed, "").news if path.is_file() else []
    except (OSError, HcmError):
        text = "The messages of an earlier run were lost before they were sent. Read the last reports."
        return [News(run=0, line="", verdict="", conditions={"lost messages": text}, has_run=False)]


def write_owed(path: Path, news: list[News]) -> None:
    if news:
        write_json(path, "owed messages", to_json(Owed(news)))
