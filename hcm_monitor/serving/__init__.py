"""`serve`: the pages with buttons, and decisions for an MES. FastAPI and uvicorn are an extra."""

import ipaddress
import socket
import ssl
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from hcm_monitor.api import PathLike, one_or_several, takes_local_paths
from hcm_monitor.errors import HcmError, UsageError, explains_system_errors
from hcm_monitor.history.folder import check_is_history
from hcm_monitor.history.runs import open_history
from hcm_monitor.nightly.recorder import Recorder

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_LOG_TO_STDERR = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"timed": {"format": "%(asctime)s %(message)s"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "timed"}},
    "loggers": {"uvicorn": {"handlers": ["stderr"], "level": "INFO", "propagate": False}},
}
_TIME_TO_STOP = 70  # seconds, in which a request that waits for the history can still be answered


@takes_local_paths
@explains_system_errors
def serve(
    *,
    model: PathLike,
    history: PathLike,
    users: PathLike | None = None,
    host: str = "127.0.0.1",
    port: int = 8050,
    names: str | Sequence[str] = (),
    cert: PathLike | None = None,
    key: PathLike | None = None,
    behind_proxy: bool = False,
    started: Callable[[str], None] | None = None,
) -> None:
    """Serve the pages and the API, until SIGTERM or Ctrl-C. Requests are logged to stderr.

    Args:
        model: The model folder.
        history: The folder that `score` keeps its history in.
        users: An htpasswd file with bcrypt hashes. Without it, nothing can be changed.
        host: The address to listen on.
        port: 0 takes any that is free.
        names: The host names by which people reach the server, beside `host` and localhost.
        cert: A TLS certificate, in PEM.
        key: Its private key, if that file lacks it.
        behind_proxy: A proxy in front provides TLS.
        started: Called with the server's URL, once it listens.

    Example:
        >>> hcm_monitor.serve(model="model", history="record", host="0.0.0.0")
        Traceback (most recent call last):
        hcm_monitor.errors.UsageError: Without --users, the server listens on loopback only. ...
    """
    _check_exposure(host, has_users=bool(users), has_tls=bool(cert), behind_proxy=behind_proxy)
    _check_certificate(cert, key)
    try:
        import uvicorn

        from hcm_monitor.serving.app import make_app
        from hcm_monitor.serving.guard import Guard, Logins
    except ImportError as error:
        raise UsageError(f"The server needs {error.name}.", "Install hcm-monitor[serve].") from None

    logins = Logins(Path(users)) if users else None
    recorder = Recorder(Path(model), Path(history))
    if users and not (recorder.history / "history.json").exists():
        with open_history(recorder.history):
            pass
    check_is_history(recorder.history)
    with _listening(host, port) as listener, TemporaryDirectory(prefix="hcm-pages-") as pages:
        app = make_app(recorder, Path(pages, "site"), has_buttons=bool(users))
        config = uvicorn.Config(
            Guard(app, [*_LOOPBACK, host, *one_or_several(names)], logins),
            ssl_certfile=cert and str(cert),
            ssl_keyfile=key and str(key),
            proxy_headers=behind_proxy,
            log_config=_LOG_TO_STDERR,
            server_header=False,
            ws="none",
            lifespan="off",
            timeout_graceful_shutdown=_TIME_TO_STOP,
        )
        if started:
            place = f"[{host}]" if ":" in host else host
            started(f"{'https' if cert else 'http'}://{place}:{listener.getsockname()[1]}/")
        uvicorn.Server(config).run([listener])


def _check_exposure(host: str, *, has_users: bool, has_tls: bool, behind_proxy: bool) -> None:
    try:
        is_loopback = ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_loopback = host == "localhost"
    if not has_users and (behind_proxy or not is_loopback):
        cause = "Without --users, the server listens on loopback only."
        raise UsageError(cause, "Give --users, or leave out --host and --behind-proxy.")
    if not (is_loopback or has_tls or behind_proxy):
        cause = "Off loopback, passwords would cross the network as plain text."
        raise UsageError(cause, "Give --cert and --key; or --behind-proxy, if a proxy provides TLS.")


def _check_certificate(cert: PathLike | None, key: PathLike | None) -> None:
    if key and not cert:
        raise UsageError("--key needs its certificate.", "Give --cert too.")
    try:
        if cert:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except OSError as error:
        cause = f"The certificate or its key cannot be read ({error.strerror})."
        raise HcmError(
            cause, "Give --cert and --key a matching pair in PEM, with no passphrase.", cert
        ) from None


def _listening(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        cause = f"The server cannot listen on {host}, port {port}: {error.strerror}."
        raise HcmError(cause, "Stop what is there, or give another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer would wait 40 ms
    return listener
