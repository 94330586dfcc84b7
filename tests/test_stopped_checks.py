"""How each front end shows a test that has just failed, and a check that was stopped because another had failed."""

import asyncio
import sys
from types import SimpleNamespace

import pytest

from patchkiln.adapters.tools import LogTool
from patchkiln.cli.display import EXIT_REJECTED, finish, progress
from patchkiln.results import CheckResult, Event, JobResult
from patchkiln.server import page
from patchkiln.server.views import fill_template

FAILURE = Event(id="1-0", type="failure", data={"check": "test", "id": "test_a\x1b[2J\n\u202eb", "message": "no"})
RESULT = JobResult(
    job_id="job",
    status="rejected",
    reason="checks_failed",
    checks=[
        CheckResult(name="slow", status="stopped", log="begun\n" * 50),
        CheckResult(name="lint", status="failed", exit_code=1, log="bad\n"),
    ],
)


def test_the_command_line(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with progress() as on_event:
        on_event(FAILURE)
    with pytest.raises(SystemExit) as ending:
        finish(RESULT, as_json=False)
    shown = capsys.readouterr()
    assert "test: test_a ⟨U+202E⟩b failed" in shown.err
    assert (ending.value.code, shown.out.splitlines()[1].split()[:2]) == (EXIT_REJECTED, ["slow", "stopped"])


def test_the_page_opens_only_the_check_that_failed():
    stopped, failed = fill_template("checks.html", {"job": RESULT}).split("<details ")[1:]
    assert stopped.startswith(">") and "the batch was rejected already" in stopped
    assert failed.startswith("open>")


def test_the_live_log_marks_a_failure_and_hides_nothing_in_its_name(monkeypatch):
    async def follow(*_):
        yield FAILURE

    async def marks():
        return [(sent.event, sent.data) async for sent in page.stream_job(None, None)]

    monkeypatch.setattr(page, "follow", follow)
    ((kind, line),) = asyncio.run(marks())
    assert (kind, line.startswith("test: test_a "), line.endswith("b failed")) == ("mark", True, True)
    assert "202e" in line.lower() and "\u202e" not in line


def test_the_log_tool_shows_the_failed_check_unless_asked_for_the_stopped_one():
    draft = SimpleNamespace(last_run=lambda: RESULT)
    assert LogTool().run(draft, None).text == "[lint: failed; there is also output from slow (stopped)]\n1\tbad\n"
    assert LogTool(check="slow").run(draft, None).text.startswith("[slow: stopped; ")
