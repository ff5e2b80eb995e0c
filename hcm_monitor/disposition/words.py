"""Why a lot is open and what would end that, and the list of all such lots."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime

from hcm_monitor.disposition.records import ACTIONS, Flag, LogEntry, LotRecord, OpenLot, Standing
from hcm_monitor.wording import counted, listed

_MOST_WAFERS = 6
_MOST_SITES = 25
_CAUSES = {
    "failed": "{} measured out of spec",
    "predicted": "{} predicted out of spec",
    "shifted": "run during a shift in {}",
}
_OPEN = {"hold": "on hold", "measure": "to measure", "review": "to review"}


def named(wafers: Iterable[str]) -> str:
    names = sorted({wafer or "(no id)" for wafer in wafers})
    return f"{'wafers' if len(names) > 1 else 'wafer'} {listed(names, _MOST_WAFERS)}"


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + ("" if text.endswith((".", "!", "?")) else ".")


def _gravity(flag: Flag) -> list[int]:
    return sorted(list(_CAUSES).index(cause.kind) for cause in flag.causes)


def why_open(record: LotRecord) -> str:
    texts = []
    for hold in record.holds:
        what = "held" if hold.is_whole_lot else f"{named(hold.wafers)} held"
        texts.append(f"{what} by {hold.by}: {hold.note}" if hold.by else f"{what}: {hold.note}")
    by_why: dict[str, list[str]] = defaultdict(list)
    for flag in sorted(record.action_flags, key=_gravity):
        causes = "; ".join(_CAUSES[cause.kind].format(cause.measurement) for cause in flag.causes)
        by_why[causes or flag.why] += flag.wafers
    texts += [f"{named(wafers)}: {why}" for why, wafers in by_why.items()]
    if kept := [wafer for flag in record.open_flags if flag.is_kept for wafer in flag.wafers]:
        texts.append(f"No result has cleared {named(kept)} since")
    return " ".join(map(_sentence, texts))


def wafers_to_measure(record: LotRecord) -> list[str]:
    """All whose results are needed to end its action. No result ends a person's hold or a review."""
    if record.holds or record.action == "review":
        return []
    return sorted(wafer for flag in record.action_flags for wafer in flag.wafers)


def ends_when(record: LotRecord, lots_seen: int) -> str:
    if record.holds:
        return "A person releases it. No measurement ends this hold."
    if record.action == "hold":
        return _hold_ends_when(record)
    if isinstance(record.lapses, datetime):
        lapse = f"on {record.lapses:%Y-%m-%d %H:%M}"
    else:
        lapse = f"after {counted((record.lapses or 0) - lots_seen, 'more lot')}"
    if record.action == "review":
        return f"A person releases it. Otherwise it lapses {lapse}."
    wafers = named(wafers_to_measure(record))
    if record.needed:
        return (
            f"Results come for {wafers}, or those on the list to measure show that it may leave; "
            f"or a person releases it. Otherwise it lapses {lapse}, unmeasured."
        )
    return (
        f"Full results come for {wafers}, or a person releases it. Otherwise it lapses {lapse}, unmeasured. "
        "A wafer that is still flagged after its result leaves the lot to review."
    )


def _hold_ends_when(record: LotRecord) -> str:
    wafers: dict[str, list[str]] = defaultdict(list)
    sites: dict[str, set[str]] = defaultdict(set)
    for flag in record.action_flags:
        for cause in flag.causes:
            wafers[cause.measurement] += flag.wafers
            sites[cause.measurement].update(cause.sites)
    results = [
        f"{name} of {named(own)}"
        + (f" (at {listed(sorted(sites[name]), _MOST_SITES)})" if sites[name] else "")
        for name, own in wafers.items()
    ]
    ways = [
        f"New results are in spec for {' and '.join(results)}",
        "a person releases it, or scraps those wafers",
    ]
    is_only_shifted = all(
        not flag.is_kept and cause.kind == "shifted" for flag in record.action_flags for cause in flag.causes
    )
    if is_only_shifted and record.holding_incidents:
        ways.append(f"{' and '.join(record.holding_incidents)} is answered as fine")
    return "; or ".join(ways) + "."


def open_lot(record: LotRecord, standing: Standing) -> OpenLot:
    lot = OpenLot(
        lot=record.lot,
        action=record.action,
        since=record.since,
        why=why_open(record),
        ends_when=ends_when(record, standing.lots_seen),
        wafers_to_measure=wafers_to_measure(record),
        incidents=record.incidents,
    )
    if unread := standing.unread_measurements(record):
        ending = (
            f"A person releases it, or scraps those wafers. Today's model does not read {listed(unread)}."
        )
        return replace(lot, ends_when=ending, wafers_to_measure=[])
    return lot


def open_lots(standing: Standing) -> list[OpenLot]:
    """The most urgent first, and of those the oldest."""
    lots = [open_lot(record, standing) for record in standing.open_records]
    return sorted(lots, key=lambda lot: (ACTIONS.index(lot.action), lot.since or datetime.min, lot.lot))


def by_action(lots: Sequence[OpenLot]) -> dict[str, int]:
    counts = Counter[str](lot.action for lot in lots)
    return {action: counts[action] for action in _OPEN}


def total_in_words(counts: Mapping[str, int]) -> str:
    """As in "18 lots on hold, 4 to measure". Empty if none is open."""
    parts: list[str] = []
    for action, count in counts.items():
        if count:
            parts.append(f"{f'{count:,}' if parts else counted(count, 'lot')} {_OPEN[action]}")
    return ", ".join(parts)


def entry_in_words(entry: LogEntry) -> str:
    """As in "Release of lot L1: hold -> none, by ana. Inspected."""
    of_lot = f"lot {entry.subject}" + (f", {named(entry.wafers)}" if entry.wafers else "")
    titles = {
        "verdict": f"lot {entry.subject}",
        "answer": f"answer to {entry.subject}",
        **dict.fromkeys(["model", "calibration", "spec"], entry.subject),
        "maintenance": f"maintenance of {entry.subject}",
    }
    title = titles.get(entry.kind, f"{entry.kind} of {of_lot}")
    change = (
        f"still {entry.new}"
        if entry.old == entry.new and entry.new in ACTIONS
        else " -> ".join(dict.fromkeys(filter(None, [entry.old, entry.new])))
    )
    by = f", by {entry.by}" if entry.by else ""
    return f"{_sentence(f'{title}: {change}{by}')} {entry.note}".rstrip()
