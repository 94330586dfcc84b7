"""Expiry of Patchkiln's own branches, on a real Gitea and in a local repository."""

import json
from contextlib import closing

import pytest
from structlog.testing import capture_logs

from patchkiln.errors import ConfigError
from patchkiln.git.repository import Repository
from patchkiln.queue import registry
from patchkiln.queue.store import key
from patchkiln.worker.expiry import expire_branches
from patchkiln.worker.runner import JobRunner
from patchkiln.worker.settings import Settings
from tests.cluster import Worker, create
from tests.keys import COMMITTER
from tests.pipeline.test_bases import step
from tests.rig import FILES, rig
from tests.support import commit_files, free_port, git, make_repo, until

__all__ = ["rig"]

TTL = 1000


def land(rig, branch, **options):
    job = rig.submit(create(branch.replace("/", "-")), branch=branch, **options)
    rig.drain()
    assert job.result(0).status == "committed"


def sweep(rig, after=0):
    """As if that many seconds had passed since the last one."""
    seen = json.loads(rig.redis.get(key("branches", "shop")) or "{}")
    rig.redis.set(key("branches", "shop"), json.dumps({name: (tip, at - after) for name, (tip, at) in seen.items()}))
    rig.redis.delete(key("swept", "shop"))
    rig.redis.set(key("swept", "other"), 1)  # the rig's second name for the same repository
    with capture_logs() as lines:
        expire_branches(rig.config, rig.client.transport, rig.folder / "sweeper")
    return [(line["event"], line.get("branch")) for line in lines]


def branches(repo, remote="."):
    return {line.partition("refs/heads/")[2] for line in git(repo, "ls-remote", "--heads", remote).splitlines()}


@pytest.fixture
def repo(rig, gitea, tmp_path):
    repo = gitea.repo(tmp_path / "alice.git", FILES)
    rig.configure(**repo.entry, committer=COMMITTER, branch_ttl=TTL)
    return repo


@pytest.mark.extended
def test_only_our_own_unused_branches_go(rig, repo):
    for name in ("old", "proposed", "target", "touched", "protected"):
        land(rig, f"patchkiln/{name}")
    repo.commit({"mine": "1"}, "patchkiln/touched")
    repo.commit({"feature": "1"}, "feature")
    pull = repo.api("POST", "/pulls", head="patchkiln/proposed", base="main", title="WIP: Proposed")
    repo.api("POST", "/pulls", head="feature", base="patchkiln/target", title="Stacked")
    repo.api("POST", "/branch_protections", rule_name="patchkiln/protected")
    before = branches(repo.clone, "origin")

    assert sweep(rig) == sweep(rig, TTL - 100) == []
    assert sweep(rig, 101) == [("branch expired", "patchkiln/old"), ("branch not removed", "patchkiln/protected")]
    assert before - branches(repo.clone, "origin") == {"patchkiln/old"}

    repo.api("PATCH", f"/pulls/{pull['number']}", state="closed")
    sweep(rig, TTL + 1)
    assert repo.tip("patchkiln/proposed"), "its time starts when the pull request is closed"
    sweep(rig, TTL + 1)
    assert before - branches(repo.clone, "origin") == {"patchkiln/old", "patchkiln/proposed"}


@pytest.mark.slow
def test_a_push_or_a_pull_request_at_the_last_moment_saves_a_branch(rig, repo, monkeypatch):
    def disturb(repository, tip, *args):
        if not repo.pulls():
            repo.commit({"mine": "1"}, "patchkiln/pushed")
            repo.api("POST", "/pulls", head="patchkiln/proposed", base="main", title="Late")
        return holds(repository, tip, *args)

    for name in ("old", "proposed", "pushed"):
        land(rig, f"patchkiln/{name}")
    sweep(rig)
    holds = Repository.holds_only_our_work
    monkeypatch.setattr(Repository, "holds_only_our_work", disturb)
    assert sweep(rig, TTL + 1) == [("branch expired", "patchkiln/old"), ("branch not removed", "patchkiln/pushed")]
    assert branches(repo.clone, "origin") == {"main", "patchkiln/proposed", "patchkiln/pushed"}


def test_nothing_goes_while_the_forge_cannot_list_its_pull_requests(rig, repo):
    land(rig, "patchkiln/old")
    sweep(rig)
    silent = repo.entry["forge"] | {"api_url": f"http://127.0.0.1:{free_port()}"}
    rig.configure(url=repo.url, forge=silent, committer=COMMITTER, branch_ttl=TTL)
    assert sweep(rig, TTL + 1) == [("branches could not be expired", None)]
    assert repo.tip("patchkiln/old")


def test_what_counts_as_ours_and_as_unused(rig):
    rig.configure(branch_ttl=TTL)
    git(rig.repo, "branch", "release", "main")
    commit_files(rig.repo, {"released": "1"}, "release")
    for name in ("patchkiln/old", "patchkiln/moved", "patchkiln/waited-for", "patchkiln/checked-out", "bot/other"):
        land(rig, name)
    land(rig, "patchkiln/on-release", base="release")
    git(rig.repo, "branch", "patchkiln/by-hand", "main")
    git(rig.repo, "branch", "patchkiln/above-a-person", "main")
    commit_files(rig.repo, {"mine": "1"}, "patchkiln/above-a-person")
    land(rig, "patchkiln/above-a-person")
    git(rig.repo, "worktree", "add", "-q", rig.folder / "tree", "patchkiln/checked-out")
    sweep(rig)

    rig.submit(create("more"), branch="patchkiln/moved")
    rig.submit(create("more"), branch="patchkiln/waited-for", require_approval=True)
    rig.drain()
    before = branches(rig.repo)
    sweep(rig, TTL + 1)
    assert before - branches(rig.repo) == {"patchkiln/old", "patchkiln/on-release"}


def test_a_branch_that_a_draft_or_an_open_job_builds_on_stays(rig):
    rig.configure(branch_ttl=TTL)
    for name in ("old", "below-a-job", "below-a-draft", "opened-by-id"):
        land(rig, f"patchkiln/{name}")
    sweep(rig)

    rig.submit(create("more"), branch="bot/other", base="patchkiln/below-a-job", require_approval=True)
    for base in ("patchkiln/below-a-draft", rig.tip("patchkiln/opened-by-id")):
        step(rig, base=base, step={"action": "open"})
    rig.drain()
    assert sweep(rig, TTL + 1) == [("branch expired", "patchkiln/old")]


def test_it_is_off_by_default_and_a_remote_needs_a_forge(rig):
    land(rig, "patchkiln/old")
    sweep(rig), sweep(rig, 10**9)
    assert branches(rig.repo) == {"main", "patchkiln/old"}
    with pytest.raises(ConfigError, match="branch_ttl needs a forge"):
        rig.configure(url="https://127.0.0.1/shop.git", branch_ttl=TTL)


@pytest.mark.slow
def test_a_worker_sweeps_the_repositories_that_jobs_have_named_under_a_pattern(rig, tmp_path):
    shop = make_repo(tmp_path / "acme/shop.git", FILES)
    entry = {"url": f"{tmp_path}/acme/{{name}}.git", "branch_ttl": TTL}
    worker = Worker(tmp_path / "worker", rig.store.url, {"acme/*": entry}, concurrency=1)
    terms = registry.Terms(max_queued=1, patience=600_000, ttl=600_000, approval_ttl=600_000)
    registry.publish(rig.store, registry.WorkerInfo(name="earlier", slots=1, entries=["acme/*"]), terms)
    job, settings = rig.client.submit("acme/shop", [create("x")]), Settings(worker.config)
    with closing(JobRunner(settings, settings.current(), rig.checks)) as runner:
        runner.run_one("checks")
    result = job.result(0)
    rig.redis.set(key("branches", "acme/shop"), json.dumps({result.branch: (result.commit, 0)}))
    assert branches(shop) == {"main", result.branch}
    with worker:
        until(lambda: branches(shop) == {"main"})
