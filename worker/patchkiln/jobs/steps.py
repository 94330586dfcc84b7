"""What can be asked of a draft, or about an earlier job. Each step travels as a job."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from patchkiln.jobs.fields import CommitId, Line, Strict, Text

DAY = 24 * 3600
DRAFT_TTL = 7 * DAY


class Open(Strict):
    """Start a draft at the request's `base`. The draft's id is the job's."""

    action: Literal["open"] = "open"
    ttl: float = Field(default=DRAFT_TTL, gt=0, le=90 * DAY)


class Apply(Strict):
    action: Literal["apply"] = "apply"


class Undo(Strict):
    action: Literal["undo"] = "undo"


class Rebase(Strict):
    action: Literal["rebase"] = "rebase"
    onto: Line | None = None  # None: the branch that the draft came from, as it is now


class RunChecks(Strict):
    action: Literal["check"] = "check"
    names: list[Line] = Field(default=[], max_length=100)
    args: list[Text] = Field(default=[], max_length=1000)


class Exec(Strict):
    action: Literal["exec"] = "exec"
    command: Text
    timeout: float | None = Field(default=None, gt=0)


class Installed(Strict):
    """Read, list or search a dependency in the sandbox."""

    action: Literal["installed"] = "installed"
    path: Text = ""
    pattern: Line | None = None
    start: PositiveInt | None = None
    end: PositiveInt | None = None


class Land(Strict):
    action: Literal["land"] = "land"


class Read(Strict):
    action: Literal["read"] = "read"
    path: Line
    start: PositiveInt | None = None  # lines count from 1, and both ends are included
    end: PositiveInt | None = None
    numbered: bool = False  # for a model: a window of numbered lines, or a folder's listing


class Ls(Strict):
    action: Literal["ls"] = "ls"
    path: Text = ""
    recursive: bool = False
    glob: Line | None = None


class Grep(Strict):
    action: Literal["grep"] = "grep"
    pattern: Line
    paths: list[Line] = Field(default=[], max_length=1000)
    fixed: bool = False
    ignore_case: bool = False
    context: int = Field(default=0, ge=0, le=100)  # lines before and after each match
    files_only: bool = False


class Diff(Strict):
    action: Literal["diff"] = "diff"
    paths: list[Line] = Field(default=[], max_length=1000)


class Show(Strict):
    """A job's candidate against its parent, or against `since`. It needs no draft."""

    action: Literal["show"] = "show"
    commit: CommitId
    since: CommitId | None = None
    # Or, to work on it elsewhere: the commit as a git bundle in base64, or the policy of `branch` as JSON.
    form: Literal["diff", "bundle", "policy"] = "diff"


class Publish(Strict):
    """Push a rejected job's candidate. The request's `base`, `replace` and `message` are that job's."""

    action: Literal["publish"] = "publish"
    job: Line
    branch: Line | None = None  # that the job was meant for
    had_args: bool = False  # its checks ran with extra arguments, so a pass says nothing


View = Read | Ls | Grep | Diff | Show
Edit = Open | Apply | Undo | Rebase
Step = Annotated[View | Edit | RunChecks | Exec | Installed | Land | Publish, Field(discriminator="action")]
