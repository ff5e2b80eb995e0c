"""A real server on 127.0.0.1, in a process of its own."""

import re
import subprocess
import sys
from contextlib import contextmanager

import bcrypt
import httpx
import polars as pl
import polars.selectors as cs

PASSWORD = "correct hörse: battery"


def write_users(path, *names):
    """As `htpasswd -B` does, which calls its hashes 2y."""
    lines = (
        f"{name}:$2y{bcrypt.hashpw(PASSWORD.encode(), bcrypt.gensalt(4)).decode()[3:]}\n" for name in names
    )
    path.write_text("".join(lines), encoding="utf-8")
    return path


def as_rows(table):
    return table.with_columns(cs.datetime().cast(pl.String)).to_dicts()


class Server:
    def __init__(self, model, history, *words):
        self.log = history.with_name("server.log")
        command = [
            sys.executable,
            "-m",
            "hcm_monitor",
            "serve",
            "--model",
            model,
            "--history",
            history,
            *words,
        ]
        with self.log.open("a") as errors:
            self.process = subprocess.Popen(
                [*command, "--port", "0"], stdout=subprocess.PIPE, stderr=errors, text=True
            )
        found = re.search(r"https?://\S+", self.process.stdout.readline())
        assert found, self.log.read_text()
        self.url = found[0]
        self.client = self.client_of("ana")

    def client_of(self, name, password=PASSWORD, **options):
        auth = name and (name, password)
        return httpx.Client(base_url=self.url, auth=auth, timeout=90, trust_env=False, **options)

    def post(self, **tables):
        answer = self.client.post("api/score", json={name: as_rows(table) for name, table in tables.items()})
        assert answer.status_code == 200, answer.text
        return answer.json()

    def stop(self):
        self.process.terminate()
        self.process.communicate(timeout=30)
        return self.process.returncode


@contextmanager
def serving(model, history, *words, users=("ana", "mes")):
    login = ["--users", write_users(history.with_name("users"), *users)] if users else []
    server = Server(model, history, *login, *words)
    try:
        yield server
    finally:
        if server.process.returncode is None:
            server.stop()
