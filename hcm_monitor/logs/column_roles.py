"""The role that a profile gives to a column, going by its name."""

from collections.abc import Sequence

from hcm_monitor.logs.names import Selection, matches
from hcm_monitor.profile import ColumnOrigin, Profile, fold


class ColumnRoles:
    """The roles in the logs, or in the metrology table, which gives measurements only."""

    def __init__(self, profile: Profile, *, metrology: bool) -> None:
        self.profile = profile
        self.metrology = metrology

        numbers = _columns_of_kind(profile, "number")
        text = _columns_of_kind(profile, "class")
        if not metrology:
            numbers += [*profile.inputs, *origin_columns(profile)]
            text += profile.columns.context
        self.numbers = Selection(numbers)
        self.text = Selection(text)
        self.labels = {fold(name) for name in profile.labels()}
        self._ranges = {fold(name) for name in range_measurements(profile)}
        self._wafer_ids = _stored_wafer_ids(profile)
        self._raw_readings = Selection(_raw_readings(profile, metrology))

    def is_number(self, name: str) -> bool:
        if fold(name) in self.labels or fold(name) in self._ranges:
            return False
        return name in self.numbers and name not in self.text

    def has_wafer_id(self, header: Sequence[str]) -> bool:
        return any(fold(name.lstrip("#\ufeff")) in self._wafer_ids for name in header)

    def has_readings(self, header: Sequence[str]) -> bool:
        return any(self.is_number(name) or name in self._raw_readings for name in header)

    def count_known(self, header: Sequence[str]) -> int:
        """How many of the names have a role."""
        return sum(self._has_role(name) for name in header if name.strip())

    def sentinels(self, *names: str) -> list[float]:
        """The values that mean "no reading" under any of these names."""
        sentinels: list[float] = []
        for pattern, values in self.profile.missing.items():
            if any(matches(pattern, name) for name in names):
                sentinels += values
        return sentinels

    def _has_role(self, name: str) -> bool:
        selections = (self.numbers, self.text, self._raw_readings)
        return fold(name) in self.labels or any(name in selection for selection in selections)


def origin_columns(profile: Profile) -> list[str]:
    columns: list[str] = []
    for measurement in profile.measurements.values():
        if isinstance(measurement.origin, ColumnOrigin):
            columns += measurement.origin.column
    return columns


def range_measurements(profile: Profile) -> list[str]:
    """These are computed from another measurement's sites, and never read from a column."""
    return [name for name, measurement in profile.measurements.items() if measurement.range_of]


def measurement_columns(profile: Profile) -> list[str]:
    return [name for measurement in profile.measurements.values() for name in measurement.columns]


def _columns_of_kind(profile: Profile, kind: str) -> list[str]:
    measurements = [measurement for measurement in profile.measurements.values() if measurement.kind == kind]
    return [name for measurement in measurements for name in measurement.columns]


def _stored_wafer_ids(profile: Profile) -> set[str]:
    """A derived id is in the file under the name of the column that it is made from."""
    made_from = {fold(name): rule.column for name, rule in profile.derived.items()}
    stored = [made_from.get(fold(name), name) for name in profile.columns.wafer]
    return {fold(name) for name in stored}


def _raw_readings(profile: Profile, metrology: bool) -> list[str]:
    """The columns with many values per wafer, from which inputs and measurements are made."""
    columns: list[str] = []
    if profile.long.sites:
        columns += profile.long.sites.values
    if profile.long.parameters:
        columns.append(profile.long.parameters.value)
    if profile.traces and not metrology:
        columns += profile.traces.signals
    return columns
