"""The steps that change a draft. None of them runs anything or moves a branch."""

from patchkiln.errors import BadRequest
from patchkiln.git.merging import MergeConflict
from patchkiln.jobs import steps
from patchkiln.jobs.record import DraftState, Ending, Frame, rejected
from patchkiln.pipeline.attempt import Attempt
from patchkiln.pipeline.resolving import apply_calls, pin_base

UNDO_DEPTH = 100


def edit(attempt: Attempt, step: steps.Edit) -> Ending:
    if isinstance(step, steps.Open):
        return _open(attempt, step)
    draft = attempt.job.draft
    assert draft
    base, head = pin_base(attempt)
    attempt.job.progress.base = head
    match step:
        case steps.Apply():
            frame = Frame(base, apply_calls(attempt, head))
            frames = draft.frames if frame.head == head else [*draft.frames[-UNDO_DEPTH:], frame]
            return _staged(attempt, draft, frames, "Staged in the draft, which is on no branch until it lands.")
        case steps.Undo():
            if len(draft.frames) == 1:
                raise BadRequest("The draft has no step to undo.")
            attempt.candidates.need(draft.frames[-2].head)
            return _staged(attempt, draft, draft.frames[:-1], "The draft's last step was undone.")
        case steps.Rebase():
            return _rebase(attempt, draft, step.onto or draft.origin)


def _open(attempt: Attempt, step: steps.Open) -> Ending:
    job = attempt.job
    attempt.repository.refresh()
    start = pin_base(attempt)
    job.progress.base = start.head
    # A candidate expires with the job that made it, so the draft starts from a copy of its own.
    head = attempt.candidates.replay(start, onto=start.base)
    origin = job.request.base if job.request.base and attempt.repository.tip(job.request.base) else None
    draft = DraftState(id=job.id, repo=job.request.repo, origin=origin, ttl=step.ttl, frames=[])
    return _staged(attempt, draft, [Frame(start.base, head)], f"Opened a draft at {start.head[:12]}.")


def _rebase(attempt: Attempt, draft: DraftState, revision: str | None) -> Ending:
    attempt.repository.refresh()
    base, onto = attempt.candidates.locate(revision or attempt.default_tip())
    if base != onto:
        raise BadRequest("A draft can be rebased only onto a commit that is on a branch or tag.")
    try:
        frame = Frame(onto, attempt.candidates.replay(draft.frames[-1], onto))
    except MergeConflict as conflict:
        return rejected("conflict", f"The draft conflicts with {onto[:12]}, and stays as it was.\n{conflict.text}")
    return _staged(attempt, draft, [*draft.frames[-UNDO_DEPTH:], frame], f"The draft is now based on {onto[:12]}.")


def _staged(attempt: Attempt, draft: DraftState, frames: list[Frame], summary: str) -> Ending:
    attempt.job.progress.candidate = frames[-1].head
    return Ending(status="staged", summary=summary, draft=draft.model_copy(update={"frames": frames}))
