"""The forms that values take in several sections of a profile: names, durations, rates and limits."""

import re
import unicodedata
from datetime import timedelta
from functools import lru_cache
from typing import Annotated, Any, Generic, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

T = TypeVar("T")

# What text brings along when it is pasted from a web page, a mail or Word.
ODD_SPACE = "[\u00a0\u2000-\u200a\u202f\u205f\u3000]"
ZERO_WIDTH = "[\u200b\u200e\u200f\u2060\ufeff]"
MOST_RATE = 0.1
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


@lru_cache(maxsize=1 << 16)
def fold(name: str) -> str:
    """Give the form in which column names are compared: case, spacing and Unicode spelling don't count."""
    words = unicodedata.normalize("NFKC", name).casefold().split()
    return " ".join(words)


@lru_cache(maxsize=1 << 16)
def plainly_spaced(label: str) -> str:
    """Give the form in which a context's values are compared: with one ordinary space between words."""
    return " ".join(re.sub(ZERO_WIDTH, "", label).split())


def parse_duration(value: Any) -> Any:
    """Read `90m`, `12h`, `1d` or `0`; anything else is left for pydantic to judge."""
    text = str(value).strip().lower()
    if text == "0":
        return timedelta(0)
    found = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([smhdw])", text)
    return timedelta(seconds=float(found[1]) * _SECONDS[found[2]]) if found else value


def parse_rate(value: Any) -> float | None:
    """Read a share of all wafers from `500 ppm`, `0.05%` or `0.0005`."""
    if value is None:
        return None
    text = re.sub(r"^([1-9]\d*),(?=\d{3}\s*ppm)", r"\1", str(value).strip().lower())  # as in 1,000 ppm
    found = re.fullmatch(r"(\d*\.?\d+(?:e-\d+)?)\s*(ppm|%|)", text)
    rate = float(found[1]) / {"ppm": 1e6, "%": 100, "": 1}[found[2]] if found else 0
    if not 1e-6 <= rate <= MOST_RATE:
        raise ValueError(f"{value!r} is not a rate from 1 ppm to 10%; write it like 500 ppm, 0.05% or 0.0005")
    return rate


# Some keys take a value in one of two forms. Telling them apart first makes a faulty value fail in one
# branch, and so with one message.
PLAIN = "<plain>"
BY_CONTEXT = "<by>"
MAPPING = "<mapping>"
BRANCH_TAGS = (PLAIN, BY_CONTEXT, MAPPING)


def listed(value: Any) -> Any:
    """Let one value stand for a list of one."""
    return (value,) if isinstance(value, str | int | float) else value


def plain_or_by_context(value: Any) -> str:
    has_its_keys = isinstance(value, dict) and ("by" in value or "values" in value)
    return BY_CONTEXT if has_its_keys or isinstance(value, ByContext) else PLAIN


def plain_or_mapping(value: Any) -> str:
    return MAPPING if isinstance(value, dict | BaseModel) else PLAIN


Names = Annotated[tuple[str, ...], BeforeValidator(listed)]
Duration = Annotated[timedelta, BeforeValidator(parse_duration), Field(ge=timedelta(0))]
Positive = Annotated[float, Field(gt=0)]
# For a new key: a history knows a calibration by its hash, which an unused key must not change.
STORED_IF_GIVEN = Field(exclude_if=lambda value: not value)


def exceeds(values: ArrayLike, limit: ArrayLike) -> NDArray[np.bool_]:
    """Say whether each value is above its limit. It is not if it is on the limit, or if either is NaN.

    They are compared in single precision. Its seven figures are all that a gauge resolves, so neither
    arithmetic nor a file's number type can push a value over its limit. For a lower limit, swap the two.
    """
    with np.errstate(over="ignore"):
        return np.asarray(np.asarray(values, dtype=np.float32) > np.asarray(limit, dtype=np.float32))


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )


class Limits(Section):
    lower: float | None = None
    upper: float | None = None

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.lower is not None and self.upper is not None and self.lower >= self.upper:
            raise ValueError(f"lower ({self.lower:g}) must be below upper ({self.upper:g})")
        return self


class ByContext(Section, Generic[T]):
    """A setting that differs by the value of one context column."""

    by: str
    values: dict[str, T]
    default: T | None = None
