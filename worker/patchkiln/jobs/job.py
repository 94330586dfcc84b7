"""What is kept about a job between attempts, so that any worker can go on where another stopped."""

import secrets
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pydantic import ConfigDict, Field

from patchkiln.gate.verdict import Verdict
from patchkiln.jobs.request import JobRequest
from patchkiln.results import Approval, DiffStat, Model, Reason, Status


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


class Progress(_Stored):
    base: str | None = None  # what the model read
    # The whole change before any merge, as one commit on the nearest commit below the base that is on a branch.
    original_parent: str | None = Field(default=None, alias="root")
    original_candidate: str | None = Field(default=None, alias="own")
    candidate: str | None = None  # that change on the branch's tip, and never on a job that has yet to land
    notes: list[CallNote] = Field(default_factory=list)
    fixes: str | None = Field(default=None, alias="amendment")  # what fix and lock changed; None until they have run
    diffstat: DiffStat = Field(default_factory=DiffStat)
    touched_tests: list[str] = Field(default_factory=list)
    verdict: Verdict | None = None
    judged: tuple[str, str] | None = None  # the commit and the policy that the verdict is about
    approval: Approval | None = None
    asked: list[str] = Field(default_factory=list)  # the digests of the reasons that `approval` covers
    landing: Landing | None = None
    misses: int = 0  # how often the branch moved just before landing
    timings: dict[str, float] = Field(default_factory=dict)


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


@dataclass
class Job:
    id: str
    request: JobRequest
    submitted_at: float
    progress: Progress
    draft: DraftState | None = None  # as it was when the job was submitted
    attempts: int = 1

    @property
    def branch(self) -> str | None:
        """Where it lands, or would have, were it not a dry run."""
        return self.request.branch or (f"patchkiln/{self.id}" if self.request.lands else None)
