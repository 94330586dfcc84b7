"""What a sandbox that waits for a job does meanwhile: it starts its shells, and imports its Python tools."""

import functools
import shlex
from importlib import resources

from patchkiln.config.policy import Policy
from patchkiln.workspace.caches import cache_variables
from patchkiln.workspace.commands import Preloadable, preloadable
from patchkiln.workspace.request import CheckRequest
from patchkiln.workspace.workspace import policy_command
from patchkiln_sandbox.api import REPO, ROOT, Ahead

_MOST_SHELLS = 8
_FOLDER = "/tmp/.patchkiln-preload"  # with the tool's name added, it is how a check reaches the waiting process
# Has the waiting process in folder $0 run the command, or else runs it itself. A FIFO that is also open for writing
# does not block, and if the process has gone, `read` finds the end at once. It removes the folder when it accepts.
_HAND_OVER = """\
if [ -p "$0/status" ]; then
    exec 7<>"$0/status" 6<"$0/status" 7>&- 8<>"$0/request"
    echo $$ >&8
    read -r status <&6
    exec 6<&- 8>&-
    [ -e "$0" ] || exit "${status:-137}"
fi
exec "$@"
"""


def ahead_of(request: CheckRequest) -> Ahead:
    policy = request.policy
    checks = policy.checks
    commands = tuple(
        policy_command(
            request,
            _preload_script(found),
            env=check_variables(name, policy),
            cwd=checks[name].cwd,
            timeout=None,
        )
        for name, found in _preloaded(policy).items()
    )
    return Ahead(min(len(policy.checks), _MOST_SHELLS) if policy.parallel else 1, commands)


def ahead_of_fix(request: CheckRequest) -> Ahead:
    policy = request.policy
    if not (found := preloadable(policy.fix[0])):
        return Ahead()
    return Ahead(commands=(policy_command(request, _preload_script(found), env={}, cwd=policy.folder, timeout=None),))


def handing_over(name: str, policy: Policy, script: str) -> str:
    """A check's script, changed so that a process that has imported its tool runs it."""
    return _handing_over(_preloaded(policy).get(name), script)


def handing_over_fix(policy: Policy, script: str) -> str:
    """The same for `fix`, of which only the first command is begun ahead."""
    return _handing_over(preloadable(script), script) if script == policy.fix[0] else script


def check_variables(name: str, policy: Policy) -> dict[str, str]:
    """Those of a check's variables that are the same for every job."""
    check = policy.checks[name]
    return cache_variables(name, check, policy) | check.env


def _handing_over(found: Preloadable | None, script: str) -> str:
    if not found:
        return script
    rest = script.lstrip().removeprefix(found.before)
    return f"{found.before}/bin/sh -c {shlex.quote(_HAND_OVER)} {_FOLDER}-{found.tool} {rest}"


def _preloaded(policy: Policy) -> dict[str, Preloadable]:
    """The first check of each tool."""
    checks: dict[str, Preloadable] = {}
    for name, check in policy.checks.items():
        if (found := preloadable(check.run)) and all(found.tool != other.tool for other in checks.values()):
            checks[name] = found
    return checks


@functools.cache
def _preload_script(command: Preloadable) -> str:
    """A trial with -S lets preload.py watch the interpreter's own start, where a .pth file can import anything."""
    source = shlex.quote((resources.files(__package__) / "preload.py").read_text())
    folder = f"{_FOLDER}-{command.tool}"
    # `patchkiln-python setup` gives a linter or a formatter an environment of its own.
    python = command.python or f'"$(command -v "$PATCHKILN_ENV/tools/{command.tool}/bin/python" || echo python)"'
    return (
        f"set -- -c {source} {command.tool} {folder} {ROOT}/{REPO}\n"
        f"mkdir {folder} && mkfifo {folder}/request {folder}/new || exit\n"
        f"exec 6<>{folder}/new && mv {folder}/new {folder}/status && echo ready || exit\n"
        f'{{ {python} -S "$@" && {python} "$@"; }} 6>&-\n'
        "echo $? >&6"
    )
