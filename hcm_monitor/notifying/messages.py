"""What a night has to tell.

The words of one recipient's message.

What each recipient has been told, and what it is still owed.
"""

import hashlib
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path

import polars as pl

from hcm_monitor.alerts.records import in_one_line
from hcm_monitor.errors import HcmError
from hcm_monitor.readers.names import some
from hcm_monitor.run_folder.summary import RunSummary
from hcm_monitor.storage.documents import read_record, to_json, write_json
from hcm_monitor.wording import as_text, counted

SCRAPPED = "scrapped"  # in the place of an action


@dataclass(frozen=True, kw_only=True)
class News:
    run: int | None = None  # of the history
    line: str  # the profile's name
    verdict: str
    conditions: dict[str, str]  # each under a key that stays the same for as long as it lasts
    actions: dict[str, str] = field(default_factory=dict)  # by lot
    held_again: list[str] = field(default_factory=list)  # after a release of which no recipient was told
    has_every_hold: bool = False  # of the line, so a lot that `actions` lacks is not held
    background: list[str] = field(default_factory=list)  # goes with a message, and is no reason for one
    ended: list[str] = field(default_factory=list)  # likewise
    report: Path | None = None
    has_run: bool = True  # or else nothing is known of the conditions that it lacks


def of_night(summary: RunSummary, lots: pl.DataFrame, report: Path | None) -> News:
    conditions: dict[str, str] = {}
    background = []
    ended = []
    if summary.outcome in ("failed", "empty"):
        conditions[summary.outcome] = summary.verdict
    for incident in summary.incidents:
        if incident.change == "ended":
            ended.append(in_one_line(incident))
        elif incident.state == "open" or incident.change == "new":
            key = [incident.id, incident.kind, incident.column, incident.value, str(incident.holds)]
            conditions[" ".join(key)] = in_one_line(incident)
        else:
            background.append(in_one_line(incident))
    for spot in summary.blind_spots:
        if spot.incident is None:
            conditions[" ".join([spot.kind, *spot.subjects, *spot.values])] = f"Blind spot: {spot.text}"
    health = summary.health
    if health.findings:
        conditions[health.verdict] = " ".join([f"Model health: {health.verdict}.", *health.findings])
    actions = dict(lots.select("lot", "action").iter_rows()) if lots.height else {}
    ended += replace(summary.closed_lots, released=[]).lines  # each recipient has its own list of those
    actions |= dict.fromkeys(summary.closed_lots.scrapped, SCRAPPED)
    return News(
        run=summary.history_run,
        line=summary.calibration.profile.name,
        verdict=summary.verdict,
        conditions=conditions,
        actions=actions | dict.fromkeys(summary.held_lots, "hold"),
        held_again=summary.held_again,
        has_every_hold=summary.open_lots is not None,
        background=background,
        ended=ended,
        report=report,
    )


def of_failure(cause: str) -> News:
    return News(
        line="",
        verdict="The run failed, and gave no report.",
        conditions={cause: f"Error: {cause}"},
        has_run=False,
    )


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


_MOST_NAMED = 200  # lots in one list; the rest are counted


@dataclass(frozen=True, kw_only=True)
class Message:
    title: str
    headline: str  # the title without the line's name, and so with none of the user's text
    body: str
    report: Path | None


def message_for(news: News, told: Told) -> Message:
    """What is new comes first, then what is owed, then what is known."""
    new = told.new_lines(news)
    changed = told.changed_lots(news)
    to_hold = [lot for lot in changed if news.actions.get(lot) == "hold"]
    let_go = [lot for lot in changed if news.actions.get(lot) not in ("hold", SCRAPPED)]

    held = set(told.held)
    overtaken = set(changed)
    owed_lots = [lot for lot in told.owed_lots if lot not in overtaken]
    owed_holds = [lot for lot in owed_lots if lot in held]
    owed_releases = [lot for lot in owed_lots if lot not in held]
    owed = [*_lot_lines(owed_holds, owed_releases), *told.owed]
    if told.dropped:
        owed.append(f"And {counted(told.dropped, 'older line')}: see the reports of those runs.")

    headline = _headline(news.verdict, len(owed_holds), bool(owed))
    title = f"{news.line or 'hcm-monitor'}: {headline}"
    sections = {
        "": [title, *_lot_lines(to_hold, let_go), *(line for line in new if line != news.verdict)],
        "Could not be delivered earlier:": owed,
        "Ended:": news.ended,
        "Known already:": [*(line for line in news.conditions.values() if line not in new), *news.background],
        "The report:": [str(news.report.absolute())] if news.report else [],
    }
    lines = [line for heading, section in sections.items() if section for line in (heading, *section) if line]
    body = "\n\n".join(map(as_text, lines))  # Markdown, as in Teams, breaks a line only at a blank one
    return Message(title=as_text(title), headline=headline, body=body, report=news.report)


def _headline(verdict: str, owed_holds: int, is_owed: bool) -> str:
    """Tonight's verdict, after what is owed: a quiet night must not head an undelivered hold."""
    if owed_holds:
        return f"Hold {counted(owed_holds, 'lot')} from earlier runs. This run: {verdict}"
    return f"There is news from earlier runs. This run: {verdict}" if is_owed else verdict


def _lot_lines(to_hold: list[str], let_go: list[str]) -> list[str]:
    lists = {"To hold": to_hold, "No longer held": let_go}
    return [f"{heading}: {some(lots, _MOST_NAMED)}." for heading, lots in lists.items() if lots]
