import os
import re
from collections import Counter

import pytest

from patchkiln.queue.store import key
from tests.chaos.storm import DISTURBANCES, TESTS, Storm
from tests.queue.slots import TASK_KEYS
from tests.support import git, until

pytestmark = pytest.mark.docker
SEED = int(os.environ.get("CHAOS_SEED", "1"))
# The long storm repeats the disturbances whose names match until it has sent this many jobs.
JOBS = int(os.environ.get("CHAOS_JOBS", "500"))
LONG = [name for name in DISTURBANCES if re.search(os.environ.get("CHAOS_ONLY", ""), name)]
SHORT = [
    "kill worker before the ref moves",
    "kill pool after the ref moves",
    "freeze before a push, and cancel",
    "kill Redis",
    "remove containers",
    "kill pool in a shard",
    "kill pool in checks that run ahead",
]


def test_a_short_storm(tmp_path):
    with Storm(tmp_path, SEED) as storm:
        storm.submit_batch("suite", "good-in-a-calm")
        assert storm.jobs["good-in-a-calm"].result(120).status == "committed"
        for name in SHORT:
            storm.disturb(name)
        assert assert_exactly_once(storm)["shards run elsewhere"]


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_a_long_storm(tmp_path, capsys):
    with Storm(tmp_path, SEED) as storm:
        while len(storm.jobs) < JOBS:
            for name in storm.chance.sample(LONG, len(LONG)):
                storm.disturb(name)
                calm_until = len(storm.jobs) + JOBS // 60
                storm.busy_until(lambda goal=calm_until: len(storm.jobs) >= goal)
        outcomes = assert_exactly_once(storm)
    with capsys.disabled():
        print(f"\nseed {SEED}: {len(storm.jobs)} jobs, {storm.done.total()} disturbances, {dict(outcomes)}")


def assert_exactly_once(storm):
    while storm.drafts:
        storm.land_draft()
    results = {name: job.result(300) for name, job in storm.jobs.items()}
    checks = {name: job.result(300) for name, job in storm.checks.items()}
    redis = storm.redis.client
    announced = Counter(fields[b"job"].decode() for _, fields in redis.xrange(key("feed")))
    assert {announced[result.job_id] for result in [*results.values(), *checks.values()]} == {1}
    # The rest are the steps that opened and edited drafts. An idle task is neither announced nor listed.
    listed = {job.decode().partition(":")[0] for job in redis.zrange(key("list", "all", "", ""), 0, -1)}
    assert announced == dict.fromkeys(listed, 1)
    others = listed.difference(result.job_id for result in [*results.values(), *checks.values()])
    assert {storm.client.transport.brief(job).request.step.action for job in others} <= {"open", "apply"}

    committed = {result.job_id: result for result in results.values() if result.status == "committed"}
    log = ("log", "--all", "--format=%(trailers:key=Patchkiln-Job,valueonly)")
    history = [job for repo in storm.repos.values() for job in git(repo, *log).split()]
    assert Counter(history) == dict.fromkeys(committed, 1)
    for name, result in results.items():
        if result.status == "committed":
            repo = storm.repos[result.repo]
            git(repo, "merge-base", "--is-ancestor", result.commit, result.branch)
            assert git(repo, "show", "--format=", "--name-only", result.commit) == name
    for name, result in [*results.items(), *checks.items()]:
        if result.status not in ("cancelled", "error"):
            assert result.reason == ("checks_failed" if name.startswith("bad") else None), result.summary
        if result.reason and result.repo == "suite":
            assert [failure.id for failure in result.checks[0].failures] == [TESTS[int(name[-1])]], result.summary
    for name, check in checks.items():
        if check.reason and results[name].reason:
            assert not (check.checks[0].reused and results[name].checks[0].reused), "a failure was used twice"
    assert len(committed) > len(results) / 2
    for repo in storm.repos.values():
        git(repo, "fsck", "--strict")
        assert all(ref.startswith("refs/heads/") for ref in git(repo, "for-each-ref", "--format=%(refname)").split())

    assert not [name for pattern in ("timers", "held", "ready:*", "line:*") for name in redis.keys(key(pattern))]
    until(lambda: not _left_by_idle_tasks(redis))
    logs = [line for worker in storm.remotes for line in worker.log.read_text().splitlines() if '"task done"' in line]
    for worker in storm.remotes:
        assert "crashed" not in worker.log.read_text()
        worker.stop()
        worker.start()  # with no job, it has only its janitor at work
    for worker in storm.remotes:
        until(lambda worker=worker: worker.things() == ([], []))
    assert not [path for path in storm.folder.rglob("*.lock") if "refs" in path.parts]
    return Counter(result.reason or result.status for result in results.values()) + Counter(
        "shards run elsewhere" if '"shard"' in line else "runs ahead that ended" for line in logs
    )


def _left_by_idle_tasks(redis):
    """All their keys, but for a pass that a draft may still use, which expires."""
    names = {name.decode() for pattern in TASK_KEYS for name in redis.keys(key(pattern))}
    for draft in redis.keys(key("draft", "*")):
        task = (redis.hget(draft, "ahead") or b"").decode()
        if redis.hget(key("task", task), "state") == b"passed":
            names -= {name for name in (key("task", task), key("messages", task)) if redis.ttl(name) > 0}
    return names
