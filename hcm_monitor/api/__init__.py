"""The public verbs, which only put the other packages' steps in order. Here is how they read arguments."""

import getpass
import os
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from functools import wraps
from inspect import signature
from typing import TYPE_CHECKING, ParamSpec, TypeVar
from zoneinfo import ZoneInfo

from hcm_monitor.errors import UsageError, local_path

if TYPE_CHECKING:  # `lots` must start fast
    from hcm_monitor.profile import Profile

P = ParamSpec("P")
T = TypeVar("T")

PathLike = str | os.PathLike[str]
_LIVE_WITHIN = timedelta(days=7)  # of the computer's clock, or else the history is a replay
# Logs are seen to as they are listed.
_LOCAL_PATHS = {"model", "out", "history", "run", "figures", "profile", "users", "cert", "key"}


def takes_local_paths(verb: Callable[P, T]) -> Callable[P, T]:
    """Expand ~ in a function's path parameters, and refuse URLs there, before it is called."""

    @wraps(verb)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        call = signature(verb).bind(*args, **kwargs)
        for name in sorted(_LOCAL_PATHS & call.arguments.keys()):
            call.arguments[name] = _local(call.arguments[name], name)
        return verb(*call.args, **call.kwargs)

    return checked


def _local(given: object, name: str) -> object:
    if isinstance(given, list | tuple):
        return [_local(each, name) for each in given]
    if not isinstance(given, str | os.PathLike):
        return given
    path = local_path(given, name)
    return path if os.fspath(given).startswith("~") else given


def time_of(given: str | datetime, option: str, zone: ZoneInfo | None) -> datetime:
    """Read a time, and put it on the line's clock as the logs' times are."""
    try:
        time = given if isinstance(given, datetime) else datetime.fromisoformat(str(given).strip())
    except ValueError:
        raise UsageError(f"{option} {given!r} is not a time.", "Write it like '2026-03-13 14:00'.") from None
    return time.astimezone(zone or UTC).replace(tzinfo=None) if time.tzinfo else time


def time_in_logs(given: str | datetime | None, option: str, profile: "Profile") -> datetime | None:
    if given is None:
        return None
    if profile.columns.time is None:
        cause = f"{option} needs to know when each wafer was processed."
        raise UsageError(cause, "Set columns.time in the profile.")
    zone = profile.files.time_zone
    return time_of(given, option, ZoneInfo(zone) if zone else None)


def one_or_several(given: str | Sequence[str]) -> Sequence[str]:
    """Take a lone string as one name, and not as a name for each of its letters."""
    return [given] if isinstance(given, str) else given


def now_on_line(zone: ZoneInfo | None, newest: datetime | None) -> datetime:
    """Give the computer's time; or where old logs are replayed, one just after their `newest`."""
    now = datetime.now(zone).replace(tzinfo=None)
    return now if newest is None or abs(now - newest) <= _LIVE_WITHIN else newest + timedelta(seconds=1)


def author(given: str | None) -> str:
    """Give the name that goes on record: by default the login."""
    if given and given.strip():
        return storable(given.strip())
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unknown"


def storable(text: str) -> str:
    """Replace the characters that no file can hold, which a terminal in another encoding gives."""
    return text.encode(errors="replace").decode()
