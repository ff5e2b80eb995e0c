"""Column names: patterns, and an order that does not depend on the files."""

import re
from collections.abc import Iterable
from functools import lru_cache

from hcm_monitor.profile import fold


def is_pattern(name: str) -> bool:
    return "*" in name or "?" in name


@lru_cache(maxsize=4096)
def _compile(pattern: str) -> re.Pattern[str]:
    first, *rest = (re.escape(part).replace(r"\?", ".") for part in fold(pattern).split("*"))
    # Atomic groups keep a pattern with many stars from backtracking.
    middle = "".join(f"(?>.*?{part})" for part in rest[:-1])
    return re.compile(first + middle + (f".*{rest[-1]}" if rest else ""))


def matches(pattern: str, name: str) -> bool:
    return _compile(pattern).fullmatch(fold(name)) is not None


class Selection:
    """Names and patterns, to test many columns against."""

    def __init__(self, names: Iterable[str]) -> None:
        self.exact = {fold(name) for name in names}
        self.patterns = [name for name in self.exact if is_pattern(name)]

    def __contains__(self, name: str) -> bool:
        return fold(name) in self.exact or any(matches(pattern, name) for pattern in self.patterns)


def natural(name: str) -> tuple[list[str], str]:
    """A sort key that puts site_2 before site_10."""
    return [part.zfill(24) if part.isdigit() else part for part in re.split(r"(\d+)", fold(name))], name


def slot(name: str) -> str:
    """The name of a user's column inside the reader: never a regex to polars, nor one of our own."""
    return f"={fold(name)}"


def varying(name: str) -> str:
    """As `slot`, for a column with many values per wafer."""
    return f"~{fold(name)}"


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few names, for a message."""
    every = [str(name)[:60] for name in names]
    return ", ".join(every[:most]) + (f" and {len(every) - most:,} more" if len(every) > most else "")
