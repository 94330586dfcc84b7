"""What a sandbox that waits for a job does meanwhile: it starts its shells, and imports pytest."""

import functools
import shlex
from importlib import resources

from patchkiln.config.policy import Policy
from patchkiln.workspace.caches import cache_variables
from patchkiln.workspace.pytest_command import recognise
from patchkiln.workspace.request import CheckRequest
from patchkiln.workspace.workspace import policy_command
from patchkiln_sandbox.api import REPO, ROOT, Ahead

PRELOADED = "/tmp/.patchkiln-preload"  # the folder through which a check reaches the waiting process
_MOST_SHELLS = 8


def ahead_of(request: CheckRequest) -> Ahead:
    policy, command = request.policy, None
    if name := preloaded_check(policy):
        check = policy.checks[name]
        found = recognise(check.run)
        assert found and found.python
        env = check_variables(name, policy)
        command = policy_command(request, _preload_script(found.python), env=env, cwd=check.cwd, timeout=None)
    return Ahead(min(len(policy.checks), _MOST_SHELLS) if policy.parallel else 1, command)


def preloaded_check(policy: Policy) -> str | None:
    """The first check whose command starts pytest in a way that can be begun ahead."""
    return next((name for name, check in policy.checks.items() if (one := recognise(check.run)) and one.python), None)


def check_variables(name: str, policy: Policy) -> dict[str, str]:
    """Those of a check's variables that are the same for every job."""
    check = policy.checks[name]
    return cache_variables(name, check, policy) | check.env


@functools.cache
def _preload_script(python: str) -> str:
    """A trial with -S lets preload.py watch the interpreter's own start, where a .pth file can import anything."""
    source = shlex.quote((resources.files(__package__) / "preload.py").read_text())
    return (
        f"set -- -c {source} {PRELOADED} {ROOT}/{REPO}\n"
        f"mkdir {PRELOADED} && mkfifo {PRELOADED}/request {PRELOADED}/status || exit\n"
        f"exec 6<>{PRELOADED}/status\n"
        f'{{ {python} -S "$@" && {python} "$@"; }} 6>&-\n'
        "echo $? >&6"
    )
