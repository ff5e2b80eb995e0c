"""The lot means: a table with a row for each lot and context, in the order of time.

Besides `lot` and the context it has the `time` of the first wafer, the `run` that last added to the row, the
number of `wafers`, and the columns below. Only the latest rows have the arrays, which are by input.
"""

import re
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Self

import numpy as np
import polars as pl

from hcm_monitor.calibration.record import CalibratedModel
from hcm_monitor.model.model import Model
from hcm_monitor.profile import Profile
from hcm_monitor.readers.frames import first_rows, repeated
from hcm_monitor.stats import Bools, Floats
from hcm_monitor.table.columns import context_columns, identity
from hcm_monitor.wafers import Wafers

LAST = "(last)"  # the time of the last wafer
MEANS = "(means)"  # an array, NaN for an input with no reading
RANGES = ("(readings)", "(lowest)", "(highest)")  # arrays
FAULTS = "(faults)"  # of its sensors
HAD_WARNING = "(doubted)"  # some wafer was uncertain or unfamiliar
SCORED_BY = "(scored by)"  # the model and calibration that said so
LOT_TIME = "(lot time)"  # in a table of wafers: the `time` of each one's row here
GAUGE = "(gauge)"  # in a table of one measurement's results

WINDOW = timedelta(days=30)  # of the line's time, that checks and drift correction look back on
_FEWEST_LOTS = 300  # rows that the window keeps however old they are, for a slow or stopped line
_MOST_SEARCHED = 2000  # the latest rows, that have their means. Also the window of logs without times
MOST_LOTS = 20_000
WRONG_DATE = timedelta(days=300)  # from where it should be
_MOST_WITH_RANGES = 600
SAME_PASS = timedelta(days=1)  # wafers of a lot that come further apart have a row of their own
_OF_THE_PRODUCT = re.compile(r"product|recipe|part|device|customer|type|grade|size|diameter", re.IGNORECASE)
_TICK = timedelta(microseconds=1)


def lot_means_schema(model: Model) -> pl.Schema:
    schema = pl.Schema({"lot": pl.String(), "time": pl.Datetime("us"), LAST: pl.Datetime("us")})
    schema.update(dict.fromkeys(context_columns(model.profile).values(), pl.String()))
    schema.update(wafers=pl.Int64())
    schema.update(dict.fromkeys([MEANS, *RANGES], pl.Array(pl.Float64, len(model.encoder.inputs))))
    schema.update({FAULTS: pl.List(pl.String), "run": pl.Int64()})
    schema.update({HAD_WARNING: pl.Boolean(), SCORED_BY: pl.String()})
    return schema


@dataclass(frozen=True)
class Ranges:
    """The readings of some rows. Each is (rows, inputs), and NaN for a row that no longer has them."""

    readings: Floats
    lowest: Floats
    highest: Floats

    @classmethod
    def of(cls, rows: pl.DataFrame) -> Self:
        return cls(*(rows[name].to_numpy() for name in RANGES))

    def series(self) -> list[pl.Series]:
        arrays = (self.readings, self.lowest, self.highest)
        return [array_series(name, values) for name, values in zip(RANGES, arrays, strict=True)]


def array_series(name: str, values: Floats) -> pl.Series:
    return pl.Series(name, np.ascontiguousarray(values), dtype=pl.Array(pl.Float64, values.shape[1]))


def lot_means_in(wafers: Wafers, model: Model) -> pl.DataFrame:
    """Sum up the wafers whose inputs are new, in their order. The columns after the arrays come later."""
    is_new = (wafers.ids["revised"] & wafers.ids["problem"].is_null()).to_numpy()
    wafers = wafers if is_new.all() else wafers.take(is_new)
    if not len(wafers):
        return lot_means_schema(model).to_frame().drop(FAULTS, "run", HAD_WARNING, SCORED_BY)
    ids = identity(wafers, model.profile)
    lot, *contexts = key_of(model.profile)
    group = first_rows(ids[:, [lot, *contexts]]).to_numpy()
    order = group.argsort(kind="stable")
    firsts, starts, counts = np.unique(group[order], return_index=True, return_counts=True)

    def reduced(function: np.ufunc, values: Floats | Bools) -> Floats:
        """Reduce each group along the transposed table, since that is how it lies in memory."""
        return np.asarray(function.reduceat(values.T.take(order, axis=1), starts, axis=1, dtype=float).T)

    x = wafers.numbers(model.encoder.inputs)
    ranges = Ranges(reduced(np.add, ~np.isnan(x)), reduced(np.fmin, x), reduced(np.fmax, x))
    # A gap is filled in, or the means of inputs that go together would seem to disagree.
    means = reduced(np.add, model.encoder.filled(x, model.encoder.levels(wafers))) / counts[:, None]
    means[ranges.readings == 0] = np.nan
    times = ids["time"].to_numpy()[order]
    rows = ids[firsts, :]
    return pl.DataFrame(
        [
            rows["lot"],
            pl.Series("time", np.fmin.reduceat(times, starts)),
            pl.Series(LAST, np.fmax.reduceat(times, starts)),
            *(rows[name] for name in contexts),
            pl.Series("wafers", counts, pl.Int64),
            array_series(MEANS, means),
            *ranges.series(),
        ]
    )


def with_arrays_of_latest(rows: pl.DataFrame, most_ranges: int = _MOST_SEARCHED) -> pl.DataFrame:
    """Drop the arrays of the older rows, so that memory stays bounded."""
    for names, most in (([MEANS], _MOST_SEARCHED), (RANGES, most_ranges)):
        if rows.height > most:
            kept = rows.tail(most).select(pl.col(names).gather(pl.int_range(pl.len())))
            rows = rows.with_columns(pl.concat([kept.clear(rows.height - most), kept]))
    return rows


def on_clock(rows: pl.DataFrame, before: datetime | None, now: datetime, has_times: bool) -> pl.DataFrame:
    """Give the line's clock to those of a run's rows that have no time or a wrong one.

    `before` is that clock before the run. Where logs have no times, a tick for each row keeps them in order.
    """
    if not has_times:
        ticks = pl.lit(now) + pl.int_range(pl.len()) * pl.lit(_TICK)
        return rows.with_columns(ticks.alias("time"), ticks.alias(LAST))
    time = pl.col("time")
    is_long_ago = (pl.lit(before, pl.Datetime("us")) - time > WRONG_DATE).fill_null(False)
    is_right = (time - now <= WRONG_DATE) & ~is_long_ago
    start = pl.when(is_right).then(time).fill_null(now)
    last = pl.when(is_right & (pl.col(LAST) - now <= WRONG_DATE)).then(LAST).otherwise(start)
    return rows.with_columns(start.alias("time"), last.alias(LAST))


def merged(earlier: pl.DataFrame, new: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Add a run's rows. A lot that comes in several runs gets the row that one run would give it."""
    key = key_of(profile)
    spans = [each.select(*key, "time", LAST, "wafers").with_row_index("(row)") for each in (new, earlier)]
    pairs = spans[0].join(spans[1], key, nulls_equal=True, suffix=" old")
    gap = pl.max_horizontal(pl.col("time") - pl.col(f"{LAST} old"), pl.col("time old") - pl.col(LAST))
    pairs = pairs.filter(gap <= SAME_PASS).unique("(row)", keep="last").unique("(row) old", keep="last")
    if pairs.height:
        is_paired = pl.int_range(pl.len()).is_in(pairs["(row)"].implode())
        is_more = gap > timedelta(0)
        corrects_few = ~is_more & (2 * pl.col("wafers") < pl.col("wafers old")).fill_null(False)
        pairs = pairs.filter(~corrects_few)
        adds_wafers = pairs.select(is_more).to_series().to_numpy()
        both = _together(earlier[pairs["(row) old"], :], new[pairs["(row)"], :], adds_wafers)
        earlier = earlier.filter(~pl.int_range(pl.len()).is_in(pairs["(row) old"].implode()))
        new = pl.concat([new.filter(~is_paired), both])
    return pl.concat([earlier, new]).sort("time", *key)


def _together(old: pl.DataFrame, new: pl.DataFrame, is_more: Bools) -> pl.DataFrame:
    """Join them row for row. `new` has more wafers of the lot, or else corrects the same ones."""
    kept = np.where(is_more, 1, np.nan)[:, None]
    before, after = Ranges.of(old), Ranges.of(new)
    ranges = Ranges(
        np.nan_to_num(kept * before.readings) + after.readings,
        np.fmin(kept * before.lowest, after.lowest),
        np.fmax(kept * before.highest, after.highest),
    )
    wafers = np.array([old["wafers"].fill_null(1).to_numpy() * is_more, new["wafers"].to_numpy()])
    means = np.array([old[MEANS].to_numpy(), new[MEANS].to_numpy()])
    weights = wafers[..., None] * ~np.isnan(means)
    total = weights.sum(0)
    return new.with_columns(
        pl.min_horizontal("time", old["time"]),
        pl.max_horizontal(LAST, old[LAST]),
        pl.Series("wafers", wafers.sum(0), pl.Int64),
        array_series(MEANS, np.nansum(weights * means, axis=0) / np.where(total, total, np.nan)),
        *ranges.series(),
        (old[HAD_WARNING] & pl.Series(is_more)).alias(HAD_WARNING),
    )


def in_window(rows: pl.DataFrame, now: datetime | None) -> pl.DataFrame:
    """Keep the rows that are handed on to the next run. `now` is None for logs without times."""
    count = max((rows["time"] >= now - WINDOW).sum(), _FEWEST_LOTS) if now else _MOST_SEARCHED
    return with_arrays_of_latest(rows.tail(int(min(count, MOST_LOTS))), _MOST_WITH_RANGES)


def with_lot_times(wafers: pl.DataFrame, rows: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Add LOT_TIME to wafers, and sort them by it. A lot that has no row begins with its first wafer."""
    key = key_of(profile)
    numbered = wafers.select(*key, "time").with_row_index("(row)")
    pairs = numbered.join(rows.select(*key, pl.col("time").alias(LOT_TIME)), key, nulls_equal=True)
    began = pl.col(LOT_TIME)
    has_begun = (began <= pl.col("time")).fill_null(True)
    latest = pl.coalesce(began.filter(has_begun).max(), began.min())  # a wafer's date may be wrong
    numbered = numbered.join(pairs.group_by("(row)").agg(latest), "(row)", "left", maintain_order="left")
    times = numbered.select(began.fill_null(pl.col("time").min().over(key)))
    return wafers.hstack(times).drop_nulls(LOT_TIME).sort(LOT_TIME, "time", "lot", "wafer")


def as_wafers(rows: pl.DataFrame, model: Model) -> Wafers:
    """Make a wafer of each row, with its context and its mean inputs."""
    means = pl.DataFrame(rows[MEANS].to_numpy(), model.encoder.inputs, orient="row", nan_to_null=True)
    context = [rows[ours].alias(name) for name, ours in context_columns(model.profile).items()]
    ids = rows[:, ["lot", "time"]].hstack([repeated("", pl.String(), rows.height, "wafer")])
    return Wafers(ids, means.hstack(context))


# The rest works on any table that has the lot and the context.


def key_of(profile: Profile) -> list[str]:
    return ["lot", *context_columns(profile).values()]


def gauge_of(column: str | None) -> pl.Expr:
    return (pl.col(column) if column else pl.lit(None, pl.String)).alias(GAUGE)


def is_at(column: str, values: list[str], profile: Profile) -> pl.Expr:
    """Select the rows that have one of a context column's values, or all rows if `column` is empty."""
    if not column:
        return pl.repeat(True, pl.len())
    ours = context_columns(profile).get(column)
    return pl.col(ours).is_in(values).fill_null(False) if ours else pl.repeat(False, pl.len())


def is_known_context(model: CalibratedModel) -> pl.Expr:
    """Select the rows of which training had every context value."""
    known = model.saved.model.encoder.context
    columns = context_columns(model.profile).items()
    is_known = (pl.col(ours).fill_null("").is_in(known[name]) for name, ours in columns)
    return pl.all_horizontal(pl.repeat(True, pl.len()), *is_known)


def tool_columns(profile: Profile) -> dict[str, str]:
    """Give `context_columns` without those that describe the product, as a name or a spec shows."""
    of_specs = {each.by for spec in profile.measurements.values() for each in spec.by_context.values()}
    context = context_columns(profile)
    tools = {name: context[name] for name in context if not _OF_THE_PRODUCT.search(name)}
    return {name: ours for name, ours in tools.items() if name not in of_specs} or tools


def lots_of(rows: pl.DataFrame) -> list[str]:
    return rows["lot"].unique(maintain_order=True).to_list()
