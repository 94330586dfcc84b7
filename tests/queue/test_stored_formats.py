"""What an earlier release left in Redis must still work. Never make the sample again: add one for a new format."""

import json
from pathlib import Path

import pytest

from patchkiln.jobs.request import JobRequest
from patchkiln.queue.lease import RedisMergeQueue
from patchkiln.queue.store import key
from patchkiln.queue.tokens import Tokens
from tests.cluster import create
from tests.support import git

SAMPLE = json.loads(Path(__file__).with_name("format-1.json").read_text())
NAMES = SAMPLE["names"]


@pytest.fixture(autouse=True)
def stored(rig):
    assert rig.tip() == "8f6932bda135f8d77419f004685c74bacffb910d", "the sample builds on the rig's first commit"
    rig.redis.mset(SAMPLE["string"])
    for name, fields in SAMPLE["hash"].items():
        rig.redis.hset(name, mapping=fields)
    for name, scores in SAMPLE["zset"].items():
        rig.redis.zadd(name, dict.fromkeys(scores, "inf") if name == key("timers") else scores)


def test_a_queued_job_lands(rig):
    rig.drain()
    result = rig.client.job(NAMES["queued"]).result(0)
    assert (result.status, result.metadata, rig.files()) == ("committed", {"run": 1}, {"queued"})
    assert git(rig.repo, "log", "-1", "--format=%an: %s", "main") == "Bot: Add a file"


def test_a_job_that_awaits_approval_lands(rig):
    job = rig.client.job(NAMES["awaiting"])
    job.approve(job.status().approval.candidate, by="reviewer")
    rig.drain()
    assert (job.result(0).status, rig.files()) == ("committed", {"approved", "queued"})


def test_a_finished_job_is_read_and_its_key_still_names_it(rig):
    result = rig.submit(create("bad"), key="first").result(0)
    assert (result.job_id, result.reason) == (NAMES["finished"], "checks_failed")
    assert (result.outputs[0]["status"], result.checks[0].status) == ("failed", "failed")


def test_a_place_in_the_merge_queue_keeps_its_stored_field_names(rig):
    lease = rig.claim()
    assert RedisMergeQueue(rig.job_store(lease)).offer("a" * 40, "b" * 40)
    stored = rig.redis.hmget(key("job", lease.job.id), "line", "basis", "top", "epoch")
    assert [value.decode() for value in stored] == [key("line", "shop", "main"), "a" * 40, "b" * 40, "1"]


def test_a_draft_is_rebuilt_and_lands(rig):
    draft = rig.client.resume_draft(NAMES["draft"])
    request = JobRequest.of(repo="shop", draft=draft.id, head=draft.head, step={"action": "land"}, branch="main")
    job = rig.client.job(rig.client.transport.submit(request))
    rig.drain()
    assert (job.result(0).status, rig.files()) == ("committed", {"drafted", "queued"})


def test_a_token_keeps_its_rights(rig):
    grant = Tokens(rig.store).find(NAMES["token"])
    assert (grant.name, grant.repos, grant.branches, grant.rights) == ("sample", ["shop"], ["main"], ["read", "submit"])


def test_jobs_are_listed_and_found_by_short_id(rig):
    assert rig.client.job(NAMES["finished"][:8]).id == NAMES["finished"]
    assert [(job.job_id, job.subject) for job in rig.client.jobs("shop", branch="main")] == [
        (NAMES["queued"], "Add a file"),
        (NAMES["awaiting"], ""),
        (NAMES["finished"], ""),
    ]
    rig.drain()
    assert [job.job_id for job in rig.client.jobs(status="committed")] == [NAMES["queued"]]
    assert (rig.client.jobs(status="queued"), rig.redis.keys(key("index", "*"))) == ([], [])


def test_a_draft_of_whole_files_goes_on_with_deltas(rig):
    draft = rig.client.resume_draft(NAMES["draft"])
    draft.apply([{"type": "insert", "path": "drafted", "after_line": 0, "text": "first\n"}], wait=False)
    rig.drain()
    landing = draft.land(branch="main", wait=False)
    rig.drain("another host")
    assert (landing.result(0).status, git(rig.repo, "show", "main:drafted")) == ("committed", "first\nnew")
