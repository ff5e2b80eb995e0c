"""Why a wafer stands out. These are hints from correlations, not causes."""

import numpy as np
import polars as pl

from hcm_monitor.logs import Wafers
from hcm_monitor.method import Bools, Floats, Ints, hcm
from hcm_monitor.model.encoding import Encoder
from hcm_monitor.model.model import BLOCK, Model, given_origins
from hcm_monitor.model.network import Head

MOST = 3  # hints of each kind per wafer
_UNUSUAL, _TIE = 3.3, 0.75  # standard deviations
_NEVER_VARIED = 1e12
_RAISES = 1.1  # times the u that the wafer would have with the input at its median


def _lists(name: str, wafers: int, found: pl.DataFrame) -> pl.Series:
    """Rows of (at, ...) as a list of structs per wafer, null where there are none."""
    lists = found.group_by("at", maintain_order=True).agg(pl.struct(pl.exclude("at")).alias(name))
    every = pl.DataFrame({"at": np.arange(wafers)})
    return every.join(lists, on="at", how="left", maintain_order="left")[name]


def _top(score: Floats, least: float) -> tuple[Ints, Ints]:
    """Row and column of each row's highest scores above `least`, highest first."""
    rows = np.flatnonzero((score > least).any(1))
    best = np.argsort(-score[rows], axis=1, kind="stable")[:, :MOST]
    at, place = np.nonzero(np.take_along_axis(score[rows], best, 1) > least)
    return rows[at], best[at, place]


def _readings(encoder: Encoder, x: Floats, at: Ints, column: Ints) -> dict[str, pl.Series | Floats]:
    name = pl.Series(encoder.inputs, dtype=pl.String).gather(column)
    return {"input": name, "value": x[at, column], "low": encoder.low[column], "high": encoder.high[column]}


def unusual_inputs(encoder: Encoder, x: Floats, z: Floats, scored: Bools) -> pl.Series:
    """The inputs furthest from what the context and the other inputs imply, or from their usual range."""
    far = np.maximum(np.abs(encoder.novelty.surprise(z)), np.abs(z))
    far[encoder.changed_constants(x)] = _NEVER_VARIED
    far[np.isnan(x) | ~scored[:, None]] = 0
    far[far < _UNUSUAL + 0.15 * np.log(x.shape[1])] = 0
    # One bad sensor makes its partners look about as wrong. Of those, name first the one that the
    # others pin down most tightly: the smallest fault would explain it.
    worst = far.max(1, keepdims=True)
    tied = (far > worst - _TIE) & (far > 0)
    at, column = _top(np.where(tied, worst + np.diag(encoder.novelty.precision), far), 0)
    sigmas = np.where(far[at, column] == _NEVER_VARIED, np.nan, far[at, column])
    found = pl.DataFrame({"at": at, **_readings(encoder, x, at, column), "sigmas": sigmas}, nan_to_null=True)
    return _lists("unusual_inputs", len(x), found)


def _u_ratios(head: Head, features: Floats, inputs: int) -> Floats:
    """(wafers, inputs): u as it is, over u with that input at its median, which is encoded as 0."""
    u, ratios = hcm.scores(head(features)).u, np.ones((len(features), inputs))
    for i in range(inputs):
        kept, features[:, i] = features[:, i].copy(), 0
        ratios[:, i] = u / np.maximum(hcm.scores(head(features)).u, 1e-30)
        features[:, i] = kept
    return ratios


def raises_u(
    model: Model, wafers: Wafers, x: Floats, record: pl.DataFrame, table: pl.DataFrame, rows: Ints
) -> pl.Series:
    """For these rows, the inputs that raise u most, in the measurement nearest its threshold."""
    names, inputs = list(model.targets), len(model.encoder.inputs)
    nearness = table[rows, :].select(pl.col(f"u_{m}") / pl.col(f"threshold_{m}") for m in names).to_numpy()
    worst, ratios, chosen = nearness.argmax(1), np.ones((len(rows), inputs)), wafers.take(rows)
    levels, earlier = model.encoder.levels(chosen), model.earlier_features(chosen, record)
    given = given_origins(model.profile, model.targets, chosen, levels)
    for part in (np.arange(at, min(at + BLOCK, len(rows))) for at in range(0, len(rows), BLOCK)):
        features = model.features(x[rows[part]], levels[part], earlier[part])
        heads = model.network.head_inputs(features, {name: origin[part] for name, origin in given.items()})
        for i in np.unique(worst[part]):
            mine = worst[part] == i
            ratios[part[mine]] = _u_ratios(model.network.heads[names[i]], heads[names[i]][1][mine], inputs)
    at, column = _top(ratios, _RAISES)
    measurement = pl.Series(names).gather(worst[at])
    found = {"at": rows[at], **_readings(model.encoder, x, rows[at], column), "measurement": measurement}
    return _lists("raises_u", len(x), pl.DataFrame(found | {"factor": ratios[at, column]}, nan_to_null=True))


def unprecedented_in_words(encoder: Encoder, wafers: Wafers, x: Floats, silent: list[str]) -> pl.Series:
    """The first thing about each wafer that training never saw; null if there is none."""
    words = [pl.lit(None, pl.String)]
    for name, new in encoder.new_context(wafers).items():
        value = pl.lit(wafers.column(name)).fill_null("(none)")
        words.append(pl.when(pl.Series(new)).then(pl.lit(f"{name} ") + value + " is new to the model"))
    for found, text in (
        (encoder.changed_constants(x), " changed, and was constant in training"),
        (encoder.new_gaps(x), " has no reading, and always had one in training"),
    ):
        if found.any():
            first = pl.lit(pl.Series(encoder.inputs).gather(found.argmax(1)))
            words.append(pl.when(pl.Series(found.sum(1) > 0)).then(first + text))
    words += [pl.lit(f"{name} has no reading on any wafer of this run") for name in silent[:1]]
    return wafers.ids.with_columns(note=pl.coalesce(words))["note"]
