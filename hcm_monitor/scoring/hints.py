"""Why a wafer stands out. These are hints from correlations, not causes.

`x` is the raw inputs, (wafers, inputs), and `levels` is the context, one-hot.
"""

import numpy as np
import polars as pl

from hcm_monitor.alerts.faults.sensors import SensorFault
from hcm_monitor.logs import Wafers
from hcm_monitor.logs.quick_frames import repeated
from hcm_monitor.method import Bools, Floats, Ints
from hcm_monitor.model.blocks import BLOCK
from hcm_monitor.model.encoding import Encoder
from hcm_monitor.model.model import Block, Model
from hcm_monitor.model.network import Head
from hcm_monitor.table.columns import each_measurement

_MOST_HINTS = 3  # of each kind, per wafer
_UNUSUAL = 3.3  # standard deviations; a little more where there are many inputs
_TIE = 0.75  # standard deviations
_NEVER_VARIED = 1e12  # stands for the distance of an input that was constant in training
_RAISES = 1.1  # times the u that the wafer would have with the input at its median
_READING = {"input": pl.String(), "value": pl.Float64(), "low": pl.Float64(), "high": pl.Float64()}
_UNUSUAL_INPUTS = pl.List(pl.Struct({**_READING, "sigmas": pl.Float64}))
_RAISES_U = pl.List(pl.Struct({**_READING, "measurement": pl.String, "factor": pl.Float64}))


def unusual_inputs(encoder: Encoder, x: Floats, levels: Floats, furthest: Floats, scored: Bools) -> pl.Series:
    """The inputs furthest from what the context and the other inputs imply, or from their usual range."""
    least = _UNUSUAL + 0.15 * np.log(x.shape[1])
    is_changed = encoder.changed_constants(x)
    shown = np.flatnonzero(scored & ((furthest >= least) | is_changed.any(1)))
    if not len(shown):
        return repeated(None, _UNUSUAL_INPUTS, len(x), "unusual_inputs")
    z = encoder.novelty.standardise(x[shown], levels[shown])
    distance = np.maximum(np.abs(encoder.novelty.surprise(z)), np.abs(z))
    distance[is_changed[shown]] = _NEVER_VARIED
    distance[np.isnan(x[shown]) | (distance < least)] = 0

    # One bad sensor makes its partners look about as wrong. Of those, name first the one that the
    # others pin down most tightly: the smallest fault would explain it.
    worst = distance.max(1, keepdims=True)
    is_tied = (distance > worst - _TIE) & (distance > 0)
    suspicion = np.where(is_tied, worst + np.diag(encoder.novelty.precision), distance)
    rows, inputs = _highest(suspicion, above=0)

    sigmas = distance[rows, inputs]
    sigmas[sigmas == _NEVER_VARIED] = np.nan
    found = _readings(encoder, x, shown[rows], inputs).with_columns(
        sigmas=pl.Series(sigmas, nan_to_null=True)
    )
    return _list_per_wafer(found, len(x)).alias("unusual_inputs")


def raises_u(model: Model, wafers: Wafers, x: Floats, table: pl.DataFrame, rows: Ints) -> pl.Series:
    """For these rows of `table`, the inputs that raise u most, in the measurement nearest its threshold."""
    if not len(rows):
        return repeated(None, _RAISES_U, len(x), "raises_u")
    names = list(model.targets)
    nearness = table[rows, :].select(columns.u_over_threshold for columns in each_measurement(model.profile))
    nearest = nearness.to_numpy().argmax(1)  # (rows,) a place in `names`

    factors = np.ones((len(rows), x.shape[1]))

    def fill_in(block: Block) -> None:
        head_inputs = model.network.head_inputs(block.features, block.given_origins)
        for place in np.unique(nearest[block.rows]):
            name = model.head_behind(names[place])
            chosen = nearest[block.rows] == place
            features = head_inputs[name].features[chosen]
            origin = head_inputs[name].origin[chosen]
            factors[block.rows][chosen] = _u_factors(model.network.heads[name], origin, features, x.shape[1])

    model.on_blocks(fill_in, wafers.take(rows), x[rows])
    places, inputs = _highest(factors, above=_RAISES)
    found = _readings(model.encoder, x, rows[places], inputs).with_columns(
        measurement=pl.Series(names).gather(nearest[places]),
        factor=pl.Series(factors[places, inputs], nan_to_null=True),
    )
    return _list_per_wafer(found, len(x)).alias("raises_u")


def _u_factors(head: Head, origin: Floats, features: Floats, inputs: int) -> Floats:
    """(wafers, inputs): u as it is, over u with that input at its median."""
    u = head.finish(origin, head(features)).u
    at_median = np.empty(len(features) * inputs)
    for start in range(0, len(at_median), BLOCK):
        wafer, changed = np.divmod(np.arange(start, min(start + BLOCK, len(at_median))), inputs)
        trials = features[wafer]
        trials[np.arange(len(trials)), changed] = 0  # the median, once encoded
        at_median[start : start + BLOCK] = head.finish(origin[wafer], head(trials)).u
    return np.asarray(u[:, None] / at_median.reshape(-1, inputs).clip(1e-30))


def unprecedented_in_words(
    encoder: Encoder, wafers: Wafers, x: Floats, faults: list[tuple[SensorFault, Bools]]
) -> pl.Series:
    """The first thing about each wafer that training never saw; null if there is none."""
    notes = [pl.lit(None, pl.String)]
    for name, is_new in encoder.new_context(wafers).items():
        value = pl.lit(wafers.column(name)).fill_null("(none)")
        notes.append(pl.when(pl.Series(is_new)).then(pl.lit(f"{name} ") + value + " is new to the model"))
    by_input = {
        " changed, and was constant in training": encoder.changed_constants(x),
        " has no reading, and always had one in training": encoder.new_gaps(x),
    }
    for text, applies in by_input.items():
        if applies.any():
            first_input = pl.lit(pl.Series(encoder.inputs).gather(applies.argmax(1)))
            notes.append(pl.when(pl.Series(np.any(applies, axis=1))).then(first_input + text))
    for fault, rows in faults:
        notes.append(pl.when(pl.Series(rows)).then(pl.lit(fault.note)))
    return wafers.ids.with_columns(note=pl.coalesce(notes))["note"]


def _highest(scores: Floats, above: float) -> tuple[Ints, Ints]:
    """Row and column of each row's few highest scores, highest first."""
    rows = np.flatnonzero((scores > above).any(1))
    best = np.argsort(-scores[rows], axis=1, kind="stable")[:, :_MOST_HINTS]
    which_row, place = np.nonzero(np.take_along_axis(scores[rows], best, 1) > above)
    return rows[which_row], best[which_row, place]


def _readings(encoder: Encoder, x: Floats, rows: Ints, inputs: Ints) -> pl.DataFrame:
    """One line for each pair of a row and an input."""
    readings = {
        "row": rows,
        "input": pl.Series(encoder.inputs, dtype=pl.String).gather(inputs),
        "value": x[rows, inputs],
        "low": encoder.low[inputs],
        "high": encoder.high[inputs],
    }
    return pl.DataFrame(readings, nan_to_null=True)


def _list_per_wafer(readings: pl.DataFrame, wafers: int) -> pl.Series:
    """Each wafer's readings as a list of structs; null where it has none."""
    lists = readings.group_by("row").agg(hints=pl.struct(pl.exclude("row")))
    places = repeated(None, pl.Int64(), wafers).scatter(lists["row"], np.arange(lists.height))
    return lists["hints"].gather(places)
