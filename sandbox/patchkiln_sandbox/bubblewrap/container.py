"""The processes of one bubblewrap sandbox, and the cgroup and seccomp filter that confine them."""

import ctypes
import errno
import fcntl
import json
import os
import re
import select
import shlex
import shutil
import signal
import socket
import struct
import subprocess
import termios
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from patchkiln_sandbox.api import UID, Limits, SandboxError, SandboxUnavailable, Terminal
from patchkiln_sandbox.supervised.container import Container
from patchkiln_sandbox.supervised.shell import BULK_TIMEOUT, LOG, STDOUT, Shell, ShellTimeout, StreamEnded

CGROUP_MOUNT = Path("/sys/fs/cgroup")
CONTROLLERS = ("memory", "pids", "cpu")
CPU_PERIOD = 100_000  # microseconds; the kernel's default


def writable_cgroups(mount: Path = CGROUP_MOUNT, membership: Path = Path("/proc/self/cgroup")) -> dict[str, Path]:
    """For each controller that can be used, the cgroup to make a sandbox's in."""
    parents: dict[str, Path] = {}
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, names, path = line.split(":", 2)
            if names:
                parents |= dict.fromkeys(names.split(","), mount / names / path.lstrip("/"))
            elif (mount / "cgroup.controllers").exists():
                # In version 2, only the root can have both processes and children with limits, so ours are siblings.
                parent = mount / Path(path).parent.relative_to("/")
                parents |= dict.fromkeys((parent / "cgroup.subtree_control").read_text().split(), parent)
    return {name: path for name, path in parents.items() if name in CONTROLLERS and os.access(path, os.W_OK)}


class Cgroup:
    def __init__(self, parents: dict[str, Path], name: str) -> None:
        self.folders = {controller: parent / name for controller, parent in parents.items()}

    def create(self, limits: Limits) -> None:
        memory, quota = limits.memory_bytes, max(round(limits.cpus * CPU_PERIOD), 1000)
        settings = {
            "memory.max": memory,
            "memory.swap.max": 0,
            "memory.limit_in_bytes": memory,
            "memory.memsw.limit_in_bytes": memory,
            "pids.max": limits.processes,
            "cpu.max": quota,
        }
        for folder in set(self.folders.values()):
            folder.mkdir()
            for name, value in settings.items():
                if (folder / name).exists():  # each version has its own names, and swap may not be counted
                    (folder / name).write_text(str(value))
            with suppress(OSError):  # version 1 refuses a quota above its parent's, which then applies instead
                (folder / "cpu.cfs_quota_us").write_text(str(quota))

    def join_files(self) -> list[Path]:
        """A single-threaded process joins by writing 0 to these. `tasks` is faster, as it needs no global lock."""
        folders = set(self.folders.values())
        return [folder / ("tasks" if (folder / "tasks").exists() else "cgroup.procs") for folder in folders]

    def counters(self) -> dict[str, Path]:
        """The files that count what the limits have refused, by the name that the supervisor looks for."""
        found: dict[str, Path] = {}
        if memory := self.folders.get("memory"):
            events = "memory.events" if (memory / "memory.events").exists() else "memory.oom_control"
            found |= {"memory.events": memory / events, "memory.stat": memory / "memory.stat"}
        if pids := self.folders.get("pids"):
            found["pids.events"] = pids / "pids.events"
        return found

    def ran_out_of_memory(self) -> bool:
        with suppress(OSError):
            events = self.counters().get("memory.events")
            return bool(events and re.search(r"^oom_kill [1-9]", events.read_text(), re.M))
        return False

    def remove(self) -> None:
        for folder in self.folders.values():
            with suppress(OSError):  # one that is still emptying is swept later
                folder.rmdir()


T = TypeVar("T")


class Architecture(NamedTuple):
    audit: int
    socket: int  # refused for AF_VSOCK, which reaches a virtual machine's host from any network namespace
    # add_key, request_key and keyctl reach the caller's keyrings. io_uring_setup is a way round this filter.
    refused: tuple[int, ...]


ARCHITECTURES = {
    "x86_64": Architecture(0xC000003E, 41, (248, 249, 250, 425)),
    "aarch64": Architecture(0xC00000B7, 198, (217, 218, 219, 425)),
}
LOAD, IF_EQUAL, IF_AT_LEAST, RETURN = 0x20, 0x15, 0x35, 0x06  # classic BPF
NUMBER, AUDIT, FIRST_ARGUMENT = 0, 4, 16  # offsets in struct seccomp_data
ALLOW, REFUSE = 0x7FFF0000, 0x50000 | errno.EPERM
X32_CALLS = 0x40000000
PR_SET_SECCOMP, SECCOMP_MODE_FILTER, PR_SET_NO_NEW_PRIVS = 22, 2, 38


def architecture() -> Architecture:
    machine = os.uname().machine
    if machine not in ARCHITECTURES:
        raise SandboxUnavailable(f"The bubblewrap sandbox does not run on {machine}. Use a Docker engine.")
    return ARCHITECTURES[machine]


def spawn_with_seccomp(spawn: Callable[[], T]) -> T:
    """Start a process that is refused the system calls which namespaces do not confine.

    A seccomp filter applies to one thread and its children, so a short-lived thread sets it and starts the process.
    bwrap's --seccomp would miss the commands that enter the sandbox later.
    """

    def in_thread() -> T:
        program = _bpf_program(architecture())
        instructions = ctypes.create_string_buffer(program)
        header = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
        prctl = ctypes.CDLL(None, use_errno=True).prctl
        prctl.argtypes = [ctypes.c_int, ctypes.c_ulong, ctypes.c_char_p, ctypes.c_ulong, ctypes.c_ulong]
        if prctl(PR_SET_NO_NEW_PRIVS, 1, None, 0, 0) or prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, header, 0, 0):
            raise OSError(ctypes.get_errno(), "the kernel refused a seccomp filter")
        return spawn()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(in_thread).result()


def _bpf_program(calls: Architecture) -> bytes:
    refuse, allow = (RETURN, 0, 0, REFUSE), (RETURN, 0, 0, ALLOW)
    # Each test says how many instructions to skip if it holds, and how many if not.
    steps = [(LOAD, 0, 0, AUDIT), (IF_EQUAL, 1, 0, calls.audit), refuse]
    steps += [(LOAD, 0, 0, NUMBER), (IF_AT_LEAST, 0, 1, X32_CALLS), refuse]
    for number in calls.refused:
        steps += [(IF_EQUAL, 0, 1, number), refuse]
    steps += [(IF_EQUAL, 1, 0, calls.socket), allow]
    steps += [(LOAD, 0, 0, FIRST_ARGUMENT), (IF_EQUAL, 0, 1, socket.AF_VSOCK), refuse, allow]
    return b"".join(struct.pack("HBBI", *step) for step in steps)


NS_GET_USERNS = 0xB701  # ioctl_ns(2)
NAMESPACES = ("--mount", "--net", "--pid", "--ipc", "--uts", "--root", "--wd")
# Kills process 1, and so the sandbox, when its owner's end of stdin closes. bwrap's --die-with-parent would
# fire when the starting thread ends, and cannot signal a process that has changed its user.
WATCHDOG = 'read -r _; kill -9 "$0"'


PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
PACKAGES = {"bwrap": "bubblewrap", "tar": "tar"} | dict.fromkeys(
    ("nsenter", "prlimit", "setpriv", "setsid", "unshare"), "util-linux"
)


def find_program(name: str) -> str:
    """Only bwrap may come from the caller's PATH. The others run inside the sandbox, which cannot see it."""
    found = shutil.which(name, path=None if name == "bwrap" else PATH)
    if found is None:
        package = PACKAGES.get(name, "coreutils")
        raise SandboxUnavailable(f"There is no {name}. Install it, on Debian with `sudo apt-get install {package}`.")
    return found


def _spawn(command: Sequence[str], cgroup: Cgroup, **files: Any) -> subprocess.Popen[bytes]:
    join = "".join(f"echo 0 >{shlex.quote(str(file))} && " for file in cgroup.join_files())
    words = ["/bin/sh", "-c", f'{join}exec "$@"', "sh", *command]
    options = {"env": {"PATH": PATH}, "cwd": "/", "start_new_session": True, **files}
    return spawn_with_seccomp(lambda: subprocess.Popen(words, **options))


def _exit_code(process: subprocess.Popen[bytes]) -> int:
    try:
        status = process.wait(2)
    except subprocess.TimeoutExpired:
        raise SandboxError("The connection to a command was cut.") from None
    return 128 - status if status < 0 else status


class _ChildTerminal:
    """Implements `api.Terminal`. It is a new terminal, since a command could type into one that it shared with us."""

    def __init__(self, outer: int, process: subprocess.Popen[bytes]) -> None:
        self._outer, self._process = outer, process

    def output(self) -> Iterator[bytes]:
        last_reads = 32  # a process that the command leaves behind may hold the terminal open, and go on writing
        with suppress(OSError):  # nothing holds it open any more
            while last_reads:
                last_reads -= self._process.poll() is not None
                if select.select([self._outer], [], [], 0.01 if last_reads < 32 else 0.2)[0]:
                    yield os.read(self._outer, 1 << 16)

    def send(self, keys: bytes) -> None:
        with suppress(OSError):
            while keys:
                keys = keys[os.write(self._outer, keys) :]

    def resize(self, rows: int, columns: int) -> None:
        termios.tcsetwinsize(self._outer, (rows, columns))

    def exit_code(self) -> int:
        return _exit_code(self._process)


class ChildShell(Shell):
    """A supervisor that is our own child. Its log is a pipe, so that commands can open /dev/stdout."""

    def __init__(self, command: Sequence[str], cgroup: Cgroup, pass_fds: Sequence[int] = ()) -> None:
        ours, theirs = socket.socketpair()
        super().__init__(ours)
        reader, writer = os.pipe()
        self._log = os.fdopen(reader, "rb", buffering=0)
        self._log_tail = b""
        with theirs, os.fdopen(writer, "wb") as log:
            if os.geteuid() == 0:
                os.fchown(writer, UID, UID)
            self.process = _spawn(command, cgroup, stdin=theirs, stdout=theirs, stderr=log, pass_fds=pass_fds)
        self._poll = select.poll()
        for channel in (ours, self._log):
            self._poll.register(channel, select.POLLIN)

    def last_output(self) -> bytes:
        """The end of the log of a shell that has exited, which says why it did."""
        self._deadline = time.monotonic() + 1
        with suppress(SandboxError):
            while True:
                self._receive()
        return self._log_tail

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
                    self._log_tail = (self._log_tail + data)[-1000:]
                    return LOG, data
            if ready or self.process.poll() is not None:
                raise StreamEnded("The sandbox has gone.")
        raise ShellTimeout("The sandbox did not answer in time.")


class BubblewrapContainer(Container[ChildShell]):
    def __init__(self, cgroup: Cgroup, drop_privileges: Sequence[str]) -> None:
        """`drop_privileges` gives up every privilege, and ends in `env`, which runs what follows."""
        super().__init__(shielded=True)
        self._cgroup, self._drop_privileges = cgroup, drop_privileges
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._pid = 0
        self._opened = ExitStack()

    def launch(self, options: Sequence[str], fds: Sequence[int], setup: str, first_request: str) -> None:
        """`setup` runs as the sandbox's root, before any code of the repository's."""
        reader, writer = os.pipe()
        with os.fdopen(reader, "rb") as info:
            with os.fdopen(writer, "wb"):
                script = ["/bin/sh", "-ec", f'{setup}\nexec "$@"', "sh", *self._drop_privileges, *self._supervisor]
                command = [find_program("bwrap"), "--info-fd", str(writer), *options, *script]
                self._shells.append(ChildShell(command, self._cgroup, [*fds, writer]))
            self._pid = json.loads(info.read() or "{}").get("child-pid", 0)
        if self._pid:
            watchdog = ["/bin/sh", "-c", WATCHDOG, str(self._pid)]
            self._watchdog = subprocess.Popen(
                watchdog, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, env={}, start_new_session=True
            )
        try:
            self.shell.start()
            status, output = self.shell.call(first_request, BULK_TIMEOUT)
        except StreamEnded:
            status, output = 1, self.shell.last_output()
        if status:
            raise SandboxError(f"The sandbox could not be set up: {output.decode(errors='replace').strip()}")

    def _exec(self, command: Sequence[str], env: dict[str, str]) -> tuple[Shell, str]:
        try:
            shell = ChildShell(self._entering([*map("=".join, env.items()), *command]), self._cgroup)
        except OSError as error:
            raise SandboxError(f"A command could not be started: {error}") from error
        self._shells.append(shell)
        return shell, str(self._shells.index(shell))

    def exit_code(self, exec_id: str) -> int:
        return _exit_code(self._shells[int(exec_id)].process)

    @contextmanager
    def terminal(self, script: str, rows: int, columns: int) -> Iterator[Terminal]:
        outer, inner = os.openpty()
        self._opened.callback(os.close, outer)
        with os.fdopen(inner, "wb") as tty:
            termios.tcsetwinsize(outer, (rows, columns))
            if os.geteuid() == 0:
                os.fchown(inner, UID, UID)
            command = self._entering(["/bin/sh", "-c", script], "--ctty")
            process = _spawn(command, self._cgroup, stdin=tty, stdout=tty, stderr=tty)
        self._opened.callback(process.wait)  # it ends with the sandbox
        yield _ChildTerminal(outer, process)

    def died_of_memory(self) -> bool:
        return not self._killed and self._cgroup.ran_out_of_memory()

    def _kill(self) -> None:
        if self._lives():
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)

    def remove(self) -> None:
        self.kill()
        if self._watchdog:
            with self._watchdog:
                self._watchdog.kill()
        for shell in reversed(self._shells):
            with suppress(subprocess.TimeoutExpired):
                shell.process.wait(2)  # bwrap ends once every process inside has
            shell.close()
        self._opened.close()
        self._cgroup.remove()

    def _entering(self, command: Sequence[str], *setsid_options: str) -> list[str]:
        """The words that run a command inside, in a session of its own. It may start with variables, as for `env`."""
        if self._killed or not self._lives():
            raise StreamEnded("The sandbox has gone.")
        enter = ["nsenter", f"--target={self._pid}", *self._user_namespace(), *NAMESPACES, "setsid", *setsid_options]
        return [*enter, *self._drop_privileges, *command]

    def _user_namespace(self) -> list[str]:
        """Options for nsenter to enter the user namespace that owns the other namespaces. Process 1 is in its child."""
        if os.geteuid() == 0:
            return []
        with Path(f"/proc/{self._pid}/ns/mnt").open("rb") as mounts:
            owner = fcntl.ioctl(mounts, NS_GET_USERNS)
        self._opened.callback(os.close, owner)
        return [f"--user=/proc/{os.getpid()}/fd/{owner}", "--preserve-credentials"]

    def _lives(self) -> bool:
        """bwrap exits when process 1 does. After that, another process may have been given its pid."""
        return self._pid != 0 and self.shell.process.poll() is None
