"""What a sandbox that waits for a job does meanwhile."""

from patchkiln.workspace.request import CheckRequest
from patchkiln_sandbox.api import Ahead

_MOST_SHELLS = 8


def ahead_of(request: CheckRequest) -> Ahead:
    policy = request.policy
    return Ahead(min(len(policy.checks), _MOST_SHELLS) if policy.parallel else 1)
