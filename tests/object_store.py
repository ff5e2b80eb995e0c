"""A real S3 server, moto's, on 127.0.0.1, and an environment that leads to nothing else."""

import itertools
import logging
import os
import threading
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import pytest

ACCESS_KEY = "AKIATESTTESTTESTTEST"
SECRET_KEY = "never/shown+secret0123456789"
_DENIAL = "<Error><Code>{}</Code><Message>Not with {}</Message></Error>"


class Request(NamedTuple):
    method: str
    path: str  # bucket/key, or the bucket alone for a listing
    query: str


class ObjectStore:
    """`requests` lists what was served, and may be cleared. `bucket` and `put` go round it."""

    def __init__(self):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.requests = []
        self.denies = lambda request: False
        self._numbers = itertools.count()
        self._start = datetime.now(UTC).replace(tzinfo=None) - timedelta(days=1)
        self._backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self._moto = create_backend_app("s3")
        self.server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        self.endpoint = f"http://127.0.0.1:{self.server.port}"

    def bucket(self):
        """Make an empty bucket, and give its URL."""
        name = f"fab-{next(self._numbers)}"
        self._backend.create_bucket(name, "us-east-1")
        return f"s3://{name}"

    def put(self, url, content, modified=None):
        """Store bytes or a local file. By default it is dated yesterday, a second after the last one.

        `score --history` would wait out the second of an object that is dated now.
        """
        bucket, _, key = url.removeprefix("s3://").partition("/")
        data = content if isinstance(content, bytes) else Path(content).read_bytes()
        stored = self._backend.put_object(bucket, key, data)
        stored.last_modified = modified or self._start + timedelta(seconds=next(self._numbers))
        return url

    def fetched(self):
        """Give the URL of each object that was asked for since the last call, as often as it was."""
        served, self.requests = self.requests, []
        return sorted(f"s3://{path}" for method, path, _ in served if method == "GET" and "/" in path)

    def _serve(self, environ, start_response):
        path = environ["PATH_INFO"].encode("latin-1").decode().strip("/")
        request = Request(environ["REQUEST_METHOD"], path, environ["QUERY_STRING"])
        self.requests.append(request)
        signed = environ.get("HTTP_AUTHORIZATION", "")
        is_known = f"Credential={ACCESS_KEY}/" in signed  # moto itself takes any key
        if is_known and not self.denies(request):
            return self._moto(environ, start_response)
        start_response("403 Forbidden", [("Content-Type", "application/xml")])
        return [_DENIAL.format("AccessDenied" if is_known else "InvalidAccessKeyId", signed).encode()]


@pytest.fixture(scope="session")
def s3():
    store = ObjectStore()
    threading.Thread(target=store.server.serve_forever, args=[0.05], daemon=True).start()
    settings = {
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": store.endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in settings.items():
            patch.setenv(name, value)
        yield store
    store.server.shutdown()
