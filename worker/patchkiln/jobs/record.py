"""What is kept about a job between attempts, so that any worker can go on where another stopped."""

import secrets
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pydantic import Field

from patchkiln.gate.verdict import Verdict
from patchkiln.jobs.request import JobRequest
from patchkiln.results import Approval, DiffStat, Model, Reason, Status


class Frame(NamedTuple):
    base: str  # on a real branch
    head: str


class DraftState(Model):
    id: str
    repo: str
    origin: str | None  # the branch that it was opened at; None: the default branch
    ttl: float
    frames: list[Frame]  # the last is the present; `undo` drops it

    @property
    def base(self) -> str:
        return self.frames[-1].base

    @property
    def head(self) -> str:
        return self.frames[-1].head


class CallNote(Model):
    """How one call fared against the base."""

    state: Literal["applied", "failed", "skipped"]
    paths: list[str]
    text: str


class Landing(NamedTuple):
    old: str | None  # None: the branch is new
    commit: str


class Progress(Model):
    base: str | None = None  # what the model read
    root: str | None = None  # the published commit below it
    own: str | None = None  # the whole change as one commit on the root
    candidate: str | None = None  # that change on the branch's tip, and never on a job that has yet to land
    notes: list[CallNote] = Field(default_factory=list)
    amendment: str | None = None  # what fix and lock commands changed; None until they have run
    diffstat: DiffStat = Field(default_factory=DiffStat)
    touched_tests: list[str] = Field(default_factory=list)
    verdict: Verdict | None = None
    judged: tuple[str, str] | None = None  # the commit and the policy that the verdict is about
    approval: Approval | None = None
    asked: list[str] = Field(default_factory=list)  # the grounds that `approval` covers
    landing: Landing | None = None
    misses: int = 0  # how often the branch moved just before landing
    timings: dict[str, float] = Field(default_factory=dict)


class Ending(Model):
    """How a job, or an attempt that stops to ask for approval, came out."""

    status: Status
    reason: Reason | None = None
    summary: str = ""
    commit: str | None = None
    blamed: list[str] = Field(default_factory=list)  # paths; the calls that touched them are at fault
    grounds: dict[str, str] = Field(default_factory=dict)  # reasons to ask for approval, by their digests
    text: str | None = None
    draft: DraftState | None = None  # what the draft becomes


def rejected(reason: Reason, summary: str, blamed: list[str] | None = None) -> Ending:
    return Ending(status="rejected", reason=reason, summary=summary, blamed=blamed or [])


def denied(approval: Approval) -> Ending:
    cause = f"{approval.by} denied the change" if approval.by else "the change needs approval"
    return rejected("denied", f"Rejected: {cause}.\n{approval.note}".strip())


def cancelled() -> Ending:
    return Ending(status="cancelled", summary="The job was cancelled, and nothing was committed.")


def errored(cause: str) -> Ending:
    return Ending(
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
