"""Celery on the operator's Redis, and on nothing else.

Left to itself, Celery prefers the `CELERY_*` variables to its arguments, although on a shared host they belong to
another app. It also reads a URL in its own way: it accepts any certificate, and fails on most of redis-py's options.
So the broker and the result backend get their connections' options from connection.py.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from math import ceil
from typing import Any, cast

from celery import Celery
from celery.backends.redis import RedisBackend
from celery.loaders.app import AppLoader
from kombu.transport import redis as kombu_redis
from kombu.utils.json import dumps

from patchkiln.queue.connection import connection_options
from patchkiln.queue.store import key

# Push the message ARGV[2], which is number ARGV[1] of its reply, unless that many have been pushed.
_PUT_ONCE = """
if tonumber(redis.call('GET', KEYS[1]) or 0) >= tonumber(ARGV[1]) then return end
redis.call('LPUSH', KEYS[2], ARGV[2])
redis.call('SET', KEYS[1], ARGV[1], 'EX', ARGV[3])
"""


@dataclass
class _Reply:
    key: str
    ttl: int
    sent: int = 0


_REPLY: ContextVar[_Reply] = ContextVar("celery_reply")


@contextmanager
def sending_once(name: str, ttl: float) -> Iterator[None]:
    """If a block with this name ran before, on any worker, the tasks that it got to send are not sent again."""
    token = _REPLY.set(_Reply(key("sent", name), ceil(ttl)))
    try:
        yield
    finally:
        _REPLY.reset(token)


class Channel(kombu_redis.Channel):
    def _put(self, queue: str, message: dict[str, Any], **kwargs: Any) -> None:
        reply, base = _REPLY.get(None), cast(Any, self)
        if reply is None:  # a worker that stops puts back a message that it has not begun
            super()._put(queue, message, **kwargs)
            return
        name = base._q_for_pri(queue, base._get_message_priority(message, reverse=False))
        with base.conn_or_acquire() as client:
            client.eval(_PUT_ONCE, 2, reply.key, name, reply.sent + 1, dumps(message), reply.ttl)
        reply.sent += 1

    def _connparams(self, asynchronous: bool = False) -> dict[str, Any]:
        options = dict(self.connection.client.transport_options["redis"])  # type: ignore[union-attr, index]
        self.connection_class = options.pop("connection_class")
        # kombu wraps the class, so that its event loop hears of a closed connection.
        own = super()._connparams(asynchronous)  # type: ignore[misc]
        return {name: own[name] for name in ("connection_class", "db", "health_check_interval")} | options


class Transport(kombu_redis.Transport):
    Channel = Channel


class _Backend(RedisBackend):
    def _params_from_url(self, url: str, defaults: dict[str, Any]) -> dict[str, Any]:
        return connection_options(url)

    def on_task_call(self, producer: Any, task_id: str) -> None:
        """Celery would subscribe to the result of each task that is sent, and a worker reads none."""


class _Loader(AppLoader):
    def read_configuration(self, env: str = "") -> dict[str, Any]:
        return {}  # and not the module that $CELERY_CONFIG_MODULE names


class CeleryOnRedis(Celery):
    """An app with that Redis as both its broker and its result backend."""

    def __init__(self, name: str, url: str) -> None:
        super().__init__(name, loader=_Loader, fixups=[])
        self._url, self._options = url, connection_options(url)
        self.conf.update(broker_transport=f"{__name__}:Transport")

    def _connection(self, url: str, *args: Any, **kwargs: Any) -> Any:
        # The address serves only for Celery's log lines.
        host = self._options.get("path") or self._options.get("host")
        kwargs["port"] = self._options.get("port")
        kwargs["transport_options"] = {**(kwargs.get("transport_options") or {}), "redis": self._options}
        return super()._connection(host, *args, **kwargs)  # type: ignore[misc]

    def _get_backend(self) -> RedisBackend:
        return _Backend(app=self, url=self._url)
