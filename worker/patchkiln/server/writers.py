"""Who had a hand in a job's change, and so may not approve it.

writers:ID   set   the tokens that wrote to that draft, or that had that job run again
"""

from collections.abc import Iterator

from patchkiln.errors import UnknownJob
from patchkiln.git.commit import TRAILER, Candidate
from patchkiln.jobs.steps import DAY
from patchkiln.queue.desk import Desk
from patchkiln.queue.store import faults, key
from patchkiln.results import JobResult

_KEPT_FOR = 120 * DAY  # longer than any draft lives


def add_writers(desk: Desk, job_or_draft: str, *names: str) -> None:
    record = key("writers", job_or_draft)
    with faults():
        desk.store.redis.pipeline().sadd(record, *names).expire(record, _KEPT_FOR).execute()


def writers(desk: Desk, job: JobResult) -> set[str]:
    names = set()
    with faults():
        for source in (job, *_built_on(desk, job)):
            records = [key("writers", name) for name in (source.job_id, source.draft) if name]
            names |= {source.submitted_by, *(name.decode() for name in desk.store.redis.sunion(records))}
    return {name for name in names if name}


def _built_on(desk: Desk, job: JobResult) -> Iterator[JobResult]:
    """The jobs whose candidates lie below this one's, and so would land with it."""
    commit, seen = job.base, set()
    while commit and commit not in seen and (stored := desk.store.redis.get(key("candidate", job.repo, commit))):
        seen.add(commit)
        candidate = Candidate.from_bytes(stored)
        try:
            maker = desk.look(candidate.message.rpartition(f"{TRAILER}: ")[2].strip())
        except UnknownJob:
            commit = candidate.parent
            continue
        if maker.commit:  # that change is on a branch, and no longer part of this one
            return
        yield maker
        commit = maker.base
