import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import standardwebhooks

from patchkiln import Client
from patchkiln.queue.store import key
from tests.cluster import Worker
from tests.docs.pages import blocks
from tests.server.support import batch, reach
from tests.support import RedisServer, make_repo, until

SECRET = "whsec_" + "c2VjcmV0" * 4
_, VERIFY = blocks("docs/http.md", "python")


class Receiver:
    """It answers with `status`. A redirect leads to another of its own paths."""

    def __init__(self):
        self.status, self.paths, self._received = 204, set(), queue.Queue()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body, status = self.rfile.read(int(self.headers["content-length"])), receiver.status
                receiver.paths.add(self.path)
                self.send_response(status)
                self.send_header("Location", "/elsewhere")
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
        with Worker(folder / "worker", redis.url, {"shop": entry, "vault": entry}, webhooks=hooks) as worker:
            yield SimpleNamespace(kiln=Client(redis.url), redis=redis, worker=worker, every=every, shop_only=shop_only)
    finally:
        redis.kill()
        every.server.shutdown()
        shop_only.server.shutdown()


def test_an_approval_request_and_the_result_are_signed_and_sent(rig):
    job = rig.kiln.submit("shop", batch(), require_approval=True, metadata={"ticket": "é"})
    candidate = reach(job, "awaiting_approval").approval.candidate
    asked = rig.every.hear(job)
    assert (asked["type"], asked["data"]["approval"]["candidate"]) == ("job.approval_requested", candidate)
    job.deny(candidate, by="ann")
    ended = rig.every.hear(job)
    assert (ended["type"], ended["data"]) == ("job.finished", json.loads(job.result(60).model_dump_json()))
    assert ended["id"] != asked["id"]


def test_an_endpoint_hears_only_of_its_repositories(rig):
    rig.every.hear(rig.kiln.submit("vault", batch()))
    rig.shop_only.hear(rig.kiln.submit("shop", batch()))
    until(lambda: not rig.redis.client.keys(key("webhook", "*")))
    assert rig.shop_only.paths == {"/secret-path", "shop"}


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
