import hashlib
import os
import re
import time
from collections import Counter
from statistics import median

import psutil
import pytest

from patchkiln.queue.store import key
from tests.chaos.disturbances import DISTURBANCES, disturb
from tests.chaos.storm import TESTS, Storm
from tests.queue.slots import TASK_KEYS
from tests.support import git, until

pytestmark = pytest.mark.docker
SEED = int(os.environ.get("CHAOS_SEED", "1"))
# In each round of the long storm, every disturbance whose name matches comes once. The jobs are spread between them.
JOBS = int(os.environ.get("CHAOS_JOBS", "500"))
ROUNDS = int(os.environ.get("CHAOS_ROUNDS", "1"))
LONG = [name for name in DISTURBANCES if re.search(os.environ.get("CHAOS_ONLY", ""), name)]
SHORT = [
    "kill worker before the ref moves",
    "kill pool after the ref moves",
    "kill Redis",
    "kill pool in a shard",
]


def test_a_short_storm(tmp_path):
    with Storm(tmp_path, SEED) as storm:
        storm.submit_batch("suite", "good-in-a-calm")
        assert storm.jobs["good-in-a-calm"].result(120).status == "committed"
        for name in SHORT:
            disturb(storm, name)
        assert assert_exactly_once(storm)["shards run elsewhere"]


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_a_long_storm(tmp_path, capsys):
    began = time.monotonic()
    with Storm(tmp_path, SEED) as storm:
        names = [name for _ in range(ROUNDS) for name in storm.chance.sample(LONG, len(LONG))]
        for count, name in enumerate(names, 1):
            disturb(storm, name)
            goal = JOBS * count / len(names)
            storm.busy_until(lambda goal=goal: len(storm.jobs) >= goal)
            with capsys.disabled():
                print(f"\n{time.monotonic() - began:4.0f} s, {len(storm.jobs)} jobs: {name}", end="")
        outcomes = assert_exactly_once(storm)
    memory, handles = (_by_quarter(samples) for samples in zip(*storm.footprints, strict=True))
    with capsys.disabled():
        print(f"\nseed {SEED}: {len(storm.jobs)} jobs, {storm.done.total()} disturbances, {dict(outcomes)}")
        print(f"the survivor in each quarter: {memory} MiB, and {handles} files and threads")
    # The start is left out, since a worker loads code and fills its caches as it meets each kind of job.
    assert memory[3] < 1.05 * memory[2] and handles[3] < 1.25 * handles[2]


def _by_quarter(samples):
    return [median(samples[len(samples) * index // 4 : len(samples) * (index + 1) // 4]) for index in range(4)]


def assert_exactly_once(storm):
    while storm.drafts:
        storm.land_draft()
    results = {name: job.result(300) for name, job in storm.jobs.items()}
    checks = {name: job.result(300) for name, job in storm.checks.items()}
    everything = [*results.values(), *checks.values()]
    _assert_announced_once(storm, everything)
    _assert_only_faults_cost_attempts(storm, everything)
    _assert_landed_once_and_checked(storm, results)
    for name, result in [*results.items(), *checks.items()]:
        if result.status not in ("cancelled", "error"):
            assert result.reason == ("checks_failed" if name.startswith("bad") else None), result.summary
        if result.reason and result.repo == "suite":
            assert [failure.id for failure in result.checks[0].failures] == [TESTS[int(name[-1])]], result.summary
    for name, check in checks.items():
        if check.reason and results[name].reason:
            assert not (check.checks[0].reused and results[name].checks[0].reused), "a failure was used twice"
    _assert_nothing_is_left(storm)
    logs = [line for worker in storm.remotes for line in worker.log.read_text().splitlines() if '"task done"' in line]
    return Counter(result.reason or result.status for result in results.values()) + Counter(
        "shards run elsewhere" if '"shard"' in line else "runs ahead that ended" for line in logs
    )


def _assert_announced_once(storm, results):
    redis = storm.redis.client
    announced = Counter(fields[b"job"].decode() for _, fields in redis.xrange(key("feed")))
    assert {announced[result.job_id] for result in results} == {1}
    # The rest are the steps that opened and edited drafts. An idle task is neither announced nor listed.
    listed = {job.decode().partition(":")[0] for job in redis.zrange(key("list", "all", "", ""), 0, -1)}
    assert announced == dict.fromkeys(listed, 1)
    others = listed.difference(result.job_id for result in results)
    assert {storm.client.transport.brief(job).request.step.action for job in others} <= {"open", "apply"}


def _assert_only_faults_cost_attempts(storm, results):
    feed = storm.redis.client.xrange(key("feed"))
    ended = {fields[b"job"].decode(): int(notice.split(b"-")[0]) / 1000 for notice, fields in feed}
    for result in results:
        if not any(start < ended[result.job_id] and result.submitted_at < end for start, end in storm.faults):
            assert result.attempts == 1 and result.status != "error", result
        if result.status == "error":  # only its third fault may end a job, and only if it was one of these
            assert result.attempts == 3 and re.search("worker died|[Ss]andbox|[Cc]ontainer", result.summary), result


def _assert_landed_once_and_checked(storm, results):
    committed = {name: result for name, result in results.items() if result.status == "committed"}
    assert len(committed) > len(results) / 2
    log = ("log", "--branches", "--format=%(trailers:key=Patchkiln-Job,valueonly)")
    history = [job for repo in storm.repos.values() for job in git(repo, *log).split()]
    assert Counter(history) == {result.job_id: 1 for result in committed.values()}
    for name, result in committed.items():
        repo, forgotten = storm.repos[result.repo], storm.forgotten[result.job_id]
        git(repo, "merge-base", "--is-ancestor", result.commit, result.branch)
        assert git(repo, "show", "--format=", "--name-only", result.commit) == name
        assert {answer["commit"] for answer in forgotten if answer.get("commit")} <= {result.commit}
        if name.startswith("note"):
            continue
        verdicts = [answer.get("verdict") or answer for answer in [result.model_dump(), *forgotten]]
        logs = [check["log"] for one in verdicts for check in one.get("checks", ()) if check["status"] == "passed"]
        files = "".join(f"{path}\n" for path in sorted(git(repo, "ls-tree", "--name-only", result.commit).split()))
        seen = hashlib.md5(files.encode()).hexdigest() if result.repo == "shop" else ""
        assert any(seen in log for log in logs), f"{name} landed unchecked"


def _assert_nothing_is_left(storm):
    redis = storm.redis.client
    for repo in storm.repos.values():
        git(repo, "fsck", "--strict")
        refs = git(repo, "for-each-ref", "--format=%(refname)").split()
        assert all(ref.startswith(("refs/heads/", "refs/patchkiln/receipt")) for ref in refs)
    patterns = ("timers", "held", "ready:*", "line:*", "waiting:*")
    assert not [name for pattern in patterns for name in redis.keys(key(pattern))]
    until(lambda: not _left_by_idle_tasks(redis) and not redis.exists(key("outages")))
    for worker in storm.remotes:
        assert "crashed" not in worker.log.read_text()
        worker.stop()
    addresses = {remote.url("") for remote in [*storm.remotes.values(), storm.suite_remote]}
    until(lambda: not [one for one in psutil.process_iter(["cmdline"]) if _names_any(one.info["cmdline"], addresses)])
    for worker in storm.remotes:
        worker.start()  # with no job, it has only its janitor at work
    for worker in storm.remotes:
        until(lambda worker=worker: worker.things() == ([], []))
    assert not [path for path in storm.folder.rglob("*.lock") if "refs" in path.parts]


def _names_any(command, addresses):
    return any(word.startswith(tuple(addresses)) for word in command or ())


def _left_by_idle_tasks(redis):
    """All their keys, but for a pass that a draft may still use, which expires."""
    names = {name.decode() for pattern in TASK_KEYS for name in redis.keys(key(pattern))}
    for draft in redis.keys(key("draft", "*")):
        task = (redis.hget(draft, "ahead") or b"").decode()
        if redis.hget(key("task", task), "state") == b"passed":
            names -= {name for name in (key("task", task), key("messages", task)) if redis.ttl(name) > 0}
    return names
