"""The profile that a calibration follows: the model's own, changed by `--profile` and the other options."""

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
    suggest,
)
from hcm_monitor.storage.documents import JsonObject
from hcm_monitor.wafers.geometry import figure_of, with_geometry
from hcm_monitor.wording import some

_TRAIN_AGAIN = "To change {0}, train again. Otherwise put {0} back as model.json has {0}."


@dataclass(frozen=True)
class BaseProfile:
    """The profile before the command line's other options."""

    profile: Profile
    notes: list[str]  # on the keys that were given and have no effect


def base_profile(saved: SavedModel, given: Profile | None) -> BaseProfile:
    """Apply a `--profile` to the trained one, or refuse it. An earlier one stays until another is given."""
    trained = saved.model.profile
    if given is None:
        if not calibration_path(saved).exists():
            return BaseProfile(trained, notes=[])
        earlier = load_calibration(saved)
        return BaseProfile(earlier.base_profile or earlier.profile, notes=[])
    if set(given.measurements) != set(trained.measurements):
        raise HcmError(
            f"The profile's measurements are {', '.join(given.measurements)}, "
            f"but the model's are {', '.join(trained.measurements)}.",
            "To change them, train again.",
        )
    _check_named_columns(trained, given)
    given = _expand_like(trained, given)
    notes = _check_fixed_keys(trained, given)
    profile = with_geometry(_with_taken_keys(trained, given))
    _check_figures(trained, profile)
    return BaseProfile(profile, notes)


def _check_named_columns(trained: Profile, given: Profile) -> None:
    """Refuse a misspelt column, which would have no effect, or make no table the last step's."""
    if trained.traces or trained.long.sites or trained.long.parameters:
        return  # the files' own columns are not all known from the profile
    known = [*trained.labels(), *given.labels(), *trained.inputs, *trained.all_targets()]
    known += [*trained.route.last_step, *origin_columns(trained)]
    known += trained.point_columns()
    known += [rule.column for rule in trained.derived.values()]
    for key, names in {"aliases": given.aliases, "route.last_step": given.route.last_step}.items():
        for name in names:
            if fold(name) not in map(fold, known):
                cause = f"{key} names {name!r}, which the model does not read. {suggest(name, known)}"
                raise HcmError(cause, "Use the name that the column had in training.")


def _expand_like(trained: Profile, given: Profile) -> Profile:
    """Expand the patterns in `given` among the model's columns, with the spelling and order of training."""
    used = [*origin_columns(trained), *trained.inputs, *measurement_columns(trained)]
    known = {fold(column): column for column in used}
    reserved = {fold(name) for name in (*given.labels(), *derived_measurements(given))}
    named = {fold(name) for name in (*measurement_columns(given), *given.inputs, *origin_columns(given))}
    sites = {name: _expand(own.columns, known, reserved | named) for name, own in given.measurements.items()}
    taken = reserved | {fold(column) for columns in sites.values() for column in columns}

    measurements = {}
    for name, stated in given.measurements.items():
        update: dict[str, object] = {"columns": sites[name]}
        if isinstance(stated.origin, ColumnOrigin):
            origins = _expand(stated.origin.column, known, taken)
            trained_sites = trained.measurements[name].columns
            if len(origins) == len(sites[name]) and set(sites[name]) == set(trained_sites):
                origins = tuple(origins[sites[name].index(site)] for site in trained_sites)
            update["origin"] = ColumnOrigin(column=origins)
        measurements[name] = stated.model_copy(update=update).with_context_spelt_as(trained.columns.context)
    inputs = _expand(given.inputs, known, taken)
    return given.model_copy(update={"inputs": inputs, "measurements": measurements})


def _expand(names: Sequence[str], known: dict[str, str], taken: Collection[str]) -> tuple[str, ...]:
    """Expand patterns among `known`, which has columns by folded name. What matches none stays as it is."""
    free = [column for folded, column in known.items() if folded not in taken]
    columns = []
    for name in names:
        if fold(name) in known:
            columns.append(known[fold(name)])
        else:
            matching = [column for column in free if matches(name, column)]
            columns += sorted(matching, key=natural_order) or [name]
    return tuple(dict.fromkeys(columns))


def _check_fixed_keys(trained: Profile, given: Profile) -> list[str]:
    """Refuse a change that needs training, and return a note for each that may pass."""
    before = settings_of(trained)
    notes = []
    # A measurement's columns go first, since a change in them also changes what a pattern of inputs matches.
    for key, setting in sorted(settings_of(given).items(), key=lambda item: item[0] == ("inputs",)):
        if setting.rule is Rule.TAKEN or (setting.rule is not Rule.FIXED and not setting.is_given):
            continue
        if changed := first_difference(key, before[key].value, setting.value):
            text = f"{'.'.join(changed)} differs from training{_how(before[key].value, setting.value)}."
            if setting.rule is not Rule.NOTED:
                raise HcmError(text, _TRAIN_AGAIN.format("it"))
            notes.append(f"{text} That has no effect until you train again.")
    return notes


def _how(trained: object, given: object) -> str:
    """End a sentence about two values that differ. Nothing is said of whole sections."""
    if isinstance(trained, tuple) and isinstance(given, tuple):
        words = []
        for verb, names, others in (("adds", given, trained), ("lacks", trained, given)):
            folded = {fold(name) for name in others}
            if extra := [name for name in names if fold(name) not in folded]:
                words.append(f"{verb} {some(extra)}")
        return f": it {' and '.join(words)}" if words else " in its order"
    if isinstance(trained, BaseModel | dict) or isinstance(given, BaseModel | dict):
        return ""
    now, before = ("not set" if value is None else value for value in (given, trained))
    return f": it is {now}, and was {before}"


def _with_taken_keys(trained: Profile, given: Profile) -> Profile:
    plain = trained.model_dump()
    for (*place, last), setting in settings_of(given).items():
        if setting.rule is Rule.TAKEN:
            section = plain
            for key in place:
                section = section[key]
            section[last] = setting.value
    for name in trained.measurements:
        plain["measurements"][name]["sites"] = _placed_sites(trained, given, name)
    if not given.route.last_step:  # training fills it in
        plain["route"] = given.route.model_copy(update={"last_step": trained.route.last_step})
    if given.long.max_offset is None:  # likewise
        plain["long"]["max_offset"] = trained.long.max_offset
    return _validated(plain)


def _placed_sites(trained: Profile, given: Profile, name: str) -> dict[str, tuple[float, float]]:
    """Give each site's position as `given` states it, or else as a long table did in training."""
    columns = trained.measurements[name].columns
    stated = given.measurements[name].sites
    known = {fold(column) for column in columns}
    if unknown := [site for site in stated if fold(site) not in known]:
        cause = f"measurements.{name}.sites places {some(unknown)}, but its columns are {some(columns)}."
        raise HcmError(cause, "Correct or remove those sites.")
    from_logs = trained.measurements[name].sites if trained.long.has_coordinates else {}
    positions = {fold(site): position for site, position in (*from_logs.items(), *stated.items())}
    return {column: positions[fold(column)] for column in columns if fold(column) in positions}


def _check_figures(trained: Profile, given: Profile) -> None:
    """Refuse zones or coordinates that change the meaning of a figure that was learned."""
    for name in derived_measurements(trained):
        before = figure_of(trained, name)
        now = figure_of(given, name)
        pairs = zip(astuple(before.formula), astuple(now.formula), strict=True)
        if before.sites != now.sites or not all(np.array_equal(*pair) for pair in pairs):
            cause = f"measurements.{name} would be made from other sites or coordinates than in training."
            raise HcmError(cause, _TRAIN_AGAIN.format("them"))


def with_options(
    profile: Profile,
    percentile: float | None = None,
    per: str | None = None,
    tolerance: float | Mapping[str, float] | None = None,
    escapes: float | str | None = None,
) -> Profile:
    """Apply the command line's options to a profile."""
    plain = profile.model_dump()
    if escapes is not None:
        plain["sampling"]["escapes"] = escapes
    if percentile is not None:
        plain["calibration"]["percentile"] = percentile
    if per is not None:
        plain["calibration"]["per"] = per
    names = list(profile.measurements)
    if isinstance(tolerance, int | float):
        if len(names) > 1:
            remedy = f"Say which: --tolerance {names[0]}={tolerance:g}."
            raise UsageError(f"This model measures {', '.join(names)}.", remedy)
        tolerance = {names[0]: tolerance}
    for name, value in (tolerance or {}).items():
        if name not in names:
            raise UsageError(f"The model has no measurement {name!r}.", f"It has {', '.join(names)}.")
        plain["measurements"][name]["tolerance"] = value
    return _validated(plain)


def _validated(plain: JsonObject) -> Profile:
    try:
        return Profile.model_validate(plain)
    except ValidationError as error:
        first = error.errors()[0]
        keys = [str(part) for part in first["loc"] if not str(part).startswith("<")]  # not pydantic's tags
        cause = first["msg"].removeprefix("Value error, ")
        raise UsageError(f"{cause}.", where=".".join(keys) or None) from None
