"""Run tool calls for a host that sends several at once and may stop waiting for any, as the Agents SDK and MCP do.

Calls reach the draft in the order in which they came, but only an edit makes later calls wait for its result. When the
host gives up on a call, or its job takes too long:

- An edit or an undo is cancelled. If it went through first, the model is told with the next reply, and a repeat of the
  call gets the first one's result.
- A check or a landing goes on, since a host with a short time-out could otherwise never finish one. A repeat of the
  call waits for the same job.
"""

import asyncio
import math
import secrets
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field

from patchkiln.adapters.tools import OneEdit, Tool, ToolReply, result_or_approval
from patchkiln.client.draft import Draft
from patchkiln.client.job import Job
from patchkiln.errors import Fault, PatchkilnError, StillOpen
from patchkiln.results import Event, JobResult
from patchkiln.text import describe_event

PROGRESS_EVERY = 1.0  # seconds


@dataclass(eq=False)
class _Call:
    tool: Tool
    key: str
    number: int  # in the order of arrival
    job: Job | None = None
    result: JobResult | None = None  # once it is final or waits for approval
    activity: str = "Waiting"
    is_unsure: bool = False  # the queue could not be reached, so the job may or may not exist
    is_abandoned: bool = False  # the host has stopped waiting
    is_repeat: bool = False
    told_from: float = math.inf  # the number of the first call that the model sent knowing how this one ended
    tells_of: list["_Call"] = field(default_factory=list)  # the earlier calls whose ending its reply gives
    next_may_start: threading.Event = field(default_factory=threading.Event)

    @property
    def is_edit(self) -> bool:
        return not (self.tool.read_only or self.tool.is_slow)

    @property
    def is_landing(self) -> bool:
        return not self.tool.read_only and self.tool.is_slow

    def cancel(self) -> None:
        if job := self.job:
            threading.Thread(target=_cancel, args=(job,), daemon=True).start()


def _cancel(job: Job) -> None:
    with suppress(PatchkilnError):  # whoever waits for the job meets the same fault
        job.cancel()


class ToolRunner:
    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self._arrived = 0
        self._newest: _Call | None = None
        self._untold: list[_Call] = []  # only the call whose turn it is reads or changes this

    async def run(
        self,
        tool: Tool | ToolReply,
        key: str | None = None,
        on_progress: Callable[[str], Awaitable[None]] | None = None,
    ) -> ToolReply:
        if isinstance(tool, ToolReply):
            return tool
        self._arrived += 1
        call, future = _Call(tool, key or secrets.token_hex(16), self._arrived), Future[ToolReply]()
        previous, self._newest = self._newest, call
        future.set_running_or_notify_cancel()
        threading.Thread(target=self._work, args=(call, previous, future), name="patchkiln-tool", daemon=True).start()
        answer = asyncio.wrap_future(future)
        try:
            while not (await asyncio.wait([answer], timeout=PROGRESS_EVERY))[0]:
                if on_progress:
                    await on_progress(call.activity)
        except BaseException:
            answer.cancel()
            call.is_abandoned = True
            if call.is_edit:
                call.cancel()
            raise
        reply = answer.result()
        has_ended = not call.is_unsure and (call.result is None or call.result.final)
        for told in call.tells_of + [call] * has_ended:
            told.told_from = min(told.told_from, self._arrived + 1)
        return reply

    def _work(self, call: _Call, previous: _Call | None, future: Future[ToolReply]) -> None:
        try:
            if previous:
                previous.next_may_start.wait()
            future.set_result(ToolReply(False, "") if call.is_abandoned else self._take_turn(call))
        except Exception as error:
            future.set_exception(error)
        finally:
            call.next_may_start.set()

    def _take_turn(self, call: _Call) -> ToolReply:
        self._catch_up(call)
        earlier = self._repeated_by(call)
        notes = [note for other in self._untold if other is not earlier and (note := self._note(call, other))]
        if call.is_edit and any(other.is_landing and other.job and not other.result for other in self._untold):
            ok, text = (
                False,
                "Not done, because the draft is being landed. Call land to wait for that, then send this again.",
            )
        else:
            if earlier:
                self._untold.remove(earlier)
                call.tool, call.key, call.job = earlier.tool.model_copy(), earlier.key, earlier.job
                call.is_repeat = True
                notes += ["This call repeats one that had already gone through, so it was done once."] * call.is_edit
            self._untold.append(call)
            ok, text = self._answer(call)
        return ToolReply(ok, "\n".join([*notes, text]))

    def _answer(self, call: _Call) -> ToolReply:
        tool = call.tool

        def on_event(event: Event) -> None:
            call.activity = describe_event(event)

        try:
            job = call.job or tool.begin(self.draft, call.key)
            if isinstance(job, ToolReply):
                return job
            call.job = job
            if call.is_edit:
                call.result = self._finish_edit(call, job)
            else:
                call.next_may_start.set()
                call.result = result_or_approval(job, on_event) if tool.is_slow else job.result(self.draft.step_timeout)
        except (Fault, StillOpen) as fault:
            if tool.read_only:
                raise
            call.is_unsure = True
            return ToolReply(
                False,
                f"It is not known whether this was done: {fault}\nSend the same call again, which will not do it "
                "twice. If this comes back, tell the user.",
            )
        return tool.reply(call.result)

    def _finish_edit(self, call: _Call, job: Job) -> JobResult:
        if not call.is_abandoned:
            with suppress(StillOpen):
                return job.result(self.draft.step_timeout)
        return job.cancel()

    def _catch_up(self, call: _Call) -> None:
        """Forget the calls that no longer matter, and learn how those ended that a fault cut off."""
        for other in self._untold:
            if other.is_unsure and other.is_edit:
                # With the same key, this finds the job if there is one.
                job = other.job or other.tool.begin(self.draft, other.key)
                other.job, other.result = (None, None) if isinstance(job, ToolReply) else (job, job.cancel())
                other.is_unsure, other.is_abandoned = False, True
            elif other.is_unsure and other.job and (result := other.job.status()).final:
                other.result, other.is_unsure, other.is_abandoned = result, False, True
            if other.tool.read_only and call.is_edit:  # its answer is about to be out of date
                other.told_from = 0
                if other.is_abandoned and other.tool.is_slow:
                    other.cancel()
        self._untold = [other for other in self._untold if call.number < other.told_from and _matters(other)]

    def _repeated_by(self, call: _Call) -> _Call | None:
        for other in reversed(self._untold):
            # A host need not say that it gave up, so an edit may repeat one that still runs.
            # Two undos may well both be meant.
            may_repeat = other.is_abandoned or not call.is_edit or isinstance(call.tool, OneEdit)
            if may_repeat and call.tool.repeats(other.tool):
                return other
            if call.is_edit and other.is_edit and not (other.is_abandoned or other.is_repeat):
                break  # it may have taken an earlier edit back
        return None

    def _note(self, call: _Call, other: _Call) -> str:
        """What the reply to `call` says about another call, whose own reply the model never got."""
        if other.tool.read_only or not other.is_abandoned:
            return ""
        if not (other.result and other.result.final):
            return f"[Your earlier {other.tool.name} call is still going on. Call {other.tool.name} to wait for it.]"
        call.tells_of.append(other)
        ending = other.tool.reply(other.result).text
        return f"[Your earlier {other.tool.name} call got no answer, but it ended like this:\n{ending}]"


def _matters(call: _Call) -> bool:
    if call.is_edit:
        return bool(call.result and call.result.ok)
    return call.tool.is_slow and (call.is_unsure or call.job is not None)
