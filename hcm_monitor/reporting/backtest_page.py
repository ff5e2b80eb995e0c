"""The backtest's page: had we used this, how few wafers could we have measured?"""

from pathlib import Path

from hcm_monitor.backtesting.answer import PLANS, answer_of, schedule_in_words
from hcm_monitor.backtesting.record import Backtest
from hcm_monitor.evaluation.tabulating import error_rows
from hcm_monitor.reporting.headline import Headline
from hcm_monitor.reporting.templating import write_page


def write(folder: Path, backtest: Backtest) -> None:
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
