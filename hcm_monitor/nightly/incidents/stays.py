"""A stay is the wafers of one lot that came on one night with one context. Incidents are made of stays."""

from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np
import polars as pl

from hcm_monitor.logs import Wafers
from hcm_monitor.method import Bools, Floats, Ints
from hcm_monitor.model.model import Model
from hcm_monitor.profile import Profile

MOST_STAYS = 2000  # the latest, in which shifts are looked for
WRONG_DATE = timedelta(days=300)  # from where it should be


@dataclass(frozen=True)
class Where:
    """A context value, a gauge, or with neither set the whole line."""

    column: str = ""
    value: str = ""


def context_keys(profile: Profile) -> dict[str, str]:
    """Each context column's name in a table of stays."""
    return {name: f"context_{name}" for name in profile.columns.context}


def input_keys(model: Model) -> list[str]:
    return [f"mean_{name}" for name in model.encoder.inputs]


def stay_schema(model: Model) -> pl.Schema:
    """`time` and `last` are those of its first and last wafer."""
    ids = {"lot": pl.String(), "time": pl.Datetime("us"), "last": pl.Datetime("us"), "run": pl.Int64()}
    context = dict.fromkeys(context_keys(model.profile).values(), pl.String())
    return pl.Schema(ids | context | dict.fromkeys(input_keys(model), pl.Float64()))


def stays_in(wafers: Wafers, model: Model) -> pl.DataFrame:
    """Of some whole lots' wafers that are new and can be scored. Only the latest have their inputs."""
    encoder = model.encoder
    x = wafers.numbers(encoder.inputs)
    is_kept = (model.refusals(wafers, x).is_null() & wafers.ids["revised"]).to_numpy()
    keys = context_keys(model.profile)
    rows = wafers.ids.select("lot", "time").with_row_index()
    rows = rows.with_columns(wafers.column(name).alias(key) for name, key in keys.items()).filter(is_kept)
    stays = rows.group_by("lot", *keys.values()).agg("index", pl.col("time").min(), last=pl.col("time").max())
    stays = stays.sort("time", "lot", *keys.values(), nulls_last=True)
    latest = stays.tail(MOST_STAYS)

    order = latest["index"].explode().drop_nulls().cast(pl.Int64).to_numpy()
    counts = latest["index"].list.len().cast(pl.Int64).to_numpy()
    starts = counts.cumsum() - counts
    # A gap is filled in, or the means of inputs that go together would seem to disagree.
    filled = encoder.filled(x, encoder.levels(wafers))
    means = _sums(filled, order, starts) / counts[:, None]
    if filled is not x:
        means[_sums(~np.isnan(x), order, starts) == 0] = np.nan
    latest = latest.hstack(pl.DataFrame(means, schema=input_keys(model), orient="row", nan_to_null=True))
    table = pl.concat([stays.head(stays.height - latest.height), latest], how="diagonal")
    return table.with_columns(run=0).select(stay_schema(model).names()).cast(stay_schema(model))


def _sums(values: Floats | Bools, order: Ints, starts: Ints) -> Floats:
    """Along the transposed table, since that is how its cells lie in memory."""
    return np.add.reduceat(values.T.take(order, axis=1), starts, axis=1, dtype=float).T


def timed(stays: pl.DataFrame, run: int, before: datetime | None, now: datetime) -> pl.DataFrame:
    """Tonight's, as they are stored. One with no time, or a wrong one, takes the line's clock.

    `before` is that clock on the night before, and `now` tonight.
    """
    time = pl.col("time")
    is_wrong = (time - now > WRONG_DATE) | (pl.lit(before, pl.Datetime("us")) - time > WRONG_DATE).fill_null(
        False
    )
    start = pl.when(~is_wrong).then(time).fill_null(now)
    last = pl.when(~is_wrong & (pl.col("last") - now <= WRONG_DATE)).then("last").otherwise(start)
    return stays.with_columns(time=start, last=last, run=pl.lit(run, pl.Int64))


def as_wafers(stays: pl.DataFrame, model: Model) -> Wafers:
    """One for each stay, with its context and its mean inputs."""
    keys = context_keys(model.profile) | dict(zip(model.encoder.inputs, input_keys(model), strict=True))
    ids = stays.select("lot", "time", wafer=pl.lit(""))
    return Wafers(ids, pl.DataFrame({name: stays.get_column(key) for name, key in keys.items()}))


def is_at(where: Where, profile: Profile) -> pl.Expr:
    """Of a table of stays, or of the results' cells, which have a `gauge` too."""
    if not where.column:
        return pl.repeat(True, pl.len())
    if where.column in profile.columns.context:
        return pl.col(context_keys(profile)[where.column]).fill_null("") == where.value
    if where.column == profile.columns.gauge:
        return pl.col("gauge").eq_missing(where.value)
    return pl.repeat(False, pl.len())  # a column that only an earlier profile had
