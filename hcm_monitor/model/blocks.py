"""Work on many wafers in blocks that fit a processor's cache, with a block on each core at a time.

BLAS would spread only the matrix products over the cores, and keep them spinning in between.
"""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from threading import Lock
from typing import TypeVar

from threadpoolctl import ThreadpoolController

from hcm_monitor.method import Floats

Result = TypeVar("Result")

BLOCK = 512  # wafers
_LARGEST_BLOCK = 4096
_BLOCK_CELLS = 400_000
_MOST_THREADS = 8  # more would only wait for the interpreter's lock


class _Blas:
    """Its number of threads is the whole process's: the first caller sets it, and the last restores it."""

    def __init__(self) -> None:
        self._libraries = ThreadpoolController().select(user_api="blas")
        self.threads = min((library["num_threads"] for library in self._libraries.info()), default=1)
        self._lock = Lock()
        self._callers = 0
        self._undo = ExitStack()

    @contextmanager
    def on_one_thread(self) -> Iterator[None]:
        with self._lock:
            if not self._callers:
                self._undo.enter_context(self._libraries.limit(limits=1))
            self._callers += 1
        try:
            yield
        finally:
            with self._lock:
                self._callers -= 1
                if not self._callers:
                    self._undo.close()


_BLAS = _Blas()
blas_on_one_thread = _BLAS.on_one_thread


def each_block(work: Callable[[slice], Result], x: Floats) -> list[Result]:
    """Of the rows of `x`: in order, and at least one."""
    size = min(max(_BLOCK_CELLS // max(x.shape[1], 1), BLOCK), _LARGEST_BLOCK)
    if len(x) > size:  # an even number, of one size, so that the threads finish together
        size = math.ceil(len(x) / (2 * math.ceil(len(x) / (2 * size))))
    blocks = [slice(start, start + size) for start in range(0, max(len(x), 1), size)]
    threads = min(_BLAS.threads, _MOST_THREADS, len(blocks))
    with blas_on_one_thread():
        if threads == 1:
            return list(map(work, blocks))
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(work, blocks))
