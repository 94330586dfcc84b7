import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from patchkiln.errors import Fault
from patchkiln.git import local, refs
from patchkiln.git.objects import TEMPORARY
from patchkiln.git.refs import Landed
from tests.git.helpers import FILES, assert_sound, propose, script
from tests.support import GIT_ENV, commit_files, git, make_repo, until

# Takes git's locks as a landing does, and is killed with them.
KILLED_WHILE_LANDING = """
import os, subprocess, sys
from pathlib import Path
from patchkiln.git.refs import RefUpdate, noted
repo, commit = sys.argv[1:]
with noted(Path(repo), [RefUpdate("refs/heads/main", None, commit)]):
    git = subprocess.Popen(["git", "-C", repo, "update-ref", "--stdin"], stdin=-1, stdout=-1, text=True)
    print(f"start\\nupdate refs/heads/main {commit}\\nprepare", file=git.stdin, flush=True)
    git.stdout.readline(), git.stdout.readline()
    os.killpg(0, 9)
"""


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(local, "LOCK_WAIT", 0.3)
    monkeypatch.setattr(refs, "GRACE", 0.05)


def kill_a_landing(repo):
    commit = git(repo, "commit-tree", "-m", "Cut short", "-p", "main", "main^{tree}")
    done = subprocess.run([sys.executable, "-c", KILLED_WHILE_LANDING, repo, commit], start_new_session=True)
    assert done.returncode == -signal.SIGKILL
    assert (repo / "refs/heads/main.lock").exists()
    assert (repo / "HEAD.lock").exists()


def test_a_warm_job_starts_no_process_and_runs_no_hook(bare, shop, tmp_path, monkeypatch):
    script(bare / "hooks/reference-transaction", f"touch {tmp_path}/sprung; exit 1")

    def job(number):
        shop.refresh()
        tip = shop.tip(shop.default_branch())
        assert shop.is_published(shop.resolve(tip))
        _, commit = propose(shop, {"lib/a.py": f"{shop.tree(tip).read('lib/a.py').decode()}{number}\n"})
        assert shop.diffstat(tip, commit).insertions == len(shop.compare(tip, commit)) == 1
        assert not shop.checked_out("main")
        assert shop.land("main", tip, commit) == shop.land(f"new/{number}", None, commit) == Landed()

    job(1)
    monkeypatch.delattr(subprocess, "Popen")
    job(2)
    assert not (tmp_path / "sprung").exists()
    assert list(shop.git_dir.glob("objects/??/*")) == []


def test_new_objects_are_on_disk_before_the_branch_moves(bare, shop, monkeypatch):
    old, commit = propose(shop)
    synced = {}
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.update({os.fstat(descriptor).st_ino: shop.tip("main")}))
    shop.land("main", old, commit)
    new = [line[:40] for line in git(bare, "rev-list", "--objects", f"{old}..{commit}").splitlines()]
    expected = {(bare / "objects" / oid[:2] / oid[2:]).stat().st_ino: old for oid in new}
    assert synced == expected | {(bare / name).stat().st_ino: commit for name in ("refs/heads", "refs/heads/main")}


def test_locks_left_by_a_killed_landing_are_cleared(bare, shop):
    kill_a_landing(bare)
    assert shop.land("main", *propose(shop)) == Landed()
    assert_sound(bare)


def test_the_janitor_clears_them_too(bare, shop, impatient):
    kill_a_landing(bare)
    until(lambda: shop.maintain() or not (bare / "HEAD.lock").exists(), timeout=10)
    assert_sound(bare)


def test_the_janitor_removes_only_our_own_unfinished_objects(bare, shop):
    (bare / "objects/ab").mkdir(exist_ok=True)
    abandoned, users, in_use = (bare / "objects/ab" / name for name in (f"{TEMPORARY}1", "tmp_obj_1", f"{TEMPORARY}2"))
    for path, age in [(abandoned, 3600), (users, 3600), (in_use, 0)]:
        path.touch()
        os.utime(path, (0, time.time() - age))
    shop.maintain()
    assert [path.exists() for path in (abandoned, users, in_use)] == [False, True, True]


def test_a_users_lock_is_left_alone(bare, shop, impatient):
    old, commit = propose(shop)
    theirs = git(bare, "commit-tree", "-m", "Theirs", "-p", "main", "main^{tree}")
    command = ["git", "-C", bare, "update-ref", "--stdin"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as user:
        print(f"start\nupdate refs/heads/main {theirs}\nprepare", file=user.stdin, flush=True)
        assert [user.stdout.readline(), user.stdout.readline()] == ["start: ok\n", "prepare: ok\n"]
        with pytest.raises(Fault, match=r"main\.lock"):
            shop.land("main", old, commit)
        os.utime(bare / "refs/heads/main.lock", (0, time.time() - 3600))
        assert "main.lock" in shop.land("main", old, commit).message
        shop.maintain()
        assert user.communicate("commit\n")[0] == "commit: ok\n"
    assert shop.tip("main") == theirs
    assert_sound(bare)


def test_a_symbolic_branch_is_refused(bare, shop):
    git(bare, "symbolic-ref", "refs/heads/alias", "refs/heads/main")
    old, commit = propose(shop)
    assert "symbolic" in shop.land("alias", old, commit).message
    assert shop.tip("alias") == shop.tip("main") == old


def test_a_shallow_repository_works_and_may_deepen(bare, tmp_path, open_repository):
    first = git(bare, "rev-parse", "main")
    edge = commit_files(bare, {"second": "2"})
    git(tmp_path, "clone", "-q", "--bare", "--depth=1", bare.as_uri(), "shallow.git")
    repo = tmp_path / "shallow.git"
    shop = open_repository(repo)
    _, commit = propose(shop)
    assert shop.parent(edge) is None
    assert not shop.is_ancestor(commit, edge)
    assert shop.git("rev-list", commit).decode().split() == [commit, edge]
    assert shop.land("new", None, commit) == Landed()
    shop.maintain()
    assert (repo / "shallow").read_text() == f"{edge}\n"
    assert_sound(repo)

    git(repo, "fetch", "-q", "--unshallow")
    shop.refresh()
    assert shop.parent(edge) == first


@pytest.fixture
def public_folder():
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make another user's files")
@pytest.mark.parametrize("is_bare", [True, False])
def test_another_users_repository_stays_theirs(public_folder, open_repository, is_bare):
    repo = make_repo(public_folder / "shop", FILES, bare=is_bare)
    subprocess.run(["chown", "-R", "4321:4321", repo], check=True)
    shop = open_repository(repo, owns_work_tree=True)
    old, commit = propose(shop, {"new/file": "1"})
    assert shop.land("agent/deep/x", None, commit) == shop.land("main", old, commit) == Landed()
    assert {(path.stat().st_uid, path.stat().st_gid) for path in repo.rglob("*")} == {(4321, 4321)}
    subprocess.run(["git", "fsck", "--strict"], cwd=repo, user=4321, env=os.environ | GIT_ENV, check=True)

    shop.close()
    public_folder.chmod(0o700)
    assert "may not enter" in shop.land("other", None, commit).message
    public_folder.chmod(0o755)
    (repo / ("" if is_bare else ".git") / "refs/heads").chmod(0o555)
    assert "Permission denied" in shop.land("other", None, commit).message


def test_in_a_clone_origin_means_what_it_means_to_git(bare, tmp_path, open_repository):
    git(tmp_path, "clone", "-q", bare, "clone")
    ahead = commit_files(bare, {"x": "1"})
    git(tmp_path / "clone", "fetch", "-q")
    git(tmp_path / "clone", "branch", "mine")
    clone = open_repository(tmp_path / "clone", owns_work_tree=True)
    assert (clone.resolve("origin/main"), clone.is_published(ahead)) == (ahead, True)
    assert (clone.branch_named("origin/main"), clone.resolve("origin/mine")) == ("origin/main", None)


@pytest.mark.parametrize(
    "refspec", ["+refs/pull/*/head:refs/remotes/origin/pr/*", "refs/pull/7/head:refs/remotes/origin/PR-7"]
)
def test_a_pull_request_that_a_clone_fetches_like_a_branch_is_not_published(bare, tmp_path, open_repository, refspec):
    git(bare, "branch", "fork", "main")
    head = commit_files(bare, {"x": "1"}, "fork")
    git(bare, "update-ref", "refs/pull/7/head", head)
    git(bare, "branch", "-D", "fork")
    git(tmp_path, "clone", "-q", "-c", f"remote.origin.fetch={refspec}", bare, "clone")
    clone = open_repository(tmp_path / "clone", owns_work_tree=True)
    assert head in git(tmp_path / "clone", "for-each-ref", "refs/remotes/origin")
    assert (clone.is_published(head), clone.fork_point(head)) == (False, clone.tip("main"))
