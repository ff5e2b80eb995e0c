"""One entry under `measurements`: its columns, map or formula, its zones, and its limits, also in words."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from hcm_monitor.profile.forms import (
    BY_CONTEXT,
    MAPPING,
    PLAIN,
    STORED_IF_GIVEN,
    ByContext,
    Limits,
    Names,
    Positive,
    Section,
    fold,
    plain_or_by_context,
    plain_or_mapping,
)
from hcm_monitor.wording import listed

DERIVATIONS = ("mean_of", "std_of", "range_of", "flatness_of", "difference_of")
MapFigure = Literal["mean", "gbir", "gflr", "sbir", "sfqr", "esfqr", "usable_area", "bow", "warp"]
WITH_WORST_SITE = ("sbir", "sfqr", "esfqr")
NEVER_NEGATIVE = (
    "std_of",
    "range_of",
    "flatness_of",
    "gbir",
    "gflr",
    *WITH_WORST_SITE,
    "usable_area",
    "warp",
)


class SpecLimits(Limits):
    reject: Names = ()  # the classes that are out of spec


class ColumnOrigin(Section):
    column: Names = Field(min_length=1)


Spec = Annotated[
    Annotated[SpecLimits, Tag(PLAIN)] | Annotated[ByContext[SpecLimits], Tag(BY_CONTEXT)],
    Discriminator(plain_or_by_context),
]
Tolerance = Annotated[
    Annotated[Positive, Tag(PLAIN)] | Annotated[ByContext[Positive], Tag(BY_CONTEXT)],
    Discriminator(plain_or_by_context),
]
Origin = Annotated[
    Annotated[Literal["learned", "mean", "zero"], Tag(PLAIN)] | Annotated[ColumnOrigin, Tag(MAPPING)],
    Discriminator(plain_or_mapping),
]


def limits_in(spec: Spec | None) -> list[SpecLimits]:
    """List a spec's limits: one pair for each value of its context, if it goes by one."""
    found = [*spec.values.values(), spec.default] if isinstance(spec, ByContext) else [spec]
    return [limits for limits in found if limits and limits != SpecLimits()]


@dataclass(frozen=True)
class Region:
    """The sites that a formula takes."""

    measurement: str
    zone: str | None  # None for all of its sites


class Zone(Section):
    """Some of a measurement's sites. Once the logs are read, `sites` names each and `radius` is gone."""

    sites: Names = ()
    radius: Limits | None = None  # mm from the centre
    spec: Spec | None = None

    @model_validator(mode="after")
    def _located(self) -> Self:
        if bool(self.sites) == (self.radius is not None):
            raise ValueError("give either sites or radius")
        if self.radius == Limits():
            raise ValueError("radius needs lower, upper or both")
        return self


class Measurement(Section):
    columns: Names = ()  # with a map, the profile fills these in
    map: Annotated[str | None, STORED_IF_GIVEN] = None
    figure: Annotated[MapFigure | None, STORED_IF_GIVEN] = None  # of the map; without one, its smooth shape
    sfqr: Annotated[Positive | None, STORED_IF_GIVEN] = None  # the most that a usable site has
    mean_of: str | None = None
    std_of: str | None = None
    range_of: str | None = None
    flatness_of: str | None = None
    difference_of: Names | None = None
    kind: Literal["number", "class"] = "number"
    unit: str = ""
    spec: Spec | None = None
    tolerance: Tolerance | None = None
    minimum: float | None = None  # a physical floor
    sites: dict[str, tuple[float, float]] = {}
    zones: dict[str, Zone] = {}
    origin: Origin = "learned"

    @property
    def derivation(self) -> str | None:
        """Which of DERIVATIONS it has, if any."""
        return next((key for key in DERIVATIONS if getattr(self, key) is not None), None)

    @property
    def references(self) -> tuple[str, ...]:
        """The measurements or zones that it is derived from."""
        if self.difference_of is not None:
            return self.difference_of
        return (getattr(self, self.derivation),) if self.derivation else ()

    @property
    def all_limits(self) -> list[SpecLimits]:
        """The limits of its spec and its zones', for every value of a context."""
        specs = [self.spec, *(zone.spec for zone in self.zones.values())]
        return [limits for spec in specs for limits in limits_in(spec)]

    @property
    def has_spec(self) -> bool:
        return bool(self.all_limits)

    @property
    def by_context(self) -> dict[str, ByContext[Any]]:
        """The settings that go by a context column, under their names in a message."""
        settings: dict[str, object] = {"spec": self.spec, "tolerance": self.tolerance}
        settings |= {f"{name} spec": zone.spec for name, zone in self.zones.items()}
        return {name: setting for name, setting in settings.items() if isinstance(setting, ByContext)}

    def with_context_spelt_as(self, columns: Iterable[str]) -> Self:
        """Spell the `by` of each setting as `columns.context` does."""
        spelling = {fold(column): column for column in columns}

        def spelt(setting: object) -> object:
            if not isinstance(setting, ByContext):
                return setting
            return setting.model_copy(update={"by": spelling.get(fold(setting.by), setting.by)})

        zones = {key: zone.model_copy(update={"spec": spelt(zone.spec)}) for key, zone in self.zones.items()}
        settings = {"spec": spelt(self.spec), "tolerance": spelt(self.tolerance), "zones": zones}
        return self.model_copy(update=settings)

    @model_validator(mode="after")
    def _defined_once(self) -> Self:
        given = [key for key in DERIVATIONS if getattr(self, key) is not None]
        if bool(self.columns or self.map) + len(given) != 1:
            raise ValueError(f"give either columns, a map, or one of {', '.join(DERIVATIONS)}")
        if self.figure and not self.map:
            raise ValueError("a figure is of a scan; name its entry of maps under map")
        if (self.figure == "usable_area") != bool(self.sfqr):
            raise ValueError("figure: usable_area and sfqr, the limit of a usable site, go together")
        if given == ["difference_of"] and not len(self.references) == len(set(self.references)) == 2:
            raise ValueError("difference_of takes two different measurements or zones")
        if (given or self.figure) and self.zones:
            raise ValueError(
                "a derived figure has no zones; give them to the measurement that it is made from"
            )
        return self

    @model_validator(mode="after")
    def _nothing_below_minimum(self) -> Self:
        if self.minimum is None:
            return self
        if self.minimum < 0 and (self.derivation or self.figure) in NEVER_NEGATIVE:
            raise ValueError(f"{self.derivation or self.figure} is never below 0; remove its minimum")
        ends = [end for limits in self.all_limits for end in (limits.lower, limits.upper) if end is not None]
        if ends and min(ends) < self.minimum:
            raise ValueError(
                f"the spec has a limit of {min(ends):g}, below the minimum of {self.minimum:g}; "
                "minimum is the lowest value that is physically possible, so correct one of them"
            )
        return self

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        if self.kind == "number":
            if any(limits.reject for limits in self.all_limits):
                raise ValueError("reject is for kind: class; a number takes lower and upper")
            return self
        if self.sites or self.zones or self.map or isinstance(self.origin, ColumnOrigin):
            raise ValueError("a class has no sites, zones, map or origin column")
        if self.minimum is not None:
            raise ValueError("a class has no minimum")
        if any(limits.lower is not None or limits.upper is not None for limits in self.all_limits):
            raise ValueError("a class has no lower or upper limit; list the bad classes under spec.reject")
        if len(self.columns) != 1:
            raise ValueError("a class takes exactly one column")
        return self


Setting = float | Limits | ByContext[float] | ByContext[SpecLimits] | None


def setting_in_words(setting: Setting, unit: str, most: int | None = 8) -> str:
    """Describe a spec or a tolerance, which can differ by context. `most` limits each list in it."""
    if setting is None:
        return "none"
    if isinstance(setting, ByContext):
        each = [f"{value}: {setting_in_words(own, unit, most)}" for value, own in setting.values.items()]
        others = setting_in_words(setting.default, unit, most)
        return f"by {setting.by}. {listed(each, most)}; others: {others}"
    if not isinstance(setting, Limits):
        return f"{setting:.10g} {unit}".rstrip()
    if isinstance(setting, SpecLimits) and setting.reject:
        return f"rejects {listed(setting.reject, most)}"
    if setting.lower is None:
        return "none" if setting.upper is None else f"at most {setting_in_words(setting.upper, unit)}"
    if setting.upper is None:
        return f"at least {setting_in_words(setting.lower, unit)}"
    return f"{setting.lower:.10g} to {setting_in_words(setting.upper, unit)}"


def specs_in_words(measurement: Measurement, most: int | None = 8) -> list[str]:
    """Describe a measurement's own spec, and then its zones'."""
    specs = {"": measurement.spec} | {f"{name}: ": zone.spec for name, zone in measurement.zones.items()}
    return [label + setting_in_words(spec, measurement.unit, most) for label, spec in specs.items() if spec]


def whole_spec(measurement: Measurement) -> str:
    """Describe all of a measurement's specs in one line, with nothing left out."""
    return "; ".join(specs_in_words(measurement, most=None)) or "none"
