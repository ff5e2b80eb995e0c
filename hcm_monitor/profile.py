"""The profile: which columns mean what, and the limits that wafers are judged by."""

import re
from datetime import timedelta
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

T = TypeVar("T")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def parse_duration(value: Any) -> Any:
    """Read `90m`, `12h`, `1d` or `0`; anything else is left for pydantic to judge."""
    if str(value).strip() == "0":
        return timedelta(0)
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([smhdw])", str(value).strip().lower())
    return timedelta(seconds=float(match[1]) * _SECONDS[match[2]]) if match else value


Names = Annotated[tuple[str, ...], BeforeValidator(lambda v: (v,) if isinstance(v, str) else v)]
Duration = Annotated[timedelta, BeforeValidator(parse_duration), Field(ge=timedelta(0))]
Positive = Annotated[float, Field(gt=0)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Columns(Section):
    lot: str | None = None
    wafer: Names = Field(min_length=1)
    time: str | None = None
    context: Names = ()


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


class Measurement(Section):
    columns: Names = ()
    range_of: str | None = None
    kind: Literal["number", "class"] = "number"
    unit: str = ""
    spec: Limits | ByContext[Limits] | None = None
    tolerance: Positive | ByContext[Positive] | None = None
    sites: dict[str, tuple[float, float]] = {}
    origin: Literal["learned", "mean", "zero"] | ColumnOrigin = "learned"


class CalibrationSettings(Section):
    percentile: float | None = Field(None, gt=0, lt=100)
    per: Literal["lot", "wafer"] = "lot"
    coverage: float = Field(0.9, gt=0, lt=1)


class TrainingSettings(Section):
    seed: int = Field(0, ge=0, lt=2**32)
    loss: Literal["auto", "power", "huber", "smooth_l1"] = "auto"
    power: float = Field(2.0, ge=1, le=8)
    lambda_norm: float = Field(0.0, ge=0)
    mixup: float = Field(0.0, ge=0)
    width: int = Field(128, ge=4, le=4096)
    depth: int = Field(2, ge=1, le=8)
    steps: int | None = Field(None, ge=10)


class EarlierMetrology(Section):
    """How late and how sparse measurements are in production. A share of 0 turns the input off."""

    delay: Duration = timedelta(days=1)
    share: float = Field(0.2, ge=0, le=1)


class Profile(Section):
    name: str = ""
    columns: Columns
    inputs: Names = Field(min_length=1)
    missing: dict[str, tuple[float, ...]] = {}
    measurements: dict[str, Measurement] = Field(min_length=1)
    calibration: CalibrationSettings = CalibrationSettings()
    training: TrainingSettings = TrainingSettings()
    earlier_metrology: EarlierMetrology = EarlierMetrology()

    def targets(self, measurement: str) -> tuple[str, ...]:
        """The columns that a measurement predicts; a derived one goes by its own name."""
        return self.measurements[measurement].columns or (measurement,)
