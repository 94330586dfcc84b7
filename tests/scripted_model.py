"""Models' APIs on loopback that follow a script, and the small project that the script works on."""

import json
import secrets
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from openai.types.responses import FunctionToolParam, Response, ToolParam
from openai.types.responses.response_input_item import ApplyPatchCallOutput, FunctionCallOutput
from pydantic import TypeAdapter

from tests.scripted_vendors import TURNS

FILES = {
    "patchkiln.toml": '[checks.tests]\nrun = "python3 -B -m unittest"\n',
    "maths.py": "def fib(n):\n    return round(1.618034**n / 5**0.5)\n",
    "report.py": "import maths\n\nTENTH = maths.fib(10)\n",
    "test_report.py": (
        "import unittest\n\nimport report\n\n\n"
        "class ReportTest(unittest.TestCase):\n    def test_tenth(self):\n        self.assertEqual(report.TENTH, 55)\n"
    ),
}
RENAMED = {name: FILES[name].replace("fib", "fibonacci") for name in ("maths.py", "report.py")}


def numbered(text):
    return "".join(f"{number}\t{line}" for number, line in enumerate(text.splitlines(keepends=True), 1))


def patch(path, diff, kind="update_file"):
    return {"type": kind, "path": path, "diff": diff}


def function(name, **arguments):
    return {"type": "function_call", "name": name, "arguments": json.dumps(arguments)}


def say(text):
    return {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": text, "annotations": []}],
    }


DEFINITION = patch("maths.py", "@@\n-def fib(n):\n+def fibonacci(n):\n")
BAD_USE = patch("report.py", "@@\n-TENTH = fib(10)\n+TENTH = fibonacci(10)\n")
USE = patch("report.py", "@@\n-TENTH = maths.fib(10)\n+TENTH = maths.fibonacci(10)\n")

# Three turns of edits, of which the first leaves the tests red and the second does not apply.
RENAME = [
    [function("grep", pattern="fib", paths=[], fixed=False, ignore_case=False)],
    [DEFINITION],
    [BAD_USE, function("read", path="report.py", start=None, end=None)],
    [USE],
    [function("check", names=[], args=[])],
    [say("Renamed.")],
]


def response(*items, turn=0, **fields):
    """A completed response with fresh ids, as the real client would give it."""
    items = [{"type": "apply_patch_call", "operation": item} if "path" in item else item for item in items]
    output = [
        {"id": f"item_{secrets.token_hex(6)}", "status": "completed"}
        | ({"call_id": f"call_{turn}_{secrets.token_hex(6)}"} if item["type"].endswith("_call") else {})
        | item
        for item in items
    ]
    body = {"id": f"resp_{secrets.token_hex(6)}", "object": "response", "created_at": 0, "model": "scripted"}
    body |= {"status": "completed", "parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "output": output}
    return Response.model_validate(body | fields)


def validated(output):
    """The output, if it is what the SDK's own type allows, with no other keys."""
    kind = {"apply_patch_call_output": ApplyPatchCallOutput, "function_call_output": FunctionCallOutput}[output["type"]]
    assert not kind.model_validate(output, strict=True).model_extra
    return output


class ScriptedModel(ThreadingHTTPServer):
    """A request with function tools gets the next turn of RENAME; one without gets the next of `answers`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.answers, self.heard, self.responses = [], {}, {}
        self.refuse_turn = None  # a turn to answer with an error, once
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def create(self, request):
        for tool in request["tools"]:
            TypeAdapter(FunctionToolParam if tool["type"] == "function" else ToolParam).validate_python(tool)
        items = request["input"] if isinstance(request["input"], list) else []
        outputs = [validated(item) for item in items if item.get("type", "").endswith("_output")]
        if previous := self.responses.get(request.get("previous_response_id")):
            assert [output["call_id"] for output in outputs] == [call.call_id for call in previous.output]
        turn = max((int(output["call_id"].split("_")[1]) + 1 for output in outputs), default=0)
        if turn == self.refuse_turn:
            self.refuse_turn = None
            raise AssertionError("the script refuses this turn")
        self.heard |= {output["call_id"]: output for output in outputs}
        calls = RENAME[turn] if len(request["tools"]) > 1 else self.answers.pop(0)
        made = response(*calls, turn=turn, metadata=request.get("metadata"))
        self.responses[made.id] = made
        return made.model_copy(update={"status": "queued", "output": []}) if request.get("background") else made

    def assert_told_of_the_rename(self):
        told = {(int(call_id.split("_")[1]), output["type"]): output for call_id, output in self.heard.items()}
        statuses = [told[turn, "apply_patch_call_output"]["status"] for turn in (1, 2, 3)]
        assert statuses == ["completed", "failed", "completed"]
        assert "maths.py:1:def fib(n):" in told[0, "function_call_output"]["output"]
        assert told[2, "function_call_output"]["output"] == numbered(FILES["report.py"])
        assert told[4, "function_call_output"]["output"].startswith("The draft passed")


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        turn = next((turn for ending, turn in TURNS.items() if self.path.endswith(ending)), None)
        try:
            self._reply(200, json.dumps(turn(request)) if turn else self.server.create(request).to_json())
        except (AssertionError, ValueError) as error:
            self._reply(400, json.dumps({"error": {"message": repr(error)}}))

    def do_GET(self):
        self._reply(200, self.server.responses[self.path.rpartition("/")[2]].to_json())

    def _reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass
