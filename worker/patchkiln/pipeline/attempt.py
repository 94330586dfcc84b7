"""One try at one job: what its stages share."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from patchkiln.checks.judge import Judge
from patchkiln.config.operator import RepoConfig
from patchkiln.config.policy import POLICY_FILE, Policy
from patchkiln.errors import ConfigError, Fault
from patchkiln.git.repository import Repository
from patchkiln.jobs.record import Ending, Job
from patchkiln.pipeline.candidates import Candidates
from patchkiln.pipeline.ledger import Ledger
from patchkiln.results import Event
from patchkiln.tree import EXECUTABLE, REGULAR, Tree


class Ended(Exception):
    """A stage has found the job's ending, so the later ones do not run."""

    def __init__(self, ending: Ending) -> None:
        self.ending = ending


@dataclass(frozen=True)
class Attempt:
    job: Job
    config: RepoConfig
    repository: Repository
    candidates: Candidates
    ledger: Ledger
    judge: Judge
    own_hand: bool  # the user runs the job, on a repository of their own
    unusable: dict[str, str | None] = field(default_factory=dict)  # what is wrong with each policy that was tried

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self.ledger.emit(Event(type="stage", data={"stage": name}))
        timings, started = self.job.progress.timings, time.perf_counter()
        try:
            yield
        finally:
            timings[name] = timings.get(name, 0) + (time.perf_counter() - started) * 1000

    def tip(self) -> str | None:
        """The tip of the job's branch, if it has one and that exists."""
        return self.repository.tip(self.job.branch) if self.job.branch else None

    def default_tip(self) -> str:
        branch = self.repository.default_branch()
        tip = self.repository.tip(branch)
        if tip is None:
            raise Fault(f"The default branch, {branch}, has no commits.", lasting=True)
        return tip

    def policy(self, tip: str | None) -> Policy:
        """The rules for a change to a branch with this tip. A new branch has those of the default branch.

        Raises ConfigError.
        """
        return read_policy(self.config, self.repository.tree(tip or self.default_tip()))


def read_policy(config: RepoConfig, tree: Tree) -> Policy:
    entry = tree.entry(POLICY_FILE)
    if entry and entry.mode not in (REGULAR, EXECUTABLE):
        raise ConfigError(f"{POLICY_FILE} is not a regular file")
    return config.policy(tree.read(POLICY_FILE) if entry else None)
