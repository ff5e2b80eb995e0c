"""Which columns must not be inputs: the useless, the leaks, and those not known in time."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hcm_monitor.drafting import vocabulary
from hcm_monitor.drafting.draft import POSITION_INPUT, Draft
from hcm_monitor.logs import Wafers
from hcm_monitor.logs.column_roles import measurement_columns
from hcm_monitor.profile import Profile, fold

Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]

SHORT_RUN = 20  # so few consecutive numbers need not be a counter

LEAK = 0.9995  # a correlation that rounding alone explains
UPSTREAM_LEAK = 1 - 1e-7  # an incoming measurement may rightly follow the target closely
RANKS_AGREE = 0.99
MIN_PAIRS = 10  # fewer correlate by chance
MAX_PAIRS = 5000  # more add time but no certainty

# An input comes from the gauge if it is present on the measured wafers, and hardly ever on the others.
MIN_UNMEASURED = 5
MAX_SHARE_ON_UNMEASURED = 0.05
MIN_SHARE_ON_MEASURED = 0.5

_SITE = r"x-?[\d.]+_y-?[\d.]+|\d+|cent(?:er|re)|edge|left|right|top|bottom"


def screen_inputs(draft: Draft, wafers: Wafers, profile: Profile) -> None:
    """Take out of the draft's inputs what the wafers show to be useless or not known in time."""
    targets = measurement_columns(profile)
    draft.all_columns = list(dict.fromkeys([*draft.all_columns, *profile.inputs, *targets]))

    # Patterns, such as a signal's summaries, are not screened.
    resolved = {fold(name) for name in profile.inputs}
    columns = set(wafers.values.columns) - {POSITION_INPUT}
    candidates = [name for name in draft.inputs if fold(name) in resolved and name in columns]

    left_out = {}
    for name in candidates:
        if reason := why_useless(name, wafers.column(name)):
            left_out[name] = reason
    candidates = [name for name in candidates if name not in left_out]
    upstream = {name for name in candidates if name in draft.upstream or vocabulary.UPSTREAM.fits(name)}
    left_out |= _find_leaks(wafers, candidates, upstream, profile)
    candidates = [name for name in candidates if name not in left_out]

    draft.left_out |= left_out
    draft.commented_out += _known_too_late(wafers, candidates, upstream, targets)
    draft.inputs = [name for name in draft.inputs if name not in left_out and name not in draft.commented_out]
    if draft.inputs == [POSITION_INPUT]:
        draft.inputs = []


def why_useless(name: str, column: pl.Series) -> str | None:
    values = column.alias("").drop_nulls()  # polars takes a name like ^P$ for a regex
    if values.is_empty():
        return "empty"
    if values.n_unique() == 1 and len(values) > 1:
        return "constant"
    long_and_complete = len(values) > SHORT_RUN and len(values) == len(column)
    is_counter = long_and_complete and (values.sort().diff().drop_nulls() == 1).all()
    if is_counter or vocabulary.ID_OR_COUNTER.fits(name):
        return "an id or a row counter"
    return None


def _find_leaks(
    wafers: Wafers, inputs: Sequence[str], upstream: set[str], profile: Profile
) -> dict[str, str]:
    """Inputs that are a target, or a figure computed from its sites, in other units perhaps."""
    leaks: dict[str, str] = {}
    for measurement_name, measurement in profile.measurements.items():
        if measurement.kind != "number":
            continue
        sites = wafers.numbers(measurement.columns)  # (wafers, sites)
        measured = np.flatnonzero(np.isfinite(sites).all(axis=1))[:MAX_PAIRS]
        if len(measured) < MIN_PAIRS:
            continue
        labels = list(measurement.columns)
        figures = list(sites[measured].T)
        for label, figure in _figures_of_sites(sites[measured]).items():
            labels.append(f"the {label} of {measurement_name}'s sites")
            figures.append(figure)
        stacked = np.column_stack(figures)  # (measured, figures)

        readings = wafers.take(measured).numbers(inputs)  # (measured, inputs)
        for name, values in zip(inputs, readings.T, strict=True):
            correlations = _correlations(values, stacked)
            limit = UPSTREAM_LEAK if name in upstream else LEAK
            if correlations.max() >= limit:
                closest = labels[int(correlations.argmax())]
                leaks.setdefault(name, f"leaks the target: it follows {closest}")
    return leaks


def _figures_of_sites(sites: Floats) -> Mapping[str, Floats]:
    """What a gauge may report beside its sites. (wafers, sites) to (wafers,) each."""
    if sites.shape[1] == 1:
        return {}
    mean = sites.mean(axis=1)
    deviation = sites.std(axis=1)
    span = np.ptp(sites, axis=1)
    level = np.where(mean == 0, 1, np.abs(mean))
    return {
        "mean": mean,
        "median": np.median(sites, axis=1),
        "range": span,
        "deviation": deviation,
        "minimum": sites.min(axis=1),
        "maximum": sites.max(axis=1),
        "relative range": span / level,
        "relative deviation": deviation / level,
    }


def _correlations(values: Floats, figures: Floats) -> Floats:
    """(figures,). Ranks must agree too, since one shared outlier is enough for a high correlation."""
    present = np.isfinite(values)
    if present.sum() < MIN_PAIRS:
        return np.zeros(1)
    columns = np.column_stack([values[present], figures[present]])
    linear = _correlations_with_first(columns)
    if linear.max() < LEAK:
        return linear
    ranks = pl.DataFrame(columns).select(pl.all().rank()).to_numpy()
    return np.where(_correlations_with_first(ranks) > RANKS_AGREE, linear, 0)


def _correlations_with_first(columns: Floats) -> Floats:
    centred = columns - columns.mean(axis=0)
    lengths = np.maximum(np.linalg.norm(centred, axis=0), 1e-300)  # a constant correlates with nothing
    unit = centred / lengths
    return np.asarray(np.abs(unit[:, 0] @ unit[:, 1:]))


def _known_too_late(
    wafers: Wafers, inputs: Sequence[str], upstream: set[str], targets: Sequence[str]
) -> list[str]:
    """Inputs that will not be known before the wafer is measured, going by their names and their gaps."""
    measured = np.any([_has_value(wafers, name) for name in targets], axis=0)
    split_targets = [_stem_and_site(name) for name in targets]
    target_stems = {stem for stem, _ in split_targets}
    target_sites = {site for _, site in split_targets if not site.isdigit()}  # sensors are numbered too

    def named_like_a_result(name: str) -> bool:
        if name in upstream:
            return False
        stem, site = _stem_and_site(name)
        if site and (stem in target_stems or site in target_sites):
            return True
        return vocabulary.FINISHED.fits(name) or vocabulary.VERDICT.fits(name)

    def only_on_measured_wafers(name: str) -> bool:
        if (~measured).sum() < MIN_UNMEASURED:
            return False
        present = _has_value(wafers, name)
        rare_on_others = present[~measured].mean() < MAX_SHARE_ON_UNMEASURED
        return bool(rare_on_others and present[measured].mean() > MIN_SHARE_ON_MEASURED)

    return [name for name in inputs if named_like_a_result(name) or only_on_measured_wafers(name)]


def _has_value(wafers: Wafers, name: str) -> Bools:
    return wafers.column(name).is_not_null().to_numpy()


def _stem_and_site(name: str) -> tuple[str, str]:
    """`thk_07` gives `thk` and `07`; a name with no site gives itself and nothing."""
    found = re.fullmatch(rf"(.{{2,}}?)[_ ]({_SITE})", name.lower())
    return (found[1], found[2]) if found else (name.lower(), "")
