"""Delivery when workers die and forges fail."""

import pytest

from patchkiln import StillOpen
from patchkiln.errors import Fault, Unavailable
from patchkiln.forges.throttle import Limit, MemoryThrottle
from patchkiln.jobs.job import MAX_ATTEMPTS
from patchkiln.pipeline import land
from patchkiln.queue import registry
from patchkiln.queue.lease import RedisJobStore
from patchkiln.queue.outages import current_outages, end_outage
from patchkiln.queue.store import key
from patchkiln.queue.throttle import RedisThrottle
from tests.cluster import create
from tests.forges.conftest import done, drain, over_https
from tests.forges.stand_ins import Answer
from tests.support import git, until

DOWN = Answer(502, "Bad Gateway")
CREATE = "POST .*/(pulls|merge_requests)$"


class Death(BaseException):
    pass


def submit(rig, name="x", **options):
    return rig.submit(create(name), **{"branch": "bot/a", "pull_request": {"labels": ["bot"]}, **options})


def always(answer, pattern=""):
    def fail(request):
        if pattern in request:
            raise answer

    return fail


def seconds_to_wait(rig, job):
    return rig.redis.zscore(key("timers"), job.id) / 1000 - rig.redis.time()[0]


def test_a_worker_may_die_before_any_write_to_redis(rig, github, monkeypatch):
    save, left = RedisJobStore.save, 0

    def dying(self, operation, *args, **arguments):
        nonlocal left
        if self.lease.job.progress.landing and (left := left - 1) == 0:
            raise Death
        return save(self, operation, *args, **arguments)

    monkeypatch.setattr(RedisJobStore, "save", dying)
    for step in range(1, 20):
        left, job = step, submit(rig, branch=f"bot/{step}")
        try:
            drain(rig)
            break
        except Death:
            rig.run_out(job)
        rig.drain(host="second")
        result, pull = job.status(), github.pulls[-1]
        assert (result.status, rig.landed(pull.branch), len(github.pulls)) == ("committed", [job.id], step)
        assert (result.pull_request.number, pull.labels, pull.body.count("| Check |")) == (step, ["bot"], 1)
        assert list(github.statuses[result.commit]) == ["patchkiln/test"]
    assert step == 7  # land, deliver, a status, before and after opening, finish
    assert rig.leftovers() == []


@pytest.mark.parametrize("meanwhile", ["open", "merged", "closed"])
def test_a_lost_answer_leaves_one_pull_request(rig, forge, meanwhile):
    forge.fail_once(CREATE, Answer(None), when="after")
    job = submit(rig)
    drain(rig)
    forge.pulls[0].state = meanwhile
    rig.run_out(job)
    result = done(rig, job)
    assert (result.pull_request.number, result.pull_request.state, len(forge.pulls)) == (1, meanwhile, 1)


def test_a_write_that_timed_out_gets_time_to_take_effect(rig, github):
    github.fail_once(CREATE, Answer(504))
    job = submit(rig)
    drain(rig)
    assert seconds_to_wait(rig, job) > 30


def test_one_that_a_person_opens_at_the_same_moment_is_used(rig, forge):
    forge.before = lambda request: (
        request.endswith(("pulls", "requests")) and "POST" in request and forge.add_pull("bot/a")
    )
    result = done(rig, submit(rig))
    [pull] = forge.pulls
    assert (result.pull_request.number, pull.title) == (1, "By a person") and result.job_id in pull.body
    assert pull.labels == []


def test_an_outage_delays_delivery_and_holds_up_no_landing(rig, github):
    github.before = always(DOWN)
    first, second = submit(rig, "x"), submit(rig, "y")
    drain(rig)
    for _ in range(5):  # more than the faults that end a job
        rig.run_out(first)
        drain(rig)
    waiting = first.status()
    assert (waiting.status, waiting.commit, waiting.attempts) == ("running", rig.tip("bot/a^"), 1)
    assert "Waiting for the forge" in waiting.summary and "502" in waiting.summary
    with pytest.raises(StillOpen, match=f"(?s)Committed as {waiting.commit[:12]}.*Waiting for the forge.*502"):
        first.result(0)
    assert rig.landed("bot/a") == [first.id, second.id] and len(github.requests) == 6

    github.before = lambda request: None
    rig.run_out(first)
    assert done(rig, first).pull_request == second.status().pull_request
    [pull] = github.pulls
    assert second.id in pull.body and first.id not in pull.body
    assert rig.leftovers() == []


@pytest.mark.parametrize("ending", ["deadline", "cancel"])
def test_a_delivery_that_is_given_up_leaves_the_job_committed(rig, github, ending):
    github.before = always(DOWN, "labels")
    job, behind = submit(rig, "x"), submit(rig, "y", pull_request=False)
    drain(rig)
    if ending == "cancel":
        job.cancel()
    else:
        rig.redis.hset(key("job", job.id), "deadline", 0)
        rig.run_out(job)
    result = done(rig, job)
    assert (result.status, result.commit, result.pull_request.number) == ("committed", rig.tip("bot/a^"), 1)
    assert ("cancelled" if ending == "cancel" else "502") in result.delivery_error
    assert result.outputs[0]["status"] == "completed" and result.checks[0].status == "passed"
    assert behind.status().status == "committed" and rig.leftovers() == []


def test_a_refusal_is_told_and_the_rest_is_delivered(rig, forge):
    forge.before = always(forge.FORBIDDEN, "statuses")
    result = done(rig, submit(rig))
    assert (result.status, result.pull_request.number) == ("committed", 1)
    assert "The statuses were not set" in result.delivery_error and "403" in result.summary

    forge.fail_once(CREATE, forge.FORBIDDEN)
    result = done(rig, submit(rig, branch="bot/b"))
    assert (result.status, result.pull_request, len(forge.statuses)) == ("committed", None, 1)
    assert "The pull request was not opened" in result.delivery_error

    forge.fail_once("labels|PUT", forge.FORBIDDEN)
    result = done(rig, submit(rig, branch="bot/c"))
    assert "The labels were not added" in result.delivery_error and result.pull_request.url in result.summary


@pytest.mark.parametrize("kind", ["rate_limited", "used_up"])
def test_the_wait_that_a_forge_asks_for_binds_every_job(rig, forge, kind):
    forge.fail_once("statuses", getattr(forge, kind)(300))
    jobs = submit(rig), submit(rig, branch="bot/b")
    drain(rig)
    assert len(forge.requests) == 1 and all(280 < seconds_to_wait(rig, job) < 302 for job in jobs)
    rig.redis.delete(*rig.redis.keys(key("paused", "*")))
    for job in jobs:
        rig.run_out(job)
        assert done(rig, job).pull_request


def test_githubs_limit_on_writes_is_kept_before_github_has_to_say_so(rig, github):
    done(rig, submit(rig))
    [written] = rig.redis.keys(key("written", "*"))
    assert rig.redis.zcard(written) == len(github.writes) == 3
    rig.redis.zadd(written, dict.fromkeys(range(76), rig.redis.time()[0] * 1000))
    job = submit(rig, branch="bot/b")
    drain(rig)
    assert len(github.writes) == 4 and 30 < seconds_to_wait(rig, job) <= 61
    rig.redis.delete(written)
    rig.run_out(job)
    assert done(rig, job).pull_request and len(github.writes) == 6  # the status was not sent again


@pytest.mark.parametrize("shared", [True, False])
def test_a_throttle_keeps_each_limit_for_each_account(rig, shared):
    throttle = RedisThrottle(rig.store) if shared else MemoryThrottle()
    limits = [Limit(2, 0), Limit(3, 100)]
    assert [round(throttle.take("a", limits), -1) for _ in range(5)] == [0, 0, 0, 100, 100]
    assert throttle.take("a", ()) == throttle.take("b", limits) == 0
    throttle.pause("b", 50)
    throttle.pause("b", 10)
    assert round(throttle.take("b", ()), -1) == 50


@pytest.mark.parametrize(
    ("pattern", "answer"),
    [
        ("statuses", Answer(409, {"message": "Another update to this commit status is in progress"})),
        (CREATE, Answer(400, {"message": {"source_branch": ["does not exist"]}})),
    ],
)
def test_gitlabs_passing_refusals_are_retried(rig, gitlab, pattern, answer):
    gitlab.fail_once(pattern, answer)
    job = submit(rig)
    drain(rig)
    rig.run_out(job)
    result = done(rig, job)
    assert (result.pull_request.number, result.delivery_error) == (1, None)


def hook(rig, says):
    (rig.repo / "hooks/pre-receive").write_text(f"#!/bin/sh\necho '{says}' >&2\nexit 1\n")
    (rig.repo / "hooks/pre-receive").chmod(0o755)


def test_a_push_that_fails_at_the_server_is_tried_again(rig, github):
    over_https(rig, github)
    job = submit(rig)
    for says in ("Internal Server Error", "GitLab: Internal API unreachable", "fatal error in commit_refs"):
        hook(rig, says)
        drain(rig)
        assert rig.state(job) == "unconfirmed"
        [outage] = current_outages(rig.store)
        end_outage(rig.store, outage)  # as a probe would, since the server still lists its branches
        rig.run_out(job)
    (rig.repo / "hooks/pre-receive").unlink()
    assert done(rig, job).pull_request.number == 1

    hook(rig, "The message Fix the Internal Server Error names no ticket")
    assert done(rig, submit(rig, "y")).reason == "push_refused"
    hook(rig, "Internal Server Error")
    job = submit(rig, "y")
    drain(rig)
    rig.redis.hset(f"patchkiln:job:{job.id}", "stalled", 1)  # long ago, so its deadline has passed
    end_outage(rig.store, *current_outages(rig.store))
    rig.run_out(job)
    assert done(rig, job).status == "error"


@pytest.mark.parametrize("fault", [Fault("its sandbox vanished"), Unavailable("no answer", service="registry")])
def test_a_restored_job_that_has_landed_ends_although_its_checks_cannot_run(rig, github, redis_server, fault):
    def fail():
        raise fault

    job, restore = submit(rig), redis_server.back_up()
    commit = done(rig, job).commit
    restore()
    rig.checks.during = [fail] * 10
    drain(rig)
    assert rig.state(job) == "unconfirmed"
    rig.redis.hset(key("job", job.id), mapping={"stalled": 1, "faults": MAX_ATTEMPTS - 1})
    until(lambda: registry.reap(rig.store) or drain(rig) or job.status().final)
    assert (job.status().commit, len(rig.checks.during), rig.leftovers()) == (commit, 8, [])


@pytest.mark.parametrize("reason", ["failure", "Internal Server Error"])
def test_githubs_words_for_an_outage_are_no_refusal(rig, github, reason):
    over_https(rig, github)
    # This hook of git's can give the reason that follows "[remote rejected]".
    git(rig.repo, "config", "receive.procReceiveRefs", "refs/heads")
    line = f"ng refs/heads/bot/a {reason}"
    (rig.repo / "hooks/proc-receive").write_text(
        f"#!/bin/sh\nprintf '000dversion=10000{len(line) + 4:04x}{line}0000'\ncat >/dev/null\n"
    )
    (rig.repo / "hooks/proc-receive").chmod(0o755)
    job = submit(rig)
    lease = rig.claim()
    with pytest.raises(land.PushFailed, match=rf"\[remote rejected\] \({reason}\)"):
        rig.work(lease)
    assert rig.state(job) == "landing"
