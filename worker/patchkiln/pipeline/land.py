"""Land: move the branch to the checked candidate, with one compare-and-swap, unless the job has landed already.

Redis may have forgotten that it did, so the answer comes from the repository: see git/receipts.py.
"""

import time
from contextlib import suppress

from patchkiln.git.merging import MergeConflict
from patchkiln.git.receipts import Receipt
from patchkiln.git.refs import Moved, Refused
from patchkiln.git.remote import PushFailed
from patchkiln.git.repository import Repository
from patchkiln.jobs import steps
from patchkiln.jobs.job import Change, JobOutcome, JobRecord, Landing, errored, rejected
from patchkiln.pipeline.context import Context

MAX_MISSES = 20


def leaves_receipt(job: JobRecord) -> bool:
    return job.request.moves_branch and job.result_ttl is not None


def find_receipt(job: JobRecord, repository: Repository) -> Receipt | None:
    """What an earlier attempt landed, as of the last refresh."""
    if not (job.branch and leaves_receipt(job)):
        return None
    return repository.find_landing(
        job.id, job.branch, job.submitted_at, _since(job), may_lack_receipt=_may_lack_receipt(job)
    )


def land(context: Context, landing: Landing, *, is_repeat: bool) -> JobOutcome | None:
    """Move the branch, or find that an earlier attempt did. None if the branch has gone on without the candidate."""
    job, repository, (old_tip, commit) = context.job, context.repository, landing
    assert job.branch
    # If the candidate cannot be rebuilt, its parent has left the repository. So it did not land, and cannot.
    if not context.candidates.fetch(commit):
        return None
    may_lack_receipt = job.in_doubt or job.progress.pushed_without_receipt
    if (
        is_repeat
        and leaves_receipt(job)
        and repository.may_have_dropped(job.branch, commit, may_lack_receipt=may_lack_receipt)
    ):
        cause = f"{commit[:12]} reached the server but is not on {job.branch}, so a person may have dropped it"
        return rejected("conflict", f"Rejected: {cause}.")
    receipt = None
    if leaves_receipt(job):
        if repository.receipts.find(job.id, job.submitted_at):  # another process may have brought it into the mirror
            return None
        now = max(time.time(), job.submitted_at)  # that is by the clock of Redis, which may be ahead of ours
        has_rival = is_repeat or (job.progress.misses > 0 and job.attempts > 1)
        record = Receipt(commit, now, expires=now + (job.result_ttl or 0))
        receipt = repository.receipts.write(job.id, job.submitted_at, record, has_rival=has_rival)
    try:
        result = repository.land(
            job.branch,
            old_tip,
            commit,
            parent_is_old=not job.request.replace,
            receipt=receipt,
            before_lone_push=lambda: _note_lone_push(context),
        )
    except PushFailed as failure:
        if not (is_repeat and job.overdue):
            raise
        doubt = f"{commit[:12]} was not on {job.branch} after the last push, unless the server is still at work on it."
        return errored(f"{failure}\n{doubt}")
    if isinstance(result, Moved):
        return None
    if isinstance(result, Refused):
        return rejected("push_refused", f"Rejected: {job.branch} could not be moved.\n{result.message}")
    return _committed(context, commit, moves_draft=True)


def landed_earlier(context: Context, receipt: Receipt) -> JobOutcome:
    """The outcome that the receipt shows."""
    job, repository, commit = context.job, context.repository, receipt.commit
    # A request that was sent again with its key may find edits in the draft that the commit does not hold.
    moves_draft = repository.has(commit) and job.submitted_at <= receipt.time
    if job.draft and not moves_draft and repository.has(commit) and context.candidates.fetch(job.draft.head):
        with suppress(MergeConflict):
            moves_draft = not repository.merge(job.draft.base, job.draft.head, commit)
    note = "" if is_on_branch(context, commit) else f"The commit has since been dropped from {job.branch}."
    return _committed(context, commit, moves_draft=moves_draft, note=note)


def is_on_branch(context: Context, commit: str) -> bool:
    tip = context.tip()
    return tip is not None and context.repository.is_ancestor(commit, tip)


def too_many_misses(context: Context) -> JobOutcome | None:
    if context.job.progress.misses < MAX_MISSES:
        return None
    return rejected("conflict", f"Rejected: {context.job.branch} moved {MAX_MISSES} times while the checks ran.")


def _committed(context: Context, commit: str, *, moves_draft: bool, note: str = "") -> JobOutcome:
    job, verdict = context.job, context.job.progress.verdict
    done = "Published the rejected candidate" if isinstance(job.request.step, steps.Publish) else "Committed as"
    lines = [f"{done} {commit[:12]} on {job.branch}.", note, verdict.summary.strip() if verdict else ""]
    summary = "\n".join(filter(None, lines))
    draft = job.draft and job.draft.model_copy(update={"history": [Change(commit, commit)], "origin": job.branch})
    return JobOutcome(status="committed", summary=summary, commit=commit, draft=draft if moves_draft else None)


def _note_lone_push(context: Context) -> None:
    """Only this process knows of the server's limit, and it may die before the job ends."""
    context.job.progress.pushed_without_receipt = True
    context.store.save_progress()


def _may_lack_receipt(job: JobRecord) -> bool:
    """A landing may have left no receipt if the job says so, or if Redis may have forgotten what the job did."""
    return job.progress.pushed_without_receipt or job.in_doubt or job.redis_started_at > _since(job)


def _since(job: JobRecord) -> float:
    """A key gives the same job id each time. A landing before this time was that of a job whose key has expired."""
    return job.submitted_at - ((job.result_ttl or 0) if job.request.key else 0)
