"""What holds for every kind of repository, local or remote."""

import multiprocessing
import shutil
import subprocess
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing

import pytest

from patchkiln.git.refs import Landed, Moved, Refused
from patchkiln.git.repository import Repository
from patchkiln.git.transport import Source
from tests.git.helpers import FILES, assert_sound, candidate, propose
from tests.git_servers import HttpsRemote, SshRemote
from tests.support import commit_files, git, make_repo

everywhere = pytest.mark.parametrize("served", ["local", "https"], indirect=True)


@pytest.fixture
def served(request, tmp_path):
    """The repository's folder, and the source that reaches it."""
    way, *options = request.param.split()
    if "--ref-format=reftable" in options and subprocess.run(["git", "init", *options, tmp_path / "probe"]).returncode:
        options = []  # git before 2.45 has no reftable, so the plain format is tested again
    repo = make_repo(tmp_path / "shop.git", FILES, *options)
    if way == "local":
        yield repo, Source(str(repo))
    else:
        with {"https": HttpsRemote, "ssh": SshRemote}[way](tmp_path) as remote:
            yield repo, remote.source("shop.git")


@pytest.mark.parametrize(
    "served",
    ["local", "local --object-format=sha256", "local --ref-format=reftable", "https --object-format=sha256", "ssh"],
    indirect=True,
)
def test_a_commit_lands_once_and_whole(served, open_repository, tmp_path):
    repo, source = served
    shop = open_repository(source)
    old, commit = propose(shop, {"lib/a.py": "a = 2\n", "deep/er/new": "x", "README.md": None})
    assert not shop.is_published(commit)
    assert shop.land("main", old, commit) == shop.land("main", old, commit) == Landed()
    assert shop.tip("main") == commit
    assert shop.is_published(commit)

    newer = commit_files(repo, {"later": "1"})
    assert shop.land("main", old, commit) == Landed()
    shutil.rmtree(tmp_path / "data")
    assert git(repo, "rev-list", "main").split() == [newer, commit, old]
    assert git(repo, "log", "-1", "--format=%an %cn %(trailers)", commit) == "Ada Patchkiln Patchkiln-Job: job1"
    assert_sound(repo)


@everywhere
def test_a_persons_commit_rewind_or_deletion_stands(served, open_repository):
    repo, source = served
    start = git(repo, "rev-parse", "main")
    old = commit_files(repo, {"mistake": "1"})
    shop = open_repository(source)
    _, commit = propose(shop)
    theirs = commit_files(repo, {"theirs": "1"})
    assert shop.land("main", old, commit) == shop.land("main", None, commit) == Moved(theirs)
    git(repo, "update-ref", "refs/heads/main", start)
    assert shop.land("main", old, commit) == Moved(start)
    assert shop.land("deleted", old, commit) == Moved(None)
    assert git(repo, "for-each-ref", "--format=%(objectname)") == start


@everywhere
def test_a_new_branch_takes_a_chain_of_candidates_and_can_be_replaced(served, open_repository):
    repo, source = served
    shop = open_repository(source)
    start, first = propose(shop, {"one": "1"})
    _, second = propose(shop, {"two": "2"}, first)
    assert shop.land("-bot/é", None, second) == Landed()
    assert_sound(repo)

    _, rebuilt = propose(shop, {"three": "3"})
    assert isinstance(shop.land("-bot/é", second, rebuilt), Refused)
    assert shop.land("-bot/é", first, rebuilt, parent_is_old=False) == Moved(second)
    for _ in range(2):
        assert shop.land("-bot/é", second, rebuilt, parent_is_old=False) == Landed()
    assert git(repo, "rev-list", "refs/heads/-bot/é").split() == [rebuilt, start]
    assert_sound(repo)


@everywhere
@pytest.mark.parametrize("packed", [False, True])
def test_a_name_that_cannot_be_a_branch_is_refused(served, open_repository, packed):
    repo, source = served
    git(repo, "branch", "team/a")
    if packed:
        git(repo, "pack-refs", "--all")
    shop = open_repository(source)
    _, commit = propose(shop)
    for name in ("team", "main/x", "x" * 300, "a b", "../../config", "HEAD"):
        assert isinstance(shop.land(name, None, commit), Refused), name
    assert shop.land("team/b", None, commit) == Landed()
    assert_sound(repo)


def land_each(shop, names):
    for name in names:
        while True:
            shop.refresh()
            tip = shop.tip("main")
            outcome = shop.land("main", tip, shop.write(candidate(tip, {name: name})))
            if outcome == Landed():
                break
            assert isinstance(outcome, Moved)


def land_from_threads(source, data_dir, names):
    with closing(Repository(source, data_dir)) as shop, ThreadPoolExecutor() as pool:
        list(pool.map(land_each, [shop, shop], [names[::2], names[1::2]]))


@pytest.mark.parametrize(("served", "each"), [("local", 20), ("https", 2)], indirect=["served"])
@pytest.mark.extended
def test_racing_processes_lose_and_repeat_nothing(served, each, tmp_path):
    repo, source = served
    data_dirs = [tmp_path / "shared", tmp_path / "shared", tmp_path / "other"]
    names = [[f"job/{worker}-{number}" for number in range(each)] for worker in range(3)]
    with ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(land_from_threads, [source] * 3, data_dirs, names))
    assert git(repo, "rev-list", "--count", "main") == str(1 + 3 * each)
    assert len(git(repo, "ls-tree", "main:job").splitlines()) == 3 * each
    assert_sound(repo)
