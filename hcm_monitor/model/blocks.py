"""Work on many wafers in blocks that fit a processor's cache, with a block on each core at a time.

BLAS would spread only the matrix products over the cores, and keep them spinning in between.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from threading import Lock
from typing import TypeVar

from threadpoolctl import ThreadpoolController

from hcm_monitor.method import Floats

Result = TypeVar("Result")

BLOCK = 512  # wafers, at least
_LARGEST_BLOCK = 2048
_BLOCK_CELLS = 250_000
_MOST_THREADS = 8  # more would only wait for the interpreter's lock
_LIMITING = Lock()  # the limit is the whole process's, so one caller sets it and lifts it


@cache
def _blas() -> tuple[ThreadpoolController, int]:
    """With the threads that it was given, as by OMP_NUM_THREADS."""
    blas = ThreadpoolController().select(user_api="blas")
    return blas, min((library["num_threads"] for library in blas.info()), default=1)


@contextmanager
def blas_on_one_thread() -> Iterator[None]:
    blas, _ = _blas()
    with ExitStack() as undo:
        if _LIMITING.acquire(blocking=False):
            undo.callback(_LIMITING.release)
            undo.enter_context(blas.limit(limits=1))
        yield


def each_block(work: Callable[[slice], Result], x: Floats) -> list[Result]:
    """Of the rows of `x`: in order, and at least one."""
    size = min(max(_BLOCK_CELLS // max(x.shape[1], 1), BLOCK), _LARGEST_BLOCK)
    blocks = [slice(start, start + size) for start in range(0, max(len(x), 1), size)]
    threads = min(_blas()[1], _MOST_THREADS, len(blocks))
    with blas_on_one_thread():
        if threads == 1:
            return list(map(work, blocks))
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(work, blocks))
