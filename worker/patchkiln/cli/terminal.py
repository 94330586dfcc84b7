"""`patchkiln shell`: set a candidate up as for its checks, and join the person's terminal to a shell beside it."""

import os
import select
import shlex
import signal
import sys
import termios
import threading
import tty
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial

import click

from patchkiln.checks.plan import Planned, files_of, plan_all
from patchkiln.checks.projects import environments_by_relevance
from patchkiln.cli.clone import Bundle
from patchkiln.cli.display import progress
from patchkiln.config.operator import OperatorConfig, RepoConfig
from patchkiln.config.policy import Policy
from patchkiln.errors import BadRequest, Fault
from patchkiln.interrupt import Interrupt
from patchkiln.pipeline.embedded import sweep_now_and_then
from patchkiln.pipeline.repositories import Repositories
from patchkiln.pipeline.rules import leaves_runtime
from patchkiln.text import printable
from patchkiln.tree import EXECUTABLE, File
from patchkiln.workspace.ahead import check_variables
from patchkiln.workspace.backends import any_backend, make_backend
from patchkiln.workspace.finder import Finder
from patchkiln.workspace.provision import Provisioner
from patchkiln.workspace.request import CheckRequest
from patchkiln.workspace.services import ServiceFailed, Services
from patchkiln.workspace.workspace import StepFailed, Workspace
from patchkiln_sandbox.api import REPO, ROOT, DiskFull, SandboxError, Terminal, UnknownPackage

_TOOLS = "shell-tools"  # a folder beside the copy
# A login shell or a start-up file would set PATH anew, and lose the environment.
_SHELL = f"""export PS1='kiln:$PWD$ ' PATH="$PATH:{ROOT}/{_TOOLS}"
command -v bash >/dev/null && exec bash --norc
exec sh -i"""
_TERM = "xterm-256color"  # the image may not know the person's own


def open_shell(
    operator: OperatorConfig,
    config: RepoConfig,
    policy: Policy | None,
    image: str | None,
    bundle: Bundle,
    project: str | None = None,
) -> int:
    """Returns the shell's exit status. The candidate goes only into our own cache, and not into the person's clone.

    Without the worker's `policy`, it is made of this machine's rules and the file that the candidate's parent has.
    """
    data_dir, finder, commit = operator.data_dir, Finder(operator.data_dir), bundle.head
    with ExitStack() as stack, _sandbox_errors_as_faults():
        for number in (signal.SIGTERM, signal.SIGHUP):  # so that the sandbox is removed and the terminal restored
            signal.signal(number, lambda number, _: sys.exit(128 + number))
        repository = stack.enter_context(stack.enter_context(closing(Repositories(data_dir))).open(config))
        repository.refresh()
        repository.git("unpack-objects", "-q", input=bundle.pack)
        parent = next(iter(bundle.prerequisites), commit)
        policy = policy or config.policy_in(repository.tree(parent))
        request = CheckRequest(config, policy, repository, parent, commit, parent, Interrupt(), lambda _: None)
        policy = _policy_of_project(finder, request, project)
        policy = policy.model_copy(update={"image": image}) if image else policy
        request = replace(request, policy=policy)
        _guard_setup(finder, request)
        with progress() as on_event:
            request = replace(request, emit=on_event)
            has_chosen = "sandbox" in operator.model_fields_set
            backend = make_backend(operator.sandbox, data_dir) if has_chosen else any_backend(data_dir)
            stack.callback(backend.close)
            stack.callback(sweep_now_and_then, backend, operator)
            workspace, problems = _set_up(stack, Provisioner(backend, finder, data_dir, background=False), request)
        checks = f"`check [NAME]` runs the checks: {', '.join(policy.checks)}. " * bool(policy.checks)
        subject = f"Candidate {commit[:12]}" + (f", project {policy.project}" if policy.project else "")
        greeting = f"{subject}, in {backend.name} with no network. {checks}Nothing here is kept."
        click.echo(printable("\n".join([*problems, greeting])), err=True)
        command = workspace.command(None, _SHELL, env={"TERM": _TERM})
        with workspace.sandbox.terminal(command, *_size()) as terminal:
            _relay(terminal)
            return terminal.exit_code()


def _guard_setup(finder: Finder, request: CheckRequest) -> None:
    """A job would wait for approval here. This candidate may never have got it."""
    has_secrets, policy = bool(request.config.setup_secrets), request.policy
    if not (has_secrets or leaves_runtime(policy)) or not (changed := finder.changed_setup_files(request)):
        return
    if has_secrets:
        raise BadRequest(f"the candidate changes {changed[0]}, so its setup may not have the setup_secrets")
    question = f"The candidate changes {changed[0]}, and what that installs runs outside {policy.runtime}. Go on?"
    click.confirm(printable(question), abort=True, err=True)


def _policy_of_project(finder: Finder, request: CheckRequest, name: str | None) -> Policy:
    """By default that of a project which the candidate changes."""
    projects = request.policy.projects
    if name is None:
        return environments_by_relevance(finder, request)[0].policy
    if name not in projects:
        raise BadRequest(f"no project is named {name[:100]!r}; the policy has: {', '.join(projects) or 'none'}")
    return next(one for one in request.policy.by_environment() if one.project == (projects[name].member_of or name))


def _set_up(stack: ExitStack, provisioner: Provisioner, request: CheckRequest) -> tuple[Workspace, list[str]]:
    """The workspace, and what failed on the way. That does not stop the shell, since it may be why the person came."""
    policy, problems = request.policy, []
    planned = plan_all(request, policy.checks, request.present)
    files = [*files_of(planned), (f"{_TOOLS}/check", File(EXECUTABLE, _check_script(policy, planned).encode()))]
    try:
        workspace = stack.enter_context(provisioner.open(request, provisioner.environments.describe(request), files))
    except StepFailed as failure:
        problems.append(str(failure))
        if any(step.name == "setup" for step in failure.verdict.checks):
            problems.append("So this sandbox has the environment of the candidate's parent, and is not prepared.")
            environment = provisioner.environments.describe(request.of_parent())
        else:
            problems.append("So this sandbox is not prepared.")
            environment = provisioner.environments.describe(request)
        unprepared = replace(request, policy=policy.model_copy(update={"prepare": []}))
        workspace = stack.enter_context(provisioner.open(unprepared, environment, files))
    for step in (partial(workspace.run, "build", policy.build, "checks_failed"), Services(workspace).start):
        try:
            step()
        except (StepFailed, ServiceFailed) as failure:
            problems.append(str(failure))
    return workspace, problems


def _check_script(policy: Policy, planned: list[Planned]) -> str:
    """`check [NAME [ARGUMENT]...]` runs one check or all, each in its folder and with its variables."""
    names = shlex.join(policy.checks)
    lines = [
        "#!/bin/sh",
        f'[ $# -gt 0 ] || {{ for name in {names}; do echo "==> $name"; "$0" "$name" || s=1; done; exit ${{s:-0}}; }}',
        "case $1 in",
    ]
    for one in planned:
        variables = {**check_variables(one.name, policy), **one.changed.env, "PATCHKILN_REPORT": "/tmp/report.xml"}
        start = shlex.join(["env", *map("=".join, variables.items()), "sh", "-c"])
        folder, script = shlex.quote(f"{ROOT}/{REPO}/{one.check.cwd}"), shlex.quote(one.check.run.strip())
        lines.append(f'{one.name}) shift; cd {folder} && exec {start} {script}"${{1+ \\"\\$@\\"}}" sh "$@" ;;')
    return "\n".join([*lines, f"*) echo The checks are: {names} >&2; exit 2 ;;", "esac", ""])


def _relay(terminal: Terminal) -> None:
    """Pass every key on as it is typed, Ctrl-C too, until the shell ends."""
    keyboard, ended = sys.stdin.fileno(), threading.Event()

    def type_keys() -> None:
        with suppress(OSError):
            while not ended.is_set():
                if select.select([keyboard], [], [], 0.05)[0] and not ended.is_set():
                    if not (keys := os.read(keyboard, 4096)):
                        return
                    terminal.send(keys)

    settings = termios.tcgetattr(keyboard)
    # On a thread, because a signal's handler runs between any two steps of the main thread, even inside a request.
    handler = signal.signal(signal.SIGWINCH, lambda *_: threading.Thread(target=terminal.resize, args=_size()).start())
    try:
        tty.setraw(keyboard, termios.TCSADRAIN)
        threading.Thread(target=type_keys, daemon=True).start()
        for output in terminal.output():
            sys.stdout.buffer.write(output)
            sys.stdout.buffer.flush()
    finally:
        ended.set()
        signal.signal(signal.SIGWINCH, handler)
        with suppress(termios.error):  # the terminal may be gone
            termios.tcsetattr(keyboard, termios.TCSADRAIN, settings)


def _size() -> tuple[int, int]:
    rows, columns = termios.tcgetwinsize(sys.stdout.fileno())
    return rows or 24, columns or 80


@contextmanager
def _sandbox_errors_as_faults() -> Iterator[None]:
    try:
        yield
    except (SandboxError, UnknownPackage, DiskFull, StepFailed, OSError) as error:
        raise Fault(str(error)) from error
