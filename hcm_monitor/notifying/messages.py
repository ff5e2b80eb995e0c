"""The words of one recipient's message."""

from dataclasses import dataclass
from pathlib import Path

from hcm_monitor.logs.names import some
from hcm_monitor.notifying.news import SCRAPPED, News
from hcm_monitor.notifying.remembering import Told
from hcm_monitor.wording import as_text, counted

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
