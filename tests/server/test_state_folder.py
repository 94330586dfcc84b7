"""Moving the files of `patchkiln up`'s Redis out of the cache loses none of them."""

import errno
import os

import pytest

from patchkiln import BadRequest, Fault
from patchkiln.config.operator import load_config
from patchkiln.server.state_folder import carry_over, folder_for, locked

FILES = {"appendonlydir/appendonly.aof.manifest": "manifest", "appendonlydir/appendonly.aof.1.incr.aof": "writes"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def read(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "lock")
    return {str(path.relative_to(folder)): path.read_text() for path in files}


@pytest.fixture
def old(tmp_path):
    return write(tmp_path / "cache", FILES)


@pytest.fixture
def new(tmp_path):
    (tmp_path / "state").mkdir()
    return tmp_path / "state"


def test_a_copy_that_was_cut_short_is_made_again(old, new):
    write(new / "redis.partial", {"appendonlydir/appendonly.aof.1.incr.aof": "wri", "stray": ""})
    carry_over(old, new)
    assert (read(new / "redis"), os.listdir(new), old.exists()) == (FILES, ["redis"], False)  # noqa: PTH208


def test_a_full_disk_leaves_the_old_files_whole(old, new, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(Fault, match=r"so they stay: .*No space left"):
        carry_over(old, new)
    assert (read(old), read(new)) == (FILES, {})


def test_files_that_a_running_up_writes_to_are_not_moved(old, new):
    with locked(old), pytest.raises(BadRequest, match="already running"):
        carry_over(old, new)
    assert (read(old), read(new)) == (FILES, {})


def test_with_files_in_both_folders_neither_is_touched(old, new):
    newer = dict.fromkeys(FILES, "newer")
    write(new / "redis", newer)
    carry_over(old, new)
    assert (read(old), read(new / "redis")) == (FILES, newer)


@pytest.mark.parametrize("files", [FILES, {"appendonly.aof": "writes"}])
def test_state_dir_may_be_data_dir(tmp_path, files):
    folder = write(tmp_path, files | {"worker.log": ""})
    with locked(folder):
        carry_over(folder, folder)
    assert read(folder) == {f"redis/{name}": text for name, text in files.items()} | {"worker.log": ""}


def test_the_default_is_the_users_state_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "kiln.toml").write_text('data_dir = "cache"')
    folder = folder_for(load_config(tmp_path / "kiln.toml").state_dir, tmp_path)
    assert folder.parent == tmp_path / "home/.local/state/patchkiln/up"
