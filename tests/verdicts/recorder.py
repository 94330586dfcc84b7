"""A pytest plugin for the truth's container. It writes down each outcome, so the truth needs no JUnit reader."""

import json
from pathlib import Path


def pytest_runtest_logreport(report):
    if report.when != "call" and report.passed:
        return
    subtest = getattr(report, "context", None)
    outcome = "xfailed" if report.skipped and hasattr(report, "wasxfail") else report.outcome
    with Path("/tmp/out/tests").open("a") as file:
        print(json.dumps([report.nodeid, str(subtest.kwargs) if subtest else "", outcome]), file=file)
