"""The queue as one token may use it. Every rule about who may do what is here, for the API and the page alike."""

from dataclasses import dataclass

from patchkiln.errors import NotAllowed
from patchkiln.jobs import steps
from patchkiln.jobs.request import JobRequest
from patchkiln.queue.desk import Desk, refusal
from patchkiln.results import Approval, DraftInfo, JobResult, Status
from patchkiln.server.tokens import Grant
from patchkiln.server.writers import add_writers, writers


@dataclass(frozen=True)
class Caller:
    desk: Desk
    grant: Grant

    def submit(self, request: JobRequest) -> JobResult:
        grant = self.grant
        self._need_repo(request.repo)
        if isinstance(request.step, steps.View):
            grant.need("read")
            # Looking twice does no harm, and a reader must not be able to use up a writer's keys.
            request = request.model_copy(update={"key": None})
        else:
            grant.need("submit", request.branch)
        if request.draft and isinstance(request.step, steps.Edit):
            add_writers(self.desk, request.draft, grant.name)
        job = self.desk.look(self.desk.submit(request.model_copy(update={"by": grant.name})))
        self._need_sight_of(job.submitted_by)  # a key may have named another token's job
        return job

    def need_job(self, job_id: str) -> None:
        """Refuse unless the token may see the job."""
        self._need_sight_of(self._sender(job_id))

    def look(self, job_id: str) -> JobResult:
        self.need_job(job_id)
        return self.desk.look(job_id)

    def jobs(self, repo: str | None, status: Status | None, limit: int, before: float | None) -> list[JobResult]:
        self.grant.need("read")
        return self.desk.jobs(repo, status, limit, before, self.grant.covers)

    def draft(self, draft_id: str) -> DraftInfo:
        draft = self.desk.draft(draft_id)
        if not self.grant.covers(draft.repo):
            raise refusal("unknown_draft", draft=draft_id)
        return draft

    def cancel(self, job_id: str) -> None:
        self.grant.need("submit", self.look(job_id).branch)
        self.desk.cancel(job_id)

    def retry(self, job_id: str) -> JobResult:
        job = self.look(job_id)
        self.grant.need("submit", job.branch)
        again = self.desk.retry(job_id)
        add_writers(self.desk, again, self.grant.name, *writers(self.desk, job))
        return self.look(again)

    def decide(self, job_id: str, candidate: str, approved: bool, note: str) -> None:
        self._sender(job_id)
        job = self.desk.look(job_id)
        self.grant.need("approve", job.branch)
        if approved and (objection := self.objection(job)):
            raise NotAllowed(objection)
        self.desk.decide(job_id, Approval(candidate=candidate, approved=approved, by=self.grant.name, note=note))

    def objection(self, job: JobResult) -> str | None:
        """Why this token may not approve the job, if it may not."""
        if lacking := self.grant.refusal("approve", job.branch):
            return lacking
        if self.grant.name in writers(self.desk, job):
            return f"the token {self.grant.name} sent or wrote part of this job, so another must approve it"
        return None

    def _sender(self, job_id: str) -> str | None:
        """A job of another repository is refused just as one that does not exist."""
        repo, sender = self.desk.origin(job_id)
        if not self.grant.covers(repo):
            raise refusal("unknown_job", id=job_id)
        return sender

    def _need_sight_of(self, sender: str | None) -> None:
        if sender != self.grant.name:
            self.grant.need("read")

    def _need_repo(self, repo: str) -> None:
        # Asked before the queue is, so the answer says nothing of the repository or of its keys.
        if not self.grant.covers(repo):
            raise NotAllowed(f"the token {self.grant.name} is not for a repository named {repo!r:.200}")
