"""What the API and the page share of HTTP: bodies with a limit, problems, waits and event streams."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from typing import Annotated

from fastapi import Depends, Header, Request, Response
from starlette.requests import ClientDisconnect

from patchkiln.client.asynchronous import AsyncJob
from patchkiln.client.problems import MEDIA_TYPE, Problem
from patchkiln.errors import BadRequest, PatchkilnError, RequestTooLarge
from patchkiln.queue.desk import EVENT_ID
from patchkiln.results import Event
from patchkiln.server.caller import Caller
from patchkiln.server.tokens import Tokens

SMALL_BODY = 1 << 20
TRUSTED_FOR = 1.0  # seconds for which a stream goes on without looking at its token again


async def _caller(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


Who = Annotated[Caller, Depends(_caller)]


async def _visible_job(job_id: str, caller: Who) -> AsyncJob:
    await asyncio.to_thread(caller.need_job, job_id)
    return AsyncJob(caller.desk, job_id)


VisibleJob = Annotated[AsyncJob, Depends(_visible_job)]
LastEventId = Annotated[str, Header(alias="Last-Event-ID", pattern=EVENT_ID)]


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


def problem_response(problem: Problem, headers: Mapping[str, str] | None = None) -> Response:
    response = Response(problem.model_dump_json(exclude_none=True), problem.status, headers, MEDIA_TYPE)
    if problem.retry_after is not None:
        response.headers["Retry-After"] = str(math.ceil(problem.retry_after))
    return response


async def follow(caller: Caller, job: AsyncJob, after: str) -> AsyncIterator[Event]:
    """A job's events, until it is final or the token is revoked."""
    tokens, grant, trusted_until = Tokens(caller.desk.store), caller.grant, time.monotonic() + TRUSTED_FOR
    with suppress(PatchkilnError):  # the headers are gone, so the reader learns the cause when it connects again
        async for event in job.events(after):
            if time.monotonic() > trusted_until:
                if not await asyncio.to_thread(tokens.current, grant.name, grant.digest):
                    return
                trusted_until = time.monotonic() + TRUSTED_FOR
            yield event
