"""A worker's hold on one job: the pipeline's ledger, kept in Redis and fenced by an attempt token."""

import json
import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Self

from patchkiln.errors import Fault
from patchkiln.git.commit import Candidate
from patchkiln.interrupt import Interrupt
from patchkiln.jobs import steps
from patchkiln.jobs.job import JobOutcome, rejected
from patchkiln.jobs.result import report
from patchkiln.pipeline.state import Place, Released
from patchkiln.queue.records import read_job
from patchkiln.queue.store import Lane, Record, Store, faults, key
from patchkiln.results import Event, JobResult
from patchkiln.text import encodable
from patchkiln.workspace.request import RUN_CACHE_TTL, RunCache

BEAT = 0.2  # seconds between looks at the record, which is how a cancel is seen and live events are sent


class Lease:
    @classmethod
    def claim(cls, store: Store, lane: Lane, entries: Sequence[str], seconds: float) -> Self | None:
        """Take the job whose turn it is, if there is one."""
        terms = {"token": secrets.token_hex(12), "lease": int(seconds * 1000)}
        reply, record = store.call("claim", lane=lane, entries=entries, **terms)
        return cls(store, terms | {"id": reply["id"]}, reply, record) if record else None

    def __init__(self, store: Store, terms: dict[str, Any], claim: dict[str, Any], record: Record) -> None:
        self.job = read_job(terms["id"], record)
        self.job.progress.timings.setdefault("queue", max(0, claim["now"] - self.job.submitted_at * 1000))
        self.runs: RunCache | None = self
        self.interrupt = Interrupt()
        self._store, self._terms = store, terms
        self._lock = threading.RLock()  # one step at a time, so that events stay in order
        self._events: list[Event] = []
        self._unsent: dict[str, Candidate] = {}
        self._unsent_runs: dict[str, bytes] = {}
        self._offered = False
        self._take_place(claim)

    @contextmanager
    def renewed(self) -> Iterator[None]:
        """Keep the lease for as long as this process lives and runs the block."""
        done = threading.Event()
        threading.Thread(target=self._beat, args=[done], name="lease", daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def emit(self, event: Event) -> None:
        self._events.append(event)

    def add_candidate(self, commit: str, candidate: Candidate) -> None:
        self._unsent[commit] = candidate

    def candidate(self, commit: str) -> Candidate | None:
        with faults():
            data = self._store.redis.get(key("candidate", self.job.request.repo, commit))
        return Candidate.from_bytes(data) if data else None

    def get(self, name: str, /) -> bytes | None:
        with faults():
            return self._unsent_runs.get(name) or self._store.redis.get(key("run", name)) or None

    def put(self, name: str, value: bytes, /) -> None:
        """It goes with the next step, which saves a wait for the disk."""
        self._unsent_runs[name] = value

    def offer(self, parent: str, candidate: str) -> bool:
        epoch = self._epoch
        self._step("offer", epoch=epoch, basis=parent, top=candidate)
        return self._epoch == epoch

    def wait_for_turn(self) -> None:
        self._step("park", epoch=self._epoch)

    def refresh(self) -> None:
        self._step("beat")

    def begin_landing(self) -> None:
        self._step("land")

    def missed_landing(self) -> None:
        self._step("miss")

    def conclude(self, ending: JobOutcome) -> JobResult:
        """Store the job's result, or have it wait for approval."""
        result = report(self.job, ending)
        if result.approval and not result.final:
            question = json.dumps({"summary": result.summary})
            self._save("ask", question, candidate=result.approval.candidate, own=self.job.progress.original_candidate)
            return result
        draft = ending.draft
        reply = self._save(
            "finish",
            result.model_dump_json(),
            status=result.status,
            landed=result.commit,
            figures=result.model_dump_json(include={"reason", "warm", "timings"}),
            draft=draft
            and {"id": draft.id, "head": draft.head, "state": draft.model_dump_json(), "ttl": int(draft.ttl * 1000)},
        )
        if reply.get("error") == "stale_draft":
            return self.conclude(rejected("conflict", "Rejected: the draft has expired, or another writer changed it."))
        if "error" in reply:
            raise Released
        return result

    def release(self, fault: Fault | None = None) -> None:
        """Hand the job back, with its progress as the last whole step left it. A fault counts as an attempt."""
        self._send("release", fault=fault and encodable(str(fault)), lasting=fault and fault.lasting)

    def _step(self, operation: str, **arguments: object) -> None:
        with self._lock:
            epoch, reply = self._epoch, self._save(operation, **arguments)
            if "error" in reply:
                raise Released
            self._take_place(reply)
            self._offered = operation == "offer" and self._epoch == epoch
            self.interrupt = Interrupt()

    def _save(self, operation: str, outcome: str = "", /, **arguments: object) -> dict[str, Any]:
        job, step = self.job, self.job.request.step
        draft_ttl = step.ttl if isinstance(step, steps.Open) else job.draft.ttl if job.draft else 0
        reply = self._send(
            operation,
            job.progress.model_dump_json(),
            outcome,
            *(candidate.to_bytes() for candidate in self._unsent.values()),
            *self._unsent_runs.values(),
            candidates=list(self._unsent),
            runs=list(self._unsent_runs),
            run_ttl=RUN_CACHE_TTL,
            keep=int(draft_ttl * 1000),  # a draft's candidates must outlive it
            **arguments,
        )
        self._unsent.clear()
        self._unsent_runs.clear()
        return reply

    def _send(self, operation: str, *blobs: str | bytes, **arguments: object) -> dict[str, Any]:
        with self._lock:
            count = len(self._events)  # other threads may be adding more
            events = [(event.type, json.dumps(event.data)) for event in _joined(self._events[:count])]
            del self._events[:count]
            return self._store.call(operation, *blobs, events=events, **self._terms, **arguments)[0]

    def _take_place(self, reply: dict[str, Any]) -> None:
        self._epoch: int = reply["place"]["epoch"]
        self.place = Place(reply["place"]["first"], reply["place"].get("top"))

    def _beat(self, done: threading.Event) -> None:
        while not done.wait(BEAT):
            # While Redis is away the work goes on: the token decides afterwards whether it counts.
            with suppress(Fault), self._lock:
                reply = self._send("beat")
                if "error" in reply or (self._offered and reply["place"]["epoch"] != self._epoch):
                    self.interrupt.set()


def _joined(events: list[Event]) -> list[Event]:
    """Join a check's neighbouring pieces of output, so that a chatty check costs one event a beat."""
    joined: list[Event] = []
    for event in events:
        last = joined[-1] if joined else None
        if last and last.type == event.type == "log" and last.data["check"] == event.data["check"]:
            last.data["text"] += event.data["text"]
        else:
            joined.append(event)
    return joined
