"""The model card: what a model learned from, how good it is, and what its thresholds do.

The backtest's page: had we used this, how few wafers could we have measured?

The comparison's page: is the second model better than the first?
"""

from pathlib import Path

import polars as pl

from hcm_monitor.backtesting.record import PLANS, Backtest, answer_of, schedule_in_words
from hcm_monitor.calibration.record import Calibration
from hcm_monitor.evaluation.comparison import LEAST_DIFFERENCE, Comparison, error_rows, other_rows
from hcm_monitor.model.saved import SavedModel
from hcm_monitor.reports.accuracy import (
    MOST_MEASUREMENTS,
    AccuracyCharts,
    accuracy_charts,
    at_calibration,
    measured_wafers,
    most_dots,
)
from hcm_monitor.reports.headline import Headline
from hcm_monitor.reports.templating import write_page
from hcm_monitor.table.quality import USES, Quality, Use
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wording import listed


def write_card(saved: SavedModel, calibration: Calibration | None, page: Path) -> None:
    profile = saved.model.profile
    quality = saved.training.quality
    if calibration:
        profile = calibration.profile
        quality = {name: limits.quality for name, limits in calibration.measurements.items()}
    unseen = saved.unseen().with_columns(status=pl.lit("unflagged"))
    charted = [MeasurementView(unseen, profile, name) for name in profile.measurements][:MOST_MEASUREMENTS]
    expected = saved.model.profile.earlier_metrology
    hours = expected.delay.total_seconds() / 3600
    write_page(
        page,
        "card.html",
        id=saved.id,
        t=saved.training,
        c=calibration,
        profile=profile,
        quality=quality,
        expected=expected,
        delay=f"{hours:g} hours late" if hours else "in by the night's run",
        headline=_headline(quality, calibration),
        measurements={view.name: _accuracy(view, calibration) for view in charted},
    )


def _headline(quality: dict[str, Quality], calibration: Calibration | None) -> Headline:
    """Leads with the share to measure; or without an escape target, with the least useful measurements."""
    has_warnings = any(found.warnings for found in quality.values())
    if calibration and (trial := calibration.sampling):
        cautions = calibration.sampling_cautions
        is_in_doubt = has_warnings or cautions or trial.is_missed
        return Headline(
            "doubtful" if is_in_doubt else "unflagged", trial.verdict, " ".join([*trial.details, *cautions])
        )
    by_use: dict[Use, list[str]] = {use: [] for use in reversed(USES)}
    for name, found in quality.items():
        assert found.verdict, "only a stored quality can lack one"
        by_use[found.verdict.use].append(name)
    said = [f"{USES[use].capitalize()}: {listed(names)}" for use, names in by_use.items() if names]
    title, *others = said
    sentences = [f"{other}." for other in others]
    if calibration is None:
        sentences.append("It cannot score until you run hcm-monitor calibrate.")
    may_skip = len(by_use["skip"]) == len(quality)
    is_good = may_skip and not has_warnings
    advice = "Keep a routine sample, to check it." if may_skip else "Do not measure fewer wafers on its word."
    text = " ".join(sentences) or f"That is on lots it had not seen. {advice}"
    if calibration and calibration.profile.has_spec and not calibration.profile.sampling.escapes:
        text += " To see how few wafers need measuring, set sampling.escapes and calibrate again."
    return Headline("unflagged" if is_good else "doubtful", title, text)


def _accuracy(unseen: MeasurementView, calibration: Calibration | None) -> AccuracyCharts:
    table = measured_wafers(unseen.with_sound_labels())
    table = table.sample(min(table.height, most_dots(unseen.profile)), seed=0)
    threshold = None
    past = None
    if calibration:
        limits = calibration.measurements[unseen.name]
        threshold = limits.threshold
        if calibration.source == "logs":  # or else they are these same wafers
            past = at_calibration(limits)
    return accuracy_charts(unseen.settings, table, label="training lots", threshold=threshold, past=past)


def write_backtest(folder: Path, backtest: Backtest) -> None:
    answer = answer_of(backtest)
    is_clear = answer.saves_metrology and not answer.limits
    write_page(
        folder / "report.html",
        "backtest.html",
        s=backtest,
        profile=backtest.calibration.profile,
        headline=Headline("unflagged" if is_clear else "doubtful", answer.title, " ".join(answer.sentences)),
        limits=answer.limits,
        plans=PLANS,
        schedule_in_words=schedule_in_words,
        error_rows=error_rows,
    )


def write_comparison(comparison: Comparison, page: Path) -> None:
    headlines = {
        "better": Headline("unflagged", "The second model is better", comparison.sentence),
        "worse": Headline("flagged", "The second model is worse", comparison.sentence),
        "cannot tell": Headline("doubtful", "Cannot tell which model is better", comparison.sentence),
    }
    write_page(
        page,
        "comparison.html",
        c=comparison,
        profile={"name": comparison.line},
        headline=headlines[comparison.verdict],
        error_rows=error_rows,
        other_rows=other_rows,
        least_difference=LEAST_DIFFERENCE,
    )
