"""Running commands in a sandbox, and telling how each one ended."""

import posixpath
import shlex
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from patchkiln_sandbox.api import ROOT, Command, Outcome, SandboxError
from patchkiln_sandbox.output import Output
from patchkiln_sandbox.supervised.enclosure import Enclosure
from patchkiln_sandbox.supervised.shell import Silence, StreamEnded

KILLED = 137
KILL_GRACE = 1.0  # seconds for the watcher to act on a time-out
KILL_PATIENCE = 10.0  # and for a kill from outside to work
FOREVER = 1e8

# When memory runs out, the kernel is to pick a command and not the supervisor.
VOLUNTEER = "{ echo 1000 >/proc/self/oom_score_adj; } 2>/dev/null; "


def launch_script(command: Command, env: Mapping[str, str]) -> str:
    """It travels on stdin, so no value reaches the engine's records."""
    env = {**env, **command.env}
    steps = [f"cd {shlex.quote(posixpath.join(ROOT, command.cwd))}"]
    steps += [f"export {shlex.quote(f'{name}={value}')}" for name, value in env.items()]
    if command.path:
        steps.append(f'export PATH={shlex.quote(":".join(command.path))}:"$PATH"')
    steps.append(f"exec /bin/sh -c {shlex.quote(VOLUNTEER + command.script)}")
    script = " && ".join(steps)
    return "echo 'A command or its environment holds a NUL character.'; exit 126" if "\0" in script else script


class Running(NamedTuple):
    wait: Callable[[float], int]  # for so many seconds, and then raises Silence
    stop: Callable[[], None]  # kills every process, unless a command has seen to it that this fails


class Runner:
    """The first command of a run goes to process 1. Each other one costs an exec, which keeps its log apart."""

    def __init__(self, enclosure: Enclosure[Any], env: Mapping[str, str], output_bytes: int) -> None:
        self._enclosure = enclosure
        self._env = env
        self._output_bytes = output_bytes
        self._oom_kills = 0
        self._timed_out = False

    def run(self, commands: Sequence[Command]) -> list[Outcome]:
        began = time.monotonic()
        outputs = [Output(self._output_bytes, command.on_output) for command in commands]
        try:
            outcomes = self._run_all(commands, outputs) if commands else []
            return outcomes if all(outcome.ok for outcome in outcomes) else self._blame_memory(outcomes)
        except SandboxError:
            if self._oom_kills or not self._enclosure.died_of_memory():
                raise
            return [Outcome("out_of_memory", None, output.text(), _ms_since(began)) for output in outputs]

    def start(self, command: Command) -> Callable[[], str]:
        output = Output(self._output_bytes, command.on_output)
        running = self._launch(command, output, first=False)

        def drain() -> None:
            with suppress(SandboxError):
                running.wait(FOREVER)

        threading.Thread(target=drain, name="sandbox-service", daemon=True).start()
        return output.text

    def _run_all(self, commands: Sequence[Command], outputs: list[Output]) -> list[Outcome]:
        self._timed_out = False
        shell = self._enclosure.shell
        split = 1 if self._enclosure.shielded else 0
        with ThreadPoolExecutor(len(commands)) as threads:
            try:
                others = threads.map(partial(self._run_one, first=False), commands[split:], outputs[split:])
                outcomes = [self._run_one(commands[0], outputs[0], first=True)] if split else []
                if commands[split:]:
                    with shell.reaping():
                        outcomes += others
            except BaseException:
                self._enclosure.hang_up()
                raise
        if self._timed_out:
            shell.call("kill -9 -1")
        return outcomes

    def _run_one(self, command: Command, output: Output, *, first: bool) -> Outcome:
        running = self._launch(command, output, first=first)
        began = time.monotonic()
        try:
            status = running.wait(command.timeout)
        except Silence:
            self._timed_out = True
            running.stop()
            try:
                running.wait(KILL_GRACE)
            except Silence:
                self._kill_from_outside()
                running.wait(KILL_PATIENCE)
            return Outcome("timed_out", None, output.text(), _ms_since(began))
        if self._timed_out and status == KILLED:
            return Outcome("aborted", None, output.text(), _ms_since(began))
        return Outcome("exited", status, output.text(), _ms_since(began))

    def _launch(self, command: Command, output: Output, *, first: bool) -> Running:
        enclosure, script = self._enclosure, launch_script(command, self._env)
        if first:
            return Running(enclosure.shell.launch(script, output.add), enclosure.shell.time_out)
        if not enclosure.shielded:
            shell, exec_id = enclosure.execute(script)

            def wait_for_exit(seconds: float) -> int:
                shell.follow(output.add, seconds)
                if (status := enclosure.exit_code(exec_id)) is None:
                    raise StreamEnded("The connection to a command was cut.")
                return status

            return Running(wait_for_exit, self._kill_from_outside)

        shell, exec_id = enclosure.another_shell()
        wait = shell.launch(script, output.add)

        def wait_for_shell(seconds: float) -> int:
            try:
                status = wait(seconds)
            except StreamEnded:
                if killed := enclosure.exit_code(exec_id):
                    return killed
                raise
            shell.hang_up()
            return status

        return Running(wait_for_shell, shell.time_out)

    def _kill_from_outside(self) -> None:
        self._enclosure.another_shell()[0].send("kill -9 -1; exit\n")

    def _blame_memory(self, outcomes: list[Outcome]) -> list[Outcome]:
        """The kernel counts kills for the whole sandbox, so prefer the commands that were themselves killed."""
        before, self._oom_kills = self._oom_kills, int(self._enclosure.shell.call("oom_kills")[1] or 0)
        if self._oom_kills == before:
            return outcomes
        failed = [outcome for outcome in outcomes if outcome.exit_code]
        victims = [outcome for outcome in failed if outcome.exit_code == KILLED] or failed
        return [Outcome("out_of_memory", None, o.log, o.duration_ms) if o in victims else o for o in outcomes]


def _ms_since(began: float) -> int:
    return round((time.monotonic() - began) * 1000)
