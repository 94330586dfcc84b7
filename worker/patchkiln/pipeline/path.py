"""The stages in their order."""

from patchkiln.gate.verdict import Verdict
from patchkiln.jobs import steps
from patchkiln.jobs.record import Ending, Frame, rejected
from patchkiln.pipeline.attempt import Attempt, Ended
from patchkiln.pipeline.drafts import edit
from patchkiln.pipeline.judging import Case, amend
from patchkiln.pipeline.landing import land, take_turns
from patchkiln.pipeline.resolving import resolve_job
from patchkiln.pipeline.views import view


def follow(attempt: Attempt) -> Ending:
    """Take the job from wherever its progress stands to an ending."""
    progress, step = attempt.job.progress, attempt.job.request.step
    if isinstance(step, steps.View):
        return view(attempt, step)
    if isinstance(step, steps.Edit):
        return edit(attempt, step)

    with attempt.stage("fetch"):
        attempt.repository.refresh()
    # An earlier attempt may have moved the branch, so that is settled before anything else.
    if progress.landing and (ending := land(attempt, progress.landing)):
        return ending
    _refuse_closed_branch(attempt)
    if progress.own is None:
        with attempt.stage("resolve"):
            resolve_job(attempt)
    assert progress.root and progress.own
    attempt.candidates.need(progress.own)

    if isinstance(step, steps.Exec):
        return _execute(attempt, step, progress.root, progress.own)
    change = Frame(progress.root, amend(attempt, progress.root, progress.own))
    return _check_draft(attempt, step, change) if isinstance(step, steps.Check) else take_turns(attempt, change)


def _refuse_closed_branch(attempt: Attempt) -> None:
    branch, repository = attempt.job.branch, attempt.repository
    if branch is None or not attempt.job.request.lands:
        return
    if not attempt.config.may_land(branch):
        allowed = ", ".join([*attempt.config.branches, "patchkiln/*"])
        raise Ended(rejected("policy", f"Rejected by policy: jobs may land on {allowed}, but not on {branch}."))
    if not attempt.own_hand and repository.checked_out(branch):
        raise Ended(rejected("policy", f"Rejected by policy: {branch} is checked out in a work tree."))


def _draft_case(attempt: Attempt, change: Frame) -> Case:
    return Case.of(attempt, attempt.tip(), change.base, change.head, published=change.base)


def _check_draft(attempt: Attempt, step: steps.Check, change: Frame) -> Ending:
    case = _draft_case(attempt, change)
    case.admit()
    verdict = case.check()
    lines = [_draft_headline(verdict, step.args), verdict.summary]
    if case.commit == case.parent:
        lines.insert(1, "The draft has no changes.")
    if reasons := case.unapproved(verdict.approval_reasons):
        lines += ["Landing it will need approval.", *reasons]
    return Ending(status="verified", summary="\n".join(lines))


def _draft_headline(verdict: Verdict, extra_args: list[str]) -> str:
    if all(check.status == "skipped" for check in verdict.checks):
        outcome = "The draft was not checked"
    elif extra_args:
        outcome = "The checks passed with these arguments, which says nothing of a full run"
    elif any(check.status == "skipped" for check in verdict.checks):
        outcome = "The checks that ran passed, but not all of them ran"
    elif any(check.already_failing or check.vanished for check in verdict.checks):
        outcome = "The draft has no new failures"
    else:
        outcome = "The draft passed"
    return f"{outcome}. It is on no branch yet."


def _execute(attempt: Attempt, step: steps.Exec, root: str, own: str) -> Ending:
    case = _draft_case(attempt, Frame(root, own))
    if not case.policy.allow_exec:
        return rejected("policy", "Rejected by policy: the operator does not allow commands in this repository.")
    case.admit()
    limit = case.policy.limits.timeout
    with attempt.stage("check"):
        verdict = attempt.judge.execute(case.trial(), step.command, min(step.timeout or limit, limit))
    attempt.job.progress.verdict = verdict
    if verdict.reason:
        return rejected(verdict.reason, verdict.summary)
    return Ending(status="unchanged", summary=verdict.summary)
