"""The client's transport over the HTTP API of `patchkiln serve`."""

import asyncio
import functools
import re
import secrets
import time
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import httpx
from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from patchkiln import tracing
from patchkiln.client.transport import MEDIA_TYPE, Problem
from patchkiln.errors import BadRequest, Fault, NotAllowed, UnknownDraft, UnknownJob
from patchkiln.jobs import steps
from patchkiln.jobs.query import JobQuery
from patchkiln.jobs.request import JobRequest, PublishOptions
from patchkiln.results import Approval, DraftInfo, Event, JobResult, ListedJob, WorkerStatus

T = TypeVar("T")

_PAUSES = (0, 0.1, 0.3, 1, 2)  # seconds before each further try of a request that got no answer
_PAGE = 500
_ID = re.compile(r"[\w-]{1,100}", re.ASCII)
_TOKEN = re.compile(r"[!-~]+")


class HttpTransport:
    """Safe across threads. Every request is idempotent, so one whose connection broke is sent again."""

    def __init__(self, url: str, token: str | None) -> None:
        token = (token or "").strip()
        if not _TOKEN.fullmatch(token):
            raise NotAllowed(
                "the HTTP API needs a token from `patchkiln token create`: pass it, or set PATCHKILN_TOKEN"
            )
        self._options: dict[str, Any] = {
            "base_url": f"{url.rstrip('/')}/v1",
            "headers": {"Authorization": f"Bearer {token}", "Content-Type": "application/json"},
            "timeout": httpx.Timeout(120, connect=5),
            # Each wait holds a connection, so a cap would make one job wait for another.
            "limits": httpx.Limits(max_connections=None, max_keepalive_connections=32, keepalive_expiry=30),
            "verify": httpx.create_ssl_context(),
        }
        try:
            self._http = httpx.Client(**self._options)
        except httpx.InvalidURL as error:
            raise BadRequest(f"the URL is not valid: {error}") from None
        self._async: WeakKeyDictionary[asyncio.AbstractEventLoop, httpx.AsyncClient] = WeakKeyDictionary()

    def submit(self, request: JobRequest) -> str:
        if not request.key and not isinstance(request.step, steps.View):
            request = request.model_copy(update={"key": secrets.token_hex(16)})  # so that a repeat is the same job
        if isinstance(request.step, steps.Open):
            path, body = "/drafts", request.model_dump(include={"repo", "base", "root", "key"})
            body["ttl"] = request.step.ttl
        elif request.draft:
            path, body = f"{_draft_path(request.draft)}/steps", request.model_dump(exclude={"repo", "draft", "by"})
        else:
            path, body = "/jobs", request.model_dump(exclude={"draft", "head", "by"})
        return _read(JobResult, self._send("POST", path, content=to_json(body))).job_id

    def look(self, job_id: str) -> JobResult:
        return _read(JobResult, self._send("GET", _job_path(job_id)))

    def wait(self, job_id: str, wait: float) -> JobResult:
        return _read(JobResult, self._send("GET", _job_path(job_id), params={"wait": wait}))

    async def wait_async(self, job_id: str, wait: float) -> JobResult:
        return _read(JobResult, await self._get_async(_job_path(job_id), wait=wait))

    def events(self, job_id: str, after: str, wait: float) -> list[Event]:
        params = {"after": after, "wait": wait}
        return _read(list[Event], self._send("GET", f"{_job_path(job_id)}/events/next", params=params))

    async def events_async(self, job_id: str, after: str, wait: float) -> list[Event]:
        return _read(list[Event], await self._get_async(f"{_job_path(job_id)}/events/next", after=after, wait=wait))

    def cancel(self, job_id: str) -> None:
        self._send("POST", f"{_job_path(job_id)}/cancel")

    def decide(self, job_id: str, decision: Approval) -> None:
        """The server records the token's name, whatever `decision.by` says."""
        path = f"{_job_path(job_id)}/{'approve' if decision.approved else 'deny'}"
        self._send("POST", path, content=decision.model_dump_json(include={"candidate", "note"}))

    def retry(self, job_id: str) -> str:
        return _read(JobResult, self._send("POST", f"{_job_path(job_id)}/retry")).job_id

    def publish(self, job_id: str, options: PublishOptions) -> str:
        body = options.model_copy(update={"key": options.key or secrets.token_hex(16)}).model_dump_json()
        return _read(JobResult, self._send("POST", f"{_job_path(job_id)}/publish", content=body)).job_id

    def jobs(self, query: JobQuery) -> list[ListedJob]:
        found: list[ListedJob] = []
        params = query.model_dump(exclude_defaults=True)
        while (wanted := min(query.limit - len(found), _PAGE)) > 0:
            page = _read(list[ListedJob], self._send("GET", "/jobs", params=params | {"limit": wanted}))
            found += page
            if len(page) < wanted:
                break
            params["before"] = page[-1].submitted_at
        return found

    def workers(self) -> list[WorkerStatus]:
        return _read(list[WorkerStatus], self._send("GET", "/workers"))

    def draft(self, draft_id: str) -> DraftInfo:
        return _read(DraftInfo, self._send("GET", _draft_path(draft_id)))

    def close(self) -> None:
        self._http.close()

    async def close_async(self) -> None:
        if http := self._async.pop(asyncio.get_running_loop(), None):
            await http.aclose()

    def _send(self, method: str, path: str, **parts: Any) -> bytes:
        pauses = iter(_PAUSES)
        while True:
            try:
                return _body(self._http.request(method, path, headers=tracing.callers_context(), **parts))
            except httpx.RequestError as error:
                pause = next(pauses, None)
                if pause is None or isinstance(error, httpx.TimeoutException):
                    raise self._unreachable(error) from error
                time.sleep(pause)

    async def _get_async(self, path: str, **params: str | float) -> bytes:
        """This does not retry. Only polls use it, and AsyncJob repeats those."""
        loop = asyncio.get_running_loop()
        if loop not in self._async:
            self._async[loop] = httpx.AsyncClient(**self._options)
        try:
            return _body(await self._async[loop].get(path, params=params))
        except httpx.RequestError as error:
            raise self._unreachable(error) from error

    def _unreachable(self, error: httpx.RequestError) -> Fault:
        return Fault(f"no answer from {self._http.base_url.netloc.decode()}: {str(error) or type(error).__name__}")


def _job_path(job_id: str) -> str:
    if not _ID.fullmatch(job_id):  # other characters could change what the URL means
        raise UnknownJob(f"there is no job {job_id!r:.100}")
    return f"/jobs/{job_id}"


def _draft_path(draft_id: str) -> str:
    if not _ID.fullmatch(draft_id):
        raise UnknownDraft(f"there is no draft {draft_id!r:.100}")
    return f"/drafts/{draft_id}"


def _body(response: httpx.Response) -> bytes:
    if response.is_success:
        return response.content
    if response.headers.get("Content-Type") == MEDIA_TYPE:
        raise _read(Problem, response.content).error()
    kind = Fault if response.is_server_error else BadRequest
    raise kind(f"{response.url.host} answered {response.status_code} {response.reason_phrase}, not as Patchkiln would")


def _read(kind: type[T], body: bytes) -> T:
    try:
        value: T = _adapter(kind).validate_json(body)
    except ValidationError:
        raise Fault("the server's answer is not Patchkiln's; check the URL") from None
    return value


_adapter: Any = functools.cache(TypeAdapter)
