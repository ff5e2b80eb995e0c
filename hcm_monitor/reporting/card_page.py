"""The model card: what a model learned from, how good it is, and what its thresholds do."""

from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from hcm_monitor.calibration.record import Calibration, as_plain
from hcm_monitor.model.folder import Stored
from hcm_monitor.profile import Profile
from hcm_monitor.reporting.accuracy import Errors, accuracy, measured_wafers, most_dots
from hcm_monitor.reporting.display import some
from hcm_monitor.reporting.headline import Verdict
from hcm_monitor.reporting.page import write_page
from hcm_monitor.reporting.run_page import MOST_MEASUREMENTS


def _verdict(quality: dict[str, dict[str, Any]], calibrated: bool) -> Verdict:
    step = "" if calibrated else " It cannot score until you run hcm-monitor calibrate."
    if weak := [name for name, found in quality.items() if not found["beats_baseline"]]:
        text = "On lots it had not seen, it did no better than always predicting the usual value."
        return Verdict("doubtful", f"This model cannot predict {some(weak)}", text + step)
    if blind := [name for name, found in quality.items() if found["warnings"]]:
        text = "Its predictions beat the usual value, but u(x) does not tell the good ones from the bad."
        return Verdict("doubtful", f"u(x) is no guide to the errors of {some(blind)}", text + step)
    text = "On lots it had not seen, it beat always predicting the usual value."
    return Verdict("unflagged", f"This model predicts {some(list(quality))}", text + step)


def _measurement(unseen: pl.DataFrame, profile: Profile, name: str, calibration: Calibration | None) -> Any:
    rows = unseen[f"baseline_{name}"].is_not_null().arg_true()  # measured, and not wild
    rows = rows.sample(min(len(rows), most_dots(profile)), seed=0)
    table = measured_wafers(unseen[rows].with_columns(status=pl.lit("unflagged")), profile, name)
    calibrated, past = calibration.measurements[name] if calibration else None, None
    if calibration and calibrated and calibration.source == "logs":
        past = Errors("calibration", np.array(calibrated.points["u"]), np.array(calibrated.points["error"]))
    threshold = calibrated.threshold if calibrated else None
    return accuracy(profile.measurements[name], threshold, past, table, "training lots")


def write(stored: Stored, calibration: Calibration | None, page: Path) -> None:
    profile, unseen = calibration.profile if calibration else stored.model.profile, stored.unseen()
    plain = as_plain(calibration) if calibration else None
    quality = (
        {name: found["quality"] for name, found in plain["measurements"].items()}
        if plain
        else stored.training["quality"]
    )
    names = list(profile.measurements)[:MOST_MEASUREMENTS]
    write_page(
        page,
        "card.html",
        id=stored.id,
        t=stored.training,
        c=plain,
        profile=profile,
        quality=quality,
        verdict=_verdict(quality, calibration is not None),
        measurements={name: _measurement(unseen, profile, name, calibration) for name in names},
    )
