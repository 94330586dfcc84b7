"""A worker's side of the queue: its hold on one job, and the pipeline's JobStore and MergeQueue on top of that.

Every write goes through the Lease, which sends the attempt's token with it. The script refuses a token that is no
longer the job's, so a worker that was presumed dead can write nothing.
"""

import json
import math
import secrets
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Self

from patchkiln.errors import Fault, Unavailable
from patchkiln.git.commit import Candidate
from patchkiln.git.stored import StoredCandidate
from patchkiln.git.waits import RemoteWaits
from patchkiln.interrupt import Interrupt
from patchkiln.jobs import steps
from patchkiln.jobs.job import DraftState, JobOutcome, rejected, to_result
from patchkiln.pipeline.state import Place, Released
from patchkiln.queue.events import HEARTBEAT, EventBuffer
from patchkiln.queue.idle_tasks import RedisShards
from patchkiln.queue.records import RedisRunCache, read_candidate, read_job, read_stored_result
from patchkiln.queue.registry import worker_name
from patchkiln.queue.store import Lane, Record, Store, faults, key
from patchkiln.queue.throttle import RedisThrottle
from patchkiln.results import Event, JobResult
from patchkiln.text import encodable
from patchkiln.tree import Tree
from patchkiln.workspace.request import RUN_CACHE_TTL

CHECK_AHEAD_AFTER = 0.25  # seconds without a further edit, since some callers send a model's turn as several
LONG_WAIT = 1.0  # seconds from which a wait for the remote is reported


def wait_for_job(store: Store, lane: Lane, entries: Iterable[str], seconds: float) -> bool:
    """Whether a wake-up came for the lane. Those of the "checks" lane arrive through Celery."""
    queues = [key("wake", lane, entry) for entry in entries]
    with faults():
        # BRPOP needs a key, so with no entries it waits on one that is never written.
        return bool(store.redis.brpop(queues or key("wake", lane), timeout=seconds))


class Lease:
    """One attempt's hold on a job, which a heartbeat keeps alive.

    The script's replies say where the job stands in its merge queue. `place` and `epoch` are those of the last
    transition, and the heartbeat sets `interrupt` when it finds that the work under way no longer counts.
    """

    @classmethod
    def claim(cls, store: Store, lane: Lane, entries: Sequence[str], seconds: float) -> Self | None:
        """Take the job whose turn it is, if there is one. Raises Unavailable if this worker can take none now."""
        fence = {"token": secrets.token_hex(12), "lease": int(seconds * 1000)}
        reply, record = store.call("claim", lane=lane, entries=entries, worker=worker_name(), **fence)
        if outage := reply.get("outage"):
            raise Unavailable(outage["detail"], service=outage["service"])
        return cls(store, fence | {"id": reply["id"]}, entries, reply, record) if record else None

    def __init__(
        self, store: Store, fence: dict[str, Any], entries: Sequence[str], reply: dict[str, Any], record: Record
    ) -> None:
        self.job = read_job(fence["id"], record)
        self.job.overdue, self.job.in_doubt = reply["overdue"], reply["in_doubt"]
        self.job.redis_started_at = reply["started"] / 1000
        self.job.progress.timings.setdefault("queue", max(0, reply["now"] - self.job.submitted_at * 1000))
        self.store, self.token, self.entry = store, str(fence["token"]), record[b"entry"].decode()
        self.joined = record.get(b"joined", b"").decode()  # the task that checks the job's draft ahead, if any
        self.events = EventBuffer()
        self._fence, self._entries = fence, entries
        self._remote = RemoteWaits(Interrupt())
        self._lock = threading.RLock()  # one call at a time, so that events stay in order
        self._move_to(reply["place"], has_offered=False)

    @contextmanager
    def heartbeat(self) -> Iterator[None]:
        """Keep the lease for as long as this process lives and runs the block.

        If it is lost, the block's waits for git remotes end too. The script may take it from a job that waits too long.
        """
        done = threading.Event()
        threading.Thread(target=self._beat, args=[done], name="lease", daemon=True).start()
        try:
            with self._remote.watching():
                yield
        finally:
            done.set()

    def transition(self, operation: str, *blobs: str | bytes, **arguments: object) -> dict[str, Any]:
        """Run an operation of lua/workers.lua. Raises Released if this attempt does not hold the job afterwards."""
        with self._lock:
            reply = self._call(operation, *blobs, **arguments)
            if reply.get("error") == "released":
                raise Released
            if place := reply.get("place"):
                self._move_to(place, has_offered=operation == "offer" and place["epoch"] == self.epoch)
            return reply

    def release(self, fault: Fault | None = None) -> None:
        """Hand the job back, with the progress that was last saved. A fault is an attempt, unless it is an outage."""
        kind: dict[str, object] = {"lasting": fault and fault.lasting}
        if isinstance(fault, Unavailable):
            kind = {"service": fault.service, "retry_after": math.ceil(fault.retry_after * 1000)}
        self._call("release", fault=fault and encodable(str(fault)), **kind)

    def _call(self, operation: str, *blobs: str | bytes, **arguments: object) -> dict[str, Any]:
        with self._lock:
            events = [(event.type, json.dumps(event.data)) for event in self.events.take()]
            return self.store.call(operation, *blobs, events=events, **self._fence, **arguments)[0]

    def _move_to(self, place: dict[str, Any], has_offered: bool) -> None:
        self.epoch: int = place["epoch"]
        self.place = Place(place["first"], place.get("parent"))
        self.interrupt = Interrupt()
        # Only work that follows an offer depends on the jobs ahead, so only that is interrupted when they change.
        self._has_offered = has_offered

    def _beat(self, done: threading.Event) -> None:
        while not done.wait(HEARTBEAT):
            # The work goes on while Redis is unreachable. The token decides afterwards whether it counts.
            with suppress(Fault), self._lock:
                waited = self._remote.seconds
                slow = {"waited": int(waited * 1000), "entries": self._entries} if waited > LONG_WAIT else {}
                reply = self._call("beat", **slow)
                if "error" in reply or (self._has_offered and reply["place"]["epoch"] != self.epoch):
                    self.interrupt.set()
                if "error" in reply:
                    self._remote.interrupt.set()


class RedisJobStore:
    """The pipeline's JobStore. Progress, candidates and cached runs are written together with a transition."""

    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        self.runs, self.throttle = RedisRunCache(lease.store), RedisThrottle(lease.store)
        self._unsaved: dict[str, StoredCandidate] = {}
        self.other_slots = RedisShards(lease.store, lease.token, lease.job.request.repo, lease.entry, self._unsaved)

    def emit(self, event: Event) -> None:
        self.lease.events.add(event)

    def add_candidate(self, commit: str, candidate: Candidate, parent: Tree) -> None:
        self._unsaved[commit] = StoredCandidate.pack(candidate, parent)

    def candidate(self, commit: str) -> StoredCandidate | None:
        return read_candidate(self.lease.store, self.lease.job.request.repo, commit)

    def result_of(self, job_id: str) -> JobResult:
        return read_stored_result(self.lease.store, job_id)

    def save_progress(self) -> None:
        self.save("beat")

    def begin_landing(self) -> None:
        self.save("land")

    def missed_landing(self) -> None:
        self.save("miss")

    def begin_delivery(self, timeout: float) -> None:
        job = self.lease.job
        assert job.progress.delivery
        outcome = job.progress.delivery.outcome
        self.save(
            "deliver",
            status=outcome.status,
            landed=outcome.commit,
            branch=job.branch,
            draft=outcome.draft and _stored_draft(outcome.draft),
            timeout=round(timeout * 1000),
        )

    def move_to_slot(self) -> None:
        """Queue a job that was to take its answers from a run made ahead. This does not count as an attempt."""
        with suppress(Released):
            self.save("release")

    def save(self, operation: str, outcome: str = "", /, **arguments: object) -> dict[str, Any]:
        job, step = self.lease.job, self.lease.job.request.step
        draft_ttl = job.draft.ttl if job.draft else 0
        if isinstance(step, steps.Open):
            draft_ttl = step.ttl
        reply = self.lease.transition(
            operation,
            job.progress.model_dump_json(),
            outcome,
            *(candidate.to_bytes() for candidate in self._unsaved.values()),
            *self.runs.unsaved.values(),
            candidates=list(self._unsaved),
            runs=list(self.runs.unsaved),
            run_ttl=RUN_CACHE_TTL,
            keep=int(draft_ttl * 1000),  # a draft's candidates must outlive it
            **arguments,
        )
        self._unsaved.clear()
        self.runs.unsaved.clear()
        return reply


class RedisMergeQueue:
    """The pipeline's MergeQueue. Its rules are in lua/merge_queue.lua."""

    def __init__(self, job_store: RedisJobStore) -> None:
        self._job_store, self._lease = job_store, job_store.lease

    @property
    def place(self) -> Place:
        return self._lease.place

    @property
    def interrupt(self) -> Interrupt:
        return self._lease.interrupt

    def offer(self, parent: str, candidate: str) -> bool:
        epoch = self._lease.epoch
        self._job_store.save("offer", epoch=epoch, parent=parent, offered=candidate)
        return self._lease.epoch == epoch

    def wait_for_turn(self) -> None:
        self._job_store.save("park", epoch=self._lease.epoch)

    def refresh(self) -> None:
        self._job_store.save_progress()


def write_result(job_store: RedisJobStore, outcome: JobOutcome, *, check_ahead: bool = False) -> JobResult:
    """End the attempt: store the job's result, or have the job wait for approval.

    With `check_ahead`, the checks of a draft that the job has moved are offered to idle slots.
    """
    job = job_store.lease.job
    result = to_result(job, outcome)
    if result.approval and not result.final:
        question = json.dumps({"summary": result.summary})
        with suppress(Released):  # asking always gives up the lease
            job_store.save(
                "ask", question, candidate=result.approval.candidate, original=job.progress.original_candidate
            )
        return result

    stored_draft = _stored_draft(outcome.draft) if outcome.draft else None
    if stored_draft and check_ahead:
        stored_draft["check_after"] = int(CHECK_AHEAD_AFTER * 1000)
    reply = job_store.save(
        "finish",
        result.model_dump_json(),
        status=result.status,
        # The rejected job that a candidate was published for still needs it.
        landed=None if isinstance(job.request.step, steps.Publish) else result.commit,
        figures=result.model_dump_json(include={"reason", "warm", "timings"}),
        draft=stored_draft,
    )
    if reply.get("error") == "stale_draft":
        return write_result(
            job_store, rejected("conflict", "Rejected: the draft has expired, or another writer changed it.")
        )
    return result


def _stored_draft(draft: DraftState) -> dict[str, Any]:
    return {"id": draft.id, "head": draft.head, "state": draft.model_dump_json(), "ttl": int(draft.ttl * 1000)}
