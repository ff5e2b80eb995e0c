"""Whether a sampled table is wide, long or a trace."""

from dataclasses import astuple, dataclass

import polars as pl

from hcm_monitor.profile import fold
from hcm_monitor.profile_draft import vocabulary
from hcm_monitor.profile_draft.column_types import Sample
from hcm_monitor.readers.cells import NumberReader, without_sentinels
from hcm_monitor.wafers.layout import LayoutKind
from hcm_monitor.wafers.rows import ROW_NUMBER

MAX_STEPS = 30  # a column with more values is more likely a counter
MAX_SITES = 999  # likewise
MIN_TRACE_ROWS = 5  # per wafer; fewer are more likely passes through the tool
MANY_ROWS = 1.5  # per wafer or site; fewer are more likely rework and re-measurement
VARIES_IN_ONE_OF = 20  # wafers; a column that changes within fewer counts as one value per wafer


@dataclass(frozen=True)
class Ids:
    lot: str | None
    wafer: tuple[str, ...]

    def columns_in(self, sample: Sample) -> list[str]:
        """The id columns that the sample has, as it spells them."""
        ids = {fold(name) for name in (self.lot, *self.wafer) if name}
        return [name for name in sample.cells if fold(name) in ids]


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
    sample: Sample
    kind: LayoutKind
    layout: LayoutColumns = LayoutColumns()
    varying: tuple[str, ...] = ()  # the columns that differ within a wafer
    repeated: bool = False  # most sites are read several times

    def describe(self) -> str:
        layout = self.layout
        if self.kind == "trace":
            return f"sensor traces by {layout.step}" if layout.step else "sensor traces"
        row_is = []
        if layout.parameter:
            row_is.append("parameter")
        if layout.site or layout.x:
            row_is.append("site")
        return f"one row per {' and '.join(row_is) or 'wafer'}"

    def readings(self) -> dict[str, pl.Series]:
        """The numbers by column, or by parameter if the table has a row for each."""
        sample = self.sample
        if not (self.layout.parameter and self.layout.value):
            taken = self.layout.names()
            return {name: column for name, column in sample.numbers.items() if name not in taken}
        parameters = sample.labels(self.layout.parameter)
        values = sample.cells[self.layout.value]
        reader = NumberReader(sample.settings.get("decimal", "."), text_file=sample.text_file)
        readings = {}
        for name in parameters.drop_nulls().unique(maintain_order=True):
            parsed = reader.read_one(values.filter(parameters == name), name)
            if parsed.values.count() >= len(parsed.unreadable):
                readings[name] = without_sentinels(parsed.values)
        return readings

    def text_parameters(self) -> list[str]:
        if not self.layout.parameter:
            return []
        readings = self.readings()
        parameters = self.sample.labels(self.layout.parameter).drop_nulls().unique(maintain_order=True)
        return [name for name in parameters if name not in readings]

    def is_signal(self, name: str) -> bool:
        return self.kind == "trace" and name in self.varying

    def is_per_site(self, name: str) -> bool:
        if not self.layout.parameter:
            return self.kind == "long" and name in self.varying
        rows = self.sample.labels(self.layout.parameter) == name
        site = self.layout.site or self.layout.x
        return site is not None and self.sample.labels(site).filter(rows).count() > 0

    def name_in_profile(self, name: str) -> str:
        """How the profile would refer to a reading as a target."""
        if self.is_signal(name):
            return f"{name}_mean"
        return f"{name}_*" if self.is_per_site(name) else name


def find_table(sample: Sample, ids: Ids) -> Table:
    wide = Table(sample, "wide")
    if ROW_NUMBER in ids.wafer:
        return wide
    id_columns = ids.columns_in(sample)
    wafers = sample.count_distinct(*id_columns)
    if len(sample) < MANY_ROWS * wafers:
        return wide
    varying = _varying_columns(sample, id_columns)

    if long := find_long_columns(sample):
        labels = [name for name in (long.x, long.y, long.site, long.parameter) if name]
        readings = sample.count_distinct(*id_columns, *labels)
        repeated = len(sample) > MANY_ROWS * readings
        return Table(sample, "long", layout=long, varying=varying, repeated=repeated)

    varying_time = next((name for name in sample.times if name in varying), None)
    clock = varying_time or vocabulary.CLOCK.best_in(varying)
    if clock is None or len(sample) < MIN_TRACE_ROWS * wafers:
        return wide
    steps = (name for name in vocabulary.STEP.all_in(varying) if sample.count_distinct(name) <= MAX_STEPS)
    layout = LayoutColumns(clock=clock, step=next(steps, None))
    return Table(sample, "trace", layout=layout, varying=varying)


def find_long_columns(sample: Sample) -> LayoutColumns | None:
    """None if no column is named like a site, a coordinate or a parameter."""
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


def _varying_columns(sample: Sample, id_columns: list[str]) -> tuple[str, ...]:
    # Columns go by position here, since polars reads a name like ^P$ as a pattern.
    names = [name for name in sample.names() if name not in id_columns]
    ids = {f"id{position}": sample.labels(name) for position, name in enumerate(id_columns)}
    others = {str(position): sample.cells[name] for position, name in enumerate(names)}
    changes = pl.DataFrame(ids | others).group_by(list(ids)).agg(pl.all().drop_nulls().n_unique() > 1)
    least = changes.height / VARIES_IN_ONE_OF
    return tuple(name for position, name in enumerate(names) if changes[str(position)].sum() > least)
