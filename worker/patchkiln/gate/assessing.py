"""Whether one check's run counts against the batch."""

import re
from dataclasses import dataclass, field, replace

from patchkiln.config.policy import Check, Policy, holds_tests
from patchkiln.gate.comparing import Comparison, compare, fails_alike
from patchkiln.gate.diff import BatchDiff
from patchkiln.gate.report import Report
from patchkiln.results import CheckResult, Failure, Model
from patchkiln.text import count, tail

# From here up, an exit status comes from timeout(1), the shell or a signal, and not from the tool.
_FIRST_CRASH_STATUS = 124
# Reports do not say that a runner stopped at its first failure. Its last words or its options do.
_STOPPED_EARLY = re.compile(r"^!+ .*(stopping after|Interrupt|Exit)|tests? (was|were) not run due to", re.M)
# A check of several commands prints this if it ends early, by `&&` or `set -e`. See workspace/commands.py.
CHAIN_BROKE = "[A part of this command failed, so the parts after it did not run.]"
_FAIL_FAST_OPTION = re.compile(r"\s--?(fail-?fast|bail)\b(?![= ](false|0))")


class CheckRun(Model):
    result: CheckResult  # its status comes from the exit status alone
    report: Report | None = None

    @property
    def has_faults(self) -> bool:
        return self.result.status == "failed" or bool(self.report and self.report.failures)


@dataclass(frozen=True)
class Assessment:
    run: CheckRun
    comparison: Comparison = field(default_factory=Comparison)
    objection: str | None = None  # why the run counts against the batch, as a clause
    caveat: str | None = None  # what kept it from being compared with the parent's
    compared: bool = False  # with a complete run of the parent
    blind: bool = False  # a test that the batch took away may have gone unseen
    old_ones_count: bool = False  # the caller asked for `all_pass`

    @property
    def counted(self) -> list[Failure]:
        """The failures that count against the batch."""
        return [*self.comparison.new, *(now for _, now in self.comparison.old if self.old_ones_count)]

    @property
    def has_tests(self) -> bool:
        return self.run.report is not None and holds_tests(self.run.report.kind)

    @property
    def failing_differently(self) -> list[tuple[Failure, Failure]]:
        """The tests that were red on the parent and now fail in another way."""
        return [pair for pair in self.comparison.old if self.has_tests and not fails_alike(*pair)]

    def excusing_nothing(self) -> "Assessment":
        """The comparison stays, since it is what shows that a batch has removed a failing test and not fixed it."""
        if not self.comparison.old or (self.run.result.status == "passed" and not self.has_tests):
            return self
        strict = replace(self, old_ones_count=True)
        return replace(strict, objection=count(len(strict.counted), "failure" if self.has_tests else "finding"))


def needs_baseline(policy: Policy, check: Check) -> bool:
    return policy.gate == "no_new_failures" and check.report is not None


def assess(policy: Policy, diff: BatchDiff, run: CheckRun, baseline: CheckRun | None) -> Assessment:
    """`baseline` is the same check's run on the parent."""
    check = policy.checks.get(run.result.name)
    if run.result.status == "skipped":
        return Assessment(run)
    if run.result.status == "stopped":  # its report has only the failures that are known to count
        new = run.report.failures if run.report else []
        noun = "new failure" if baseline else "failure"
        return Assessment(run, Comparison(new=new), count(len(new), noun) if new else None)
    if check and check.report and not run.report:
        run = CheckRun(result=run.result, report=Report(kind=check.report, problem="its report is missing"))
    uncompared = Assessment(run, Comparison(new=run.report.failures if run.report else []))
    if unfinished := _unfinished(run):
        is_old = baseline and baseline.report and run.report and _same_trouble(baseline.report, run.report, diff)
        return replace(
            uncompared, objection=unfinished, caveat="the parent commit has this fault too" if is_old else None
        )
    if not (check and run.report and needs_baseline(policy, check)):
        return _on_its_own(uncompared)
    if not (baseline or holds_tests(check.report) or run.has_faults):  # the parent could change nothing
        return uncompared

    if not (baseline and baseline.report) or _unfinished(baseline):
        # Nothing is excused, but a test that the parent is known to have passed must still be there.
        known = Report(kind=run.report.kind, passed=baseline.report.passed if baseline and baseline.report else [])
        cause = (baseline and _unfinished(baseline)) or "it gave no report"
        caveat = f"not compared with the parent commit, where {cause}"
        assessment = Assessment(run, compare(known, run.report, diff), caveat=caveat, blind=holds_tests(check.report))
        assessment = _on_its_own(assessment)
    elif run.report.capped or baseline.report.capped:
        caveat = "the linter cut its list of findings short, so none is excused; turn its limit off"
        assessment = _on_its_own(replace(uncompared, caveat=caveat))
    else:
        comparison = compare(baseline.report, run.report, diff)
        noun = "new failure" if holds_tests(check.report) else "new finding"
        objection = count(len(comparison.new), noun) if comparison.new else _unexplained(check, run, baseline)
        assessment = Assessment(run, comparison, objection, compared=True)
    vanished = assessment.comparison.vanished
    if vanished and policy.vanished_tests == "reject" and not assessment.objection:
        return replace(assessment, objection=f"{count(len(vanished), 'test')} no longer ran")
    return assessment


def _same_trouble(before: Report, after: Report, diff: BatchDiff) -> bool:
    if not (after.problem and after.failures) or before.problem != after.problem:
        return False
    return not compare(before, after, diff).new


def _on_its_own(assessment: Assessment) -> Assessment:
    result, failures, tests = assessment.run.result, assessment.comparison.new, assessment.has_tests
    # A failed test counts even behind exit status 0, which a pipe gives. A linter's status says if its findings matter.
    if result.status == "passed" and not (tests and failures):
        return replace(assessment, comparison=replace(assessment.comparison, new=[]))
    found = count(len(failures), "failure" if tests else "finding")
    return replace(assessment, objection=found if failures else f"exit status {result.exit_code}")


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
    old_failures = len(baseline.report.failures)
    if run.result.status != "passed":
        if run.report.lacks_coverage and not baseline.report.lacks_coverage:
            return "its coverage has fallen below the required level"
        if not failures:
            return f"exit status {status}, though its report shows no failure"
        if status is None or not 0 < status < _FIRST_CRASH_STATUS:
            return f"it crashed with exit status {status}"
        counts_failures = (status, old_status) == (failures, old_failures)  # as Mocha does
        # Pylint sets one bit for each kind of finding, so fixing the last of a kind clears a bit.
        clears_a_bit = (
            not holds_tests(check.report) and failures < old_failures and status | (old_status or 0) == old_status
        )
        # For the same errors, tsc exits with 1 or 2 by whether it had a cache.
        is_tsc = {status, old_status} == {1, 2} and all(re.fullmatch(r"TS\d+", one.id) for one in run.report.failures)
        if status != old_status and not (counts_failures or clears_a_bit or is_tsc):
            return f"exit status {status}, where the parent commit's was {old_status}"
    if failures and CHAIN_BROKE in tail(run.result.log):
        return "an old failure kept a later command from running; give each tool a check of its own"
    if failures and _stops_at_a_failure(check.run, run.result.log):
        return "it stopped at a failure that the parent commit has too, so the tests after it did not run"
    return None


def _stops_at_a_failure(command: str, log: str) -> bool:
    # npm prints the script that it runs.
    commands = " ".join([command, *(line for line in log[:2000].split("\n") if line.startswith("> "))])
    return bool(
        _STOPPED_EARLY.search(tail(log)) or (_FAIL_FAST_OPTION.search(commands) and "--no-bail" not in commands)
    )
