"""A profile's patterns to the names of the columns that the logs have."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from hcm_monitor.errors import HcmError
from hcm_monitor.logs.column_roles import derived_measurements, measurement_columns, origin_columns
from hcm_monitor.logs.findings import Findings
from hcm_monitor.logs.geometry import with_geometry
from hcm_monitor.logs.names import is_pattern, matches, natural_order, some, suggest
from hcm_monitor.profile import ColumnOrigin, Measurement, Profile, fold


def resolve_patterns(profile: Profile, findings: Findings, *, allow_absent: bool) -> Profile:
    """Names keep their order, and a pattern's matches are sorted. A column named exactly is in no pattern."""
    resolver = _Resolver(profile, findings, allow_absent)
    resolver.check_time_and_context()

    reserved = {fold(name) for name in (*profile.labels(), *derived_measurements(profile))}
    targets = resolver.targets(reserved)
    taken = reserved | {fold(column) for columns in targets.values() for column in columns}
    inputs = resolver.expand(profile.inputs, "inputs", taken)
    measurements = {name: resolver.measurement(name, targets[name], taken) for name in profile.measurements}
    resolved = profile.model_copy(update={"inputs": inputs, "measurements": measurements})
    has_no_columns = allow_absent and not findings.available  # so a pattern may still stand for the sites
    return resolved if has_no_columns else with_geometry(resolved)


@dataclass(frozen=True)
class _Resolver:
    """`taken` is always the folded names that a pattern may not match."""

    profile: Profile
    findings: Findings
    allow_absent: bool

    def check_time_and_context(self) -> None:
        for name in (*self.profile.columns.time_columns, *self.profile.columns.context):
            if fold(name) not in self.findings.available and not self.allow_absent:
                raise self._absent_error(name, "columns")

    def expand(self, names: Sequence[str], profile_key: str, taken: Collection[str]) -> tuple[str, ...]:
        chosen: dict[str, str] = {}
        for name in names:
            columns = self._matches(name, taken)
            if not columns and not self.allow_absent:
                raise self._absent_error(name, profile_key)
            for column in columns or [name]:
                chosen.setdefault(fold(column), column)
        return tuple(chosen.values())

    def targets(self, reserved: set[str]) -> dict[str, tuple[str, ...]]:
        """Each measurement's columns."""
        profile = self.profile
        named = [*measurement_columns(profile), *profile.inputs, *origin_columns(profile)]
        taken = reserved | {fold(name) for name in named}
        owners: dict[str, str] = {}
        targets = {}
        for name, measurement in profile.measurements.items():
            columns = self.expand(measurement.columns, f"measurements.{name}.columns", taken)
            for column in columns:
                owner = owners.setdefault(fold(column), name)
                if owner != name:
                    cause = f"Column {column!r} matches the measurements {owner} and {name}."
                    raise HcmError(cause, "Narrow their patterns.")
            if measurement.kind == "class" and len(columns) > 1:
                raise HcmError(f"The class {name} matches {some(columns)}.", "Name one column.")
            targets[name] = columns
        return targets

    def measurement(self, name: str, targets: tuple[str, ...], taken: Collection[str]) -> Measurement:
        stated = self.profile.measurements[name]
        update: dict[str, object] = {"columns": targets, "sites": self._sites(name, targets)}
        if isinstance(stated.origin, ColumnOrigin):
            origin = self.expand(stated.origin.column, f"measurements.{name}.origin", taken)
            if any(fold(column) in taken for column in origin) or len(origin) not in (1, len(targets)):
                remedy = "Give one column, or one for each site, and none that is a target or an id."
                raise HcmError(f"The origin of {name} is {some(origin)}.", remedy)
            update["origin"] = ColumnOrigin(column=origin)
        return stated.model_copy(update=update).with_context_spelt_as(self.profile.columns.context)

    def _sites(self, name: str, targets: Sequence[str]) -> dict[str, tuple[float, float]]:
        """Each target's position: as the profile states it, or else as the logs do."""
        stated = self.profile.measurements[name].sites
        known = {fold(target) for target in targets}
        unknown = [site for site in stated if fold(site) not in known]
        if unknown and not self.allow_absent:
            cause = f"measurements.{name}.sites places {some(unknown)}, but its columns are {some(targets)}."
            raise HcmError(cause, "Correct or remove those sites. A column that is an input is not a site.")
        positions = self.findings.sites | {fold(site): position for site, position in stated.items()}
        return {target: positions[fold(target)] for target in targets if fold(target) in positions}

    def _matches(self, name: str, taken: Collection[str]) -> list[str]:
        available = self.findings.available
        if fold(name) in available:
            return [name]
        if not is_pattern(name):
            return []
        free = (column for folded, column in available.items() if folded not in taken)
        return sorted((column for column in free if matches(name, column)), key=natural_order)

    def _absent_error(self, name: str, profile_key: str) -> HcmError:
        available = sorted(self.findings.available.values(), key=natural_order)
        seen = sorted({*available, *self.findings.seen_names}, key=natural_order)
        sites = [column for column in available if matches(f"{name}_*", column)]
        if sites:
            hint = f'For {some(sites, most=2)}, write "{name}_*".'
        elif any(matches(name, other) for other in seen):
            hint = "A column with another role doesn't count, and a metrology table gives measurements only."
        else:
            hint = suggest(name, seen)
        remedy = "Correct the profile."
        if profile_key.endswith(".columns"):  # of a measurement
            remedy = "Correct the profile, or pass the measurements with --metrology."
        return HcmError(f"Nothing in the logs matches {name!r} ({profile_key}). {hint}", remedy)
