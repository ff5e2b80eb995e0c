"""Older results as they would be today, after a change in how some inputs act.

Dropping them would also drop all that they teach of the inputs and sites that did not change.
"""

from dataclasses import dataclass
from datetime import datetime

import numpy as np
import polars as pl

from hcm_monitor.logs import Wafers
from hcm_monitor.method import Bools, Floats, Ints
from hcm_monitor.method.terms import find_terms, values_of, weights_of
from hcm_monitor.model.model import Model
from hcm_monitor.table.columns import lot_codes

_MOST_WAFERS = 5_000  # since the change: the latest


@dataclass(frozen=True)
class Restated:
    wafers: Wafers
    before: dict[str, datetime]  # by measurement, where anything was restated


def restate(wafers: Wafers, model: Model, changes: dict[str, datetime]) -> Restated:
    """`wafers` are oldest first. A change of level alone is left to incidents."""
    if not changes:
        return Restated(wafers, {})
    x = wafers.numbers(model.encoder.inputs)
    features = model.encoder.features(x, model.encoder.levels(wafers))
    scores = model.knowing([model.known_from(wafers)]).predict(wafers, x).scores
    is_refused = model.refusals(wafers, x).is_not_null().to_numpy()
    is_strange = np.any([is_refused, *model.encoder.new_context(wafers).values()], 0)
    values = wafers.values.to_dict()
    before = {}
    for name, time in changes.items():
        sites, target = model.profile.measurements[name].columns, model.targets[name]
        if not sites or target.classes:
            continue
        errors = target.without_wild(target.read(wafers)) - scores[name].prediction
        errors[is_strange] = np.nan
        is_early = (wafers.ids["time"] < time).fill_null(True).to_numpy()
        moves = _moves(features, errors, is_early, lot_codes(wafers.ids))
        if moves is not None:
            values |= {
                site: values[site] + pl.Series(move * is_early)
                for site, move in zip(sites, moves.T, strict=True)
            }
            before[name] = time
    return Restated(Wafers(wafers.ids, pl.DataFrame(values)), before)


def _moves(features: Floats, errors: Floats, is_early: Bools, lot: Ints) -> Floats | None:
    """What the change does to each wafer and site; None if no input explains it."""
    is_read = ~np.isnan(errors).all(1)
    late = np.flatnonzero(is_read & ~is_early)[-_MOST_WAFERS:]
    early = np.flatnonzero(is_read & is_early)
    if not len(late) or not len(early):
        return None
    features = features.clip(features[late].min(0), features[late].max(0))  # nothing is known beyond
    terms = find_terms(features[late], errors[late], lot[late])
    if len(terms) == 1:
        return None
    values = values_of(terms, features)
    return values @ (weights_of(values[late], errors[late]) - weights_of(values[early], errors[early]))
