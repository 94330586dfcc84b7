"""Claude's and Gemini's calls, in each form that they come in, and their replies."""

import json
from itertools import count

import pytest
from anthropic.types import Message
from google.genai import types

from patchkiln.errors import BadRequest
from patchkiln.intake import read_batch
from tests.patch.support import delete, envelope, run
from tests.scripted_vendors import EDITOR, completion, generated, interaction, message, rename, str_replace

TREE = {"f": "a\nfib(1)\nb\nb\n"}


def edit(old, new, **more):
    return {"old_string": old, "new_string": new, **more}


@pytest.mark.parametrize("wrap", [message, generated, completion, interaction])
@pytest.mark.parametrize(
    ("name", "given", "after"),
    [
        (*str_replace("f"), "a\nfibonacci(1)\nb\nb\n"),
        (EDITOR, {"command": "str_replace", "path": "f", "old_str": "fib(1)", "new_str": ""}, "a\n\nb\nb\n"),
        (EDITOR, {"command": "create", "path": "f", "file_text": "\tx"}, "\tx"),
        (EDITOR, {"command": "insert", "path": "f", "insert_line": 0, "insert_text": "x\n"}, "x\n" + TREE["f"]),
        (
            "str_replace_editor",
            {"command": "insert", "path": "f", "insert_line": 4.0, "new_str": "x"},
            TREE["f"] + "x\n",
        ),
        ("Edit", {"file_path": "f", **edit("\nb", "\nc", replace_all=True)}, "a\nfib(1)\nc\nc\n"),
        ("Edit", {"file_path": "f", **edit("fib(1)", "", replace_all="false")}, "a\nb\nb\n"),
        ("MultiEdit", {"file_path": "f", "edits": [edit("a", "x"), edit("x\nfib", "")]}, "(1)\nb\nb\n"),
        ("Write", {"file_path": "f", "content": ""}, ""),
        ("replace", {"file_path": "f", "instruction": "Why", **edit("b\n", "", allow_multiple=True)}, "a\nfib(1)\n"),
        ("replace", {"file_path": "f", **edit("b\n", "", expected_replacements=2)}, "a\nfib(1)\n"),
        ("write_file", {"file_path": "f", "content": "x"}, "x"),
    ],
)
def test_each_tool_edits_in_each_api(wrap, name, given, after):
    batch = wrap(("weather", {"path": "x"}), (EDITOR, {"command": "view", "path": "f"}), (name, given))
    assert run(TREE, batch, may_overwrite=True).changes["f"].data == after.encode()


def test_every_form_of_a_message_reads_the_same():
    sent = message(str_replace("f"))
    parsed, use = Message.model_validate(sent), sent["content"][1]
    log = [
        {"type": "user", "message": {"role": "user", "content": "Rename it."}},
        {"type": "assistant", "cwd": "/work", "message": sent | {"stop_reason": None}},
        {"type": "user", "message": {"role": "user", "content": [{"type": "tool_result", "tool_use_id": use["id"]}]}},
    ]
    (call,) = calls = read_batch(sent)
    forms = [parsed, parsed.content, parsed.model_dump(), parsed.to_json(), use, "\n".join(map(json.dumps, log))]
    forms += {"role": "assistant", "content": parsed.content}, call.model_dump_json()
    assert [read_batch(form) for form in forms] == [calls] * len(forms)
    assert call.output(False, "Why.") == {
        "type": "tool_result",
        "tool_use_id": use["id"],
        "content": "Why.",
        "is_error": True,
    }


def replies_to(sent, *outcomes):
    return [
        call.output(ok, "Done." if ok else "Failed: No.") for call, ok in zip(read_batch(sent), outcomes, strict=True)
    ]


def claude_code_log(sent, *outcomes):
    results = {"role": "user", "content": replies_to(sent, *outcomes)}
    return [{"type": "assistant", "message": sent}, {"type": "user", "message": results}]


def patches(*paths):
    call = {"type": "custom_tool_call", "name": "apply_patch"}
    return [call | {"call_id": path, "input": envelope(f"*** Delete File: {path}\n")} for path in paths]


def conversations():
    """In each API, three edits of which the second failed."""
    calls, outcomes = [rename(path) for path in ("one", "two", "three")], (True, False, True)
    sent = message(*calls)
    yield [sent, {"role": "user", "content": replies_to(sent, *outcomes)}]
    yield "\n".join(map(json.dumps, claude_code_log(sent, *outcomes)))
    yield [{"type": "progress", "data": {"message": line}} for line in claude_code_log(sent, *outcomes)]
    sent = generated(*calls)
    history = [sent["candidates"][0]["content"], {"role": "user", "parts": replies_to(sent, *outcomes)}]
    yield history
    yield list(map(types.Content.model_validate, history))
    native = [{"call_id": path, "operation": delete(path)} for path in ("one", "two", "three")]
    for sent in (completion(*calls), interaction(*calls)["steps"], patches("one", "two", "three"), native):
        yield [sent, *replies_to(sent, *outcomes)]
    for refusal in ("patch rejected by user", "apply_patch verification failed: No.", "Exit code: 1\nOutput:\n"):
        said = dict.fromkeys(("one", "three"), "Exit code: 0\nSuccess. Updated the following files:\n") | {
            "two": refusal
        }
        outputs = [{"type": "custom_tool_call_output", "call_id": key, "output": text} for key, text in said.items()]
        yield [{"type": "response_item", "payload": item} for item in (*patches("one", "two", "three"), *outputs)]


@pytest.mark.parametrize("conversation", list(conversations()), ids=count())
def test_an_edit_that_a_conversation_shows_to_have_failed_is_left_out(conversation):
    assert set(run(dict.fromkeys(("one", "two", "three"), "fib(1)\n"), conversation).changes) == {"one", "three"}


def test_a_log_gives_the_retry_of_a_refused_edit_and_an_edit_that_has_no_reply_yet():
    refused = claude_code_log(message(rename("f")), False)
    others = [{"type": "progress", "data": {"type": "bash_progress", "message": "1"}}, {"type": "user"}]
    log = [*refused, *others, *claude_code_log(message(rename("f")), True), message(rename("g"))]
    assert set(run({"f": "fib(1)\n", "g": "fib(2)\n"}, log).changes) == {"f", "g"}
    with pytest.raises(BadRequest, match="all of its edits failed"):
        read_batch(refused)


def test_gemini_is_answered_in_the_spelling_that_it_used():
    sent = generated(rename("f"), rename("g"))
    sent["candidates"][0]["content"]["parts"][2]["functionCall"]["id"] = "given"
    parsed = types.GenerateContentResponse.model_validate(sent)
    candidate = parsed.candidates[0]
    answers = [{"name": "replace", "response": {"error": "Why."}} | more for more in ({}, {"id": "given"})]

    def replies(form):
        stored = json.dumps([call.model_dump(mode="json") for call in read_batch(form)])
        return [call.output(False, "Why.") for call in read_batch(stored)]

    for form in (parsed, candidate, candidate.content, parsed.parts, parsed.function_calls, parsed.model_dump_json()):
        assert replies(form) == [{"function_response": answer} for answer in answers]
    for form in (sent, json.dumps(sent)):
        assert replies(form) == [{"functionResponse": answer} for answer in answers]
    assert types.Part.model_validate(replies(parsed)[1]).function_response.id == "given"


@pytest.mark.parametrize(
    "source",
    [
        *(message(rename("f"), stop_reason=why) for why in ("max_tokens", "refusal", "model_context_window_exceeded")),
        Message.model_validate(message(rename("f"), stop_reason="max_tokens")),
        {"type": "assistant", "message": message(rename("f"), stop_reason="max_tokens")},
        *(generated(rename("f"), reason=why) for why in ("MAX_TOKENS", "SAFETY")),
        types.GenerateContentResponse.model_validate(generated(rename("f"), reason="MAX_TOKENS")),
        {"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]},
        {"promptFeedback": {"blockReason": "OTHER"}},
        interaction(rename("f")) | {"status": "incomplete"},
    ],
)
def test_a_response_that_was_cut_short_is_refused(source):
    with pytest.raises(BadRequest, match="cut short"):
        read_batch(source)


@pytest.mark.parametrize(
    ("batch", "cause"),
    [
        (message((EDITOR, {"command": "str_replace", "path": "f", "old_str": "a"})), "send an empty one"),
        (message((EDITOR, {"command": "undo_edit", "path": "f"})), "'str_replace'"),
        (message(("Write", {"file_path": "f"})), "content: Field required"),
        (message(("MultiEdit", {"file_path": "f", "edits": []})), "at least 1"),
        (message(("Edit", {"file_path": "f", **edit("a", "\ud800")})), "surrogate"),
        ({"functionCall": {"name": "replace", "args": rename("f")[1], "willContinue": True}}, "cut short"),
    ],
)
def test_a_malformed_edit_fails_and_is_not_passed_over(batch, cause):
    (report,) = run(TREE, batch).reports
    assert (report.state, cause in report.text) == ("failed", True), report.text


def test_a_function_of_the_callers_own_is_left_alone_in_the_responses_api():
    theirs = {"type": "function_call", "call_id": "a", "name": "write_file", "arguments": "{}"}
    with pytest.raises(BadRequest, match="empty"):
        read_batch(theirs)


def test_a_chat_call_needs_no_type():
    call = {"id": "a", "function": {"name": "replace", "arguments": json.dumps(rename("f")[1])}}
    assert read_batch([call]) == read_batch([call | {"type": "function"}])


def test_geminis_other_parts_are_passed_over():
    call = {"functionCall": {"name": "replace", "args": rename("f")[1]}}
    parts = [{"executableCode": {"code": "1"}}, types.Part(code_execution_result={"output": "1"}), call]
    assert read_batch(parts) == read_batch(call)


def test_an_interaction_with_odd_steps_is_a_bad_request():
    with pytest.raises(BadRequest):
        read_batch({"object": "interaction", "steps": 1})


def test_writing_over_a_file_says_what_it_needs_and_what_was_lost():
    batch = message(("Write", {"file_path": "f", "content": "b\n"}))
    assert "`base` (`--base` in a command)" in run(TREE, batch).reports[0].text
    assert run(TREE, batch, may_overwrite=True).reports[0].text == "Wrote f."
    assert "had CRLF line ends and a BOM" in run({"f": "\ufeffa\r\n"}, batch, may_overwrite=True).reports[0].text
