"""A base as CI and people name it: a pull request's ref, or a branch of `origin`."""

import pytest

from patchkiln.jobs.request import JobRequest
from tests.cluster import create, update
from tests.git_servers import HttpsRemote
from tests.support import commit_files, git

on_a_remote_too = pytest.mark.parametrize("served", ["local", "remote"], indirect=True)


@pytest.fixture(autouse=True)
def served(request, rig):
    git(rig.repo, "branch", "bot/theirs", "main")
    commit_files(rig.repo, {"theirs": "typo\n"}, "bot/theirs")
    if getattr(request, "param", "local") == "local":
        yield
        return
    with HttpsRemote(rig.folder) as remote:
        source = remote.source("shop.git")
        rig.configure(url=source.url, credential_helper=source.credential_helper, ca_file=source.ca_file)
        yield


def result_of(rig, *calls, **options):
    job = rig.submit(*calls, **options)
    rig.drain()
    return job.status()


def step(rig, **request):
    job = rig.client.job(rig.client.transport.submit(JobRequest.of(repo="shop", **request)))
    rig.drain()
    return job.result(0)


def from_fork(rig, *commits):
    """Pull request 7, whose commits are on no branch."""
    git(rig.repo, "branch", "fork", "main")
    head = [commit_files(rig.repo, files, "fork") for files in commits][-1]
    git(rig.repo, "update-ref", "refs/pull/7/head", head)
    git(rig.repo, "branch", "-D", "fork")
    return head


@on_a_remote_too
def test_a_fix_lands_on_the_branch_of_a_pull_request(rig):
    text = "typo"
    for base in ["refs/pull/7/head", "pull/7/head", "refs/merge-requests/7/head", "merge-requests/7/head"]:
        tip = rig.tip("bot/theirs")
        git(rig.repo, "update-ref", f"refs/{base.removeprefix('refs/')}", tip)
        result = result_of(rig, update("theirs", text, base), base=base, branch="bot/theirs")
        assert (result.status, result.base, rig.tip("bot/theirs~1")) == ("committed", tip, tip)
        text = base


@on_a_remote_too
def test_a_forks_commits_are_part_of_the_change_on_any_worker(rig):
    from_fork(rig, {"one": "typo\n"}, {"two": (0o100755, b"\0"), "b.txt": None})
    start = commit_files(rig.repo, {"later": "1"})
    job = rig.submit(update("one", "typo", "fixed"), base="pull/7/head", require_approval=True)
    rig.drain()
    git(rig.repo, "update-ref", "-d", "refs/pull/7/head")
    git(rig.repo, "gc", "-q", "--prune=now")
    job.approve(job.status().approval.candidate)
    rig.drain("second")
    result = job.result(0)
    assert (result.diffstat.files, rig.tip("main~1"), rig.files()) == (3, start, {"one", "two", "later"})
    assert git(rig.repo, "show", "main:one") == "fixed"


def test_a_fork_brings_neither_its_policy_nor_a_workflow_past_the_rules(rig):
    from_fork(rig, {".github/workflows/ci.yml": "steal\n", "patchkiln.toml": "\n"})
    result = result_of(rig, create("x"), base="refs/pull/7/head", branch="bot/new")
    assert result.status == "awaiting_approval"
    assert sorted(result.approval.reasons) == [".github/workflows/ci.yml is protected.", "patchkiln.toml is protected."]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("100644 blob {blob}\ta\nb", "holds a control character"),
        ("100644 blob {blob}\t.git\u200c", "names git's own folder"),
        ("160000 commit {commit}\tvendor", "changes the submodule"),
    ],
)
def test_a_fork_cannot_change_what_a_batch_cannot(rig, entry, cause):
    tree = git(
        rig.repo, "mktree", "-z", data=entry.format(blob=rig.tip("main:b.txt"), commit=rig.tip()).encode() + b"\0"
    )
    git(rig.repo, "update-ref", "refs/pull/7/head", git(rig.repo, "commit-tree", tree, "-p", "main", "-mOdd"))
    result = result_of(rig, create("x"), base="pull/7/head")
    assert (result.reason, cause in result.summary) == ("invalid_request", True)


def test_what_a_fork_merged_from_main_is_not_part_of_its_change(rig):
    head = from_fork(rig, {"one": "1\n"})
    tip = commit_files(rig.repo, {"later": "1"})
    git(rig.repo, "branch", "both", head)
    tree = commit_files(rig.repo, {"later": "1"}, "both") + "^{tree}"
    git(rig.repo, "branch", "-D", "both")
    git(
        rig.repo, "update-ref", "refs/pull/7/head", git(rig.repo, "commit-tree", tree, "-p", head, "-p", tip, "-mMerge")
    )
    result = result_of(rig, create("x"), base="pull/7/head", branch="bot/new")
    assert (result.diffstat.files, rig.tip("bot/new~1")) == (2, tip)


@on_a_remote_too
def test_a_base_that_cannot_be_used_is_refused_with_the_cause(rig, monkeypatch):
    monkeypatch.setattr("patchkiln.pipeline.candidates.MAX_REQUEST_BYTES", 10)
    from_fork(rig, {"large": "x" * 11})
    git(rig.repo, "update-ref", "refs/pull/9/head", git(rig.repo, "commit-tree", "main^{tree}", "-mAlone"))
    git(rig.repo, "tag", "v1", "main")
    for base, cause in {
        "pull/7/head": "changes more than",
        "pull/8/head": "has no refs/pull/8/head",
        "pull/9/head": "shares no history",
        "refs/pull/7/merge": "Use refs/pull/7/head",
        "origin/none": "has no branch",
        "origin/v1": "has no branch",
    }.items():
        result = result_of(rig, create("x"), base=base)
        assert (result.reason, cause in result.summary) == ("invalid_request", True), result.summary


@on_a_remote_too
def test_origin_is_the_repository_itself(rig):
    git(rig.repo, "branch", "origin/main", "bot/theirs")  # a real branch of that name wins
    for base, meant in {
        "origin/bot/theirs": "bot/theirs",
        "refs/remotes/origin/bot/theirs": "bot/theirs",
        "origin/bot/theirs~1": "main",
        "origin/HEAD": "main",
        "origin/main": "bot/theirs",
    }.items():
        assert result_of(rig, create("x"), base=base, dry_run=True).base == rig.tip(meant)


@pytest.mark.parametrize("base", ["origin/bot/theirs", "refs/heads/bot/theirs", "pull/7/head"])
def test_a_draft_is_rebased_onto_what_it_was_opened_at(rig, base):
    git(rig.repo, "update-ref", "refs/pull/7/head", "bot/theirs")
    draft = step(rig, base=base, step={"action": "open"}).draft
    tip = commit_files(rig.repo, {"more": "1"}, "bot/theirs")
    git(rig.repo, "update-ref", "refs/pull/7/head", tip)
    assert step(rig, draft=draft, step={"action": "rebase"}).head == tip
