"""The feed of final results and approval requests, and what its readers store: Celery replies and webhook messages."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import redis

from patchkiln.queue.store import MAX_BLOCK, Store, faults, key

ABANDONED_AFTER = 10_000  # milliseconds after which another reader takes over a notice
WEBHOOK_TTL = 3 * 86_400  # seconds after which a message is given up
LOOK_BACK = 10  # seconds of the feed that a new endpoint hears, since jobs can end before its threads start

# Atomic, so that a request is either stored before the job's final notice, or answered at once by its own task.
_ADD_REPLY = """
local state = redis.call('HGET', KEYS[1], 'state')
if state and state ~= 'done' then redis.call('HSET', KEYS[1], ARGV[1], ARGV[2]) end
return redis.call('HEXISTS', KEYS[1], ARGV[1])
"""

# Postpone the message ARGV[2], or else the first that is due, by ARGV[1] seconds of Redis's clock.
# None is due while KEYS[2] says that the endpoint is paused.
_POSTPONE = """
if not ARGV[2] and redis.call('EXISTS', KEYS[2]) == 1 then return nil end
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local id = ARGV[2] or redis.call('ZRANGEBYSCORE', KEYS[1], '-inf', now, 'LIMIT', 0, 1)[1]
if id then redis.call('ZADD', KEYS[1], 'XX', now + ARGV[1], id) end
return id
"""


class Notice(NamedTuple):
    id: str
    job_id: str
    repo: str
    entry: str
    status: str
    figures: dict[str, Any]  # `reason`, `warm` and `timings`, when a worker wrote the result

    @property
    def time(self) -> float:
        """Seconds since the epoch. A stream's id starts with that time in milliseconds."""
        return int(self.id.partition("-")[0]) / 1000

    @classmethod
    def read(cls, notice_id: bytes, fields: dict[bytes, bytes]) -> "Notice":
        texts = (fields[name].decode() for name in (b"job", b"repo", b"entry", b"status"))
        return cls._make([notice_id.decode(), *texts, json.loads(fields[b"figures"])])


def take_notices(store: Store, group: str, handle: Callable[[Notice], None]) -> None:
    """Wait for notices, and handle them. Each reaches one reader of the group, at least once."""
    feed = key("feed")
    with faults():
        try:
            streams = store.redis.xreadgroup(group, "reader", {feed: ">"}, count=100, block=int(MAX_BLOCK * 1000))
        except redis.ResponseError:  # the group is new, or Redis lost its data
            with suppress(redis.ResponseError):
                store.redis.xgroup_create(feed, group, id="0", mkstream=True)
            return
        rows = [row for _, new in streams for row in new]
        rows += store.redis.xautoclaim(feed, group, "reader", ABANDONED_AFTER)[1]
        for row in rows:
            handle(Notice.read(*row))
        if rows:
            store.redis.xack(feed, group, *(row[0] for row in rows))


class FeedReader:
    """Reads every notice from when it is made, and takes none away from other readers."""

    def __init__(self, store: Store) -> None:
        self._redis = store.redis
        with faults():
            newest = self._redis.xrevrange(key("feed"), count=1)
        self._read_to: str = newest[0][0].decode() if newest else "0"

    def new_notices(self) -> Iterator[Notice]:
        with faults():
            while rows := self._redis.xrange(key("feed"), f"({self._read_to}", count=1000):
                for row in rows:
                    notice = Notice.read(*row)
                    self._read_to = notice.id
                    yield notice


class PendingReplies:
    """Celery requests that wait for a job. They are in its record, so they outlive a worker and expire with it."""

    def __init__(self, store: Store) -> None:
        self._redis = store.redis

    def add(self, job_id: str, task_id: str, request: str) -> bool:
        """False if the job is already final."""
        with faults():
            return bool(self._redis.eval(_ADD_REPLY, 1, key("job", job_id), f"reply:{task_id}", request))

    def answer_each(self, job_id: str, answer: Callable[[bytes], None]) -> None:
        """A request is removed only after `answer` has returned."""
        record = key("job", job_id)
        with faults():
            for field, request in self._redis.hscan_iter(record, match="reply:*"):
                answer(request)
                self._redis.hdel(record, field)


class WebhookMessage(NamedTuple):
    id: str
    body: str | None  # None once it has expired
    tries: int


def first_endpoint_id(store: Store, url_digest: str, proposed: str) -> str:
    """The id that the endpoint at a URL was first given, which names its outbox from then on."""
    pipeline = store.redis.pipeline().hsetnx(key("endpoints"), url_digest, proposed).hget(key("endpoints"), url_digest)
    with faults():
        return str(pipeline.execute()[1].decode())


class WebhookOutbox:
    """One endpoint's unsent messages, shared by all workers."""

    def __init__(self, store: Store, endpoint: str) -> None:
        self._store, self._redis, self._endpoint = store, store.redis, endpoint
        self._due, self._paused = key("webhooks", endpoint), key("paused", f"webhook-{endpoint}")
        self._postpone = self._redis.register_script(_POSTPONE)

    def take_notices(self, handle: Callable[[Notice], None]) -> None:
        """Each endpoint reads the feed as a group of its own, so that a slow one delays no other."""
        group = f"webhook-{self._endpoint}"
        with faults(), suppress(redis.ResponseError):  # the group exists
            since = (self._redis.time()[0] - LOOK_BACK) * 1000
            self._redis.xgroup_create(key("feed"), group, id=since, mkstream=True)
        take_notices(self._store, group, handle)

    def add(self, message_id: str, body: str, due: float) -> None:
        record = self._record(message_id)
        pipeline = self._redis.pipeline().hsetnx(record, "body", body).expire(record, WEBHOOK_TTL)
        pipeline.zadd(self._due, {message_id: due}, nx=True).expire(self._due, 2 * WEBHOOK_TTL)
        with faults():
            pipeline.execute()

    def take(self, hold: float) -> WebhookMessage | None:
        """The first message that is due. It is due again after `hold` seconds, in case its sender dies."""
        with faults():
            due = self._postpone([self._due, self._paused], [hold])
            if not due:
                return None
            body, tries = self._redis.hmget(self._record(due.decode()), "body", "tries")
        return WebhookMessage(due.decode(), None if body is None else body.decode(), int(tries or 0))

    def retry_later(self, message: WebhookMessage, delay: float) -> None:
        record = self._record(message.id)
        with faults():
            self._postpone([self._due], [delay, message.id])
            self._redis.pipeline().hset(record, "tries", message.tries + 1).expire(
                record, WEBHOOK_TTL, nx=True
            ).execute()

    def remove(self, message: WebhookMessage) -> None:
        with faults():
            self._redis.pipeline().zrem(self._due, message.id).delete(self._record(message.id)).execute()

    def pause(self, seconds: float) -> None:
        """Give out no message for that long. A longer pause stays."""
        wait = round(seconds * 1000)
        with faults():
            self._redis.pipeline().set(self._paused, "busy", px=wait, nx=True).pexpire(
                self._paused, wait, gt=True
            ).execute()

    def disable(self) -> None:
        """Give out no message ever again. Those that wait expire."""
        with faults():
            self._redis.set(self._paused, "gone")

    def is_disabled(self) -> bool:
        with faults():
            return bool(self._redis.get(self._paused) == b"gone")

    def _record(self, message_id: str) -> str:
        return key("webhook", self._endpoint, message_id)
