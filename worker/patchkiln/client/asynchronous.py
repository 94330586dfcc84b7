"""The client for asyncio. Waiting for a job takes no thread. Other calls run the synchronous client in a thread."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from patchkiln.apis import ApiName
from patchkiln.client.client import Client
from patchkiln.client.draft import STEP_TIMEOUT, Draft
from patchkiln.client.job import Job, JobOptions, LandOptions, Poller, PullRequestFields, SubmitOptions
from patchkiln.client.transport import Transport
from patchkiln.errors import Fault
from patchkiln.jobs.steps import DRAFT_TTL
from patchkiln.results import Event, JobResult

P = ParamSpec("P")
R = TypeVar("R")


def _threaded(method: Callable[Concatenate[Any, P], R]) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]:
    """An async method that runs `method` on the object's `sync` attribute, in a thread."""

    async def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return await asyncio.to_thread(method, self.sync, *args, **kwargs)

    call.__doc__ = method.__doc__
    return call


class AsyncJob:
    def __init__(self, transport: Transport, job_id: str) -> None:
        self._transport = transport
        self.id, self.sync = job_id, Job(transport, job_id)

    status = _threaded(Job.status)
    cancel = _threaded(Job.cancel)
    approve = _threaded(Job.approve)
    deny = _threaded(Job.deny)
    diff = _threaded(Job.diff)

    async def result(self, timeout: float | None = None) -> JobResult:
        poller = Poller(self.id, timeout)
        while True:
            try:
                current = await self._transport.wait_async(self.id, poller.wait)
            except Fault as fault:
                await asyncio.sleep(poller.pause_after(fault))
            else:
                if poller.is_result(current):
                    return current

    async def events(self, after: str = "0", timeout: float | None = None) -> AsyncIterator[Event]:
        poller = Poller(self.id, timeout, after)
        while not poller.done:
            try:
                events = await self._transport.events_async(self.id, poller.after, poller.wait)
                current = None if events else await self.status()
            except Fault as fault:
                await asyncio.sleep(poller.pause_after(fault))
            else:
                for event in poller.deliver(events, current):
                    yield event

    async def retry(self) -> "AsyncJob":
        return AsyncJob(self._transport, (await asyncio.to_thread(self.sync.retry)).id)

    async def publish(
        self, *, pull_request: bool | PullRequestFields = False, timeout: float | None = None, wait: bool = True
    ) -> Any:
        """Gives a JobResult, or with `wait=False` an AsyncJob."""
        started = await asyncio.to_thread(lambda: self.sync.publish(pull_request=pull_request, wait=False))
        job = AsyncJob(self._transport, started.id)
        return await job.result(timeout) if wait else job


class AsyncDraft:
    def __init__(self, transport: Transport, sync: Draft) -> None:
        self._transport = transport
        self.id, self.repo, self.sync = sync.id, sync.repo, sync

    undo = _threaded(Draft.undo)
    rebase = _threaded(Draft.rebase)
    read = _threaded(Draft.read)
    ls = _threaded(Draft.ls)
    grep = _threaded(Draft.grep)
    diff = _threaded(Draft.diff)
    last_run = _threaded(Draft.last_run)

    @property
    def tools(self) -> list[Any]:
        return self.sync.tools

    def tools_for(self, api: ApiName) -> list[Any]:
        return self.sync.tools_for(api)

    def offer_exec(self) -> None:
        self.sync.offer_exec()

    async def handle(self, response: object) -> list[Any]:
        """This may wait minutes for checks, so it takes a thread of its own, not one from the loop's small pool."""
        thread = ThreadPoolExecutor(max_workers=1)
        outputs = thread.submit(self.sync.handle, response)
        thread.shutdown(wait=False)
        return await asyncio.wrap_future(outputs)

    async def apply(
        self, calls: object, *, timeout: float | None = STEP_TIMEOUT, wait: bool = True, **options: Unpack[JobOptions]
    ) -> Any:
        """Like the other steps that take `wait`, it gives a JobResult, or with `wait=False` an AsyncJob."""
        return await self._step(lambda: self.sync.apply(calls, wait=False, **options), timeout, wait)

    async def check(
        self,
        *names: str,
        args: Sequence[str] = (),
        timeout: float | None = None,
        wait: bool = True,
        **options: Unpack[JobOptions],
    ) -> Any:
        return await self._step(lambda: self.sync.check(*names, args=args, wait=False, **options), timeout, wait)

    async def exec(
        self, command: str, *, timeout: float | None = None, wait: bool = True, **options: Unpack[JobOptions]
    ) -> Any:
        return await self._step(lambda: self.sync.exec(command, wait=False, **options), timeout, wait)

    async def land(self, *, timeout: float | None = None, wait: bool = True, **options: Unpack[LandOptions]) -> Any:
        return await self._step(lambda: self.sync.land(wait=False, **options), timeout, wait)

    async def _step(self, send: Callable[[], Job], timeout: float | None, wait: bool) -> JobResult | AsyncJob:
        job = AsyncJob(self._transport, (await asyncio.to_thread(send)).id)
        return await job.result(timeout) if wait else job


class AsyncClient:
    def __init__(self, url: str | None = None, *, token: str | None = None) -> None:
        self.sync = Client(url, token=token)
        self.transport = self.sync.transport

    jobs = _threaded(Client.jobs)
    workers = _threaded(Client.workers)

    async def submit(self, repo: str, calls: object, **options: Unpack[SubmitOptions]) -> AsyncJob:
        return AsyncJob(self.transport, (await asyncio.to_thread(self.sync.submit, repo, calls, **options)).id)

    async def job(self, job_id: str) -> AsyncJob:
        return AsyncJob(self.transport, (await asyncio.to_thread(self.sync.job, job_id)).id)

    async def draft(
        self,
        repo: str,
        base: str | None = None,
        *,
        root: str | os.PathLike[str] | None = None,
        ttl: float = DRAFT_TTL,
        timeout: float | None = STEP_TIMEOUT,
    ) -> AsyncDraft:
        return AsyncDraft(
            self.transport, await asyncio.to_thread(self.sync.draft, repo, base, root=root, ttl=ttl, timeout=timeout)
        )

    async def resume_draft(self, draft_id: str) -> AsyncDraft:
        return AsyncDraft(self.transport, await asyncio.to_thread(self.sync.resume_draft, draft_id))

    async def close(self) -> None:
        await self.transport.close_async()
        self.sync.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
