"""Delivery through Apprise. No part of a URL is ever printed or stored, since any part may be its secret."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from hcm_monitor.notifying.news import News
from hcm_monitor.notifying.remembering import Memory, Told, key_of, recall, remember
from hcm_monitor.wording import as_text

_AGAIN = "It is tried again on the next run."


@dataclass(frozen=True)
class Delivery:
    address: int  # its place among the URLs, from 1
    outcome: Literal["sent", "failed", "nothing new"]
    trouble: str = ""


@dataclass(frozen=True)
class _Message:
    title: str
    body: str
    report: Path | None


def tell(urls: Sequence[str], news: News, memory_file: Path) -> list[Delivery]:
    """Never raises for a delivery that fails."""
    memory = recall(memory_file)
    by_address = dict(memory.by_address)
    news = replace(news, line=news.line or memory.line)
    deliveries = []
    for address, url in enumerate(dict.fromkeys(urls), start=1):
        told = by_address.get(key_of(url), Told())
        is_due = bool(told.new_in(news) or told.owed)
        trouble = _send(url, _message(news, told)) if is_due else ""
        if trouble:
            deliveries.append(
                Delivery(address, "failed", f"Address {address} was not notified: {trouble} {_AGAIN}")
            )
        else:
            deliveries.append(Delivery(address, "sent" if is_due else "nothing new"))
        by_address[key_of(url)] = told.after(news, is_delivered=not trouble)
    try:
        remember(memory_file, Memory(news.line, by_address))
    except OSError as error:
        trouble = (
            f"{memory_file} cannot be written ({error.strerror}), so the next run will not know of this."
        )
        return [replace(each, trouble=f"{each.trouble} {trouble}".strip()) for each in deliveries]
    return deliveries


def _message(news: News, told: Told) -> _Message:
    new = told.new_in(news)
    sections = {
        "": [news.verdict, *(line for line in new if line != news.verdict)],
        "Could not be delivered earlier:": told.owed,
        "Ended:": news.ended,
        "Known already:": [*(line for line in news.conditions.values() if line not in new), *news.background],
        "The report:": [str(news.report.absolute())] if news.report else [],
    }
    paragraphs = [filter(None, [heading, *lines]) for heading, lines in sections.items() if lines]
    body = "\n\n".join("\n".join(map(as_text, lines)) for lines in paragraphs)
    return _Message(as_text(f"{news.line or 'hcm-monitor'}: {news.verdict}"), body, news.report)


def _send(url: str, message: _Message) -> str:
    """What went wrong, if anything did."""
    try:
        import apprise
    except ImportError:
        return "Apprise is missing. Install it with: pip install 'hcm-monitor[notify]'."
    with _silence():
        try:
            service = apprise.Apprise.instantiate(url)
            if service is None:
                return "Apprise does not understand its URL. Check the spelling."
            is_sent = apprise.Apprise(service).notify(
                title=message.title,
                body=message.body,
                body_format=apprise.NotifyFormat.TEXT,
                attach=_attachment(message.report) if service.attachment_support else None,
            )
        except Exception as error:  # its text may hold the URL
            return f"Apprise failed with {type(error).__name__}."
    return "" if is_sent else "its server did not answer, or refused. `apprise -vv -b test URL` says why."


def _attachment(report: Path | None) -> str | None:
    """As a URL, so that no character of the path means anything else."""
    return report.absolute().as_uri() if report else None


@contextmanager
def _silence() -> Iterator[None]:
    """Apprise and the libraries under it log URLs."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(before)
