"""The few lines about the checks that a model reads."""

from collections.abc import Mapping

from patchkiln.gate.assessing import Assessment, CheckRun
from patchkiln.gate.comparing import function_of
from patchkiln.gate.report import NOT_LOADED
from patchkiln.gate.text import clip, count, excerpt, plain, some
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
    shown, told = 0, set()
    for first, *others in _grouped(difference.new, run)[:_MOST_FAILURES]:
        text = _describe(first, len(others), is_told=first.message in told)
        if shown and len(text) > room:
            break
        lines.append(text)
        told.add(first.message)
        room -= len(text)
        shown += 1 + len(others)
    if shown < len(difference.new):
        lines.append(f"  and {len(difference.new) - shown} more")
    if difference.vanished:
        lines.append(f"  Gone or skipped, though they ran before; keep them running: {some(difference.vanished)}")
    # A build error or a crash is told in the log alone.
    problem = run.report and run.report.problem
    located = problem == NOT_LOADED and all(failure.line for failure in difference.new)
    explained = (difference.new or difference.vanished) and (located or not problem)
    if not explained and room > 100 and (log := excerpt(run.result.log, min(room, 1000 if shown else 2000))):
        lines += ["  From the log:", *(f"    {line}" for line in log.split("\n"))]
    return lines


def _grouped(failures: list[Failure], run: CheckRun) -> list[list[Failure]]:
    """The cases of one test go together, so that they do not crowd out other tests. Each finding needs its own line."""
    are_tests = run.report and run.report.kind == "junit"
    groups: dict[object, list[Failure]] = {}
    for index, failure in enumerate(failures):
        groups.setdefault((function_of(failure.id), failure.line) if are_tests else index, []).append(failure)
    return list(groups.values())


def _describe(failure: Failure, other_cases: int, *, is_told: bool) -> str:
    text = f"  {clip(failure.id, 300)}"
    if failure.file and failure.id.partition("::")[0] != failure.file:
        text += f" at {clip(failure.file, 200)}" + (f":{failure.line}" if failure.line else "")
    elif failure.line:
        text += f" at line {failure.line}"
    if other_cases:
        text += f" (and {count(other_cases, 'more case')})"
    if failure.message:
        text += ": " + (clip(failure.message.partition("\n")[0], 80) if is_told else failure.message)
    return text.replace("\n", "\n      ")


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
