"""The few lines about the checks that a model reads."""

from collections.abc import Mapping

from patchkiln.gate.assessing import Assessment
from patchkiln.gate.text import clip, count, plain, some, tail
from patchkiln.results import Failure

MAX_SUMMARY = 6000
_MOST_FAILURES = 10


def summarize(assessments: list[Assessment], unmet: Mapping[str, str]) -> str:
    failed = [assessment for assessment in assessments if assessment.objection]
    room = max(4000 // max(len(failed), 1), 400)
    lines = [line for assessment in failed for line in _failed(assessment, room)]
    if unmet:
        lines.append("must_pass: " + some([f"{test} {why}" for test, why in unmet.items()], _MOST_FAILURES) + ".")
    kept = [assessment for assessment in assessments if not assessment.objection]
    if passed := [_passed(assessment) for assessment in kept if assessment.run.result.status != "skipped"]:
        lines.append(f"Passed: {', '.join(passed)}.")
    if skipped := [assessment.run.result.name for assessment in kept if assessment.run.result.status == "skipped"]:
        lines.append(f"Skipped: {', '.join(skipped)}.")
    return clip(plain("\n".join(lines)), MAX_SUMMARY) or "No checks ran."


def _failed(assessment: Assessment, room: int) -> list[str]:
    run, difference = assessment.run, assessment.difference
    remarks = _remarks(assessment)
    lines = [f"Check {run.result.name} failed: {assessment.objection}{remarks}."]
    shown = 0
    for text in map(_describe, difference.new[:_MOST_FAILURES]):
        if shown and len(text) > room:
            break
        lines.append(text)
        room -= len(text)
        shown += 1
    if shown < len(difference.new):
        lines.append(f"  and {len(difference.new) - shown} more")
    if difference.vanished:
        lines.append(f"  Gone or skipped, though they ran before; keep them running: {some(difference.vanished)}")
    # A build error or a crash is told in the log alone.
    explained = (difference.new or difference.vanished) and not (run.report and run.report.problem)
    if not explained and room > 100 and (log := tail(run.result.log, min(room, 1000 if shown else 2000))):
        lines += ["  The log ends:", *(f"    {line}" for line in log.split("\n"))]
    return lines


def _describe(failure: Failure) -> str:
    where = ":".join(str(part) for part in (failure.file, failure.line) if part) if failure.file else ""
    head = f"  {clip(failure.id, 300)}" + (f" at {clip(where, 200)}" if where else "")
    return f"{head}: {failure.message}".replace("\n", "\n      ") if failure.message else head


def _passed(assessment: Assessment) -> str:
    vanished = assessment.difference.vanished
    return assessment.run.result.name + _remarks(
        assessment,
        "flaky: it passed on a retry" if assessment.run.result.flaky else "",
        f"gone or skipped: {some(vanished)}" if vanished else "",
    )


def _remarks(assessment: Assessment, *more: str) -> str:
    difference = assessment.difference
    remarks = [
        f"{count(len(difference.already_failing), 'older failure')} not counted" if difference.already_failing else "",
        f"{len(difference.fixed)} fixed" if difference.fixed else "",
        assessment.caveat,
        *more,
    ]
    return f" ({'; '.join(filter(None, remarks))})" if any(remarks) else ""
