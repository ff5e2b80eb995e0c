"""Objects in S3 buckets: list them, and copy some at a time to disk, where they are read as any file is."""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from hcm_monitor.errors import HcmError, UsageError
from hcm_monitor.paths import scheme_of

T = TypeVar("T")

S3 = "s3://"
AT_ONCE = 16  # requests
_BLOCK_BYTES = 8 << 20  # of one request
_GROUP_BYTES = 64 << 20  # on disk at once, and one object more
_PATIENCE = 10  # seconds of silence, in each of three tries; a long listing can take more than the usual 3
_URL = r"(?is)s3:/+([\w.-]+(/.*)?)"  # Path() leaves one slash of the two
_QUERY = r"\?([^/]*[=&]|[\w%+-]{16,}$)"  # any other ? is of a pattern
_KEYS = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
_DENIED = r"ACCESS_DENIED|ACCESS_KEY|SIGNATURE|Token|status 40[13]"
# What pyarrow's message holds, and ours. Its own is never shown, since a server may quote a key.
_FAILURES = {
    "configured region": ("The bucket is in another region.", "Set AWS_REGION to the bucket's."),
    "NETWORK_CONNECTION": (
        "The S3 server does not answer, or its certificate is not trusted.",
        "Check the network, AWS_ENDPOINT_URL and AWS_CA_BUNDLE.",
    ),
    "NO_SUCH_BUCKET": ("There is no such bucket.", "Check its name, and AWS_ENDPOINT_URL."),
    "Path does not exist": ("The object is gone.", "Run again."),
}

if TYPE_CHECKING:
    _Path = Path
else:
    _Path = type(Path())  # before Python 3.12, Path itself can have no subclass


class AccessError(HcmError):
    """The credentials are wrong, or do not reach this far."""


class S3Path(_Path):
    """An object or a prefix. It shows as its URL; within `on_disk`, it opens as its local copy."""

    stamp = (0, 0)  # the size and the time of change that the listing gave
    local: str | None = None

    @property
    def key(self) -> str:
        """The bucket and the key, as pyarrow takes them."""
        return "/".join(self.parts[1:])

    def __str__(self) -> str:
        return S3 + self.key

    def __fspath__(self) -> str:
        return self.local or str(self)

    def absolute(self) -> Self:
        return self


def parse_url(url: str) -> S3Path:
    """Take an s3:// URL. No other is quoted in the message, since it may hold a secret."""
    if (scheme := scheme_of(url)) != "s3":
        raise UsageError(f"Logs cannot be read from {scheme}:// URLs.", "Name files, or s3://bucket/prefix.")
    parts = re.fullmatch(_URL, url)
    if parts is None or re.search(_QUERY, url):
        cause = "An s3:// URL may hold only a bucket and a key, with no credentials, port or query."
        raise UsageError(cause, f"Set {_KEYS}; and AWS_ENDPOINT_URL for a server of your own.")
    return S3Path(S3 + parts[1])


class Store:
    """The S3 server that the environment names. pyarrow finds the credentials and the region."""

    @cached_property
    def _server(self) -> Any:
        from pyarrow.fs import S3FileSystem

        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        authority = os.environ.get("AWS_CA_BUNDLE")
        return S3FileSystem(endpoint_override=endpoint, tls_ca_file_path=authority, request_timeout=_PATIENCE)

    def at(self, path: S3Path) -> list[S3Path] | None:
        """List the object of this name, or those under this prefix. None if there is neither.

        The likelier is asked for first, since the credentials may allow only that.
        """
        first, second = (self._named, self.under) if path.suffix else (self.under, self._named)
        objects = first(path)
        return second(path) if objects is None else objects

    def _named(self, path: S3Path) -> list[S3Path] | None:
        with _explained(path):
            return _objects([self._server.get_file_info(path.key)]) or None

    def under(self, prefix: S3Path, *, recursive: bool = True) -> list[S3Path] | None:
        """List the objects under a prefix. None if there is not even the mark of an empty folder."""
        from pyarrow.fs import FileSelector

        with _explained(prefix), suppress(FileNotFoundError):
            return _objects(self._server.get_file_info(FileSelector(prefix.key, recursive=recursive)))
        return None

    def parquet_size(self, path: S3Path) -> tuple[int, int]:
        """Count the rows and columns, from the footer alone."""
        with suppress(pa.ArrowException, OSError):  # reading it will say what is wrong
            footer = pq.read_metadata(path.key, filesystem=self._server)
            return footer.num_rows, footer.num_columns
        return 0, 0

    def fetch(self, path: S3Path, local: str) -> None:
        with (
            _explained(path),
            self._server.open_input_stream(path.key, compression=None) as source,
            Path(local).open("wb") as target,
        ):
            shutil.copyfileobj(source, target, _BLOCK_BYTES)
        os.utime(local, (0, 0))  # an object comes whole, so its copy must not seem to be still growing
        path.local = local


def _objects(entries: Iterable[Any]) -> list[S3Path]:
    paths = []
    for entry in filter(lambda entry: entry.is_file, entries):
        path = S3Path(S3 + entry.path)
        if path.key != entry.path:
            cause = "A key with // or /./ in it cannot be read."
            raise HcmError(cause, "Rename the object, or name a prefix without it.", S3 + entry.path)
        path.stamp = entry.size, entry.mtime_ns
        paths.append(path)
    return paths


@contextmanager
def _explained(path: S3Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, OSError) and error.errno and not isinstance(error, FileNotFoundError):
            cause = f"The object cannot be copied to disk ({os.strerror(error.errno)})."
            raise HcmError(cause, "Point TMPDIR at a folder with more space.", path) from None
        said = str(error).rpartition("AWS Error ")[2]
        if re.search(_DENIED, said):
            remedy = f"Check {_KEYS}, and that they may list and read this."
            raise AccessError("The S3 server denies access.", remedy, path) from None
        known = (ours for theirs, ours in _FAILURES.items() if re.search(theirs, said))
        code = said.partition(" during ")[0] if " during " in said else type(error).__name__
        other = f"The S3 request failed: {code}.", "Check AWS_ENDPOINT_URL and AWS_REGION, or try again."
        raise HcmError(*next(known, other), path) from None


@contextmanager
def on_disk(sources: Iterable[object]) -> Iterator[None]:
    """Keep copies in TMPDIR of the objects among the sources, so that they can be opened."""
    paths = [source for source in sources if isinstance(source, S3Path)]
    if not paths:
        yield
        return
    with tempfile.TemporaryDirectory(prefix="hcm-s3-") as folder:
        copies = [str(Path(folder, str(number))) for number in range(len(paths))]
        try:
            with ThreadPoolExecutor(AT_ONCE) as pool:
                list(pool.map(Store().fetch, paths, copies))
            yield
        finally:
            for path in paths:
                path.local = None


def each_on_disk(sources: Sequence[T]) -> Iterator[T]:
    """Give the sources in turn. Each can be opened until the next is asked for."""
    group = []
    size = 0
    for count, source in enumerate(sources, 1):
        group.append(source)
        size += source.stamp[0] if isinstance(source, S3Path) else 0
        if size >= _GROUP_BYTES or count == len(sources):
            with on_disk(group):
                yield from group
            group = []
            size = 0


def await_next_second(paths: Iterable[Path]) -> None:
    """Wait out the second in which an object was written, since S3 tells times only to the second.

    Whatever replaces the object after it has been read then has another stamp.
    """
    ends = [path.stamp[1] / 1e9 + 1 for path in paths if isinstance(path, S3Path)]
    left = max(ends, default=0) - time.time()
    time.sleep(min(max(left, 0), 1))
