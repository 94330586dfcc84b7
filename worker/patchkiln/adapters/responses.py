"""A draft's tools for the Responses API."""

from itertools import groupby
from typing import TYPE_CHECKING, Any

from patchkiln.adapters.tools import CALLER_ERRORS, ApplyPatchTool, ToolReply
from patchkiln.errors import BadRequest
from patchkiln.intake import Item, fields

if TYPE_CHECKING:
    from patchkiln.client.draft import Draft


def declare(draft: "Draft") -> list[Item]:
    return [{"type": "apply_patch"}] + [
        {
            "type": "function",
            "name": tool.name,
            "description": tool.describe(),
            "parameters": tool.parameters(strict=True),
            "strict": True,
        }
        for tool in draft.functions
    ]


def answer(draft: "Draft", response: object) -> list[Item]:
    """An output for each call to one of the draft's tools. Consecutive patch calls are applied as one batch."""
    response_id, items = _read(response)
    functions = {tool.name: tool for tool in draft.functions}
    calls = [item for item in items if _is_patch(item) or _tool_name(item, "function_call") in functions]
    # A call's id is part of its idempotency key, so a second call with that id would get the first one's answer.
    call_ids = {call["call_id"] for call in calls if isinstance(call.get("call_id"), str)}
    if len(call_ids) < len(calls):
        raise BadRequest("Each call of a response needs a call_id of its own.")

    def key(call: Item) -> str:
        return f"{response_id} {call['call_id']}"

    outputs: list[Item] = []
    for are_patches, group in groupby(calls, _is_patch):
        if are_patches:
            batch = list(group)
            outputs += _apply(draft, batch, key(batch[0]))
        else:
            for call in group:
                reply = functions[call["name"]].answer(draft, call.get("arguments"), key(call))
                outputs.append(_output(call, reply))
    return outputs


def _read(response: object) -> tuple[str, list[Item]]:
    given = fields(response)
    if "id" not in given or not isinstance(given.get("output"), list):
        raise BadRequest("handle takes a whole response of the Responses API, as an object or a dict.")
    status = given.get("status", "completed")
    if status != "completed":
        advice = "Retrieve it until it is." if status in ("queued", "in_progress") else "Calls may be missing."
        raise BadRequest(f"Response {given['id']} is {status}, not completed. {advice}")
    return given["id"], [fields(item) for item in given["output"]]


def _tool_name(item: Item, *kinds: str) -> Any:
    """The name of the tool that the item calls, unless that is in one of the caller's own namespaces."""
    return item.get("name") if item.get("type") in kinds and "namespace" not in item else None


def _is_patch(item: Item) -> bool:
    return item.get("type") == "apply_patch_call" or (
        _tool_name(item, "function_call", "custom_tool_call") == ApplyPatchTool.name
    )


def _apply(draft: "Draft", calls: list[Item], key: str) -> list[Item]:
    try:
        return draft.apply(calls, key=key).outputs
    except CALLER_ERRORS:
        raise
    except BadRequest as refusal:
        return [_output(call, ToolReply(False, f"Not applied. {refusal}")) for call in calls]


def _output(call: Item, reply: ToolReply) -> Item:
    output = {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": str(reply)}
    if call["type"] == "apply_patch_call":
        output["status"] = "completed" if reply.ok else "failed"
    return output | ({"caller": fields(call["caller"])} if "caller" in call else {})
