"""The tools that a model is given on a draft. Each API's form of them is derived from these classes.

A class's docstring and fields are what the model reads. No tool can choose a branch, approve or waive a check.
"""

import asyncio
import inspect
import json
from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from patchkiln.client.job import Job
from patchkiln.errors import BadRequest, KeyReused, StaleDraft, UnknownDraft, UnknownRepository, explain
from patchkiln.results import JobResult

if TYPE_CHECKING:
    from patchkiln.client.draft import Draft

# The model cannot fix these by sending something else, so they are raised to the program that drives it.
CALLER_ERRORS = (KeyReused, StaleDraft, UnknownDraft, UnknownRepository)


class ToolReply(NamedTuple):
    ok: bool
    text: str

    @classmethod
    def of(cls, result: JobResult) -> "ToolReply":
        if result.status == "awaiting_approval":
            waiting = f"Not done yet: job {result.job_id} waits for a person's approval. Tell the user."
            return cls(False, f"{waiting}\n{result.summary}")
        return cls(result.ok, result.summary)

    def __str__(self) -> str:
        """For replies that have no field for failure."""
        return self.text if self.ok else f"Failed: {self.text}"


class Tool(BaseModel):
    """A subclass is a tool, and an instance holds the arguments of one call to it."""

    model_config = ConfigDict(defer_build=True, extra="forbid")

    name: ClassVar[str]
    read_only: ClassVar[bool] = True

    @abstractmethod
    def run(self, draft: "Draft", key: str | None) -> ToolReply: ...

    @classmethod
    def answer(cls, draft: "Draft", arguments: object, key: str | None = None) -> ToolReply:
        """Run a call whose arguments are JSON text or a dict. The model's mistakes are answers, not exceptions."""
        try:
            call = cls.model_validate(json.loads(arguments or "{}") if isinstance(arguments, str) else arguments or {})
        except (ValueError, RecursionError) as error:
            cause = explain(error) if isinstance(error, ValidationError) else f"they are not JSON ({error})"
            draft.last_patch_failed |= cls is ApplyPatchTool
            return ToolReply(False, f"The arguments are not valid: {cause}.")
        try:
            return call.run(draft, key)
        except CALLER_ERRORS:
            raise
        except BadRequest as refusal:
            return ToolReply(False, str(refusal))

    @classmethod
    def describe(cls) -> str:
        return inspect.cleandoc(cls.__doc__ or "")

    @classmethod
    def parameters(cls, *, strict: bool) -> dict[str, Any]:
        """The JSON Schema. OpenAI's strict mode has no defaults, and requires every field."""
        schema = cls.model_json_schema()
        dropped = ("title", "default") if strict else ("title",)
        properties = {
            name: {word: value for word, value in field.items() if word not in dropped}
            for name, field in schema["properties"].items()
        }
        required = list(properties) if strict else schema.get("required", [])
        return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


class ApplyPatchTool(Tool):
    """Edit files in the draft, all or none of them. It runs no checks. A patch looks like this:

    *** Begin Patch
    *** Update File: src/app.py
    @@ def main():
         a line of context
    -    the old line
    +    the new line
    *** Add File: notes.txt
    +each line of the new file
    *** Delete File: old.txt
    *** End Patch

    To rename a file, put `*** Move to: new/path` on the line after `*** Update File:`.
    """

    name = "apply_patch"
    read_only = False
    patch: str

    def run(self, draft: "Draft", key: str | None) -> ToolReply:
        return apply_operation(draft, {"type": "envelope", "patch": self.patch}, key)


class ReadTool(Tool):
    """Read a text file as it is in the draft."""

    name = "read"
    path: str = Field(description="Relative to the repository's root.")
    start: int | None = Field(default=None, description="The first line, counting from 1.")
    end: int | None = Field(default=None, description="The last line to give.")

    def run(self, draft: "Draft", key: str | None) -> ToolReply:
        return ToolReply(True, draft.read(self.path, self.start, self.end) or "[the file is empty]")


class LsTool(Tool):
    """List a folder of the draft. Folders end in a slash."""

    name = "ls"
    path: str = Field(default="", description="Empty for the repository's root.")
    recursive: bool = False

    def run(self, draft: "Draft", key: str | None) -> ToolReply:
        return ToolReply(True, draft.ls(self.path, recursive=self.recursive) or "[no files]")


class GrepTool(Tool):
    """Search the draft's files. Gives path:line:text for each line that matches."""

    name = "grep"
    pattern: str = Field(description="An extended regular expression.")
    paths: list[str] = Field(default=[], description="Files or folders to search; empty for all.")
    fixed: bool = Field(default=False, description="Take the pattern as plain text.")
    ignore_case: bool = False

    def run(self, draft: "Draft", key: str | None) -> ToolReply:
        found = draft.grep(self.pattern, *self.paths, fixed=self.fixed, ignore_case=self.ignore_case)
        return ToolReply(True, found or "[no matches]")


class DiffTool(Tool):
    """Show what the draft changes so far, as a unified diff."""

    name = "diff"
    paths: list[str] = Field(default=[], description="Files or folders to show; empty for all.")

    def run(self, draft: "Draft", key: str | None) -> ToolReply:
        return ToolReply(True, draft.diff(*self.paths) or "[no changes]")


class CheckTool(Tool):
    """Run the repository's tests and linters on the draft. It cannot land until all of them pass."""

    name = "check"
    names: list[str] = Field(default=[], description="Checks from patchkiln.toml; empty for all.")
    args: list[str] = Field(default=[], description="Extra arguments for their commands, such as one test's name.")

    def run(self, draft: "Draft", key: str | None) -> ToolReply:
        result = result_or_approval(draft.check(*self.names, args=self.args, key=key, wait=False))
        answer = ToolReply.of(result)
        if not draft.last_patch_failed:
            return answer
        details = answer.text.partition("\n")[2] if result.ok else answer.text
        return ToolReply(answer.ok, f"The last patch failed, so the draft is unchanged. Without that patch:\n{details}")


class UndoTool(Tool):
    """Take back the last batch of edits that was applied to the draft."""

    name = "undo"
    read_only = False

    def run(self, draft: "Draft", key: str | None) -> ToolReply:
        return ToolReply.of(draft.undo(key=key))


class ExecTool(Tool):
    """Run a shell command on a throwaway copy of the draft, with no network. What it writes is not kept."""

    name = "exec"
    command: str

    def run(self, draft: "Draft", key: str | None) -> ToolReply:
        result = result_or_approval(draft.exec(self.command, key=key, wait=False))
        if not result.checks:
            return ToolReply.of(result)
        run = result.checks[0]
        ending = f"exit status {run.exit_code}" if run.status in ("passed", "failed") else run.status.replace("_", " ")
        return ToolReply(run.status == "passed", f"[{ending}]\n{run.log}")


# The function tools that every draft offers. OpenAI's models have apply_patch built in, and exec must be asked for.
FUNCTIONS: tuple[type[Tool], ...] = (ReadTool, LsTool, GrepTool, DiffTool, CheckTool, UndoTool)


def apply_operation(draft: "Draft", operation: dict[str, Any], key: str | None = None) -> ToolReply:
    result = draft.apply([operation], key=key)
    return ToolReply(result.ok, result.outputs[0]["output"])


def result_or_approval(job: Job) -> JobResult:
    """Wait until the job is final or waits for approval. An approval may take days, so that is not waited for."""
    for event in job.events():
        if event.data.get("status") == "awaiting_approval":
            current = job.status()
            if current.status == "awaiting_approval":  # the event may be an old one
                return current
    return job.status()


class ToolThread:
    """Runs tool calls one after another, even if they arrive at once, because a draft has one writer.

    A lock would not do: if a caller stopped waiting, it would be released while the call was still running.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="patchkiln-tools")

    async def run(self, call: Callable[[], ToolReply]) -> ToolReply:
        return await asyncio.wrap_future(self._thread.submit(call))
