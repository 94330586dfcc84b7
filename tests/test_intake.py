import json

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionToolMessageParam
from openai.types.responses import Response, ResponseCustomToolCallOutputParam
from openai.types.responses.response_input_item_param import ApplyPatchCallOutput, FunctionCallOutput
from pydantic import TypeAdapter

from patchkiln.calls import Call, DeleteFile, Envelope
from patchkiln.errors import BadRequest, RequestTooLarge
from patchkiln.intake import MAX_OPERATIONS, MAX_REQUEST_BYTES, read_batch
from tests.patch.support import create, delete, envelope, run

PATCH = envelope("*** Add File: \u00e9\n+\u00e9\n")
CALLER = {"type": "program", "caller_id": "p"}
CALL = {"type": "apply_patch_call", "id": "i", "call_id": "a", "status": "completed", "operation": delete("x")}
FUNCTION = {"name": "apply_patch", "arguments": json.dumps({"input": PATCH})}
OUTPUT = [
    {"type": "reasoning", "id": "r", "summary": []},
    CALL | {"caller": CALLER},
    {"type": "custom_tool_call", "call_id": "b", "name": "apply_patch", "input": PATCH},
    {"type": "function_call", "call_id": "c", **FUNCTION},
    {"type": "function_call", "call_id": "d", "name": "weather", "arguments": "{}"},
    {"type": "message", "role": "assistant", "content": []},
]
RESPONSE = {"object": "response", "status": "completed", "output": OUTPUT}
CALLS = [
    Call(call_id="a", operation=DeleteFile(path="x"), caller=CALLER),
    Call(call_id="b", carrier="custom_tool_call", operation=Envelope(patch=PATCH)),
    Call(call_id="c", carrier="function_call", operation=Envelope(patch=PATCH)),
]
MESSAGE = {"role": "assistant", "tool_calls": [{"id": "t", "type": "function", "function": FUNCTION}]}
COMPLETION = {"choices": [{"finish_reason": "tool_calls", "message": MESSAGE}]}
CHAT_CALL = Call(call_id="t", carrier="tool_call", operation=Envelope(patch=PATCH))


def test_every_form_of_a_response_reads_the_same():
    response = Response.construct(**RESPONSE)
    forms = [RESPONSE, OUTPUT, response, response.output, response.model_dump(), response.model_dump_json()]
    forms += "\n".join(map(json.dumps, OUTPUT)), CALLS, json.dumps([call.model_dump(mode="json") for call in CALLS])
    assert [read_batch(form) for form in forms] == [CALLS] * len(forms)


def test_every_form_of_a_completion_reads_the_same():
    completion = ChatCompletion.construct(**COMPLETION)
    message = completion.choices[0].message
    forms = [COMPLETION, completion, message, message.tool_calls, completion.model_dump_json()]
    assert [read_batch(form) for form in forms] == [[CHAT_CALL]] * len(forms)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("text", [PATCH, json.dumps(create("\u00e9", "+\u00e9"), indent=1, ensure_ascii=False)])
def test_files_as_people_save_them(text, encoding):
    assert run({}, text.replace("\n", "\r\n").encode(encoding)).changes["\u00e9"].data == "\u00e9\n".encode()


@pytest.mark.parametrize("kept", [True, False])
def test_replies_fit_the_types_of_the_sdk(kept):
    types = ApplyPatchCallOutput, ResponseCustomToolCallOutputParam, FunctionCallOutput, ChatCompletionToolMessageParam
    replies = [call.output(kept, "Text.") for call in [*CALLS, CHAT_CALL]]
    assert [TypeAdapter(kind).validate_python(reply) for kind, reply in zip(types, replies, strict=True)] == replies
    assert (replies[0]["status"], replies[0]["caller"]) == ("completed" if kept else "failed", CALLER)
    assert replies[1]["output"] == replies[3]["content"] == ("Completed: Text." if kept else "Failed: Text.")


def test_generated_ids_avoid_given_ones():
    calls = read_batch([delete("a"), CALL | {"call_id": "call_1"}, delete("b")])
    assert [call.call_id for call in calls] == ["call_2", "call_1", "call_3"]


def test_new_keys_from_the_api_are_passed_over():
    assert read_batch(CALL | {"operation": delete("x") | {"novel": 1}}) == read_batch(CALL)


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        (CALL | {"status": "in_progress"}, "cut short"),
        (CALL | {"operation": None}, "type is missing"),
        (CALL | {"operation": create("x", None)}, "diff: Field required"),
        ({"type": "updat", "path": "x"}, "`updat`"),
        ({"type": ["a"], "path": "x"}, "use one of"),
        (create("x") | {"move": "y"}, "move: unknown key"),
        (create(7), "path"),
        (OUTPUT[2] | {"input": None}, "Field required"),
        (OUTPUT[3] | {"arguments": '{"input": "***'}, "not valid JSON"),
        (OUTPUT[3] | {"arguments": "[]"}, "arguments must be"),
    ],
)
def test_a_malformed_call_fails_alone(item, cause):
    calls = read_batch([item, create("good")])
    bad, good = run({}, calls).reports
    assert (bad.state, good.state) == ("failed", "applied")
    assert cause in bad.text
    assert [Call.model_validate_json(call.model_dump_json()) for call in calls] == calls


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (RESPONSE | {"status": "incomplete"}, "not completed"),
        ({"choices": [{"finish_reason": "length", "message": MESSAGE}]}, "cut short"),
        ({"choices": COMPLETION["choices"] * 2}, "one choice"),
        ([CALL, CALL], "used twice"),
        (CALL | {"call_id": None}, "call_id"),
        (CALL | {"call_id": "x" * 65}, "call_id"),
        (OUTPUT[0], "empty"),
        (b" \r\n", "empty"),
        (None, "NoneType"),
        ([CALL, {"name": "x"}], "no `type`"),
        (PATCH.replace("\n", "\r"), "lone CR"),
        ("hello", "not JSON"),
        ('[]\n{"a', "line 2"),
        ("[" * 5000, "not valid JSON"),
        (PATCH.encode("cp1252"), "Line 2 of the batch is not UTF-8"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_request_names_its_cause(source, cause):
    with pytest.raises(BadRequest, match=cause):
        read_batch(source)


def test_limits(monkeypatch):
    too_many = MAX_OPERATIONS + 1
    for source in (bytes(MAX_REQUEST_BYTES + 1), [delete("x")] * too_many, envelope("*** Add File: x\n" * too_many)):
        with pytest.raises(RequestTooLarge):
            read_batch(source)
    monkeypatch.setattr("patchkiln.intake.MAX_REQUEST_BYTES", 100)
    with pytest.raises(RequestTooLarge):
        read_batch([create("x", "\u00e9" * 20)] * 2)
