"""Test and lint reports."""

from patchkiln.config.policy import ReportKind
from patchkiln.results import Failure, Model

MAX_REPORT_BYTES = 32 << 20


class Report(Model):
    kind: ReportKind
    problem: str | None = None
    passed: list[str] = []
    skipped: list[str] = []
    failures: list[Failure] = []
