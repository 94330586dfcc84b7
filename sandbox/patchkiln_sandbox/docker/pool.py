"""Starts spare sandboxes before they are needed, and removes used ones, both in the background."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from patchkiln_sandbox.api import SandboxError, Spec
from patchkiln_sandbox.supervised.sandbox import SupervisedSandbox

SPECS = 4  # the cap over all specs is this many full pools
# Seconds to wait before starting or removing a container, so that the engine does not slow down a short job.
REFILL_DELAY = 0.06
REMOVAL_DELAY = 0.04
UNHURRIED_REFILL_DELAY = 5.0  # with another spare at hand, a refill can wait until a job has ended


@dataclass(eq=False)
class Spare:
    spec: Spec
    sandbox: Future[SupervisedSandbox]
    wanted: threading.Event
    since: float


class Pool:
    def __init__(self, launch: Callable[[Spec], SupervisedSandbox], size: int) -> None:
        self._launch = launch
        self._size = size
        self.cap = SPECS * size
        self._lock = threading.RLock()
        self._spares: list[Spare] = []  # oldest first
        self._in_use: set[SupervisedSandbox] = set()
        self._closed = threading.Event()
        self._starters = ThreadPoolExecutor(max(self.cap, 1), "sandbox-start")
        self._removers = ThreadPoolExecutor(8, "sandbox-remove")

    def take(self, spec: Spec) -> SupervisedSandbox:
        with self._lock:
            spares = [spare for spare in self._spares if spare.spec == spec]
            if spares:
                self._spares.remove(spares[0])
            # A spec that is seen once gets one spare. Each further use adds one, up to the size.
            if not spec.egress and not self._closed.is_set():
                for _ in range(min(len(spares) + 1, self._size) - len(spares[1:])):
                    self._add(spec, UNHURRIED_REFILL_DELAY if spares[1:] else REFILL_DELAY)
        return self.lend((self._claim(spares[0]) if spares else None) or self._launch(spec))

    def lend(self, sandbox: SupervisedSandbox) -> SupervisedSandbox:
        """Have the pool remove this sandbox once it is closed."""
        with self._lock:
            if not self._closed.is_set():
                self._in_use.add(sandbox)
                sandbox.on_close = self._take_back
                return sandbox
        sandbox.remove()
        raise SandboxError("The sandbox backend is closed.")

    def holds(self, layer: str) -> bool:
        """Whether a spare has the layer mounted, which shows that it exists."""
        with self._lock:
            ready = [spare.sandbox for spare in self._spares if layer in spare.spec.layers and spare.sandbox.done()]
        return any(sandbox.exception() is None for sandbox in ready)

    def discard(self, unwanted: Callable[[Spare], bool]) -> None:
        with self._lock:
            for spare in [spare for spare in self._spares if unwanted(spare)]:
                self._spares.remove(spare)
                spare.wanted.set()
                self._removers.submit(lambda started: started.result().remove(), spare.sandbox)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self.discard(lambda _: True)
            for sandbox in self._in_use.copy():
                self._take_back(sandbox)
        self._starters.shutdown()
        self._removers.shutdown()

    def _add(self, spec: Spec, delay: float) -> None:
        wanted = threading.Event()

        def start() -> SupervisedSandbox:
            wanted.wait(delay)
            if self._closed.is_set():
                raise SandboxError("The sandbox backend is closed.")
            sandbox = self._launch(spec)
            with suppress(SandboxError):  # whoever claims it finds that it has died
                sandbox.container.shell.expect_files()
            return sandbox

        self._spares.append(Spare(spec, self._starters.submit(start), wanted, time.monotonic()))
        if len(self._spares) > self.cap:
            oldest = self._spares[0]
            self.discard(lambda spare: spare is oldest)

    def _claim(self, spare: Spare) -> SupervisedSandbox | None:
        """None if the spare failed to start or has died since. The caller then starts a new sandbox."""
        warm = spare.sandbox.done()
        spare.wanted.set()
        with suppress(SandboxError):
            sandbox = spare.sandbox.result()
            if sandbox.container.shell.answers():
                sandbox.warm = warm
                return sandbox
            sandbox.remove()
        return None

    def _take_back(self, sandbox: SupervisedSandbox) -> None:
        def remove() -> None:
            if self._size:  # with no pool, the process is about to wait for this
                self._closed.wait(REMOVAL_DELAY)
            for spare in self._spares.copy():
                spare.wanted.set()
            sandbox.remove()

        with self._lock:
            if sandbox in self._in_use:
                self._in_use.remove(sandbox)
                self._removers.submit(remove)
