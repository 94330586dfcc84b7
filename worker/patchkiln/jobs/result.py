"""Turn a job and its outcome into the result, with one honest answer for each call."""

from patchkiln.jobs.job import CallNote, Job, JobOutcome
from patchkiln.results import KEPT, OPEN, CallResult, CallState, JobResult
from patchkiln.text import encodable

_WHAT_NEXT = {
    "patch_failed": "Fix the failed calls, then send the whole batch again.",
    "checks_failed": "Fix the cause, then send the whole batch again, against the files as they were before it.",
    "setup_failed": "Fix the cause, then send the whole batch again, against the files as they were before it.",
    "conflict": "Read the files again, then send the whole batch against their current text.",
    "policy": "Send a batch that keeps to the policy, or tell the user why that cannot be done.",
    "denied": "Do not send the same change again; ask the user how to go on.",
    "push_refused": "Sending the same batch again will not help; tell the user.",
    "invalid_request": "The request around the batch must change; tell the user.",
    "error": "The same batch can be sent again as it is. If the same error comes back, tell the user.",
    "cancelled": "Send it again only if it is still wanted.",
}


def report(job: Job, outcome: JobOutcome) -> JobResult:
    request, progress = job.request, job.progress
    summary = outcome.summary
    if progress.fixes and outcome.status in KEPT:
        summary += f"\n{progress.fixes}"
    draft = outcome.draft or job.draft
    result = JobResult(
        job_id=job.id,
        status=outcome.status,
        reason=outcome.reason,
        summary=encodable(summary),
        repo=request.repo,
        base=progress.base,
        candidate=progress.candidate,
        commit=outcome.commit,
        branch=job.branch,
        diffstat=progress.diffstat,
        touched_tests=progress.touched_tests,
        approval=progress.approval,
        draft=draft.id if draft else None,
        head=draft.head if draft else None,
        text=outcome.text and encodable(outcome.text),
        submitted_at=job.submitted_at,
        submitted_by=request.by,
        attempts=job.attempts,
        timings={stage: round(milliseconds, 2) for stage, milliseconds in progress.timings.items()},
        metadata=request.metadata,
    )
    # A verdict on another commit, such as one built on a job that then failed, says nothing of this candidate.
    if (verdict := progress.verdict) and (progress.judged is None or progress.judged[0] == progress.candidate):
        result.checks, result.sandbox, result.warm = verdict.checks, verdict.sandbox, verdict.warm
    if request.calls and outcome.status not in OPEN:
        _answer_calls(job, set(map(encodable, outcome.blamed)), result)
    return result


def _answer_calls(job: Job, blamed: set[str], result: JobResult) -> None:
    calls = job.request.calls
    notes = job.progress.notes or [CallNote(state="applied", paths=[], text="")] * len(calls)
    headline, _, details = result.summary.partition("\n")
    advice = "" if result.ok else _WHAT_NEXT[result.reason or result.status]
    for index, (call, note) in enumerate(zip(calls, notes, strict=True)):
        state: CallState = note.state
        if state == "applied" and not result.ok:
            state = "rolled_back" if blamed.isdisjoint(note.paths) else "failed"
        if result.ok or note.state != "applied":
            parts = [note.text, headline]
        else:
            parts = ["Not applied: no call of this batch was kept.", headline]
        # The details can be long, and a model reads every output, so they are given once.
        if details and result.reason != "patch_failed":
            parts.append(f"See the output of {calls[0].call_id}." if index else details)
        result.calls.append(CallResult(call_id=call.call_id, state=state, paths=note.paths))
        result.outputs.append(call.output(result.ok, "\n".join(filter(None, [*parts, advice]))))
