"""Approve: what a person has to agree to, and whether they already have."""

import hashlib
from collections.abc import Sequence

from patchkiln.config.policy import POLICY_FILE
from patchkiln.jobs.job import JobOutcome
from patchkiln.pipeline.context import Context
from patchkiln.pipeline.rules import Verification
from patchkiln.text import encodable


def must_ask_before_running(verification: Verification) -> bool:
    """A person first sees a policy that the batch brings, and a setup file that would get the operator's secrets."""
    return bool(verification.repair or verification.secret_setup_files)


def unapproved(context: Context, verification: Verification, gate_reasons: Sequence[str] = ()) -> list[str]:
    """The reasons to ask that no approval covers yet."""
    progress = context.job.progress
    granted = set(progress.asked if progress.approval and progress.approval.approved else ())
    return [reason for key, reason in _reasons(context, verification, gate_reasons).items() if key not in granted]


def question(context: Context, verification: Verification, gate_reasons: Sequence[str] = ()) -> JobOutcome | None:
    """The request for approval, if one is still needed. It lists every reason, so that its answer covers them all."""
    if not unapproved(context, verification, gate_reasons):
        return None
    reasons = _reasons(context, verification, gate_reasons)
    lines = [
        f"Candidate {verification.change.candidate[:12]} waits for approval.",
        *reasons.values(),
        verification.repair,
    ]
    return JobOutcome(status="awaiting_approval", summary="\n".join(filter(None, lines)), approval_reasons=reasons)


def _reasons(context: Context, verification: Verification, gate_reasons: Sequence[str]) -> dict[str, str]:
    """Each reason under a digest of the policy and the file that it is about, so an approval covers only those."""
    policy, tree = verification.policy, context.repository.tree(verification.change.candidate)
    subjects: dict[str, object] = dict.fromkeys(gate_reasons)
    if policy.require_approval or context.job.request.require_approval:
        subjects["Approval was asked for."] = None
    if verification.repair:
        subjects[f"The batch would be judged by its own {POLICY_FILE}, because the branch's is broken."] = None
    subjects |= {encodable(f"{path} is protected."): tree.entry(path) for path in verification.violations.protected}
    return {
        hashlib.sha256(repr((policy.fingerprint, reason, subject)).encode()).hexdigest(): reason
        for reason, subject in subjects.items()
    }
