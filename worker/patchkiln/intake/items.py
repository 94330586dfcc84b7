"""Find the patch calls among what an API returned."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from patchkiln.errors import BadRequest
from patchkiln.patch.errors import quote

TOOL_NAME = "apply_patch"
_MAX_DEPTH = 8

Item = dict[str, Any]


def patch_items(value: object, depth: int = 0) -> Iterator[Item]:
    """Each patch call in `value`, in the shape of a dumped `Call` whose operation is not yet read."""
    if depth > _MAX_DEPTH:
        raise BadRequest("The batch is nested too deeply.")
    if isinstance(value, BaseModel | Mapping):
        item = fields(value)
        if (inner := _contents(item)) is not None:
            yield from patch_items(inner, depth + 1)
        elif call := _call(item):
            yield call
    elif isinstance(value, Iterable) and not isinstance(value, str | bytes):
        for member in value:
            yield from patch_items(member, depth + 1)
    else:
        raise BadRequest(f"A batch holds calls or operations, not {type(value).__name__} values.")


def fields(value: object) -> Item:
    """An object's keys. The SDK fills what is absent with None, so None means absent."""
    pairs = value.items() if isinstance(value, Mapping) else value if isinstance(value, BaseModel) else ()
    return {key: member for key, member in pairs if member is not None}


def _contents(item: Item) -> object | None:
    """What a response, a completion, a choice or a message holds; None for anything else."""
    if item.get("object") == "response" or ("output" in item and "type" not in item):
        if (status := item.get("status", "completed")) != "completed":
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


def _call(item: Item) -> Item | None:
    kind = item.get("type")
    if "carrier" in item:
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
    if tool.get("name") != TOOL_NAME:
        return None
    if kind in ("function", "function_call"):
        return common | {"arguments": tool.get("arguments")}
    return common | {"operation": {"type": "envelope", "patch": tool.get("input")}}
