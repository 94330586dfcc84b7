"""The processes of one sandbox."""

import fcntl
import json
import os
import select
import shlex
import signal
import socket
import subprocess
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from patchkiln_sandbox.api import UID, SandboxError
from patchkiln_sandbox.bubblewrap import host, syscalls
from patchkiln_sandbox.bubblewrap.cgroups import Cgroup
from patchkiln_sandbox.supervised.enclosure import Enclosure
from patchkiln_sandbox.supervised.shell import BULK_PATIENCE, LOG, STDOUT, Shell, Silence, StreamEnded

NS_GET_USERNS = 0xB701  # ioctl_ns(2)
NAMESPACES = ("--mount", "--net", "--pid", "--ipc", "--uts", "--root", "--wd")
# Kills process 1, and so the sandbox, when its owner's end of stdin closes. bwrap's --die-with-parent would
# fire when the starting thread ends, and cannot signal a process that has changed its user.
LEASH = 'read -r _; kill -9 "$0"'


class ChildShell(Shell):
    """A supervisor that is our own child. Its log is a pipe, so that commands can open /dev/stdout."""

    def __init__(self, command: Sequence[str], cgroup: Cgroup, pass_fds: Sequence[int] = ()) -> None:
        ours, theirs = socket.socketpair()
        super().__init__(ours)
        join = "".join(f"echo 0 >{shlex.quote(str(door))} && " for door in cgroup.doors())
        reader, writer = os.pipe()
        self._log = os.fdopen(reader, "rb", buffering=0)
        self._last_words = b""
        with theirs, os.fdopen(writer, "wb") as log:
            if os.geteuid() == 0:
                os.fchown(writer, UID, UID)
            spawn = partial(
                subprocess.Popen[bytes],
                ["/bin/sh", "-c", f'{join}exec "$@"', "sh", *command],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=log,
                pass_fds=pass_fds,
                env={"PATH": host.PATH},
                cwd="/",
                start_new_session=True,
            )
            self.process = syscalls.filtered(spawn)
        self._poll = select.poll()
        for channel in (ours, self._log):
            self._poll.register(channel, select.POLLIN)

    def complaint(self) -> bytes:
        """Why a shell that has ended did so."""
        self._deadline = time.monotonic() + 1
        with suppress(SandboxError):
            while True:
                self._receive()
        return self._last_words

    def close(self) -> None:
        self.hang_up()
        self.process.kill()
        self.process.wait()
        self._socket.close()
        self._log.close()

    def _receive(self) -> tuple[int, bytes]:
        while (left := self._deadline - time.monotonic()) > 0:
            # Wakes now and then, since a killed shell's children may hold its socket open.
            ready = {descriptor for descriptor, _ in self._poll.poll(min(left, 1) * 1000)}
            with suppress(OSError, ValueError):  # a reset, or another thread has closed them
                if self._socket.fileno() in ready and (data := self._socket.recv(1 << 16)):
                    return STDOUT, data
            with suppress(OSError, ValueError):
                if self._log.fileno() in ready and (data := self._log.read(1 << 16)):
                    self._last_words = (self._last_words + data)[-1000:]
                    return LOG, data
            if ready or self.process.poll() is not None:
                raise StreamEnded("The sandbox has gone.")
        raise Silence("The sandbox did not answer in time.")


class Jail(Enclosure[ChildShell]):
    def __init__(self, cgroup: Cgroup, demotion: Sequence[str]) -> None:
        """`demotion` gives up every privilege, and ends in `env`, which runs what follows."""
        super().__init__(shielded=True)
        self._cgroup, self._demotion = cgroup, demotion
        self._leash: subprocess.Popen[bytes] | None = None
        self._pid = 0
        self._opened = ExitStack()

    def launch(self, options: Sequence[str], fds: Sequence[int], setup: str, first_request: str) -> None:
        """`setup` runs as the sandbox's root, before any code of the repository's."""
        reader, writer = os.pipe()
        with os.fdopen(reader, "rb") as info:
            with os.fdopen(writer, "wb"):
                script = ["/bin/sh", "-ec", f'{setup}\nexec "$@"', "sh", *self._demotion, *self._supervisor]
                command = [host.program("bwrap"), "--info-fd", str(writer), *options, *script]
                self._shells.append(ChildShell(command, self._cgroup, [*fds, writer]))
            self._pid = json.loads(info.read() or "{}").get("child-pid", 0)
        if self._pid:
            leash = ["/bin/sh", "-c", LEASH, str(self._pid)]
            self._leash = subprocess.Popen(
                leash, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, env={}, start_new_session=True
            )
        try:
            self.shell.start()
            status, output = self.shell.call(first_request, BULK_PATIENCE)
        except StreamEnded:
            status, output = 1, self.shell.complaint()
        if status:
            raise SandboxError(f"The sandbox could not be set up: {output.decode(errors='replace').strip()}")

    def _exec(self, command: Sequence[str], env: dict[str, str]) -> tuple[Shell, str]:
        if self._killed or not self._lives():
            raise StreamEnded("The sandbox has gone.")
        try:
            enter = ["nsenter", f"--target={self._pid}", *self._user_namespace(), *NAMESPACES, "setsid"]
            shell = ChildShell([*enter, *self._demotion, *map("=".join, env.items()), *command], self._cgroup)
        except OSError as error:
            raise SandboxError(f"A command could not be started: {error}") from error
        self._shells.append(shell)
        return shell, str(self._shells.index(shell))

    def exit_code(self, exec_id: str) -> int:
        try:
            status = self._shells[int(exec_id)].process.wait(2)
        except subprocess.TimeoutExpired:
            raise SandboxError("The connection to a command was cut.") from None
        return 128 - status if status < 0 else status

    def died_of_memory(self) -> bool:
        return not self._killed and self._cgroup.ran_out_of_memory()

    def _kill(self) -> None:
        if self._lives():
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)

    def remove(self) -> None:
        self.kill()
        if self._leash:
            with self._leash:
                self._leash.kill()
        for shell in reversed(self._shells):
            with suppress(subprocess.TimeoutExpired):
                shell.process.wait(2)  # bwrap ends once every process inside has
            shell.close()
        self._opened.close()
        self._cgroup.remove()

    def _user_namespace(self) -> list[str]:
        """Options for nsenter. Process 1 has moved on to a namespace below the one that owns all the others."""
        if os.geteuid() == 0:
            return []
        with Path(f"/proc/{self._pid}/ns/mnt").open("rb") as mounts:
            owner = fcntl.ioctl(mounts, NS_GET_USERNS)
        self._opened.callback(os.close, owner)
        return [f"--user=/proc/{os.getpid()}/fd/{owner}", "--preserve-credentials"]

    def _lives(self) -> bool:
        """bwrap ends with process 1, after which that id may be someone else's."""
        return self._pid != 0 and self.shell.process.poll() is None
