"""The data dir is a cache, and git's processes may be killed."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import zlib
from contextlib import closing

import pytest

from patchkiln.errors import Fault
from patchkiln.git import cache, janitor, local, objects, remote
from patchkiln.git.cache import USED, Busy, locked
from patchkiln.git.janitor import sweep_repositories
from patchkiln.git.process import Coprocess, Git, read_line
from patchkiln.git.refs import Landed
from tests.git.helpers import FILES, assert_sound, propose
from tests.git_servers import HttpsRemote
from tests.support import git, make_repo, until


@pytest.fixture(params=["local", "https"])
def either(request, bare, tmp_path, open_repository):
    with HttpsRemote(tmp_path) as server:
        yield open_repository(bare if request.param == "local" else server.source("shop.git"))


@pytest.fixture
def started(monkeypatch):
    """Every process that is started from here on."""
    processes, popen = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: processes.append(popen(*a, **k)) or processes[-1])
    return processes


def loose(repository, oid):
    path = repository.git_dir / "objects" / oid[:2] / oid[2:]
    path.chmod(0o644)
    return path


def test_a_deleted_data_dir_is_built_again(bare, either, tmp_path):
    old, commit = propose(either)
    either.diffstat(old, commit)
    shutil.rmtree(tmp_path / "data")
    assert not either.has(commit)
    for needs_it in (lambda: either.land("main", old, commit), lambda: propose(either, {"x": "1"}, commit)):
        with pytest.raises(Fault, match="no commit"):
            needs_it()
    assert propose(either) == (old, commit)
    assert either.diffstat(old, commit).files == 1
    assert either.land("main", old, commit) == Landed()
    assert_sound(bare)


@pytest.mark.parametrize("damage", [b"", b"garbage", zlib.compress(b"blob 6\0wrong\n")])
def test_a_damaged_object_never_lands(bare, shop, damage):
    old, commit = propose(shop)
    loose(shop, shop.tree(commit).entry("lib/a.py").oid).write_bytes(damage)
    objects._memory.clear()  # as in another process
    with pytest.raises(Fault):
        shop.land("main", old, commit)
    assert_sound(bare)
    assert not shop.has(commit)
    assert shop.land("main", *propose(shop)) == Landed()
    assert git(bare, "show", "main:lib/a.py") == "a = 2"


def test_a_commit_never_lands_without_its_parent(bare, shop):
    _, first = propose(shop)
    _, second = propose(shop, {"x": "1"}, first)
    shop.tree(first)
    loose(shop, first).unlink()  # as when the data dir is half way through being deleted
    with pytest.raises(Fault):
        shop.land("new", None, second)
    assert_sound(bare)


def test_a_repository_made_anew_at_the_same_path_gets_a_new_cache(bare, shop, tmp_path, open_repository):
    stale = shop.git_dir
    shutil.rmtree(bare)
    anew = open_repository(make_repo(bare, FILES, "--object-format=sha256"))
    assert anew.land("main", *propose(anew)) == Landed()
    sweep_repositories(tmp_path / "data", cache_bytes=2**30)
    assert not stale.exists()


def test_a_full_disk_is_a_fault_that_passes(bare, shop, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    old, commit = propose(shop)
    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", full)
        for write in (lambda: propose(shop, {"x": "1"}), lambda: shop.land("main", old, commit)):
            with pytest.raises(Fault, match="No space"):
                write()
    assert shop.tip("main") == old
    assert_sound(bare)
    assert shop.land("main", old, commit) == Landed()


def test_killed_git_processes_are_replaced_and_closing_ends_them(shop, started):
    for number in range(2):
        for process in started:
            process.kill()
        old, commit = propose(shop, {"n": str(number)})
        assert shop.diffstat(old, commit).files == 1
        assert shop.land("main", old, commit) == Landed()
    assert sum(process.poll() is None for process in started) == 4
    shop.close()
    assert all(process.returncode is not None for process in started)


def test_a_git_process_retires_by_age_and_by_use(bare, started):
    with closing(Coprocess(Git(bare), "cat-file", "--batch-check", max_requests=2)) as busy:
        assert {busy.ask(b"x\n", read_line) for _ in range(5)} == {b"x missing"}
    assert len(started) == 3
    Coprocess(Git(bare), "cat-file", "--batch-check", lifetime=0.01).ask(b"x\n", read_line)
    until(lambda: started[-1].returncode is not None, timeout=10)


def test_old_candidates_go_unless_a_recent_one_needs_them(either):
    _, abandoned = propose(either, {"x": "abandoned"})
    _, built_on = propose(either, {"x": "kept"})
    for path in either.git_dir.glob("objects/??/*"):
        os.utime(path, (0, 0))
    _, recent = propose(either, {"y": "recent"}, built_on)
    either.maintain()
    assert [either.has(commit) for commit in (abandoned, built_on, recent)] == [False, True, True]
    assert either.tree(recent).read("x") == b"kept"


def test_the_janitor_packs_what_landings_leave(bare, either, tmp_path, monkeypatch):
    for module in (local, remote):
        monkeypatch.setattr(module, "LOOSE_LIMIT", 100)
    old, commit = propose(either, {f"many/{number}": str(number) for number in range(700)})
    assert either.land("main", old, commit) == Landed()
    sweep_repositories(tmp_path / "data", cache_bytes=0)
    assert [path for folder in (bare, either.git_dir) for path in folder.glob("objects/??/*")][20:] == []
    assert either.tree(commit).read("many/7") == b"7"
    assert_sound(bare)


def test_the_janitor_evicts_only_idle_caches_and_only_past_the_limit(tmp_path, open_repository):
    names = ("busy", "idle", "idler", "gone")
    caches = {name: open_repository(make_repo(tmp_path / name, FILES)).git_dir for name in names}
    os.utime(caches["idle"] / USED, (0, 2000))
    os.utime(caches["idler"] / USED, (0, 1000))
    shutil.rmtree(tmp_path / "gone")
    caches["half built"] = caches["busy"].with_name("0123")
    caches["half built"].mkdir()

    def left_after(limit):
        sweep_repositories(tmp_path / "data", limit)
        return [name for name, path in caches.items() if path.exists()]

    assert left_after(2**30) == ["busy", "idle", "idler"]
    assert left_after(janitor._size(caches["busy"]) * 2.5) == ["busy", "idle"]
    assert left_after(0) == ["busy"]
    assert_sound(tmp_path / "idle")


HOLDER = """
import pathlib, sys
from patchkiln.git import cache
cache.FROZEN_AFTER = 0.2
with cache.locked(pathlib.Path(sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""


def test_a_busy_holder_of_the_lock_is_waited_for_and_a_frozen_one_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "FROZEN_AFTER", 1.0)
    path, pipe = tmp_path / "mirror", subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", HOLDER, path], stdin=pipe, stdout=pipe) as holder:
        try:
            assert holder.stdout.readline() == b"\n"
            with pytest.raises(Busy, match="another process"), locked(path, timeout=1.5):
                pass
            holder.send_signal(signal.SIGSTOP)
            with pytest.raises(Busy, match="seems to be frozen"), locked(path, timeout=60):
                pass
        finally:
            holder.kill()
