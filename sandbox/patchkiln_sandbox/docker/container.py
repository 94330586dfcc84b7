"""A container whose first process is the supervisor."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from patchkiln_sandbox.api import SandboxError
from patchkiln_sandbox.docker.engine import ENGINE_ERRORS, Engine, engine_errors
from patchkiln_sandbox.docker.stream import AttachedShell
from patchkiln_sandbox.supervised.enclosure import Enclosure
from patchkiln_sandbox.supervised.shell import BULK_PATIENCE, Shell


class Container(Enclosure[AttachedShell]):
    def __init__(self, engine: Engine, kind: str, image: str, host: dict[str, Any], **config: Any) -> None:
        # gVisor neither runs an execute-only file nor hides a process from its neighbours.
        super().__init__(shielded=not host.get("Runtime"))
        self._engine = engine
        self.id = engine.create_container(kind, image, self._supervisor, host, **config)

    def start(self, first_request: str) -> None:
        streams = {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1}
        self._shells.append(AttachedShell(self._engine.api.attach_socket(self.id, streams)))
        self._engine.api.start(self.id)
        self.shell.start()
        status, output = self.shell.call(first_request, BULK_PATIENCE)
        if status:
            raise SandboxError(f"The sandbox could not be set up (status {status}). {output.decode(errors='replace')}")

    def _exec(self, command: Sequence[str], env: dict[str, str]) -> tuple[Shell, str]:
        with engine_errors("start a command"):
            exec_id: str = self._engine.api.exec_create(self.id, [*command], stdin=True, environment=env)["Id"]
            shell = AttachedShell(self._engine.api.exec_start(exec_id, socket=True))
        self._shells.append(shell)
        return shell, exec_id

    def exit_code(self, exec_id: str) -> int | None:
        with engine_errors("inspect a command"):
            state = self._engine.api.exec_inspect(exec_id)
        return None if state["Running"] else state["ExitCode"]

    def died_of_memory(self) -> bool:
        if self._killed:
            return False
        with suppress(*ENGINE_ERRORS):
            self._engine.api.wait(self.id, timeout=2)
            return bool(self._engine.api.inspect_container(self.id)["State"]["OOMKilled"])
        return False

    def _kill(self) -> None:
        with suppress(*ENGINE_ERRORS):
            self._engine.api.kill(self.id)

    def remove(self) -> None:
        self._killed = True
        for shell in self._shells:
            shell.close()
        self._engine.remove_container(self.id)
