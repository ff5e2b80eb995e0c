"""The open lots and the log as CSV. polars would take longer to import than `lots` may."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import fields
from datetime import datetime
from pathlib import Path

from hcm_monitor.disposition.records import LogEntry, OpenLot
from hcm_monitor.storage.atomic import write_text
from hcm_monitor.wording import FORMULA_START


def write_sheet(path: Path, row_type: type[OpenLot | LogEntry], rows: Sequence[OpenLot | LogEntry]) -> None:
    """In one step, so that an MES never reads half a list."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(field.name for field in fields(row_type))
    writer.writerows(map(_cell, vars(row).values()) for row in rows)
    write_text(path, "\ufeff" + text.getvalue())


def _cell(value: object) -> str:
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M:%S}"
    text = "; ".join(value) if isinstance(value, list) else "" if value is None else str(value)
    return f"'{text}" if re.match(FORMULA_START, text) else text
