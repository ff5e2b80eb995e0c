"""Refusing another line's logs, whose wafers a history would take for its own."""

import polars as pl

from hcm_monitor.errors import HcmError
from hcm_monitor.history.arrivals import Arrivals
from hcm_monitor.history.runs import History
from hcm_monitor.logs.passes.ordering_warnings import OrderingWarning
from hcm_monitor.scoring.step import Decisions

_OWN_HISTORY = "Give each line a --history of its own."


def check_same_line(history: History, arrivals: Arrivals, decisions: Decisions) -> None:
    """A new model, a new name or a new folder is ordinary. It takes two signs to tell another line."""
    known_as = history.state.name
    name = arrivals.logs.profile.name
    is_renamed = bool(known_as and name) and known_as != name
    is_elsewhere = not arrivals.is_from_known_folder
    if is_renamed and is_elsewhere and arrivals.logs.parts:
        raise HcmError(
            f"This is the history of the line {known_as!r}, and the model and logs are of {name!r}.",
            f"{_OWN_HISTORY} If they are one line, give the model that name with `calibrate --profile`.",
            history.folder,
        )
    # In files from a known folder, or in frames, another time is a sign of rework and not of another line.
    is_in_strange_files = is_elsewhere and bool(arrivals.logs.account.files)
    overruled = pl.concat(part.overruled for part in decisions.parts)
    outdated = arrivals.logs.counts.with_warning(OrderingWarning.OUTDATED)
    if is_in_strange_files:
        clashing = pl.concat([overruled["lot"], outdated["lot"]])
        wafers = decisions.scored + outdated.height
    else:
        clashing = overruled.filter(is_later_pass=False)["lot"]
        wafers = decisions.scored
    is_most = 2 * len(clashing) > wafers and clashing.n_unique() > 1
    if is_most and (is_renamed or is_elsewhere):
        raise HcmError(
            f"{len(clashing):,} of these wafers are in the history with other inputs, from other files, "
            "so they seem to be of another line.",
            f"{_OWN_HISTORY} If they are corrections, put them in the folder of the first logs.",
            history.folder,
        )
