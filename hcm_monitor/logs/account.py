"""What was read, what was used, and why the rest was not."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hcm_monitor.logs.findings import Findings
from hcm_monitor.logs.names import natural, some
from hcm_monitor.logs.passes.reduce import UNMATCHED, Tally
from hcm_monitor.logs.shapes.resolve import origin_columns
from hcm_monitor.profile import Profile, fold


@dataclass(frozen=True)
class Account:
    """Rows are those of logs and metrology together: rows_read = rows_used + the rows set aside."""

    files: list[str]
    rows_read: int
    rows_used: int
    set_aside: dict[str, int]
    wafers: int  # those with a problem included
    missing: dict[str, int]  # among logged wafers with no problem; complete columns are left out
    absent: list[str]
    incomplete: list[str]
    metrology_matched: int  # wafers
    metrology_unmatched: int
    notes: list[str]


def settle(profile: Profile, files: Sequence[str], found: Findings, tally: Tally) -> Account:
    columns = profile.columns
    needed = [*filter(None, [columns.time]), *columns.context, *profile.inputs, *origin_columns(profile)]
    absent = [
        name for name in dict.fromkeys(needed) if fold(name) not in found.names and tally.counts["sound"]
    ]
    set_aside = dict(sorted((found.set_aside + tally.set_aside).items()))
    return Account(
        files=[file for file in files if file not in found.incomplete],
        rows_read=found.rows_read,
        rows_used=tally.counts["rows_used"],
        set_aside=set_aside,
        wafers=tally.counts["wafers"],
        missing={name: tally.missing[name] for name in sorted(+tally.missing, key=natural)},
        absent=absent,
        incomplete=found.incomplete,
        metrology_matched=tally.counts["matched"],
        metrology_unmatched=tally.counts["unmatched"],
        notes=[*dict.fromkeys(found.notes), *_notes(profile, found, tally, set_aside, absent)],
    )


def _notes(
    profile: Profile, found: Findings, tally: Tally, set_aside: dict[str, int], absent: list[str]
) -> Iterator[str]:
    if found.incomplete:
        yield f"Skipped as empty or still being written: {', '.join(found.incomplete)}."
    if absent:
        yield f"In no file, so taken as missing: {some(absent)}."
    if reasons := [f"{reason} ({rows:,})" for reason, rows in set_aside.items() if reason != UNMATCHED]:
        yield f"Rows set aside: {', '.join(reasons)}."
    if UNMATCHED in set_aside:
        count = tally.counts["unmatched"]
        advice = " Compare the ids' case and leading zeros." if count > tally.counts["matched"] else ""
        yield f"Measured wafers with no log row: {count:,}, such as {some(tally.unmatched)}.{advice}"
    worst = sorted(found.unreadable, key=lambda name: (-found.unreadable[name], name))
    for name in worst[:5]:
        count, example = found.unreadable[name], found.examples[name]
        yield f"Unreadable cells in {name}, taken as missing: {count:,}, such as {example}."
    if worst[5:]:
        yield f"There are unreadable cells in {some(worst[5:])} too."
    if len(found.zoned) == 2 and profile.files.time_zone is None:
        yield (
            f"Times have a zone in {found.zoned[True]} but not in {found.zoned[False]}; "
            "those without were taken as UTC. If they are local, set files.time_zone."
        )
