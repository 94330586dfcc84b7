"""The client's side of the queue: submit jobs, read them, wait for them and decide on them."""

import asyncio
import hashlib
import json
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from pydantic_core import from_json

from patchkiln import tracing
from patchkiln.config.operator import match_entry
from patchkiln.errors import (
    BadRequest,
    Fault,
    KeyReused,
    PatchkilnError,
    QueueFull,
    StaleDraft,
    UnknownDraft,
    UnknownJob,
    UnknownRepository,
    WrongState,
)
from patchkiln.jobs import steps
from patchkiln.jobs.job import DraftState, JobRecord, Progress, job_id_for
from patchkiln.jobs.query import JobQuery
from patchkiln.jobs.request import JobRequest, PublishOptions, PullRequestOptions
from patchkiln.jobs.waiting import with_wait
from patchkiln.queue import lists, registry
from patchkiln.queue.activity import worker_statuses
from patchkiln.queue.connection import connect_async
from patchkiln.queue.records import BRIEF_FIELDS, check_format, read_job, read_result
from patchkiln.queue.store import FINAL_EVENT, Record, RedisDown, Store, faults, key
from patchkiln.results import OPEN, Approval, DraftInfo, Event, JobResult, ListedJob, WorkerStatus
from patchkiln.text import first_line
from patchkiln.tree import FAILED_BRANCHES

EVENT_ID = r"^[0-9]{1,19}(-[0-9]{1,19})?$"
_RANKS = {"interactive": 1, "normal": 2, "background": 3}
_RETRY_AFTER = 5.0
_MAX_WAIT = 20.0  # seconds, and within the socket's timeout

_REFUSALS: dict[str, tuple[Callable[[str], PatchkilnError], str]] = {
    "unknown_job": (UnknownJob, "there is no job {id!r:.100}, or its result has expired"),
    "unknown_draft": (UnknownDraft, "there is no draft {draft!r:.100}, or it has expired"),
    "unknown_repository": (UnknownRepository, "no worker serves a repository named {repo!r:.200}"),
    "key_reused": (KeyReused, "the key already names job {id}, whose request was a different one"),
    "stale_draft": (StaleDraft, "another writer has moved the draft to {head}; resume it and read it again"),
    "not_awaiting": (WrongState, "job {id} is {status}, not awaiting approval"),
    "other_candidate": (WrongState, "job {id} asks about candidate {candidate}, not the one that was named"),
    "refused": (lambda message: Fault(message, lasting=True), "No job is accepted. {why}"),
    "queue_full": (
        lambda message: QueueFull(message, _RETRY_AFTER),
        f"the queue for {{repo}} is full with {{limit}} jobs; try again in {_RETRY_AFTER:.0f} s",
    ),
}


def refusal(error: str, /, **facts: object) -> PatchkilnError:
    kind, message = _REFUSALS[error]
    return kind(message.format(**facts))


class RedisTransport:
    """The client's transport over Redis. Safe across threads."""

    def __init__(self, url: str) -> None:
        self.store = Store(url)
        self._async: dict[asyncio.AbstractEventLoop, Any] = {}

    def submit(self, request: JobRequest) -> str:
        entry = match_entry(request.repo, registry.entries(self.store))
        if entry is None:
            raise refusal("unknown_repository", repo=request.repo)
        scope = json.dumps([request.repo, request.draft, request.key]).encode()
        quiet = isinstance(request.step, steps.View)
        brief = request.model_dump_json(exclude={"calls"})
        try:
            from_json(f"[{brief}]")  # a record that could not be read back would break every list that it is in
        except ValueError:
            raise BadRequest("metadata: is nested too deeply") from None
        trace = tracing.callers_context()
        job = JobRecord(job_id_for(request), request, submitted_at=0, progress=Progress())
        reply = self._call(
            "submit",
            request.model_dump_json(),
            brief,
            id=job.id,
            listing=None if quiet else lists.listing(job),
            repo=request.repo,
            entry=entry,
            lane="short" if request.is_short else "checks",
            rank=_RANKS[request.priority],
            key=request.key and key("key", hashlib.sha256(scope).hexdigest()),
            digest=request.key and request.digest(),
            merge_queue=key("line", request.repo, request.branch) if request.lands and request.branch else None,
            quiet=quiet,
            trace=json.dumps(trace) if trace else None,  # beside the request, so that a repeat may have another
            draft=request.draft,
            checks_ahead=_use_of_checks_ahead(request),
            head=None if quiet else request.head,
        )
        return str(reply["id"])

    def look(self, job_id: str) -> JobResult:
        job_id = lists.full_id(self.store, job_id)
        record = self._record(job_id, *BRIEF_FIELDS)
        cause = {}
        if b"result" not in record:
            try:
                cause = self._call("tick", id=job_id)
            except RedisDown as outage:  # it may still be read, as when its disk is full
                cause = {"service": outage.service}
            record = self._record(job_id, *BRIEF_FIELDS)
        if b"result" not in record and record[b"status"].decode() not in OPEN:
            record |= self._record(job_id, b"request")
        result = read_result(job_id, record)
        return with_wait(result, cause["service"], cause.get("detail", "")) if cause else result

    def wait(self, job_id: str, wait: float) -> JobResult:
        deadline = time.monotonic() + wait
        while (left := deadline - time.monotonic()) > 0 and not self.events(job_id, FINAL_EVENT, left):
            pass
        return self.look(job_id)

    async def wait_async(self, job_id: str, wait: float) -> JobResult:
        deadline = time.monotonic() + wait
        while (left := deadline - time.monotonic()) > 0 and not await self.events_async(job_id, FINAL_EVENT, left):
            pass
        return await asyncio.to_thread(self.look, job_id)

    def origin(self, job_id: str) -> tuple[str, str | None]:
        """The job's repository and sender. This reads much less than `look` does."""
        request = json.loads(self._record(job_id, b"brief")[b"brief"])
        return request["repo"], request["by"]

    def brief(self, job_id: str) -> JobRecord:
        """What was asked, without the calls, and how far an open job has come."""
        return read_job(job_id, self._record(job_id, *BRIEF_FIELDS))

    def events(self, job_id: str, after: str, wait: float) -> list[Event]:
        with faults():
            return _events(self.store.redis.xread(**_reading(job_id, after, wait)))

    async def events_async(self, job_id: str, after: str, wait: float) -> list[Event]:
        loop = asyncio.get_running_loop()
        if loop not in self._async:
            for closed in [other for other in list(self._async) if other.is_closed()]:
                self._async.pop(closed, None)
            self._async[loop] = connect_async(self.store.url)
        with faults():
            return _events(await self._async[loop].xread(**_reading(job_id, after, wait)))

    def cancel(self, job_id: str) -> None:
        self._call("cancel", id=job_id)

    def decide(self, job_id: str, decision: Approval) -> None:
        self._call(
            "decide", decision.model_dump_json(), id=job_id, candidate=decision.candidate, approved=decision.approved
        )

    def retry(self, job_id: str) -> str:
        record = self._record(job_id, *BRIEF_FIELDS, b"request")
        status = record[b"status"].decode()
        if status != "error":
            raise WrongState(f"job {job_id} is {status}, and only a job that ended in an error can be run again")
        job = read_job(job_id, record)
        # The model wrote its calls against the base that was pinned, which may no longer be the tip.
        pinned = {"head": job.draft.head} if job.draft else {"base": job.progress.base or job.request.base}
        return self.submit(job.request.model_copy(update={"key": f"retry of {job_id}", **pinned}))

    def publish(self, job_id: str, options: PublishOptions, by: str | None = None) -> str:
        result = self.look(job_id)
        asked = self.brief(job_id)
        request, step, wanted = asked.request, asked.request.step, options.pull_request
        if result.status != "rejected":
            raise WrongState(f"job {job_id} is {result.status}, and only a rejected job can be published")
        if result.reason == "denied":
            raise WrongState(f"job {job_id} did not get the approval that it needed, so it cannot be published")
        if not (result.candidate and isinstance(step, steps.Land | steps.RunChecks | None)):
            raise WrongState(f"job {job_id} left no candidate to publish")
        if wanted:
            into = wanted.into or (request.pull_request or PullRequestOptions()).into
            wanted = wanted.model_copy(update={"draft": True, "into": into})
        had_args = isinstance(step, steps.RunChecks) and bool(step.args)
        return self.submit(
            JobRequest.of(
                **request.model_dump(include={"repo", "replace", "message", "author", "require_approval", "metadata"}),
                step=steps.Publish(job=job_id, branch=request.branch, had_args=had_args),
                branch=FAILED_BRANCHES + job_id,
                base=request.base or (self._origin_of(result.draft) if result.draft else None),
                pull_request=wanted,
                key=options.key,
                by=by,
            )
        )

    def jobs(self, query: JobQuery, visible: lists.Visible = None) -> list[ListedJob]:
        if query.draft:
            query = query.model_copy(update={"draft": lists.full_id(self.store, query.draft, visible, UnknownDraft)})
        matching = (
            job
            for job in self._listed(lists.find(self.store, query, visible))
            if query.status in (None, job.status)  # it may have moved on since the list was read
            and query.repo in (None, job.repo)
            and (visible is None or visible(job.repo))
        )
        return list(islice(matching, query.limit))

    def workers(self) -> list[WorkerStatus]:
        return worker_statuses(self.store, None)

    def draft(self, draft_id: str) -> DraftInfo:
        draft_id = lists.full_id(self.store, draft_id, unknown=UnknownDraft)
        with faults():
            record = self.store.redis.hgetall(key("draft", draft_id))
        if not record:
            raise refusal("unknown_draft", draft=draft_id)
        check_format(record)
        state = DraftState.model_validate_json(record[b"state"])
        shown = state.model_dump(include={"id", "repo", "root", "checks", "allow_exec"})
        return DraftInfo(base=state.base, head=state.head, **shown)

    def close(self) -> None:
        self.store.close()

    async def close_async(self) -> None:
        if connection := self._async.pop(asyncio.get_running_loop(), None):
            await connection.aclose()

    def _call(self, operation: str, *blobs: str, **arguments: object) -> dict[str, Any]:
        reply, _ = self.store.call(operation, *blobs, **arguments)
        if "error" in reply:
            raise refusal(reply["error"], **arguments | reply)
        return reply

    def _origin_of(self, draft_id: str) -> str | None:
        with faults():
            state = self.store.redis.hget(key("draft", draft_id), "state")
        return DraftState.model_validate_json(state).origin if state else None

    def _record(self, job_id: str, *fields: bytes) -> Record:
        with faults():
            values = self.store.redis.hmget(key("job", job_id), fields)
        if not any(values):
            raise refusal("unknown_job", id=job_id)
        return {field: value for field, value in zip(fields, values, strict=True) if value is not None}

    def _listed(self, rows: Iterator[lists.Row]) -> Iterator[ListedJob]:
        for job_id, count in rows:
            with suppress(UnknownJob):  # it has expired, and stays in the lists until the reaper removes it
                record = self._record(job_id, *BRIEF_FIELDS)
                result = self.look(job_id) if record[b"status"].decode() in OPEN else read_result(job_id, record)
                job = read_job(job_id, record)
                request = job.request
                fields: dict[str, Any] = dict(result) | {"outputs": [], "calls": [], "checks": []}
                fields["subject"] = result.subject or first_line(request.message or "")
                fields["draft"] = lists.listing(job).get("draft")  # an open job's result may not name it yet
                yield ListedJob(**fields, step=request.step and request.step.action, steps=count)


def _use_of_checks_ahead(request: JobRequest) -> str | None:
    """A draft is checked ahead as by a `check` with no options. A `land` that cannot join that run makes it useless."""
    step, is_plain = request.step, not (request.must_pass or request.all_pass or request.require_approval)
    if isinstance(step, steps.Land):
        return "join" if is_plain else "end"
    return "join" if is_plain and step == steps.RunChecks() else None


def _reading(job_id: str, after: str, wait: float) -> dict[str, Any]:
    if not re.fullmatch(EVENT_ID, after):
        raise BadRequest(f"{after!r:.100} is not the id of an event")
    # To Redis, a block of 0 means for ever.
    return {"streams": {key("events", job_id): after}, "count": 500, "block": int(min(wait, _MAX_WAIT) * 1000) or None}


def _events(reply: Any) -> list[Event]:
    return [
        Event(id=event_id.decode(), type=fields[b"type"].decode(), data=json.loads(fields[b"data"]))
        for _, entries in reply
        for event_id, fields in entries
    ]
