"""Turn whatever a caller holds into a list of calls.

A call that cannot be read becomes a `Malformed` operation, so that the model still gets an answer to it. A problem with
the whole batch raises BadRequest.
"""

import json
import re
from base64 import b64encode
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import count

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic.alias_generators import to_camel

from patchkiln import apis
from patchkiln.apis import Item, LoggedReply, ToolCall, fields
from patchkiln.calls import Call, Envelope, Malformed, MultiReplace, Operation, UnifiedDiff
from patchkiln.edit_tools import EDIT_TOOLS, is_edit, read_arguments
from patchkiln.errors import BadRequest, RequestTooLarge, explain
from patchkiln.patch.errors import one_line, quote
from patchkiln.patch.parse import count_sections
from patchkiln.patch.paths import MAX_PATH_BYTES

MAX_REQUEST_BYTES = 128 << 20
MAX_OPERATIONS = 20_000
_MAX_DEPTH = 8

_API_TYPES = ("create_file", "update_file", "delete_file")
_TYPES = (*_API_TYPES, "write_file", "unified_diff", "envelope", "replace", "multi_replace", "insert")

# Gemini's parts have no `type`. These are the keys of those that hold no call.
_PART_KEYS = "text thought thought_signature executable_code code_execution_result inline_data"
_UNTYPED_KEYS = frozenset(spelling for key in _PART_KEYS.split() for spelling in (key, to_camel(key)))

_VISIBLE = re.compile(r"[^\s\ufeff]")
# An envelope may quote a unified diff, and the other way round, so the first marker in the text decides which it is.
_PATCH_START = re.compile(
    r"^(?:(?P<unified>diff --git |--- .*\n\+\+\+ |From [0-9a-f]{40,64} )|[ \t]*\*\*\* (?:Begin Patch|\w+ File:))",
    re.MULTILINE,
)


def read_batch(source: object) -> list[Call]:
    """The edits in a response, a list, one call, bare operations, or text. Other items are passed over."""
    if isinstance(source, str | bytes | bytearray):
        source = _read_text(source if isinstance(source, str) else bytes(source))
    items = _edits(source)
    ids = [item.id if isinstance(item, ToolCall) else item.pop("call_id", None) for item in items]
    taken = set(map(str, ids))
    unused_ids = (f"call_{number}" for number in count(1) if f"call_{number}" not in taken)
    calls: dict[str, Call] = {}
    for number, (item, call_id) in enumerate(zip(items, ids, strict=True), 1):
        try:
            call = Call(call_id=next(unused_ids) if call_id is None else call_id, **_call_fields(item))
        except ValidationError as error:
            raise BadRequest(f"Call {number} cannot be answered: {one_line(explain(error))}.") from None
        if calls.setdefault(call.call_id, call) is not call:
            raise BadRequest(f"The call id {quote(call.call_id)} is used twice.")
    _check_operations(sum(_count_operations(call.operation) for call in calls.values()))
    return list(calls.values())


def read_response(response: object) -> tuple[str | None, list[ToolCall]]:
    """A whole response's id, if it has one, and its calls to any tool."""
    if isinstance(response, str | bytes):
        values = list(_read_text(response))
        response = values[0] if len(values) == 1 else None
    given = fields(response)
    if apis.contents(given) is None:
        raise BadRequest("handle takes a whole response or message of a model's API, as an object, a dict or JSON.")
    response_id = given.get("id") or given.get("response_id") or given.get("responseId")
    return response_id and str(response_id), [item for item in _items(given) if isinstance(item, ToolCall)]


def read_edit(call: ToolCall) -> Operation:
    """The operation that a call to an edit tool stands for."""
    arguments: Item = {}
    try:
        if call.status not in (None, "completed"):
            raise ValueError(f"its status is {quote(str(call.status))}, so it may be cut short")
        arguments = read_arguments(call.arguments)
        operation = EDIT_TOOLS[call.name].operation_of(arguments)
    except ValueError as error:
        return _malformed(error, arguments or fields(fields(call.arguments).get("operation")))
    return read_operation(operation, lenient=call.carrier == "apply_patch_call")


def read_operation(operation: Item, *, lenient: bool = False) -> Operation:
    try:
        return _validated(operation, lenient=lenient)
    except ValueError as error:
        return _malformed(error, operation)


# Text: JSON, an envelope or a unified diff.


def _read_text(source: str | bytes) -> Iterator[object]:
    _check_bytes(len(source) if isinstance(source, bytes) else _utf8_size(source))
    try:
        text = source if isinstance(source, str) else source.decode(json.detect_encoding(source), "surrogateescape")
        text = text.removeprefix("\ufeff")
        data = text.encode(errors="surrogateescape")
    except UnicodeError as error:
        raise BadRequest(f"The batch is not valid Unicode text: {error}.") from None
    first = _VISIBLE.search(text)
    if not first:
        return
    is_json = first[0] in '{["'
    start = None if is_json else _PATCH_START.search(text)
    if start and "\r" in text and "\n" not in text:
        raise BadRequest("The lines of the batch end in a lone CR. Save it with LF or CRLF.")
    if start and start["unified"]:
        # A diff holds its files' own bytes, whatever their encoding.
        yield {"type": "unified_diff", "base64": b64encode(data).decode()}
        return
    try:
        data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadRequest(f"Line {line} of the batch is not UTF-8. Save it as UTF-8.") from None
    if is_json:
        yield from _json_values(text)
    elif start:
        yield {"type": "envelope", "patch": text}
    else:
        found = quote(text[first.start() : first.start() + 60].partition("\n")[0])
        raise BadRequest(f"The batch is not JSON, a `*** Begin Patch` envelope or a unified diff. It starts {found}.")


def _json_values(text: str) -> Iterator[object]:
    decoder, position = json.JSONDecoder(), 0
    while start := _VISIBLE.search(text, position):
        try:
            value, position = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            raise BadRequest(f"The batch is not valid JSON: {error}.") from None
        yield value


# Finding the calls, inside whatever holds them.


def _edits(source: object) -> list[ToolCall | Item]:
    """A log also holds edits that failed or that a person refused. Its replies say which, and those are left out."""
    edits: list[ToolCall | Item] = []
    failed: set[int] = set()
    # Replies that have no id come in the order of their calls.
    unanswered: defaultdict[str, deque[int]] = defaultdict(deque)
    size = 0
    for item in _items(source):
        if isinstance(item, LoggedReply):
            if waiting := unanswered.get(str(item.id or item.name)):
                position = waiting.popleft()
                if item.failed:
                    failed.add(position)
            continue
        if isinstance(item, ToolCall):
            if not is_edit(item):
                continue
            unanswered[str(item.id or item.name)].append(len(edits))
        edits.append(item)
        size += _size(item.arguments if isinstance(item, ToolCall) else item)
        _check_bytes(size)
        _check_operations(len(edits))
    if not edits:
        raise BadRequest("The batch is empty: it holds no operations, and no calls to a tool that edits.")
    if len(failed) == len(edits):
        raise BadRequest(
            "The batch's own replies say that all of its edits failed. To try them again, leave those out."
        )
    return [edit for position, edit in enumerate(edits) if position not in failed]


def _items(value: object, depth: int = 0) -> Iterator[ToolCall | LoggedReply | Item]:
    """Each tool call and reply in `value`, and as a dict each bare operation or `Call`."""
    if depth > _MAX_DEPTH:
        raise BadRequest("The batch is nested too deeply.")
    if isinstance(value, ToolCall):
        yield value
    elif isinstance(value, BaseModel | Mapping):
        item = fields(value)
        kind = item.get("type")
        if "carrier" in item or kind in _TYPES:
            yield item
        elif reply := apis.logged_reply(item):
            yield reply
        elif (inner := apis.contents(item)) is not None:
            yield from _items(inner, depth + 1)
        elif call := apis.tool_call(item):
            yield call
        elif str(kind).endswith("_file") or "path" in item or "diff" in item:
            yield item  # a misspelt operation must fail, not be passed over as some other kind of item
        elif kind is None and _UNTYPED_KEYS.isdisjoint(item):
            raise BadRequest(f"An item of the batch has no `type`. Its keys are {quote(', '.join(map(str, item)))}.")
    elif isinstance(value, Iterable) and not isinstance(value, str | bytes):
        for member in value:
            yield from _items(member, depth + 1)
    else:
        raise BadRequest(f"A batch holds calls or operations, not {type(value).__name__} values.")


# Reading one call's operation.


def _call_fields(item: ToolCall | Item) -> Item:
    """The fields of its `Call`, but for the id."""
    if isinstance(item, ToolCall):
        # Only Gemini's replies give the tool's name.
        tool = item.name if item.carrier in ("function_call_part", "functionCall", "function_call_step") else None
        given = {"carrier": item.carrier, "caller": item.caller, "tool": tool, "anonymous": item.id is None}
        return given | {"operation": read_edit(item)}
    if "carrier" in item:  # a Call already
        return item | {"operation": read_operation(fields(item.get("operation")))}
    return {"operation": read_operation(item)}


def _malformed(error: ValueError, given: Item) -> Malformed:
    cause = explain(error) if isinstance(error, ValidationError) else str(error)
    cause = cause.replace("unable to parse raw data as a unicode string", "with no lone surrogate")
    named = map(given.get, ("path", "file_path", "move_to"))
    paths = tuple(one_line(path, MAX_PATH_BYTES) for path in named if isinstance(path, str))
    return Malformed(problem=f"The call is malformed: {one_line(cause, 500)}.", paths=paths)


def _validated(operation: Item, *, lenient: bool) -> Operation:
    kind = operation.get("type")
    if kind not in (*_TYPES, "malformed"):
        found = "missing" if kind is None else quote(str(kind))
        raise ValueError(f"its operation's type is {found}; use one of {', '.join(_TYPES)}")
    if "moveTo" in operation:  # the JavaScript Agents SDK's spelling
        operation["move_to"] = operation.pop("moveTo")
    if lenient and kind in _API_TYPES:  # the API may grow new keys
        operation = {key: operation[key] for key in ("type", "path", "diff", "move_to") if key in operation}
    if kind == "delete_file":
        operation.pop("diff", None)
    if isinstance(operation.get("mode"), int):
        operation["mode"] = {0o644: "644", 0o755: "755"}.get(operation["mode"], str(operation["mode"]))
    return _adapter().validate_python(operation)


@cache
def _adapter() -> TypeAdapter[Operation]:
    return TypeAdapter(Operation)


# Limits.


def _check_bytes(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise RequestTooLarge(f"The batch is larger than the limit of {MAX_REQUEST_BYTES >> 20} MiB.")


def _check_operations(total: int) -> None:
    if total > MAX_OPERATIONS:
        raise RequestTooLarge(f"The batch has more than the limit of {MAX_OPERATIONS:,} operations.")


def _size(value: object, depth: int = 0) -> int:
    """The bytes of text in an operation or a call's arguments."""
    if isinstance(value, str):
        return _utf8_size(value)
    members = value if isinstance(value, list | tuple) else fields(value).values()
    return sum(_size(member, depth + 1) for member in members) if depth < _MAX_DEPTH else 0


def _utf8_size(text: str) -> int:
    """Text that is over the limit in any case is not encoded just to be measured."""
    return len(text) if text.isascii() or len(text) > MAX_REQUEST_BYTES else len(text.encode(errors="replace"))


def _count_operations(operation: Operation) -> int:
    if isinstance(operation, Envelope):
        return max(count_sections(operation.patch), 1)
    if isinstance(operation, MultiReplace):
        return len(operation.edits)
    if isinstance(operation, UnifiedDiff):
        diff = operation.data
        return max(diff.count(b"\ndiff --git ") + 1, diff.count(b"\n+++ "))
    return 1
