"""`replace` drops only what Patchkiln made, and clean merges."""

import pytest

from tests.cluster import create, update
from tests.keys import COMMITTER
from tests.support import GIT_ENV, commit_files, git


def replace(rig, *calls, base="main"):
    job = rig.submit(*calls or [create("second")], branch="bot/x", base=base, replace=True)
    rig.drain()
    return job.result(0)


@pytest.fixture(params=[{}, {"committer": COMMITTER}], ids=["default", "committer"])
def clone(rig, request):
    """A person's clone, on the bot's branch. Since that was made, main has moved."""
    rig.configure(**request.param)
    assert replace(rig, update("a.txt", "one", "uno")).status == "committed"
    commit_files(rig.repo, {"a.txt": "one\ntwo\nthree\nfour\ncinco\n"})
    git(rig.folder, "clone", "-q", "-b", "bot/x", rig.repo, "clone")
    return rig.folder / "clone"


def push(clone):
    git(clone, "push", "-q", "--force", "origin", "bot/x")
    return git(clone, "rev-parse", "HEAD")


def assert_blocked(rig, commit, words):
    tip, result = rig.tip("bot/x"), replace(rig)
    assert (result.reason, rig.tip("bot/x")) == ("conflict", tip)
    assert result.summary.startswith(f"Rejected: replacing bot/x would drop commit {commit[:12]} ")
    assert words in result.summary


@pytest.mark.parametrize("base", ["main", "main~1"])
def test_a_clean_update_is_dropped(rig, clone, base):
    git(clone, "merge", "-q", "origin/main")
    push(clone)
    assert replace(rig, base=base).status == "committed"
    assert (rig.tip("bot/x~1"), rig.files("bot/x")) == (rig.tip(base), {"second"})


def test_a_merge_with_an_edit_blocks(rig, clone):
    git(clone, "merge", "-q", "--no-commit", "origin/main")
    (clone / "b.txt").write_text("mine\n")
    git(clone, "commit", "-qam", "Update")
    assert_blocked(rig, push(clone), '("Update", committed by Test), a merge with changes of its own.')


def test_a_merge_that_settled_a_conflict_blocks(rig, clone):
    commit_files(rig.repo, {"a.txt": "eins\ntwo\nthree\nfour\nfive\n"})
    git(clone, "pull", "-q", "--no-rebase", "-Xours", "origin", "main")
    assert_blocked(rig, push(clone), "a merge with changes of its own")


def test_a_commit_below_a_clean_update_blocks(rig, clone):
    git(clone, "commit", "-q", "--allow-empty", "-m", "Mine \x1b[2J\n\nMore")
    mine = git(clone, "rev-parse", "HEAD")
    git(clone, "merge", "-q", "origin/main")
    push(clone)
    assert_blocked(rig, mine, '("Mine ", committed by Test), which Patchkiln did not make.')


def test_a_commit_that_a_clean_merge_brought_in_blocks(rig, clone):
    git(rig.repo, "branch", "feature", "main")
    mine = commit_files(rig.repo, {"mine": "1"}, "feature")
    git(clone, "pull", "-q", "--no-rebase", "origin", "feature")
    push(clone)
    assert_blocked(rig, mine, "which Patchkiln did not make")


def test_an_amended_commit_blocks_also_if_it_was_amended_under_the_bots_account(rig, clone, monkeypatch):
    monkeypatch.setitem(GIT_ENV, "GIT_COMMITTER_NAME", "Kiln Bot")
    monkeypatch.setitem(GIT_ENV, "GIT_COMMITTER_EMAIL", "kiln@example.com")
    monkeypatch.setitem(GIT_ENV, "GIT_COMMITTER_DATE", f"{int(git(clone, 'log', '-1', '--format=%ct')) + 60} +0000")
    (clone / "b.txt").write_text("mine\n")
    git(clone, "commit", "-qa", "--amend", "--no-edit")
    assert_blocked(rig, push(clone), "which Patchkiln did not make")


def test_our_commits_from_before_a_committer_was_set_are_still_ours(rig, clone):
    rig.configure(committer=COMMITTER)
    assert replace(rig).status == "committed"
