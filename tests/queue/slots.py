"""A worker's slots and its maintenance process as threads, with checks that a test can hold and release."""

import threading
from contextlib import suppress

import pytest

from patchkiln.errors import Fault
from patchkiln.queue import registry
from patchkiln.queue.lease import wait_for_job
from patchkiln.queue.store import key
from patchkiln.results import Event
from patchkiln.worker.runner import JobRunner
from patchkiln.worker.settings import Settings
from tests.rig import ScriptedChecks
from tests.support import until

TASK_KEYS = ("task:*", "messages:*", "offered:*", "working", "stop:*")


class HeldChecks(ScriptedChecks):
    """A tree with a file `hold` waits until it is released or interrupted."""

    def __init__(self):
        super().__init__()
        self.image, self.fixes, self.fixed, self.held = "first", {}, 0, []
        self.before_check = self.run_shard = None

    def environment_key(self, request):
        return self.image

    def fix(self, request):
        self.fixed += 1
        return self.fixes

    def check(self, request):
        request.emit(Event(type="log", data={"check": "test", "text": "begun"}))
        if self.before_check:
            self.before_check(request)
        if request.repository.tree(request.candidate).entry("hold"):
            self.hold(request.interrupt)
        return super().check(request)

    def hold(self, interrupt):
        released = threading.Event()
        self.held.append(released)
        try:
            with interrupt.cancelling(released.set):
                released.wait()
        finally:
            self.held.remove(released)

    def release(self):
        until(lambda: self.held)[0].set()


class Slots:
    """Each slot has a data folder of its own, as on another host."""

    def __init__(self, rig):
        self.rig, self.checks, self.count = rig, HeldChecks(), 0
        self.stopping = False
        self._done, self._threads, self._runners = threading.Event(), [], []
        rig.redis.hdel(key("workers"), "rig")
        self._serve("short")
        self._serve("joined")
        self._start(self._reap)

    def add(self, count=1, file="worker.toml"):
        self.count += count
        for _ in range(count):
            self._serve("checks", file)
        self.publish()

    def publish(self):
        worker = registry.WorkerInfo(
            name=registry.worker_name(), slots=self.count, entries=["shop"], stopping=self.stopping
        )
        terms = registry.Terms(max_queued=100, patience=600_000, ttl=600_000, approval_ttl=600_000)
        registry.publish(self.rig.store, worker, terms)

    def task_keys(self):
        return [name.decode() for pattern in TASK_KEYS for name in self.rig.redis.keys(key(pattern))]

    def close(self):
        self._done.set()
        while running := [thread for thread in self._threads if thread.is_alive()]:
            for released in list(self.checks.held):
                released.set()
            running[0].join(0.02)
        for runner in self._runners:
            runner.close()

    def _serve(self, lane, file="worker.toml"):
        folder = self.rig.folder
        start = self.rig.config.model_copy(
            update={"redis_url": self.rig.store.url, "data_dir": folder / f"host{len(self._runners)}"}
        )
        runner = JobRunner(Settings(folder / file), start, self.checks)
        self._runners.append(runner)
        self._start(lambda: wait_for_job(self.rig.store, lane, ["shop"], 0.05) and runner.run_one(lane))

    def _reap(self):
        if not self._done.wait(0.3):
            self.publish()
            registry.reap(self.rig.store)

    def _start(self, duty):
        def repeat():
            while not self._done.is_set():
                with suppress(Fault):
                    duty()

        self._threads.append(threading.Thread(target=repeat, daemon=True))
        self._threads[-1].start()


@pytest.fixture
def slots(rig):
    slots = Slots(rig)
    yield slots
    slots.close()
