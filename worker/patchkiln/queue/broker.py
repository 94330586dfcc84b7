"""Celery on the operator's Redis, and on nothing else.

Left to itself, Celery prefers the `CELERY_*` variables to its arguments, although on a shared host they belong to
another app. It also reads a URL in its own way: it accepts any certificate, and fails on most of redis-py's options.
So the broker and the result backend get their connections' options from connection.py.
"""

from typing import Any

from celery import Celery
from celery.backends.redis import RedisBackend
from celery.loaders.app import AppLoader
from kombu.transport import redis as kombu_redis

from patchkiln.queue.connection import connection_options


class Channel(kombu_redis.Channel):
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
