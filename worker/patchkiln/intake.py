"""Turn whatever a caller holds into a list of calls.

A call that cannot be read becomes a `Malformed` operation, so that the model still gets an answer to it. A problem with
the whole batch raises BadRequest.
"""

import json
import re
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import count
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from patchkiln.calls import Call, Envelope, Malformed, Operation, UnifiedDiff
from patchkiln.errors import BadRequest, RequestTooLarge, explain
from patchkiln.patch.errors import one_line, quote
from patchkiln.patch.parse import count_sections

MAX_REQUEST_BYTES = 128 << 20
MAX_OPERATIONS = 20_000
_MAX_DEPTH = 8

_API_TYPES = ("create_file", "update_file", "delete_file")
_TYPES = (*_API_TYPES, "write_file", "unified_diff", "envelope", "replace", "multi_replace", "insert")

_VISIBLE = re.compile(r"[^\s\ufeff]")
# An envelope may quote a unified diff, and the other way round, so the first marker in the text decides which it is.
_PATCH_START = re.compile(
    r"^(?:(?P<unified>diff --git |--- .*\n\+\+\+ |From [0-9a-f]{40,64} )|[ \t]*\*\*\* (?:Begin Patch|\w+ File:))",
    re.MULTILINE,
)

Item = dict[str, Any]


def read_batch(source: object) -> list[Call]:
    """The patch calls in a response, a list, one call, bare operations, or text. Other items are passed over."""
    if isinstance(source, str | bytes | bytearray):
        source = _read_text(source if isinstance(source, str) else bytes(source))
    items, size = [], 0
    for item in _patch_items(source):
        items.append(item)
        texts = (item.get("arguments"), *fields(item.get("operation")).values())
        size += sum(_utf8_size(text) for text in texts if isinstance(text, str))
        _check_bytes(size)
        _check_operations(len(items))
    if not items:
        raise BadRequest("The batch is empty: it holds no apply_patch calls or operations.")

    taken = {str(item.get("call_id")) for item in items}
    unused_ids = (f"call_{number}" for number in count(1) if f"call_{number}" not in taken)
    calls: dict[str, Call] = {}
    for number, item in enumerate(items, 1):
        try:
            call = Call(
                call_id=next(unused_ids) if item.get("call_id") is None else item["call_id"],
                carrier=item.get("carrier", "apply_patch_call"),
                operation=_read_operation(item),
                caller=item.get("caller"),
            )
        except ValidationError as error:
            raise BadRequest(f"Call {number} cannot be answered: {one_line(explain(error))}.") from None
        if calls.setdefault(call.call_id, call) is not call:
            raise BadRequest(f"The call id {quote(call.call_id)} is used twice.")
    _check_operations(sum(_count_operations(call.operation) for call in calls.values()))
    return list(calls.values())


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


def _patch_items(value: object, depth: int = 0) -> Iterator[Item]:
    """Each patch call in `value`, as a dict with the keys of a `Call`. Its operation is not yet validated."""
    if depth > _MAX_DEPTH:
        raise BadRequest("The batch is nested too deeply.")
    if isinstance(value, BaseModel | Mapping):
        item = fields(value)
        inner = _contents(item)
        if inner is not None:
            yield from _patch_items(inner, depth + 1)
        elif call := _as_call(item):
            yield call
    elif isinstance(value, Iterable) and not isinstance(value, str | bytes):
        for member in value:
            yield from _patch_items(member, depth + 1)
    else:
        raise BadRequest(f"A batch holds calls or operations, not {type(value).__name__} values.")


def fields(value: object) -> Item:
    """An object's keys. The SDK fills what is absent with None, so None means absent."""
    pairs = value.items() if isinstance(value, Mapping) else value if isinstance(value, BaseModel) else ()
    return {key: member for key, member in pairs if member is not None}


def _contents(item: Item) -> object | None:
    """What a response, a completion, a choice or a message holds; None for anything else."""
    if item.get("object") == "response" or ("output" in item and "type" not in item):
        status = item.get("status", "completed")
        if status != "completed":
            raise BadRequest(f"The response is {quote(str(status))}, not completed, so calls may be missing.")
        return item.get("output") or []
    if "choices" in item:
        if not isinstance(item["choices"], list) or len(item["choices"]) != 1:
            raise BadRequest("A completion must have exactly one choice. Send the message of the one that you want.")
        return item["choices"]
    if "message" in item and "type" not in item:
        if item.get("finish_reason") in ("length", "content_filter"):
            raise BadRequest(f"The completion was cut short ({item['finish_reason']}), so calls may be missing.")
        return [item["message"]]
    return item.get("tool_calls")


def _as_call(item: Item) -> Item | None:
    """One shape for the patch calls of every API. None for any other item, such as a message or another tool's call."""
    kind = item.get("type")
    if "carrier" in item:  # a Call already
        return item
    common = {"call_id": item.get("call_id", ""), "caller": fields(item.get("caller")) or None}
    if kind in ("function", "custom"):
        tool = fields(item.get(kind))
        common = {"carrier": "tool_call", "call_id": item.get("id", "")}
    elif kind in ("custom_tool_call", "function_call"):
        tool = item
        common |= {"carrier": kind, "status": item.get("status")}
    elif kind == "apply_patch_call" or (kind is None and "operation" in item):
        return common | {"operation": item.get("operation"), "status": item.get("status"), "from_api": True}
    elif kind in ("envelope", "unified_diff") or str(kind).endswith("_file") or "path" in item or "diff" in item:
        # A misspelt operation must fail, not be passed over as some other kind of item.
        return {"call_id": item.pop("call_id", None), "operation": item}
    elif kind is None and "role" not in item:
        raise BadRequest(f"An item of the batch has no `type`. Its keys are {quote(', '.join(map(str, item)))}.")
    else:
        return None
    if tool.get("name") != "apply_patch":
        return None
    if kind in ("function", "function_call"):
        return common | {"arguments": tool.get("arguments")}
    return common | {"operation": {"type": "envelope", "patch": tool.get("input")}}


# Reading one call's operation.


def _read_operation(item: Item) -> Operation:
    operation = fields(item.get("operation"))
    try:
        if item.get("status") not in (None, "completed"):
            raise ValueError(f"its status is {quote(str(item['status']))}, so it may be cut short")
        if "arguments" in item:
            operation = _from_arguments(item["arguments"])
        return _validated(operation, lenient=item.get("from_api", False))
    except ValueError as error:
        cause = explain(error) if isinstance(error, ValidationError) else str(error)
        cause = cause.replace("unable to parse raw data as a unicode string", "with no lone surrogate")
        named = operation.get("path"), operation.get("move_to")
        paths = tuple(one_line(path) for path in named if isinstance(path, str))
        return Malformed(problem=f"The call is malformed: {one_line(cause, 500)}.", paths=paths)


def _from_arguments(arguments: object) -> Item:
    """A function's arguments hold an envelope under a name of the caller's choice, or an operation."""
    try:
        given = fields(json.loads(arguments) if isinstance(arguments, str) else arguments)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its arguments are not valid JSON: {error}") from None
    if "type" in given or "operation" in given:
        return fields(given.get("operation", given))
    names = list(given.keys() & {"input", "patch"} or given)
    if len(names) != 1:
        raise ValueError('its arguments must be {"input": "*** Begin Patch ..."}')
    return {"type": "envelope", "patch": given[names[0]]}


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


def _utf8_size(text: str) -> int:
    """Text that is over the limit in any case is not encoded just to be measured."""
    return len(text) if text.isascii() or len(text) > MAX_REQUEST_BYTES else len(text.encode(errors="replace"))


def _count_operations(operation: Operation) -> int:
    if isinstance(operation, Envelope):
        return max(count_sections(operation.patch), 1)
    if isinstance(operation, UnifiedDiff):
        diff = operation.data
        return max(diff.count(b"\ndiff --git ") + 1, diff.count(b"\n+++ "))
    return 1
