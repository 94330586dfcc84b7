"""The process beside a worker's pool, for all that must not wait for a free slot.

It runs drafts' short steps and the jobs that join checks started ahead, delivers to forges, reaps expired leases,
probes outages, publishes the worker, serves the Celery task, sends webhooks, and cleans up. It is not a thread of the
worker, because the worker forks.
"""

import gc
import sys
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial, update_wrapper
from pathlib import Path
from typing import TYPE_CHECKING

import structlog

from patchkiln.errors import PatchkilnError
from patchkiln.git.janitor import sweep_repositories
from patchkiln.logs import configure_logging
from patchkiln.queue import durability
from patchkiln.queue.celery_tasks import SUBMIT_LISTS, TaskInbox
from patchkiln.queue.feed import FeedReader, Notice, PendingReplies, take_notices
from patchkiln.queue.lease import Lease, wait_for_job
from patchkiln.queue.registry import Terms, WorkerInfo, publish, reap, rehome, worker_name
from patchkiln.queue.store import Lane, RedisFull
from patchkiln.queue.transport import RedisTransport
from patchkiln.results import OPEN
from patchkiln.worker.expiry import expire_branches
from patchkiln.worker.memory import FULL_EVERY, Collector
from patchkiln.worker.probes import Probes
from patchkiln.worker.receipts import pack_receipts, resume_landed_approvals
from patchkiln.worker.runner import JobRunner
from patchkiln.worker.settings import Settings
from patchkiln.worker.webhooks import Webhooks
from patchkiln.workspace.backends import make_backend
from patchkiln_sandbox.api import Backend, SandboxError

if TYPE_CHECKING:
    from patchkiln.worker.celery_task import SubmitTask

SHORT_THREADS = 4
DELIVERIES_PER_ENTRY = 4  # at once, so that a forge that hangs delays no other
RECOUNT_EVERY = 0.1  # seconds, while an entry has that many
REAP_EVERY = 1.0
SWEEP_LEASES = 3  # the janitor runs once in this many leases
STOP_WAIT = 10.0

log = structlog.get_logger()


class Maintenance:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._start = settings, settings.current()
        self._runner = JobRunner(settings, self._start)
        self._store = self._runner.store
        self._transport = RedisTransport(self._start.redis_url)
        self._stopping, self._stop = threading.Event(), self._runner.stop
        self._jobs: dict[threading.Thread, tuple[Lane, str]] = {}  # with each one's entry
        self._jobs_lock = threading.Lock()
        self._refusal: str | None = None
        self._busy = threading.Semaphore(SHORT_THREADS)

    def run(self) -> None:
        """Serve until standard input ends, which happens when the worker ends, even if it is killed.

        A byte on standard input says that the worker has begun to stop.
        """
        sweep_every = SWEEP_LEASES * self._start.lease
        # Each duty gets a thread, which repeats it with this pause.
        duties: list[tuple[Callable[[], None], float]] = [
            (self._reap, REAP_EVERY),
            (Probes(self._settings, self._start, self._store).start_due_probes, REAP_EVERY),
            (Webhooks(self._settings).start_threads, REAP_EVERY),
            *[(update_wrapper(partial(self._take_task, name), self._take_task), 0) for name in SUBMIT_LISTS],
            (self._send_replies, 0),
            (self._start_joined_job, 0),
            (self._start_delivery, 0),
            (self._sweep_sandboxes, sweep_every),
            (self._sweep_repositories, sweep_every),
            (self._expire_branches, sweep_every),
            (self._pack_receipts, sweep_every),
            (self._resume_landed_approvals, self._start.lease),
            (Collector().collect, FULL_EVERY),
            *[(self._answer_short_step, 0)] * SHORT_THREADS,
        ]
        for duty in duties:
            threading.Thread(target=self._repeat, args=duty, daemon=True).start()
        sys.stdin.buffer.read(1)
        self._stopping.set()
        sys.stdin.buffer.read()
        self._stop.set()
        for thread in self._running_jobs():
            thread.join(STOP_WAIT)
        for _ in range(SHORT_THREADS):
            self._busy.acquire(timeout=STOP_WAIT)
        self._runner.close()
        with suppress(PatchkilnError, SandboxError, OSError):
            self._sweep_sandboxes()  # a slot that died has left its containers, and no later worker may come

    def _repeat(self, duty: Callable[[], None], pause: float) -> None:
        while not self._stop.is_set():
            try:
                duty()
            except RedisFull:  # its probe has logged that
                self._stop.wait(REAP_EVERY)
            except (PatchkilnError, SandboxError, OSError) as error:
                log.warning("duty failed", duty=duty.__name__, error=str(error))
                self._stop.wait(REAP_EVERY)
            except Exception:
                log.exception("duty crashed", duty=duty.__name__)
                self._stop.wait(REAP_EVERY)
            self._stop.wait(pause)

    def _reap(self) -> None:
        config = self._settings.current()
        slots, stopping = self._start.concurrency, self._stopping.is_set()
        worker = WorkerInfo(name=worker_name(), slots=slots, entries=list(config.repos), stopping=stopping)
        terms = Terms(
            max_queued=config.max_queued,
            patience=round(config.queue_timeout * 1000),
            ttl=round(config.result_ttl * 1000),
            approval_ttl=round(config.approval_ttl * 1000),
            # Asked each time, since Redis may have come back from a restart with other settings.
            refusal=None if config.redis_durable else durability.refusal(self._store),
        )
        if terms.refusal and terms.refusal != self._refusal:
            log.error("refusing new jobs", error=terms.refusal)
        self._refusal = terms.refusal
        reap(self._store)
        publish(self._store, worker, terms)
        rehome(self._store)

    def _answer_short_step(self) -> None:
        if wait_for_job(self._store, "short", self._settings.current().repos, REAP_EVERY):
            with self._busy:
                self._runner.run_one("short")

    def _start_joined_job(self) -> None:
        entries = list(self._settings.current().repos)
        if self._stopping.is_set():
            self._stop.wait()
        elif wait_for_job(self._store, "joined", entries, REAP_EVERY) and not self._stopping.is_set():
            self._start_job("joined", entries)

    def _start_delivery(self) -> None:
        busy, served = Counter(self._running_jobs().values()), self._settings.current().repos
        entries = [entry for entry in served if busy["deliver", entry] < DELIVERIES_PER_ENTRY]
        if wait_for_job(self._store, "deliver", entries, REAP_EVERY if len(entries) == len(served) else RECOUNT_EVERY):
            self._start_job("deliver", entries)

    def _start_job(self, lane: Lane, entries: list[str]) -> None:
        """It gets a thread of its own, since it may wait for as long as the checks or the forge take."""
        config = self._settings.current()
        if lease := Lease.claim(self._store, lane, entries, config.lease):
            thread = threading.Thread(target=self._runner.run_job, args=(lease, config), daemon=True)
            with self._jobs_lock:
                thread.start()
                self._jobs[thread] = lane, lease.entry

    def _running_jobs(self) -> dict[threading.Thread, tuple[Lane, str]]:
        with self._jobs_lock:
            self._jobs = {thread: job for thread, job in self._jobs.items() if thread.is_alive()}
            return dict(self._jobs)

    def _take_task(self, submit_list: str) -> None:
        config = self._settings.current()
        if message := TaskInbox(self._store).take(submit_list, config.lease):
            self._celery_task.start(message, config)

    def _send_replies(self) -> None:
        take_notices(self._transport.store, "replies", self._reply_to)

    def _reply_to(self, notice: Notice) -> None:
        def answer(request: bytes) -> None:
            self._celery_task.reply(request, self._transport.look(notice.job_id).model_dump(mode="json"))

        if notice.status not in OPEN:
            PendingReplies(self._transport.store).answer_each(notice.job_id, answer)

    def _sweep_sandboxes(self) -> None:
        self._backend.sweep(self._settings.current().cache_size // 2)

    def _sweep_repositories(self) -> None:
        sweep_repositories(self._start.data_dir, self._settings.current().cache_size // 2)

    def _expire_branches(self) -> None:
        expire_branches(self._settings.current(), self._transport, self._start.data_dir)

    def _pack_receipts(self) -> None:
        pack_receipts(self._settings.current(), self._feed, self._start.data_dir)

    def _resume_landed_approvals(self) -> None:
        resume_landed_approvals(self._settings.current(), self._transport, self._start.data_dir)

    @cached_property
    def _feed(self) -> FeedReader:
        return FeedReader(self._store)

    @cached_property
    def _celery_task(self) -> "SubmitTask":
        """Celery is loaded only for the first task, so that an idle worker stays small."""
        from patchkiln.worker.celery_task import SubmitTask

        return SubmitTask(self._start, self._store)

    @cached_property
    def _backend(self) -> Backend:
        return make_backend(self._start.sandbox, self._start.data_dir)


if __name__ == "__main__":
    configure_logging()
    gc.freeze()  # the collector then skips what is loaded by now
    Maintenance(Settings(Path(sys.argv[1]))).run()
