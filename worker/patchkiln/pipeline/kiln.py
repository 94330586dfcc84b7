"""What a process keeps open between jobs, and the door through which every job enters the path."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from patchkiln.checks.judge import Judge
from patchkiln.config.operator import RepoConfig
from patchkiln.errors import BadRequest, Fault
from patchkiln.git.repository import Repository
from patchkiln.git.source import Source
from patchkiln.interrupt import Interrupted
from patchkiln.jobs.record import Ending, Job, rejected
from patchkiln.pipeline.attempt import Attempt, Ended
from patchkiln.pipeline.candidates import Candidates
from patchkiln.pipeline.ledger import Ledger, Released
from patchkiln.pipeline.path import follow
from patchkiln.results import Approval

MAX_OPEN_REPOSITORIES = 8  # each holds a few idle git processes


class Kiln:
    """Safe across threads."""

    def __init__(self, data_dir: Path, judge: Judge, *, own_hand: bool = False) -> None:
        self._data_dir, self._judge, self._own_hand = data_dir, judge, own_hand
        self._lock = threading.Lock()
        self._idle: list[Repository] = []  # least recently used first

    def fire(self, job: Job, config: RepoConfig, ledger: Ledger) -> Ending:
        """Raises Fault when the job should be tried again, and Released when it is no longer this attempt's."""
        with self.repository(config) as repository:
            candidates = Candidates(job, repository, ledger)
            attempt = Attempt(job, config, repository, candidates, ledger, self._judge, self._own_hand)
            try:
                ending = follow(attempt)
            except Ended as end:
                ending = end.ending
            except Interrupted:
                raise Released from None
            except BadRequest as error:
                if job.progress.landing:  # the commit may be on the branch, so this is no answer
                    raise Fault(str(error)) from error
                ending = rejected("invalid_request", str(error))
        # Only a question that is really put replaces the last one, or the last answer would count for it.
        if ending.grounds:
            assert job.progress.candidate
            job.progress.asked = list(ending.grounds)
            job.progress.approval = Approval(candidate=job.progress.candidate, reasons=list(ending.grounds.values()))
        return ending

    def close(self) -> None:
        self._judge.close()
        for repository in self._idle:
            repository.close()

    @contextmanager
    def repository(self, config: RepoConfig) -> Iterator[Repository]:
        source = Source(config.url, config.credential_helper, config.ssh_key, config.known_hosts, config.ca_file)
        with self._lock:
            repository = next((idle for idle in reversed(self._idle) if idle.source == source), None)
            if repository:
                self._idle.remove(repository)
        repository = repository or Repository(source, self._data_dir, own_hand=self._own_hand)
        try:
            yield repository
        finally:
            with self._lock:
                self._idle.append(repository)
                if len(self._idle) > MAX_OPEN_REPOSITORIES:
                    self._idle.pop(0).close()
