"""A tool call as Patchkiln keeps it: one operation, and enough about the API that it came from to answer it."""

from base64 import b64decode
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

from patchkiln import apis


class _Value(BaseModel):
    # An unknown key is refused: a misspelt `move_to` would otherwise be dropped without a word. Setting
    # `str_min_length` makes pydantic decode each string, and so refuse lone surrogates, which UTF-8 cannot hold.
    model_config = ConfigDict(frozen=True, defer_build=True, extra="forbid", str_min_length=0)


class CreateFile(_Value):
    type: Literal["create_file"] = "create_file"
    path: str
    diff: str


class UpdateFile(_Value):
    type: Literal["update_file"] = "update_file"
    path: str
    diff: str = ""
    move_to: str | None = None


class DeleteFile(_Value):
    type: Literal["delete_file"] = "delete_file"
    path: str


class Envelope(_Value):
    """V4A text from `*** Begin Patch` to `*** End Patch`."""

    type: Literal["envelope"] = "envelope"
    patch: str


class WriteFile(_Value):
    """A whole file. With no mode, a new file is not executable and an old one keeps its mode."""

    type: Literal["write_file"] = "write_file"
    path: str
    content: str | None = None
    base64: str | None = None
    mode: Literal["100644", "100755", "644", "755"] | None = None

    @property
    def data(self) -> bytes:
        return _text_or_base64("content", self.content, self.base64)

    @model_validator(mode="after")
    def _has_data(self) -> Self:
        _text_or_base64("content", self.content, self.base64)
        return self


class UnifiedDiff(_Value):
    """A unified diff. One that is not UTF-8 travels as base64."""

    type: Literal["unified_diff"] = "unified_diff"
    diff: str | None = None
    base64: str | None = None

    @property
    def data(self) -> bytes:
        return _text_or_base64("diff", self.diff, self.base64)

    @model_validator(mode="after")
    def _has_data(self) -> Self:
        _text_or_base64("diff", self.diff, self.base64)
        return self


class Replacement(_Value):
    """`old` must occur once, unless `all` is true. An empty `old` creates the file."""

    old: str
    new: str
    all: bool = False
    count: PositiveInt = 1  # above 1, `old` must occur that often
    takes_line_end: bool = False  # Claude Code's habit: whole lines that give way to nothing leave no empty line


class Replace(Replacement):
    type: Literal["replace"] = "replace"
    path: str


class MultiReplace(_Value):
    """Several replacements in one file, each on the result of the one before."""

    type: Literal["multi_replace"] = "multi_replace"
    path: str
    edits: tuple[Replacement, ...] = Field(min_length=1)


class Insert(_Value):
    type: Literal["insert"] = "insert"
    path: str
    after_line: NonNegativeInt  # 0 is the top
    text: str


class Malformed(_Value):
    """What stands in for an operation that could not be read, so that its call still gets an answer."""

    type: Literal["malformed"] = "malformed"
    problem: str
    paths: tuple[str, ...] = ()


Operation = Annotated[
    CreateFile
    | UpdateFile
    | DeleteFile
    | Envelope
    | WriteFile
    | UnifiedDiff
    | Replace
    | MultiReplace
    | Insert
    | Malformed,
    Field(discriminator="type"),
]


class Call(_Value):
    """One tool call. It has no time or random id, so a repeated request has the same JSON and its key is accepted."""

    call_id: str = Field(min_length=1, max_length=10_000)  # some servers put a signature in it
    carrier: apis.Carrier = "apply_patch_call"
    operation: Operation
    caller: dict[str, str] | None = None
    tool: str | None = None  # the name that it was called by, where the reply must give that
    anonymous: bool = False  # it came with no id, so its reply has none

    @model_validator(mode="after")
    def _can_be_answered(self) -> Self:
        if self.carrier == "apply_patch_call" and len(self.call_id) > 64:
            raise ValueError("call_id should have at most 64 characters")
        return self

    def output(self, kept: bool, text: str) -> dict[str, Any]:
        """The reply for the API that the call came from."""
        if kept and self.carrier in ("custom_tool_call", "function_call", "tool_call"):
            text = f"Completed: {text}"  # these replies have no field for the outcome
        call = apis.ToolCall(self.carrier, None if self.anonymous else self.call_id, self.tool, caller=self.caller)
        return apis.reply(call, kept, text)


def _text_or_base64(field: str, text: str | None, encoded: str | None) -> bytes:
    if text is not None and encoded is None:
        return text.encode()
    if text is None and encoded is not None:
        try:
            return b64decode("".join(encoded.split()), validate=True)  # `base64` wraps its lines
        except ValueError as error:
            raise ValueError(f"base64 is not valid: {error}") from None
    raise ValueError(f"give exactly one of {field} and base64")
