"""Submit batches, and open drafts."""

import os
from typing import Self, Unpack

from patchkiln.client.draft import STEP_TIMEOUT, Draft
from patchkiln.client.job import Job, SubmitOptions, raise_unless_ok
from patchkiln.client.transport import connect
from patchkiln.errors import BadRequest
from patchkiln.intake import read_batch
from patchkiln.jobs.query import JobQuery, Moment, seconds
from patchkiln.jobs.request import JobRequest
from patchkiln.jobs.steps import DRAFT_TTL
from patchkiln.results import ListedJob, Status, WorkerStatus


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
        """The id's first eight characters are enough, unless another job has them too."""
        return Job(self.transport, self.transport.look(job_id).job_id)

    def jobs(
        self,
        repo: str | None = None,
        *,
        branch: str | None = None,
        status: Status | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        draft: str | None = None,
        fold: bool = False,
        limit: int = 50,
        before: float | None = None,
    ) -> list[ListedJob]:
        """Jobs without their calls and checks, newest first. For more, pass the last one's `submitted_at` as `before`.

        Dates are in this machine's zone unless they name one. With `fold`, a draft has one row: its newest step.
        """
        try:
            since, until = (seconds(moment, None, end_of_day=end) for moment, end in ((since, False), (until, True)))
        except ValueError as error:
            raise BadRequest(str(error)) from None
        filters = {"repo": repo, "branch": branch, "status": status, "since": since, "until": until, "draft": draft}
        return self.transport.jobs(JobQuery.of(**filters, fold=fold, limit=limit, before=before))

    def workers(self) -> list[WorkerStatus]:
        """Those that are alive."""
        return self.transport.workers()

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
