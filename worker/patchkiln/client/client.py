"""Submit batches, and open drafts."""

import os
from typing import Self, Unpack

from patchkiln.client.draft import STEP_TIMEOUT, Draft
from patchkiln.client.job import Job, SubmitOptions, raise_unless_ok
from patchkiln.client.transport import connect
from patchkiln.intake import read_batch
from patchkiln.jobs.request import JobRequest
from patchkiln.jobs.steps import DRAFT_TTL
from patchkiln.results import JobResult, Status


class Client:
    """Sends jobs to workers. Safe across threads.

    `url` is that of Redis, or that of `patchkiln serve` with its `token`. By default they are $PATCHKILN_URL and
    $PATCHKILN_TOKEN, else $PATCHKILN_REDIS_URL.
    """

    def __init__(self, url: str | None = None, *, token: str | None = None) -> None:
        self.transport = connect(url, token)

    def submit(self, repo: str, calls: object, **options: Unpack[SubmitOptions]) -> Job:
        """Queue a batch: a response, its output, tool calls, operations, an envelope or a unified diff."""
        request = JobRequest.of(repo=repo, calls=read_batch(calls), **options)
        return Job(self.transport, self.transport.submit(request))

    def job(self, job_id: str) -> Job:
        return Job(self.transport, self.transport.look(job_id).job_id)

    def jobs(
        self, repo: str | None = None, *, status: Status | None = None, limit: int = 50, before: float | None = None
    ) -> list[JobResult]:
        """Jobs without their calls and checks, newest first. For more, pass the last one's `submitted_at`."""
        return self.transport.jobs(repo, status, limit, before)

    def draft(
        self,
        repo: str,
        base: str | None = None,
        *,
        root: str | os.PathLike[str] | None = None,
        ttl: float = DRAFT_TTL,
        timeout: float | None = STEP_TIMEOUT,
    ) -> Draft:
        """Open a draft at a branch, tag, commit or another job's candidate. It expires after `ttl` seconds.

        Absolute paths below `root` are the repository's.
        """
        request = JobRequest.of(repo=repo, base=base, root=root, step={"action": "open", "ttl": ttl})
        job = Job(self.transport, self.transport.submit(request))
        return self.resume_draft(raise_unless_ok(job.result(timeout)).job_id)

    def resume_draft(self, draft_id: str) -> Draft:
        return Draft(self.transport, self.transport.draft(draft_id))

    def close(self) -> None:
        self.transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
