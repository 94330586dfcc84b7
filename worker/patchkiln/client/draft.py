"""A change that a caller builds over several turns, and lands as one commit."""

from collections.abc import Sequence
from typing import Any, Literal, Unpack, overload

from patchkiln.adapters import turns
from patchkiln.adapters.tools import FUNCTIONS, ExecTool
from patchkiln.apis import ApiName
from patchkiln.client.job import Job, JobOptions, LandOptions, raise_unless_ok
from patchkiln.client.transport import Transport
from patchkiln.errors import UnknownJob
from patchkiln.intake import read_batch
from patchkiln.jobs import steps
from patchkiln.jobs.query import JobQuery
from patchkiln.jobs.request import JobRequest
from patchkiln.results import DraftInfo, JobResult

STEP_TIMEOUT = 60.0  # for steps that start no sandbox
_STEPS_SEARCHED = 200  # for the last check of a draft that was resumed


class Draft:
    """A draft is kept in Redis, and holds no container.

    Each step is sent with the head that this object last saw. If another writer has moved it, StaleDraft is raised.
    """

    def __init__(self, transport: Transport, info: DraftInfo) -> None:
        self._transport = transport
        self.id, self.repo, self.root = info.id, info.repo, info.root
        self.checks, self.allows_exec = info.checks, info.allow_exec
        self.functions = FUNCTIONS  # the model's tools, besides those that edit
        self.step_timeout = STEP_TIMEOUT  # how long a model's read or edit may take
        self.last_patch_failed = False  # so that the model's next check can say that its edit is not there
        self._head = info.head
        # A step that may yet move the head, and whether it is quick enough to wait for. Landing is not.
        self._pending: tuple[Job, bool] | None = None
        self._last_run: Job | None = None

    def __repr__(self) -> str:
        return f"Draft({self.id!r})"

    @property
    def head(self) -> str:
        """The draft's newest candidate. Steps that were sent through other objects are not seen."""
        if self._pending:
            job, is_quick = self._pending
            try:
                self._update_head(job.result(self.step_timeout) if is_quick else job.status())
            except UnknownJob:  # Redis was restored to before that step, or else the next step finds the head moved
                self._pending = None
        return self._head

    @property
    def tools(self) -> list[Any]:
        """The model's tools, for `responses.create(tools=...)`."""
        return self.tools_for("responses")

    def tools_for(self, api: ApiName) -> list[Any]:
        """The model's tools, as that API takes them."""
        return turns.declare(self, api)

    def offer_exec(self) -> None:
        """Add `exec` to this object's tools, if the operator allows it."""
        self.functions = (*FUNCTIONS, ExecTool) if self.allows_exec else FUNCTIONS

    def handle(self, response: object) -> list[Any]:
        """Answer each call to one of the tools, in order and in its API's form. A repeat applies nothing twice."""
        return turns.answer(self, response)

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
        _ = self.head  # an earlier step's result must not overrule the next line
        self.last_patch_failed = True  # until the result says otherwise, since the calls may not even be readable
        job = self.start_step({"action": "apply"}, calls=read_batch(calls), **options)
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
        job = self.start_step({"action": "check", "names": names, "args": args}, **options)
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
        job = self.start_step({"action": "exec", "command": command}, **options)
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
        job = self.start_step({"action": "land"}, **options)
        return self._finish(job, timeout) if wait else job

    def undo(self, **options: Unpack[JobOptions]) -> JobResult:
        """Take back the last apply or rebase."""
        return self._finish(self.start_step({"action": "undo"}, **options), self.step_timeout)

    def rebase(self, onto: str | None = None, **options: Unpack[JobOptions]) -> JobResult:
        """Merge the draft onto a revision: by default, the present tip of the branch that it came from."""
        result = self._finish(self.start_step({"action": "rebase", "onto": onto}, **options), self.step_timeout)
        self.checks = self._transport.draft(self.id).checks
        return result

    def read(self, path: str, start: int | None = None, end: int | None = None, *, numbered: bool = False) -> str:
        """A file's text, or that of its lines from `start` to `end`, which count from 1.

        With `numbered`, it is what a model's `read` gives: a window of the file, with line numbers.
        """
        return self._view(action="read", path=path, start=start, end=end, numbered=numbered)

    def ls(self, path: str = "", *, recursive: bool = False, glob: str | None = None) -> str:
        """The paths in a folder, one a line, or those below it that match `glob`. Folders end in a slash."""
        return self._view(action="ls", path=path, recursive=recursive, glob=glob)

    def grep(
        self,
        pattern: str,
        *paths: str,
        fixed: bool = False,
        ignore_case: bool = False,
        context: int = 0,
        files_only: bool = False,
    ) -> str:
        """The lines that match a Perl-compatible regular expression, as `path:line:text`."""
        options = {"fixed": fixed, "ignore_case": ignore_case, "context": context, "files_only": files_only}
        return self._view(action="grep", pattern=pattern, paths=paths, **options)

    def diff(self, *paths: str) -> str:
        """The draft against its base, as a unified diff."""
        return self._view(action="diff", paths=paths)

    def last_run(self) -> JobResult | None:
        """The draft's newest check, command or landing, which has the logs."""
        if self._last_run is None:
            recent = self._transport.jobs(JobQuery(draft=self.id, limit=_STEPS_SEARCHED))
            ran = next((job for job in recent if job.sandbox), None)
            return ran and self._transport.look(ran.job_id)
        return self._last_run.status()

    def start_step(self, step: dict[str, object], **fields: Any) -> Job:
        """Send any of the steps in `jobs/steps.py`, and do not wait for it."""
        request = JobRequest.of(repo=self.repo, draft=self.id, head=self.head, step=step, **fields)
        job = Job(self._transport, self._transport.submit(request))
        if isinstance(request.step, steps.Edit | steps.Land):
            self._pending = job, request.is_short
        if isinstance(request.step, steps.RunChecks | steps.Exec | steps.Land):
            self._last_run = job
        return job

    def _view(self, **step: object) -> str:
        return raise_unless_ok(self.start_step(step).result(self.step_timeout)).text or ""

    def _finish(self, job: Job, timeout: float | None) -> JobResult:
        result = job.result(timeout)
        self._update_head(result)
        return result

    def _update_head(self, result: JobResult) -> None:
        if not (result.final or result.commit):  # a job that has landed may still wait for its forge
            return
        self._pending = None
        if result.ok or result.calls:
            self.last_patch_failed = not result.ok
        # A repeated key gives the result of an old step. That did not start from this head, so it must not move it.
        if result.head and result.base == self._head:
            self._head = result.head
