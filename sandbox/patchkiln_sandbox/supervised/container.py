"""The container that a backend provides for one sandbox, and running commands in it."""

import posixpath
import shlex
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, partial
from queue import Empty, SimpleQueue
from typing import Any, Generic, NamedTuple, TypeVar

from patchkiln_sandbox.api import ROOT, Command, Outcome, SandboxError, Terminal
from patchkiln_sandbox.output import Output
from patchkiln_sandbox.supervised.files import ShellReader
from patchkiln_sandbox.supervised.limits import KILLED, Usage, out_of_memory, read_usage, with_memory, with_other_limits
from patchkiln_sandbox.supervised.shell import TOOLS, Shell, ShellTimeout, StreamEnded

# Runs a script with no supervisor. It waits for a line on stdin first, because Docker's client drops any output that
# arrives together with the engine's HTTP response.
DIRECT = ["/bin/sh", "-c", 'read -r _ && exec </dev/null >&2 && eval "unset PATCHKILN_LAUNCH; $PATCHKILN_LAUNCH"']

ShellT = TypeVar("ShellT", bound=Shell)


class Container(ABC, Generic[ShellT]):
    """Isolated processes, of which the first is the supervisor."""

    def __init__(self, *, shielded: bool) -> None:
        """`shielded` says that the kernel hides an execute-only program's descriptors and memory from other processes.

        Commands then cannot forge a supervisor's replies, so they can run as its children. Otherwise each is started
        with `execute`, and its status comes from the backend.
        """
        self.shielded = shielded
        self._supervisor = [f"{TOOLS}/bin/sh" if shielded else "/bin/sh", "-s"]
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
        """Close the connections. The supervisor then ends, and so does every other process."""
        for shell in self._shells:
            shell.hang_up()

    def kill(self) -> None:
        """Kill it from outside too, since a command may have killed the process that watches for a hang-up."""
        self._killed = True
        self.hang_up()
        self._kill()

    @abstractmethod
    def exit_code(self, exec_id: str) -> int | None:
        """None while it runs."""

    @abstractmethod
    def terminal(self, script: str, rows: int, columns: int) -> AbstractContextManager[Terminal]:
        """Run a script with no supervisor, on a terminal of its own."""

    @abstractmethod
    def died_of_memory(self) -> bool: ...

    @abstractmethod
    def _exec(self, command: Sequence[str], env: dict[str, str]) -> tuple[Shell, str]:
        """Start a further process inside, and add its stream to `_shells`."""

    @abstractmethod
    def _kill(self) -> None: ...


KILL_GRACE = 1.0  # seconds for the supervisor's watcher to act on a time-out
KILL_TIMEOUT = 10.0  # seconds for a kill from outside to work
FOREVER = 1e8

# When memory runs out, the kernel is to pick a command and not the supervisor.
PREFER_FOR_OOM_KILL = "{ echo 1000 >/proc/self/oom_score_adj; } 2>/dev/null; "


def launch_script(command: Command, env: Mapping[str, str]) -> str:
    """The shell line that starts a command. It sets the variables itself, so `docker inspect` shows no secret."""
    env = {**env, **command.env}
    steps = [f"cd {shlex.quote(posixpath.join(ROOT, command.cwd))}"]
    steps += [f"export {shlex.quote(f'{name}={value}')}" for name, value in env.items()]
    if command.path:
        steps.append(f'export PATH={shlex.quote(":".join(command.path))}:"$PATH"')
    steps.append(f"exec /bin/sh -c {shlex.quote(PREFER_FOR_OOM_KILL + command.script)}")
    script = " && ".join(steps)
    return "echo 'A command or its environment holds a NUL character.'; exit 126" if "\0" in script else script


class RunningCommand(NamedTuple):
    wait: Callable[[float], int]  # returns the status, or raises ShellTimeout after so many seconds
    stop: Callable[[], None]  # kills every process, though a command can make this fail
    idle_shell: Callable[[], Shell]  # once the command has ended, one that nothing else uses
    finish: Callable[[], None] = lambda: None


class CommandRunner:
    """Runs commands side by side. Process 1 runs the first. Each other one is an exec, so that it has its own log."""

    def __init__(self, container: Container[Any], env: Mapping[str, str], output_bytes: int) -> None:
        self._container = container
        self._env = env
        self._output_bytes = output_bytes
        self._usage = Usage()  # as of the last command that failed
        self._timed_out = False
        self._ready: SimpleQueue[tuple[Shell, str]] = SimpleQueue()

    def get_ready(self, side_by_side: int) -> None:
        """Start the shells now that so many commands will need. The engine takes a while to start each."""
        for _ in range(side_by_side - 1 if self._container.shielded else 0):
            self._ready.put(self._container.another_shell())

    def run(self, commands: Sequence[Command]) -> list[Outcome]:
        began = time.monotonic()
        outputs = [Output(self._output_bytes, command.on_output, command.messages) for command in commands]
        try:
            outcomes = self._run_all(commands, outputs) if commands else []
            return outcomes if all(outcome.ok for outcome in outcomes) else self._blame_limits(outcomes)
        except SandboxError:
            if self._usage.oom_kill or not self._container.died_of_memory():
                raise
            return [out_of_memory(output.text(), _ms_since(began)) for output in outputs]

    def start(self, command: Command) -> Callable[[], str]:
        output = Output(self._output_bytes, command.on_output, command.messages)
        running = self._launch(command, output, first=False)

        def drain() -> None:
            with suppress(SandboxError):
                running.wait(FOREVER)
                running.finish()

        threading.Thread(target=drain, name="sandbox-service", daemon=True).start()
        return output.text

    @contextmanager
    def terminal(self, command: Command, rows: int, columns: int) -> Iterator[Terminal]:
        container, script = self._container, launch_script(command, self._env)
        with container.shell.reaping(), container.terminal(script, rows, columns) as terminal:
            yield terminal

    def _run_all(self, commands: Sequence[Command], outputs: list[Output]) -> list[Outcome]:
        self._timed_out = False
        shell = self._container.shell
        split = 1 if self._container.shielded else 0
        with ThreadPoolExecutor(len(commands)) as threads:
            try:
                others = threads.map(partial(self._run_one, first=False), commands[split:], outputs[split:])
                outcomes = [self._run_one(commands[0], outputs[0], first=True)] if split else []
                if commands[split:]:
                    with shell.reaping():
                        outcomes += others
            except BaseException:
                self._container.hang_up()
                raise
        if self._timed_out:
            shell.call("kill -9 -1")
        return outcomes

    def _run_one(self, command: Command, output: Output, *, first: bool) -> Outcome:
        running = self._launch(command, output, first=first)
        outcome = self._wait(command, running, output)
        if command.on_exit and outcome.ending == "exited":
            with suppress(StreamEnded):  # a command beside it has killed the shell
                if not outcome.ok:  # the caller may end the sandbox for this, and never see the last word
                    outcome = with_other_limits(outcome, self._usage, read_usage(running.idle_shell()))
                command.on_exit(outcome, ShellReader(running.idle_shell))
        running.finish()
        return outcome

    def _wait(self, command: Command, running: RunningCommand, output: Output) -> Outcome:
        began = time.monotonic()
        try:
            status = running.wait(command.timeout)
        except ShellTimeout:
            self._timed_out = True
            running.stop()
            try:
                running.wait(KILL_GRACE)
            except ShellTimeout:
                self._kill_from_outside()
                running.wait(KILL_TIMEOUT)
            return Outcome("timed_out", None, output.text(), _ms_since(began))
        if self._timed_out and status == KILLED:
            return Outcome("aborted", None, output.text(), _ms_since(began))
        return Outcome("exited", status, output.text(), _ms_since(began))

    def _launch(self, command: Command, output: Output, *, first: bool) -> RunningCommand:
        container, script = self._container, launch_script(command, self._env)
        if first:
            main = container.shell
            return RunningCommand(main.launch(script, output.add), main.time_out, lambda: main)
        if not container.shielded:
            shell, exec_id = container.execute(script)

            def wait_for_exit(seconds: float) -> int:
                shell.follow(output.add, seconds)
                if (status := container.exit_code(exec_id)) is None:
                    raise StreamEnded("The connection to a command was cut.")
                return status

            return RunningCommand(wait_for_exit, self._kill_from_outside, cache(lambda: container.another_shell()[0]))

        shell, exec_id = self._another_shell()
        wait = shell.launch(script, output.add)

        def wait_for_shell(seconds: float) -> int:
            try:
                return wait(seconds)
            except StreamEnded:
                if killed := container.exit_code(exec_id):
                    return killed
                raise

        return RunningCommand(wait_for_shell, shell.time_out, lambda: shell, shell.hang_up)

    def _another_shell(self) -> tuple[Shell, str]:
        with suppress(Empty):
            while True:
                shell, exec_id = self._ready.get_nowait()
                if shell.answers():  # an earlier command may have killed it
                    return shell, exec_id
        return self._container.another_shell()

    def _kill_from_outside(self) -> None:
        self._container.another_shell()[0].send("kill -9 -1; exit\n")

    def _blame_limits(self, outcomes: list[Outcome]) -> list[Outcome]:
        before, now = self._usage, read_usage(self._container.shell)
        self._usage = now
        return [with_other_limits(outcome, before, now) for outcome in with_memory(outcomes, before, now)]


def _ms_since(began: float) -> int:
    return round((time.monotonic() - began) * 1000)
