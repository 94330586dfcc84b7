"""Watching and ending a thread's waits for git remotes, wherever in the code they begin."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from patchkiln.interrupt import Interrupt


class RemoteWaits:
    """Once `interrupt` is set, the wait under way and every later one raise Interrupted."""

    def __init__(self, interrupt: Interrupt) -> None:
        self.interrupt = interrupt
        self.began: float | None = None

    @property
    def seconds(self) -> float:
        """How long the present wait has taken, if there is one. Any thread may ask."""
        began = self.began
        return 0 if began is None else time.monotonic() - began

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Cover the waits that this thread begins in the block."""
        token = _WAITS.set(self)
        try:
            yield
        finally:
            _WAITS.reset(token)


_WAITS: ContextVar[RemoteWaits | None] = ContextVar("remote_waits", default=None)


@contextmanager
def waiting_for_remote(end: Callable[[], None] = lambda: None) -> Iterator[Interrupt]:
    """Mark the block as a wait. It must either return soon after `end` is called, or keep checking the interrupt."""
    waits = _WAITS.get() or RemoteWaits(Interrupt())
    waits.began = time.monotonic()
    try:
        with waits.interrupt.cancelling(end):
            yield waits.interrupt
    finally:
        waits.began = None
