"""The named task, as a backend that has only Celery sees it."""

import gc
import json
import subprocess
import sys

import pytest
from celery import Celery, chord

from patchkiln import Client
from tests.cluster import Worker, create
from tests.scripted_model import DEFINITION, USE
from tests.shops import Shop
from tests.support import until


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
