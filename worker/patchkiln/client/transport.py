"""How a client reaches the queue: straight to Redis, or through the HTTP API.

Over HTTP an exception travels as a `Problem` (RFC 9457), so that both transports raise the same ones.
"""

import os
from typing import Protocol, Self

from patchkiln import errors
from patchkiln.jobs.query import JobQuery
from patchkiln.jobs.request import JobRequest, PublishOptions
from patchkiln.results import Approval, DraftInfo, Event, JobResult, ListedJob, Model, WorkerStatus

MEDIA_TYPE = "application/problem+json"
_TYPE_PREFIX = "urn:patchkiln:error:"
_STATUSES: dict[type[errors.PatchkilnError], int] = {
    errors.BadRequest: 400,
    errors.NotAllowed: 403,
    errors.UnknownRepository: 404,
    errors.UnknownJob: 404,
    errors.UnknownDraft: 404,
    errors.KeyReused: 409,
    errors.StaleDraft: 409,
    errors.WrongState: 409,
    errors.RequestTooLarge: 413,
    errors.QueueFull: 429,
    errors.Fault: 503,
    errors.StillOpen: 504,
}
_KINDS = {_TYPE_PREFIX + kind.__name__: kind for kind in _STATUSES}


class Transport(Protocol):
    def submit(self, request: JobRequest) -> str:
        """Record the job, and give its id."""

    def look(self, job_id: str) -> JobResult:
        """The job as it is now. This and `draft` take a short id too."""

    def wait(self, job_id: str, wait: float) -> JobResult:
        """The job as soon as it is final, or as it is after `wait` seconds."""

    async def wait_async(self, job_id: str, wait: float) -> JobResult: ...

    def events(self, job_id: str, after: str, wait: float) -> list[Event]:
        """The next events after the one with that id ("0": from the start). Waits up to `wait` seconds for one."""

    async def events_async(self, job_id: str, after: str, wait: float) -> list[Event]: ...

    def cancel(self, job_id: str) -> None: ...

    def decide(self, job_id: str, decision: Approval) -> None: ...

    def retry(self, job_id: str) -> str: ...

    def publish(self, job_id: str, options: PublishOptions) -> str:
        """Start the job that publishes that one's candidate, and give its id."""

    def jobs(self, query: JobQuery) -> list[ListedJob]: ...

    def workers(self) -> list[WorkerStatus]: ...

    def draft(self, draft_id: str) -> DraftInfo: ...

    def close(self) -> None: ...

    async def close_async(self) -> None: ...


def connect(url: str | None, token: str | None) -> Transport:
    url = url or os.environ.get("PATCHKILN_URL") or os.environ.get("PATCHKILN_REDIS_URL") or "redis://localhost:6379/0"
    if url.lower().startswith(("http://", "https://")):
        from patchkiln.client.http import HttpTransport

        return HttpTransport(url, token or os.environ.get("PATCHKILN_TOKEN"))
    from patchkiln.queue.transport import RedisTransport

    return RedisTransport(url)


class Problem(Model):
    type: str
    title: str
    status: int
    detail: str
    retry_after: float | None = None  # seconds

    @classmethod
    def of(cls, error: errors.PatchkilnError, status: int | None = None) -> Self:
        kind = next((kind for kind in type(error).__mro__ if kind in _STATUSES), errors.Fault)
        return cls(
            type=_TYPE_PREFIX + kind.__name__,
            title=kind.__name__,
            status=status or _STATUSES[kind],
            detail=str(error).encode(errors="backslashreplace").decode(),
            retry_after=error.retry_after if isinstance(error, errors.QueueFull) else None,
        )

    def error(self) -> errors.PatchkilnError:
        if self.retry_after is not None:
            return errors.QueueFull(self.detail, self.retry_after)
        return _KINDS.get(self.type, errors.BadRequest if self.status < 500 else errors.Fault)(self.detail)
