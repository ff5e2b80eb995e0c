"""What every request must pass: a known host name, the same origin for a write, and a login."""

import base64
import hmac
import re
import secrets
import time
from collections import deque
from collections.abc import Iterable
from pathlib import Path

import anyio
import bcrypt
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hcm_monitor.errors import HcmError, explains_system_errors

_MOST_FAILURES = 10  # of logins under one name from one address, in the period
_MOST_OF_AN_ADDRESS = 50  # under any names
_PERIOD = 60  # seconds
_LONGEST_PASSWORD = 72  # bytes. htpasswd ignores the rest, as bcrypt must
_USER = re.compile(r"([^:]+):(\$2[aby]\$(?:0[4-9]|1\d)\$[./A-Za-z0-9]{21}[.Oeu][./A-Za-z0-9]{31})")
_HOST = re.compile(r"\[?(.*?)\]?(?::\d+)?")
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'",  # a page has its own
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


@explains_system_errors
def _read_users(path: Path) -> dict[str, bytes]:
    remedy = "Add each user with `htpasswd -B FILE NAME`."
    hashes = {}
    for number, line in enumerate(path.read_text("utf-8-sig", errors="replace").splitlines(), start=1):
        if user := _USER.fullmatch(line.strip()):
            hashes[user[1]] = user[2].encode()
        elif line.strip() and not line.startswith("#"):
            raise HcmError(f"Line {number} is not a name with a bcrypt hash.", remedy, path)
    if not hashes:
        raise HcmError("This file has no users.", remedy, path)
    return hashes


class Logins:
    """Checks passwords against a file, which is read for each request, so that a removal counts at once."""

    def __init__(self, path: Path) -> None:
        _read_users(path)
        self.path = path
        self._key = secrets.token_bytes(32)
        self._accepted: dict[bytes, bytes] = {}  # for each hash, a digest of its password: bcrypt is slow
        self._failures: deque[tuple[float, str, int]] = deque()  # each with its time, address and name's hash
        self._turn = anyio.Lock()  # so that many guesses at once count as if one followed the other

    async def user_of(self, request: Request) -> str:
        scheme, _, encoded = request.headers.get("authorization", "").partition(" ")
        challenge = {"WWW-Authenticate": 'Basic realm="hcm-monitor", charset="UTF-8"'}
        if scheme.lower() != "basic":
            raise HTTPException(401, "Log in with your name and password.", challenge)
        try:
            name, _, password = base64.b64decode(encoded).decode().partition(":")
        except ValueError:
            name = password = ""
        address = request.client.host if request.client else ""
        async with self._turn:
            self._check_rate(address, name)
            if not await self._is_right(name, password.encode()[:_LONGEST_PASSWORD]):
                self._failures.append((time.monotonic(), address, hash(name)))
                raise HTTPException(401, "The name or the password is wrong.", challenge)
        return name

    def _check_rate(self, address: str, name: str) -> None:
        while self._failures and self._failures[0][0] < time.monotonic() - _PERIOD:
            self._failures.popleft()
        names = [tried for _, place, tried in self._failures if place == address]
        if names.count(hash(name)) >= _MOST_FAILURES or len(names) >= _MOST_OF_AN_ADDRESS:
            raise HTTPException(
                429, "Too many logins have failed. Wait a minute.", {"Retry-After": str(_PERIOD)}
            )

    async def _is_right(self, name: str, password: bytes) -> bool:
        try:
            hashes = _read_users(self.path)
        except HcmError:
            raise HTTPException(503, "The users file cannot be read, so nobody can log in.") from None
        hashed = hashes.get(name) or next(iter(hashes.values()))  # an unknown name takes as long
        digest = hmac.digest(self._key, password, "sha256")
        if not hmac.compare_digest(self._accepted.get(hashed, b""), digest):
            if not await anyio.to_thread.run_sync(bcrypt.checkpw, password, hashed):
                return False
            self._accepted[hashed] = digest
        return name in hashes


class Guard:
    """Wraps the app. It puts the user's name in the request's state, and the headers on every answer."""

    def __init__(self, app: ASGIApp, names: Iterable[str], logins: Logins | None) -> None:
        self.app = app
        self.names = {name.lower() for name in names}
        self.logins = logins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        request = Request(scope)
        answer = self.app
        try:
            self._check(request)
            request.state.user = await self.logins.user_of(request) if self.logins else None
        except HTTPException as refusal:
            answer = JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)
        await answer(scope, receive, send_with_headers)

    def _check(self, request: Request) -> None:
        host = request.headers.get("host", "").lower()
        name = _HOST.fullmatch(host)
        if not name or name[1] not in self.names:
            raise HTTPException(
                400, "The server is not known by this name. Start it with --name, to add one."
            )
        if request.method in ("GET", "HEAD"):
            return
        origin = request.headers.get("origin", f"//{host}").lower()
        is_from_elsewhere = request.headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        if is_from_elsewhere or origin.partition("//")[2] != host:
            raise HTTPException(403, "A page of another site cannot change anything here.")
        if self.logins is None:
            raise HTTPException(
                403, "The server is read-only. Start it with --users, to decide and to score."
            )
