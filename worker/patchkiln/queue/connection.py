"""How a Redis URL is read. The store, the async client and Celery all take their options from here."""

from pathlib import Path
from typing import Any

import redis
from redis.connection import parse_url

from patchkiln.errors import BadRequest

SOCKET_TIMEOUT = 30  # seconds, and longer than any blocking read
# A URL is often shared with another program. These options shape that program's replies and pool, and would break ours.
_NOT_OURS = ("decode_responses", "encoding", "encoding_errors", "legacy_responses", "max_connections", "timeout")
_FILES = ("ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile")


def connection_options(url: str) -> dict[str, Any]:
    """The arguments of a `redis.ConnectionPool`. A `rediss://` URL checks the certificate, unless it says otherwise."""
    try:
        given: dict[str, Any] = parse_url(url)  # type: ignore[no-untyped-call]
    except ValueError as error:
        # A password with `/`, `?`, `#` or `[` is read as the host or the port, and urllib's message would quote it.
        is_from_redis = str(error).startswith(("Redis URL", "Invalid value for"))
        cause = error if is_from_redis else "its host or port cannot be read, or its password is not URL-encoded"
        raise _invalid(cause) from None
    options = {"connection_class": redis.Connection, "socket_connect_timeout": 3}
    options |= {name: value for name, value in given.items() if name not in _NOT_OURS}
    options["socket_timeout"] = max(given.get("socket_timeout", 0), SOCKET_TIMEOUT)
    if options.get("protocol") == 3:
        del options["protocol"]  # it is the default, but naming it also changes the shape of replies
    if options["connection_class"] is redis.SSLConnection:
        # Celery's manual spells the value as CERT_REQUIRED, and redis-py as required.
        options["ssl_cert_reqs"] = given.get("ssl_cert_reqs", "required").removeprefix("CERT_").lower()
    elif tls := [name for name in given if name.startswith("ssl_")]:
        raise _invalid(f"{tls[0]} needs a rediss:// URL")
    for name in _FILES:
        if name in given and not Path(given[name]).exists():
            raise _invalid(f"{name} names {given[name]}, which does not exist")
    return _checked(options)


def connect(url: str, **more: Any) -> redis.Redis:
    return redis.Redis.from_pool(redis.ConnectionPool(max_connections=10_000, **connection_options(url), **more))


def connect_async(url: str) -> "redis.asyncio.Redis":
    options = connection_options(url)
    options["connection_class"] = getattr(redis.asyncio, options["connection_class"].__name__)
    return redis.asyncio.Redis.from_pool(redis.asyncio.ConnectionPool(max_connections=10_000, **_checked(options)))


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    """A pool takes any option, and would fail only at its first command. Making a connection opens no socket."""
    arguments = dict(options)
    try:
        arguments.pop("connection_class")(**arguments)
    except (TypeError, redis.RedisError) as error:
        raise _invalid(str(error).rpartition("() got an ")[2].replace("keyword argument", "option")) from None
    return options


def _invalid(cause: object) -> BadRequest:
    return BadRequest(f"the Redis URL is not valid: {cause}")
