"""Land: move the branch to the checked candidate, with one compare-and-swap."""

from patchkiln.git.refs import Moved, Refused
from patchkiln.git.remote import PushFailed
from patchkiln.jobs import steps
from patchkiln.jobs.job import Change, JobOutcome, Landing, errored, rejected
from patchkiln.pipeline.context import Context

MAX_MISSES = 20
MAX_PUSHES = 120  # about an hour of them, on a worker


def land(context: Context, landing: Landing) -> JobOutcome | None:
    """Move the branch, or find that an earlier attempt did. None if the branch has gone on without the candidate."""
    job, (old_tip, commit) = context.job, landing
    assert job.branch and job.progress.verdict
    # If the candidate cannot be rebuilt, its parent has left the repository. So it did not land, and cannot.
    if not context.candidates.fetch(commit):
        return None
    try:
        result = context.repository.land(job.branch, old_tip, commit, parent_is_old=not job.request.replace)
    except PushFailed as failure:
        if job.attempts < MAX_PUSHES:
            raise
        return errored(str(failure))
    if isinstance(result, Moved):
        return None
    if isinstance(result, Refused):
        return rejected("push_refused", f"Rejected: {job.branch} could not be moved.\n{result.message}")
    done = "Published the rejected candidate" if isinstance(job.request.step, steps.Publish) else "Committed as"
    summary = f"{done} {commit[:12]} on {job.branch}.\n{job.progress.verdict.summary}".strip()
    draft = job.draft and job.draft.model_copy(update={"history": [Change(commit, commit)], "origin": job.branch})
    return JobOutcome(status="committed", summary=summary, commit=commit, draft=draft)


def too_many_misses(context: Context) -> JobOutcome | None:
    if context.job.progress.misses < MAX_MISSES:
        return None
    return rejected("conflict", f"Rejected: {context.job.branch} moved {MAX_MISSES} times while the checks ran.")
