"""Rows of a text file or sheet that are not data: blanks, units, totals, notes and repeated headers."""

from collections import Counter
from collections.abc import Mapping, Sequence

import polars as pl

from hcm_monitor.logs.cells.labels import as_text
from hcm_monitor.logs.cells.numbers import NO_READING

_TOTAL = (
    r"(?i)^(((grand|sub) ?)?totals?|sum|summe|gesamt|mean|average|avg|median|min|max|std\.? ?(dev)?"
    r"|stdev|count|합계|총계|평균|合計|合计|平均):?$|^\S+ total$"
)


def data_rows(
    cells: Mapping[str, pl.Series], ids: Sequence[str], numbers: Sequence[str], top: bool
) -> tuple[pl.Series, Counter[str]]:
    """Which rows to keep, and why the others go. `cells` starts with the file's first column."""
    first, *rest = cells
    ids = ids or [first]
    text = {name: as_text(cells[name], name) for name in {first, *ids}}
    no_id = pl.DataFrame({str(at): text[name].is_null() for at, name in enumerate(ids)}).sum_horizontal() > 0
    alone = pl.repeat(True, len(no_id), eager=True)
    for name in sorted(rest, key=lambda name: name not in ids):
        if alone.any():
            alone &= as_text(cells[name], name).is_null()
    total = text[first].str.contains(_TOTAL) & no_id
    for name in ids:
        total |= text[name].str.contains(_TOTAL) & (no_id | (len(set(ids)) == 1))
    sentence = text[first].str.contains(r"\s") & (alone | no_id & ~_has_number(cells, numbers, no_id))
    rule = text[first].str.contains(r"^([-=_:+ ]{3,}|```\w*)$")
    reasons = {
        "blank row": alone & text[first].is_null(),
        "repeated header": text[ids[-1]].str.to_lowercase() == ids[-1].strip().lower(),
        "totals row": total,
        "comment or footer": sentence | rule | text[first].str.contains(r"^(#|//)") & (alone | no_id),
        "units row": (pl.int_range(len(alone), eager=True) == 0) & (top and _is_units(cells, ids, numbers)),
    }
    keep, counts = pl.repeat(True, len(alone), eager=True), Counter[str]()
    for reason, mask in reasons.items():
        counts[reason] = int((keep & mask.fill_null(False)).sum())
        keep &= ~mask.fill_null(False)
    return keep, +counts


def _has_number(cells: Mapping[str, pl.Series], numbers: Sequence[str], where: pl.Series) -> pl.Series:
    found = pl.repeat(False, len(where), eager=True)
    for name in numbers if where.any() else ():
        found |= (
            cells[name].cast(pl.String).str.contains(r"^\s*[-+]?[\d.,]+([eE][-+]?\d+)?\s*$").fill_null(False)
        )
    return found


def _is_units(cells: Mapping[str, pl.Series], ids: Sequence[str], numbers: Sequence[str]) -> bool:
    """Words but no number under the numeric headers, and nothing like an id."""
    row = pl.Series([str(cells[name][0] or "").strip() for name in numbers], dtype=pl.String)
    id_text = "".join(str(cells[name][0] or "") for name in ids).strip(" -")
    numeric = row.str.contains(r"^[-+<>]?[\d.,]+([eE][-+]?\d+)?$").any()
    if numeric or any(character.isdigit() for character in id_text):
        return False
    return (row != "").any() if not id_text else not row.str.contains(NO_READING).all()
