import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pytest

from patchkiln import Fault, KeyReused, StillOpen, WrongState
from patchkiln.git.repository import Repository
from patchkiln.jobs.job import Delivery, JobOutcome
from patchkiln.pipeline.state import Released
from patchkiln.queue import registry
from patchkiln.queue.lease import Lease
from patchkiln.queue.store import TRANSITIONS, key
from patchkiln.worker.runner import JobRunner
from patchkiln.worker.settings import Settings
from tests.cluster import create, update
from tests.support import commit_files, git


class Crash(BaseException):
    pass


def crash_at_landing(rig, monkeypatch, *, after):
    """Run the next job until it dies just before, or just after, the branch moves. Gives the dead attempt."""
    real = Repository.land

    def land(*args, **kwargs):
        if after:
            real(*args, **kwargs)
        raise Crash

    lease = rig.claim()
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Repository, "land", land)
        rig.run(lease)
    return lease


def test_a_stale_attempt_can_neither_land_nor_answer(rig):
    job = rig.submit(create("x"))
    stale = rig.claim()
    rig.checks.during = [lambda: rig.run_out(job)]
    with pytest.raises(Released):
        rig.run(stale)
    fresh = rig.claim()
    with pytest.raises(Released):
        rig.finish(stale, JobOutcome(status="unchanged"))
    assert (job.status().status, rig.landed()) == ("running", [])

    rig.work(fresh, "second")
    assert (job.result(0).status, job.result(0).attempts, rig.landed()) == ("committed", 2, [job.id])
    assert not rig.leftovers()


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize("person_pushes", [False, True])
def test_a_crash_at_the_commit_point_lands_once(rig, monkeypatch, after, person_pushes):
    job = rig.submit(create("x"))
    crash_at_landing(rig, monkeypatch, after=after)
    if person_pushes:
        commit_files(rig.repo, {"theirs": "t\n"})
    rig.run_out(job)
    rig.drain("second")

    result = job.result(0)
    assert (result.status, rig.landed()) == ("committed", [job.id])
    assert result.commit == git(rig.repo, "log", "--format=%H", f"--grep={job.id}", "main")
    assert len(rig.checks.seen) == (2 if person_pushes and not after else 1)


def test_no_cancel_or_attempt_limit_ends_a_landing(rig, monkeypatch):
    job = rig.submit(create("x"))
    crash_at_landing(rig, monkeypatch, after=True)
    for _ in range(5):
        rig.client.transport.cancel(job.id)
        rig.run_out(job)
        rig.claim().release(Fault("the remote is away", lasting=True))
        rig.run_out(job)
        assert rig.claim()
    rig.run_out(job)
    rig.drain()
    assert (job.cancel().status, rig.landed()) == ("committed", [job.id])


def test_a_late_cancel_counts_if_the_commit_turns_out_to_have_missed(rig, monkeypatch):
    job = rig.submit(create("x"))
    crash_at_landing(rig, monkeypatch, after=False)
    rig.client.transport.cancel(job.id)
    commit_files(rig.repo, {"theirs": "t\n"})
    rig.run_out(job)
    rig.drain()
    assert (job.result(0).status, rig.landed(), rig.leftovers()) == ("cancelled", [], [])


def test_every_step_survives_the_loss_of_its_reply(rig, monkeypatch):
    real = rig.store.call

    def twice(*args, **kwargs):
        real(*args, **kwargs)
        return real(*args, **kwargs)

    monkeypatch.setattr(rig.store, "call", twice)
    jobs = [rig.submit(create("x")), rig.submit(create("y"), require_approval=True), rig.submit(create("z"))]
    rig.checks.during = [lambda: commit_files(rig.repo, {"theirs": "t\n"})]
    for lease in reversed([rig.claim() for _ in jobs]):
        rig.work(lease)
    rig.drain()
    jobs[1].approve(jobs[1].status().approval.candidate)
    rig.drain()
    assert [(job.result(0).status, job.result(0).attempts) for job in jobs] == [("committed", 1)] * 3
    assert sorted(rig.landed()) == sorted(job.id for job in jobs)
    assert not rig.leftovers()


def test_faults_back_off_and_end_in_an_error_that_can_be_retried(rig):
    job = rig.submit(update("a.txt", "one", "uno"))
    for _ in range(2):
        rig.claim().release(Fault("the sandbox has gone"))
        assert rig.claim() is None
        rig.run_out(job)
    rig.claim().release(Fault("the sandbox has gone"))

    result = job.result(0)
    assert (result.status, result.attempts, result.outputs[0]["status"]) == ("error", 3, "failed")
    assert "the patch is not the cause" in result.outputs[0]["output"]
    assert "the sandbox has gone" in result.outputs[0]["output"]
    again = job.retry()
    assert job.retry().id == again.id != job.id
    rig.drain()
    assert rig.landed() == [again.id]
    with pytest.raises(WrongState):
        again.retry()


def test_handing_a_job_back_is_no_attempt(rig):
    job = rig.submit(create("x"))
    for _ in range(5):
        rig.claim().release()
    rig.drain()
    assert (job.result(0).status, job.result(0).attempts) == ("committed", 1)


def test_a_deadline_passes_with_no_worker_alive(rig):
    job = rig.submit(create("x"))
    with pytest.raises(StillOpen):
        job.result(0)
    assert job.status().outputs == []
    rig.redis.zadd(key("timers"), {job.id: 0})
    assert "No worker picked it up" in job.result(0).outputs[0]["output"]
    assert not rig.leftovers()


def test_the_reaper_sends_a_lost_message_again(rig):
    rig.submit(create("x"))
    assert rig.redis.delete(key("wake", "checks", "shop"))
    registry.reap(rig.store)
    assert rig.redis.llen(key("wake", "checks", "shop")) == 1


def test_a_key_names_one_job(rig):
    with ThreadPoolExecutor(8) as pool:
        ids = set(pool.map(lambda _: rig.submit(create("x"), key="k", metadata={"a": 1, "b": 2}).id, range(16)))
    respelt = {"status": "completed", "output": [{"type": "reasoning"}, create("x") | {"id": "item_9"}]}
    same = rig.client.submit("shop", respelt, key="k", branch="refs/heads/main", metadata={"b": 2, "a": 1})
    assert ids == {same.id}
    with pytest.raises(KeyReused):
        rig.submit(create("y"), key="k")
    assert rig.submit(create("x"), key="k", repo="other", branch=None).id != same.id


def test_all_that_a_job_stores_expires(rig):
    rig.submit(create("x"), key="k")
    rig.drain()
    rig.submit(create("y"), key="j").cancel()
    lists = ("list", "listings", "unlist", "ids", "repos")  # the reaper takes expired jobs out of these
    lasting = {name.decode().split(":")[1] for name in rig.redis.scan_iter() if rig.redis.ttl(name) < 0}
    assert lasting == {"clock", "server", "served", "entries", "workers", "feed", *lists, "wake"}


def test_a_record_of_a_later_format_is_refused(rig):
    job = rig.submit(create("x"))
    rig.redis.hset(key("job", job.id), "format", 2)
    with pytest.raises(Fault, match="format 2"):
        job.status()


OPERATIONS = {
    "cancel": lambda rig, job, lease: rig.client.transport.cancel(job.id),
    "approve": lambda rig, job, lease: job.approve(job.status().candidate or "none"),
    "deny": lambda rig, job, lease: job.deny(job.status().candidate or "none"),
    "claim": lambda rig, job, lease: rig.claim() or rig.claim("deliver"),
    "finish": lambda rig, job, lease: lease and rig.finish(lease, JobOutcome(status="unchanged")),
    "release": lambda rig, job, lease: lease and lease.release(),
    "land": lambda rig, job, lease: lease and rig.job_store(lease).begin_landing(),
    "miss": lambda rig, job, lease: lease and rig.job_store(lease).missed_landing(),
    "deliver": lambda rig, job, lease: lease and begin_delivery(rig, lease),
}


def begin_delivery(rig, lease):
    lease.job.progress.delivery = Delivery(outcome=JobOutcome(status="unchanged"), commit="", message="", into="")
    with suppress(Released):
        rig.job_store(lease).begin_delivery(600)


@pytest.mark.parametrize("state", TRANSITIONS)
def test_a_job_moves_only_as_the_table_says(rig, monkeypatch, state):
    for name, operation in OPERATIONS.items():
        rig.redis.flushall()
        rig.configure()
        if state == "parked":
            rig.submit(create("ahead"))
            rig.claim()
        job, lease = rig.submit(create(name), require_approval=state == "awaiting_approval"), None
        if state in ("landing", "unconfirmed"):
            lease = crash_at_landing(rig, monkeypatch, after=False)
        elif state != "queued":
            lease = rig.claim()
        if state in ("parked", "awaiting_approval", "done"):
            rig.work(lease)
        if state == "unconfirmed":
            rig.run_out(job)
        if state in ("undelivered", "delivering"):
            begin_delivery(rig, lease)
        if state == "delivering":
            lease = rig.claim("deliver")
        assert rig.state(job) == state

        # No worker asks for these while it delivers. The script refuses them as it would a bug of its own.
        is_a_bug = state == "delivering" and name in ("land", "miss", "deliver")
        with pytest.raises(Fault, match=f"cannot {name}") if is_a_bug else suppress(Released, WrongState):
            operation(rig, job, lease)
        assert rig.state(job) == TRANSITIONS[state].get(name, state), name


def test_a_retry_keeps_the_base_that_the_model_read(rig):
    def engine_fails():
        raise Fault("no such image", lasting=True)

    job = rig.submit({"type": "write_file", "path": "b.txt", "content": "ours\n"}, base="main")
    rig.checks.during, lease = [engine_fails], rig.claim()
    with pytest.raises(Fault) as raised:
        rig.run(lease)
    lease.release(raised.value)
    theirs = commit_files(rig.repo, {"b.txt": "theirs\n"})
    again = job.retry()
    rig.drain()
    assert (again.result(0).reason, rig.tip()) == ("conflict", theirs)


@pytest.mark.parametrize("claimed", [False, True])
def test_a_record_that_was_deleted_stops_no_other_job(rig, claimed):
    lost, job = rig.submit(create("x")), rig.submit(create("y"))
    if claimed:
        rig.claim()
    rig.redis.delete(key("job", lost.id))
    rig.run_out(lost)
    rig.drain()
    assert rig.landed() == [job.id]


def test_a_repository_that_cannot_be_opened_takes_one_attempt(rig, tmp_path):
    rig.configure(url=tmp_path / "gone")
    job = rig.submit(create("x"))
    start = rig.config.model_copy(update={"redis_url": rig.store.url, "data_dir": tmp_path / "data"})
    with closing(JobRunner(Settings(tmp_path / "worker.toml"), start)) as runner:
        runner.run_one("checks")
    assert (job.result(0).status, job.result(0).attempts) == ("error", 1)
    assert "not the top of a git repository" in job.result(0).summary


def test_jobs_follow_their_repository_to_another_entry(rig, monkeypatch):
    jobs = [rig.submit(create(name)) for name in "xyz"]
    crash_at_landing(rig, monkeypatch, after=True)
    rig.work(rig.claim())
    rig.run_out(jobs[0])
    assert [rig.state(job) for job in jobs] == ["unconfirmed", "parked", "queued"]

    rig.redis.hset(key("entries"), "*", rig.redis.hget(key("entries"), "shop"))
    rig.redis.hdel(key("entries"), "shop")
    for _ in jobs:
        registry.rehome(rig.store)
        while lease := Lease.claim(rig.store, "checks", ["*"], 600):
            rig.work(lease)
    assert (rig.landed(), rig.leftovers()) == ([job.id for job in jobs], [])


def test_the_documented_state_table_is_the_real_one():
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \|[^|]+\|([^|]*)\|$", page, re.M)
    documented = {
        state: {
            move: to for moves, to in re.findall(r"([\w, ]+) → `(\w+)`", cell) for move in re.findall(r"\w+", moves)
        }
        for state, cell in rows
    }
    assert documented == TRANSITIONS


@pytest.mark.parametrize("then_pushes", [False, True])
def test_a_rewind_after_a_crash_at_the_commit_point_is_not_undone(rig, monkeypatch, then_pushes):
    job, tip = rig.submit(create("x")), rig.tip()
    crash_at_landing(rig, monkeypatch, after=True)
    git(rig.repo, "update-ref", "refs/heads/main", tip)
    if then_pushes:
        tip = commit_files(rig.repo, {"theirs": "t\n"})
    rig.run_out(job)
    rig.drain("second")
    assert (job.result(0).status, rig.tip()) == ("committed", tip)
