"""A draft as an MCP server. Whoever starts the server chooses the branch, and the model cannot."""

from importlib.metadata import version
from typing import Any

from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from pydantic import Field

from patchkiln.adapters.tools import ApplyPatchTool, Tool, ToolReply, ToolThread, result_or_approval
from patchkiln.client.client import Client
from patchkiln.client.draft import Draft
from patchkiln.client.job import Job
from patchkiln.errors import PatchkilnError, StaleDraft

INSTRUCTIONS = (
    "These tools work on a draft of the repository {repo}, not on files on disk. Edits reach the branch {branch} "
    "only when you call land, and only if the repository's checks pass."
)


def land_tool(branch: str) -> type[Tool]:
    waiting: list[Job] = []  # the landing that waits for approval, if there is one

    class LandTool(Tool):
        """Run all the checks and, if they pass, commit the whole draft to the branch that the user chose.

        If it waits for a person's approval, call it again later to learn the outcome.
        """

        name = "land"
        read_only = False
        message: str = Field(description="The commit's message.")

        def run(self, draft: Draft, key: str | None) -> ToolReply:
            if not waiting:
                waiting.append(draft.land(branch=branch, message=self.message, wait=False))
                return outcome()
            earlier = outcome()
            if earlier.ok and draft.diff():
                return ToolReply(False, f"Only the earlier edits landed. Call land again for the rest.\n{earlier.text}")
            return earlier

    def outcome() -> ToolReply:
        result = result_or_approval(waiting[0])
        if result.final:
            waiting.clear()
        return ToolReply.of(result)

    return LandTool


def make_server(kiln: Client, draft_id: str, branch: str, *, offer_exec: bool = False) -> Server[Any]:
    draft = kiln.resume_draft(draft_id)
    if offer_exec:
        draft.offer_exec()
    offered: list[type[Tool]] = [ApplyPatchTool, *draft.functions, land_tool(branch)]
    tools = {tool.name: tool for tool in offered}
    thread = ToolThread()

    def answer(name: str, arguments: object) -> ToolReply:
        nonlocal draft
        if name not in tools:
            return ToolReply(False, f"There is no such tool. The tools are {', '.join(tools)}.")
        try:
            return tools[name].answer(draft, arguments)
        except StaleDraft:
            draft = kiln.resume_draft(draft_id)
            return ToolReply(False, "Nothing was done: the draft has been changed from elsewhere. Read it again first.")
        except PatchkilnError as error:  # there is no caller to raise it to
            return ToolReply(False, f"{error}\nThe call is not the cause. Tell the user.")

    async def list_tools(_context: Any, _params: Any) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[_declare(tool) for tool in offered])

    async def call_tool(_context: Any, params: types.CallToolRequestParams) -> types.CallToolResult:
        ok, text = await thread.run(lambda: answer(params.name, params.arguments))
        return types.CallToolResult(content=[types.TextContent(type="text", text=text)], is_error=not ok)

    return Server(
        "patchkiln",
        version=version("patchkiln"),
        instructions=INSTRUCTIONS.format(repo=draft.repo, branch=branch),
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


async def serve_stdio(server: Server[Any]) -> None:
    async with stdio_server() as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())


def _declare(tool: type[Tool]) -> types.Tool:
    return types.Tool(
        name=tool.name,
        description=tool.describe(),
        input_schema=tool.parameters(strict=False),
        annotations=types.ToolAnnotations(read_only_hint=tool.read_only, open_world_hint=False),
    )
