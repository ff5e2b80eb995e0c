"""The profile: which columns mean what, and the limits that wafers are judged by."""

from hcm_monitor.profile.forms import ByContext, Limits, Section, exceeds, fold, parse_duration
from hcm_monitor.profile.measurement import ColumnOrigin, Measurement, Region, SpecLimits, Zone
from hcm_monitor.profile.schema import Derived, FileSettings, Profile, ScanMap, Traces, TrainingSettings

__all__ = [
    "ByContext",
    "ColumnOrigin",
    "Derived",
    "FileSettings",
    "Limits",
    "Measurement",
    "Profile",
    "Region",
    "ScanMap",
    "Section",
    "SpecLimits",
    "Traces",
    "TrainingSettings",
    "Zone",
    "exceeds",
    "fold",
    "parse_duration",
]
