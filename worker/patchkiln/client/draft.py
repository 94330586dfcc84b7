"""A change that a caller builds over several turns, and lands as one commit."""

from collections.abc import Sequence
from typing import Any, Literal, Unpack, overload

from patchkiln.adapters import responses
from patchkiln.adapters.tools import FUNCTIONS, ExecTool
from patchkiln.client.job import Job, JobOptions, LandOptions, raise_unless_ok
from patchkiln.client.transport import Transport
from patchkiln.intake import read_batch
from patchkiln.jobs.request import JobRequest
from patchkiln.results import DraftInfo, JobResult

STEP_TIMEOUT = 60.0  # for steps that start no sandbox


class Draft:
    """A draft is kept in Redis, and holds no container.

    Each step is sent with the head that this object last saw. If another writer has moved it, StaleDraft is raised.
    """

    def __init__(self, transport: Transport, info: DraftInfo) -> None:
        self._transport = transport
        self.id, self.repo = info.id, info.repo
        self.functions = FUNCTIONS  # the model's tools, besides apply_patch
        self.last_patch_failed = False  # so that the model's next check can say that its edit is not there
        self._head = info.head
        # A step that may yet move the head, and whether it is quick enough to wait for. Landing is not.
        self._pending: tuple[Job, bool] | None = None

    def __repr__(self) -> str:
        return f"Draft({self.id!r})"

    @property
    def head(self) -> str:
        """The draft's newest candidate. Steps that were sent through other objects are not seen."""
        if self._pending:
            job, is_quick = self._pending
            self._update_head(job.result(STEP_TIMEOUT) if is_quick else job.status())
        return self._head

    @property
    def tools(self) -> list[Any]:
        """The model's tools, for `responses.create(tools=...)`."""
        return responses.declare(self)

    def offer_exec(self) -> None:
        """Add `exec` to this object's tools. The operator must allow it too."""
        self.functions = (*FUNCTIONS, ExecTool)

    def handle(self, response: object) -> list[Any]:
        """Answer, in order, each call to one of `tools`. Handling a response again applies nothing twice."""
        return responses.answer(self, response)

    @overload
    def apply(
        self, calls: object, *, timeout: float | None = ..., wait: Literal[True] = ..., **options: Unpack[JobOptions]
    ) -> JobResult: ...
    @overload
    def apply(self, calls: object, *, wait: Literal[False], **options: Unpack[JobOptions]) -> Job: ...
    def apply(
        self, calls: object, *, timeout: float | None = STEP_TIMEOUT, wait: bool = True, **options: Unpack[JobOptions]
    ) -> JobResult | Job:
        """Add a batch, whole or not at all. It runs no checks."""
        self.last_patch_failed = True  # until the result says otherwise, since the calls may not even be readable
        job = self._write({"action": "apply"}, calls=read_batch(calls), **options)
        return self._finish(job, timeout) if wait else job

    @overload
    def check(
        self,
        *names: str,
        args: Sequence[str] = ...,
        timeout: float | None = ...,
        wait: Literal[True] = ...,
        **options: Unpack[JobOptions],
    ) -> JobResult: ...
    @overload
    def check(
        self, *names: str, args: Sequence[str] = ..., wait: Literal[False], **options: Unpack[JobOptions]
    ) -> Job: ...
    def check(
        self,
        *names: str,
        args: Sequence[str] = (),
        timeout: float | None = None,
        wait: bool = True,
        **options: Unpack[JobOptions],
    ) -> JobResult | Job:
        """Run the named checks, or all, and land nothing. A run with extra `args` never counts towards landing."""
        job = self._send({"action": "check", "names": names, "args": args}, **options)
        return job.result(timeout) if wait else job

    @overload
    def exec(
        self, command: str, *, timeout: float | None = ..., wait: Literal[True] = ..., **options: Unpack[JobOptions]
    ) -> JobResult: ...
    @overload
    def exec(self, command: str, *, wait: Literal[False], **options: Unpack[JobOptions]) -> Job: ...
    def exec(
        self, command: str, *, timeout: float | None = None, wait: bool = True, **options: Unpack[JobOptions]
    ) -> JobResult | Job:
        """Run a command in a throwaway sandbox, if the operator allows that. `checks[0]` has its log."""
        job = self._send({"action": "exec", "command": command}, **options)
        return job.result(timeout) if wait else job

    @overload
    def land(
        self, *, timeout: float | None = ..., wait: Literal[True] = ..., **options: Unpack[LandOptions]
    ) -> JobResult: ...
    @overload
    def land(self, *, wait: Literal[False], **options: Unpack[LandOptions]) -> Job: ...
    def land(
        self, *, timeout: float | None = None, wait: bool = True, **options: Unpack[LandOptions]
    ) -> JobResult | Job:
        """Take the draft through the gate as one commit. If it lands, the draft goes on from that commit."""
        job = self._write({"action": "land"}, **options)
        return self._finish(job, timeout) if wait else job

    def undo(self, **options: Unpack[JobOptions]) -> JobResult:
        """Take back the last apply or rebase."""
        return self._finish(self._write({"action": "undo"}, **options), STEP_TIMEOUT)

    def rebase(self, onto: str | None = None, **options: Unpack[JobOptions]) -> JobResult:
        """Merge the draft onto a revision: by default, the present tip of the branch that it came from."""
        return self._finish(self._write({"action": "rebase", "onto": onto}, **options), STEP_TIMEOUT)

    def read(self, path: str, start: int | None = None, end: int | None = None) -> str:
        """A file's text, or that of its lines from `start` to `end`, which count from 1."""
        return self._view(action="read", path=path, start=start, end=end)

    def ls(self, path: str = "", *, recursive: bool = False) -> str:
        """The paths in a folder, one a line. Folders end in a slash."""
        return self._view(action="ls", path=path, recursive=recursive)

    def grep(self, pattern: str, *paths: str, fixed: bool = False, ignore_case: bool = False) -> str:
        """The lines that match, as `path:line:text`."""
        return self._view(action="grep", pattern=pattern, paths=paths, fixed=fixed, ignore_case=ignore_case)

    def diff(self, *paths: str) -> str:
        """The draft against its base, as a unified diff."""
        return self._view(action="diff", paths=paths)

    def _view(self, **step: object) -> str:
        return raise_unless_ok(self._send(step).result(STEP_TIMEOUT)).text or ""

    def _send(self, step: dict[str, object], **fields: Any) -> Job:
        request = JobRequest.of(repo=self.repo, draft=self.id, head=self.head, step=step, **fields)
        return Job(self._transport, self._transport.submit(request))

    def _write(self, step: dict[str, object], **fields: Any) -> Job:
        job = self._send(step, **fields)
        self._pending = job, step["action"] != "land"
        return job

    def _finish(self, job: Job, timeout: float | None) -> JobResult:
        result = job.result(timeout)
        self._update_head(result)
        return result

    def _update_head(self, result: JobResult) -> None:
        if not result.final:
            return
        self._pending = None
        if result.ok:
            self.last_patch_failed = False
        # A repeated key gives the result of an old step. That did not start from this head, so it must not move it.
        if result.head and result.base == self._head:
            self._head = result.head
