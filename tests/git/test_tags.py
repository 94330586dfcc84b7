import time

import pytest

from patchkiln.git import refs
from patchkiln.git.process import Git
from tests.support import commit_files, git, until

CHANGES = [
    ["tag", "v2"],
    ["tag", "--force", "v1"],
    ["tag", "--force", "app/deep/v1"],
    ["tag", "app/deep/v2"],
    ["tag", "lib/v1"],
    ["pack-refs", "--all"],
    ["tag", "--force", "v2", "main~"],
    ["tag", "--delete", "v1"],
    ["tag", "--delete", "app/deep/v1"],
]


@pytest.fixture
def listings(monkeypatch):
    seen, run = [], Git.run
    monkeypatch.setattr(Git, "run", lambda self, *args, **more: seen.append(args[0]) or run(self, *args, **more))
    return lambda: seen.count("for-each-ref")


@pytest.mark.parametrize("settled", [True, False])
def test_tags_are_listed_again_only_after_a_change(bare, shop, listings, monkeypatch, settled):
    monkeypatch.setattr(refs, "CLOCK_STEP", (2 * 10**7) if settled else 10**12)
    git(bare, "tag", "v1")
    git(bare, "tag", "app/deep/v1")
    commit_files(bare, {"second": "2"})

    def read():
        shop.refresh()
        return shop.tags()

    for change in CHANGES:
        git(bare, *change)
        wanted = dict(map(str.split, git(bare, "tag", "--format=%(refname:strip=2) %(objectname)").splitlines()))
        assert read() == wanted
        if settled:
            changed = time.time_ns()
            until(lambda changed=changed: time.time_ns() > changed + refs.CLOCK_STEP)
            read()
        before = listings()
        assert read() == wanted
        assert listings() - before == (0 if settled else 1)
