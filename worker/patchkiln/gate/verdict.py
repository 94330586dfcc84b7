"""Turn the runs of a candidate's checks into yes or no."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from patchkiln.config.policy import Policy, holds_tests
from patchkiln.gate.assessing import Assessment, CheckRun, assess
from patchkiln.gate.diff import BatchDiff
from patchkiln.gate.report import NOT_LOADED
from patchkiln.gate.required import unmet
from patchkiln.gate.rules import only_tests
from patchkiln.gate.summary import summarize
from patchkiln.results import MAX_LISTED, CheckResult, Failure, Model
from patchkiln.text import clip, count, some

MAX_ID = 500  # a parameter can put a whole file into an id


class Verdict(Model):
    reason: Literal["checks_failed", "setup_failed", "policy"] | None = None
    summary: str = ""
    checks: list[CheckResult] = []
    approval_reasons: list[str] = []
    sandbox: str | None = None
    warm: bool | None = None

    @property
    def passed(self) -> bool:
        return self.reason is None


@dataclass(frozen=True)
class CheckRuns:
    """All that the sandboxes found out about a candidate."""

    runs: Sequence[CheckRun] = ()  # one for each check of the policy
    baselines: Mapping[str, CheckRun] = field(default_factory=dict)  # the parent's runs, by the check's name
    failed_step: Verdict | None = None  # setup, a build or the like failed, so the checks could not run or be believed
    sandbox: str | None = None
    warm: bool | None = None


@dataclass(frozen=True)
class Gate:
    """The gate for one candidate."""

    policy: Policy
    diff: BatchDiff
    must_pass: Sequence[str] = ()
    require_approval: bool = False  # the caller asked for a person's approval
    all_pass: bool = False
    _assessed: dict[tuple[int, int], tuple[object, Assessment]] = field(default_factory=dict, init=False, repr=False)

    def assess(self, run: CheckRun, baseline: CheckRun | None) -> Assessment:
        """The answer for each pair of runs is remembered, since a report can hold 100,000 tests."""
        if (pair := (id(run), id(baseline))) not in self._assessed:
            policy = self.policy
            # A person will see the change anyway, so removing a test is theirs to allow.
            if policy.vanished_tests == "reject" and (self.require_approval or policy.require_approval):
                policy = policy.model_copy(update={"vanished_tests": "approve"})
            assessment = assess(policy, self.diff, run, baseline)
            # Holding on to the runs keeps their ids from being used again.
            self._assessed[pair] = (run, baseline), assessment.excusing_nothing() if self.all_pass else assessment
        return self._assessed[pair][1]

    def decide(self, found: CheckRuns) -> Verdict:
        """Each result's status becomes the gate's word on that check."""
        if found.failed_step:
            return found.failed_step.model_copy(update={"sandbox": found.sandbox})
        assessments = [self.assess(run, found.baselines.get(run.result.name)) for run in found.runs]
        stopped = any(run.result.status == "stopped" for run in found.runs)
        missing = {} if stopped else self._unmet(found.runs)
        failed = stopped or missing or any(assessment.objection for assessment in assessments)
        return Verdict(
            reason="checks_failed" if failed else None,
            summary=summarize(assessments, missing),
            checks=list(map(judged_result, assessments)),
            approval_reasons=[] if failed else list(self._approval_reasons(assessments, found.baselines)),
            sandbox=found.sandbox,
            warm=found.warm,
        )

    def _unmet(self, runs: Sequence[CheckRun]) -> dict[str, str]:
        checks = self.policy.checks
        reports = (
            (checks[run.result.name].cwd, run.report)
            for run in runs
            if run.report and holds_tests(run.report.kind) and run.result.status != "skipped"
        )
        if not any(holds_tests(check.report) for check in checks.values()):
            return dict.fromkeys(self.must_pass, 'cannot be seen, as no check has report = "junit"')
        return unmet(self.must_pass, reports)

    def _approval_reasons(self, assessments: list[Assessment], baselines: Mapping[str, CheckRun]) -> Iterator[str]:
        """Tests that are gone, or may be, for a person to judge."""
        if self.policy.vanished_tests == "report":
            return
        for assessment in assessments:
            name = assessment.run.result.name
            if vanished := assessment.comparison.vanished:
                yield f"{count(len(vanished), 'test')} of check {name} no longer ran: {some(vanished)}"
            if assessment.blind:
                broken = _broken_files(baselines.get(name))
                altered = (path for path in only_tests(self.diff.paths) if self.diff.parent.entry(path))
                if unseen := [path for path in altered if path not in broken]:
                    files = some(unseen)
                    yield f"Check {name} did not finish on the parent commit, so {files} may have lost tests unseen."


def judged_result(assessment: Assessment) -> CheckResult:
    result, comparison = assessment.run.result, assessment.comparison
    status = result.status
    if status in ("passed", "failed") or (status == "stopped" and assessment.objection):
        status = "failed" if assessment.objection else "passed"

    def labels(failures: list[Failure]) -> list[str]:
        in_file = not assessment.has_tests  # a rule's id alone would not say which finding is meant
        return _bounded([f"{one.id} in {one.file}" if in_file and one.file else one.id for one in failures])

    return result.model_copy(
        update={
            "status": status,
            "failures": _bounded_failures(assessment.counted),
            "already_failing": labels([new for _, new in comparison.old]),
            "failing_differently": _bounded_failures([new for _, new in assessment.failing_differently]),
            "fixed": labels(comparison.fixed),
            "vanished": _bounded(comparison.vanished),
        }
    )


def _broken_files(run: CheckRun | None) -> set[str]:
    """The test files that the run could not load: those that a batch has to change, to fix it."""
    failures = run.report.failures if run and run.report and run.report.problem == NOT_LOADED else []
    return {name for failure in failures for name in (failure.id, failure.file) if name}


def _bounded(tests: list[str]) -> list[str]:
    return [clip(test, MAX_ID) for test in tests[:MAX_LISTED]]


def _bounded_failures(failures: list[Failure]) -> list[Failure]:
    return [failure.model_copy(update={"id": clip(failure.id, MAX_ID)}) for failure in failures[:MAX_LISTED]]
