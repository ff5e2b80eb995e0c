"""Specs that leave some of the recent lots out, or that seem to be misspelt."""

import difflib
from collections import defaultdict
from collections.abc import Iterator

import polars as pl

from hcm_monitor.alerts.observations import Observations
from hcm_monitor.alerts.records import Alert
from hcm_monitor.profile import Profile, fold
from hcm_monitor.readers.names import some
from hcm_monitor.table.columns import context_columns
from hcm_monitor.table.limits import deciding_column, left_without_spec

KINDS = ("missing_spec", "unused_spec")
_ALIKE = 0.75  # difflib's ratio: P-1 is like P1, and P9 is not like P2


def check(seen: Observations) -> Iterator[Alert]:
    profile = seen.profile
    if any(measurement.by_context for measurement in profile.measurements.values()):
        contexts = seen.lot_means.select(context_columns(profile).values()).unique()
        yield from _missing(contexts, profile)
        yield from _unused(contexts, seen.trained_on, profile)


def _missing(contexts: pl.DataFrame, profile: Profile) -> Iterator[Alert]:
    """Nothing can flag their wafers, and no answer can stand for a spec."""
    names: dict[tuple[str, tuple[str, ...]], list[str]] = defaultdict(list)
    for name in profile.measurements:
        for by, rows in left_without_spec(contexts, profile, name).items():
            if rows.any():
                values = contexts[deciding_column(by, profile)].filter(rows).fill_null("")
                names[by, tuple(values.unique().sort())].append(name)
    for (by, own), subjects in names.items():
        text = (
            f"No spec of {some(subjects)} covers {by} {some([value or '(none)' for value in own])}, "
            "so those wafers were not checked against one. Give the spec an entry or a default, "
            "or `{}` for no limits, and run `calibrate --profile`."
        )
        yield Alert("missing_spec", text, "blind_spot", subjects=subjects, column=by, values=list(own))


def _unused(contexts: pl.DataFrame, trained_on: pl.DataFrame, profile: Profile) -> Iterator[Alert]:
    """A limit set for a value that no wafer has, while some go without one of their own.

    It may be for a product still to come, so it counts only if it is a near miss or leaves wafers unchecked.
    """
    for name, measurement in profile.measurements.items():
        for key, setting in measurement.by_context.items():
            column = deciding_column(setting.by, profile)
            recent = set(contexts[column].drop_nulls())
            unused = sorted(set(setting.values) - recent - set(trained_on[column].unique()))
            without = sorted(recent - set(setting.values))
            if setting.default is not None:
                spellings = [fold(value) for value in without]
                unused = [
                    each for each in unused if difflib.get_close_matches(fold(each), spellings, cutoff=_ALIKE)
                ]
            if unused and without:
                text = (
                    f"The {key} of {name} is set for {setting.by} {some(unused)}, which no wafer has, "
                    f"and not for {some(without)}. Check the spelling, and run `calibrate --profile`."
                )
                yield Alert("unused_spec", text)
