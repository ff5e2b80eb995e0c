"""Why a lot is open and what would end that, and the list of all such lots."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

from hcm_monitor.disposition.records import ACTIONS, LogEntry, LotRecord, OpenLot, Standing
from hcm_monitor.wording import counted, listed

_MOST_WAFERS = 6
_MOST_SITES = 3
_MOST_SENTENCES = 2  # about flags, in the list of open lots
_CAUSES = {  # the worst first
    "failed": "{} measured out of spec",
    "predicted": "{} predicted out of spec",
    "shifted": "ran during an incident that moved {}",
}
_BETWEEN_REASONS = re.compile(r"; (?![^(]*\))")  # but not within a note in brackets
_OPEN = {"hold": "on hold", "measure": "to measure", "review": "to review"}
_STATES = {"hold": "on hold", "measure": "waiting for measurement", "review": "waiting for review"}
_EVENTS = {
    "verdict": "judged",
    "lapse": "the request expired",
    "hold": "held",
    "release": "released",
    "scrap": "scrapped",
}


def named(wafers: Iterable[str], most: int = _MOST_WAFERS) -> str:
    """Name a few wafers, as in "wafers 01, 02", or count many."""
    names = sorted({wafer or "(no id)" for wafer in wafers})
    if len(names) > most:
        return counted(len(names), "wafer")
    return f"{'wafers' if len(names) > 1 else 'wafer'} {', '.join(names)}"


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + ("" if text.endswith((".", "!", "?")) else ".")


def _reasons_by_wafers(record: LotRecord) -> dict[frozenset[str], list[str]]:
    """Give each reason once, with all the wafers that have it. The worst cause of a hold comes first."""
    flags = record.action_flags
    wafers: dict[str, set[str]] = defaultdict(set)
    for kind, words in _CAUSES.items():
        for flag in flags:
            for name in (cause.measurement for cause in flag.causes if cause.kind == kind):
                wafers[words.format(name)].update(flag.wafers)
    for flag in flags:
        for reason in () if flag.causes else _BETWEEN_REASONS.split(flag.why):
            wafers[reason].update(flag.wafers)
    reasons = defaultdict(list)
    for reason, own in wafers.items():
        reasons[frozenset(own)].append(reason)
    return reasons


def why_open(record: LotRecord, most: int | None = None) -> str:
    """Say who holds a lot, and why its wafers are flagged, in `most` sentences about flags."""
    texts = []
    for hold in record.holds:
        what = "held" if hold.is_whole_lot else f"{named(hold.wafers)} held"
        texts.append(f"{what} by {hold.by}: {hold.note}" if hold.by else f"{what}: {hold.note}")
    groups = list(_reasons_by_wafers(record).items())
    texts += [f"{named(wafers)}: {'; '.join(reasons)}" for wafers, reasons in groups[:most]]
    if most and len(groups) > most:
        texts[-1] += f" (and {counted(sum(len(reasons) for _, reasons in groups[most:]), 'more reason')})"
    if kept := [wafer for flag in record.open_flags if flag.is_kept for wafer in flag.wafers]:
        texts.append(f"No later result has cleared {named(kept)}")
    return " ".join(map(_sentence, texts))


def wafers_to_measure(record: LotRecord) -> list[str]:
    """List all whose results are needed to end a lot's action. None ends a person's hold or a review."""
    if record.holds or record.action == "review":
        return []
    return sorted(wafer for flag in record.action_flags for wafer in flag.wafers)


def _ends_when(record: LotRecord, lots_seen: int) -> str:
    if record.holds:
        return "A person releases it. No measurement ends this hold."
    if record.action == "hold":
        return _hold_ends_when(record)
    if isinstance(record.lapses, datetime):
        expires = f"Otherwise the request expires on {record.lapses:%Y-%m-%d %H:%M}"
    else:
        expires = (
            f"Otherwise the request expires after {counted((record.lapses or 0) - lots_seen, 'more lot')}"
        )
    if record.action == "review":
        return f"A person reviews and releases it. {expires}."
    results = "Enough results arrive" if record.needed else "All results arrive"
    return f"{results} for {named(wafers_to_measure(record))}, or a person releases it. {expires}."


def _hold_ends_when(record: LotRecord) -> str:
    wafers: dict[str, list[str]] = defaultdict(list)
    sites: dict[str, set[str]] = defaultdict(set)
    for flag in record.action_flags:
        for cause in flag.causes:
            wafers[cause.measurement] += flag.wafers
            sites[cause.measurement].update(cause.sites)
    results = []
    for name, own in wafers.items():
        where = f" (at {listed(sorted(sites[name]), _MOST_SITES)})" if sites[name] else ""
        results.append(f"{name} of {named(own)}{where}")
    others = "release the lot, or scrap those wafers"
    is_only_shifted = all(
        not flag.is_kept and cause.kind == "shifted" for flag in record.action_flags for cause in flag.causes
    )
    if is_only_shifted and record.holding_incidents:
        others = f"release the lot, scrap those wafers, or answer {listed(record.holding_incidents)} as fine"
    return f"New results are in spec for {' and '.join(results)}. A person can also {others}."


def open_lot(record: LotRecord, standing: Standing) -> OpenLot:
    if unread := standing.unread_measurements(record):
        ending = f"A person releases it, or scraps those wafers. The model no longer checks {listed(unread)}."
    else:
        ending = _ends_when(record, standing.lots_seen)
    return OpenLot(
        lot=record.lot,
        action=record.action,
        since=record.since,
        why=why_open(record, _MOST_SENTENCES),
        ends_when=ending,
        wafers_to_measure=[] if unread else wafers_to_measure(record),
        incidents=record.incidents,
    )


def open_lots(standing: Standing) -> list[OpenLot]:
    """List the open lots: the most urgent first, and of those the oldest."""
    lots = [open_lot(record, standing) for record in standing.open_records]
    return sorted(lots, key=lambda lot: (ACTIONS.index(lot.action), lot.since or datetime.min, lot.lot))


def by_action(lots: Sequence[OpenLot]) -> dict[str, int]:
    counts = Counter[str](lot.action for lot in lots)
    return {action: counts[action] for action in _OPEN}


def total_in_words(counts: Mapping[str, int]) -> str:
    """Say, for example, "18 lots on hold, 4 to measure". Empty if none is open."""
    parts: list[str] = []
    for action, count in counts.items():
        if count:
            number = f"{count:,}" if parts else counted(count, "lot")
            parts.append(f"{number} {_OPEN[action]}")
    return ", ".join(parts)


def entry_in_words(entry: LogEntry) -> str:
    """Say, for example, "Lot L1: released by ana. The lot was on hold, and may now move on. Inspected."""
    by = f" by {entry.by}" if entry.by else ""
    if entry.kind in _EVENTS:
        is_of_wafers = entry.wafers and entry.kind not in ("verdict", "lapse")
        wafers = f", {named(entry.wafers, len(entry.wafers))}" if is_of_wafers else ""
        text = f"Lot {entry.subject}{wafers}: {_EVENTS[entry.kind]}{by}. The lot {_new_state(entry)}"
    elif entry.kind == "answer":
        text = f"Incident {entry.subject}: answered as {entry.new}{by}"
    elif entry.kind == "maintenance":
        text = f"Maintenance of {entry.subject}: {entry.new}, recorded{by}"
    else:
        change = f"changed from {entry.old}" if entry.old else "set"
        text = f"The {entry.subject} was {change} to {entry.new or 'nothing'}{by}"
    return f"{_sentence(text)} {entry.note}".rstrip()


def _new_state(entry: LogEntry) -> str:
    """Say what became of a lot. A scrapped one has the action `none` too, and may not move on."""
    old = _STATES.get(entry.old)
    if new := _STATES.get(entry.new):
        if new == old:
            return f"is still {new}"
        return f"was {old}, and is now {new}" if old else f"is now {new}"
    if not entry.wafers and entry.kind not in ("release", "lapse"):
        return "is closed"
    rest = " with its other wafers" if entry.kind == "scrap" else ""
    return f"was {old}, and may now move on{rest}" if old else f"may move on{rest}"
