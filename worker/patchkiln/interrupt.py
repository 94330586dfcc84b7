"""Stopping a job's work from another thread."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Interrupted(Exception):
    """The work was told to stop, so whatever it found does not count."""


class Interrupt:
    """A flag that also ends what is under way when it is set."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._enders: list[Callable[[], None]] = []
        self.is_set = False

    def set(self) -> None:
        with self._lock:
            self.is_set = True
            enders = list(self._enders)
        for end in enders:
            end()

    def check(self) -> None:
        if self.is_set:
            raise Interrupted

    @contextmanager
    def cancelling(self, end: Callable[[], None]) -> Iterator[None]:
        """Call `end` if the flag is set during the block, and then raise Interrupted in place of its outcome."""
        with self._lock:
            self.check()
            self._enders.append(end)
        try:
            yield
        except Exception:
            self.check()
            raise
        finally:
            with self._lock:
                self._enders.remove(end)
        self.check()
