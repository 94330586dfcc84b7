"""A job as it is kept between attempts, how it came out, and the result that tells its caller so."""

import hashlib
import secrets
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pydantic import ConfigDict, Field

from patchkiln.gate.verdict import Verdict
from patchkiln.jobs import steps
from patchkiln.jobs.request import JobRequest
from patchkiln.results import (
    KEPT,
    OPEN,
    Approval,
    CallResult,
    CallState,
    DiffStat,
    JobResult,
    Model,
    PullRequestLink,
    Reason,
    Status,
)
from patchkiln.text import encodable, first_line
from patchkiln.tracing import TraceContext

MAX_ATTEMPTS = 3


class Change(NamedTuple):
    """All that differs between two commits."""

    parent: str
    candidate: str


class _Stored(Model):
    """An alias is the name that a field has in Redis."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)


class DraftState(_Stored):
    id: str
    repo: str
    origin: str | None  # the branch that it was opened at; None: the default branch
    ttl: float
    root: str | None = None
    # For the model's tools, from the policy as it was when the draft was last opened or rebased.
    checks: dict[str, str] = Field(default_factory=dict)  # each one's command, by name
    allow_exec: bool = True  # a draft that was stored without this finds out when it runs a command
    # The last is the present, and `undo` drops it. Each parent is on a branch.
    history: list[Change] = Field(validation_alias="frames", serialization_alias="frames")

    @property
    def base(self) -> str:
        return self.history[-1].parent

    @property
    def head(self) -> str:
        return self.history[-1].candidate


class CallNote(Model):
    """How one call fared against the base."""

    state: Literal["applied", "failed", "skipped"]
    paths: list[str]
    text: str


class Landing(NamedTuple):
    old_tip: str | None  # None: the branch is new
    candidate: str


class JobOutcome(Model):
    """How a job, or an attempt that stops to ask for approval, came out."""

    status: Status
    reason: Reason | None = None
    summary: str = ""
    commit: str | None = None
    blamed: list[str] = Field(default_factory=list)  # paths; the calls that touched them are at fault
    approval_reasons: dict[str, str] = Field(default_factory=dict)  # by their digests
    text: str | None = None
    draft: DraftState | None = None  # what the draft becomes
    pull_request: PullRequestLink | None = None
    delivery_error: str | None = None


class Delivery(Model):
    """What a job has to tell its forge, and how far that has come. Nothing can change the outcome's status any more."""

    outcome: JobOutcome
    commit: str
    message: str
    into: str  # where a new pull request goes
    without_status: dict[str, str] = Field(default_factory=dict)  # why, by the check's name
    later_tip: str | None = None  # where the branch is, if it has gone on since
    statuses_sent: int = 0
    is_opening: bool = False  # this job has asked for a new pull request
    pull_request: PullRequestLink | None = None

    def waiting(self, cause: str) -> JobOutcome:
        summary = _with_news(self.outcome.summary, f"Waiting for the forge. {cause}".strip())
        return self.outcome.model_copy(update={"status": "running", "summary": summary})

    def given_up(self, cause: str) -> JobOutcome:
        news = [self.pull_request.url] if self.pull_request else []
        return self.ended(news, f"Delivery to the forge was given up. {cause}")

    def ended(self, news: list[str], error: str | None) -> JobOutcome:
        summary, link = _with_news(self.outcome.summary, *news, error), self.pull_request
        return self.outcome.model_copy(update={"summary": summary, "pull_request": link, "delivery_error": error})


def _with_news(summary: str, *news: str | None) -> str:
    headline, _, details = summary.partition("\n")
    return "\n".join(filter(None, [headline, *news, details]))


class Progress(_Stored):
    base: str | None = None  # what the model read
    # The whole change before any merge, as one commit on the nearest commit below the base that is on a branch.
    original_parent: str | None = Field(default=None, alias="root")
    original_candidate: str | None = Field(default=None, alias="own")
    candidate: str | None = None  # that change on the branch's tip, and never on a job that has yet to land
    subject: str = ""  # of its message
    notes: list[CallNote] = Field(default_factory=list)
    fixes: str | None = Field(default=None, alias="amendment")  # what fix and lock changed; None until they have run
    diffstat: DiffStat = Field(default_factory=DiffStat)
    touched_tests: list[str] = Field(default_factory=list)
    verdict: Verdict | None = None
    judged: tuple[str, str] | None = None  # the commit and the policy that the verdict is about
    approval: Approval | None = None
    asked_digests: list[str] = Field(default_factory=list, alias="asked")  # of the reasons that `approval` covers
    landing: Landing | None = None
    delivery: Delivery | None = None
    misses: int = 0  # how often the branch moved just before landing
    pushed_without_receipt: bool = False  # an attempt began to push the branch alone
    timings: dict[str, float] = Field(default_factory=dict)


def rejected(reason: Reason, summary: str, blamed: list[str] | None = None) -> JobOutcome:
    return JobOutcome(status="rejected", reason=reason, summary=summary, blamed=blamed or [])


def denied(approval: Approval) -> JobOutcome:
    cause = f"{approval.by} denied the change" if approval.by else "the change needs approval"
    return rejected("denied", f"Rejected: {cause}.\n{approval.note}".strip())


def cancelled() -> JobOutcome:
    return JobOutcome(status="cancelled", summary="The job was cancelled, and nothing was committed.")


def errored(cause: str) -> JobOutcome:
    return JobOutcome(
        status="error", summary=f"Patchkiln could not finish the job, and the patch is not the cause.\n{cause}"
    )


def new_job_id() -> str:
    return secrets.token_hex(12)


def job_id_for(request: JobRequest) -> str:
    """A job that lands is known to its repository by its id, so a key gives the same one even if Redis forgot it."""
    if request.key and request.moves_branch:
        return hashlib.sha256(f"{request.digest()} {request.key}".encode()).hexdigest()[:24]
    return new_job_id()


@dataclass
class JobRecord:
    id: str
    request: JobRequest
    submitted_at: float
    progress: Progress
    draft: DraftState | None = None  # as it was when the job was submitted
    attempts: int = 1
    trace: TraceContext | None = None  # its caller's; None for work that is not traced
    overdue: bool = False  # outages have held it past its deadline
    in_doubt: bool = False  # Redis has restarted since a worker last found that it had not landed
    redis_started_at: float = 0  # it may have forgotten what happened before then
    result_ttl: float | None = None  # None: nothing keeps the job, so nothing can run it a second time

    @property
    def branch(self) -> str | None:
        """Where it lands, or would have, were it not a dry run."""
        return self.request.branch or (f"patchkiln/{self.id}" if self.request.lands else None)

    @property
    def revisions(self) -> list[str | None]:
        """All that it names which may be a branch."""
        request, step = self.request, self.request.step
        return [
            self.branch,
            request.base,
            request.pull_request.into if request.pull_request else None,
            self.draft.origin if self.draft else None,
            step.onto if isinstance(step, steps.Rebase) else None,
            step.branch if isinstance(step, steps.Publish) else None,
        ]


_WHAT_NEXT = {
    "patch_failed": "Fix the failed calls, then send the whole batch again.",
    "checks_failed": "Fix the cause, then send the whole batch again, against the files as they were before it.",
    "setup_failed": "Fix the cause, then send the whole batch again, against the files as they were before it.",
    "conflict": "Read the files again, then send the whole batch against their current text.",
    "policy": "Send a batch that keeps to the policy, or tell the user why that cannot be done.",
    "denied": "Do not send the same change again; ask the user how to go on.",
    "push_refused": "Sending the same batch again will not help; tell the user.",
    "invalid_request": "The request around the batch must change; tell the user.",
    "error": "The same batch can be sent again as it is. If the same error comes back, tell the user.",
    "cancelled": "Send it again only if it is still wanted.",
}


def to_result(job: JobRecord, outcome: JobOutcome) -> JobResult:
    request, progress = job.request, job.progress
    summary = outcome.summary
    if progress.fixes and outcome.status in KEPT:
        summary += f"\n{progress.fixes}"
    draft = outcome.draft or job.draft
    result = JobResult(
        job_id=job.id,
        status=outcome.status,
        reason=outcome.reason,
        summary=encodable(summary),
        repo=request.repo,
        base=progress.base,
        candidate=progress.candidate,
        commit=outcome.commit,
        branch=job.branch,
        subject=first_line(request.message or "") or progress.subject,
        diffstat=progress.diffstat,
        touched_tests=progress.touched_tests,
        approval=progress.approval,
        pull_request=outcome.pull_request,
        delivery_error=outcome.delivery_error,
        draft=draft.id if draft else None,
        head=draft.head if draft else None,
        text=outcome.text and encodable(outcome.text),
        submitted_at=job.submitted_at,
        submitted_by=request.by,
        attempts=job.attempts,
        timings={stage: round(milliseconds, 2) for stage, milliseconds in progress.timings.items()},
        metadata=request.metadata,
    )
    # A verdict on another commit, such as one built on a job that then failed, says nothing of this candidate.
    if (verdict := progress.verdict) and (progress.judged is None or progress.judged[0] == progress.candidate):
        result.checks, result.sandbox, result.warm = verdict.checks, verdict.sandbox, verdict.warm
    if request.calls and outcome.status not in OPEN:
        _answer_calls(job, set(map(encodable, outcome.blamed)), result)
    return result


def _answer_calls(job: JobRecord, blamed: set[str], result: JobResult) -> None:
    calls = job.request.calls
    notes = job.progress.notes or [CallNote(state="applied", paths=[], text="")] * len(calls)
    headline, _, details = result.summary.partition("\n")
    advice = "" if result.ok else _WHAT_NEXT[result.reason or result.status]
    for index, (call, note) in enumerate(zip(calls, notes, strict=True)):
        state: CallState = note.state
        if state == "applied" and not result.ok:
            state = "rolled_back" if blamed.isdisjoint(note.paths) else "failed"
        if result.ok or note.state != "applied":
            parts = [note.text, headline]
        else:
            parts = ["Not applied: no call of this batch was kept.", headline]
        # The details can be long, and a model reads every output, so they are given once.
        if details and result.reason != "patch_failed":
            first = "the first edit" if calls[0].anonymous else calls[0].call_id
            parts.append(f"See the output of {first}." if index else details)
        result.calls.append(CallResult(call_id=call.call_id, state=state, paths=note.paths))
        result.outputs.append(call.output(result.ok, "\n".join(filter(None, [*parts, advice]))))
