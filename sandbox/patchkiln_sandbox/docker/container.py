"""A container whose first process is the supervisor."""

from contextlib import suppress
from typing import Any

from patchkiln_sandbox.api import SandboxError
from patchkiln_sandbox.docker.engine import ENGINE_ERRORS, Engine, engine_errors
from patchkiln_sandbox.docker.shell import Shell

SHELL = ["/.patchkiln/kit/bin/sh", "-s"]


class Container:
    def __init__(self, engine: Engine, kind: str, image: str, host: dict[str, Any], **config: Any) -> None:
        self._engine = engine
        self.id = engine.create_container(kind, image, SHELL, host, **config)
        self._shells: list[Shell] = []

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
        with engine_errors("start a command"):
            exec_id: str = self._engine.api.exec_create(self.id, SHELL, stdin=True)["Id"]
            shell = Shell(self._engine.api.exec_start(exec_id, socket=True))
        self._shells.append(shell)
        shell.start()
        return shell, exec_id

    def exit_code(self, exec_id: str) -> int | None:
        with engine_errors("inspect a command"):
            state = self._engine.api.exec_inspect(exec_id)
        return None if state["Running"] else int(state["ExitCode"])

    def died_of_memory(self) -> bool:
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
        self.hang_up()
        with suppress(*ENGINE_ERRORS):
            self._engine.api.kill(self.id)

    def remove(self) -> None:
        for shell in self._shells:
            shell.close()
        self._engine.remove_container(self.id)
