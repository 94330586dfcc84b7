"""Turn the runs of a candidate's checks into yes or no."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from patchkiln.config.policy import Policy
from patchkiln.gate.assessing import Assessment, CheckRun, assess, needs_baseline
from patchkiln.gate.report import NOT_LOADED
from patchkiln.gate.required import unmet
from patchkiln.gate.rules import only_tests
from patchkiln.gate.summary import summarize
from patchkiln.gate.text import clip, count, some
from patchkiln.results import CheckResult, Model

__all__ = ["CheckRun", "Verdict", "counts_against", "decide", "needs_baseline"]

MAX_LISTED = 1000  # for each list in a check's result; the summary has the full counts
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


def counts_against(policy: Policy, run: CheckRun, baseline: CheckRun | None) -> bool:
    """Whether this run, given the same check's run on the parent, would reject the batch."""
    return assess(policy, run, baseline).objection is not None


def decide(
    policy: Policy,
    runs: Sequence[CheckRun],
    baseline: Mapping[str, CheckRun],
    must_pass: Sequence[str] = (),
    altered: Sequence[str] = (),
) -> Verdict:
    """Each result's status becomes the gate's word on that check.

    `baseline` has the parent's runs by check name, and `altered` the parent's files that the batch changed or deleted.
    """
    assessments = [assess(policy, run, baseline.get(run.result.name)) for run in runs]
    missing = unmet(
        must_pass,
        (
            (policy.checks[run.result.name].cwd, run.report)
            for run in runs
            if run.report and run.report.kind == "junit" and run.result.status != "skipped"
        ),
    )
    if not any(check.report == "junit" for check in policy.checks.values()):
        missing = dict.fromkeys(missing, 'cannot be seen, as no check has report = "junit"')
    failed = missing or any(assessment.objection for assessment in assessments)
    return Verdict(
        reason="checks_failed" if failed else None,
        summary=summarize(assessments, missing),
        checks=list(map(_result, assessments)),
        approval_reasons=[] if failed else list(_doubts(policy, assessments, baseline, altered)),
    )


def _doubts(
    policy: Policy, assessments: list[Assessment], baseline: Mapping[str, CheckRun], altered: Sequence[str]
) -> Iterator[str]:
    """Tests that are gone, or may be, for a person to judge."""
    if policy.vanished_tests == "report":
        return
    for assessment in assessments:
        name = assessment.run.result.name
        if vanished := assessment.difference.vanished:
            yield f"{count(len(vanished), 'test')} of check {name} no longer ran: {some(vanished)}"
        if assessment.blind:
            broken = _broken_files(baseline.get(name))
            if unseen := [path for path in only_tests(altered) if path not in broken]:
                yield f"Check {name} did not finish on the parent commit, so {some(unseen)} may have lost tests unseen."


def _broken_files(run: CheckRun | None) -> set[str]:
    """The test files that the run could not load: those that a batch has to change, to mend it."""
    failures = run.report.failures if run and run.report and run.report.problem == NOT_LOADED else []
    return {name for failure in failures for name in (failure.id, failure.file) if name}


def _result(assessment: Assessment) -> CheckResult:
    result, difference = assessment.run.result, assessment.difference
    status = result.status
    if status in ("passed", "failed"):
        status = "failed" if assessment.objection else "passed"
    return result.model_copy(
        update={
            "status": status,
            "failures": [
                failure.model_copy(update={"id": clip(failure.id, MAX_ID)}) for failure in difference.new[:MAX_LISTED]
            ],
            "already_failing": _bounded(difference.already_failing),
            "fixed": _bounded(difference.fixed),
            "vanished": _bounded(difference.vanished),
        }
    )


def _bounded(tests: list[str]) -> list[str]:
    return [clip(test, MAX_ID) for test in tests[:MAX_LISTED]]
