"""A draft's tools in a loop that the caller drives: declare them for an API, and answer one response's calls."""

import hashlib
import json
from itertools import groupby
from typing import TYPE_CHECKING

from patchkiln import apis
from patchkiln.adapters.tools import CALLER_ERRORS, ReadTool, ToolReply
from patchkiln.apis import API_OF, APIS, ApiName, Item, ToolCall
from patchkiln.edit_tools import EDIT_TOOLS, is_edit, is_view
from patchkiln.errors import BadRequest
from patchkiln.intake import read_response

if TYPE_CHECKING:
    from patchkiln.client.draft import Draft


def declare(draft: "Draft", api_name: ApiName) -> list[Item]:
    if api_name not in APIS:
        raise BadRequest(f"There is no API named {api_name!r}. There are: {', '.join(sorted(APIS))}.")
    api = APIS[api_name]
    edits = [EDIT_TOOLS[name].declaration(strict=api.strict) for name in api.edit_tools]
    return api.declare([*edits, *(tool.declare(draft, strict=api.strict) for tool in draft.functions)])


def answer(draft: "Draft", response: object) -> list[Item]:
    """An output for each call to one of the draft's tools. Consecutive edits are applied as one batch."""
    response_id, all_calls = read_response(response)
    functions = {tool.name: tool for tool in draft.functions}

    def is_function(call: ToolCall) -> bool:
        return call.carrier != "custom_tool_call" and str(call.name) in functions

    calls = [call for call in all_calls if is_edit(call) or is_view(call) or is_function(call)]
    # A call's id is part of its idempotency key, so a second call with that id would get the first one's answer.
    ids = [call.id for call in calls if call.id is not None]
    if len({call_id for call_id in ids if call_id and isinstance(call_id, str)}) < len(ids):
        raise BadRequest("Each call of a response needs a call_id of its own.")

    outputs: list[Item] = []
    for are_edits, group in groupby(calls, is_edit):
        if are_edits:
            batch = list(group)
            outputs += _apply(draft, batch, _key(response_id, len(outputs), batch[0]))
            continue
        for call in group:
            read = ReadTool.from_view if is_view(call) else functions[call.name].from_arguments
            tool = read(call.arguments)
            reply = tool if isinstance(tool, ToolReply) else tool.run(draft, _key(response_id, len(outputs), call))
            outputs.append(apis.reply(call, *reply))
    return outputs


def _key(response_id: str | None, position: int, call: ToolCall) -> str | None:
    """Without the response's id, a repeat cannot be told from a new call that says the same."""
    if not response_id:
        return None
    if API_OF[call.carrier] is APIS["responses"]:
        return f"{response_id} {call.id}"
    # Other servers' ids may be missing, very long, or used again.
    whole = json.dumps([response_id, position, call.id, call.name, call.arguments], sort_keys=True, default=str)
    return hashlib.sha256(whole.encode()).hexdigest()


def _apply(draft: "Draft", calls: list[ToolCall], key: str | None) -> list[Item]:
    try:
        return draft.apply(calls, key=key, timeout=draft.step_timeout).outputs
    except CALLER_ERRORS:
        raise
    except BadRequest as refusal:
        return [apis.reply(call, False, f"Not applied. {refusal}") for call in calls]
