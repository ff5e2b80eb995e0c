"""Refusing another line's logs, whose wafers a history would take for its own."""

from hcm_monitor.errors import HcmError
from hcm_monitor.history.arrivals import Arrivals
from hcm_monitor.history.runs import History
from hcm_monitor.nightly.night import NightResult

_OWN_HISTORY = "Give each line a --history of its own."


def check_same_line(history: History, arrivals: Arrivals, result: NightResult) -> None:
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
    overruled = result.overruled
    if not (is_elsewhere and arrivals.logs.account.files):  # only then is a later time no sign of rework
        overruled = overruled.filter(is_later_pass=False)
    is_most = 2 * overruled.height > result.issued and overruled["lot"].n_unique() > 1
    if is_most and (is_renamed or is_elsewhere):
        raise HcmError(
            f"{overruled.height:,} of these wafers are in the history with other inputs, "
            "from another model and "
            "other files, so they seem to be of another line.",
            f"{_OWN_HISTORY} If they are corrections, put them in the folder of the first logs.",
            history.folder,
        )
