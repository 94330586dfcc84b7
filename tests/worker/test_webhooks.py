import json
import queue
import threading
import time
import tomllib
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import takewhile
from types import SimpleNamespace

import pytest
import standardwebhooks

from patchkiln import Client
from patchkiln.cli.diagnosis import diagnose
from patchkiln.config.operator import load_config
from patchkiln.queue.feed import Notice, WebhookOutbox
from patchkiln.queue.store import key
from patchkiln.results import JobResult
from patchkiln.worker.webhook_body import webhook_body
from tests.cluster import Worker
from tests.docs.pages import blocks
from tests.server.support import batch, reach
from tests.support import RedisServer, make_repo, until

SECRET = "whsec_" + "c2VjcmV0" * 4
SITE = "https://kiln.example.com"
_, VERIFY = blocks("docs/http.md", "python")


class Receiver:
    """It answers with `status`. A redirect leads to another of its own paths."""

    def __init__(self):
        self.status, self.retry_after, self.paths, self._received = 204, None, set(), queue.Queue()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body, status = self.rfile.read(int(self.headers["content-length"])), receiver.status
                receiver.paths.add(self.path)
                self.send_response(status)
                self.send_header("Location", "/elsewhere")
                if receiver.retry_after:
                    self.send_header("Retry-After", receiver.retry_after)
                self.end_headers()
                receiver._received.put((dict(self.headers), body, status))

            def log_message(self, *_):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server.server_port}/secret-path"
        threading.Thread(target=self.server.serve_forever, args=[0.05], daemon=True).start()

    def hear(self, job, status=204):
        """The next message about the job that was answered with that status, its signature verified."""
        while True:
            headers, body, answered = self._received.get(timeout=60)
            names = {"standardwebhooks": standardwebhooks, "secret": SECRET, "body": body, "headers": headers}
            exec(VERIFY, names)
            message = names["message"]
            self.paths.add(message["data"]["repo"])
            if (message["data"]["job_id"], answered) == (job.id, status):
                return message | {"id": headers["webhook-id"]}


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("webhooks")
    redis, every, shop_only = RedisServer(folder / "redis").start(), Receiver(), Receiver()
    entry = {"url": make_repo(folder / "shop.git", {"a.txt": "a\n"}), "allow_no_checks": True}
    hooks = [{"url": every.url, "secret": SECRET}, {"url": shop_only.url, "secret": SECRET, "repos": ["shop"]}]
    try:
        with Worker(
            folder / "worker", redis.url, {"shop": entry, "vault": entry}, webhooks=hooks, public_url=SITE
        ) as worker:
            yield SimpleNamespace(kiln=Client(redis.url), redis=redis, worker=worker, every=every, shop_only=shop_only)
    finally:
        redis.kill()
        every.server.shutdown()
        shop_only.server.shutdown()


def until_all_is_sent(redis):
    """Otherwise an earlier test's message could get the answer that is meant for the next one."""
    until(lambda: not any(group["lag"] or group["pending"] for group in redis.xinfo_groups(key("feed"))))
    until(lambda: not redis.keys(key("webhook*")))


def test_an_approval_request_and_the_result_are_signed_and_sent(rig):
    job = rig.kiln.submit("shop", batch(), require_approval=True, metadata={"ticket": "é"})
    candidate = reach(job, "awaiting_approval").approval.candidate
    asked = rig.every.hear(job)
    assert (asked["type"], asked["data"]["approval"]["candidate"]) == ("job.approval_requested", candidate)
    job.deny(candidate, by="ann")
    ended = rig.every.hear(job)
    assert (ended["type"], ended["data"]) == ("job.finished", json.loads(job.result(60).model_dump_json()))
    assert ended["id"] != asked["id"]
    assert (ended["url"], ended["omitted"]) == (f"{SITE}/v1/jobs/{job.id}", [])


def test_an_endpoint_hears_only_of_its_repositories(rig):
    rig.every.hear(rig.kiln.submit("vault", batch()))
    rig.shop_only.hear(rig.kiln.submit("shop", batch()))
    until(lambda: not rig.redis.client.keys(key("webhook", "*")))
    assert rig.shop_only.paths == {"/secret-path", "shop"}


@pytest.mark.extended
def test_a_message_is_retried_across_restarts_and_follows_no_redirect(rig):
    rig.every.status = 307
    job = rig.kiln.submit("shop", batch())
    first = rig.every.hear(job, 307)
    rig.shop_only.hear(job)  # the failing endpoint holds no other up
    until(lambda: any(rig.redis.client.hget(name, "tries") for name in rig.redis.client.keys(key("webhook", "*"))))
    rig.worker.kill()
    rig.redis.kill()
    rig.every.status = 204
    rig.redis.start()
    rig.worker.start()
    for schedule in rig.redis.client.keys(key("webhooks", "*")):  # age the backoff, or a dead sender's hold
        rig.redis.client.zunionstore(schedule, {schedule: 0})
    assert rig.every.hear(job) == first
    until(lambda: not rig.redis.client.keys(key("webhook*")))
    assert "/elsewhere" not in rig.every.paths
    assert "status 307" in rig.worker.log.read_text() and "secret-path" not in rig.worker.log.read_text()


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_holds_every_message_to_that_endpoint(rig, as_date):
    redis = rig.redis.client
    until_all_is_sent(redis)
    rig.every.status, rig.every.retry_after = 429, formatdate(time.time() + 900, usegmt=True) if as_date else "900"
    first = rig.kiln.submit("shop", batch())
    rig.every.hear(first, 429)
    [paused] = until(lambda: redis.keys(key("paused", "*")))
    assert 600 < redis.ttl(paused) <= 900
    rig.every.status, rig.every.retry_after = 204, None
    rig.shop_only.hear(rig.kiln.submit("shop", batch()))
    endpoint = paused.decode().rpartition("-")[2]
    until(lambda: redis.zcard(key("webhooks", endpoint)) == 2)
    assert WebhookOutbox(rig.kiln.transport.store, endpoint).take(30) is None
    redis.delete(paused)
    rig.every.hear(first)
    until(lambda: not redis.keys(key("webhook*")))


@pytest.mark.extended
def test_waiting_messages_outlast_a_change_of_repos(rig):
    rig.shop_only.status = 500
    job = rig.kiln.submit("shop", batch())
    rig.shop_only.hear(job, 500)
    rig.worker.stop()
    rig.worker.settings["webhooks"][1]["repos"] = ["shop", "vault"]
    rig.worker.configure(tomllib.loads(rig.worker.config.read_text())["repos"])
    rig.shop_only.status = 204
    for schedule in rig.redis.client.keys(key("webhooks", "*")):
        rig.redis.client.zunionstore(schedule, {schedule: 0})
    rig.worker.start()
    rig.shop_only.hear(job)
    rig.shop_only.hear(rig.kiln.submit("vault", batch()))


def test_an_endpoint_that_is_gone_gets_no_more_until_its_url_changes(rig):
    redis, store = rig.redis.client, rig.kiln.transport.store
    until_all_is_sent(redis)
    rig.every.status = 410
    rig.every.hear(rig.kiln.submit("shop", batch()), 410)
    [paused] = until(lambda: redis.keys(key("paused", "*")))
    endpoint = paused.decode().rpartition("-")[2]
    rig.every.status = 204
    rig.shop_only.hear(rig.kiln.submit("shop", batch()))
    group = f"webhook-{endpoint}".encode()
    until(lambda: any((g["name"], g["lag"], g["pending"]) == (group, 0, 0) for g in redis.xinfo_groups(key("feed"))))
    assert redis.zcard(key("webhooks", endpoint)) == 1
    redis.zunionstore(key("webhooks", endpoint), {key("webhooks", endpoint): 0})
    WebhookOutbox(store, endpoint).pause(1)  # a late answer to another sender
    assert (WebhookOutbox(store, endpoint).take(30), redis.ttl(paused)) == (None, -1)
    findings = takewhile(lambda finding: finding[0] != "git", diagnose(load_config(rig.worker.config), []))
    hooks = {name: passed for name, passed, _ in findings if name.startswith("webhook")}
    assert (hooks["webhook 1"], hooks["webhook 2"]) == (False, True)

    rig.worker.settings["webhooks"][0]["url"] += "#2"
    rig.worker.configure(tomllib.loads(rig.worker.config.read_text())["repos"])
    until(lambda: len(redis.xinfo_groups(key("feed"))) == 4)
    rig.every.hear(rig.kiln.submit("shop", batch()))
    assert rig.every.paths <= {"/secret-path", "shop", "vault"}


LONG = "é" * 30_000
CHECK = {"name": "tests", "status": "failed", "log": "short", "failures": [{"id": "test_total"}]}


@pytest.mark.parametrize(
    ("fields", "omitted"),
    [
        ({}, []),
        ({"checks": [CHECK | {"log": LONG}]}, ["checks.log"]),
        ({"checks": [CHECK | {"fixed": [LONG]}]}, ["checks.log", "checks.fixed"]),
        ({"metadata": {"all": LONG}}, ["checks.log", "metadata"]),
        ({"metadata": {"a": "x" * 9000}, "summary": "x" * 8000, "text": "x" * 7000}, ["checks.log", "summary"]),
        ({"approval": {"candidate": "a", "note": LONG}}, ["checks.log", "approval.note"]),
        ({"checks": [CHECK] * 500}, ["checks.log", "checks.failures", "outputs", "checks"]),
    ],
)
def test_a_large_body_leaves_whole_fields_out_and_names_them(fields, omitted):
    usual = {
        "job_id": "j",
        "status": "rejected",
        "checks": [CHECK],
        "outputs": [{"output": "No"}],
        "metadata": {"a": 1},
    }
    job = JobResult(**usual | fields)
    body = webhook_body(Notice("1-0", "j", "shop", "shop", "rejected", {}), job, None)
    message = json.loads(body)
    assert (len(body.encode()) < 20_000, message["url"], message["omitted"]) == (True, "/v1/jobs/j", omitted)
    changed = {name.partition(".")[0] for name in omitted}
    assert JobResult(**message["data"]).model_dump(exclude=changed) == job.model_dump(exclude=changed)
