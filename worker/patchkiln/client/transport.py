"""How a client reaches the queue: straight to Redis, or through the HTTP API."""

import os
from typing import Protocol

from patchkiln.jobs.request import JobRequest
from patchkiln.results import Approval, DraftInfo, Event, JobResult, Status


class Transport(Protocol):
    def submit(self, request: JobRequest) -> str:
        """Record the job, and give its id."""

    def look(self, job_id: str) -> JobResult:
        """The job as it is now."""

    def wait(self, job_id: str, wait: float) -> JobResult:
        """The job as soon as it is final, or as it is after `wait` seconds."""

    async def wait_async(self, job_id: str, wait: float) -> JobResult: ...

    def events(self, job_id: str, after: str, wait: float) -> list[Event]:
        """The next events after the one with that id ("0": from the start). Waits up to `wait` seconds for one."""

    async def events_async(self, job_id: str, after: str, wait: float) -> list[Event]: ...

    def cancel(self, job_id: str) -> None: ...

    def decide(self, job_id: str, decision: Approval) -> None: ...

    def retry(self, job_id: str) -> str: ...

    def jobs(self, repo: str | None, status: Status | None, limit: int, before: float | None) -> list[JobResult]: ...

    def draft(self, draft_id: str) -> DraftInfo: ...

    def close(self) -> None: ...

    async def close_async(self) -> None: ...


def connect(url: str | None, token: str | None) -> Transport:
    url = url or os.environ.get("PATCHKILN_URL") or os.environ.get("PATCHKILN_REDIS_URL") or "redis://localhost:6379/0"
    if url.lower().startswith(("http://", "https://")):
        from patchkiln.client.http import HttpTransport

        return HttpTransport(url, token or os.environ.get("PATCHKILN_TOKEN"))
    from patchkiln.queue.desk import Desk

    return Desk(url)
