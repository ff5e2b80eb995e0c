"""A draft as commented YAML."""

import json
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hcm_monitor.drafting.draft import Draft
from hcm_monitor.drafting.screening import FINISHED
from hcm_monitor.logs.names import is_pattern, matches, some

WIDTH = 100
NO_INPUTS = (
    "No column can serve as an input, which must be known before the wafer is measured. You can:",
    "pass the process logs to init, and this table with --metrology;",
    "predict most sites from a few measured ones, by naming those under inputs;",
    "or put back a column that is commented out, if it is known in time.",
)
_COMMENTS = {
    "missing": 'Values that seem to mean "no reading".',
    "files": "How the text files and workbooks seem to be written.",
    "derived": "An id cannot be an input, but a copy of it can.",
    "traces": "Each signal is summarised per wafer and per step, as in pressure_mean and pressure_2_std.",
    "long": "Rows become columns, named after the value or parameter and the site.",
}


def render(draft: Draft, name: str) -> str:
    lines = ["# Drafted by `hcm-monitor init`. docs/profile.md lists every key."]
    lines += [line for note in draft.notes for line in _comment(note)]
    lines += [f"name: {_scalar(name)}", "", "columns:", *_entries(draft.columns(), "  "), "", *_inputs(draft)]
    for why, names in by_reason(draft.left_out).items():
        lines += _comment(f"Left out, {why.rstrip('.')}: {some(shortened(names, draft.known), 60)}")
    lines += ["", "measurements:"]
    for measurement, keys in draft.measurements.items():
        lines += [f"  {_scalar(measurement)}:", *_entries(keys, "    "), *_hints(keys)]
    for section, comment in _COMMENTS.items():
        if draft.sections.get(section):
            lines += ["", f"# {comment}", f"{section}:", *_entries(draft.sections[section], "  ")]
    return "\n".join(lines) + "\n"


def by_reason(left_out: Mapping[str, str]) -> dict[str, list[str]]:
    grouped = defaultdict(list)
    for name, why in left_out.items():
        grouped[why].append(name)
    return grouped


def shortened(names: Sequence[str], known: Sequence[str]) -> list[str]:
    """Three or more names with the same start become a pattern, if it matches no other column."""
    chosen, short = set(names), []
    for name in names:
        if name not in chosen:
            continue
        starts = (
            []
            if is_pattern(name)
            else [name[: cut.end()] for cut in re.finditer(r"[_ ]|^[A-Za-z]+(?=\d)", name)]
        )
        for start in starts:
            family = {
                other
                for other in known
                if other[:1].lower() == start[0].lower() and matches(f"{start}*", other)
            }
            if len(family) >= 3 and family <= chosen:
                chosen -= family
                name = f"{start}*"
                break
        short.append(name)
    return short


def _inputs(draft: Draft) -> Iterator[str]:
    if not draft.inputs:
        yield from (f"# {line}" for line in NO_INPUTS)
    yield "inputs:  # known before the wafer is measured"
    yield from (f"  - {_scalar(name)}" for name in shortened(draft.inputs, draft.known))
    if draft.doubtful:
        yield f"  # Each of these {FINISHED}. Use it only if it is known in time."
        yield from (f"  # - {_scalar(name)}" for name in shortened(draft.doubtful, draft.known))


def _hints(keys: Mapping[str, Any]) -> Iterator[str]:
    if keys.get("kind") != "class":
        if "unit" not in keys:
            yield "    # unit: µm"
        yield "    # spec: {lower: ..., upper: ...}  # applies to every site"
        yield "    # tolerance: ...  # the largest acceptable expected error"


def _comment(text: str) -> list[str]:
    printable = "".join(character if character.isprintable() else " " for character in text)
    return textwrap.wrap(
        printable, WIDTH, initial_indent="# ", subsequent_indent="#   ", break_on_hyphens=False
    )


def _entries(mapping: Mapping[str, Any], indent: str) -> Iterator[str]:
    for key, value in mapping.items():
        line = f"{indent}{_scalar(key)}: {_flow(value)}"
        if len(line) <= WIDTH or not isinstance(value, dict | list):
            yield line
            continue
        yield f"{indent}{_scalar(key)}:"
        if isinstance(value, dict):
            yield from _entries(value, indent + "  ")
        else:
            yield from (f"{indent}  - {_flow(item)}" for item in value)


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_scalar(key)}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_flow, value)) + "]"
    return _scalar(value) if isinstance(value, str) else f"{value:.12g}"


def _scalar(text: str) -> str:
    if re.fullmatch(r"[^\W\d][\w.-]*", text) and text.lower() != "null":
        return text
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in quoted)
