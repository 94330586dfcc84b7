"""Validate a batch. What is wrong with one call fails that call; what is wrong with the whole refuses the request."""

import json
from functools import cache
from itertools import count

from pydantic import TypeAdapter, ValidationError

from patchkiln.calls import Call, Envelope, Malformed, Operation, UnifiedDiff
from patchkiln.errors import BadRequest, explain
from patchkiln.intake.items import Item, fields, patch_items
from patchkiln.intake.limits import check_bytes, check_operations, utf8_size
from patchkiln.intake.text import read_text
from patchkiln.patch.envelope import count_sections
from patchkiln.patch.errors import printable, quote

_API_TYPES = ("create_file", "update_file", "delete_file")
_TYPES = (*_API_TYPES, "write_file", "unified_diff", "envelope")


def read_batch(source: object) -> list[Call]:
    """The patch calls in a response, a list, one call, bare operations, or text. Other items are passed over."""
    if isinstance(source, str | bytes | bytearray):
        source = read_text(source if isinstance(source, str) else bytes(source))
    items, size = [], 0
    for item in patch_items(source):
        items.append(item)
        texts = (item.get("arguments"), *fields(item.get("operation")).values())
        size += sum(utf8_size(text) for text in texts if isinstance(text, str))
        check_bytes(size)
        check_operations(len(items))
    if not items:
        raise BadRequest("The batch is empty: it holds no apply_patch calls or operations.")

    taken = {str(item.get("call_id")) for item in items}
    unused_ids = (call_id for number in count(1) if (call_id := f"call_{number}") not in taken)
    calls: dict[str, Call] = {}
    for number, item in enumerate(items, 1):
        try:
            call = Call(
                call_id=next(unused_ids) if item.get("call_id") is None else item["call_id"],
                carrier=item.get("carrier", "apply_patch_call"),
                operation=_operation(item),
                caller=item.get("caller"),
            )
        except ValidationError as error:
            raise BadRequest(f"Call {number} cannot be answered: {printable(explain(error))}.") from None
        if calls.setdefault(call.call_id, call) is not call:
            raise BadRequest(f"The call id {quote(call.call_id)} is used twice.")
    check_operations(sum(_count_operations(call.operation) for call in calls.values()))
    return list(calls.values())


def _operation(item: Item) -> Operation:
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
        paths = tuple(printable(path) for key in ("path", "move_to") if isinstance(path := operation.get(key), str))
        return Malformed(problem=f"The call is malformed: {printable(cause, 500)}.", paths=paths)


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


def _count_operations(operation: Operation) -> int:
    if isinstance(operation, Envelope):
        return max(count_sections(operation.patch), 1)
    if isinstance(operation, UnifiedDiff):
        diff = operation.data
        return max(diff.count(b"\ndiff --git ") + 1, diff.count(b"\n+++ "))
    return 1


@cache
def _adapter() -> TypeAdapter[Operation]:
    return TypeAdapter(Operation)
