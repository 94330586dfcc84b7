"""Find jobs in the lists that lua/lists.lua keeps: by filter, and by the start of an id."""

import heapq
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from patchkiln.errors import BadRequest, UnknownJob
from patchkiln.jobs import steps
from patchkiln.jobs.job import JobRecord
from patchkiln.jobs.query import JobQuery
from patchkiln.queue.records import BRIEF_FIELDS, read_job
from patchkiln.queue.store import Store, faults, key
from patchkiln.results import OPEN, SHORT_ID, Status
from patchkiln.text import some

Visible = Callable[[str], bool] | None  # whether the caller may see a repository; None: every one

_FIRST_PAGE, _LARGEST_PAGE = 64, 4096
_SHORT_ID = re.compile("[0-9a-f]{1,23}")
# An earlier release listed jobs here, and by status alone.
_OLD_INDEXES = [key("index", name) for name in (*OPEN, "final")]
_MIGRATED_AT_ONCE = 500


class Row(NamedTuple):
    job_id: str
    steps: int  # how many jobs it stands for


class OpenJobs(NamedTuple):
    jobs: int
    oldest: float | None  # when it was submitted


def listing(job: JobRecord) -> dict[str, str]:
    """What decides which lists the job is in, besides its status."""
    draft = job.id if isinstance(job.request.step, steps.Open) else job.request.draft
    fields = {"repo": job.request.repo, "branch": job.branch, "draft": draft}
    return {name: value for name, value in fields.items() if value}


def find(store: Store, query: JobQuery, visible: Visible) -> Iterator[Row]:
    """Newest first, with no limit. The caller must still check the repository of a draft's steps."""
    since = "-inf" if query.since is None else _score(query.since)
    until = "+inf" if query.until is None else f"({_score(query.until)}"
    ends = [end for end in (query.until, query.before) if end is not None]
    below = f"({_score(min(ends))}" if ends else "+inf"
    folded: set[str] = set()
    with faults():
        _migrate(store)
        owners = [f"draft:{query.draft}"] if query.draft else _owners(store, query.repo, visible)
        lists = [_list(owner, query.branch, query.status) for owner in owners]
        for member, _ in _newest_first(store, lists, below, since):
            job_id, _, draft = member.decode().partition(":")
            if not (draft and query.fold):
                yield Row(job_id, 1)
            elif draft not in folded:
                folded.add(draft)
                matching = _list(f"draft:{draft}", query.branch, query.status)
                # If a step is newer than this page, an earlier page had the draft's row.
                if query.before is None or not store.redis.zcount(matching, _score(query.before), until):
                    yield Row(job_id, store.redis.zcount(matching, since, until))


def open_jobs(store: Store, visible: Visible = None) -> dict[Status, OpenJobs]:
    found = {}
    with faults():
        _migrate(store)
        owners = _owners(store, None, visible)
        for status in OPEN:
            pipeline = store.redis.pipeline(transaction=False)
            for name in (_list(owner, None, status) for owner in owners):
                pipeline.zcard(name).zrange(name, 0, 0, withscores=True)
            replies = pipeline.execute()
            oldest = min((first[0][1] / 1e6 for first in replies[1::2] if first), default=None)
            found[status] = OpenJobs(sum(replies[::2]), oldest)
    return found


def full_id(store: Store, given: str, visible: Visible = None, unknown: type[BadRequest] = UnknownJob) -> str:
    """The id of the job or draft that a short id stands for. Any other text comes back as it is."""
    if not is_short_id(given):
        return given
    if len(given) < SHORT_ID:  # else a slip could name some other job, and cancel it
        raise unknown(f"the id {given} is too short: give at least its first {SHORT_ID} characters")
    with faults():
        _migrate(store)
        members = store.redis.zrangebylex(key("ids"), f"[{given}", f"({given}g")
    pairs = (member.decode().split(" ", 1) for member in members)
    found: list[str] = [one for one, repo in pairs if visible is None or visible(repo)]
    if len(found) > 1:
        raise BadRequest(f"the id {given} is ambiguous: it could be {some(found)}. Give more of it.")
    if not found:
        raise unknown(f"there is no job or draft whose id starts with {given}, or it has expired")
    return found[0]


def is_short_id(given: str) -> bool:
    return _SHORT_ID.fullmatch(given) is not None


def _owners(store: Store, repo: str | None, visible: Visible) -> list[str]:
    if repo is None and visible is None:
        return ["all"]
    repos = [repo] if repo else [name.decode() for name in store.redis.smembers(key("repos"))]
    return [f"repo:{name}" for name in repos if visible is None or visible(name)]


def _list(owner: str, branch: str | None, status: Status | None) -> str:
    return key("list", owner, branch or "", status or "")


def _score(moment: float) -> str:
    return str(round(moment * 1e6))


def _newest_first(store: Store, lists: list[str], below: str, since: str) -> Iterator[tuple[bytes, float]]:
    def whole(name: str, page: list[Any]) -> Iterator[tuple[bytes, float]]:
        size = _FIRST_PAGE
        yield from page
        while len(page) == size:
            size = min(4 * size, _LARGEST_PAGE)  # a folded draft can have thousands of steps to pass over
            page = store.redis.zrevrangebyscore(name, f"({page[-1][1]:.0f}", since, 0, size, withscores=True)
            yield from page

    pipeline = store.redis.pipeline(transaction=False)
    for name in lists:
        pipeline.zrevrangebyscore(name, below, since, 0, _FIRST_PAGE, withscores=True)
    return heapq.merge(*map(whole, lists, pipeline.execute()), key=lambda row: -row[1])


def _migrate(store: Store) -> None:
    if not store.redis.exists(*_OLD_INDEXES):
        return
    fields = [name for name in BRIEF_FIELDS if name not in (b"result", b"progress")]  # those two hold logs
    for index in _OLD_INDEXES:
        while ids := [one.decode() for one in store.redis.zrange(index, 0, _MIGRATED_AT_ONCE - 1)]:
            pipeline = store.redis.pipeline(transaction=False)
            for job_id in ids:
                pipeline.hmget(key("job", job_id), fields)
            listings = {}
            for job_id, values in zip(ids, pipeline.execute(), strict=True):
                if record := {name: value for name, value in zip(fields, values, strict=True) if value}:
                    listings[job_id] = listing(read_job(job_id, record))
            store.call("migrate_index", index=index, ids=ids, listings=listings)
