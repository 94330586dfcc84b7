"""The workers that are alive, the entries of the operator's file that they serve, and the upkeep of their queues."""

import os
import socket
from typing import Any, get_args

from patchkiln.config.operator import match_entry
from patchkiln.queue.lists import open_jobs
from patchkiln.queue.store import WORKER_SILENCE, Lane, Store, faults, key
from patchkiln.results import Model

REHOME_BATCH = 200


class Terms(Model):
    """How an entry's jobs are queued and kept. Times are in milliseconds."""

    max_queued: int
    patience: int  # how long a job may wait for a worker, or for an outage to end
    ttl: int  # how long its result is kept
    approval_ttl: int
    refusal: str | None = None  # why no new job is accepted


class WorkerInfo(Model):
    name: str
    slots: int
    entries: list[str]
    stopping: bool = False  # it finishes its jobs, and takes no more
    seen: float = 0


class Backlog(Model):
    jobs: int
    oldest_age: float  # seconds


def worker_name() -> str:
    """The name of the worker whose slot or maintenance process this is."""
    return f"{socket.gethostname()}:{os.getppid()}"


def publish(store: Store, worker: WorkerInfo, terms: Terms) -> None:
    """Say that the worker is alive, and forget the workers and entries that have fallen silent."""
    described = worker.model_dump_json(exclude={"seen"})
    store.call("publish", described, terms.model_dump_json(), name=worker.name, entries=worker.entries)


def entries(store: Store) -> list[str]:
    with faults():
        return [entry.decode() for entry in store.redis.hkeys(key("entries"))]


def reap(store: Store) -> None:
    """Act on the leases, backoffs and deadlines that have run out, and send any wake-up that was lost."""
    store.call("reap")


def rehome(store: Store) -> None:
    """Move the jobs of an entry that is gone to the one that a new job for their repository would get."""
    served = entries(store)
    with faults():
        for lane in get_args(Lane):
            waiting = {entry.decode() for entry in store.redis.zrange(key("turns", lane), 0, -1)}
            for gone in waiting.difference(served):
                # A random sample, so that jobs that match no entry cannot fill every batch.
                for job_id in map(bytes.decode, store.redis.zrandmember(key("ready", lane, gone), REHOME_BATCH)):
                    repo = store.redis.hget(key("job", job_id), "repo")
                    entry = repo and match_entry(repo.decode(), served)
                    if entry:
                        store.call("rehome", id=job_id, entry=entry)


def workers(store: Store) -> list[WorkerInfo]:
    with faults():
        known = map(WorkerInfo.model_validate_json, store.redis.hvals(key("workers")))
        since = _now(store) - WORKER_SILENCE
    return sorted((worker for worker in known if worker.seen >= since), key=lambda worker: worker.name)


def backlog(store: Store) -> dict[str, Backlog]:
    """The open jobs by status."""
    with faults():
        now = _now(store)
    return {
        status: Backlog(jobs=jobs, oldest_age=now - (oldest or now))
        for status, (jobs, oldest) in open_jobs(store).items()
    }


def _now(store: Store) -> float:
    """Redis's clock, since those of the workers' hosts may differ."""
    time: Any = store.redis.time()
    return float(time[0] + time[1] / 1e6)
