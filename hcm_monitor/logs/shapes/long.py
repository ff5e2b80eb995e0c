"""Tables with one row per site or per parameter: naming their rows, then spreading them into columns."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.logs.cells.labels import folded
from hcm_monitor.logs.cells.numbers import without_sentinels
from hcm_monitor.logs.findings import Findings
from hcm_monitor.logs.names import slot, varying
from hcm_monitor.logs.shapes.layout import Wanted

NUMBER, TEXT = "~ number", "~ text"  # a parameter's value; no folded name starts with a space
_MILLIMETRES = {"m": 1e3, "cm": 10.0, "mm": 1.0, "nm": 1e-6}  # the rest are spellings of µm


@dataclass(frozen=True)
class Keys:
    """The columns that say what a row is a reading of."""

    parameter: pl.Series | None
    site: pl.Series | None
    xy: tuple[pl.Series, ...]


def site_rows(
    keys: Keys, values: Mapping[str, pl.Series], wanted: Wanted, found: Findings
) -> dict[str, pl.Series]:
    """`thickness` at the site `left` will be the column `thickness_left`."""
    rows = _labelled(keys, wanted)
    columns = {"label": folded(rows["label"])}
    for column, numbers in values.items():
        names = {label: f"{column.strip()}_{label}" for label in rows["label"].drop_nulls().unique()}
        _offer(rows, names, found)
        columns[varying(column)] = _cleaned(numbers, rows["label"], names, column, wanted)
    return columns


def parameter_rows(
    keys: Keys,
    cells: pl.Series,
    to_numbers: Callable[[pl.Series], pl.Series],
    to_text: Callable[[pl.Series], pl.Series],
    wanted: Wanted,
    found: Findings,
) -> dict[str, pl.Series]:
    """Each parameter will be a column, of numbers or of text as the profile uses it."""
    rows = _labelled(keys, wanted)
    labels = rows["label"]
    every = labels.drop_nulls().unique().to_list()
    numeric = {name: name for name in every if wanted.is_number(name)}
    textual = [name for name in every if name in wanted.text]
    _offer(rows, numeric | {name: name for name in textual}, found)
    found.others.update(every[:1000])
    numbers = to_numbers(_only(cells, labels.is_in(list(numeric))))
    return {
        "label": folded(labels),
        NUMBER: _cleaned(numbers, labels, numeric, "", wanted),
        TEXT: to_text(_only(cells, labels.is_in(textual))),
    }


def _only(cells: pl.Series, where: pl.Series) -> pl.Series:
    return pl.select(pl.when(where).then(cells)).to_series()


def _labelled(keys: Keys, wanted: Wanted) -> pl.DataFrame:
    """Each row's label, and its x and y in mm. Sites within 0.05 mm of the same spot are one site."""
    sites = wanted.profile.long.sites
    scale = _MILLIMETRES.get(sites.unit, 1e-3) if sites else 1.0
    tenths = [(axis * scale * 10).round().cast(pl.Int64, strict=False) for axis in keys.xy]
    parts = [pl.lit(part) for part in (keys.parameter, keys.site) if part is not None]
    if tenths and keys.site is None:
        parts += [
            pl.lit(name) + pl.lit(axis / 10).round(1).cast(pl.String).str.strip_suffix(".0")
            for name, axis in zip("xy", tenths, strict=True)
        ]
    x, y = tenths or (pl.lit(None, pl.Int64),) * 2
    rows = pl.select(label=pl.concat_str(parts, separator="_"), x=x, y=y)
    if keys.parameter is None:
        return rows
    return rows.with_columns(pl.coalesce("label", keys.parameter))  # a parameter of the whole wafer


def _offer(rows: pl.DataFrame, names: Mapping[str, str], found: Findings) -> None:
    found.offer(names.values())
    for label, x, y in rows.drop_nulls().unique().sort("x", "y").unique("label", keep="first").iter_rows():
        if label in names:
            found.locate(names[label], (x / 10, y / 10))


def _cleaned(
    numbers: pl.Series, labels: pl.Series, names: Mapping[str, str], column: str, wanted: Wanted
) -> pl.Series:
    by_sentinels: dict[tuple[float, ...], list[str]] = {}
    for label, name in names.items():
        by_sentinels.setdefault(tuple(wanted.sentinels(name, column)), []).append(label)
    for sentinels, group in by_sentinels.items():
        numbers = without_sentinels(numbers, sentinels).zip_with(
            labels.is_in(group).fill_null(False), numbers
        )
    return numbers


def used_labels(rows: pl.DataFrame, slots: Collection[str]) -> list[str]:
    return sorted({label for _, label, name in _readings(rows) if name in slots})


def spread(readings: pl.DataFrame, wafers: int, slots: Mapping[str, pl.DataType]) -> list[pl.Series]:
    """One column per site or parameter. `readings` has one row per label and `index` of a wafer."""
    labels = readings["label"].unique().sort()
    where = np.full((len(labels), wafers), readings.height)  # the row past the end is null
    at_label = readings["label"].cast(pl.Enum(labels)).to_physical().to_numpy()
    where[at_label, readings["index"].to_numpy()] = np.arange(readings.height)
    places = dict(zip(labels, where, strict=True))
    padded = pl.concat([readings, readings.clear(1)], rechunk=True)
    return [
        padded[column].gather(places[label]).alias(name)
        for column, label, name in _readings(readings)
        if slots.get(name) == padded[column].dtype
    ]


def _readings(rows: pl.DataFrame) -> Iterator[tuple[str, str, str]]:
    """A column of the rows, a label, and the slot that their readings go to."""
    labels = rows["label"].drop_nulls().unique().sort()
    for column in (name for name in rows.columns if name.startswith("~")):
        for label in labels:
            yield column, label, slot(label if column in (NUMBER, TEXT) else f"{column[1:]}_{label}")
