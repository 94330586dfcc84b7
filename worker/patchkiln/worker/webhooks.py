"""Tell the operator's endpoints of final results and approval requests, at least once.

Each endpoint reads the feed as a group of its own, so workers share its deliveries, and a slow one delays no other.

    webhooks:ENDPOINT     zset  its messages, by when each is next due
    webhook:ENDPOINT:ID   hash  a message's body, and how often it has been tried
"""

import functools
import hashlib
import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import redis
import structlog

from patchkiln.config.operator import DAY, Webhook
from patchkiln.errors import PatchkilnError, UnknownJob
from patchkiln.queue.desk import Desk
from patchkiln.queue.feed import Notice, take_notices
from patchkiln.queue.store import faults, key
from patchkiln.results import OPEN
from patchkiln.worker.settings import Settings

if TYPE_CHECKING:
    import httpx

SENDERS = 4  # for each endpoint
TIMEOUT = 10  # seconds that an endpoint has to answer
HOLD = 3 * TIMEOUT  # seconds after which a message whose sender died is sent again
FIRST_BACKOFF, MAX_BACKOFF, GIVE_UP_AFTER = 1, 3600, 3 * DAY
LOOK_BACK = 10  # seconds of the feed that a new endpoint hears, since jobs can end before its threads start
_POLL = 0.5

# Put off the message that is due first, or the one that is named, by ARGV[1] seconds of Redis's clock.
_PUT_OFF = """
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local id = ARGV[2] or redis.call('ZRANGEBYSCORE', KEYS[1], '-inf', now, 'LIMIT', 0, 1)[1]
if id then redis.call('ZADD', KEYS[1], 'XX', now + ARGV[1], id) end
return id
"""

log = structlog.get_logger()


def endpoint_id(hook: Webhook) -> str:
    """It leaves the secret out, so that messages outlive a change of it."""
    return hashlib.sha256(json.dumps([hook.url, hook.repos]).encode()).hexdigest()[:16]


class Webhooks:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._desk = settings, Desk(settings.current().redis_url)
        self._threads: dict[tuple[str, int], threading.Thread] = {}

    def tend(self) -> None:
        """See that each endpoint in the operator's file has its threads."""
        for hook in self._settings.current().webhooks:
            endpoint = _Endpoint(self._desk, hook)
            for number, duty in enumerate([endpoint.collect, *[endpoint.deliver] * SENDERS]):
                thread = self._threads.get((endpoint.id, number))
                if thread is None or not thread.is_alive():
                    thread = threading.Thread(target=self._repeat, args=(hook, duty), daemon=True)
                    self._threads[endpoint.id, number] = thread
                    thread.start()

    def _repeat(self, hook: Webhook, duty: Callable[[], None]) -> None:
        try:
            while hook in self._settings.current().webhooks:
                with faults():
                    duty()
        except PatchkilnError as error:
            log.warning("webhook duty failed", endpoint=endpoint_id(hook), error=str(error))


class _Endpoint:
    def __init__(self, desk: Desk, hook: Webhook) -> None:
        self.id, self._desk, self._hook, self._redis = endpoint_id(hook), desk, hook, desk.store.redis
        self._due = key("webhooks", self.id)
        self._put_off = self._redis.register_script(_PUT_OFF)

    def collect(self) -> None:
        group = f"webhook-{self.id}"
        with suppress(redis.ResponseError):  # the group exists
            since = (self._redis.time()[0] - LOOK_BACK) * 1000
            self._redis.xgroup_create(key("feed"), group, id=since, mkstream=True)
        take_notices(self._desk.store, group, self._store)

    def deliver(self) -> None:
        if not (due := self._put_off([self._due], [HOLD])):
            time.sleep(_POLL)
            return
        message_id = due.decode()
        record = key("webhook", self.id, message_id)
        body, tries = self._redis.hmget(record, "body", "tries")
        if body is None:
            log.error("webhook given up", endpoint=self.id, message=message_id)
        elif failure := self._send(message_id, body.decode()):
            tries = int(tries or 0)
            log.warning("webhook failed", endpoint=self.id, message=message_id, tries=tries + 1, error=failure)
            self._put_off([self._due], [min(FIRST_BACKOFF * 2**tries, MAX_BACKOFF), message_id])
            self._redis.pipeline().hset(record, "tries", tries + 1).expire(record, GIVE_UP_AFTER, nx=True).execute()
            return
        self._redis.pipeline().zrem(self._due, message_id).delete(record).execute()

    def _store(self, notice: Notice) -> None:
        if not self._hook.covers(notice.repo):
            return
        try:
            job = self._desk.look(notice.job_id)
        except UnknownJob:
            return
        milliseconds = int(notice.id.partition("-")[0])
        body = {
            "type": "job.approval_requested" if notice.status in OPEN else "job.finished",
            "timestamp": datetime.fromtimestamp(milliseconds / 1000, UTC).isoformat(timespec="milliseconds"),
            "data": job.model_dump(mode="json"),
        }
        message_id = f"msg_{notice.job_id}_{notice.id}"
        record = key("webhook", self.id, message_id)
        pipeline = self._redis.pipeline().hsetnx(record, "body", json.dumps(body)).expire(record, GIVE_UP_AFTER)
        pipeline.zadd(self._due, {message_id: milliseconds / 1000}, nx=True).expire(self._due, 2 * GIVE_UP_AFTER)
        pipeline.execute()

    def _send(self, message_id: str, body: str) -> str | None:
        """Why it failed, if it did. That never names the URL, which may be a secret."""
        import httpx  # a worker with no webhooks does not pay for these
        from standardwebhooks import webhooks

        now = datetime.now(UTC)
        try:
            signer = webhooks.Webhook(self._hook.secret.get_secret_value())
        except (ValueError, webhooks.EmptyWebhookSecretError):
            return "the secret should be base64, with or without whsec_ in front"
        headers = {
            "content-type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": signer.sign(message_id, now, body),
        }
        try:
            # A redirect is not followed, and the answer's body is not read.
            with _http().stream("POST", self._hook.url, content=body, headers=headers) as response:
                return None if response.is_success else f"status {response.status_code}"
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            return type(error).__name__


@functools.cache
def _http() -> "httpx.Client":
    import httpx

    return httpx.Client(timeout=TIMEOUT)
