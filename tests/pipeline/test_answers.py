import asyncio
import gc

import pytest

from patchkiln import BadRequest, UnknownDraft, UnknownJob, UnknownRepository
from tests.cluster import create, update
from tests.support import commit_files, git, make_repo, until


def answer(rig, *calls, **options):
    job = rig.submit(*calls, **options)
    rig.drain()
    return job.result(0)


def test_the_commit_has_the_callers_words_and_the_jobs_id(rig):
    message = "Add x $(id)\r\n\r\nCo-authored-by: Bot <bot@example.com>\r\n"
    result = answer(rig, create("x"), branch=None, message=message, author="Bot <bot@example.com>", metadata={"n": [1]})
    assert (result.branch, result.metadata) == (f"patchkiln/{result.job_id}", {"n": [1]})
    shown = git(rig.repo, "log", "-1", "--format=%an <%ae>%n%s%n%(trailers:keyonly)", result.branch)
    assert shown.splitlines() == ["Bot <bot@example.com>", "Add x $(id)", "Co-authored-by", "Patchkiln-Job"]


def test_every_call_of_a_failed_batch_is_told_what_became_of_it(rig):
    calls = [create("x"), update("a.txt", "nine", "ten"), update("a.txt", "ten", "elf", "later"), update("z", "a", "b")]
    result = answer(rig, *calls)
    assert [call.state for call in result.calls] == ["rolled_back", "failed", "skipped", "failed"]
    assert [output["status"] for output in result.outputs] == ["failed"] * 4
    assert (result.reason, rig.checks.seen, rig.landed()) == ("patch_failed", [], [])


def test_a_dry_run_says_that_nothing_landed(rig):
    result = answer(rig, create("x"), dry_run=True)
    assert (result.status, result.commit, rig.landed()) == ("verified", None, [])
    assert "on no branch" in result.outputs[0]["output"]


@pytest.mark.parametrize(
    ("options", "reason", "cause"),
    [
        ({"branch": "release"}, "policy", "not on release"),
        ({"base": "nowhere"}, "invalid_request", "nowhere"),
        ({"base": "--all"}, "invalid_request", "--all"),
        ({"replace": True}, "policy", "never replaced"),
    ],
)
def test_what_the_worker_refuses(rig, options, reason, cause):
    result = answer(rig, create("x"), **options)
    assert (result.reason, rig.landed()) == (reason, [])
    assert cause in result.outputs[0]["output"]


def test_a_repository_with_no_checks_needs_the_operators_leave(rig):
    commit_files(rig.repo, {"patchkiln.toml": None})
    assert "has no checks" in answer(rig, create("x")).summary
    rig.configure(allow_no_checks=True)
    assert answer(rig, create("x")).status == "committed"


def test_a_new_branch_is_judged_by_the_default_branchs_policy(rig):
    lax = rig.tip()
    commit_files(rig.repo, {"patchkiln.toml": 'allowed_paths = ["src/"]\n[checks.test]\nrun = "true"\n'})
    result = answer(rig, create("src/x"), create("y"), base=lax, branch="bot/new")
    assert (result.reason, [call.state for call in result.calls]) == ("policy", ["rolled_back", "failed"])


def test_a_work_tree_is_respected(rig, tmp_path):
    work = make_repo(tmp_path / "work", {"a.txt": "one\n"}, bare=False)
    (work / "a.txt").write_text("edited\n")
    rig.configure(url=work, allow_no_checks=True)
    assert "checked out" in answer(rig, create("x")).summary
    assert "uncommitted" in answer(rig, update("a.txt", "edited", "x"), branch=None).outputs[0]["output"]


@pytest.mark.parametrize(
    "branch", ["", "-x", "a..b", "a b", "a\nb", "a.lock", "a/", ".a", "HEAD", "refs/tags/v", "é\ud800"]
)
def test_a_bad_branch_name_is_refused_at_once(rig, branch):
    with pytest.raises(BadRequest, match="branch"):
        rig.submit(create("x"), branch=branch)


@pytest.mark.parametrize(
    "options",
    [
        {"author": "nobody"},
        {"author": "A\nB <a@example.com>"},
        {"message": "a\0b"},
        {"metadata": {"big": "x" * 70_000}},
        {"metadata": {"n": float("nan")}},
        {"priority": "now"},
        {"expect": "main"},
        {"brnach": "main"},
    ],
)
def test_a_bad_option_is_refused_by_name(rig, options):
    with pytest.raises(BadRequest, match=next(iter(options))):
        rig.submit(create("x"), **options)


def test_unknown_names(rig):
    with pytest.raises(UnknownRepository):
        rig.submit(create("x"), repo="../shop")
    for name in ("missing", "\udc80"):
        with pytest.raises(UnknownJob):
            rig.client.job(name)
        with pytest.raises(UnknownDraft):
            rig.client.resume_draft(name)


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_client_keeps_no_connection_for_event_loops_that_have_closed(rig):
    job_id, before = answer(rig, create("x")).job_id, len(rig.redis.client_list())
    for _ in range(10):
        asyncio.run(rig.client.transport.wait_async(job_id, 1))
    gc.collect()
    until(lambda: len(rig.redis.client_list()) <= before + 1, timeout=5)
