"""The resolve stage: from the job's calls or draft to one commit that holds the whole change."""

from patchkiln.errors import ConfigError
from patchkiln.git.unified import apply_unified
from patchkiln.jobs.record import CallNote, Frame, rejected
from patchkiln.names import encodable
from patchkiln.patch.resolve import resolve
from patchkiln.pipeline.attempt import Attempt, Ended

MAX_SUMMARISED_CALLS = 5


def pin_base(attempt: Attempt) -> Frame:
    job = attempt.job
    if job.draft:
        attempt.candidates.need(job.draft.head)
        return job.draft.frames[-1]
    request = job.request
    if revision := request.base or (None if request.replace else request.expect):
        return attempt.candidates.locate(revision)
    # A branch that is being replaced is no base for its replacement.
    tip = (None if request.replace else attempt.tip()) or attempt.default_tip()
    return Frame(tip, tip)


def resolve_job(attempt: Attempt) -> None:
    progress = attempt.job.progress
    if progress.root is None or progress.base is None:
        progress.root, progress.base = pin_base(attempt)
    attempt.candidates.need(progress.base)
    head = apply_calls(attempt, progress.base) if attempt.job.request.calls else progress.base
    if progress.base != progress.root:
        head = attempt.candidates.replay(Frame(progress.root, head), onto=progress.root)
    progress.own = progress.candidate = head


def apply_calls(attempt: Attempt, base: str) -> str:
    """The commit that the job's calls make of `base`, which is `base` itself if they change nothing."""
    job = attempt.job
    try:
        policy = attempt.policy(attempt.tip())
    except ConfigError:  # these calls may be the ones that repair it
        policy = attempt.config.policy(None)
    resolution = resolve(
        job.request.calls,
        attempt.repository.tree(base),
        ambiguous=policy.ambiguous,
        # A whole-file write has no context to show that its sender read the file, so the sender must pin the base.
        may_overwrite=bool(job.request.base or job.request.expect or job.draft),
        apply_unified=apply_unified,
    )
    notes = job.progress.notes = [
        CallNote(state=call.state, paths=[encodable(path) for path in call.paths], text=encodable(call.text))
        for call in resolution.reports
    ]
    if resolution.ok:
        return attempt.candidates.make(base, resolution.changes) if resolution.changes else base

    failed = [note for note in notes if note.state == "failed"]
    if not job.draft:
        _mention_uncommitted(attempt, failed)
    headline = f"Rejected: {len(failed)} of {len(notes)} calls did not apply, so nothing was changed."
    raise Ended(rejected("patch_failed", "\n".join([headline, *(note.text for note in failed[:MAX_SUMMARISED_CALLS])])))


def _mention_uncommitted(attempt: Attempt, failed: list[CallNote]) -> None:
    dirty = set(attempt.repository.uncommitted([path for note in failed for path in note.paths]))
    for note in failed:
        if paths := sorted(dirty.intersection(note.paths)):
            note.text += (
                f"\nThe work tree has uncommitted changes to {', '.join(paths)}. Patchkiln reads committed files, "
                "so commit those changes first if the patch was written against them."
            )
