"""Which columns identify a wafer, and whether a table is wide, long or a trace."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from hcm_monitor.drafting import vocabulary as v
from hcm_monitor.drafting.sampling import Sample
from hcm_monitor.logs.shapes.layout import Kind
from hcm_monitor.logs.shapes.rows import FILE_NAME, ROW_NUMBER
from hcm_monitor.profile import fold

MAX_CONTEXT = 50  # values; more are more likely ids than tools or products
MAX_STEPS = 30
MIN_TRACE_ROWS = 5  # per wafer; fewer are more likely passes through the tool
MIN_LOTS = 10  # before a column that is not called a lot is taken for one


@dataclass(frozen=True)
class Ids:
    lot: str | None
    wafer: tuple[str, ...]

    def key(self, sample: Sample) -> list[str]:
        """The id columns that the sample has, as it spells them."""
        keys = {fold(name) for name in (self.lot, *self.wafer) if name}
        return [name for name in sample.cells if fold(name) in keys]


@dataclass(frozen=True)
class Table:
    """`keys` are the profile's keys for this layout, such as `clock` or `x`, and the columns they name."""

    sample: Sample
    kind: Kind
    keys: dict[str, str] = field(default_factory=dict)
    varying: tuple[str, ...] = ()  # the columns that differ within a wafer
    repeated: bool = False  # most sites are read several times


def find_ids(samples: Sequence[Sample]) -> Ids:
    """Ids must be in every table. The narrowest table shows best what it takes to tell wafers apart."""
    shared = set.intersection(*({*map(fold, sample.names())} for sample in samples))
    sample = min(samples, key=lambda sample: (_is_repeating(sample), len(sample.cells)))
    names = [name for name in sample.names() if fold(name) in shared and sample.cells[name].count()]
    lot = v.first(v.LOT, names)
    wafer = _wafer(sample, [name for name in names if name != lot], lot)
    if wafer is None:
        return Ids(lot, (FILE_NAME if _is_repeating(sample) and sample.distinct(FILE_NAME) else ROW_NUMBER,))
    columns = (wafer, *_extension(sample, names, [name for name in (lot, wafer) if name]))
    if lot is None:
        wafers = sample.distinct(*columns)
        stand_ins = (name for name in v.named(v.LOT_LIKE, names) if name not in columns)
        lot = next((name for name in stand_ins if MIN_LOTS <= sample.distinct(name) <= wafers / 2), None)
    return Ids(lot, columns)


def _wafer(sample: Sample, names: list[str], lot: str | None) -> str | None:
    if proper := v.first(v.WAFER_ID, names):
        return proper
    position = v.first(v.POSITION, names)
    others = [name for name in v.named(v.OTHER_ID, names) if not v.fits(v.CONTEXT + v.SITE, name)]
    if position is None:
        return next(
            (name for name in others if sample.distinct(name) > min(MAX_CONTEXT, len(sample) / 2)), None
        )
    # An id of its own leaves the position in the lot free to be an input.
    wafers = sample.distinct(*filter(None, (lot, position)))
    return next(
        (name for name in others if sample.distinct(name) == wafers > sample.distinct(position)), position
    )


def _extension(sample: Sample, names: list[str], key: list[str]) -> list[str]:
    """A category such as the stage, if each wafer has one row for each of its values."""
    if sample.distinct(*key) > 0.95 * len(sample) or _long_keys(sample):
        return []
    few = [name for name in names if name in sample.text or v.fits(v.CONTEXT + v.STEP + v.LOT_LIKE, name)]
    whole = (name for name in few if name not in key and sample.distinct(*key, name) >= 0.995 * len(sample))
    return sorted(whole, key=lambda name: name not in sample.text or sample.distinct(name) > MAX_CONTEXT)[:1]


def _is_repeating(sample: Sample) -> bool:
    """Whether the rows look like sites or instants, whatever the ids say."""
    if _long_keys(sample) or v.first(v.CLOCK, list(sample.numbers)):
        return True
    seconds = (times.dt.epoch("s").diff().abs().median() for times in sample.times.values())
    return any(isinstance(step, float) and step < 10 and len(sample) > 20 for step in seconds)


def _long_keys(sample: Sample) -> dict[str, str]:
    numbers = list(sample.numbers)
    x, y = v.first(v.X, numbers), v.first(v.Y, numbers)
    parameter, value = v.first(v.PARAMETER, sample.text), v.first(v.VALUE, sample.names())
    keys = {"x": x, "y": y} if x and y else {}
    keys |= (
        {"site": site} if (site := v.first(v.SITE, sample.names())) and sample.distinct(site) < 1000 else {}
    )
    return keys | ({"parameter": parameter, "value": value} if parameter and value else {})


def find_table(sample: Sample, ids: Ids) -> Table:
    key = ids.key(sample)
    if ROW_NUMBER in ids.wafer or len(sample) < 1.5 * sample.distinct(*key):
        return Table(sample, "wide")
    varying = _varying(sample, key)
    if keys := _long_keys(sample):
        readings = sample.distinct(*key, *(name for role, name in keys.items() if role != "value"))
        return Table(sample, "long", keys, tuple(varying), repeated=len(sample) > 1.5 * readings)
    clock = next((name for name in sample.times if name in varying), None) or v.first(v.CLOCK, varying)
    if clock is None or len(sample) < MIN_TRACE_ROWS * sample.distinct(*key):
        return Table(sample, "wide")
    step = next((name for name in v.named(v.STEP, varying) if sample.distinct(name) <= MAX_STEPS), None)
    return Table(sample, "trace", {"clock": clock} | ({"step": step} if step else {}), tuple(varying))


def _varying(sample: Sample, key: list[str]) -> list[str]:
    names = [name for name in sample.names() if name not in key]
    ids = {f"key{at}": sample.labels(name) for at, name in enumerate(key)}
    frame = pl.DataFrame(ids | {str(at): sample.cells[name] for at, name in enumerate(names)})
    changes = frame.group_by(list(ids)).agg(pl.all().drop_nulls().n_unique() > 1)
    return [name for at, name in enumerate(names) if 20 * changes[str(at)].sum() > changes.height]


def site_settings(table: Table, values: Sequence[str]) -> dict[str, Any]:
    """The profile's `long.sites`."""
    keys = table.keys
    settings: dict[str, Any] = {"name": keys["site"]} if "site" in keys else {}
    if "x" in keys:
        reach = table.sample.numbers[keys["x"]].abs().fill_null(0).to_numpy().max()
        stated = v.unit_in(keys["x"]).lower()
        unit = stated if stated in ("m", "cm", "mm", "um", "µm", "nm") else "µm" if reach > 1000 else "mm"
        settings |= {"x": keys["x"], "y": keys["y"], "unit": unit}
    return settings | ({"values": list(values)} if settings and values else {})
