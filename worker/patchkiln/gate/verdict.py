"""Turn the runs of a candidate's checks into yes or no."""

from collections.abc import Mapping, Sequence
from typing import Literal

from patchkiln.config.policy import Policy
from patchkiln.gate.assessing import Assessment, CheckRun, assess, needs_baseline
from patchkiln.gate.required import unmet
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
    policy: Policy, runs: Sequence[CheckRun], baseline: Mapping[str, CheckRun], must_pass: Sequence[str] = ()
) -> Verdict:
    """`baseline` has the parent's runs by check name. Each result's status becomes the gate's word on that check."""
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
        approval_reasons=[
            f"{count(len(vanished), 'test')} of check {assessment.run.result.name} no longer ran: {some(vanished)}"
            for assessment in assessments
            if (vanished := assessment.difference.vanished) and policy.vanished_tests == "approve" and not failed
        ],
    )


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
