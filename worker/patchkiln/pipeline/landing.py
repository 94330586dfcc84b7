"""Take a job's change to the tip of its branch: merge, check, wait for its turn, and compare-and-swap."""

from patchkiln.errors import Fault
from patchkiln.git.landing import Moved, Refused
from patchkiln.git.merging import MergeConflict
from patchkiln.interrupt import Interrupted
from patchkiln.jobs.record import Ending, Frame, Landing, rejected
from patchkiln.pipeline.attempt import Attempt, Ended
from patchkiln.pipeline.judging import Case

MAX_MISSES = 20


class Overtaken(Exception):
    """The jobs ahead have changed, so this one needs a new parent."""


def take_turns(attempt: Attempt, change: Frame) -> Ending:
    """Judge the change on top of the jobs ahead, and act on the outcome only when they are gone.

    Every round starts afresh and remembers just the last verdict, so it may be entered after any crash or wait.
    """
    while True:
        try:
            if ending := _take_turn(attempt, change):
                return ending
        except Overtaken:
            pass
        except Interrupted:
            attempt.ledger.catch_up()
        attempt.repository.refresh()


def _take_turn(attempt: Attempt, change: Frame) -> Ending | None:
    place, request = attempt.ledger.place, attempt.job.request
    if place.first:
        outcome = _round(attempt, change)
        return outcome if isinstance(outcome, Ending) else land(attempt, outcome)
    if place.top and not (request.expect or request.replace):
        try:
            _round(attempt, change)
        except Fault as fault:
            if not fault.lasting:  # a lasting one may be the doing of a job ahead, and if not, it will come again
                raise
    attempt.ledger.wait_for_turn()
    return None


def land(attempt: Attempt, landing: Landing) -> Ending | None:
    """Move the branch, or find that it was moved for us. None if it has gone on without the commit."""
    job, ledger = attempt.job, attempt.ledger
    assert job.branch
    with attempt.stage("land"):
        job.progress.landing = landing
        ledger.begin_landing()
        # A commit whose parent is nowhere to be had is on no branch, and that parent is not the tip.
        outcome = (
            attempt.repository.land(job.branch, *landing, parent_is_old=not job.request.replace)
            if attempt.candidates.fetch(landing.commit)
            else Moved()
        )
    if isinstance(outcome, Refused):
        return rejected("push_refused", f"Rejected: {job.branch} could not be moved.\n{outcome.message}")
    if not isinstance(outcome, Moved):
        return _committed(attempt, landing.commit)
    job.progress.landing = None
    job.progress.misses += 1
    ledger.missed()
    if job.progress.misses >= MAX_MISSES:
        return rejected("conflict", f"Rejected: {job.branch} moved {MAX_MISSES} times while the checks ran.")
    return None


def _round(attempt: Attempt, change: Frame) -> Ending | Landing:
    job, ledger, tip = attempt.job, attempt.ledger, attempt.tip()
    place = ledger.place
    ahead = tip if place.first else place.top
    parent = change.base if ahead is None or job.request.replace else ahead
    attempt.candidates.need(parent)
    job.progress.candidate = change.head
    try:
        commit = _put_on(attempt, change, parent, tip)
        if place.first:
            job.progress.candidate = commit
        case = Case.of(attempt, ahead, parent, commit, published=tip or change.base)
        case.admit()
        # Nothing is built on a change that has failed, or will stop to wait for a person.
        hopeful = not case.unapproved() and (case.verdict is None or case.verdict.passed)
        _offer(attempt, parent, commit if hopeful else parent)
        verdict = case.check()
        if not job.request.lands:
            return _verified(case, verdict.summary, verdict.approval_reasons)
        case.ask(verdict.approval_reasons)
    except Ended as end:
        if not place.first:
            _offer(attempt, parent, parent)
        return end.ending
    return Landing(tip, commit)


def _offer(attempt: Attempt, parent: str, top: str) -> None:
    if not attempt.ledger.offer(parent, top):
        raise Overtaken


def _put_on(attempt: Attempt, change: Frame, parent: str, tip: str | None) -> str:
    job, repository = attempt.job, attempt.repository
    if (expect := job.request.expect) and (tip != expect or parent != change.base):
        cause = f"is at {tip[:12]}" if tip else "does not exist"
        cause += f", and {expect[:12]} was expected" if tip != expect else ", which is not the base of the change"
        raise Ended(rejected("conflict", f"Rejected: {job.branch} {cause}."))
    try:
        commit = change.head if parent == change.base else attempt.candidates.replay(change, parent)
    except MergeConflict as conflict:
        summary = f"Rejected: {job.branch} has changes that conflict with this one.\n{conflict.text}"
        raise Ended(rejected("conflict", summary, list(conflict.paths))) from None
    present = tip if job.request.replace and tip and commit != parent else parent
    if repository.tree_id(commit) == repository.tree_id(present):
        if attempt.ledger.place.first:
            job.progress.candidate = present
        summary = f"Nothing was committed: {present[:12]} already has these files."
        raise Ended(Ending(status="unchanged", summary=summary))
    if job.request.replace and tip:
        if job.branch == repository.default_branch():
            raise Ended(rejected("policy", "Rejected by policy: the default branch is never replaced."))
        if not repository.made_by_patchkiln(tip, keep=parent):
            raise Ended(rejected("conflict", f"Rejected: {job.branch} has commits that Patchkiln did not make."))
    return commit


def _verified(case: Case, summary: str, findings: list[str]) -> Ending:
    lines = [f"Verified as candidate {case.commit[:12]}, which is on no branch: nothing was committed.", summary]
    if reasons := case.unapproved(findings):
        lines += ["Landing it will need approval.", *reasons]
    return Ending(status="verified", summary="\n".join(filter(None, lines)))


def _committed(attempt: Attempt, commit: str) -> Ending:
    job = attempt.job
    assert job.progress.verdict
    summary = f"Committed as {commit[:12]} on {job.branch}.\n{job.progress.verdict.summary}".strip()
    draft = job.draft and job.draft.model_copy(update={"frames": [Frame(commit, commit)], "origin": job.branch})
    return Ending(status="committed", summary=summary, commit=commit, draft=draft)
