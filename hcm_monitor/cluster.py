"""Where work runs: in this process, or on a Dask cluster whose workers see the same files.

The cluster must have our Python and our code. That is checked on connecting, and again with each task,
since a worker may join at any time.
"""

import hashlib
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from sysconfig import get_python_version
from typing import Any, Protocol, TypeVar

import polars as pl

from hcm_monitor import __version__
from hcm_monitor.errors import HcmError

Item = TypeVar("Item")
Result = TypeVar("Result")

PYTHON = get_python_version()  # as in "3.11": bytecode is the same within it
CONNECT_SECONDS = 10  # a scheduler that runs answers at once
WORKER_SECONDS = 60  # time enough for a worker to start, or to come back
POLL_SECONDS = 5  # how often to check that a waiting call still has a worker
RETRIES = 2  # for a passing fault, as of the shared disk
TASKS_PER_THREAD = 16  # enough to share work evenly; each costs the client and scheduler about 10 ms
MOST_THREADS = 4  # in this process; each has a batch or a scan in memory
QUEUED_PER_THREAD = 3  # keeps the workers busy without piling results up in their memory


class Runner(Protocol):
    """Calls `function` on each item and yields the results in order. A call may be repeated."""

    def __call__(self, function: Callable[[Item], Result], items: Iterable[Item], /) -> Iterator[Result]: ...


def serial(function: Callable[[Item], Result], items: Iterable[Item], /) -> Iterator[Result]:
    return map(function, items)


class Threads:
    """Runs on several cores of this machine, which suits work on large arrays."""

    threads = min(pl.thread_pool_size(), MOST_THREADS)

    def __call__(self, function: Callable[[Item], Result], items: Iterable[Item], /) -> Iterator[Result]:
        pool = ThreadPoolExecutor(self.threads)
        try:
            yield from pool.map(function, items)
        finally:
            pool.shutdown(cancel_futures=True)


def thread_count(runner: Runner) -> int:
    """Count the calls that the runner can make at once."""
    return getattr(runner, "threads", 1)


@contextmanager
def connect(scheduler: str | None) -> Iterator[Runner]:
    """Give the runner for a scheduler's address, or the serial one for None."""
    if scheduler is None:
        yield serial
        return
    try:
        import dask.distributed
    except ImportError:
        raise HcmError("--scheduler needs Dask.", "Run `pip install 'hcm-monitor[dask]'`.") from None
    distributed: Any = dask.distributed
    try:
        client = distributed.Client(scheduler, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        remedy = "Check the address, as in tcp://host:8786, and that `dask scheduler` is running."
        raise HcmError(f"No Dask scheduler answers ({error}).", remedy, scheduler) from None
    with client:
        yield _Cluster(client, scheduler)


@cache
def release() -> str:
    """Give the version with a hash of the code, which may differ within one. A process keeps its first."""
    files = Path(__file__).parent.rglob("[!.]*.py")
    sources = sorted(path.read_bytes().replace(b"\r\n", b"\n") for path in files)
    return f"{__version__} ({hashlib.sha256(b''.join(sources)).hexdigest()[:8]})"


class _Cluster:
    def __init__(self, client: Any, address: str) -> None:
        self.client = client
        self._address = address
        self._await_worker()
        versions = client.get_versions()  # first, since our bytecode would crash another Python
        for who, found in _by_name(versions["scheduler"], versions["workers"]):
            self._check_python(who, ".".join(found["host"]["python"].split(".")[:2]))
        ask = _release_asker()
        for who, theirs in _by_name(client.run_on_scheduler(ask), client.run(ask)):
            self._check_release(who, theirs)
        self.threads = max(1, sum(client.nthreads().values()))

    def __call__(self, function: Callable[[Item], Result], items: Iterable[Item], /) -> Iterator[Result]:
        from cloudpickle import dumps

        pending: deque[Any] = deque()
        packed = dumps(function)  # which hides from Dask what it could take for its own keys
        try:
            every = list(items)
            size = max(len(every) // (TASKS_PER_THREAD * self.threads), 1)
            for start in range(0, len(every), size):
                task = _checked_task(packed, dumps(every[start : start + size]))
                pending.append(self.client.submit(task, retries=RETRIES, pure=False))
                if len(pending) > QUEUED_PER_THREAD * self.threads:
                    yield from self._results(pending.popleft())
            while pending:
                yield from self._results(pending.popleft())
        finally:
            for future in pending:
                future.release()

    def _results(self, future: Any) -> Any:
        from concurrent.futures import CancelledError

        from distributed.comm.core import CommClosedError
        from distributed.scheduler import KilledWorker

        try:
            while True:
                with suppress(TimeoutError):
                    future.exception(timeout=POLL_SECONDS)
                    break
                self._await_worker()
            python, answer = future.result()
        except (KilledWorker, CancelledError, CommClosedError, ImportError) as error:
            remedy = "Check that the workers run, have enough memory, and have all that hcm-monitor needs."
            raise HcmError(f"The cluster lost a task ({error}).", remedy, self._address) from None
        self._check_python("new worker", python)
        worker, theirs, results = answer
        self._check_release(f"worker {worker}", theirs)
        if isinstance(results, HcmError):
            raise results
        return results

    def _await_worker(self) -> None:
        try:
            self.client.wait_for_workers(1, timeout=WORKER_SECONDS)
        except TimeoutError:
            remedy = f"Run `dask worker {self._address}`."
            raise HcmError("The cluster has no workers.", remedy, self._address) from None

    def _check_python(self, who: str, theirs: str) -> None:
        if theirs != PYTHON:
            cause = f"This is Python {PYTHON}, but the cluster's {who} runs Python {theirs}."
            raise HcmError(
                cause, f"Start the scheduler and every worker with Python {PYTHON}.", self._address
            )

    def _check_release(self, who: str, theirs: str) -> None:
        if theirs != release():
            cause = f"This is hcm-monitor {release()}, but the cluster's {who} has {theirs}."
            remedy = "Install this release on the scheduler and every worker, and restart them."
            raise HcmError(cause, remedy, self._address)


def _by_name(of_scheduler: Any, of_workers: dict[str, Any]) -> list[tuple[str, Any]]:
    return [("scheduler", of_scheduler), *((f"worker {name}", each) for name, each in of_workers.items())]


def _release_asker() -> Callable[[], str]:
    """Make a nested function, which travels as code, and so runs where hcm-monitor is older or absent."""

    def their_release() -> str:
        try:
            import hcm_monitor.cluster as theirs

            return theirs.release() if hasattr(theirs, "release") else "an older one"
        except Exception:  # a broken install can raise anything
            return "none that works"

    return their_release


def _checked_task(function: bytes, items: bytes) -> Callable[[], Any]:
    """Make a task that gives (Python, (worker, release, results)), and stops where one differs from ours."""
    from cloudpickle import dumps

    ours = release()
    ask = _release_asker()

    def call() -> tuple[str, str, Any]:
        from distributed import get_worker

        worker = get_worker().address
        if ask() != ours:
            return worker, ask(), None
        from hcm_monitor.errors import HcmError as BadInput

        try:
            return worker, ours, list(map(pickle.loads(function), pickle.loads(items)))
        except BadInput as error:  # not worth a retry, nor a traceback in the worker's log
            return worker, ours, error

    # The outer check travels as source text, which every Python can run.
    source = "(theirs := python_version()), loads(call)() if theirs == ours else None"
    names = {"python_version": get_python_version, "loads": pickle.loads, "call": dumps(call), "ours": PYTHON}
    return partial(eval, source, names)
