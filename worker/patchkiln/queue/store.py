"""The connection to Redis, and the script that holds every transition."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from typing import Any, Literal

import redis
from redis.backoff import ExponentialWithJitterBackoff
from redis.retry import Retry

from patchkiln.errors import BadRequest, Fault
from patchkiln.queue.states import FORMAT, MAX_ATTEMPTS, TRANSITIONS
from patchkiln.text import encodable

PREFIX = "patchkiln:"
WAKE_TASK = "patchkiln.work"
# Only a job's final event has an id past this one, so a wait for the result sleeps through all the others.
FINAL_EVENT = "9" * 13
MAX_BLOCK = 5.0  # seconds that one blocking read may wait
CONNECTION: dict[str, Any] = {"socket_timeout": 30, "socket_connect_timeout": 3, "max_connections": 10_000}

# "checks" runs in a worker's slots; "short" needs no sandbox, and never waits behind it.
Lane = Literal["checks", "short"]
Record = dict[bytes, bytes]

# A call of WAKE_TASK in Celery's documented protocol. The script sends it, so a job and its wake-up are one write.
_WAKE_MESSAGE = {
    "body": "[[], {}, {}]",
    "content-type": "application/json",
    "content-encoding": "utf-8",
    "headers": {"lang": "py", "task": WAKE_TASK, "id": "wake-<id>"},
    "properties": {"delivery_tag": "wake-<id>", "delivery_info": {"exchange": "", "routing_key": ""}},
}
_PARTS = ("record", "ready", "line", "endings", "callers", "workers")


def key(*parts: str) -> str:
    return PREFIX + encodable(":".join(parts))


@contextmanager
def faults() -> Iterator[None]:
    try:
        yield
    except redis.RedisError as error:
        raise Fault(f"Redis failed: {error}") from error


class Store:
    """Safe across threads. Every command is repeatable, so one whose connection broke is sent again."""

    def __init__(self, url: str, retries: int = 8) -> None:
        self.url = url
        retry = Retry(ExponentialWithJitterBackoff(base=0.02, cap=1), retries)
        try:
            self.redis: Any = redis.Redis.from_url(url, retry=retry, **CONNECTION)
        except ValueError as error:
            raise BadRequest(f"the Redis URL is not valid: {error}") from None
        self._script = self.redis.register_script(_source())

    def call(self, operation: str, *blobs: str | bytes, **arguments: object) -> tuple[dict[str, Any], Record]:
        """Run one operation atomically. Gives its reply and, for a claim, the job's record."""
        given = json.dumps({name: value for name, value in arguments.items() if value is not None})
        with faults():
            reply, *rest = self._script(args=[operation, given, *blobs])
        flat = rest[0] if rest else []
        return json.loads(reply), dict(zip(flat[::2], flat[1::2], strict=True))

    def close(self) -> None:
        self.redis.close()


def _source() -> str:
    constants = (
        f"local PREFIX, FORMAT, MAX_ATTEMPTS = '{PREFIX}', {FORMAT}, {MAX_ATTEMPTS}\n"
        f"local FINAL_EVENT = '{FINAL_EVENT}'\n"
        f"local TRANSITIONS = cjson.decode([==[{json.dumps(TRANSITIONS)}]==])\n"
        f"local WAKE_MESSAGE = [==[{json.dumps(_WAKE_MESSAGE)}]==]\n"
    )
    return constants + "".join((files(__package__) / "lua" / f"{part}.lua").read_text() for part in _PARTS)
