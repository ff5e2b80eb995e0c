"""The profile: which columns mean what, and the limits that wafers are judged by."""

from hcm_monitor.profile.schema import (
    ByContext,
    ColumnOrigin,
    Derived,
    FileSettings,
    Limits,
    Measurement,
    Profile,
    Section,
    Traces,
    TrainingSettings,
)
from hcm_monitor.profile.spelling import fold, parse_duration

__all__ = [
    "ByContext",
    "ColumnOrigin",
    "Derived",
    "FileSettings",
    "Limits",
    "Measurement",
    "Profile",
    "Section",
    "Traces",
    "TrainingSettings",
    "fold",
    "parse_duration",
]
