"""The named task, as a backend that has only Celery sees it."""

import gc
import json
import signal
import subprocess
import sys
import time

import pytest
from celery import Celery, chord
from celery.exceptions import TaskRevokedError

from patchkiln import Client
from patchkiln.errors import Fault
from patchkiln.queue.celery_tasks import SUBMIT_QUEUE, TaskInbox
from patchkiln.queue.store import key
from patchkiln.worker.celery_task import SubmitTask
from tests.cluster import Worker, create
from tests.rig import rig
from tests.scripted_model import DEFINITION, USE
from tests.shops import Shop
from tests.support import until

__all__ = ["rig"]

# Takes a task as a worker does, and is killed when the named function has returned for the first time.
KILLED_AFTER = """
import os, pkgutil, sys
from pathlib import Path
from patchkiln.worker import maintenance, settings

place, name = sys.argv[2].rsplit(".", 1)
owner = pkgutil.resolve_name(place)
real = getattr(owner, name)
setattr(owner, name, lambda *args, **kwargs: (real(*args, **kwargs), os.kill(os.getpid(), 9)))
maintenance.Maintenance(settings.Settings(Path(sys.argv[1])))._take_task("patchkiln")
"""


def backend_on(url):
    with Celery("backend", broker=url, backend=url, set_as_current=False) as app:
        yield app
    gc.collect()  # a Celery result talks to Redis as it is freed, so that must be before Redis stops


@pytest.fixture
def backend(worker):
    yield from backend_on(worker.redis_url)


@pytest.fixture
def lone_backend(redis_server):
    yield from backend_on(redis_server.url)


def submit(app, *args, **options):
    return app.signature("patchkiln.submit", args, options, queue="patchkiln")


def next_task(app, queue="celery"):
    """The name and arguments of the next task that the backend's own worker would run."""
    with app.connection_for_read() as connection, connection.SimpleQueue(queue, no_ack=True) as tasks:
        message = tasks.get(timeout=60)
        return message.headers["task"], message.payload[0]


def waiting_for_approval(kiln, shop):
    [asked] = until(lambda: kiln.jobs(shop.name, status="awaiting_approval"))
    return lambda: kiln.job(asked.job_id).approve(asked.approval.candidate, by="reviewer")


def test_get_gives_the_result_and_a_repeated_key_gives_it_again(backend, kiln, shop):
    options = {"branch": "main", "key": "rename"}
    first, again = (
        backend.send_task(
            "patchkiln.submit", (shop.name, [DEFINITION, USE]), options, queue="patchkiln", priority=rank
        ).get(60)
        for rank in (0, 6)
    )
    assert first == again == json.loads(kiln.job(first["job_id"]).result(0).model_dump_json())
    shop.assert_renamed()


def test_callbacks_chains_and_chords_go_on_in_the_backends_own_queues(backend, shop):
    step = submit(backend, shop.name, [USE, USE]).set(link=backend.signature("audit", queue="audits"))
    (step | backend.signature("notify", ("team",))).delay()
    name, (result, team) = next_task(backend)
    assert (name, result["reason"], team) == ("notify", "patch_failed", "team")
    assert next_task(backend, "audits") == ("audit", [result])

    tries = [submit(backend, shop.name, [USE, USE], metadata={"try": number}) for number in (1, 2)]
    chord(tries, backend.signature("choose"), app=backend).delay()
    name, [results] = next_task(backend)
    assert (name, [result["metadata"]["try"] for result in results]) == ("choose", [1, 2])


def test_an_open_job_holds_no_slot(backend, kiln, shop):
    waiting = submit(backend, shop.name, [create("x")], branch="main", require_approval=True).delay()
    approve = waiting_for_approval(kiln, shop)
    assert submit(backend, shop.name, [USE, USE]).delay().get(60)["reason"] == "patch_failed"  # in the only slot
    assert not waiting.ready()
    approve()
    assert [waiting.get(60)["commit"]] == shop.commits()


def test_a_bad_request_is_a_clear_failure_without_patchkiln(worker, shop):
    script = """
import sys
from celery import Celery

url, repo = sys.argv[1:]
app, calls = Celery(broker=url, backend=url), [{"type": "delete_file", "path": "x"}]
for args, options in [(("nowhere", calls), {}), ((repo, []), {}), ((repo, calls), {"by": "me", "brnach": "main"})]:
    error = app.send_task("patchkiln.submit", args, options, queue="patchkiln").get(60, propagate=False)
    print(type(error).__name__, error)
assert "patchkiln" not in sys.modules
"""
    said = subprocess.check_output([sys.executable, "-c", script, worker.redis_url, shop.name], text=True)
    assert said.splitlines() == [
        "UnknownRepository no worker serves a repository named 'nowhere'",
        "BadRequest The batch is empty: it holds no operations, and no calls to a tool that edits.",
        "BadRequest unknown options: brnach, by",
    ]


@pytest.mark.extended
def test_a_task_outlives_the_worker_that_took_it(lone_backend, redis_server, tmp_path):
    shop = Shop("shop", tmp_path / "shop.git")
    repos = {"shop": {"url": shop.path, "branches": ["main"]}}
    with Client(redis_server.url) as kiln:
        # Sent before any worker has published its repositories.
        task = submit(lone_backend, "shop", [create("x")], branch="main", require_approval=True).delay()
        with Worker(tmp_path / "worker", redis_server.url, repos, concurrency=1, pool_size=0) as worker:
            approve = waiting_for_approval(kiln, shop)
            worker.kill()
            worker.start()
            approve()
            assert [task.get(60)["commit"]] == shop.commits()


def take_task(rig, *, due=False):
    """Serve one message as a worker does. With `due`, any that is held has been held long enough."""
    for name in rig.redis.zrange(key("retake"), 0, -1) if due else ():
        rig.redis.zadd(key("retake"), {name: 0})
    config = rig.config.model_copy(update={"redis_url": rig.store.url})
    SubmitTask(config, rig.store).start(TaskInbox(rig.store).take(SUBMIT_QUEUE, 600), config)


def waiting_tasks(rig):
    return rig.redis.llen(SUBMIT_QUEUE) + rig.redis.hlen(key("taken"))


@pytest.mark.parametrize(
    "step",
    [
        "patchkiln.queue.celery_tasks:TaskInbox.take",
        "patchkiln:Client.submit",
        "patchkiln.queue.broker:Channel._put",  # the first of the two tasks that follow
    ],
)
def test_a_worker_that_is_killed_with_the_task_loses_and_repeats_nothing(rig, lone_backend, step):
    rig.configure(settings={"redis_url": rig.store.url, "data_dir": rig.folder / "data"})
    options = {"branch": "main", "key": "k"}
    if step.endswith("_put"):  # the job has ended, so the reply is sent at once
        rig.submit(create("x"), **options)
        rig.drain()
    first = submit(lone_backend, "shop", [create("x")], **options).set(link=lone_backend.signature("audit"))
    task = (first | lone_backend.signature("notify")).delay().parent
    killed = subprocess.run([sys.executable, "-c", KILLED_AFTER, rig.folder / "worker.toml", step])
    assert (killed.returncode, rig.redis.llen(SUBMIT_QUEUE)) == (-signal.SIGKILL, 0)

    rig.submit(create("x"), **options)
    rig.drain()
    take_task(rig, due=True)
    assert ([task.get(60)["job_id"]], waiting_tasks(rig)) == (rig.landed(), 0)
    assert [next_task(lone_backend)[0] for _ in range(rig.redis.llen("celery"))] == ["audit", "notify"]


def test_a_full_redis_keeps_the_task(rig, lone_backend):
    submit(lone_backend, "shop", [create("x")]).delay()
    rig.redis.config_set("maxmemory", 1)
    with pytest.raises(Fault):
        take_task(rig)
    rig.redis.config_set("maxmemory", 0)
    take_task(rig)
    assert (len(rig.client.jobs()), waiting_tasks(rig)) == (1, 0)


def test_a_countdown_an_expiry_an_errback_and_the_first_protocol(rig, lone_backend):
    task = submit(lone_backend, "shop", [create("x")])
    task.apply_async(countdown=3600)
    take_task(rig)
    [(_, due)] = rig.redis.zrange(key("retake"), 0, -1, withscores=True)
    assert (rig.client.jobs(), due > time.time() + 3000) == ([], True)

    expired = task.apply_async(expires=-1)
    take_task(rig)
    with pytest.raises(TaskRevokedError):
        expired.get(60)

    failed = submit(lone_backend, "shop", []).apply_async(link_error=lone_backend.signature("alarm"))
    take_task(rig)
    assert (failed.state, next_task(lone_backend)) == ("FAILURE", ("alarm", [failed.id]))

    with Celery(broker=rig.store.url, set_as_current=False) as old:
        old.conf.task_protocol = 1
        submit(old, "shop", [create("x")], metadata={"old": True}).apply_async(compression="gzip")
    take_task(rig)
    assert [job.metadata for job in rig.client.jobs()] == [{"old": True}]


def test_a_message_that_cannot_be_used_stops_no_other(rig, lone_backend):
    rig.redis.lpush(SUBMIT_QUEUE, "not a message")
    lone_backend.send_task("patchkiln.submit", ("shop", [create("x")]), queue="patchkiln", serializer="pickle")
    misnamed = lone_backend.send_task("patchkiln.sumbit", queue="patchkiln")
    short = submit(lone_backend, "shop").delay()
    for _ in range(4):
        take_task(rig)
    assert (rig.client.jobs(), waiting_tasks(rig)) == ([], 0)
    assert ("only the task" in str(misnamed.result), "'calls'" in str(short.result)) == (True, True)
