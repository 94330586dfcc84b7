"""Every exception that Patchkiln raises on purpose. A rejected batch is a result, not an exception."""

from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from pydantic import ValidationError

Service = Literal["remote", "registry", "forge", "engine", "disk", "redis"]


class PatchkilnError(Exception):
    """The root of Patchkiln's exceptions."""


class BadRequest(PatchkilnError):
    """The request cannot be taken as it is. Sending it again will not help."""


class RequestTooLarge(BadRequest):
    """The request is past a stated limit."""


class UnknownRepository(BadRequest):
    """No worker serves a repository of that name."""


class UnknownJob(BadRequest):
    """There is no such job, or its result has expired."""


class UnknownDraft(BadRequest):
    """There is no such draft, or it has expired."""


class KeyReused(BadRequest):
    """The idempotency key already names a different request."""


class StaleDraft(BadRequest):
    """Another writer has moved the draft's head."""


class WrongState(BadRequest):
    """The job is not in a state that allows this."""


class NotAllowed(BadRequest):
    """The caller lacks the right to do this."""


class ConfigError(BadRequest):
    """The operator's file or a repository's policy is not valid."""


class QueueFull(PatchkilnError):
    """The queue is at its limit. Try again after `retry_after` seconds."""

    def __init__(self, message: str, retry_after: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class StillOpen(PatchkilnError, TimeoutError):
    """The job had no final result within the time given. It goes on."""


class Fault(PatchkilnError):
    """Something of ours failed: the engine, the network, Redis or the disk. The patch is not the cause."""

    def __init__(self, message: str, lasting: bool = False) -> None:
        super().__init__(message)
        self.lasting = lasting  # trying again cannot help until a person fixes something


class Unavailable(Fault):
    """An outage: something that jobs share is down or busy, so the same request may work later.

    `retry_after` is the wait that it asked for.
    """

    def __init__(self, message: str, retry_after: float = 0, *, service: Service = "forge") -> None:
        super().__init__(message)
        self.retry_after, self.service = retry_after, service


def explain(error: "ValidationError") -> str:
    """Name each bad field and its cause, without echoing the input, which may be huge or secret."""
    problems = []
    for problem in error.errors(include_url=False, include_input=False):
        field = ".".join(map(str, problem["loc"]))
        cause = "unknown key" if problem["type"] == "extra_forbidden" else problem["msg"].removeprefix("Value error, ")
        problems.append(f"{field}: {cause}" if field else cause)
    return "; ".join(problems)
