"""Locks in the data folder."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
from filelock import Timeout

from patchkiln_sandbox.storage import locked


def test_a_lock_excludes_other_threads_and_leaves_no_file(tmp_path):
    counter = tmp_path / "counter"
    counter.write_text("0")

    def increment(_):
        with locked(tmp_path / "locks/key"):
            counter.write_text(str(int(counter.read_text()) + 1))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(increment, range(200)))
    assert counter.read_text() == "200"
    assert list((tmp_path / "locks").iterdir()) == []


def test_a_caller_that_will_not_wait_is_refused(tmp_path):
    with locked(tmp_path / "key"), pytest.raises(Timeout), locked(tmp_path / "key", wait=False):
        pass


def test_a_waiter_gets_the_lock_when_the_data_folder_is_deleted(tmp_path, monkeypatch):
    path, waiting, deleted = tmp_path / "data/locks/key", Event(), Event()

    def between_tries(_):
        waiting.set()
        deleted.wait(30)

    def take():
        with locked(path):
            return path.exists()

    with locked(path), ThreadPoolExecutor(1) as thread:
        monkeypatch.setattr("time.sleep", between_tries)
        waiter = thread.submit(take)
        assert waiting.wait(30)
        shutil.rmtree(tmp_path / "data")
        deleted.set()
        assert waiter.result(30)
