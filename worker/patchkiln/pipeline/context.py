"""What every stage is given. No stage changes it."""

from dataclasses import dataclass

from patchkiln.config.operator import RepoConfig
from patchkiln.config.policy import Policy
from patchkiln.errors import Fault
from patchkiln.git.repository import Repository
from patchkiln.jobs.job import JobRecord
from patchkiln.pipeline.candidates import Candidates
from patchkiln.pipeline.checks import Checks
from patchkiln.pipeline.state import JobStore, MergeQueue


@dataclass(frozen=True)
class Context:
    job: JobRecord
    config: RepoConfig
    repository: Repository
    candidates: Candidates
    checks: Checks
    store: JobStore
    queue: MergeQueue

    def tip(self) -> str | None:
        """The tip of the job's branch, if it has one and that exists."""
        return self.repository.tip(self.job.branch) if self.job.branch else None

    def default_tip(self) -> str:
        branch = self.repository.default_branch()
        tip = self.repository.tip(branch)
        if tip is None:
            raise Fault(f"The default branch, {branch}, has no commits.", lasting=True)
        return tip

    def policy_at(self, commit: str | None) -> Policy:
        """Raises ConfigError. A new branch, which has no tip, has the policy of the default branch."""
        return self.config.policy_in(self.repository.tree(commit or self.default_tip()))
