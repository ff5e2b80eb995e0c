import base64
import email
import email.policy
import json
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from aiosmtpd.controller import Controller
from lines import changed, run

import hcm_monitor

SECRET = "s3cr3t-t0ken"


@pytest.fixture
def webhook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            content = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if server.status == 200:
                server.got.append(content)
            self.send_response(server.status)
            self.end_headers()

        def log_message(self, *_):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.got, server.status = [], 200
    server.url = f"json://user:{SECRET}@127.0.0.1:{server.server_port}/{SECRET}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def mailbox():
    class Handler:
        async def handle_DATA(self, server, session, envelope):
            controller.got.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
            return "250 OK"

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    controller = Controller(Handler(), hostname="127.0.0.1", port=port)
    controller.got = []
    controller.url = f"mailto://127.0.0.1:{port}?from=monitor@example.org&to=engineers@example.org"
    controller.start()
    yield controller
    controller.stop()


@pytest.fixture
def bad_lot(night):
    return changed(night.head(25), 0, warp=99.0)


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
    assert "To hold: L00061." in message["message"]
    assert b"<html" in base64.b64decode(message["attachments"][0]["base64"])

    fab.put("logs/a", changed(bad_lot, 1, warp=98.0))
    again = fab.score(notify=[webhook.url])
    assert (again.lots()["action"][0], again.deliveries[0].outcome) == ("hold", "nothing new")
    for _ in range(2):
        fab.score(notify=[webhook.url])
    assert [each["title"].partition(": ")[2] for each in webhook.got[1:]] == [
        "No new wafers: nothing was checked."
    ]

    assert SECRET not in failed.output + caplog.text
    assert [
        path for path in fab.root.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()
    ] == []


def test_a_night_that_fails_is_told_once_through_the_environment(fab, webhook, monkeypatch):
    monkeypatch.setenv("HCM_MONITOR_NOTIFY", webhook.url)
    fab.model = fab.root / "gone"
    assert [run(*fab.words("a")).exit_code for _ in range(2)] == [1, 1]
    (message,) = webhook.got
    assert "There is no model here" in message["message"]
    assert SECRET not in run("score", "--help").output


@pytest.mark.parametrize(
    ("is_installed", "remedy"), [(True, "Check the spelling"), (False, "hcm-monitor[notify]")]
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
