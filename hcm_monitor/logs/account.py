"""What was read, what was used, and why the rest was not."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from hcm_monitor.logs.column_roles import origin_columns
from hcm_monitor.logs.findings import Findings
from hcm_monitor.logs.names import natural_order, some
from hcm_monitor.logs.passes.wafer_counts import WaferCounts
from hcm_monitor.logs.shapes.set_aside import UNMATCHED
from hcm_monitor.profile import Profile, fold

MAX_UNREADABLE_NOTES = 5  # the other columns with unreadable cells share one note


@dataclass(frozen=True)
class Account:
    """Rows are those of logs and metrology together: rows_read = rows_used + the rows set aside."""

    files: list[str]
    rows_read: int
    rows_used: int
    set_aside: dict[str, int]  # rows, by reason
    wafers: int  # those with a problem included
    missing: dict[str, int]  # among logged wafers with no problem; complete columns are left out
    absent: list[str]  # columns that are in no file
    incomplete: list[str]  # files that were skipped
    metrology_matched: int  # wafers
    metrology_unmatched: int
    notes: list[str]


def build_account(profile: Profile, files: Sequence[str], findings: Findings, counts: WaferCounts) -> Account:
    absent = _absent_columns(profile, findings) if counts.usable else []
    set_aside = dict(sorted((findings.set_aside + counts.set_aside).items()))
    with_gaps = [name for name, wafers in counts.missing.items() if wafers]

    notes = list(dict.fromkeys(findings.notes))
    if findings.incomplete:
        notes.append(f"Skipped as empty or still being written: {', '.join(findings.incomplete)}.")
    if absent:
        notes.append(f"In no file, so taken as missing: {some(absent)}.")
    notes += _set_aside_notes(set_aside, counts)
    notes += _unreadable_notes(findings)
    notes += _time_zone_notes(profile, findings)

    return Account(
        files=[file for file in files if file not in findings.incomplete],
        rows_read=findings.rows_read,
        rows_used=counts.rows_used,
        set_aside=set_aside,
        wafers=counts.wafers,
        missing={name: counts.missing[name] for name in sorted(with_gaps, key=natural_order)},
        absent=absent,
        incomplete=findings.incomplete,
        metrology_matched=counts.matched,
        metrology_unmatched=counts.unmatched,
        notes=notes,
    )


def _absent_columns(profile: Profile, findings: Findings) -> list[str]:
    needed = [*profile.columns.context, *profile.inputs, *origin_columns(profile)]
    if profile.columns.time:
        needed.insert(0, profile.columns.time)
    return [name for name in dict.fromkeys(needed) if fold(name) not in findings.available]


def _set_aside_notes(set_aside: Mapping[str, int], counts: WaferCounts) -> Iterator[str]:
    reasons = [f"{reason} ({rows:,})" for reason, rows in set_aside.items() if reason != UNMATCHED]
    if reasons:
        yield f"Rows set aside: {', '.join(reasons)}."
    if UNMATCHED in set_aside:
        note = f"Measured wafers with no log row: {counts.unmatched:,}, such as {some(counts.unmatched_ids)}."
        if counts.unmatched > counts.matched:
            note += " Compare the ids' case and leading zeros."
        yield note


def _unreadable_notes(findings: Findings) -> Iterator[str]:
    cells = findings.unreadable
    worst_first = sorted(cells, key=lambda name: (-cells[name], name))
    for name in worst_first[:MAX_UNREADABLE_NOTES]:
        example = findings.unreadable_examples[name]
        yield f"Unreadable cells in {name}, taken as missing: {cells[name]:,}, such as {example}."
    others = worst_first[MAX_UNREADABLE_NOTES:]
    if others:
        yield f"There are unreadable cells in {some(others)} too."


def _time_zone_notes(profile: Profile, findings: Findings) -> Iterator[str]:
    if findings.file_with_zone and findings.file_without_zone and profile.files.time_zone is None:
        yield (
            f"Times have a zone in {findings.file_with_zone} but not in {findings.file_without_zone}; "
            "those without were taken as UTC. If they are local, set files.time_zone."
        )
