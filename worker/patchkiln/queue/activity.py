"""What each live worker is doing."""

from collections import Counter, defaultdict

from patchkiln.queue import registry
from patchkiln.queue.lists import Visible
from patchkiln.queue.outages import current_outages
from patchkiln.queue.store import Store, faults, key
from patchkiln.results import WorkerStatus


def worker_statuses(store: Store, visible: Visible) -> list[WorkerStatus]:
    """A job that is not visible is not named, though it still takes a slot."""
    jobs: defaultdict[str, list[str]] = defaultdict(list)
    busy: Counter[str] = Counter()
    with faults():
        held, tasks = store.redis.hvals(key("held")), store.redis.hvals(key("working"))
        pipeline = store.redis.pipeline(transaction=False)
        for job_id in held:
            pipeline.hmget(key("job", job_id.decode()), "worker", "lane", "repo", "quiet")
        for task_id in tasks:
            pipeline.hget(key("task", task_id.decode()), "worker")
        replies = pipeline.execute()
    for job_id, (worker, lane, repo, quiet) in zip(held, replies, strict=False):
        if worker:
            busy[worker.decode()] += lane == b"checks"
            if not quiet and (visible is None or visible(repo.decode())):
                jobs[worker.decode()].append(job_id.decode())
    busy.update(worker.decode() for worker in replies[len(held) :] if worker)
    down = {outage.scope: outage.service for outage in current_outages(store) if outage.service in ("engine", "disk")}
    return [
        WorkerStatus(
            name=worker.name,
            repos=worker.entries,
            slots=worker.slots,
            busy=busy[worker.name],
            jobs=sorted(jobs[worker.name]),
            draining=worker.stopping,
            waiting_for=down.get(worker.name),
        )
        for worker in registry.workers(store)
    ]
