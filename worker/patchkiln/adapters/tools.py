"""The tools that a model is given on a draft. Each API's form of them is derived from these classes.

A class's docstring and fields are what the model reads. None can choose a branch, approve or waive a check.
"""

import inspect
import json
from abc import abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from patchkiln.client.job import Job
from patchkiln.errors import BadRequest, KeyReused, StaleDraft, UnknownDraft, UnknownRepository, explain
from patchkiln.results import JobResult

if TYPE_CHECKING:
    from patchkiln.client.draft import Draft

# Refusals that no other call by the model could avoid, so they are raised to its caller.
CALLERS_TO_MEND = (KeyReused, StaleDraft, UnknownDraft, UnknownRepository)


class Answer(NamedTuple):
    ok: bool
    text: str

    @classmethod
    def of(cls, result: JobResult) -> "Answer":
        if result.status == "awaiting_approval":
            waiting = f"Not done yet: job {result.job_id} waits for a person's approval. Tell the user."
            return cls(False, f"{waiting}\n{result.summary}")
        return cls(result.ok, result.summary)

    def __str__(self) -> str:
        """For replies that have no field for failure."""
        return self.text if self.ok else f"Failed: {self.text}"


class Tool(BaseModel):
    """One call's arguments, and what it does with them."""

    model_config = ConfigDict(defer_build=True, extra="forbid")

    name: ClassVar[str]
    changes_nothing: ClassVar[bool] = True

    @abstractmethod
    def run(self, draft: "Draft", key: str | None) -> Answer: ...

    @classmethod
    def answer(cls, draft: "Draft", arguments: object, key: str | None = None) -> Answer:
        """Run a call whose arguments are JSON text or a dict. The model's mistakes are answers, not exceptions."""
        try:
            call = cls.model_validate(json.loads(arguments or "{}") if isinstance(arguments, str) else arguments or {})
        except (ValueError, RecursionError) as error:
            cause = explain(error) if isinstance(error, ValidationError) else f"they are not JSON ({error})"
            draft.last_patch_failed |= cls is ApplyPatch
            return Answer(False, f"The arguments are not valid: {cause}.")
        try:
            return call.run(draft, key)
        except CALLERS_TO_MEND:
            raise
        except BadRequest as refusal:
            return Answer(False, str(refusal))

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


class ApplyPatch(Tool):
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
    changes_nothing = False
    patch: str

    def run(self, draft: "Draft", key: str | None) -> Answer:
        return apply_operation(draft, {"type": "envelope", "patch": self.patch}, key)


class Read(Tool):
    """Read a text file as it is in the draft."""

    name = "read"
    path: str = Field(description="Relative to the repository's root.")
    start: int | None = Field(default=None, description="The first line, counting from 1.")
    end: int | None = Field(default=None, description="The last line to give.")

    def run(self, draft: "Draft", key: str | None) -> Answer:
        return Answer(True, draft.read(self.path, self.start, self.end) or "[the file is empty]")


class Ls(Tool):
    """List a folder of the draft. Folders end in a slash."""

    name = "ls"
    path: str = Field(default="", description="Empty for the repository's root.")
    recursive: bool = False

    def run(self, draft: "Draft", key: str | None) -> Answer:
        return Answer(True, draft.ls(self.path, recursive=self.recursive) or "[no files]")


class Grep(Tool):
    """Search the draft's files. Gives path:line:text for each line that matches."""

    name = "grep"
    pattern: str = Field(description="An extended regular expression.")
    paths: list[str] = Field(default=[], description="Files or folders to search; empty for all.")
    fixed: bool = Field(default=False, description="Take the pattern as plain text.")
    ignore_case: bool = False

    def run(self, draft: "Draft", key: str | None) -> Answer:
        found = draft.grep(self.pattern, *self.paths, fixed=self.fixed, ignore_case=self.ignore_case)
        return Answer(True, found or "[no matches]")


class Diff(Tool):
    """Show what the draft changes so far, as a unified diff."""

    name = "diff"
    paths: list[str] = Field(default=[], description="Files or folders to show; empty for all.")

    def run(self, draft: "Draft", key: str | None) -> Answer:
        return Answer(True, draft.diff(*self.paths) or "[no changes]")


class Check(Tool):
    """Run the repository's tests and linters on the draft. It cannot land until all of them pass."""

    name = "check"
    names: list[str] = Field(default=[], description="Checks from patchkiln.toml; empty for all.")
    args: list[str] = Field(default=[], description="Extra arguments for their commands, such as one test's name.")

    def run(self, draft: "Draft", key: str | None) -> Answer:
        result = settled(draft.check(*self.names, args=self.args, key=key, wait=False))
        answer = Answer.of(result)
        if not draft.last_patch_failed:
            return answer
        details = answer.text.partition("\n")[2] if result.ok else answer.text
        return Answer(answer.ok, f"The last patch failed, so the draft is unchanged. Without that patch:\n{details}")


class Undo(Tool):
    """Take back the last batch of edits that was applied to the draft."""

    name = "undo"
    changes_nothing = False

    def run(self, draft: "Draft", key: str | None) -> Answer:
        return Answer.of(draft.undo(key=key))


class Exec(Tool):
    """Run a shell command on a throwaway copy of the draft, with no network. What it writes is not kept."""

    name = "exec"
    command: str

    def run(self, draft: "Draft", key: str | None) -> Answer:
        result = settled(draft.exec(self.command, key=key, wait=False))
        if not result.checks:
            return Answer.of(result)
        run = result.checks[0]
        ending = f"exit status {run.exit_code}" if run.status in ("passed", "failed") else run.status.replace("_", " ")
        return Answer(run.status == "passed", f"[{ending}]\n{run.log}")


# Without ApplyPatch, which OpenAI's models have built in, and Exec, which the operator must allow.
FUNCTIONS: tuple[type[Tool], ...] = (Read, Ls, Grep, Diff, Check, Undo)


def apply_operation(draft: "Draft", operation: dict[str, Any], key: str | None = None) -> Answer:
    result = draft.apply([operation], key=key)
    return Answer(result.ok, result.outputs[0]["output"])


def settled(job: Job) -> JobResult:
    """Wait until the job is final or needs a person, which may take days."""
    for event in job.events():
        if event.data.get("status") == "awaiting_approval" and (now := job.status()).status == "awaiting_approval":
            return now
    return job.status()
