"""The queue as one token may use it. Every rule about who may do what is here, for the API and the page alike."""

from collections.abc import Iterator
from dataclasses import dataclass

from patchkiln.errors import BadRequest, NotAllowed, UnknownDraft, UnknownJob
from patchkiln.git.commit import TRAILER
from patchkiln.jobs import steps
from patchkiln.jobs.query import JobQuery
from patchkiln.jobs.request import JobRequest, PublishOptions
from patchkiln.queue import lists
from patchkiln.queue.activity import worker_statuses
from patchkiln.queue.records import read_candidate
from patchkiln.queue.tokens import Grant, add_writers, read_writers
from patchkiln.queue.transport import RedisTransport, refusal
from patchkiln.results import Approval, DraftInfo, JobResult, ListedJob, Status, WorkerStatus


@dataclass(frozen=True)
class Caller:
    transport: RedisTransport
    grant: Grant

    def submit(self, request: JobRequest) -> JobResult:
        grant = self.grant
        self._need_repo(request.repo)
        if isinstance(request.step, steps.View):
            grant.need("read")
            if isinstance(request.step, steps.Show) and request.step.form == "policy":
                # The operator's variables and commands may hold secrets. A token that may submit can print them anyway.
                grant.need("submit")
            # Drop the idempotency key. A repeated read does no harm, and a reader must not use up a writer's keys.
            request = request.model_copy(update={"key": None})
        else:
            grant.need("submit", request.branch)
        if request.draft and isinstance(request.step, steps.Edit):
            add_writers(self.transport.store, request.draft, grant.name)
        job = self.transport.look(self.transport.submit(request.model_copy(update={"by": grant.name})))
        self._need_to_see_jobs_of(job.submitted_by)  # a key may have named another token's job
        return job

    def job_id(self, given: str) -> str:
        """The full id of a job that the token may see. A short id is looked for only in the token's repositories."""
        job_id = self._full_id(given)
        self._need_to_see_jobs_of(self._sender(job_id))
        return job_id

    def look(self, job_id: str) -> JobResult:
        return self.transport.look(self.job_id(job_id))

    def jobs(self, query: JobQuery) -> list[ListedJob]:
        self.grant.need("read")
        return self.transport.jobs(query, self._visible)

    def open_jobs(self) -> dict[Status, lists.OpenJobs]:
        self.grant.need("read")
        return lists.open_jobs(self.transport.store, self._visible)

    def workers(self) -> list[WorkerStatus]:
        self.grant.need("read")
        found = worker_statuses(self.transport.store, self._visible)
        for worker in found:
            worker.repos = list(filter(self.grant.touches_entry, worker.repos))
        return [worker for worker in found if worker.repos or self._visible is None]

    def draft(self, draft_id: str) -> DraftInfo:
        draft = self.transport.draft(self._full_id(draft_id, UnknownDraft))
        if not self.grant.covers(draft.repo):
            raise refusal("unknown_draft", draft=draft_id)
        return draft

    def cancel(self, job_id: str) -> None:
        job = self.look(job_id)
        self.grant.need("submit", job.branch)
        self.transport.cancel(job.job_id)

    def retry(self, job_id: str) -> JobResult:
        job = self.look(job_id)
        self.grant.need("submit", job.branch)
        again = self.transport.retry(job.job_id)
        add_writers(self.transport.store, again, self.grant.name, *self._writers(job))
        return self.look(again)

    def publish(self, job_id: str, options: PublishOptions) -> JobResult:
        job = self.look(job_id)
        self.grant.need("submit", job.branch)
        publishing = self.transport.publish(job.job_id, options, by=self.grant.name)
        add_writers(self.transport.store, publishing, self.grant.name, *self._writers(job))
        return self.look(publishing)

    def decide(self, job_id: str, candidate: str, approved: bool, note: str) -> None:
        job_id = self._full_id(job_id)
        self._sender(job_id)  # refuses a job of another repository
        job = self.transport.look(job_id)
        self.grant.need("approve", job.branch)
        objection = self.objection(job) if approved else None
        if objection:
            raise NotAllowed(objection)
        self.transport.decide(job_id, Approval(candidate=candidate, approved=approved, by=self.grant.name, note=note))

    def objection(self, job: JobResult) -> str | None:
        """Why this token may not approve the job, if it may not."""
        if lacking := self.grant.refusal("approve", job.branch):
            return lacking
        if self.grant.name in self._writers(job):
            return f"the token {self.grant.name} sent or wrote part of this job, so another must approve it"
        return None

    @property
    def _visible(self) -> lists.Visible:
        return None if self.grant.repos is None else self.grant.covers

    def _full_id(self, given: str, unknown: type[BadRequest] = UnknownJob) -> str:
        if lists.is_short_id(given):
            self.grant.need("read")  # it is a search, and may name other tokens' jobs
        return lists.full_id(self.transport.store, given, self._visible, unknown)

    def _sender(self, job_id: str) -> str | None:
        """A job of another repository is refused just as one that does not exist."""
        repo, sender = self.transport.origin(job_id)
        if not self.grant.covers(repo):
            raise refusal("unknown_job", id=job_id)
        return sender

    def _need_to_see_jobs_of(self, sender: str | None) -> None:
        if sender != self.grant.name:
            self.grant.need("read")

    def _need_repo(self, repo: str) -> None:
        # This comes before any call to the queue, so that the refusal reveals nothing of the repository or its keys.
        if not self.grant.covers(repo):
            raise NotAllowed(f"the token {self.grant.name} is not for a repository named {repo!r:.200}")

    def _writers(self, job: JobResult) -> set[str]:
        """The tokens that sent, retried or wrote any part of the job's change."""
        jobs = [job, *self._built_on(job)]
        senders = {one.submitted_by for one in jobs if one.submitted_by}
        ids = [one.job_id for one in jobs] + [one.draft for one in jobs if one.draft]
        return senders | read_writers(self.transport.store, ids)

    def _built_on(self, job: JobResult) -> Iterator[JobResult]:
        """The jobs whose candidates lie below this one's, and so would land with it."""
        commit, seen = job.base, set()
        while commit and commit not in seen:
            seen.add(commit)
            candidate = read_candidate(self.transport.store, job.repo, commit)
            if candidate is None:
                return
            try:
                maker = self.transport.look(candidate.message.rpartition(f"{TRAILER}: ")[2].strip())
            except UnknownJob:
                commit = candidate.parent
                continue
            if maker.commit:  # that change is on a branch, and no longer part of this one
                return
            yield maker
            commit = maker.base
