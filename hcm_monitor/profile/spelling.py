"""How people may write column names, labels and durations."""

import re
import unicodedata
from datetime import timedelta
from functools import lru_cache
from typing import Any

# What text brings along when it is pasted from a web page, a mail or Word.
ODD_SPACE = "[\u00a0\u2000-\u200a\u202f\u205f\u3000]"
ZERO_WIDTH = "[\u200b\u200e\u200f\u2060\ufeff]"
MOST_RATE = 0.1
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


@lru_cache(maxsize=1 << 16)
def fold(name: str) -> str:
    """The form in which column names are compared: case, spacing and Unicode spelling don't count."""
    words = unicodedata.normalize("NFKC", name).casefold().split()
    return " ".join(words)


@lru_cache(maxsize=1 << 16)
def plainly_spaced(label: str) -> str:
    """The form in which a context's values are compared: with one ordinary space between words."""
    return " ".join(re.sub(ZERO_WIDTH, "", label).split())


def parse_duration(value: Any) -> Any:
    """Read `90m`, `12h`, `1d` or `0`; anything else is left for pydantic to judge."""
    text = str(value).strip().lower()
    if text == "0":
        return timedelta(0)
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([smhdw])", text)
    if match is None:
        return value
    amount, unit = match.groups()
    return timedelta(seconds=float(amount) * _SECONDS[unit])


def parse_rate(value: Any) -> float | None:
    """A share of all wafers, from `500 ppm`, `0.05%` or `0.0005`."""
    if value is None:
        return None
    text = re.sub(r"^([1-9]\d*),(?=\d{3}\s*ppm)", r"\1", str(value).strip().lower())  # as in 1,000 ppm
    found = re.fullmatch(r"(\d*\.?\d+(?:e-\d+)?)\s*(ppm|%|)", text)
    rate = float(found[1]) / {"ppm": 1e6, "%": 100, "": 1}[found[2]] if found else 0
    if not 1e-6 <= rate <= MOST_RATE:
        raise ValueError(f"{value!r} is not a rate from 1 ppm to 10%; write it like 500 ppm, 0.05% or 0.0005")
    return rate
