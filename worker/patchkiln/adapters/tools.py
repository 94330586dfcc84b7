"""The tools that a model is given on a draft, besides those that edit. Each API's form of them is derived from these.

A class's docstring and fields are what the model reads. No tool can choose a branch, approve or waive a check.
"""

import sys
from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

from pydantic import ConfigDict, Field, PositiveInt, ValidationError

from patchkiln.adapters.selecting import select
from patchkiln.apis import Item
from patchkiln.calls import Call, Operation
from patchkiln.client.job import Job
from patchkiln.edit_tools import Path, TextEditor, ToolSchema, read_arguments
from patchkiln.errors import BadRequest, KeyReused, StaleDraft, UnknownDraft, UnknownRepository, explain
from patchkiln.results import CheckResult, Event, JobResult
from patchkiln.text import MAX_LINE_CHARS, WINDOW_CHARS, WINDOW_LINES, clip, numbered_window, printable

if TYPE_CHECKING:
    from patchkiln.client.draft import Draft

# The model cannot fix these by sending something else, so they are raised to the program that drives it.
CALLER_ERRORS = (KeyReused, StaleDraft, UnknownDraft, UnknownRepository)
_LOG_CONTEXT = 3  # lines on each side of a match


class ToolReply(NamedTuple):
    ok: bool
    text: str

    @classmethod
    def of(cls, result: JobResult) -> "ToolReply":
        if result.status == "awaiting_approval":
            waiting = f"Not done yet: job {result.job_id} waits for a person's approval. Tell the user."
            return cls(False, f"{waiting}\n{result.summary}")
        return cls(result.ok, result.summary)


class Tool(ToolSchema):
    """A call has two halves, `submit` and `reply`, so that others need not wait while its job runs."""

    model_config = ConfigDict(extra="forbid")

    read_only = True
    is_slow: ClassVar[bool] = False  # it needs a sandbox

    @abstractmethod
    def submit(self, draft: "Draft", key: str | None) -> Job | ToolReply: ...

    def reply(self, result: JobResult) -> ToolReply:
        return ToolReply.of(result)

    def repeats(self, earlier: "Tool") -> bool:
        return type(self) is type(earlier) and dict(self) == dict(earlier)

    @classmethod
    def declare(cls, draft: "Draft", *, strict: bool) -> Item:
        return cls.declaration(strict=strict)

    @classmethod
    def from_arguments(cls, arguments: object) -> Self | ToolReply:
        """They are JSON text or a dict. The model's mistakes are answers, not exceptions."""
        try:
            return cls.model_validate(read_arguments(arguments))
        except ValueError as error:
            return _malformed(error)

    def begin(self, draft: "Draft", key: str | None) -> Job | ToolReply:
        """`submit`, with a refusal as an answer."""
        try:
            return self.submit(draft, key)
        except CALLER_ERRORS:
            raise
        except BadRequest as refusal:
            return ToolReply(False, str(refusal))

    def run(self, draft: "Draft", key: str | None) -> ToolReply:
        job = self.begin(draft, key)
        if isinstance(job, ToolReply):
            return job
        return self.reply(result_or_approval(job) if self.is_slow else job.result(draft.step_timeout))


def _malformed(error: ValueError) -> ToolReply:
    cause = explain(error) if isinstance(error, ValidationError) else str(error)
    return ToolReply(False, f"The call is malformed: {clip(cause, 1000)}.")


class OneEdit(Tool):
    """A call to any of the edit tools, where calls come one at a time."""

    name = "edit"
    read_only = False
    operation: Operation

    def submit(self, draft: "Draft", key: str | None) -> Job:
        return draft.apply([Call(call_id="call_1", operation=self.operation)], key=key, wait=False)

    def reply(self, result: JobResult) -> ToolReply:
        return ToolReply(result.ok, result.outputs[0]["output"])


class _View(Tool):
    """Its fields are those of the draft's step."""

    step: ClassVar[Item]
    if_empty: ClassVar[str] = "[nothing]"

    def submit(self, draft: "Draft", key: str | None) -> Job:
        # Where every field is required, an empty string is how a model leaves one out.
        return draft.start_step(self.step | {name: value for name, value in self if value != ""})

    def reply(self, result: JobResult) -> ToolReply:
        return ToolReply(True, result.text or self.if_empty) if result.ok else ToolReply.of(result)


class ReadTool(_View):
    """Read a text file as it is in the draft. Each line comes after its number and a tab, which are not in the file.

    A long file comes in parts. Find the lines that you need with grep, and then give start and end.
    """

    name = "read"
    step = {"action": "read", "numbered": True}
    path: Path
    start: PositiveInt | None = Field(default=None, description="The first line, counting from 1.")
    end: PositiveInt | None = Field(default=None, description="The last line to give.")

    @classmethod
    def from_view(cls, arguments: object) -> Self | ToolReply:
        """For the `view` command of Anthropic's text editor."""
        try:
            view = TextEditor.model_validate(read_arguments(arguments))
        except ValueError as error:
            return _malformed(error)
        start, end = view.view_range or (None, None)
        return cls.from_arguments({"path": view.path or ".", "start": start, "end": sys.maxsize if end == -1 else end})


class LsTool(_View):
    """List a folder of the draft, or find files by name. Folders end in a slash."""

    name = "ls"
    step = {"action": "ls"}
    if_empty = "[no files]"
    path: str = Field(default="", description="Empty for the repository's root.")
    recursive: bool = False
    glob: str = Field(default="", description="List only such files, at any depth: *.py, or src/**/test_*.{js,ts}.")


class GrepTool(_View):
    """Search the draft's files. Gives path:line:text for each line that matches."""

    name = "grep"
    step = {"action": "grep"}
    if_empty = "[no matches]"
    pattern: str = Field(description="A Perl-compatible regular expression.")
    paths: list[str] = Field(default=[], description="Files, folders or globs such as *.py to search; empty for all.")
    fixed: bool = Field(default=False, description="Take the pattern as plain text.")
    ignore_case: bool = False
    context: int = Field(default=0, description="How many lines to show before and after each match.")
    files_only: bool = Field(default=False, description="Give only the paths of the files that match.")


class DiffTool(_View):
    """Show what the draft changes so far, as a unified diff."""

    name = "diff"
    step = {"action": "diff"}
    if_empty = "[no changes]"
    paths: list[str] = Field(default=[], description="Files or folders to show; empty for all.")


class DependencyTool(_View):
    """Read, list or search the source of the installed dependencies, which are not among the draft's files."""

    name = "read_dependency"
    step = {"action": "installed"}
    if_empty = "[no matches]"
    is_slow = True
    path: str = Field(
        default="",
        description="A package's folder or file, such as requests/sessions.py, or a path from a traceback. "
        "Empty lists what is installed.",
    )
    pattern: str = Field(default="", description="An extended regular expression to search the path for.")
    start: PositiveInt | None = Field(default=None, description="A file's first line, counting from 1.")
    end: PositiveInt | None = Field(default=None, description="The last line to give.")


class CheckTool(Tool):
    """Run the repository's tests and linters on the draft. It cannot land until all of them pass."""

    name = "check"
    is_slow = True
    names: list[str] = Field(default=[], description="Names of checks, not of tests; empty for all.")
    test: str = Field(default="", description="Run only this test: its name, its file, or its id from a failure.")
    args: list[str] = Field(default=[], description="Options for the test runner, such as -s for pytest.")
    _follows_failed_patch: bool = False

    @classmethod
    def declare(cls, draft: "Draft", *, strict: bool) -> Item:
        listed = "".join(f"\n- {name}: {clip(' '.join(run.split()), 200)}" for name, run in draft.checks.items())
        return cls.declaration(strict=strict, more=listed and f"\n\nThe checks, and what each runs:{listed}")

    def submit(self, draft: "Draft", key: str | None) -> Job:
        names, args = self.names, self.args
        if self.test and all(name in draft.checks for name in names):  # else the worker says which there are
            test = self.test.removeprefix(f"{draft.root}/") if draft.root else self.test  # the sandbox has no such root
            names, picking = select(test, {name: draft.checks[name] for name in names or draft.checks})
            args = [*picking, *args]
        job = draft.check(*names, args=args, key=key, wait=False)
        self._follows_failed_patch = draft.last_patch_failed
        return job

    def reply(self, result: JobResult) -> ToolReply:
        ok, text = ToolReply.of(result)
        if not ok and any(check.log for check in result.checks):
            text += "\nThe log tool has the whole output."
        if self._follows_failed_patch:
            details = text.partition("\n")[2] if ok else text
            text = f"The last patch failed, so the draft is unchanged. Without that patch:\n{details}"
        return ToolReply(ok, text)


class LogTool(Tool):
    """Show what the last check or command printed, such as a whole traceback. By default, the end of it."""

    name = "log"
    check: str = Field(default="", description="Which check's output; empty for the first that failed.")
    search: str = Field(default="", description="Give only the lines around this text. Case does not matter.")
    start: PositiveInt | None = Field(default=None, description="The first line, counting from 1.")
    end: PositiveInt | None = Field(default=None, description="The last line to give.")

    def submit(self, draft: "Draft", key: str | None) -> ToolReply:
        result = draft.last_run()
        if result and not result.final:
            return ToolReply(False, "The last check is still running. Call it again to wait for it.")
        ran = {check.name: check for check in result.checks if check.status != "skipped"} if result else {}
        if not ran:
            return ToolReply(False, "There is no output yet. Run check first.")
        if self.check and self.check not in ran:
            return ToolReply(False, f"The last run has no output from {self.check!r:.100}, only from {', '.join(ran)}.")
        # A check that was stopped early did not fail, and the tests usually print more than the linters.
        chosen = ran.get(self.check) or max(
            ran.values(), key=lambda run: (_has_failed(run), not _has_failed(run) and len(run.log))
        )
        others = ", ".join(f"{name} ({_ending(check)})" for name, check in ran.items() if check is not chosen)
        heading = f"[{chosen.name}: {_ending(chosen)}{others and f'; there is also output from {others}'}]\n"
        lines = _log_lines(chosen)
        return ToolReply(True, heading + (self._matches(lines) if self.search else _page(lines, self.start, self.end)))

    def _matches(self, lines: list[str]) -> str:
        wanted, first = self.search.lower(), (self.start or 1) - 1
        hits = [at for at in range(first, min(self.end or len(lines), len(lines))) if wanted in lines[at].lower()]
        near = {at for hit in hits for at in range(max(hit - _LOG_CONTEXT, 0), min(hit + _LOG_CONTEXT + 1, len(lines)))}
        text = ""
        for at in sorted(near):
            if len(text) > WINDOW_CHARS:
                return f"{text}[{len(hits)} lines match; the next part starts at {at + 1}]\n"
            text += "--\n" * bool(text and at - 1 not in near) + f"{at + 1}\t{clip(lines[at], MAX_LINE_CHARS)}\n"
        return text or f"[no matches in its {len(lines)} lines]"


def _has_failed(check: CheckResult) -> bool:
    return check.status in ("failed", "timed_out", "out_of_memory")


def _ending(check: CheckResult) -> str:
    return check.status.replace("_", " ")


def _log_lines(check: CheckResult) -> list[str]:
    return printable(check.log).removesuffix("\n").split("\n") if check.log else []


def _page(lines: list[str], start: int | None, end: int | None) -> str:
    """With no start, the part that closes the output, which is where a runner sums up."""
    if start is None:
        end = start = min(end or len(lines), len(lines))
        room = WINDOW_CHARS // 2
        while start > max(end - WINDOW_LINES // 2, 1) and (room := room - len(lines[start - 2][:MAX_LINE_CHARS])) > 0:
            start -= 1
    return numbered_window(lines[start - 1 :], "The output", total=len(lines), start=start, end=end)


class UndoTool(Tool):
    """Take back the last batch of edits that was applied to the draft."""

    name = "undo"
    read_only = False

    def submit(self, draft: "Draft", key: str | None) -> Job:
        return draft.start_step({"action": "undo"}, key=key)


class ExecTool(Tool):
    """Run a shell command on a throwaway copy of the draft, with no network. What it writes is not kept."""

    name = "exec"
    is_slow = True
    command: str

    def submit(self, draft: "Draft", key: str | None) -> Job:
        return draft.exec(self.command, key=key, wait=False)

    def reply(self, result: JobResult) -> ToolReply:
        if not result.checks:
            return ToolReply.of(result)
        run = result.checks[0]
        ending = f"exit status {run.exit_code}" if run.status in ("passed", "failed") else _ending(run)
        log = run.log
        if len(log) > WINDOW_CHARS:
            log = f"{_page(_log_lines(run), None, None)}The log tool has the whole output."
        return ToolReply(run.status == "passed", f"[{ending}]\n{log}")


# The tools that every draft offers. Exec must be asked for.
FUNCTIONS: tuple[type[Tool], ...] = (ReadTool, LsTool, GrepTool, DiffTool, CheckTool, LogTool, DependencyTool, UndoTool)


def result_or_approval(job: Job, on_event: Callable[[Event], None] = lambda _: None) -> JobResult:
    """Wait until the job is final or waits for approval. An approval may take days, so that is not waited for."""
    for event in job.events():
        on_event(event)
        if event.data.get("status") == "awaiting_approval":
            current = job.status()
            if current.status == "awaiting_approval":  # the event may be an old one
                return current
    return job.status()
