import random

import pytest

from patchkiln import Fault, QueueFull
from patchkiln.pipeline.state import Released
from patchkiln.queue.store import key
from tests.cluster import create, update
from tests.support import commit_files, git


def statuses(jobs):
    return [job.result(0).reason or job.result(0).status for job in jobs]


def test_jobs_are_checked_on_those_ahead_and_land_in_order(rig):
    jobs = [rig.submit(create(f"f{n}")) for n in range(4)]
    head = rig.claim()

    def others_are_checked_and_wait():
        rig.drain("second")
        assert [rig.state(job) for job in jobs] == ["running", "parked", "parked", "parked"]
        assert (len(rig.checks.seen), rig.landed()) == (4, [])

    rig.checks.during = [others_are_checked_and_wait]
    rig.work(head)
    rig.drain("third")
    assert rig.landed() == [job.id for job in jobs]
    assert rig.checks.seen == [job.result(0).commit for job in jobs]
    assert not rig.leftovers()


def test_nobody_is_blamed_for_a_job_ahead(rig):
    jobs = [rig.submit(create(name)) for name in ("bad", "x", "y")]
    rig.checks.during = [rig.drain]
    rig.drain()
    assert statuses(jobs) == ["checks_failed", "committed", "committed"]
    assert rig.files() == {"x", "y"}


def test_a_conflict_with_a_job_that_then_fails_is_none(rig):
    jobs = [rig.submit(update("a.txt", "one", "uno"), create("bad")), rig.submit(update("a.txt", "one", "eins"))]
    rig.checks.during = [rig.drain]
    rig.drain()
    assert statuses(jobs) == ["checks_failed", "committed"]


def test_those_behind_a_failure_are_checked_without_it_while_the_head_still_runs(rig):
    jobs = [rig.submit(create(name)) for name in ("left", "right", "x")]
    rig.checks.during = [rig.drain]
    rig.drain()
    assert statuses(jobs) == ["committed", "checks_failed", "committed"]
    assert len(rig.checks.seen) == 3


def test_another_branch_does_not_wait(rig):
    rig.submit(create("x"))
    rig.claim()
    other = rig.submit(create("x"), branch="bot/x")
    rig.drain()
    assert other.result(0).status == "committed"


@pytest.mark.parametrize("seed", range(8))
def test_any_interleaving_lands_just_the_good_jobs_each_as_it_was_checked(rig, seed):
    chance = random.Random(seed)
    names = ["left", "right", "bad", *(f"f{n}" for n in range(7))]
    chance.shuffle(names)
    jobs = {name: rig.submit(create(name)) for name in names}
    held, cancelled = [], chance.choice([name for name in names if name.startswith("f")])

    def act():
        roll = chance.random()
        if roll < 0.4 and (lease := rig.claim()):
            held.append(lease)
        elif roll < 0.45:
            rig.client.transport.cancel(jobs[cancelled].id)
        elif roll < 0.5:
            commit_files(rig.repo, {"theirs": str(chance.random())})
        elif held:
            rig.checks.during = [lambda: [act() for _ in range(3)]]
            rig.work(held.pop(chance.randrange(len(held))), chance.choice("ab"))

    for _ in range(2000):
        act()
        if not held and not rig.leftovers():
            break
    results = {name: job.result(0) for name, job in jobs.items()}
    committed = [name for name in names if results[name].status == "committed"]
    assert set(names) - set(committed) - {cancelled} == {"bad", max("left", "right", key=names.index)}
    assert rig.landed() == [jobs[name].id for name in committed]
    assert all(results[name].commit in rig.checks.seen for name in committed)


def test_a_moved_branch_is_merged_and_checked_again(rig):
    job = rig.submit(update("a.txt", "one", "uno"))
    rig.checks.during = [lambda: commit_files(rig.repo, {"a.txt": "one\ntwo\nthree\nfour\nFIVE\n"})]
    rig.drain()
    assert git(rig.repo, "show", "main:a.txt") == "uno\ntwo\nthree\nfour\nFIVE"
    assert rig.checks.seen[1:] == [job.result(0).commit]


def test_a_conflict_shows_the_current_lines_and_blames_its_call(rig):
    job = rig.submit(create("x"), update("a.txt", "one", "uno"), base=rig.tip())
    theirs = commit_files(rig.repo, {"a.txt": "eins\ntwo\nthree\nfour\nfive\n"})
    rig.drain()
    result = job.result(0)
    assert (result.reason, rig.tip()) == ("conflict", theirs)
    assert "eins" in result.outputs[0]["output"]
    assert [call.state for call in result.calls] == ["rolled_back", "failed"]


def test_a_rewind_is_not_undone(rig):
    start = rig.tip()
    commit_files(rig.repo, {"regret": "r\n"})
    rig.submit(create("x"))
    rig.checks.during = [lambda: git(rig.repo, "update-ref", "refs/heads/main", start)]
    rig.drain()
    assert (rig.files(), rig.tip("main^")) == ({"x"}, start)


def test_expect_asks_for_no_merging(rig):
    jobs = [rig.submit(create(name), expect=rig.tip()) for name in "xy"]
    rig.checks.during = [rig.drain]
    rig.drain()
    assert statuses(jobs) == ["committed", "conflict"]


def test_a_change_that_is_already_there_is_unchanged(rig):
    jobs = [rig.submit(update("a.txt", "one", "uno"), base=rig.tip()) for _ in range(2)]
    rig.drain()
    assert statuses(jobs) == ["committed", "unchanged"]
    assert jobs[1].result(0).outputs[0]["status"] == "completed"


def test_a_bot_replaces_only_its_own_commits(rig):
    def bump(version):
        job = rig.submit(create("version", version), branch="bot/bump", replace=True)
        rig.drain()
        return statuses([job])[0]

    assert bump("1") == "committed"
    moved = commit_files(rig.repo, {"theirs": "t\n"})
    assert (bump("2"), rig.tip("bot/bump^")) == ("committed", moved)
    assert bump("2") == "unchanged"
    by_hand = commit_files(rig.repo, {"mend": "m\n"}, branch="bot/bump")
    assert (bump("3"), rig.tip("bot/bump")) == ("conflict", by_hand)


@pytest.mark.parametrize("ending", ["cancelled", "conflict"])
def test_a_result_holds_nothing_of_a_job_ahead_that_did_not_land(rig, ending):
    start = rig.tip()
    _, job = rig.submit(create("bad")), rig.submit(update("a.txt", "one", "uno"))
    disturb = job.cancel if ending == "cancelled" else lambda: commit_files(rig.repo, {"a.txt": "eins\n"})
    rig.checks.during = [lambda: (rig.drain(), disturb())]
    rig.drain()
    with rig.pipelines["first"].repositories.open(rig.config.repo("shop")) as repository:
        assert repository.parent(job.result(0).candidate) == start
    assert (statuses([job]), job.result(0).checks) == ([ending], [])


def test_a_fault_that_a_job_ahead_may_have_caused_ends_no_other(rig):
    def too_big():
        raise Fault("the repository does not fit within limits.disk", lasting=True)

    jobs = [rig.submit(create("bad")), rig.submit(create("x"))]
    rig.checks.during = [rig.drain, too_big]
    rig.drain()
    assert statuses(jobs) == ["checks_failed", "committed"]


def test_a_line_behind_a_dead_worker_ends_with_no_worker_alive(rig):
    head, job = rig.submit(create("x")), rig.submit(create("y"))
    rig.claim()
    with pytest.raises(Released):
        rig.run(rig.claim())
    for overdue in (head, head, job):
        assert rig.redis.zadd(key("timers"), {overdue.id: 0}, xx=True, ch=True)
        job.status()
    assert (statuses([head, job]), rig.leftovers()) == (["error", "error"], [])


def test_jobs_that_wait_in_line_count_towards_a_full_queue(rig):
    rig.configure(max_queued=3)
    rig.submit(create("x"))
    rig.claim()
    for name in "yz":
        rig.submit(create(name))
        rig.drain()
    with pytest.raises(QueueFull):
        rig.submit(create("more"))


def test_a_commit_is_never_older_than_its_parent(rig):
    job = rig.submit(create("x"))
    rig.redis.hset(key("job", job.id), "submitted", 1_600_000_000_000_000)
    rig.drain()
    assert git(rig.repo, "log", "-1", "--format=%at %ct", "main") == "1600000000 1700000000"


def test_a_replacement_that_changes_nothing_names_a_tree_that_has_its_files(rig):
    def write(text):
        call = {"type": "write_file", "path": "b.txt", "content": text}
        job = rig.submit(call, branch="bot/bump", base="main", replace=True)
        rig.drain()
        return job.result(0)

    write("new\n")
    assert write("b\n").candidate == rig.tip()
