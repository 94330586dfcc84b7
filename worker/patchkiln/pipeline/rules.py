"""Which policy judges a candidate, and what its rules say before any of the candidate's code runs."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from patchkiln.config.paths import matcher
from patchkiln.config.policy import POLICY_FILE, Policy
from patchkiln.errors import ConfigError
from patchkiln.gate.rules import Violations, find_violations, touched_tests
from patchkiln.jobs import steps
from patchkiln.jobs.job import Change, JobOutcome, rejected
from patchkiln.pipeline.context import Context
from patchkiln.pipeline.policies import PolicySource
from patchkiln.pipeline.shards import SlotsForRequest
from patchkiln.results import DiffStat
from patchkiln.text import clip, encodable
from patchkiln.tree import FAILED_BRANCHES, Changes
from patchkiln.workspace.request import CheckRequest


@dataclass(frozen=True)
class CandidateUnderPolicy:
    """A candidate on its parent, under a policy."""

    change: Change
    tip: str  # the branch's; for a draft or a new branch, the commit that the change started from
    policy: Policy
    policy_source: PolicySource
    files: Changes
    diffstat: DiffStat
    repair: str | None = None  # why the branch's policy cannot be used, if `policy` is the batch's own
    # Changed files that `setup` or `lock` would read, with the operator's credentials or outside the policy's runtime.
    guarded_setup_files: list[str] = field(default_factory=list)

    @property
    def key(self) -> tuple[str, str]:
        """What a verdict belongs to."""
        return self.change.candidate, self.policy.fingerprint

    @cached_property
    def violations(self) -> Violations:
        return find_violations(self.policy, self.files, self.diffstat, also_protected=self.guarded_setup_files)

    @property
    def touched_tests(self) -> list[str]:
        return [encodable(path) for path in touched_tests(self.files)]


def closed_branch(context: Context) -> JobOutcome | None:
    """The refusal, if the job may not land on its branch."""
    branch, config = context.job.branch, context.config
    if branch is None or not context.job.request.lands:
        return None
    if not config.may_land(branch):
        allowed = ", ".join([*config.branches, "patchkiln/*"])
        return rejected("policy", f"Rejected by policy: jobs may land on {allowed}, but not on {branch}.")
    # There a rejected change's failures would be excused as old ones. A branch with the folder's name would block it.
    if f"{branch}/".startswith(FAILED_BRANCHES):
        advice = "To build on it, give it as the base, and land on another branch."
        return rejected("policy", f"Rejected by policy: only `publish` writes to {branch}.\n{advice}")
    if not context.repository.owns_work_tree and context.repository.checked_out(branch):
        return rejected("policy", f"Rejected by policy: {branch} is checked out in a work tree.")
    return None


def under_policy(
    context: Context, change: Change, tip: str, policy_from: str | None
) -> CandidateUnderPolicy | JobOutcome:
    """The change under the policy of the commit `policy_from`, or the refusal if that policy is not valid.

    If the policy is broken and the batch changes it, the batch's own version is used instead.
    """
    repository, policy_from = context.repository, policy_from or context.default_tip()
    files, diffstat = repository.changes(*change), repository.diffstat(*change)

    def under(commit: str, repair: str | None = None) -> CandidateUnderPolicy:
        source = PolicySource(commit)
        policy = source.read(context.config, repository)
        return CandidateUnderPolicy(change, tip, policy, source, files, diffstat, repair)

    try:
        subject = under(policy_from)
    except ConfigError as error:
        problem = f"The repository's policy at {policy_from[:12]} is not valid: {error}"
        if POLICY_FILE not in files:
            return rejected("policy", f"{problem}\nA batch may repair it, with approval.")
        try:
            subject = under(change.candidate, problem)
        except ConfigError as still:
            return rejected("policy", f"{problem}\nThe batch does not repair it. {still}")
    else:
        if POLICY_FILE in files and not subject.violations.refusals:
            subject = _repaired_if_broken(context, subject, policy_from)
    if not (context.config.setup_secrets or leaves_runtime(subject.policy)):
        return subject
    locking = (one for one in subject.policy.by_environment() if one.lock)
    lock_files = (path for one in locking for path in filter(matcher(one.lock_paths), files))
    setup_files = context.checks.changed_setup_files(check_request(context, subject))
    return replace(subject, guarded_setup_files=sorted({*setup_files, *lock_files}))


def leaves_runtime(policy: Policy) -> bool:
    """Whether the policy asks for a stronger runtime, such as gVisor, and has steps that cannot run under it.

    Such a runtime has a network stack of its own, and cannot reach the proxy that `setup` and `lock` use.
    """
    return policy.runtime not in (None, "runc") and any(one.setup or one.lock for one in policy.by_environment())


def refusal(context: Context, subject: CandidateUnderPolicy) -> JobOutcome | None:
    """The refusal, if the candidate breaks a path or size rule, or there is nothing to check it with."""
    violations, policy = subject.violations, subject.policy
    if violations.refusals:
        return rejected("policy", "\n".join(["Rejected by policy.", *violations.refusals]), violations.offending)
    needs_checks = not isinstance(context.job.request.step, steps.Exec | steps.Installed)
    if needs_checks and not (policy.checks or policy.allow_no_checks):
        summary = (
            "Rejected by policy: the repository has no checks.\nAdd some to patchkiln.toml (`patchkiln init` "
            "writes one), or allow this with `allow_no_checks` (for `patchkiln run`, --no-checks)."
        )
        return rejected("policy", summary)
    return None


def check_request(context: Context, subject: CandidateUnderPolicy) -> CheckRequest:
    request, step, draft = context.job.request, context.job.request.step, context.job.draft
    check = CheckRequest(
        config=context.config,
        policy=subject.policy,
        repository=context.repository,
        parent=subject.change.parent,
        candidate=subject.change.candidate,
        tip=subject.tip,
        branch=request.branch or (draft.origin if draft else None),
        interrupt=context.queue.interrupt,
        emit=context.store.emit,
        cache=context.store.runs,
        must_pass=request.must_pass,
        only=step.names if isinstance(step, steps.RunChecks) else (),
        extra_args=step.args if isinstance(step, steps.RunChecks) else (),
        reuse_passes=isinstance(step, steps.Land),
        require_approval=request.require_approval,
        all_pass=request.all_pass,
    )
    slots = context.store.other_slots
    return replace(check, other_slots=SlotsForRequest(slots, check, subject.policy_source)) if slots else check


def _repaired_if_broken(context: Context, subject: CandidateUnderPolicy, policy_from: str) -> CandidateUnderPolicy:
    cause = context.checks.why_unusable(check_request(context, subject).of_parent())
    if cause is None:
        return subject
    source = PolicySource(policy_from, repaired_by=subject.change.candidate)
    policy = source.read(context.config, context.repository)
    problem = f"The policy at {policy_from[:12]} fails even without the batch: {clip(cause.splitlines()[0], 200)}"
    return replace(subject, policy=policy, policy_source=source, repair=problem)
