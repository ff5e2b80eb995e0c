"""The profile that a calibration follows: the model's own, changed by `--profile` and the other options.

A user's profile in the terms of a trained one, whose patterns are expanded already.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import astuple, dataclass

import numpy as np
from pydantic import BaseModel, ValidationError

from hcm_monitor.calibration.changes import Rule, first_difference, settings_of
from hcm_monitor.calibration.record import calibration_path, load_calibration
from hcm_monitor.errors import HcmError, UsageError
from hcm_monitor.model.saved import SavedModel
from hcm_monitor.profile import ColumnOrigin, Profile, fold
from hcm_monitor.readers.names import (
    derived_measurements,
    matches,
    measurement_columns,
    natural_order,
    origin_columns,
    some,
    suggest,
)
from hcm_monitor.storage.migrations import JsonObject
from hcm_monitor.wafers.geometry import figure_of, with_geometry


def expand_like(trained: Profile, given: Profile) -> Profile:
    """Patterns match by the reader's rules, among the columns that the model has.

    Names take the trained spelling, and a measurement's sites the trained order.
    """
    used = [*origin_columns(trained), *trained.inputs, *measurement_columns(trained)]
    known = {fold(column): column for column in used}
    reserved = {fold(name) for name in (*given.labels(), *derived_measurements(given))}
    named = {fold(name) for name in (*measurement_columns(given), *given.inputs, *origin_columns(given))}
    targets = {
        name: _expand(measurement.columns, known, reserved | named)
        for name, measurement in given.measurements.items()
    }
    taken = reserved | {fold(column) for columns in targets.values() for column in columns}

    measurements = {}
    for name, stated in given.measurements.items():
        update: dict[str, object] = {"columns": targets[name]}
        if isinstance(stated.origin, ColumnOrigin):
            origins = _expand(stated.origin.column, known, taken)
            sites = trained.measurements[name].columns
            update["origin"] = ColumnOrigin(column=_in_order_of(sites, targets[name], origins))
        measurements[name] = stated.model_copy(update=update).with_context_spelt_as(trained.columns.context)
    inputs = _expand(given.inputs, known, taken)
    return given.model_copy(update={"inputs": inputs, "measurements": measurements})


def _expand(names: Sequence[str], known: dict[str, str], taken: Collection[str]) -> tuple[str, ...]:
    """`known` gives each column by its folded name. What matches none of them stays as it is."""
    free = [column for folded, column in known.items() if folded not in taken]
    columns = []
    for name in names:
        if fold(name) in known:
            columns.append(known[fold(name)])
        else:
            matching = [column for column in free if matches(name, column)]
            columns += sorted(matching, key=natural_order) or [name]
    return tuple(dict.fromkeys(columns))


def _in_order_of(sites: Sequence[str], targets: Sequence[str], origins: tuple[str, ...]) -> tuple[str, ...]:
    """The origin of each of `sites`, if each has its own. `origins` go with `targets`, one for one."""
    if len(origins) != len(targets) or set(targets) != set(sites):
        return origins
    origin_of = dict(zip(targets, origins, strict=True))
    return tuple(origin_of[site] for site in sites)


def placed_sites(trained: Profile, given: Profile, name: str) -> dict[str, tuple[float, float]]:
    """Each site's position: as `given` states it, or else as a long table did in training."""
    columns = trained.measurements[name].columns
    stated = given.measurements[name].sites
    known = {fold(column) for column in columns}
    unknown = [site for site in stated if fold(site) not in known]
    if unknown:
        cause = f"measurements.{name}.sites places {some(unknown)}, but its columns are {some(columns)}."
        raise HcmError(cause, "Correct or remove those sites.")
    from_logs = trained.measurements[name].sites if trained.long.has_coordinates else {}
    positions = {fold(site): position for site, position in (*from_logs.items(), *stated.items())}
    return {column: positions[fold(column)] for column in columns if fold(column) in positions}


@dataclass(frozen=True)
class BaseProfile:
    """Before the command line's other options."""

    profile: Profile
    notes: list[str]  # on the keys that were given and have no effect


def base_profile(saved: SavedModel, given: Profile | None) -> BaseProfile:
    """The keys of an earlier `--profile` stay until another is given."""
    trained = saved.model.profile
    if given is not None:
        _check_measurements(trained, given)
        _check_named_columns(trained, given)
        expanded = expand_like(trained, given)
        notes = _check_fixed_keys(saved, expanded)
        profile = with_geometry(_with_taken_keys(trained, expanded))
        _check_figures(trained, profile)
        return BaseProfile(profile, notes)
    if not calibration_path(saved).exists():
        return BaseProfile(trained, notes=[])
    earlier = load_calibration(saved)
    return BaseProfile(earlier.base_profile or earlier.profile, notes=[])


def _check_measurements(trained: Profile, given: Profile) -> None:
    if set(given.measurements) != set(trained.measurements):
        raise HcmError(
            f"The profile's measurements are {', '.join(given.measurements)}, "
            f"but the model's are {', '.join(trained.measurements)}.",
            "To change them, train again.",
        )


def _check_named_columns(trained: Profile, given: Profile) -> None:
    """A misspelt one would have no effect, or make no table the last step's."""
    if trained.traces or trained.long.sites or trained.long.parameters:
        return  # the files' own columns are not all known from the profile
    known = [
        *trained.labels(),
        *given.labels(),
        *trained.inputs,
        *trained.all_targets(),
        *trained.route.last_step,
    ]
    known += [*origin_columns(trained), *(rule.column for rule in trained.derived.values())]
    for key, names in {"aliases": given.aliases, "route.last_step": given.route.last_step}.items():
        for name in names:
            if fold(name) not in map(fold, known):
                cause = f"{key} names {name!r}, which the model does not read. {suggest(name, known)}"
                raise HcmError(cause, "Use the name that the column had in training.")


def _check_fixed_keys(saved: SavedModel, given: Profile) -> list[str]:
    """Refuse a change that needs training, and return a note for each that may pass."""
    trained = settings_of(saved.model.profile)
    notes = []
    # A measurement's columns go first, since a change in them also changes what a pattern of inputs matches.
    for key, setting in sorted(settings_of(given).items(), key=lambda item: item[0] == ("inputs",)):
        if setting.rule is Rule.TAKEN or (setting.rule is not Rule.FIXED and not setting.is_given):
            continue
        changed = first_difference(key, trained[key].value, setting.value)
        if changed is None:
            continue
        text = f"{'.'.join(changed)} differs from training{_how(trained[key].value, setting.value)}."
        if setting.rule is not Rule.NOTED:
            raise HcmError(text, "To change it, train again. Otherwise put it back as model.json has it.")
        notes.append(f"{text} That has no effect until you train again.")
    return notes


def _check_figures(trained: Profile, given: Profile) -> None:
    """Zones and coordinates may change, but not the meaning of a figure that was learned."""
    for name in derived_measurements(trained):
        before = figure_of(trained, name)
        now = figure_of(given, name)
        pairs = zip(astuple(before.formula), astuple(now.formula), strict=True)
        if before.sites != now.sites or not all(np.array_equal(*pair) for pair in pairs):
            cause = f"measurements.{name} would be made from other sites or coordinates than in training."
            raise HcmError(
                cause, "To change them, train again. Otherwise put them back as model.json has them."
            )


def _how(trained: object, given: object) -> str:
    """The end of a sentence about two values that differ. Empty for whole sections."""
    if isinstance(trained, tuple) and isinstance(given, tuple):
        changes = {"adds": _only_in(given, trained), "lacks": _only_in(trained, given)}
        words = [f"{verb} {some(names)}" for verb, names in changes.items() if names]
        return f": it {' and '.join(words)}" if words else " in its order"
    if isinstance(trained, BaseModel | dict) or isinstance(given, BaseModel | dict):
        return ""
    return f": it is {_shown(given)}, and was {_shown(trained)}"


def _only_in(names: tuple[str, ...], others: tuple[str, ...]) -> list[str]:
    folded = {fold(name) for name in others}
    return [name for name in names if fold(name) not in folded]


def _shown(value: object) -> str:
    return "not set" if value is None else str(value)


def _with_taken_keys(trained: Profile, given: Profile) -> Profile:
    plain = trained.model_dump()
    for (*place, last), setting in settings_of(given).items():
        if setting.rule is Rule.TAKEN:
            _section_at(plain, place)[last] = setting.value
    for name in trained.measurements:
        plain["measurements"][name]["sites"] = placed_sites(trained, given, name)
    if not given.route.last_step:  # training fills it in
        plain["route"] = given.route.model_copy(update={"last_step": trained.route.last_step})
    if given.long.max_offset is None:  # likewise
        plain["long"]["max_offset"] = trained.long.max_offset
    return _validated(plain)


def _section_at(plain: JsonObject, place: list[str]) -> JsonObject:
    for key in place:
        plain = plain[key]
    return plain


def with_options(
    profile: Profile,
    percentile: float | None = None,
    per: str | None = None,
    tolerance: float | Mapping[str, float] | None = None,
    escapes: float | str | None = None,
) -> Profile:
    plain = profile.model_dump()
    if escapes is not None:
        plain["sampling"]["escapes"] = escapes
    if percentile is not None:
        plain["calibration"]["percentile"] = percentile
    if per is not None:
        plain["calibration"]["per"] = per
    for name, value in _by_name(tolerance, list(profile.measurements)).items():
        plain["measurements"][name]["tolerance"] = value
    return _validated(plain)


def _by_name(tolerance: float | Mapping[str, float] | None, names: list[str]) -> Mapping[str, float]:
    if tolerance is None:
        return {}
    if isinstance(tolerance, int | float):
        if len(names) > 1:
            remedy = f"Say which: --tolerance {names[0]}={tolerance:g}."
            raise UsageError(f"This model measures {', '.join(names)}.", remedy)
        return {names[0]: tolerance}
    for name in tolerance:
        if name not in names:
            raise UsageError(f"The model has no measurement {name!r}.", f"It has {', '.join(names)}.")
    return tolerance


def _validated(plain: JsonObject) -> Profile:
    try:
        return Profile.model_validate(plain)
    except ValidationError as error:
        first = error.errors()[0]
        keys = [str(part) for part in first["loc"] if not str(part).startswith("<")]  # not pydantic's tags
        cause = first["msg"].removeprefix("Value error, ")
        raise UsageError(f"{cause}.", where=".".join(keys) or None) from None
