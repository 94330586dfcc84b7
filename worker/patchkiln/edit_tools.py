"""The tools with which models edit files, and the operation that a call to each stands for.

A tool's arguments keep the names that its vendor's models were taught. Keys that an edit has no use for, such as
Gemini's `instruction`, are passed over.
"""

import inspect
import json
from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from patchkiln.apis import API_OF, APIS, Item, ToolCall, fields

FilePath = Annotated[
    str, Field(validation_alias=AliasChoices("file_path", "path"), description="Relative to the repository's root.")
]
Path = Annotated[
    str, Field(validation_alias=AliasChoices("path", "file_path"), description="Relative to the repository's root.")
]


class ToolSchema(BaseModel):
    """A subclass is a tool, and an instance holds one call's arguments. The model reads its docstring and fields."""

    model_config = ConfigDict(defer_build=True)

    name: ClassVar[str]
    read_only: ClassVar[bool]

    @classmethod
    def declaration(cls, *, strict: bool, more: str = "") -> Item:
        """Its name, description and JSON Schema. OpenAI's strict mode has no defaults, and requires every field."""
        schema = cls.model_json_schema()
        properties = {name: _plain(field, strict) for name, field in schema["properties"].items()}
        required = list(properties) if strict else schema.get("required", [])
        return {
            "name": cls.name,
            "description": inspect.cleandoc(cls.__doc__ or "") + more,
            "parameters": {
                "type": "object",
                "properties": properties,
                "required": required,
                "additionalProperties": False,
            },
        }


def _plain(field: Item, strict: bool) -> Item:
    if not strict and field.get("default", ...) is None:  # it can be left out, so it need not be nullable too
        field = field["anyOf"][0] | {word: value for word, value in field.items() if word not in ("anyOf", "default")}
    return {word: value for word, value in field.items() if word != "title" and not (strict and word == "default")}


def read_arguments(arguments: object) -> Item:
    """Raises ValueError."""
    try:
        given = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments or {}
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its arguments are not valid JSON: {error}") from None
    if not isinstance(given, dict | BaseModel):
        raise ValueError("its arguments must be a JSON object")
    return fields(given)


class EditTool(ToolSchema):
    read_only = False

    @classmethod
    def operation_of(cls, arguments: Item) -> Item:
        """Raises ValueError. The operation has yet to be validated."""
        return cls.model_validate(arguments).operation()

    @abstractmethod
    def operation(self) -> Item: ...


class ApplyPatch(EditTool):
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
    patch: str

    @classmethod
    def operation_of(cls, arguments: Item) -> Item:
        """Callers declare this tool themselves, with the envelope under a name of their choice, or an operation."""
        if "type" in arguments or "operation" in arguments:
            return fields(arguments.get("operation", arguments))
        names = list(arguments.keys() & {"input", "patch"} or arguments)
        if len(names) > 1:
            raise ValueError('its arguments must be {"patch": "*** Begin Patch ..."}')
        return super().operation_of({"patch": arguments[names[0]]} if names else {})

    def operation(self) -> Item:
        return {"type": "envelope", "patch": self.patch}


class _Replacement(BaseModel):
    model_config = ConfigDict(defer_build=True)

    old_string: str = Field(description="The exact text to replace, with its indentation and without line numbers.")
    new_string: str = Field(description="The text to put in its place.")
    allow_multiple: bool = Field(
        default=False,
        validation_alias=AliasChoices("allow_multiple", "replace_all"),
        description="Replace it wherever it occurs.",
    )

    def edit(self) -> Item:
        return {"old": self.old_string, "new": self.new_string, "all": self.allow_multiple}


class _InFile(EditTool):
    file_path: FilePath


class ReplaceText(_Replacement, _InFile):
    """Replace text in a file of the draft. It must occur exactly once, unless allow_multiple is true."""

    name = "replace"

    @classmethod
    def operation_of(cls, arguments: Item) -> Item:
        # Older versions of Gemini CLI say how many matches to expect.
        return super().operation_of(arguments) | {"count": arguments.get("expected_replacements", 1)}

    def operation(self) -> Item:
        return {"type": "replace", "path": self.file_path, **self.edit()}


class WriteWhole(_InFile):
    """Create a file in the draft, or replace all of its content."""

    name = "write_file"
    content: str

    def operation(self) -> Item:
        return {"type": "write_file", "path": self.file_path, "content": self.content}


class MoveFile(_InFile):
    """Move or rename a file in the draft."""

    name = "move_file"
    new_path: str

    def operation(self) -> Item:
        return {"type": "update_file", "path": self.file_path, "move_to": self.new_path}


class RemoveFile(_InFile):
    """Delete a file from the draft."""

    name = "delete_file"

    def operation(self) -> Item:
        return {"type": "delete_file", "path": self.file_path}


# The tools below are their vendors' own, so we never declare them.


class ClaudeCodeEdit(ReplaceText):
    name = "Edit"

    def operation(self) -> Item:
        return super().operation() | {"takes_line_end": True}


class ClaudeCodeMultiEdit(_InFile):
    name = "MultiEdit"
    edits: list[_Replacement]

    def operation(self) -> Item:
        edits = [replacement.edit() | {"takes_line_end": True} for replacement in self.edits]
        return {"type": "multi_replace", "path": self.file_path, "edits": edits}


class TextEditor(EditTool):
    """Anthropic's. Its `view` command is not an edit, and is answered as a read."""

    name = "str_replace_based_edit_tool"
    command: Literal["create", "str_replace", "insert", "view"]
    path: str
    file_text: str | None = None
    old_str: str | None = None
    new_str: str | None = None
    insert_line: NonNegativeInt | None = None
    insert_text: str | None = Field(default=None, validation_alias=AliasChoices("insert_text", "new_str"))
    view_range: tuple[PositiveInt, int] | None = None  # -1 is the last line

    def operation(self) -> Item:
        kind, keys = {
            "create": ("write_file", {"content": "file_text"}),
            "str_replace": ("replace", {"old": "old_str", "new": "new_str"}),
            "insert": ("insert", {"after_line": "insert_line", "text": "insert_text"}),
        }[self.command]
        if missing := [name for name in keys.values() if getattr(self, name) is None]:
            # Anthropic's own editor then deletes the text, but a call that was cut short looks just the same.
            advice = "; to delete the text, send an empty one" * (missing == ["new_str"])
            raise ValueError(f"{self.command} needs {' and '.join(missing)}{advice}")
        return {"type": kind, "path": self.path} | {key: getattr(self, name) for key, name in keys.items()}


_TOOLS = (ApplyPatch, ReplaceText, WriteWhole, MoveFile, RemoveFile, ClaudeCodeEdit, ClaudeCodeMultiEdit, TextEditor)
EDIT_TOOLS: dict[str, type[EditTool]] = {tool.name: tool for tool in _TOOLS} | {
    "Write": WriteWhole,
    "str_replace_editor": TextEditor,  # its name in older versions
}


def _tool_of(call: ToolCall) -> Any:
    # With the Responses API we offer only apply_patch, so a tool with one of the other names is the caller's own.
    if not isinstance(call.name, str) or (API_OF[call.carrier] is APIS["responses"] and call.name != ApplyPatch.name):
        return None
    return EDIT_TOOLS.get(call.name)


def is_view(call: ToolCall) -> bool:
    try:
        return _tool_of(call) is TextEditor and read_arguments(call.arguments).get("command") == "view"
    except ValueError:
        return False


def is_edit(call: ToolCall) -> bool:
    return _tool_of(call) is not None and not is_view(call)
