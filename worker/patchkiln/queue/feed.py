"""The feed of final results and approval requests, for whatever must hear of them."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import redis

from patchkiln.queue.store import MAX_BLOCK, Store, faults, key

ABANDONED_AFTER = 10_000  # milliseconds after which another reader takes over a notice


class Notice(NamedTuple):
    id: str
    job_id: str
    repo: str
    entry: str
    status: str
    figures: dict[str, Any]  # `reason`, `warm` and `timings`, when a worker wrote the result

    @classmethod
    def read(cls, notice_id: bytes, fields: dict[bytes, bytes]) -> "Notice":
        texts = (fields[name].decode() for name in (b"job", b"repo", b"entry", b"status"))
        return cls._make([notice_id.decode(), *texts, json.loads(fields[b"figures"])])


def take_notices(store: Store, group: str, handle: Callable[[Notice], None]) -> None:
    """Wait for notices, and handle them. Each reaches one reader of the group, at least once."""
    feed = key("feed")
    with faults():
        try:
            rows = [row for _, new in _read_new(store, feed, group) for row in new]
        except redis.ResponseError:  # the group is new, or Redis lost its data
            with suppress(redis.ResponseError):
                store.redis.xgroup_create(feed, group, id="0", mkstream=True)
            return
        rows += store.redis.xautoclaim(feed, group, "reader", ABANDONED_AFTER)[1]
        for row in rows:
            handle(Notice.read(*row))
        if rows:
            store.redis.xack(feed, group, *(row[0] for row in rows))


def _read_new(store: Store, feed: str, group: str) -> Any:
    return store.redis.xreadgroup(group, "reader", {feed: ">"}, count=100, block=int(MAX_BLOCK * 1000))
