"""Making a suite's map between jobs, when no parent's run has made one or it has gone out of date."""

import threading
from contextlib import suppress
from dataclasses import replace

from filelock import Timeout

from patchkiln.checks.plan import Planned, files_of, plan, with_earlier
from patchkiln.checks.pytest.maps import SuiteMap, SuiteMaps
from patchkiln.checks.runner import CheckRunner
from patchkiln.interrupt import Interrupt
from patchkiln.workspace.provision import Provisioner
from patchkiln.workspace.request import CheckRequest
from patchkiln.workspace.services import ServiceFailed
from patchkiln.workspace.snapshots import best_effort
from patchkiln.workspace.workspace import StepFailed
from patchkiln_sandbox.storage import locked


class Mapper:
    def __init__(self, maps: SuiteMaps) -> None:
        self._maps = maps
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._closing = Interrupt()

    def start(self, provisioner: Provisioner, request: CheckRequest, planned: list[Planned]) -> None:
        """Only the tip is run, so nothing that an unlanded batch does gets into a map."""
        if request.extra_args or not any(one.orders for one in planned):
            return
        at_tip = replace(request.of_tip(), interrupt=self._closing, emit=lambda _: None, cache=None, background=True)
        with self._lock:
            if not (self._thread and self._thread.is_alive()):
                work = (provisioner, at_tip, planned)
                self._thread = threading.Thread(target=self._map, args=work, name="patchkiln-mapper", daemon=True)
                self._thread.start()

    def settle(self) -> None:
        if thread := self._thread:
            thread.join()

    def close(self) -> None:
        self._closing.set()
        self.settle()

    def _map(self, provisioner: Provisioner, at_tip: CheckRequest, planned: list[Planned]) -> None:
        maps = self._maps
        planned = [plan(one.name, one.check, ()) for one in planned]
        for one in (one for one in planned if one.orders):
            lock = maps.path(at_tip, one).with_suffix(".lock")  # against the worker's other slots
            with best_effort("map", at_tip), suppress(Timeout), locked(lock, wait=False):
                if not maps.is_due(at_tip, one):
                    continue
                due = with_earlier(at_tip, planned, [maps.making(one, unhurried=True)])
                try:
                    with provisioner.open(
                        at_tip, provisioner.environments.describe(at_tip), files_of(due)
                    ) as workspace:
                        CheckRunner(workspace, {}).run(due)
                        maps.collect(at_tip, due, workspace.sandbox)
                except (StepFailed, ServiceFailed):
                    maps.store(at_tip, one, SuiteMap())
