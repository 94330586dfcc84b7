"""Telling which of the sandbox's limits a failed command ran into."""

import re
import signal
from dataclasses import replace
from typing import NamedTuple

from patchkiln_sandbox.api import Outcome, Resource
from patchkiln_sandbox.supervised.shell import Shell

KILLED = 128 + signal.SIGKILL
FILE_TOO_LARGE = 128 + signal.SIGXFSZ

# The kernel does not count the writes that a full folder refuses, and a tool often removes its files as it fails. Nor
# does it count for memory and processes where they are limited by rlimits. So there the log has to tell.
_DISK_FULL = ("No space left on device", "File size limit exceeded", "File too large", "disk is full")
_NO_PROCESS = re.compile(r"[Cc]an(not|'t) fork|fork: retry|can't start new thread|failed to create new OS thread")
_NO_MEMORY = ("MemoryError", "Cannot allocate memory", "memory allocation of", "std::bad_alloc")


class Usage(NamedTuple):
    """The counters of the sandbox's cgroup. None stands for one that it lacks."""

    oom_kill: int | None = None
    refused_forks: int | None = None
    shmem: int = 0  # bytes of files; read only once a process has been killed


def read_usage(shell: Shell) -> Usage:
    words = shell.call("usage")[1].decode().split()
    return Usage(**{name: int(count) for name, count in zip(words[::2], words[1::2], strict=True)})


def with_memory(outcomes: list[Outcome], before: Usage, now: Usage) -> list[Outcome]:
    """Mark failed commands as out of memory if the kernel has killed a process since `before`.

    The kernel counts for the whole sandbox. So blame the commands that were killed, or else all that failed.
    """
    if (now.oom_kill or 0) == (before.oom_kill or 0):
        return outcomes
    failed = [outcome for outcome in outcomes if outcome.exit_code]
    victims = [outcome for outcome in failed if outcome.exit_code == KILLED] or failed
    return [out_of_memory(one.log, one.duration_ms, now.shmem) if one in victims else one for one in outcomes]


def out_of_memory(log: str, duration_ms: int, file_bytes: int = 0) -> Outcome:
    return Outcome("out_of_memory", None, log, duration_ms, "memory", file_bytes)


def with_other_limits(outcome: Outcome, before: Usage, now: Usage) -> Outcome:
    """These limits only refuse a request, so the command's ending stands. It may also hang for want of a process."""
    if outcome.ok or outcome.ending in ("out_of_memory", "aborted"):
        return outcome
    return replace(outcome, exhausted=_exhausted(outcome, before, now))


def _exhausted(outcome: Outcome, before: Usage, now: Usage) -> Resource | None:
    log = outcome.log
    if _NO_PROCESS.search(log) if now.refused_forks is None else now.refused_forks > (before.refused_forks or 0):
        return "processes"
    if outcome.exit_code == FILE_TOO_LARGE or any(words in log for words in _DISK_FULL):
        return "disk"
    if now.oom_kill is None and any(words in log for words in _NO_MEMORY):
        return "memory"
    return None
