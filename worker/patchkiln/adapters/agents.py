"""A draft as the file back end of an agent in the OpenAI Agents SDK."""

import hashlib
import json
from typing import Any

try:
    import agents
    from agents.editor import ApplyPatchOperation, ApplyPatchResult
except ModuleNotFoundError as missing:
    missing.add_note("This needs the `agents` extra: pip install 'patchkiln[agents]'")
    raise

from patchkiln.adapters.runner import ToolRunner
from patchkiln.adapters.tools import OneEdit, Tool
from patchkiln.apis import fields, in_words
from patchkiln.client.asynchronous import AsyncDraft
from patchkiln.client.draft import Draft
from patchkiln.intake import read_operation


class DraftEditor:
    """An `ApplyPatchEditor`. The SDK sends one operation at a time, so each is a step of its own in the draft."""

    def __init__(self, draft: Draft | AsyncDraft) -> None:
        self._draft = draft.sync if isinstance(draft, AsyncDraft) else draft
        self._runner = ToolRunner(self._draft)

    async def _apply(self, operation: ApplyPatchOperation) -> ApplyPatchResult:
        given = {"type": operation.type, "path": operation.path, "diff": operation.diff, "move_to": operation.move_to}
        # A run that is resumed may hand a call over again. The operations of one envelope share their call's id.
        key = operation.call_id and hashlib.sha256(json.dumps([operation.call_id, given]).encode()).hexdigest()
        answer = await self._runner.run(OneEdit(operation=read_operation(fields(given))), key)
        return ApplyPatchResult(status="completed" if answer.ok else "failed", output=answer.text)

    create_file = update_file = delete_file = _apply

    def function_tools(self) -> list[agents.FunctionTool]:
        """The draft's other tools. They take turns with this editor, since the SDK runs tools concurrently."""
        return [self._function_tool(tool) for tool in self._draft.functions]

    def _function_tool(self, tool: type[Tool]) -> agents.FunctionTool:
        async def invoke(_context: Any, arguments: str) -> str:
            return in_words(*await self._runner.run(tool.from_arguments(arguments)))

        declared = tool.declare(self._draft, strict=True)
        return agents.FunctionTool(tool.name, declared["description"], declared["parameters"], invoke)


def draft_tools(draft: Draft | AsyncDraft) -> list[agents.Tool]:
    """All of the draft's tools, for `Agent(tools=...)`."""
    editor = DraftEditor(draft)
    return [agents.ApplyPatchTool(editor), *editor.function_tools()]
