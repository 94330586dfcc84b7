"""The HTTP API under /v1, and the request helpers that the page shares with it.

Bodies are read here, not by FastAPI, which would take any size and parse it on the event loop.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Header, Query, Request, Response, params
from fastapi.dependencies.utils import get_flat_params
from fastapi.openapi.utils import get_openapi
from fastapi.responses import PlainTextResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel, Field
from pydantic.json_schema import models_json_schema
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from patchkiln.client.asynchronous import AsyncJob
from patchkiln.client.transport import MEDIA_TYPE, Problem
from patchkiln.errors import BadRequest, PatchkilnError, RequestTooLarge, StillOpen
from patchkiln.intake import MAX_REQUEST_BYTES
from patchkiln.jobs.query import JobQuery
from patchkiln.jobs.request import PublishOptions
from patchkiln.queue.tokens import Tokens
from patchkiln.queue.transport import EVENT_ID
from patchkiln.results import DraftInfo, Event, JobResult, ListedJob, WorkerStatus
from patchkiln.server.caller import Caller
from patchkiln.server.submissions import Decision, DraftStep, JobBody, Opening, Submission, accept, parse

MAX_WAIT = 600
SMALL_BODY = 1 << 20
TRUSTED_FOR = 1.0  # seconds for which a stream goes on without looking at its token again
_REFERENCE = "#/components/schemas/{model}"


async def _caller(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


Who = Annotated[Caller, Depends(_caller)]


async def _visible_job(job_id: str, caller: Who) -> AsyncJob:
    return AsyncJob(caller.transport, await asyncio.to_thread(caller.job_id, job_id))


VisibleJob = Annotated[AsyncJob, Depends(_visible_job)]
LastEventId = Annotated[str, Header(alias="Last-Event-ID", pattern=EVENT_ID)]


class PageOfJobs(JobQuery):
    limit: int = Field(default=50, ge=1, le=500)


async def refuse_unknown_parameters(request: Request) -> None:
    """FastAPI ignores them, and all but the last of a repeated one. A mistyped filter would then list everything."""
    if not request.query_params:
        return
    fields = get_flat_params(request.scope["route"].dependant)
    known = [field.alias for field in fields if not isinstance(field.field_info, params.Path | params.Header)]
    for name in request.query_params:
        if name not in known:
            raise BadRequest(f"There is no query parameter {name!r:.100} here. It takes {', '.join(known) or 'none'}.")
        if len(request.query_params.getlist(name)) > 1:
            raise BadRequest(f"The query parameter {name} is given more than once.")


async def read_body(request: Request, limit: int) -> bytes:
    too_large = RequestTooLarge(f"The body is larger than the limit of {limit >> 20} MiB.")
    if int(request.headers.get("Content-Length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
    except ClientDisconnect:
        raise BadRequest("The body was cut short.") from None
    return bytes(body)


async def follow(caller: Caller, job: AsyncJob, after: str) -> AsyncIterator[Event]:
    """A job's events, until it is final or the token is revoked."""
    tokens, grant, trusted_until = Tokens(caller.transport.store), caller.grant, time.monotonic() + TRUSTED_FOR
    with suppress(PatchkilnError):  # the headers have been sent, so the reader learns the cause when it reconnects
        async for event in job.events(after):
            if time.monotonic() > trusted_until:
                if not await asyncio.to_thread(tokens.current, grant.name, grant.digest):
                    return
                trusted_until = time.monotonic() + TRUSTED_FOR
            yield event


def _content(media_type: str, model: type[BaseModel]) -> dict[str, Any]:
    return {"content": {media_type: {"schema": {"$ref": _REFERENCE.format(model=model.__name__)}}}}


# Bodies, problems and the token are added to the OpenAPI document by hand, because FastAPI does not see them.
PROBLEMS: dict[int | str, dict[str, Any]] = {
    "4XX": {"description": "The request was refused", **_content(MEDIA_TYPE, Problem)},
    "5XX": {"description": "Something of Patchkiln's failed; try again", **_content(MEDIA_TYPE, Problem)},
}


def takes(model: type[BaseModel], required: bool = True) -> dict[str, Any]:
    return {"requestBody": {"required": required, **_content("application/json", model)}}


def describe(app: FastAPI) -> dict[str, Any]:
    document = get_openapi(title=app.title, version=app.version, summary=app.summary, routes=app.routes)
    models = (Submission, Opening, DraftStep, Decision, PublishOptions, Problem)
    _, schemas = models_json_schema([(model, "validation") for model in models], ref_template=_REFERENCE)
    document["components"]["schemas"] |= schemas["$defs"]
    document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    return document | {"security": [{"token": []}]}


Wait = Annotated[float, Query(ge=0, le=MAX_WAIT, description="Seconds to wait for the final result.")]
Key = Annotated[str | None, Header(alias="Idempotency-Key", description="The same key and request give the same job.")]
_STARTS_A_JOB: dict[str, Any] = {
    "status_code": 202,
    "response_model": JobResult,
    "response_description": "The job, which is still open",
    "responses": {200: {"model": JobResult, "description": "The job's final result"}},
}

router = APIRouter(prefix="/v1")


@router.post("/jobs", **_STARTS_A_JOB, openapi_extra=takes(Submission))
async def submit(request: Request, caller: Who, wait: Wait = 0, key: Key = None) -> Response:
    """Queue a batch. A rejected batch is a result, not an error."""
    return await _start(request, caller, Submission, wait, key)


@router.get("/jobs/{job_id}")
async def get_job(job: VisibleJob, wait: Wait = 0) -> JobResult:
    """The job as it is now. While it is open it has no outputs."""
    return await _awaited(job, wait)


@router.get("/jobs")
async def list_jobs(caller: Who, query: Annotated[PageOfJobs, Query()]) -> list[ListedJob]:
    """Jobs without their calls and checks, newest first."""
    return await asyncio.to_thread(caller.jobs, query)


@router.get("/workers")
async def list_workers(caller: Who) -> list[WorkerStatus]:
    """The live workers that serve any of the token's repositories."""
    return await asyncio.to_thread(caller.workers)


@router.get("/jobs/{job_id}/diff", response_class=PlainTextResponse)
async def get_diff(job: VisibleJob, caller: Who) -> str:
    """The job's candidate as a unified diff, which is empty while it has none."""
    caller.grant.need("read")
    # This waits for a worker, so it runs in Starlette's thread pool, not the default one that every request needs.
    return await run_in_threadpool(job.sync.diff)


@router.get("/jobs/{job_id}/events", response_class=EventSourceResponse)
async def stream_events(job: VisibleJob, caller: Who, after: LastEventId = "0") -> AsyncIterator[ServerSentEvent]:
    """The job's events as they happen, up to its final status."""
    async for event in follow(caller, job, after):
        yield ServerSentEvent(id=event.id, event=event.type, data=event.data)


@router.get("/jobs/{job_id}/events/next")
async def next_events(
    job: VisibleJob,
    caller: Who,
    after: Annotated[str, Query(pattern=EVENT_ID)] = "0",
    wait: Annotated[float, Query(ge=0, le=20, description="Seconds to wait for one.")] = 0,
) -> list[Event]:
    """The events after the one with that id, for a caller that polls."""
    return await caller.transport.events_async(job.id, after, wait)


@router.post("/jobs/{job_id}/cancel", **_STARTS_A_JOB)
async def cancel(job_id: str, caller: Who, wait: Wait = 0) -> Response:
    """Stop the job. It ends as `committed` if the commit won the race."""
    await asyncio.to_thread(caller.cancel, job_id)
    return await _answer(caller, await asyncio.to_thread(caller.look, job_id), wait)


@router.post("/jobs/{job_id}/retry", **_STARTS_A_JOB)
async def retry(job_id: str, caller: Who, wait: Wait = 0) -> Response:
    """Run a job that ended in an `error` again, as a new job. Asking twice gives the same one."""
    return await _answer(caller, await asyncio.to_thread(caller.retry, job_id), wait)


@router.post("/jobs/{job_id}/publish", **_STARTS_A_JOB, openapi_extra=takes(PublishOptions, required=False))
async def publish(job_id: str, request: Request, caller: Who, wait: Wait = 0) -> Response:
    """Start the job that pushes a rejected job's candidate to `patchkiln/failed/<job id>`. A repeat does no harm."""
    options = parse(PublishOptions, await read_body(request, SMALL_BODY) or b"{}")
    return await _answer(caller, await asyncio.to_thread(caller.publish, job_id, options), wait)


@router.post("/jobs/{job_id}/approve", status_code=204, openapi_extra=takes(Decision))
async def approve(job_id: str, request: Request, caller: Who) -> None:
    """Let the job go on. No token may approve a change that it sent or wrote to."""
    await _decide(request, caller, job_id, approved=True)


@router.post("/jobs/{job_id}/deny", status_code=204, openapi_extra=takes(Decision))
async def deny(job_id: str, request: Request, caller: Who) -> None:
    """End the job. The model is shown the note."""
    await _decide(request, caller, job_id, approved=False)


@router.post("/drafts", **_STARTS_A_JOB, openapi_extra=takes(Opening))
async def open_draft(request: Request, caller: Who, wait: Wait = 0, key: Key = None) -> Response:
    """Start the job that opens a draft. Once it is `staged`, its id is the draft's."""
    return await _start(request, caller, Opening, wait, key)


@router.get("/drafts/{draft_id}")
async def get_draft(draft_id: str, caller: Who) -> DraftInfo:
    return await asyncio.to_thread(caller.draft, draft_id)


@router.post("/drafts/{draft_id}/steps", **_STARTS_A_JOB, openapi_extra=takes(DraftStep))
async def take_step(draft_id: str, request: Request, caller: Who, wait: Wait = 0, key: Key = None) -> Response:
    """Start a step, which runs as a job. What `read`, `ls`, `grep` and `diff` find is the result's `text`."""
    return await _start(request, caller, DraftStep, wait, key, draft_id)


async def _start(
    request: Request, caller: Caller, kind: JobBody, wait: float, key: str | None, draft_id: str | None = None
) -> Response:
    body = await read_body(request, MAX_REQUEST_BYTES if "submit" in caller.grant.rights else SMALL_BODY)
    # Headers are read as Latin-1, and a key must name the same job here as in a body or over Redis.
    key = key and key.encode("latin-1").decode(errors="backslashreplace")
    return await _answer(caller, await asyncio.to_thread(accept, caller, kind, body, key, draft_id), wait)


async def _decide(request: Request, caller: Caller, job_id: str, approved: bool) -> None:
    decision = parse(Decision, await read_body(request, SMALL_BODY))
    await asyncio.to_thread(caller.decide, job_id, decision.candidate, approved, decision.note)


async def _answer(caller: Caller, job: JobResult, wait: float) -> Response:
    if wait and not job.final:
        job = await _awaited(AsyncJob(caller.transport, job.job_id), wait)
    headers = {"Location": f"{router.prefix}/jobs/{job.job_id}"}
    return Response(job.model_dump_json(), 200 if job.final else 202, headers, "application/json")


async def _awaited(job: AsyncJob, wait: float) -> JobResult:
    if wait:
        with suppress(StillOpen):
            return await job.result(wait)
    return await job.status()
