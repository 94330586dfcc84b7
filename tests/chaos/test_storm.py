import os
from collections import Counter

import pytest

from patchkiln.queue.store import key
from tests.chaos.storm import DISTURBANCES, Storm
from tests.support import git, until

pytestmark = pytest.mark.docker
SEED = int(os.environ.get("CHAOS_SEED", "1"))
SHORT = [
    "kill worker before the ref moves",
    "kill pool after the ref moves",
    "freeze before a push, and cancel",
    "kill Redis",
    "remove containers",
]


def test_a_short_storm(tmp_path):
    with Storm(tmp_path, SEED) as storm:
        for name in SHORT:
            storm.disturb(name)
        assert_exactly_once(storm)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_500_jobs_in_a_storm(tmp_path, capsys):
    with Storm(tmp_path, SEED) as storm:
        while len(storm.jobs) < 500:
            for name in storm.chance.sample(list(DISTURBANCES), len(DISTURBANCES)):
                storm.disturb(name)
                calm_until = len(storm.jobs) + 8
                storm.busy_until(lambda goal=calm_until: len(storm.jobs) >= goal)
        outcomes = assert_exactly_once(storm)
    with capsys.disabled():
        print(f"\nseed {SEED}: {len(storm.jobs)} jobs, {storm.done.total()} disturbances, {dict(outcomes)}")


def assert_exactly_once(storm):
    results = {name: job.result(300) for name, job in storm.jobs.items()}
    redis, repo = storm.redis.client, storm.repo
    announced = Counter(fields[b"job"].decode() for _, fields in redis.xrange(key("feed")))
    assert announced == {result.job_id: 1 for result in results.values()}

    committed = {result.job_id: result for result in results.values() if result.status == "committed"}
    history = git(repo, "log", "--all", "--format=%(trailers:key=Patchkiln-Job,valueonly)").split()
    assert Counter(history) == dict.fromkeys(committed, 1)
    for name, result in results.items():
        if result.status == "committed":
            git(repo, "merge-base", "--is-ancestor", result.commit, result.branch)
            assert git(repo, "show", "--format=", "--name-only", result.commit) == name
        if result.status not in ("cancelled", "error"):
            assert result.reason == ("checks_failed" if name.startswith("bad") else None), result.summary
    assert len(committed) > len(results) / 2
    git(repo, "fsck", "--strict")

    assert all(ref.startswith("refs/heads/") for ref in git(repo, "for-each-ref", "--format=%(refname)").split())
    assert not [name for pattern in ("timers", "held", "ready:*", "line:*") for name in redis.keys(key(pattern))]
    for worker in storm.remotes:
        assert "crashed" not in worker.log.read_text()
        worker.stop()
        worker.start()  # with no job, it has only its janitor at work
    for worker in storm.remotes:
        until(lambda worker=worker: worker.things() == ([], []))
    assert not [path for path in storm.folder.rglob("*.lock") if "refs" in path.parts]
    return Counter(result.reason or result.status for result in results.values())
