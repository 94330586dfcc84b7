"""A time-out never lies. The queue is real, and the test decides when each job runs."""

import asyncio
import threading

import mcp
import pytest
from agents.editor import ApplyPatchOperation

from patchkiln import Fault
from patchkiln.adapters.agents import DraftEditor
from patchkiln.adapters.mcp import make_server
from patchkiln.queue.store import key
from tests.rig import rig
from tests.support import git, until

__all__ = ["rig"]

ADD = {"file_path": "b.txt", "old_string": "b\n", "new_string": "b\nmore\n"}


@pytest.fixture(autouse=True)
def lanes(rig, monkeypatch):
    """Each lane is served unless its lock is held."""
    monkeypatch.setattr("patchkiln.adapters.runner.PROGRESS_EVERY", 0.02)
    done, locks = threading.Event(), {"short": threading.Lock(), "checks": threading.Lock()}

    def serve(lane):
        while not done.is_set():
            rig.redis.brpop([key("wake", lane, "shop")], 0.05)
            with locks[lane]:
                while lease := rig.claim(lane):
                    rig.work(lease, lane)

    threads = [threading.Thread(target=serve, args=(lane,)) for lane in locks]
    for thread in threads:
        thread.start()
    yield locks
    done.set()
    for thread in threads:
        thread.join()


@pytest.fixture
def draft(rig, lanes):
    return rig.client.draft("shop")


def add(editor, call_id):
    return editor.update_file(ApplyPatchOperation("update_file", "b.txt", "@@\n b\n+more\n", call_id=call_id))


async def call(session, name, **arguments):
    result = await session.call_tool(name, arguments)
    return not result.is_error, result.content[0].text


async def give_up(session, name, **arguments):
    """Stop waiting at the first report of progress, as a client does at its time-out."""
    progressed = asyncio.Event()

    async def on_progress(*_):
        progressed.set()

    waiting = asyncio.create_task(session.call_tool(name, arguments, progress_callback=on_progress))
    await progressed.wait()
    waiting.cancel()
    await asyncio.wait([waiting])


def test_an_edit_that_is_reported_as_failed_is_never_made(draft, lanes):
    editor = DraftEditor(draft)
    with lanes["short"]:
        draft.step_timeout = 0.05
        assert asyncio.run(add(editor, "first")).status == "failed"
    draft.step_timeout = 60
    assert draft.read("b.txt") == "b\n"
    assert [asyncio.run(add(editor, "second")).status for _ in range(2)] == ["completed"] * 2
    assert draft.read("b.txt") == "b\nmore\n"


@pytest.mark.parametrize("reaches_the_queue", [True, False])
def test_an_edit_whose_fate_is_unknown_says_so_and_is_made_once(rig, draft, monkeypatch, reaches_the_queue):
    editor, submit = DraftEditor(draft), rig.client.transport.submit

    def lose_the_reply(request):
        if reaches_the_queue:
            rig.client.job(submit(request)).result(30)
        raise Fault("no answer")

    with monkeypatch.context() as patched:
        patched.setattr(rig.client.transport, "submit", lose_the_reply)
        assert "not known whether" in asyncio.run(add(editor, "first")).output
    assert asyncio.run(add(editor, "second")).status == "completed"
    assert draft.read("b.txt") == "b\nmore\n"


def test_an_edit_that_the_client_gave_up_on_is_cancelled(rig, draft, lanes):
    async def run():
        async with mcp.Client(make_server(rig.client, draft.id, "main")) as session:
            with lanes["short"]:
                await give_up(session, "replace", **ADD)
                await asyncio.to_thread(until, lambda: rig.client.jobs(status="cancelled"))
            assert await call(session, "read", path="b.txt") == (True, "1\tb\n")

    asyncio.run(run())


def test_an_edit_that_is_sent_again_while_it_runs_is_made_once(rig, draft, lanes):
    async def run():
        async with mcp.Client(make_server(rig.client, draft.id, "main")) as session:
            with lanes["short"]:
                first = asyncio.create_task(call(session, "replace", **ADD))
                waits = asyncio.Event()

                async def on_progress(*_):
                    waits.set()

                second = asyncio.create_task(session.call_tool("replace", ADD, progress_callback=on_progress))
                await waits.wait()
            assert (await first)[0] and "it was done once" in (await second).content[0].text

    asyncio.run(run())
    assert draft.read("b.txt") == "b\nmore\n"


def test_an_edit_that_follows_its_own_undo_is_no_repeat(rig, draft):
    async def run():
        async with mcp.Client(make_server(rig.client, draft.id, "main")) as session:
            await asyncio.gather(
                call(session, "replace", **ADD), call(session, "undo"), call(session, "replace", **ADD)
            )

    asyncio.run(run())
    assert draft.read("b.txt") == "b\nmore\n"


@pytest.mark.parametrize("asks_with", ["land", "diff"])
def test_a_landing_outlasts_the_client_blocks_no_read_and_is_reported(rig, draft, lanes, asks_with):
    async def run():
        async with mcp.Client(make_server(rig.client, draft.id, "main")) as session:
            await call(session, "write_file", file_path="b.txt", content="new\n")
            with lanes["checks"]:
                await give_up(session, "land", message="Change b")
                ok, text = await call(session, "read", path="b.txt")
                assert (ok, "land call is still going on" in text, text.endswith("1\tnew\n")) == (True, True, True)
                ok, text = await call(session, "write_file", file_path="c.txt", content="")
                assert (ok, "being landed" in text) == (False, True)
            ok, text = await call(session, asks_with, **({"message": "Again"} if asks_with == "land" else {}))
            while "still going on" in text:
                ok, text = await call(session, asks_with)
            assert ok and f"Committed as {rig.tip()[:12]}" in text
            assert await call(session, "land", message="Again") == (
                True,
                "All of the draft is committed already: main has these very files.",
            )

    asyncio.run(run())
    assert git(rig.repo, "log", "--format=%s", "main").splitlines() == ["Change b", "Start"]


def test_a_check_that_is_sent_again_waits_for_the_same_job_unless_the_draft_has_changed(rig, draft, lanes):
    async def run():
        async with mcp.Client(make_server(rig.client, draft.id, "main")) as session:
            with lanes["checks"]:
                for _ in range(2):
                    await give_up(session, "check")
                await call(session, "ls")
                assert len(rig.client.jobs(status="queued")) == 1
                await call(session, "write_file", file_path="bad", content="")
            assert not (await call(session, "check"))[0]

    asyncio.run(run())
