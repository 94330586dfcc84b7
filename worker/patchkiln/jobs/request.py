"""A caller's request, validated and normalised."""

import hashlib
import json
from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    StringConstraints,
    ValidationInfo,
    field_validator,
    model_validator,
)

from patchkiln.calls import Call
from patchkiln.jobs import steps
from patchkiln.jobs.fields import Author, Branch, CommitId, Line, Root, Strict, Text

MAX_METADATA_BYTES = 64 << 10
WITHOUT_CALLS = "without calls"  # the validation context for a request whose calls were left out for their size

Priority = Literal["interactive", "normal", "background"]


class PullRequestOptions(Strict):
    title: Annotated[Line, StringConstraints(max_length=240, pattern=r"\S")] | None = None  # default: the commit's
    body: Annotated[Text, StringConstraints(max_length=30_000)] | None = None
    into: Branch | None = None
    draft: bool = False
    # GitLab takes labels as one text, with commas between them.
    labels: list[Annotated[Line, StringConstraints(max_length=50, pattern="^[^,]+$")]] = Field(
        default=[], max_length=50
    )


def _from_flag(value: object) -> object:
    return ({} if value else None) if isinstance(value, bool) else value


WantedPullRequest = Annotated[
    PullRequestOptions | None, BeforeValidator(_from_flag, json_schema_input_type=PullRequestOptions | bool | None)
]


class Options(Strict):
    """How a batch or a draft should land."""

    branch: Branch | None = None
    base: Line | None = None
    root: Root | None = None  # the folder that the model believes the repository to be in
    expect: CommitId | None = None  # land only on this tip, with no merging
    replace: bool = False
    message: Text | None = None
    author: Author | None = None
    priority: Priority = "normal"
    metadata: dict[str, JsonValue] = {}
    dry_run: bool = False
    must_pass: list[Line] = Field(default=[], max_length=10_000)
    all_pass: bool = False  # excuse no old failure
    require_approval: bool = False
    pull_request: WantedPullRequest = None

    @field_validator("metadata")
    @classmethod
    def _fits(cls, metadata: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if len(json.dumps(metadata, ensure_ascii=False, allow_nan=False).encode()) > MAX_METADATA_BYTES:
            raise ValueError(f"should be at most {MAX_METADATA_BYTES} bytes as JSON")
        return metadata

    @model_validator(mode="after")
    def _names_its_branch(self) -> Self:
        if (self.expect or self.replace) and not self.branch:
            raise ValueError("expect and replace need a branch")
        return self


class JobRequest(Options):
    repo: Line
    calls: list[Call] = []
    step: steps.Step | None = None  # None: a batch, to check and land
    draft: Line | None = None
    head: CommitId | None = None  # the draft's, as the writer last saw it
    key: Line | None = None
    by: Line | None = None  # who sent it, where a front end knows

    @model_validator(mode="after")
    def _hangs_together(self, info: ValidationInfo) -> Self:
        if info.context != WITHOUT_CALLS and bool(self.calls) != isinstance(self.step, steps.Apply | None):
            raise ValueError("this step takes no calls" if self.calls else "the batch is empty")
        if bool(self.draft) == isinstance(self.step, steps.Open | steps.Show | steps.Publish | None):
            raise ValueError("this request takes no draft" if self.draft else "this step needs a draft")
        if self.pull_request and not isinstance(self.step, steps.Land | steps.Publish | None):
            raise ValueError("this step opens no pull request")
        if self.draft and self.base:
            raise ValueError("a draft has its own base; rebase it to change that")
        return self

    @property
    def lands(self) -> bool:
        return isinstance(self.step, steps.Land | None) and not self.dry_run

    @property
    def moves_branch(self) -> bool:
        return self.lands or isinstance(self.step, steps.Publish)

    @property
    def is_short(self) -> bool:
        """Whether it needs no sandbox, and so need not wait behind checks."""
        return isinstance(self.step, steps.View | steps.Edit)

    def digest(self) -> str:
        """The same for requests that mean the same. A repeat may come from another process, after the head moved."""
        meaning = self.model_dump(mode="json", exclude={"key", "head", "by"}, exclude_defaults=True)
        return hashlib.sha256(json.dumps(meaning, sort_keys=True).encode()).hexdigest()


class PublishOptions(Strict):
    """How a rejected job's candidate is published. Its pull request is always a draft."""

    pull_request: WantedPullRequest = None
    key: Line | None = None


class Answer(Strict):
    """What a person gives with an approval or a denial."""

    candidate: Line
    by: Line
    note: Text
