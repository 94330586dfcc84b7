"""Merge: put the job's change on the branch's tip, or on the candidate of the job ahead."""

from typing import NamedTuple

from patchkiln.git.merging import MergeConflict
from patchkiln.jobs.job import Change, JobOutcome, rejected
from patchkiln.pipeline.context import Context


class Unchanged(NamedTuple):
    """The commit already has all that the job would write."""

    commit: str

    @property
    def outcome(self) -> JobOutcome:
        summary = f"Nothing was committed: {self.commit[:12]} already has these files."
        return JobOutcome(status="unchanged", summary=summary)


def merge(context: Context, change: Change, parent: str, tip: str | None) -> Change | Unchanged | JobOutcome:
    """The change as one commit on `parent`, or why there is none."""
    job, repository = context.job, context.repository
    if (expect := job.request.expect) and (tip != expect or parent != change.parent):
        cause = f"is at {tip[:12]}" if tip else "does not exist"
        cause += f", and {expect[:12]} was expected" if tip != expect else ", which is not the base of the change"
        return rejected("conflict", f"Rejected: {job.branch} {cause}.")
    try:
        candidate = context.candidates.put_on(change, parent)
    except MergeConflict as conflict:
        summary = f"Rejected: {job.branch} has changes that conflict with this one.\n{conflict.text}"
        return rejected("conflict", summary, list(conflict.paths))
    present = tip if job.request.replace and tip and candidate != parent else parent
    if repository.tree_id(candidate) == repository.tree_id(present):
        return Unchanged(present)
    if job.request.replace and tip:
        if job.branch == repository.default_branch():
            return rejected("policy", "Rejected by policy: the default branch is never replaced.")
        # "Update branch" may have merged in more of the default branch than the base has. Those commits stay there.
        if commit := repository.others_work(tip, [parent, context.default_tip()], context.config.committer):
            return rejected("conflict", f"Rejected: replacing {job.branch} would drop {commit}.")
    return Change(parent, candidate)
