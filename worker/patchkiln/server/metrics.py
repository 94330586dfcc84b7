"""Prometheus metrics. Outcomes and times come from the queue's feed, so they cover every worker."""

import threading
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from patchkiln.errors import NotAllowed
from patchkiln.queue import registry
from patchkiln.queue.feed import FeedReader, Notice
from patchkiln.queue.store import Store
from patchkiln.queue.tokens import Grant
from patchkiln.results import OPEN

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600)


class _Gauges(Collector):
    def __init__(self, store: Store) -> None:
        self._store = store

    def collect(self) -> Iterator[Metric]:
        depth = GaugeMetricFamily("patchkiln_queue_depth", "Open jobs.", labels=["status"])
        age = GaugeMetricFamily("patchkiln_queue_oldest_age_seconds", "Age of the oldest open job.", labels=["status"])
        for status, backlog in registry.backlog(self._store).items():
            depth.add_metric([status], backlog.jobs)
            age.add_metric([status], backlog.oldest_age)
        yield from (depth, age)
        workers = registry.workers(self._store)
        yield GaugeMetricFamily("patchkiln_workers", "Live workers.", len(workers))
        yield GaugeMetricFamily("patchkiln_worker_slots", "Their slots.", sum(worker.slots for worker in workers))


class Metrics:
    """Counts from when it is made. Safe across threads."""

    def __init__(self, store: Store) -> None:
        self._store, self._lock, self._registry = store, threading.Lock(), CollectorRegistry()
        self._entries: set[str] = set()
        self._registry.register(_Gauges(store))
        self._outcomes = Counter(
            "patchkiln_jobs", "Jobs that ended.", ["repo", "status", "reason"], registry=self._registry
        )
        self._sandboxes = Counter(
            "patchkiln_sandboxes", "Jobs by whether their sandbox was started ahead.", ["warm"], registry=self._registry
        )
        self._stages = Histogram(
            "patchkiln_stage_seconds", "A job's time in a stage.", ["stage"], buckets=_BUCKETS, registry=self._registry
        )
        for warm in ("true", "false"):
            self._sandboxes.labels(warm)
        self._feed = FeedReader(store)

    def scrape(self, grant: Grant) -> bytes:
        grant.need("read")
        with self._lock:
            for notice in self._feed.new_notices():
                self._count(notice)
            self._entries.update(registry.entries(self._store))
            if not all(map(grant.covers_entry, self._entries)):
                raise NotAllowed(f"metrics are about every repository, and the token {grant.name} is not for all")
        return generate_latest(self._registry)

    def _count(self, notice: Notice) -> None:
        figures = notice.figures
        if notice.status in OPEN:
            return
        self._entries.add(notice.entry)
        # The label is the entry, because a pattern can match any number of repositories and labels must stay few.
        self._outcomes.labels(notice.entry, notice.status, figures.get("reason") or "").inc()
        if figures.get("warm") is not None:
            self._sandboxes.labels(str(figures["warm"]).lower()).inc()
        for stage, milliseconds in figures.get("timings", {}).items():
            self._stages.labels(stage).observe(milliseconds / 1000)
