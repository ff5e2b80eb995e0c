"""The commands that list the open lots, decide on them, and show the record.

The commands that read a history for people.
"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import hcm_monitor as api
from hcm_monitor.cli.parameters import By, HistoryFolder, Json, show
from hcm_monitor.cli.terminal import running


class OpenAction(StrEnum):
    hold = "hold"
    measure = "measure"
    review = "review"


Ids = Annotated[list[str], Argument(metavar="ID...", help="Each a LOT, or LOT/WAFER.")]
Reason = Annotated[str, Option("--note", metavar="TEXT", help="Why. It goes on record.")]
Sheet = Annotated[Path | None, Option(metavar="FILE", help="Write them here, as CSV.")]


def lots(
    history: HistoryFolder,
    action: Annotated[OpenAction | None, Option(help="Only the lots with this action.")] = None,
    out: Sheet = None,
    as_json: Json = False,
) -> None:
    """List the lots that are on hold, or to measure or review.

    Example: hcm-monitor lots --history history
    """
    from hcm_monitor.cli.history_output import show_lots

    only = action.value if action else None
    with running():
        found = api.lots(history=history, action=only, out=out)
    show(found, show_lots(found, only, out), as_json)


def hold(ids: Ids, history: HistoryFolder, note: Reason, by: By = None, as_json: Json = False) -> None:
    """Hold lots until a person releases them.

    Example: hcm-monitor hold L00246 --history history --note 'dropped cassette'
    """
    with running():
        result = api.hold(ids, history=history, note=note, by=by)
    _show_decision(result, as_json)


def release(ids: Ids, history: HistoryFolder, note: Reason, by: By = None, as_json: Json = False) -> None:
    """Let open lots or wafers move on.

    Example: hcm-monitor release L00246 --history history --note 'inspected, no damage'
    """
    with running():
        result = api.release(ids, history=history, note=note, by=by)
    _show_decision(result, as_json)


def scrap(ids: Ids, history: HistoryFolder, note: Reason, by: By = None, as_json: Json = False) -> None:
    """Take scrapped wafers out of their lot's decision.

    Example: hcm-monitor scrap L00246/07 --history history --note 'too thin to rework'
    """
    with running():
        result = api.scrap(ids, history=history, note=note, by=by)
    _show_decision(result, as_json)


def _show_decision(result: "api.DecisionResult", as_json: bool) -> None:
    from hcm_monitor.cli.history_output import show_decision

    show(result, show_decision(result), as_json)


def log(
    history: HistoryFolder,
    since: Annotated[str | None, Option(metavar="TIME", help="Only from this time on, in UTC.")] = None,
    out: Sheet = None,
    as_json: Json = False,
) -> None:
    """Show every decision, answer and change of model or spec, in order.

    Example: hcm-monitor log --history history --out log.csv
    """
    from hcm_monitor.cli.history_output import show_log

    with running():
        entries = api.log(history=history, since=since, out=out)
    show(entries, show_log(entries, out), as_json)


def lot(
    id: Annotated[str, Argument(metavar="ID", help="A lot, a wafer, or LOT/WAFER.")],
    history: HistoryFolder,
    as_json: Json = False,
) -> None:
    """Show all that is known of a lot or a wafer.

    Example: hcm-monitor lot L00246 --history history
    """
    from hcm_monitor.cli.history_output import show_lot

    with running():
        result = api.lot(id, history=history)
    show(result, show_lot(result), as_json)


def trends(
    history: HistoryFolder,
    out: Annotated[Path, Option(metavar="DIR", help="Where the pages go. Use the same every night.")],
    weeks: Annotated[int, Option(metavar="N", help="How far back the charts go.")] = 13,
    as_json: Json = False,
) -> None:
    """Write pages of the line over weeks: control charts, Cpk, every night and lot.

    Example: hcm-monitor trends --history history --out trends
    """
    from hcm_monitor.cli.history_output import show_trends

    with running():
        result = api.trends(history=history, out=out, weeks=weeks)
    show(result, show_trends(result), as_json)
