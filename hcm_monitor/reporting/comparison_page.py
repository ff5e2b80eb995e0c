"""The comparison's page: is the second model better than the first?"""

from pathlib import Path

from hcm_monitor.evaluation.comparison import LEAST_DIFFERENCE, Comparison
from hcm_monitor.evaluation.tabulating import error_rows, other_rows
from hcm_monitor.reporting.headline import Headline
from hcm_monitor.reporting.templating import write_page


def write(comparison: Comparison, page: Path) -> None:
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
