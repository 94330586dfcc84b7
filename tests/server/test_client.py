"""One suite for the client, over Redis and over HTTP."""

import asyncio
import json

import pytest

from patchkiln import (
    AsyncClient,
    BadRequest,
    Client,
    KeyReused,
    QueueFull,
    StaleDraft,
    StillOpen,
    UnknownDraft,
    UnknownJob,
    UnknownRepository,
    WrongState,
)
from patchkiln.queue.store import key
from tests.cluster import create, update
from tests.scripted_vendors import generated
from tests.server.support import batch, patchkiln, reach, unique
from tests.support import git


@pytest.fixture(scope="module", params=["redis", "http"])
def address(request, service):
    """Gives a URL and a token. Each token is another sender's."""
    if request.param == "redis":
        return lambda: (service.redis_url, None)
    return lambda: (service.url, service.token(repos=None))


@pytest.fixture(scope="module")
def kiln(address):
    url, token = address()
    with Client(url, token=token) as client:
        yield client


@pytest.fixture(scope="module")
def reviewer(address):
    url, token = address()
    with Client(url, token=token) as client:
        yield client


def test_a_batch_lands_with_its_options(kiln, service):
    branch, metadata = unique(), {"ticket": [1, None, "é"]}
    calls = [update("a.txt", "two", "deux"), {"type": "write_file", "path": "b.bin", "base64": "AP8="}]
    job = kiln.submit("shop", calls, branch=branch, message="Traduire", author="Zoé <z@example.com>", metadata=metadata)
    result = job.result(60)
    assert (result.status, result.branch, result.metadata) == ("committed", branch, metadata)
    assert [output["status"] for output in result.outputs] == ["completed"] * 2
    assert git(service.repos["shop"], "log", "-1", "--format=%H %an %s", branch) == f"{result.commit} Zoé Traduire"
    assert result == kiln.job(job.id).status() == service.direct.job(job.id).status()
    assert "-two\n+deux\n" in job.diff()


def test_without_a_branch_a_job_has_its_own(kiln):
    job = kiln.submit("shop", batch())
    assert job.result(60).branch == f"patchkiln/{job.id}"


def test_each_call_is_answered_in_its_own_api(kiln):
    patch = "*** Begin Patch\n*** Add File: c.txt\n+c\n*** End Patch"
    calls = [
        {"type": "custom_tool_call", "name": "apply_patch", "call_id": "custom", "input": patch},
        {"type": "apply_patch_call", "call_id": "broken", "operation": {"type": "create_file", "path": 7}},
    ]
    result = kiln.submit("shop", calls).result(60)
    assert (result.status, result.reason) == ("rejected", "patch_failed")
    assert [call.state for call in result.calls] == ["rolled_back", "failed"]
    assert [output["type"] for output in result.outputs] == ["custom_tool_call_output", "apply_patch_call_output"]
    assert "malformed" in result.outputs[1]["output"]


def test_a_root_and_a_vendors_reply_travel_on_either_transport(kiln):
    name = f"{unique()}.txt"
    sent = generated(("write_file", {"file_path": f"/work/{name}", "content": "x"}))
    result = kiln.submit("shop", sent, root="/work", dry_run=True).result(60)
    assert (result.calls[0].paths, list(result.outputs[0]["functionResponse"])) == ([name], ["name", "response"])
    draft = kiln.resume_draft(kiln.draft("shop", root="/work").id)
    assert (draft.apply(sent).status, draft.read(f"/work/{name}"), draft.root) == ("staged", "x", "/work")


def test_a_key_names_one_job_on_either_transport(kiln, service):
    calls, name = batch(), f" {unique()} clé "
    job = kiln.submit("shop", calls, key=name)
    assert kiln.submit("shop", calls, key=name).id == service.direct.submit("shop", calls, key=name).id == job.id
    assert kiln.submit("shop", calls).id != kiln.submit("shop", calls).id
    with pytest.raises(KeyReused, match=job.id):
        kiln.submit("shop", batch(), key=name)


@pytest.mark.parametrize("name", ["0" * 24, "", "..", "a/events", "a?wait=9", "é\n"])
def test_unknown_things_raise_by_name(kiln, name):
    with pytest.raises(UnknownJob):
        kiln.job(name)
    with pytest.raises(UnknownDraft):
        kiln.resume_draft(name)


def test_bad_requests_raise_by_name(kiln):
    with pytest.raises(UnknownRepository, match="nowhere"):
        kiln.submit("nowhere", batch())
    with pytest.raises(BadRequest, match="branch"):
        kiln.submit("shop", batch(), branch="a..b")
    with pytest.raises(BadRequest):
        next(kiln.submit("shop", batch()).events(after="yesterday"))


def test_metadata_is_refused_unless_it_can_be_given_back(kiln):
    def nested(depth):
        return {"a": json.loads("[" * depth + "1" + "]" * depth)}

    assert kiln.submit("shop", batch(), metadata=nested(197)).result(60).metadata == nested(197)
    assert kiln.jobs(limit=1)[0].metadata == nested(197)
    with pytest.raises(BadRequest, match="nested"):
        kiln.submit("shop", batch(), metadata=nested(198))


def test_a_full_queue_says_when_to_come_back(kiln, service):
    terms = '{"max_queued": 0, "seen": 1e12}'
    service.store.redis.hset(key("entries"), "full", terms)
    try:
        with pytest.raises(QueueFull) as raised:
            kiln.submit("full", batch())
    finally:
        service.store.redis.hdel(key("entries"), "full")
    assert raised.value.retry_after == 5


def test_events_resume_after_any_one(kiln):
    job = kiln.submit("shop", batch())
    events = list(job.events(timeout=60))
    assert [event.data["status"] for event in events if event.type == "status"] == ["queued", "running", "committed"]
    assert list(job.events(after=events[1].id)) == events[2:]


def test_approval(kiln, reviewer, service):
    job, candidate = service.waiting_job(kiln)
    with pytest.raises(StillOpen, match="awaiting_approval"):
        job.result(0.05)
    with pytest.raises(WrongState):
        reviewer.job(job.id).approve("0" * 40)
    reviewer.job(job.id).approve(candidate, note="Fine")
    result = job.result(60)
    assert (result.commit, result.approval.approved, result.approval.note) == (candidate, True, "Fine")


def test_denial_and_cancel(kiln, reviewer, service):
    job, candidate = service.waiting_job(kiln)
    reviewer.job(job.id).deny(candidate, note="Not now")
    assert "Not now" in job.result(60).outputs[0]["output"]
    assert service.waiting_job(kiln)[0].cancel().status == "cancelled"


def test_only_an_error_is_run_again(kiln):
    job = kiln.submit("missing", batch())
    assert job.result(60).status == "error"
    assert job.retry().id == job.retry().id != job.id
    done = kiln.submit("shop", batch())
    done.result(60)
    with pytest.raises(WrongState):
        done.retry()


def test_listing_pages_newest_first(kiln):
    ids = [kiln.submit("vault", batch()).result(60).job_id for _ in range(3)][::-1]
    first = kiln.jobs("vault", limit=2)
    rest = kiln.jobs("vault", status="committed", limit=1, before=first[-1].submitted_at)
    assert [job.job_id for job in first + rest] == ids
    assert [job.job_id for job in kiln.jobs("vault", limit=2000)][:3] == ids


def test_a_draft_from_open_to_land(kiln, service):
    draft, branch = kiln.draft("shop", base="main", ttl=600), unique()
    assert draft.apply([update("a.txt", "two", "2"), create("lib/b.txt", "needle\n")]).status == "staged"
    assert draft.apply([create("oops.txt")]).ok and draft.undo().ok and draft.rebase().ok
    assert (draft.read("a.txt", 2, 2), draft.ls()) == ("2\n", "a.txt\nlib/\n")
    assert draft.grep("NEEDLE", ignore_case=True) == "lib/b.txt:1:needle\n"
    assert "+2" in draft.diff("a.txt")
    with pytest.raises(BadRequest, match="no file"):
        draft.read("oops.txt")
    assert draft.check().status == "verified"
    assert draft.exec("true").reason == "policy"
    assert kiln.resume_draft(draft.id).land(branch=branch).status == "committed"
    assert git(service.repos["shop"], "show", f"{branch}:lib/b.txt") == "needle"


def test_a_stale_draft_is_refused(kiln):
    draft = kiln.draft("shop")
    kiln.resume_draft(draft.id).apply(batch())
    with pytest.raises(StaleDraft):
        draft.apply(batch())


def test_the_async_twin(address, service):
    async def use():
        url, token = address()
        async with AsyncClient(url, token=token) as kiln:
            jobs = await asyncio.gather(*(kiln.submit("shop", batch()) for _ in range(3)))
            assert {result.status for result in await asyncio.gather(*(job.result(60) for job in jobs))} == {
                "committed"
            }
            assert [event async for event in jobs[0].events()][-1].final
            draft = await kiln.draft("shop")
            await draft.apply([create("async.txt", "hi\n")])
            assert await draft.read("async.txt") == "hi\n"
            landing = await draft.land(require_approval=True, wait=False)
            reach(landing.sync, "awaiting_approval")
            with pytest.raises(StillOpen):
                await landing.result(0.05)
            assert (await landing.cancel()).status == "cancelled"
            with pytest.raises(UnknownJob):
                await kiln.job("0" * 24)

    asyncio.run(use())


def test_the_command_line(address):
    url, token = address()
    env = {"PATCHKILN_URL": url, "PATCHKILN_TOKEN": token or ""}
    patch = "*** Begin Patch\n*** Add File: cli.txt\n+\x1b]0;title\x07\x1b[2Jtext\n*** End Patch\n"
    sent = patchkiln("submit", "shop", stdin=patch, **env)
    shown = patchkiln("status", sent.stdout.strip(), "--wait", **env)
    assert (shown.returncode, "committed" in shown.stdout) == (0, True), shown.stderr
    diff = patchkiln("status", sent.stdout.strip(), "--diff", **env).stdout
    assert "text" in diff and not {"\x1b", "\x07"} & set(diff)
