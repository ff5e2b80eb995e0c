"""Telling each address of a night. No part of a URL is printed or stored, since any part may be a secret."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from hcm_monitor.notifying.messages import (
    Memory,
    Message,
    News,
    key_of,
    message_for,
    read_owed,
    recall,
    remember,
)

_NO_APPRISE = "Apprise is missing, too old or broken. Install it with: pip install --upgrade apprise."
_MISSPELT = "Apprise does not understand its URL. Check the spelling."
_REFUSED = "its server did not answer, or refused. `apprise -vv -b test URL` says why."


@dataclass(frozen=True)
class Delivery:
    address: int  # its place among the URLs, from 1
    outcome: Literal["sent", "failed", "nothing new"]  # "failed" if any of its recipients was not reached
    trouble: str = ""


@dataclass(frozen=True)
class _Address:
    url: str
    former: str  # the text that its memory was under before that text was split into URLs
    senders: dict[str, Callable[[Message], bool]]  # by recipient
    trouble: str  # what to say if one of them fails


def tell(texts: Sequence[str], news: News, memory_file: Path, owed_file: Path | None) -> list[Delivery]:
    """Send the news to each URL in `texts` that lacks it. Never raises for a delivery that fails.

    What earlier runs have left in `owed_file` goes with it.
    """
    owed = [each for each in read_owed(owed_file) if each.run != news.run] if owed_file else []
    memory = recall(memory_file)
    news = replace(news, line=news.line or memory.line)
    memory = replace(memory, line=news.line)
    with _silence():
        addresses = {address.url: address for text in texts for address in _addresses_in(text)}
        numbered = enumerate(addresses.values(), start=1)
        deliveries = [_deliver(number, address, news, owed, memory) for number, address in numbered]
    try:
        remember(memory_file, memory)
        if owed_file:
            owed_file.unlink(missing_ok=True)
    except OSError as error:
        trouble = (
            f"{memory_file} cannot be written ({error.strerror}), so the next run will not know of this."
        )
        return [replace(each, trouble=f"{each.trouble} {trouble}".strip()) for each in deliveries]
    return deliveries


def _addresses_in(text: str) -> list[_Address]:
    """The URLs in a text. One that cannot be used still has a memory, so that it is owed what it misses."""
    unusable: dict[str, Callable[[Message], bool]] = {"": lambda _: False}
    try:
        from hcm_monitor.notifying.recipients import recipients_of, urls_in

        found = {url: recipients_of(url) for url in urls_in(text)}
    except Exception:  # its text may hold the URL
        return [_Address(text, text, unusable, _NO_APPRISE)]
    return [
        _Address(
            url=url,
            former=url if place else text,
            senders={each.name: each.send for each in recipients} if recipients else unusable,
            trouble=_REFUSED if recipients else _MISSPELT,
        )
        for place, (url, recipients) in enumerate(found.items())
    ]


def _deliver(number: int, address: _Address, news: News, owed: list[News], memory: Memory) -> Delivery:
    """Send to each recipient that is due a message, and note in `memory` what became of it."""
    is_sent = False
    failed = []
    for place, (recipient, send) in enumerate(address.senders.items(), start=1):
        name = address.url + recipient
        told = memory.of(name, address.url, address.former)
        for earlier in owed:
            told = told.after(earlier, is_delivered=False)
        is_due = told.is_due(news)
        is_delivered = not is_due or _is_taken(send, message_for(news, told))
        memory.by_address[key_of(name)] = told.after(news, is_delivered)
        is_sent |= is_due
        if not is_delivered:
            failed.append(str(place))
    if not failed:
        return Delivery(number, "sent" if is_sent else "nothing new")
    who = f"Address {number}"
    if len(failed) < len(address.senders):
        who += f" (recipient {', '.join(failed)} of {len(address.senders)})"
    trouble = f"{who} was not notified: {address.trouble} It is tried again on the next run."
    return Delivery(number, "failed", trouble)


def _is_taken(send: Callable[[Message], bool], message: Message) -> bool:
    try:
        return send(message)
    except Exception:  # its text may hold the URL
        return False


@contextmanager
def _silence() -> Iterator[None]:
    """Apprise and the libraries under it log URLs."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(before)
