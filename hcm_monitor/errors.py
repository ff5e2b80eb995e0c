"""Errors that a user can mend: what is wrong, where, and what to do."""

import os
from collections.abc import Callable, Iterable
from functools import wraps
from pathlib import Path
from typing import ParamSpec, TypeVar

from hcm_monitor.paths import as_utf8, in_home, scheme_of

P = ParamSpec("P")
T = TypeVar("T")


class HcmError(Exception):
    """A failure whose message is complete without a traceback."""

    def __init__(self, cause: str, remedy: str = "", where: object = None) -> None:
        super().__init__(cause, remedy, where)
        self.cause = cause
        self.remedy = remedy
        self.where = where

    def __str__(self) -> str:
        place = "" if self.where is None else f"{self.where}: "
        return as_utf8(f"{place}{self.cause} {self.remedy}".rstrip())


class UsageError(HcmError):
    """The options contradict each other or the model."""


class UnknownIdError(UsageError):
    """No lot, wafer or incident has this id."""


class OutOfDateError(UsageError):
    """A lot has changed since the caller looked at it."""


class BusyError(HcmError):
    """Another process is writing, so the same call may succeed later."""


class SettingError(HcmError):
    """The remedy is a key of the profile that a trained model can still take."""


class NoWafersError(HcmError):
    """The logs hold no wafers, or none that the history has not seen."""


def check_excluded_lots(excluded: Iterable[str], known: Iterable[str], among: str) -> None:
    if unknown := sorted(set(excluded).difference(known)):
        cause = f"There is no lot {unknown[0]!r} {among}."
        raise UsageError(cause, "Check the spelling after --exclude-lot.")


def local_path(given: str | os.PathLike[str], option: str) -> Path:
    """Expand ~ in a path that must be on a disk. A URL is refused unquoted, since it may hold a secret."""
    if scheme := scheme_of(given):
        cause = f"`{option}` takes no {scheme}:// URL; only logs and metrology can be in a bucket."
        raise UsageError(cause, "Name a path on a local or shared disk.")
    return in_home(given)


def not_utf8(path: object) -> HcmError:
    """Refuse a path for our own tables, which polars and pyarrow open only by a name in UTF-8."""
    cause = "This path is not UTF-8, so a model, a history or results cannot be kept there."
    return HcmError(cause, "Name another folder, or rename this one.", path)


def explains_system_errors(verb: Callable[P, T]) -> Callable[P, T]:
    """Turn a full disk, a denied folder or a lack of memory into an HcmError, whichever library meets it."""

    @wraps(verb)
    def explained(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return verb(*args, **kwargs)
        except MemoryError as error:
            remedy = "Close other programs, or give fewer logs at once."
            raise HcmError("The computer ran out of memory.", remedy) from error
        except UnicodeEncodeError as error:
            if "surrogates" not in error.reason or "\n" in error.object:
                raise
            raise not_utf8(error.object) from error
        except Exception as error:
            # polars wraps a failed write in an error of its own
            if not isinstance(error, OSError) and "(os error " not in str(error):
                raise
            cause = getattr(error, "strerror", None) or error
            where = getattr(error, "filename", None)
            remedy = "Check the path, its permissions and the free space, then run again."
            raise HcmError(f"A file could not be read or written ({cause}).", remedy, where) from error

    return explained
