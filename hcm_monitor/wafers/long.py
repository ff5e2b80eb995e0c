"""Tables with one row per site or per parameter: labelling their rows, then spreading them into columns."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.profile import Profile
from hcm_monitor.readers import names as sites
from hcm_monitor.readers.cells import fold_labels, without_sentinels
from hcm_monitor.readers.names import (
    ColumnRoles,
    per_wafer_name,
    varying_columns,
    varying_name,
    without_prefix,
)
from hcm_monitor.wafers.findings import Findings
from hcm_monitor.wafers.typed_cells import CellReader

# The varying columns that hold a parameter's value. No user's can clash: a folded name starts with no space.
NUMBER = "~ number"
TEXT = "~ text"
_NO_SITE = "(no site)"

MAX_SUGGESTED = 1000  # parameters per batch that are kept as suggestions for a mistyped name
GRID_PER_MM: int = 10**sites.DECIMALS
_MILLIMETRES = {"m": 1e3, "cm": 10.0, "mm": 1.0, "um": 1e-3, "µm": 1e-3, "μm": 1e-3, "nm": 1e-6}


def label_rows(
    profile: Profile, *, parameter: pl.Series | None, site: pl.Series | None, xy: Sequence[pl.Series]
) -> pl.DataFrame:
    """Each row's `label`, such as `left`, `x-70_y0` or `thk_left`, and its `x` and `y` on the grid."""
    parts = [pl.lit(part) for part in (parameter, site) if part is not None]
    x = y = pl.lit(None, pl.Int64)
    if xy and profile.long.sites:
        x, y = (_on_grid(axis, profile.long.sites.unit) for axis in xy)
        if site is None:
            parts += [pl.lit("x") + _in_millimetres(x), pl.lit("y") + _in_millimetres(y)]
    labelled = pl.select(label=pl.concat_str(parts, separator="_"), x=x, y=y)
    if parameter is None:
        return labelled
    return labelled.with_columns(pl.coalesce("label", parameter))  # a parameter of the whole wafer


def _on_grid(axis: pl.Series, unit: str) -> pl.Expr:
    millimetres = axis * _MILLIMETRES[unit]
    return pl.lit((millimetres * GRID_PER_MM).round().cast(pl.Int64, strict=False))


def _in_millimetres(on_grid: pl.Expr) -> pl.Expr:
    return (on_grid / GRID_PER_MM).round(1).cast(pl.String).str.strip_suffix(".0")


def site_columns(
    labelled: pl.DataFrame, readings: Mapping[str, pl.Series], read: CellReader
) -> dict[str, pl.Series]:
    """`thickness` at the site `left` will be the column `thickness_left`."""
    labels = labelled["label"]
    columns = {"label": fold_labels(labels)}
    for column, numbers in readings.items():
        names = {label: f"{column.strip()}_{label}" for label in labels.drop_nulls().unique()}
        _report_columns(labelled, names, read.findings)
        sentinels = _sentinels_by_label(names, column, read.roles)
        columns[varying_name(column)] = _without_sentinels_by_label(numbers, labels, sentinels)
    return columns


def parameter_columns(
    labelled: pl.DataFrame, cells: pl.Series, column: str, read: CellReader
) -> dict[str, pl.Series]:
    """Each parameter will be a column, of numbers or of text as the profile uses it."""
    labels = labelled["label"]
    parameters = labels.drop_nulls().unique().to_list()
    numeric = [name for name in parameters if read.roles.is_number(name, is_parameter=True)]
    textual = [name for name in parameters if name in read.roles.text]
    _report_columns(labelled, {name: name for name in numeric + textual}, read.findings)
    read.findings.seen_names.update(parameters[:MAX_SUGGESTED])

    numbers = read.numbers(_null_unless(labels.is_in(numeric), cells), column)
    text = read.categories(_null_unless(labels.is_in(textual), cells), column)
    sentinels = _sentinels_by_label({name: name for name in numeric}, "", read.roles)
    return {
        "label": fold_labels(labels),
        NUMBER: _without_sentinels_by_label(numbers, labels, sentinels),
        TEXT: text,
    }


def _null_unless(condition: pl.Series, cells: pl.Series) -> pl.Series:
    return pl.select(pl.when(condition).then(cells)).to_series()


def _report_columns(labelled: pl.DataFrame, names: Mapping[str, str], findings: Findings) -> None:
    """`names` gives the column that each label will be."""
    findings.add_available(names.values())
    positions = labelled.drop_nulls().group_by("label", "x", "y").len().sort("x", "y")
    for label, x, y, readings in positions.unique("label", keep="first").iter_rows():
        if label in names:
            point = (x / GRID_PER_MM, y / GRID_PER_MM)
            findings.add_site(names[label], point)
            findings.readings_at[point] += readings


def _sentinels_by_label(names: Mapping[str, str], column: str, roles: ColumnRoles) -> dict[str, list[float]]:
    """The profile may list them under the file's column, or under the one that a label will be."""
    return {label: roles.sentinels(name, column) for label, name in names.items()}


def _without_sentinels_by_label(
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


def used_labels(rows: pl.DataFrame, wanted: Collection[str]) -> list[str]:
    return sorted({column.label for column in spread_columns(rows) if column.name in wanted})


def at_known_sites(rows: pl.DataFrame, wanted: Collection[str], max_offset: float | None) -> pl.DataFrame:
    """Give a row that lies beside one of the wanted sites that site's label."""
    columns = {column.name: column for column in spread_columns(rows)}
    reach = sites.USUAL_MAX_OFFSET if max_offset is None else max_offset
    labels = {}
    for name, site in sites.nearest_sites(columns, wanted, reach).items():
        label = columns[name].label
        labels[label] = site.removeprefix(name.removesuffix(label))
    in_place = set(used_labels(rows, wanted))
    labels = {label: site for label, site in labels.items() if label not in in_place}
    return rows.with_columns(pl.col("label").replace(labels)) if labels else rows


def unread_columns(rows: pl.DataFrame, wanted: Collection[str]) -> list[tuple[str, str]]:
    """The names of those that `spread` leaves out though they may have values, each with one of its lots."""
    unread = []
    for source in varying_columns(rows.columns):
        # The values of a parameter that the profile lacks were never read.
        given = rows
        if source not in (NUMBER, TEXT):
            given = rows.drop_nulls(source).with_columns(pl.col("label").fill_null(_NO_SITE))
        first = given.select("label", "lot", "wafer", source).unique("label", keep="first")
        lots = dict(first.select("label", pl.coalesce("lot", "wafer")).iter_rows())
        columns = (column for column in spread_columns(first) if column.name not in wanted)
        unread += [(without_prefix(column.name), lots[column.label]) for column in columns]
    return unread


def columns_with_values(rows: pl.DataFrame) -> Iterator[str]:
    """The names of those that `spread` would not leave empty."""
    for source in varying_columns(rows.columns):
        filled = rows.select("label", source).drop_nulls()
        yield from (without_prefix(column.name) for column in spread_columns(filled))


def spread(readings: pl.DataFrame, wafers: int, wanted: Mapping[str, pl.DataType]) -> list[pl.Series]:
    """One column per site or parameter. `readings` has one row per label and `index` of a wafer."""
    padded = pl.concat([readings, readings.clear(1)], rechunk=True)
    null_row = readings.height
    labels = readings["label"].unique().sort()
    label_index = readings["label"].cast(pl.Enum(labels)).to_physical().to_numpy()
    wafer_index = readings["index"].to_numpy()

    row_of = np.full((len(labels), wafers), null_row)  # (labels, wafers)
    row_of[label_index, wafer_index] = np.arange(readings.height)
    rows_by_label = dict(zip(labels, row_of, strict=True))
    return [
        padded[column.source].gather(rows_by_label[column.label]).alias(column.name)
        for column in spread_columns(readings)
        if wanted.get(column.name) == padded[column.source].dtype
    ]


def spread_columns(rows: pl.DataFrame) -> Iterator[SpreadColumn]:
    labels = rows["label"].drop_nulls().unique().sort()
    for source in varying_columns(rows.columns):
        for label in labels:
            name = label if source in (NUMBER, TEXT) else f"{without_prefix(source)}_{label}"
            yield SpreadColumn(per_wafer_name(name), source, label)
