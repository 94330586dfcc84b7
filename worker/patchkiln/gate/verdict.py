"""Turn the runs of a candidate's checks into yes or no."""

from typing import Literal

from patchkiln.gate.reports import Report
from patchkiln.results import CheckResult, Model


class CheckRun(Model):
    result: CheckResult
    report: Report | None = None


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
