"""A draft as an MCP server. Whoever starts the server chooses the branch, and the model cannot."""

import asyncio
from collections.abc import Callable
from importlib.metadata import version
from itertools import count
from typing import Any

from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from pydantic import Field

from patchkiln.adapters.runner import ToolRunner
from patchkiln.adapters.tools import OneEdit, Tool, ToolReply
from patchkiln.apis import APIS, Item, ToolCall
from patchkiln.client.client import Client
from patchkiln.client.draft import Draft
from patchkiln.client.job import Job, PullRequestFields
from patchkiln.edit_tools import EDIT_TOOLS
from patchkiln.errors import PatchkilnError, StaleDraft
from patchkiln.intake import read_edit
from patchkiln.results import JobResult

INSTRUCTIONS = (
    "These tools work on a draft of the repository {repo}, not on files on disk. Edits reach the branch {branch} "
    "only when you call land, and only if the repository's checks pass. If check or land times out, it goes on: "
    "call it again to wait for its result."
)


def land_tool(branch: str, draft_head: Callable[[], str], pull_request: bool | PullRequestFields = False) -> type[Tool]:
    class LandTool(Tool):
        """Run all the checks and, if they pass, commit the whole draft to the branch that the user chose.

        If it times out or waits for a person's approval, call it again to learn the outcome.
        """

        name = "land"
        read_only = False
        is_slow = True
        message: str = Field(description="The commit's message.")

        def submit(self, draft: Draft, key: str | None) -> Job:
            return draft.land(branch=branch, message=self.message, pull_request=pull_request, key=key, wait=False)

        def repeats(self, earlier: Tool) -> bool:
            return isinstance(earlier, LandTool)

        def reply(self, result: JobResult) -> ToolReply:
            # An earlier call may have landed it, without its reply reaching the model.
            if result.status == "unchanged":
                return ToolReply(True, f"All of the draft is committed already: {branch} has these very files.")
            # The draft may have been edited since, as while its landing waited for approval.
            if result.commit and draft_head() != result.commit:
                return ToolReply(
                    False, f"Only the earlier edits landed. Call land again for the rest.\n{result.summary}"
                )
            return ToolReply.of(result)

    return LandTool


def make_server(
    kiln: Client,
    draft_id: str,
    branch: str,
    *,
    offer_exec: bool = False,
    pull_request: bool | PullRequestFields = False,
) -> Server[Any]:
    def resume() -> Draft:
        draft = kiln.resume_draft(draft_id)
        if offer_exec:
            draft.offer_exec()
        return draft

    runner = ToolRunner(resume())
    land = land_tool(branch, lambda: kiln.transport.draft(draft_id).head, pull_request)
    tools = {tool.name: tool for tool in (*runner.draft.functions, land)}
    # The model may be any vendor's, as with Chat Completions.
    edit_tools = APIS["chat"].edit_tools
    declared = [_declare(EDIT_TOOLS[name].declaration(strict=False), read_only=False) for name in edit_tools]
    declared += (_declare(tool.declare(runner.draft, strict=False), tool.read_only) for tool in tools.values())

    def read_call(name: str, arguments: object) -> Tool | ToolReply:
        if name in edit_tools:
            return OneEdit(operation=read_edit(ToolCall("tool_call", "", name, arguments)))
        if name in tools:
            return tools[name].from_arguments(arguments)
        return ToolReply(False, f"There is no such tool. The tools are {', '.join([*edit_tools, *tools])}.")

    async def list_tools(_context: Any, _params: Any) -> types.ListToolsResult:
        return types.ListToolsResult(tools=declared)

    async def call_tool(
        context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        ticks = count(1)

        async def report(activity: str) -> None:
            await context.session.report_progress(next(ticks), message=activity)

        try:
            ok, text = await runner.run(read_call(params.name, params.arguments), on_progress=report)
        except StaleDraft:
            runner.draft = await asyncio.to_thread(resume)
            ok, text = False, "Nothing was done: the draft has been changed from elsewhere. Read it again first."
        except PatchkilnError as error:  # there is no caller to raise it to
            ok, text = False, f"{error}\nThe call is not the cause. Tell the user."
        return types.CallToolResult(content=[types.TextContent(type="text", text=text)], is_error=not ok)

    return Server(
        "patchkiln",
        version=version("patchkiln"),
        instructions=INSTRUCTIONS.format(repo=runner.draft.repo, branch=branch),
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


async def serve_stdio(server: Server[Any]) -> None:
    async with stdio_server() as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())


def _declare(tool: Item, read_only: bool) -> types.Tool:
    return types.Tool(
        name=tool["name"],
        description=tool["description"],
        input_schema=tool["parameters"],
        annotations=types.ToolAnnotations(read_only_hint=read_only, open_world_hint=False),
    )
