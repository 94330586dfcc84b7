"""Approve: what a person has to agree to, and whether they already have.

A question ends the attempt, and run.py records it in the job's progress. On a worker, `write_result` (queue/lease.py)
then leaves the job waiting. The answer (`decide` in queue/transport.py) queues the job again, and `read_job`
(queue/records.py) puts it into `progress.approval`. The next attempt skips the work that its progress holds, checks
again if the commit or the policy has changed, and asks again only for a new reason. With no queue,
embedded.py asks at the terminal and does the same.
"""

import hashlib
from collections.abc import Sequence

from patchkiln.config.policy import POLICY_FILE
from patchkiln.config.projects import unlisted_projects
from patchkiln.jobs.job import JobOutcome
from patchkiln.pipeline.context import Context
from patchkiln.pipeline.rules import CandidateUnderPolicy, leaves_runtime
from patchkiln.text import encodable


def must_ask_before_running(subject: CandidateUnderPolicy) -> bool:
    """A person first sees a policy that the batch brings, and a setup file that gets secrets or leaves the runtime."""
    return bool(subject.repair or subject.guarded_setup_files)


def unapproved(context: Context, subject: CandidateUnderPolicy, gate_reasons: Sequence[str] = ()) -> list[str]:
    """The reasons to ask that no approval covers yet."""
    progress, reasons = context.job.progress, _reasons(context, subject, gate_reasons)
    if not (progress.approval and progress.approval.approved):
        return list(reasons.values())
    # For the very commit that the person saw, the reasons' words are enough. The digests would not outlast an upgrade
    # that adds a key to the policy.
    is_same_commit = progress.approval.candidate == subject.change.candidate
    granted = {*progress.asked_digests, *(progress.approval.reasons if is_same_commit else ())}
    return [reason for key, reason in reasons.items() if key not in granted and reason not in granted]


def question(context: Context, subject: CandidateUnderPolicy, gate_reasons: Sequence[str] = ()) -> JobOutcome | None:
    """The request for approval, if one is still needed. It lists every reason, so that its answer covers them all."""
    if not unapproved(context, subject, gate_reasons):
        return None
    reasons = _reasons(context, subject, gate_reasons)
    lines = [
        f"Candidate {subject.change.candidate[:12]} waits for approval.",
        *reasons.values(),
        subject.repair,
    ]
    return JobOutcome(status="awaiting_approval", summary="\n".join(filter(None, lines)), approval_reasons=reasons)


def _reasons(context: Context, subject: CandidateUnderPolicy, gate_reasons: Sequence[str]) -> dict[str, str]:
    """Each reason under a digest of the policy and the file that it is about, so an approval covers only those."""
    policy, tree = subject.policy, context.repository.tree(subject.change.candidate)
    subjects: dict[str, object] = dict.fromkeys(gate_reasons)
    if policy.require_approval or context.job.request.require_approval:
        subjects["Approval was asked for."] = None
    if subject.repair:
        subjects[f"The batch would be judged by its own {POLICY_FILE}, because the branch's is broken."] = None
    if subject.guarded_setup_files and leaves_runtime(policy):
        subjects[f"The batch changes what is installed, and installers run outside {policy.runtime}."] = None
    subjects |= {encodable(f"{path} is protected."): tree.entry(path) for path in subject.violations.protected}
    if policy.projects:
        before = context.repository.tree(subject.change.parent)
        added = (path for path, file in subject.files.items() if file and not before.entry(path))
        for folder in unlisted_projects(policy, added):
            subjects[encodable(f"{folder} is a new project, which {POLICY_FILE} gives no checks yet.")] = None
    return {
        hashlib.sha256(repr((policy.fingerprint, reason, subject)).encode()).hexdigest(): reason
        for reason, subject in subjects.items()
    }
