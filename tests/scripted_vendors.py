"""Scripts for Anthropic's, Gemini's and the Chat Completions API. Each renames `fib` in two turns of edits."""

import json
import secrets

from anthropic.types import ToolParam, ToolResultBlockParam, ToolTextEditor20250728Param
from google.genai import types
from openai.types.chat import ChatCompletionFunctionToolParam, ChatCompletionToolMessageParam
from pydantic import TypeAdapter

EDITOR = "str_replace_based_edit_tool"


def rename(path):
    return "replace", {"file_path": path, "old_string": "fib(", "new_string": "fibonacci("}


def str_replace(path):
    return EDITOR, {"command": "str_replace", "path": path, "old_str": "fib(", "new_str": "fibonacci("}


# The first check is red, and the second is green.
CHECK = "check", {}
RENAME = [[("read", {"path": "maths.py"}), rename("maths.py"), CHECK], [rename("report.py"), CHECK], []]
CLAUDE_RENAME = [
    [(EDITOR, {"command": "view", "path": "/kiln/repo/maths.py"}), str_replace("/kiln/repo/maths.py"), CHECK],
    [str_replace("report.py"), CHECK],
    [],
]


def message(*calls, stop_reason="tool_use"):
    uses = [
        {"type": "tool_use", "id": f"toolu_{secrets.token_hex(6)}", "name": name, "input": given}
        for name, given in calls
    ]
    body = {"id": f"msg_{secrets.token_hex(6)}", "type": "message", "role": "assistant", "model": "scripted"}
    usage = {"input_tokens": 1, "output_tokens": 1}
    return body | {"content": [{"type": "text", "text": "So."}, *uses], "stop_reason": stop_reason, "usage": usage}


def generated(*calls, reason="STOP"):
    """Its calls have no ids, which Gemini's often lack."""
    parts = [{"text": "So."}, *({"functionCall": {"name": name, "args": given}} for name, given in calls)]
    candidate = {"content": {"role": "model", "parts": parts}, "finishReason": reason}
    return {"responseId": secrets.token_hex(6), "candidates": [candidate]}


def completion(*calls):
    tool_calls = [
        {"id": f"call_{number}", "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
        for number, (name, given) in enumerate(calls)
    ]
    said = {"role": "assistant", "content": "So.", "tool_calls": tool_calls or None}
    body = {"id": f"chatcmpl-{secrets.token_hex(6)}", "object": "chat.completion", "created": 0, "model": "scripted"}
    return body | {"choices": [{"index": 0, "finish_reason": "tool_calls" if calls else "stop", "message": said}]}


def interaction(*calls):
    steps = [
        {"type": "function_call", "id": f"step_{number}", "name": name, "arguments": given}
        for number, (name, given) in enumerate(calls)
    ]
    return {"id": secrets.token_hex(6), "status": "requires_action" if calls else "completed", "steps": steps}


def _fits(kind, value):
    """Validating drops unknown keys, so a value that comes back the same has none."""
    assert TypeAdapter(kind).validate_python(value).keys() == value.keys()


def _assert_told(turn, replies):
    """`replies` are (ok, text)."""
    assert [ok for ok, _ in replies] == [[], [True, True, False], [True, True]][turn], replies
    assert turn != 1 or (replies[0][1].startswith("1\tdef fib(n):") and "no attribute 'fib'" in replies[2][1])


def anthropic_turn(request):
    editor, *functions = request["tools"]
    _fits(ToolTextEditor20250728Param, editor)
    for tool in functions:
        _fits(ToolParam, tool)
    turn = len(request["messages"]) // 2
    if turn:
        asked, results = (entry["content"] for entry in request["messages"][-2:])
        assert [result["tool_use_id"] for result in results] == [use["id"] for use in asked[1:]]
        for result in results:
            _fits(ToolResultBlockParam, result)
        _assert_told(turn, [(not result["is_error"], result["content"]) for result in results])
    return message(*CLAUDE_RENAME[turn], stop_reason="tool_use" if CLAUDE_RENAME[turn] else "end_turn")


def gemini_turn(request):
    (tool,) = map(types.Tool.model_validate, request["tools"])
    declared = {function.name for function in tool.function_declarations if function.parameters_json_schema}
    assert {"read", "replace", "check"} <= declared
    turn = len(request["contents"]) // 2
    if turn:
        answers = [part["functionResponse"] for part in request["contents"][-1]["parts"]]
        assert [(answer["name"], answer.get("id")) for answer in answers] == [(n, None) for n, _ in RENAME[turn - 1]]
        _assert_told(turn, [("output" in answer["response"], *answer["response"].values()) for answer in answers])
    return generated(*RENAME[turn])


def interaction_turn(request):
    assert {"read", "replace", "check"} <= {tool["name"] for tool in request["tools"] if tool["parameters"]}
    turn = int(request.get("previous_interaction_id", "0").partition("-")[0])
    if turn:
        assert [step["call_id"] for step in request["input"]] == [f"step_{n}" for n in range(len(RENAME[turn - 1]))]
        _assert_told(turn, [(not step["is_error"], step["result"]) for step in request["input"]])
    return interaction(*RENAME[turn]) | {"id": f"{turn + 1}-{secrets.token_hex(6)}"}


def chat_turn(request):
    for tool in request["tools"]:
        _fits(ChatCompletionFunctionToolParam, tool)
    turn = sum(entry["role"] == "assistant" for entry in request["messages"])
    if turn:
        answers = request["messages"][-len(RENAME[turn - 1]) :]
        for number, answer in enumerate(answers):
            _fits(ChatCompletionToolMessageParam, answer)
            assert answer["tool_call_id"] == f"call_{number}"
        _assert_told(turn, [(not answer["content"].startswith("Failed: "), answer["content"]) for answer in answers])
    return completion(*RENAME[turn])


TURNS = {
    "/messages": anthropic_turn,
    ":generateContent": gemini_turn,
    "/interactions": interaction_turn,
    "/chat/completions": chat_turn,
}
