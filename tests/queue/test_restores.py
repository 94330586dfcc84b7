"""Redis goes back to a real dump, or a person rewinds a branch, and no job lands a second time."""

import pytest

from patchkiln.errors import Fault
from patchkiln.git import receipts
from patchkiln.git.refs import Landed, Moved
from patchkiln.git.remote import Remote
from patchkiln.git.repository import Repository
from patchkiln.jobs.request import JobRequest
from patchkiln.queue.store import key
from patchkiln.worker.receipts import resume_landed_approvals
from tests.cluster import create
from tests.git.helpers import script
from tests.git_servers import HttpsRemote
from tests.queue.test_exactly_once import Crash, crash_at_landing
from tests.support import commit_files, git, until

# It applies again to its own result, so nothing but a record of the landing keeps it from landing twice.
ENTRY = {"type": "update_file", "path": "b.txt", "diff": "@@\n b\n+entry\n"}
ONLY_BRANCHES = "! grep -v ' refs/heads/'"


@pytest.fixture
def remote(rig, tmp_path):
    with HttpsRemote(tmp_path) as server:
        rig.configure(url=server.url("shop.git", server.PASSWORD), ca_file=server.ca_file)
        yield server


@pytest.fixture(params=["local", "remote"])
def anywhere(request, rig):
    if request.param == "remote":
        request.getfixturevalue("remote")
    land_and_pack(rig)


def land_and_pack(rig):
    """Until a repository has packed receipts, its branches are searched too, which would hide a lost receipt."""
    rig.submit(create("first"), branch="bot/first")
    rig.drain()
    pack(rig)


def pack(rig):
    with rig.pipelines["first"].repositories.open(rig.config.repo("shop")) as repository:
        repository.pack_receipts()


def receipt_refs(rig):
    return git(rig.repo, "for-each-ref", "--format=%(refname:strip=2)", "refs/patchkiln").split()


@pytest.fixture
def back_up(redis_server):
    return redis_server.back_up


def finish(rig, job, host):
    if rig.state(job) in ("running", "landing"):
        rig.run_out(job)
    rig.drain(host)
    if (approval := job.status().approval) and not job.status().final:
        job.approve(approval.candidate)
        rig.drain(host)
    return job.result(0)


@pytest.mark.parametrize("state", ["queued", "running", "awaiting_approval", "landing"])
def test_a_restored_job_reports_the_commit_that_landed(rig, anywhere, back_up, monkeypatch, state):
    job = rig.submit(ENTRY, require_approval=state == "awaiting_approval")
    if state == "landing":
        crash_at_landing(rig, monkeypatch, after=False)
    elif state == "awaiting_approval":
        rig.drain()
    elif state == "running":
        rig.claim()
    assert rig.state(job) == state
    restore = back_up()
    commit_files(rig.repo, {"before": "1"})  # so the commit that lands is not the candidate in the backup
    landed = finish(rig, job, "first")
    tip = commit_files(rig.repo, {"after": "1"})

    restore()
    assert rig.state(job) == state
    again = finish(rig, job, "second")
    assert (again.status, again.commit, again.diffstat) == ("committed", landed.commit, landed.diffstat)
    assert (again.calls[0].state, rig.tip(), rig.leftovers()) == ("applied", tip, [])


def give_up(rig, job):
    rig.claim().release(Fault("no such image", lasting=True))


# What ends a job without a worker, with the status that it gives and whether the job awaits approval.
ENDINGS = {
    "cancel": (lambda rig, job: [rig.client.transport.cancel(job.id) for _ in range(2)], "cancelled", False),
    "deadline": (lambda rig, job: rig.run_out(job), "error", False),
    "faults": (give_up, "error", False),
    "denial": (lambda rig, job: job.deny(job.status().candidate), "rejected", True),
    "no answer": (lambda rig, job: rig.run_out(job), "rejected", True),
}


@pytest.mark.parametrize("has_landed", [True, False])
@pytest.mark.parametrize("ending", ENDINGS)
def test_nothing_ends_a_restored_job_until_a_worker_has_looked(rig, back_up, ending, has_landed):
    end, status, awaits = ENDINGS[ending]
    job = rig.submit(ENTRY, require_approval=awaits)
    if awaits:
        rig.drain()
    restore = back_up()
    commit = finish(rig, job, "first").commit if has_landed else None
    tip, checked = rig.tip(), len(rig.checks.seen)

    restore()
    end(rig, job)
    assert not job.status().final
    rig.drain("second")
    result = job.result(0)
    assert (result.status, result.commit) == ("committed" if has_landed else status, commit)
    assert (rig.tip(), len(rig.checks.seen), rig.leftovers()) == (tip, checked, [])


def test_a_restart_delays_only_the_end_of_an_older_job_that_lands_and_not_for_ever(rig, back_up):
    job, dry_run = rig.submit(ENTRY), rig.submit(ENTRY, dry_run=True)
    back_up()()
    assert [one.cancel().status for one in (rig.submit(ENTRY), dry_run)] == ["cancelled"] * 2
    for _ in range(2):
        rig.run_out(job)
    assert (job.result(0).status, "may have landed" in job.result(0).summary) == ("error", True)


def test_nobody_is_asked_to_approve_a_job_that_has_landed(rig, back_up):
    landed, waiting = (rig.submit(create(name), require_approval=True) for name in "xy")
    rig.drain()
    asked, restore = waiting.status(), back_up()
    commit = finish(rig, landed, "first").commit

    restore()
    resume_landed_approvals(rig.config, rig.client.transport, rig.folder / "maintenance")
    rig.drain()
    assert (landed.result(0).commit, landed.result(0).approval, waiting.status()) == (commit, None, asked)
    assert waiting.cancel().status == "cancelled"


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("branch", ["main", None])
def test_a_key_that_redis_has_forgotten_names_the_same_job(rig, anywhere, back_up, monkeypatch, branch, is_packed):
    restore = back_up()
    landed = finish(rig, rig.submit(ENTRY, branch=branch, key="k"), "first")
    if branch is None:  # merged and removed
        git(rig.repo, "branch", "-D", landed.branch)
    if is_packed:
        monkeypatch.setattr(receipts, "PACK_AT", 1)
        pack(rig)
        assert receipt_refs(rig) == ["receipts"]
    branches = git(rig.repo, "for-each-ref", "refs/heads")

    restore()
    again = finish(rig, rig.submit(ENTRY, branch=branch, key="k"), "second")
    assert (again.job_id, again.commit, again.branch) == (landed.job_id, landed.commit, landed.branch)
    assert git(rig.repo, "for-each-ref", "refs/heads") == branches
    git(rig.repo, "fsck", "--strict")


def test_a_key_whose_result_has_expired_names_a_new_job(rig, anywhere):
    for _ in range(2):
        job = rig.submit(ENTRY, key="nightly")
        rig.redis.hset(key("job", job.id), "ttl", 1)
        assert rig.work(rig.claim()).commit == rig.tip()
        until(lambda job=job: not rig.redis.exists(key("job", job.id), *rig.redis.keys(key("key", "*"))))
    assert git(rig.repo, "show", "main:b.txt") == "b\nentry\nentry"


@pytest.mark.parametrize("is_in_backup", [True, False])
def test_a_draft_lands_once_and_goes_on_from_its_commit(rig, back_up, is_in_backup):
    land_and_pack(rig)
    draft = open_draft(rig, ENTRY)
    restore = None if is_in_backup else back_up()
    job = draft.land(branch="main", key="k", wait=False)
    restore = restore or back_up()
    landed = finish(rig, job, "first")
    tip = commit_files(rig.repo, {"b.txt": "b\nentry, reworded\n"})

    restore()
    again = finish(rig, rig.client.resume_draft(draft.id).land(branch="main", key="k", wait=False), "second")
    assert (again.commit, again.head, rig.tip()) == (landed.commit, landed.commit, tip)


def test_a_repeated_landing_keeps_the_edits_that_a_draft_has_gained(rig, back_up):
    draft = open_draft(rig, ENTRY)
    restore = back_up()
    landed = finish(rig, draft.land(branch="main", key="k", wait=False), "first")

    restore()
    draft = rig.client.resume_draft(draft.id)
    edited = finish(rig, draft.apply([create("more")], wait=False), "first")
    again = finish(rig, draft.land(branch="main", key="k", wait=False), "first")
    assert (again.commit, again.head) == (landed.commit, edited.head)


def open_draft(rig, call):
    opened = rig.client.transport.submit(JobRequest.of(repo="shop", step={"action": "open"}))
    rig.drain()
    draft = rig.client.resume_draft(opened)
    finish(rig, draft.apply([call], wait=False), "first")
    return draft


def test_published_work_that_a_person_removed_stays_removed(rig, anywhere, back_up):
    red = rig.submit(create("bad"))
    rig.drain()
    job = red.publish(wait=False)
    restore = back_up()
    published = finish(rig, job, "first")
    git(rig.repo, "branch", "-D", published.branch)

    restore()
    assert finish(rig, job, "second").commit == published.commit
    assert git(rig.repo, "for-each-ref", "refs/heads/patchkiln") == ""


def freeze_before_the_push(rig, monkeypatch):
    """Gives a function that lets that attempt's push go on."""
    pushes, real = [], Repository.land

    def freeze(*args, **kwargs):
        pushes.append(lambda: real(*args, **kwargs))
        raise Crash

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Repository, "land", freeze)
        rig.run(rig.claim())
    return pushes[0]


def rewind(rig, commit):
    git(rig.repo, "update-ref", "refs/heads/main", commit)
    git(rig.repo, "reflog", "expire", "--expire=all", "--all")


def test_a_forgotten_attempt_that_lands_late_wins(rig, anywhere, back_up, monkeypatch):
    job, start = rig.submit(ENTRY), rig.tip()
    restore = back_up()
    push = freeze_before_the_push(rig, monkeypatch)
    restore()
    rig.checks.during = [lambda: (push(), rewind(rig, start))]
    assert (finish(rig, job, "second").status, rig.tip()) == ("committed", start)


def test_a_frozen_worker_that_wakes_up_undoes_no_rewind(rig, anywhere, monkeypatch):
    monkeypatch.setattr(receipts, "PACK_AT", 1)
    job, start = rig.submit(ENTRY), rig.tip()
    push = freeze_before_the_push(rig, monkeypatch)
    assert finish(rig, job, "second").commit == rig.tip()
    rewind(rig, start)
    pack(rig)
    assert (push(), rig.tip()) == (Moved(start), start)


@pytest.mark.parametrize("then_pushes", [False, True])
@pytest.mark.parametrize("server", ["plain", "not atomic", "only branches"])
def test_a_rewind_of_a_remote_stands(rig, remote, monkeypatch, server, then_pushes):
    limit(rig, server)
    job, tip = rig.submit(ENTRY), rig.tip()
    crash_at_landing(rig, monkeypatch, after=True)
    commit = rig.tip()
    git(rig.repo, "update-ref", "refs/heads/main", tip)
    if then_pushes:
        tip = commit_files(rig.repo, {"theirs": "t\n"})

    result = finish(rig, job, "second")
    assert (rig.tip(), commit[:12] in result.summary, "dropped" in result.summary) == (tip, True, True)
    assert (result.status, result.commit) == (
        ("rejected", None) if server == "only branches" else ("committed", commit)
    )


def limit(rig, server):
    if server == "not atomic":
        git(rig.repo, "config", "receive.advertiseAtomic", "false")
    elif server == "only branches":
        script(rig.repo / "hooks/pre-receive", ONLY_BRANCHES)
    elif server == "hidden":
        git(rig.repo, "config", "receive.hideRefs", "refs/patchkiln")


@pytest.mark.parametrize("server", ["not atomic", "only branches", "hidden"])
def test_a_server_that_refuses_receipts_is_searched_instead(rig, remote, back_up, monkeypatch, server):
    limit(rig, server)
    restore = back_up()
    job = rig.submit(ENTRY, key="k")
    crash_at_landing(rig, monkeypatch, after=False)  # the server has not seen the commit, so it is pushed
    landed = finish(rig, job, "first")
    pushes = []
    remote.on_request = lambda path: path.endswith("/git-receive-pack") and pushes.append(path)
    assert finish(rig, rig.submit(create("later")), "first").status == "committed"
    assert len(pushes) == (2 if server == "not atomic" else 1)
    tip = commit_files(rig.repo, {"dated long ago": "1"})

    restore()
    assert (finish(rig, rig.submit(ENTRY, key="k"), "second").commit, rig.tip()) == (landed.commit, tip)


def test_a_protected_branch_leaves_no_receipt_and_stops_no_later_one(rig, remote):
    script(rig.repo / "hooks/update", '[ "$1" != refs/heads/main ] || { echo main is protected >&2; exit 1; }')
    refused = finish(rig, rig.submit(ENTRY), "first")
    assert (refused.reason, "main is protected" in refused.summary, receipt_refs(rig)) == ("push_refused", True, [])
    pushed = []
    remote.before_reply = lambda path: path.endswith("/git-receive-pack") and pushed.append(receipt_refs(rig))
    landed = finish(rig, rig.submit(ENTRY, branch="bot/x"), "first")
    assert pushed == [[f"receipt/{landed.job_id}"]]


def test_a_receipt_that_is_packed_while_it_is_fetched_is_found(rig, remote, back_up, monkeypatch):
    land_and_pack(rig)
    monkeypatch.setattr(receipts, "PACK_AT", 1)
    finish(rig, rig.submit(create("x"), dry_run=True), "second")
    job = rig.submit(ENTRY)
    restore = back_up()
    landed = finish(rig, job, "first")

    def pack_after_the_listing(path):
        if path.endswith("/git-upload-pack"):
            remote.before_reply = lambda path: None
            pack(rig)

    restore()
    remote.before_reply = pack_after_the_listing
    assert finish(rig, job, "second").commit == landed.commit == rig.tip()


def test_receipts_are_packed_in_batches_and_keep_no_dropped_commit(rig, anywhere, monkeypatch):
    monkeypatch.setattr(receipts, "PACK_AT", 2)
    start, counts = rig.tip(), []
    for name in "xyz":
        finish(rig, rig.submit(create(name)), "first")
        pack(rig)
        counts.append(len(receipt_refs(rig)))
    assert counts == [2, 1, 2]
    assert len(git(rig.repo, "ls-tree", "-r", receipts.PACKED).splitlines()) == 3
    assert git(rig.repo, "for-each-ref", f"--contains={start}", "refs/patchkiln") == ""


@pytest.mark.parametrize("backup", ["before it was sent", "queued", "awaiting_approval"])
def test_a_server_that_has_stopped_taking_receipts_is_searched_after_a_restore(rig, remote, back_up, backup):
    land_and_pack(rig)
    limit(rig, "only branches")
    asks, is_forgotten = backup == "awaiting_approval", backup == "before it was sent"
    restore = back_up() if is_forgotten else None
    job = rig.submit(ENTRY, key="k" if is_forgotten else None, require_approval=asks)
    if asks:
        rig.drain()
    restore = restore or back_up()
    landed = finish(rig, job, "first")

    restore()
    if is_forgotten:
        job = rig.submit(ENTRY, key="k")
    resume_landed_approvals(rig.config, rig.client.transport, rig.folder / "maintenance")
    rig.drain("second")
    assert job.status().commit == landed.commit == rig.tip()


@pytest.mark.parametrize("is_restored", [False, True])
def test_a_rewind_stands_if_the_worker_died_between_two_pushes(rig, remote, back_up, monkeypatch, is_restored):
    limit(rig, "not atomic")
    land_and_pack(rig)
    job, start, real = rig.submit(ENTRY), rig.tip(), Remote._move

    def move_and_die(*args):
        assert real(*args) == Landed()
        raise Crash

    if is_restored:
        crash_at_landing(rig, monkeypatch, after=False)
        restore = back_up()
        rig.run_out(job)
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Remote, "_move", move_and_die)
        rig.run(rig.claim())
    rewind(rig, start)
    if is_restored:
        restore()
    assert (finish(rig, job, "second").reason, rig.tip()) == ("conflict", start)


def test_a_commit_that_an_atomic_push_left_on_the_server_is_pushed_again(rig, remote, monkeypatch):
    land_and_pack(rig)
    job, start = rig.submit(ENTRY), rig.tip()
    crash_at_landing(rig, monkeypatch, after=True)
    rewind(rig, start)
    git(rig.repo, "update-ref", "-d", receipts.LOOSE + job.id)  # as if the server had stored only the objects
    assert finish(rig, job, "second").commit == rig.tip() != start


@pytest.mark.parametrize("is_retried", [False, True])
def test_a_git_that_was_killed_between_the_two_refs_lands_once(rig, back_up, monkeypatch, is_retried):
    land_and_pack(rig)
    job, tip = rig.submit(ENTRY), rig.tip()
    restore = back_up()
    crash_at_landing(rig, monkeypatch, after=True)
    git(rig.repo, "update-ref", "-d", receipts.LOOSE + job.id)
    commit = rig.tip()
    if is_retried:  # that writes the receipt, so even a rewind stands
        finish(rig, job, "first")
        rewind(rig, tip)
    else:
        tip = commit_files(rig.repo, {"after": "1"})

    restore()
    assert (finish(rig, job, "second").commit, rig.tip()) == (commit, tip)


def test_a_longer_result_ttl_revives_no_expired_key(rig, anywhere):
    job = rig.submit(ENTRY, key="nightly")
    rig.redis.hset(key("job", job.id), "ttl", 1)
    rig.drain()
    until(lambda: not rig.redis.exists(key("job", job.id), *rig.redis.keys(key("key", "*"))))
    finish(rig, rig.submit(ENTRY, key="nightly"), "first")
    assert git(rig.repo, "show", "main:b.txt") == "b\nentry\nentry"


def test_an_ordinary_job_searches_no_branch(rig, anywhere, monkeypatch):
    monkeypatch.delattr(receipts.Receipts, "find_on_branch")
    assert finish(rig, rig.submit(ENTRY), "first").status == "committed"
    rig.redis.hset(key("server"), "time", 1)  # Redis started long ago
    assert finish(rig, rig.submit(ENTRY, key="k"), "first").status == "committed"


def test_a_search_of_a_branch_reads_only_what_is_new_and_forgets_what_was_dropped(rig, monkeypatch):
    jobs = [finish(rig, rig.submit(create(f"file-{number}")), "first") for number in range(4)]
    with rig.pipelines["first"].repositories.open(rig.config.repo("shop")) as repository:
        search, read, commits = receipts.Receipts(repository.objects, None), repository.objects.read, set()
        monkeypatch.setattr(repository.objects, "read", lambda kind, oid: commits.add(oid) or read(kind, oid))

        def found(job, at):
            receipt = search.find_on_branch(job.job_id, 0, "main", at.commit)
            return receipt and receipt.commit

        assert (found(jobs[0], at=jobs[2]), found(jobs[3], at=jobs[2])) == (jobs[0].commit, None)
        commits.clear()
        assert [found(job, at=jobs[3]) for job in jobs] == [job.commit for job in jobs]
        assert commits == {jobs[3].commit}
        assert [found(job, at=jobs[1]) for job in jobs] == [jobs[0].commit, jobs[1].commit, None, None]
