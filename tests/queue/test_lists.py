import itertools
import random
import time
from datetime import UTC, date, datetime

import pytest

from patchkiln import BadRequest, UnknownDraft, UnknownJob
from patchkiln.intake import read_batch
from patchkiln.jobs.query import JobQuery, seconds
from patchkiln.jobs.request import JobRequest
from patchkiln.queue import registry, transport
from patchkiln.queue.store import key
from tests.cluster import create, update
from tests.support import git

LIST_KEYS = ("list:*", "listings", "unlist", "ids", "repos")


def step(rig, draft, action, calls=None, **options):
    """Send one step, opening the draft if there is none."""
    fields = {"repo": "shop", "draft": draft, "step": {"action": action}, "calls": calls and read_batch(calls)}
    job = rig.client.job(rig.client.transport.submit(JobRequest.of(**fields, **options)))
    rig.drain()
    return job.id


def ids(rig, *args, **filters):
    return [job.job_id for job in rig.client.jobs(*args, **filters)]


def test_every_mix_of_filters_and_pages_agrees_with_a_plain_search(rig):
    choose = random.Random(1).choice
    drafts = [step(rig, None, "open") for _ in range(2)]
    for number in range(24):
        calls, branch = [create(f"{number}.txt")], choose(["main", "bot/a", None])
        match choose(["batch", "bad", "cancel", "apply", "apply", "land"]):
            case "apply":
                step(rig, choose(drafts), "apply", calls)
            case "land":
                step(rig, choose(drafts), "land", branch=branch)
            case kind:
                job = rig.submit(
                    *[create("bad")] if kind == "bad" else calls, repo=choose(["shop", "other"]), branch=branch
                )
                job.cancel() if kind == "cancel" else rig.drain()
    rig.submit(create("waits"))
    every = rig.client.jobs(limit=100)
    assert len(every) == 27
    early, late = every[-6].submitted_at, every[6].submitted_at

    for repo, branch, status, (since, until), fold in itertools.product(
        [None, "shop"], [None, "main"], [None, "committed", "staged", "queued"], [(None, None), (early, late)], [0, 1]
    ):
        rows = {}
        for job in every:
            in_time = since is None or since <= job.submitted_at < until
            if repo in (None, job.repo) and branch in (None, job.branch) and status in (None, job.status) and in_time:
                rows.setdefault((fold and job.draft) or job.job_id, []).append(job.job_id)
        found, filters = [], {"branch": branch, "status": status, "since": since, "until": until, "fold": fold}
        while page := rig.client.jobs(repo, **filters, limit=4, before=found[-1].submitted_at if found else None):
            found += page
        assert [(job.job_id, job.steps) for job in found] == [(steps[0], len(steps)) for steps in rows.values()]

    assert ids(rig, draft=drafts[0][:8]) == [job.job_id for job in every if job.draft == drafts[0]]
    own = next(job for job in every if (job.branch or "").startswith("patchkiln/"))
    assert ids(rig, branch=f"refs/heads/{own.branch}") == [own.job_id]
    visible = rig.client.transport.jobs(JobQuery(), "other".__eq__)
    assert visible == [job for job in every if job.repo == "other"] != []
    assert rig.client.transport.jobs(JobQuery(draft=drafts[0]), "other".__eq__) == []


def test_a_filter_reads_no_job_that_it_does_not_show(rig):
    wanted = rig.submit(create("x"), branch="bot/rare")
    others = [rig.submit(create("x"), repo="other") for _ in range(90)]
    wanted.cancel()
    for filters in ({"repo": "shop"}, {"branch": "bot/rare"}, {"status": "cancelled"}):
        rig.redis.config_resetstat()
        assert ids(rig, **filters) == [wanted.id]
        assert rig.redis.info("commandstats")["cmdstat_hmget"]["calls"] == 1
    assert ids(rig, "other", limit=100) == [job.id for job in reversed(others)]


def test_a_row_has_the_message_of_its_commit(rig):
    rig.submit(create("x"), message="\n Add x \r\n\r\nWhy.")
    assert rig.client.jobs()[0].subject == "Add x"
    rig.submit(create("z"), update("a.txt", "one", "uno"))
    rig.drain()
    step(rig, step(rig, None, "open"), "apply", [create("y")])
    landed = git(rig.repo, "log", "-2", "--format=%s", "main").split("\n")
    assert [(job.step, job.subject) for job in rig.client.jobs(fold=True)] == [
        ("apply", "Update y"),
        *((None, subject) for subject in landed),
    ]


def test_expired_jobs_leave_nothing_in_the_lists(rig):
    draft = step(rig, None, "open")
    last = step(rig, draft, "apply", [create("x")])
    batch = rig.submit(create("y"), branch=None)
    rig.drain()

    def expire(*jobs):
        rig.redis.delete(*(key("job", job) for job in jobs))
        assert rig.redis.zadd(key("unlist"), dict.fromkeys(jobs, 0), xx=True, ch=True) == len(jobs)
        registry.reap(rig.store)

    expire(draft, batch.id)
    assert (ids(rig), rig.client.resume_draft(draft[:8]).id) == ([last], draft)
    expire(last)
    assert [name for pattern in LIST_KEYS for name in rig.redis.keys(key(pattern))] == []


def test_short_ids(rig, monkeypatch):
    given = iter(["abcdef01" + digit * 16 for digit in "12"])
    monkeypatch.setattr(transport, "job_id_for", lambda _: next(given))
    first = rig.submit(create("x"))
    assert rig.client.job("abcdef01").id == first.id
    second = rig.submit(create("x"), repo="other")
    with pytest.raises(BadRequest, match=f"ambiguous: it could be {first.id}, {second.id}"):
        rig.client.job("abcdef01")
    assert rig.client.job("abcdef012").id == second.id
    with pytest.raises(UnknownJob, match="too short"):
        rig.client.job("abcdef0")
    with pytest.raises(UnknownJob):
        rig.client.job("abcdef02")
    with pytest.raises(UnknownDraft):
        rig.client.resume_draft("abcdef011")


def test_workers_show_their_slots_and_jobs(rig):
    terms = registry.Terms(max_queued=100, patience=600_000, ttl=600_000, approval_ttl=600_000)
    name = registry.worker_name()
    registry.publish(rig.store, registry.WorkerInfo(name=name, slots=3, entries=["shop"], stopping=True), terms)
    job = rig.submit(create("x"))
    rig.claim()
    shown = {worker.name: (worker.state, worker.busy, worker.slots, worker.jobs) for worker in rig.client.workers()}
    assert shown == {name: ("draining", 1, 3, [job.id]), "rig": ("idle", 0, 1, [])}


def utc(*fields):
    return datetime(*fields, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("given", "since", "until"),
    [
        ("2027-01-31", utc(2027, 1, 31), utc(2027, 2, 1)),
        ("20270131", utc(2027, 1, 31), utc(2027, 2, 1)),
        (date(2027, 1, 31), utc(2027, 1, 31), utc(2027, 2, 1)),
        (" 2027-01-31 14:30", utc(2027, 1, 31, 14, 30), None),
        ("2027-01-31T14:30:05+02:00", utc(2027, 1, 31, 12, 30, 5), None),
        ("2027-01-31T14:30Z", utc(2027, 1, 31, 14, 30), None),
        ("1801405800.25", 1801405800.25, None),
    ],
)
def test_dates(given, since, until):
    query = JobQuery.of(since=given, until=given)
    assert (query.since, query.until) == (since, until or since)


@pytest.mark.parametrize(("given", "ago"), [("3h", 10_800), ("90 min ago", 5400), ("2 Days Ago", 172_800), ("now", 0)])
def test_times_ago(given, ago):
    start = time.time()
    assert start - 1e-5 <= JobQuery.of(since=given).since + ago <= time.time() + 1e-5


def test_a_day_is_that_of_the_callers_zone(monkeypatch):
    with monkeypatch.context() as patched:
        patched.setenv("TZ", "EST5EDT,M3.2.0,M11.1.0")
        time.tzset()
        day = [seconds("2027-03-14", None, end_of_day=end) for end in (False, True)]
    time.tzset()
    assert day == [utc(2027, 3, 14, 5), utc(2027, 3, 15, 4)]  # the clocks go forward
    assert JobQuery.of(until="Yesterday").until % 86_400 == 0


@pytest.mark.parametrize("given", ["03/04/2027", "2027", "2027-02-30", "3 months ago", "nan", float("nan"), 1e300, []])
def test_what_is_not_plainly_a_date_is_refused(given):
    with pytest.raises(BadRequest, match=r"since: .* is not a date; write one such as"):
        JobQuery.of(since=given)
