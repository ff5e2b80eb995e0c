"""The profile that a calibration follows: the model's own, changed by `--profile` and the other options."""

from collections.abc import Mapping

from pydantic import ValidationError

from hcm_monitor.calibration.record import load_calibration
from hcm_monitor.errors import HcmError, UsageError
from hcm_monitor.model.saved import SavedModel
from hcm_monitor.profile import Profile
from hcm_monitor.storage.migrations import JsonObject


def base_profile(saved: SavedModel, given: Profile | None) -> Profile:
    """Specs from an earlier `--profile` stay until another is given."""
    if given is not None:
        return _with_limits(saved.model.profile, given)
    try:
        return load_calibration(saved).base_profile or saved.model.profile
    except HcmError:
        return saved.model.profile


def _with_limits(trained: Profile, new: Profile) -> Profile:
    """The trained profile with the specs, tolerances, units and promise of `new`."""
    if set(new.measurements) != set(trained.measurements):
        raise HcmError(
            f"The profile measures {', '.join(new.measurements)}, "
            f"but the model {', '.join(trained.measurements)}.",
            "Only specs, tolerances and calibration can change without training again.",
        )
    plain = trained.model_dump()
    plain["calibration"] = new.calibration.model_dump()
    for name, measurement in new.measurements.items():
        plain["measurements"][name] |= measurement.model_dump(include={"spec", "tolerance", "unit"})
    return _validated(plain)


def with_options(
    profile: Profile, percentile: float | None, per: str | None, tolerance: float | Mapping[str, float] | None
) -> Profile:
    plain = profile.model_dump()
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
        raise UsageError(f"{first['msg']}.", where=".".join(keys) or None) from None
