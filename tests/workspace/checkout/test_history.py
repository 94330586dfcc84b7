"""What git shows a check of the commits below the batch."""

import random

import pytest

from patchkiln.workspace.checkout.history import DEPTH
from tests.support import commit_files, git, make_repo
from tests.workspace.checkout.copies import Copy, candidate

BATCH = {"new": b"new\n"}
# For each commit, whether its files can be read.
READABLE = "for one in $(git rev-list HEAD); do git archive $one >/dev/null 2>&1 && echo yes || echo no; done"


@pytest.fixture
def origin(tmp_path):
    origin = make_repo(tmp_path / "origin", {"kept": "kept\n"})
    git(origin, "tag", "-am", "First", "v1", "main")
    return origin


def grow(origin, count, branch="main"):
    return [commit_files(origin, {f"{n % 3}/file": f"{branch} {n} of {count}\n"}, branch) for n in range(count)]


@pytest.mark.parametrize("layers", [[-1], [-2], [0], [-DEPTH], [2, 9, -3]], ids=str)
def test_the_depth_is_the_same_whatever_the_snapshot(origin, open_repository, tmp_path, layers):
    commits = grow(origin, DEPTH + 8)
    repository, head = open_repository(origin), commits[-1]
    copy = Copy(repository, commits[layers[0]], tmp_path / "copy")
    for commit in (commits[index] for index in layers[1:]):
        copy.advance(commit, commit)
        copy.snapshot = commit
    copy.advance(head, candidate(repository, head, BATCH), "main")

    assert copy.sh(READABLE).split() == ["yes"] * (DEPTH + 1) + ["no"] * 8
    for question in (f"diff --full-index HEAD~{DEPTH}..", f"log -p --full-index -{DEPTH}", "describe --abbrev=9"):
        assert copy.sh(f"git {question}") == git(origin, *question.split())
    assert copy.sh("git log --oneline | wc -l; git rev-parse --is-shallow-repository") == f"{DEPTH + 9}\nfalse"
    for walk in ("log -p", "--no-pager log --stat"):
        assert copy.sh(f"cd 0; git {walk} --format=tformat:commit | grep -cx commit") == str(DEPTH + 1)
    for walk in ("log --format=%H kept", "log --format=%H -- kept", "blame --porcelain kept"):
        assert copy.sh(f"git {walk}").startswith(commits[-DEPTH - 1])


def test_a_snapshot_that_is_ahead_gains_the_older_commits(origin, open_repository, tmp_path):
    commits = grow(origin, DEPTH + 8)
    repository, head = open_repository(origin), commits[-5]
    copy = Copy(repository, commits[-1], tmp_path / "copy")
    copy.advance(head, candidate(repository, head, BATCH))
    assert copy.sh(READABLE).split() == ["yes"] * (DEPTH + 1) + ["no"] * 4
    assert copy.sh("git rev-parse main") == head


def test_both_sides_of_a_merge_have_their_files(origin, open_repository, tmp_path):
    git(origin, "branch", "side", "main")
    side, main = grow(origin, 2, "side")[-1], grow(origin, 3)[-1]
    merge = git(origin, "commit-tree", "-m", "Merge", "-p", main, "-p", side, "main^{tree}")
    git(origin, "update-ref", "refs/heads/main", merge)
    repository = open_repository(origin)
    copy = Copy(repository, main, tmp_path / "copy")
    copy.advance(merge, candidate(repository, merge, BATCH))
    assert copy.sh("git log -p -m --full-index") == git(origin, "log", "-p", "-m", "--full-index")


def test_a_folder_that_was_once_the_root_outlasts_that_commit(origin, open_repository, tmp_path):
    moved = commit_files(origin, {"kept": None, "inside/kept": "kept\n"})
    head = grow(origin, DEPTH + 1)[-1]
    repository = open_repository(origin)
    copy = Copy(repository, moved, tmp_path / "copy")
    copy.advance(head, candidate(repository, head, BATCH))
    assert copy.sh("git show HEAD:inside/kept") == "kept"


@pytest.mark.parametrize("length", [2, DEPTH + 2])
def test_the_default_branch_is_where_the_target_forked_from_it(origin, open_repository, tmp_path, length):
    fork = grow(origin, 1)[-1]
    git(origin, "branch", "agent/work", "main")
    head, later = grow(origin, length, "agent/work")[-1], commit_files(origin, {"later": "later\n"})
    repository = open_repository(origin)
    copy = Copy(repository, head, tmp_path / "copy")
    copy.advance(head, candidate(repository, head, BATCH), "agent/work")

    assert copy.sh("git rev-parse agent/work origin/agent/work main origin/main").split() == [head, head, fork, fork]
    assert copy.sh("git diff --full-index main...HEAD") == git(origin, "diff", "--full-index", "main...agent/work")
    assert copy.sh("git diff --name-only agent/work") == "new"
    assert copy.sh(f"git cat-file -e {later} || echo absent") == "absent"


def test_a_job_on_an_old_branch_does_not_send_the_default_branchs_files(origin, open_repository, tmp_path):
    large = random.Random(0).randbytes(200_000).hex()
    commit_files(origin, {"large": large})
    git(origin, "branch", "release", "main")
    commit_files(origin, {"large": None}, "release")
    head = grow(origin, DEPTH + 2, "release")[-1]
    repository = open_repository(origin)
    copy = Copy(repository, head, tmp_path / "copy")
    assert len(copy.advance(head, candidate(repository, head, BATCH), "release").tar) < 100_000
    assert copy.sh("git show main:large") == large


def test_another_shallow_repository_keeps_its_own_depth(origin, open_repository, tmp_path):
    head = grow(origin, DEPTH + 2)[-1]
    repository = open_repository(origin)
    copy = Copy(repository, head, tmp_path / "copy")
    copy.advance(head, candidate(repository, head, BATCH))
    git(tmp_path, "clone", "-q", "--depth=2", f"file://{origin}", "other")
    count = "log -p --format=tformat:commit | grep -cx commit"
    assert copy.sh(f"git -C {tmp_path}/other {count}; cd {tmp_path}/other; git {count}") == "2\n2"


def test_a_partial_clone_gives_the_files_that_it_has(origin, open_repository, tmp_path):
    git(origin, "config", "uploadpack.allowFilter", "true")
    grow(origin, 4)
    git(tmp_path, "clone", "-q", "--filter=blob:none", f"file://{origin}", "partial")
    repository = open_repository(tmp_path / "partial")
    copy = Copy(repository, repository.tip("main"), tmp_path / "copy")
    for number in range(2):
        commit_files(origin, {"0/file": f"fetched {number}\n"})
    git(tmp_path / "partial", "pull", "-q")
    repository.refresh()
    head = repository.tip("main")
    copy.advance(head, candidate(repository, head, BATCH))
    assert copy.sh(READABLE).split() == ["yes"] + ["no"] * 6
