"""What a real forge makes when a person presses "Update branch", or opens a pull request from a fork."""

import base64

import pytest

from tests.cluster import create, update
from tests.rig import FILES
from tests.support import git, until


@pytest.mark.slow
def test_an_updated_branch_is_replaced_and_a_fork_is_fixed(rig, gitea, tmp_path):
    def land(call, **options):
        job = rig.submit(call, **options)
        rig.drain()
        assert job.result(0).status == "committed", job.result(0).summary
        repo.fetch()
        return job.result(0).commit

    repo = gitea.repo(tmp_path / "alice.git", FILES)
    rig.configure(**repo.entry, committer=gitea.BOT)
    first = land(create("first"), branch="bot/x", replace=True)
    repo.api("POST", "/pulls", head="bot/x", base="main", title="From the bot")
    main = repo.commit({"later": "1"})
    repo.api("POST", "/pulls/1/update")
    until(lambda: repo.tip("bot/x") != first)
    second = land(create("second"), branch="bot/x", base="origin/main", replace=True)
    assert git(repo.clone, "rev-parse", f"{second}~1") == main

    fork = repo.api("POST", "/forks", name=repo.name.partition("/")[2])["full_name"]
    content = base64.b64encode(b"typo\n").decode()
    gitea.api("POST", f"/repos/{fork}/contents/theirs", content=content, new_branch="idea")
    repo.api("POST", "/pulls", head="alice:idea", base="main", title="From a fork")
    fixed = land(update("theirs", "typo", "fixed"), branch="bot/fixed", base="refs/pull/2/head")
    assert (git(repo.clone, "rev-parse", f"{fixed}~1"), git(repo.clone, "show", f"{fixed}:theirs")) == (main, "fixed")
