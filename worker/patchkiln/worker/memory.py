"""Give back the memory that a long-lived process no longer uses."""

import ctypes
import gc
import time
from contextlib import suppress

FULL_EVERY = 5.0  # seconds
M_ARENA_MAX = -8  # of mallopt(3)


class Collector:
    """Frees cyclic garbage when its owner chooses, so that a slot can do it between jobs, where nobody waits."""

    def __init__(self) -> None:
        self._libc, self._next_full = ctypes.CDLL(None), 0.0
        # A large test report makes a million objects and no cycles. Python's own schedule adds a third to its time.
        gc.set_threshold(50_000)
        # glibc would give a job's threads a heap each, and every heap keeps the most that it has ever held.
        with suppress(AttributeError):  # other C libraries have no mallopt
            self._libc.mallopt(M_ARENA_MAX, 1)

    def collect(self) -> None:
        """Look at the young objects, and now and then at all.

        What outlives a job, such as a waiting sandbox, counts as old, and Python would never look at it again.
        """
        if time.monotonic() < self._next_full:
            gc.collect(1)
            return
        gc.collect()
        with suppress(AttributeError):
            self._libc.malloc_trim(0)  # free() gives back only the top of the heap
        self._next_full = time.monotonic() + FULL_EVERY
