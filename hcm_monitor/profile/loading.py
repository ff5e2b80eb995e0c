"""YAML to a validated profile. YAML gives only text, lists and mappings; the profile does the typing."""

import difflib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from hcm_monitor.errors import HcmError
from hcm_monitor.profile.schema import Profile, Section

MAX_BYTES = 2_000_000
MAX_DEPTH = 20
MAX_VALUES = 200_000  # after aliases are followed
_NULLS = ("", "~", "null", "Null", "NULL")
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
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
    if isinstance(source, Profile):
        return source
    if isinstance(source, Mapping):
        return _validate(dict(source), "profile")
    return parse_profile(_read_text(Path(source)), source)


def parse_profile(text: str, where: object = "profile") -> Profile:
    try:
        _check_depth(text, where)
        documents = [_plain(node, iter(range(MAX_VALUES)), where) for node in yaml.compose_all(text, _LOADER)]
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise HcmError(
            f"This is not valid YAML: {getattr(error, 'problem', None) or getattr(error, 'reason', error)}.",
            'Indent with spaces, and put patterns and names with punctuation in quotes, as in "*_mean".',
            f"{where}, line {mark.line + 1}" if mark else where,
        ) from None
    documents = [document for document in documents if document is not None]
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise HcmError("A profile is one YAML mapping.", "Draft one with `hcm-monitor init`.", where)
    return _validate(documents[0], where)


def _read_text(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        remedy = "Check the path, or draft one with `hcm-monitor init`."
        raise HcmError(f"The profile cannot be read ({error.strerror}).", remedy, path) from None
    if len(data) > MAX_BYTES:
        raise HcmError(f"A profile may have {MAX_BYTES:,} bytes at most.", "Use patterns for columns.", path)
    try:
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise HcmError("The profile is not UTF-8.", "Save it as UTF-8.", f"{path}, line {line}") from None


def _check_depth(text: str, where: object) -> None:
    """Look at the events first, because composing is recursive."""
    depth = 0
    for event in yaml.parse(text, _LOADER):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise HcmError(f"The profile is nested more than {MAX_DEPTH} deep.", "Check its brackets.", where)


def _plain(node: yaml.Node, budget: Iterator[int], where: object, depth: int = 0) -> Any:
    if next(budget, None) is None or depth > MAX_DEPTH:
        cause = f"The profile expands to over {MAX_VALUES:,} values or {MAX_DEPTH} levels."
        raise HcmError(cause, "Use fewer aliases, and patterns for columns.", where)
    if isinstance(node, yaml.ScalarNode):
        return None if not node.style and node.value in _NULLS else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, budget, where, depth + 1) for item in node.value]
    own: dict[str, Any] = {}
    for key, value in node.value:
        place = f"{where}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise HcmError("A key must be plain text.", "Put it in quotes.", place)
        if key.value in own:
            raise HcmError(f"The key {key.value!r} is repeated.", "Keep one.", place)
        own[key.value] = _plain(value, budget, where, depth + 1)
    return {
        key: value for key, value in _merged(own, where).items() if value is not None or key not in _keys()
    }


def _merged(own: dict[str, Any], where: object) -> dict[str, Any]:
    bases = own.pop("<<", [])
    for base in bases if isinstance(bases, list) else [bases]:
        if not isinstance(base, dict):
            raise HcmError("`<<` takes mappings only.", "Point it at an anchored mapping.", where)
        own = base | own
    return own


def _keys() -> set[str]:
    """Every key of any section. One that is left empty takes its default."""
    return {key for section in Section.__subclasses__() for key in section.model_fields}


def _validate(data: dict[str, Any], where: object) -> Profile:
    try:
        return Profile.model_validate(data)
    except ValidationError as error:
        faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        cause = "; ".join(_describe(fault) for fault in faults[:3])
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise HcmError(f"{cause}{more}.", "docs/profile.md lists every key.", where) from None


def _describe(fault: Mapping[str, Any]) -> str:
    key = ".".join(str(part) for part in fault["loc"] if part not in ("<plain>", "<by>", "<mapping>"))
    if fault["type"] == "extra_forbidden":
        close = difflib.get_close_matches(str(fault["loc"][-1]).lower(), _keys() - {fault["loc"][-1]}, 1)
        return f"unknown key {key}" + (f" (did you mean {close[0]}?)" if close else "")
    if fault["type"] == "value_error":
        return f"{key}: {fault['ctx']['error']}".removeprefix(": ")
    rule = _WORDING.get(fault["type"], fault["msg"].replace("Input should", "must"))
    given = f", not {fault['input']!r:.60}" if isinstance(fault["input"], str | int | float) else ""
    return f"{key} {rule}{given}"
