"""Opening and updating pull requests, and statuses, against the stand-ins for GitHub and GitLab."""

import pytest

from patchkiln import BadRequest
from patchkiln.adapters.mcp import land_tool
from patchkiln.cli.display import exit_status
from patchkiln.gate.assessing import CheckRun
from patchkiln.gate.verdict import CheckRuns, Verdict
from patchkiln.jobs.request import JobRequest
from patchkiln.results import CheckResult
from tests.cluster import create, update
from tests.forges.conftest import SITE, done, over_https
from tests.support import commit_files, git


def send(rig, *calls, **options):
    return done(rig, rig.submit(*calls, **{"branch": "bot/a", "pull_request": True, **options}))


def test_it_is_opened_once_and_then_updated(rig, forge):
    for number in range(4):
        forge.add_pull(f"other/{number}")
    forge.add_pull("bot/a", from_fork=True)
    wanted = {"title": "Tidy up", "body": "Closes #7", "labels": ["bot"], "draft": True}
    first = send(rig, create("tests/test_x.py"), pull_request=wanted)
    pull = forge.pulls[-1]
    assert (first.status, first.pull_request.number, first.delivery_error) == ("committed", 6, None)
    assert first.pull_request.url.endswith("/6") and first.pull_request.url in first.outputs[0]["output"]
    assert (pull.branch, pull.into, pull.title, pull.draft, pull.labels) == ("bot/a", "main", "Tidy up", True, ["bot"])
    link = f"{SITE}/jobs/{first.job_id}"
    for text in ("Closes #7", "| `test` | Passed |", "tests/test_x.py", link):
        assert text in pull.body
    assert forge.statuses == {first.commit: {"patchkiln/test": (True, "Passed", link)}}

    pull.labels = []
    second = send(rig, create("y"), message="Add y", pull_request={"labels": ["bot"]})
    assert (second.pull_request, len(forge.pulls)) == (first.pull_request, 6)
    assert (pull.title, pull.labels) == ("Tidy up", [])
    assert "Closes #7" in pull.body and second.job_id in pull.body and first.job_id not in pull.body

    send(rig, create("z"), message="Start again\n\nWith z alone.", replace=True)
    assert (pull.title, pull.draft) == ("Start again", True)
    assert "With z alone." in pull.body and "Closes #7" not in pull.body
    assert rig.leftovers() == []


def test_what_a_person_wrote_stays(rig, forge):
    send(rig, create("x"), pull_request={"title": "Ours", "body": "- [ ] Our list"})
    [pull] = forge.pulls
    pull.title, pull.body = "Theirs", f"Before\n\n{pull.body.replace('[ ]', '[x]')}\n\nAfter".replace("\n", "\r\n")
    for name in "yz":
        result = send(rig, create(name), pull_request={"title": "Ours again", "body": "Another text"})
        assert pull.title == "Theirs" and pull.body.startswith("Before") and pull.body.endswith("After")
        assert "- [x] Our list" in pull.body and "Another text" not in pull.body
        assert pull.body.count("| Check |") == 1 and result.job_id in pull.body


def test_a_fix_joins_a_persons_pull_request(rig, forge):
    for branch in ("bot/a", "release"):
        git(rig.repo, "branch", branch, "main")
    commit_files(rig.repo, {"theirs": "1"}, "bot/a")
    pull = forge.add_pull("bot/a", "release", "My feature", "My words")
    result = send(rig, create("fix"), pull_request={"title": "A fix"})
    assert (result.pull_request.number, pull.title, pull.into, len(forge.pulls)) == (1, "My feature", "release", 1)
    assert pull.body.startswith("My words\n\n") and result.job_id in pull.body


def test_one_that_a_person_closed_stays_closed_but_a_merged_one_has_a_successor(rig, forge):
    over_https(rig, forge)
    send(rig, create("x"))
    forge.pulls[0].state = "merged"
    git(rig.repo, "branch", "-f", "main", "bot/a")
    assert send(rig, create("y")).pull_request.number == 2

    forge.pulls[1].state = "closed"
    git(rig.repo, "branch", "-D", "bot/a")
    result = send(rig, create("z"))
    assert (result.status, result.pull_request.state, result.delivery_error) == ("committed", "closed", None)
    assert "A person closed" in result.summary
    assert [pull.state for pull in forge.pulls] == ["merged", "closed"]


@pytest.mark.parametrize("state", ["closed", "merged"])
def test_one_that_a_person_pointed_at_another_branch_still_counts(rig, forge, state):
    git(rig.repo, "branch", "release", "main")
    options = {"base": rig.tip(), "replace": True}
    send(rig, create("x"), **options)
    vars(forge.pulls[0]).update(into="release", state=state)
    assert (send(rig, create("x"), **options).pull_request.state, len(forge.pulls)) == (state, 1)
    assert send(rig, create("y"), pull_request={"into": "main"}, **options).pull_request.number == 2


def test_a_title_does_not_undo_a_persons_choice_of_draft(rig, gitlab):
    send(rig, create("x"), message="Draft: a model's words", replace=True)
    [pull] = gitlab.pulls
    assert not pull.draft
    send(rig, create("y"), pull_request={"title": "Draft: Second"})
    assert (pull.title, pull.draft) == ("Second", False)

    send(rig, create("x"), branch="bot/b", pull_request={"title": "[WIP] Ours"})
    assert (gitlab.pulls[1].title, gitlab.pulls[1].draft) == ("Ours", True)


def test_it_goes_into_the_branch_that_the_change_started_from(rig, github):
    git(rig.repo, "branch", "release", "main")
    send(rig, create("x"), base="origin/release")
    send(rig, create("x"), branch=None, base=rig.tip(), pull_request={"into": "release"})
    opening = rig.client.transport.submit(JobRequest.of(repo="shop", base="release", step={"action": "open"}))
    done(rig, rig.client.job(opening))
    draft = rig.client.resume_draft(opening)
    done(rig, draft.apply([create("y")], wait=False))
    result = done(rig, draft.land(branch="bot/b", pull_request=True, wait=False))
    assert [pull.into for pull in github.pulls] == ["release"] * 3
    assert draft.head == result.commit == rig.client.resume_draft(opening).head


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"branch": "main"}, "from main into itself"),
        ({"pull_request": {"into": "mian"}}, "into mian, since there is no such branch"),
    ],
)
def test_one_that_cannot_be_opened_is_refused_before_the_push(rig, github, options, cause):
    result = send(rig, create("x"), **options)
    assert (result.reason, rig.checks.seen, github.requests) == ("invalid_request", [], [])
    assert cause in result.summary


def test_it_needs_a_forge_and_valid_options(rig):
    result = send(rig, create("x"))
    assert result.reason == "invalid_request" and "needs a forge" in result.summary
    for wanted in ({"titel": "x"}, {"title": "a\nb"}, {"title": " "}, {"labels": ["a,b"]}, {"into": "-x"}, "yes"):
        with pytest.raises(BadRequest, match="pull_request"):
            rig.submit(create("x"), pull_request=wanted)


def test_only_what_is_on_a_branch_reaches_the_forge(rig, github):
    assert send(rig, create("bad")).status == "rejected"
    assert send(rig, create("x"), dry_run=True).status == "verified"
    nothing = send(rig, update("b.txt", "b", "b"))
    assert (nothing.status, nothing.pull_request, github.requests) == ("unchanged", None, [])


@pytest.mark.parametrize("replace", [True, False])
def test_a_rerun_that_changes_nothing_still_delivers(rig, github, replace):
    options = {"base": rig.tip(), "replace": replace}
    first = send(rig, create("x"), pull_request=False, **options)
    assert github.pulls == []
    github.statuses.clear()
    again = send(rig, create("x"), **options)
    assert (again.status, again.commit, again.pull_request.number) == ("unchanged", None, 1)
    assert github.statuses[first.commit]["patchkiln/test"][0] and again.checks[0].status == "passed"


def test_none_is_opened_for_a_branch_that_a_person_has_deleted_meanwhile(rig, github):
    over_https(rig, github)
    github.after = lambda request: "statuses" in request and git(rig.repo, "branch", "-D", "bot/a")
    result = send(rig, create("x"))
    assert (result.status, result.pull_request, result.delivery_error) == ("committed", None, None)
    assert "No pull request was opened" in result.summary


def test_a_rerun_does_not_pass_a_tip_that_is_red(rig, github):
    git(rig.repo, "branch", "bot/a", "main")
    red = commit_files(rig.repo, {"bad": "1"}, "bot/a")
    result = send(rig, update("b.txt", "b", "b"), pull_request=False)
    assert result.status == "unchanged" and "Check test failed" in result.summary
    assert github.statuses[red]["patchkiln/test"][:2] == (False, "Failed")


@pytest.mark.parametrize("options", [{}, {"branch": None}, {"dry_run": True}])
def test_all_pass_rejects_an_empty_change_on_a_red_tip(rig, options):
    for files, status in ({"good": "1"}, "unchanged"), ({"bad": "1"}, "rejected"):
        tip = commit_files(rig.repo, files)
        result = done(rig, rig.submit(update("b.txt", "b", "b"), all_pass=True, **options))
        assert (result.status, rig.checks.seen[-1], rig.tip()) == (status, tip, tip)
    assert result.reason == "checks_failed"


def test_the_command_line_fails_when_delivery_does(rig, github):
    delivered = send(rig, create("x"))
    job = rig.submit(create("y"), branch="bot/a", pull_request=True)
    rig.work(rig.claim())
    assert [exit_status(result) for result in (delivered, job.status(), job.cancel())] == [0, 0, 4]


def test_a_rerun_leaves_no_red_status_that_a_later_one_cannot_replace(rig, github, monkeypatch):
    commit = send(rig, create("x")).commit
    again = send(rig, update("b.txt", "b", "b"), must_pass=["test_absent"])
    assert again.status == "unchanged" and "test_absent" in again.summary
    failed = Verdict(reason="checks_failed", checks=[CheckResult(name="build", status="failed")])
    monkeypatch.setattr(rig.checks, "check", lambda request: CheckRuns([], failed_step=failed))
    assert send(rig, update("b.txt", "b", "b")).checks == failed.checks
    assert list(github.statuses[commit]) == ["patchkiln/test"]


def test_a_skipped_check_does_not_vouch_for_a_persons_commits(rig, github, monkeypatch):
    checks = {name: {"run": "true", "paths": [name]} for name in ("ours", "theirs", "mains")}
    rig.configure(checks=checks, **github.entry_of_folder)
    skipped = CheckRuns([CheckRun(result=CheckResult(name=name, status="skipped")) for name in checks])
    monkeypatch.setattr(rig.checks, "check", lambda request: skipped)
    send(rig, create("ours"))
    assert len(github.statuses[send(rig, create("x")).commit]) == 3

    commit_files(rig.repo, {"mains": "1"})
    commit_files(rig.repo, {"theirs": "1", "ours": None}, "bot/a")
    result = send(rig, create("y"))
    assert github.statuses[result.commit].keys() == {"patchkiln/ours", "patchkiln/mains"}
    assert "No status was set for theirs" in result.summary and result.delivery_error is None


@pytest.mark.parametrize("name", ["fixes GH-4", "GH-4", "[skip ci]"])
def test_a_files_name_is_no_command_in_a_commits_message(rig, name):
    done(rig, rig.submit(create(name)))
    assert git(rig.repo, "log", "-1", "--format=%s") == "Update 1 file"


def test_a_batchs_text_runs_no_quick_action(rig, gitlab):
    result = send(rig, create("tests/test_@all fixes #1.py"), message="Fix #2 for @ada\n\n```\n/merge\nCloses !3")
    [pull] = gitlab.pulls
    assert not any(live in pull.title + pull.body for live in ("@all", "@ada", "#1", "#2", "!3", "\n/merge"))
    assert pull.title.replace("\u200b", "") == "Fix #2 for @ada" and result.delivery_error is None
    send(rig, create("fixes #4"), pull_request={"body": "/approve\nAs asked."})
    assert "As asked." in pull.body and git(rig.repo, "log", "-1", "--format=%s", "bot/a") == "Update 1 file"


def test_a_models_land_tool_opens_the_pull_request_that_its_owner_chose(rig, github):
    opening = rig.client.transport.submit(JobRequest.of(repo="shop", step={"action": "open"}))
    rig.drain()
    draft = rig.client.resume_draft(opening)
    done(rig, draft.apply(create("x"), wait=False))
    tool = land_tool("bot/a", lambda: draft.head, {"title": "Chosen"})
    assert tool.model_fields.keys() == {"message"}
    result = done(rig, tool(message="Add x").submit(draft, None))
    assert (result.pull_request.number, github.pulls[0].title) == (1, "Chosen")
