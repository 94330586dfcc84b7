"""The outages that jobs wait for. Their rules are in lua/outages.lua."""

from patchkiln.errors import Service
from patchkiln.queue.store import RedisFull, Store, faults, key
from patchkiln.results import Model


class Outage(Model):
    service: Service
    scope: str  # a repository's name or, for an engine or a disk, a worker's
    detail: str


def current_outages(store: Store) -> list[Outage]:
    with faults():
        return list(map(Outage.model_validate_json, store.redis.hvals(key("outages"))))


def end_outage(store: Store, outage: Outage) -> None:
    store.call("end_outage", service=outage.service, scope=outage.scope)


def probe_redis(store: Store) -> RedisFull | None:
    """Record whether Redis is full, for the jobs that wait to say so."""
    try:
        store.call("note_room")
    except RedisFull as full:
        store.call("note_outage", service="redis", scope="", detail=str(full))
        return full
    return None
