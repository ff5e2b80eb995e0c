"""YAML to a validated profile. YAML gives only text, lists and mappings; the profile does the typing."""

import codecs
import difflib
import os
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from pydantic import ValidationError

from hcm_monitor.errors import HcmError
from hcm_monitor.paths import in_home
from hcm_monitor.profile.forms import BRANCH_TAGS, ODD_SPACE, ZERO_WIDTH, Limits, Section
from hcm_monitor.profile.schema import Profile

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

# Far above any real profile, and low enough that a faulty one cannot take all memory.
MAX_BYTES = 2_000_000
MAX_DEPTH = 20
MAX_VALUES = 200_000  # after aliases are followed

MAX_FAULTS_SHOWN = 3  # later ones often follow from the first
_NULLS = ("", "~", "null", "Null", "NULL")
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_INVISIBLE = f"{ODD_SPACE}|{ZERO_WIDTH}"
_IN_INDENT = " *"
_AFTER_PUNCTUATION = r"[^#]*?[:,\[{-] *"  # and not in a comment
_ENDING_A_VALUE = rf"[^#]*?(?=(?:{_INVISIBLE})\s*(?:[:,\]}}#]|$))"
_FALSE_SPACE = re.compile(f"(?:{_IN_INDENT}|{_AFTER_PUNCTUATION}|{_ENDING_A_VALUE})({_INVISIBLE})")
_WORDING = {
    "missing": "is required",
    "too_short": "must not be empty",
    "model_type": "must hold keys and values",
    "dict_type": "must hold keys and values",
    "tuple_type": "must be a list",
    "string_type": "must be text (quote it if it has brackets or a colon)",
    "float_parsing": "must be a number with a decimal point and no unit",
    "time_delta_parsing": "must be a duration such as 90m, 12h or 1d",
}

ProfileSource = str | os.PathLike[str] | Profile | Mapping[str, Any]


def load_profile(source: ProfileSource) -> Profile:
    """Load a profile from a YAML file or a mapping. A fault raises an HcmError that names its key."""
    if isinstance(source, Profile):
        return source
    if isinstance(source, Mapping):
        return _validate(dict(source), "profile")
    return parse_profile(_read_text(Path(source)), source)


def parse_profile(text: str, where: object = "profile") -> Profile:
    try:
        return _parse(text, where)
    except HcmError:
        _check_spaces(text, where)
        raise


def _check_spaces(text: str, where: object) -> None:
    """Name a character that passes for a space where YAML needs a real one. YAML blames a later line."""
    for number, line in enumerate(text.split("\n"), 1):
        if found := _FALSE_SPACE.match(line):
            character = found[1]
            cause = (
                f"Character {found.end()} is U+{ord(character):04X} ({unicodedata.name(character).lower()}), "
                "which YAML does not take for a space."
            )
            remedy = "It comes with pasted text. Replace each one in the file with an ordinary space."
            raise HcmError(cause, remedy, f"{where}, line {number}")


def _parse(text: str, where: object) -> Profile:
    try:
        _check_depth(text, where)
        documents = [_Converter(where).convert(node) for node in yaml.compose_all(text, _LOADER)]
    except yaml.YAMLError as error:
        problem = getattr(error, "problem", None) or getattr(error, "reason", error)
        mark = getattr(error, "problem_mark", None)
        raise HcmError(
            f"This is not valid YAML: {problem}.",
            'Indent with spaces, and put patterns and names with punctuation in quotes, as in "*_mean".',
            f"{where}, line {mark.line + 1}" if mark else where,
        ) from None
    documents = [document for document in documents if document is not None]
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise HcmError("A profile is one YAML mapping.", "Draft one with `hcm-monitor init`.", where)
    return _validate(documents[0], where)


def _read_text(path: Path) -> str:
    try:
        with in_home(path).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        remedy = "Check the path, or draft one with `hcm-monitor init`."
        raise HcmError(f"The profile cannot be read ({error.strerror}).", remedy, path) from None
    if len(data) > MAX_BYTES:
        raise HcmError(f"A profile may have {MAX_BYTES:,} bytes at most.", "Use patterns for columns.", path)
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise HcmError("The profile is not UTF-8.", "Save it as UTF-8.", f"{path}, line {line}") from None


def _check_depth(text: str, where: object) -> None:
    """Refuse deep nesting by the parser's events, before composing, which is recursive."""
    depth = 0
    for event in yaml.parse(text, _LOADER):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_DEPTH:
            raise HcmError(f"The profile is nested more than {MAX_DEPTH} deep.", "Check its brackets.", where)


@dataclass
class _Converter:
    """Converts one YAML document's nodes to text, lists and dicts."""

    where: object
    values_seen: int = 0

    def convert(self, node: yaml.Node, depth: int = 0) -> object:
        self.values_seen += 1
        if self.values_seen > MAX_VALUES or depth > MAX_DEPTH:
            cause = f"The profile expands to over {MAX_VALUES:,} values or {MAX_DEPTH} levels."
            raise HcmError(cause, "Use fewer aliases, and patterns for columns.", self.where)
        if isinstance(node, yaml.ScalarNode):
            is_quoted = bool(node.style)
            return None if node.value in _NULLS and not is_quoted else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, depth + 1) for item in node.value]
        return self._convert_mapping(node, depth)

    def _convert_mapping(self, node: yaml.Node, depth: int) -> dict[str, object]:
        mapping: dict[str, object] = {}
        for key, value in node.value:
            line = f"{self.where}, line {key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise HcmError("A key must be plain text.", "Put it in quotes.", line)
            if key.value in mapping:
                raise HcmError(f"The key {key.value!r} is repeated.", "Keep one.", line)
            mapping[key.value] = self.convert(value, depth + 1)

        bases = mapping.pop("<<", [])
        for base in bases if isinstance(bases, list) else [bases]:
            if not isinstance(base, dict):
                raise HcmError("`<<` takes mappings only.", "Point it at an anchored mapping.", self.where)
            mapping = base | mapping

        # A key of the profile that is left empty takes its default.
        return {key: value for key, value in mapping.items() if value is not None or key not in _known_keys()}


def _known_keys() -> set[str]:
    sections = [*Section.__subclasses__(), *Limits.__subclasses__()]
    return {key for section in sections for key in section.model_fields}


def _validate(data: dict[str, object], where: object) -> Profile:
    try:
        return Profile.model_validate(data)
    except ValidationError as error:
        # Unknown keys go first, since a mistyped key also shows as a missing one.
        faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        cause = "; ".join(_describe(fault) for fault in faults[:MAX_FAULTS_SHOWN])
        if len(faults) > MAX_FAULTS_SHOWN:
            cause += f"; and {len(faults) - MAX_FAULTS_SHOWN} more"
        raise HcmError(f"{cause}.", "docs/profile.md lists every key.", where) from None


def _describe(fault: "ErrorDetails") -> str:
    key = ".".join(str(part) for part in fault["loc"] if part not in BRANCH_TAGS)
    if fault["type"] == "extra_forbidden":
        unknown = str(fault["loc"][-1])
        close = difflib.get_close_matches(unknown.lower(), _known_keys() - {unknown}, n=1)
        return f"unknown key {key} (did you mean {close[0]}?)" if close else f"unknown key {key}"
    if fault["type"] == "value_error":
        return f"{key}: {fault['ctx']['error']}".removeprefix(": ")  # a rule between sections has no key
    rule = _WORDING.get(fault["type"], fault["msg"].replace("Input should", "must"))
    if isinstance(fault["input"], str | int | float):
        return f"{key} {rule}, not {fault['input']!r:.60}"
    return f"{key} {rule}"
