"""The interface, on a real Gitea."""

from contextlib import closing

import pytest

from patchkiln import forges
from patchkiln.config.operator import OperatorConfig
from patchkiln.forges.api import ForgeRefused
from patchkiln.forges.description import proposed
from patchkiln.forges.forge import CommitStatus
from patchkiln.pipeline.repositories import Repositories
from tests.support import until


def test_a_pull_requests_life(gitea, tmp_path, monkeypatch):
    monkeypatch.setattr("patchkiln.forges.gitea.PAGE", 1)
    repo = gitea.repo(tmp_path / "clone", {"a": "1"})
    branch, into = "reviews/é#1%", "main"
    commit = repo.commit({"a": "2"}, branch)
    config = OperatorConfig(repos={"shop": repo.entry}).repo("shop")
    forge = forges.connect(config)
    with closing(Repositories(tmp_path)) as repositories, repositories.open(config) as mirror:
        assert mirror.tip(branch) == commit  # the repository is private, so the token has served git

    assert (forge.open_pull_requests(branch), forge.last_closed(branch, into)) == ([], None)
    title = proposed(None, None, "Title " + "漢" * 200).title  # which Gitea must keep whole
    pull = forge.create(branch, into, title, "Body", draft=True)
    assert (pull.branch, pull.into, pull.head, pull.title, pull.state) == (branch, into, commit, title, "open")
    assert forge.open_pull_requests(branch) == forge.open_pull_requests() == [pull]
    assert forge.open_pull_requests("main") == []
    with pytest.raises(ForgeRefused, match=r"409.*already exists"):
        forge.create(branch, into, "Title", "Body", draft=False)

    repo.api("POST", "/labels", name="bot", color="#000000")
    forge.update(pull, "New title", "New body")
    forge.add_labels(pull, ["bot"])
    forge.set_status(commit, branch, CommitStatus("patchkiln/test", False, "Failed"))
    [seen] = repo.pulls()
    assert (seen["title"], seen["body"], seen["draft"]) == ("WIP: New title", "New body", True)
    assert [label["name"] for label in seen["labels"]] == ["bot"]
    assert repo.statuses(commit)["patchkiln/test"]["status"] == "failure"

    repo.api("PATCH", f"/pulls/{pull.number}", state="closed")
    second = forge.create(branch, into, "Second", "", draft=False)
    repo.api("PATCH", f"/pulls/{second.number}", state="closed")
    repo.api("POST", "/branches", new_branch_name="release/1.x", old_ref_name="main")
    third = forge.create(branch, "release/1.x", "Third", "", draft=False)
    repo.push(f":{branch}")  # which closes it
    until(lambda: not forge.open_pull_requests())
    assert forge.last_closed(branch, "release/1.x").number == forge.last_closed(branch, None).number == third.number
    closed = forge.last_closed(branch, into)
    assert (forge.open_pull_requests(), closed.number, closed.state) == ([], second.number, "closed")
