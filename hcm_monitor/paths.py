"""Paths as users give them, and as text that any file or message can hold."""

import os
from collections.abc import Callable
from functools import wraps
from inspect import signature
from pathlib import Path
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# Logs and profiles are expanded where they are read.
_PATH_PARAMETERS = {"model", "out", "history", "run", "figures"}


def in_home(path: str | os.PathLike[str]) -> Path:
    """Expand ~, which no shell does in quotes or in Python. A name such as ~night.csv stays."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises for such a name)


def expands_home(verb: Callable[P, T]) -> Callable[P, T]:
    """Expand ~ in a function's path parameters before it is called."""

    @wraps(verb)
    def expanded(*args: P.args, **kwargs: P.kwargs) -> T:
        call = signature(verb).bind(*args, **kwargs)
        for name in _PATH_PARAMETERS & call.arguments.keys():
            call.arguments[name] = _expanded(call.arguments[name])
        return verb(*call.args, **call.kwargs)

    return expanded


def _expanded(given: object) -> object:
    if isinstance(given, list | tuple):
        return [_expanded(each) for each in given]
    is_from_home = isinstance(given, str | Path) and str(given).startswith("~")
    return in_home(str(given)) if is_from_home else given


def as_utf8(path: str | os.PathLike[str]) -> str:
    """Give a path as text. A byte that is not UTF-8, as from an older Windows share, becomes \\xb5."""
    return os.fspath(path).encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
