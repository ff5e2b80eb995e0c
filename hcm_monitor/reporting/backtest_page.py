"""The backtest's page: had we used this, how many bad wafers would have escaped?"""

import math
from pathlib import Path

import numpy as np

from hcm_monitor.backtesting.answer import answer_of, schedule_in_words, share_in_words
from hcm_monitor.backtesting.record import FEWEST_EVENTS, Backtest, Curve, Escapes, load_backtest
from hcm_monitor.evaluation.tabulating import error_rows
from hcm_monitor.reporting.axes import count_axis, share_axis
from hcm_monitor.reporting.chart import Chart
from hcm_monitor.reporting.headline import Headline
from hcm_monitor.reporting.templating import write_page


def write(folder: Path) -> None:
    backtest = load_backtest(folder)
    write_page(
        folder / "report.html",
        "backtest.html",
        s=backtest,
        profile=backtest.calibration.profile,
        headline=_headline(backtest),
        share_in_words=share_in_words,
        schedule_in_words=schedule_in_words,
        error_rows=error_rows,
        escape_chart=_escape_chart(backtest.escapes, backtest.measure_share) if backtest.escapes else None,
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


def _headline(backtest: Backtest) -> Headline:
    if backtest.escapes is None:
        text = "An earlier version made it. Run the backtest again to have them."
        return Headline("empty", "This backtest did not count the wafers that escape", text)
    answer = answer_of(backtest.escapes, backtest.measure_share)
    text = f"{answer.proviso} {answer.sentence}".strip()
    if backtest.escapes.match is None:
        return Headline("empty", answer.title, text)
    return Headline("unflagged" if answer.saves_metrology else "doubtful", answer.title, text)


def _escape_chart(escapes: Escapes, today: float) -> Chart:
    shares = [0, *(row.share for row in escapes.rows)]
    chart = Chart("Wafers that escape", share_axis("wafers measured"), count_axis("wafers", escapes.wafers))
    chart.line(shares, [escapes.wafers, *(row.random for row in escapes.rows)], "chance", "at random")
    chart.line(shares, [escapes.wafers, *(row.fixed_slots for row in escapes.rows)], "past", "fixed slots")
    chart.line(shares, [escapes.wafers, *(row.ours for row in escapes.rows)], "plain", "the model's choice")
    chart.upright(today, "today")
    return chart


def _chart(curve: Curve, backtest: Backtest) -> Chart:
    shares = [0, *backtest.shares]
    chart = Chart(curve.label, share_axis("wafers measured"), share_axis("caught"))
    chart.line([0, 1], [0, 1], "chance", "at random")
    chart.line(shares, np.array([0, *curve.fixed_slots]), "past", "fixed slots")
    chart.line(shares, np.array([0, *curve.ours]), "plain", "the model's choice")
    chart.dots(np.array([backtest.measured_share]), np.array([curve.caught]), "measured large", "this replay")
    return chart
