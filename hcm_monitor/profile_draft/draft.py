"""The choices that make up a drafted profile, and how they are written as commented YAML."""

import json
import math
import re
import textwrap
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

import numpy as np

from hcm_monitor.profile import Profile
from hcm_monitor.profile.measurement import MapFigure
from hcm_monitor.profile_draft.column_types import Placeholder, Sample
from hcm_monitor.profile_draft.layout import Ids, Table, doubt_about_coordinates
from hcm_monitor.readers.names import Selection, is_pattern, matches
from hcm_monitor.wording import amount, percent, some

Section = dict[str, Any]  # a mapping in the profile's YAML, written in the order in which its keys were set

POSITION_INPUT = "position_in_lot"
LINE_WIDTH = 100
MIN_NAMES_IN_PATTERN = 3  # fewer are clearer spelled out
END_OF_PREFIX = r"[_ ]|^[A-Za-z]+(?=\d)"  # after `thk_` in thk_01, and after `s` in s1

MIN_SITES_FOR_ZONES = 4
EDGE_FROM = 0.8  # of the outermost site's radius
CENTRE_TO = 0.4

NO_INPUTS_HEADING = (
    "No column can serve as an input, which must be known before the wafer is measured. You can:"
)
NO_INPUTS_OPTIONS = (
    "pass the process logs to init, and this table with --metrology;",
    "predict most sites from a few measured ones, by naming those under inputs;",
    "or put back a column that is commented out, if it is known in time.",
)
SECTION_COMMENTS = {
    "files": "How the text files and workbooks seem to be written.",
    "aliases": "Other tables' names for the same column.",
    "derived": "Copies of columns, since each column can have only one role.",
    "traces": "Each signal is summarised per wafer and per step, as in pressure_mean and pressure_2_std.",
    "maps": "Each scan is summarised as it is read. Check the diameter and the edge exclusion, in mm.",
    "long": "Rows become columns, named after the value or parameter and the site.",
}


@dataclass
class Draft:
    """A profile in the making: first its keys, then what is known about the other columns."""

    ids: Ids
    time: str | None = None
    context: list[str] = field(default_factory=list)
    batch: list[str] = field(default_factory=list)
    join: str | None = None
    measured_at: str | None = None
    time_of_day: dict[str, str] = field(default_factory=dict)  # by the column with its date
    gauge: str | None = None
    inputs: list[str] = field(default_factory=list)  # every candidate, until `screen_inputs`
    measurements: dict[str, Section] = field(default_factory=dict)
    missing: dict[str, list[float]] = field(default_factory=dict)
    files: Section = field(default_factory=dict)
    aliases: Section = field(default_factory=dict)
    derived: Section = field(default_factory=dict)
    traces: Section = field(default_factory=dict)
    maps: Section = field(default_factory=dict)
    long: Section = field(default_factory=dict)

    tables: list[Table] = field(default_factory=list)
    metrology: list[Sample] = field(default_factory=list)
    answers: list[str] = field(default_factory=list)  # to the question of the ids
    layouts: list[str] = field(default_factory=list)  # each table's, in words
    placeholders: dict[str, Placeholder] = field(default_factory=dict)  # by column; for the user to confirm
    left_out: dict[str, str] = field(default_factory=dict)  # column to reason
    commented_out: list[str] = field(default_factory=list)  # inputs that may not be known in time
    upstream: list[str] = field(default_factory=list)  # columns of the steps before the last
    spare_metrology: list[str] = field(default_factory=list)  # readings that are no target
    comments: dict[str, str] = field(default_factory=dict)  # on the keys under `columns`
    notes: list[str] = field(default_factory=list)
    all_columns: list[str] = field(default_factory=list)  # to check patterns against

    def targets(self) -> Selection:
        columns = [name for section in self.measurements.values() for name in section.get("columns", ())]
        return Selection([*columns, *(f"{section['value']}_*" for section in self.maps.values())])

    def columns_section(self) -> Section:
        keys = {
            "lot": self.ids.lot,
            "wafer": self.ids.wafer[0] if len(self.ids.wafer) == 1 else list(self.ids.wafer),
            "join": self.join,
            "time": self._with_time_of_day(self.time),
            "context": self.context,
            "batch": self.batch,
            "measured_at": self._with_time_of_day(self.measured_at),
            "gauge": self.gauge,
        }
        return {key: value for key, value in keys.items() if value}

    def _with_time_of_day(self, time: str | None) -> str | list[str] | None:
        return [time, self.time_of_day[time]] if time and time in self.time_of_day else time

    def optional_sections(self) -> dict[str, Section]:
        sections = {name: getattr(self, name) for name in SECTION_COMMENTS}
        return {name: section for name, section in sections.items() if section}

    def missing_if_confirmed(self, name: str) -> list[float]:
        return [*self.missing.get(name, []), *self.placeholders[name].values]

    def for_screening(self) -> Section:
        """Make the profile to screen with. A target's placeholders would hide a leak, so they are gaps."""
        targets = self.targets()
        of_targets = [name for name in self.placeholders if name in targets or f"{name}_*" in targets]
        return {
            "columns": self.columns_section(),
            "inputs": self.inputs or ["(no input)"],  # a profile needs one to be valid
            "measurements": self.measurements,
            "missing": self.missing | {name: self.missing_if_confirmed(name) for name in of_targets},
            **self.optional_sections(),
        }


def render(draft: Draft, name: str, as_read: Profile) -> str:
    """Write the draft as YAML. `as_read` is the profile that the reader made of it, with all its sites."""
    lines = ["# Drafted by `hcm-monitor init`. docs/profile.md lists every key."]
    for note in draft.notes:
        lines += _comment(note)
    lines.append(f"name: {_quoted(name)}")
    lines += ["", "columns:", *_columns(draft)]
    lines += ["", *_inputs(draft)]

    lines += ["", "measurements:"]
    for key, measurement in draft.measurements.items():
        lines += _measurement(key, measurement)
        if key in as_read.measurements:
            lines += _suggested_zones(key, as_read.measurements[key].sites.values())
    if draft.maps:
        lines.append(f"  # A map's figures are {', '.join(get_args(MapFigure))}.")
    if draft.missing or draft.placeholders:
        lines += ["", '# Values that seem to mean "no reading".', "missing:", *_missing(draft)]
    for key, section in draft.optional_sections().items():
        lines += ["", f"# {SECTION_COMMENTS[key]}", f"{key}:", *_entries(section, indent="  ")]
    return "\n".join(lines) + "\n"


def by_reason(left_out: Mapping[str, str]) -> dict[str, list[str]]:
    grouped = defaultdict(list)
    for name, reason in left_out.items():
        grouped[reason].append(name)
    return grouped


def as_patterns(names: Sequence[str], all_columns: Sequence[str]) -> list[str]:
    """Shorten names with the same prefix to a pattern, if that matches no other column."""
    uncovered = set(names)
    shortened = []
    for name in names:
        if name not in uncovered:
            continue
        # `dsp_pad_hours` gives `dsp_*` and `dsp_pad_*`.
        prefix_ends = () if is_pattern(name) else re.finditer(END_OF_PREFIX, name)
        for pattern in (name[: prefix.end()] + "*" for prefix in prefix_ends):
            initial = pattern[0].lower()  # rules most columns out cheaply
            matching = {
                each for each in all_columns if each[:1].lower() == initial and matches(pattern, each)
            }
            if len(matching) >= MIN_NAMES_IN_PATTERN and matching <= uncovered:
                uncovered -= matching
                shortened.append(pattern)
                break
        else:
            shortened.append(name)
    return shortened


def placeholder_note(draft: Draft) -> str:
    name, *others = draft.placeholders
    entry = _inline({name: draft.missing_if_confirmed(name)})
    likewise = f" Likewise {some(others, most=3)}." if others else ""
    return (
        f"In {name}, {_describe(draft.placeholders[name])}.{likewise} "
        f"If that means no reading, set `missing: {entry}`; the profile has it as a comment."
    )


def coordinate_notes(as_read: Profile) -> Iterator[str]:
    """Say which measurements' coordinates seem not to be mm from the centre, and how to correct them."""
    by_doubt = defaultdict(list)
    for name, measurement in as_read.measurements.items():
        if doubt := doubt_about_coordinates(np.array(list(measurement.sites.values())).reshape(-1, 2)):
            by_doubt[doubt].append(name)
    or_unit = " If only their unit is wrong, correct long.sites.unit." if as_read.long.has_coordinates else ""
    for doubt, names in by_doubt.items():
        site = as_read.measurements[names[0]].columns[0]
        yield (
            f"In {some(names)}, {doubt}. No zones by radius are suggested, and wafer maps will be wrong. "
            f"Export the coordinates in mm from the centre, or give each site's under the "
            f"measurement, as in `sites: {_inline({site: [-95, 0]})}`.{or_unit}"
        )


def as_keys(keys: Section) -> str:
    """Write keys of a profile for a sentence."""
    return ", ".join(f"`{key}: {_inline(value)}`" for key, value in keys.items())


def _columns(draft: Draft) -> Iterator[str]:
    for key, value in draft.columns_section().items():
        if key == "wafer" and draft.ids.question:
            for sentence in (draft.ids.question, *draft.answers):
                yield from (f"  {line}" for line in _comment(sentence))
            yield f"  # wafer: {_inline(value)}"
            continue
        first, *others = _entries({key: value}, indent="  ")
        yield f"{first}  # {draft.comments[key]}" if key in draft.comments else first
        yield from others


def _inputs(draft: Draft) -> Iterator[str]:
    if not draft.inputs:
        yield from (f"# {line}" for line in (NO_INPUTS_HEADING, *NO_INPUTS_OPTIONS))
    yield "inputs:  # known before the wafer is measured"
    for name in as_patterns(draft.inputs, draft.all_columns):
        yield f"  - {_quoted(name)}"
    if draft.commented_out:
        warning = "Each of these looks like another measurement of the finished wafer."
        yield f"  # {warning} Use it only if it is known in time."
        for name in as_patterns(draft.commented_out, draft.all_columns):
            yield f"  # - {_quoted(name)}"
    for reason, columns in by_reason(draft.left_out).items():
        shown = ", ".join(as_patterns(columns, draft.all_columns))
        yield from _comment(f"Left out, {reason.rstrip('.')}: {shown}")


def _measurement(name: str, measurement: Section) -> Iterator[str]:
    yield f"  {_quoted(name)}:"
    yield from _entries(measurement, indent="    ")
    if measurement.get("kind") == "class":
        yield "    # spec: {reject: [...]}  # the classes that are out of spec"
        return
    if "unit" not in measurement:
        yield "    # unit: µm"
    remark = "" if "figure" in measurement else "  # applies to every site"
    yield "    # spec: {lower: ..., upper: ...}" + remark
    yield "    # tolerance: ...  # the largest acceptable expected error"


def _suggested_zones(name: str, sites: Collection[tuple[float, float]]) -> Iterator[str]:
    """Suggest an edge and a centre zone, if each has a site and the edge does not have them all."""
    radii = [math.hypot(*site) for site in sites]
    if len(radii) < MIN_SITES_FOR_ZONES or doubt_about_coordinates(np.array(list(sites))):
        return
    edge_from = math.floor(EDGE_FROM * max(radii))
    centre_to = math.ceil(max(CENTRE_TO * max(radii), min(radii)))
    if centre_to >= edge_from:
        return
    zones = {"edge": {"radius": {"lower": edge_from}}, "centre": {"radius": {"upper": centre_to}}}
    derived = {
        f"{name}_range": {"range_of": name},
        f"{name}_roll_off": {"difference_of": [f"{name}.{zone}" for zone in zones]},
    }
    yield "    # zones:  # by mm from the centre; each can have a spec of its own"
    yield from _entries(zones, indent="    #   ")
    for key, formula in derived.items():
        yield f"  # {_quoted(key)}: {_inline(formula)}"


def _missing(draft: Draft) -> Iterator[str]:
    certain = {name: values for name, values in draft.missing.items() if name not in draft.placeholders}
    yield from _entries(certain, indent="  ")
    for name, placeholder in draft.placeholders.items():
        suggested = _inline(draft.missing_if_confirmed(name))
        if name in draft.missing:  # a second line would repeat the key
            stated = _inline(draft.missing[name])
            yield f"  {_quoted(name)}: {stated}  # or {suggested}: {_describe(placeholder)}"
        else:
            yield f"  # {_quoted(name)}: {suggested}  # {_describe(placeholder)}"


def _describe(placeholder: Placeholder) -> str:
    share = percent(placeholder.share)
    values = " or ".join(map(_inline, placeholder.values))
    return f"{share} are exactly {values}, beside values near {amount(placeholder.usual)}"


def _comment(text: str) -> list[str]:
    text = "".join(character if character.isprintable() else " " for character in text)
    return textwrap.wrap(
        text, LINE_WIDTH, initial_indent="# ", subsequent_indent="#   ", break_on_hyphens=False
    )


def _entries(mapping: Mapping[str, object], indent: str) -> Iterator[str]:
    """Write a mapping, with each value on its key's line if it fits there."""
    for key, value in mapping.items():
        heading = f"{indent}{_quoted(key)}:"
        line = f"{heading} {_inline(value)}"
        too_long = len(line) > LINE_WIDTH
        if too_long and isinstance(value, dict):
            yield heading
            yield from _entries(value, indent + "  ")
        elif too_long and isinstance(value, list):
            yield heading
            yield from (f"{indent}  - {_inline(item)}" for item in value)
        else:
            yield line


def _inline(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_quoted(key)}: {_inline(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_inline, value)) + "]"
    return _quoted(value) if isinstance(value, str) else f"{value:.12g}"


def _quoted(text: str) -> str:
    """Put text in quotes if YAML could misread it."""
    if re.fullmatch(r"[^\W\d][\w.-]*", text) and text.lower() != "null":
        return text
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(letter if letter.isprintable() else f"\\U{ord(letter):08x}" for letter in quoted)
