"""Every key of a profile, and the rules between them."""

import math
from collections import Counter
from datetime import timedelta
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    ValidationInfo,
    field_validator,
    model_validator,
)

from hcm_monitor.profile.forms import (
    MAPPING,
    PLAIN,
    STORED_IF_GIVEN,
    Duration,
    Limits,
    Names,
    Positive,
    Section,
    fold,
    listed,
    parse_rate,
    plain_or_mapping,
)
from hcm_monitor.profile.measurement import NEVER_NEGATIVE, WITH_WORST_SITE, Measurement, Region

_TEN_YEARS = timedelta(days=3650)
_MOST_FLATNESS_SITES = 20_000  # in the square around a wafer
# The usual pattern of 49 sites, which models store: each ring's share of the radius, and its sites.
_SHAPE_RINGS = ((0, 1), (0.33, 8), (0.66, 16), (0.98, 24))
MILLIMETRES = {"m": 1e3, "cm": 10.0, "mm": 1.0, "um": 1e-3, "µm": 1e-3, "μm": 1e-3, "nm": 1e-6}

LengthUnit = Literal["mm", "cm", "m", "um", "µm", "μm", "nm"]
Statistic = Literal["mean", "std", "min", "max", "median", "first", "last", "slope"]
Group = Annotated[
    Annotated[Names, Tag(PLAIN)] | Annotated[Limits, Tag(MAPPING)], Discriminator(plain_or_mapping)
]


def _one_name_or_two(value: Any) -> Any:
    """Take a list of one for that name, so that it is stored and compared as one."""
    if isinstance(value, int | float):
        return str(value)
    if value is None or isinstance(value, str):
        return value
    is_list = isinstance(value, list | tuple) and all(isinstance(name, str) for name in value)
    if not is_list or len(value) not in (1, 2) or len(set(map(fold, value))) < len(value):
        raise ValueError("give one column, or two as [date, time of day]")
    return value[0] if len(value) == 1 else tuple(value)


TimeColumns = Annotated[str | tuple[str, str] | None, BeforeValidator(_one_name_or_two)]


class Columns(Section):
    lot: str | None = None
    wafer: Names = Field(min_length=1)
    time: TimeColumns = None
    context: Names = ()
    batch: Annotated[Names, STORED_IF_GIVEN] = ()
    measured_at: TimeColumns = None
    gauge: str | None = None
    join: Literal["lot_and_wafer", "wafer"] = "lot_and_wafer"

    @property
    def time_columns(self) -> tuple[str, ...]:
        """The time's columns: none, one, or a date and a time of day."""
        return tuple(listed(self.time or ()))

    @property
    def measured_at_columns(self) -> tuple[str, ...]:
        return tuple(listed(self.measured_at or ()))

    @property
    def time_name(self) -> str:
        """The column that holds the date, by which a table is known to have the time; or empty."""
        return next(iter(self.time_columns), "")

    @property
    def identity(self) -> list[str]:
        """The columns of our own tables by which rows are known to be of one wafer."""
        return ["wafer"] if self.join == "wafer" else ["lot", "wafer"]


class Route(Section):
    """How wafers move through the steps that the logs cover."""

    last_step: Names = ()  # columns of its table; needed only if other steps' tables have the time too
    overdue_after: Duration = timedelta(days=7)
    ids_reused_after: Annotated[Duration, Field(ge=timedelta(days=1))] = timedelta(days=90)
    requests_lapse_after: Annotated[Duration, Field(gt=timedelta(0), le=_TEN_YEARS)] = timedelta(days=7)


class FileSettings(Section):
    """What a file cannot be trusted to say about itself."""

    encoding: str | None = None
    delimiter: str | None = Field(default=None, min_length=1, max_length=1)
    decimal: Literal[".", ","] | None = None
    date_order: Literal["day_first", "month_first", "year_first"] | None = None
    time_format: str | None = None
    time_zone: str | None = None
    sheet: str | None = None

    @field_validator("delimiter", mode="before")
    @classmethod
    def _tab_by_name(cls, value: Any) -> Any:
        return "\t" if value in ("tab", "\\t") else value

    @model_validator(mode="after")
    def _encoding_and_zone_exist(self) -> Self:
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise ValueError(f"unknown encoding {self.encoding!r}; try utf-8, cp1252 or cp949") from None
        try:
            if self.time_zone is not None:
                ZoneInfo(self.time_zone)
        except (KeyError, ValueError, OSError):
            raise ValueError(f"unknown time_zone {self.time_zone!r}; use a name like Asia/Seoul") from None
        return self


class Derived(Section):
    """A copy of a column, with its values sorted into named groups if there are any."""

    column: str
    groups: dict[str, Group] = {}


class Traces(Section):
    """Logs with many rows per wafer, in time."""

    signals: Names = Field(min_length=1)
    clock: str | None = None
    step: str | None = None
    statistics: Annotated[tuple[Statistic, ...], BeforeValidator(listed)] = ("mean", "std", "min", "max")
    rework_gap: Duration = timedelta(hours=12)


class SiteRows(Section):
    values: Names = ()
    name: str | None = None
    x: str | None = None
    y: str | None = None
    unit: LengthUnit = "mm"

    @model_validator(mode="after")
    def _located(self) -> Self:
        has_x = self.x is not None
        has_y = self.y is not None
        if has_x != has_y or (self.name is None and not has_x):
            raise ValueError("give name, or both x and y, or all three")
        return self


class ParameterRows(Section):
    name: str
    value: str


class LongTables(Section):
    """Tables with one row per site, or per parameter, or per parameter and site."""

    sites: SiteRows | None = None
    parameters: ParameterRows | None = None
    repeats: Literal["last", "mean"] = "last"
    max_offset: float | None = Field(default=None, ge=0)  # mm from a point to its site; training fills it in

    @property
    def has_coordinates(self) -> bool:
        return self.sites is not None and self.sites.x is not None

    @model_validator(mode="after")
    def _has_values(self) -> Self:
        if self.sites and not self.sites.values and not self.parameters:
            raise ValueError("sites needs values: the columns that differ from site to site")
        return self


class SiteGrid(Section):
    size: tuple[Positive, Positive] = (26.0, 8.0)
    offset: tuple[float, float] = (0.0, 0.0)  # of a site's corner from the centre
    partial: bool = True


class Sectors(Section):
    angle: float = Field(default=5.0, ge=0.5, le=360)  # degrees
    length: float = Field(default=30.0, ge=5)


class ScanMap(Section):
    """A table with a row for each point of a full scan. Its x, y and centre are in `unit`; the rest in mm."""

    value: str
    x: str
    y: str
    unit: LengthUnit = "mm"
    centre: tuple[float, float] = (0.0, 0.0)
    diameter: float = Field(default=300.0, ge=5, le=500)
    edge_exclusion: float = Field(default=2.0, ge=0)
    site: SiteGrid = SiteGrid()
    sector: Sectors = Sectors()
    min_coverage: float = Field(default=0.9, gt=0, le=1)

    @property
    def columns(self) -> tuple[str, str, str]:
        return self.x, self.y, self.value

    @property
    def radius(self) -> float:
        """Of the quality area."""
        return self.diameter / 2 - self.edge_exclusion

    @property
    def edge_from(self) -> float:
        """The radius at which the sectors begin."""
        return max(self.radius - self.sector.length, 0)

    @property
    def shape_sites(self) -> list[tuple[float, float]]:
        sites = []
        for share, count in _SHAPE_RINGS:
            for angle in (2 * math.pi * step / count for step in range(count)):
                x, y = (round(share * self.radius * part, 1) for part in (math.cos(angle), math.sin(angle)))
                sites.append((x + 0.0, y + 0.0))  # never -0
        return sites

    @model_validator(mode="after")
    def _fits_a_wafer(self) -> Self:
        if len(set(map(fold, self.columns))) < len(self.columns):
            raise ValueError("value, x and y must be three different columns")
        if self.edge_exclusion > self.diameter / 4:
            raise ValueError("edge_exclusion is over a quarter of the diameter; both are in mm")
        if math.prod(self.diameter / side + 5 for side in self.site.size) > _MOST_FLATNESS_SITES:
            raise ValueError(f"site.size gives over {_MOST_FLATNESS_SITES:,} sites; it is in mm")
        if not round(360 / self.sector.angle, 6).is_integer():
            raise ValueError("sector.angle must divide 360")
        return self


class CalibrationSettings(Section):
    percentile: float | None = Field(default=None, gt=0, lt=100)
    per: Literal["lot", "wafer"] = "lot"
    coverage: float = Field(default=0.9, gt=0, lt=1)


class SamplingSettings(Section):
    escapes: Annotated[float | None, BeforeValidator(parse_rate)] = None  # of all wafers
    minutes_per_wafer: float | None = Field(default=None, gt=0)


class TrainingSettings(Section):
    seed: int = Field(default=0, ge=0, lt=2**32)
    loss: Literal["auto", "power", "huber", "smooth_l1"] = "auto"
    power: float = Field(default=2.0, ge=1, le=8)
    lambda_norm: float = Field(default=0.0, ge=0)
    mixup: float = Field(default=0.0, ge=0)
    width: int = Field(default=128, ge=4, le=4096)
    depth: int = Field(default=2, ge=1, le=8)
    steps: int | None = Field(default=None, ge=10)


class EarlierMetrology(Section):
    """How late and how sparse measurements are in production, for the tracked error that is quoted."""

    delay: Duration = timedelta(days=1)
    share: float = Field(default=0.2, ge=0, le=1)


class Profile(Section):
    name: str = ""
    columns: Columns
    inputs: Names = Field(min_length=1)
    missing: dict[str, Annotated[tuple[float, ...], BeforeValidator(listed)]] = {}
    aliases: dict[str, Names] = {}
    units: dict[str, str] = {}  # of inputs, by name or pattern
    route: Route = Route()
    maps: Annotated[dict[str, ScanMap], STORED_IF_GIVEN] = {}
    measurements: dict[str, Measurement] = Field(min_length=1)
    calibration: CalibrationSettings = CalibrationSettings()
    sampling: SamplingSettings = SamplingSettings()
    training: TrainingSettings = TrainingSettings()
    earlier_metrology: EarlierMetrology = EarlierMetrology()
    files: FileSettings = FileSettings()
    derived: dict[str, Derived] = {}
    traces: Traces | None = None
    long: LongTables = LongTables()

    @field_validator("measurements")
    @classmethod
    def _with_columns_of_maps(cls, stated: dict[str, Measurement], info: ValidationInfo) -> Any:
        """Name the columns that a scan is summarised into, so that they are measured like any others."""
        if "maps" not in info.data:  # which has an error of its own
            return stated
        filled = {}
        for name, measurement in stated.items():
            if measurement.map is None:
                continue
            if measurement.map not in info.data["maps"]:
                raise ValueError(f"{name} is of the map {measurement.map!r}; describe that under maps")
            positions = [] if measurement.figure else info.data["maps"][measurement.map].shape_sites
            sites = {f"{name}_x{x:g}_y{y:g}": (x, y) for x, y in positions}
            columns = tuple(sites) or (name,)
            if measurement.columns not in ((), columns) or measurement.sites not in ({}, sites):
                raise ValueError(f"{name} is of a map, which gives it its columns and sites; remove those")
            filled[name] = measurement.model_copy(update={"columns": columns, "sites": sites})
        return stated | filled

    def measurements_of(self, map_name: str) -> list[str]:
        return [name for name, measurement in self.measurements.items() if measurement.map == map_name]

    def point_columns(self) -> list[str]:
        """List the x, y and value columns of every map."""
        return [name for settings in self.maps.values() for name in settings.columns]

    def worst_site(self, measurement: str) -> tuple[str, ...]:
        """Name the columns that have the x and y of a figure's worst site, if it has one."""
        has_one = self.measurements[measurement].figure in WITH_WORST_SITE
        return (f"(worst x of {measurement})", f"(worst y of {measurement})") if has_one else ()

    def readings(self, measurement: str) -> tuple[str, ...]:
        """Give all the columns that one result of a measurement fills."""
        return self.targets(measurement) + self.worst_site(measurement)

    def targets(self, measurement: str) -> tuple[str, ...]:
        """Give the columns that a measurement predicts; a derived one goes by its own name."""
        return self.measurements[measurement].columns or (measurement,)

    def all_targets(self) -> list[str]:
        return [target for name in self.measurements for target in self.targets(name)]

    def labels(self) -> tuple[str, ...]:
        """Give the id, time, gauge and context columns, none of which can be an input or a target."""
        columns = self.columns
        names = (columns.lot, *columns.wafer, *columns.time_columns, *columns.measured_at_columns)
        names += (columns.gauge, *columns.context, *columns.batch)
        return tuple(name for name in names if name is not None)

    @property
    def has_spec(self) -> bool:
        return any(measurement.has_spec for measurement in self.measurements.values())

    def region(self, reference: str) -> Region | None:
        """Find what `thickness` or `thickness.edge` names among a gauge's numbers. Names may have dots."""
        regions: dict[str, Region] = {}
        for name, measurement in self.measurements.items():
            if measurement.columns and measurement.kind == "number":
                for zone in measurement.zones:
                    regions.setdefault(f"{name}.{zone}", Region(name, zone))
                regions[name] = Region(name, None)
        return regions.get(reference)

    def regions_of(self, derived: str) -> list[Region]:
        """Give the regions that a derived measurement's formula takes; for any other, none."""
        regions = map(self.region, self.measurements[derived].references)
        return [region for region in regions if region]

    def sources(self, name: str) -> list[str]:
        """Name the measurements from whose sites this one is derived."""
        return list(dict.fromkeys(region.measurement for region in self.regions_of(name)))

    def minimum(self, name: str) -> float | None:
        """Give the lowest value that a measurement can take: as stated, or as its formula implies."""
        measurement = self.measurements[name]
        if measurement.minimum is not None:
            return measurement.minimum
        if measurement.mean_of:
            return self.minimum(self.sources(name)[0])
        return 0.0 if (measurement.derivation or measurement.figure) in NEVER_NEGATIVE else None

    def maximum(self, name: str) -> float | None:
        return 100.0 if self.measurements[name].figure == "usable_area" else None

    @model_validator(mode="after")
    def _one_role_each(self) -> Self:
        targets = self.all_targets()
        inputs = {fold(name) for name in self.inputs}
        labels = {fold(name) for name in self.labels()}
        roles = Counter(fold(name) for name in (*targets, *inputs, *labels))
        for name in (*targets, *self.inputs):
            if roles[fold(name)] > 1:
                raise ValueError(
                    f"{name!r} has two roles; list it once among columns, inputs and measurements"
                    " (to use an id as an input, copy it under derived)"
                )
        context = {fold(name) for name in self.columns.context}
        if len(context) < len(self.columns.context):
            raise ValueError("columns.context names a column twice")
        batch = [fold(name) for name in self.columns.batch]
        if any(list(map(fold, self.labels())).count(name) > 1 for name in batch):
            raise ValueError("columns.batch names a column that has another role under columns, or one twice")
        if self.traces and not (self.traces.clock or self.columns.time):
            raise ValueError("traces need a clock: set traces.clock or columns.time")
        return self

    @model_validator(mode="after")
    def _one_meaning_for_each_alias(self) -> Self:
        meanings = Counter(fold(name) for names in self.aliases.values() for name in set(names))
        own_names = (*self.aliases, *self.inputs, *self.all_targets(), *self.labels())
        meanings.update({fold(name) for name in own_names})
        for column, names in self.aliases.items():
            for name in names:
                if meanings[fold(name)] > 1:
                    raise ValueError(f"aliases.{column}: {name!r} already stands for another column")
        return self

    @model_validator(mode="after")
    def _escapes_are_of_a_spec(self) -> Self:
        if self.sampling.escapes and not self.has_spec:
            raise ValueError("sampling.escapes counts out-of-spec wafers, so give some measurement a spec")
        return self

    @model_validator(mode="after")
    def _references_exist(self) -> Self:
        context = {fold(name) for name in self.columns.context}
        for name, measurement in self.measurements.items():
            for reference in measurement.references:
                if self.region(reference) is None:
                    raise ValueError(
                        f"measurements.{name}.{measurement.derivation}: no numeric measurement is "
                        f"{reference!r}; name one that has columns, or a zone of one as MEASUREMENT.ZONE"
                    )
            for setting in measurement.by_context.values():
                if fold(setting.by) not in context:
                    raise ValueError(f"measurements.{name} goes by {setting.by!r}; add it to columns.context")
        return self
