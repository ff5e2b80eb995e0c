"""What comes of reading a column's cells as numbers or as times."""

from dataclasses import dataclass

import polars as pl

# How tools, spreadsheets and people write that there is no reading. Such a cell is missing, not unreadable.
NO_READING = (
    r"(?i)^(|n\.?/?a\.?|#n/?a|<na>|-?nan|nat|null|none|nil|missing|no data|\\n|[-–—?.]+|[+-]?inf(inity)?"
    r"|#(div/0!|value!|ref!|name\?|num!|null!))$"
)


@dataclass(frozen=True)
class Parsed:
    values: pl.Series  # one per cell; null where it is empty or unreadable
    unreadable: pl.Series  # only the cells that hold something else, as text
