"""The pages about a model: its card, its backtest, and its comparison with another."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from hcm_monitor.backtesting.record import PLANS, Backtest, answer_of, schedule_in_words
from hcm_monitor.calibration.record import Calibration
from hcm_monitor.evaluation.comparison import LEAST_DIFFERENCE, Comparison, error_rows, other_rows
from hcm_monitor.model.saved import SavedModel
from hcm_monitor.reports.accuracy import MOST_MEASUREMENTS, Accuracy, measured_wafers, most_dots
from hcm_monitor.reports.display import write_page
from hcm_monitor.run_folder.verdict import Headline
from hcm_monitor.stats.metrics import site_rms
from hcm_monitor.table.columns import context_columns, each_measurement
from hcm_monitor.table.quality import MUCH_LARGER, USES, Quality, Use, warnings_about
from hcm_monitor.table.u_check import UCheck
from hcm_monitor.table.views import MeasurementView, views_of
from hcm_monitor.wording import listed

_FEWEST_FOR_ERROR = 10  # measured wafers of one tool or product


def write_card(saved: SavedModel, calibration: Calibration | None) -> Path:
    """Write card.html: what a model learned from, how good it is, and what its thresholds do."""
    profile = saved.model.profile
    quality = saved.training.quality
    if calibration:
        profile = calibration.profile
        quality = {name: limits.quality for name, limits in calibration.measurements.items()}
    held_out = saved.unseen().with_columns(status=pl.lit("unflagged"))
    views = [view.with_sound_labels() for view in views_of(held_out, profile)]
    is_measured = pl.any_horizontal(columns.has_baseline for columns in each_measurement(profile))
    learned = {
        name: held_out.group_by(value=column)
        .agg(wafers=pl.len(), measured=is_measured.sum(), lots=pl.col("lot").filter(is_measured).n_unique())
        .sort("wafers", "value", descending=[True, False])
        for name, column in context_columns(profile).items()
    }
    page = saved.folder / "card.html"
    write_page(
        page,
        "card.html",
        _card_headline(quality, calibration),
        id=saved.id,
        t=saved.training,
        c=calibration,
        profile=profile,
        quality=quality,
        warnings=warnings_about(quality),
        expected=saved.model.profile.earlier_metrology,
        learned=learned,
        worst={view.name: _worst_places(view) for view in views},
        much_larger=MUCH_LARGER,
        measurements={view.name: _accuracy(view, calibration) for view in views[:MOST_MEASUREMENTS]},
    )
    return page


def _card_headline(quality: dict[str, Quality], calibration: Calibration | None) -> Headline:
    """Lead with the share to measure; or without an escape target, with the least useful measurements."""
    has_warnings = any(found.warnings for found in quality.values())
    if calibration and (trial := calibration.sampling):
        cautions = calibration.sampling_cautions
        is_good = not (has_warnings or cautions or trial.is_missed)
        text = " ".join([*trial.details, *cautions])
        return Headline("unflagged" if is_good else "doubtful", trial.verdict, text)
    by_use: dict[Use, list[str]] = {use: [] for use in reversed(USES)}
    for name, found in quality.items():
        assert found.verdict, "only a stored quality can lack one"
        by_use[found.verdict.use].append(name)
    title, *others = [f"{USES[use].capitalize()}: {listed(names)}" for use, names in by_use.items() if names]
    sentences = [f"{other}." for other in others]
    if calibration is None:
        sentences.append("It cannot score until you run hcm-monitor calibrate.")
    may_skip = len(by_use["skip"]) == len(quality)
    advice = "Keep a routine sample, to check it." if may_skip else "Keep measuring as many wafers as today."
    text = " ".join(sentences) or f"That is on lots it had not seen. {advice}"
    if calibration and calibration.profile.has_spec and not calibration.profile.sampling.escapes:
        text += " To see how few wafers need measuring, set sampling.escapes and calibrate again."
    return Headline("unflagged" if may_skip and not has_warnings else "doubtful", title, text)


def _worst_places(view: MeasurementView) -> dict[str, float]:
    """Give the error of the worst value of each context column, and of the worst site, the largest first."""
    wafers = view.table.with_columns(error=view.error)
    error = pl.col("error").pow(2).mean().pow(view.kind.error_exponent)
    worst = {}
    for name, column in context_columns(view.profile).items():
        values = wafers.group_by(column).agg(error, pl.len()).filter(pl.col("len") >= _FEWEST_FOR_ERROR)
        if values.height > 1:
            value, largest, _ = values.sort("error", column).row(-1)
            worst[f"{name} {value or '(blank)'}"] = largest
    if len(view.sites) > 1:
        by_site = np.nan_to_num(site_rms(view.residual.T))
        worst[f"site {view.sites[by_site.argmax()]}"] = by_site.max()
    return dict(sorted(worst.items(), key=lambda pair: -pair[1]))


def _accuracy(view: MeasurementView, calibration: Calibration | None) -> Accuracy:
    wafers = measured_wafers(view)
    check = replace(UCheck.of(wafers), u=[], error=[])  # for the line alone
    drawn = wafers.sample(min(len(view), most_dots(view.profile) // 2), seed=0)
    drawn = drawn.with_columns(lot=pl.lit(""))  # the card has no view of a lot to lead to
    limit = calibration.measurements[view.name].threshold if calibration else None
    return Accuracy(view.settings, limit, drawn, "training wafer", check)


def write_backtest(folder: Path, backtest: Backtest) -> None:
    """Write the page that says how few wafers could have been measured."""
    answer = answer_of(backtest)
    is_good = answer.saves_metrology and not (answer.limits or answer.shortfalls)
    write_page(
        folder / "report.html",
        "backtest.html",
        Headline("unflagged" if is_good else "doubtful", answer.title, " ".join(answer.sentences)),
        s=backtest,
        profile=backtest.calibration.profile,
        answer=answer,
        plans=PLANS,
        schedule_in_words=schedule_in_words,
        error_rows=error_rows,
    )


def write_comparison(comparison: Comparison, page: Path) -> None:
    """Write the page that says whether the second model is better than the first."""
    headlines = {
        "better": Headline("unflagged", "The second model is better", comparison.sentence),
        "worse": Headline("flagged", "The second model is worse", comparison.sentence),
        "cannot tell": Headline("doubtful", "Cannot tell which model is better", comparison.sentence),
    }
    write_page(
        page,
        "comparison.html",
        headlines[comparison.verdict],
        c=comparison,
        profile={"name": comparison.line},
        error_rows=error_rows,
        other_rows=other_rows,
        least_difference=LEAST_DIFFERENCE,
    )
