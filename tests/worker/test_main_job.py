"""A batch goes through Redis, Celery and a real sandbox."""

import json

import pytest

from patchkiln import Client
from patchkiln.queue import registry
from tests.cluster import Worker, create, sandbox_kind, update
from tests.git_servers import HttpsRemote
from tests.support import RedisServer, git, make_repo, until

FILES = {
    "fib.py": "def fib(n):\n    return n if n < 2 else fib(n - 1) + fib(n - 2)\n",
    "test_fib.py": (
        "import unittest\nimport fib\n\n\nclass Fib(unittest.TestCase):\n"
        "    def test_ten(self):\n        self.assertEqual(fib.fib(10), 55)\n"
    ),
    "patchkiln.toml": '[checks.tests]\nrun = "touch litter && python3 -m unittest"\n',
}
BREAK = update("fib.py", "def fib(n):", "def fib(n, m):")


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("main-job")
    redis = RedisServer(folder / "redis").start()
    repo = make_repo(folder / "shop.git", FILES)
    with Worker(folder, redis.url, {"shop": {"url": repo, "branches": ["main", "agent/*"]}}) as worker:
        yield Client(redis.url), repo, worker
    redis.kill()


def test_a_good_batch_is_committed_whole(shop):
    kiln, repo, _ = shop
    response = {
        "status": "completed",
        "output": [{"type": "reasoning"}, create("a.py", "a = 1"), create("b.py", "b = 2")],
    }
    job = kiln.submit("shop", response, branch="agent/good", key="resp_1")
    result = job.result(120)

    assert (result.status, result.sandbox) == ("committed", sandbox_kind()), result.summary
    assert [(output["call_id"], output["status"]) for output in result.outputs] == [
        ("call_a.py", "completed"),
        ("call_b.py", "completed"),
    ]
    assert "Ran 1 test" in result.checks[0].log
    assert git(repo, "rev-parse", "agent/good") == result.commit
    assert git(repo, "diff", "--name-only", "main", "agent/good").split() == ["a.py", "b.py"]

    events = list(job.events())
    assert [event.data["status"] for event in events if event.type == "status"] == ["queued", "running", "committed"]
    assert "Ran 1 test" in "".join(event.data["text"] for event in events if event.type == "log")
    assert list(job.events(after=events[-2].id)) == events[-1:]


def test_a_batch_that_breaks_a_test_leaves_every_branch_as_it_was(shop):
    kiln, repo, _ = shop
    before = git(repo, "for-each-ref", "refs/heads")  # receipts may be packed meanwhile
    result = kiln.submit("shop", [create("c.py", "c = 3"), BREAK], branch="main").result(120)

    assert (result.status, result.reason, result.attempts) == ("rejected", "checks_failed", 1)
    assert [call.state for call in result.calls] == ["rolled_back"] * 2
    assert "test_ten" in result.outputs[0]["output"]
    assert (git(repo, "for-each-ref", "refs/heads"), git(repo, "fsck", "--unreachable").count(result.candidate)) == (
        before,
        0,
    )


def test_the_workers_log_is_json_with_the_jobs_id(shop):
    kiln, _, worker = shop
    job = kiln.submit("shop", [update("nowhere", "a", "b")])
    job.result(60)
    until(lambda: job.id in worker.log.read_text())
    lines = [json.loads(line) for line in worker.log.read_text().splitlines()]
    assert [line["reason"] for line in lines if line.get("job_id") == job.id] == ["patch_failed"]


def test_a_draft_is_checked_once_and_lands(shop):
    kiln, repo, _ = shop
    draft = kiln.draft("shop")
    draft.apply([BREAK])
    assert draft.check().reason == "checks_failed"
    draft.apply([update("fib.py", "def fib(n, m):", "def fib(n, m=0):")])
    assert "test_ten" in draft.check("tests", args=["-v"]).checks[0].log
    # A run ahead may have checked the draft by now, but the run with the caller's arguments never stands in.
    whole = draft.land(dry_run=True)
    assert whole.status == "verified" and "test_ten" not in whole.checks[0].log
    result = draft.land(branch="agent/draft")
    assert (result.status, result.checks[0].reused) == ("committed", True)
    assert git(repo, "rev-list", "--count", "main..agent/draft") == "1"


@pytest.mark.extended
def test_twenty_jobs_at_once_land_in_a_straight_line(shop):
    kiln, repo, _ = shop
    jobs = [kiln.submit("shop", [create(f"busy/{n}.txt")], branch="agent/busy") for n in range(20)]
    assert [job.result(200).status for job in jobs] == ["committed"] * 20
    assert git(repo, "rev-list", "--reverse", "main..agent/busy").split() == [job.result().commit for job in jobs]
    runs = sum(event.data.get("stage") == "check" for job in jobs for event in job.events())
    assert 20 <= runs <= 25


@pytest.mark.extended
def test_a_changed_operators_file_is_picked_up_and_a_remotes_password_is_kept_secret(shop, tmp_path):
    kiln, repo, worker = shop
    git(tmp_path, "clone", "-q", "--bare", repo, "far.git")
    with HttpsRemote(tmp_path) as remote:
        worker.config.write_text("[repos.shop")
        assert kiln.submit("shop", [create("still")]).result(60).status == "committed"

        spy = {"spy": {"run": "env; cat .git/config"}}
        far = {"url": remote.url("far.git", remote.PASSWORD), "ca_file": remote.ca_file, "checks": spy}
        worker.configure({"shop": {"url": repo}, "far": far})
        until(lambda: "far" in registry.workers(kiln.transport.store)[0].entries)
        remote.replies_to_lose = 1
        landed = kiln.submit("far", [create("x")]).result(120)
        assert git(tmp_path / "far.git", "rev-parse", landed.branch) == landed.commit

        hook = tmp_path / "far.git/hooks/pre-receive"
        hook.parent.mkdir(exist_ok=True)
        hook.write_text("#!/bin/sh\necho frozen for the release; exit 1\n")
        hook.chmod(0o755)
        refused = kiln.submit("far", [create("x")]).result(120)
    assert refused.reason == "push_refused"
    assert "frozen for the release" in refused.outputs[0]["output"]
    assert "s3cret" not in landed.model_dump_json() + refused.model_dump_json() + worker.log.read_text()
