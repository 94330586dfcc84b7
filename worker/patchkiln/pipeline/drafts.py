"""The steps that change a draft, and the words for a draft that was checked. None of this moves a branch."""

from typing import NamedTuple

from patchkiln.errors import BadRequest, ConfigError
from patchkiln.gate.verdict import Verdict
from patchkiln.git.merging import MergeConflict
from patchkiln.jobs import steps
from patchkiln.jobs.job import CallNote, Change, DraftState, JobOutcome, rejected
from patchkiln.pipeline.candidates import PULL_REQUEST_REF
from patchkiln.pipeline.context import Context
from patchkiln.pipeline.resolve import Start, apply_calls, patch_failed
from patchkiln.tree import FAILED_BRANCHES

UNDO_DEPTH = 100


class Edited(NamedTuple):
    outcome: JobOutcome  # with the draft's new state, if the step worked
    notes: tuple[CallNote, ...] = ()


def edit(context: Context, step: steps.Edit, start: Start) -> Edited:
    if isinstance(step, steps.Open):
        return Edited(_open(context, step, start))
    draft = context.job.draft
    assert draft
    match step:
        case steps.Apply():
            notes, candidate = apply_calls(context, start)
            if candidate is None:
                return Edited(patch_failed(notes), tuple(notes))
            change = Change(start.parent, candidate)
            history = draft.history if candidate == start.base else [*draft.history[-UNDO_DEPTH:], change]
            summary = "Staged in the draft, which is on no branch until it lands."
            return Edited(_staged(draft, history, summary), tuple(notes))
        case steps.Undo():
            if len(draft.history) == 1:
                raise BadRequest("The draft has no step to undo.")
            context.candidates.need(draft.history[-2].candidate)
            return Edited(_staged(draft, draft.history[:-1], "The draft's last step was undone."))
        case steps.Rebase():
            return Edited(_rebase(context, draft, step.onto or draft.origin))


def checked(step: steps.RunChecks, change: Change, verdict: Verdict) -> str:
    """The headline for a draft that the gate did not reject. It has passed only if all its checks ran and passed."""
    if all(check.status == "skipped" for check in verdict.checks):
        outcome = "The draft was not checked"
    elif step.args:
        outcome = "The checks passed with these arguments, which says nothing of a full run"
    elif any(check.status == "skipped" for check in verdict.checks):
        outcome = "The checks that ran passed, but not all of them ran"
    elif any(check.already_failing or check.vanished for check in verdict.checks):
        outcome = "The draft has no new failures"
    else:
        outcome = "The draft passed"
    return f"{outcome}. It is on no branch yet." + "\nThe draft has no changes." * (change.candidate == change.parent)


def _open(context: Context, step: steps.Open, start: Start) -> JobOutcome:
    job = context.job
    # A candidate expires with the job that made it, so the draft starts from a copy of its own.
    copy = context.candidates.replay(Change(start.parent, start.base), onto=start.parent)
    origin = context.repository.branch_named(base) if (base := job.request.base) else None
    if origin and origin.startswith(FAILED_BRANCHES):  # that branch's work is in the draft, not below it
        origin = None
    if base and not origin and PULL_REQUEST_REF.fullmatch(base) and start.parent == start.base:
        origin = base  # its head is on a branch, which `rebase` follows by this name
    draft = DraftState(id=job.id, repo=job.request.repo, origin=origin, ttl=step.ttl, root=job.request.root, history=[])
    return _staged(_with_policy(context, draft), [Change(start.parent, copy)], f"Opened a draft at {start.base[:12]}.")


def _rebase(context: Context, draft: DraftState, revision: str | None) -> JobOutcome:
    context.repository.refresh()
    on_branch, onto = context.candidates.locate(revision or context.default_tip())
    if on_branch != onto:
        raise BadRequest("A draft can be rebased only onto a commit that is on a branch or tag.")
    try:
        change = Change(onto, context.candidates.replay(draft.history[-1], onto))
    except MergeConflict as conflict:
        return rejected("conflict", f"The draft conflicts with {onto[:12]}, and stays as it was.\n{conflict.text}")
    history = [*draft.history[-UNDO_DEPTH:], change]
    return _staged(_with_policy(context, draft), history, f"The draft is now based on {onto[:12]}.")


def _with_policy(context: Context, draft: DraftState) -> DraftState:
    """Note what the model's tools may offer."""
    try:
        policy = context.policy_at(context.tip())
    except ConfigError:  # the draft may be meant to repair it
        policy = context.config.policy(None)
    checks = {name: check.run for name, check in policy.checks.items()}
    return draft.model_copy(update={"checks": checks, "allow_exec": policy.allow_exec})


def _staged(draft: DraftState, history: list[Change], summary: str) -> JobOutcome:
    return JobOutcome(status="staged", summary=summary, draft=draft.model_copy(update={"history": history}))
