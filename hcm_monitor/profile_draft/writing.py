"""A draft as commented YAML.

Zones to suggest, where a measurement's sites have coordinates.
"""

import json
import math
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from hcm_monitor.profile import Profile
from hcm_monitor.profile_draft.column_types import Placeholder
from hcm_monitor.profile_draft.draft import Draft, MeasurementSection
from hcm_monitor.readers.names import is_pattern, matches, some
from hcm_monitor.wording import amount, percent

_EDGE_FROM = 0.8  # of the outermost site's radius
_CENTRE_TO = 0.4
_FEWEST_SITES = 4

Zones = dict[str, dict[str, dict[str, int]]]  # as in a profile


def suggested_zones(profile: Profile) -> dict[str, Zones]:
    """By measurement. Each zone has a site, and the edge never has all."""
    found = {name: _zones(measurement.sites.values()) for name, measurement in profile.measurements.items()}
    return {name: zones for name, zones in found.items() if zones}


def _zones(positions: Iterable[tuple[float, float]]) -> Zones:
    radii = [math.hypot(*position) for position in positions]
    if len(radii) < _FEWEST_SITES:
        return {}
    edge_from = math.floor(_EDGE_FROM * max(radii))
    centre_to = math.ceil(max(_CENTRE_TO * max(radii), min(radii)))
    if centre_to >= edge_from:
        return {}
    return {"edge": {"radius": {"lower": edge_from}}, "centre": {"radius": {"upper": centre_to}}}


LINE_WIDTH = 100
MIN_FAMILY = 3  # fewer names are clearer spelled out than as a pattern

NO_INPUTS_HEADING = (
    "No column can serve as an input, which must be known before the wafer is measured. You can:"
)
NO_INPUTS_OPTIONS = (
    "pass the process logs to init, and this table with --metrology;",
    "predict most sites from a few measured ones, by naming those under inputs;",
    "or put back a column that is commented out, if it is known in time.",
)
ANSWERS = (
    "If several, export every table with the lot or a unique wafer id, and run init again with --overwrite.",
    "If one, remove the # before `wafer:` in the profile. Its readings then count as repeats.",
)
_SECTION_COMMENTS = {
    "missing": 'Values that seem to mean "no reading".',
    "files": "How the text files and workbooks seem to be written.",
    "derived": "An id cannot be an input, but a copy of it can.",
    "traces": "Each signal is summarised per wafer and per step, as in pressure_mean and pressure_2_std.",
    "long": "Rows become columns, named after the value or parameter and the site.",
}
_END_OF_PREFIX = r"[_ ]|^[A-Za-z]+(?=\d)"  # after `thk_` in thk_01, and after `s` in s1


def render(draft: Draft, name: str, zones: Mapping[str, Zones]) -> str:
    lines = ["# Drafted by `hcm-monitor init`. docs/profile.md lists every key."]
    for note in draft.notes:
        lines += _comment(note)
    lines.append(f"name: {_quoted(name)}")

    lines += ["", "columns:"]
    lines += _columns(draft)

    lines.append("")
    lines += _inputs(draft)
    for reason, columns in by_reason(draft.left_out).items():
        shown = ", ".join(as_patterns(columns, draft.all_columns))
        lines += _comment(f"Left out, {reason.rstrip('.')}: {shown}")

    lines += ["", "measurements:"]
    for measurement_name, measurement in draft.measurements.items():
        lines.append(f"  {_quoted(measurement_name)}:")
        lines += _entries(measurement, indent="    ")
        lines += _keys_to_fill_in(measurement)
        if measurement_name in zones:
            lines += _zones_and_figures(measurement_name, zones[measurement_name])

    sections = draft.optional_sections()
    if draft.placeholders:
        sections = {"missing": {}} | sections
    for section_name, section in sections.items():
        lines += ["", f"# {_SECTION_COMMENTS[section_name]}", f"{section_name}:"]
        lines += _missing(draft) if section_name == "missing" else _entries(section, indent="  ")
    return "\n".join(lines) + "\n"


def by_reason(left_out: Mapping[str, str]) -> dict[str, list[str]]:
    grouped = defaultdict(list)
    for name, reason in left_out.items():
        grouped[reason].append(name)
    return grouped


def as_patterns(names: Sequence[str], all_columns: Sequence[str]) -> list[str]:
    """A family of names with the same prefix becomes a pattern, if that matches no other column."""
    uncovered = set(names)
    shortened = []
    for name in names:
        if name not in uncovered:
            continue
        for pattern in _prefix_patterns(name):
            family = _columns_matching(pattern, all_columns)
            if len(family) >= MIN_FAMILY and family <= uncovered:
                uncovered -= family
                shortened.append(pattern)
                break
        else:
            shortened.append(name)
    return shortened


def _prefix_patterns(name: str) -> list[str]:
    """`dsp_pad_hours` gives `dsp_*` and `dsp_pad_*`."""
    if is_pattern(name):
        return []
    return [name[: found.end()] + "*" for found in re.finditer(_END_OF_PREFIX, name)]


def _columns_matching(pattern: str, columns: Sequence[str]) -> set[str]:
    initial = pattern[0].lower()  # rules most columns out cheaply
    return {column for column in columns if column[:1].lower() == initial and matches(pattern, column)}


def _columns(draft: Draft) -> Iterator[str]:
    for key, value in draft.columns_section().items():
        first, *others = _entries({key: value}, indent="  ")
        if key == "wafer" and draft.question:
            for sentence in (draft.question, *ANSWERS):
                yield from (f"  {line}" for line in _comment(sentence))
            yield f"  # wafer: {_inline(value)}"
            continue
        yield f"{first}  # {draft.comments[key]}" if key in draft.comments else first
        yield from others


def _inputs(draft: Draft) -> Iterator[str]:
    if not draft.inputs:
        for line in (NO_INPUTS_HEADING, *NO_INPUTS_OPTIONS):
            yield f"# {line}"
    yield "inputs:  # known before the wafer is measured"
    for name in as_patterns(draft.inputs, draft.all_columns):
        yield f"  - {_quoted(name)}"
    if draft.commented_out:
        yield (
            "  # Each of these looks like another measurement of the finished wafer."
            " Use it only if it is known in time."
        )
        for name in as_patterns(draft.commented_out, draft.all_columns):
            yield f"  # - {_quoted(name)}"


def _missing(draft: Draft) -> Iterator[str]:
    certain = {name: values for name, values in draft.missing.items() if name not in draft.placeholders}
    yield from _entries(certain, indent="  ")
    for name, placeholder in draft.placeholders.items():
        suggested = _inline(draft.missing_if_confirmed(name))
        if name in draft.missing:  # a second line would repeat the key
            stated = _inline(draft.missing[name])
            yield f"  {_quoted(name)}: {stated}  # or {suggested}: {_found(placeholder)}"
        else:
            yield f"  # {_quoted(name)}: {suggested}  # {_found(placeholder)}"


def placeholder_note(draft: Draft) -> str:
    name, *others = draft.placeholders
    entry = _inline({name: draft.missing_if_confirmed(name)})
    likewise = f" Likewise {some(others, most=3)}." if others else ""
    return (
        f"In {name}, {_found(draft.placeholders[name])}.{likewise} "
        f"If that means no reading, set `missing: {entry}`; the profile has it as a comment."
    )


def _found(placeholder: Placeholder) -> str:
    values = " or ".join(map(_inline, placeholder.values))
    return (
        f"{percent(placeholder.share)} are exactly {values}, beside values near {amount(placeholder.usual)}"
    )


def _keys_to_fill_in(measurement: MeasurementSection) -> Iterator[str]:
    if measurement.get("kind") == "class":
        yield "    # spec: {reject: [...]}  # the classes that are out of spec"
        return
    if "unit" not in measurement:
        yield "    # unit: µm"
    yield "    # spec: {lower: ..., upper: ...}  # applies to every site"
    yield "    # tolerance: ...  # the largest acceptable expected error"


def _zones_and_figures(name: str, zones: Zones) -> Iterator[str]:
    yield "    # zones:  # by mm from the centre; each can have a spec of its own"
    for line in _entries(zones, indent="  "):
        yield f"    # {line}"
    figures = {
        f"{name}_range": {"range_of": name},
        f"{name}_roll_off": {"difference_of": [f"{name}.{zone}" for zone in zones]},
    }
    for figure, formula in figures.items():
        yield f"  # {_quoted(figure)}: {_inline(formula)}"


def _comment(text: str) -> list[str]:
    printable = "".join(character if character.isprintable() else " " for character in text)
    return textwrap.wrap(
        printable,
        width=LINE_WIDTH,
        initial_indent="# ",
        subsequent_indent="#   ",
        break_on_hyphens=False,
    )


def _entries(mapping: Mapping[str, object], indent: str) -> Iterator[str]:
    """A value goes on its key's line if it fits there."""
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
    """In quotes only if YAML could misread it."""
    if re.fullmatch(r"[^\W\d][\w.-]*", text) and text.lower() != "null":
        return text
    return "".join(map(_escaped, json.dumps(text, ensure_ascii=False)))


def _escaped(character: str) -> str:
    return character if character.isprintable() else f"\\U{ord(character):08x}"
