"""A profile's patterns to the names of the columns that the logs have."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from hcm_monitor.errors import HcmError
from hcm_monitor.logs.findings import Findings
from hcm_monitor.logs.names import is_pattern, matches, natural, some
from hcm_monitor.logs.shapes.layout import suggest
from hcm_monitor.profile import ByContext, ColumnOrigin, Measurement, Profile, fold


def resolve(profile: Profile, found: Findings, scoring: bool) -> Profile:
    """Names keep their order, and a pattern's matches are sorted. A column named exactly is in no pattern."""
    columns = _Columns(profile, found, scoring)
    columns.expand(
        [name for name in (profile.columns.time, *profile.columns.context) if name], "columns", (), True
    )
    targets = _targets(profile, columns)
    taken = {fold(name) for names in targets.values() for name in names} | columns.reserved
    inputs = columns.expand(profile.inputs, "inputs", taken)
    measurements = {
        name: _measurement(name, m, targets[name], taken, columns) for name, m in profile.measurements.items()
    }
    return profile.model_copy(update={"inputs": inputs, "measurements": measurements})


def origin_columns(profile: Profile) -> list[str]:
    origins = (measurement.origin for measurement in profile.measurements.values())
    return [name for origin in origins if isinstance(origin, ColumnOrigin) for name in origin.column]


class _Columns:
    def __init__(self, profile: Profile, found: Findings, scoring: bool) -> None:
        self.profile, self.found, self.scoring = profile, found, scoring
        ranges = [name for name, measurement in profile.measurements.items() if measurement.range_of]
        self.reserved = {fold(name) for name in (*profile.labels(), *ranges)}

    def expand(
        self, names: Sequence[str], key: str, taken: Collection[str], literal: bool = False
    ) -> tuple[str, ...]:
        chosen: dict[str, str] = {}
        for name in names:
            for column in self._matches(name, taken, literal) or self._absent(name, key):
                chosen.setdefault(fold(column), column)
        return tuple(chosen.values())

    def _matches(self, name: str, taken: Collection[str], literal: bool) -> list[str]:
        if fold(name) in self.found.names:
            return [name]
        if literal or not is_pattern(name):
            return []
        free = (column for key, column in self.found.names.items() if key not in taken)
        return sorted((column for column in free if matches(name, column)), key=natural)

    def _absent(self, name: str, key: str) -> list[str]:
        if self.scoring:
            return [name]
        others = sorted({*self.found.names.values(), *self.found.others}, key=natural)
        if sites := [column for column in self.found.names.values() if matches(f"{name}_*", column)]:
            hint = f'For {some(sorted(sites, key=natural), 2)}, write "{name}_*".'
        elif any(matches(name, other) for other in others):
            hint = "A column with another role doesn't count, and a metrology table gives measurements only."
        else:
            hint = suggest(name, others)
        remedy = "Correct the profile" + (
            ", or pass the measurements with --metrology." if key.endswith(".columns") else "."
        )
        raise HcmError(f"Nothing in the logs matches {name!r} ({key}). {hint}", remedy)


def _targets(profile: Profile, columns: _Columns) -> dict[str, tuple[str, ...]]:
    listed = [name for measurement in profile.measurements.values() for name in measurement.columns]
    named = {fold(name) for name in (*listed, *profile.inputs, *origin_columns(profile))}
    owners: dict[str, str] = {}
    targets = {}
    for name, measurement in profile.measurements.items():
        targets[name] = columns.expand(
            measurement.columns, f"measurements.{name}.columns", named | columns.reserved
        )
        for column in targets[name]:
            if owners.setdefault(fold(column), name) != name:
                cause = f"Column {column!r} matches the measurements {owners[fold(column)]} and {name}."
                raise HcmError(cause, "Narrow their patterns.")
        if measurement.kind == "class" and len(targets[name]) > 1:
            raise HcmError(f"The class {name} matches {some(targets[name])}.", "Name one column.")
    return targets


def _measurement(
    name: str, measurement: Measurement, targets: tuple[str, ...], taken: Collection[str], columns: _Columns
) -> Measurement:
    update: dict[str, Any] = {"columns": targets, "sites": _sites(name, measurement, targets, columns)}
    if isinstance(measurement.origin, ColumnOrigin):
        origin = columns.expand(measurement.origin.column, f"measurements.{name}.origin", taken)
        if any(fold(column) in taken for column in origin) or len(origin) not in (1, len(targets)):
            cause = f"The origin of {name} is {some(origin)}."
            raise HcmError(
                cause, "Give one column, or one for each site, and none that is a target or an id."
            )
        update["origin"] = ColumnOrigin(column=origin)
    context = {fold(column): column for column in columns.profile.columns.context}
    for key, setting in (("spec", measurement.spec), ("tolerance", measurement.tolerance)):
        if isinstance(setting, ByContext):
            update[key] = setting.model_copy(update={"by": context[fold(setting.by)]})
    return measurement.model_copy(update=update)


def _sites(
    name: str, measurement: Measurement, targets: Sequence[str], columns: _Columns
) -> Mapping[str, Any]:
    known = {fold(target) for target in targets}
    if not columns.scoring and (unknown := [site for site in measurement.sites if fold(site) not in known]):
        cause = f"measurements.{name}.sites places {some(unknown)}, but its columns are {some(targets)}."
        raise HcmError(cause, "Correct or remove those sites.")
    places = columns.found.sites | {fold(site): place for site, place in measurement.sites.items()}
    return {target: places[fold(target)] for target in targets if fold(target) in places}
