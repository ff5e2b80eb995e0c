"""The pages about a model: its card, its backtest, and its comparison with another."""

from pathlib import Path

import polars as pl

from hcm_monitor.backtesting.record import PLANS, Backtest, answer_of, schedule_in_words
from hcm_monitor.calibration.record import Calibration
from hcm_monitor.evaluation.comparison import LEAST_DIFFERENCE, Comparison, error_rows, other_rows
from hcm_monitor.model.saved import SavedModel
from hcm_monitor.reports.accuracy import MOST_MEASUREMENTS, Accuracy, Dots, measured_wafers, most_dots
from hcm_monitor.reports.display import Headline, write_page
from hcm_monitor.table.quality import USES, Quality, Use
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wording import listed


def write_card(saved: SavedModel, calibration: Calibration | None) -> Path:
    """Write card.html: what a model learned from, how good it is, and what its thresholds do."""
    profile = saved.model.profile
    quality = saved.training.quality
    if calibration:
        profile = calibration.profile
        quality = {name: limits.quality for name, limits in calibration.measurements.items()}
    held_out = saved.unseen().with_columns(status=pl.lit("unflagged"))
    charted = [MeasurementView(held_out, profile, name) for name in profile.measurements][:MOST_MEASUREMENTS]
    expected = saved.model.profile.earlier_metrology
    hours = expected.delay.total_seconds() / 3600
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
        expected=expected,
        delay=f"{hours:g} hours late" if hours else "in by the night's run",
        measurements={view.name: _accuracy(view, calibration) for view in charted},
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
    advice = "Keep a routine sample, to check it." if may_skip else "Do not measure fewer wafers on its word."
    text = " ".join(sentences) or f"That is on lots it had not seen. {advice}"
    if calibration and calibration.profile.has_spec and not calibration.profile.sampling.escapes:
        text += " To see how few wafers need measuring, set sampling.escapes and calibrate again."
    return Headline("unflagged" if may_skip and not has_warnings else "doubtful", title, text)


def _accuracy(held_out: MeasurementView, calibration: Calibration | None) -> Accuracy:
    table = measured_wafers(held_out.with_sound_labels())
    dots = Dots(table.sample(min(table.height, most_dots(held_out.profile)), seed=0), "training lots")
    if calibration is None:
        return Accuracy(held_out.settings, threshold=None, now=dots, past=None)
    limits = calibration.measurements[held_out.name]
    past = Dots.at_calibration(limits) if calibration.source == "logs" else None  # or else, the same wafers
    return Accuracy(held_out.settings, limits.threshold, dots, past)


def write_backtest(folder: Path, backtest: Backtest) -> None:
    """Write the page that says how few wafers could have been measured."""
    answer = answer_of(backtest)
    is_good = answer.saves_metrology and not answer.limits
    write_page(
        folder / "report.html",
        "backtest.html",
        Headline("unflagged" if is_good else "doubtful", answer.title, " ".join(answer.sentences)),
        s=backtest,
        profile=backtest.calibration.profile,
        limits=answer.limits,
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
