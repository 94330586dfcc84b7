"""What a caller gets back: a job's result, its live events, and the lists of jobs and workers."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

SHORT_ID = 8  # how much of an id people are shown, and the least that they may give

Status = Literal[
    "queued",
    "running",
    "awaiting_approval",
    "committed",
    "verified",  # checked, not landed
    "staged",  # kept in a draft
    "unchanged",
    "rejected",
    "cancelled",
    "error",  # not the patch's fault
]
OPEN: tuple[Status, ...] = ("queued", "running", "awaiting_approval")
KEPT: tuple[Status, ...] = ("committed", "verified", "staged", "unchanged")

Reason = Literal[
    "invalid_request", "patch_failed", "setup_failed", "checks_failed", "conflict", "policy", "denied", "push_refused"
]
WaitingFor = Literal[
    "worker",  # none that serves its repository is alive
    "slot",
    "merge_queue",  # the jobs ahead of it on its branch
    "approval",
    "retry",  # the pause after a fault
    # The rest are outages.
    "remote",
    "registry",
    "forge",
    "engine",
    "disk",
    "redis",
]
CallState = Literal[
    "applied",
    "failed",  # this call is at fault
    "rolled_back",  # it was fine, but the batch was not kept
    "skipped",  # it depends on a failed call
]
CheckStatus = Literal["passed", "failed", "timed_out", "out_of_memory", "stopped", "skipped"]


class Model(BaseModel):
    # Schemas are built on first use, so a short command pays only for the models that it touches.
    model_config = ConfigDict(defer_build=True)


class CallResult(Model):
    call_id: str
    state: CallState
    paths: list[str] = Field(default_factory=list)


class Failure(Model):
    """A failed test, or a linter's finding."""

    id: str  # the test's id, or the rule's
    message: str = ""
    file: str | None = None
    line: int | None = None
    subtest: str | None = None  # which of the test's subtests failed, where the runner says


MAX_LISTED = 1000  # for each list in a check's result; the summary has the full counts


class CheckResult(Model):
    name: str
    status: CheckStatus
    exit_code: int | None = None
    duration_ms: int = 0
    log: str = ""
    failures: list[Failure] = Field(default_factory=list)  # those that count against the batch
    already_failing: list[str] = Field(default_factory=list)
    failing_differently: list[Failure] = Field(default_factory=list)  # those of them whose message has changed
    fixed: list[str] = Field(default_factory=list)
    vanished: list[str] = Field(default_factory=list)  # passed before; now gone or skipped
    limit: str | None = None  # the limit that it ran into, with its key, as a sentence
    flaky: bool = False  # passed on a retry
    reused: bool = False  # ran earlier, on the same tree, environment and policy


class DiffStat(Model):
    files: int = 0
    insertions: int = 0
    deletions: int = 0


class Approval(Model):
    """Why a person is asked and, once they have answered, who they were."""

    candidate: str
    reasons: list[str] = Field(default_factory=list)
    approved: bool | None = None
    by: str | None = None
    note: str = ""


class PullRequestLink(Model):
    number: int
    url: str
    state: Literal["open", "closed", "merged"] = "open"  # Patchkiln opens no other in the place of a closed one


class JobResult(Model):
    job_id: str
    status: Status
    reason: Reason | None = None
    waiting_for: WaitingFor | None = None  # while it is open and not at work; the summary then says more
    summary: str = ""
    repo: str = ""
    base: str | None = None
    candidate: str | None = None
    commit: str | None = None
    branch: str | None = None
    subject: str = ""  # the first line of the commit's message, once that is known
    outputs: list[dict[str, Any]] = Field(default_factory=list)
    calls: list[CallResult] = Field(default_factory=list)
    checks: list[CheckResult] = Field(default_factory=list)
    diffstat: DiffStat = Field(default_factory=DiffStat)
    touched_tests: list[str] = Field(default_factory=list)  # test and runner-config files that the batch changed
    approval: Approval | None = None
    pull_request: PullRequestLink | None = None
    delivery_error: str | None = None  # why the forge lacks the statuses or the pull request; the commit has landed
    sandbox: str | None = None  # "docker" or "bubblewrap", when one ran
    warm: bool | None = None  # whether that sandbox was started ahead
    draft: str | None = None
    head: str | None = None  # the draft's, after this step
    text: str | None = None  # a draft's answer to read, ls, grep or diff
    submitted_at: float = 0  # seconds since the epoch
    submitted_by: str | None = None
    attempts: int = 1
    timings: dict[str, float] = Field(default_factory=dict)  # milliseconds by stage
    metadata: dict[str, Any] = Field(default_factory=dict)

    @property
    def final(self) -> bool:
        return self.status not in OPEN

    @property
    def ok(self) -> bool:
        """Whether the batch was kept."""
        return self.status in KEPT


class ListedJob(JobResult):
    """A row of a list: a job without its outputs, calls and checks."""

    step: str | None = None  # such as "apply" or "land"; None for a batch
    steps: int = 1  # how many of a draft's steps are folded into the row

    @property
    def why(self) -> str:
        """A few words to show beside the status."""
        waits = self.waiting_for not in (None, "approval")
        return (f"waits for {self.waiting_for}" if waits else self.reason or "").replace("_", " ")


class WorkerStatus(Model):
    name: str
    repos: list[str]  # the entries of its file
    slots: int
    busy: int  # slots that run a job, a shard or a draft's checks
    jobs: list[str]  # the ids of those that it runs, with a slot or without
    draining: bool  # it finishes its jobs, and takes no more
    waiting_for: WaitingFor | None = None  # its engine or its disk, while that is down

    @property
    def state(self) -> str:
        if self.draining:
            return "draining"
        if self.waiting_for:
            return f"waits for {self.waiting_for}"
        return "working" if self.busy or self.jobs else "idle"


class DraftInfo(Model):
    id: str
    repo: str
    base: str
    head: str
    root: str | None = None
    checks: dict[str, str] = Field(default_factory=dict)  # each one's command, by name
    allow_exec: bool = True


class Event(Model):
    """One step in a job's life.

    `status` has `status`; `stage` has `stage`; `log` has `check` and `text`; `check` has `name` and `status`;
    `failure` has `check`, `id` and `message`, and tells of a failed test at once, before the gate has judged it.
    """

    id: str = ""
    type: Literal["status", "stage", "log", "check", "failure"]
    data: dict[str, Any]

    @property
    def final(self) -> bool:
        return self.type == "status" and self.data["status"] not in OPEN
