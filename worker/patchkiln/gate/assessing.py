"""Whether one check's run counts against the batch."""

import re
from dataclasses import dataclass, replace

from patchkiln.config.policy import Check, Policy
from patchkiln.gate.comparing import Difference, compare
from patchkiln.gate.report import Report
from patchkiln.gate.text import count, tail
from patchkiln.results import CheckResult, Model

# From here up, an exit status comes from timeout(1), the shell or a signal, and not from the tool.
_FIRST_CRASH_STATUS = 124
# Reports do not say that a runner stopped at its first failure. Its last words or its options do.
_STOPPED_EARLY = re.compile(r"^!+ .*(stopping after|Interrupt|Exit)|tests? (was|were) not run due to", re.M)
_FAIL_FAST_OPTION = re.compile(r"\s--?(fail-?fast|bail)\b(?![= ](false|0))")


class CheckRun(Model):
    result: CheckResult  # its status comes from the exit status alone
    report: Report | None = None


@dataclass(frozen=True)
class Assessment:
    run: CheckRun
    difference: Difference
    objection: str | None  # why the run counts against the batch, as a clause
    caveat: str | None = None  # what kept it from being compared with the parent's
    blind: bool = False  # a test that the batch took away may have gone unseen


def needs_baseline(policy: Policy, check: Check) -> bool:
    return policy.gate == "no_new_failures" and check.report is not None


def assess(policy: Policy, run: CheckRun, baseline: CheckRun | None) -> Assessment:
    check = policy.checks.get(run.result.name)
    if run.result.status == "skipped":
        return Assessment(run, Difference([], [], [], []), None)
    if check and check.report and not run.report:
        run = CheckRun(result=run.result, report=Report(kind=check.report, problem="its report is missing"))
    difference = Difference(run.report.failures if run.report else [], [], [], [])
    if unfinished := _unfinished(run):
        is_old = baseline and baseline.report and run.report and _same_trouble(baseline.report, run.report)
        return Assessment(run, difference, unfinished, "the parent commit has this fault too" if is_old else None)
    if not (check and run.report and needs_baseline(policy, check)):
        return _on_its_own(run, difference, None)

    if baseline and baseline.report and not _unfinished(baseline):
        difference = compare(baseline.report, run.report)
        noun = "new failure" if check.report == "junit" else "new finding"
        objection = count(len(difference.new), noun) if difference.new else _unexplained(check, run, baseline)
        assessment = Assessment(run, difference, objection)
    else:
        # Nothing is excused, but a test that the parent is known to have passed must still be there.
        known = Report(kind=run.report.kind, passed=baseline.report.passed if baseline and baseline.report else [])
        difference = difference._replace(vanished=compare(known, run.report).vanished)
        cause = (baseline and _unfinished(baseline)) or "it gave no report"
        assessment = _on_its_own(run, difference, f"not compared with the parent commit, where {cause}")
        assessment = replace(assessment, blind=check.report == "junit")
    if difference.vanished and policy.vanished_tests == "reject" and not assessment.objection:
        return Assessment(run, difference, f"{count(len(difference.vanished), 'test')} no longer ran")
    return assessment


def _same_trouble(before: Report, after: Report) -> bool:
    return bool(after.problem and after.failures) and before.problem == after.problem and not compare(before, after).new


def _on_its_own(run: CheckRun, difference: Difference, caveat: str | None) -> Assessment:
    tests = run.report is not None and run.report.kind == "junit"
    # A failed test counts even behind exit status 0, which a pipe gives. A linter's status says if its findings matter.
    if run.result.status == "passed" and not (tests and difference.new):
        return Assessment(run, difference._replace(new=[]), None, caveat)
    found = count(len(difference.new), "failure" if tests else "finding")
    return Assessment(run, difference, found if difference.new else f"exit status {run.result.exit_code}", caveat)


def _unfinished(run: CheckRun) -> str | None:
    """Why the run's results cannot be taken as complete."""
    result = run.result
    if result.status == "timed_out":
        return f"it timed out after {result.duration_ms / 1000:.0f} s"
    if result.status == "out_of_memory":
        return "it ran out of memory"
    if result.status == "skipped":
        return "it did not run"
    if run.report and run.report.problem:
        return f"{run.report.problem} (exit status {result.exit_code})"
    return None


def _unexplained(check: Check, run: CheckRun, baseline: CheckRun) -> str | None:
    """Why a run with no new failure in its report still cannot be put down to the old ones."""
    assert run.report and baseline.report
    status, old_status, failures = run.result.exit_code, baseline.result.exit_code, len(run.report.failures)
    if run.result.status != "passed":
        if not failures:
            return f"exit status {status}, though its report shows no failure"
        if status is None or not 0 < status < _FIRST_CRASH_STATUS:
            return f"it crashed with exit status {status}"
        counts_failures = (status, old_status) == (failures, len(baseline.report.failures))  # as Mocha does
        if status != old_status and not counts_failures:
            return f"exit status {status}, where the parent commit's was {old_status}"
    if failures and (_STOPPED_EARLY.search(tail(run.result.log)) or _FAIL_FAST_OPTION.search(check.run)):
        return "it stopped at a failure that the parent commit has too, so the tests after it did not run"
    return None
