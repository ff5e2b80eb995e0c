"""The command line: options, one call of the API, printing, and the exit code."""

import atexit
import gc
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import hcm_monitor as api
from hcm_monitor.cli import line_commands as line
from hcm_monitor.cli import model_commands as model
from hcm_monitor.cli.terminal import say

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
for command in (
    *(model.demo, model.init, model.validate, model.train, model.calibrate),
    *(line.score, line.report, line.lots, line.hold, line.release, line.scrap, line.log, line.lot),
    *(line.trends, line.incidents, line.ack, line.maintenance, line.serve),
    *(model.backtest, model.compare, model.retrain, model.rollback),
):
    app.command()(command)


def _version(wanted: bool) -> None:
    if wanted:
        say([f"hcm-monitor {api.__version__}"])
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Predict wafer geometry from process logs, and say how far each prediction can be trusted.

    Start with `hcm-monitor demo`. On your own logs: init, train, then score every night.
    """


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
    atexit.register(gc.freeze)  # nor need the end of the process look for garbage
    app(spread_targets(sys.argv[1:]), prog_name="hcm-monitor")
