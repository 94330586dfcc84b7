import hashlib
import threading

import pytest

from patchkiln import BadRequest, Fault, StaleDraft, UnknownDraft
from patchkiln.jobs.request import JobRequest
from patchkiln.queue.store import key
from tests.cluster import create, update
from tests.support import commit_files, git


@pytest.fixture(autouse=True)
def serving(rig):
    """Answer each step on the next of two hosts. Hold the lock that this gives to pause that."""
    done, pause = threading.Event(), threading.Lock()

    def serve():
        turn = 0
        while not done.is_set():
            if rig.redis.brpop([key("wake", lane, "shop") for lane in ("short", "checks")], 0.05):
                with pause:
                    rig.drain(f"host{turn % 2}")
                turn += 1

    thread = threading.Thread(target=serve)
    thread.start()
    yield pause
    done.set()
    thread.join()


def test_several_turns_land_as_one_commit(rig):
    draft, start = rig.client.draft("shop"), rig.tip()
    assert draft.apply([create("bad")]).status == "staged"
    assert draft.apply([create("x"), update("a.txt", "nine", "ten")]).reason == "patch_failed"
    assert rig.checks.seen == []
    assert draft.check().reason == "checks_failed"
    draft.undo()
    draft.apply([create("src/x.py", "x = 1\ny = 2\nz = 3")])
    draft.apply([update("a.txt", "one", "uno")])
    assert (draft.check().status, rig.tip()) == ("verified", start)

    result = rig.client.resume_draft(draft.id).land(branch="main", message="Two turns")
    assert (rig.landed(), rig.tip("main^"), rig.files()) == ([result.job_id], start, {"src/x.py"})


def test_a_draft_goes_on_after_landing(rig):
    draft = rig.client.draft("shop")
    for old, new in [("one", "uno"), ("uno", "eins")]:
        draft.apply([update("a.txt", old, new)])
        assert draft.land(branch="bot/x").status == "committed"
    assert draft.land(branch="bot/x").status == "unchanged"
    assert git(rig.repo, "show", "bot/x:a.txt").startswith("eins\n")


def test_views(rig):
    commit_files(rig.repo, {"big": "0123456789\n" * 30_000, "pic": b"\0", "link": (0o120000, "a.txt")})
    draft = rig.client.draft("shop", base="main")
    draft.apply([create("src/x.py", "x = 1\ny = 2\nz = 3")])
    assert draft.read("./src/x.py") == "x = 1\ny = 2\nz = 3\n"
    assert (draft.read("src/x.py", 2, 2), draft.read("src/x.py", 3, 99)) == ("y = 2\n", "z = 3\n")
    assert ("src/" in draft.ls().split(), draft.ls("src/")) == (True, "src/x.py\n")
    assert "src/x.py" in draft.ls(recursive=True).split()
    assert draft.grep("^y =").strip() == "src/x.py:2:y = 2"
    assert "+y = 2" in draft.diff()
    causes = {
        "big": "lines 1 to 23831",
        "pic": "binary",
        "link": "a.txt",
        "src": "folder",
        "no": "no file",
        "../x": r"\.\.",
    }
    for path, cause in causes.items():
        with pytest.raises(BadRequest, match=cause):
            draft.read(path)


def test_a_repeated_key_gives_the_first_result_and_applies_nothing(rig):
    draft = rig.client.draft("shop")
    first = draft.apply([create("x")], key="turn-1")
    draft.apply([create("y")], key="turn-2")
    resumed = rig.client.resume_draft(draft.id)
    assert resumed.apply([create("x")], key="turn-1") == first
    assert resumed.apply([create("z")], key="turn-3").status == "staged"


def test_a_stale_writer_is_refused(rig, serving):
    draft = rig.client.draft("shop")
    rival, late = rig.client.resume_draft(draft.id), rig.client.resume_draft(draft.id)
    with serving:
        jobs = [draft.apply([create("x")], wait=False), rival.apply([create("y")], wait=False)]
    assert [job.result(30).reason for job in jobs] == [None, "conflict"]
    with pytest.raises(StaleDraft):
        late.apply([create("z")])
    assert draft.apply([create("y")]).status == "staged"


def test_rebase(rig):
    draft = rig.client.draft("shop", base="main")
    draft.apply([update("a.txt", "one", "uno")])
    commit_files(rig.repo, {"b.txt": "new\n"})
    assert (draft.rebase().status, draft.read("b.txt"), draft.read("a.txt", 1, 1)) == ("staged", "new\n", "uno\n")
    commit_files(rig.repo, {"a.txt": "eins\n"})
    assert (draft.rebase().reason, draft.read("a.txt", 1, 1)) == ("conflict", "uno\n")


def test_a_rejected_candidate_starts_a_draft(rig):
    job = rig.submit(create("x"), create("bad"))
    rejected = job.result(30)
    assert "+++ b/bad" in job.diff()
    draft = rig.client.draft("shop", base=rejected.candidate)
    rig.redis.delete(key("candidate", "shop", rejected.candidate))
    draft.apply([{"type": "delete_file", "path": "bad"}])
    assert (draft.land(branch="main").status, rig.files()) == ("committed", {"x"})


def test_a_draft_expires_and_its_candidates_outlive_it(rig):
    draft = rig.client.draft("shop", ttl=5000)
    draft.apply([create("x")])
    assert 0 < rig.redis.ttl(key("draft", draft.id)) <= 5000 < rig.redis.ttl(key("candidate", "shop", draft.head))
    rig.redis.expire(key("draft", draft.id), 0)
    with pytest.raises(UnknownDraft):
        draft.read("x")


def test_exec_needs_the_operators_leave(rig):
    assert rig.client.draft("shop").exec("true").reason == "policy"


def test_a_steps_diff_is_what_that_step_changed(rig):
    def changed(result):
        return [line for line in rig.client.job(result.job_id).diff().splitlines() if line in ("+x", "-x", "+theirs")]

    commit_files(rig.repo, {"b.txt": "theirs\n"})
    draft = rig.client.draft("shop")
    assert rig.client.job(draft.id).diff() == ""
    steps = [draft.apply([create("x", "x")]), draft.undo(), draft.check(), draft.land(branch="main")]
    assert [changed(step) for step in steps] == [["+x"], ["-x"], [], []]


def test_a_draft_follows_a_branch_whose_name_begins_its_tips_id(rig):
    name = rig.tip()[:2]
    git(rig.repo, "branch", name, "main")
    draft = rig.client.draft("shop", base=name)
    commit_files(rig.repo, {"b.txt": "new\n"}, branch=name)
    assert (draft.rebase().status, draft.read("b.txt")) == ("staged", "new\n")


@pytest.mark.parametrize("moved", [False, True])
def test_a_retried_land_lands_the_head_that_it_was_asked_to_or_nothing(rig, serving, moved):
    draft = rig.client.draft("shop")
    draft.apply([create("x")])
    with serving:
        request = JobRequest.of(repo="shop", draft=draft.id, step={"action": "land"}, branch="main")
        job = rig.client.job(rig.client.transport.submit(request))
        rig.claim().release(Fault("no such image", lasting=True))
    if moved:
        draft.apply([create("y")])
        with pytest.raises(StaleDraft):
            job.retry()
    else:
        assert (job.retry().result(30).status, rig.files()) == ("committed", {"x"})


def test_a_long_draft_stores_its_edits_and_a_new_host_rebuilds_it(rig, serving):
    lines = [hashlib.sha256(bytes([high, low])).hexdigest() for high in range(8) for low in range(250)]
    commit_files(rig.repo, {"big.txt": "".join(f"{line}\n" for line in lines)})
    draft, reads = rig.client.draft("shop"), []
    for line in lines[:30]:
        rig.redis.config_resetstat()
        draft.apply([update("big.txt", line, "edited")])
        reads.append(rig.redis.info("commandstats")["cmdstat_get"]["calls"])
    assert max(reads[20:]) <= max(reads[:10]) + 2  # a turn does not read the earlier ones again
    assert sum(map(rig.redis.strlen, rig.redis.keys(key("candidate", "*")))) < 30 * 1000

    with serving:
        diff = draft.start_step({"action": "diff"})
        rig.drain("new host")
    assert diff.result(0).text.count("+edited") == 30
