"""The commands and their options. Anything slow to import waits until a command runs."""

import gc
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import hcm_monitor as api
from hcm_monitor.cli import history_commands as lookup_commands
from hcm_monitor.cli import history_commands as lot_commands
from hcm_monitor.cli import model_commands
from hcm_monitor.cli.parameters import (
    By,
    Device,
    DeviceChoice,
    Escapes,
    ExcludedLots,
    HistoryFolder,
    Json,
    Judgement,
    Logs,
    Metrology,
    ModelFolder,
    Note,
    Overwrite,
    Per,
    ProfileFile,
    Scheduler,
    Since,
    Unfit,
    show,
)
from hcm_monitor.cli.terminal import end_night, running, say

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)

_DEMO = Path("hcm-demo")


def _version(wanted: bool) -> None:
    if wanted:
        say([f"hcm-monitor {api.__version__}"])
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Predict wafer geometry from process logs, and say how far each prediction can be trusted.

    Start with `hcm-monitor demo`. On your own logs: init, train, calibrate, then score every night.
    """


@app.command()
def demo(
    out: Annotated[Path, Option(metavar="DIR", help="Where the sample, model and report go.")] = _DEMO,
    device: DeviceChoice = Device.auto,
    as_json: Json = False,
) -> None:
    """Train, calibrate, score and report on a simulated line."""
    from hcm_monitor.cli import results

    stream = sys.stderr if as_json else sys.stdout
    with running() as progress:

        def before(command: list[str]) -> None:
            say(["", f"$ hcm-monitor {shlex.join(command)}"], stream)

        def after(step: object) -> None:
            progress.clear()
            say(results.show_demo_step(step), stream)

        result = api.demo(out, device=device.value, before=before, after=after, progress=progress)
    show(result, results.show_demo(result), as_json)


@app.command()
def init(
    logs: Logs,
    target: Annotated[
        list[str], Option(metavar="PATTERN...", help="The columns to predict; one measurement each.")
    ],
    out: Annotated[Path, Option(metavar="FILE", help="Where the profile goes.")] = Path("profile.yaml"),
    metrology: Metrology = None,
    overwrite: Overwrite = False,
    scheduler: Scheduler = None,
    as_json: Json = False,
) -> None:
    """Draft a profile from the logs.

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
            scheduler=scheduler,
            progress=progress,
        )
    show(result, show_init(result), as_json)


@app.command()
def validate(
    logs: Logs,
    profile: ProfileFile,
    metrology: Metrology = None,
    scheduler: Scheduler = None,
    as_json: Json = False,
) -> None:
    """Say what would be read, dropped and refused.

    Example: hcm-monitor validate logs/ --profile profile.yaml
    """
    from hcm_monitor.cli.model_output import show_validate

    with running() as progress:
        result = api.validate(
            logs, profile=profile, metrology=metrology, scheduler=scheduler, progress=progress
        )
    show(result, show_validate(result), as_json)


@app.command()
def train(
    logs: Logs,
    profile: ProfileFile,
    model: ModelFolder,
    metrology: Metrology = None,
    since: Since = None,
    until: Annotated[str | None, Option(metavar="TIME", help="Use only the wafers before this time.")] = None,
    exclude_lot: ExcludedLots = None,
    history: Unfit = None,
    device: DeviceChoice = Device.auto,
    seed: Annotated[
        int | None, Option(metavar="N", min=0, max=2**32 - 1, help="Instead of the profile's seed.")
    ] = None,
    overwrite: Overwrite = False,
    scheduler: Scheduler = None,
    as_json: Json = False,
) -> None:
    """Learn a model from historical lots.

    Example: hcm-monitor train logs/ --profile profile.yaml --model model
    """
    from hcm_monitor.cli import results

    with running() as progress:
        result = api.train(
            logs,
            profile=profile,
            model=model,
            device=device.value,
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
    show(result, results.show_train(result), as_json)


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


@app.command()
def calibrate(
    model: ModelFolder,
    logs: Annotated[
        list[str] | None, Argument(metavar="[LOGS]...", help="Later lots; else the model's own.")
    ] = None,
    percentile: Annotated[
        float | None, Option(metavar="P", help="The share of healthy lots to leave unflagged.")
    ] = None,
    per: Annotated[Per | None, Option(help="Whether the percentile is about lots or wafers.")] = None,
    tolerance: Annotated[
        list[str] | None, Option(metavar="[NAME=]VALUE", help="The largest acceptable expected error.")
    ] = None,
    escapes: Escapes = None,
    exclude_lot: ExcludedLots = None,
    profile: Annotated[
        Path | None, Option(metavar="FILE", help="Take new specs and tolerances from here.")
    ] = None,
    history: Unfit = None,
    metrology: Metrology = None,
    note: Note = "",
    by: By = None,
    scheduler: Scheduler = None,
    as_json: Json = False,
) -> None:
    """Set thresholds and intervals.

    Example: hcm-monitor calibrate --model model --tolerance thickness=0.3
    """
    from hcm_monitor.cli import results

    with running() as progress:
        result = api.calibrate(
            logs or None,
            model=model,
            percentile=percentile,
            per=per.value if per else None,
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
    show(result, results.show_calibrate(result), as_json)


@app.command()
def score(
    logs: Logs,
    model: ModelFolder,
    out: Annotated[str, Option(metavar="DIR", help="The run folder; {date} and {time} are filled in.")],
    metrology: Metrology = None,
    history: Annotated[
        Path | None, Option(metavar="DIR", help="Keep a record here, and score only what is new.")
    ] = None,
    capacity: Annotated[
        int | None, Option(metavar="N", min=1, help="List at most N wafers to measure.")
    ] = None,
    max_lots: Annotated[
        int | None, Option(metavar="N", min=1, help="Take those wafers from at most N lots.")
    ] = None,
    fail_on_flag: Annotated[bool, Option("--fail-on-flag", help="Exit with 3 if a lot is flagged.")] = False,
    strict: Annotated[
        bool,
        Option(
            "--strict", help="Exit with 5 on a blind spot or unanswered incident, or if the model needs work."
        ),
    ] = False,
    notify: Annotated[
        list[str] | None,
        Option(metavar="URL", envvar="HCM_MONITOR_NOTIFY", help="Tell this Apprise URL of what is new."),
    ] = None,
    no_report: Annotated[bool, Option("--no-report", help="Skip the HTML report.")] = False,
    overwrite: Overwrite = False,
    scheduler: Scheduler = None,
    as_json: Json = False,
) -> None:
    """Predict, flag and report on new wafers.

    Example: hcm-monitor score logs/ --model model --out 'runs/{date}' --history history
    """
    from hcm_monitor.cli import results

    with running() as progress:
        result = api.score(
            logs,
            model=model,
            out=out,
            history=history,
            capacity=capacity,
            max_lots=max_lots,
            report=not no_report,
            notify=notify or (),
            overwrite=overwrite,
            metrology=metrology,
            scheduler=scheduler,
            progress=progress,
        )
    show(result, results.show_score(result), as_json)
    say([f"Warning: {each.trouble}" for each in result.deliveries if each.trouble], sys.stderr)
    end_night(
        result.outcome, fail_on_flag=fail_on_flag, fails_strictly=strict and result.record.needs_attention
    )


@app.command()
def report(
    run_dir: Annotated[Path, Argument(metavar="RUN_DIR", help="A folder that score wrote.")],
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Instead of report.html in the run folder.")
    ] = None,
    figures: Annotated[
        Path | None, Option(metavar="DIR", help="Also write the main charts here, as PNG and PDF.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write the HTML report again, from a run folder alone.

    Example: hcm-monitor report runs/2026-03-13
    """
    from hcm_monitor.cli import results

    with running():
        page = api.report(run_dir, out=out, figures=figures)
    show({"report": page, "figures": figures}, results.show_report(page, figures), as_json)


@app.command()
def incidents(
    history: HistoryFolder,
    with_ended: Annotated[bool, Option("--all", help="The ended ones too.")] = False,
    as_json: Json = False,
) -> None:
    """List the incidents that are going on.

    Example: hcm-monitor incidents --history history
    """
    from hcm_monitor.cli.history_output import show_incidents

    with running():
        found = api.incidents(history=history, all=with_ended)
    show(found, show_incidents(found, str(history), with_ended), as_json)


@app.command()
def ack(
    incident: Annotated[str, Argument(metavar="ID", help="As the report or `incidents` gives it.")],
    history: HistoryFolder,
    judgement: Annotated[
        Judgement, Option("--as", help="fine accepts the new state; real confirms a fault.")
    ],
    note: Note = "",
    until: Annotated[str | None, Option(metavar="TIME", help="When the answer lapses.")] = None,
    by: By = None,
    as_json: Json = False,
) -> None:
    """Answer an incident.

    Example: hcm-monitor ack I12-1 --history history --as fine --note 'flow meter recalibrated'
    """
    from hcm_monitor.cli.history_output import show_ack

    with running():
        answered = api.ack(incident, history=history, as_=judgement.value, note=note, until=until, by=by)
    show(answered, show_ack(answered), as_json)


@app.command()
def maintenance(
    history: HistoryFolder,
    where: Annotated[str, Option(metavar="COLUMN=VALUE", help="The tool, or other context value.")],
    at: Annotated[
        str | None, Option(metavar="TIME", help="When, on the logs' clock; by default now.")
    ] = None,
    note: Note = "",
    by: By = None,
    as_json: Json = False,
) -> None:
    """Say that a tool was serviced, so that a step is expected.

    Example: hcm-monitor maintenance --history history --where tool=DSP-1 --note 'new pad'
    """
    from hcm_monitor.cli.history_output import show_maintenance

    with running():
        record = api.maintenance(history=history, where=where, at=at, note=note, by=by)
    show(record, show_maintenance(record), as_json)


@app.command()
def backtest(
    logs: Logs,
    profile: ProfileFile,
    out: Annotated[Path, Option(metavar="DIR", help="Where the results go.")],
    train_share: Annotated[float, Option(help="The share of wafers to train on.")] = 0.6,
    escapes: Escapes = None,
    measure_share: Annotated[
        float | None, Option(help="Also replay with this share as the capacity.")
    ] = None,
    delay: Annotated[str, Option(help="How late measurements arrive, as in 2d; 0 is the same night.")] = "1d",
    retrain_every: Annotated[
        str | None, Option(metavar="DAYS", help="Also replay with retrain on this schedule, as in 7d.")
    ] = None,
    metrology: Metrology = None,
    device: DeviceChoice = Device.auto,
    overwrite: Overwrite = False,
    scheduler: Scheduler = None,
    as_json: Json = False,
) -> None:
    """Replay past lots to see how few wafers you could have measured.

    Example: hcm-monitor backtest logs/ --profile profile.yaml --out backtest
    """
    from hcm_monitor.cli import results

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
            device=device.value,
            overwrite=overwrite,
            metrology=metrology,
            scheduler=scheduler,
            progress=progress,
        )
    show(result, results.show_backtest(result), as_json)


for lot_command in (
    lot_commands.lots,
    lot_commands.hold,
    lot_commands.release,
    lot_commands.scrap,
    lot_commands.log,
):
    app.command()(lot_command)
app.command()(lookup_commands.lot)
app.command()(lookup_commands.trends)
for command in (model_commands.compare, model_commands.retrain, model_commands.rollback):
    app.command()(command)


def spread_targets(words: list[str]) -> list[str]:
    """Let one --target take several patterns, which the option parser cannot do. A path stays a log."""
    spread: list[str] = []
    for word in words:
        follows_target = spread[-2:-1] == ["--target"]
        if follows_target and not _is_option_or_path(word):
            spread.append("--target")
        spread.append(word)
    return spread


def _is_option_or_path(word: str) -> bool:
    return word.startswith("-") or "/" in word or Path(word).exists()


def main() -> None:
    gc.set_threshold(50_000)  # or the imports alone set off hundreds of collections that free nothing
    app(spread_targets(sys.argv[1:]), prog_name="hcm-monitor")
