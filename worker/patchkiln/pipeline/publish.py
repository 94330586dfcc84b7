"""Publish: find what a rejected job left, so that it can be pushed for a person to look at."""

from typing import NamedTuple

from patchkiln.errors import BadRequest
from patchkiln.gate.verdict import Verdict
from patchkiln.jobs import steps
from patchkiln.jobs.job import Change
from patchkiln.pipeline.context import Context


class RejectedChange(NamedTuple):
    change: Change  # all that the push would add to the repository
    base: str | None
    verdict: Verdict


def rejected_change(context: Context, step: steps.Publish) -> RejectedChange:
    progress, candidates = context.job.progress, context.candidates
    if progress.candidate and progress.verdict:  # the rejected job's result may expire while this one awaits approval
        return RejectedChange(candidates.locate(progress.candidate), progress.base, progress.verdict)
    job = context.store.result_of(step.job)
    assert job.candidate
    change = candidates.locate(job.candidate)
    if change.parent == change.candidate:
        raise BadRequest(f"Job {job.job_id} changed nothing, so there is nothing to publish.")
    checks = [check for check in job.checks if not (step.had_args and check.status == "passed")]
    verdict = Verdict(reason="checks_failed", summary=job.summary, checks=checks)
    return RejectedChange(Change(change.parent, candidates.put_on(change, change.parent)), job.base, verdict)


def policy_commit(context: Context, step: steps.Publish) -> str | None:
    """The tip that the job could have landed on. A dry run may name any branch, and must not choose its rules so."""
    return context.repository.tip(step.branch) if step.branch and context.config.may_land(step.branch) else None
