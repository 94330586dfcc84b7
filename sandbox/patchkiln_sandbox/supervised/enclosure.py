"""What a backend provides for one sandbox."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

from patchkiln_sandbox.supervised.layout import KIT
from patchkiln_sandbox.supervised.shell import Shell

# It says nothing until it is asked to, since Docker's client drops output that comes with the engine's answer.
DIRECT = ["/bin/sh", "-c", 'read -r _ && exec </dev/null >&2 && eval "unset PATCHKILN_LAUNCH; $PATCHKILN_LAUNCH"']

ShellT = TypeVar("ShellT", bound=Shell)


class Enclosure(ABC, Generic[ShellT]):
    """Isolated processes, of which the first is the supervisor."""

    def __init__(self, *, shielded: bool) -> None:
        """`shielded`: the kernel closes the descriptors of an execute-only program to its neighbours."""
        self.shielded = shielded
        self._supervisor = [f"{KIT}/bin/sh" if shielded else "/bin/sh", "-s"]
        self._shells: list[ShellT] = []
        self._killed = False

    @property
    def shell(self) -> ShellT:
        return self._shells[0]

    def another_shell(self) -> tuple[Shell, str]:
        """A further supervisor, with output of its own, and its exec id. Unlike the first, it can be killed."""
        shell, exec_id = self._exec(self._supervisor, {})
        shell.start()
        return shell, exec_id

    def execute(self, script: str) -> tuple[Shell, str]:
        """Run a script with no supervisor. Its stream carries the log alone, and `exit_code` has its status."""
        shell, exec_id = self._exec(DIRECT, {"PATCHKILN_LAUNCH": script})
        shell.send("\n")
        return shell, exec_id

    def hang_up(self) -> None:
        """The supervisor then ends, and with it every process."""
        for shell in self._shells:
            shell.hang_up()

    def kill(self) -> None:
        """Does not count on the supervisor, whose watcher a command may have killed."""
        self._killed = True
        self.hang_up()
        self._kill()

    @abstractmethod
    def exit_code(self, exec_id: str) -> int | None:
        """None while it runs."""

    @abstractmethod
    def died_of_memory(self) -> bool: ...

    @abstractmethod
    def _exec(self, command: Sequence[str], env: dict[str, str]) -> tuple[Shell, str]:
        """Start a further process inside, and add its stream to `_shells`."""

    @abstractmethod
    def _kill(self) -> None: ...
