"""The commands that make, try and replace a model. What is slow to import waits until one runs."""

import shlex
import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import hcm_monitor as api
from hcm_monitor.cli.options import (
    By,
    DeviceChoice,
    Escapes,
    ExcludedLots,
    Json,
    Logs,
    Metrology,
    ModelFolder,
    Note,
    Overwrite,
    ProfileFile,
    Scheduler,
    Since,
    Unfit,
)
from hcm_monitor.cli.terminal import running, say, show

_DEMO = Path("hcm-demo")
MoreLogs = Annotated[list[str] | None, Argument(metavar="LOGS", help="Lots that are not in the history.")]
LotsFrom = Annotated[Path | None, Option(metavar="DIR", help="Take lots, results and incidents from here.")]


def demo(
    out: Annotated[Path, Option(metavar="DIR", help="Where the sample, model and report go.")] = _DEMO,
    device: DeviceChoice = "auto",
    as_json: Json = False,
) -> None:
    """Try the whole program on a simulated line."""
    from hcm_monitor.cli.model_output import show_demo, show_demo_step

    stream = sys.stderr if as_json else sys.stdout
    with running() as progress:

        def before(command: list[str]) -> None:
            say(["", f"$ hcm-monitor {shlex.join(command)}"], stream)

        def after(step: object) -> None:
            progress.clear()
            say(show_demo_step(step), stream)

        result = api.demo(out, device=device, before=before, after=after, progress=progress)
    show(result, show_demo(result), as_json)


def init(
    logs: Logs,
    target: Annotated[
        list[str],
        Option(metavar="PATTERN...", help="The columns to predict. Each pattern is one measurement."),
    ],
    out: Annotated[Path, Option(metavar="FILE", help="Where the profile goes.")] = Path("profile.yaml"),
    metrology: Metrology = None,
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="The files' encoding if it is not Unicode, as in cp949.")
    ] = None,
    overwrite: Overwrite = False,
    scheduler: Scheduler = None,
    as_json: Json = False,
) -> None:
    """Draft a profile, which says what each column means.

    Example: hcm-monitor init logs/ --target 'thk_*' bow
    """
    from hcm_monitor.cli.model_output import show_init

    with running() as progress:
        result = api.init(
            logs,
            target,
            out=out,
            overwrite=overwrite,
            metrology=metrology,
            encoding=encoding,
            scheduler=scheduler,
            progress=progress,
        )
    show(result, show_init(result), as_json)


def validate(
    logs: Logs,
    profile: ProfileFile,
    metrology: Metrology = None,
    scheduler: Scheduler = None,
    as_json: Json = False,
) -> None:
    """Check how the logs will be read with a profile.

    Example: hcm-monitor validate logs/ --profile profile.yaml
    """
    from hcm_monitor.cli.model_output import show_validate

    with running() as progress:
        result = api.validate(
            logs, profile=profile, metrology=metrology, scheduler=scheduler, progress=progress
        )
    show(result, show_validate(result), as_json)


def train(
    logs: Logs,
    profile: ProfileFile,
    model: ModelFolder,
    metrology: Metrology = None,
    since: Since = None,
    until: Annotated[str | None, Option(metavar="TIME", help="Use only the wafers before this time.")] = None,
    exclude_lot: ExcludedLots = None,
    history: Unfit = None,
    device: DeviceChoice = "auto",
    seed: Annotated[
        int | None,
        Option(metavar="N", min=0, max=2**32 - 1, help="The random seed, in place of the profile's."),
    ] = None,
    overwrite: Overwrite = False,
    scheduler: Scheduler = None,
    as_json: Json = False,
) -> None:
    """Learn a model from past lots, and set its limits for flags.

    Example: hcm-monitor train logs/ --profile profile.yaml --model model
    """
    from hcm_monitor.cli.model_output import show_train

    with running() as progress:
        result = api.train(
            logs,
            profile=profile,
            model=model,
            device=device,
            seed=seed,
            since=since,
            until=until,
            exclude_lots=exclude_lot or (),
            history=history,
            overwrite=overwrite,
            metrology=metrology,
            scheduler=scheduler,
            progress=progress,
        )
    show(result, show_train(result), as_json)


def calibrate(
    model: ModelFolder,
    logs: Annotated[
        list[str] | None,
        Argument(metavar="LOGS", help="Lots that it was not trained on; by default its test lots."),
    ] = None,
    percentile: Annotated[
        float | None, Option(metavar="P", help="The percentage of healthy lots to leave unflagged.")
    ] = None,
    per: Annotated[
        Literal["lot", "wafer"] | None,
        Option(metavar="lot|wafer", help="Whether the percentile is about lots or wafers."),
    ] = None,
    tolerance: Annotated[
        list[str] | None,
        Option(metavar="[NAME=]VALUE", help="Flag an expected error (u) above this, not by percentile."),
    ] = None,
    escapes: Escapes = None,
    exclude_lot: ExcludedLots = None,
    profile: Annotated[
        Path | None, Option(metavar="FILE", help="Take new specs and settings from here.")
    ] = None,
    history: Unfit = None,
    metrology: Metrology = None,
    note: Note = "",
    by: By = None,
    scheduler: Scheduler = None,
    as_json: Json = False,
) -> None:
    """Set the model's limits again, for new specs or lots.

    --profile and --escapes are remembered for the next time; the other options are not.

    Example: hcm-monitor calibrate --model model --tolerance thickness=0.3
    """
    from hcm_monitor.cli.model_output import show_calibrate

    with running() as progress:
        result = api.calibrate(
            logs or None,
            model=model,
            percentile=percentile,
            per=per,
            escapes=escapes,
            tolerance=_tolerances(tolerance or []),
            exclude_lots=exclude_lot or (),
            history=history,
            profile=profile,
            note=note,
            by=by,
            metrology=metrology,
            scheduler=scheduler,
            progress=progress,
        )
    show(result, show_calibrate(result), as_json)


def _tolerances(given: list[str]) -> float | dict[str, float] | None:
    named = {}
    try:
        for text in given:
            name, _, value = text.rpartition("=")
            named[name] = float(value)
    except ValueError:
        raise api.UsageError("--tolerance takes a number.", "Write it like 0.3 or thickness=0.3.") from None
    if "" in named and len(given) > 1:
        raise api.UsageError("With several tolerances, each needs a name.", "Write them like thickness=0.3.")
    if "" in named:
        return named[""]
    return named or None


def backtest(
    logs: Logs,
    profile: ProfileFile,
    out: Annotated[Path, Option(metavar="DIR", help="Where the results go.")],
    train_share: Annotated[float, Option(metavar="SHARE", help="The share of wafers to train on.")] = 0.6,
    escapes: Escapes = None,
    measure_share: Annotated[
        float | None, Option(metavar="SHARE", help="Also try measuring at most this share of the wafers.")
    ] = None,
    delay: Annotated[
        str, Option(metavar="TIME", help="How late measurements arrive, as in 2d; 0 is the same night.")
    ] = "1d",
    retrain_every: Annotated[
        str | None, Option(metavar="DAYS", help="Also replay with retrain on this schedule, as in 7d.")
    ] = None,
    metrology: Metrology = None,
    device: DeviceChoice = "auto",
    overwrite: Overwrite = False,
    scheduler: Scheduler = None,
    as_json: Json = False,
) -> None:
    """Show on past lots how few wafers you could have measured.

    Example: hcm-monitor backtest logs/ --profile profile.yaml --out backtest
    """
    from hcm_monitor.cli.model_output import show_backtest

    with running() as progress:
        result = api.backtest(
            logs,
            profile=profile,
            out=out,
            train_share=train_share,
            escapes=escapes,
            measure_share=measure_share,
            delay=delay,
            retrain_every=retrain_every,
            device=device,
            overwrite=overwrite,
            metrology=metrology,
            scheduler=scheduler,
            progress=progress,
        )
    show(result, show_backtest(result), as_json)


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
    """Compare two models on lots that neither was trained on.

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
    device: DeviceChoice = "auto",
    scheduler: Scheduler = None,
    as_json: Json = False,
) -> None:
    """Learn from the latest lots, and keep the better model.

    The model in use is replaced only if the new one is shown to help.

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
            device=device,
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
