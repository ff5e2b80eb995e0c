"""What the profile makes of one file's header: its layout, and the columns to read."""

import difflib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from hcm_monitor.errors import HcmError
from hcm_monitor.logs.names import Selection, matches, some
from hcm_monitor.profile import ColumnOrigin, Profile, fold

Kind = Literal["wide", "trace", "long"]


class Wanted:
    """The names that a profile asks of the logs, or of the metrology table, which gives measurements only."""

    def __init__(self, profile: Profile, metrology: bool) -> None:
        self.profile, self.metrology = profile, metrology
        measurements = profile.measurements.values()
        numbers = [name for m in measurements if m.kind == "number" for name in m.columns]
        classes = [name for m in measurements if m.kind == "class" for name in m.columns]
        origins = [
            name for m in measurements if isinstance(m.origin, ColumnOrigin) for name in m.origin.column
        ]
        self.numbers = Selection(numbers if metrology else [*numbers, *profile.inputs, *origins])
        self.text = Selection(classes if metrology else [*classes, *profile.columns.context])
        self.labels = {fold(name) for name in profile.labels()}
        self.ranges = {fold(name) for name, m in profile.measurements.items() if m.range_of}
        copied = {fold(name): rule.column for name, rule in profile.derived.items()}
        self.ids = {fold(copied.get(fold(name), name)) for name in profile.columns.wafer}
        sites, parameters, traces = profile.long.sites, profile.long.parameters, profile.traces
        self.sources = Selection(  # columns that wanted ones are made from
            [
                *(sites.values if sites else ()),
                *((parameters.value,) if parameters else ()),
                *(traces.signals if traces and not metrology else ()),
            ]
        )

    def is_number(self, name: str) -> bool:
        taken = fold(name) in self.labels or fold(name) in self.ranges
        return not taken and name in self.numbers and name not in self.text

    def has_id(self, header: Sequence[str]) -> bool:
        return any(fold(name.lstrip("#\ufeff")) in self.ids for name in header)

    def has_value(self, header: Sequence[str]) -> bool:
        return any(self.is_number(name) or name in self.sources for name in header)

    def count_names(self, header: Sequence[str]) -> int:
        known = (name for name in header if name.strip())
        return 1 + sum(
            fold(n) in self.labels or n in self.numbers or n in self.text or n in self.sources for n in known
        )

    def sentinels(self, *names: str) -> list[float]:
        rules = self.profile.missing.items()
        return [
            v for pattern, values in rules if any(matches(pattern, name) for name in names) for v in values
        ]


@dataclass(frozen=True)
class Layout:
    """Column names as the file spells them. A derived column counts as one of the file's."""

    kind: Kind
    lot: str | None
    wafer: tuple[str, ...]
    time: str | None
    text: tuple[str, ...]  # one value per wafer
    numbers: tuple[str, ...]  # one value per wafer
    varying: tuple[str, ...] = ()  # a trace's signals, or the columns that differ by site
    clock: str | None = None
    step: str | None = None
    site: str | None = None
    xy: tuple[str, ...] = ()
    parameter: tuple[str, ...] = ()  # the name column, then the value column

    def columns(self) -> list[str]:
        single = (self.lot, self.time, self.clock, self.step, self.site)
        many = (*self.wafer, *self.text, *self.numbers, *self.varying, *self.xy, *self.parameter)
        return list(dict.fromkeys(name for name in (*single, *many) if name is not None))


class Header:
    """Finds a profile's names among a file's."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = [name for name in names if fold(name)]
        self._by_key: dict[str, list[str]] = defaultdict(list)
        for name in self.names:
            self._by_key[fold(name)].append(name)

    def find(self, name: str | None) -> str | None:
        found = self._by_key.get(fold(name or ""), [])
        if len(found) > 1:
            cause = f"{len(found)} columns have the name {found[0]!r}, apart from case and spaces."
            raise HcmError(cause, "Rename all but one.")
        return found[0] if found else None

    def find_all(self, *names: str | None) -> tuple[str, ...]:
        """The columns if the file has every one of them, and otherwise none."""
        found = tuple(column for name in names if (column := self.find(name)))
        return found if len(found) == len(names) else ()

    def require(self, name: str, key: str) -> str:
        if found := self.find(name):
            return found
        remedy = f"Correct {key} in the profile, or leave this file out."
        raise HcmError(f"There is no column {name!r}. {suggest(name, self.names)}", remedy)


def suggest(name: str, among: Sequence[str]) -> str:
    spelled = {fold(other): other for other in among}
    close = difflib.get_close_matches(fold(name), spelled, 3)
    if close:
        return f"The nearest: {some(spelled[key] for key in close)}."
    return f"The columns are: {some(among, 8)}." if among else "No column fits the profile."


def find_layout(header: Header, wanted: Wanted) -> Layout:
    columns = wanted.profile.columns
    wafer = tuple(header.require(name, "columns.wafer") for name in columns.wafer)
    if wanted.metrology and columns.lot and not header.find(columns.lot):
        cause = f"The metrology has no column {columns.lot!r}, so it cannot be joined on lot and wafer."
        raise HcmError(cause, "Export it with the lot; or, if wafer ids are unique, remove columns.lot.")
    lot = None if columns.lot is None else header.require(columns.lot, "columns.lot")
    measured_at = header.find(columns.measured_at) if wanted.metrology else None
    time = measured_at or header.find(columns.time)
    bare = Layout("wide", lot, wafer, time, (), ())
    shape = _long(header, wanted, bare) or _trace(header, wanted, bare) or bare
    keys = set(shape.columns())
    text = tuple(name for name in header.names if name in wanted.text)
    numbers = tuple(name for name in header.names if name not in keys and wanted.is_number(name))
    for name in (*text, *numbers, *shape.varying):
        header.find(name)
    return replace(shape, text=text, numbers=numbers)


def _long(header: Header, wanted: Wanted, bare: Layout) -> Layout | None:
    sites, parameters = wanted.profile.long.sites, wanted.profile.long.parameters
    parameter = header.find_all(parameters.name, parameters.value) if parameters else ()
    shape = replace(bare, kind="long", parameter=parameter)
    if sites:
        shape = replace(shape, site=header.find(sites.name), xy=header.find_all(sites.x, sites.y))
    if parameter:
        return shape
    varying = _matching(header, sites.values, shape, wanted) if sites else ()
    return replace(shape, varying=varying) if varying and (shape.site or shape.xy) else None


def _trace(header: Header, wanted: Wanted, bare: Layout) -> Layout | None:
    traces = wanted.profile.traces
    if traces is None or wanted.metrology:
        return None
    clock = traces.clock or wanted.profile.columns.time or ""
    shape = replace(bare, kind="trace", clock=header.find(clock), step=header.find(traces.step))
    signals = _matching(header, traces.signals, shape, wanted)
    if not signals:
        return None
    header.require(clock, "traces.clock")
    if traces.step:
        header.require(traces.step, "traces.step")
    return replace(shape, varying=signals)


def _matching(header: Header, patterns: Sequence[str], shape: Layout, wanted: Wanted) -> tuple[str, ...]:
    selection, keys = Selection(patterns), set(shape.columns())
    free = (name for name in header.names if name not in keys and fold(name) not in wanted.labels)
    return tuple(name for name in free if name in selection and name not in wanted.text)
