from hcm_monitor.profile.forms import ByContext, Limits
from hcm_monitor.profile.measurement import Measurement, SpecLimits
from hcm_monitor.wording import listed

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
