"""What request bodies hold, and how one becomes a job."""

import json
import multiprocessing
import threading
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import closing
from typing import Annotated, Any, TypeVar

from pydantic import Field, ValidationError

from patchkiln import tracing
from patchkiln.errors import BadRequest, Fault, explain
from patchkiln.intake import read_batch
from patchkiln.jobs import steps
from patchkiln.jobs.fields import CommitId, Line, Root, Strict, Text
from patchkiln.jobs.request import JobRequest, Options
from patchkiln.queue.tokens import Grant
from patchkiln.queue.transport import RedisTransport
from patchkiln.results import JobResult
from patchkiln.server.caller import Caller

B = TypeVar("B", bound=Strict)

# A larger body is parsed in another process. Parsing holds the GIL, so on a thread it would still stall the server.
_LARGE = 1 << 20
_LARGE_AT_ONCE = threading.Semaphore(2)

BodyKey = Annotated[Line | None, Field(description="The idempotency key, for one that does not fit in a header.")]
Calls = Annotated[
    Any,
    Field(
        description="A response, its output, tool calls or operations; or as text, an envelope or a unified diff.",
        examples=[[{"type": "create_file", "path": "hello.txt", "diff": "+Hello\n"}]],
    ),
]


class Submission(Options):
    """A batch to check and land."""

    repo: Line
    calls: Calls = None
    step: steps.Show | None = Field(default=None, description="In the place of `calls`: show a candidate's diff.")
    key: BodyKey = None


class Opening(Strict):
    """A new draft."""

    repo: Line
    base: Line | None = None
    root: Root | None = None
    ttl: Annotated[float, steps.Open.model_fields["ttl"]] = steps.DRAFT_TTL
    key: BodyKey = None


class DraftStep(Options):
    """Something to do to a draft. Only `apply` takes `calls`."""

    step: steps.Step
    calls: Calls = None
    head: CommitId | None = Field(default=None, description="The step is refused if the draft has moved from here.")
    key: BodyKey = None


class Decision(Strict):
    candidate: Line = Field(description="The commit that was looked at: the job's `approval.candidate`.")
    note: Text = ""


JobBody = type[Submission | Opening | DraftStep]


def parse(kind: type[B], body: bytes) -> B:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"The body is not valid JSON: {error}.") from None
    return validate(kind, fields)


def validate(kind: type[B], fields: object) -> B:
    if not isinstance(fields, dict):
        raise BadRequest("The body should be a JSON object.")
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise BadRequest(explain(error)[:2000]) from None


def accept(caller: Caller, kind: JobBody, body: bytes, key: str | None, draft_id: str | None) -> JobResult:
    """Submit what the body asks for. This blocks, so call it on a thread."""
    if len(body) <= _LARGE:
        return _submit(caller, kind, body, key, draft_id)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with _LARGE_AT_ONCE, ProcessPoolExecutor(1, context) as pool:
        try:
            sender = caller.transport.store.url, caller.grant, tracing.callers_context()
            return pool.submit(_submit_in_subprocess, *sender, kind, body, key, draft_id).result()
        except BrokenExecutor:
            raise Fault("The process that was reading the body died, perhaps for want of memory.") from None


def _submit_in_subprocess(redis_url: str, grant: Grant, trace: tracing.TraceContext, *request: Any) -> JobResult:
    with tracing.continuing(trace), closing(RedisTransport(redis_url)) as transport:
        return _submit(Caller(transport, grant), *request)


def _submit(caller: Caller, kind: JobBody, body: bytes, key: str | None, draft_id: str | None) -> JobResult:
    draft = caller.draft(draft_id) if draft_id else None
    fields = {"repo": draft.repo, "draft": draft.id} if draft else {}
    given: dict[str, Any] = dict(parse(kind, body))
    if key is not None:
        if given["key"] not in (None, key):
            raise BadRequest("The body's key is not the Idempotency-Key header's; send just one.")
        given["key"] = key
    if kind is Opening:
        given["step"] = steps.Open(ttl=given.pop("ttl"))
    given["calls"] = read_batch(given["calls"]) if given.get("calls") else None
    return caller.submit(JobRequest.of(**given, **fields))
