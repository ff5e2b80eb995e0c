"""What the profile makes of one file's header: its layout, and the columns to read."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from hcm_monitor.errors import HcmError, SettingError
from hcm_monitor.profile import fold
from hcm_monitor.readers.names import ColumnRoles, Selection, suggest

# A row is a wafer (wide), an instant (trace), or a site or parameter (long).
LayoutKind = Literal["wide", "trace", "long"]


@dataclass(frozen=True)
class Layout:
    """Column names as the file spells them. A derived column counts as one of the file's."""

    kind: LayoutKind
    lot: str | None
    wafer: tuple[str, ...]
    time: str | None
    time_of_day: str | None = None  # if `time` holds only the date
    measured_at: tuple[str, ...] = ()  # of a log's own results: a time, or a date and a time of day
    text: tuple[str, ...] = ()  # one value per wafer
    numbers: tuple[str, ...] = ()  # one value per wafer
    varying: tuple[str, ...] = ()  # a trace's signals, or the columns that differ by site
    clock: str | None = None
    step: str | None = None
    site: str | None = None
    xy: tuple[str, ...] = ()  # both columns or neither
    parameter: str | None = None  # the column that names a row's parameter
    value: str | None = None  # the column that holds that parameter's value

    def columns(self) -> list[str]:
        names = [self.lot, self.time, self.time_of_day, *self.measured_at, self.clock, self.step, self.site]
        names += [*self.wafer, *self.text, *self.numbers, *self.varying, *self.xy, self.parameter, self.value]
        return [name for name in dict.fromkeys(names) if name is not None]


class Header:
    """Finds a profile's names among a file's."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = [name for name in names if fold(name)]
        self._spellings: dict[str, list[str]] = defaultdict(list)
        for name in self.names:
            self._spellings[fold(name)].append(name)

    def check_unique(self, name: str) -> None:
        spellings = self._spellings.get(fold(name), [])
        if len(spellings) > 1:
            cause = f"{len(spellings)} columns have the name {spellings[0]!r}, apart from case and spaces."
            raise HcmError(cause, "Rename all but one.")

    def find(self, name: str | None) -> str | None:
        if name is None or fold(name) not in self._spellings:
            return None
        self.check_unique(name)
        return self._spellings[fold(name)][0]

    def find_all(self, *names: str | None) -> tuple[str, ...]:
        """The columns if the file has every one of them, and otherwise none."""
        columns = [self.find(name) for name in names]
        found = tuple(column for column in columns if column)
        return found if len(found) == len(names) else ()

    def require(self, name: str, profile_key: str) -> str:
        if found := self.find(name):
            return found
        remedy = (
            f"Leave this file out, or correct the profile: {profile_key} before training, or else aliases."
        )
        raise SettingError(f"There is no column {name!r}. {suggest(name, self.names)}", remedy)


def find_layout(header: Header, roles: ColumnRoles) -> Layout:
    wide = _ids_only(header, roles)
    layout = _as_long(wide, header, roles) or _as_trace(wide, header, roles) or wide
    taken = set(layout.columns())
    text = tuple(name for name in header.names if name in roles.text)
    numbers = tuple(name for name in header.names if name not in taken and roles.is_number(name))
    for name in (*text, *numbers, *layout.varying):
        header.check_unique(name)
    layout = replace(layout, text=text, numbers=numbers)
    return layout if roles.metrology else _with_measured_at(layout, header, roles)


def _with_measured_at(layout: Layout, header: Header, roles: ColumnRoles) -> Layout:
    """A log that has results of its own may say when they were taken."""
    has_results = layout.kind == "long" or any(
        name in roles.results for name in (*layout.text, *layout.numbers)
    )
    if layout.kind == "trace" or not has_results:
        return layout
    found = header.find_all(*roles.profile.columns.measured_at_columns)
    return layout if layout.time in found else replace(layout, measured_at=found)


def _ids_only(header: Header, roles: ColumnRoles) -> Layout:
    columns = roles.profile.columns
    wafer = tuple(header.require(name, "columns.wafer") for name in columns.wafer)
    lot = header.find(columns.lot)
    if columns.lot and not lot and columns.join != "wafer":
        if roles.metrology:
            cause = f"The metrology has no column {columns.lot!r}, so it cannot be joined on lot and wafer."
            remedy = "Export it with the lot; or, if wafer ids are unique, set `columns.join: wafer`."
            raise SettingError(cause, remedy)
        header.require(columns.lot, "columns.lot")
    untimed = Layout(kind="wide", lot=lot, wafer=wafer, time=None)
    measured = _with_time(untimed, header, columns.measured_at_columns) if roles.metrology else None
    return measured or _with_time(untimed, header, columns.time_columns) or untimed


def _with_time(layout: Layout, header: Header, names: Sequence[str]) -> Layout | None:
    """A date is of use without its time of day, but not the other way round."""
    time = header.find(names[0]) if names else None
    if time is None:
        return None
    time_of_day = header.find(names[1]) if len(names) > 1 else None
    return replace(layout, time=time, time_of_day=time_of_day)


def _as_long(ids: Layout, header: Header, roles: ColumnRoles) -> Layout | None:
    sites = roles.profile.long.sites
    parameters = roles.profile.long.parameters
    parameter_columns = header.find_all(parameters.name, parameters.value) if parameters else ()
    layout = replace(ids, kind="long")
    if sites:
        layout = replace(layout, site=header.find(sites.name), xy=header.find_all(sites.x, sites.y))
    if parameter_columns:
        parameter, value = parameter_columns
        return replace(layout, parameter=parameter, value=value)
    if sites and (layout.site or layout.xy):
        varying = _free_matches(sites.values, layout, header, roles)
        if varying:
            return replace(layout, varying=varying)
    return None


def _as_trace(ids: Layout, header: Header, roles: ColumnRoles) -> Layout | None:
    traces = roles.profile.traces
    if traces is None or roles.metrology:
        return None
    clock = traces.clock or roles.profile.columns.time_name
    layout = replace(ids, kind="trace", clock=header.find(clock), step=header.find(traces.step))
    signals = _free_matches(traces.signals, layout, header, roles)
    if not signals:
        return None
    header.require(clock, "traces.clock")
    if traces.step:
        header.require(traces.step, "traces.step")
    return replace(layout, varying=signals)


def _free_matches(
    patterns: Sequence[str], layout: Layout, header: Header, roles: ColumnRoles
) -> tuple[str, ...]:
    """The columns that match a pattern and have no other role."""
    selection = Selection(patterns)
    taken = set(layout.columns())
    free = (name for name in header.names if name not in taken and fold(name) not in roles.labels)
    return tuple(name for name in free if name in selection and name not in roles.text)
