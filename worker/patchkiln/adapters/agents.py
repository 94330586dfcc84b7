"""A draft as the file back end of an agent in the OpenAI Agents SDK."""

from typing import Any

try:
    import agents
    from agents.editor import ApplyPatchOperation, ApplyPatchResult
except ModuleNotFoundError as missing:
    missing.add_note("This needs the `agents` extra: pip install 'patchkiln[agents]'")
    raise

from patchkiln.adapters.tools import Tool, ToolThread, apply_operation
from patchkiln.client.asynchronous import AsyncDraft
from patchkiln.client.draft import Draft


class DraftEditor:
    """An `ApplyPatchEditor`. The SDK sends one operation at a time, so each is a step of its own in the draft."""

    def __init__(self, draft: Draft | AsyncDraft) -> None:
        self._draft = draft.sync if isinstance(draft, AsyncDraft) else draft
        self._thread = ToolThread()

    async def _apply(self, operation: ApplyPatchOperation) -> ApplyPatchResult:
        given = {"type": operation.type, "path": operation.path, "diff": operation.diff, "move_to": operation.move_to}
        answer = await self._thread.run(lambda: apply_operation(self._draft, given))
        return ApplyPatchResult(status="completed" if answer.ok else "failed", output=answer.text)

    create_file = update_file = delete_file = _apply

    def function_tools(self) -> list[agents.FunctionTool]:
        """The draft's other tools. They share this editor's thread, since the SDK runs tools concurrently."""
        return [self._function_tool(tool) for tool in self._draft.functions]

    def _function_tool(self, tool: type[Tool]) -> agents.FunctionTool:
        async def invoke(_context: Any, arguments: str) -> str:
            return str(await self._thread.run(lambda: tool.answer(self._draft, arguments)))

        return agents.FunctionTool(tool.name, tool.describe(), tool.parameters(strict=True), invoke)


def draft_tools(draft: Draft | AsyncDraft) -> list[agents.Tool]:
    """All of the draft's tools, for `Agent(tools=...)`."""
    editor = DraftEditor(draft)
    return [agents.ApplyPatchTool(editor), *editor.function_tools()]
