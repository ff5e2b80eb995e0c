"""What the profile makes of one file's header: its layout, and the role of each column."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from hcm_monitor.errors import HcmError, SettingError
from hcm_monitor.profile import fold
from hcm_monitor.readers.names import ColumnRoles, Selection, measurement_columns, suggest

# A row is a wafer or a scan (wide), an instant (trace), a site or parameter (long), or a lot or run (batch).
LayoutKind = Literal["wide", "trace", "long", "batch"]


@dataclass(frozen=True, order=True)
class RowSchema:
    """What the typed rows of files with the same columns have in common."""

    metrology: bool
    kind: LayoutKind
    columns: tuple[str, ...]  # sorted
    timed: bool  # the files have a time column


@dataclass
class Layout:
    """Column names as the file spells them. A derived column counts as one of the file's."""

    lot: str | None
    wafer: tuple[str, ...]
    kind: LayoutKind = "wide"
    batch: tuple[str, ...] = ()  # the ids of runs
    time: tuple[str, ...] = ()  # a time, or a date and a time of day
    measured_at: tuple[str, ...] = ()  # likewise, of a log's own results
    text: tuple[str, ...] = ()  # one value per wafer
    numbers: tuple[str, ...] = ()  # one value per wafer
    varying: tuple[str, ...] = ()  # a trace's signals, or the columns that differ by site
    clock: str | None = None
    step: str | None = None
    site: str | None = None
    xy: tuple[str, ...] = ()  # both columns or neither
    parameter: str | None = None  # the column that names a row's parameter
    value: str | None = None  # the column that holds that parameter's value
    maps: dict[str, tuple[str, ...]] = field(default_factory=dict)  # each one's x, y and value
    results: list[str] = field(default_factory=list)  # those of the above that hold measurements
    derived_from: dict[str, str] = field(default_factory=dict)

    def columns(self) -> list[str]:
        names = [self.lot, *self.time, *self.measured_at, self.clock, self.step, self.site]
        names += [*self.wafer, *self.batch]
        names += [*self.text, *self.numbers, *self.varying, *self.xy, self.parameter, self.value]
        return [name for name in dict.fromkeys([*names, *self.of_points]) if name is not None]

    @property
    def of_points(self) -> list[str]:
        return [name for columns in self.maps.values() for name in columns]

    def stored(self, *names: str | None) -> list[str]:
        """Give the columns from which these are read: a derived one's source, or else the column itself."""
        return [self.derived_from.get(name, name) for name in names if name]


class _Header:
    """Finds a profile's names among a file's."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = [name for name in names if fold(name)]
        self._spellings: dict[str, list[str]] = defaultdict(list)
        for name in self.names:
            self._spellings[fold(name)].append(name)

    def find(self, name: str | None) -> str | None:
        spellings = self._spellings.get(fold(name or ""), [])
        if len(spellings) > 1:
            cause = f"{len(spellings)} columns have the name {spellings[0]!r}, apart from case and spaces."
            raise HcmError(cause, "Rename all but one.")
        return spellings[0] if spellings else None

    def find_all(self, *names: str | None) -> tuple[str, ...]:
        """Give the columns if the file has every one of them, and otherwise none."""
        found = tuple(filter(None, map(self.find, names)))
        return found if len(found) == len(names) else ()

    def require(self, name: str, key: str) -> str:
        if found := self.find(name):
            return found
        raise _absent(name, key, self.names)


def _absent(name: str, key: str, names: Sequence[str]) -> SettingError:
    remedy = f"Leave this file out, or correct the profile: {key} before training, or else aliases."
    return SettingError(f"There is no column {name!r}. {suggest(name, names)}", remedy)


def no_wafer_id(names: Sequence[str], roles: ColumnRoles) -> SettingError:
    """Refuse a file that lacks the wafer id, and is no table of lots or runs either."""
    columns = roles.profile.columns
    error = _absent(columns.wafer[0], "columns.wafer", names)
    if not roles.metrology:
        error.remedy += " A table with one row for each run needs the run's id under columns.batch."
    return error


def find_layout(names: Sequence[str], roles: ColumnRoles) -> Layout:
    """Give each of a file's columns its role. Raises an error if an id or a trace's clock is absent."""
    stored = _Header(names)
    sources = {name: stored.find(rule.column) for name, rule in roles.profile.derived.items()}
    derived_from = {name: source for name, source in sources.items() if source}
    replaced = {fold(name) for name in derived_from}
    header = _Header([*(name for name in names if fold(name) not in replaced), *derived_from])

    ids = _ids_and_time(header, roles)
    layout = (
        _as_scan(ids, stored, roles) or _as_long(ids, header, roles) or _as_trace(ids, header, roles) or ids
    )
    layout.derived_from = derived_from
    taken = set(layout.columns())
    layout.text = tuple(name for name in header.names if name in roles.text and name not in layout.batch)
    layout.numbers = tuple(name for name in header.names if name not in taken and roles.is_number(name))
    header.find_all(*layout.text, *layout.numbers, *layout.varying)  # refuses a name that comes twice
    layout.results = _result_columns(layout, roles)

    if not layout.wafer:
        has_values = layout.text or layout.numbers or layout.batch
        if layout.kind != "wide" or layout.maps or layout.results or not has_values:
            raise no_wafer_id(header.names, roles)
        layout.kind = "batch"
    may_have_results = layout.kind == "long" or (layout.kind == "wide" and (layout.results or layout.maps))
    if may_have_results and not roles.metrology:
        measured_at = header.find_all(*roles.profile.columns.measured_at_columns)
        if not (layout.time and layout.time[0] in measured_at):
            layout.measured_at = measured_at
    return layout


def _ids_and_time(header: _Header, roles: ColumnRoles) -> Layout:
    columns = roles.profile.columns
    lot = header.find(columns.lot)
    batch = () if roles.metrology else tuple(filter(None, map(header.find, columns.batch)))
    wafer: tuple[str, ...] = ()
    if any(map(header.find, columns.wafer)):
        wafer = tuple(header.require(name, "columns.wafer") for name in columns.wafer)
    elif roles.metrology or not (lot or batch):
        raise no_wafer_id(header.names, roles)
    if wafer and columns.lot and not lot and columns.join != "wafer":
        if roles.metrology:
            cause = f"The metrology has no column {columns.lot!r}, so it cannot be joined on lot and wafer."
            remedy = "Export it with the lot; or, if wafer ids are unique, set `columns.join: wafer`."
            raise SettingError(cause, remedy)
        header.require(columns.lot, "columns.lot")
    for names in (columns.measured_at_columns if roles.metrology else (), columns.time_columns):
        if names and header.find(names[0]):  # a date is of use without its time of day, but not the reverse
            return Layout(lot, wafer, batch=batch, time=tuple(filter(None, map(header.find, names))))
    return Layout(lot, wafer, batch=batch)


def _as_scan(ids: Layout, header: _Header, roles: ColumnRoles) -> Layout | None:
    found = {name: header.find_all(*settings.columns) for name, settings in roles.profile.maps.items()}
    maps = {
        name: columns for name, columns in found.items() if columns and roles.profile.measurements_of(name)
    }
    return replace(ids, maps=maps) if maps else None


def _as_long(ids: Layout, header: _Header, roles: ColumnRoles) -> Layout | None:
    sites = roles.profile.long.sites
    parameters = roles.profile.long.parameters
    layout = replace(ids, kind="long")
    if sites:
        layout.site = header.find(sites.name)
        layout.xy = header.find_all(sites.x, sites.y)
    if parameters and (found := header.find_all(parameters.name, parameters.value)):
        layout.parameter, layout.value = found
    elif sites and (layout.site or layout.xy):
        layout.varying = _free_matches(sites.values, layout, header, roles)
    return layout if layout.value or layout.varying else None


def _as_trace(ids: Layout, header: _Header, roles: ColumnRoles) -> Layout | None:
    traces = roles.profile.traces
    if traces is None or roles.metrology:
        return None
    clock = traces.clock or roles.profile.columns.time_name
    layout = replace(ids, kind="trace", clock=header.find(clock), step=header.find(traces.step))
    layout.varying = _free_matches(traces.signals, layout, header, roles)
    if not layout.varying:
        return None
    header.require(clock, "traces.clock")
    if traces.step:
        header.require(traces.step, "traces.step")
    return layout


def _free_matches(
    patterns: Sequence[str], layout: Layout, header: _Header, roles: ColumnRoles
) -> tuple[str, ...]:
    """Find the columns that match a pattern and have no other role."""
    selection = Selection(patterns)
    taken = set(layout.columns())
    free = (name for name in header.names if name not in taken and fold(name) not in roles.labels)
    return tuple(name for name in free if name in selection and name not in roles.text)


def _result_columns(layout: Layout, roles: ColumnRoles) -> list[str]:
    per_wafer = [name for name in (*layout.numbers, *layout.text) if name in roles.results]
    if layout.kind != "long":
        return per_wafer
    if layout.value:
        return [*per_wafer, layout.value]
    sites = [fold(site) for site in measurement_columns(roles.profile)]
    return per_wafer + [name for name in layout.varying if any(site.startswith(fold(name)) for site in sites)]
