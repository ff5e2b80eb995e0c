"""Column names: patterns, an order that does not depend on the files, and the reader's own spelling."""

import difflib
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from hcm_monitor.profile import fold

MAX_COLUMNS = 20_000  # a wider table probably has its wafers in columns
MAX_QUOTED = 60  # characters of a name or a cell that a message shows
_NUMBER_WIDTH = 24  # more digits than a number in a name has

# Inside the reader a user's column has a prefix, so that it is never a regex to polars, nor one of our own.
_PER_WAFER = "="
_VARYING = "~"


def is_pattern(name: str) -> bool:
    return "*" in name or "?" in name


@lru_cache(maxsize=4096)
def _compile(pattern: str) -> re.Pattern[str]:
    parts = [re.escape(part).replace(r"\?", ".") for part in fold(pattern).split("*")]
    if len(parts) == 1:
        return re.compile(parts[0])
    first, *middle, last = parts
    # Atomic groups keep a pattern with many stars from backtracking.
    groups = "".join(f"(?>.*?{part})" for part in middle)
    return re.compile(f"{first}{groups}.*{last}")


def matches(pattern: str, name: str) -> bool:
    return pattern == "*" or _compile(pattern).fullmatch(fold(name)) is not None


class Selection:
    """Names and patterns, to test many columns against."""

    def __init__(self, names: Iterable[str]) -> None:
        self.exact = {fold(name) for name in names}
        self.patterns = [name for name in self.exact if is_pattern(name)]

    def __contains__(self, name: str) -> bool:
        if fold(name) in self.exact:
            return True
        return bool(self.patterns) and any(matches(pattern, name) for pattern in self.patterns)


def natural_order(name: str) -> tuple[list[str], str]:
    """A sort key that puts site_2 before site_10."""
    parts = re.split(r"(\d+)", fold(name))
    padded = [part.zfill(_NUMBER_WIDTH) if part.isdigit() else part for part in parts]
    return padded, name


def name_by_position(position: int) -> str:
    """What a profile calls a column with an empty header."""
    return f"(column {position + 1})"


@lru_cache(maxsize=MAX_COLUMNS)
def per_wafer_name(name: str) -> str:
    """The reader's name for a user's column that has one value per wafer."""
    return _PER_WAFER + fold(name)


def varying_name(name: str) -> str:
    """The reader's name for a user's column that has many values per wafer."""
    return varying_prefix(fold(name))


def varying_prefix(folded: str) -> str:
    return _VARYING + folded


def per_wafer_columns(columns: Iterable[str]) -> list[str]:
    return [column for column in columns if column.startswith(_PER_WAFER)]


def varying_columns(columns: Iterable[str]) -> list[str]:
    return [column for column in columns if column.startswith(_VARYING)]


def without_prefix(column: str) -> str:
    """The user's name, folded, behind one of the reader's."""
    return column[1:]


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few names, for a message."""
    every = [str(name)[:MAX_QUOTED] for name in names]
    shown = ", ".join(every[:most])
    if len(every) > most:
        return f"{shown} and {len(every) - most:,} more"
    return shown


def suggest(name: str, among: Sequence[str]) -> str:
    """A sentence that helps to mend a name that was not found."""
    if not among:
        return "No column fits the profile."
    spelled = {fold(other): other for other in among}
    close = difflib.get_close_matches(fold(name), spelled, n=3)
    if close:
        return f"The nearest: {some(spelled[key] for key in close)}."
    return f"The columns are: {some(among, most=8)}."
