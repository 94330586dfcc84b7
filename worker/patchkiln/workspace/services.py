"""Databases and the like, on a sandbox's loopback."""

import shlex
import time
from collections.abc import Callable
from dataclasses import replace

from patchkiln.config.policy import Service
from patchkiln.errors import Fault
from patchkiln.results import Event
from patchkiln.text import tail
from patchkiln.workspace.limits import describe_limit
from patchkiln.workspace.workspace import Workspace

_DIED = "patchkiln: the service exited with status"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.25  # seconds between tries of `ready`


class ServiceFailed(Fault):
    """It is the batch's doing only if the service works on the parent."""

    def __init__(self, message: str, *, lasting: bool = False, was_started: bool = False) -> None:
        super().__init__(message, lasting)
        self.was_started = was_started


class Services:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._logs: dict[str, Callable[[], str]] = {}
        self._started = False

    def start(self) -> None:
        """Start them in order, each once the one before it is ready."""
        workspace = self._workspace
        if not workspace.request.policy.services:
            return
        workspace.request.emit(Event(type="stage", data={"stage": "services"}))
        self._logs = {}
        for name, service in workspace.request.policy.services.items():
            script = f"sh -c {shlex.quote(service.run)} || echo {_DIED} $?"
            self._logs[name] = workspace.sandbox.start(workspace.command(None, script, env=service.env))
            self._wait_for(name, service)
        self._started = True
        workspace.guard("a service", "checks_failed")

    @property
    def are_alive(self) -> bool:
        return not any(_DIED in read_log() for read_log in list(self._logs.values()))

    def check_alive(self) -> None:
        for name, read_log in self._logs.items():
            if _DIED in (log := read_log()):
                raise ServiceFailed(f"service {name} failed:\n{tail(log)}", lasting=True, was_started=self._started)

    def _wait_for(self, name: str, service: Service) -> None:
        deadline, pause = time.monotonic() + service.timeout, _FIRST_PAUSE
        while service.ready:
            left = max(deadline - time.monotonic(), _LONGEST_PAUSE)
            [outcome] = self._workspace.sandbox.run(
                [self._workspace.command(None, service.ready, env=service.env, timeout=left)]
            )
            if outcome.ok:
                return
            if outcome.exhausted:
                limit = describe_limit(replace(outcome, ending="exited"), self._workspace.request.policy.limits)
                raise ServiceFailed(f"service {name} did not start. {limit}\n{tail(self._logs[name]())}", lasting=True)
            self.check_alive()
            if outcome.ending != "exited" or time.monotonic() > deadline:
                logs = f"{tail(self._logs[name]())}\n{tail(outcome.log)}"
                within = f"{service.timeout:g} s (services.{name}.timeout)"
                raise ServiceFailed(f"service {name} was not ready within {within}:\n{logs}")
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
