"""The backtest's page: had we used this, what would we have caught?"""

import math
from pathlib import Path
from typing import Any

import numpy as np

from hcm_monitor.profile import Profile
from hcm_monitor.reporting.chart import Chart, share_axis
from hcm_monitor.reporting.headline import Verdict, quality_warnings
from hcm_monitor.reporting.page import write_page
from hcm_monitor.storage.folders import read_json
from hcm_monitor.wording import counted, percent

FEWEST_EVENTS = 10


def _judgement(curve: dict[str, Any], share: float) -> str:
    """Against random sampling, allowing two standard errors for luck."""
    if curve["events"] < FEWEST_EVENTS:
        return "too few to tell" if curve["events"] else "none to catch"
    luck = 2 * math.sqrt(share * (1 - share) / curve["events"])
    if abs(curve["caught"] - share) <= luck:
        return "no clear difference"
    return "better" if curve["caught"] > share else "worse"


def _verdict(curves: list[dict[str, Any]], share: float) -> Verdict:
    judged = [curve["judgement"] for curve in curves if curve["events"] >= FEWEST_EVENTS]
    if not judged:
        text = f"No kind of problem occurred on {FEWEST_EVENTS} wafers or more. Replay a longer period."
        return Verdict("empty", "Too few problems to judge the model by", text)
    better, budget = judged.count("better"), f"Measuring {percent(share)} of the wafers"
    if not better:
        text = f"{budget} at random would have caught about as much, or more."
        return Verdict("doubtful", "The model's choice did not clearly beat random sampling", text)
    caught = sum(round(curve["events"] * (curve["caught"] or 0)) for curve in curves)
    events = sum(curve["events"] for curve in curves)
    title = f"{budget} would have caught {percent(caught / events)} of the problems"
    text = (
        f"Random sampling catches {percent(share)}. The model's choice was clearly better for {better}"
        f" of {counted(len(judged), 'kind')} of problem."
    )
    return Verdict("unflagged" if better == len(judged) else "doubtful", title, text)


def _chart(curve: dict[str, Any], shares: list[float], budget: float) -> Chart:
    chart = Chart(curve["label"], share_axis("wafers measured"), share_axis("caught"))
    chart.line([0, 1], [0, 1], "chance", "at random")
    chart.line([0, *shares], [0, *curve["fixed_slots"]], "past", "fixed slots")
    chart.line([0, *shares], [0, *curve["ours"]], "plain", "the model's choice")
    chart.dots(np.array([budget]), np.array([curve["caught"]]), "measured large", "this replay")
    return chart


def write(folder: Path) -> None:
    summary = read_json(folder / "backtest.json", "backtest")
    share, at = summary["measured_share"], summary["shares"].index(summary["measure_share"])
    curves = [
        curve | {"judgement": _judgement(curve, share), "fixed": curve["fixed_slots"][at]}
        for curve in summary["curves"]
    ]
    write_page(
        folder / "report.html",
        "backtest.html",
        s=summary,
        profile=Profile.model_validate(summary["calibration"]["profile"]),
        verdict=_verdict(curves, share),
        warnings=quality_warnings(summary["calibration"]),
        curves=curves,
        charts=[_chart(curve, summary["shares"], share) for curve in curves if curve["events"]],
    )
