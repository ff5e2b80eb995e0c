"""The commands of a running line. What is slow to import waits until one runs."""

import signal
import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import hcm_monitor as api
from hcm_monitor.cli.options import (
    By,
    HistoryFolder,
    Json,
    Logs,
    Metrology,
    ModelFolder,
    Note,
    Overwrite,
    Scheduler,
)
from hcm_monitor.cli.terminal import end_night, running, say, show

Ids = Annotated[list[str], Argument(metavar="ID", help="Each a LOT, or LOT/WAFER.")]
Reason = Annotated[str, Option("--note", metavar="TEXT", help="Why. It goes on record.")]
Sheet = Annotated[Path | None, Option(metavar="FILE", help="Write them here, as CSV.")]


def score(
    logs: Logs,
    model: ModelFolder,
    out: Annotated[str, Option(metavar="DIR", help="Where the results go; {date} and {time} are filled in.")],
    metrology: Metrology = None,
    history: Annotated[
        Path | None, Option(metavar="DIR", help="Keep a record here, and score only what is new.")
    ] = None,
    capacity: Annotated[
        int | None, Option(metavar="N", min=1, help="List at most N wafers to measure.")
    ] = None,
    max_lots: Annotated[
        int | None, Option(metavar="N", min=1, help="List wafers to measure from at most N lots.")
    ] = None,
    fail_on_flag: Annotated[bool, Option("--fail-on-flag", help="Exit with 3 if a lot is flagged.")] = False,
    strict: Annotated[
        bool,
        Option("--strict", help="Exit with 5 on a blind spot, an unanswered incident or an unhealthy model."),
    ] = False,
    notify: Annotated[
        list[str] | None,
        Option(metavar="URL", envvar="HCM_MONITOR_NOTIFY", help="Send what is new to this mail or chat URL."),
    ] = None,
    no_report: Annotated[bool, Option("--no-report", help="Skip the HTML report.")] = False,
    overwrite: Overwrite = False,
    scheduler: Scheduler = None,
    as_json: Json = False,
) -> None:
    """Predict, flag and report on new wafers.

    Example: hcm-monitor score logs/ --model model --out 'runs/{date}' --history history
    """
    from hcm_monitor.cli.night_output import show_score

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
    show(result, show_score(result), as_json)
    say([f"Warning: {each.trouble}" for each in result.deliveries if each.trouble], sys.stderr)
    end_night(
        result.outcome, fail_on_flag=fail_on_flag, fails_strictly=strict and result.record.needs_attention
    )


def report(
    run_dir: Annotated[Path, Argument(metavar="RUN_DIR", help="A folder that score wrote.")],
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Where it goes; by default report.html in RUN_DIR.")
    ] = None,
    figures: Annotated[
        Path | None, Option(metavar="DIR", help="Also write the main charts here, as PNG and PDF.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write the HTML report again, from the results of score.

    Example: hcm-monitor report runs/2026-03-13
    """
    from hcm_monitor.cli.night_output import show_report

    with running():
        page = api.report(run_dir, out=out, figures=figures)
    show({"report": page, "figures": figures}, show_report(page, figures), as_json)


def lots(
    history: HistoryFolder,
    action: Annotated[
        Literal["hold", "measure", "review"] | None,
        Option(metavar="hold|measure|review", help="Only the lots with this action."),
    ] = None,
    out: Sheet = None,
    as_json: Json = False,
) -> None:
    """List the lots that are on hold, or to measure or review.

    Example: hcm-monitor lots --history history
    """
    from hcm_monitor.cli.lot_output import show_lots

    with running():
        found = api.lots(history=history, action=action, out=out)
    show(found, show_lots(found, action, out), as_json)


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
    """Record that lots or wafers were scrapped.

    A scrapped wafer no longer holds its lot.

    Example: hcm-monitor scrap L00246/07 --history history --note 'too thin to rework'
    """
    with running():
        result = api.scrap(ids, history=history, note=note, by=by)
    _show_decision(result, as_json)


def _show_decision(result: "api.DecisionResult", as_json: bool) -> None:
    from hcm_monitor.cli.lot_output import show_decision

    show(result, show_decision(result), as_json)


def log(
    history: HistoryFolder,
    since: Annotated[str | None, Option(metavar="TIME", help="Only from this time on, in UTC.")] = None,
    out: Sheet = None,
    as_json: Json = False,
) -> None:
    """List every decision, answer and change of model or spec.

    Example: hcm-monitor log --history history --out log.csv
    """
    from hcm_monitor.cli.lot_output import show_log

    with running():
        entries = api.log(history=history, since=since, out=out)
    show(entries, show_log(entries, out), as_json)


def lot(
    id: Annotated[str, Argument(metavar="ID", help="A lot, a wafer, or LOT/WAFER. 3 finds 03.")],
    history: HistoryFolder,
    as_json: Json = False,
) -> None:
    """Show all that is known of a lot or a wafer.

    Example: hcm-monitor lot L00246 --history history
    """
    from hcm_monitor.cli.lookup_output import show_lot

    with running():
        result = api.lot(id, history=history)
    show(result, show_lot(result), as_json)


def trends(
    history: HistoryFolder,
    out: Annotated[Path, Option(metavar="DIR", help="Where the pages go. Use the same every night.")],
    weeks: Annotated[int, Option(metavar="N", help="How far back the charts go.")] = 13,
    as_json: Json = False,
) -> None:
    """Write web pages with control charts, Cpk and every lot.

    Example: hcm-monitor trends --history history --out trends
    """
    from hcm_monitor.cli.lookup_output import show_trends

    with running():
        result = api.trends(history=history, out=out, weeks=weeks)
    show(result, show_trends(result), as_json)


def incidents(
    history: HistoryFolder,
    with_ended: Annotated[bool, Option("--all", help="Also list those that have ended.")] = False,
    as_json: Json = False,
) -> None:
    """List the incidents that are going on.

    Example: hcm-monitor incidents --history history
    """
    from hcm_monitor.cli.incident_output import show_incidents

    with running():
        found = api.incidents(history=history, all=with_ended)
    show(found, show_incidents(found, str(history), with_ended), as_json)


def ack(
    incident: Annotated[str, Argument(metavar="ID", help="As the report or `incidents` gives it.")],
    history: HistoryFolder,
    judgement: Annotated[
        Literal["fine", "real"],
        Option("--as", metavar="fine|real", help="fine: the change is acceptable. real: it is a fault."),
    ],
    note: Note = "",
    until: Annotated[str | None, Option(metavar="TIME", help="When the answer expires.")] = None,
    by: By = None,
    as_json: Json = False,
) -> None:
    """Say whether an incident is a real fault or is fine.

    Example: hcm-monitor ack I12-1 --history history --as fine --note 'flow meter recalibrated'
    """
    from hcm_monitor.cli.incident_output import show_ack

    with running():
        answered = api.ack(incident, history=history, as_=judgement, note=note, until=until, by=by)
    show(answered, show_ack(answered), as_json)


def maintenance(
    history: HistoryFolder,
    where: Annotated[str, Option(metavar="COLUMN=VALUE", help="What was serviced, as in tool=DSP-1.")],
    at: Annotated[
        str | None, Option(metavar="TIME", help="When, on the logs' clock; by default now.")
    ] = None,
    note: Note = "",
    by: By = None,
    as_json: Json = False,
) -> None:
    """Record that a tool was serviced.

    A change in its wafers that begins at that time is then expected.

    Example: hcm-monitor maintenance --history history --where tool=DSP-1 --note 'new pad'
    """
    from hcm_monitor.cli.incident_output import show_maintenance

    with running():
        record = api.maintenance(history=history, where=where, at=at, note=note, by=by)
    show(record, show_maintenance(record), as_json)


def serve(
    model: ModelFolder,
    history: HistoryFolder,
    users: Annotated[
        Path | None,
        Option(metavar="FILE", help="Who may log in, as htpasswd -B writes it. Without it, read-only."),
    ] = None,
    host: Annotated[str, Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="0 takes any that is free.")] = 8050,
    names: Annotated[
        list[str] | None, Option("--name", metavar="HOST", help="A name by which people reach the server.")
    ] = None,
    cert: Annotated[Path | None, Option(metavar="FILE", help="A TLS certificate, in PEM.")] = None,
    key: Annotated[
        Path | None, Option(metavar="FILE", help="Its private key, if that file lacks it.")
    ] = None,
    behind_proxy: Annotated[bool, Option("--behind-proxy", help="A proxy in front provides TLS.")] = False,
) -> None:
    """Serve the pages with buttons, and answer an MES.

    Example: hcm-monitor serve --model model --history history --users users.htpasswd
    """
    for stop in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises it again once it has finished its requests
        signal.signal(stop, lambda *_: sys.exit(0))
    with running():
        api.serve(
            model=model,
            history=history,
            users=users,
            host=host,
            port=port,
            names=names or (),
            cert=cert,
            key=key,
            behind_proxy=behind_proxy,
            started=lambda url: say(
                [f"Serving {url}" + ("" if users else " read-only. To decide, add --users.")]
            ),
        )
