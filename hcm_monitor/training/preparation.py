"""Choose the wafers to learn from, check and scale each measurement, and fit its baseline."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from datetime import datetime

import numpy as np
import polars as pl
from scipy import sparse

from hcm_monitor.errors import HcmError
from hcm_monitor.model.encoding import Encoder, lacks_half
from hcm_monitor.model.targets import Baseline, Target, read_values, setting_marks
from hcm_monitor.profile import Profile
from hcm_monitor.stats import Bools, Floats, Ints
from hcm_monitor.stats.metrics import site_rms
from hcm_monitor.table.columns import lot_codes
from hcm_monitor.wafers import Logs, Wafers

MOST_WAFERS = 150_000
_FEWEST_LOTS = 3
_FEWEST_WAFERS = 20
_LEAST_SCALE = 1e-3  # of a target's spread, for one that its context fully explains
_OUTLIER_SPANS = 8  # of the 10th to 90th percentile: about twenty standard deviations
_FEWEST_IN_CONTEXT = 5  # measured wafers, from which a rare product's level counts as plausible

_ROUNDS = 12  # at most
_SETTLED = 0.05  # a change in the penalties that no prediction shows
_PENALTY_RANGE = (1e-6, 1e6)  # the levels of two contexts are collinear, so some penalty must stay
_FILL_ROUNDS = 3  # missing sites pull the first estimate towards zero
_MOST_VALUES = 12  # an input with more is a sensor, and not a setting such as a chamber's number
_MOST_SETTINGS = 3  # a baseline with more would not be simple
_LEAST_GAIN = 0.1  # of the variance that is left, for a setting to join the baseline
_TRIED_SETTINGS = 5  # those that explain most on their own


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Which of the logs' wafers and results to learn from."""

    since: dict[str, datetime] = field(default_factory=dict)  # by measurement
    until: datetime | None = None
    excluded_lots: Collection[str] = ()  # by the user
    screen: Callable[[Wafers], Wafers] | None = None  # what a line's alerts leave to learn from

    def of(self, wafers: Wafers, profile: Profile) -> Wafers:
        """Select. A wafer that is too early for only some measurements stays, without those results."""
        is_kept = pl.col("problem").is_null() & ~pl.col("lot").is_in(list(self.excluded_lots))
        if self.until:
            is_kept &= pl.col("time") < self.until
        if set(self.since) == set(profile.measurements):
            is_kept &= pl.col("time") >= min(self.since.values())
        wafers = self.screen(wafers.where(is_kept)) if self.screen else wafers.where(is_kept)
        values = wafers.values.to_dict()
        for name, since in self.since.items():
            is_early = (wafers.ids["time"] < since).fill_null(True)
            values |= {site: values[site].set(is_early, None) for site in profile.targets(name)}
        return Wafers(wafers.ids, pl.DataFrame(values))


def gather(logs: Logs, selection: Selection) -> Wafers:
    """Load the usable wafers, by lot and wafer so that file order cannot matter.

    Past MOST_WAFERS the step count, not the data, limits the network, so a random share of the lots
    is kept; lots with measurements come first.
    """
    seed = logs.profile.training.seed
    count = logs.account.wafers
    if count > MOST_WAFERS and selection != Selection():
        count = sum(len(selection.of(part.load(), logs.profile)) for part in logs.parts)
    kept = []
    share = MOST_WAFERS / max(count, 1)
    for part in logs.parts:
        wafers = selection.of(part.load(), logs.profile)
        if share < 1:
            is_measured = _in_measured_lot(wafers, logs.profile)
            order = pl.struct(unmeasured=~is_measured, draw=pl.col("lot").hash(seed))
            wafers = wafers.where(order.rank("min") <= share * len(wafers))
        kept.append(wafers)
    wafers = Wafers.stacked(kept)
    by_name = wafers.ids.select(pl.arg_sort_by("lot", "wafer")).to_series()
    return wafers.take(by_name.to_numpy().astype(np.intp))


def with_readings(wafers: Wafers, inputs: list[str]) -> tuple[Wafers, int]:
    """Drop the wafers that `score` would refuse for lack of readings, and count them."""
    present = ~np.isnan(wafers.numbers(inputs))
    if not present.any():
        remedy = "Run `hcm-monitor validate` to see why."
        raise HcmError("No usable wafer has a reading of any input.", remedy)
    too_sparse = lacks_half(present, present[present.any(1)].mean(0))
    return wafers.take(~too_sparse), int(too_sparse.sum())


def with_measured_contexts(wafers: Wafers, profile: Profile) -> tuple[Wafers, list[str]]:
    """Drop the context values of which no lot was measured, so that they stay unfamiliar, and name them."""
    measured = _in_measured_lot(wafers, profile)
    if not measured.any():
        return wafers, []
    is_known = np.ones(len(wafers), dtype=bool)
    unknown = []
    for name in profile.columns.context:
        values = wafers.column(name).fill_null("(blank)")
        is_known_value = values.is_in(values.filter(measured).unique().to_list())
        is_known &= is_known_value.to_numpy()
        unknown += [f"{name} {value}" for value in values.filter(~is_known_value).unique().sort()]
    return wafers.take(is_known), unknown


def _in_measured_lot(wafers: Wafers, profile: Profile) -> pl.Series:
    table = wafers.ids.select("lot", measured=wafers.has_any(profile.all_targets()))
    return table.select(pl.col("measured").any().over("lot")).to_series()


def require_enough(name: str, y: Floats, lot: Ints) -> None:
    measured = ~np.isnan(y).all(1)
    wafers = int(measured.sum())
    lots = len(np.unique(lot[measured]))
    if wafers < _FEWEST_WAFERS or lots < _FEWEST_LOTS:
        raise HcmError(
            f"{name} has {wafers} measured wafers in {lots} lots; "
            f"training needs {_FEWEST_WAFERS} in {_FEWEST_LOTS}.",
            "Give more logs, add --metrology if measurements are "
            "in a table of their own, or drop it from the profile.",
        )


def fit_target(wafers: Wafers, profile: Profile, name: str, encoder: Encoder) -> Target:
    """Fit a measurement's scaling and its limits for outliers, or refuse one that cannot be learned."""
    lot = lot_codes(wafers.ids)
    levels = encoder.levels(wafers)
    columns = list(profile.targets(name))
    classes = []
    if profile.measurements[name].kind == "class":
        classes = wafers.column(columns[0]).drop_nulls().unique().sort().to_list()
        if len(classes) < 2:
            remedy = "Give logs with more, or drop it from the profile."
            raise HcmError(f"{name} has fewer than two classes.", remedy)
    y = read_values(wafers, columns, classes)
    if profile.sources(name) and (whole := int(np.sum(~np.isnan(y)))) < _FEWEST_WAFERS:
        raise HcmError(
            f"Only {whole} wafers have a value at every site of {name}; training needs {_FEWEST_WAFERS}.",
            "Derive it from a zone that leaves out the sites which are seldom measured, or give more logs.",
        )
    scans = profile.measurements[name].map
    if scans and (whole := int(np.sum(~np.isnan(y[:, 0])))) < _FEWEST_WAFERS:
        raise HcmError(
            f"Only {whole} wafers have a scan of {scans} that gives {name}; training needs {_FEWEST_WAFERS}.",
            "`hcm-monitor validate` says why a scan gives none.",
        )
    require_enough(name, y, lot)
    if len(empty := np.flatnonzero(np.isnan(y).all(0))):
        remedy = f"Leave it out of measurements.{name}.columns."
        raise HcmError(f"No wafer has a value for {columns[empty[0]]!r}.", remedy)
    low, high = (np.zeros(len(classes)), np.ones(len(classes))) if classes else _plausible_range(y, levels)
    target = Target(columns, classes, mean=low, offsets=levels[:0], scale=1.0, low=low, high=high)
    y = target.without_outliers(y)
    if not np.nanstd(y, axis=0).max() > 1e-12 * np.nanmax(np.abs(y)):
        remedy = "There is nothing to learn; drop it from the profile."
        if limit := profile.measurements[name].sfqr:
            remedy += f" A spec of at most {limit:g} on `figure: sfqr` flags any wafer with an unusable site."
        raise HcmError(f"{name} has the same value on every wafer.", remedy)
    mean, offsets = context_means(y, encoder.contexts(wafers), lot)
    spread = np.sqrt(np.nanmean((y - mean - levels @ offsets) ** 2))
    scale = 1.0 if classes else float(max(spread, _LEAST_SCALE * np.nanstd(y - mean)))
    return replace(target, mean=mean, offsets=offsets, scale=scale)


def _plausible_range(y: Floats, levels: Floats) -> tuple[Floats, Floats]:
    """Set limits so far from the bulk that only a faulty record lies outside, and not a rare product."""
    low, high = np.nanquantile(y, [0.1, 0.9], axis=0)
    reach = np.where(high > low, _OUTLIER_SPANS * (high - low), np.inf)
    measured = ~np.isnan(y).all(1)
    for members in (levels.T > 0) & measured:
        if members.sum() >= _FEWEST_IN_CONTEXT:
            middle = pl.DataFrame(y[members], nan_to_null=True, orient="row").median().to_numpy()[0]
            low = np.fmin(low, middle)
            high = np.fmax(high, middle)
    outside = (y < low - reach) | (y > high + reach)
    are_many = outside.any(1).sum() > max(5, 0.05 * measured.sum())
    if are_many and len(np.unique(y[outside])) > 2:
        reach = np.full_like(reach, np.inf)  # so many different values are a population, not faults
    return low - reach, high + reach


def join_levels(contexts: list[Floats], wafers: int) -> Floats:
    """Put the one-hot context columns side by side; there may be none."""
    return np.hstack([np.empty((wafers, 0), dtype=np.float32), *contexts])


def context_means(y: Floats, contexts: list[Floats], lot: Ints) -> tuple[Floats, Floats]:
    """Fit the mean of each site, and each level's offset from it. `contexts` are one-hot, one per column.

    An offset is shrunk by as much as lot-to-lot noise could explain.
    """
    is_present = ~np.isnan(y)
    mean = np.nansum(y, axis=0) / np.maximum(is_present.sum(0), 1)
    mean[~is_present.any(0)] = np.nanmean(y)
    if not contexts:
        return mean, np.zeros((0, y.shape[1]))

    rows = is_present.any(1)
    levels = np.hstack(contexts)[rows].astype(float)
    column = np.repeat(np.arange(len(contexts)), [context.shape[1] for context in contexts])
    lot_means = _averager([lot[rows], *(context[rows].argmax(1) for context in contexts)])
    offsets: Floats = np.zeros((levels.shape[1], y.shape[1]))
    for _ in range(1 if is_present[rows].all() else _FILL_ROUNDS):
        departure = np.where(is_present[rows], y[rows] - mean, levels @ offsets)
        offsets = _shrunk_offsets(lot_means @ departure, lot_means @ levels, column)
    return mean, offsets


def _averager(keys: list[Ints]) -> sparse.csr_array:
    """Make a matrix that averages wafers with equal keys. They share their noise, so they count once."""
    group = np.zeros(len(keys[0]), dtype=np.intp)
    for key in keys:
        group = np.unique(group * (key.max() + 1) + key, return_inverse=True)[1]
    return sparse.csr_array((1 / np.bincount(group)[group], (group, np.arange(len(group)))))


def _shrunk_offsets(y: Floats, levels: Floats, column: Ints) -> Floats:
    """Fit a ridge regression with a penalty for each context column, set by MacKay's evidence updates."""
    gram = levels.T @ levels
    totals = levels.T @ y
    squares = float(np.square(y).sum())
    penalty = np.ones(len(column))
    for _ in range(_ROUNDS):
        inverse = np.linalg.inv(gram + np.diag(penalty))
        offsets = inverse @ totals
        freedom = np.bincount(column, 1 - penalty * np.diag(inverse)).clip(1e-9)  # that each column uses up
        left = squares - np.sum(offsets * (2 * totals - gram @ offsets))
        noise = max(left, 0) / max(len(y) - freedom.sum(), 1e-9)
        spread = np.bincount(column, np.square(offsets).sum(1)) / freedom
        before = penalty
        penalty = (noise / spread.clip(1e-300)).clip(*_PENALTY_RANGE)[column]
        if np.allclose(penalty, before, rtol=_SETTLED):
            break
    return np.asarray(np.linalg.solve(gram + np.diag(penalty), totals))


def fit_baseline(
    y: Floats, x: Floats, contexts: list[Floats], lot: Ints, fold: Ints
) -> tuple[Baseline, Floats]:
    """Fit the baseline, and predict each wafer by one without its fold. `x` is the raw inputs."""
    values = {i: np.unique(column[~np.isnan(column)]) for i, column in enumerate(x.T)}
    settings = {i: found for i, found in values.items() if 1 < len(found) <= _MOST_VALUES}
    levels = join_levels(contexts, len(y))
    is_measured = np.asarray(~np.isnan(y).all(1))

    def fitted(seen: Bools) -> Baseline:
        return _best_baseline(y[seen], x[seen], [each[seen] for each in contexts], lot[seen], settings)

    held_out = np.empty_like(y)
    for held in fold == np.unique(fold)[:, None]:
        held_out[held] = fitted(is_measured & ~held)(x[held], levels[held])
    return fitted(is_measured), held_out


def _best_baseline(
    y: Floats, x: Floats, contexts: list[Floats], lot: Ints, settings: dict[int, Floats]
) -> Baseline:
    """Take means by context, and by those of the `settings` among the inputs that explain much more."""
    levels = join_levels(contexts, len(y))

    def fitted(inputs: list[int]) -> Baseline:
        marks = [setting_marks(x[:, i], settings[i]) for i in inputs]
        mean, offsets = context_means(y, contexts + marks, lot)
        return Baseline(inputs, [settings[i] for i in inputs], mean, offsets)

    def variance_left(baseline: Baseline) -> float:
        return float(np.nanmean(site_rms(y - baseline(x, levels)) ** 2))

    best = fitted([])
    for _ in range(_MOST_SETTINGS):
        left = np.nan_to_num(y - best(x, levels))
        others = [i for i in settings if i not in best.inputs]
        others.sort(key=lambda i: -_explained(left, setting_marks(x[:, i], settings[i])))
        tried = [fitted([*best.inputs, i]) for i in others[:_TRIED_SETTINGS]]
        better = min(tried, key=variance_left, default=best)
        if variance_left(better) >= (1 - _LEAST_GAIN) * variance_left(best):
            break
        best = better
    return best


def _explained(y: Floats, marks: Floats) -> float:
    """Give the sum of squares between the groups."""
    return float(np.sum(np.square(marks.T @ y).sum(1) / np.maximum(marks.sum(0), 1)))
