"""What the maintenance process does with the receipts of landings: see git/receipts.py."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from pathlib import Path

import structlog

from patchkiln.config.operator import OperatorConfig, match_entry
from patchkiln.errors import PatchkilnError, UnknownJob
from patchkiln.git.repository import Repository
from patchkiln.jobs.job import JobRecord
from patchkiln.pipeline.land import find_receipt
from patchkiln.pipeline.repositories import Repositories
from patchkiln.queue.feed import FeedReader
from patchkiln.queue.restores import approvals_in_doubt, note_look
from patchkiln.queue.transport import RedisTransport

log = structlog.get_logger()


def pack_receipts(operator: OperatorConfig, feed: FeedReader, data_dir: Path) -> None:
    """Every worker does this. One that finds the work done has fetched the result, so that its jobs need not."""
    names = {notice.repo for notice in feed.new_notices() if notice.status == "committed"}
    _in_each(names, operator, data_dir, lambda _, repository: repository.pack_receipts())


def resume_landed_approvals(operator: OperatorConfig, transport: RedisTransport, data_dir: Path) -> None:
    """A restored Redis may ask a person about a job that has landed. Such a job goes on, and reports its commit."""
    jobs: defaultdict[str, list[JobRecord]] = defaultdict(list)
    for job_id in approvals_in_doubt(transport.store):
        with suppress(UnknownJob):
            job = transport.brief(job_id)
            job.in_doubt = True
            jobs[job.request.repo].append(job)

    def look(name: str, repository: Repository) -> None:
        for job in jobs[name]:
            repository.follow([job.branch], job.id)
            repository.refresh()
            note_look(transport.store, job.id, has_landed=find_receipt(job, repository) is not None)

    _in_each(jobs, operator, data_dir, look)


def _in_each(
    names: Iterable[str], operator: OperatorConfig, data_dir: Path, act: Callable[[str, Repository], None]
) -> None:
    for name in names:
        if not match_entry(name, operator.repos):
            continue
        try:
            with closing(Repositories(data_dir)) as repositories, repositories.open(operator.repo(name)) as repository:
                act(name, repository)
        except PatchkilnError as error:
            log.warning("upkeep of receipts failed", repo=name, error=str(error))
