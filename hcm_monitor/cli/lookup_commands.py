"""The commands that read a history for people."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import hcm_monitor as api
from hcm_monitor.cli.exits import running
from hcm_monitor.cli.parameters import HistoryFolder, Json, show


def lot(
    id: Annotated[str, Argument(metavar="ID", help="A lot, a wafer, or LOT/WAFER.")],
    history: HistoryFolder,
    as_json: Json = False,
) -> None:
    """Show all that is known of a lot or a wafer.

    Example: hcm-monitor lot L00246 --history history
    """
    from hcm_monitor.cli.lookup_lines import show_lot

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
    from hcm_monitor.cli.lookup_lines import show_trends

    with running():
        result = api.trends(history=history, out=out, weeks=weeks)
    show(result, show_trends(result), as_json)
