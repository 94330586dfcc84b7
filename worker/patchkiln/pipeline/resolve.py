"""Resolve: from the job's calls or draft to one commit that holds the whole change."""

from typing import NamedTuple

from patchkiln.errors import ConfigError
from patchkiln.git import scratch
from patchkiln.jobs.job import CallNote, Change, JobOutcome, rejected
from patchkiln.patch.resolve import resolve
from patchkiln.pipeline.context import Context
from patchkiln.text import encodable
from patchkiln_sandbox.api import REPO, ROOT

MAX_SUMMARISED_CALLS = 5


class Start(NamedTuple):
    parent: str  # the nearest commit at or below the base that is on a branch
    base: str  # the commit that the model read


class Resolved(NamedTuple):
    notes: list[CallNote]  # one for each call
    candidate: str | None  # None if a call did not apply


def starting_point(context: Context) -> Start:
    job, request = context.job, context.job.request
    if job.draft:
        context.candidates.need(job.draft.head)
        return Start(*job.draft.history[-1])
    if revision := request.base or (None if request.replace else request.expect):
        return Start(*context.candidates.locate(revision))
    # A branch that is being replaced is no base for its replacement.
    tip = (None if request.replace else context.tip()) or context.default_tip()
    return Start(tip, tip)


def resolve_batch(context: Context, start: Start) -> Resolved:
    """The job's calls, with any earlier edits that the base holds, as one commit on `start.parent`."""
    base = start.base
    context.candidates.need(base)
    notes, candidate = apply_calls(context, start) if context.job.request.calls else ([], base)
    if candidate and base != start.parent:
        candidate = context.candidates.replay(Change(start.parent, candidate), onto=start.parent)
    return Resolved(notes, candidate)


def roots(context: Context) -> list[str]:
    """The folders that stand for the repository in an absolute path. The one that the model knows best is first."""
    job, repository = context.job, context.repository
    given = job.request.root or (job.draft and job.draft.root)
    own = repository.owns_work_tree and repository.source.path  # only `patchkiln run` shares a disk with its caller
    return [str(root) for root in (given, own, f"{ROOT}/{REPO}") if root]


def apply_calls(context: Context, start: Start) -> Resolved:
    """The commit that the job's calls make of the base, which is the base itself if they change nothing."""
    job, base = context.job, start.base
    try:
        policy = context.policy_at(context.tip())
    except ConfigError:  # these calls may be the ones that repair it
        policy = context.config.policy(None)
    resolution = resolve(
        job.request.calls,
        context.repository.tree(base),
        scratch,
        roots=roots(context),
        published=context.repository.tree(start.parent),
        ambiguous=policy.ambiguous,
        # A whole-file write has no context to show that its sender read the file, so the sender must pin the base.
        may_overwrite=bool(job.request.base or job.request.expect or job.draft),
    )
    notes = [
        CallNote(state=call.state, paths=[encodable(path) for path in call.paths], text=encodable(call.text))
        for call in resolution.reports
    ]
    if resolution.ok:
        return Resolved(notes, context.candidates.make(base, resolution.changes) if resolution.changes else base)
    if not job.draft:
        _mention_uncommitted(context, [note for note in notes if note.state == "failed"])
    return Resolved(notes, None)


def patch_failed(notes: list[CallNote]) -> JobOutcome:
    failed = [note.text for note in notes if note.state == "failed"]
    headline = f"Rejected: {len(failed)} of {len(notes)} calls did not apply, so nothing was changed."
    return rejected("patch_failed", "\n".join([headline, *failed[:MAX_SUMMARISED_CALLS]]))


def _mention_uncommitted(context: Context, failed: list[CallNote]) -> None:
    dirty = set(context.repository.uncommitted([path for note in failed for path in note.paths]))
    for note in failed:
        if paths := sorted(dirty.intersection(note.paths)):
            note.text += (
                f"\nThe work tree has uncommitted changes to {', '.join(paths)}. Patchkiln reads committed files, "
                "so commit those changes first if the patch was written against them."
            )
