"""Several sandboxes at once, each on a thread of its own, under one thread that makes the decisions."""

import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Self

from patchkiln.interrupt import Interrupt, Interrupted


class Tasks:
    """Whatever a task posts is called by the thread that calls `wait`, so that state needs no lock."""

    def __init__(self) -> None:
        self._posted: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._running: list[tuple[threading.Thread, Interrupt]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for _thread, interrupt in self._running:
            interrupt.set()
        for thread, _interrupt in self._running:
            thread.join()

    def start(self, work: Callable[[Interrupt], object], ended: Callable[[Exception | None], object]) -> Interrupt:
        """Returns what stops the task. `ended` is then told of no error."""
        interrupt = Interrupt()

        def run() -> None:
            error = None
            try:
                with suppress(Interrupted):
                    work(interrupt)
            except Exception as raised:
                error = raised
            self.post(ended, error)

        # The context says which job the thread's log lines and spans belong to.
        thread = threading.Thread(target=copy_context().run, args=[run], name="patchkiln-sandbox", daemon=True)
        self._running.append((thread, interrupt))
        thread.start()
        return interrupt

    def post(self, call: Callable[..., object], *args: object) -> None:
        self._posted.put(partial(call, *args))

    def wait(self, seconds: float | None) -> None:
        """Wait until something has been posted, and call all that has."""
        try:
            call = self._posted.get(timeout=None if seconds is None else min(max(seconds, 0), threading.TIMEOUT_MAX))
        except queue.Empty:
            return
        call()
        for _ in range(self._posted.qsize()):
            self._posted.get()()
