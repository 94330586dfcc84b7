import os
import re

import pytest

from patchkiln import BadRequest, WrongState
from patchkiln.jobs.request import JobRequest
from patchkiln.queue.store import key
from tests.cluster import create, update
from tests.support import commit_files

WORKFLOW = ".github/workflows/ci.yml"


def waiting(rig, *calls, **options):
    job = rig.submit(*calls, **options)
    rig.drain()
    assert (job.status().status, job.status().outputs) == ("awaiting_approval", [])
    return job


def approve(rig, job):
    job.approve(job.status().approval.candidate, by="reviewer")
    rig.drain("second")
    return job.status()


def test_an_approval_names_its_candidate_and_is_recorded(rig):
    job = waiting(rig, create(WORKFLOW))
    assert job.status().approval.reasons == [f"{WORKFLOW} is protected."]
    with pytest.raises(WrongState, match="not the one that was named"):
        job.approve(rig.tip())
    result = approve(rig, job)
    assert (result.status, result.approval.by, result.approval.approved) == ("committed", "reviewer", True)
    assert rig.checks.seen == [result.commit]


def test_others_land_meanwhile_and_the_approval_outlives_a_clean_merge(rig):
    job = waiting(rig, create(WORKFLOW))
    other = rig.submit(create("x"))
    rig.drain()
    assert approve(rig, job).commit == rig.checks.seen[-1]
    assert rig.landed() == [other.id, job.id]


@pytest.mark.parametrize(
    "theirs", [{WORKFLOW: "a\nb\nc\nd\nE\n"}, {"patchkiln.toml": '[checks.other]\nrun = "true"\n'}]
)
def test_a_changed_protected_file_or_policy_is_asked_about_again(rig, theirs):
    commit_files(rig.repo, {WORKFLOW: "a\nb\nc\nd\ne\n"})
    job = waiting(rig, update(WORKFLOW, "a", "A"))
    commit_files(rig.repo, theirs)
    again = approve(rig, job)
    assert (again.status, again.approval.approved) == ("awaiting_approval", None)
    assert approve(rig, job).status == "committed"


def test_an_approved_commit_is_asked_about_again_only_for_a_new_reason(rig):
    jobs = [waiting(rig, create(WORKFLOW), create(name), branch=f"bot/{name}") for name in ("plain", "guarded")]
    rig.configure(protected_paths=["guarded"])
    assert [approve(rig, job).status for job in jobs] == ["committed", "awaiting_approval"]


def test_a_large_file_does_not_hide_the_protected_ones_from_the_reviewer(rig):
    rig.configure(protected_paths=["/secrets/"], setup_files=["z*"])
    small, large = ["secrets/#[1]*", "z.txt"], "a line\n" * 50_000
    job = waiting(rig, create("big", large), create("secrets/!big", large), *map(create, small))
    show = JobRequest.of(repo="shop", step={"action": "show", "commit": job.status().candidate})
    shown = rig.client.job(rig.client.transport.submit(show))
    rig.drain()
    assert re.findall(r"^\+\+\+ b/(.*)", shown.result(0).text, re.M) == [*small, "secrets/!big"]


def test_deny_and_expiry_answer_the_model(rig):
    denied, forgotten = (waiting(rig, create(name), require_approval=True) for name in "xy")
    denied.deny(denied.status().approval.candidate, by="reviewer", note="Not before the release.")
    rig.run_out(forgotten)
    assert denied.result(0).reason == forgotten.result(0).reason == "denied"
    assert "Not before the release." in denied.result(0).outputs[0]["output"]
    assert "in time" in forgotten.result(0).outputs[0]["output"]
    assert (rig.landed(), rig.leftovers()) == ([], [])


def test_changed_setup_files_are_asked_about_before_anything_runs_with_credentials(rig):
    rig.configure(setup_files=["requirements.txt"], setup=["true"], setup_secrets={"TOKEN": "hunter2hunter2"})
    job = waiting(rig, create("requirements.txt"), dry_run=True)
    assert rig.checks.seen == []
    assert approve(rig, job).status == "verified"


@pytest.mark.parametrize("path", ["requirements.txt", "deps.lock"])
def test_what_would_be_installed_outside_gvisor_is_asked_about_before_anything_runs(rig, path):
    commit_files(rig.repo, {"requirements.txt": "old\n", "deps.lock": "old\n"})
    rig.configure(runtime="runsc", setup_files=["requirements.txt"], lock=["true"], lock_paths=["deps.lock"])
    job = waiting(rig, update(path, "old", "new"), dry_run=True)
    reasons = ["The batch changes what is installed, and installers run outside runsc.", f"{path} is protected."]
    assert (job.status().approval.reasons, rig.checks.seen) == (reasons, [])
    assert approve(rig, job).status == "verified"


@pytest.mark.parametrize(
    ("policy", "path"),
    [
        ({"runtime": "runsc", "setup": ["true"]}, "code.py"),
        ({"runtime": "runsc", "prepare": ["true"]}, "requirements.txt"),
        ({"runtime": "runc", "setup": ["true"]}, "requirements.txt"),
    ],
)
def test_nobody_is_asked_when_no_new_code_leaves_the_runtime(rig, policy, path):
    rig.configure(setup_files=["requirements.txt"], **policy)
    job = rig.submit(create(path))
    rig.drain()
    assert job.status().status == "committed"


def test_a_candidate_cannot_be_smuggled_in_as_the_base_of_a_new_branch(rig):
    dry = rig.submit(create(WORKFLOW), dry_run=True)
    rig.drain()
    assert "will need approval" in dry.result(0).summary
    job = waiting(rig, create("x"), base=dry.result(0).candidate, branch="bot/new")
    assert approve(rig, job).diffstat.files == 2
    assert rig.tip("bot/new^") == rig.tip("main")


@pytest.mark.parametrize("ahead", [update(WORKFLOW, "e", "E"), update("patchkiln.toml", 'run = "true"', 'run = ":"')])
def test_an_approval_does_not_stretch_to_what_changed_while_the_job_waited_in_line(rig, ahead):
    commit_files(rig.repo, {WORKFLOW: "a\nb\nc\nd\ne\n"})
    jobs = [waiting(rig, ahead), waiting(rig, update(WORKFLOW, "a", "A"))]
    for job in jobs:
        job.approve(job.status().approval.candidate, by="reviewer")
    commit_files(rig.repo, {"theirs": "t\n"})
    rig.checks.during = [rig.drain]
    rig.drain()
    assert [job.status().status for job in jobs] == ["committed", "awaiting_approval"]


def test_an_approval_survives_a_job_ahead_that_does_not_land(rig):
    commit_files(rig.repo, {WORKFLOW: "a\nb\nc\nd\ne\n"})
    ahead, job = waiting(rig, update(WORKFLOW, "e", "E")), waiting(rig, update(WORKFLOW, "a", "A"))
    for each in (ahead, job):
        each.approve(each.status().approval.candidate, by="reviewer")
    commit_files(rig.repo, {"theirs": "t\n"})
    rig.checks.during = [lambda: (rig.drain("second"), ahead.cancel())]
    rig.drain()
    assert (job.status().status, rig.landed()) == ("committed", [job.id])


def test_a_candidate_is_kept_for_as_long_as_its_approval_may_take(rig):
    rig.configure(ttl=10_000)
    job = rig.submit(create(WORKFLOW), base=rig.tip())
    commit_files(rig.repo, {"theirs": "t\n"})
    rig.drain()
    kept = [rig.redis.ttl(name) for name in rig.redis.keys(key("candidate", "*"))]
    assert (job.status().status, len(kept)) == ("awaiting_approval", 2)
    assert min(kept) > 600


@pytest.mark.parametrize("words", [{"note": "\udc80"}, {"note": "x" * 200_000}, {"by": "two\nlines"}])
def test_a_decision_in_odd_words_is_refused_by_name(rig, words):
    job = waiting(rig, create(WORKFLOW))
    with pytest.raises(BadRequest, match=next(iter(words))):
        job.deny(job.status().approval.candidate, **words)


def test_a_user_with_no_name_can_approve(rig, monkeypatch):
    job = waiting(rig, create(WORKFLOW))
    for name in ("LOGNAME", "USER", "LNAME", "USERNAME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "getuid", lambda: 54321)
    job.approve(job.status().approval.candidate)
    assert job.status().approval.by == "uid 54321"


def test_a_new_project_that_nothing_would_test_needs_approval(rig):
    policy = '[projects.a]\nfolder = "libs/a"\nchecks.test.run = "true"\n'
    commit_files(rig.repo, {"patchkiln.toml": policy, "libs/a/go.mod": "", "libs/old/go.mod": "one\n"})
    job = waiting(rig, create("libs/new/go.mod"), update("libs/old/go.mod", "one", "two"))
    assert job.status().approval.reasons == ["libs/new is a new project, which patchkiln.toml gives no checks yet."]
    assert approve(rig, job).status == "committed"
