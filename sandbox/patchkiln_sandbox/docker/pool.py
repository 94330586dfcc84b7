"""Starts spare sandboxes before they are needed, and removes used ones, both in the background."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from patchkiln_sandbox.api import SandboxError, Spec
from patchkiln_sandbox.supervised.sandbox import SupervisedSandbox

SPECS = 4  # the cap over all specs is this many full pools
# Seconds to wait before starting or removing a container, so that the engine does not slow down a short job.
REFILL_DELAY = 0.06
REMOVAL_DELAY = 0.04
TURN_POLL = 0.01


@dataclass(eq=False)
class Spare:
    spec: Spec
    sandbox: Future[SupervisedSandbox]
    wanted: threading.Event  # it need not wait for the end of a job
    awaited: threading.Event  # nor for its turn
    since: float


class Pool:
    def __init__(self, launch: Callable[[Spec], SupervisedSandbox], size: int) -> None:
        self._launch = launch
        self._size = size
        self.cap = SPECS * size
        self._lock = threading.RLock()
        self._turn = threading.Lock()
        self._spares: list[Spare] = []  # oldest first
        self._in_use: dict[SupervisedSandbox, Spec] = {}
        self._used: list[SupervisedSandbox] = []  # closed, and to be removed when the job's other sandboxes are
        self._jobs = 0
        self._closed = threading.Event()
        self._starters = ThreadPoolExecutor(max(self.cap, 1), "sandbox-start")
        self._removers = ThreadPoolExecutor(8, "sandbox-remove")

    def take(self, spec: Spec) -> SupervisedSandbox:
        with self._lock:
            spares = [spare for spare in self._spares if spare.spec == spec]
            if spares:
                self._spares.remove(spares[0])
            # A spec that is seen once gets one spare. Each further use adds one, up to the size. Starting one takes CPU
            # from the checks, so that is put off until the job has ended, unless it would leave none at hand.
            if not spec.egress and not spec.background:
                for _ in range(min(len(spares) + 1, self._size) - len(spares[1:])):
                    self._add(spec, None if spares[1:] or self._is_busy() else REFILL_DELAY)
        try:
            return self.lend((self._claim(spares[0]) if spares else None) or self._launch(spec), spec)
        except SandboxError:
            self._start_refills()  # no sandbox will be taken back
            raise

    @contextmanager
    def one_job(self) -> Iterator[None]:
        with self._lock:
            self._jobs += 1
        try:
            yield
        finally:
            with self._lock:
                self._jobs -= 1
                self._remove_used()

    def fill(self, spec: Spec) -> None:
        with self._lock:
            for _ in range(self._size - sum(spare.spec == spec for spare in self._spares)):
                self._add(spec, 0)
            spares = [spare for spare in self._spares if spare.spec == spec]
        wait([spare.sandbox for spare in spares])

    def lend(self, sandbox: SupervisedSandbox, spec: Spec) -> SupervisedSandbox:
        """Have the pool remove this sandbox once it is closed."""
        with self._lock:
            if not self._closed.is_set():
                self._in_use[sandbox] = spec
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
                spare.awaited.set()
                self._removers.submit(lambda started: started.result().remove(), spare.sandbox)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self.discard(lambda _: True)
            for sandbox in self._in_use.copy():
                self._take_back(sandbox)
            self._remove_used()
        self._starters.shutdown()
        self._removers.shutdown()

    def _add(self, spec: Spec, delay: float | None) -> None:
        if self._closed.is_set():
            return
        wanted, awaited = threading.Event(), threading.Event()

        def start() -> SupervisedSandbox:
            wanted.wait(delay)
            with self._in_turn(awaited):
                if self._closed.is_set():
                    raise SandboxError("The sandbox backend is closed.")
                sandbox = self._launch(spec)
                with suppress(SandboxError):  # whoever claims it finds that it has died
                    sandbox.get_ready(spec.ahead)
            return sandbox

        self._spares.append(Spare(spec, self._starters.submit(start), wanted, awaited, time.monotonic()))
        if len(self._spares) > self.cap:
            oldest = self._spares[0]
            self.discard(lambda spare: spare is oldest)

    @contextmanager
    def _in_turn(self, awaited: threading.Event) -> Iterator[None]:
        """Start spares one at a time, which leaves CPU for the next job, unless a job is waiting for this one."""
        has_turn = False
        while not (has_turn or awaited.is_set()):
            has_turn = self._turn.acquire(timeout=TURN_POLL)
        try:
            yield
        finally:
            if has_turn:
                self._turn.release()

    def _claim(self, spare: Spare) -> SupervisedSandbox | None:
        """None if the spare failed to start or has died since. The caller then starts a new sandbox."""
        warm = spare.sandbox.done()
        spare.wanted.set()
        spare.awaited.set()
        with suppress(SandboxError):
            sandbox = spare.sandbox.result()
            if sandbox.container.shell.answers():
                sandbox.warm = warm
                return sandbox
            sandbox.remove()
        return None

    def _start_refills(self) -> None:
        for spare in self._spares.copy():
            spare.wanted.set()

    def _is_busy(self) -> bool:
        return any(not spec.background for spec in self._in_use.values())

    def _take_back(self, sandbox: SupervisedSandbox) -> None:
        with self._lock:
            if self._in_use.pop(sandbox, None):
                self._used.append(sandbox)
            self._remove_used()

    def _remove_used(self) -> None:
        def remove(used: SupervisedSandbox) -> None:
            if self._size:  # with no pool, the process is about to wait for this
                self._closed.wait(REMOVAL_DELAY)
            self._start_refills()
            used.remove()

        can_wait = (self._jobs or self._is_busy()) and not self._closed.is_set()
        while len(self._used) > (self._size if can_wait else 0):
            self._removers.submit(remove, self._used.pop(0))
