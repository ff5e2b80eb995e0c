"""Tables with one row per site or per parameter: label their rows, and later spread them into columns."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.profile.schema import MILLIMETRES
from hcm_monitor.readers.cells import fold_labels, without_sentinels
from hcm_monitor.readers.names import (
    DECIMALS,
    USUAL_MAX_OFFSET,
    nearest_sites,
    per_wafer_name,
    varying_columns,
    varying_name,
    without_prefix,
)
from hcm_monitor.readers.stray_rows import Cells
from hcm_monitor.wafers.layout import Layout
from hcm_monitor.wafers.typed_cells import CellReader

# The varying columns that hold a parameter's value. No user's can clash: a folded name starts with no space.
NUMBER = "~ number"
TEXT = "~ text"
_NO_SITE = "(no site)"
_MOST_SUGGESTED = 1000  # parameters per batch that are kept as suggestions for a mistyped name
_GRID_PER_MM: int = 10**DECIMALS


def typed_columns(layout: Layout, cells: Cells, numbers: Cells, read: CellReader) -> dict[str, pl.Series]:
    """Give a batch's `label` and varying columns, and report the columns that they will be spread into.

    `thickness` at the site `left` will be the column `thickness_left`. A parameter will be a column of its
    own name, of numbers or of text as the profile uses it.
    """
    labelled = _labelled(layout, cells, numbers, read)
    labels = labelled["label"]
    distinct = labels.drop_nulls().unique().to_list()
    roles = read.roles
    columns = {"label": fold_labels(labels)}
    for column in layout.varying:
        names = {label: f"{column.strip()}_{label}" for label in distinct}
        _report_columns(labelled, names, read)
        sentinels = {label: roles.sentinels(name, column) for label, name in names.items()}
        columns[varying_name(column)] = _without_sentinels(numbers[column], labels, sentinels)
    if layout.value:
        numeric = [name for name in distinct if roles.is_number(name, is_parameter=True)]
        textual = [name for name in distinct if name in roles.text]
        _report_columns(labelled, {name: name for name in numeric + textual}, read)
        read.findings.seen_names.update(distinct[:_MOST_SUGGESTED])
        values = pl.select(
            numeric=pl.when(labels.is_in(numeric)).then(cells[layout.value]),
            textual=pl.when(labels.is_in(textual)).then(cells[layout.value]),
        )
        sentinels = {name: roles.sentinels(name, "") for name in numeric}
        columns[NUMBER] = _without_sentinels(read.numbers(values["numeric"], layout.value), labels, sentinels)
        columns[TEXT] = read.categories(values["textual"], layout.value)
    return columns


def _labelled(layout: Layout, cells: Cells, numbers: Cells, read: CellReader) -> pl.DataFrame:
    """Give each row's `label`, such as `left`, `x-70_y0` or `thk_left`, and its `x` and `y` on the grid."""
    profile = read.roles.profile
    parts = []
    if layout.parameter:
        parameter = read.labels(cells[layout.parameter], layout.parameter)
        if profile.aliases:
            own_names = {name: read.roles.own_name(name) for name in parameter.drop_nulls().unique()}
            parameter = parameter.replace(own_names)
        parts.append(pl.lit(parameter))
    if layout.site:
        parts.append(pl.lit(read.labels(cells[layout.site], layout.site)))
    x = y = pl.lit(None, pl.Int64)
    if layout.xy and profile.long.sites:
        x, y = (_on_grid(without_sentinels(numbers[name]), profile.long.sites.unit) for name in layout.xy)
        if not layout.site:
            parts += [pl.lit("x") + _in_millimetres(x), pl.lit("y") + _in_millimetres(y)]
    label = pl.concat_str(parts, separator="_")
    if layout.parameter:
        label = pl.coalesce(label, parts[0])  # a row with no site has a parameter of the whole wafer
    return pl.select(label=label, x=x, y=y)


def _on_grid(axis: pl.Series, unit: str) -> pl.Expr:
    millimetres = axis * MILLIMETRES[unit]
    return pl.lit((millimetres * _GRID_PER_MM).round().cast(pl.Int64, strict=False))


def _in_millimetres(on_grid: pl.Expr) -> pl.Expr:
    return (on_grid / _GRID_PER_MM).round(1).cast(pl.String).str.strip_suffix(".0")


def _report_columns(labelled: pl.DataFrame, names: Mapping[str, str], read: CellReader) -> None:
    """Report the column that each label will be, as given by `names`, and where its site lies."""
    read.findings.add_available(names.values())
    positions = labelled.drop_nulls().group_by("label", "x", "y").len().sort("x", "y")
    for label, x, y, readings in positions.unique("label", keep="first").iter_rows():
        if label in names:
            point = (x / _GRID_PER_MM, y / _GRID_PER_MM)
            read.findings.add_site(names[label], point)
            read.findings.readings_at[point] += readings


def _without_sentinels(
    numbers: pl.Series, labels: pl.Series, sentinels: Mapping[str, list[float]]
) -> pl.Series:
    sharing = defaultdict(list)  # labels with the same sentinels take one pass
    for label, values in sentinels.items():
        sharing[tuple(values)].append(label)
    for shared, group in sharing.items():
        in_group = labels.is_in(group).fill_null(False)
        numbers = without_sentinels(numbers, shared).zip_with(in_group, numbers)
    return numbers


@dataclass(frozen=True)
class SpreadColumn:
    """The column `name` holds the readings in `source` of the rows with `label`."""

    name: str
    source: str
    label: str


def spread_columns(rows: pl.DataFrame) -> Iterator[SpreadColumn]:
    """List the columns that these rows can be spread into."""
    labels = rows["label"].drop_nulls().unique().sort()
    for source in varying_columns(rows.columns):
        for label in labels:
            name = label if source in (NUMBER, TEXT) else f"{without_prefix(source)}_{label}"
            yield SpreadColumn(per_wafer_name(name), source, label)


def spread(readings: pl.DataFrame, wafers: int, wanted: Mapping[str, pl.DataType]) -> dict[str, pl.Series]:
    """Make a column of each site or parameter. `readings` has one row per label and `index` of a wafer."""
    padded = pl.concat([readings, readings.clear(1)], rechunk=True)
    null_row = readings.height
    labels = readings["label"].unique().sort()
    label_index = readings["label"].cast(pl.Enum(labels)).to_physical().to_numpy()
    row_of = np.full((len(labels), wafers), null_row)
    row_of[label_index, readings["index"].to_numpy()] = np.arange(readings.height)
    rows_by_label = dict(zip(labels, row_of, strict=True))
    return {
        column.name: padded[column.source].gather(rows_by_label[column.label])
        for column in spread_columns(readings)
        if wanted.get(column.name) == padded[column.source].dtype
    }


def used_labels(rows: pl.DataFrame, wanted: Collection[str]) -> list[str]:
    return sorted({column.label for column in spread_columns(rows) if column.name in wanted})


def at_known_sites(rows: pl.DataFrame, wanted: Collection[str], max_offset: float | None) -> pl.DataFrame:
    """Give a row that lies beside one of the wanted sites that site's label."""
    label_of = {column.name: column.label for column in spread_columns(rows)}
    in_place = set(used_labels(rows, wanted))
    reach = USUAL_MAX_OFFSET if max_offset is None else max_offset
    moved = {}
    for name, site in nearest_sites(label_of, wanted, reach).items():
        label = label_of[name]
        if label not in in_place:
            moved[label] = site.removeprefix(name.removesuffix(label))
    return rows.with_columns(pl.col("label").replace(moved)) if moved else rows


def unread_columns(rows: pl.DataFrame, wanted: Collection[str]) -> dict[str, str]:
    """Name the columns that `spread` leaves out though they may have values, each with one of its lots."""
    unread = {}
    for source in varying_columns(rows.columns):
        given = rows  # the values of a parameter that the profile lacks were never read, so any may have one
        if source not in (NUMBER, TEXT):
            given = rows.drop_nulls(source).with_columns(pl.col("label").fill_null(_NO_SITE))
        first = given.select("label", "lot", "wafer", source).unique("label", keep="first")
        lots = dict(first.select("label", pl.coalesce("lot", "wafer")).iter_rows())
        for column in spread_columns(first):
            if column.name not in wanted:
                unread[without_prefix(column.name)] = lots[column.label]
    return unread


def columns_with_values(rows: pl.DataFrame) -> Iterator[str]:
    """Name the columns that `spread` would not leave empty."""
    for source in varying_columns(rows.columns):
        filled = rows.select("label", source).drop_nulls()
        yield from (without_prefix(column.name) for column in spread_columns(filled))
