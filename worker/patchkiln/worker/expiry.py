"""Remove Patchkiln's own branches that have been left alone for an entry's `branch_ttl`.

A branch's age counts from when a sweep first saw it unused at its tip. A commit's date would not do: a job may wait for
days before it lands or is published, and a pull request may have been open until a moment ago.
"""

import sys
from contextlib import closing
from fnmatch import fnmatchcase
from pathlib import Path

import structlog

from patchkiln import forges
from patchkiln.config.operator import OWN_BRANCHES, OperatorConfig, RepoConfig, match_entry
from patchkiln.errors import BadRequest, PatchkilnError
from patchkiln.git.repository import Repository
from patchkiln.jobs.query import JobQuery
from patchkiln.pipeline.repositories import Repositories
from patchkiln.queue.branch_ages import BranchAges
from patchkiln.queue.throttle import RedisThrottle
from patchkiln.queue.transport import RedisTransport
from patchkiln.results import OPEN

LONGEST_PAUSE = 3600.0  # seconds between two sweeps of a repository
AT_ONCE = 500  # branches in one push

log = structlog.get_logger()


def expire_branches(operator: OperatorConfig, transport: RedisTransport, data_dir: Path) -> None:
    """Sweep each repository that is due. Two sweeps at once do no harm, since a removal names the tip it expects."""
    entries = {name for name, entry in operator.repos.items() if entry.branch_ttl}
    if not entries:
        return
    ages = BranchAges(transport.store)
    for name in sorted({name for name in entries if "*" not in name} | ages.repos()):
        config = operator.repo(name) if match_entry(name, operator.repos) else None
        if not (config and config.branch_ttl and ages.take_turn(name, min(config.branch_ttl / 4, LONGEST_PAUSE))):
            continue
        try:
            with closing(Repositories(data_dir)) as repositories, repositories.open(config) as repository:
                _sweep(config, repository, transport)
        except PatchkilnError as error:
            log.warning("branches could not be expired", repo=name, error=str(error))
            if isinstance(error, BadRequest):  # there is no such repository
                ages.remove_repo(name)


def _sweep(config: RepoConfig, repository: Repository, transport: RedisTransport) -> None:
    assert config.branch_ttl
    repository.refresh()
    default, branches = repository.default_branch(), repository.branches()
    own = {name: tip for name, tip in branches.items() if fnmatchcase(name, OWN_BRANCHES) and name != default}
    in_use = _in_use(config, transport) if own else set()
    store = BranchAges(transport.store)
    ages = store.update(config.name, {name: tip for name, tip in own.items() if not {name, tip} & in_use})
    kept = {tip for name, tip in branches.items() if name not in own}
    due = [
        name
        for name, age in sorted(ages.items())
        if age > config.branch_ttl and repository.holds_only_our_work(own[name], kept, config.committer)
    ]
    for start in range(0, len(due), AT_ONCE):
        # A draft holds only its own changes, and cannot be rebuilt once the commit below them is gone.
        in_use = {name for draft in store.drafts(config.name) for name in (draft.origin, draft.base)}
        in_use |= _in_use(config, transport)  # again, since a pull request may have been opened meanwhile
        tips = {name: own[name] for name in due[start : start + AT_ONCE] if not {name, own[name]} & in_use}
        refusals = repository.remove_branches(tips) if tips else {}
        for name, tip in tips.items():
            if name in refusals:
                log.warning("branch not removed", repo=config.name, branch=name, error=refusals[name])
            else:
                log.info("branch expired", repo=config.name, branch=name, commit=tip)


def _in_use(config: RepoConfig, transport: RedisTransport) -> set[str | None]:
    """The branches at either end of an open pull request, and each open job's branch and base commit.

    Raises if the forge cannot say.
    """
    # Jobs come first, since one that ends meanwhile has opened its pull request by then.
    queries = (JobQuery(repo=config.name, status=status, limit=sys.maxsize) for status in OPEN)
    jobs = [job for query in queries for job in transport.jobs(query)]
    names = {name for job in jobs for name in (job.branch, job.base)}
    forge = forges.connect(config, RedisThrottle(transport.store))
    return names | {name for pull in (forge.open_pull_requests() if forge else ()) for name in (pull.branch, pull.into)}
