"""Running commands in a container, and telling how each one ended."""

import posixpath
import shlex
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Literal

from patchkiln_sandbox.api import ROOT, Command, Outcome, SandboxError
from patchkiln_sandbox.docker.container import Container
from patchkiln_sandbox.docker.shell import Silence, StreamEnded, quote
from patchkiln_sandbox.output import Output

KILLED = 137
KILL_GRACE = 1.0  # seconds for the watcher to act on a time-out
KILL_PATIENCE = 10.0  # and for a kill from outside to work
FOREVER = 1e8

# When memory runs out, the kernel is to pick a command and not the supervisor.
VOLUNTEER = "{ echo 1000 >/proc/self/oom_score_adj; } 2>/dev/null; "


def launch_script(command: Command, env: Mapping[str, str]) -> str:
    """It travels on stdin, so no value reaches the container's configuration."""
    env = {**env, **command.env}
    steps = [f"cd {shlex.quote(posixpath.join(ROOT, command.cwd))}"]
    steps += [f"export {shlex.quote(f'{name}={value}')}" for name, value in env.items()]
    if command.path:
        steps.append(f'export PATH={shlex.quote(":".join(command.path))}:"$PATH"')
    steps.append(f"exec /bin/sh -c {quote([VOLUNTEER + command.script])}")
    script = " && ".join(steps)
    return "echo 'A command or its environment holds a NUL character.'; exit 126" if "\0" in script else script


class Runner:
    """The first command of a run goes to process 1. Each other one costs an exec, which keeps its log apart."""

    def __init__(self, container: Container, env: Mapping[str, str], output_bytes: int) -> None:
        self._container = container
        self._env = env
        self._output_bytes = output_bytes
        self._oom_kills = 0
        self._timed_out = False

    def run(self, commands: Sequence[Command]) -> list[Outcome]:
        if not commands:
            return []
        self._timed_out = False
        shell = self._container.shell
        with ThreadPoolExecutor(len(commands)) as threads:
            try:
                others = [threads.submit(self._run_one, command, first=False) for command in commands[1:]]
                outcomes = [self._run_one(commands[0], first=True)]
                if others:
                    with shell.reaping():
                        outcomes += [other.result() for other in others]
            except BaseException:
                self._container.hang_up()
                raise
        if self._timed_out:
            shell.call("kill -9 -1")
        return outcomes if all(outcome.ok for outcome in outcomes) else self._blame_memory(outcomes)

    def start(self, command: Command) -> Callable[[], str]:
        output = Output(self._output_bytes, command.on_output)
        wait = self._container.another_shell()[0].launch(launch_script(command, self._env), output.add)

        def drain() -> None:
            with suppress(SandboxError):
                wait(FOREVER)

        threading.Thread(target=drain, name="sandbox-service", daemon=True).start()
        return output.text

    def _run_one(self, command: Command, *, first: bool) -> Outcome:
        shell, exec_id = (self._container.shell, None) if first else self._container.another_shell()
        output = Output(self._output_bytes, command.on_output)
        began = time.monotonic()
        ending: Literal["exited", "timed_out", "out_of_memory", "aborted"] = "exited"
        try:
            wait = shell.launch(launch_script(command, self._env), output.add)
            try:
                status: int | None = wait(command.timeout)
            except Silence:
                ending, self._timed_out = "timed_out", True
                shell.send("\n")
                try:
                    wait(KILL_GRACE)
                except Silence:
                    self._container.another_shell()[0].send("kill -9 -1; exit\n")
                    wait(KILL_PATIENCE)
        except StreamEnded:
            if exec_id is None:
                if not self._container.died_of_memory():
                    raise
                ending = "out_of_memory"
            elif not (status := self._container.exit_code(exec_id)):  # it was not killed, so the stream was cut
                raise
        if ending == "exited" and self._timed_out and status == KILLED:
            ending = "aborted"
        if exec_id:
            shell.hang_up()
        return Outcome(ending, status if ending == "exited" else None, output.text(), _ms_since(began))

    def _blame_memory(self, outcomes: list[Outcome]) -> list[Outcome]:
        """The kernel counts kills for the whole sandbox, so prefer the commands that were themselves killed."""
        if outcomes[0].ending == "out_of_memory":
            return outcomes
        before, self._oom_kills = self._oom_kills, int(self._container.shell.call("oom_kills")[1] or 0)
        if self._oom_kills == before:
            return outcomes
        failed = [outcome for outcome in outcomes if outcome.exit_code]
        victims = [outcome for outcome in failed if outcome.exit_code == KILLED] or failed
        return [Outcome("out_of_memory", None, o.log, o.duration_ms) if o in victims else o for o in outcomes]


def _ms_since(began: float) -> int:
    return round((time.monotonic() - began) * 1000)
