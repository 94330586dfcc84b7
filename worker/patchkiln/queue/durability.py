"""Whether Redis keeps what it has acknowledged. It holds the only copy of open jobs, results, drafts and tokens."""

from contextlib import suppress

import redis

from patchkiln.queue.store import Store, faults

# Setting -> the value that is needed, and what happens without it.
NEEDS = {
    "appendonly": ("yes", "a crash of Redis loses accepted jobs"),
    "appendfsync": ("always", "a power cut loses the last second's jobs"),
    "maxmemory-policy": ("noeviction", "a full Redis drops jobs' records"),
}


def reported(store: Store) -> dict[str, str]:
    """What INFO tells of `appendonly`, `maxmemory-policy` and `version`. A hosted Redis may tell some or none."""
    info = {}
    with faults(), suppress(redis.ResponseError):
        info = store.redis.info()
    if info.get("loading"):
        info.pop("aof_enabled", None)  # it is 0 while the append-only file is being read
    found = {
        "version": info.get("redis_version"),
        "appendonly": {0: "no", 1: "yes"}.get(info.get("aof_enabled", -1)),
        "maxmemory-policy": info.get("maxmemory_policy"),
    }
    return {name: str(value) for name, value in found.items() if value}


def configured(store: Store) -> dict[str, str]:
    """The same, with what only CONFIG tells. Most hosted servers refuse that command."""
    with faults(), suppress(redis.ResponseError):
        return {**store.redis.config_get(*NEEDS), **reported(store)}
    return reported(store)


def advice(name: str, value: str) -> str:
    needed, risk = NEEDS[name]
    return f"is {value}; set `{name} {needed}`, or {risk}"


def refusal(store: Store) -> str | None:
    """Why no job should be accepted on this Redis. A setting that it does not report is not held against it."""
    wrong = [
        f"Redis's {name} {advice(name, value)}."
        for name, value in reported(store).items()
        if name in NEEDS and value != NEEDS[name][0]
    ]
    waiver = "If this Redis is durable in another way, put `redis_durable = true` in the operator's file."
    return " ".join([*wrong, waiver]) if wrong else None
