"""How good a measurement's predictions and u are on held-out wafers, and so what the model is good for."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import polars as pl

from hcm_monitor.profile import Profile, exceeds
from hcm_monitor.stats import Floats, metrics
from hcm_monitor.stats.capability import CAPABLE, reach_above
from hcm_monitor.table import limits
from hcm_monitor.table.columns import columns_of, context_columns, lot_codes
from hcm_monitor.table.u_check import WEAKEST_RANKING
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wording import amount, counted, listed, percent

Use = Literal["skip", "ranking", "estimates", "none"]
USES: dict[Use, str] = {
    "skip": "good enough to skip measurements",
    "ranking": "good for ranking only",
    "estimates": "good for estimates only",
    "none": "not useful",
}

MUCH_LARGER = 1.4  # times an error, which is twice its variance

# To beat the baseline.
_BETTER = 0.97  # of the baseline's error: a smaller gain is not worth a model
_SURE = 1.3  # standard errors, over lots
_PERIODS = 5
_FEWEST_FOR_PERIODS = 20  # lots
_SURE_OVER_PERIODS = 2.1  # standard errors: Student's t at 95%, for five periods

# To skip measurements.
_SHARE_OF_WIDTH = 0.1  # for one sigma, where a gauge study takes six: it is capability that keeps wafers safe
_MOST_MISTAKES = 0.05
_MOST_PASSED = 0.1  # of the wafers in a rejected class
_MOST_OUT = 0.003  # of the wafers, as beyond three sigmas: Ppk misses a long tail, and a class has none
_FEWEST_WAFERS = 300  # if none of these is out of spec, the true share is under 1% with 95% confidence
_FEWEST_LOTS = 20
_FEWEST_FOR_PPK = 30  # wafers


@dataclass(frozen=True)
class Usefulness:
    use: Use
    why: str

    @property
    def words(self) -> str:
        return USES[self.use]


@dataclass(frozen=True)
class Quality:
    """Figures on held-out wafers. `error` and `baseline_error` are RMSE, or a class's mistake rate."""

    wafers: int
    lots: int
    error: float
    baseline_error: float  # of always predicting the baseline of the context and settings
    mean_error: float
    mean_u: float
    spearman: float | None
    pearson: float | None
    caught_by_top_tenth: float | None  # the share of all error in the tenth with the highest u
    beats_baseline: bool
    u_ranks_errors: bool
    warnings: list[str]
    # With measurements arriving as the profile expects. None for a class, and where nothing was replayed.
    tracked_error: float | None = None
    verdict: Usefulness | None = None  # an earlier format may have none


@dataclass(frozen=True)
class Misses:
    """How often a prediction that the model trusted was further out than its tolerance."""

    trusted: int  # measured wafers that have a tolerance and no warning
    over_tolerance: int

    @property
    def share(self) -> float | None:
        return self.over_tolerance / self.trusted if self.trusted else None


def count_misses(trusted: pl.LazyFrame, profile: Profile, name: str) -> Misses:
    """Count the errors over tolerance. Do not pick `trusted` by status: a large error flags its wafer."""
    error = columns_of(profile, name).error
    measured = trusted.select(error, *context_columns(profile).values()).drop_nulls(error)
    table = measured.collect(engine="streaming")
    tolerance = limits.tolerance(table, profile, name)
    is_over = exceeds(table[error].to_numpy(), tolerance)
    return Misses(trusted=int(np.sum(~np.isnan(tolerance))), over_tolerance=int(is_over.sum()))


def defined(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None


def assess(held_out: MeasurementView) -> Quality:
    view = held_out.with_sound_labels()
    lot = lot_codes(view.table)
    error = view.kind.overall_error(view.error)
    baseline_error = view.kind.overall_error(view.baseline)
    gain_by_lot = metrics.group_mean(view.baseline**2 - view.error**2, lot)
    beats_baseline = error < _BETTER * baseline_error and _surely_positive(gain_by_lot, _SURE)
    beats_baseline = beats_baseline and _gains_throughout(view)

    spearman = metrics.spearman(view.u, view.error)
    by_chance = 2 / np.sqrt(len(view))  # two standard errors
    u_ranks_errors = bool(spearman > max(WEAKEST_RANKING, by_chance))

    quality = Quality(
        wafers=len(view),
        lots=int(lot.max()) + 1,
        error=error,
        baseline_error=baseline_error,
        mean_error=float(view.error.mean()),
        mean_u=float(view.u.mean()),
        spearman=defined(spearman),
        pearson=defined(metrics.pearson(view.u, view.error)),
        caught_by_top_tenth=defined(metrics.error_caught(view.u, view.error, 0.1)),
        beats_baseline=beats_baseline,
        u_ranks_errors=u_ranks_errors,
        warnings=[],
        tracked_error=_tracked_error(view, error),
        verdict=_usefulness(held_out, beats_baseline, u_ranks_errors),
    )
    return replace(quality, warnings=warnings_about({view.name: quality}))


def warnings_about(quality: Mapping[str, Quality]) -> list[str]:
    """Say once for all measurements where the model or u is no better than chance, and what can be done."""
    warnings = []
    if names := [name for name, each in quality.items() if not each.beats_baseline]:
        warnings.append(
            f"The model predicts {listed(names, 8)} no better than the usual value does. Keep measuring. "
            "More measured lots may help, or the logs of other steps."
        )
    if names := [name for name, each in quality.items() if each.mean_error and not each.u_ranks_errors]:
        warnings.append(
            f"u, the expected error, does not tell large errors of {listed(names, 8)} from small ones. "
            "Do not trust a prediction more because its u is low, and keep a random sample. "
            "Training on more measured lots may help. If all wafers are equally noisy, nothing needs mending."
        )
    return warnings


def _tracked_error(view: MeasurementView, error: float) -> float | None:
    """Scale `error` by the tracker's gain on the lots that were replayed."""
    column = view.columns.tracked_error
    if column not in view.table.columns or not view.table[column].count():
        return None
    replayed = view.filter(pl.col(column).is_not_null())
    frozen = view.kind.overall_error(replayed.error)
    return error * view.kind.overall_error(replayed.table[column].to_numpy()) / frozen if frozen else 0.0


def _gains_throughout(view: MeasurementView) -> bool:
    """Check the gain from period to period, since lots that drift together are not independent."""
    time = view.table["time"]
    if time.count() < len(view) / 2 or view.table["lot"].n_unique() < _FEWEST_FOR_PERIODS:
        return True
    filled = time.forward_fill().backward_fill()
    place = filled.rank("ordinal").to_numpy().astype(np.intp) - 1
    period = place * _PERIODS // len(view)
    ours = metrics.group_mean(view.error**2, period)
    baseline = metrics.group_mean(view.baseline**2, period)
    return _surely_positive((baseline - ours) / (baseline + ours + 1e-300), _SURE_OVER_PERIODS)


def _surely_positive(gains: Floats, standard_errors: float) -> bool:
    standard_error = gains.std() / np.sqrt(max(len(gains) - 1, 1))
    return bool(gains.mean() > standard_errors * standard_error)


def _usefulness(view: MeasurementView, beats_baseline: bool, u_ranks_errors: bool) -> Usefulness:
    if beats_baseline:
        objection = next(_objections(view), None)
    else:
        objection = f"It predicts no better than {view.kind.baseline}"
    if objection is None:
        error = _error_in_words(view.with_sound_labels())
        return Usefulness("skip", f"Its error, {error}, is small enough, and the process is capable.")
    if u_ranks_errors:
        return Usefulness("ranking", f"{objection}. But u shows which wafers to measure first.")
    return Usefulness("estimates" if beats_baseline else "none", f"{objection}.")


def _objections(view: MeasurementView) -> Iterator[str]:
    """Yield the reasons not to skip measurements, the gravest first. Each spec must pass on its own."""
    if not view.settings.has_spec:
        yield "It has no spec, so nothing shows that the process is capable"
    by_spec = limits.wafers_by_spec(view.table, view.profile, view.name)
    every = {name: view.filter(rows) for name, rows in by_spec.items()}
    sound = {name: group.with_sound_labels() for name, group in every.items()}
    # An outlier may be a faulty record, but it may also be a bad wafer.
    for check, groups in (
        (_too_many_out, every),
        (_too_inaccurate, sound),
        (_too_few, sound),
        (_low_ppk, sound),
        (_low_ppk, _by_context(view.with_sound_labels())),
    ):
        for name, group in groups.items():
            if objection := check(group):
                yield f"On {name}, {objection}" if name else objection[0].upper() + objection[1:]
    for by, rows in limits.left_without_spec(view.table, view.profile, view.name).items():
        if rows.any():
            yield f"Its spec does not cover every {by}"


def _by_context(view: MeasurementView) -> dict[str, MeasurementView]:
    """Group the wafers of each tool, product or other value that has enough of them for a Ppk."""
    groups = {}
    for name, column in context_columns(view.profile).items():
        for (value,), wafers in view.table.drop_nulls(column).group_by(column, maintain_order=True):
            if wafers.height >= _FEWEST_FOR_PPK:
                groups[f"{name} {value}"] = replace(view, table=wafers)
    return groups


def _too_many_out(view: MeasurementView) -> str | None:
    measured = int(np.sum(~np.isnan(view.error)))
    out = int(view.is_out_as_measured.sum())
    if not measured or out <= _MOST_OUT * measured:
        return None
    found = f"{out:,} of {counted(measured, 'measured wafer')} ({percent(out / measured)})"
    return f"the process is not capable, with {found} out of spec"


def _too_few(view: MeasurementView) -> str | None:
    """Count the wafers at the site that was measured least, of those that have a limit."""
    lots = view.table["lot"]
    if not view.kind.is_class:
        is_lacking = np.isnan(view.measured) & view.has_limit
        lots = lots.filter(~is_lacking[:, is_lacking.sum(0).argmax()])
    if len(lots) >= _FEWEST_WAFERS and lots.n_unique() >= _FEWEST_LOTS:
        return None
    found = f"{counted(len(lots), 'measured wafer')} in {counted(lots.n_unique(), 'lot')}"
    needed = f"{_FEWEST_WAFERS} in {_FEWEST_LOTS} lots"
    return f"{found} cannot show that the process is capable. That takes {needed}"


def _low_ppk(view: MeasurementView) -> str | None:
    """Check the worst side of the worst site, as the pages of the line work Ppk out."""
    if view.kind.is_class:
        return None
    measured = np.ma.masked_invalid(view.measured)
    room_below = np.ma.masked_invalid(measured - view.reachable_lower_spec)
    room_above = np.ma.masked_invalid(view.upper_spec - measured)
    sd = room_above.std(axis=0, ddof=1).filled(0)
    reach = reach_above(measured.mean(axis=0).filled(0), sd, view.profile.minimum(view.name))
    sides = [room_below.mean(axis=0) / (3 * room_below.std(axis=0, ddof=1)), room_above.mean(axis=0) / reach]
    ppk = min(side.filled(np.inf).min() for side in sides)  # masked where there is no limit or no spread
    if ppk >= CAPABLE:
        return None
    return f"the process is not capable, with a Ppk of {ppk:.2f}. It needs {CAPABLE}"


def _too_inaccurate(view: MeasurementView) -> str | None:
    if not len(view):
        return None
    error = view.kind.overall_error(view.error)
    for most, what in _largest_errors(view):
        if error > most:  # never if it is NaN
            return f"its error, {_error_in_words(view)}, is over {what}"
    if view.kind.is_class and view.is_out_as_measured.any():
        passed = float(np.mean(~view.is_rejected(view.predicted_class)[view.is_out_as_measured]))
        if passed > _MOST_PASSED:
            return f"it takes {percent(passed)} of the rejects for good wafers"
    return None


def _largest_errors(view: MeasurementView) -> Iterator[tuple[float, str]]:
    """Yield each bound on the error, with its words. Where limits differ, the tightest count."""
    if view.kind.is_class:
        yield _MOST_MISTAKES, f"the allowed {_MOST_MISTAKES:.0%}"
        return
    unit = view.settings.unit
    tolerance = float(np.fmin.reduce(view.tolerance))
    yield tolerance, f"the allowed error of {amount(tolerance, unit)}"
    width = float(np.fmin.reduce(view.upper_spec - view.lower_spec, axis=None))
    yield _SHARE_OF_WIDTH * width, f"{_SHARE_OF_WIDTH:.0%} of the spec's width of {amount(width, unit)}"

    # With one limit, the usual wafer's distance from it stands for half a width.
    is_one_sided = np.isnan(view.lower_spec) != np.isnan(view.upper_spec)
    nearest = np.where(is_one_sided, -view.past_spec(view.measured), np.inf).min(1)
    if np.isfinite(nearest).any():
        room = float(np.median(nearest[np.isfinite(nearest)]))
        share = 2 * _SHARE_OF_WIDTH
        yield share * room, f"{share:.0%} of the usual {amount(room, unit)} to the spec limit"


def _error_in_words(view: MeasurementView) -> str:
    return view.kind.error_in_words(view.kind.overall_error(view.error), view.settings.unit)
