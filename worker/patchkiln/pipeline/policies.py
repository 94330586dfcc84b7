"""Where a candidate's policy is read from."""

from typing import NamedTuple

from patchkiln.config.operator import RepoConfig
from patchkiln.config.policy import Policy
from patchkiln.git.repository import Repository

# A batch that repairs the policy brings its own commands, but is still held to these keys of the branch's.
_KEPT_IN_REPAIR = (
    *("protected_paths", "allowed_paths", "max_changed_files", "max_changed_lines", "max_changed_bytes"),
    *("require_approval", "runtime"),
)


class PolicySource(NamedTuple):
    commit: str
    repaired_by: str | None = None  # the candidate whose own policy stands in for one that is valid but cannot run

    def read(self, config: RepoConfig, repository: Repository) -> Policy:
        """Raises ConfigError."""
        policy = config.policy_in(repository.tree(self.commit))
        if self.repaired_by is None:
            return policy
        kept = {key: getattr(policy, key) for key in _KEPT_IN_REPAIR}
        return config.policy_in(repository.tree(self.repaired_by)).model_copy(update=kept)
