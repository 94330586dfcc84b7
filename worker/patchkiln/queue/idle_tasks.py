"""Idle tasks: work for slots that no job needs. One is a shard of a job's checks, or a draft's checks that run ahead.

A task is not a job. It is in no list, it is never tried again, and nothing is lost with it but time. It is offered in
Redis, an idle slot claims it, and its messages go through a stream to the one job that reads them. That job does the
work itself if they break off. The rules for sharing slots are in lua/idle_tasks.lua.
"""

import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Literal, Self

from patchkiln.errors import Fault
from patchkiln.git.commit import Candidate
from patchkiln.git.stored import StoredCandidate
from patchkiln.interrupt import Interrupt, Interrupted
from patchkiln.pipeline.state import Place, Released
from patchkiln.queue.events import HEARTBEAT, EventBuffer
from patchkiln.queue.records import RedisRunCache, read_candidate
from patchkiln.queue.registry import worker_name
from patchkiln.queue.store import Record, Store, faults, key
from patchkiln.queue.throttle import RedisThrottle
from patchkiln.results import Event, JobResult
from patchkiln.tree import Tree
from patchkiln.workspace.environment import waiting
from patchkiln.workspace.request import RUN_CACHE_TTL

CLAIM_WAIT = 0.5  # seconds for which a shard waits for the idle slot that was counted on

Kind = Literal["shard", "ahead"]


class IdleTask:
    """A slot's hold on a task. It is the pipeline's JobStore, and a MergeQueue with no other job in it."""

    place = Place()

    @classmethod
    def claim(cls, store: Store, kinds: Sequence[Kind], entries: Sequence[str], seconds: float) -> Self | None:
        """Take a task of the first kind that has one, unless a job waits for a slot."""
        fence = {"token": secrets.token_hex(12), "lease": int(seconds * 1000), "entries": entries}
        reply, record = store.call("claim_task", kinds=kinds, worker=worker_name(), **fence)
        return cls(store, reply["id"], record, fence) if record else None

    def __init__(self, store: Store, task_id: str, record: Record, fence: dict[str, object]) -> None:
        self.id, self.kind, self.input = task_id, record[b"kind"].decode(), record[b"input"]
        self.repo = record[b"repo"].decode()
        self.interrupt = Interrupt()
        self.runs, self.throttle = RedisRunCache(store), RedisThrottle(store)
        self._store, self._record, self._fence, self._token = store, record, fence, str(fence["token"])
        self._candidates: dict[str, StoredCandidate] = {}
        self.other_slots = RedisShards(store, self._token, self.repo, record[b"entry"].decode(), self._candidates)
        self._events = EventBuffer()
        self._lock = threading.Lock()  # one call at a time, so that messages stay in order
        self._sent = 0
        self._over = False

    @contextmanager
    def heartbeat(self) -> Iterator[None]:
        """Keep the task while the block runs. Unless the block has called `finish`, the task then counts as failed."""
        threading.Thread(target=self._beat, name="task", daemon=True).start()
        try:
            yield
        finally:
            if not self._over:
                self.interrupt.set()
                with suppress(Interrupted):
                    self._report([], "failed")

    def send(self, message: bytes) -> None:
        """Raises Interrupted if the task has been stopped."""
        self._report([("message", message)])

    def finish(self, last_message: bytes | None = None, *, passed: bool = False) -> None:
        """What has `passed` may be read by more than one job."""
        messages = [("message", last_message)] if last_message else []
        self._report([*messages, ("end", b"")], "passed" if passed else "ended")

    def emit(self, event: Event) -> None:
        self._events.add(event)

    def add_candidate(self, commit: str, candidate: Candidate, parent: Tree) -> None:
        self._candidates[commit] = StoredCandidate.pack(candidate, parent)

    def candidate(self, commit: str) -> StoredCandidate | None:
        given = self._record.get(f"candidate:{commit}".encode())
        return StoredCandidate(given) if given else read_candidate(self._store, self.repo, commit)

    def offer(self, parent: str, candidate: str) -> bool:
        raise Released

    def refresh(self) -> None:
        raise Released

    def result_of(self, job_id: str) -> JobResult:
        raise Released

    def begin_delivery(self, timeout: float) -> None:
        raise Released

    wait_for_turn = save_progress = begin_landing = missed_landing = refresh  # a task lands nothing

    def _report(self, messages: list[tuple[str, bytes]], ending: str | None = None) -> None:
        with self._lock:
            if self._over:
                raise Interrupted
            events = [("event", event.model_dump_json().encode()) for event in self._events.take()]
            messages, runs = [*events, *messages], self.runs.unsaved.copy()
            try:
                reply, _ = self._store.call(
                    "report_task",
                    *(data for _, data in messages),
                    *runs.values(),
                    types=[kind for kind, _ in messages],
                    sent=self._sent,
                    runs=list(runs),
                    run_ttl=RUN_CACHE_TTL,
                    ending=ending,
                    **self._fence,
                )
            except Fault as fault:  # messages may be missing, so no more may follow them
                reply = {"error": str(fault)}
            self._sent += len(messages)
            for name, run in runs.items():
                if self.runs.unsaved[name] is run:  # the checks may have put a newer one there meanwhile
                    del self.runs.unsaved[name]
            self._over = bool(ending) or "error" in reply
        if "error" in reply:
            self.interrupt.set()
            raise Interrupted

    def _beat(self) -> None:
        with suppress(Interrupted):
            while not self._over:
                with suppress(Fault), faults():
                    self._store.redis.blpop(key("stop", self._token), HEARTBEAT)
                self._report([])


class RedisShards:
    """The pipeline's OtherSlots, for the attempt or the task that has `token`. Safe across threads."""

    def __init__(self, store: Store, token: str, repo: str, entry: str, unsaved: Mapping[str, StoredCandidate]) -> None:
        """`unsaved` holds the candidates that are not in Redis, which go with each shard."""
        self._store, self._unsaved = store, unsaved
        self._origin = {"parent": token, "repo": repo, "entry": entry}

    def idle(self) -> int:
        with suppress(Fault):
            return int(self._store.call("count_idle", **self._origin)[0]["idle"])
        return 0

    def run(self, shard: bytes, receive: Callable[[bytes], None], interrupt: Interrupt) -> bool:
        interrupt.check()
        task_id, candidates = secrets.token_hex(12), dict(self._unsaved)
        blobs = [candidate.to_bytes() for candidate in candidates.values()]
        try:
            reply, _ = self._store.call(
                "offer_shard", shard, *blobs, id=task_id, candidates=list(candidates), **self._origin
            )
        except Fault:
            return False
        if not reply.get("offered"):
            return False
        messages = Messages(self._store, task_id)
        try:
            for message in messages.read(interrupt):
                if isinstance(message, bytes):
                    receive(message)
            return messages.complete
        finally:
            with suppress(Fault):  # the task ends with the attempt in any case
                self._store.call("drop_task", id=task_id)


class Messages:
    """What a task sends. Reading gives up once `stop` is set."""

    def __init__(self, store: Store, task_id: str, stop: threading.Event | None = None) -> None:
        self._redis, self._id, self._stop = store.redis, task_id, stop or threading.Event()
        self.complete = False  # whether a reading has reached the task's proper end

    def has_ended(self) -> bool:
        return self._state() in (b"ended", b"passed")

    def read(self, interrupt: Interrupt) -> Iterator[Event | bytes]:
        """Every message from the first, as it comes. They break off if the task is lost, or no slot takes it."""
        count, deadline = 0, time.monotonic() + CLAIM_WAIT
        while True:
            rows = waiting(interrupt, partial(self._rows, count))
            for row_id, fields in rows:
                count += 1
                if row_id != b"%d-0" % count:
                    return
                if fields[b"type"] == b"end":
                    self.complete = True
                    return
                yield Event.model_validate_json(fields[b"data"]) if fields[b"type"] == b"event" else fields[b"data"]
            state = b"running" if rows else self._state()
            if state is None or self._stop.is_set() or (state == b"offered" and time.monotonic() > deadline):
                return

    def _rows(self, after: int) -> list[tuple[bytes, Record]]:
        with suppress(Fault), faults():
            streams = self._redis.xread({key("messages", self._id): after}, count=500, block=int(HEARTBEAT * 1000))
            return [row for _, rows in streams for row in rows]
        return []

    def _state(self) -> bytes | None:
        with suppress(Fault), faults():
            return self._redis.hget(key("task", self._id), "state") or None
        return None


def wake_for_tasks(store: Store) -> None:
    """Wake slots for the tasks that have become due. The reaper would do so too, but up to a second later."""
    with suppress(Fault):
        store.call("wake_for_tasks")
