"""Why a lot is open and what would end that, and the list of all such lots."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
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


def _worst_first(flag: Flag) -> list[int]:
    return sorted(list(_CAUSES).index(cause.kind) for cause in flag.causes)


def why_open(record: LotRecord) -> str:
    texts = []
    for hold in record.holds:
        what = "held" if hold.is_whole_lot else f"{named(hold.wafers)} held"
        texts.append(f"{what} by {hold.by}: {hold.note}" if hold.by else f"{what}: {hold.note}")
    by_why: dict[str, list[str]] = defaultdict(list)
    for flag in sorted(record.action_flags, key=_worst_first):
        causes = "; ".join(_CAUSES[cause.kind].format(cause.measurement) for cause in flag.causes)
        by_why[causes or flag.why] += flag.wafers
    texts += [f"{named(wafers)}: {why}" for why, wafers in by_why.items()]
    if kept := [wafer for flag in record.open_flags if flag.is_kept for wafer in flag.wafers]:
        texts.append(f"No result has cleared {named(kept)} since")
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
    results = []
    for name, own in wafers.items():
        where = f" (at {listed(sorted(sites[name]), _MOST_SITES)})" if sites[name] else ""
        results.append(f"{name} of {named(own)}{where}")
    ways = f"New results are in spec for {' and '.join(results)}"
    ways += "; or a person releases it, or scraps those wafers"
    is_only_shifted = all(
        not flag.is_kept and cause.kind == "shifted" for flag in record.action_flags for cause in flag.causes
    )
    if is_only_shifted and record.holding_incidents:
        ways += f"; or {' and '.join(record.holding_incidents)} is answered as fine"
    return f"{ways}."


def open_lot(record: LotRecord, standing: Standing) -> OpenLot:
    if unread := standing.unread_measurements(record):
        ending = (
            f"A person releases it, or scraps those wafers. Today's model does not read {listed(unread)}."
        )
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
    """Say, for example, "Release of lot L1: hold -> none, by ana. Inspected."""
    of_lot = f"lot {entry.subject}" + (f", {named(entry.wafers)}" if entry.wafers else "")
    titles = {
        "verdict": f"lot {entry.subject}",
        "answer": f"answer to {entry.subject}",
        **dict.fromkeys(["model", "calibration", "spec"], entry.subject),
        "maintenance": f"maintenance of {entry.subject}",
    }
    title = titles.get(entry.kind, f"{entry.kind} of {of_lot}")
    change = " -> ".join(dict.fromkeys(filter(None, [entry.old, entry.new])))
    if entry.old == entry.new and entry.new in ACTIONS:
        change = f"still {change}"
    by = f", by {entry.by}" if entry.by else ""
    return f"{_sentence(f'{title}: {change}{by}')} {entry.note}".rstrip()
