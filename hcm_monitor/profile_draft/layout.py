"""Whether a sampled table has a row for each wafer (wide), each site or parameter (long) or each moment."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from hcm_monitor.profile import fold
from hcm_monitor.profile.schema import MILLIMETRES
from hcm_monitor.profile_draft import vocabulary
from hcm_monitor.profile_draft.column_types import Sample
from hcm_monitor.readers.cells import NumberReader, without_sentinels
from hcm_monitor.readers.names import Selection
from hcm_monitor.stats import Floats
from hcm_monitor.wafers.geometry import is_off_centre
from hcm_monitor.wafers.layout import LayoutKind
from hcm_monitor.wafers.rows import ROW_NUMBER

MAX_STEPS = 30  # a column with more values is more likely a counter
MAX_SITES = 999  # likewise
MIN_SCAN_POINTS = 250  # per wafer; with so many, nearly every wafer lacks one
MIN_TRACE_ROWS = 5  # per wafer; fewer are more likely passes through the tool
MIN_EVENT_ROWS = 2.5  # likewise, if one wafer's rows end before the next one's begin
MANY_ROWS = 1.5  # per wafer or site; fewer are more likely rework and re-measurement
VARIES_IN_ONE_OF = 20  # wafers; a column that changes within fewer counts as one value per wafer

MAX_MILLIMETRES = 1000  # no wafer is so large, so larger coordinates are in µm
MIN_REACH = 15  # mm; a 300 mm wafer's sites lie within it if they are in cm or inches
MAX_REACH = 226  # a 450 mm wafer's edge
MAX_DIE_INDEX = 45  # whole numbers in steps of 1 that reach further are a scan in mm


@dataclass(frozen=True)
class Ids:
    """The columns that identify a lot and a wafer."""

    lot: str | None
    wafer: tuple[str, ...]
    note: str | None = None  # why the columns' names did not settle it
    question: str | None = None  # for the user, if these ids merge wafers and there are no better ones
    asked_of: Sample | None = None


@dataclass(frozen=True)
class LayoutColumns:
    """The columns that make a table a trace or a long one. A wide table has none."""

    clock: str | None = None
    step: str | None = None
    x: str | None = None  # with y, or neither
    y: str | None = None
    site: str | None = None
    parameter: str | None = None  # with value, or neither
    value: str | None = None

    def names(self) -> list[str]:
        return [name for name in astuple(self) if name is not None]


@dataclass(frozen=True)
class Table:
    """A sample and its layout."""

    sample: Sample
    id_columns: list[str]  # as this sample spells them
    kind: LayoutKind = "wide"
    layout: LayoutColumns = LayoutColumns()
    varying: tuple[str, ...] = ()  # the columns that differ within a wafer, if most wafers have several rows

    def describe(self) -> str:
        layout = self.layout
        if self.kind == "trace":
            return f"sensor traces by {layout.step}" if layout.step else "sensor traces"
        if self.kind == "batch":
            return f"one row per {' and '.join(self.id_columns)}"
        if self.is_scan:
            return "full scans"
        has_sites = layout.site or layout.x
        if layout.parameter:
            return "one row per parameter and site" if has_sites else "one row per parameter"
        return "one row per site" if has_sites else "one row per wafer"

    @cached_property
    def is_scan(self) -> bool:
        x = self.layout.x
        y = self.layout.y
        if not (x and y) or self.layout.parameter:
            return False
        positions = self.sample.count_distinct(*self.id_columns, x, y)
        if positions < MIN_SCAN_POINTS * self.sample.count_distinct(*self.id_columns):
            return False
        points = pl.DataFrame([self.sample.numbers[x], self.sample.numbers[y]]).drop_nulls().to_numpy()
        are_dies = np.abs(points).max() < MAX_DIE_INDEX and (points % 1 == 0).all()
        is_a_line = np.linalg.matrix_rank(points - points[0]) < points.shape[1]
        return not (are_dies or is_a_line)

    @cached_property
    def readings(self) -> dict[str, pl.Series]:
        """The numbers other than ids."""
        return {name: column for name, column in self.numbers.items() if name not in self.id_columns}

    @cached_property
    def numbers(self) -> dict[str, pl.Series]:
        """The numbers by column, or by parameter if the table has a row for each."""
        sample = self.sample
        if not (self.layout.parameter and self.layout.value):
            taken = self.layout.names()
            return {name: column for name, column in sample.numbers.items() if name not in taken}
        reader = NumberReader(sample.settings.get("decimal", "."), text_file=sample.text_file)
        readings = {}
        for name in self.parameters():
            cells = sample.cells[self.layout.value].filter(sample.labels(self.layout.parameter) == name)
            parsed = reader.read_one(cells, name)
            if parsed.values.count() >= len(parsed.unreadable):
                readings[name] = without_sentinels(parsed.values)
        return readings

    def parameters(self) -> list[str]:
        if not self.layout.parameter:
            return []
        return self.sample.labels(self.layout.parameter).drop_nulls().unique(maintain_order=True).to_list()

    def has_repeats(self) -> bool:
        """Tell whether most sites or parameters of a long table are read several times."""
        places = [name for name in self.layout.names() if name != self.layout.value]
        return len(self.sample) > MANY_ROWS * self.sample.count_distinct(*self.id_columns, *places)

    def is_signal(self, name: str) -> bool:
        return self.kind == "trace" and name in self.varying

    def is_per_site(self, name: str) -> bool:
        if not self.layout.parameter:
            return self.kind == "long" and name in self.varying
        rows = self.sample.labels(self.layout.parameter) == name
        site = self.layout.site or self.layout.x
        return site is not None and self.sample.labels(site).filter(rows).count() > 0

    def name_in_profile(self, name: str) -> str:
        """Spell a reading as the profile would for a target."""
        if self.is_signal(name):
            return f"{name}_mean"
        return f"{name}_*" if self.is_per_site(name) else name


def find_table(sample: Sample, ids: Ids, targets: Selection | None = None) -> Table:
    """Work out a sample's layout from how many rows a wafer has, and from the columns' names.

    Only with `targets` can a few events for each wafer be told from repeated measurements.
    """
    id_names = {fold(name) for name in (ids.lot, *ids.wafer) if name}
    wide = Table(sample, id_columns=[name for name in sample.cells if fold(name) in id_names])
    if ROW_NUMBER in ids.wafer:
        return wide
    wafers = sample.count_distinct(*wide.id_columns)
    if len(sample) < MANY_ROWS * wafers:
        return wide
    varying = _varying_columns(sample, wide.id_columns)
    if long := find_long_columns(sample):
        return replace(wide, kind="long", layout=long, varying=varying)

    varying_time = next((name for name in sample.times if name in varying), None)
    clock = varying_time or vocabulary.CLOCK.best_in(varying)
    wide = replace(wide, varying=varying)
    if clock is None or not (len(sample) >= MIN_TRACE_ROWS * wafers or _has_events(wide, clock, targets)):
        return wide
    steps = (name for name in vocabulary.STEP.all_in(varying) if sample.count_distinct(name) <= MAX_STEPS)
    layout = LayoutColumns(clock=clock, step=next(steps, None))
    return replace(wide, kind="trace", layout=layout, varying=varying)


def _has_events(table: Table, clock: str, targets: Selection | None) -> bool:
    """Tell whether each wafer has a row for each pulse or pass. Rework comes after other wafers."""
    sample = table.sample
    if targets is None or any(name in targets for name in table.varying):
        return False
    wafers = row_keys(sample, table.id_columns)
    if clock in sample.times:
        wafers = wafers.gather(sample.times[clock].arg_sort())
    has_signal = any(name in table.varying and name != clock for name in table.readings)
    return has_signal and len(sample) >= MIN_EVENT_ROWS * wafers.rle_id().n_unique()


def find_long_columns(sample: Sample) -> LayoutColumns | None:
    """Find the columns that are named like a site, a coordinate or a parameter, if there are any."""
    x = vocabulary.X.best_in(list(sample.numbers))
    y = vocabulary.Y.best_in(list(sample.numbers))
    if not (x and y):
        x = y = None
    site = vocabulary.SITE.best_in(sample.names())
    if site and sample.count_distinct(site) > MAX_SITES:
        site = None
    parameter = vocabulary.PARAMETER.best_in(sample.text)
    value = vocabulary.VALUE.best_in(sample.names())
    if not (parameter and value):
        parameter = value = None
    if not (x or site or parameter):
        return None
    return LayoutColumns(x=x, y=y, site=site, parameter=parameter, value=value)


def length_unit(column: str, reach: float) -> str:
    """Take the unit of coordinates from their column's name, or else from the largest of them."""
    unit = vocabulary.unit_in(column).lower()
    return unit if unit in MILLIMETRES else "µm" if reach > MAX_MILLIMETRES else "mm"


def doubt_about_coordinates(points: Floats) -> str | None:
    """Say why points, (n, 2), seem not to be in mm from the wafer's centre. None if they do."""
    reach = np.hypot(*points.T).max(initial=0)
    if reach == 0:
        return None
    (left, bottom), (right, top) = points.min(axis=0), points.max(axis=0)
    extent = f"x runs from {left:g} to {right:g} and y from {bottom:g} to {top:g}"
    if reach < MAX_DIE_INDEX and (points % 1 == 0).all():
        has_neighbours = any((np.diff(np.unique(axis)) == 1).any() for axis in points.T)
        if has_neighbours or reach < MIN_REACH or is_off_centre(points):
            return f"{extent} in whole numbers, which look like die indices"
    if is_off_centre(points):
        return f"{extent}, so the origin is not the wafer's centre"
    if not MIN_REACH <= reach <= MAX_REACH:
        return f"{extent}, which in mm is too {'small' if reach < MIN_REACH else 'large'} for a wafer"
    return None


def _varying_columns(sample: Sample, id_columns: list[str]) -> tuple[str, ...]:
    # Columns go by position here, since polars reads a name like ^P$ as a pattern.
    names = [name for name in sample.names() if name not in id_columns]
    others = {str(position): sample.cells[name] for position, name in enumerate(names)}
    rows = pl.DataFrame(others | {"wafer": row_keys(sample, id_columns)})
    changes = rows.group_by("wafer").agg(pl.all().drop_nulls().n_unique() > 1)
    least = changes.height / VARIES_IN_ONE_OF
    return tuple(name for position, name in enumerate(names) if changes[str(position)].sum() > least)


def row_keys(sample: Sample, names: Sequence[str]) -> pl.Series:
    """Give each row a number that stands for its values in these columns."""
    labels = {str(position): sample.labels(name) for position, name in enumerate(names)}
    return pl.DataFrame(labels).hash_rows() if labels else pl.zeros(len(sample), pl.UInt64, eager=True)


def whole_number_columns(sample: Sample) -> list[str]:
    """List the columns that may be numbered categories, such as chambers 1, 2 and 3."""
    return [name for name, column in sample.numbers.items() if (column % 1 == 0).all()]
