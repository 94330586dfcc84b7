"""Naming the limit that a command ran into, with the key that sets it."""

from pydantic import ByteSize

from patchkiln.config.policy import LimitsConfig
from patchkiln_sandbox.api import Outcome

_WORTH_TELLING = 0.05  # the share of the memory that files must take


def describe_limit(outcome: Outcome, limits: LimitsConfig, timeout: float | None = None, key: str = "") -> str | None:
    """A sentence or two, if the command ran into a limit. `timeout` is its own, which `key` sets."""
    sentences = []
    if outcome.ending == "timed_out":
        seconds, key = (timeout, key) if timeout and timeout < limits.timeout else (limits.timeout, "limits.timeout")
        sentences.append(f"The limit on its time is {seconds:g} s ({key}).")
    match outcome.exhausted:
        case "memory":
            sentences.append(f"The limit on the sandbox's memory is {_size(limits.memory)} (limits.memory).")
            if outcome.file_bytes > _WORTH_TELLING * limits.memory:
                sentences.append(
                    f"Files that were written, such as build output, took {_size(outcome.file_bytes)} of it."
                )
            elif not outcome.file_bytes:
                sentences.append("Files that are written, such as build output, count towards it.")
        case "disk":
            sentences.append(
                f"A write failed for lack of room. Each folder may hold {_size(limits.disk)} (limits.disk)."
            )
        case "processes":
            sentences.append(
                f"The sandbox reached its limit of {limits.processes} processes and threads (limits.processes)."
            )
    return " ".join(sentences) or None


def _size(number: int) -> str:
    return ByteSize(number).human_readable(separator=" ").replace(".0 ", " ")
