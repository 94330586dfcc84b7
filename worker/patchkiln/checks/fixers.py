"""`lock` and `fix`: the only commands whose changes to files are kept."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

from patchkiln.checks.plan import changed_list
from patchkiln.checks.projects import in_project
from patchkiln.config.paths import matcher
from patchkiln.config.projects import owner_finder
from patchkiln.git.commit import COMMITTER, Candidate, Signature
from patchkiln.text import encodable, some
from patchkiln.tree import Changes
from patchkiln.workspace.ahead import handing_over_fix
from patchkiln.workspace.checkout import checked_in
from patchkiln.workspace.credentials import Credentials
from patchkiln.workspace.environment import initialise, is_installed, online, run_online, without_source
from patchkiln.workspace.finder import Finder
from patchkiln.workspace.provision import Provisioner
from patchkiln.workspace.request import CheckRequest
from patchkiln.workspace.tracked import read_copy
from patchkiln.workspace.workspace import StepFailed, Workspace
from patchkiln_sandbox.api import REPO
from patchkiln_sandbox.archive import archive

_NAMED = 20  # files in a refusal


def needs_fixers(finder: Finder, request: CheckRequest) -> bool:
    return any(_needs_lock(finder, one) or _files_to_fix(request, one) is not None for one in request.by_environment)


def run_fixers(provisioner: Provisioner, finder: Finder, request: CheckRequest) -> Changes:
    """Every `lock`, and then every `fix`. Each sees what those before it have changed."""
    changes: Changes = {}

    def so_far(one: CheckRequest) -> CheckRequest:
        return _with_changes(one, changes) if changes else one

    for one in request.by_environment:
        if _needs_lock(finder, one):
            with _naming_project(one):
                changes |= _lock(provisioner, finder, so_far(one))
    # `fix` runs the batch's code, so what it writes must not reach a step with a network before the rules have seen it.
    # That is why every environment is chosen before the first `fix` runs.
    fixing = []
    for one in request.by_environment:
        if one.policy.fix and (files := _files_to_fix(request, locked := so_far(one))) is not None:
            fixing.append((one, changed_list(files, cwd=one.policy.folder), provisioner.environments.describe(locked)))
    for one, changed, environment in fixing:
        with _naming_project(one), provisioner.open(so_far(one), environment, [changed], for_fix=True) as workspace:
            workspace.run("fix", one.policy.fix, "checks_failed", changed.env, partial(handing_over_fix, one.policy))
            changes |= _collect(workspace, "fix", one.policy.fix_paths)
    return changes


@contextmanager
def _naming_project(request: CheckRequest) -> Iterator[None]:
    try:
        yield
    except StepFailed as failure:
        failure.verdict = in_project(request, failure.verdict)
        raise


def _needs_lock(finder: Finder, request: CheckRequest) -> bool:
    return bool(request.policy.lock and finder.changed_setup_files(request))


def _files_to_fix(whole: CheckRequest, request: CheckRequest) -> list[str] | None:
    """The batch's files that one environment's `fix` is given. None if it need not run."""
    policy, projects = request.policy, whole.policy.projects
    if not policy.fix:
        return None
    if not (policy.fix_when or policy.project):
        return request.present
    files = list(filter(matcher(policy.fix_when or ["*"]), request.present))
    if policy.project:
        own = {name for name, project in projects.items() if policy.project in (name, project.member_of)}
        owners = owner_finder(whole.policy)
        files = [path for path in files if own.intersection(owners(path))]
    return files or None


def _lock(provisioner: Provisioner, finder: Finder, request: CheckRequest) -> Changes:
    # The candidate's own setup may need the new lock file, so the tools come from its parent's environment.
    policy, parent = request.policy, request.of_parent()
    environment = provisioner.environments.describe(parent)
    spec = environment.spec
    try:
        provisioner.environments.build(parent, environment)
    except StepFailed:
        spec = replace(spec, layers=())
    files = sorted({*finder.setup_files(request), *finder.matching(request, policy.lock_paths)})
    credentials = Credentials(request.config.setup_secrets)
    with (
        closing(provisioner.backend.open(online(request, spec))) as sandbox,
        request.interrupt.cancelling(sandbox.kill),
    ):
        sandbox.write(archive({}), delete=[f"{REPO}/{path}" for path in environment.files])
        workspace = without_source(request, sandbox, files, credentials)
        if not spec.layers:
            initialise(workspace)
        run_online(workspace, "lock", policy.lock)
        changes = _collect(workspace, "lock", policy.lock_paths)
    if leaks := [path for path, file in changes.items() if file and credentials.found_in(file.data)]:
        raise StepFailed("policy", f"lock wrote a registry credential into {_names(leaks)}, which cannot be committed.")
    return changes


def _collect(workspace: Workspace, name: str, patterns: list[str]) -> Changes:
    """What the step did to tracked files, and the new files that the patterns declare. Others are ignored."""
    request, declared = workspace.request, matcher(patterns)
    altered = workspace.tracked.altered(workspace.sandbox)
    if strays := [path for path in altered if path not in request.differences and not declared(path)]:
        problem = f"{name} may change only the batch's files and {name}_paths, but it changed {_names(strays)}."
        raise StepFailed("policy", problem)
    made = [path.partition("/") for path in workspace.tracked.untracked(workspace.sandbox)] if patterns else []
    new = [path for top, _, path in made if top == REPO and declared(path) and not is_installed(path)]
    changes: Changes = {}
    room: int = request.policy.max_changed_bytes
    for path in sorted({*altered, *new}):
        if file := read_copy(workspace.sandbox, [path], room).get(path):
            if (room := room - len(file.data)) < 0:
                raise StepFailed("policy", f"{name} wrote more than max_changed_bytes.")
            changes[path] = checked_in(request.repository, request.candidate, path, file)
        elif path in altered:
            changes[path] = None
    return changes


def _with_changes(request: CheckRequest, changes: Changes) -> CheckRequest:
    signature = Signature(*COMMITTER, 0)
    whole = request.repository.changes(request.parent, request.candidate) | changes
    return replace(
        request, candidate=request.repository.write(Candidate(request.parent, whole, "Lock\n", signature, signature))
    )


def _names(paths: list[str]) -> str:
    return encodable(some(sorted(paths), _NAMED))
