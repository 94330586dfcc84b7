"""Outages and sick repositories, with a real Redis, git and HTTPS remote, one attempt at a time."""

import errno
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from patchkiln import Fault
from patchkiln.errors import Unavailable
from patchkiln.queue import lease as leases
from patchkiln.queue import registry
from patchkiln.queue.lease import Lease
from patchkiln.queue.outages import current_outages, probe_redis
from patchkiln.queue.store import RedisDown, key
from patchkiln.worker import probes, runner
from patchkiln.worker.probes import Probes
from patchkiln.worker.runner import JobRunner
from patchkiln.worker.settings import Settings
from tests.cluster import create, toml
from tests.git.helpers import script
from tests.git_servers import HttpsRemote
from tests.rig import FILES
from tests.support import commit_files, free_port, git, make_repo, until

TERMS = registry.Terms(max_queued=5000, patience=600_000, ttl=600_000, approval_ttl=600_000)


class Host:
    """A worker's slot and probes. The shop is on a remote, and the other repository is a folder."""

    def __init__(self, rig, remote):
        self.rig, self.remote, self.threads = rig, remote, ThreadPoolExecutor()
        self.other = make_repo(rig.folder / "other.git", FILES)
        self.point_at(remote.url("shop.git", remote.PASSWORD))
        settings = Settings(rig.folder / "worker.toml")
        self.runner = JobRunner(settings, settings.current(), rig.checks)
        self.probes = Probes(settings, settings.current(), rig.store)
        rig.redis.delete(key("workers"))
        self.publish()

    def point_at(self, url, **more):
        shop = {"url": url, "ca_file": self.remote.ca_file, "branches": ["main", "bot/*"], **more}
        repos = {"shop": shop, "other": {"url": self.other, "branches": ["main"]}}
        settings = {"redis_url": self.rig.store.url, "data_dir": self.rig.folder, "lease": 600, "repos": repos}
        (self.rig.folder / "worker.toml").write_text(toml(settings))

    def publish(self):
        worker = registry.WorkerInfo(name=registry.worker_name(), slots=1, entries=["shop", "other"])
        registry.publish(self.rig.store, worker, TERMS)

    def work(self, lane="checks"):
        self.runner.run_one(lane)

    def wait_of(self, job):
        self.publish()
        return job.status().waiting_for

    def recover(self):
        """Probe until no outage is left, and end the jobs' own backoffs."""
        until(lambda: self.probes.start_due_probes() or not current_outages(self.rig.store))
        self.end_backoffs()

    def end_backoffs(self):
        for job_id in self.rig.redis.zrange(key("timers"), 0, -1):
            if self.rig.redis.hget(key("job", job_id.decode()), "delayed"):
                self.rig.redis.zadd(key("timers"), {job_id: 0})
        registry.reap(self.rig.store)

    def finish(self, *jobs):
        def are_final():
            self.end_backoffs()
            self.work()
            self.work("short")
            return all(job.status().final for job in jobs)

        until(are_final)
        assert not self.rig.leftovers() and not self.rig.redis.keys(key("waiting", "*"))
        return [(job.status().status, job.status().attempts) for job in jobs]


@pytest.fixture
def host(rig, monkeypatch):
    monkeypatch.setattr(runner, "OUTAGE_PAUSE", 0.01)
    monkeypatch.setattr(leases, "LONG_WAIT", 0.1)
    with HttpsRemote(rig.folder) as remote:
        host = Host(rig, remote)
        with closing(host.runner), host.threads:
            yield host
            remote.answering.set()


def meet_outage(rig, service):
    rig.claim().release(Unavailable(f"the {service} is away", service=service))


def backdate(rig, job):
    """As if it had met its first outage long ago."""
    rig.redis.hset(key("job", job.id), "stalled", 1)


def test_a_remote_that_is_down_holds_its_jobs_and_no_others(rig, host):
    host.remote.fails_with, requests = 503, []
    jobs = [
        rig.submit(create(name), branch=branch) for name, branch in zip("xyz", ["main", "main", "bot/a"], strict=True)
    ]
    host.work()
    other = rig.submit(create("x"), repo="other")
    host.remote.on_request = requests.append
    host.remote.fails_with = None  # which only a probe may find out
    for _ in range(5):
        host.end_backoffs()
        host.work()
    assert (other.status().status, requests) == ("committed", [])
    assert [host.wait_of(job) for job in jobs] == ["remote"] * 3
    assert "503" in jobs[2].status().summary and host.remote.PASSWORD not in jobs[2].status().summary
    assert [job.waiting_for for job in rig.client.jobs(status="queued")] == ["remote"] * 2

    host.recover()
    assert host.finish(*jobs) == [("committed", 1)] * 3
    assert rig.landed() == [job.id for job in jobs[:2]]
    assert jobs[0].status().waiting_for is None


def test_probes_back_off_while_the_remote_stays_down(rig, host, monkeypatch):
    host.remote.fails_with = 500
    rig.submit(create("x"))
    host.work()
    pauses = []
    for _ in range(6):
        host.probes.start_due_probes()
        [probe] = host.probes._probes.values()
        probe.thread.join()
        pauses.append(probe.pause)
        probe.due = 0
    assert pauses == [1, 2, 4, 8, 8, 8]
    assert [outage.scope for outage in current_outages(rig.store)] == ["shop"]


def test_a_draft_is_read_and_edited_while_its_remote_is_down(rig, host):
    opening = host.threads.submit(rig.client.draft, "shop")
    until(lambda: host.work("short") or opening.done())
    host.remote.fails_with = 502
    job = rig.submit(create("x"))
    host.work()
    draft = opening.result()
    editing = host.threads.submit(lambda: draft.apply([create("y")]).ok and draft.read("y"))
    until(lambda: host.work("short") or editing.done())
    assert "new" in editing.result() and host.wait_of(job) == "remote"


@pytest.mark.parametrize("fault", ["password", "path", "certificate"])
def test_what_only_a_person_can_fix_is_answered_at_once(rig, host, fault):
    url = host.remote.url(
        "gone.git" if fault == "path" else "shop.git", "x" if fault == "password" else host.remote.PASSWORD
    )
    with HttpsRemote(rig.folder) as stranger:
        host.point_at(url, **({"ca_file": stranger.ca_file} if fault == "certificate" else {}))
    job = rig.submit(create("x"))
    host.work()
    assert (job.status().status, job.status().attempts, current_outages(rig.store)) == ("error", 1, [])


@pytest.mark.parametrize("url", ["https://127.0.0.1:{}/a.git", "ssh://127.0.0.1:{}/a.git", "git://127.0.0.1:{}/a.git"])
def test_a_closed_port_is_an_outage_until_it_turns_out_to_be_a_wrong_password(rig, host, url):
    host.point_at(url.format(free_port()))
    job = rig.submit(create("x"))
    host.work()
    assert host.wait_of(job) == "remote"
    host.point_at(host.remote.url("shop.git", "wrong"))
    host.recover()
    assert host.finish(job) == [("error", 1)]
    assert "Authentication failed" in job.status().summary


def test_an_outage_ends_a_job_only_at_its_deadline(rig, host):
    job = rig.submit(create("x"))
    for _ in range(6):
        meet_outage(rig, "forge")
        assert (host.wait_of(job), job.status().attempts) == ("forge", 1)
        rig.run_out(job)
    backdate(rig, job)
    meet_outage(rig, "forge")
    assert job.status().status == "error"
    assert "waited for the forge until its deadline.\nthe forge is away" in job.status().outputs[0]["output"]


def test_long_checks_between_two_short_outages_do_not_use_up_the_deadline(rig, host):
    job = rig.submit(create("x"))
    meet_outage(rig, "forge")
    rig.run_out(job)
    lease = rig.claim()
    for field in ("stalled", "claimed"):
        rig.redis.hincrby(key("job", job.id), field, -2 * TERMS.patience)
    lease.release(Unavailable("it is away"))
    assert host.finish(job) == [("committed", 1)]


def test_the_jobs_of_a_merge_queue_share_the_wait_instead_of_adding_to_it(rig, host):
    jobs = [rig.submit(create(name)) for name in "xy"]
    first = rig.claim()
    rig.work(rig.claim())
    assert host.wait_of(jobs[1]) == "merge_queue"
    first.release(Unavailable("it is away", service="remote"))
    assert (rig.state(jobs[1]), host.wait_of(jobs[1])) == ("parked", "remote")

    rig.run_out(jobs[0])
    assert rig.claim() is None
    deadline = rig.redis.zscore(key("timers"), jobs[0].id)
    rig.run_out(jobs[0])
    assert rig.claim() is None
    assert rig.redis.zscore(key("timers"), jobs[1].id) == deadline
    rig.run_out(jobs[1])
    assert all("waited for the repository's remote" in job.status().summary for job in jobs)
    assert not rig.leftovers() and not rig.redis.keys(key("waiting", "*"))


def test_no_deadline_ends_a_job_that_may_have_landed(rig, host):
    def go_down(path):
        if path.endswith("/git-receive-pack"):
            host.remote.fails_with, host.remote.replies_to_lose = 503, 1

    job, host.remote.before_reply = rig.submit(create("x")), go_down
    backdate(rig, job)
    host.work()
    host.end_backoffs()
    host.work()
    assert (rig.state(job), host.wait_of(job), rig.redis.zcard(key("timers"))) == ("unconfirmed", "remote", 0)
    host.remote.fails_with = None
    host.recover()
    assert (host.finish(job), rig.landed()) == ([("committed", 1)], [job.id])


@pytest.mark.parametrize("trouble", ["gateway", "stale lock"])
def test_a_push_that_never_works_holds_its_branch_only_until_its_deadline(rig, host, trouble):
    host.finish(rig.submit(create("first"), branch="bot/first"))
    if trouble == "gateway":
        host.remote.fails_pushes_with = 502
    else:
        (rig.repo / "refs/heads/main.lock").touch()
    job = rig.submit(create("x"))
    host.work()
    assert rig.state(job) == "unconfirmed"
    backdate(rig, job)
    host.recover()
    host.work()
    assert (job.status().status, rig.landed(), rig.leftovers()) == ("error", [], [])


@pytest.mark.parametrize("status", [400, 404, 422])
def test_a_push_that_the_server_turns_away_is_not_sent_again(rig, host, status):
    host.remote.fails_pushes_with = status
    job = rig.submit(create("x"))
    host.work()
    assert job.status().reason == "push_refused"


def test_a_hook_that_prints_the_commits_message_starts_no_outage(rig, host):
    script(rig.repo / "hooks/pre-receive", "read old new ref; git log -1 --format=%B $new; exit 1")
    job = rig.submit(create("x"), message="Service unavailable page gets a logo")
    host.work()
    assert (job.status().reason, current_outages(rig.store)) == ("push_refused", [])


@pytest.mark.parametrize("service", ["registry", "remote"])
def test_slow_attempts_that_meet_the_same_outage_use_up_the_deadline(rig, host, service):
    def fail_slowly(lease):
        for field in ("stalled", "claimed"):
            rig.redis.hincrby(key("job", job.id), field, -2 * TERMS.patience)
        for name, text in rig.redis.hgetall(key("outages")).items():
            rig.redis.hset(key("outages"), name, json.dumps(json.loads(text) | {"since": 1}))
        lease.release(Unavailable("it timed out", service=service))

    job, lease = rig.submit(create("x")), rig.claim()
    if service == "remote":  # a push that hangs, on a server that passes every probe
        rig.job_store(lease).begin_landing()
    lease.release(Unavailable("it timed out", service=service))
    if service == "remote":
        host.recover()
    fail_slowly(until(lambda: registry.reap(rig.store) or rig.claim()))
    if service == "remote":
        host.recover()
        assert rig.claim().job.overdue
    else:
        registry.reap(rig.store)
        assert job.status().status == "error"


def test_a_job_that_reaches_its_push_has_its_whole_deadline_for_it(rig, host):
    job = rig.submit(create("x"))
    backdate(rig, job)
    host.remote.fails_pushes_with = 502
    for _ in range(2):
        host.work()
        host.recover()
    host.remote.fails_pushes_with = None
    assert host.finish(job) == [("committed", 1)]


def test_a_probe_needs_no_more_of_the_remote_than_a_job(rig, host):
    host.finish(rig.submit(create("first")))
    git(rig.repo, "branch", "unrelated", "main")
    commit_files(rig.repo, {"large": "1"}, "unrelated")
    job = rig.submit(create("x"))
    meet_outage(rig, "remote")
    host.recover()
    assert host.finish(job) == [("committed", 1)]
    [mirror] = rig.folder.glob("git/*/refs")
    assert git(mirror.parent, "for-each-ref", "refs/heads/unrelated") == ""


def test_more_jobs_than_one_call_handles_are_held_and_let_go(rig, host):
    jobs = [rig.submit(create("x"), branch=None) for _ in range(1005)]
    meet_outage(rig, "remote")
    assert rig.claim() is rig.claim() is None
    assert rig.redis.zcard(key("waiting", "remote", "shop")) >= len(jobs) - 1
    until(lambda: host.probes.start_due_probes() or host.end_backoffs() or not current_outages(rig.store))
    assert rig.redis.zcard(key("ready", "checks", "shop")) == len(jobs)


@pytest.mark.parametrize("is_mirrored", [False, True])
def test_a_cancelled_job_stops_waiting_for_a_remote_that_hangs(rig, host, is_mirrored):
    if is_mirrored:
        host.finish(rig.submit(create("first")))
    host.remote.answering.clear()
    job, slot = rig.submit(create("x")), host.threads.submit(host.work)
    until(lambda: host.wait_of(job) == "remote")
    assert job.cancel().status == "cancelled"
    slot.result(12)  # sooner than any of git's own time-outs


@pytest.mark.parametrize("hangs_in", ["fetch", "push"])
@pytest.mark.extended
def test_a_job_whose_remote_hangs_gives_its_slot_to_another_repository(rig, host, hangs_in):
    host.finish(rig.submit(create("first")))
    if hangs_in == "fetch":
        host.remote.answering.clear()
    else:
        rig.checks.during = [host.remote.answering.clear]
    jobs, slot = [rig.submit(create(name)) for name in "xy"], host.threads.submit(host.work)
    until(lambda: host.wait_of(jobs[0]) == "remote")
    other = rig.submit(create("x"), repo="other")
    slot.result(50)
    assert rig.state(jobs[0]) == {"fetch": "queued", "push": "unconfirmed"}[hangs_in]
    host.work()
    assert other.status().status == "committed"

    host.remote.answering.set()
    host.recover()
    assert host.finish(*jobs) == [("committed", 1)] * 2
    assert rig.landed()[1:] == [job.id for job in jobs]


def test_a_slow_remote_is_given_more_time_and_keeps_a_slot_that_nobody_else_wants(rig, host):
    def beat(lease, seconds):
        return rig.store.call("beat", events=[], waited=seconds * 1000, entries=["shop", "other"], **lease._fence)[0]

    job, _ = rig.submit(create("x")), rig.submit(create("y"))
    lease = rig.claim()
    assert "error" not in beat(lease, 500)
    rig.submit(create("x"), repo="other")
    assert "error" not in beat(lease, 4) and "error" in beat(lease, 6)
    host.recover()
    lease = Lease.claim(rig.store, "checks", ["shop"], 600)
    assert lease.job.id == job.id
    assert "error" not in beat(lease, 6) and "error" in beat(lease, 11)


def test_opening_a_draft_on_a_remote_that_hangs_gives_way_to_other_drafts(rig, host):
    host.remote.answering.clear()
    sick = host.threads.submit(rig.client.draft, "shop")
    until(lambda: rig.redis.exists(key("turns", "short")))
    thread = host.threads.submit(host.work, "short")
    until(lambda: rig.redis.exists(key("held")))
    well = host.threads.submit(rig.client.draft, "other")
    thread.result(50)
    until(lambda: host.work("short") or well.done())
    assert not sick.done()
    host.remote.answering.set()
    host.recover()
    until(lambda: host.work("short") or sick.done())
    assert sick.result().head == rig.tip()


def test_jobs_take_turns_at_probing_a_registry_and_block_no_job_that_needs_none(rig, host):
    def probe():
        return until(lambda: registry.reap(rig.store) or rig.claim())

    jobs = [rig.submit(create(name)) for name in "xyz"]
    for lease in [rig.claim() for _ in jobs]:
        lease.release(Unavailable("it is away", service="registry"))
    assert [host.wait_of(job) for job in jobs] == ["registry"] * 3
    plain = rig.submit(create("plain"))
    rig.work(rig.claim())
    assert plain.status().status == "committed"

    first = probe()
    registry.reap(rig.store)
    assert rig.claim() is None
    first.release(Unavailable("it is away", service="registry"))
    second = probe()
    assert second.job.id != first.job.id
    rig.client.transport.cancel(second.job.id)
    third = probe()
    assert rig.claim() is None
    rig.work(third)
    assert sorted(host.finish(*jobs)) == [("cancelled", 1), ("committed", 1), ("committed", 1)]
    assert current_outages(rig.store) == []


def test_a_worker_whose_disk_is_full_leaves_the_jobs_to_others(rig, host, monkeypatch):
    def no_room(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    jobs = [rig.submit(create(name), repo="other") for name in "xy"]
    with monkeypatch.context() as patch:
        patch.setattr(probes.tempfile, "TemporaryFile", no_room)
        for _ in range(5):
            host.work()
            host.end_backoffs()
        assert [host.wait_of(job) for job in jobs] == ["disk"] * 2
    assert rig.redis.hget(key("job", jobs[1].id), "worker") is None
    registry.publish(rig.store, registry.WorkerInfo(name="well", slots=1, entries=["other"]), TERMS)
    assert host.wait_of(jobs[1]) == "slot"
    host.recover()
    assert host.finish(*jobs) == [("committed", 1)] * 2


def test_a_dead_workers_outage_is_forgotten(rig, host):
    rig.submit(create("x"))
    meet_outage(rig, "engine")
    rig.redis.delete(key("workers"))
    registry.reap(rig.store)
    assert current_outages(rig.store) == []


def test_a_full_redis_takes_no_new_work_and_lets_running_jobs_end(rig, host):
    running, queued, cancelled = (rig.submit(create(name), repo="other") for name in "xyz")

    def fill():
        rig.redis.config_set("maxmemory", 1)

    rig.checks.during = [fill]
    host.work()
    assert running.status().status == "committed"
    with pytest.raises(Fault, match="Redis is full"):
        rig.submit(create("refused"))
    for _ in range(5):
        host.work()
        registry.reap(rig.store)
    assert probe_redis(rig.store)
    assert (host.wait_of(queued), queued.status().status) == ("redis", "queued")
    assert "maxmemory" in queued.status().summary
    assert len(registry.workers(rig.store)) == 1
    assert cancelled.cancel().status == "cancelled"

    rig.redis.config_set("maxmemory", 0)
    host.recover()
    assert host.finish(queued) == [("committed", 1)]


def test_a_job_can_be_read_while_redis_takes_no_writes(rig, host):
    job = rig.submit(create("x"))
    rig.redis.config_set("min-replicas-to-write", 1)
    assert job.status().waiting_for == "redis"
    with pytest.raises(RedisDown):
        rig.claim()


def test_a_job_that_redis_failed_is_handed_back_when_redis_returns(rig, host):
    job = rig.submit(create("x"), repo="other")
    rig.checks.during = [lambda: rig.redis.config_set("min-replicas-to-write", 1)]
    host.work()
    assert rig.state(job) == "running"
    rig.redis.config_set("min-replicas-to-write", 0)
    until(lambda: rig.state(job) == "queued")
    assert host.finish(job) == [("committed", 1)]


@pytest.mark.parametrize("first_to_ask", ["worker", "caller"])
def test_a_lease_that_ran_out_while_no_worker_reached_redis_is_extended_once(rig, first_to_ask):
    def run_out_in_a_silence():
        now = rig.redis.time()[0] * 1000
        rig.redis.hset(key("reaped"), "at", now - 60_000)
        rig.redis.zadd(key("timers"), {job.id: now - 30_000})
        registry.reap(rig.store) if first_to_ask == "worker" else job.status()
        return rig.state(job), job.status().attempts

    job = rig.submit(create("x"))
    lease = rig.claim()
    assert run_out_in_a_silence() == ("running", 1)
    lease.transition("beat")
    assert run_out_in_a_silence() == ("running", 1)
    assert run_out_in_a_silence() == ("queued", 2)  # its worker was not heard again, so it did die


def test_a_draft_goes_on_when_redis_has_forgotten_its_last_step(rig, host, redis_server):
    opening = host.threads.submit(rig.client.draft, "other")
    until(lambda: host.work("short") or opening.done())
    draft = opening.result()
    editing = host.threads.submit(draft.apply, [create("x")])
    until(lambda: host.work("short") or editing.done())
    restore = redis_server.back_up()
    draft.land(branch="main", key="k", wait=False)
    restore()
    assert host.finish(draft.land(branch="main", key="k", wait=False)) == [("committed", 1)]


def test_a_waiting_job_says_what_it_waits_for(rig, host):
    job = rig.submit(create("x"), require_approval=True)
    assert (host.wait_of(job), job.status().summary) == ("slot", "Waiting for a free slot.")
    rig.redis.delete(key("workers"))
    assert job.status().waiting_for == "worker" and "none that serves" in job.status().summary
    lease = rig.claim()
    assert host.wait_of(job) is None
    lease.release(Fault("the sandbox has gone"))
    rig.redis.zadd(key("timers"), {job.id: 1e15})
    assert host.wait_of(job) == "retry" and "the sandbox has gone" in job.status().summary
    rig.run_out(job)
    rig.drain()
    assert host.wait_of(job) == "approval" and "Waiting for approval" not in job.status().summary
