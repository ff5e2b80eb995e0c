"""The backtest's page: had we used this, what would we have caught?"""

import math
from pathlib import Path

import numpy as np

from hcm_monitor.replay.backtest import Backtest, Curve, load_backtest
from hcm_monitor.reporting.chart import Chart, share_axis
from hcm_monitor.reporting.headline import Headline
from hcm_monitor.reporting.templating import write_page
from hcm_monitor.wording import counted, percent

FEWEST_EVENTS = 10


def write(folder: Path) -> None:
    backtest = load_backtest(folder)
    write_page(
        folder / "report.html",
        "backtest.html",
        s=backtest,
        profile=backtest.calibration.profile,
        headline=_headline(backtest.curves, backtest.measured_share),
        judgements=[_judgement(curve, backtest.measured_share) for curve in backtest.curves],
        charts=[_chart(curve, backtest) for curve in backtest.curves if curve.events],
    )


def _judgement(curve: Curve, share: float) -> str:
    """Against random sampling, allowing two standard errors for luck."""
    if curve.caught is None:
        return "none to catch"
    if curve.events < FEWEST_EVENTS:
        return "too few to tell"
    luck = 2 * math.sqrt(share * (1 - share) / curve.events)
    if abs(curve.caught - share) <= luck:
        return "no clear difference"
    return "better" if curve.caught > share else "worse"


def _headline(curves: list[Curve], share: float) -> Headline:
    judged = [_judgement(curve, share) for curve in curves if curve.events >= FEWEST_EVENTS]
    if not judged:
        text = f"No kind of problem occurred on {FEWEST_EVENTS} wafers or more. Replay a longer period."
        return Headline("empty", "Too few problems to judge the model by", text)
    better = judged.count("better")
    budget = f"Measuring {percent(share)} of the wafers"
    if not better:
        text = f"{budget} at random would have caught about as much, or more."
        return Headline("doubtful", "The model's choice did not clearly beat random sampling", text)
    caught = sum(round(curve.events * (curve.caught or 0)) for curve in curves)
    events = sum(curve.events for curve in curves)
    title = f"{budget} would have caught {percent(caught / events)} of the problems"
    text = (
        f"Random sampling catches {percent(share)}. The model's choice was clearly better for {better}"
        f" of {counted(len(judged), 'kind')} of problem."
    )
    return Headline("unflagged" if better == len(judged) else "doubtful", title, text)


def _chart(curve: Curve, backtest: Backtest) -> Chart:
    shares = [0, *backtest.shares]
    chart = Chart(curve.label, share_axis("wafers measured"), share_axis("caught"))
    chart.line([0, 1], [0, 1], "chance", "at random")
    chart.line(shares, np.array([0, *curve.fixed_slots]), "past", "fixed slots")
    chart.line(shares, np.array([0, *curve.ours]), "plain", "the model's choice")
    chart.dots(np.array([backtest.measured_share]), np.array([curve.caught]), "measured large", "this replay")
    return chart
