"""Hold one job in its checks, disturb its worker, and see what becomes of it."""

import os
import signal
from contextlib import suppress

import psutil
import pytest

from patchkiln import Client
from patchkiln.queue import registry
from patchkiln.queue.store import Store, celery_queue
from tests.cluster import Worker, create, sandbox_kind, send
from tests.support import RedisServer, git, make_repo, until

LEASE = 2
# The check passes once its `sleep` is ended from outside, which is how a test releases it.
POLICY = '[checks.held]\nrun = "if [ -f hold ]; then echo holding; sleep $(cat hold); fi; true"\n'


class Shop:
    def __init__(self, folder):
        self.redis = RedisServer(folder / "redis").start()
        self.repo = make_repo(folder / "shop.git", {"patchkiln.toml": POLICY})
        self.worker = Worker(folder, self.redis.url, {"shop": {"url": self.repo}}, lease=LEASE, concurrency=1)
        self.client = Client(self.redis.url)

    def hold(self):
        self.mark = str(1_000_000 + int.from_bytes(os.urandom(3)))
        job = self.client.submit("shop", [create("hold", self.mark)])
        until(self.sleepers)
        return job

    def hold_ahead(self):
        self.mark = str(1_000_000 + int.from_bytes(os.urandom(3)))
        draft = self.client.draft("shop")
        draft.apply([create("hold", self.mark)])
        until(self.sleepers)
        return draft

    def sleepers(self):
        return [one for one in psutil.process_iter(["cmdline"]) if one.info["cmdline"] == ["sleep", self.mark]]

    def release(self):
        send(signal.SIGTERM, until(self.sleepers))

    def assert_landed_once(self, job, attempts):
        result = job.result(60)
        assert (result.status, result.attempts) == ("committed", attempts), result.summary
        assert git(self.repo, "rev-list", f"main..{result.branch}") == result.commit


@pytest.fixture(scope="module")
def running_shop(tmp_path_factory):
    shop = Shop(tmp_path_factory.mktemp("disturbed"))
    with shop.worker:
        yield shop
    shop.redis.kill()


@pytest.fixture
def shop(running_shop):
    if running_shop.worker.process.poll() is not None:
        running_shop.worker.start()
    return running_shop


def test_a_job_that_outlasts_its_lease_is_not_doubled_and_blocks_no_draft(shop):
    job, timers = shop.hold(), "patchkiln:timers"
    first_expiry = shop.redis.client.zscore(timers, job.id)
    assert "holding" in shop.client.draft("shop").read("patchkiln.toml")
    until(lambda: shop.redis.client.zscore(timers, job.id) > first_expiry + 1500 * LEASE)
    assert len(shop.sleepers()) == 1
    shop.release()
    shop.assert_landed_once(job, attempts=1)


def test_cancel_kills_the_check(shop):
    job = shop.hold()
    assert job.cancel().status == "cancelled"
    until(lambda: not shop.sleepers())
    assert git(shop.repo, "for-each-ref", f"refs/heads/patchkiln/{job.id}") == ""


def test_a_killed_pool_childs_job_runs_again_and_its_things_are_removed(shop):
    job, [first] = shop.hold(), shop.sleepers()
    on_docker = sandbox_kind() == "docker"
    orphans = {name for kind in shop.worker.things() for name in kind} if on_docker else set()
    send(signal.SIGKILL, shop.worker.pool())
    until(lambda: shop.sleepers() not in ([], [first]) and not first.is_running())
    shop.release()
    shop.assert_landed_once(job, attempts=2)
    if on_docker:
        assert orphans
        until(lambda: orphans.isdisjoint(name for kind in shop.worker.things() for name in kind))


def test_a_killed_maintenance_process_is_replaced(shop):
    found = []
    for process in shop.worker.family():
        with suppress(psutil.NoSuchProcess):
            found += [process] * ("patchkiln.worker.maintenance" in process.cmdline())
    assert len(found) == 1
    send(signal.SIGKILL, found)
    assert shop.client.draft("shop").ls() == "patchkiln.toml\n"


def test_jobs_outlive_redis_being_killed(shop):
    held = shop.hold()
    queued = shop.client.submit("shop", [create("x")])
    shop.redis.kill()
    shop.redis.start()
    until(lambda: send(signal.SIGTERM, shop.sleepers()) or held.status().final)
    assert held.result().status == "committed"
    shop.assert_landed_once(queued, attempts=1)


def test_a_land_joins_the_checks_that_run_ahead_in_the_only_slot(shop):
    job, [first] = shop.hold_ahead().land(wait=False), shop.sleepers()
    assert next(event.data["text"] for event in job.events() if event.type == "log") == "holding\n"
    assert shop.sleepers() == [first]
    shop.release()
    shop.assert_landed_once(job, attempts=1)


def test_checks_that_run_ahead_are_killed_for_a_job(shop):
    shop.hold_ahead()
    shop.assert_landed_once(shop.client.submit("shop", [create("x")]), attempts=1)
    until(lambda: not shop.sleepers())


def test_a_job_that_joined_a_killed_run_makes_its_own(shop):
    job, [first] = shop.hold_ahead().land(wait=False), shop.sleepers()
    send(signal.SIGKILL, shop.worker.pool())
    until(lambda: shop.sleepers() not in ([], [first]) and not first.is_running())
    shop.release()
    shop.assert_landed_once(job, attempts=1)


def test_sigterm_does_not_wait_for_checks_that_run_ahead(shop):
    shop.hold_ahead()
    shop.worker.process.terminate()
    assert shop.worker.process.wait(60) == 0
    until(lambda: not shop.sleepers())


def test_sigterm_lets_the_running_job_finish_and_takes_no_other(shop):
    job = shop.hold()
    waiting = shop.client.submit("shop", [create("x")])
    shop.worker.process.terminate()
    until(lambda: "worker stopping" in shop.worker.log.read_text())
    shop.release()
    shop.assert_landed_once(job, attempts=1)
    assert shop.worker.process.wait(60) == 0
    assert waiting.status().status == "queued"
    waiting.cancel()
    if sandbox_kind() == "docker":
        assert shop.worker.things() == ([], [])


@pytest.mark.extended
def test_a_worker_that_is_stopping_does_not_begin_to_listen_to_a_new_entry(shop):
    job, store, heartbeats = shop.hold(), Store(shop.redis.url), set()

    def has_published_it_three_times():  # which takes longer than a worker needs to notice a new entry
        heartbeats.update(one.seen for one in registry.workers(store) if "late" in one.entries)
        return len(heartbeats) >= 3

    shop.worker.process.terminate()
    until(lambda: "worker stopping" in shop.worker.log.read_text())
    shop.worker.configure({"shop": {"url": shop.repo}, "late": {"url": shop.repo}})
    until(has_published_it_three_times)
    listened_to = [name.decode() for name in shop.redis.client.keys("_kombu.binding.*")]
    shop.worker.configure({"shop": {"url": shop.repo}})
    shop.release()
    shop.assert_landed_once(job, attempts=1)
    assert shop.worker.process.wait(60) == 0
    assert listened_to == [f"_kombu.binding.{celery_queue('shop')}"]


@pytest.mark.extended
def test_sigterm_just_after_a_slot_was_woken_ends_the_worker(shop):
    leader = shop.worker.family()[0]
    slots = until(shop.worker.pool)
    send(signal.SIGSTOP, slots)
    job, threads = shop.client.submit("shop", [create("x")]), leader.num_threads()
    until(lambda: not shop.redis.client.llen(celery_queue("shop")))
    leader.terminate()
    until(lambda: leader.num_threads() > threads)  # Celery starts one when it waits for the pool
    send(signal.SIGCONT, slots)
    assert shop.worker.process.wait(25) == 0  # billiard would wait for 30 s
    job.cancel()


@pytest.mark.extended
def test_sigterm_to_the_whole_group_hands_the_job_back(shop):
    job = shop.hold()
    os.killpg(shop.worker.process.pid, signal.SIGTERM)
    shop.worker.process.wait(60)
    until(lambda: not shop.sleepers())
    assert job.status().status == "queued"
    if sandbox_kind() == "docker":
        assert shop.worker.things() == ([], [])
    shop.worker.start()
    shop.release()
    shop.assert_landed_once(job, attempts=1)
