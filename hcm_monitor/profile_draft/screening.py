"""Which columns must not be inputs: the useless, the leaks, and those not known in time."""

import re
from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hcm_monitor.profile import Profile, fold
from hcm_monitor.profile_draft import vocabulary
from hcm_monitor.profile_draft.draft import POSITION_INPUT, Draft
from hcm_monitor.profile_draft.leaks import find_companions, find_grades, find_leaks
from hcm_monitor.readers.names import measurement_columns
from hcm_monitor.wafers import Wafers

Bools = NDArray[np.bool_]

SHORT_RUN = 20  # so few consecutive numbers need not be a counter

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
    leaks = find_leaks(wafers, candidates, draft.upstream, profile)
    left_out |= leaks
    not_upstream = [name for name in candidates if name not in upstream]
    context = [name for name in draft.context if name in columns and name not in draft.ids.wafer]
    left_out |= find_grades(wafers, not_upstream, context, profile)
    draft.context = [name for name in draft.context if name not in left_out]
    candidates = [name for name in candidates if name not in left_out]

    draft.left_out |= left_out
    too_late = set(_known_too_late(wafers, candidates, upstream, targets))
    numeric_targets = [name for name in targets if wafers.column(name).dtype.is_numeric()]
    suspects = [name for name in candidates if name not in upstream]
    too_late |= find_companions(wafers, suspects, targets=numeric_targets, leaks=leaks)
    draft.commented_out += [name for name in candidates if name in too_late]
    draft.inputs = [name for name in draft.inputs if name not in left_out and name not in draft.commented_out]
    for name in (*left_out, *draft.commented_out):
        draft.placeholders.pop(name, None)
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
