"""The few lines about the checks that a model reads."""

from collections import defaultdict
from collections.abc import Mapping

from patchkiln.config.policy import holds_tests
from patchkiln.gate.assessing import Assessment, CheckRun
from patchkiln.gate.comparing import function_of, tests_run
from patchkiln.gate.report import NOT_LOADED
from patchkiln.results import Failure
from patchkiln.text import clip, count, excerpt, plain, some

MAX_SUMMARY = 6000
_MOST_FAILURES = 10
_MOST_SKIPPED = 8  # a monorepo may have hundreds
_MOST_CHANGED = 3
_ON_PURPOSE = (
    "  Keep them running. If they are meant to go, a person can allow it: submit the job with require_approval "
    '(--require-approval), or set vanished_tests = "approve" in patchkiln.toml.'
)


def summarize(assessments: list[Assessment], unmet: Mapping[str, str]) -> str:
    failed = [assessment for assessment in assessments if assessment.objection]
    room = max(4000 // max(len(failed), 1), 400)
    lines = [line for assessment in failed for line in _failed(assessment, room)]
    if unmet:
        lines.append("must_pass: " + some([f"{test} {why}" for test, why in unmet.items()], _MOST_FAILURES) + ".")
    kept = [assessment for assessment in assessments if not assessment.objection]
    by_status: dict[str, list[Assessment]] = defaultdict(list)
    for assessment in kept:
        by_status[assessment.run.result.status].append(assessment)
    stopped, skipped = (by_status.pop(status, []) for status in ("stopped", "skipped"))
    if passed := [_passed(assessment) for assessment in kept if assessment.run.result.status in by_status]:
        lines.append(f"Passed: {', '.join(passed)}.")
    if stopped:
        lines.append(f"Stopped once the batch had failed, so they may fail too: {_names(stopped)}.")
    if skipped:
        lines.append(f"Did not run: {some([one.run.result.name for one in skipped], _MOST_SKIPPED)}.")
    lines += [line for assessment in assessments for line in _failing_differently(assessment)]
    return clip(plain("\n".join(lines)), MAX_SUMMARY) or "No checks ran."


def _names(assessments: list[Assessment]) -> str:
    return ", ".join(assessment.run.result.name for assessment in assessments)


def _failed(assessment: Assessment, room: int) -> list[str]:
    run, comparison, counted = assessment.run, assessment.comparison, assessment.counted
    remarks = _remarks(assessment)
    lines = [f"Check {run.result.name} failed: {assessment.objection}{remarks}."]
    if run.result.limit:
        lines.append(f"  {run.result.limit}")
    shown, told = 0, set()
    for first, *others in _grouped(counted, run)[:_MOST_FAILURES]:
        text = _describe(first, len(others), is_told=first.message in told)
        if shown and len(text) > room:
            break
        lines.append(text)
        told.add(first.message)
        room -= len(text)
        shown += 1 + len(others)
    if shown < len(counted):
        lines.append(f"  and {len(counted) - shown} more")
    if comparison.vanished:
        lines.append(f"  Gone, skipped or now expected to fail, though they ran before: {some(comparison.vanished)}")
        lines.append(_ON_PURPOSE)
    # A build error or a crash is told in the log alone.
    problem = run.report and run.report.problem
    located = problem == NOT_LOADED and all(failure.line for failure in counted)
    explained = (counted or comparison.vanished) and (located or not problem)
    if not explained and room > 100 and (log := excerpt(run.result.log, min(room, 1000 if shown else 2000))):
        lines += ["  From the log:", *(f"    {line}" for line in log.split("\n"))]
    return lines


def _failing_differently(assessment: Assessment) -> list[str]:
    changed, name = assessment.failing_differently, assessment.run.result.name
    lines = [f"In check {name}, these tests were failing already, but now fail in another way:"] if changed else []
    for old, new in changed[:_MOST_CHANGED]:
        was = clip(old.message.partition("\n")[0], 120)
        lines += [_describe(new, 0, is_told=False), f"      Before the change: {was}"]
    if others := changed[_MOST_CHANGED:]:
        lines.append(f"  and {some([new.id for _, new in others], _MOST_FAILURES)}")
    return lines


def _grouped(failures: list[Failure], run: CheckRun) -> list[list[Failure]]:
    """The cases of one test go together, so that they do not crowd out other tests. Each finding needs its own line."""
    are_tests = run.report and holds_tests(run.report.kind)
    groups: dict[object, list[Failure]] = {}
    for index, failure in enumerate(failures):
        groups.setdefault((function_of(failure.id), failure.line) if are_tests else index, []).append(failure)
    return list(groups.values())


def _describe(failure: Failure, other_cases: int, *, is_told: bool) -> str:
    text = f"  {clip(failure.id, 300)}" + (f" {clip(failure.subtest, 100)}" if failure.subtest else "")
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
    vanished = assessment.comparison.vanished
    return assessment.run.result.name + _remarks(
        assessment,
        "flaky: it passed on a retry" if assessment.run.result.flaky else "",
        f"gone or skipped: {some(vanished)}" if vanished else "",
    )


def _remarks(assessment: Assessment, *more: str) -> str:
    comparison, report = assessment.comparison, assessment.run.report
    if assessment.run.result.status == "stopped":
        return " (it was stopped early, so not all its tests ran)"
    counts = "counted, since all_pass was asked for" if assessment.old_ones_count else "not counted"
    remarks = [
        f"{count(len(tests_run(report)), 'test')} ran"
        if report and assessment.has_tests and not report.problem
        else "",
        f"{len(report.skipped):,} skipped" if report and report.skipped else "",
        f"{len(comparison.renamed):,} renamed or moved" if comparison.renamed else "",
        f"{count(len(comparison.old), 'older failure')} {counts}" if comparison.old else "",
        f"{len(comparison.fixed)} fixed" if comparison.fixed else "",
        assessment.caveat,
        *more,
    ]
    return f" ({'; '.join(filter(None, remarks))})" if any(remarks) else ""
