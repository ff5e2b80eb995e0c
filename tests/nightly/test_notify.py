import base64
import email
import email.policy
import hashlib
import json
import math
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import polars as pl
import pytest
import requests
from aiosmtpd.controller import Controller
from lines import changed, run
from markdown_it import MarkdownIt

import hcm_monitor

ROOT = Path(__file__).parents[2]
SECRET = "s3cr3t-t0ken"
DISCORD = f"discord://{'1' * 18}/{SECRET}"
TEAMS = f"workflow://teams.invalid/flow/{SECRET}"


@pytest.fixture
def webhook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = self.rfile.read(int(self.headers["Content-Length"]))
            status = server.status if len(request) <= server.most_bytes else 413
            if status == 200:
                server.got.append(
                    json.loads(request) | {"path": self.path, "login": self.headers["Authorization"]}
                )
            time.sleep(server.seconds)
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.got = []
    server.status = 200
    server.most_bytes = math.inf
    server.seconds = 0
    server.url = f"json://user:{SECRET}@127.0.0.1:{server.server_port}/{SECRET}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def mailbox():
    class Handler:
        async def handle_RCPT(self, server, session, envelope, address, options):
            if address in controller.dead:
                return "550 No such user"
            envelope.rcpt_tos.append(address)
            return "250 OK"

        async def handle_DATA(self, server, session, envelope):
            controller.got.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
            controller.reached += envelope.rcpt_tos
            return "250 OK"

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    controller = Controller(Handler(), hostname="127.0.0.1", port=port)
    controller.got = []
    controller.reached = []
    controller.dead = set()
    controller.url = f"mailto://127.0.0.1:{port}?from=monitor@example.org&to=engineers@example.org"
    controller.start()
    yield controller
    controller.stop()


@pytest.fixture
def chat(monkeypatch):
    """Stands in for the transport, so that nothing is sent to a named service or looked up."""

    def send(adapter, request, **_):
        content = json.loads(request.body)
        response = requests.Response()
        response.status_code = 400 if service.refuses(content) else 200
        response._content = b"ok"
        if response.ok:
            service.got.append(content)
        return response

    service = SimpleNamespace(got=[], refuses=lambda content: False)
    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", send)
    monkeypatch.setattr("apprise.URLBase.throttle", lambda *_, **__: None)
    return service


@pytest.fixture
def bad_lot(night):
    return changed(night.head(25), 0, warp=99.0)


@pytest.fixture
def good_lot(night):
    return night[25:50]


def bad_lots(night, names):
    """A lot of one wafer for each name, measured out of spec."""
    return night.head(len(names)).with_columns(
        lot_id=pl.Series(names), warp=99 + pl.int_range(pl.len()) / 1000
    )


def test_a_lot_to_hold_is_mailed_with_the_report_and_its_name_stays_text(model, bad_lot, mailbox, tmp_path):
    logs = bad_lot.with_columns(lot_id=bad_lot["lot_id"] + "<img src=x>")
    out = tmp_path / "50% #1?" / "run"
    result = hcm_monitor.score(logs, model=model, out=out, notify=mailbox.url)
    (mail,) = mailbox.got
    assert [each.outcome for each in result.deliveries] == ["sent"]
    assert mail["Subject"] == "Simulated polishing line: Hold 1 of 1 lot."
    assert "L00061<img" in mail.get_body("plain").get_content()
    assert not any(
        "<img src=x" in part.get_content() for part in mail.walk() if part.get_content_subtype() == "html"
    )
    (attachment,) = mail.iter_attachments()
    assert attachment.get_filename() == "report.html"
    assert b"Hold 1 of 1 lot" in attachment.get_payload(decode=True)


def test_a_lot_that_is_held_again_just_after_its_release_is_told_again(fab, bad_lot, webhook):
    fab.put("logs/a", bad_lot)
    fab.score(notify=[webhook.url])
    hcm_monitor.release("L00061", history=fab.root / "history", note="accepted")
    fab.put("logs/a", changed(bad_lot, 1, warp=98.0))
    fab.score(notify=[webhook.url])
    hcm_monitor.release("L00061", history=fab.root / "history", note="accepted")
    fab.score(notify=[webhook.url])
    assert ["New lots to hold: L00061." in each["message"] for each in webhook.got] == [True, True, False]
    assert "No longer held: L00061." in webhook.got[-1]["message"]


def test_nothing_is_said_twice_and_a_failed_delivery_comes_with_the_next_night(
    fab, night, bad_lot, webhook, caplog
):
    caplog.set_level("DEBUG")
    webhook.status = 500
    fab.put("logs/a", bad_lot)
    failed = run(*fab.words("a"), "--notify", webhook.url)
    assert (failed.exit_code, "Address 1 was not notified" in failed.stderr) == (0, True)
    assert (fab.root / "runs/a/lots.parquet").exists()

    webhook.status = 200
    fab.put("logs/b", night[25:50])
    fab.score(notify=[webhook.url], report=True)
    (message,) = webhook.got
    assert "Could not be delivered earlier" in message["message"]
    assert "New lots to hold: L00061." in message["message"]
    assert b"<html" in base64.b64decode(message["attachments"][0]["base64"])

    fab.put("logs/a", changed(bad_lot, 1, warp=98.0))
    again = fab.score(notify=[webhook.url])
    assert (again.lots()["action"][0], again.deliveries[0].outcome) == ("hold", "nothing new")
    for _ in range(2):
        fab.score(notify=[webhook.url])
    assert [each["title"].partition(": ")[2] for each in webhook.got[1:]] == [
        "No new wafers: nothing was checked. Open lots: 1 lot on hold."
    ]

    assert SECRET not in failed.output + caplog.text
    assert [
        path for path in fab.root.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()
    ] == []


def test_what_was_told_before_gets_one_sentence(fab, night, webhook):
    for number, lot in enumerate((night[:25], night[25:50])):
        fab.put(f"logs/{number}", changed(lot, 0, warp=99.0).rename({"dsp_pressure": "dsp_pressure_kpa"}))
        fab.score(notify=webhook.url)
    first, second = (each["message"] for each in webhook.got)
    assert "dsp_pressure. If it was renamed" in first
    known = second.partition("Reported before, and still going on:")[2].partition("The report:")[0]
    assert known.strip().endswith("so their values are missing: dsp_pressure.")


def test_a_night_that_fails_is_told_once_through_the_environment(fab, webhook, monkeypatch):
    monkeypatch.setenv("HCM_MONITOR_NOTIFY", webhook.url)
    fab.model = fab.root / "gone"
    assert [run(*fab.words("a")).exit_code for _ in range(2)] == [1, 1]
    (message,) = webhook.got
    assert "There is no model here" in message["message"]
    assert SECRET not in run("score", "--help").output


@pytest.mark.parametrize(
    ("is_installed", "remedy"), [(True, "Check the spelling"), (False, "pip install --upgrade apprise")]
)
def test_a_wrong_url_or_a_missing_extra_never_loses_the_run(fab, bad_lot, monkeypatch, is_installed, remedy):
    if not is_installed:
        monkeypatch.setitem(sys.modules, "apprise", None)
    fab.put("logs/a", bad_lot)
    result = run(*fab.words("a"), "--json", "--notify", f"nonsense://{SECRET}")
    assert (result.exit_code, remedy in result.stderr, SECRET in result.output) == (0, True, False)
    assert json.loads(result.stdout)["deliveries"][0]["outcome"] == "failed"


def test_a_second_url_without_its_option_is_not_shown(fab, webhook):
    result = run(*fab.words("a"), "--notify", webhook.url, webhook.url + "2")
    assert (result.exit_code, SECRET in result.output, webhook.got) == (2, False, [])


@pytest.mark.parametrize(("way", "between"), [("option", ","), ("variable", ", "), ("python", ";")])
def test_urls_in_one_text_are_separate_addresses(fab, bad_lot, webhook, mailbox, monkeypatch, way, between):
    urls = between.join([webhook.url, f"{mailbox.url},boss@example.org", f"{webhook.url}-2"])
    fab.put("logs/a", bad_lot)
    if way == "python":
        assert [each.address for each in fab.score(notify=urls).deliveries] == [1, 2, 3]
    else:
        monkeypatch.setenv("HCM_MONITOR_NOTIFY", urls if way == "variable" else "")
        options = ["--notify", urls] if way == "option" else []
        assert "Notified: address 1, 2, 3." in run(*fab.words("a"), *options).stdout
    assert [each["path"] for each in webhook.got] == [f"/{SECRET}", f"/{SECRET}-2"]
    assert mailbox.reached == ["engineers@example.org", "boss@example.org"]


@pytest.mark.parametrize(
    ("text", "outcomes"),
    [
        ("json:/127.0.0.1/a,{url}", ["failed", "sent"]),
        ("{url},json:/me:hidden@127.0.0.1/b", ["failed"]),
        ("{url},me:hidden@127.0.0.1/b", ["failed"]),
        ("{url}|'json://me:hidden@127.0.0.1/b'", ["failed"]),
        ("{url}\n#{url}-old", ["sent"]),
    ],
)
def test_a_mistyped_url_in_a_list_is_named_and_sent_nowhere(fab, bad_lot, webhook, text, outcomes):
    fab.put("logs/a", bad_lot)
    deliveries = fab.score(notify=text.format(url=webhook.url)).deliveries
    assert [each.outcome for each in deliveries] == outcomes
    assert [each["path"] for each in webhook.got] == [f"/{SECRET}"] * outcomes.count("sent")


def test_a_service_that_takes_2000_characters_gets_every_hold(fab, night, chat):
    chat.refuses = lambda content: len(content["content"]) > 2000
    names = [f"CUSTOMERORDER{number:08}" for number in range(150)]
    fab.put("logs/a", bad_lots(night, names))
    assert fab.score(notify=DISCORD).deliveries[0].outcome == "sent"
    text = " ".join(each["content"] for each in chat.got)
    assert [text.count(name) for name in names] == [1] * 150


@pytest.mark.parametrize("most_bytes", [2000, 20_000])
def test_a_webhook_that_refuses_a_large_message_gets_it_without_the_report(fab, night, webhook, most_bytes):
    webhook.most_bytes = most_bytes
    names = [f"CUSTOMER-ORDER-{number:06}" for number in range(120)]
    fab.put("logs/a", bad_lots(night, names))
    result = fab.score(notify=webhook.url, report=True)
    assert result.deliveries[0].outcome == "sent"
    text = " ".join(each["message"] for each in webhook.got)
    assert [text.count(name) for name in [*names, str(result.report)]] == [1] * 121


def test_a_long_outage_keeps_its_holds_and_counts_the_lines_that_it_drops(fab, bad_lot, good_lot, webhook):
    webhook.status = 503
    fab.put("logs/a", bad_lot)
    fab.score(notify=webhook.url)
    for number in range(30):
        assert run(*fab.words("b"), "--notify", webhook.url, "--model", fab.root / f"gone{number}").exit_code
    webhook.status = 200
    fab.put("logs/b", good_lot)
    fab.score(notify=webhook.url)
    (message,) = webhook.got
    assert "Hold 1 lot from earlier runs. This run: " in message["title"]
    assert "New lots to hold: L00061." in message["message"]
    assert re.findall(r"gone(\d+)", message["message"]) == [str(number) for number in range(10, 30)]
    assert "And 10 older lines" in message["message"]


def test_a_hold_that_ended_during_an_outage_is_not_asked_for(fab, bad_lot, webhook):
    webhook.status = 503
    for warp in (99.0, 10.0):
        fab.put("logs/a", changed(bad_lot, 0, warp=warp))
        fab.score(notify=webhook.url)
    webhook.status = 200
    fab.score(notify=webhook.url)
    (message,) = webhook.got
    assert "No longer held: L00061." in message["message"]
    assert "New lots to hold" not in message["message"]


@pytest.mark.parametrize("joined_by", [",", "&cc="])
def test_a_dead_mailbox_makes_nobody_else_hear_twice(fab, bad_lot, good_lot, mailbox, joined_by):
    url = f"{mailbox.url}{joined_by}away@example.org"
    mailbox.dead = {"away@example.org"}
    fab.put("logs/a", bad_lot)
    (delivery,) = fab.score(notify=url).deliveries
    assert delivery.trouble.startswith("Address 1 (recipient 2 of 2) was not notified")

    mailbox.dead = set()
    fab.put("logs/b", good_lot)
    assert fab.score(notify=url).deliveries[0].outcome == "sent"
    assert mailbox.reached == ["engineers@example.org", "away@example.org"]
    assert all("New lots to hold: L00061." in mail.get_body().get_content() for mail in mailbox.got)
    assert "example.org" not in delivery.trouble + (fab.root / "history/.hcm-notices.json").read_text()


def test_a_dead_channel_makes_nobody_else_hear_twice(fab, bad_lot, good_lot, chat):
    chat.refuses = lambda content: content["channel"] == "#archived"
    for name, lot in {"a": bad_lot, "b": good_lot}.items():
        fab.put(f"logs/{name}", lot)
        assert fab.score(notify="slack://T1/B2/abc3/#polish/#archived").deliveries[0].outcome == "failed"
    assert [each["channel"] for each in chat.got] == ["#polish"]


def test_a_webhook_slower_than_apprise_would_wait_is_told_once(fab, bad_lot, good_lot, webhook, monkeypatch):
    monkeypatch.setattr("apprise.URLBase.socket_read_timeout", 0.1)  # for its 4 s
    webhook.seconds = 0.3
    outcomes = []
    for name, lot in {"a": bad_lot, "b": good_lot}.items():
        fab.put(f"logs/{name}", lot)
        outcomes.append(fab.score(notify=webhook.url).deliveries[0].outcome)
    assert (outcomes, len(webhook.got)) == (["sent", "nothing new"], 1)


def test_in_markdown_each_line_is_a_paragraph_and_names_stay_text(fab, night, chat):
    fab.put("logs/a", bad_lots(night, ["*A*_[7](x)_<b>"]))
    fab.score(notify=[TEAMS, DISCORD])
    teams, discord = chat.got
    *_, title, body = teams["attachments"][0]["content"]["body"]
    assert title["text"] == "1 lot on hold. Latest run: hold 1 of 1 lot."
    for text in (body["text"], discord["content"]):
        assert "<p>New lots to hold: *A*_[7](x)_&lt;b&gt;.</p>" in MarkdownIt().render(text)


def test_the_memory_of_the_last_release_still_counts(fab, bad_lot, mailbox, webhook):
    fab.put("logs/a", bad_lot)
    fab.score()
    urls = f"{mailbox.url},boss@example.org,{webhook.url}"
    told = {"conditions": [], "held": ["L00061"], "owed": ["2026-05-04: To hold: L00007."]}
    by_address = {hashlib.sha256(urls.encode()).hexdigest()[:6]: told}
    memory = {"format": "hcm-monitor notices", "format_version": 2, "line": "", "by_address": by_address}
    (fab.root / "history/.hcm-notices.json").write_text(json.dumps(memory))

    fab.put("logs/a", changed(bad_lot, 1, warp=98.0))
    fab.score(notify=urls)
    holds = [re.findall(r"[Tt]o hold: (\w+)", mail.get_body().get_content()) for mail in mailbox.got]
    assert holds == [["L00007"], ["L00007"]]
    assert "New lots to hold: L00061." in webhook.got[0]["message"]  # that release never reached it


@pytest.fixture
def cron(fab):
    """Runs a line of the manual's crontab as cron would, in the fab's folder. Gives what cron would mail."""
    if sys.platform == "win32":
        pytest.skip("needs /bin/sh")
    (crontab,) = re.findall(r"```cron\n(.*?)```", (ROOT / "docs/year.md").read_text(encoding="utf-8"), re.S)
    shutil.copytree(fab.model, fab.root / "model")
    program = fab.root / ".venv/bin/hcm-monitor"
    program.parent.mkdir(parents=True)
    program.write_text(f'#!/bin/sh\ncd "{ROOT}"\nexec "{sys.executable}" -m hcm_monitor "$@"')
    program.chmod(0o755)

    def mail_of(verb):
        (command,) = re.findall(rf"^(?:\S+ ){{5}}(.*hcm-monitor {verb} .*)", crontab, re.M)
        command = re.split(r"(?<!\\)%", command)[0].replace(r"\%", "%")
        command = re.sub(r"/(opt/hcm|data|share)(?=/)", str(fab.root), command)
        bare = {"PATH": "/usr/bin:/bin", "HOME": str(fab.root)}
        ended = subprocess.run(["/bin/sh", "-c", command], env=bare, capture_output=True, text=True)
        return ended.stdout + ended.stderr

    return mail_of


def test_the_nightly_cron_lines_mail_only_when_there_is_something_to_do(fab, cron, night, webhook):
    url = f"json://fab:pass%2Fword@127.0.0.1:{webhook.server_port}/hook"
    (fab.root / "notify.txt").write_text(url + "\n")
    webhook.status = 503
    run(*fab.words("a"), "--notify", url, "--model", fab.root / "gone")  # so that a message is owed
    fab.put("logs/a", night[25:50])
    fab.put("metrology/a", night[25:50].select("lot_id", "wafer_id", "warp").drop_nulls())
    assert re.fullmatch("Warning: Address 1 was not notified: .*\n", cron("score"))
    assert cron("trends") == ""
    assert (fab.root / "trends/index.html").exists()

    webhook.status = 200
    fab.put("logs/b", changed(night.head(25), 0, warp=99.0))
    assert re.match("Exit code 3\n.*1 lot on hold. Latest run: hold 1 of ", cron("score"), re.S)
    (message,) = webhook.got
    assert "New lots to hold: L00061." in message["message"]
    assert message["login"] == "Basic ZmFiOnBhc3Mvd29yZA=="  # fab:pass/word


def test_the_weekly_cron_line_mails_its_failure(cron):
    mail = cron("retrain")
    assert re.search(r"Error: .*history", mail)
    assert re.search(r"Exit code [12]\n", mail)
