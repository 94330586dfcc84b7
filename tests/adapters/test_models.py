"""A draft's tools through the Responses API, the Agents SDK and MCP, with their real clients."""

import asyncio
import json
import os
import subprocess

import mcp
import pytest
from agents import Agent, OpenAIResponsesModel, Runner
from agents.editor import ApplyPatchEditor, ApplyPatchOperation
from google import genai
from openai import AsyncOpenAI

from patchkiln import AsyncClient, BadRequest, StaleDraft
from patchkiln.adapters.agents import DraftEditor, draft_tools
from patchkiln.adapters.mcp import make_server
from patchkiln.adapters.tools import FUNCTIONS
from patchkiln.intake import MAX_OPERATIONS
from tests.cluster import PATCHKILN
from tests.scripted_model import (
    BAD_USE,
    DEFINITION,
    FILES,
    RENAMED,
    USE,
    function,
    numbered,
    patch,
    response,
    say,
    validated,
)
from tests.scripted_vendors import completion, generated, message
from tests.support import commit_files, git

WORKFLOW = patch(".github/workflows/ci.yml", "+on: push\n", "create_file")


@pytest.fixture
def draft(kiln, shop):
    return kiln.draft(shop.name)


def texts(draft, *items):
    return [validated(output)["output"] for output in draft.handle(response(*items))]


def envelope(operation):
    verb = "Add" if operation["type"] == "create_file" else "Update"
    return f"*** Begin Patch\n*** {verb} File: {operation['path']}\n{operation['diff']}*** End Patch\n"


def test_the_async_openai_client_finishes_a_rename(shop, model):
    async def loop():
        async with AsyncClient() as kiln, AsyncOpenAI() as openai:
            draft = await kiln.draft(shop.name)
            turn = await openai.responses.create(model="scripted", tools=draft.tools, input="Rename fib.")
            while outputs := await draft.handle(turn):
                turn = await openai.responses.create(
                    model="scripted", tools=draft.tools, input=outputs, previous_response_id=turn.id
                )
            return await draft.land(branch="main")

    assert [check.reused for check in asyncio.run(loop()).checks] == [True]
    model.assert_told_of_the_rename()
    shop.assert_renamed()


def test_geminis_interactions_api_finishes_a_rename(draft, shop, model):
    with genai.Client() as gemini:
        options = {"model": "scripted", "tools": draft.tools_for("gemini-interactions")}
        turn = gemini.interactions.create(input="Rename fib.", **options)
        while results := draft.handle(turn):
            turn = gemini.interactions.create(input=results, previous_interaction_id=turn.id, **options)
    draft.land(branch="main")
    shop.assert_renamed()


@pytest.mark.parametrize("wrap", [message, generated, completion])
def test_any_vendors_response_can_be_handled_again(kiln, draft, wrap):
    more = "replace", {"file_path": "report.py", "old_string": "import maths\n", "new_string": "import maths\n#\n"}
    moved = "move_file", {"file_path": "maths.py", "new_path": "sums.py"}
    turn = wrap(more, ("ls", {}), more, moved, ("delete_file", {"file_path": "test_report.py"}))
    draft.handle(turn)
    assert len(kiln.resume_draft(draft.id).handle(json.dumps(turn))) == 5
    assert (draft.read("report.py").count("#"), draft.ls(glob="*.py").split()) == (2, ["report.py", "sums.py"])


def test_calls_are_answered_in_order_and_others_are_left_alone(draft):
    read = function("read", path="maths.py")
    theirs = [function("weather"), function("exec", command="true"), read | {"namespace": "crm"}, say("Hello.")]
    before, _, after = texts(draft, read, *theirs, DEFINITION, read)
    assert (before, after) == (numbered(FILES["maths.py"]), numbered(RENAMED["maths.py"]))
    assert texts(draft, *theirs) == []


def test_only_neighbouring_patches_stand_or_fall_together(draft):
    outputs = draft.handle(response(DEFINITION, say("And now:"), BAD_USE, function("diff"), USE))
    assert [output.get("status") for output in outputs] == ["failed", "failed", None, "completed"]
    assert outputs[2]["output"] == "[no changes]"


@pytest.mark.parametrize("handled_before_the_crash", range(1, 6))
def test_a_crashed_loop_resumes_without_doing_anything_twice(kiln, draft, handled_before_the_crash):
    draft.apply([patch("log", "+start\n", "create_file")])
    first, second, third = (patch("log", f"@@\n start\n+{line}\n") for line in "abc")
    turn = response(first, function("ls"), second, function("undo"), third)
    draft.handle(turn.model_copy(update={"output": turn.output[:handled_before_the_crash]}))

    resumed = kiln.resume_draft(draft.id)
    outputs = resumed.handle(turn.to_dict())
    assert (resumed.read("log"), resumed.handle(turn)) == ("start\nc\na\n", outputs)
    assert resumed.undo().ok
    assert resumed.read("log") == "start\na\n"


@pytest.mark.parametrize("status", ["queued", "in_progress", "incomplete", "failed", "cancelled"])
def test_a_response_that_is_not_completed_is_refused(draft, status):
    with pytest.raises(BadRequest, match=f"is {status}, not completed"):
        draft.handle(response(DEFINITION, status=status))
    assert draft.diff() == ""


def test_the_callers_mistakes_are_raised(kiln, draft):
    with pytest.raises(BadRequest, match="whole response"):
        draft.handle(response(DEFINITION).output)
    with pytest.raises(BadRequest, match="call_id of its own"):
        draft.handle(response(*[function("undo") | {"call_id": "same"}] * 2))
    kiln.resume_draft(draft.id).apply([USE])
    for call in (DEFINITION, function("undo")):
        with pytest.raises(StaleDraft):
            draft.handle(response(call))


def test_the_models_mistakes_are_outputs(draft):
    too_many = "*** Begin Patch\n" + "*** Delete File: x\n" * (MAX_OPERATIONS + 1) + "*** End Patch"
    mistakes = {
        "not valid JSON": function("read") | {"arguments": "{"},
        "JSON object": function("read") | {"arguments": "[1]"},
        "path: Field required": function("read"),
        "greater than 0": function("read", path="maths.py", start=0),
        "unicode": function("read", path="\ud800"),
        "no file": function("read", path="missing.py"),
        "..": function("ls", path="../"),
        "pattern": function("grep", pattern="("),
        "branch: unknown key": function("check", branch="main"),
        "no step to undo": function("undo"),
        "limit": function("apply_patch", patch=too_many),
        "lint": function("check", names=["lint"]),
    }
    for cause, text in zip(mistakes, texts(draft, *mistakes.values()), strict=True):
        assert text.startswith("Failed: ") and cause in text


@pytest.mark.extended
def test_a_red_check_and_a_failed_command_say_why(draft):
    draft.offer_exec()
    _, check, command = texts(draft, DEFINITION, function("check"), function("exec", command="cat maths.py; exit 3"))
    assert check.startswith("Failed: ") and "no attribute 'fib'" in check
    assert command == f"Failed: [exit status 3]\n{RENAMED['maths.py']}"


def test_a_check_after_a_failed_patch_says_that_the_draft_is_unchanged(draft):
    _, unchanged = texts(draft, BAD_USE, function("check"))
    assert unchanged.startswith("The last patch failed, so the draft is unchanged.")
    assert "draft passed" not in unchanged

    assert texts(draft, DEFINITION, USE, function("check"))[2].startswith("The draft passed.")


def test_a_draft_has_passed_only_when_all_its_checks_ran(kiln, shop):
    policy = '[checks.a]\nrun = "true"\n[checks.b]\nrun = "true"\npaths = ["*.md"]\n'
    commit_files(shop.path, {"patchkiln.toml": policy})
    draft = kiln.draft(shop.name)
    draft.apply([DEFINITION])

    assert draft.check().summary.splitlines() == [
        "The checks that ran passed, but not all of them ran. It is on no branch yet.",
        "Passed: a.",
        "Did not run: b.",
    ]
    assert draft.check("a", "b", args=["x"]).summary.startswith("The checks passed with these arguments")
    assert draft.check("a", "b").summary.startswith("The draft passed.")


def test_schemas_suit_strict_mode(draft):
    for tool in draft.tools[1:]:
        schema = tool["parameters"]
        assert (schema["required"], schema["additionalProperties"]) == (list(schema["properties"]), False)
        assert not any("default" in field for field in schema["properties"].values())


def test_no_tool_can_choose_a_branch_approve_or_waive(kiln, draft):
    async def declared():
        async with mcp.Client(make_server(kiln, draft.id, "main", offer_exec=True)) as session:
            return (await session.list_tools()).tools

    arguments = {name for tool in asyncio.run(declared()) for name in tool.input_schema["properties"]}
    edits = {"patch", "file_path", "old_string", "new_string", "allow_multiple", "content"}
    views = {"path", "paths", "start", "end", "recursive", "glob", "pattern", "fixed", "ignore_case", "context"}
    assert arguments == edits | views | {"files_only", "check", "search", "names", "test", "args", "command", "message"}


def test_the_agents_sdk_finishes_a_rename(draft, shop, model):
    async def run():
        async with AsyncOpenAI() as openai:
            agent = Agent("Coder", model=OpenAIResponsesModel("scripted", openai), tools=draft_tools(draft))
            return await Runner.run(agent, "Rename fib.")

    assert asyncio.run(run()).final_output == "Renamed."
    assert draft.land(branch="main").status == "committed"
    model.assert_told_of_the_rename()
    shop.assert_renamed()


def test_an_editors_operations_take_turns(draft):
    editor = DraftEditor(draft)
    assert isinstance(editor, ApplyPatchEditor)

    async def side_by_side():
        return await asyncio.gather(
            editor.create_file(ApplyPatchOperation("create_file", "a", "+1\n")),
            editor.update_file(ApplyPatchOperation("update_file", "a", "@@\n-1\n+2\n", move_to="b")),
            editor.delete_file(ApplyPatchOperation("delete_file", "report.py")),
            editor.delete_file(ApplyPatchOperation("delete_file", "a")),
        )

    assert [result.status for result in asyncio.run(side_by_side())] == ["completed"] * 3 + ["failed"]
    assert (draft.read("b"), "report.py" in draft.ls().split()) == ("2\n", False)


async def call(session, name, **arguments):
    result = await session.call_tool(name, arguments)
    return not result.is_error, result.content[0].text


def test_the_mcp_client_finishes_a_rename_over_stdio(shop):
    git(shop.path, "branch", "agent/rename", "main")
    shop.start = commit_files(shop.path, {"only-here": "x\n"}, "agent/rename")
    command, *args = *PATCHKILN, "mcp", shop.name, "--branch", "agent/rename"

    async def run():
        async with mcp.Client(mcp.StdioServerParameters(command=command, args=args, env=dict(os.environ))) as session:
            names = [tool.name for tool in (await session.list_tools()).tools]
            assert names == ["apply_patch", "replace", "write_file", *(tool.name for tool in FUNCTIONS), "land"]
            assert await call(session, "read", path="only-here") == (True, "1\tx\n")
            return [
                await call(session, "apply_patch", patch=envelope(DEFINITION)),
                await call(session, "land", message="Too soon"),
                await call(session, "apply_patch", patch=envelope(BAD_USE)),
                await call(session, "apply_patch", patch=envelope(USE)),
                await call(session, "land", message="Rename fib", branch="main"),
                await call(session, "approve"),
                await call(session, "land", message="Rename fib"),
            ]

    assert [ok for ok, _ in asyncio.run(run())] == [True, False, False, True, False, False, True]
    shop.assert_renamed("agent/rename")
    assert shop.commits("main") == []


def test_mcp_reports_a_wait_for_approval_and_then_the_outcome(kiln, draft, shop):
    async def run():
        async with mcp.Client(make_server(kiln, draft.id, "main")) as session:
            await call(session, "apply_patch", patch=envelope(WORKFLOW))
            ok, text = waiting = await call(session, "land", message="Add CI")
            assert await call(session, "land", message="Add CI") == waiting
            [asked] = kiln.jobs(shop.name, status="awaiting_approval")
            assert (ok, f"job {asked.job_id} waits" in text, shop.commits()) == (False, True, [])

            await call(session, "apply_patch", patch=envelope(patch("later", "+x\n", "create_file")))
            kiln.job(asked.job_id).approve(asked.approval.candidate, by="reviewer")
            ok, text = await call(session, "land", message="Add more")
            assert (ok, "Only the earlier edits landed" in text, len(shop.commits())) == (False, True, 1)
            assert (await call(session, "land", message="Add more"))[0]

    asyncio.run(run())
    assert git(shop.path, "show", "--format=%s", "--name-only", "main").split() == ["Add", "more", "later"]


def test_mcp_goes_on_after_another_writer(kiln, draft):
    async def run():
        async with mcp.Client(make_server(kiln, draft.id, "main")) as session:
            draft.apply([DEFINITION])
            return [await call(session, "apply_patch", patch=envelope(USE)) for _ in range(2)]

    (first_ok, text), (second_ok, _) = asyncio.run(run())
    assert (first_ok, "Read it again" in text, second_ok) == (False, True, True)


@pytest.mark.parametrize(
    ("args", "cause"), [(["shop", "--branch", "a..b"], "not a valid branch"), (["nowhere"], "no worker serves")]
)
@pytest.mark.extended
def test_mcp_refuses_a_bad_start_on_standard_error(kiln, args, cause):
    done = subprocess.run([*PATCHKILN, "mcp", *args], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert (done.returncode, done.stdout, cause in done.stderr) == (2, "", True)
