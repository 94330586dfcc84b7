"""Receipts on a real Gitea, whose branch is protected, with real workers that are killed."""

import pytest

from patchkiln.git.receipts import PACKED
from tests.cluster import create
from tests.forges.test_killed_workers import scene
from tests.support import git, until

__all__ = ["scene"]

pytestmark = pytest.mark.slow


def receipt_refs(repo):
    return git(repo.clone, "ls-remote", "origin", "refs/patchkiln/*").split()[1::2]


@pytest.mark.parametrize("is_new", [False, True], ids=["rewound", "removed"])
def test_a_rewind_stands_although_the_worker_died_before_it_recorded_the_landing(scene, is_new):
    repo = scene.repo
    tip = None if is_new else repo.commit({"theirs": "1"}, "bot/a")
    job, _ = scene.submit("bot/a", "x", 1, scene.worker.kill)
    commit = repo.tip("bot/a")
    assert (commit != tip, receipt_refs(repo)) == (True, [f"refs/patchkiln/receipt/{job.id}"])
    git(repo.clone, "push", "-q", "--force", "origin", f"{tip or ''}:refs/heads/bot/a")

    scene.worker.start()
    result = job.result(120)
    assert (result.status, result.commit, "dropped" in result.summary) == ("committed", commit, True)
    assert (repo.tip("bot/a"), repo.pulls()) == (tip, [])


def test_a_restored_redis_lands_nothing_twice_on_a_protected_branch(scene, redis_server):
    repo = scene.repo
    repo.api("POST", "/branch_protections", rule_name="bot/*", enable_push=True, require_signed_commits=True)
    restore = redis_server.back_up()

    def submit(name):
        return scene.kiln.submit("shop", create(name), branch="bot/a", pull_request={"labels": ["bot"]}, key=name)

    first, second = (submit(name).result(120) for name in "xy")
    until(lambda: PACKED in receipt_refs(repo) and f"refs/patchkiln/receipt/{first.job_id}" not in receipt_refs(repo))

    restore()
    again = submit("x").result(120)
    assert (again.job_id, again.commit, again.pull_request) == (first.job_id, first.commit, first.pull_request)
    assert second.job_id in repo.pulls()[0]["body"]
    scene.assert_delivered(submit("y"), commits=2)


def test_a_refused_push_leaves_no_receipt(scene):
    scene.repo.commit({"theirs": "1"}, "bot/a")
    scene.repo.api("POST", "/branch_protections", rule_name="bot/*", enable_push=False)
    result = scene.kiln.submit("shop", create("x"), branch="bot/a").result(120)
    assert (result.reason, "protected" in result.summary, receipt_refs(scene.repo)) == ("push_refused", True, [])


def test_a_push_does_without_the_list_of_many_refs(scene):
    repo = scene.repo
    git(repo.clone, "push", "-q", "origin", *(f"main:refs/other/{number:040}" for number in range(500)))
    results = [scene.kiln.submit("shop", create(name), branch="bot/a").result(120) for name in "xyz"]
    assert (repo.tip("bot/a"), len(repo.api("GET", "/commits?sha=bot/a"))) == (results[-1].commit, 4)
    assert until(lambda: repo.api("GET", "/branches/bot/a")["commit"]["id"] == results[-1].commit)  # its hooks ran
    assert ["patchkiln" in agent for agent in scene.relay.pushers] == [False, True, True]
