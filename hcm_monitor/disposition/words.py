"""Why a lot is open and what would end that, and the list of all such lots."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

from hcm_monitor.disposition.records import ACTIONS, Flag, LogEntry, LotRecord, OpenLot, Standing
from hcm_monitor.wording import counted, listed

_MOST_WAFERS = 6
_MOST_SITES = 3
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
_SETTINGS = {  # by the stored name
    "calibration": "version of the model's limits",
    "tolerance": "allowed error",
    "limit on u": "limit on the expected error (u)",
    "limit on novelty": "limit on unusual process data",
}


def named(wafers: Iterable[str], most: int = _MOST_WAFERS) -> str:
    """Name a few wafers, as in "wafers 01, 02", or count many."""
    names = sorted({wafer or "(no id)" for wafer in wafers})
    if len(names) > most:
        return counted(len(names), "wafer")
    return f"{'wafers' if len(names) > 1 else 'wafer'} {', '.join(names)}"


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + ("" if text.endswith((".", "!", "?")) else ".")


def _by_wafers(wafers: Mapping[str, set[str]]) -> dict[frozenset[str], list[str]]:
    """Gather the texts that are about the very same wafers."""
    texts = defaultdict(list)
    for text, own in wafers.items():
        texts[frozenset(own)].append(text)
    return texts


def _reasons(flags: list[Flag]) -> dict[str, set[str]]:
    """Give each reason once, with all the wafers that have it. The worst cause of a hold comes first."""
    reasons: dict[str, set[str]] = defaultdict(set)
    for kind, words in _CAUSES.items():
        wafers: dict[str, set[str]] = defaultdict(set)
        for flag in flags:
            for name in (cause.measurement for cause in flag.causes if cause.kind == kind):
                wafers[name].update(flag.wafers)
        for own, names in _by_wafers(wafers).items():
            reasons[words.format(" and ".join(names))].update(own)
    for flag in flags:
        for reason in () if flag.causes else _BETWEEN_REASONS.split(flag.why):
            reasons[reason].update(flag.wafers)
    return reasons


def why_open(record: LotRecord) -> str:
    """Say who holds a lot, and why its wafers are flagged."""
    texts = []
    for hold in record.holds:
        what = "held" if hold.is_whole_lot else f"{named(hold.wafers)} held"
        texts.append(f"{what} by {hold.by}: {hold.note}" if hold.by else f"{what}: {hold.note}")
    groups = _by_wafers(_reasons(record.action_flags))
    texts += [f"{named(wafers)}: {'; '.join(reasons)}" for wafers, reasons in groups.items()]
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
        return "It ends when a person releases it. No measurement ends this hold."
    if record.action == "hold":
        return _hold_ends_when(record)
    if isinstance(record.lapses, datetime):
        when = f"on {record.lapses:%Y-%m-%d %H:%M}"
    else:
        when = f"after {counted((record.lapses or 0) - lots_seen, 'more lot')}"
    expires = f"Otherwise the request expires {when}"
    if record.action == "review":
        return f"It ends when a person reviews and releases it. {expires}."
    results = f"{'enough' if record.needed else 'all'} results arrive for {named(wafers_to_measure(record))}"
    return f"It ends when {results}, or when a person releases it. {expires}."


def _hold_ends_when(record: LotRecord) -> str:
    wafers: dict[str, set[str]] = defaultdict(set)
    sites: dict[str, set[str]] = defaultdict(set)
    for flag in record.action_flags:
        for cause in flag.causes:
            wafers[cause.measurement].update(flag.wafers)
            sites[cause.measurement].update(cause.sites)
    at = {name: f" (at {listed(sorted(own), _MOST_SITES)})" if own else "" for name, own in sites.items()}
    groups = _by_wafers({name + at[name]: own for name, own in wafers.items()})
    results = [f"{' and '.join(names)} of {named(own)}" for own, names in groups.items()]
    others = "release the lot, or scrap those wafers"
    is_only_shifted = all(
        not flag.is_kept and cause.kind == "shifted" for flag in record.action_flags for cause in flag.causes
    )
    if is_only_shifted and record.holding_incidents:
        others = f"release the lot, scrap those wafers, or answer {listed(record.holding_incidents)} as fine"
    ending = f"It ends when new results are in spec for {', and for '.join(results)}."
    return f"{ending} A person can also {others}."


def open_lot(record: LotRecord, standing: Standing) -> OpenLot:
    if unread := standing.unread_measurements(record):
        ending = "It ends when a person releases it, or scraps those wafers. "
        ending += f"The model no longer checks {listed(unread)}."
    else:
        ending = _ends_when(record, standing.lots_seen)
    return OpenLot(
        lot=record.lot,
        action=record.action,
        since=record.since,
        why=why_open(record),
        ends_when=ending,
        wafers_to_measure=[] if unread else wafers_to_measure(record),
        incidents=record.incidents,
    )


def open_lots(standing: Standing) -> list[OpenLot]:
    """List the open lots: the most urgent first, and of those the oldest."""
    lots = [open_lot(record, standing) for record in standing.open_records]
    return sorted(lots, key=lambda lot: (ACTIONS.index(lot.action), lot.since or datetime.min, lot.lot))


def by_action(lots: Sequence[OpenLot | LotRecord]) -> dict[str, int]:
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
    """Say, for example, "Lot L1: released by ana. The lot was on hold, and may now move on. Note: seen"."""
    by = f" by {entry.by}" if entry.by else ""
    is_of_run = entry.kind in ("verdict", "lapse")
    if entry.kind in _EVENTS:
        wafers = f", {named(entry.wafers, len(entry.wafers))}" if entry.wafers and not is_of_run else ""
        text = f"Lot {entry.subject}{wafers}: {_EVENTS[entry.kind]}{by}. The lot {_new_state(entry)}"
    elif entry.kind == "answer":
        text = f"Incident {entry.subject}: answered as {entry.new}{by}"
    elif entry.kind == "maintenance":
        text = f"Maintenance of {entry.subject}: {entry.new}, recorded{by}"
    else:
        key, of, name = entry.subject.partition(" of ")
        change = f"changed{by}. Before: {entry.old}. Now" if entry.old else f"set{by}"
        text = f"The {_SETTINGS.get(key, key)}{of}{name} was {change}: {entry.new or 'not set'}"
    note = f"Note: {entry.note}" if entry.note and not is_of_run else entry.note
    return f"{_sentence(text)} {note}".rstrip()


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
