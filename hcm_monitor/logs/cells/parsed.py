"""What comes of reading a column's cells as numbers or as times."""

from dataclasses import dataclass

import polars as pl

# Such as #DIV/0!, #SPILL! or #WERT!, in any language; and ####, from a column that was too narrow.
SPREADSHEET_ERROR = r"#[^\s#]+[!?]|#(n/?[adv]|getting_data)|##+|err:\d{3}"
# How tools, spreadsheets and people write that there is no reading. Such a cell is missing, not unreadable.
NO_READING = (
    r"(?i)^(|n\.?/?a\.?|<na>|-?nan|nat|null|none|nil|missing|no data|\\n|[-–—?.]+|[+-]?inf(inity)?"
    rf"|{SPREADSHEET_ERROR}|-?1\.#(inf|ind|qnan)0*)$"
)
# What a historian or an OPC server writes in place of a reading. Such a cell is missing too, but is counted.
STATUS = (
    r"(?i)^[\[(]-\d+[\])] ?\p{L}|^-\d+:? \p{L}+ \p{L}+ \p{L}|^0x[48][0-9a-f]{7}$|^e(rr)?[ -]?\d+$"
    r"|^(bad|uncertain|err|invalid|shutdown|configure|pt created|scan off|intf shut|arc off-line)"
    r"|no (good )?(data|sample|result)|time ?out|(comm|calc|i/o|sensor) (fail|err|fault)"
    r"|(over|under|out of) ?(range|serv)|not connect"
)


@dataclass(frozen=True)
class Parsed:
    values: pl.Series  # one per cell; null where it is empty or unreadable
    unreadable: pl.Series  # only the cells that hold something else, as text
