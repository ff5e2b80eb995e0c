"""Telling people of a run, by mail, chat or webhook, and each thing only once.

A run has `News`. Each recipient has a `Told`, which says what of it is new to them, and what they are still
owed. No part of a URL is printed or stored, since any part may be a secret. Apprise, which does the sending,
is an extra, and so is imported late.
"""

import hashlib
import logging
import re
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Any, Literal

import polars as pl

from hcm_monitor.alerts.records import in_one_line
from hcm_monitor.errors import HcmError
from hcm_monitor.run_folder.summary import RunSummary
from hcm_monitor.storage.documents import read_record, to_json, write_json
from hcm_monitor.wording import as_text, counted, some

_SCRAPPED = "scrapped"  # in the place of an action
_MOST_LOTS = 5000  # in a recipient's memory
_MOST_OWED = 20  # lines
_MOST_NAMED = 200  # lots in one list; the rest are counted
_KEY_DIGITS = 6  # enough to tell a few addresses apart, and far too few to guess a password by
_SHORT = 1500  # characters: with its title, that fits a server that takes 2,000
# A URL's own options come before these. Apprise would wait 4 s, and send a text of any length whole.
_OPTIONS = {"cto": 30, "rto": 60, "overflow": "split"}
_HOLDS_ANOTHER_URL = re.compile(r"""[\s,;|]["']?\w+:/|^[^?]*/[^?]*[\s,;|][^?/]*:[^?/]*@[^?/]*/""")
_UNESCAPED = ("Discord", "Mattermost")  # they show Markdown even when Apprise sends them plain text
_NO_APPRISE = "Apprise is missing, too old or broken. Install it with: pip install --upgrade apprise."
_MISSPELT = "Apprise does not understand its URL. Check the spelling."
_REFUSED = "its server did not answer, or refused. `apprise -vv -b test URL` says why."

Settings = dict[str, Any]  # of one recipient, as Apprise reads them from a URL


# What a run has to tell


@dataclass(frozen=True, kw_only=True)
class News:
    run: int | None = None  # of the history
    line: str = ""  # the profile's name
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
    ended += replace(summary.closed_lots, released=[]).lines  # each recipient has its own list of those
    actions = dict(lots.select("lot", "action").iter_rows()) if lots.height else {}
    actions |= dict.fromkeys(summary.closed_lots.scrapped, _SCRAPPED)
    actions |= dict.fromkeys(summary.held_lots, "hold")
    return News(
        run=summary.history_run,
        line=summary.calibration.profile.name,
        verdict=summary.verdict,
        conditions=conditions,
        actions=actions,
        held_again=summary.held_again,
        has_every_hold=summary.open_lots is not None,
        background=background,
        ended=ended,
        report=report,
    )


def of_failure(cause: str) -> News:
    verdict = "The monitor failed, and wrote no report."
    return News(verdict=verdict, conditions={cause: f"Error: {cause}"}, has_run=False)


@dataclass(frozen=True)
class Owed:
    """owed.json: the news of runs that were committed, and whose messages may not have gone out."""

    news: list[News] = field(default_factory=list)  # oldest first


def read_owed(path: Path) -> list[News]:
    """Read the owed news. Damage to its file stops no run, and is itself news."""
    try:
        return read_record(path, "owed messages", Owed, "").news if path.is_file() else []
    except (OSError, HcmError):
        text = "The messages of an earlier run were lost before they were sent. Read the last reports."
        return [News(run=0, verdict="", conditions={"lost messages": text}, has_run=False)]


def write_owed(path: Path, news: list[News]) -> None:
    if news:
        write_json(path, "owed messages", to_json(Owed(news)))


# What each recipient has been told


@dataclass(frozen=True)
class Told:
    """What has been sent to one recipient, or is waiting to be."""

    conditions: list[str] = field(default_factory=list)  # the hashes of their keys
    held: list[str] = field(default_factory=list)
    owed: list[str] = field(default_factory=list)  # the latest lines that could not be delivered
    dropped: int = 0  # how many older ones there were
    owed_lots: list[str] = field(default_factory=list)  # held or let go, and that could not be delivered

    def new_lines(self, news: News) -> list[str]:
        return [text for key, text in news.conditions.items() if _hash(key) not in self.conditions]

    def changed_lots(self, news: News) -> list[str]:
        """Return the lots that are newly held, or newly let go."""
        held = set(self.held).difference(news.held_again)
        changed = [lot for lot, action in news.actions.items() if (action == "hold") != (lot in held)]
        return changed + [lot for lot in self.held if news.has_every_hold and lot not in news.actions]

    def is_due(self, news: News) -> bool:
        return bool(self.new_lines(news) or self.changed_lots(news) or self.owed or self.owed_lots)

    def after(self, news: News, is_delivered: bool) -> "Told":
        """Take in the news. A condition that has passed is forgotten, and so is news again if it returns."""
        conditions = [_hash(key) for key in news.conditions]
        if not news.has_run:
            conditions = list(dict.fromkeys([*conditions, *self.conditions]))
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
    by_address: dict[str, Told] = field(default_factory=dict)  # under the first digits of a hash


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


# One recipient's message


@dataclass(frozen=True, kw_only=True)
class _Message:
    title: str
    headline: str  # the title without the line's name, and so with none of the user's text
    body: str
    report: Path | None


def _message(news: News, told: Told) -> _Message:
    """Write what is new first, then what is owed, and then one sentence on each thing that is known."""
    new = told.new_lines(news)
    changed = told.changed_lots(news)
    to_hold = [lot for lot in changed if news.actions.get(lot) == "hold"]
    let_go = [lot for lot in changed if news.actions.get(lot) not in ("hold", _SCRAPPED)]

    held = set(told.held)
    overtaken = set(changed)
    owed_holds = [lot for lot in told.owed_lots if lot in held and lot not in overtaken]
    owed_releases = [lot for lot in told.owed_lots if lot not in held and lot not in overtaken]
    owed = [*_lot_lines(owed_holds, owed_releases), *told.owed]
    if told.dropped:
        owed.append(f"And {counted(told.dropped, 'older line')}: see the reports of those runs.")

    headline = news.verdict
    if owed_holds:  # a quiet night must not head an undelivered hold
        headline = f"Hold {counted(len(owed_holds), 'lot')} from earlier runs. This run: {headline}"
    elif owed:
        headline = f"There is news from earlier runs. This run: {headline}"
    title = f"{news.line or 'hcm-monitor'}: {headline}"
    known = [*(line for line in news.conditions.values() if line not in new), *news.background]
    sections = {
        "Could not be delivered earlier:": owed,
        "Ended:": news.ended,
        "Reported before, and still going on:": [line.partition(". ")[0].rstrip(".") + "." for line in known],
        "The report:": [str(news.report.absolute())] if news.report else [],
    }
    lines = [title, *_lot_lines(to_hold, let_go), *(line for line in new if line != news.verdict)]
    for heading, section in sections.items():
        lines += [heading, *section] if section else []
    # Markdown, as in Teams, breaks a line only at a blank one.
    body = "\n\n".join(as_text(line) for line in lines if line)
    return _Message(title=as_text(title), headline=headline, body=body, report=news.report)


def _lot_lines(to_hold: list[str], let_go: list[str]) -> list[str]:
    lists = {"New lots to hold": to_hold, "No longer held": let_go}
    return [f"{heading}: {some(lots, _MOST_NAMED)}." for heading, lots in lists.items() if lots]


# Delivery


@dataclass(frozen=True)
class Delivery:
    address: int  # its place among the URLs, from 1
    outcome: Literal["sent", "failed", "nothing new"]  # "failed" if any of its recipients was not reached
    trouble: str = ""


@dataclass(frozen=True)
class _Address:
    url: str
    former: str  # the text under which a release that did not split it into URLs kept its memory
    recipients: dict[str, Settings]  # by name, which is empty for the only one; none if it cannot be used
    trouble: str  # what to say if it fails


def tell(texts: Sequence[str], news: News, memory_file: Path, owed_file: Path | None) -> list[Delivery]:
    """Send the news, and what earlier runs have left in `owed_file`, to each URL in `texts` that lacks it.

    A delivery that fails raises nothing.
    """
    owed = [each for each in read_owed(owed_file) if each.run != news.run] if owed_file else []
    memory = Memory()  # if none can be read, all is news: better twice than never
    with suppress(OSError, HcmError):
        memory = read_record(memory_file, "notices", Memory, "")
    news = replace(news, line=news.line or memory.line)
    with _without_logging():
        addresses = {address.url: address for text in texts for address in _addresses_in(text)}
        numbered = enumerate(addresses.values(), start=1)
        deliveries = [_deliver(number, address, news, owed, memory) for number, address in numbered]
    try:
        memory_file.parent.mkdir(parents=True, exist_ok=True)
        write_json(memory_file, "notices", to_json(replace(memory, line=news.line)))
        if owed_file:
            owed_file.unlink(missing_ok=True)
    except OSError as error:
        trouble = (
            f"{memory_file} cannot be written ({error.strerror}), so messages may be repeated or missed."
        )
        return [replace(each, trouble=f"{each.trouble} {trouble}".strip()) for each in deliveries]
    return deliveries


def _deliver(number: int, address: _Address, news: News, owed: list[News], memory: Memory) -> Delivery:
    """Send to each recipient that is due a message, and note in `memory` what became of it."""
    recipients = address.recipients or {"": {}}  # an unusable address is still owed what it misses
    is_sent = False
    failed = []
    for place, (name, settings) in enumerate(recipients.items(), start=1):
        keys = [_hash(text)[:_KEY_DIGITS] for text in (address.url + name, address.url, address.former)]
        told = next((memory.by_address[key] for key in keys if key in memory.by_address), Told())
        for earlier in owed:
            told = told.after(earlier, is_delivered=False)
        is_due = told.is_due(news)
        is_delivered = not is_due
        if is_due and settings:
            message = _message(news, told)
            with suppress(Exception):  # its text may hold the URL
                is_delivered = _send(settings, message)
        memory.by_address[keys[0]] = told.after(news, is_delivered)
        is_sent |= is_due
        if not is_delivered:
            failed.append(str(place))
    if not failed:
        return Delivery(number, "sent" if is_sent else "nothing new")
    who = f"Address {number}"
    if len(failed) < len(recipients):
        who += f" (recipient {', '.join(failed)} of {len(recipients)})"
    trouble = f"{who} was not notified: {address.trouble} It is tried again on the next run."
    return Delivery(number, "failed", trouble)


@contextmanager
def _without_logging() -> Iterator[None]:
    """Silence all logging, since Apprise and the libraries under it log URLs."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(before)


def _addresses_in(text: str) -> list[_Address]:
    try:
        found = {url: _recipients_of(url) for url in _urls_in(text)}
    except Exception:  # its text may hold the URL
        return [_Address(text, text, {}, _NO_APPRISE)]
    return [
        _Address(url, url if place else text, recipients, trouble=_REFUSED if recipients else _MISSPELT)
        for place, (url, recipients) in enumerate(found.items())
    ]


def _urls_in(text: str) -> Iterator[str]:
    """Split each line where Apprise would: at spaces, commas or semicolons before another URL.

    Text before a line's first URL, which Apprise would drop, counts as one. `#` starts a comment line.
    """
    from apprise.utils.parse import parse_urls

    for line in (each.strip(" \t,;") for each in text.splitlines()):
        if line and not line.startswith("#"):
            found = parse_urls(line) if "://" in line else [line]
            if before := line[: line.find(found[0])].strip(" \t,;\"'"):
                yield before
            yield from found


def _recipients_of(url: str) -> dict[str, Settings]:
    """Return each mailbox, channel or phone of a URL, or none if Apprise cannot read it.

    Apprise gives one outcome for a whole URL, so one dead recipient would look like a failure for all.
    """
    from apprise.plugins import url_to_dict
    from apprise.plugins.email import NotifyEmail

    if _HOLDS_ANOTHER_URL.search(url):  # mistyped, so that its password would go to this one's server
        return {}
    settings: Settings = _OPTIONS | (url_to_dict(url) or {})
    service = _service(settings)
    if service is None:
        return {}
    if isinstance(service, NotifyEmail):
        names = [mailbox for _, mailbox in service.targets]
        names += [*sorted(service.cc), *sorted(service.bcc), *service.invalid_targets]
        settings |= {"cc": None, "bcc": None}
    else:
        names = settings.get("targets", []) if len(service) > 1 else []
    return {name: settings | {"targets": [name]} for name in names} if len(names) > 1 else {"": settings}


def _service(settings: Settings) -> Any:
    """Return Apprise's service, or None. Each request has a time limit, so a message of many needs none."""
    from apprise import Apprise, AppriseAsset

    return Apprise.instantiate(dict(settings), asset=AppriseAsset(service_timeout=0))


def _send(settings: Settings, message: _Message) -> bool:
    """Send it whole. If that is refused, as it may be for its size, send short pieces and no report."""
    service = _service(settings)
    if service is None:
        return False
    report = message.report if service.attachment_support else None
    if _notify(service, message, message.body, report):
        return True
    pieces = textwrap.wrap(message.body, _SHORT, replace_whitespace=False, break_on_hyphens=False)
    is_smaller = report is not None or len(pieces) > 1
    return is_smaller and all(_notify(service, message, piece, None) for piece in pieces)


def _notify(service: Any, message: _Message, body: str, report: Path | None) -> bool:
    """Send one text, which stays text. Apprise escapes a body for Markdown, but not a title."""
    from apprise import Apprise, NotifyFormat
    from apprise.conversion import convert_between

    title = message.title
    if service.resolve_format(NotifyFormat.TEXT) == NotifyFormat.MARKDOWN:
        title = message.headline
    elif service.service_name in _UNESCAPED:
        title = message.headline
        body = convert_between(NotifyFormat.TEXT, NotifyFormat.MARKDOWN, body)
    attach = report.absolute().as_uri() if report else None  # so that no character means anything else
    return bool(Apprise(service).notify(body, title, body_format=NotifyFormat.TEXT, attach=attach))
