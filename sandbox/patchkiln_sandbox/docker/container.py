"""A container whose first process is the supervisor."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from patchkiln_sandbox.api import SandboxError
from patchkiln_sandbox.docker.engine import ENGINE_ERRORS, Engine, engine_errors
from patchkiln_sandbox.docker.kit import KIT
from patchkiln_sandbox.docker.shell import Shell

SHELL = [f"{KIT}/bin/sh", "-s"]
# It says nothing until it is asked to, since the client drops output that comes with the engine's answer.
DIRECT = ["/bin/sh", "-c", 'read -r _ && exec </dev/null >&2 && eval "unset PATCHKILN_LAUNCH; $PATCHKILN_LAUNCH"']


class Container:
    def __init__(self, engine: Engine, kind: str, image: str, host: dict[str, Any], **config: Any) -> None:
        # gVisor neither runs an execute-only file nor hides a process from its neighbours.
        self.shielded = not host["Runtime"]
        self.killed = False
        self._engine = engine
        self._supervisor: Sequence[str] = SHELL if self.shielded else ["/bin/sh", "-s"]
        self._shells: list[Shell] = []
        self.id = engine.create_container(kind, image, self._supervisor, host, **config)

    @property
    def shell(self) -> Shell:
        return self._shells[0]

    def start(self, first_request: str) -> None:
        streams = {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1}
        self._shells.append(Shell(self._engine.api.attach_socket(self.id, streams)))
        self._engine.api.start(self.id)
        self.shell.start()
        status, output = self.shell.call(first_request, patience=600)
        if status:
            raise SandboxError(f"The sandbox could not be set up (status {status}). {output.decode(errors='replace')}")

    def another_shell(self) -> tuple[Shell, str]:
        """A further supervisor, with output of its own, and its exec id. Unlike the first, it can be killed."""
        shell, exec_id = self._exec([*self._supervisor], {})
        shell.start()
        return shell, exec_id

    def execute(self, script: str) -> tuple[Shell, str]:
        """Run a script with no supervisor. Its stream carries the log alone, and the engine has its status."""
        shell, exec_id = self._exec(DIRECT, {"PATCHKILN_LAUNCH": script})
        shell.send("\n")
        return shell, exec_id

    def _exec(self, command: list[str], env: dict[str, str]) -> tuple[Shell, str]:
        with engine_errors("start a command"):
            exec_id: str = self._engine.api.exec_create(self.id, command, stdin=True, environment=env)["Id"]
            shell = Shell(self._engine.api.exec_start(exec_id, socket=True))
        self._shells.append(shell)
        return shell, exec_id

    def exit_code(self, exec_id: str) -> int | None:
        with engine_errors("inspect a command"):
            state = self._engine.api.exec_inspect(exec_id)
        return None if state["Running"] else state["ExitCode"]

    def died_of_memory(self) -> bool:
        if self.killed:
            return False
        with suppress(*ENGINE_ERRORS):
            self._engine.api.wait(self.id, timeout=2)
            return bool(self._engine.api.inspect_container(self.id)["State"]["OOMKilled"])
        return False

    def hang_up(self) -> None:
        """The supervisor then ends, and with it every process."""
        for shell in self._shells:
            shell.hang_up()

    def kill(self) -> None:
        """Does not count on the supervisor, whose watcher a command may have killed."""
        self.killed = True
        self.hang_up()
        with suppress(*ENGINE_ERRORS):
            self._engine.api.kill(self.id)

    def remove(self) -> None:
        self.killed = True
        for shell in self._shells:
            shell.close()
        self._engine.remove_container(self.id)
