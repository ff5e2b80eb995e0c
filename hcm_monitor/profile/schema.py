"""Every key of a profile, and the rules between them."""

import re
import unicodedata
from collections import Counter
from datetime import timedelta
from functools import lru_cache
from typing import Annotated, Any, Generic, Literal, Self, TypeVar
from zoneinfo import ZoneInfo

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    field_validator,
    model_validator,
)

T = TypeVar("T")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def parse_duration(value: Any) -> Any:
    """Read `90m`, `12h`, `1d` or `0`; anything else is left for pydantic to judge."""
    if str(value).strip() == "0":
        return timedelta(0)
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([smhdw])", str(value).strip().lower())
    return timedelta(seconds=float(match[1]) * _SECONDS[match[2]]) if match else value


@lru_cache(maxsize=1 << 16)
def fold(name: str) -> str:
    """The form in which column names are compared: case, spacing and Unicode spelling don't count."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _listed(value: Any) -> Any:
    return (value,) if isinstance(value, str | int | float) else value


def _by_context(value: Any) -> str:
    by = isinstance(value, ByContext) or (isinstance(value, dict) and bool({"by", "values"} & set(value)))
    return "<by>" if by else "<plain>"


def _mapping(value: Any) -> str:
    return "<mapping>" if isinstance(value, dict | BaseModel) else "<plain>"


Names = Annotated[tuple[str, ...], BeforeValidator(_listed)]
Statistic = Literal["mean", "std", "min", "max", "median", "first", "last", "slope"]
Duration = Annotated[timedelta, BeforeValidator(parse_duration), Field(ge=timedelta(0))]
Positive = Annotated[float, Field(gt=0)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class Columns(Section):
    lot: str | None = None
    wafer: Names = Field(min_length=1)
    time: str | None = None
    context: Names = ()
    measured_at: str | None = None


class Limits(Section):
    lower: float | None = None
    upper: float | None = None

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.lower is not None and self.upper is not None and self.lower >= self.upper:
            raise ValueError(f"lower ({self.lower:g}) must be below upper ({self.upper:g})")
        return self


class ByContext(Section, Generic[T]):
    """A setting that differs by the value of one context column."""

    by: str
    values: dict[str, T]
    default: T | None = None


class ColumnOrigin(Section):
    column: Names = Field(min_length=1)


# The tags make a faulty value fail in one branch, and so with one message.
Spec = Annotated[
    Annotated[Limits, Tag("<plain>")] | Annotated[ByContext[Limits], Tag("<by>")], Discriminator(_by_context)
]
Tolerance = Annotated[
    Annotated[Positive, Tag("<plain>")] | Annotated[ByContext[Positive], Tag("<by>")],
    Discriminator(_by_context),
]
Origin = Annotated[
    Annotated[Literal["learned", "mean", "zero"], Tag("<plain>")] | Annotated[ColumnOrigin, Tag("<mapping>")],
    Discriminator(_mapping),
]
Group = Annotated[
    Annotated[Names, Tag("<plain>")] | Annotated[Limits, Tag("<mapping>")], Discriminator(_mapping)
]


class Measurement(Section):
    columns: Names = ()
    range_of: str | None = None
    kind: Literal["number", "class"] = "number"
    unit: str = ""
    spec: Spec | None = None
    tolerance: Tolerance | None = None
    sites: dict[str, tuple[float, float]] = {}
    origin: Origin = "learned"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.columns) == (self.range_of is not None):
            raise ValueError("give either columns or range_of")
        if self.kind == "class" and (self.spec or self.sites or isinstance(self.origin, ColumnOrigin)):
            raise ValueError("a class has no spec, sites or origin column")
        if self.kind == "class" and len(self.columns) != 1:
            raise ValueError("a class takes exactly one column")
        return self


class FileSettings(Section):
    """What a file cannot be trusted to say about itself."""

    encoding: str | None = None
    delimiter: str | None = Field(default=None, min_length=1, max_length=1)
    decimal: Literal[".", ","] | None = None
    date_order: Literal["day_first", "month_first"] | None = None
    time_format: str | None = None
    time_zone: str | None = None
    sheet: str | None = None

    @field_validator("delimiter", mode="before")
    @classmethod
    def _tab(cls, value: Any) -> Any:
        return "\t" if value in ("tab", "\\t") else value

    @model_validator(mode="after")
    def _known(self) -> Self:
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
    statistics: Annotated[tuple[Statistic, ...], BeforeValidator(_listed)] = ("mean", "std", "min", "max")
    rework_gap: Duration = timedelta(hours=12)


class SiteRows(Section):
    values: Names = ()
    name: str | None = None
    x: str | None = None
    y: str | None = None
    unit: Literal["mm", "cm", "m", "um", "µm", "μm", "nm"] = "mm"

    @model_validator(mode="after")
    def _located(self) -> Self:
        if (self.x is None) != (self.y is None) or (self.name is None and self.x is None):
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

    @model_validator(mode="after")
    def _has_values(self) -> Self:
        if self.sites and not self.sites.values and not self.parameters:
            raise ValueError("sites needs values: the columns that differ from site to site")
        return self


class CalibrationSettings(Section):
    percentile: float | None = Field(default=None, gt=0, lt=100)
    per: Literal["lot", "wafer"] = "lot"
    coverage: float = Field(default=0.9, gt=0, lt=1)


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
    """How late and how sparse measurements are in production. A share of 0 turns the input off."""

    delay: Duration = timedelta(days=1)
    share: float = Field(default=0.2, ge=0, le=1)


class Profile(Section):
    name: str = ""
    columns: Columns
    inputs: Names = Field(min_length=1)
    missing: dict[str, Annotated[tuple[float, ...], BeforeValidator(_listed)]] = {}
    measurements: dict[str, Measurement] = Field(min_length=1)
    calibration: CalibrationSettings = CalibrationSettings()
    training: TrainingSettings = TrainingSettings()
    earlier_metrology: EarlierMetrology = EarlierMetrology()
    files: FileSettings = FileSettings()
    derived: dict[str, Derived] = {}
    traces: Traces | None = None
    long: LongTables = LongTables()

    def targets(self, measurement: str) -> tuple[str, ...]:
        """The columns that a measurement predicts; a derived one goes by its own name."""
        return self.measurements[measurement].columns or (measurement,)

    def all_targets(self) -> list[str]:
        return [target for name in self.measurements for target in self.targets(name)]

    def labels(self) -> tuple[str, ...]:
        """The id, time and context columns, none of which can be an input or a target."""
        columns = self.columns
        names = (columns.lot, *columns.wafer, columns.time, columns.measured_at, *columns.context)
        return tuple(name for name in names if name is not None)

    @model_validator(mode="after")
    def _one_role_each(self) -> Self:
        targets = self.all_targets()
        roles = Counter(map(fold, [*targets, *{*map(fold, self.inputs)}, *{*map(fold, self.labels())}]))
        for name in (*targets, *self.inputs):
            if roles[fold(name)] > 1:
                raise ValueError(
                    f"{name!r} has two roles; list it once among columns, inputs and measurements"
                    " (to use an id as an input, copy it under derived)"
                )
        if len({*map(fold, self.columns.context)}) < len(self.columns.context):
            raise ValueError("columns.context names a column twice")
        if self.traces and not (self.traces.clock or self.columns.time):
            raise ValueError("traces need a clock: set traces.clock or columns.time")
        return self

    @model_validator(mode="after")
    def _references_exist(self) -> Self:
        context = {*map(fold, self.columns.context)}
        for name, measurement in self.measurements.items():
            source = self.measurements.get(measurement.range_of or "")
            if measurement.range_of is not None and not (
                source and source.columns and source.kind == "number"
            ):
                raise ValueError(
                    f"measurements.{name}.range_of: no numeric measurement is {measurement.range_of!r}"
                )
            for setting in (measurement.spec, measurement.tolerance):
                if isinstance(setting, ByContext) and fold(setting.by) not in context:
                    raise ValueError(f"measurements.{name} goes by {setting.by!r}; add it to columns.context")
        return self
