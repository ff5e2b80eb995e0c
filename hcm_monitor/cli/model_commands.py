"""The commands that compare and replace models."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import hcm_monitor as api
from hcm_monitor.cli.parameters import (
    By,
    Device,
    DeviceChoice,
    ExcludedLots,
    Json,
    Metrology,
    ModelFolder,
    Note,
    Overwrite,
    Scheduler,
    Since,
    show,
)
from hcm_monitor.cli.terminal import running

MoreLogs = Annotated[list[str] | None, Argument(metavar="[LOGS]...", help="Lots that the history lacks.")]
LotsFrom = Annotated[Path | None, Option(metavar="DIR", help="Take lots, results and incidents from here.")]


def compare(
    model: Annotated[list[Path], Option(metavar="DIR", help="Twice: the model in use, then the other.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where the page goes.")],
    logs: MoreLogs = None,
    history: LotsFrom = None,
    metrology: Metrology = None,
    since: Since = None,
    overwrite: Overwrite = False,
    scheduler: Scheduler = None,
    as_json: Json = False,
) -> None:
    """Replay two models over lots that neither has seen.

    Example: hcm-monitor compare --history history --model model --model other --out comparison
    """
    from hcm_monitor.cli.model_output import show_compare

    with running() as progress:
        result = api.compare(
            logs or None,
            model=model,
            out=out,
            history=history,
            metrology=metrology,
            since=since,
            overwrite=overwrite,
            scheduler=scheduler,
            progress=progress,
        )
    show(result, show_compare(result), as_json)


def retrain(
    model: ModelFolder,
    logs: MoreLogs = None,
    history: LotsFrom = None,
    metrology: Metrology = None,
    since: Since = None,
    exclude_lot: ExcludedLots = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be done.")] = False,
    by: By = None,
    device: DeviceChoice = Device.auto,
    scheduler: Scheduler = None,
    as_json: Json = False,
) -> None:
    """Learn from the latest lots, and replace the model if that is shown to help.

    Example: hcm-monitor retrain --model model --history history
    """
    from hcm_monitor.cli.model_output import show_retrain

    with running() as progress:
        result = api.retrain(
            logs or None,
            model=model,
            history=history,
            metrology=metrology,
            since=since,
            exclude_lots=exclude_lot or (),
            dry_run=dry_run,
            by=by,
            device=device.value,
            scheduler=scheduler,
            progress=progress,
        )
    show(result, show_retrain(result), as_json)


def rollback(model: ModelFolder, note: Note = "", by: By = None, as_json: Json = False) -> None:
    """Restore the model that retrain last replaced.

    Example: hcm-monitor rollback --model model --note 'flags every lot of P3'
    """
    from hcm_monitor.cli.model_output import show_rollback

    with running():
        result = api.rollback(model=model, note=note, by=by)
    show(result, show_rollback(result), as_json)
