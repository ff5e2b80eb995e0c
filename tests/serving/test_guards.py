"""What the server refuses."""

import io
import shutil
import socket
import ssl
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import polars as pl
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis.errors import Unsatisfiable
from lines import TARGETS
from lot_line import Line, lots_numbered, name
from schemathesis.checks import not_a_server_error
from server import PASSWORD, serving, write_users

from hcm_monitor.history.runs import open_history

HOLD = {"url": f"api/lots/{name(0)}/hold", "json": {"note": "a test"}}


@pytest.fixture(scope="module")
def line(lenient_model, tmp_path_factory):
    line = Line(tmp_path_factory.mktemp("guards"), lenient_model)
    line.fail(0)
    return line


@pytest.fixture(scope="module")
def server(line):
    """Behind a proxy, so that a test can fail its logins from an address of its own."""
    with serving(line.model, line.history, "--behind-proxy", "--name", "hcm.fab.example") as server:
        yield server


@pytest.fixture
def copy(line, tmp_path):
    return shutil.copytree(line.history, tmp_path / "history")


def test_without_users_it_is_read_only(line, copy):
    with serving(line.model, copy, users=()) as server:
        client = server.client_of(None)
        assert client.get(f"api/lots/{name(0)}").json()["action"] == "hold"
        assert "1 lot on hold" in client.get("").text and "decide.js" not in client.get("").text
        for path in (HOLD["url"], "api/score", "api/incidents/I1-1/ack"):
            assert "read-only" in client.post(path, json={"note": "x"}).json()["detail"]
    assert not (copy / "decisions").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--host", "0.0.0.0"], "Without --users"),
        (["--behind-proxy"], "Without --users"),
        (["--host", "0.0.0.0", "--users", "users"], "as plain text"),
        (["--users", "absent"], "absent: A file could not be read"),
        (["--users", "md5"], "md5: Line 2 is not a name with a bcrypt hash"),
        (["--cert", "users"], "users: The certificate or its key cannot be read"),
    ],
)
def test_an_unsafe_or_broken_start_is_refused(line, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    write_users(tmp_path / "users", "ana")
    (tmp_path / "md5").write_text("# made without -B\nana:$apr1$secret\n")
    result = line.command("serve", "--model", line.model, *words)
    assert result.exit_code and message in result.stderr and "secret" not in result.output


def test_a_port_that_is_taken_is_named(line, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}" in line.command("serve", "--model", line.model, "--port", port).stderr


@pytest.mark.parametrize("path", ["", "api/lots", "api/health", "openapi.json", "open_lots.csv", "absent"])
def test_every_request_needs_a_login(server, path):
    answer = server.client_of(None).get(path)
    assert answer.status_code == 401 and answer.headers["www-authenticate"].startswith("Basic")
    assert server.client.get(path).status_code == (404 if path == "absent" else 200)


def test_failed_logins_are_limited_by_address_even_all_at_once_and_no_secret_is_logged(server):
    def status(name, password):
        client = server.client_of(name, password, headers={"X-Forwarded-For": "192.0.2.7"}, verify=False)
        return client.get("api/health").status_code

    assert [status("nobody", PASSWORD), status("ana", "x" * 500)] == [401, 401]
    with ThreadPoolExecutor(20) as pool:
        assert sorted(pool.map(status, ["ana"] * 20, ["guess"] * 20)) == [401] * 9 + [429] * 11
    assert (status("ana", PASSWORD), status("mes", PASSWORD)) == (429, 200)
    assert [status(f"name {number}", "guess") for number in range(40)][-2:] == [401, 429]
    assert server.client.get("api/health").is_success
    assert "GET /api/health" in server.log.read_text()
    assert not any(secret in server.log.read_text() for secret in (PASSWORD, "guess", "$2y", "Basic"))


def test_a_user_who_is_taken_out_of_the_file_is_out_at_once(server, line):
    assert server.client_of("mes").get("api/health").is_success
    write_users(line.root / "users", "ana")
    assert server.client_of("mes").get("api/health").status_code == 401


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://elsewhere.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_a_write_from_another_origin_is_refused(server, line, headers):
    before = line.entries("hold")
    assert server.client.post(**HOLD, headers=headers).status_code == 403
    assert line.entries("hold") == before


@pytest.mark.parametrize(
    ("host", "status"),
    [("HCM.fab.example:443", 200), ("[::1]:80", 200), ("elsewhere.example", 400), ("localhost.example", 400)],
)
def test_only_its_own_host_names_are_answered(server, host, status):
    assert server.client.get("api/health", headers={"Host": host}).status_code == status


def test_a_large_body_is_refused_whether_declared_streamed_or_packed(server):
    megabyte = b" " * 2**20
    for content in (megabyte * 17, iter([megabyte] * 17)):
        assert server.client.post("api/score", content=content).status_code == 413
    packed = io.BytesIO()
    pl.select(lot_id=pl.repeat(0, 21_000_000, dtype=pl.Int8)).write_parquet(packed)
    assert "too large" in server.client.post("api/score", content=packed.getvalue()).json()["detail"]


@pytest.mark.parametrize(
    "path",
    [
        "%2e%2e/users",
        "lots/%2e%2e/%2e%2e/x.csv",
        "%2fetc/passwd",
        "..%5cusers",
        "trends.json",
        ".digest/lots.parquet",
        "a%00.js",
    ],
)
def test_no_path_leaves_the_site(server, path):
    assert server.client.get(path).status_code == 404


def test_a_page_may_run_only_its_own_scripts_and_cannot_be_framed(server):
    policy = server.client.get("").headers["content-security-policy"]
    assert "script-src 'self' 'sha256-" in policy and "frame-ancestors 'none'" in policy
    assert server.client.get("api/lots").headers["x-content-type-options"] == "nosniff"


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_it_speaks_tls_and_on_sigterm_finishes_a_write_first(line, copy, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    with serving(line.model, copy, "--cert", cert, "--key", key) as server, ThreadPoolExecutor() as pool:
        server.client = server.client_of("ana", verify=ssl.create_default_context(cafile=cert))
        assert server.url.startswith("https://") and server.client.get("api/health").is_success
        with open_history(copy):
            posting = pool.submit(server.post, logs=lots_numbered(1).drop(TARGETS))
            time.sleep(1)
            server.process.terminate()
            time.sleep(0.3)
        assert posting.result()["lots"][0]["lot"] == name(1)
        server.client.close()
        assert server.process.wait(timeout=60) == 0


def test_requests_made_from_its_own_description_find_no_server_error(server):
    description = schemathesis.openapi.from_dict(server.client.get("openapi.json").json())
    operations = [each.ok() for each in description.get_all_operations()]
    assert len(operations) == 8
    for operation in operations:
        for mode in schemathesis.GenerationMode:

            @settings(
                max_examples=15,
                derandomize=True,
                database=None,
                deadline=None,
                suppress_health_check=list(HealthCheck),
            )
            @given(operation.as_strategy(generation_mode=mode))
            def check(case):
                login = (b"ana", PASSWORD.encode())
                case.call_and_validate(base_url=server.url, auth=login, checks=[not_a_server_error])

            with suppress(Unsatisfiable):  # where any request is valid
                check()
