"""How each vendor's API holds tool calls, declares tools and wants them answered. `APIS` is the table of them all.

No SDK is imported: its objects are read as the dicts that they stand for.
"""

from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from patchkiln.errors import BadRequest

Item = dict[str, Any]
ApiName = Literal["responses", "chat", "anthropic", "gemini", "gemini-interactions"]
# The kind of item that a call came in. These are stored with jobs.
Carrier = Literal[
    "apply_patch_call",  # also how a bare operation is answered
    "custom_tool_call",
    "function_call",
    "tool_call",
    "tool_use",
    "function_call_part",  # a Gemini part, as the Python SDK spells it
    "functionCall",  # and as the REST API and the JavaScript SDK do
    "function_call_step",
]


class ToolCall(NamedTuple):
    """A call to any tool. Nothing in it has been validated."""

    carrier: Carrier
    id: Any  # None only for Gemini, whose calls may have none
    name: Any
    arguments: Any = None  # JSON text or a dict
    status: Any = None  # anything but "completed" means that it may be cut short
    caller: Any = None


class LoggedReply(NamedTuple):
    """The reply that an earlier call got, as a log or a conversation holds it."""

    id: Any
    failed: bool
    name: Any = None  # only for Gemini, whose replies may have no id


def fields(value: object) -> Item:
    """An object's keys. The SDKs fill what is absent with None, so None means absent."""
    pairs = value.items() if isinstance(value, Mapping) else value if isinstance(value, BaseModel) else ()
    return {key: member for key, member in pairs if member is not None}


def in_words(ok: bool, text: str) -> str:
    """For a reply that has no field for failure."""
    return text if ok else f"Failed: {text}"


def _says_failed(text: object) -> bool:
    return isinstance(text, str) and text.startswith(in_words(False, ""))


def _require_finished(what: str, reason: object, *finished: str) -> None:
    reason = reason.value if isinstance(reason, Enum) else reason
    if reason is not None and reason not in finished:
        raise BadRequest(f"The {what} was cut short ({reason!s:.50}), so calls may be missing or incomplete.")


def _only(choices: object, what: str) -> list[object]:
    if not isinstance(choices, list) or len(choices) != 1:
        raise BadRequest(f"A response must have exactly one {what}. Send the one that you want.")
    return choices


# OpenAI's Responses API, and Codex's logs of it.


def _in_response(item: Item) -> object:
    if item.get("type") == "response_item":
        payload = fields(item.get("payload"))
        # Codex has many wordings for a patch that it did not apply, and one for a patch that it did.
        if "output" in payload and "Success. Updated the following files" not in str(payload["output"]):
            payload["status"] = "failed"
        return [payload]
    if item.get("object") != "response" and not ("output" in item and "type" not in item):
        return None
    status = item.get("status", "completed")
    if status != "completed":
        advice = "Retrieve it until it is." if status in ("queued", "in_progress") else "Calls may be missing."
        raise BadRequest(f"The response is {status!s:.50}, not completed. {advice}")
    return item.get("output") or []


def _response_call(item: Item) -> ToolCall | None:
    kind = item.get("type", "apply_patch_call" if "operation" in item else None)
    name: object
    arguments: object
    if kind == "apply_patch_call":
        name, arguments = "apply_patch", {"operation": item.get("operation", {})}
    elif kind in ("function_call", "custom_tool_call"):
        # A tool in one of the caller's own namespaces is not ours, whatever its name.
        name = None if "namespace" in item else item.get("name")
        arguments = item.get("arguments") if kind == "function_call" else {"input": item.get("input")}
    else:
        return None
    caller = fields(item.get("caller")) or None
    return ToolCall(kind, item.get("call_id", ""), name, arguments, item.get("status"), caller)


def _response_reply(call: ToolCall, ok: bool, text: str) -> Item:
    reply = {"type": f"{call.carrier}_output", "call_id": call.id}
    if call.carrier == "apply_patch_call":
        reply |= {"status": "completed" if ok else "failed", "output": text}
    else:
        reply["output"] = in_words(ok, text)
    return reply | ({"caller": call.caller} if call.caller else {})


def _logged_response_reply(item: Item) -> LoggedReply | None:
    if item.get("type") not in ("apply_patch_call_output", "custom_tool_call_output", "function_call_output"):
        return None
    return LoggedReply(item.get("call_id"), item.get("status") == "failed" or _says_failed(item.get("output")))


def _response_tools(tools: list[Item]) -> list[Item]:
    return [{"type": "apply_patch"}, *({"type": "function", **tool, "strict": True} for tool in tools)]


# Chat Completions.


def _in_completion(item: Item) -> object:
    if "choices" in item:
        return _only(item["choices"], "choice")
    if "message" in item and "type" not in item:
        if item.get("finish_reason") in ("length", "content_filter"):  # other servers have more names for success
            _require_finished("completion", item["finish_reason"])
        return [item["message"]]
    return item.get("tool_calls")


def _chat_call(item: Item) -> ToolCall | None:
    kind = item.get("type", "function" if "function" in item else None)  # some servers leave it out
    if kind not in ("function", "custom"):
        return None
    tool = fields(item.get(kind))
    arguments = tool.get("arguments") if kind == "function" else {"input": tool.get("input")}
    return ToolCall("tool_call", item.get("id", ""), tool.get("name"), arguments)


def _chat_reply(call: ToolCall, ok: bool, text: str) -> Item:
    return {"role": "tool", "tool_call_id": call.id, "content": in_words(ok, text)}


def _logged_chat_reply(item: Item) -> LoggedReply | None:
    if item.get("role") != "tool":
        return None
    return LoggedReply(item.get("tool_call_id"), _says_failed(item.get("content")))


def _chat_tools(tools: list[Item]) -> list[Item]:
    return [{"type": "function", "function": tool} for tool in tools]


# Anthropic's Messages API, and Claude Code's logs of it.


def _in_message(item: Item) -> object:
    if item.get("type") == "progress":  # a subagent's line, inside its parent's log
        return fields(fields(item.get("data")).get("message")) or []
    if item.get("type") in ("assistant", "user"):
        return fields(item.get("message")) or []
    if "role" not in item or "parts" in item or "tool_calls" in item:
        return None
    # Claude Code logs each block of a message as it is completed, and so most often with no stop reason.
    _require_finished("message", item.get("stop_reason"), "tool_use", "end_turn", "stop_sequence", "pause_turn")
    blocks = item["content"] if isinstance(item.get("content"), list) else []
    return [block for block in blocks if fields(block).get("type") in ("tool_use", "tool_result")]


def _anthropic_call(item: Item) -> ToolCall | None:
    if item.get("type") != "tool_use":
        return None
    return ToolCall("tool_use", item.get("id", ""), item.get("name"), item.get("input"))


def _anthropic_reply(call: ToolCall, ok: bool, text: str) -> Item:
    return {"type": "tool_result", "tool_use_id": call.id, "content": text, "is_error": not ok}


def _logged_anthropic_reply(item: Item) -> LoggedReply | None:
    if item.get("type") != "tool_result":
        return None
    return LoggedReply(item.get("tool_use_id"), bool(item.get("is_error")))


def _anthropic_tools(tools: list[Item]) -> list[Item]:
    editor = {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"}
    return [editor, *(_with_schema_as("input_schema", tool) for tool in tools)]


def _with_schema_as(key: str, tool: Item) -> Item:
    return {key if name == "parameters" else name: value for name, value in tool.items()}


# Gemini's generateContent.


def _in_candidates(item: Item) -> object:
    if "candidates" in item:
        return _only(item["candidates"], "candidate")
    if feedback := fields(item.get("prompt_feedback", item.get("promptFeedback"))):
        _require_finished("response", feedback.get("block_reason", feedback.get("blockReason")))
    reason = item.get("finish_reason", item.get("finishReason"))
    if "type" not in item and "message" not in item and (reason or "parts" in fields(item.get("content"))):
        _require_finished("response", reason, "STOP", "FINISH_REASON_UNSPECIFIED")
        item = {"parts": fields(item.get("content")).get("parts", [])}
    parts = item.get("parts")
    if not isinstance(parts, list):
        return None
    return [part for part in map(fields, parts) if _gemini_call(part) or _logged_gemini_reply(part)]


def _gemini_call(item: Item) -> ToolCall | None:
    if "type" in item or "role" in item:
        return None
    call = fields(item.get("function_call", item.get("functionCall", item if "args" in item else None)))
    if "name" not in call:
        return None
    streaming = any(map(call.get, ("will_continue", "willContinue", "partial_args", "partialArgs")))
    carrier: Carrier = "functionCall" if "functionCall" in item else "function_call_part"
    return ToolCall(carrier, call.get("id") or None, call["name"], call.get("args"), "streaming" if streaming else None)


def _gemini_reply(call: ToolCall, ok: bool, text: str) -> Item:
    reply = {"name": call.name, "response": {"output" if ok else "error": text}} | ({"id": call.id} if call.id else {})
    return {"functionResponse" if call.carrier == "functionCall" else "function_response": reply}


def _logged_gemini_reply(item: Item) -> LoggedReply | None:
    given = fields(item.get("function_response", item.get("functionResponse")))
    if not given:
        return None
    return LoggedReply(given.get("id") or None, "error" in fields(given.get("response")), given.get("name"))


def _gemini_tools(tools: list[Item]) -> list[Item]:
    return [{"function_declarations": [_with_schema_as("parameters_json_schema", tool) for tool in tools]}]


# Gemini's Interactions API.


def _in_interaction(item: Item) -> object:
    if "type" in item or not (isinstance(item.get("steps"), list) or item.get("object") == "interaction"):
        return None
    _require_finished("interaction", item.get("status"), "completed", "requires_action")
    steps = list(map(fields, item["steps"])) if isinstance(item.get("steps"), list) else []
    answered = {str(step.get("call_id")) for step in steps if step.get("type") == "function_result"}
    return [step for step in steps if step.get("type") == "function_call" and str(step.get("id")) not in answered]


def _interaction_call(item: Item) -> ToolCall | None:
    # The Responses API has items of this type too. Those have a `call_id`, and their arguments are text.
    if item.get("type") != "function_call" or "call_id" in item or not isinstance(item.get("arguments"), Mapping):
        return None
    return ToolCall("function_call_step", item.get("id", ""), item.get("name"), item["arguments"])


def _interaction_reply(call: ToolCall, ok: bool, text: str) -> Item:
    return {"type": "function_result", "call_id": call.id, "name": call.name, "result": text, "is_error": not ok}


def _logged_interaction_reply(item: Item) -> LoggedReply | None:
    if item.get("type") != "function_result":
        return None
    return LoggedReply(item.get("call_id"), bool(item.get("is_error")))


def _interaction_tools(tools: list[Item]) -> list[Item]:
    return [{"type": "function", **tool} for tool in tools]


class Api(NamedTuple):
    carriers: tuple[Carrier, ...]
    contents: Callable[[Item], object]  # of a response or a part of one, else None. Raises if it was cut short.
    call: Callable[[Item], ToolCall | None]
    reply: Callable[[ToolCall, bool, str], Item]
    logged_reply: Callable[[Item], LoggedReply | None]
    declare: Callable[[list[Item]], list[Item]]  # given each tool's name, description and parameters
    edit_tools: tuple[str, ...]  # those to declare, besides any that `declare` adds because it is built in
    strict: bool = False  # whether its schemas must require every field


_GEMINI_EDITS = ("replace", "write_file", "move_file", "delete_file")
# An item belongs to the first API that knows it.
APIS: dict[ApiName, Api] = {
    "gemini-interactions": Api(
        ("function_call_step",),
        _in_interaction,
        _interaction_call,
        _interaction_reply,
        _logged_interaction_reply,
        _interaction_tools,
        _GEMINI_EDITS,
    ),
    "responses": Api(
        ("apply_patch_call", "custom_tool_call", "function_call"),
        _in_response,
        _response_call,
        _response_reply,
        _logged_response_reply,
        _response_tools,
        (),
        strict=True,
    ),
    "chat": Api(
        ("tool_call",),
        _in_completion,
        _chat_call,
        _chat_reply,
        _logged_chat_reply,
        _chat_tools,
        ("apply_patch", "replace", "write_file"),
    ),
    "anthropic": Api(
        ("tool_use",),
        _in_message,
        _anthropic_call,
        _anthropic_reply,
        _logged_anthropic_reply,
        _anthropic_tools,
        ("move_file", "delete_file"),
    ),
    "gemini": Api(
        ("function_call_part", "functionCall"),
        _in_candidates,
        _gemini_call,
        _gemini_reply,
        _logged_gemini_reply,
        _gemini_tools,
        _GEMINI_EDITS,
    ),
}
API_OF = {carrier: api for api in APIS.values() for carrier in api.carriers}


def contents(item: Item) -> object:
    """What a response or a message holds. None for any other item."""
    return next((inner for api in APIS.values() if (inner := api.contents(item)) is not None), None)


def tool_call(item: Item) -> ToolCall | None:
    return next(filter(None, (api.call(item) for api in APIS.values())), None)


def logged_reply(item: Item) -> LoggedReply | None:
    return next(filter(None, (api.logged_reply(item) for api in APIS.values())), None)


def reply(call: ToolCall, ok: bool, text: str) -> Item:
    return API_OF[call.carrier].reply(call, ok, text)
