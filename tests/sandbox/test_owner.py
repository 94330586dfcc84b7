"""Owners and installations."""

import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

from patchkiln_sandbox.owner import Owner, installation_id


def test_owners_live_until_they_close(tmp_path):
    first, second = Owner(tmp_path), Owner(tmp_path)
    assert first.living() == {first.id, second.id}
    second.close()
    assert first.living() == {first.id}
    first.close()


def test_an_installation_outlives_its_folder(tmp_path):
    before, other = Owner(tmp_path / "data"), Owner(tmp_path / "other")
    shutil.rmtree(tmp_path / "data")
    after = Owner(tmp_path / "data")
    before.renew()
    assert before.installation == after.installation != other.installation
    assert after.living() == {before.id, after.id}
    for owner in (before, other, after):
        owner.close()


def test_an_owner_may_be_renewed_and_closed_by_other_threads(tmp_path):
    owner = Owner(tmp_path / "data")
    shutil.rmtree(tmp_path / "data")
    observer = Owner(tmp_path / "data")
    with ThreadPoolExecutor(1) as thread:
        thread.submit(owner.renew).result()
    assert observer.living() == {owner.id, observer.id}
    owner.close()
    owner.renew()
    assert observer.living() == {observer.id}
    observer.close()


def test_the_installation_id_is_the_one_that_earlier_releases_put_in_their_labels(tmp_path):
    key = f"('{socket.gethostname()}', PosixPath('{tmp_path.resolve()}'))"
    assert installation_id(tmp_path) == sha256(key.encode()).hexdigest()[:24]
